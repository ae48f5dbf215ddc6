"""Distances, moments and rules against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from napari_mrclust.algorithms.degrees import (
    compute_fuzzy_memberships,
    compute_possibility,
    softmax,
)
from napari_mrclust.algorithms.distances import (
    argmin_over_classes,
    compute_squared_distances,
    find_nearest_centers,
    select_assigned,
)
from napari_mrclust.algorithms.moments import (
    compute_class_means,
    compute_covariances,
    compute_weighted_means,
)
from napari_mrclust.algorithms.points import Points
from napari_mrclust.algorithms.rule import CenterRule


@st.composite
def draw_case(draw):
    """Points and centres, with sizes on both sides of a tile's edge."""
    n = draw(st.sampled_from([1, 7, 511, 512, 513, 1300]))
    p, k = draw(st.integers(1, 7)), draw(st.sampled_from([1, 2, 13, 255]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return rng.random((p, n), np.float32), rng.random((k, p)), rng


def compute_reference_distances(x, centers, whiten=None):
    gaps = x - centers[:, :, None]
    return ((gaps if whiten is None else whiten @ gaps) ** 2).sum(axis=1)


@given(draw_case())
def test_distances(case):
    x, centers, rng = case
    full = rng.normal(size=(len(centers), len(x), len(x)))
    for whiten in (None, full, np.triu(full)):
        expected = compute_reference_distances(x, centers, whiten)
        assert_allclose(
            compute_squared_distances(x, centers, whiten), expected, 1e-4, 1e-6
        )


@given(draw_case())
def test_nearest(case):
    x, centers, _ = case
    index, squared = find_nearest_centers(x, centers)
    expected = compute_reference_distances(x, centers)
    assert_allclose(squared, expected.min(axis=0), 1e-4, 1e-7)
    assert_allclose(expected[index, np.arange(len(index))], squared, 1e-4, 1e-7)


def test_a_tie_goes_to_the_first_centre():
    x = np.array([[0, 1, 2]], np.float32)
    assert find_nearest_centers(x, np.array([[2.0], [0.0], [0.0]]))[0].tolist() == [
        1,
        0,
        0,
    ]


@given(draw_case(), st.integers(0, 600))
def test_distances_are_bitwise_independent_of_chunk_offset(case, cut):
    x, centers, rng = case
    rest, whiten = x[:, cut:].copy(), rng.random((len(centers), len(x), len(x)))
    assert_array_equal(
        find_nearest_centers(rest, centers)[1],
        find_nearest_centers(x, centers)[1][cut:],
    )
    for w in (None, whiten):
        assert_array_equal(
            compute_squared_distances(rest, centers, w),
            compute_squared_distances(x, centers, w)[:, cut:],
        )


@given(draw_case())
def test_argmin_and_select_assigned(case):
    x, centers, rng = case
    costs = rng.integers(9, size=(len(centers), x.shape[1])).astype(np.float32)
    assert_array_equal(argmin_over_classes(costs), costs.argmin(axis=0))
    assert_array_equal(
        select_assigned(costs, argmin_over_classes(costs)), costs.min(axis=0)
    )


@given(draw_case())
def test_class_means(case):
    x, previous, rng = case
    weights = rng.random(x.shape[1], np.float32) + 1
    index = rng.integers(len(previous), size=len(weights), dtype=np.uint8)
    means, totals = compute_class_means(Points(x, weights), index, previous)
    assert_allclose(totals, np.bincount(index, weights, len(previous)))
    for k, mean in enumerate(means):
        mine = index == k
        expected = (
            np.average(x[:, mine], 1, weights[mine]) if mine.any() else previous[k]
        )
        assert_allclose(mean, expected, 1e-5)


@given(draw_case())
def test_soft_means_and_covariances(case):
    x, centers, rng = case
    weights = rng.random((len(centers), x.shape[1]), np.float32) + 0.1
    fractions = weights / weights.sum(axis=1, keepdims=True, dtype=float)
    assert_allclose(compute_weighted_means(x, weights, centers), fractions @ x.T, 1e-6)
    assert_array_equal(compute_weighted_means(x, 0 * weights, centers), centers)
    gaps = x - centers[:, :, None]
    expected = (gaps * fractions[:, None]) @ gaps.swapaxes(1, 2) + 0.25 * np.eye(len(x))
    points = Points(x, np.ones(x.shape[1], np.float32), scatter=0.25)
    assert_allclose(compute_covariances(points, weights, centers), expected, atol=1e-6)


@pytest.mark.parametrize("exponent", [1.3, 2, 4])
def test_degrees_follow_their_formulas(exponent):
    d = np.random.default_rng(0).random((4, 100), np.float32) + 0.01
    power, penalty = 1 / (exponent - 1), np.array([[0.1], [0.2], [0.5], [2]])
    expected = 1 / ((d[:, None] / d) ** power).sum(axis=1)
    assert_allclose(compute_fuzzy_memberships(d, exponent), expected, 1e-5)
    expected = 1 / (1 + (d / penalty) ** power)
    assert_allclose(compute_possibility(d, penalty, exponent), expected, 1e-5)
    assert_allclose(softmax(500 * d), special.softmax(-500 * d, axis=0), atol=1e-6)


def test_classes_at_distance_zero_have_equal_membership():
    squared = np.array([[0, 0], [0, 1], [3, 2]], np.float32)
    assert_allclose(
        compute_fuzzy_memberships(squared, 2), [[0.5, 1], [0.5, 0], [0, 0]], atol=1e-9
    )


@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("by_typicality", [False, True])
def test_a_centre_rule(shaped, by_typicality):
    rng = np.random.default_rng(0)
    x, centers = rng.random((3, 900), np.float32), rng.random((4, 3))
    spread, whiten = rng.random(4) + 0.1, rng.random((4, 3, 3)) if shaped else None
    rule = CenterRule(
        centers=centers,
        spread=spread,
        whiten=whiten,
        typicality_gain=5,
        by_typicality=by_typicality,
    )
    d = compute_reference_distances(x, centers, whiten)
    t = 1 / (1 + 5 * d / spread[:, None])
    assert_array_equal(rule.assign(x), t.argmax(0) if by_typicality else d.argmin(0))
    assert_allclose(rule.compute_typicalities(x), t, 1e-4)
    for index in (rule.assign(x), rng.integers(4, size=900, dtype=np.uint8)):
        assert_allclose(
            rule.compute_assigned_typicality(x, index), t[index, np.arange(900)], 1e-4
        )
    assert_allclose(rule.take([2, 0]).compute_typicalities(x), t[[2, 0]], 1e-4)


def test_a_spread_is_the_weighted_mean_squared_distance():
    points = Points(np.array([[0, 2, 10]], np.float32), np.array([3, 1, 5], np.float32))
    rule = CenterRule.from_centers(np.array([[0.5], [10.0]]), points)
    assert rule.spread[0] == pytest.approx((3 * 0.25 + 2.25) / 4)
    assert 0 < rule.spread[1] < 1e-9


def test_a_vanishing_penalty_leaves_a_centre_fully_typical():
    squared = np.array([[0, 1]], np.float32)
    assert_allclose(
        compute_possibility(squared, np.array([[1e-60]]), 2), [[1, 0]], atol=1e-20
    )
