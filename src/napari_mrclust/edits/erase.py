"""Erase voxels, connected components and islands, and choose what replaces them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from annotated_types import Interval
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.raster import Raster, Source, read_region, slice_source
from ..core.sparse import UNSET, SparseLabels
from ..engine.tiles import compute_array
from ..model import maps
from ..model.segmentation import LabelledBox, Segmentation
from .base import Edit, EditCall, EditTarget, Overlay, check_classes, read_labels
from .grow import flood_fill
from .label_map import Paint
from .voxels import (
    LabelPatch,
    Voxel,
    format_stroke,
    make_patch_edit,
    make_sparse_edit,
    parse_stroke,
    parse_voxel,
    read_voxel_label,
    split_stroke,
)

if TYPE_CHECKING:
    from ..metrics.components import Components


class EraseCall(EditCall, kind="call erase"):
    positional = ("voxels",)

    voxels: str
    labels: tuple[int, ...] | None = None


class RemoveComponentCall(EditCall, kind="call remove_component"):
    positional = ("voxel",)

    voxel: Voxel
    labels: tuple[int, ...]


class DropIslandsCall(EditCall, kind="call drop_islands"):
    labels: tuple[int, ...] | None = None
    ml: Annotated[float, Interval(gt=0)]


def erase_voxels(
    result: EditTarget, voxels: ArrayLike, labels: Sequence[int] | None
) -> Edit | None:
    """Implement `Result.erase`."""
    stroke, model = parse_stroke(voxels, 0, result.volume.shape), result.model
    labels = None if labels is None else check_classes(model, labels)
    if labels and len(labels) == len(model.classes):
        raise InputError("Erasing every class would leave none to give back.")
    unedited, patches = get_labels_without_overlays(result.segmentation), []
    for region, cell in split_stroke(stroke):
        old, new = (
            read_labels(result, region),
            read_region(unedited, region).astype(np.int32),
        )
        is_erased = (cell[region] != UNSET) & (old > 0)
        if labels:
            is_erased &= np.isin(old, labels)
            allowed_rows = np.flatnonzero(~np.isin(model.labels, labels))
            fallback = result.segmentation.make_map(
                partial(_find_most_typical, allowed_rows), model.labels.dtype
            )
            new = np.where(np.isin(new, labels), read_region(fallback, region), new)
        patches.append(LabelPatch(region, np.where(is_erased, new, UNSET), old))
    call = EraseCall(voxels=format_stroke(stroke), labels=labels)
    return make_patch_edit(result, patches, "Erase", call)


def remove_component(
    result: EditTarget, voxel: Sequence[int], labels: Sequence[int] | None
) -> Edit | None:
    """Implement `Result.remove_component`."""
    voxel = parse_voxel(voxel, result.volume.shape)
    label = read_voxel_label(result, voxel)
    if labels is None:
        labels = result.class_scheme.get_component_labels(label)
    call = RemoveComponentCall(voxel=voxel, labels=check_classes(result.model, labels))
    if label not in call.labels:
        raise InputError(f"The voxel {voxel} is of class {label}.")
    patch = make_removal_patch(result, voxel, call.labels)
    return make_patch_edit(result, [patch], f"Remove the component at {voxel}", call)


def drop_islands(
    result: EditTarget,
    labels: Sequence[int] | None,
    ml: float,
    find_components: Callable[[Source, Grid], Components],
) -> Edit | None:
    """Implement `Result.drop_islands`; `find_components` is from a higher layer."""
    model, grid = result.model, result.volume.grid
    labels = None if labels is None else check_classes(model, labels)
    call = DropIslandsCall(labels=labels, ml=ml)
    old = compute_array(result.raster("labels"), "Labelling")
    components = find_components(old, grid)
    is_island = components.voxels * grid.voxel_ml < call.ml
    is_island &= np.isin(components.label, labels or model.labels)
    if is_island.all():
        raise InputError(f"Every part is smaller than {ml:g} mL; choose less.")
    flat_indices, component_ids = components.take(is_island).get_flat_indices()
    rows = find_bordering_class(
        result.segmentation.get_class_index(old), flat_indices, component_ids
    )
    new = np.insert(model.labels, 0, 0)[rows]
    drawing = SparseLabels.from_indices(grid.shape, flat_indices, new)
    title = f"Drop islands under {ml:g} mL"
    return make_sparse_edit(result, drawing, not new.all(), (), title, call)


def make_removal_patch(
    result: EditTarget, voxel: tuple[int, ...], labels: tuple[int, ...]
) -> LabelPatch:
    """Relabel the 26-connected component of `labels` that contains `voxel`.

    Its voxels revert to their label without overlays or, where that is also one of
    `labels`, take the class that borders most of the component.
    """
    segmentation = result.segmentation
    region, component, old = flood_fill(result.raster("labels"), labels, voxel, True)
    new = np.full(component.shape, UNSET, np.int32)
    if any(isinstance(step, Overlay) for step in result.model.steps):
        unedited = compute_array(
            slice_source(get_labels_without_overlays(segmentation), region), "Labelling"
        )
        np.copyto(new, unedited, where=component & ~np.isin(unedited, labels))
    if len(unset := np.flatnonzero(component & (new == UNSET))):
        class_index = segmentation.get_class_index(old) * ~component
        rows = find_bordering_class(class_index, unset, np.zeros(len(unset), np.intp))
        new.put(unset, np.insert(result.model.labels, 0, 0)[rows])
    return LabelPatch(region, new, old)


def get_labels_without_overlays(segmentation: Segmentation) -> Raster:
    """Return the lazy labels without lesions, lassos and manual edits."""
    # An empty Paint keeps an overlay's classes, which later steps may refer to.
    steps = tuple(
        Paint(name="", classes=step.classes) if isinstance(step, Overlay) else step
        for step in segmentation.model.steps
        if not isinstance(step, Overlay) or step.classes
    )
    model = replace(segmentation.model, steps=steps)
    return maps.make_label_map(Segmentation(segmentation.scan, model))


def find_bordering_class(
    class_index: np.ndarray, flat_indices: np.ndarray, component_ids: np.ndarray
) -> np.ndarray:
    """Return, for each voxel, the class that shares most faces with its component.

    `class_index` is a map of class rows from 1. `flat_indices` are the voxels to fill,
    and `component_ids` has one entry for each. Components that border only each other
    are filled from the outside in; those that border no class get 0.
    """
    padded = np.pad(np.ascontiguousarray(class_index), 1)
    (_, height, width), flat = class_index.shape, padded.reshape(-1)
    rows = flat_indices // width
    indices = (
        flat_indices + 2 * rows + (2 * (rows // height) + height + 3) * (width + 2) + 1
    )
    flat[indices] = 0
    shape = int(component_ids.max(initial=0)) + 1, int(class_index.max()) + 1
    pending = np.arange(len(indices))
    while len(pending):
        current, ids = indices[pending], component_ids[pending]
        votes = np.zeros(shape[0] * shape[1], np.int64)
        for offset in (*padded.strides, *(-stride for stride in padded.strides)):
            neighbours = flat[current + offset]
            voters = np.flatnonzero(neighbours)
            bins = ids[voters] * shape[1] + neighbours[voters]
            votes += np.bincount(bins, minlength=len(votes))
        flat[current] = winners = votes.reshape(shape).argmax(axis=1)[ids]
        pending = pending[winners == 0] if winners.any() else pending[:0]
    return flat[indices]


def _find_most_typical(allowed_rows: np.ndarray, labelled: LabelledBox) -> np.ndarray:
    """Return each voxel's label of highest typicality among `allowed_rows`."""
    best = labelled.compute_degrees("typicalities")[allowed_rows].argmax(axis=0)
    return labelled.segmentation.model.labels[allowed_rows][best]
