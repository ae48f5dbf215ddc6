"""Weighted points in feature space, the input of every method."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.errors import TooFewValues
from ..core.jit import jit, jit_sum

_MAX_UNSUMMARIZED_POINTS = 4096
"""Up to this many points serve as their own summary."""
_MAX_SUMMARY_POINTS = 32_768
"""Maximum number of grid cells, or subsampled points, in a summary."""
_MIN_SUMMARY_POINTS = 1000
"""A summary of fewer points is recomputed on a finer grid."""
_CELLS_PER_AXIS = {1: 4096, 2: 160}
"""Grid cells along each feature axis, by feature count."""
_DEFAULT_CELLS_PER_AXIS = 48


@dataclass(frozen=True, eq=False)
class Points:
    """Objects in feature space, scaled so that most values lie in 0..1.

    Attributes
    ----------
    x
        C-ordered float32, (feature, point).
    weights
        float32; how many objects each point stands for.
    block
        Voxels per object. Features run through each channel's voxels in turn.
    scatter
        The variance per feature that merging hid inside the points.
    painted
        Objects that the user labelled, with their `labels`.
    labels
        For painted points, the user's class number of each.
    priors
        Prior probabilities, (class, point), where the user gave maps.
    """

    x: np.ndarray
    weights: np.ndarray
    block: int = 1
    scatter: float = 0.0
    painted: Points | None = None
    labels: np.ndarray | None = None
    priors: np.ndarray | None = None

    @classmethod
    def from_array(cls, x: np.ndarray, block: int = 1) -> Points:
        """Create points of weight 1 from a (feature, point) array."""
        x = np.ascontiguousarray(x, np.float32)
        return cls(x, np.ones(x.shape[1], np.float32), block)

    def __len__(self) -> int:
        return self.x.shape[1]

    @property
    def feature_count(self) -> int:
        return self.x.shape[0]

    def take(self, rows: np.ndarray) -> Points:
        """Return the points at the indices `rows`."""
        return replace(
            self,
            x=self.x.take(rows, axis=1),
            weights=self.weights[rows],
            labels=None if self.labels is None else self.labels[rows],
            priors=None if self.priors is None else self.priors.take(rows, axis=1),
        )

    def subsample(self, size: int, rng: np.random.Generator) -> Points:
        """Draw about `size` points in proportion to weight, and reweight them."""
        if len(self) <= size:
            return self
        probabilities = np.empty(len(self))
        _compute_inclusion_probabilities(self.weights, size, probabilities)
        rows = (rng.random(len(self)) < probabilities).nonzero()[0]
        weights = (self.weights[rows] / probabilities[rows]).astype(np.float32)
        return replace(self.take(rows), weights=weights)

    @cached_property
    def summary(self) -> Points:
        """A few thousand weighted points that approximate all, one a grid cell.

        With many features few points share a cell, and a subsample is used instead.
        """
        if len(self) <= _MAX_UNSUMMARIZED_POINTS:
            return self
        if self.priors is None:
            cells = _CELLS_PER_AXIS.get(self.feature_count, _DEFAULT_CELLS_PER_AXIS)
            merged = self._merge_by_grid_cell(cells)
            # Classes that are close together, far from the rest, need finer cells.
            for finer_cells in (4 * cells, 16 * cells, 64 * cells):
                if (
                    merged is None
                    or len(merged) >= _MIN_SUMMARY_POINTS
                    or merged.scatter < 1e-12
                ):
                    break
                merged = self._merge_by_grid_cell(finer_cells) or merged
            if merged is not None:
                return merged
        return self.subsample(_MAX_SUMMARY_POINTS, np.random.default_rng(0))

    def _merge_by_grid_cell(self, cells: int) -> Points | None:
        """Merge points on a grid of `cells` per axis; None if too many remain."""
        low = self.x.min(axis=1)
        cells_per_unit = 1 / np.maximum(
            np.minimum(self.x.max(axis=1) - low, 1) / cells, 1e-9
        )
        max_cell_count = min(len(self), _MAX_SUMMARY_POINTS)
        keys, slots = (
            np.zeros(len(self), np.uint64),
            np.zeros(2 * _MAX_SUMMARY_POINTS, np.int32),
        )
        sums = np.empty((max_cell_count, self.feature_count + 1))
        cell_count, within_cell_variance = _accumulate_grid_cells(
            self.x, self.weights, low, cells_per_unit, keys, slots, sums
        )
        if cell_count < 0:
            return None
        return replace(
            self,
            x=np.ascontiguousarray(sums[:cell_count, :-1].T, np.float32),
            weights=sums[:cell_count, -1].astype(np.float32),
            scatter=self.scatter + max(within_cell_variance, 0) / self.feature_count,
        )

    def check_distinct_count(self, n_classes: int) -> None:
        """Raise `TooFewValues` if there are fewer than `n_classes` distinct points."""
        if (
            len(set(self.x[0, :: len(self) // (4 * n_classes) + 1].tolist()))
            >= n_classes
        ):
            return
        if len(np.unique(self.x[0])) >= n_classes:
            return
        distinct_count = np.unique(self.x, axis=1).shape[1]
        if distinct_count < n_classes:
            raise TooFewValues(
                f"The mask holds only {distinct_count} distinct "
                f"value{'s' * (distinct_count != 1)}, too few for {n_classes} classes."
            )


@jit_sum
def _compute_inclusion_probabilities(
    weights: np.ndarray, size: int, probabilities: np.ndarray
) -> None:
    """Write `probabilities` proportional to `weights`, at most 1, of sum `size`."""
    scale = 1.0
    for iteration in range(6):
        total = 0.0
        for i in range(len(weights)):
            probabilities[i] = (
                min(probabilities[i] * scale, 1.0) if iteration else weights[i]
            )
            total += probabilities[i]
        scale = size / total


@jit
def _accumulate_grid_cells(
    x: np.ndarray,
    weights: np.ndarray,
    low: np.ndarray,
    cells_per_unit: np.ndarray,
    keys: np.ndarray,
    slots: np.ndarray,
    sums: np.ndarray,
) -> tuple[int, float]:
    """Write the mean and weight of each grid cell's points in a row of `sums`.

    Return the cell count (-1 if `sums` has too few rows) and the within-cell variance.
    `slots` is an open-addressing hash table of 1-based rows. The key of a row is stored
    in `keys`, over that of an already processed point.
    """
    p, n = x.shape
    for f in range(p):
        for i in range(n):
            cell = np.uint64(np.int32((x[f, i] - low[f]) * cells_per_unit[f]))
            key = (keys[i] + cell + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            keys[i] = key ^ (key >> np.uint64(29))
    slot_mask, cell_count, squared_error, total_weight = len(slots) - 1, 0, 0.0, 0.0
    for i in range(n):
        slot = np.int64(keys[i] >> np.uint64(40)) & slot_mask
        while slots[slot] != 0 and keys[slots[slot] - 1] != keys[i]:
            slot = (slot + 1) & slot_mask
        if slots[slot] == 0:
            if cell_count == len(sums):
                return -1, 0.0
            keys[cell_count] = keys[i]
            for f in range(p + 1):
                sums[cell_count, f] = 0
            cell_count += 1
            slots[slot] = cell_count
        row, weight, square = np.uint64(slots[slot] - 1), np.float64(weights[i]), 0.0
        for f in range(p):
            sums[row, f] += weight * x[f, i]
            square += weight * x[f, i] * x[f, i]
        sums[row, p] += weight
        squared_error += square
    for i in range(cell_count):
        total_weight += sums[i, p]
        for f in range(p):
            sums[i, f] /= sums[i, p]
            squared_error -= sums[i, p] * sums[i, f] * sums[i, f]
    return cell_count, squared_error / total_weight
