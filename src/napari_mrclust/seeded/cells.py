"""The coarse grid of cells on which an object is solved."""

from itertools import product

import numpy as np
from scipy import ndimage

from .kernels import propagate_distances, write_edge_lengths

_MAX_CELLS = 75_000
"""Cells in a grid, which bounds the time of a solve whatever the object's size."""
_BARRIER = 1e4
"""Length of an edge into the padding; longer than any path inside the grid."""
_STEPS = np.array(
    [s for s in product((-1, 0, 1), repeat=3) if s > (0, 0, 0) and 0 in s]
)
"""Half of the 18-neighbourhood, starting with the step along x."""
_INTERIOR = (slice(1, -1),) * 3


class CellGrid:
    """Blocks of voxels that cover a box, as nearly cubic as the spacing allows.

    Cell arrays are flattened, with one cell of padding on every face.

    Attributes
    ----------
    factors, spacing
        Voxels and mm per cell, along (z, y, x).
    is_inside
        False for the padding.
    """

    def __init__(self, box_shape: np.ndarray, voxel_spacing: np.ndarray) -> None:
        factors = np.ones(3, int)
        while np.prod(-(-box_shape // factors)) > _MAX_CELLS:
            sizes = np.where(factors < box_shape, factors * voxel_spacing, np.inf)
            factors[sizes.argmin()] += 1
        self.box_shape, self.factors = box_shape, factors
        self.spacing = factors * voxel_spacing
        self.shape = tuple((-(-box_shape // factors) + 2).tolist())
        self.strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1])
        self.is_inside = np.pad(np.ones(np.subtract(self.shape, 2), bool), 1).ravel()

    def locate_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Return the sorted cells that contain (voxel, 3) indices into the box."""
        return np.unique((voxels // self.factors + 1) @ self.strides)

    def compute_positions(self) -> np.ndarray:
        """Return the (3, cell) centres, in mm from the box's first voxel."""
        origin = (0.5 + 0.5 / self.factors)[:, None].astype(np.float32)
        indices = np.indices(self.shape, np.float32).reshape(3, -1)
        return (indices - origin) * self.spacing[:, None].astype(np.float32)

    def downsample_channel(self, voxels: np.ndarray, sigma: float) -> np.ndarray:
        """Average `voxels` in each cell, and blur by `sigma` shortest cell sides."""
        for axis, factor in enumerate(self.factors):
            if factor > 1:
                planes = np.moveaxis(voxels, axis, 0)
                sums = planes[::factor].astype(np.float32, order="K")
                for offset in range(1, factor):
                    addend = planes[offset::factor]
                    sums[: len(addend)] += addend
                    sums[len(addend) :] += planes[-1]  # an incomplete last cell
                voxels = np.moveaxis(sums, 0, axis)
        means = np.divide(voxels, self.factors.prod(), dtype=np.float32)
        return np.pad(self._blur_cells(means, sigma), 1, "edge").ravel()

    def upsample_field(self, values: np.ndarray, sigma: float) -> np.ndarray:
        """Blur cell `values` by `sigma`, and interpolate them at the box's voxels."""
        values = self._blur_cells(values.reshape(self.shape)[_INTERIOR], sigma)
        for axis in np.flatnonzero(self.factors > 1)[::-1]:
            centers = (np.arange(self.box_shape[axis]) + 0.5) / self.factors[axis] - 0.5
            lower, fractions = np.divmod(centers.clip(0), 1)
            slopes = np.diff(values, axis=axis, append=values.take([-1], axis))
            slopes = slopes.take(lower.astype(int), axis)
            slopes *= fractions.astype(np.float32).reshape(-1, *(1,) * (2 - axis))
            values = np.add(slopes, values.take(lower.astype(int), axis), out=slopes)
        return np.ascontiguousarray(values)

    def compute_gradients(self, features: np.ndarray) -> np.ndarray:
        """Return the feature distances across the (x, y, z) faces of each cell."""
        out = np.zeros((3, len(self.is_inside)), np.float32)
        offsets = self.strides[::-1].copy()
        write_edge_lengths(features, offsets, np.zeros(3, np.float32), out)
        return out

    def compute_geodesics(
        self, features: list[np.ndarray], cost_per_mm: float, seeds: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return the distance from each set of `seeds`, in space and `features`."""
        barrier = np.float32(_BARRIER) * ~self.is_inside
        offsets = _STEPS @ self.strides
        step_lengths = cost_per_mm * np.linalg.norm(_STEPS * self.spacing, axis=1)
        lengths = np.full((len(offsets), len(barrier)), _BARRIER, np.float32)
        write_edge_lengths(
            np.array([*features, barrier]), offsets, np.float32(step_lengths), lengths
        )
        maps = [np.full(len(barrier), 100 * _BARRIER, np.float32) for _ in seeds]
        for distances, cells in zip(maps, seeds, strict=True):
            distances[cells] = 0
            propagate_distances(lengths, offsets, self.shape[2], distances)
        return maps

    def keep_seeded_components(self, mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return the connected components of `mask` that contain one of `seeds`."""
        components, count = ndimage.label(mask.reshape(self.shape))
        is_seeded = np.zeros(count + 1, bool)
        is_seeded[components.ravel()[seeds]] = True
        return is_seeded[components.ravel()] & mask

    def _blur_cells(self, values: np.ndarray, sigma: float) -> np.ndarray:
        """Apply a three-tap filter along each axis."""
        for axis, side in enumerate(self.spacing / self.spacing.min()):
            weight = np.float32(min((sigma / side) ** 2 / 2, 1 / 3))
            planes = np.moveaxis(values, axis, 0).copy(order="K")
            flux = (planes[1:] - planes[:-1]) * weight
            planes[:-1] += flux
            planes[1:] -= flux
            values = np.moveaxis(planes, 0, axis)
        return values
