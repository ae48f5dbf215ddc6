"""Alternating optimization shared by FCM, PCM, PFCM, GK and GKPFCM."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal, NamedTuple

import numpy as np
from annotated_types import Interval

from ..core.jit import jit
from ..core.parameters import Help
from ..core.progress import check_cancelled
from .degrees import TINY, compute_fuzzy_weights, compute_possibility
from .distances import compute_squared_distances
from .initialization import CenterFit, fit_with_restarts
from .method import ClassCount, Fit, MaxIterations, Method, Restarts, Tolerance
from .moments import compute_weighted_means
from .norms import Norms
from .points import Points
from .rule import MIN_SPREAD, CenterRule

LabelBy = Annotated[
    Literal["membership", "typicality"],
    Help("Which degree decides a voxel's class."),
]
TypicalityExponent = Annotated[
    float,
    Interval(gt=1, le=100),
    Help("Eta: nearer 1, typicality falls more steeply.", advanced=True),
]
PenaltyFactor = Annotated[
    float,
    Interval(gt=0, le=100),
    Help("K: scales the distance at which a voxel stops being typical.", advanced=True),
]

_COINCIDENCE_FRACTION = 0.01
"""Centres coincide when their squared distance is below this fraction of the spread."""
_OBJECTIVE_TOLERANCE = 2e-7
"""Relative rise of the objective that is attributed to float32 rounding."""
_MAX_WEIGHT_RATIO = 100
"""Maximum ratio of a to b; above it, typicality no longer affects the centres."""


@dataclass(frozen=True)
class Objective:
    """J = sum (a u^m + b t^eta) D + sum penalty (1 - t)^eta, in the papers' letters."""

    m: float
    a: float = 1.0
    b: float = 0.0
    eta: float = 2.0
    penalty_factor: float = 1.0
    norms: Norms | None = None
    euclidean_penalty: bool = False
    by_typicality: bool = False
    min_separation: float = 0.0


class FuzzyMethod(Method):
    """A method that starts from fuzzy c-means and then minimises its own objective."""

    n_clusters: ClassCount = 3
    fuzziness: Annotated[
        float,
        Interval(gt=1, le=100),
        Help("m: near 1 the classes are crisp; higher, they blend."),
    ] = 2.0
    n_init: Restarts = 4
    max_iter: MaxIterations = 300
    tol: Tolerance = 1e-5

    def build_objective(self, points: Points) -> Objective:
        return Objective(m=self.fuzziness)

    def fit(self, points: Points, rng: np.random.Generator) -> Fit:
        fcm_objective = Objective(m=self.fuzziness)
        optimize = partial(
            _optimize_centers, objective=fcm_objective, max_iter=self.max_iter
        )
        fcm_fit = fit_with_restarts(
            optimize, points, self.n_clusters, self.n_init, self.tol, rng
        )
        summary, objective = points.summary, self.build_objective(points.summary)
        if objective == fcm_objective:
            return _build_fit(
                summary, _OptimizationState(*fcm_fit, None), fcm_objective
            )
        return minimize_objective(
            summary, fcm_fit.centers, objective, self.tol, self.max_iter
        )


def minimize_objective(
    points: Points, centers: np.ndarray, objective: Objective, tol: float, max_iter: int
) -> Fit:
    """Minimise `objective` from the centres that fuzzy c-means found."""
    o = objective
    squared_distances = compute_squared_distances(points.x, centers)
    fuzzy_weights = _compute_point_weights(points, squared_distances, o.m)
    if o.norms is not None and not o.euclidean_penalty:
        squared_distances = compute_squared_distances(
            points.x, centers, o.norms.compute_whitening(points, fuzzy_weights, centers)
        )
    penalty = o.penalty_factor * _compute_spread(
        points, fuzzy_weights, squared_distances
    )
    min_separations = _compute_min_separations(points, centers, o, max_iter)
    state = _run_alternating_optimization(
        points, centers, o, tol, max_iter, penalty, min_separations
    )
    while state.coinciding:
        o = replace(o, a=max(2 * o.a, o.b / _MAX_WEIGHT_RATIO))
        min_separations = min_separations if o.a < _MAX_WEIGHT_RATIO * o.b else None
        state = _run_alternating_optimization(
            points, centers, o, tol, max_iter, penalty, min_separations
        )
    fit = _build_fit(points, state, o, penalty)
    if o.a == objective.a:
        return fit
    note = (
        f"The membership weight was raised from {objective.a:g} to {o.a:g}, since "
        "typicality was drawing centres together."
    )
    return replace(fit, notes=(*fit.notes, note))


class _OptimizationState(NamedTuple):
    centers: np.ndarray
    trace: list[float]
    whiten: np.ndarray | None
    coinciding: bool = False


def _build_fit(
    points: Points,
    state: _OptimizationState,
    o: Objective,
    penalty: np.ndarray | None = None,
) -> Fit:
    """Build the `Fit`; without a typicality term, the penalty is the class spread."""
    if penalty is None or o.b == 0:
        squared_distances = compute_squared_distances(
            points.x, state.centers, state.whiten
        )
        penalty = _compute_spread(
            points,
            _compute_point_weights(points, squared_distances, o.m),
            squared_distances,
        )
    rule = CenterRule(
        centers=state.centers,
        spread=penalty,
        whiten=state.whiten,
        fuzziness=o.m,
        typicality_exponent=o.eta,
        typicality_gain=o.b or 1.0,
        by_typicality=o.by_typicality,
    )
    return Fit(
        rule=rule, trace=tuple(state.trace), notes=_describe_coincident_centers(rule)
    )


def _optimize_centers(
    points: Points, centers: np.ndarray, tol: float, objective: Objective, max_iter: int
) -> CenterFit:
    return CenterFit(
        *_run_alternating_optimization(points, centers, objective, tol, max_iter)[:2]
    )


def _run_alternating_optimization(
    points: Points,
    centers: np.ndarray,
    o: Objective,
    tol: float,
    max_iter: int,
    penalty: np.ndarray | None = None,
    min_separations: np.ndarray | None = None,
) -> _OptimizationState:
    """Update degrees and centres alternately, with Nesterov momentum on centres.

    Momentum keeps the fixed points, and reaches them in far fewer steps where classes
    overlap. Returns early with ``coinciding=True`` if a centre's separation falls below
    `min_separations`.
    """
    trace: list[float] = []
    centers = means = np.array(centers, float, order="C")
    whiten, momentum_steps = None, 0
    total_weight = float(points.weights.sum(dtype=float))
    if o.norms is not None:
        membership_weights = _compute_point_weights(
            points, compute_squared_distances(points.x, centers), o.m
        )
    for _ in range(max_iter):
        check_cancelled()
        if o.norms is not None:
            whiten = o.norms.compute_whitening(points, membership_weights, centers)
        squared_distances = compute_squared_distances(points.x, centers, whiten)
        membership_weights, cost = compute_fuzzy_weights(
            squared_distances, points.weights, o.m
        )
        weights = membership_weights
        if o.b > 0:
            weights, cost = _add_typicality_weights(
                points, squared_distances, membership_weights, o, penalty
            )
        cost /= total_weight
        # With norms the objective may rise anyway, so it cannot show an overshoot.
        if (
            momentum_steps > 1
            and o.norms is None
            and cost > trace[-1] * (1 + _OBJECTIVE_TOLERANCE)
        ):
            centers, momentum_steps = means, 0
            continue
        trace.append(cost)
        previous, means = means, compute_weighted_means(points.x, weights, centers)
        if (
            min_separations is not None
            and (_compute_separations(means) < min_separations).any()
        ):
            return _OptimizationState(means, trace, whiten, coinciding=True)
        centers, momentum_steps, max_shift = _apply_momentum(
            centers, previous, means, momentum_steps
        )
        if max_shift <= tol:
            break
    return _OptimizationState(means, trace, whiten)


@jit
def _apply_momentum(
    centers: np.ndarray, previous: np.ndarray, means: np.ndarray, momentum_steps: int
) -> tuple[np.ndarray, int, float]:
    """Return the next centres, the momentum step count, and the largest shift.

    The step from `centers` also vanishes where momentum overshoots a turning point, so
    the change from the `previous` means counts as a shift too.
    """
    next_centers, dot_product, max_shift = np.empty(means.shape), 0.0, 0.0
    for k in range(len(means)):
        for f in range(means.shape[1]):
            step, drift = means[k, f] - centers[k, f], means[k, f] - previous[k, f]
            dot_product, max_shift = (
                dot_product + step * drift,
                max(max_shift, abs(step), abs(drift)),
            )
    momentum_steps = momentum_steps + 1 if dot_product > 0 else 0
    for k in range(len(means)):
        for f in range(means.shape[1]):
            drift = means[k, f] - previous[k, f]
            next_centers[k, f] = (
                means[k, f] + max(momentum_steps - 1, 0) / (momentum_steps + 2) * drift
            )
    return next_centers, momentum_steps, max_shift


def _add_typicality_weights(
    points: Points,
    squared_distances: np.ndarray,
    fuzzy_weights: np.ndarray,
    o: Objective,
    penalty: np.ndarray | None,
) -> tuple[np.ndarray, float]:
    """Return the (class, point) weights ``a u^m + b t^eta``, and the objective."""
    assert penalty is not None
    t = compute_possibility(squared_distances, penalty[:, None] / o.b, o.eta)
    cost = penalty @ ((1 - t) ** o.eta * points.weights).sum(axis=1)
    t **= o.eta
    t *= o.b * points.weights
    weights = np.add(t, o.a * fuzzy_weights, out=t)
    return weights, float(
        cost + (weights * squared_distances).sum(axis=1).sum(dtype=float)
    )


def _compute_min_separations(
    points: Points, centers: np.ndarray, o: Objective, max_iter: int
) -> np.ndarray | None:
    """Return the minimum centre separations: a fraction of those without typicality."""
    if not (o.min_separation and o.a and o.b):
        return None
    separations = _compute_separations(centers)
    if o.norms is not None:
        # Flat classes that lie side by side are rightly nearer than round ones.
        subsample = points.subsample(2000, np.random.default_rng(0))
        gk_state = _run_alternating_optimization(
            subsample, centers, replace(o, b=0.0), 1e-4, max_iter
        )
        separations = np.minimum(separations, _compute_separations(gk_state.centers))
    return o.min_separation * separations


def _compute_separations(centers: np.ndarray) -> np.ndarray:
    """Return each centre's distance to its nearest, sorted since classes may swap."""
    return np.sort(np.sqrt(compute_center_distances(centers).min(axis=1)))


def compute_center_distances(centers: np.ndarray) -> np.ndarray:
    """Return the squared distances between `centers`, with an infinite diagonal."""
    center_distances = ((centers[:, None] - centers) ** 2).sum(axis=2)
    np.fill_diagonal(center_distances, np.inf)
    return center_distances


def _compute_point_weights(
    points: Points, squared_distances: np.ndarray, m: float
) -> np.ndarray:
    return compute_fuzzy_weights(squared_distances, points.weights, m)[0]


def _compute_spread(
    points: Points, fuzzy_weights: np.ndarray, squared_distances: np.ndarray
) -> np.ndarray:
    totals = np.maximum(fuzzy_weights.sum(axis=1, dtype=float), TINY)
    spread = (fuzzy_weights * squared_distances).sum(axis=1, dtype=float) / totals
    return np.maximum(spread + points.scatter * points.feature_count, MIN_SPREAD)


def _describe_coincident_centers(rule: CenterRule) -> tuple[str, ...]:
    center_distances = compute_center_distances(rule.centers)
    is_coincident = np.tril(
        center_distances
        < _COINCIDENCE_FRACTION * np.minimum.outer(rule.spread, rule.spread),
        -1,
    )
    distinct_count = int((~is_coincident.any(axis=1)).sum())
    if distinct_count == len(rule.centers):
        return ()
    return (
        f"Centres coincide: only {distinct_count} of the {len(rule.centers)} "
        f"{'is' if distinct_count == 1 else 'are'} distinct. Typicality draws "
        "centres to the same density peak; use fewer classes, or a method that weighs "
        "membership more.",
    )
