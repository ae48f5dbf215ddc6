"""Morphology on small grids, compared with scipy and scikit-image."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology

from napari_mrclust.spatial.morphology import (
    CROSS,
    Morphology,
    apply_area_opening,
    apply_majority_filter,
    dilate_mask,
    erode_mask,
    fill_holes_2d,
    make_ball_footprint,
    make_box_footprint,
    upsample_positive,
)


@pytest.mark.parametrize("axis", range(3))
def test_holes_are_filled_slice_by_slice(axis):
    mask = np.random.default_rng(axis).random((7, 9, 11)) < 0.6
    slices = [ndimage.binary_fill_holes(s) for s in np.moveaxis(mask, axis, 0)]
    assert np.array_equal(fill_holes_2d(mask, axis), np.stack(slices, axis))


def test_ball_footprint_is_isotropic_in_mm():
    assert np.array_equal(make_ball_footprint(np.full(3, 2.0), 6), morphology.ball(3))
    assert make_ball_footprint(np.array([5.0, 1, 1]), 3).shape == (1, 7, 7)
    assert Morphology(np.array([5.0, 1, 1]), (9, 9, 1)).make_ball(3).shape == (3, 7, 1)


@pytest.mark.parametrize("shape", [(9, 11, 13), (1, 12, 9), (3, 2, 1)])
@pytest.mark.parametrize(
    "footprint",
    [
        CROSS,
        CROSS[:, :, 1:2],
        make_box_footprint((3, 1, 5)),
        make_ball_footprint(np.array([2.5, 1, 1.2]), 4),
    ],
)
def test_dilation_and_erosion_match_scipy(shape, footprint):
    mask = np.random.default_rng(0).random(shape) < 0.02
    mask[0, 0, 0] = mask[-1, 1, -1] = True
    dilated = ndimage.binary_dilation(mask, footprint)
    assert np.array_equal(dilate_mask(mask, footprint), dilated)
    eroded = ndimage.binary_erosion(dilated, footprint, border_value=1)
    assert np.array_equal(erode_mask(dilated, footprint), eroded)


@pytest.mark.parametrize("size", [3, (1, 3, 3)])
def test_majority_filter_matches_uniform_filter(size):
    mask = np.random.default_rng(0).random((6, 7, 8)) < 0.4
    expected = ndimage.uniform_filter(mask.astype(float), size) > 0.35
    assert np.array_equal(apply_majority_filter(mask, size, 0.35), expected)


def test_upsampling_interpolates_linearly():
    coarse = np.random.default_rng(0).random((4, 5, 6), np.float32)
    factors, shape = (1, 2, 3), (4, 10, 17)
    upsampled = upsample_positive(coarse - 0.5, factors, shape)
    coordinates = (np.indices(shape).T - np.array(factors) // 2) / factors
    expected = (
        ndimage.map_coordinates(coarse, coordinates.T, order=1, mode="nearest") > 0.5
    )
    assert np.array_equal(upsampled, expected)
    assert np.array_equal(upsampled[1:3, 3:, 5:9], expected[1:3, 3:, 5:9])


@pytest.mark.parametrize("min_voxels", [1, 3, 7.5, 10_000])
def test_area_opening_keeps_only_large_components_at_every_threshold(min_voxels):
    rng = np.random.default_rng(3)
    dense = rng.integers(0, 60, (9, 11, 10)).astype(np.float32)
    flat_indices = np.flatnonzero(dense >= 45)
    opened = apply_area_opening(
        flat_indices, dense.take(flat_indices), dense.shape, min_voxels
    )
    for threshold in range(45, 60):
        components, _ = ndimage.label(dense >= threshold, np.ones((3, 3, 3)))
        large = (np.bincount(components.ravel()) >= min_voxels)[components] & (
            components > 0
        )
        np.testing.assert_array_equal(
            flat_indices[opened >= threshold], np.flatnonzero(large)
        )
