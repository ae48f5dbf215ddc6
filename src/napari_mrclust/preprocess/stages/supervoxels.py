"""Group the voxels of the mask into supervoxels, by scikit-image's SLIC."""

import base64
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from ...algorithms.points import Points
from ...core.jit import jit
from ...core.raster import Raster, Source
from ...core.records import Axes, Floats
from ...core.regions import Region, Shape, get_region_shape
from ...engine.sampling import count_blocks
from ...engine.tasks import stream_tasks
from ...engine.tiles import list_tiles
from ..pipeline import SUPERVOXELS, PipelineState, Stage
from ..sample import Sample
from ..scan import Box, Estimate, Scan, Tile, normalize_priors

MAX_SUPERVOXELS = 2000
"""Maximum supervoxel count: SLIC's seeding in a mask takes quadratic time."""

PositiveCount = Annotated[int, Interval(ge=1)]
_PROGRESS_LABEL = "Finding supervoxels"
_CELLS_PER_SUPERVOXEL, _MIN_CELLS, _MAX_CELLS = 48, 8000, 2_000_000
"""SLIC takes five microseconds a voxel, so it runs on the means of small cells. These
bound the cell count: per supervoxel, in the mask, and in its bounding box.
"""
_COMPACTNESS = 0.05
"""The difference in scaled values that counts as much as a supervoxel's width. More
ignores a tumour's enhancing rim, and less breaks supervoxels into fragments."""
_MAX_FEATURE = 1.25
"""Features are clipped to this value before SLIC."""
_FIXED_POINT_SCALE = 2.0**16
"""Features are rounded to 1 / this, so that their sums are exact in any order."""


class Supervoxels(Estimate, kind="supervoxels"):
    """Supervoxel labels on a coarse grid of cells, interpolated to voxels.

    Attributes
    ----------
    corner, steps, shape
        The grid's first voxel, voxels per cell, and cell counts.
    cells
        Cell labels from 1, and 0 outside the mask; see `_encode_labels`.
    means
        In input units, after bias correction.
    """

    corner: tuple[int, int, int]
    steps: tuple[PositiveCount, PositiveCount, PositiveCount]
    shape: tuple[PositiveCount, PositiveCount, PositiveCount]
    cells: str
    means: Annotated[Floats, Axes("supervoxel", "channel")]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._cell_labels.size != prod(self.shape) or self._cell_labels.max() > len(
            self.means
        ):
            raise ValueError(
                f"cells must have shape {self.shape} and labels up to {len(self.means)}"
            )

    @cached_property
    def _cell_labels(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.cells), "<u2").astype(np.uint16)

    def attach_to(self, scan: Scan) -> Scan:
        return replace(scan, supervoxels=self.make_label_map(scan.volume.shape))

    def make_label_map(self, shape: Shape) -> Raster:
        """Return each voxel's supervoxel; it extends slightly past the mask."""
        cells = self._cell_labels.reshape(self.shape)
        compute_region = partial(_compute_labels, cells, self.corner, self.steps)
        return Raster(compute_region, shape, cells.dtype, (1, 1, 1))


def _encode_labels(labels: np.ndarray) -> str:
    """Encode `labels` as base64 of little-endian uint16."""
    return base64.b64encode(labels.astype("<u2").tobytes()).decode()


def get_supervoxel_features(scan: Scan) -> np.ndarray:
    """Return (feature, number) means; 0 is for voxels outside the mask."""
    supervoxels = scan.find_estimate(Supervoxels)
    assert supervoxels is not None
    return scan.scaling.to_features(
        np.r_[supervoxels.means.mean(axis=0)[None], supervoxels.means].T
    )


def get_supervoxel_points(
    scan: Scan, sample: Sample | None, prior_count: int = 0
) -> Points:
    """Return supervoxels as points: all, or those that `sample` intersects.

    The sample's extra arrays are `prior_count` prior maps, then the supervoxel map.
    """
    x = get_supervoxel_features(scan)
    if sample is None:
        return Points.from_array(np.ascontiguousarray(x[:, 1:]))
    *maps, numbers = (values[0] for values in sample.get_extras(prior_count + 1))
    sampled_numbers, index = np.unique(numbers, return_inverse=True)
    points = Points.from_array(x.take(sampled_numbers, axis=1))
    if not prior_count:
        return points
    sums = [
        np.bincount(index, probabilities) for probabilities in normalize_priors(maps)
    ]
    return replace(points, priors=normalize_priors(sums))


def _compute_labels(
    cells: np.ndarray, corner: Shape, steps: Shape, region: Region
) -> np.ndarray:
    z, y, x = (
        ((np.arange(s.start, s.stop) - first + 0.5) / step - 0.5).clip(0, n - 1)
        for s, first, step, n in zip(region, corner, steps, cells.shape, strict=True)
    )
    out = np.zeros(get_region_shape(region), np.uint16)
    _interpolate_labels(cells, z, y, x, out)
    return out


@jit
def _interpolate_labels(
    cells: np.ndarray, zs: np.ndarray, ys: np.ndarray, xs: np.ndarray, out: np.ndarray
) -> None:
    """Write the label with the largest trilinear weight at each cell coordinate."""
    labels, weights = np.zeros(8, np.uint16), np.zeros(8)
    for z in range(len(zs)):
        for y in range(len(ys)):
            i, j = int(zs[z]), int(ys[y])
            u, v = zs[z] - i, ys[y] - j
            for x in range(len(xs)):
                if x and xs[x] == xs[x - 1]:  # beyond the lattice
                    out[z, y, x] = out[z, y, x - 1]
                    continue
                k, label_count = int(xs[x]), 0
                w = xs[x] - k
                for n in range(8):
                    a, b, c = n >> 2, n >> 1 & 1, n & 1
                    label = cells[i + a * (u > 0), j + b * (v > 0), k + c * (w > 0)]
                    if label:
                        slot = 0
                        while slot < label_count and labels[slot] != label:
                            slot += 1
                        if slot == label_count:
                            labels[slot], weights[slot], label_count = (
                                label,
                                0,
                                label_count + 1,
                            )
                        plane_weight = (u if a else 1 - u) * (v if b else 1 - v)
                        weights[slot] += plane_weight * (w if c else 1 - w)
                best = 0
                for n in range(1, label_count):
                    best = n if weights[n] > weights[best] else best
                out[z, y, x] = labels[best] if label_count else 0


class Slic(Stage, kind="slic"):
    """Adds about `count` supervoxels, which are then the objects to cluster."""

    order = SUPERVOXELS

    count: Annotated[int, Interval(ge=2, le=MAX_SUPERVOXELS)]

    def run(self, state: PipelineState) -> None:
        scan = state.scan
        corner, steps, shape = self._choose_cell_grid(state)
        compute_region = partial(_compute_cell_indices, corner, steps, shape)
        cells = Raster(compute_region, scan.volume.shape, np.dtype(np.int32), (1, 1, 1))
        means, sizes = _compute_group_means(scan, cells, prod(shape))
        spacing = np.multiply(steps, scan.volume.spacing)
        inside = sizes.reshape(shape) > 0
        labels = _run_slic(means.reshape(*shape, -1), inside, spacing, self.count)
        supervoxels = Supervoxels(
            corner=corner,
            steps=steps,
            shape=shape,
            cells=_encode_labels(labels),
            means=np.zeros((labels.max(), len(scan.volume.names))),
        )
        means, sizes = _compute_group_means(
            scan, supervoxels.make_label_map(scan.volume.shape), labels.max() + 1
        )
        # Renumber consecutively, since interpolation can leave a supervoxel empty.
        nonempty = np.flatnonzero(sizes[1:]) + 1
        numbers = np.zeros(len(sizes), int)
        numbers[nonempty] = np.arange(1, len(nonempty) + 1)
        means = scan.scaling.to_input(means[nonempty])
        supervoxels = replace(
            supervoxels, cells=_encode_labels(numbers[labels]), means=means
        )
        state.add_estimate(supervoxels, f"The objects are {len(nonempty)} supervoxels.")

    def _choose_cell_grid(self, state: PipelineState) -> tuple[Any, Any, Any]:
        """Return the mask's first voxel, the voxels per cell, and the cell counts."""
        voxels, spacing = state.mask_sample, np.array(state.scan.volume.spacing)
        indices = voxels.get_voxel_indices()
        corner, size = indices.min(axis=1), np.ptp(indices, axis=1) + 1
        target_cells = max(_CELLS_PER_SUPERVOXEL * self.count, _MIN_CELLS)
        max_cell_voxels = len(voxels) * voxels.stride / target_cells
        steps = np.ones(3, int)
        while (steps < size).any():
            wider = steps.copy()
            wider[np.argmin(np.where(steps < size, (steps + 1) * spacing, np.inf))] += 1
            if (
                wider.prod() > max_cell_voxels
                and np.ceil(size / steps).prod() <= _MAX_CELLS
            ):
                break
            steps = wider
        cell_shape = tuple(steps.tolist())
        return (
            tuple(corner.tolist()),
            cell_shape,
            count_blocks(tuple(size.tolist()), cell_shape),
        )


def _run_slic(
    means: np.ndarray, inside: np.ndarray, spacing: np.ndarray, count: int
) -> np.ndarray:
    """Label the cells `inside` from 1, given their (z, y, x, feature) `means`."""
    from skimage.measure import label
    from skimage.segmentation import slic

    if np.count_nonzero(inside) <= count:
        return np.cumsum(inside).reshape(inside.shape) * inside
    image = means.clip(0, _MAX_FEATURE).astype(np.float32)
    # SLIC stretches the values to a range of 1, and sums their squares over channels.
    compactness = (
        _COMPACTNESS * np.sqrt(image.shape[3]) / max(np.ptp(image[inside]), 1e-6)
    )
    is_long = np.array(inside.shape) > 1
    labels = slic(
        image,
        count,
        compactness,
        spacing=spacing / np.exp(np.log(spacing[is_long]).mean()),
        convert2lab=False,
        min_size_factor=0.25,
        mask=inside,
    )
    if (
        unlabelled := inside & (labels == 0)
    ).any():  # islands beyond the reach of any seed
        components = label(unlabelled)[unlabelled]
        labels[unlabelled] = labels.max() + 1 + (components - 1) % MAX_SUPERVOXELS
    return labels


def _compute_cell_indices(
    corner: Shape, steps: Shape, shape: Shape, region: Region
) -> np.ndarray:
    """Return each voxel's flat cell index; the nearest, outside the grid."""
    z, y, x = (
        ((np.arange(s.start, s.stop, dtype=np.int32) - first) // step).clip(0, n - 1)
        for s, first, step, n in zip(region, corner, steps, shape, strict=True)
    )
    return (z[:, None, None] * shape[1] + y[:, None]) * shape[2] + x


def _compute_group_means(
    scan: Scan, groups: Source, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (group, feature) means of the masked voxels, and the group sizes."""
    sums = np.zeros((count, len(scan.scaling.used) + 1))

    def add_sums(tile_sums: tuple[int, np.ndarray]) -> None:
        sums[tile_sums[0] : tile_sums[0] + len(tile_sums[1])] += tile_sums[1]

    regions = list_tiles(scan.volume.shape, scan.chunk_shape, len(scan.volume.names))
    stream_tasks(
        partial(_sum_by_group, scan, groups, sums.shape[1]),
        regions,
        _PROGRESS_LABEL,
        add_sums,
    )
    return sums[:, 1:] / np.maximum(sums[:, :1], 1) / _FIXED_POINT_SCALE, sums[:, 0]


def _sum_by_group(
    scan: Scan, groups: Source, width: int, region: Region
) -> tuple[int, np.ndarray]:
    """Return the first group in `region`, and each later group's size and sums."""
    box = Box(Tile(scan, region), region)
    if not box.count:
        return 0, np.zeros((0, width))
    numbers = box.gather_voxels(box.read_dense(groups)).astype(np.intp)
    first = int(numbers.min())
    numbers -= first
    rounded = np.rint(box.features.clip(-4, 4) * np.float32(_FIXED_POINT_SCALE))
    return first, np.column_stack([np.bincount(numbers, w) for w in (None, *rounded)])
