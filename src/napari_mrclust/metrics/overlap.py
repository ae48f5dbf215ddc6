"""Agreement with reference labels: Dice after the best matching, and Rand's index."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..core.errors import InputError
from ..core.limits import MAX_LABEL
from ..core.raster import Source
from ..model.segmentation import LabelledBox, Segmentation
from .slice_sums import BoxLocation, Reducer, reduce_boxes

if TYPE_CHECKING:
    import pandas as pd

_MIN_RELATIVE_COVERAGE = 0.5
"""Minimum fraction of a reference label inside the mask, relative to the best covered
label, for it to be scored.

A little scalp inside a brain mask then does not count as a missed class.
"""


@dataclass(frozen=True, eq=False)
class Overlap:
    """How well classes agree with reference labels, inside the mask.

    Reference 0 is background: it has no Dice, but a class that spills into it
    loses Dice, and the Rand index takes it as one more class.

    Attributes
    ----------
    per_class
        A row for each ``reference`` label that was scored: the class ``matched``
        to it (0 if none is left), their ``dice``, and its ``voxels`` inside the
        mask and ``outside`` it.
    mean_dice
        The mean of those rows; the one-to-one matching makes it as high as it can be.
    ari
        The adjusted Rand index: 1 for the same partition, about 0 for chance.
    left_out
        Reference labels with no row, because the mask leaves them out.
    """

    per_class: pd.DataFrame
    mean_dice: float
    ari: float
    left_out: tuple[int, ...]

    @classmethod
    def from_segmentation(
        cls, segmentation: Segmentation, reference: Source
    ) -> Overlap:
        """Match the classes to the labels of `reference`, in one pass."""
        import pandas as pd
        from scipy.optimize import linear_sum_assignment

        reference_labels, table = _compute_contingency_table(segmentation, reference)
        outside, table = table[:, 0], table[:, 1:]
        inside = table.sum(axis=1)
        coverage = inside / (inside + outside) * (reference_labels > 0)
        if not coverage.any():
            raise InputError("The reference has no label inside the mask.")
        scored = coverage >= _MIN_RELATIVE_COVERAGE * coverage.max()
        dice = 2 * table[scored] / (inside[scored, None] + table.sum(axis=0))
        rows, columns = linear_sum_assignment(dice, maximize=True)
        matched_dice, matched = np.zeros(len(dice)), np.zeros(len(dice), int)
        matched_dice[rows] = dice[rows, columns]
        matched[rows] = segmentation.model.labels[columns] * (matched_dice[rows] > 0)
        per_class = {
            "reference": reference_labels[scored],
            "matched": matched,
            "dice": matched_dice,
            "voxels": inside[scored],
            "outside": outside[scored],
        }
        return cls(
            pd.DataFrame(per_class),
            float(matched_dice.mean()),
            compute_adjusted_rand(table),
            tuple(reference_labels[~scored & (reference_labels > 0)].tolist()),
        )

    def __repr__(self) -> str:
        return f"Overlap(mean_dice={self.mean_dice:.4f}, ari={self.ari:.4f})"


def compute_adjusted_rand(table: np.ndarray) -> float:
    """Return Hubert and Arabie's adjusted Rand index of the contingency `table`."""

    def count_pairs(counts: np.ndarray) -> int:
        # Python's integers, since these products overflow 64 bits.
        return sum(n * (n - 1) // 2 for n in counts[counts > 1].tolist())

    joint_pairs, row_pairs, column_pairs = (
        count_pairs(table),
        count_pairs(table.sum(1)),
        count_pairs(table.sum(0)),
    )
    total_pairs = count_pairs(table.sum(keepdims=True))
    denominator = (
        total_pairs * (row_pairs + column_pairs) - 2 * row_pairs * column_pairs
    )
    return (
        2 * (total_pairs * joint_pairs - row_pairs * column_pairs) / denominator
        if denominator
        else 1.0
    )


def _compute_contingency_table(
    segmentation: Segmentation, reference: Source
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of `reference` and their voxel counts per class.

    Column 0 counts the voxels outside the mask.
    """
    rows: dict[int, np.ndarray] = {}

    def add_box(_: BoxLocation, box_rows: list[tuple[int, np.ndarray]]) -> None:
        for label, counts in box_rows:
            rows[label] = rows.get(label, 0) + counts

    reduce_boxes(
        segmentation,
        [Reducer(partial(_count_label_pairs, reference), add_box)],
        "Scoring overlap",
    )
    labels = sorted(rows)
    return np.array(labels), np.array([rows[label] for label in labels])


def _count_label_pairs(
    reference: Source, labelled: LabelledBox
) -> list[tuple[int, np.ndarray]]:
    width = len(labelled.segmentation.model.classes) + 1
    labels = _validate_labels(labelled.box.read_dense(reference)).ravel()
    present = np.bincount(labels) > 0
    cells = ((present.cumsum() - 1) * width).take(labels)
    cells += labelled.index.ravel()
    table = np.bincount(cells, minlength=present.sum() * width).reshape(-1, width)
    return list(zip(np.flatnonzero(present).tolist(), table, strict=True))


def _validate_labels(values: np.ndarray) -> np.ndarray:
    """Return `values` as integers, NaN as 0; raise `InputError` for invalid labels."""
    invalid = (values < 0) | (values > np.int32(MAX_LABEL))
    if values.dtype.kind == "f":
        values = np.where(np.isnan(values), 0, values)
        invalid |= values != np.rint(values)
    if invalid.any():
        raise InputError(
            f"reference must contain whole numbers from 0 to {MAX_LABEL}, "
            f"got {values[invalid][0]:g}."
        )
    return values.astype(np.intp)
