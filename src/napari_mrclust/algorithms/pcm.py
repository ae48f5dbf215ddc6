"""Possibilistic c-means."""

from .fuzzy import FuzzyMethod, LabelBy, Objective, PenaltyFactor, TypicalityExponent
from .points import Points


class PCM(FuzzyMethod, kind="pcm"):
    """Each class seeks a dense spot on its own, so centres may coincide.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.PCM(n_clusters=3))
    """

    title = "Possibilistic c-means (PCM)"
    rank = 60

    label_by: LabelBy = "typicality"
    typicality_exponent: TypicalityExponent = 2.0
    penalty_factor: PenaltyFactor = 1.0

    def build_objective(self, points: Points) -> Objective:
        return Objective(
            m=self.fuzziness,
            a=0.0,
            b=1.0,
            eta=self.typicality_exponent,
            penalty_factor=self.penalty_factor,
            by_typicality=self.label_by == "typicality",
        )
