"""Exporting segmentations and saving layers, in a real viewer."""

import shutil

import numpy as np
import pytest
from qtpy.QtWidgets import QMenu

import napari_mrclust as mr
from napari_mrclust.gui import dialogs


def test_shapes_mask_is_clustered_and_exported(ui, head, tmp_path, monkeypatch):
    image, z = ui.main.inputs.layers[0], head.volume.shape[0] // 2
    corners = [(z, 19.6, 14.6), (z, 19.6, 30.4), (z, 40.4, 30.4), (z, 40.4, 14.6)]
    shapes = ui.viewer.add_shapes([[image.data_to_world(c) for c in corners]])
    ui.wait_until_idle()
    ui.main.inputs.mask.value = shapes
    ui.run_clustering()
    path = tmp_path / "a.seg.nrrd"
    monkeypatch.setattr(dialogs, "prompt_save_path", lambda *_: path)
    menus = ui.main.result.native.findChildren(QMenu)
    (export,) = [a for m in menus for a in m.actions() if "DICOM" in a.text()]
    export.trigger()
    ui.wait_until_idle()
    expected = np.zeros(head.volume.shape, bool)
    expected[z, 20:41, 15:31] = True
    np.testing.assert_array_equal(mr.load(path)["a.seg"] > 0, expected)


PLUGIN = "napari-mrclust"


def test_layer_writer_refuses_to_overwrite_input(
    plugin_viewer, head_directory, tmp_path
):
    viewer = plugin_viewer
    scan, mask, unused_path = (
        shutil.copy(head_directory / f"{name}.nii.gz", tmp_path)
        for name in ("t1", "brain", "truth")
    )
    image, region, unused_layer = (
        viewer.open(p, plugin=PLUGIN)[0] for p in (scan, mask, unused_path)
    )
    original_bytes = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OSError, match="is an input"):
        unused_layer.save(scan, plugin=PLUGIN)
    session = mr.show(mr.cluster(image, mask=region), viewer)
    for path in (scan, mask):
        with pytest.raises(OSError, match="is an input"):
            session.layer().save(path, plugin=PLUGIN)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_bytes
    unused_layer.data[20, 20, 20] = 99
    unused_layer.save(unused_path, plugin=PLUGIN)
    assert mr.load(unused_path)["truth"][20, 20, 20] == 99
