"""Sparse labels, run-length encoded along x."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from .regions import Region, Shape, get_region_shape

UNSET = -1


@dataclass(frozen=True, eq=False)
class SparseLabels:
    """A label array that is indexed by region; voxels outside the runs are `UNSET`.

    Attributes
    ----------
    runs
        (run, 5) int32: z, y, the start and stop along x, and the label. Where runs
        overlap, the later one takes precedence.
    """

    shape: Shape
    runs: np.ndarray
    dtype = np.dtype(np.int32)

    @classmethod
    def from_indices(
        cls, shape: Shape, flat_indices: np.ndarray, labels: np.ndarray
    ) -> SparseLabels:
        """Encode ascending `flat_indices` and their `labels`."""
        is_run_start = np.ones(len(flat_indices), bool)
        is_run_start[1:] = (np.diff(flat_indices) != 1) | (labels[1:] != labels[:-1])
        is_run_start |= flat_indices % shape[2] == 0
        run_starts = np.flatnonzero(is_run_start)
        z, y, x = np.unravel_index(flat_indices[run_starts], shape)
        columns = (
            z,
            y,
            x,
            x + np.diff(run_starts, append=len(flat_indices)),
            labels[run_starts],
        )
        return cls(shape, np.column_stack(columns).astype(np.int32))

    @classmethod
    def from_region_indices(
        cls, shape: Shape, region: Region, flat_indices: np.ndarray, labels: np.ndarray
    ) -> SparseLabels:
        """Encode ascending `flat_indices` into `region`, and their `labels`."""
        z, y, x = (s.start for s in region)
        runs = cls.from_indices(get_region_shape(region), flat_indices, labels).runs
        return cls(shape, runs + np.array([z, y, x, x, 0], np.int32))

    @classmethod
    def from_overlays(
        cls, shape: Shape, overlays: Iterable[SparseLabels]
    ) -> SparseLabels:
        """Combine `overlays`; later ones take precedence."""
        no_runs = np.empty((0, 5), np.int32)
        return cls(
            shape, np.concatenate([no_runs, *(overlay.runs for overlay in overlays)])
        )

    @classmethod
    def from_saved_runs(cls, shape: Shape, runs: np.ndarray) -> SparseLabels:
        """Validate `runs` from a file; raise ValueError if any is outside `shape`."""
        z, y, start, stop, _ = runs.astype(np.int32, casting="equiv").T
        inside = (z < shape[0]) & (y < shape[1]) & (start < stop) & (stop <= shape[2])
        if (runs < 0).any() or not inside.all():
            raise ValueError(f"runs must lie inside the volume of shape {shape}")
        return cls(shape, runs)

    @property
    def bounds(self) -> Region:
        """The bounding box of the runs; empty if there are none."""
        if not len(self.runs):
            return (slice(0, 0),) * 3
        stops = self.runs[:, [0, 1, 3]].max(axis=0) + np.array([1, 1, 0])
        return tuple(
            map(
                slice,
                self.runs[:, :3].min(axis=0).tolist(),
                stops.tolist(),
                strict=True,
            )
        )

    def downsample_to(self, shape: Shape) -> SparseLabels:
        """Downsample to `shape`; each voxel takes the label at its centre."""
        z, y, x = (
            ((np.arange(coarse_length) + 0.5) * fine_length / coarse_length).astype(int)
            for coarse_length, fine_length in zip(shape, self.shape, strict=True)
        )
        runs = self.runs[np.isin(self.runs[:, 0], z) & np.isin(self.runs[:, 1], y)]
        for column, sampled in enumerate((z, y, x, x)):
            runs[:, column] = np.searchsorted(sampled, runs[:, column])
        return SparseLabels(shape, runs[runs[:, 2] < runs[:, 3]])

    def __getitem__(self, region: Region) -> np.ndarray:
        (zs, ys, xs), out = region, np.full(get_region_shape(region), UNSET, self.dtype)
        runs = self.runs[(self.runs[:, 0] >= zs.start) & (self.runs[:, 0] < zs.stop)]
        runs = runs[(runs[:, 1] >= ys.start) & (runs[:, 1] < ys.stop)].astype(np.intp)
        start, stop = runs[:, 2:4].clip(xs.start, xs.stop).T - xs.start
        rows = (runs[:, 0] - zs.start) * out.shape[1] + runs[:, 1] - ys.start
        sizes = stop - start
        flat_indices = expand_runs(rows * out.shape[2] + start, sizes)
        out.reshape(-1)[flat_indices] = runs[:, 4].repeat(sizes)
        return out


def expand_runs(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Concatenate ``range(start, start + size)`` for all `starts` and `sizes`."""
    return (starts + sizes - sizes.cumsum()).repeat(sizes) + np.arange(sizes.sum())
