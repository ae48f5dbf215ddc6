import pickle
from itertools import permutations

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from napari_mrclust.core import raster, regions
from napari_mrclust.engine.lazy import as_lazy_array

ARRAY = np.arange(5 * 6 * 7).reshape(5, 6, 7)


@given(npst.basic_indices(ARRAY.shape, allow_newaxis=True))
def test_indexing_agrees_with_numpy(key):
    source = raster.as_raster(da.from_array(ARRAY, (2, 4, 3)))
    assert np.array_equal(source[key], ARRAY[key])
    assert np.array_equal(np.asarray(as_lazy_array(source)[key]), ARRAY[key])


@given(st.permutations(range(3)))
def test_transposing_agrees_with_numpy(axes):
    transposed = raster.transpose_source(raster.as_raster(ARRAY), tuple(axes))
    assert np.array_equal(transposed[1:4, ::-1], ARRAY.transpose(axes)[1:4, ::-1])


@given(
    npst.array_shapes(min_dims=3, max_dims=3, max_side=12),
    st.integers(1, 400),
    st.integers(1, 5),
)
def test_split_covers_each_voxel_once(shape, max_voxels, min_length):
    covered = np.zeros([n + 2 for n in shape], int)
    region = tuple(slice(1, n + 1) for n in shape)
    for tile in regions.split_region(region, max_voxels, min_length):
        covered[tile] += 1
    assert (covered[region] == 1).all()
    assert covered.sum() == np.prod(shape)


def test_slice_along_any_axis_reads_only_that_slice():
    requested_shapes = []

    def read_zeros(region):
        requested_shapes.append(regions.get_region_shape(region))
        return np.zeros(requested_shapes[-1])

    array = as_lazy_array(
        raster.Raster(read_zeros, (300, 300, 300), np.dtype(float), (1, 1, 1))
    )
    assert array.npartitions > 1
    assert not requested_shapes
    for axis in range(3):
        np.asarray(array[(slice(None),) * axis + (7,)])
    assert requested_shapes == [(1, 300, 300), (300, 1, 300), (300, 300, 1)]


def test_lazy_array_is_a_read_only_dask_array():
    array = as_lazy_array(ARRAY)
    assert (array + 1).sum().compute() == (ARRAY + 1).sum()
    assert np.array_equal(pickle.loads(pickle.dumps(array)).compute(), ARRAY)
    assert np.array_equal(array[[3, 1]].compute(), ARRAY[[3, 1]])
    with pytest.raises(TypeError, match="read-only"):
        array[0] = 1


@pytest.mark.parametrize("axes", list(permutations(range(3))))
def test_row_major_conversion_preserves_values(axes):
    array = np.arange(4 * 5 * 6).reshape(4, 5, 6)[::-1].transpose(axes)
    transposed = raster.to_row_major(array)
    assert np.array_equal(transposed, array)
    assert np.argmin(np.abs(transposed.strides)) != 0
