"""The class table, and the base class of the steps that modify an assignment."""

from abc import abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from annotated_types import Interval
from pydantic import StringConstraints

from ..core.display import get_class_color, is_distinct_color
from ..core.limits import MAX_CLASSES, MAX_LABEL
from ..core.records import Record
from ..core.regions import Region
from ..preprocess.scan import Box, Scan

Label = Annotated[int, Interval(ge=1, le=MAX_LABEL)]
Color = Annotated[str, StringConstraints(pattern="^#[0-9a-fA-F]{6}$")]
Degree = Literal["typicality", "membership", "typicalities"]


class Class(Record, kind="class"):
    """One row of the class table.

    Attributes
    ----------
    center
        In scaled features.
    share
        Of the sampled voxels; the weight of its centre in a merge.
    """

    label: Label
    name: str
    color: Color
    center: tuple[float, ...]
    share: float

    @classmethod
    def from_label(
        cls, label: int, center: np.ndarray, share: float, name: str | None = None
    ) -> Class:
        """Create a class with the default name and colour for `label`."""
        return cls(
            label=label,
            name=name or f"Class {label}",
            color=get_class_color(label),
            center=center.tolist(),
            share=share,
        )


ClassTable = tuple[Class, ...]


@dataclass(frozen=True)
class Assignment:
    """The class, and optionally the degrees, of each masked voxel of a box.

    Attributes
    ----------
    index
        uint8 row of the class table, from 0.
    degrees
        The `Degree` that was asked for, as float32: (voxel,) for typicality in
        the voxel's own class, else (class, voxel). None if only classes were.
    """

    index: np.ndarray
    degrees: np.ndarray | None = None


class Step(Record):
    """A per-voxel change to the classes, applied after the rule has assigned them."""

    @property
    def drawing_name(self) -> str | None:
        """The key of the array in `Scan.drawings` that this step reads, if any."""
        return None

    @property
    def changed_region(self) -> Region | None:
        """The region outside which no label changes; None if any label may change."""
        return None

    @property
    def keeps_labels(self) -> bool:
        """Whether every voxel keeps its label, so that the scores still hold."""
        return False

    @property
    def changes_context(self) -> bool:
        """Whether blocks and smoothing use the mask that `update_scan` leaves."""
        return False

    def accepts_feature_count(self, count: int) -> bool:
        """Whether the step can run on `count` features; kernels check no bounds."""
        return True

    def can_fuse_with(self, previous: Step) -> bool:
        """Whether this step can also do the work of the `previous` one.

        Of a group of fused steps, only the last one's `update_scan` and `apply` run.
        """
        return False

    def resolve(self, steps: Sequence[Step], drawing_names: Container[str]) -> Step:
        """Return the step to run, given all `steps` and the scan's `drawing_names`."""
        return self

    def update_scan(
        self, scan: Scan, group: Sequence[Step], steps: Sequence[Step]
    ) -> Scan:
        """Return `scan` with the mask and drawings that `apply` reads.

        `group` is the fused steps that end with this one, and `steps` is all of them.
        """
        return scan

    @abstractmethod
    def describe(self) -> str:
        """Return one line of text for the list of steps."""

    @abstractmethod
    def update_table(self, before: ClassTable) -> ClassTable:
        """Return the class table after this step, sorted by label."""

    def apply(
        self,
        box: Box,
        assignment: Assignment,
        degree: Degree | None,
        before: ClassTable,
        after: ClassTable,
    ) -> Assignment:
        """Convert an assignment to the table `before` into one to the table `after`."""
        return assignment


def assign_distinct_colors(
    new_classes: Sequence[Class], existing_classes: Sequence[Class]
) -> ClassTable:
    """Return `new_classes`, recoloured where a colour is too close to another."""
    used_colors, table = [row.color for row in existing_classes], []
    for i, row in enumerate(new_classes):
        color = row.color
        if not is_distinct_color(color, used_colors):
            reserved_colors = [
                *used_colors,
                *(later.color for later in new_classes[i + 1 :]),
            ]
            palette = map(get_class_color, range(1, MAX_CLASSES + 1))
            color = next(
                (p for p in palette if is_distinct_color(p, reserved_colors)), color
            )
        used_colors.append(color)
        table.append(replace(row, color=color))
    return tuple(table)


def get_table_rows(
    labels: list[int] | tuple[int, ...], table: ClassTable
) -> np.ndarray:
    """Return the row of each of `labels` in `table`; 0 for a missing label."""
    rows = {c.label: row for row, c in enumerate(table)}
    return np.array([rows.get(label, 0) for label in labels], np.uint8)
