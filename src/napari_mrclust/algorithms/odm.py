"""The objective dialectical method."""

from typing import Annotated

import numpy as np
from annotated_types import Interval

from ..core.limits import MAX_CLASSES
from ..core.parameters import Help
from .odc import ODC, Fraction
from .poles import PoleSystem


class ODM(ODC, kind="odm"):
    """ODC whose crises also breed new poles from the most opposed pairs.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.ODM(n_phases=4))
    """

    title = "Dialectical method (ODM)"
    rank = 50

    n_syntheses: Annotated[
        int,
        Interval(ge=1, le=MAX_CLASSES),
        Help("Principal contradictions that breed a pole in each crisis.", "Syntheses"),
    ] = 2
    max_contradiction: Annotated[
        float,
        Fraction,
        Help("Only pairs further apart than this breed; 0 lets all.", advanced=True),
    ] = 0.0

    def synthesize_poles(self, system: PoleSystem) -> None:
        first, second = np.triu_indices(len(system), 1)
        contradictions = system.compute_contradictions()[first, second]
        max_pole_count = min(len(system) + self.n_syntheses, MAX_CLASSES)
        for pair in np.argsort(-contradictions, kind="stable"):
            if (
                len(system) == max_pole_count
                or contradictions[pair] <= self.max_contradiction
            ):
                return
            i, j = first[pair], second[pair]
            child = cross_poles(system.weights[i], system.weights[j])
            nearest_distance = np.sqrt(
                ((system.weights - child) ** 2).mean(axis=1)
            ).min()
            if nearest_distance > self.min_contradiction:
                system.add_pole(
                    child, f"born of {system.names[i]} and {system.names[j]}"
                )


def cross_poles(thesis: np.ndarray, antithesis: np.ndarray) -> np.ndarray:
    """Alternate the coordinates of two poles; in 1D, return their midpoint."""
    if len(thesis) == 1:
        return (thesis + antithesis) / 2
    return np.where(np.arange(len(thesis)) % 2 == 0, thesis, antithesis)
