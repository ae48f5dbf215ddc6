"""Change the shape of one class: interpolate, fill holes, smooth, expand or shrink."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from annotated_types import Interval

from ..core.errors import InputError
from ..core.grid import as_axis
from ..core.raster import Source, get_chunk_shape, read_region, slice_source
from ..core.regions import Region, find_bounding_box, to_absolute
from ..core.sparse import UNSET
from ..engine.tasks import run_tasks
from ..engine.tiles import compute_array, list_tiles
from .base import (
    Edit,
    EditCall,
    EditTarget,
    Overlay,
    check_paintable_labels,
    format_labels,
    read_labels,
)
from .erase import get_labels_without_overlays
from .label_map import Paint
from .voxels import LabelPatch, make_patch_edit

_GAUSSIAN_RADIUS_SIGMAS = 4
"""The radius at which scipy truncates a Gaussian kernel."""


class ShapeCall(EditCall):
    """A call that changes the shape of `label`, adding only voxels of `over`."""

    positional = ("label",)

    label: int
    over: tuple[int, ...] | None = None


class InterpolateSlicesCall(ShapeCall, kind="call interpolate_slices"):
    axis: Annotated[int, Interval(ge=0, le=2)]


class FillHolesCall(ShapeCall, kind="call fill_holes"):
    pass


class SmoothLabelCall(ShapeCall, kind="call smooth_label"):
    radius_mm: Annotated[float, Interval(gt=0, le=50)]


class ExpandLabelCall(ShapeCall, kind="call expand_label"):
    margin_mm: Annotated[float, Interval(ge=-500, le=500)]


class _LabelCrop(NamedTuple):
    """A region that contains every voxel of one class."""

    region: Region
    labels: np.ndarray
    mask: np.ndarray
    """True at the voxels of the class."""


def interpolate_slices(
    result: EditTarget, label: int, axis: int | str | None, over: Sequence[int] | None
) -> Edit | None:
    """Implement `Result.interpolate_slices`."""
    from ..spatial.mask_shapes import find_sparse_axis, interpolate_mask

    label, over = _check_arguments(result, label, over)
    axis = None if axis is None else as_axis(axis)
    crop = _read_label_crop(result, label)
    if axis is None and (axis := find_sparse_axis(crop.mask)) is None:
        axis = int(np.argmin(crop.mask.shape))  # no gap; detect a single slice
    if crop.mask.shape[axis] < 2:
        raise InputError(
            f"Interpolation needs label {label} in at least 2 slices along axis "
            f"{axis}, but it is only in slice {crop.region[axis].start}."
        )
    call = InterpolateSlicesCall(label=label, over=over, axis=axis)
    mask = interpolate_mask(crop.mask, np.array(result.volume.spacing), axis)
    return _make_shape_edit(result, crop, mask, f"Interpolate class {label}", call)


def fill_holes(
    result: EditTarget, label: int, over: Sequence[int] | None
) -> Edit | None:
    """Implement `Result.fill_holes`."""
    from ..spatial.mask_shapes import fill_mask_holes

    label, over = _check_arguments(result, label, over)
    call, crop = FillHolesCall(label=label, over=over), _read_label_crop(result, label)
    mask = fill_mask_holes(crop.mask)
    return _make_shape_edit(result, crop, mask, f"Fill holes in class {label}", call)


def smooth_label(
    result: EditTarget, label: int, radius_mm: float, over: Sequence[int] | None
) -> Edit | None:
    """Implement `Result.smooth_label`."""
    from ..spatial.mask_shapes import smooth_mask

    label, over = _check_arguments(result, label, over)
    call = SmoothLabelCall(label=label, over=over, radius_mm=radius_mm)
    crop = _read_label_crop(result, label, _GAUSSIAN_RADIUS_SIGMAS * call.radius_mm)
    mask = smooth_mask(crop.mask, np.array(result.volume.spacing), call.radius_mm)
    title = f"Smooth class {label} by {call.radius_mm:g} mm"
    return _make_shape_edit(result, crop, mask, title, call)


def expand_label(
    result: EditTarget, label: int, margin_mm: float, over: Sequence[int] | None
) -> Edit | None:
    """Implement `Result.expand_label`."""
    from ..spatial.mask_shapes import expand_mask

    label, over = _check_arguments(result, label, over)
    call = ExpandLabelCall(label=label, over=over, margin_mm=margin_mm)
    spacing = np.array(result.volume.spacing)
    # Shrinking measures distances to the first voxel outside the bounding box.
    crop = _read_label_crop(result, label, max(call.margin_mm, spacing.min()))
    mask = expand_mask(crop.mask, spacing, call.margin_mm)
    if not mask.any():
        raise InputError(
            f"margin_mm={call.margin_mm:g} would remove every voxel of label {label}."
        )
    verb = "Shrink" if call.margin_mm < 0 else "Expand"
    title = f"{verb} class {label} by {abs(call.margin_mm):g} mm"
    return _make_shape_edit(result, crop, mask, title, call)


def _check_arguments(
    result: EditTarget, label: int, over: Sequence[int] | None
) -> tuple[int, tuple[int, ...] | None]:
    """Validate `label` and `over`, and return them as a call records them."""
    available = result.model.labels.tolist()
    if not isinstance(label, int | np.integer) or label not in available:
        raise InputError(
            f"label must be one of the classes {format_labels(available)}, "
            f"got {label!r}."
        )
    return int(label), check_paintable_labels(result.model, over)


def _read_label_crop(
    result: EditTarget, label: int, padding_mm: float = 0
) -> _LabelCrop:
    """Read the bounding box of `label`, padded by at least `padding_mm`."""
    source = result.raster("labels")
    tiles = list_tiles(source.shape, get_chunk_shape(source))
    per_tile = run_tasks(partial(_find_label_box, source, label), tiles, "Labelling")
    boxes = [box for box in per_tile if box is not None]
    if not boxes:
        raise InputError(f"label {label} has no voxels.")
    padding = np.ceil(padding_mm / np.array(result.volume.spacing)).astype(int).tolist()
    region = tuple(
        slice(
            max(min(box[axis].start for box in boxes) - padding[axis], 0),
            min(max(box[axis].stop for box in boxes) + padding[axis], length),
        )
        for axis, length in enumerate(source.shape)
    )
    labels = read_labels(result, region)
    return _LabelCrop(region, labels, labels == label)


def _find_label_box(source: Source, label: int, tile: Region) -> Region | None:
    """Return the absolute bounding box of `label` in `tile`, or None if absent."""
    mask = read_region(source, tile) == label
    return to_absolute(find_bounding_box(mask), tile) if mask.any() else None


def _make_shape_edit(
    result: EditTarget, crop: _LabelCrop, mask: np.ndarray, title: str, call: ShapeCall
) -> Edit | None:
    """Build the edit that replaces ``crop.mask`` by `mask`."""
    is_added, is_removed = mask & ~crop.mask, crop.mask & ~mask
    if call.over is not None:
        is_added &= np.isin(crop.labels, call.over)
    new = np.where(is_added, np.int32(call.label), np.int32(UNSET))
    if is_removed.any():
        new[is_removed] = _find_replacement_labels(result, crop, is_removed, call.label)
    patch = LabelPatch(crop.region, new, crop.labels)
    return make_patch_edit(result, [patch], title, call)


def _find_replacement_labels(
    result: EditTarget, crop: _LabelCrop, is_removed: np.ndarray, label: int
) -> np.ndarray:
    """Return the new label of each voxel of `is_removed`.

    It is the voxel's label without overlays, as for `erase`, or else the label of the
    nearest voxel outside the class, which can be 0.
    """
    from scipy import ndimage

    indices = ndimage.distance_transform_edt(
        crop.mask, result.volume.spacing, return_distances=False, return_indices=True
    )
    nearest = tuple(indices[:, is_removed])
    nearest_labels, steps = crop.labels[nearest], result.model.steps
    # A whole label map supersedes the fit, whose labels need not resemble it.
    is_replaced = any(isinstance(step, Paint) and step.erases for step in steps)
    if is_replaced or not any(isinstance(step, Overlay) for step in steps):
        return nearest_labels
    unedited = compute_array(
        slice_source(get_labels_without_overlays(result.segmentation), crop.region),
        "Labelling",
    )
    # Next to another overlay, such as oedema around a tumour core, restoring the
    # fitted class would leave a shell of normal tissue between the two.
    is_restored = (unedited[is_removed] != label) & (
        unedited[nearest] == nearest_labels
    )
    return np.where(is_restored, unedited[is_removed], nearest_labels)
