"""Kohonen's self-organising map."""

from typing import Annotated, Literal

import numpy as np
from annotated_types import Interval

from ..core.jit import jit, jit_sum
from ..core.parameters import Help
from ..core.progress import report_progress
from .distances import write_nearest_centers
from .initialization import CenterFit, initialize_kmeans_plusplus
from .method import ClassCount, Fit, MaxIterations, Method, Restarts
from .points import Points
from .rule import CenterRule

_SAMPLES_PER_ITERATION = 250
"""Points presented to the map in one iteration."""
_DUPLICATE_DISTANCE = 0.01
"""Maps whose units all differ by at most this, in scaled units, are duplicates."""
_OPERATIONS_PER_REPORT = 3 * 10**7
"""Feature differences computed between progress reports: some tens of ms."""
_EVALUATION_INTERVAL = 10
"""Iterations between evaluations of the quantization error."""
_ORDERED_RADIUS = 0.42
"""Radius in units below which the map is ordered, so that errors are comparable."""
_FINAL_RADIUS = 0.1
_FINAL_RATE_FRACTION = 0.02
"""The final learning rate as a fraction of the initial one."""


class Kohonen(Method, kind="som"):
    """A self-organising map: units on a chain or grid learn with their neighbours.

    Examples
    --------
    >>> result = mr.cluster(volume, mr.Kohonen(n_clusters=9, topology="grid"))
    """

    title = "Kohonen map"
    rank = 30

    n_clusters: ClassCount = 3
    topology: Annotated[
        Literal["chain", "grid"],
        Help("How units are laid out: in a row, or in rows that fill a square."),
    ] = "chain"
    learning_rate: Annotated[
        float, Interval(gt=0, le=1), Help("The first step size; it then decays.")
    ] = 0.1
    radius: Annotated[
        float,
        Interval(gt=0, le=100),
        Help("The first width of the Gaussian neighbourhood, in units."),
    ] = 0.5
    max_iter: MaxIterations = 200
    n_init: Restarts = 8

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        points.check_distinct_count(self.n_clusters)
        subsample = points.summary.subsample(max(2000, 40 * self.n_clusters), rng)
        initial_maps = initialize_kmeans_plusplus(
            subsample, self.n_clusters, self.n_init, rng
        )
        best = self.train_maps(
            points, self._sort_along_principal_axes(initial_maps), rng
        )
        rule = CenterRule.from_centers(best.centers, points.summary)
        return Fit(rule=rule, trace=tuple(best.trace))

    def get_unit_coordinates(self) -> np.ndarray:
        """Return the row and column of each unit."""
        n = self.n_clusters
        columns = n if self.topology == "chain" else int(np.ceil(np.sqrt(n)))
        return np.column_stack(np.divmod(np.arange(n), columns))

    def train_maps(
        self, points: Points, initial_maps: np.ndarray, rng: np.random.Generator
    ) -> CenterFit:
        """Train the (map, unit, feature) `initial_maps` together, and return the best.

        Once the maps are ordered, the worse half is dropped at each evaluation, as are
        duplicates. Units stay in the order of `get_unit_coordinates`.
        """
        coordinates = self.get_unit_coordinates()
        unit_distances = ((coordinates[:, None] - coordinates) ** 2).sum(axis=2)
        maps, summary = np.array(initial_maps, float, order="C"), points.summary
        point_weights = summary.weights / summary.weights.sum()
        progress = np.arange(self.max_iter) / max(self.max_iter - 1, 1)
        radii = self.radius * min(_FINAL_RADIUS / self.radius, 1) ** progress
        rates = self.learning_rate * _FINAL_RATE_FRACTION**progress
        operation_count, trace = (
            _EVALUATION_INTERVAL
            * (_SAMPLES_PER_ITERATION * maps.size + unit_distances.size),
            list[float](),
        )
        batch_size = _EVALUATION_INTERVAL * (
            _OPERATIONS_PER_REPORT // operation_count + 1
        )
        for first in range(0, self.max_iter, batch_size):
            report_progress("Fitting", first, self.max_iter)
            batch = slice(first, first + batch_size)
            rows = rng.integers(
                len(points), size=_SAMPLES_PER_ITERATION * len(progress[batch])
            )
            samples, schedule = (
                points.x.take(rows, axis=1),
                (radii[batch], rates[batch]),
            )
            errors = np.empty(-(-len(progress[batch]) // _EVALUATION_INTERVAL))
            active_count = _run_training_iterations(
                samples,
                unit_distances,
                *schedule,
                summary.x,
                point_weights,
                maps,
                errors,
            )
            maps, trace = maps[:active_count], [*trace, *errors.tolist()]
        return CenterFit(maps[0], trace)

    def _sort_along_principal_axes(self, initial_maps: np.ndarray) -> np.ndarray:
        """Sort each map's units along its principal axes, which untangles it."""
        offsets = initial_maps - initial_maps.mean(axis=1, keepdims=True)
        axes = np.linalg.svd(offsets, full_matrices=False).Vh
        # Fix the signs of the axes, so that duplicate maps can be detected.
        axes[axes.sum(axis=2) < 0] *= -1
        projections = offsets @ axes.swapaxes(1, 2)
        order, map_indices = (
            np.argsort(projections[..., 0]),
            np.arange(len(initial_maps))[:, None],
        )
        if self.topology == "grid":
            second_projection = projections[
                map_indices, order, min(1, projections.shape[2] - 1)
            ]
            rows = np.broadcast_to(
                self.get_unit_coordinates()[:, 0], second_projection.shape
            )
            order = order[map_indices, np.lexsort((second_projection, rows))]
        return initial_maps[map_indices, order]


@jit_sum
def _run_training_iterations(
    samples: np.ndarray,
    unit_distances: np.ndarray,
    radii: np.ndarray,
    rates: np.ndarray,
    x: np.ndarray,
    point_weights: np.ndarray,
    maps: np.ndarray,
    trace: np.ndarray,
) -> int:
    """Run one iteration per radius, periodically evaluating the error on `x`.

    `maps` is left sorted, best first. Return the number of maps still active.
    """
    active_count, unit_count, p = maps.shape
    steps, errors = np.empty((unit_count, unit_count)), np.empty(active_count)
    index, squared = (
        np.empty(len(point_weights), np.uint8),
        np.empty(len(point_weights), np.float32),
    )
    units_float32 = np.empty((unit_count, p), np.float32)
    for iteration in range(len(radii)):
        for k in range(unit_count):
            for j in range(unit_count):
                exponent = unit_distances[k, j] / (2 * radii[iteration] ** 2)
                steps[k, j] = (
                    rates[iteration] * np.exp(-exponent) if exponent < 14 else 0.0
                )
        _update_units(
            samples,
            iteration * _SAMPLES_PER_ITERATION,
            (iteration + 1) * _SAMPLES_PER_ITERATION,
            steps,
            maps[:active_count],
        )
        active_count = _drop_duplicate_maps(maps[:active_count])
        if (iteration + 1) % _EVALUATION_INTERVAL and iteration + 1 < len(radii):
            continue
        for m in range(active_count):
            for k in range(unit_count):
                for f in range(p):
                    units_float32[k, f] = maps[m, k, f]
            write_nearest_centers(x, units_float32, index, squared)
            error = 0.0
            for i in range(len(point_weights)):
                error += np.float64(point_weights[i] * squared[i])
            errors[m] = error
            for a in range(m, 0, -1):  # insertion sort by error
                if errors[a] >= errors[a - 1]:
                    break
                errors[a], errors[a - 1] = errors[a - 1], errors[a]
                _swap_maps(maps, a, a - 1)
        trace[iteration // _EVALUATION_INTERVAL] = errors[0]
        active_count = (
            (active_count + 1) // 2
            if radii[iteration] <= _ORDERED_RADIUS
            else active_count
        )
    return active_count


@jit
def _drop_duplicate_maps(maps: np.ndarray) -> int:
    """Move maps that repeat an earlier one to the end, and count the others."""
    unique_count = 0
    for m in range(len(maps)):
        is_new = True
        for other in range(unique_count):
            difference = 0.0
            for k in range(maps.shape[1]):
                for f in range(maps.shape[2]):
                    difference = max(difference, abs(maps[m, k, f] - maps[other, k, f]))
                if difference > _DUPLICATE_DISTANCE:
                    break
            is_new &= difference > _DUPLICATE_DISTANCE
        if is_new:
            _swap_maps(maps, m, unique_count)
            unique_count += 1
    return unique_count


@jit
def _swap_maps(maps: np.ndarray, a: int, b: int) -> None:
    for k in range(maps.shape[1]):
        for f in range(maps.shape[2]):
            maps[a, k, f], maps[b, k, f] = maps[b, k, f], maps[a, k, f]


@jit
def _update_units(
    x: np.ndarray, first: int, stop: int, steps: np.ndarray, maps: np.ndarray
) -> None:
    """Train on points `first` to `stop`; unit k moves by ``steps[winner, k]``."""
    p, unit_count, winner_only = len(x), maps.shape[1], True
    for k in range(unit_count):
        for j in range(unit_count):
            winner_only &= j == k or steps[k, j] <= 1e-6
    for i in range(first, stop):
        for m in range(len(maps)):
            winner, min_distance = 0, np.inf
            for k in range(unit_count):
                d = 0.0
                for f in range(p):
                    d += (x[f, i] - maps[m, k, f]) ** 2
                winner, min_distance = (
                    k if d < min_distance else winner,
                    min(d, min_distance),
                )
            for k in range(
                winner * winner_only, winner + 1 if winner_only else unit_count
            ):
                step = steps[winner, k]
                if step > 1e-6:
                    for f in range(p):
                        maps[m, k, f] += step * (x[f, i] - maps[m, k, f])
