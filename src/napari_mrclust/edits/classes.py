"""Rename, recolour and merge classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..model.model import Model
from ..model.step import (
    Assignment,
    Class,
    ClassTable,
    Color,
    Degree,
    Label,
    Step,
    get_table_rows,
)
from ..preprocess.scan import Box
from .base import Edit, EditCall, EditTarget, check_classes, format_labels


class RenameCall(EditCall, kind="call rename"):
    positional = ("label",)

    label: int
    name: str | None = None
    color: str | None = None


class Rename(Step, kind="rename"):
    """Change the name or colour of a class."""

    label: Label
    name: str | None = None
    color: Color | None = None

    @property
    def keeps_labels(self) -> bool:
        return True

    def describe(self) -> str:
        if self.name is None:
            return f"Recolour class {self.label}"
        return f"Name class {self.label} '{self.name}'"

    def update_table(self, before: ClassTable) -> ClassTable:
        return tuple(
            replace(c, name=self.name or c.name, color=self.color or c.color)
            if c.label == self.label
            else c
            for c in before
        )


def rename_class(
    result: EditTarget, label: int, name: str | None, color: str | None
) -> Edit:
    """Implement `Result.rename`."""
    check_classes(result.model, [label])
    step = Rename(label=label, name=name, color=color)
    return Edit(step, RenameCall(label=label, name=name, color=color))


class MergeCall(EditCall, kind="call merge"):
    positional = ("labels",)

    labels: tuple[int, ...]
    name: str | None = None
    into: int


class Merge(Step, kind="merge"):
    """Replace each of `labels` by the label at the same index in `into`.

    Classes that end with one number become one class: their memberships add, and
    a voxel keeps the typicality that it had in its own part.
    """

    labels: tuple[Label, ...]
    into: tuple[Label, ...]
    name: str | None = None

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.into):
            raise ValueError("labels and into should be equally long")

    def describe(self) -> str:
        groups = {
            new: [old for old, to in self._get_label_mapping().items() if to == new]
            for new in self.into
        }
        moves = "; ".join(
            f"{format_labels(old)} into {new}" for new, old in groups.items()
        )
        return f"Merge {moves}" + (f" as '{self.name}'" if self.name else "")

    def update_table(self, before: ClassTable) -> ClassTable:
        targets, after = self._get_target_labels(before), []
        for label in sorted(set(targets)):
            members = [
                c for c, target in zip(before, targets, strict=True) if target == label
            ]
            fractions = np.array([c.share for c in members]) + 1e-12
            center = np.average([c.center for c in members], axis=0, weights=fractions)
            merged = Class.from_label(label, center, fractions.sum())
            for target_class in (c for c in members if c.label == label):
                merged = replace(
                    merged, name=target_class.name, color=target_class.color
                )
            if self.name and label in self.into:
                merged = replace(merged, name=self.name)
            after.append(merged)
        return tuple(after)

    def apply(
        self,
        box: Box,
        assignment: Assignment,
        degree: Degree | None,
        before: ClassTable,
        after: ClassTable,
    ) -> Assignment:
        rows = get_table_rows(self._get_target_labels(before), after)
        degrees = assignment.degrees
        if degrees is not None and degrees.ndim == 2:
            combine = np.add if degree == "membership" else np.maximum
            degrees = np.zeros((len(after), box.count), np.float32)
            for row, class_degrees in zip(rows, assignment.degrees, strict=True):  # type: ignore[arg-type]
                combine(degrees[row], class_degrees, out=degrees[row])
        return Assignment(rows.take(assignment.index), degrees)

    def _get_label_mapping(self) -> dict[int, int]:
        return dict(zip(self.labels, self.into, strict=True))

    def _get_target_labels(self, before: ClassTable) -> list[int]:
        moves = self._get_label_mapping()
        return [moves.get(c.label, c.label) for c in before]


def merge_classes(
    result: EditTarget, labels: Sequence[int], name: str | None, into: int | None
) -> Edit:
    """Implement `Result.merge`."""
    labels = check_classes(result.model, labels)
    into = min(labels) if into is None else into
    step = Merge(labels=labels, into=(into,) * len(labels), name=name)
    return Edit(step, MergeCall(labels=labels, name=name, into=into))


def suggest_merges(model: Model, count: int) -> list[tuple[int, int]]:
    """Return the `count` pairs of labels with the lowest Ward merge cost."""
    classes = model.classes
    centers = np.array([row.center for row in classes])
    fractions = np.array([row.share for row in classes]) + 1e-12
    first, second = np.triu_indices(len(classes), 1)
    squared_distances = ((centers[first] - centers[second]) ** 2).sum(axis=1)
    costs = squared_distances / (1 / fractions[first] + 1 / fractions[second])
    best_pairs = np.argsort(costs, kind="stable")[:count]
    return [(classes[first[i]].label, classes[second[i]].label) for i in best_pairs]
