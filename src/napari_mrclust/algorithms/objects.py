"""Object sampling and parameters shared by iLIAC, DAAC and ONM."""

from typing import Annotated

import numpy as np
from annotated_types import Interval

from ..core.limits import MAX_CLASSES
from ..core.parameters import Help
from .distances import compute_squared_distances, find_nearest_centers
from .points import Points
from .rule import CenterRule

PAPER_OBJECTS = 4000
"""The paper's counts are for a slice of about this many blocks."""
_QUERY_POINTS = 200

ObjectCount = Annotated[
    int,
    Interval(ge=100, le=16_384),
    Help(
        "Objects drawn to find the classes, however large the volume is.",
        label="Objects",
        advanced=True,
    ),
]
MaxClasses = Annotated[
    int, Interval(ge=2, le=MAX_CLASSES), Help("Most classes to find.")
]
MinClassFraction = Annotated[
    float,
    Interval(ge=0, le=0.5),
    Help("A class with less than this share of the objects joins the others."),
]


def sample_objects(points: Points, count: int, rng: np.random.Generator) -> Points:
    """Sample up to `count` points in order, at least two of them distinct."""
    points.check_distinct_count(2)
    if len(points) <= count:
        return points
    rows = np.sort(rng.choice(len(points), count, replace=False))
    sampled = points.x[:, rows]
    if not np.ptp(sampled, axis=1).any():
        rows[-1] = find_nearest_centers(points.x, sampled[:, :1].T)[1].argmax()
    return points.take(rows)


def compute_channel_means(points: Points) -> np.ndarray:
    """Return each object's mean over its block, (channel, object)."""
    return points.x.reshape(-1, points.block, len(points)).mean(axis=1)


def estimate_principal_axis(x: np.ndarray) -> np.ndarray:
    """Estimate the principal axis of (feature, object) data by power iteration."""
    centered = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    axis = np.eye(1, len(x), int(centered.var(axis=1).argmax()))[0]
    for _ in range(8):
        next_axis = np.einsum("fn,n", centered, np.einsum("f,fn", axis, centered))
        if length := np.linalg.norm(next_axis):
            axis = next_axis / length
    return axis


def estimate_neighbor_distance(x: np.ndarray, k: int) -> float:
    """Return the median distance from a distinct object to its `k`-th neighbour.

    Duplicates count once, so that a constant background does not dominate.
    """
    queries = np.unique(x[:, :: x.shape[1] // (8 * _QUERY_POINTS) + 1], axis=1)
    squared = compute_squared_distances(
        x, queries[:, :: queries.shape[1] // _QUERY_POINTS + 1].T
    )
    k = min(k, x.shape[1] // 4)
    return float(np.sqrt(np.median(np.partition(squared, k)[:, k])))


def build_nearest_center_rule(centers: np.ndarray, points: Points) -> CenterRule:
    """Return a nearest-centre rule of the `centers` that have any point."""
    summary = points.summary
    occupied = np.unique(find_nearest_centers(summary.x, centers)[0])
    return CenterRule.from_centers(
        centers[occupied] if len(occupied) > 1 else centers, summary
    )


def format_limit_note(max_classes: int) -> str:
    """Return the note that `max_classes`, and not the data, set the class count."""
    return f"The class count was held to the limit of {max_classes}."
