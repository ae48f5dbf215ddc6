"""Relabel individual voxels: painting, and the step that all local edits share."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from annotated_types import Interval
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.limits import MAX_LABEL
from ..core.raster import Source
from ..core.regions import Region, Shape
from ..core.sparse import UNSET, SparseLabels, expand_runs
from ..engine.tiles import compute_array
from ..model.step import Class, Step, assign_distinct_colors
from ..preprocess.masks import FULL_MASK, Mask
from ..preprocess.scan import Box, Scan, Tile
from .base import (
    Edit,
    EditCall,
    EditTarget,
    check_paintable_labels,
    estimate_mask_voxel_count,
    format_labels,
    make_drawing_name,
    read_labels,
)
from .label_map import Paint

Index = Annotated[int, Interval(ge=0)]
Voxel = tuple[Index, Index, Index]

_CELL_SIDE_VOXELS = 64
"""Bounds each side of the region that is labelled for one piece of a stroke."""


class PaintCall(EditCall, kind="call paint"):
    positional = ("voxels", "labels")

    voxels: str
    labels: int | tuple[int, ...]


class Relabel(Paint, kind="relabel"):
    """Change the labels of some voxels; the drawing is a `SparseLabels`.

    Attributes
    ----------
    bounds
        The start and stop, on each axis, of the box in which labels change.
    moves_mask
        Whether voxels leave the mask, by the label 0, or join it.
    keeps_context
        Whether blocks and smoothing ignore that change of the mask, so that no other
        voxel is relabelled. False in results saved before format version 3.
    """

    bounds: tuple[tuple[Index, Index], tuple[Index, Index], tuple[Index, Index]]
    moves_mask: bool = False
    keeps_context: bool = False

    @property
    def changed_region(self) -> Region:
        return tuple(slice(*ends) for ends in self.bounds)

    @property
    def keeps_labels(self) -> bool:
        return self.bounds[0][0] == self.bounds[0][1]

    @property
    def changes_context(self) -> bool:
        return self.erases or (self.moves_mask and not self.keeps_context)

    def can_fuse_with(self, previous: Step) -> bool:
        return isinstance(previous, Relabel)

    def update_scan(
        self, scan: Scan, group: Sequence[Step], steps: Sequence[Step]
    ) -> Scan:
        """Store the union of the drawings of `group` under this step's name."""
        names = [step.name for step in group if isinstance(step, Relabel)]
        drawings: Any = [scan.drawings[name] for name in names if name in scan.drawings]
        if not drawings:
            return scan
        edits, mask = SparseLabels.from_overlays(scan.volume.shape, drawings), scan.mask
        if any(isinstance(step, Relabel) and step.moves_mask for step in group):
            mask = EditedMask(mask.description, base=mask, edits=edits)
        return replace(scan, mask=mask, drawings={**scan.drawings, self.name: edits})


@dataclass(frozen=True, eq=False, kw_only=True)
class EditedMask(Mask):
    """A mask with the voxels that `edits` give a class, and without those given 0."""

    base: Mask
    edits: Source

    @property
    def arrays(self) -> list[Source]:
        return [*self.base.arrays, self.edits]

    def contains_voxels(
        self, channels: Sequence[np.ndarray], arrays: Sequence[np.ndarray]
    ) -> np.ndarray:
        base_mask = self.base.contains_voxels(channels, arrays[:-1])
        return (base_mask | (arrays[-1] > 0)) & (arrays[-1] != 0)


class LabelPatch(NamedTuple):
    """New labels for one region."""

    region: Region
    new: np.ndarray
    """`UNSET` where a voxel keeps its label."""
    old: np.ndarray | None = None
    """The current labels, if they are already computed."""


def paint_voxels(
    result: EditTarget,
    voxels: ArrayLike,
    labels: ArrayLike,
    over: Sequence[int] | None = None,
) -> Edit | None:
    """Implement `Result.paint`; the call records only the voxels that `over` allows."""
    stroke = parse_stroke(voxels, labels, result.volume.shape)
    if (over := check_paintable_labels(result.model, over)) is not None:
        stroke = _restrict_stroke(result, stroke, over)
    run_labels = stroke.runs[:, 4].tolist()
    unique_labels = sorted(set(run_labels))
    call = PaintCall(
        voxels=format_stroke(stroke),
        labels=run_labels[0] if len(unique_labels) == 1 else tuple(run_labels),
    )
    patches = [
        LabelPatch(region, cell[region]) for region, cell in split_stroke(stroke)
    ]
    return make_patch_edit(
        result, patches, f"Paint {format_labels(unique_labels)}", call
    )


def _restrict_stroke(
    result: EditTarget, stroke: SparseLabels, over: Sequence[int]
) -> SparseLabels:
    """Return the voxels of `stroke` whose current label is in `over`."""
    cells = []
    for region, cell in split_stroke(stroke):
        new, is_paintable = cell[region], np.isin(read_labels(result, region), over)
        indices = np.flatnonzero((new != UNSET) & is_paintable)
        cells.append(
            SparseLabels.from_region_indices(
                stroke.shape, region, indices, new.take(indices)
            )
        )
    return SparseLabels.from_overlays(stroke.shape, cells)


def make_patch_edit(
    result: EditTarget,
    patches: Sequence[LabelPatch],
    title: str,
    call: EditCall,
    **step_fields: Any,
) -> Edit | None:
    """Build the edit that applies `patches`; see `make_sparse_edit`."""
    shape, drawings, moves_mask = result.volume.shape, [], False
    for region, new, old in patches:
        old = (read_labels(result, region) if old is None else old).ravel()
        changed = np.flatnonzero((new.ravel() != UNSET) & (new.ravel() != old))
        labels = new.take(changed)
        drawings.append(
            SparseLabels.from_region_indices(shape, region, changed, labels)
        )
        moves_mask |= not (labels.all() and old[changed].all())
    drawing = SparseLabels.from_overlays(shape, drawings)
    new_labels = np.setdiff1d(drawing.runs[:, 4], [0, *result.model.labels]).tolist()
    classes = [_create_class(result, label, patches) for label in new_labels]
    return make_sparse_edit(
        result, drawing, moves_mask, classes, title, call, **step_fields
    )


def make_sparse_edit(
    result: EditTarget,
    drawing: SparseLabels,
    moves_mask: bool,
    classes: Sequence[Class],
    title: str,
    call: EditCall,
    step_type: type[Relabel] = Relabel,
    **step_fields: Any,
) -> Edit | None:
    """Build a `step_type` that applies `drawing` and adds `classes`.

    Return None if `drawing` is empty and the step would record nothing else.
    """
    if not len(drawing.runs) and step_type is Relabel:
        return None
    if moves_mask and drawing.runs[:, 4].max() == 0 and _covers_mask(result, drawing):
        raise InputError("That would leave no voxel in the mask.")
    step = step_type(
        name=make_drawing_name(result.model, "voxels"),
        title=title,
        classes=assign_distinct_colors(classes, result.model.classes),
        bounds=tuple((s.start, s.stop) for s in drawing.bounds),  # type: ignore[arg-type]
        moves_mask=moves_mask,
        keeps_context=True,
        **step_fields,
    )
    return Edit(step, call, drawing)


def _covers_mask(result: EditTarget, drawing: SparseLabels) -> bool:
    """Test whether `drawing` has every masked voxel; only a large one needs a pass."""
    voxel_count = int(np.diff(drawing.runs[:, 2:4]).sum())
    return 2 * voxel_count > estimate_mask_voxel_count(result) and (
        voxel_count == np.count_nonzero(compute_array(result.raster("labels")))
    )


def _create_class(
    result: EditTarget, label: int, patches: Sequence[LabelPatch]
) -> Class:
    """Return a class centred on the voxels that `patches` give `label`."""
    scan, per_patch = replace(result.segmentation.scan, mask=FULL_MASK), []
    for region, new, _ in patches:
        box = Box(Tile(scan, region), region)
        per_patch.append(box.features.compress(box.gather_voxels(new == label), axis=1))
    features = np.hstack(per_patch)
    center = features.sum(axis=1, dtype=float) / max(features.shape[1], 1)
    fraction = features.shape[1] / estimate_mask_voxel_count(result)
    return Class.from_label(
        label, center, fraction, result.class_scheme.get_class_name(label)
    )


def get_voxel_region(voxel: Sequence[int]) -> Region:
    """Return the region that contains only `voxel`."""
    return tuple(slice(i, i + 1) for i in voxel)


def read_voxel_label(result: EditTarget, voxel: Sequence[int]) -> int:
    """Return the label at `voxel`; raise if it is outside the mask."""
    label: int = read_labels(result, get_voxel_region(voxel)).item()
    if not label:
        raise InputError(f"The voxel {voxel} lies outside the mask.")
    return label


def parse_voxel(voxel: Sequence[int], shape: Shape) -> tuple[int, int, int]:
    """Validate `voxel` as one (z, y, x) index within `shape`."""
    z, y, x = _check_coordinates([voxel], shape)[0].tolist()
    return z, y, x


def parse_stroke(voxels: Any, labels: ArrayLike, shape: Shape) -> SparseLabels:
    """Convert `voxels` and `labels` (one for all, or one each) to runs. `voxels` is an
    array of indices, a boolean mask, or the text of `format_stroke`.
    """
    labels, run_lengths = np.asarray(labels), None
    if isinstance(voxels, str):
        if not re.fullmatch(r"(\d{1,9},\d{1,9},\d{1,9}:\d{1,9} ?)*+", voxels):
            raise InputError("Voxels as text should be runs like '20,24,7:12'.")
        runs = np.array(re.findall(r"\d+", voxels), int).reshape(-1, 4)
        _check_coordinates(runs[:, [0, 1, 3]] - [0, 0, 1], shape)
        voxels, run_lengths = runs[:, :3], (runs[:, 3] - runs[:, 2]).clip(min=0)
    elif getattr(voxels, "shape", None) == shape and voxels.dtype == bool:
        voxels = np.argwhere(np.asarray(voxels))
    flat_indices = np.ravel_multi_index(
        tuple(_check_coordinates(voxels, shape).T), shape
    )
    if (
        labels.dtype.kind not in "iu"
        or labels.shape not in ((), flat_indices.shape)
        or ((labels < 0) | (labels > MAX_LABEL)).any()
    ):
        raise InputError(
            f"Give one whole label from 0 to {MAX_LABEL}, or one for each voxel."
        )
    labels = np.broadcast_to(labels, flat_indices.shape)
    if run_lengths is not None:
        flat_indices, labels = (
            expand_runs(flat_indices, run_lengths),
            labels.repeat(run_lengths),
        )
    flat_indices, last = np.unique(flat_indices[::-1], return_index=True)
    return SparseLabels.from_indices(shape, flat_indices, labels[::-1][last])


def format_stroke(stroke: SparseLabels) -> str:
    """Format the runs of `stroke` along x, each as ``z,y,start:stop``."""
    return " ".join(f"{z},{y},{a}:{b}" for z, y, a, b, _ in stroke.runs.tolist())


def split_stroke(stroke: SparseLabels) -> Iterator[tuple[Region, SparseLabels]]:
    """Yield the bounds and runs of `stroke` per cell, so that no region is large."""
    corners = stroke.runs[:, :3] // _CELL_SIDE_VOXELS
    for corner in np.unique(corners, axis=0):
        cell = SparseLabels(stroke.shape, stroke.runs[(corners == corner).all(axis=1)])
        yield cell.bounds, cell


def _check_coordinates(voxels: ArrayLike, shape: Shape) -> np.ndarray:
    try:
        coordinates = np.asarray(voxels) if np.size(voxels) else np.empty((0, 3), int)
    except ValueError:  # rows of unequal lengths
        coordinates = np.empty(0)
    if coordinates.dtype.kind not in "iu" or coordinates.shape[1:] != (3,):
        raise InputError("A voxel is given by three whole numbers: z, y and x.")
    outside = ((coordinates < 0) | (coordinates >= shape)).any(axis=1)
    if outside.any():
        first = tuple(coordinates[outside][0].tolist())
        raise InputError(f"There is no voxel {first} in a volume of {shape}.")
    return coordinates.astype(np.int64)
