import numpy as np
import pytest
from scipy import ndimage

from napari_mrclust.spatial.registration import (
    ATLAS_CLASS_COUNT,
    ControlGrid,
    Likelihood,
    ProbabilityMaps,
    fit_affine,
    fit_warp,
    transform_points,
)

CONTROL_GRID = ControlGrid(np.zeros(3), (9, 9, 9), 10.0)


@pytest.fixture(scope="module")
def maps():
    """Blobs of every class, on 2 mm voxels."""
    noise = np.random.default_rng(0).normal(size=(41, 41, 41, ATLAS_CLASS_COUNT))
    odds = np.exp(ndimage.gaussian_filter(noise, (3, 3, 3, 0)) * 150)
    probabilities = odds / odds.sum(axis=-1, keepdims=True)
    return ProbabilityMaps((probabilities * 255).astype(np.uint8), np.zeros(3), 2.0)


def simulate_scan(maps, transform, count=20_000):
    """Return points and intensity bins of a scan that `transform` aligns to `maps`."""
    rng = np.random.default_rng(1)
    points = rng.uniform(12, 68, (3, count)).astype(np.float32)
    class_bins = rng.permutation(ATLAS_CLASS_COUNT) * 4 + 2
    bins = class_bins[
        maps.interpolate_at(transform(points)).argmax(axis=0)
    ] + rng.integers(-2, 3, count)
    return points, bins


def test_probability_interpolation_matches_scipy(maps):
    points = np.random.default_rng(0).uniform(-10, 90, (3, 500))
    expected = [
        ndimage.map_coordinates(class_map / 255, points / 2, order=1)
        for class_map in np.moveaxis(maps.values, -1, 0)
    ]
    assert np.allclose(maps.interpolate_at(points), expected, atol=1e-4)


def test_displacement_interpolation_matches_scipy():
    rng = np.random.default_rng(0)
    nodes, points = rng.normal(size=(3, 9, 9, 9)), rng.uniform(-20, 100, (3, 500))
    shifts = [
        ndimage.map_coordinates(n, points / 10, order=1, mode="nearest") for n in nodes
    ]
    assert np.allclose(
        CONTROL_GRID.displace_points(nodes, points), points + shifts, atol=1e-2
    )


def test_gradient_matches_finite_differences(maps):
    points, bins = simulate_scan(maps, lambda p: p + 2)
    likelihood = Likelihood(maps, bins)
    likelihood.update_histograms(points)
    gradients = likelihood(points)[1].sum(axis=1)
    for step, gradient in zip(0.05 * np.eye(3)[:, :, None], gradients, strict=True):
        difference = likelihood(points + step)[0] - likelihood(points - step)[0]
        assert difference / 0.1 == pytest.approx(gradient, rel=0.03)


def test_affine_is_recovered_for_arbitrary_contrast(maps):
    expected = np.array([[1.04, 0.05, 0, -2], [-0.05, 0.97, 0.02, 5], [0, 0, 1.02, -3]])
    points, bins = simulate_scan(maps, lambda p: transform_points(expected, p))
    fitted, _ = fit_affine(
        Likelihood(maps, bins), points, np.eye(3, 4), lambda m: (0, 0 * m), 6, 10
    )
    assert (
        np.abs(
            transform_points(fitted, points) - transform_points(expected, points)
        ).mean()
        < 0.15
    )


def test_smooth_warp_is_recovered(maps):
    expected = 3 * np.sin(np.indices(CONTROL_GRID.shape)[[1, 2, 0]] / 1.5)
    points, bins = simulate_scan(
        maps, lambda p: CONTROL_GRID.displace_points(expected, p)
    )
    fitted = fit_warp(
        Likelihood(maps, bins), points, CONTROL_GRID, 0 * expected, 0.3, 5, 10
    )
    errors = CONTROL_GRID.displace_points(
        fitted, points
    ) - CONTROL_GRID.displace_points(expected, points)
    assert np.abs(errors).mean() < 0.35
