"""Gustafson-Kessel possibilistic fuzzy c-means."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from ..core.parameters import Help
from .fuzzy import Objective
from .gk import GK
from .pfcm import PFCM
from .points import Points


class GKPFCM(GK, PFCM, kind="gkpfcm"):
    """Ellipsoidal classes with typicalities; the one to use for atypical voxels.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.GKPFCM(n_clusters=3)).subsegment(0.05)
    """

    title = "GKPFCM"
    rank = 90
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"penalty_norm": "euclidean", "min_separation": 0.0}
    }

    penalty_norm: Annotated[
        Literal["class", "euclidean"],
        Help(
            "The distance that sets each class's penalty: its own, or the "
            "Euclidean one that the paper implies.",
            advanced=True,
        ),
    ] = "class"

    def build_objective(self, points: Points) -> Objective:
        euclidean = self.penalty_norm == "euclidean"
        return replace(super().build_objective(points), euclidean_penalty=euclidean)
