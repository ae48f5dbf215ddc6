"""Write the labels as a 3D Slicer segmentation, a DICOM Segmentation or NIfTI."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...core.display import parse_rgb
from ...core.errors import InputError
from ...core.raster import map_voxels
from ...edits.base import EditCall, check_classes
from ...edits.classes import Merge
from ...edits.focus import Focus
from ...edits.grow import GrowCall
from ...edits.label_map import Paint
from ...edits.lasso import Lasso
from ...edits.shapes import ShapeCall
from ...engine.tiles import compute_array
from ...io.atomic import stage_output
from ...io.formats import DICOM_SEG, NIFTI, SEG_NRRD, Format, Segment
from ...io.images import filter_dicom_paths
from ...io.writing import lock_output_file
from ...model import maps
from ...model.segmentation import Segmentation
from ...model.step import Step

if TYPE_CHECKING:
    from ..result import Result

type AlgorithmType = Literal["AUTOMATIC", "SEMIAUTOMATIC", "MANUAL"]
"""A value of DICOM's Segment Algorithm Type."""
type _TypesByLabel = dict[int, AlgorithmType]

SLICER_SUFFIX, DICOM_SUFFIX = SEG_NRRD.suffixes[0], DICOM_SEG.suffixes[0]


def get_export_suffixes(result: Result) -> tuple[str, ...]:
    """Return the suffixes of the formats with class names that `result` supports."""
    has_dicom = filter_dicom_paths(result.volume.files)
    return (SLICER_SUFFIX, DICOM_SUFFIX) if has_dicom else (SLICER_SUFFIX,)


def export_segmentation(
    result: Result, path: Path, overwrite: bool, labels: Sequence[int] | None = None
) -> Path:
    """Write the labels in the format of the suffix of `path`; see `Result.export`."""
    export_format = _select_format(result, path)
    writer = export_format.load_module(path)
    label_map, volume = result.raster("labels"), result.volume
    classes = result.model.classes
    if labels is not None:
        labels = check_classes(result.model, labels)
        classes = tuple(c for c in classes if c.label in labels)
        select = partial(_select_labels, labels)
        label_map = map_voxels(select, label_map.dtype, label_map)
    segments = [Segment(c.label, c.name, parse_rgb(c.color)) for c in classes]
    with (
        lock_output_file(path, overwrite=overwrite, inputs=result.inputs),
        stage_output(path) as staging_path,
    ):
        if export_format is NIFTI:
            writer.write_image(staging_path, label_map, volume.grid, labels=True)
        elif export_format is SEG_NRRD:
            writer.write_segmentation(staging_path, label_map, volume.grid, segments)
        else:
            types = get_algorithm_types(result)
            writer.write_segmentation(staging_path, label_map, volume, segments, types)
    return path


def _select_format(result: Result, path: Path) -> Format:
    """Return the format of the suffix of `path`; raise if `result` cannot use it."""
    name = path.name.lower()
    if name.endswith(NIFTI.writes):
        return NIFTI
    if name.endswith(SLICER_SUFFIX):
        return SEG_NRRD
    if not name.endswith(DICOM_SUFFIX):
        raise InputError(
            f"'{path}' should end in {SLICER_SUFFIX}, for 3D Slicer, in "
            f"{DICOM_SUFFIX}, for a DICOM Segmentation, or in "
            f"{' or '.join(NIFTI.writes)}, for NIfTI."
        )
    if DICOM_SUFFIX not in get_export_suffixes(result):
        raise InputError(
            f"'{path}' cannot be written: a DICOM Segmentation refers to the DICOM "
            f"images that were clustered, and none are available. Use {SLICER_SUFFIX}."
        )
    return DICOM_SEG


def _select_labels(labels: Sequence[int], values: np.ndarray) -> np.ndarray:
    return np.where(np.isin(values, labels), values, 0)


def get_algorithm_types(result: Result) -> _TypesByLabel:
    """Return the DICOM Segment Algorithm Type of each label.

    A class is MANUAL if all its voxels were painted. It is SEMIAUTOMATIC if an edit
    added or removed voxels, or if the user's strokes or outline guided its fit.
    """
    model, arguments = result.model, result.history.verb.get_arguments()
    initial: AlgorithmType = "SEMIAUTOMATIC" if "strokes" in arguments else "AUTOMATIC"
    types: _TypesByLabel = {c.label: initial for c in model.fitted}
    edits = [edit for edit in result.history.edits if isinstance(edit, EditCall)]
    # Each edit added one step, after the steps that came with the workflow call.
    calls = [*[None] * (len(model.steps) - len(edits)), *edits]
    step_types = [
        _get_step_type(step, call, "lesion_mask" in arguments)
        for step, call in zip(model.steps, calls, strict=False)
    ]
    for step_type, group in groupby(range(len(step_types)), step_types.__getitem__):
        indices = list(group)
        if step_type != "AUTOMATIC":
            types = _update_types(result, indices[0], indices[-1] + 1, step_type, types)
            continue
        for index in indices:
            inherited = _inherit_types(model.steps[index], types)
            types = {
                c.label: inherited.get(c.label, "AUTOMATIC")
                for c in model.tables[index + 1]
            }
    return types


def _get_step_type(
    step: Step, call: EditCall | None, has_outline: bool
) -> AlgorithmType:
    if isinstance(step, Lasso) or isinstance(call, GrowCall | ShapeCall):
        return "SEMIAUTOMATIC"
    if isinstance(step, Focus):
        is_guided = step.region or (call and "strokes" in call.get_arguments())
        return "SEMIAUTOMATIC" if is_guided else "AUTOMATIC"
    if isinstance(step, Paint) and not step.keeps_labels:
        return "MANUAL"
    is_outlined = has_outline and call is None and step.drawing_name
    return "SEMIAUTOMATIC" if is_outlined else "AUTOMATIC"


def _inherit_types(step: Step, types: _TypesByLabel) -> _TypesByLabel:
    """Return the types after an automatic step, which may merge or split classes."""
    if isinstance(step, Merge):
        targets = dict(zip(step.labels, step.into, strict=True))
        merged: _TypesByLabel = {}
        for label, class_type in types.items():
            target = targets.get(label, label)
            if merged.setdefault(target, class_type) != class_type:
                merged[target] = "SEMIAUTOMATIC"
        return merged
    if isinstance(step, Focus) and any(types[n] != "AUTOMATIC" for n in step.labels):
        return types | {c.label: "SEMIAUTOMATIC" for c in step.classes}
    return types


def _update_types(
    result: Result,
    start: int,
    stop: int,
    edit_type: AlgorithmType,
    types: _TypesByLabel,
) -> _TypesByLabel:
    """Return the types after ``steps[start:stop]``, by the voxels that change."""
    labels = [c.label for c in result.model.tables[stop]]
    if not result.has_sources:  # earlier labels cannot be computed
        return dict.fromkeys(labels, "SEMIAUTOMATIC")
    before, after = _compute_labels(result, start), _compute_labels(result, stop)
    is_changed = before != after
    changed_labels = {*np.unique(before[is_changed]), *np.unique(after[is_changed])}
    updated: _TypesByLabel = {label: types.get(label, edit_type) for label in labels}
    for label in changed_labels.intersection(labels):
        if updated[label] != edit_type:
            keeps_voxels = np.any((after == label) & ~is_changed)
            updated[label] = "SEMIAUTOMATIC" if keeps_voxels else edit_type
    return updated


def _compute_labels(result: Result, step_count: int) -> np.ndarray:
    model = replace(result.model, steps=result.model.steps[:step_count])
    labels = maps.make_label_map(Segmentation(result.segmentation.scan, model))
    return np.asarray(compute_array(labels, "Finding the edited classes"))
