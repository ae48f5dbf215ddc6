"""Recluster the voxels of some classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..algorithms.method import Method
from ..algorithms.rule import Rule
from ..core.aliases import ImageLike
from ..core.errors import InputError
from ..core.raster import Source
from ..io.loading import Origin
from ..io.maps import load_map, load_mask
from ..model.fitting import as_method, fit_classes, sample_painted_points
from ..model.segmentation import LabelledBox
from ..model.step import (
    Assignment,
    Class,
    ClassTable,
    Degree,
    Label,
    Step,
    assign_distinct_colors,
    get_table_rows,
)
from ..preprocess.masks import Mask, is_set
from ..preprocess.sample import SINGLE_VOXEL, sample_mask
from ..preprocess.scan import Box
from .base import (
    Edit,
    EditCall,
    EditTarget,
    check_classes,
    estimate_mask_voxel_count,
    format_labels,
    make_drawing_name,
)


class FocusCall(EditCall, kind="call focus"):
    positional = ("labels", "method")

    labels: tuple[int, ...]
    method: Method
    region: Origin | None = None
    strokes: Origin | None = None


class Focus(Step, kind="focus"):
    """Recluster the voxels of `labels`, optionally only within the drawing `region`.

    Row i of `rule` gives ``classes[i]``. Where that label exists already, its
    voxels join the existing class.
    """

    labels: tuple[Label, ...]
    region: str | None = None
    method: Method
    rule: Rule
    classes: tuple[Class, ...]

    def __post_init__(self) -> None:
        if len(self.classes) != len(self.rule.centers):
            raise ValueError("classes should match the rule")

    @property
    def drawing_name(self) -> str | None:
        return self.region

    def accepts_feature_count(self, count: int) -> bool:
        return self.rule.centers.shape[1] == count

    def describe(self) -> str:
        where = " in a drawn region" if self.region else ""
        new_labels = format_labels([c.label for c in self.classes])
        old_labels = format_labels(self.labels)
        return f"Recluster {old_labels}{where} by {self.method.title} into {new_labels}"

    def update_table(self, before: ClassTable) -> ClassTable:
        after = {c.label: c for c in self.classes}
        after |= {
            c.label: c for c in before if self.region or c.label not in self.labels
        }
        return tuple(after[label] for label in sorted(after))

    def apply(
        self,
        box: Box,
        assignment: Assignment,
        degree: Degree | None,
        before: ClassTable,
        after: ClassTable,
    ) -> Assignment:
        is_selected = np.array([c.label in self.labels for c in before])
        in_region = (
            is_set(box.read_drawing(self.region))
            if self.region
            else np.ones(box.count, bool)
        )
        is_reclustered = is_selected.take(assignment.index) & in_region
        old_rows = get_table_rows([c.label for c in before], after)
        new_rows = get_table_rows([c.label for c in self.classes], after)
        x = box.features.compress(is_reclustered, axis=1)
        new_index, typicality = (
            self.rule.assign_with_typicality(x)
            if degree == "typicality"
            else (self.rule.assign(x), None)
        )
        index = old_rows.take(assignment.index)
        index[is_reclustered] = new_rows.take(new_index)
        degrees = assignment.degrees
        if degrees is None:
            return Assignment(index)
        if degree == "typicality":
            degrees[is_reclustered] = typicality
            return Assignment(index, degrees)
        out = np.zeros((len(after), box.count), np.float32)
        if degree == "membership":
            new_degrees = self.rule.compute_memberships(box.features) * (
                degrees[is_selected].sum(axis=0) * in_region
            )
            degrees[is_selected] *= ~in_region
        else:
            new_degrees = self.rule.compute_typicalities(box.features) * in_region
        is_retained = ~is_selected | bool(self.region)
        out[old_rows[is_retained]] = degrees[is_retained]
        combine = np.add if degree == "membership" else np.maximum
        out[new_rows] = combine(out[new_rows], new_degrees)
        return Assignment(index, out)


def focus_classes(
    result: EditTarget,
    labels: Sequence[int] | None,
    method: Method | str,
    region: ImageLike | None,
    strokes: ImageLike | None,
) -> Edit:
    """Implement `Result.focus`."""
    method, segmentation, model = as_method(method), result.segmentation, result.model
    all_labels = model.labels.tolist()
    labels = check_classes(model, all_labels if labels is None else labels)
    region_mask = None
    if region is not None:
        region_mask, _ = load_mask(region, result.volume, "region", on_result=True)
    is_selected = np.array([False] + [label in labels for label in all_labels])
    selection = segmentation.make_map(
        partial(_select_voxels, is_selected, region_mask), bool
    )
    voxels = sample_mask(result.volume, Mask("", selection), model.seed)
    if not len(voxels):
        raise InputError(
            f"There is no voxel of class {format_labels(labels)} to recluster there."
        )
    points = segmentation.scan.to_points(voxels)
    if strokes is not None:
        drawing, _ = load_map(strokes, result.volume, "painted labels", on_result=True)
        prototypes = sample_painted_points(
            segmentation.edited_scan, drawing, model.seed, SINGLE_VOXEL
        )
        points = replace(points, painted=prototypes)
    remaining = [
        row for row in model.classes if region is not None or row.label not in labels
    ]
    fit, classes = fit_classes(method, points, model.seed, [r.label for r in remaining])
    fraction = min(len(voxels) * voxels.stride / estimate_mask_voxel_count(result), 1)
    step = Focus(
        labels=labels,
        region=None if region is None else make_drawing_name(model, "region"),
        method=method,
        rule=fit.rule,
        classes=tuple(
            replace(row, share=row.share * fraction)
            for row in assign_distinct_colors(classes, remaining)
        ),
    )
    call = FocusCall(
        labels=labels,
        method=method,
        region=None if region is None else Origin.from_source(region),
        strokes=None if strokes is None else Origin.from_source(strokes),
    )
    return Edit(step, call, region_mask, fit.notes)


def _select_voxels(
    is_selected: np.ndarray, region_mask: Source | None, labelled: LabelledBox
) -> np.ndarray:
    mask = is_selected.take(labelled.index)
    return (
        mask
        if region_mask is None
        else mask & is_set(labelled.box.read_dense(region_mask))
    )
