"""The rule of a result whose labels come from a label map instead of a fit."""

import numpy as np

from ..algorithms.rule import CenterRule
from ..preprocess.scan import Box
from .step import Assignment, ClassTable, Degree, get_table_rows

IMPORTED_DRAWING = "imported labels"
"""The key of the label map in `Scan.drawings`. No step owns it, so `undo` keeps it."""


class ImportedRule(CenterRule, kind="imported centers"):
    """The class means of a label map. They give the degrees, but not the labels."""

    def assign_box(
        self, box: Box, classes: ClassTable, degree: Degree | None
    ) -> Assignment:
        """Assign each masked voxel of `box` to its imported row of `classes`.

        A voxel that an edit added to the mask takes the nearest centre. As after a
        manual edit, membership is 1 where the label is not the nearest centre's.
        """
        labels = box.read_drawing(IMPORTED_DRAWING)
        row_by_label = get_table_rows(list(range(classes[-1].label + 1)), classes)
        index = row_by_label.take(labels, mode="clip")
        if not labels.all():
            index = np.where(labels > 0, index, self.assign(box.features))
        if degree is None:
            return Assignment(index)
        x = box.features
        if degree == "typicality":
            return Assignment(index, self.compute_assigned_typicality(x, index))
        if degree == "typicalities":
            return Assignment(index, self.compute_typicalities(x))
        memberships = self.compute_memberships(x)
        overridden = np.flatnonzero(index != self.assign(x))
        memberships[:, overridden] = 0
        memberships[index[overridden], overridden] = 1
        return Assignment(index, memberships)
