"""Labels straight from the channels, and only within a mask's bounds."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_mrclust as mr


def make_channels(seed, count, shape):
    """Of mixed types, each flipped its own way."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["u1", "i2", "u2", "i4", ">u2"], count)
    return [
        np.flip(rng.integers(0, 250, shape).astype(kind), rng.integers(3))
        for kind in kinds
    ]


@given(st.integers(0, 999), st.integers(1, 5), st.integers(2, 9))
def test_labels_are_the_nearest_centres(seed, count, classes):
    shape = (9, 40, 131)
    channels = make_channels(seed, count, shape)
    mask = np.random.default_rng(seed).random(shape) < 0.9
    method = mr.KMeans(n_clusters=classes, n_init=1, max_iter=2)
    result = mr.cluster(channels, method, mask=mask, scaling="shared")
    labels, values = result.labels.compute(), np.stack(channels, -1)[mask]
    distances = np.linalg.norm(values[:, None] - result.centers, axis=2)
    assigned_distances = distances[np.arange(len(distances)), labels[mask] - 1]
    assert (assigned_distances <= distances.min(axis=1) + 1e-3).all()
    assert not labels[~mask].any()


@pytest.mark.parametrize("options", [{}, {"smoothing": 1}, {"block": (1, 2, 2)}])
@pytest.mark.parametrize(
    "name", ["labels", "quantized", "typicality", "membership", "fractions", "residual"]
)
def test_in_memory_and_lazy_masks_give_equal_maps(head, name, options):
    mask = np.zeros_like(head.brain)
    mask[17:24, 21:30, 13:22] = True
    near, far = (
        getattr(mr.cluster(head.volume, mask=input_mask, **options), name)
        for input_mask in (mask, da.from_array(mask, 16))
    )
    assert near.raster.support is not None
    assert far.raster.support is None
    np.testing.assert_array_equal(near.compute(), far.compute())


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_mask_excludes_only_non_finite_voxels(head, dtype):
    channels = [np.where(head.brain, c, np.nan) for c in head.volume.channels.values()]
    channels = [c.astype(dtype) for c in (*channels, np.ones(head.brain.shape))]
    channels[0][20, 24, 20], channels[3][21, 24, 20] = np.inf, np.nan
    expected = head.brain.copy()
    expected[20:22, 24, 20] = False
    labels = mr.cluster(channels, mask=head.brain).labels.compute()
    assert np.array_equal(labels > 0, expected)
