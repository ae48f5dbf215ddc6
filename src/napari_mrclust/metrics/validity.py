"""Cluster validity indices, for choosing the number of classes."""

from typing import NamedTuple

import numpy as np

from ..algorithms.distances import compute_squared_distances, select_assigned
from ..algorithms.fuzzy import compute_center_distances
from ..algorithms.moments import compute_class_means
from ..algorithms.points import Points
from ..algorithms.rule import Rule


class ValidityIndex(NamedTuple):
    """The display name of a validity index, and its direction."""

    title: str
    higher_is_better: bool


INDICES = {
    "calinski_harabasz": ValidityIndex("Calinski-Harabasz", True),
    "davies_bouldin": ValidityIndex("Davies-Bouldin", False),
    "silhouette": ValidityIndex("Silhouette", True),
    "xie_beni": ValidityIndex("Xie-Beni", False),
    "partition_coefficient": ValidityIndex("Partition coefficient", True),
}

_MAX_SILHOUETTE_POINTS = 3000
"""Maximum number of points for the silhouette, whose cost is quadratic."""


def compute_validity_indices(points: Points, rule: Rule) -> dict[str, float]:
    """Return the Euclidean `INDICES` of `rule` on unweighted `points`.

    An index is NaN where it is not defined, as when one class takes every point.
    """
    index = rule.assign(points.x)
    subsample = np.random.default_rng(0).permutation(len(points))[
        :_MAX_SILHOUETTE_POINTS
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = (
            *_compute_crisp_indices(points, index, rule.centers),
            _compute_silhouette(points.x.take(subsample, axis=1), index[subsample]),
            *_compute_fuzzy_indices(points, rule),
        )
    return dict(zip(INDICES, map(float, scores), strict=True))


def _compute_crisp_indices(
    points: Points, index: np.ndarray, centers: np.ndarray
) -> tuple[float, float]:
    """Return Calinski-Harabasz and Davies-Bouldin for the assignment `index`."""
    means, sizes = compute_class_means(points, index, centers)
    squared_distances = select_assigned(
        compute_squared_distances(points.x, means), index
    )
    is_nonempty = sizes > 0
    radii = (
        np.bincount(index, np.sqrt(squared_distances), len(means))[is_nonempty]
        / sizes[is_nonempty]
    )
    means, sizes, k = means[is_nonempty], sizes[is_nonempty], is_nonempty.sum()
    if k < 2:
        return np.nan, np.nan
    between_scatter = sizes @ ((means - np.average(means, 0, sizes)) ** 2).sum(axis=1)
    similarity = (radii[:, None] + radii) / np.sqrt(compute_center_distances(means))
    return (
        between_scatter
        / (k - 1)
        / (squared_distances.sum(dtype=float) / (len(points) - k)),
        similarity.max(axis=1).mean(),
    )


def _compute_silhouette(x: np.ndarray, index: np.ndarray) -> float:
    """Return the mean silhouette of (feature, point) `x` with classes `index`."""
    _, index, sizes = np.unique(index, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return np.nan
    pairwise = compute_squared_distances(x, x.T)
    members = (index == np.arange(len(sizes))[:, None]).astype(np.float32)
    totals = members @ np.sqrt(pairwise, out=pairwise)
    intra_distance = (totals * members).sum(axis=0) / (sizes[index] - 1)
    nearest_class_distance = np.where(members > 0, np.inf, totals / sizes[:, None]).min(
        axis=0
    )
    # By convention a point that is alone in its class scores 0.
    return np.nan_to_num(
        (nearest_class_distance - intra_distance)
        / np.maximum(nearest_class_distance, intra_distance)
    ).mean()


def _compute_fuzzy_indices(points: Points, rule: Rule) -> tuple[float, float]:
    """Return the Xie-Beni index and Bezdek's partition coefficient."""
    squared_membership = rule.compute_memberships(points.x) ** 2
    error = (
        squared_membership * compute_squared_distances(points.x, rule.centers)
    ).sum(dtype=float) / len(points)
    return (
        error / compute_center_distances(rule.centers).min(),
        squared_membership.sum(dtype=float) / len(points),
    )
