import gc
import pickle
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_mrclust.core.regions import get_full_region, list_regions, make_chunks
from napari_mrclust.engine import spill
from napari_mrclust.engine.spill import SpillArray, SpillList


def make_random_array(rng):
    return rng.random(rng.integers(1, 9, rng.integers(3, 5)), np.float32)


def assert_regions_equal(source, expected, rng):
    source = pickle.loads(pickle.dumps(source))
    region = tuple(
        slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist()))
        for n in expected.shape
    )
    for key in (region, region[:1], region[:2], ...):
        np.testing.assert_array_equal(source[key], expected[key])


@given(seed=st.integers(0, 999), in_memory=st.booleans())
def test_regions_written_in_any_order_read_back(seed, in_memory):
    rng = np.random.default_rng(seed)
    array = make_random_array(rng)
    spilled = SpillArray(array.shape, array.dtype, in_memory=in_memory)
    block_shape = rng.integers(1, 5, array.ndim).tolist()
    for region in reversed(list_regions(make_chunks(array.shape, block_shape))):
        array[region] *= rng.integers(2)
        spilled.write(region, array[region])
    assert_regions_equal(spilled.to_source(), array, rng)


@given(seed=st.integers(0, 999), buffer_bytes=st.integers(4, 2000))
def test_stream_of_arbitrary_segments_reads_back(seed, buffer_bytes):
    rng = np.random.default_rng(seed)
    array = make_random_array(rng)
    segments = np.array_split(array.astype(">f4").ravel(), 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spill, "BUFFER_BYTES", buffer_bytes)
        source = SpillArray.store_stream(array.shape, ">f4", segments)
    assert_regions_equal(source, array, rng)


def test_truncated_stream_raises_eof_error():
    with pytest.raises(EOFError):
        SpillArray.store_stream((2, 2, 2), np.uint8, [np.ones(7)])


def test_stream_larger_than_free_disk_space_raises_before_reading():
    with pytest.raises(OSError, match="No space"):
        SpillArray.store_stream((2**20,) * 3, np.uint8, [])


def test_file_is_deleted_with_its_last_reader(tmp_path):
    array = np.arange(60).reshape(3, 4, 5).T
    source = SpillArray.store_source(array, tmp_path, "Copying")
    gc.collect()
    np.testing.assert_array_equal(source, array)
    del source
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_zero_block_uses_no_disk_space(tmp_path):
    spilled = SpillArray((4, 4, 4), np.float32, tmp_path)
    spilled.write(get_full_region((4, 4, 4)), np.zeros((4, 4, 4)))
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [0]


@pytest.mark.parametrize("buffer_bytes", [1, 2**20])
def test_list_returns_objects_by_index(buffer_bytes, monkeypatch):
    monkeypatch.setattr(spill, "BUFFER_BYTES", buffer_bytes)
    with closing(SpillList()) as items:
        for value in ("a", (1, 2), None):
            items.append(value)
        assert [items[index] for index in (2, 0, 1)] == [None, "a", (1, 2)]
