"""Possibilistic fuzzy c-means."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from annotated_types import Interval

from ..core.parameters import Help
from .fuzzy import FuzzyMethod, LabelBy, Objective, PenaltyFactor, TypicalityExponent
from .points import Points


class PFCM(FuzzyMethod, kind="pfcm"):
    """Fuzzy c-means with typicalities, so that outliers pull the centres less.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.PFCM(n_clusters=3, label_by="typicality"))
    """

    title = "Possibilistic fuzzy c-means (PFCM)"
    rank = 70
    presets: ClassVar[dict[str, dict[str, Any]]] = {"paper": {"min_separation": 0.0}}

    membership_weight: Annotated[
        float, Interval(ge=0, le=1000), Help("a: the pull of memberships on centres.")
    ] = 1.0
    typicality_weight: Annotated[
        float, Interval(ge=0, le=1000), Help("b: the pull of typicalities on centres.")
    ] = 5.0
    label_by: LabelBy = "membership"
    typicality_exponent: TypicalityExponent = 2.0
    penalty_factor: PenaltyFactor = 1.0
    min_separation: Annotated[
        float,
        Interval(ge=0, le=0.95),
        Help(
            "a is raised if centres come nearer than this share of their distance "
            "without typicality. 0 leaves a alone, as in the paper.",
            advanced=True,
        ),
    ] = 0.65

    def __post_init__(self) -> None:
        if self.membership_weight == self.typicality_weight == 0:
            raise ValueError("membership_weight and typicality_weight cannot both be 0")

    def build_objective(self, points: Points) -> Objective:
        return replace(
            super().build_objective(points),
            a=self.membership_weight,
            b=self.typicality_weight,
            eta=self.typicality_exponent,
            penalty_factor=self.penalty_factor,
            by_typicality=self.label_by == "typicality",
            min_separation=self.min_separation,
        )
