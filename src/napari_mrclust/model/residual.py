"""How far voxels lie from the centres of their classes, in input units.

A voxel's uint16 *slot* is its row in a (slot, channel) table of centres.
"""

import numpy as np

from ..core.jit import TypedArrays, as_typed_arrays, jit, load_as_float
from .segmentation import LabelledBox

_BATCH_VOXELS = 1024
"""Voxels that are converted to float64 at a time."""
_LANES = 8
"""Independent accumulators per sum, which break the dependency between additions."""


def compute_residuals(
    labelled: LabelledBox, slots: np.ndarray, centers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each masked voxel's distance from its centre, and each slot's channel
    sums.
    """
    squares = np.zeros(len(slots), float)
    sums = np.zeros((centers.shape[1], len(centers), _LANES))
    for values, column, out in zip(labelled.box.values, centers.T, sums, strict=True):
        _add_squares(as_typed_arrays(values), slots, column.copy(), squares, out)
    return np.sqrt(squares, out=squares), sums.sum(axis=2).T


def compute_box_residuals(labelled: LabelledBox) -> np.ndarray:
    """Return the (z, y, x) distances of voxels from their class centres."""
    centers = np.insert(labelled.segmentation.centers, 0, 0, axis=0)
    distances, _ = compute_residuals(labelled, labelled.rows.astype(np.uint16), centers)
    return labelled.box.scatter_voxels(distances.astype(np.float32))


def count_channels_within(
    channels: list[np.ndarray],
    slots: np.ndarray,
    centers: np.ndarray,
    tolerances: np.ndarray,
) -> np.ndarray:
    """Count each voxel's channels that are within `tolerances` of its centre."""
    hits = np.zeros(len(slots), np.uint16)
    for values, column, tolerance in zip(channels, centers.T, tolerances, strict=False):
        _add_hits(as_typed_arrays(values), slots, column.copy(), tolerance, hits)
    return hits


@jit
def _add_squares(
    stored: TypedArrays,
    slots: np.ndarray,
    centers: np.ndarray,
    squares: np.ndarray,
    sums: np.ndarray,
) -> None:
    values = np.empty(_BATCH_VOXELS)
    for first in range(0, len(slots), _BATCH_VOXELS):
        start, size = (
            np.uint64(first),
            np.uint64(min(_BATCH_VOXELS, len(slots) - first)),
        )
        load_as_float(stored, start, size, values)
        for i in range(size):
            value, slot = values[i], slots[start + i]
            squares[start + i] += (value - centers[slot]) ** 2
            sums[slot, i % np.uint64(_LANES)] += value


@jit
def _add_hits(
    stored: TypedArrays,
    slots: np.ndarray,
    centers: np.ndarray,
    tolerance: float,
    hits: np.ndarray,
) -> None:
    values = np.empty(_BATCH_VOXELS)
    for first in range(0, len(slots), _BATCH_VOXELS):
        start, size = (
            np.uint64(first),
            np.uint64(min(_BATCH_VOXELS, len(slots) - first)),
        )
        load_as_float(stored, start, size, values)
        for i in range(size):
            hits[start + i] += abs(values[i] - centers[slots[start + i]]) <= tolerance
