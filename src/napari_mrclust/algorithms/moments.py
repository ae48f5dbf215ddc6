"""Weighted means and covariances of classes, summed in float64."""

import numpy as np

from ..core.jit import jit, jit_sum
from .points import Points

_ACCUMULATOR_COUNT = 4
MIN_BLAS_FEATURES = 16
"""Feature count from which BLAS computes covariances faster than the kernel."""
_MIN_RELATIVE_WEIGHT = 1e-7
"""Points below this fraction of a class's largest weight are skipped."""
_BATCH_POINTS = 1024


def compute_class_means(
    points: Points, index: np.ndarray, previous: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's mean and weight; an empty class keeps `previous`."""
    sums = np.zeros((len(previous), points.feature_count + 1))
    _accumulate_class_sums(points.x, points.weights, index, sums)
    totals, means = sums[:, -1:], previous.astype(float)
    return np.divide(sums[:, :-1], totals, out=means, where=totals > 0), sums[:, -1]


def compute_weighted_means(
    x: np.ndarray, weights: np.ndarray, previous: np.ndarray
) -> np.ndarray:
    """Return means under (class, point) `weights`; an empty class keeps `previous`."""
    means = np.array(previous, float, order="C")
    _write_weighted_means(x, weights, means)
    return means


def compute_covariances(
    points: Points, weights: np.ndarray, centers: np.ndarray
) -> np.ndarray:
    """Return covariances about `centers` under (class, point) `weights`."""
    p = points.feature_count
    products = np.zeros((len(weights), p, p))
    if p < MIN_BLAS_FEATURES:
        _write_outer_products(
            points.x, weights, centers.astype(np.float32, order="C"), products
        )
    else:
        for class_weights, center, total in zip(
            weights, centers, products, strict=True
        ):
            # With many features classes hardly overlap, so most weights add nothing.
            rows = np.flatnonzero(
                class_weights > _MIN_RELATIVE_WEIGHT * class_weights.max()
            )
            for batch in np.array_split(rows, len(rows) // _BATCH_POINTS + 1):
                offsets, roots = (
                    np.empty((p, len(batch)), float),
                    np.sqrt(class_weights[batch], dtype=float),
                )
                _write_weighted_offsets(
                    points.x, batch, roots, center.astype(float), offsets
                )
                total += offsets @ offsets.T
    totals = np.maximum(weights.sum(axis=1, dtype=np.float64), 1e-300)
    return products / totals[:, None, None] + points.scatter * np.eye(p)


@jit
def _accumulate_class_sums(
    x: np.ndarray, weights: np.ndarray, index: np.ndarray, sums: np.ndarray
) -> None:
    # Consecutive points use separate accumulators, which breaks the dependency chain.
    lanes, count = (
        np.empty((len(sums), _ACCUMULATOR_COUNT)),
        np.uint64(_ACCUMULATOR_COUNT),
    )
    for f in range(len(x) + 1):
        for k in range(len(sums)):
            for lane in range(_ACCUMULATOR_COUNT):
                lanes[k, lane] = 0
        for i in range(np.uint64(len(index))):
            value = x[f, i] if f < len(x) else np.float32(1)
            lanes[index[i], i % count] += np.float64(weights[i]) * value
        for k in range(len(sums)):
            for lane in range(_ACCUMULATOR_COUNT):
                sums[k, f] += lanes[k, lane]


@jit_sum
def _write_weighted_means(
    x: np.ndarray, weights: np.ndarray, means: np.ndarray
) -> None:
    p, n = x.shape
    for k in range(len(weights)):
        mass = 0.0
        for i in range(n):
            mass += weights[k, i]
        for f in range(p if mass > 0 else 0):
            total = 0.0
            for i in range(n):
                total += np.float64(weights[k, i]) * x[f, i]
            means[k, f] = total / mass


@jit
def _write_weighted_offsets(
    x: np.ndarray,
    rows: np.ndarray,
    gains: np.ndarray,
    center: np.ndarray,
    out: np.ndarray,
) -> None:
    for f in range(len(x)):
        for i in range(len(rows)):
            out[f, i] = (x[f, np.uint64(rows[i])] - center[f]) * gains[i]


@jit_sum
def _write_outer_products(
    x: np.ndarray, weights: np.ndarray, centers: np.ndarray, out: np.ndarray
) -> None:
    p, n = x.shape
    for k in range(len(weights)):
        for f in range(p):
            for g in range(f + 1):
                total, cf, cg = 0.0, centers[k, f], centers[k, g]
                for i in range(n):
                    total += np.float64(weights[k, i]) * (
                        (x[f, i] - cf) * (x[g, i] - cg)
                    )
                out[k, f, g] = out[k, g, f] = total
