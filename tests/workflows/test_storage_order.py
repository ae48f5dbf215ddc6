"""Arrays are processed in their storage order, with equal results."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import napari_mrclust as mr
from napari_mrclust.core.raster import get_axis_order
from napari_mrclust.engine import tiles
from napari_mrclust.model import segmentation

MAPS = ("labels", "quantized", "typicality", "membership", "fractions", "anomaly")


def change_storage_order(array, order):
    """Return equal values, stored in `order` and reversed along one axis."""
    memory = np.ascontiguousarray(array.transpose(order)[:, ::-1])
    return memory[:, ::-1].transpose(np.argsort(order))


def apply_edits(result):
    voxel = result.findings(2)["voxel"][0]
    result = result.focus([1], "kmeans", region=np.indices(result.volume.shape)[0] > 18)
    return result.grow(voxel).paint([(0, 1, 2)], 1).drop_islands(ml=0.3)


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 2, 0), (2, 1, 0)])
@pytest.mark.parametrize("has_mask", [True, False])
def test_maps_and_scores_are_those_of_c_order(head, order, has_mask, monkeypatch):
    arrays = {name: c.astype(float) for name, c in head.volume.channels.items()}
    arrays["T1"][20, 24, 18:21] = np.nan
    spacing, mask = head.volume.spacing, head.brain if has_mask else "auto"
    expected = apply_edits(
        mr.cluster(mr.Volume.from_arrays(arrays, spacing), mask=mask)
    )
    monkeypatch.setattr(tiles, "TILE_VALUES", 60_000)
    monkeypatch.setattr(segmentation, "_BOX_VALUES", 50_000)
    arrays = {
        name: change_storage_order(array, order) for name, array in arrays.items()
    }
    result = apply_edits(mr.cluster(mr.Volume.from_arrays(arrays, spacing), mask=mask))
    assert get_axis_order(result.labels.compute()) == order
    for name in MAPS:
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name))
    np.testing.assert_array_equal(result.labels[3:30:2, 7], expected.labels[3:30:2, 7])
    for axis in range(3):
        actual_table, expected_table = (
            r.slices(axis).select_dtypes("number") for r in (result, expected)
        )
        np.testing.assert_allclose(actual_table, expected_table, rtol=1e-9)
    pd.testing.assert_frame_equal(result.measure(), expected.measure(), rtol=1e-9)
    assert result.components().equals(expected.components())


@pytest.mark.parametrize("options", [{}, {"smoothing": 1}, {"block": (1, 2, 2)}])
@pytest.mark.parametrize("format", ["nii.gz", "ome.zarr"])
def test_a_sagittal_file_is_saved_as_an_axial_one(
    head_files, tmp_path, options, format
):
    to_sagittal = nib.orientations.axcodes2ornt("PSR")
    files = [tmp_path / f"{file.name[:2]}.nii" for file in head_files]
    for source, file in zip(head_files, files, strict=True):
        image = nib.load(source)
        orientation = nib.orientations.ornt_transform(
            nib.io_orientation(image.affine), to_sagittal
        )
        nib.save(image.as_reoriented(orientation), file)
    expected = mr.cluster(mr.load(head_files), "fcm", **options)
    mr.cluster(mr.load(files), "fcm", **options).save(tmp_path / "out", format=format)
    for name in ("labels", "typicality"):
        (saved,) = mr.load(tmp_path / "out" / f"{name}.{format}").channels.values()
        np.testing.assert_array_equal(saved, getattr(expected, name))
