"""The number of passes over a lazy source, and equality with in-memory results."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr

import napari_mrclust as mr
from napari_mrclust.core import memory
from napari_mrclust.engine import spill, tiles
from napari_mrclust.model import segmentation
from napari_mrclust.results.storage.checksums import (
    compute_fingerprint,
    compute_volume_digest,
)
from napari_mrclust.results.storage.record import ResultRecord
from napari_mrclust.results.storage.save_pass import can_write_zarr_tiles
from napari_mrclust.results.storage.serialization import read_document


@pytest.fixture
def counted(head, monkeypatch):
    """Return the head as dask arrays, and a function that counts passes over them."""
    monkeypatch.setattr(tiles, "TILE_VALUES", 60_000)
    block_sizes = []

    def record_read(block):
        block_sizes.append(block.size)
        return block

    channels = {
        name: da.from_array(array, (8, 24, 40)).map_blocks(record_read, meta=array[:0])
        for name, array in head.volume.channels.items()
    }
    return replace(
        head.volume, channels=channels
    ), lambda: sum(block_sizes) / (3 * head.brain.size)


@pytest.mark.parametrize("on_disk", [False, True])
def test_labels_and_all_scores_take_one_pass(head, counted, on_disk, monkeypatch):
    monkeypatch.setattr(spill, "BUFFER_BYTES", 1 if on_disk else 2**25)
    volume, count_passes = counted
    result, expected = (mr.cluster(v, "fcm") for v in (volume, head.volume))
    assert count_passes() == 1
    assert result.fidelity().mse == pytest.approx(expected.fidelity().mse, rel=1e-12)
    assert result.sicm().ici == expected.sicm().ici
    pd.testing.assert_frame_equal(result.slices(1), expected.slices(1), rtol=1e-12)
    assert (result.labels.compute() == expected.labels.compute()).all()
    assert count_passes() == 2


@pytest.mark.parametrize("options", [{"block": (1, 2, 2)}, {"bias_correction": True}])
def test_spilled_voxels_give_same_sicm(head, counted, options):
    result, expected = (mr.cluster(v, **options) for v in (counted[0], head.volume))
    for arguments in ({"threshold": 7, "on": "voxels"}, {}):
        assert (
            result.sicm(**arguments).close == expected.sicm(**arguments).close
        ).all()


def test_full_disk_falls_back_to_extra_pass(head, counted, monkeypatch):
    monkeypatch.setattr(spill.SpillList, "has_capacity", lambda *_: False)
    volume, count_passes = counted
    assert mr.cluster(volume).sicm().ici == mr.cluster(head.volume).sicm().ici
    assert count_passes() == 3


@pytest.mark.parametrize("max_map_bytes", [0, 2**25])
def test_fit_and_save_take_two_passes(
    head, counted, max_map_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "MAX_IN_MEMORY_MAP_BYTES", max_map_bytes)
    volume, count_passes = counted
    mr.cluster(volume).save(tmp_path)
    assert count_passes() == 2
    expected, saved = mr.cluster(head.volume), mr.load_result(tmp_path)
    for name in ("labels", "typicality", "quantized"):
        np.testing.assert_array_equal(getattr(saved, name), getattr(expected, name))
    pd.testing.assert_frame_equal(saved.measure(), expected.measure(), rtol=1e-9)
    record = read_document(tmp_path / "result.json", ResultRecord)
    assert (record.fingerprint, record.digest) == (
        compute_fingerprint(volume),
        compute_volume_digest(volume),
    )


@pytest.mark.parametrize("box_values", [2**17, 2**22])
def test_typicality_is_written_to_zarr_in_same_pass(box_values, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MAX_IN_MEMORY_MAP_BYTES", 0)
    monkeypatch.setattr(tiles, "TILE_VALUES", 3 * 2**16)
    monkeypatch.setattr(segmentation, "_BOX_VALUES", box_values)
    values = np.random.default_rng(0).integers(1, 999, (2, 45, 70, 131), np.uint16)
    values[:, :, :32] = 0
    result = mr.cluster(da.from_array(values, (1, 32, 32, 64)), mask=values[0] > 0)
    assert can_write_zarr_tiles(tmp_path / "a.ome.zarr", result.segmentation)
    result.save(tmp_path, format="ome.zarr")
    stored = zarr.open_group(tmp_path / "typicality.ome.zarr", mode="r")
    expected = result.typicality.compute()
    np.testing.assert_array_equal(stored["0"], expected)
    means = expected[:44, :, :130].reshape(22, 2, 35, 2, 65, 2).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(stored["1"][:22, :, :65], means, rtol=1e-5)
