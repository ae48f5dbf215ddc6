"""k-means++ initialization, and selection of the best of several restarts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError
from ..core.jit import jit_sum
from ..core.progress import check_cancelled, report_progress
from .moments import compute_class_means
from .points import Points

_TRIAL_POINTS = 1500
"""Points on which each restart is tried."""
_TRIAL_TOLERANCE = 2e-3
"""Centre movement at which a trial stops; it only has to identify its optimum."""
_SAME_OPTIMUM_DISTANCE = 5 * _TRIAL_TOLERANCE
"""Trials whose centres differ by at most this, in scaled units, found one optimum."""


class CenterFit(NamedTuple):
    """The final centres, and the objective after each iteration."""

    centers: np.ndarray
    trace: list[float]


def fit_with_restarts(
    optimize: Callable[[Points, np.ndarray, float], CenterFit],
    points: Points,
    n_clusters: int,
    n_init: int,
    tol: float,
    rng: np.random.Generator,
) -> CenterFit:
    """Try `n_init` initializations on a subsample, and refine the best on all points.

    ``optimize(points, centers, tol)`` iterates until no centre moves more than `tol`.
    """
    points.check_distinct_count(n_clusters)
    summary = points.summary
    subsample = summary.subsample(max(_TRIAL_POINTS, 40 * n_clusters), rng)
    trials = []
    for trial, initial_centers in enumerate(
        initialize_kmeans_plusplus(subsample, n_clusters, n_init, rng)
    ):
        report_progress("Fitting", trial, n_init + 1)
        trials.append(optimize(subsample, initial_centers, max(tol, _TRIAL_TOLERANCE)))
    best, *alternatives = _select_distinct_optima(trials)
    if alternatives:  # Compare on all points, since a trial overfits its subsample.
        costs = [optimize(summary, c, np.inf).trace[-1] for c in (best, *alternatives)]
        best = (best, *alternatives)[int(np.argmin(costs))]
    report_progress("Fitting", n_init, n_init + 1)
    return optimize(summary, best, tol)


def _select_distinct_optima(trials: list[CenterFit]) -> list[np.ndarray]:
    """Return the centres of the best trial, then those of trials at another optimum."""
    best_index = min(range(len(trials)), key=lambda i: trials[i].trace[-1])
    sorted_centers = np.sort([trial.centers for trial in trials], axis=1)
    (distinct_indices,) = (
        np.abs(sorted_centers - sorted_centers[best_index]).max(axis=(1, 2))
        > _SAME_OPTIMUM_DISTANCE
    ).nonzero()
    return [trials[i].centers for i in (best_index, *distinct_indices)]


def initialize_kmeans_plusplus(
    points: Points, n_clusters: int, restart_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (restart, class, feature) initial centres, chosen by greedy k-means++.

    The means of painted classes, if there are any, come first in each set.
    """
    centers, painted_count = (
        np.empty((restart_count, n_clusters, points.feature_count)),
        0,
    )
    if points.painted is not None:
        means = compute_painted_means(points.painted)[1]
        painted_count = len(means)
        if painted_count > n_clusters:
            raise InputError(
                f"{painted_count} classes are painted, but n_clusters is {n_clusters}."
            )
        centers[:, :painted_count] = means
    candidate_count = 2 + int(np.log(n_clusters))
    draw_count = (
        (n_clusters - painted_count) * candidate_count
        if painted_count
        else (n_clusters - 1) * candidate_count + 1
    )
    work_buffer = np.zeros((5, max(points.x.shape)), np.float32)
    for restart_centers in centers:
        check_cancelled()
        uniforms = rng.random(draw_count, np.float32)
        _add_greedy_centers(
            points.x,
            points.weights,
            painted_count,
            candidate_count,
            uniforms,
            work_buffer,
            restart_centers,
        )
    return centers


def compute_painted_means(painted: Points) -> tuple[np.ndarray, np.ndarray]:
    """Return the painted label values, and the mean of the points of each."""
    assert painted.labels is not None
    labels, index = np.unique(painted.labels, return_inverse=True)
    empty = np.zeros((len(labels), painted.feature_count))
    return labels, compute_class_means(painted, index.astype(np.uint8), empty)[0]


@jit_sum
def _add_greedy_centers(
    x: np.ndarray,
    weights: np.ndarray,
    fixed_count: int,
    candidate_count: int,
    uniforms: np.ndarray,
    work_buffer: np.ndarray,
    centers: np.ndarray,
) -> None:
    """Fill the rows of `centers` after `fixed_count`, using random `uniforms`."""
    (p, n), draw_index = x.shape, 0
    distances, best_distances, new_distances, cumulative, candidate = (
        work_buffer[0],
        work_buffer[1],
        work_buffer[2],
        work_buffer[3],
        work_buffer[4],
    )
    for i in range(n):
        distances[i] = np.inf
    for k in range(len(centers)):
        total, min_cost = 0.0, np.inf
        for i in range(n * (k >= fixed_count)):
            total += weights[i] * (distances[i] if k else np.float32(1))
            cumulative[i] = total
        for _ in range(candidate_count if k and k >= fixed_count else 1):
            low, high = 0, (n - 1) * (k >= fixed_count)
            # Sample a point with probability proportional to its error.
            while low < high:
                midpoint = (low + high) // 2
                is_past = (
                    cumulative[midpoint] > uniforms[draw_index] * cumulative[n - 1]
                )
                low, high = (low, midpoint) if is_past else (midpoint + 1, high)
            draw_index += k >= fixed_count
            for f in range(p):
                candidate[f] = x[f, low] if k >= fixed_count else centers[k, f]
            cost = _evaluate_candidate(x, weights, candidate, distances, new_distances)
            if cost < min_cost or min_cost == np.inf:
                min_cost, best_distances, new_distances = (
                    cost,
                    new_distances,
                    best_distances,
                )
                for f in range(p * (k >= fixed_count)):
                    centers[k, f] = candidate[f]
        distances, best_distances = best_distances, distances


@jit_sum
def _evaluate_candidate(
    x: np.ndarray,
    weights: np.ndarray,
    center: np.ndarray,
    distances: np.ndarray,
    new_distances: np.ndarray,
) -> float:
    """Write the minimum squared distances with `center` added; return their sum."""
    total = np.float32(0)
    for f in range(len(x)):
        row, c = x[f], center[f]
        for i in range(len(row)):
            new_distances[i] = (new_distances[i] if f else total) + (row[i] - c) * (
                row[i] - c
            )
    for i in range(len(weights)):
        error = distances[i] if distances[i] < new_distances[i] else new_distances[i]
        new_distances[i], total = error, total + weights[i] * error
    return np.float64(total)
