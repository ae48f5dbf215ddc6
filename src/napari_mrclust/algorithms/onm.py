"""Optimum N-means (Sreedhar Kumar et al.)."""

from typing import Annotated, Any, ClassVar

import numpy as np

from ..core.limits import MAX_CLASSES
from ..core.parameters import Help
from ..core.progress import report_progress
from .cover import Cover, MinNeighbors, Radius, Widen, find_representatives
from .kmeans import run_lloyd
from .method import Fit, MaxIterations, Method
from .objects import (
    PAPER_OBJECTS,
    MaxClasses,
    ObjectCount,
    build_nearest_center_rule,
    sample_objects,
)
from .points import Points


class ONM(Method, kind="onm"):
    """k-means from seeds in the dense regions; it finds the class count.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.ONM(max_classes=20))
    """

    title = "Optimised N-means (ONM)"
    rank = 120
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"widen": False, "recount": False, "max_classes": MAX_CLASSES}
    }

    radius: Radius = 5.0
    min_neighbors: MinNeighbors = 15
    max_classes: MaxClasses = 60
    widen: Widen = True
    recount: Annotated[
        bool,
        Help("Count only the neighbours that no earlier seed has.", advanced=True),
    ] = True
    max_iter: MaxIterations = 300
    n_objects: ObjectCount = PAPER_OBJECTS

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        report_progress("Finding seeds", 0, 2)
        objects = sample_objects(points, self.n_objects, rng)
        cover = self.find_seeds(objects)
        report_progress("Fitting", 1, 2)
        start = objects.x[:, cover.indices].T
        centers, trace = run_lloyd(points.summary, start, max_iter=self.max_iter)
        rule = build_nearest_center_rule(centers, points)
        return Fit(rule=rule, trace=tuple(trace), notes=cover.notes)

    def find_seeds(self, objects: Points) -> Cover:
        """Return the objects that initialize k-means."""
        return find_representatives(
            objects.x,
            self.radius,
            self.min_neighbors,
            self.max_classes,
            widen=self.widen,
            recount=self.recount,
        )
