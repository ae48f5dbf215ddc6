"""k-means, its starts, and the weighted points that it works on."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris

import napari_mrclust as mr
from napari_mrclust.algorithms.initialization import (
    CenterFit,
    fit_with_restarts,
    initialize_kmeans_plusplus,
)
from napari_mrclust.algorithms.kmeans import run_lloyd
from napari_mrclust.algorithms.points import Points


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_lloyd_follows_scikit_learn_under_weights(rng):
    x, weights = rng.random((3, 800), np.float32), rng.random(800, np.float32) + 0.1
    start = x[:, :6].T.astype(float)
    peer = KMeans(6, init=start, n_init=1, tol=0).fit(x.T.astype(float), None, weights)
    actual = run_lloyd(Points(x, weights), start)
    assert_allclose(actual.centers, peer.cluster_centers_, atol=1e-6)
    assert actual.trace[-1] == pytest.approx(peer.inertia_ / weights.sum(), 1e-5)
    assert (np.diff(actual.trace) <= 1e-7).all()


def test_empty_class_moves_to_farthest_point():
    actual = run_lloyd(Points.from_array([[0, 1, 2, 30]]), np.array([[1.0], [-99.0]]))
    assert_allclose(actual.centers, [[1], [30]])


def test_kmeans_finds_published_iris_optimum(rng):
    fit = mr.KMeans().fit(Points.from_array(load_iris().data.T), rng)
    assert fit.trace[-1] * 150 == pytest.approx(78.8514, abs=1e-3)


def test_initialization_covers_blobs_and_skips_zero_weights(rng):
    x = np.append(np.repeat([0, 10, 20, 30], 50) + rng.normal(0, 0.1, 200), 999)
    points = Points(x[None].astype(np.float32), np.float32(x < 999))
    starts = initialize_kmeans_plusplus(points, 4, 20, rng)
    assert_allclose(np.sort(starts[..., 0]), [[0, 10, 20, 30]] * 20, atol=0.5)


def test_painted_means_start_first(rng):
    painted = replace(Points.from_array([[9, 1, 3]]), labels=np.array([7, 4, 4]))
    points = replace(Points.from_array([[2, 9, 50]]), painted=painted)
    assert_allclose(
        initialize_kmeans_plusplus(points, 3, 2, rng)[..., 0], [[2, 9, 50]] * 2
    )
    with pytest.raises(mr.InputError, match="2 classes are painted"):
        initialize_kmeans_plusplus(points, 1, 1, rng)


def test_best_restart_is_refined(rng):
    costs = []

    def keep_centers(points, centers, tol):
        costs.append(float(centers.sum()))
        return CenterFit(centers, costs[-1:])

    best = fit_with_restarts(
        keep_centers, Points.from_array(rng.random((2, 50))), 2, 6, 0.0, rng
    )
    assert best.centers.sum() == min(costs) < max(costs)


def test_a_summary_is_the_weighted_mean_of_each_grid_cell(rng):
    x = (rng.integers(12, size=(3, 9000)) * 4 + 0.25 + rng.random((3, 9000)) / 2) / 48
    x[:, :2] = [0, 1.01]
    points = Points(x.astype(np.float32), rng.random(9000, np.float32) + 1)
    cell = np.unique(np.floor(points.x * 48), axis=1, return_inverse=True)[1].ravel()
    weights = np.bincount(cell, points.weights)
    means = (
        np.array([np.bincount(cell, points.weights * v) for v in points.x]) / weights
    )
    summary = points.summary
    actual, theirs = np.argsort(summary.weights), np.argsort(weights)
    assert_allclose(summary.weights[actual], weights[theirs], 1e-6)
    assert_allclose(np.sort(summary.x), np.sort(means), atol=1e-6)
    hidden = np.average((points.x - means[:, cell]) ** 2, 1, points.weights).mean()
    assert summary.scatter == pytest.approx(hidden, 1e-3)


@pytest.mark.parametrize("features", [1, 2, 4, 12])
def test_a_summary_is_small_and_keeps_weight_mean_and_variance(features, rng):
    points = Points.from_array(rng.beta(2, 5, (features, 80_000)))
    summary = points.summary
    assert len(summary) < 34_000
    assert summary.weights.sum() == pytest.approx(80_000, 0.02)
    mean = np.average(summary.x, 1, summary.weights)
    assert_allclose(mean, points.x.mean(axis=1), 0.01)
    variance = np.average((summary.x.T - mean) ** 2, 0, summary.weights)
    assert_allclose(variance + summary.scatter, points.x.var(axis=1), 0.03)


def test_subsample_keeps_heavy_points_and_total_weight(rng):
    weights = np.ones(20_000, np.float32)
    weights[:5] = 5000
    few = Points(np.arange(20_000, dtype=np.float32)[None], weights).subsample(
        1000, rng
    )
    assert len(few) == pytest.approx(1000, 0.1)
    assert few.x[0, :5].tolist() == [0, 1, 2, 3, 4]
    assert few.weights.sum() == pytest.approx(weights.sum(), 0.05)


def test_too_few_distinct_points_are_refused():
    points = Points.from_array([[1, 1, 1, 1], [2, 2, 3, 3]])
    points.check_distinct_count(2)
    with pytest.raises(mr.InputError, match="only 2 distinct values, too few for 3"):
        points.check_distinct_count(3)
