"""Exact per-slice sums along all three axes, from one pass over a segmentation.

A slice table has one row for each slice along z, then y, then x.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..core.grid import as_axis
from ..core.jit import as_bytes, jit, jit_sum
from ..core.raster import to_row_major
from ..core.regions import Region, Shape, invert_axes, permute_axes
from ..engine.tasks import stream_tasks
from ..engine.tiles import list_tiles
from ..model.residual import compute_residuals, count_channels_within
from ..model.segmentation import LabelledBox, Segmentation
from ..preprocess.sample import SINGLE_VOXEL


class BoxLocation(NamedTuple):
    """The region of a box in the volume, and the slice table rows of its slices."""

    region: Region
    rows: np.ndarray


_BoxOutputs = tuple[BoxLocation, dict[int, Any]]
"""A box, and by reducer index the outputs that have not been combined yet."""


class Reducer(NamedTuple):
    """A map-reduce over the boxes of `reduce_boxes`.

    Attributes
    ----------
    map_box
        Computes the output of one box, in storage axis order. It must be picklable.
    combine
        Receives the location and the output of each box.
    needs_order
        If False, `combine` is called on any thread as soon as an output is ready.
    """

    map_box: Callable[[LabelledBox], Any]
    combine: Callable[[BoxLocation, Any], None]
    needs_order: bool = True


class SliceTableSum:
    """Accumulates the slice tables of all boxes in `table`."""

    def __init__(self, shape: Shape) -> None:
        self._row_count, self.table = sum(shape), np.empty(0)

    def add(self, location: BoxLocation, box_table: np.ndarray) -> None:
        if not self.table.size:
            self.table = np.zeros(
                (self._row_count, *box_table.shape[1:]), box_table.dtype
            )
        self.table[location.rows] += box_table


def get_axis_rows(table: np.ndarray, shape: Shape, axis: int) -> np.ndarray:
    """Return the rows of the slice `table` for `axis` of a volume of `shape`."""
    axis = as_axis(axis)
    start = sum(shape[:axis])
    return table[start : start + shape[axis]]


def reduce_boxes(
    segmentation: Segmentation, reducers: Sequence[Reducer], stage: str
) -> None:
    """Run `reducers` in one pass over `segmentation`, reporting progress as `stage`.

    Boxes are combined in order, so float sums do not depend on thread scheduling.
    """

    def combine_boxes(in_order: bool, boxes: list[_BoxOutputs]) -> list[_BoxOutputs]:
        for location, outputs in boxes:
            for i, reducer in enumerate(reducers):
                if reducer.needs_order == in_order:
                    reducer.combine(location, outputs.pop(i))
        return boxes

    process_tile = partial(
        _map_tile, segmentation, [reducer.map_box for reducer in reducers]
    )
    stream_tasks(
        process_tile,
        get_reduction_tiles(segmentation),
        stage,
        partial(combine_boxes, True),
        collect=lambda _, boxes: combine_boxes(False, boxes),
    )


def get_reduction_tiles(segmentation: Segmentation) -> list[Region]:
    """Return the tiles that `reduce_boxes` processes, in order."""
    return list_tiles(
        segmentation.shape,
        segmentation.unit,
        len(segmentation.scan.volume.channels),
        segmentation.order,
    )


def get_box_labels(labelled: LabelledBox) -> np.ndarray:
    """Return the labels of a box, in the volume's axis order."""
    class_labels, labels = labelled.segmentation.model.labels, labelled.index
    if class_labels[-1] != len(class_labels):
        labels = np.insert(class_labels, 0, 0).take(labels)
    return _to_volume_axis_order(labels, labelled)


def get_box_typicality(labelled: LabelledBox) -> np.ndarray:
    """Return the typicality map of a box, in the volume's axis order."""
    return _to_volume_axis_order(labelled.typicality, labelled)


def _to_volume_axis_order(values: np.ndarray, labelled: LabelledBox) -> np.ndarray:
    """Transpose the box's `values` from storage order to the volume's axis order."""
    return to_row_major(values.transpose(invert_axes(labelled.segmentation.order)))


def _sum_by_slice_and_class(
    lines: np.ndarray,
    shape: Shape,
    rows: np.ndarray,
    counts: np.ndarray,
    class_count: int,
) -> np.ndarray:
    """Return the (slice, class) sums of `counts`, one uint16 per masked voxel.

    `lines` are the mask's runs, and `rows` each voxel's class index from 1.
    """
    table = np.zeros((sum(shape), class_count + 1), np.int64)
    _accumulate_counts(lines, as_bytes(rows), counts, *_split_by_axis(table, shape))
    return table[:, 1:]


def _compute_slice_moments(labelled: LabelledBox, values: np.ndarray) -> np.ndarray:
    """Return the (slice, 3) sum, sum of squares and maximum of `values`.

    `values` has one non-negative float64 for each voxel inside the mask.
    """
    masker = labelled.box.masker
    table = np.zeros((3, sum(masker.shape)))
    # Non-negative floats sort like their bits, and only integer maxima vectorize.
    bits, max_bits = values.view(np.int64), table[2].view(np.int64)
    _accumulate_moments(
        masker.row_runs, values, bits, *masker.shape[:2], table, max_bits
    )
    return table.T


def _get_table_rows(region: Region, segmentation: Segmentation) -> np.ndarray:
    """Return the slice table rows of `region`, which is in storage axis order."""
    depth, height, _ = segmentation.shape
    offsets = permute_axes((0, depth, depth + height), segmentation.order)
    starts = zip(region, offsets, strict=True)
    return np.concatenate([np.arange(s.start, s.stop) + offset for s, offset in starts])


def _map_tile(
    segmentation: Segmentation,
    map_functions: Sequence[Callable[[LabelledBox], Any]],
    region: Region,
) -> list[_BoxOutputs]:
    return [
        (
            BoxLocation(
                permute_axes(box.region, invert_axes(segmentation.order)),
                _get_table_rows(box.region, segmentation),
            ),
            {i: map_box(box) for i, map_box in enumerate(map_functions)},
        )
        for box in segmentation.iter_boxes(region, transposed=True)
    ]


def _split_by_axis(table: np.ndarray, shape: Shape) -> list[np.ndarray]:
    return [get_axis_rows(table, shape, axis) for axis in range(3)]


@jit
def _accumulate_counts(
    lines: np.ndarray,
    index: np.ndarray,
    counts: np.ndarray,
    by_z: np.ndarray,
    by_y: np.ndarray,
    by_x: np.ndarray,
) -> None:
    """Add each voxel's `counts` to its class `index` in the three per-axis tables."""
    row, voxel_offset = np.zeros(by_z.shape[1], np.int64), np.uint64(0)
    for n in range(len(lines)):
        z, y, x, size = lines[n, 0], lines[n, 1], lines[n, 2], lines[n, 3]
        for i in range(size):
            k, count = index[voxel_offset + i], counts[voxel_offset + i]
            by_x[x + i, k] += count
            row[k] += count
        voxel_offset += size
        if n + 1 == len(lines) or lines[n + 1, 1] != y or lines[n + 1, 0] != z:
            for k in range(len(row)):
                by_z[z, k] += row[k]
                by_y[y, k] += row[k]
                row[k] = 0


@jit_sum
def _accumulate_moments(
    lines: np.ndarray,
    values: np.ndarray,
    bits: np.ndarray,
    depth: int,
    height: int,
    table: np.ndarray,
    max_bits: np.ndarray,
) -> None:
    """Accumulate sums and squares of `values` in `table`, and maxima in `max_bits`."""
    voxel_offset = np.uint64(0)
    for n in range(len(lines)):
        x, size = np.uint64(depth + height) + lines[n, 2], lines[n, 3]
        total, squares, run_max_bits = 0.0, 0.0, 0
        for i in range(size):
            value = values[voxel_offset + i]
            total, squares = total + value, squares + value * value
            table[0, x + i] += value
            table[1, x + i] += value * value
        for i in range(size):
            run_max_bits = max(run_max_bits, bits[voxel_offset + i])
            max_bits[x + i] = max(max_bits[x + i], bits[voxel_offset + i])
        voxel_offset += size
        for table_row in (lines[n, 0], np.uint64(depth) + lines[n, 1]):
            table[0, table_row] += total
            table[1, table_row] += squares
            max_bits[table_row] = max(max_bits[table_row], run_max_bits)


@dataclass(frozen=True, eq=False)
class Tally:
    """The sums from which scores are computed. Slices run along z, then y, then x.

    Attributes
    ----------
    counts
        (slice, class): voxel counts.
    errors
        (slice, 3): the sum, the sum of squares and the largest of the distances
        between voxels and their class centres.
    sums
        (class, block position, channel + 1): the sums of the values, then the count.
    peak
        The largest value inside the mask.
    non_finite
        The number of voxels excluded for being NaN or infinite in some channel.
    """

    shape: Shape
    counts: np.ndarray
    errors: np.ndarray
    sums: np.ndarray
    peak: float
    non_finite: int

    @property
    def voxels(self) -> np.ndarray:
        """The voxel count of each class."""
        return self.counts[: self.shape[0]].sum(axis=0)


class TallyAccumulator:
    """Builds a `Tally`; pass its `reducer` to `reduce_boxes`."""

    def __init__(self, segmentation: Segmentation) -> None:
        classes, channels = segmentation.centers.shape
        counts = np.zeros((sum(segmentation.shape), classes), np.int64)
        sums = np.zeros((classes, prod(segmentation.model.context.block), channels + 1))
        self.tally = Tally(
            segmentation.shape, counts, np.zeros((len(counts), 3)), sums, -np.inf, 0
        )
        self.reducer = Reducer(_tally_box, self._add_box)

    def _add_box(self, location: BoxLocation, box_tally: Tally) -> None:
        total, rows = self.tally, location.rows
        total.counts[rows] += box_tally.counts
        total.errors[rows, :2] += box_tally.errors[:, :2]
        total.errors[rows, 2] = np.maximum(
            total.errors[rows, 2], box_tally.errors[:, 2]
        )
        self.tally = replace(
            total,
            sums=total.sums + box_tally.sums,
            peak=max(total.peak, box_tally.peak),
            non_finite=total.non_finite + box_tally.non_finite,
        )


def compute_tally(segmentation: Segmentation) -> Tally:
    """Count the voxels of `segmentation` and sum their errors, in one pass."""
    accumulator = TallyAccumulator(segmentation)
    reduce_boxes(segmentation, [accumulator.reducer], "Scoring")
    return accumulator.tally


class MaskedVoxels(NamedTuple):
    """The voxels of a box that SICM reads: those on the mask's runs, `lines`.

    `rows` is each voxel's class index from 1, and `block_positions` its flat index
    within its block; None without blocks.
    """

    shape: Shape
    lines: np.ndarray
    rows: np.ndarray
    block_positions: np.ndarray | None
    values: list[np.ndarray]

    @classmethod
    def from_box(cls, labelled: LabelledBox) -> MaskedVoxels:
        box = labelled.box
        values = box.values if box.count else []
        return cls(
            box.shape,
            box.masker.row_runs,
            labelled.rows,
            _get_block_positions(labelled),
            values,
        )


def count_close_values(
    means: np.ndarray, tolerances: np.ndarray, voxels: MaskedVoxels
) -> np.ndarray:
    """Count, per slice and class, the values within `tolerances` of their mean.

    `means` is (class, block position, channel); `tolerances` is per channel.
    """
    table = np.insert(means, 0, 0, axis=0).reshape(-1, len(tolerances))
    slots = _combine_class_and_position(
        voxels.rows, voxels.block_positions, means.shape[1]
    )
    hits = count_channels_within(voxels.values, slots, table, tolerances)
    return _sum_by_slice_and_class(
        voxels.lines, voxels.shape, voxels.rows, hits, len(means)
    )


def sum_typicality(labelled: LabelledBox) -> np.ndarray:
    """Return the sum of typicality in each slice of a box."""
    inside = labelled.box.gather_voxels(labelled.typicality)
    return _compute_slice_moments(labelled, inside.astype(float))[:, 0]


def _tally_box(labelled: LabelledBox) -> Tally:
    box, block = labelled.box, labelled.segmentation.model.context.block
    block_size = prod(block)
    slots = _combine_class_and_position(
        labelled.rows, _get_block_positions(labelled), block_size
    )
    centers = np.insert(labelled.segmentation.centers, 0, 0, axis=0).repeat(
        block_size, axis=0
    )
    errors, sums = compute_residuals(labelled, slots, centers)
    if not labelled.rows.all():
        errors[labelled.rows == 0] = 0
    ones, class_count = (
        np.ones(box.count, np.uint16),
        len(labelled.segmentation.centers),
    )
    counts = _sum_by_slice_and_class(
        box.masker.row_runs, box.shape, labelled.rows, ones, class_count
    )
    sizes = (
        np.bincount(slots, minlength=len(centers))[block_size:]
        if block_size > 1
        else counts[: box.shape[0]].sum(axis=0)
    )
    channels = box.scan.volume.channels.values()
    has_floats = any(np.dtype(c.dtype).kind == "f" for c in channels)
    return Tally(
        box.shape,
        counts,
        _compute_slice_moments(labelled, errors),
        np.column_stack([sums[block_size:], sizes]).reshape(
            counts.shape[1], block_size, -1
        ),
        max(float(v.max()) for v in box.values) if box.count else -np.inf,
        box.finite.size - int(np.count_nonzero(box.finite)) if has_floats else 0,
    )


def _get_block_positions(labelled: LabelledBox) -> np.ndarray | None:
    """Return each masked voxel's flat index within its block; None without blocks."""
    block = labelled.segmentation.model.context.block
    if block == SINGLE_VOXEL:
        return None
    positions = np.arange(prod(block), dtype=np.uint8).reshape(block)
    for axis in (2, 1, 0):
        span = labelled.region[axis]
        positions = positions.take(np.arange(span.start, span.stop) % block[axis], axis)
    return labelled.box.gather_voxels(positions)


def _combine_class_and_position(
    rows: np.ndarray, block_positions: np.ndarray | None, block_size: int
) -> np.ndarray:
    """Return ``rows * block_size + block_positions``, or `rows` without blocks."""
    slots = rows.astype(np.uint16)
    if block_positions is None or block_size == 1:
        return slots
    return slots * np.uint16(block_size) + block_positions
