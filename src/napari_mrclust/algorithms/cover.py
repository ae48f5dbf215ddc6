"""Distinct representatives: objects with many neighbours, none close to another."""

from math import ceil
from typing import Annotated, NamedTuple

import numpy as np
from annotated_types import Interval

from ..core.errors import InputError
from ..core.parameters import Help
from ..core.progress import check_cancelled
from .distances import compute_squared_distances
from .objects import PAPER_OBJECTS, estimate_neighbor_distance, format_limit_note
from .poles import GREY_LEVELS

Radius = Annotated[
    float,
    Interval(gt=0, le=255),
    Help("Objects this close are neighbours; in grey levels, of 255, per feature."),
]
MinNeighbors = Annotated[
    int,
    Interval(ge=1, le=PAPER_OBJECTS),
    Help("Neighbours that a representative needs, among every 4,000 objects."),
]
Widen = Annotated[
    bool,
    Help(
        "Widen the radius where objects are sparse, as with several channels, and "
        "always find two classes at least.",
        advanced=True,
    ),
]

_BATCH_ROWS = 128
_WIDENED_NEIGHBOR_FACTOR = 8
"""A widened radius gives half the objects this many times the neighbours needed."""


class Cover(NamedTuple):
    """The indices of the representatives, and notes for the user."""

    indices: list[int]
    notes: tuple[str, ...]


def find_representatives(
    x: np.ndarray,
    radius: float,
    min_neighbors: int,
    max_count: int,
    *,
    widen: bool,
    recount: bool,
) -> Cover:
    """Select representatives among (feature, object) data.

    `radius` is a root mean square over the features, in grey levels, and
    `min_neighbors` is per 4,000 objects.
    """
    unit = np.sqrt(len(x)) / GREY_LEVELS
    min_count = ceil(min_neighbors * x.shape[1] / PAPER_OBJECTS)
    scaled_radius = max(
        radius * unit,
        estimate_neighbor_distance(x, _WIDENED_NEIGHBOR_FACTOR * min_count)
        if widen
        else 0,
    )
    order = np.lexsort(x[::-1])
    x = np.ascontiguousarray(x[:, order])
    indices = find_greedy_cover(
        compute_adjacency(x, scaled_radius), min_count, max_count + 1, recount
    )
    notes = []
    if scaled_radius > radius * unit:
        notes.append(
            f"The radius was widened to {scaled_radius / unit:.1f} grey levels."
        )
    if len(indices) > max_count:
        notes.append(format_limit_note(max_count))
    if len(indices) < 2:
        if not widen:
            raise InputError(
                f"{'Only one' if indices else 'No'} distinct object has enough "
                f"neighbours within {radius:g} grey levels; change the radius, or "
                "lower min_neighbors."
            )
        first = indices[0] if indices else x.shape[1] // 2
        indices = [first, int(compute_squared_distances(x, x[:, [first]].T).argmax())]
        notes.append("The data hold no two dense regions, and were split in two.")
    return Cover(order[indices[:max_count]].tolist(), tuple(notes))


def compute_adjacency(x: np.ndarray, radius: float) -> np.ndarray:
    """Return the boolean matrix of object pairs closer than `radius`."""
    n = x.shape[1]
    adjacency = np.empty((n, n), bool)
    for start in range(0, n, _BATCH_ROWS):
        check_cancelled()
        rows = slice(start, start + _BATCH_ROWS)
        np.less(
            compute_squared_distances(x, x[:, rows].T),
            np.float32(radius**2),
            out=adjacency[rows],
        )
    return adjacency


def find_greedy_cover(
    adjacency: np.ndarray, min_count: int, max_count: int, recount: bool
) -> list[int]:
    """Repeatedly select the uncovered object with the most neighbours, and cover those.

    Ties go to the first. Stops when that object has fewer than `min_count` neighbours.
    With `recount`, only uncovered neighbours count.
    """
    counts = adjacency.sum(axis=0, dtype=np.int16)
    is_uncovered = np.ones(len(adjacency), bool)
    indices: list[int] = []
    while len(indices) < max_count:
        best = int(np.where(is_uncovered, counts, 0).argmax())
        if not is_uncovered[best] or counts[best] < min_count:
            break
        indices.append(best)
        if recount:
            counts -= adjacency[adjacency[best] & is_uncovered].sum(
                axis=0, dtype=np.int16
            )
        is_uncovered &= ~adjacency[best]
    return indices
