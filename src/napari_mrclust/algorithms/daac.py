"""Dynamic automatic agglomerative clustering (Sreedhar Kumar et al.)."""

from typing import Any, ClassVar

import numpy as np

from ..core.limits import MAX_CLASSES
from ..core.progress import report_progress
from .agglomeration import Average, build_dendrogram
from .cover import MinNeighbors, Radius, Widen, find_representatives
from .method import Fit, Method
from .objects import (
    PAPER_OBJECTS,
    MaxClasses,
    MinClassFraction,
    ObjectCount,
    build_nearest_center_rule,
    compute_channel_means,
    sample_objects,
)
from .points import Points


class DAAC(Method, kind="daac"):
    """Counts the distinct dense values, then merges objects into that many classes.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.DAAC(min_neighbors=40))
    """

    title = "Automatic agglomeration (DAAC)"
    rank = 110
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"widen": False, "min_share": 0.0, "max_classes": MAX_CLASSES}
    }

    radius: Radius = 3.0
    min_neighbors: MinNeighbors = 15
    min_share: MinClassFraction = 0.002
    max_classes: MaxClasses = 60
    widen: Widen = True
    average: Average = "plain"
    n_objects: ObjectCount = PAPER_OBJECTS

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        report_progress("Counting classes", 0, 2)
        objects = sample_objects(points, self.n_objects, rng)
        cover = find_representatives(
            compute_channel_means(objects),
            self.radius,
            self.min_neighbors,
            self.max_classes,
            widen=self.widen,
            recount=True,
        )
        report_progress("Merging", 1, 2)
        tree = build_dendrogram(objects.x, self.average == "weighted")
        min_size = self.min_share * len(objects)
        counts = tree.count_clusters(min_size)[:-1]
        cut = np.flatnonzero(counts >= min(len(cover.indices), counts.max()))[-1]
        centers = tree.compute_centers(objects.x, cut, min_size)
        return Fit(rule=build_nearest_center_rule(centers, points), notes=cover.notes)
