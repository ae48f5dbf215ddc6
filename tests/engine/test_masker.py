import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_mrclust.engine.masker import Masker

AXIS_LENGTHS = st.integers(1, 6)


@st.composite
def random_masks(draw):
    shape = draw(st.tuples(AXIS_LENGTHS, AXIS_LENGTHS, st.integers(1, 150)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return rng.random(shape) < draw(st.sampled_from([0, 0.1, 0.5, 0.98, 1]))


@pytest.mark.parametrize("dtype", [bool, "u1", ">i2", "f4", "f8"])
@given(random_masks())
def test_gather_and_scatter_match_boolean_indexing(dtype, inside):
    values = np.random.default_rng(0).integers(0, 9, inside.shape[::-1]).astype(dtype).T
    masker = Masker(inside)
    assert np.array_equal(masker.gather_voxels(values), values[inside])
    scattered = masker.scatter_voxels(np.array([values[inside]] * 2))
    assert np.array_equal(scattered, [values * inside] * 2)


@pytest.mark.parametrize("dtype", [bool, "u1", "i2", ">i2", "i4", "f4", "i8", "c16"])
@given(random_masks(), st.tuples(*[st.sampled_from([1, -1, 2, -2])] * 3))
def test_gather_reads_flipped_and_strided_views(dtype, inside, steps):
    size = np.multiply(inside.shape, 2) + 3
    rng = np.random.default_rng(0)
    stored = rng.integers(0, 256, size.prod() * np.dtype(dtype).itemsize, np.uint8)
    stored = (stored % 2 if dtype is bool else stored).view(dtype).reshape(size)
    view = stored[tuple(slice(None, None, step) for step in steps)]
    view = view[tuple(slice(1, n + 1) for n in inside.shape)]
    assert Masker(inside).gather_voxels(view).tobytes() == view[inside].tobytes()


@given(random_masks())
def test_row_runs_list_voxels_in_c_order(inside):
    runs = Masker(inside).row_runs.astype(int).tolist()
    coordinates = [[z, y, x + i] for z, y, x, length in runs for i in range(length)]
    assert coordinates == np.argwhere(inside).tolist()
