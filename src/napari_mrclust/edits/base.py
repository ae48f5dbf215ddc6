"""The types and helpers that all edits share.

An edit is a function from an `EditTarget` and the user's arguments to an `Edit`, or
to None if it would change nothing.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.limits import MAX_CLASSES, MAX_LABEL
from ..core.raster import Source, slice_source
from ..core.records import Record
from ..core.regions import Region
from ..engine.tiles import compute_array
from ..model.maps import ResultLike
from ..model.model import Model
from ..model.step import Assignment, Class, ClassTable, Degree, Step, get_table_rows
from ..preprocess.sample import sample_mask
from ..preprocess.scan import Box


class Call(Record):
    """One call of the public API; its `kind` is "call " plus the function's name.

    The fields are the arguments, which a script writes out unchanged.
    """

    positional: ClassVar[tuple[str, ...]] = ()
    """The arguments that a script writes without their names."""

    @property
    def function(self) -> str:
        return self.kind.removeprefix("call ")

    def get_arguments(self) -> dict[str, Any]:
        """Return the arguments that are not None, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


class EditCall(Call):
    """A call of a `Result` method that appends one step to the model."""


class Edit(NamedTuple):
    """A step to append to a result, and the call to record in its history."""

    step: Step
    call: EditCall
    drawing: Source | None = None
    """The array that the step reads from the scan under the name `Step.drawing`."""
    notes: tuple[str, ...] = ()


class LabelSemantics(Protocol):
    """The part of `brain.class_scheme.ClassScheme` that edits depend on."""

    supports_lesions: ClassVar[bool]

    @property
    def lesion_labels(self) -> list[int]: ...
    def get_class_name(self, label: int) -> str | None: ...
    def get_component_labels(self, label: int) -> list[int]: ...


class EditTarget(ResultLike, Protocol):
    """The part of a `Result` that edits read."""

    @property
    def class_scheme(self) -> LabelSemantics: ...


class Overlay(Step):
    """A step that overwrites some voxels' class, and sets their membership to 1."""

    classes: tuple[Class, ...] = ()
    """The classes that it adds to the table."""

    @abstractmethod
    def compute_labels(self, box: Box) -> np.ndarray:
        """Return a label for each masked voxel of `box`; 0 or less keeps its class."""

    def update_table(self, before: ClassTable) -> ClassTable:
        if not self.classes:
            return before
        by_label = {row.label: row for row in (*self.classes, *before)}
        return tuple(by_label[label] for label in sorted(by_label))

    def apply(
        self,
        box: Box,
        assignment: Assignment,
        degree: Degree | None,
        before: ClassTable,
        after: ClassTable,
    ) -> Assignment:
        old_rows = get_table_rows([row.label for row in before], after)
        index, labels = old_rows.take(assignment.index), self.compute_labels(box)
        row_by_label = get_table_rows(list(range(after[-1].label + 1)), after)
        rows = row_by_label.take(labels, mode="clip")
        changed = np.flatnonzero((labels > 0) & (rows != index))
        index[changed] = rows[changed]
        degrees = assignment.degrees
        if degrees is not None and degree != "typicality":
            degrees = np.zeros((len(after), box.count), np.float32)
            degrees[old_rows] = assignment.degrees
            if degree == "membership":
                degrees[:, changed] = 0
                degrees[index[changed], changed] = 1
        return Assignment(index, degrees)


def get_step_name(number: int) -> str:
    """Return the prefix of the drawing names of step `number`, counted from 1."""
    return f"step {number}"


def make_drawing_name(model: Model, suffix: str) -> str:
    """Return the name of a drawing for the next step of `model`."""
    return f"{get_step_name(len(model.steps) + 1)} {suffix}"


def format_labels(labels: Iterable[int]) -> str:
    """Join `labels` with commas."""
    return ", ".join(map(str, labels))


def check_classes(model: Model, labels: ArrayLike) -> tuple[int, ...]:
    """Return `labels` sorted and unique; raise if `model` lacks any of them."""
    available, selected = model.labels.tolist(), np.unique(labels).tolist()
    if not selected or not set(selected) <= set(available):
        raise InputError(
            f"Choose among the classes {format_labels(available)}, "
            f"not {format_labels(selected) or 'none'}."
        )
    return tuple(selected)


def check_paintable_labels(
    model: Model, over: ArrayLike | None
) -> tuple[int, ...] | None:
    """Return `over` sorted and unique; raise unless it has only 0 and class labels."""
    if over is None:
        return None
    available, selected = [0, *model.labels.tolist()], np.ravel(over).tolist()
    if not selected or any(label not in available for label in selected):
        raise InputError(
            f"over must list labels among {format_labels(available)} (0 is "
            f"unlabelled), got {over!r}."
        )
    return tuple(sorted({int(label) for label in selected}))


def resolve_label(model: Model, label: int | None) -> int:
    """Validate the `label` that an edit assigns; None selects a new one."""
    if label is None and len(model.classes) < MAX_CLASSES:
        return int(model.labels[-1]) + 1
    if not isinstance(label, int | np.integer) or not 0 < label <= MAX_LABEL:
        raise InputError(f"Give a class from 1 to {MAX_LABEL}, not {label!r}.")
    return int(label)


def get_lesion_labels(result: EditTarget) -> list[int]:
    """Return a tissue map's lesion classes; otherwise those that overlays added."""
    if result.class_scheme.supports_lesions:
        return result.class_scheme.lesion_labels
    overlays = [step for step in result.model.steps if isinstance(step, Overlay)]
    added_labels = {row.label for step in overlays for row in step.classes}
    return sorted(added_labels & set(result.model.labels.tolist()))


def read_labels(result: ResultLike, region: Region) -> np.ndarray:
    """Compute the labels of `result` in `region`."""
    return compute_array(slice_source(result.raster("labels"), region), "Labelling")


def estimate_mask_voxel_count(result: ResultLike) -> int:
    """Return the voxel count that `Class.share` is a fraction of."""
    if result.model.voxels:
        return result.model.voxels
    voxels = sample_mask(
        result.volume, result.segmentation.scan.mask, result.model.seed
    )
    return len(voxels) * voxels.stride


def count_shared_steps(first: Sequence[Step], second: Sequence[Step]) -> int:
    """Return the length of the common prefix of `first` and `second`, by identity."""
    is_shared = [a is b for a, b in zip(first, second, strict=False)]
    return [*is_shared, False].index(False)


def get_changed_regions(old: Model, new: Model) -> list[Region] | None:
    """Return the regions outside which `old` and `new` give equal labels.

    Return None if the labels can differ anywhere.
    """
    shared_count = count_shared_steps(old.steps, new.steps)
    steps = (*old.steps[shared_count:], *new.steps[shared_count:])
    regions = [step.changed_region for step in steps if not step.keeps_labels]
    if None in regions or old.fit is not new.fit:
        return None
    return [region for region in regions if region is not None]
