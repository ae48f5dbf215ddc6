"""k-means."""

from functools import partial

import numpy as np

from ..core.jit import jit_sum
from ..core.progress import check_cancelled
from .distances import write_nearest_centers
from .initialization import CenterFit, fit_with_restarts
from .method import ClassCount, Fit, MaxIterations, Method, Restarts, Tolerance
from .points import Points
from .rule import CenterRule

_OPERATIONS_PER_CHECKPOINT = 10**8
"""Feature differences computed between cancellation checks: some tens of ms."""


class KMeans(Method, kind="kmeans"):
    """Classes of least squared error; the fastest method, and the best quantizer.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.KMeans(n_clusters=4))
    """

    title = "k-means"
    rank = 10

    n_clusters: ClassCount = 3
    n_init: Restarts = 8
    max_iter: MaxIterations = 300
    tol: Tolerance = 1e-5

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        optimize = partial(run_lloyd, max_iter=self.max_iter)
        best = fit_with_restarts(
            optimize, points, self.n_clusters, self.n_init, self.tol, rng
        )
        rule = CenterRule.from_centers(best.centers, points.summary)
        return Fit(rule=rule, trace=tuple(best.trace))


def run_lloyd(
    points: Points, centers: np.ndarray, tol: float = 0.0, max_iter: int = 300
) -> CenterFit:
    """Run Lloyd's algorithm from `centers`; the trace is the mean squared distance."""
    x, centers = points.x, np.array(centers, float, order="C")
    sums = np.zeros((len(centers), len(x) + 2))
    trace, centers_float32 = np.empty(max_iter), np.empty(centers.shape, np.float32)
    assignments, squared_distances = (
        np.empty((2, len(points)), np.uint8),
        np.empty(len(points), np.float32),
    )
    state = assignments, squared_distances, sums, centers, centers_float32, trace
    iteration, batch_size = 0, _OPERATIONS_PER_CHECKPOINT // (x.size * len(centers)) + 1
    while iteration < max_iter:
        check_cancelled()
        stop = min(iteration + batch_size, max_iter)
        iteration, has_converged = _run_lloyd_iterations(
            x, points.weights, float(tol), iteration, stop, *state
        )
        if has_converged:
            break
    return CenterFit(centers, trace[:iteration].tolist())


@jit_sum
def _run_lloyd_iterations(
    x: np.ndarray,
    weights: np.ndarray,
    tol: float,
    start: int,
    stop: int,
    assignments: np.ndarray,
    squared_distances: np.ndarray,
    sums: np.ndarray,
    centers: np.ndarray,
    centers_float32: np.ndarray,
    trace: np.ndarray,
) -> tuple[int, bool]:
    """Run iterations `start` to `stop`; return the count and whether converged.

    `sums` holds each class's weighted features, weight and count. It is updated only
    for points whose class changed, which are soon few. The two rows of `assignments`
    alternate as the current and previous classes.
    """
    p = len(x)
    for iteration in range(start, stop):
        for k in range(len(centers)):
            for f in range(p):
                centers_float32[k, f] = centers[k, f]
        index, previous_index = (
            assignments[iteration % 2],
            assignments[1 - iteration % 2],
        )
        write_nearest_centers(x, centers_float32, index, squared_distances)
        cost = total = 0.0
        for i in range(len(index)):
            cost += np.float64(weights[i]) * squared_distances[i]
            total += weights[i]
        for i in range(len(index)):
            if iteration and previous_index[i] == index[i]:
                continue
            for is_removal in range(2 if iteration else 1):
                k, sign = (previous_index[i], -1.0) if is_removal else (index[i], 1.0)
                for f in range(p):
                    sums[k, f] += sign * weights[i] * x[f, i]
                sums[k, p] += sign * weights[i]
                sums[k, p + 1] += sign
        trace[iteration], max_shift, farthest = cost / total, 0.0, -1
        for k in range(len(centers)):
            is_empty = sums[k, p + 1] == 0 or sums[k, p] <= 0
            if is_empty and farthest >= 0:
                continue
            # An empty class moves to the point farthest from its centre.
            for i in range(len(index) if is_empty else 0):
                farthest = (
                    i
                    if farthest < 0
                    or squared_distances[i] > squared_distances[farthest]
                    else farthest
                )
            for f in range(p):
                mean = x[f, farthest] if is_empty else sums[k, f] / sums[k, p]
                max_shift, centers[k, f] = (
                    max(max_shift, abs(mean - centers[k, f])),
                    mean,
                )
        if max_shift <= tol:
            return iteration + 1, True
    return stop, False
