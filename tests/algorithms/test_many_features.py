"""Full covariances of many channels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from napari_mrclust.algorithms.distances import compute_squared_distances
from napari_mrclust.algorithms.moments import compute_covariances
from napari_mrclust.algorithms.points import Points

RNG = np.random.default_rng(0)
X = RNG.random((150, 1300), np.float32)
CENTERS = RNG.random((2, 150))


@pytest.mark.parametrize("shape", [np.tril, np.triu, lambda m: m * np.eye(150)])
def test_distances_match_reference_in_any_chunking(shape):
    whiten = shape(np.random.default_rng(1).normal(size=(2, 150, 150)))
    expected = ((whiten @ (X - CENTERS[:, :, None])) ** 2).sum(axis=1)
    actual = compute_squared_distances(X, CENTERS, whiten)
    assert_allclose(actual, expected, rtol=1e-4)
    for part in (slice(7, 8), slice(301, 1290)):
        assert (
            compute_squared_distances(X[:, part].copy(), CENTERS, whiten)
            == actual[:, part]
        ).all()


def test_covariances_are_numpys():
    weights = np.random.default_rng(2).random((2, 1300), np.float32) ** 30
    means = np.array([np.average(X, axis=1, weights=w.astype(float)) for w in weights])
    expected = [np.cov(X, aweights=w, bias=True) for w in weights]
    assert_allclose(
        compute_covariances(Points.from_array(X), weights, means), expected, atol=1e-7
    )
