"""Gustafson-Kessel clustering, with Babuska's covariance fix."""

from dataclasses import replace
from typing import Annotated

from annotated_types import Interval

from ..core.parameters import Help
from .fuzzy import FuzzyMethod, Objective
from .norms import Norms
from .points import Points


class GK(FuzzyMethod, kind="gk"):
    """Fuzzy classes of equal volume, each an ellipsoid of its own shape.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.GK(n_clusters=3))
    """

    title = "Gustafson-Kessel (GK)"
    rank = 80

    shrinkage: Annotated[
        float,
        Interval(ge=0, le=1),
        Help("How far each covariance is drawn towards a sphere; 1 is Euclidean."),
    ] = 0.1
    max_condition: Annotated[
        float,
        Interval(ge=1, le=1e15),
        Help("Beta: the largest ratio of a covariance's eigenvalues.", advanced=True),
    ] = 1e15

    def build_objective(self, points: Points) -> Objective:
        norms = Norms.from_points(points, self.shrinkage, self.max_condition)
        return replace(super().build_objective(points), norms=norms)
