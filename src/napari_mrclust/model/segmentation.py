"""Evaluate a model on a scan, lazily and for any region."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core.errors import InputError
from ..core.memory import TILE_VOXELS
from ..core.raster import Raster, Source, get_axis_order, transpose_source
from ..core.regions import (
    Region,
    Shape,
    expand_region,
    get_full_region,
    get_region_shape,
    invert_axes,
    permute_axes,
    split_region,
    to_relative,
)
from ..preprocess.sample import SINGLE_VOXEL
from ..preprocess.scan import Box, Scan, Tile
from .assign import assign_classes
from .imported import ImportedRule
from .model import Model
from .step import Assignment, ClassTable, Degree, Step, get_table_rows
from .tissue_rule import find_anatomy

_BOX_VALUES = 6 * TILE_VOXELS
"""Bounds the feature and per-class values of one box. A larger box takes more memory;
with smaller ones, threads contend for the GIL between kernels.
"""


class _TransposedTile(Tile):
    """A tile whose boxes have their axes in the order in which the scan is stored."""

    def __init__(self, scan: Scan, region: Region, order: Shape) -> None:
        super().__init__(scan, permute_axes(region, order))
        self._order = order
        self._transposed_sources: dict[int, Source] = {}

    def read_source(self, source: Source, region: Region) -> np.ndarray:
        if id(source) not in self._transposed_sources:
            self._transposed_sources[id(source)] = transpose_source(source, self._order)
        return super().read_source(self._transposed_sources[id(source)], region)


class LabelledBox:
    """A box of voxels whose classes are computed on demand."""

    def __init__(self, segmentation: Segmentation, tile: Tile, region: Region) -> None:
        self.segmentation, self.region = segmentation, region
        self._tile = tile

    @cached_property
    def box(self) -> Box:
        """The voxels of the region alone."""
        return Box(self._tile, self.region)

    @cached_property
    def index(self) -> np.ndarray:
        """(z, y, x) rows of the class table, from 1; 0 is outside the mask."""
        if self.segmentation.stored_labels is not None:
            return self.segmentation.get_class_index(
                self.box.read_dense(self.segmentation.stored_labels)
            )
        return self.compute_assignment(None).index

    @cached_property
    def rows(self) -> np.ndarray:
        """The `index` of the voxels inside the mask."""
        return self.box.gather_voxels(self.index)

    @cached_property
    def typicality(self) -> np.ndarray:
        """(z, y, x), in each voxel's own class."""
        return self.compute_degrees("typicality")

    def with_margin(self) -> LabelledBox:
        """Return this box expanded by `Segmentation.margin` voxels on each side."""
        region = expand_region(
            self.region, self.segmentation.shape, self.segmentation.margin, SINGLE_VOXEL
        )
        return LabelledBox(self.segmentation, self._tile, region)

    def compute_degrees(self, degree: Degree) -> np.ndarray:
        """Compute `degree`: (z, y, x) for "typicality", else (class, z, y, x)."""
        assignment = self.compute_assignment(degree)
        if self.segmentation.stored_labels is None:
            self.index = assignment.index
        assert assignment.degrees is not None
        return assignment.degrees

    def compute_assignment(self, degree: Degree | None) -> Assignment:
        """Run the rule and all steps; return dense arrays, with class rows from 1."""
        model, region = (
            self.segmentation.model,
            self.segmentation.get_context_region(self.region),
        )
        box = self.box if region == self.region else Box(self._tile, region)
        if box.count == 0:
            rows = () if degree == "typicality" else (len(model.classes),)
            zero_degrees = (
                np.zeros((*rows, *get_region_shape(self.region)), np.float32)
                if degree
                else None
            )
            return Assignment(
                np.zeros(get_region_shape(self.region), np.uint8), zero_degrees
            )
        assignment = self._assign_classes(box, degree)
        for step, before, after in self.segmentation.steps:
            assignment = step.apply(box, assignment, degree, before, after)
        crop: Any = (..., *to_relative(self.region, region))
        index = box.scatter_voxels(
            np.add(assignment.index, 1, out=np.empty(box.count, np.uint8))
        )[crop]
        return Assignment(
            index,
            None
            if assignment.degrees is None
            else box.scatter_voxels(assignment.degrees)[crop],
        )

    def _assign_classes(self, box: Box, degree: Degree | None) -> Assignment:
        """Classify `box`; voxels of `context_scan` are classified within its mask."""
        model, context_scan = self.segmentation.model, self.segmentation.context_scan
        if isinstance(model.fit.rule, ImportedRule):
            return model.fit.rule.assign_box(box, model.fitted, degree)
        assign_box = partial(
            assign_classes, model.fit.rule, model.context, degree=degree
        )
        assignment = assign_box(box)
        if context_scan is None:
            return assignment
        context_tile = copy(self._tile)  # shares the arrays that were already read
        context_tile.scan = context_scan
        context_box = Box(context_tile, box.region)
        if context_box.count and not np.array_equal(context_box.inside, box.inside):
            unedited = assign_box(context_box)
            target = box.gather_voxels(context_box.inside)
            source = context_box.gather_voxels(box.inside)
            assignment.index[target] = unedited.index[source]
            if assignment.degrees is not None and unedited.degrees is not None:
                assignment.degrees[..., target] = unedited.degrees[..., source]
        return assignment


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A model and the scan that it is applied to.

    Attributes
    ----------
    stored_labels
        Precomputed labels, which are then read instead of being computed.
    margin
        The voxels that `LabelledBox.with_margin` adds on each side of a box.
    """

    scan: Scan
    model: Model
    stored_labels: Source | None = None
    margin: int = 0

    @property
    def shape(self) -> Shape:
        return self.scan.volume.shape

    @property
    def min_box_side(self) -> int:
        """The shortest box side, in voxels, at which halos add little work."""
        context = self.model.context
        return max(8 * (context.halo + self.margin) + 4 * (context.block[0] - 1), 1)

    @cached_property
    def order(self) -> Shape:
        """The axis order in which maps and scores are computed, fastest last. It is the
        channels' memory order, unless the model depends on voxel coordinates.
        """
        scan, orders = (
            self.scan,
            set(map(get_axis_order, self.scan.volume.channels.values())),
        )
        uses_coordinates = (
            self.min_box_side > 1 or prod(self.model.context.block) > 1 or scan.bias
        )
        atlas = find_anatomy(self.model.fit.rule, scan)
        return (
            (0, 1, 2) if uses_coordinates or atlas or len(orders) > 1 else orders.pop()
        )

    @cached_property
    def unit(self) -> Shape:
        """The shape of the smallest box that is efficient to compute."""
        return tuple(-(-self.min_box_side // u) * u for u in self.scan.chunk_shape)

    @cached_property
    def centers(self) -> np.ndarray:
        """(class, channel), in this scan's input units."""
        return self.scan.scaling.to_input(
            np.array([c.center for c in self.model.classes])
        )

    @cached_property
    def steps(self) -> list[tuple[Step, ClassTable, ClassTable]]:
        """The steps to run, each with the tables around it."""
        tables = self.model.tables
        steps = [
            s.resolve(self.model.steps, self.scan.drawings) for s in self.model.steps
        ]
        return [
            (steps[rows[-1]], tables[rows[0]], tables[rows[-1] + 1])
            for rows in _group_fused_steps(steps)
        ]

    @cached_property
    def edited_scan(self) -> Scan:
        """The scan as `steps` read it, with the mask and drawings that edits leave."""
        return _update_scan(self.scan, self.model.steps)

    @cached_property
    def context_scan(self) -> Scan | None:
        """The scan that blocks and smoothing read; None if it is `edited_scan`."""
        context = self.model.context
        if not context.halo and context.block == SINGLE_VOXEL:
            return None
        steps = self.model.steps
        stop = max((n for n, s in enumerate(steps, 1) if s.changes_context), default=0)
        mask = _update_scan(self.scan, steps[:stop]).mask
        return None if mask is self.edited_scan.mask else replace(self.scan, mask=mask)

    def with_margin(self, margin: int) -> Segmentation:
        """Return a copy for a map that reads `margin` voxels beyond each box."""
        return replace(self, margin=margin)

    def get_class_index(self, labels: np.ndarray) -> np.ndarray:
        """Convert `labels` to rows of the class table, from 1; 0 stays 0."""
        classes = self.model.classes
        if labels.max() > classes[-1].label:  # kernels do not check bounds
            raise InputError("The saved labels have a class that the model lacks.")
        if classes[-1].label == len(classes):
            return labels.astype(np.uint8, copy=False)
        rows = get_table_rows(list(range(classes[-1].label + 1)), classes) + np.uint8(1)
        rows[0] = 0
        return rows.take(labels)

    def get_context_region(self, region: Region) -> Region:
        """Expand `region` by the smoothing halo, and to whole blocks."""
        context = self.model.context
        if not context.halo and context.block == SINGLE_VOXEL:
            return region
        return expand_region(region, self.shape, context.halo, context.block)

    def iter_boxes(
        self, region: Region, transposed: bool = False
    ) -> Iterator[LabelledBox]:
        """Read `region` once, and yield it as boxes of bounded size. If `transposed`,
        their regions and arrays have their axes in `order`.
        """
        padded = expand_region(region, self.shape, self.margin, SINGLE_VOXEL)
        tile = Tile(self.edited_scan, self.get_context_region(padded))
        if transposed and self.order != (0, 1, 2):
            tile = _TransposedTile(self.edited_scan, region, self.order)
            region = tile.region
        class_count = max(map(len, self.model.tables))
        max_voxels = _BOX_VALUES // (
            len(self.scan.volume.channels) + class_count // 3 + 2
        )
        if prod(get_region_shape(region)) <= 1.5 * max_voxels:  # avoid a small last box
            max_voxels *= 2
        for box_region in split_region(
            region, max(max_voxels, 4096), self.min_box_side
        ):
            yield LabelledBox(self, tile, box_region)

    def make_map(
        self,
        compute_box: Callable[[LabelledBox], np.ndarray],
        dtype: DTypeLike,
        rows: int = 0,
    ) -> Raster:
        """Return a lazy map whose values come from `compute_box`, which must be
        picklable. With `rows`, both are shaped (row, z, y, x). The boxes are
        transposed, so `compute_box` must read other arrays through its `box`.
        """
        leading = (rows,) if rows else ()
        read = partial(self._read_region, compute_box, np.dtype(dtype))
        order = (*range(len(leading)), *(len(leading) + axis for axis in self.order))
        shape, unit = (*leading, *self.shape), (*leading, *self.unit)
        return Raster(read, shape, np.dtype(dtype), unit, order=order)

    def make_masked_map(
        self,
        compute_box: Callable[[LabelledBox], np.ndarray],
        dtype: DTypeLike,
        rows: int = 0,
    ) -> Raster:
        """Like `make_map`, but 0 outside the mask, which is not computed."""
        raster, bounds = (
            self.make_map(compute_box, dtype, rows),
            self.edited_scan.mask.bounds,
        )
        if bounds is None or self.stored_labels is not None:
            return raster
        slowest, support = self.order[0], list(get_full_region(self.shape))
        support[slowest] = bounds[slowest]
        # Whole planes are faster to read and copy, unless the mask covers little of
        # each.
        if 4 * prod(get_region_shape(bounds)) < prod(get_region_shape(tuple(support))):
            support = list(bounds)
        return replace(raster, support=(*get_full_region(raster.shape[:-3]), *support))

    def _read_region(
        self,
        compute_box: Callable[[LabelledBox], np.ndarray],
        dtype: np.dtype,
        region: Region,
    ) -> np.ndarray:
        leading, transposed_region = region[:-3], permute_axes(region[-3:], self.order)
        boxes = self.iter_boxes(region[-3:], transposed=True)
        if (first := next(boxes)).region == transposed_region:
            out = np.ascontiguousarray(compute_box(first)[leading], dtype)
        else:
            out = np.empty(get_region_shape((*leading, *transposed_region)), dtype)
            for labelled in chain([first], boxes):
                target: Any = (..., *to_relative(labelled.region, transposed_region))
                out[target] = compute_box(labelled)[leading]
        inverse_order = (len(leading) + axis for axis in invert_axes(self.order))
        return out.transpose(*range(len(leading)), *inverse_order)


def _group_fused_steps(steps: Sequence[Step]) -> list[list[int]]:
    """Split the indices of `steps` into groups that each run as one step."""
    groups: list[list[int]] = []
    for index, step in enumerate(steps):
        if not (index and step.can_fuse_with(steps[index - 1])):
            groups.append([])
        groups[-1].append(index)
    return groups


def _update_scan(scan: Scan, steps: Sequence[Step]) -> Scan:
    """Return `scan` with the mask and drawings that `steps` leave."""
    for indices in _group_fused_steps(steps):
        group = [steps[index] for index in indices]
        scan = group[-1].update_scan(scan, group, steps)
    return scan
