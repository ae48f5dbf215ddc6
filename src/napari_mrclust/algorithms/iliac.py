"""Improved limited iteration agglomerative clustering (Sreedhar Kumar et al.)."""

from typing import Annotated, Any, ClassVar

import numpy as np
from annotated_types import Interval

from ..core.limits import MAX_CLASSES
from ..core.parameters import Help
from ..core.progress import report_progress
from .agglomeration import Average, build_dendrogram
from .method import Fit, Method
from .objects import (
    PAPER_OBJECTS,
    MaxClasses,
    MinClassFraction,
    ObjectCount,
    build_nearest_center_rule,
    compute_channel_means,
    estimate_neighbor_distance,
    format_limit_note,
    sample_objects,
)
from .points import Points
from .poles import GREY_LEVELS


class ILIAC(Method, kind="iliac"):
    """Merges until the closest classes are too far apart; it finds the class count.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.ILIAC(cost_factor=2))
    """

    title = "Limited agglomeration (iLIAC)"
    rank = 100
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {"widen": False, "min_share": 0.0, "max_classes": MAX_CLASSES}
    }

    cost_factor: Annotated[
        float,
        Interval(gt=0, le=100),
        Help("Multiplies the control merge cost; more gives fewer classes."),
    ] = 1.0
    min_share: MinClassFraction = 0.002
    max_classes: MaxClasses = 60
    widen: Annotated[
        bool,
        Help("Raise the cost to suit several channels, and noise.", advanced=True),
    ] = True
    average: Average = "plain"
    n_objects: ObjectCount = PAPER_OBJECTS

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        report_progress("Merging", 0, 1)
        x = compute_channel_means(sample_objects(points, self.n_objects, rng))
        unit = np.sqrt(len(x)) / GREY_LEVELS
        cost = compute_merge_cost(GREY_LEVELS * x, self.widen)
        if self.widen:  # with many channels, noise alone can keep all objects apart
            cost = max(cost, estimate_neighbor_distance(x, x.shape[1] // 50) / unit)
        cost *= self.cost_factor
        tree = build_dendrogram(x, self.average == "weighted")
        target_cut = tree.find_cut_below(cost * unit)
        min_size = self.min_share * x.shape[1]
        counts = tree.count_clusters(min_size)[:-1]
        count_errors = np.abs(counts - counts.clip(2, self.max_classes))
        allowed_cuts = np.flatnonzero(count_errors == count_errors.min())
        cut = allowed_cuts[np.abs(allowed_cuts - target_cut).argmin()]
        notes = [f"The control merge cost is {cost:.2f} grey levels."]
        if cut > target_cut and counts[target_cut] > self.max_classes:
            notes.append(format_limit_note(self.max_classes))
        elif cut != target_cut:
            notes.append("That would leave fewer than two classes, so it was not used.")
        centers = tree.compute_centers(x, cut, min_size).repeat(points.block, axis=1)
        return Fit(rule=build_nearest_center_rule(centers, points), notes=tuple(notes))


def compute_merge_cost(grey: np.ndarray, widen: bool = False) -> float:
    """Return the control merge cost, ``sqrt(sd)``, of (channel, object) `grey`.

    At that cost, one channel holds about ``sqrt(sd)`` classes and d independent ones
    that number to the power d. To `widen` it keeps the number the same for any d,
    which is taken as the participation ratio of the covariance's eigenvalues.
    """
    covariance = np.atleast_2d(np.cov(grey, bias=True))
    variance = np.trace(covariance)
    if variance == 0:
        return 0.0
    dimension = variance**2 / (covariance**2).sum() if widen else 1
    return float(np.sqrt(variance / len(grey)) ** (1 - 0.5 / dimension))
