import dask.array as da
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from napari_mrclust.core.regions import find_bounding_box
from napari_mrclust.engine import tiles
from napari_mrclust.engine.sampling import sample_voxels

SHAPE = (13, 17, 19)
FLAT_INDICES = np.arange(np.prod(SHAPE)).reshape(SHAPE)
BLOCK_SHAPES = st.tuples(*[st.integers(1, 3)] * 3)


@given(
    st.tuples(*[st.integers(4, 19)] * 3),
    st.integers(1, 60),
    BLOCK_SHAPES,
    st.integers(0, 2**62),
)
def test_sample_is_independent_of_chunking(chunks, stride, block, seed):
    in_memory_sample = sample_voxels([FLAT_INDICES], stride, seed, block)
    original_tile_values, tiles.TILE_VALUES = tiles.TILE_VALUES, 4000
    try:
        tiled_sample = sample_voxels(
            [da.from_array(FLAT_INDICES, chunks)], stride, seed, block
        )
    finally:
        tiles.TILE_VALUES = original_tile_values
    assert np.array_equal(in_memory_sample.flat_indices, tiled_sample.flat_indices)
    assert np.array_equal(in_memory_sample.values[0], tiled_sample.values[0])


def test_each_stratum_yields_one_voxel_at_uniform_offset():
    sample = sample_voxels([FLAT_INDICES], 13, seed=1)
    assert np.array_equal(sample.values[0][0], sample.flat_indices)
    assert np.array_equal(sample.flat_indices // 13, np.arange(FLAT_INDICES.size // 13))
    assert stats.chisquare(np.bincount(sample.flat_indices % 13)).pvalue > 0.01
    assert not np.array_equal(
        sample.flat_indices, sample_voxels([FLAT_INDICES], 13, seed=2).flat_indices
    )


def test_block_values_use_edge_padding():
    padded = np.pad(FLAT_INDICES, [(0, 0), (0, 1), (0, 1)], "edge")
    expected = [padded[:, y::2, x::2].ravel() for y in (0, 1) for x in (0, 1)]
    assert np.array_equal(
        sample_voxels([FLAT_INDICES], 1, 0, (1, 2, 2)).values[0], expected
    )


@given(st.integers(1, 40), st.integers(1, 4), st.permutations(range(3)), st.booleans())
def test_where_and_stratum_step_select_subset_of_full_sample(
    stride, stratum_step, order, lazy
):
    mask = (FLAT_INDICES % 3 == 0) & (FLAT_INDICES > 2000) & (FLAT_INDICES % 19 < 9)
    reference = sample_voxels([FLAT_INDICES], stride, 7).flat_indices
    expected = reference[
        mask.take(reference) & (reference // stride % stratum_step == 0)
    ]
    stored = (
        FLAT_INDICES.transpose(order)[::-1].copy()[::-1].transpose(np.argsort(order))
    )
    source = da.from_array(stored, 6) if lazy else stored
    sample = sample_voxels([source], stride, 7, where=mask, stratum_step=stratum_step)
    assert np.array_equal(sample.flat_indices, expected)
    assert np.array_equal(sample.values[0][0], expected)


@given(
    st.integers(1, 40), BLOCK_SHAPES, st.booleans(), st.sampled_from([bool, "i2", "f4"])
)
def test_bounds_do_not_change_sample(stride, block, tight, dtype):
    mask = np.zeros(SHAPE, dtype, order="F" if stride % 2 else "C")
    mask[4:9, 5 : 6 + stride // 3, 7:16] = -1
    bounds = find_bounding_box(mask, tight)
    assert np.count_nonzero(mask[bounds]) == np.count_nonzero(mask)
    assert mask[bounds].all() or not tight

    def select_in_mask(sample):
        return sample.values[1].any(axis=0)

    reference = sample_voxels([FLAT_INDICES, mask], stride, 3, block, select_in_mask)
    bounded_sample = sample_voxels(
        [FLAT_INDICES, mask], stride, 3, block, select_in_mask, mask, bounds=bounds
    )
    assert np.array_equal(bounded_sample.flat_indices, reference.flat_indices)
    assert np.array_equal(bounded_sample.values[0], reference.values[0])
