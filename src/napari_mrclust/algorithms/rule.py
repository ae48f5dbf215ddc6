"""Fitted rules, which classify any voxel."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from annotated_types import Interval

from ..core.limits import MAX_CLASSES
from ..core.records import Axes, Floats, Record
from .degrees import (
    TINY,
    compute_fuzzy_memberships,
    compute_possibility,
    convert_ratios_to_possibility,
)
from .distances import (
    argmin_over_classes,
    compute_squared_distances,
    find_nearest_centers,
    look_up_by_class,
    select_assigned,
)
from .points import Points

MIN_SPREAD = 1e-10
"""Minimum class variance in scaled units, for a class of one exact value."""


class Rule(Record):
    """Turns scaled features into classes.

    Every call takes C-ordered float32 `x` shaped (feature, voxel), and treats each
    voxel on its own. Classes are rows, counted from 0. An array field with one row
    per class names its first axis ``"class"``, so that `take` can reorder it.
    """

    centers: Annotated[Floats, Axes("class", "feature")]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.centers) > MAX_CLASSES:
            raise ValueError(f"at most {MAX_CLASSES} classes are supported")

    @abstractmethod
    def assign(self, x: np.ndarray) -> np.ndarray:
        """Return each voxel's class index, as uint8."""

    @abstractmethod
    def compute_memberships(self, x: np.ndarray) -> np.ndarray:
        """Return float32 (class, voxel) degrees that sum to 1 over the classes."""

    @abstractmethod
    def compute_typicalities(self, x: np.ndarray) -> np.ndarray:
        """Return float32 (class, voxel) absolute degrees in 0..1."""

    def assign_with_typicality(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each voxel's class index and its typicality in that class."""
        index = self.assign(x)
        return index, self.compute_assigned_typicality(x, index)

    @property
    def is_nearest_center(self) -> bool:
        """Whether `assign` gives the centre at the least Euclidean distance."""
        return False

    def compute_assigned_typicality(
        self, x: np.ndarray, index: np.ndarray
    ) -> np.ndarray:
        """Return each voxel's typicality in the class given by `index`."""
        return select_assigned(self.compute_typicalities(x), index)

    def compute_energies(self, x: np.ndarray) -> np.ndarray:
        """Return (class, voxel) negative log-likelihoods, for smoothing."""
        return -np.log(np.maximum(self.compute_memberships(x), np.float32(TINY)))

    def take(self, rows: Any) -> Self:
        """Return the rule with only the classes `rows`, in that order."""
        changes = {
            name: array[rows]
            for name, axes, array in self.iter_arrays()
            if axes[0] == "class"
        }
        return replace(self, **changes)


class CenterRule(Rule, kind="centers"):
    """Classes as centres, each with a spread and optionally its own norm.

    Attributes
    ----------
    spread
        Each class's mean squared distance: the possibilistic penalty.
    whiten
        Matrices that give each class its own norm; Euclidean if None.
    fuzziness, typicality_exponent, typicality_gain
        The m, eta and b of the possibilistic fuzzy c-means.
    by_typicality
        Whether the highest typicality wins, rather than the highest membership.
    """

    spread: Annotated[Floats, Axes("class")]
    whiten: Annotated[Floats | None, Axes("class", "feature", "feature")] = None
    fuzziness: Annotated[float, Interval(gt=1)] = 2.0
    typicality_exponent: Annotated[float, Interval(gt=1)] = 2.0
    typicality_gain: Annotated[float, Interval(gt=0)] = 1.0
    by_typicality: bool = False

    @classmethod
    def from_centers(cls, centers: np.ndarray, points: Points, **fields: Any) -> Self:
        """Create a nearest-centre rule whose spreads are measured on `points`."""
        index, squared_distances = find_nearest_centers(points.x, centers)
        weight = np.bincount(index, points.weights, len(centers))
        total = np.bincount(index, points.weights * squared_distances, len(centers))
        spread = (
            total / np.maximum(weight, TINY) + points.scatter * points.feature_count
        )
        return cls(centers=centers, spread=np.maximum(spread, MIN_SPREAD), **fields)

    def compute_distances(self, x: np.ndarray) -> np.ndarray:
        """Return (class, voxel) squared distances in each class's norm."""
        return compute_squared_distances(x, self.centers, self.whiten)

    @property
    def is_nearest_center(self) -> bool:
        return self.whiten is None and not self.by_typicality

    def assign(self, x: np.ndarray) -> np.ndarray:
        if self.is_nearest_center:
            return find_nearest_centers(x, self.centers)[0]
        return argmin_over_classes(self.compute_energies(x))

    def compute_memberships(self, x: np.ndarray) -> np.ndarray:
        return compute_fuzzy_memberships(self.compute_distances(x), self.fuzziness)

    def compute_typicalities(self, x: np.ndarray) -> np.ndarray:
        penalties = self._get_penalties()[:, None]
        return compute_possibility(
            self.compute_distances(x), penalties, self.typicality_exponent
        )

    def compute_assigned_typicality(
        self, x: np.ndarray, index: np.ndarray
    ) -> np.ndarray:
        return self._convert_distances_to_typicality(
            select_assigned(self.compute_distances(x), index), index
        )

    def assign_with_typicality(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_nearest_center:
            return super().assign_with_typicality(x)
        index, squared_distances = find_nearest_centers(x, self.centers)
        return index, self._convert_distances_to_typicality(squared_distances, index)

    def compute_energies(self, x: np.ndarray) -> np.ndarray:
        spread = self.spread[:, None] if self.by_typicality else np.median(self.spread)
        out = self.compute_distances(x)
        out *= np.float32(len(x) / 2 / np.maximum(spread, MIN_SPREAD))
        return out

    def _convert_distances_to_typicality(
        self, squared_distances: np.ndarray, index: np.ndarray
    ) -> np.ndarray:
        penalties = look_up_by_class(np.maximum(self._get_penalties(), TINY), index)
        with np.errstate(over="ignore"):
            squared_distances /= penalties
        return convert_ratios_to_possibility(
            squared_distances, self.typicality_exponent
        )

    def _get_penalties(self) -> np.ndarray:
        return self.spread / self.typicality_gain
