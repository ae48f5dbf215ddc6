"""LAMDA's marginal and global adequacies, and the kernels that apply them.

A marginal adequacy is held as its logarithm. A norm and its conorm are held as
two sums, `t` and `s`, of their additive generators over the descriptors; for
min-max those are the largest and the least of ``-log(adequacy)``. Neither can
underflow, however many descriptors there are.

The formulas serve arrays as plain Python and single numbers when compiled.
"""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..core.jit import jit

Marginal = Literal["binomial", "binomial-center", "binomial-distance", "gaussian"]
Norm = Literal["min-max", "product", "lukasiewicz", "yager", "hamacher"]
Sums = tuple[np.ndarray, np.ndarray, np.ndarray]

BINOMIAL, CENTER, DISTANCE, GAUSSIAN = range(4)
MIN_MAX, PRODUCT, LUKASIEWICZ, YAGER, HAMACHER = range(5)
PROTOTYPE_MARGIN = 1e-6
"""Minimum distance of a prototype from 0 and 1, where the binomial log diverges."""
_TILE_VOXELS = 512
_REDUCE_MAX, _REDUCE_MIN, _REDUCE_SUM = range(3)


class Operator(NamedTuple):
    """The choice of formulas, as numbers that a kernel can take."""

    marginal: int
    norm: int
    exigency: float
    yager_lambda: float

    @classmethod
    def from_names(
        cls, marginal: Marginal, norm: Norm, exigency: float, yager_lambda: float = 0.5
    ) -> Operator:
        codes = get_args(Marginal).index(marginal), get_args(Norm).index(norm)
        return cls(*codes, float(exigency), float(yager_lambda))


@jit
def _compute_coefficients(
    marginal: int, rho: Any, sigma: Any
) -> tuple[Any, Any, Any, Any]:
    zero = 0 * rho
    if marginal == GAUSSIAN:
        return zero, zero, zero, zero - 0.5 / sigma**2
    inner = np.minimum(np.maximum(rho, PROTOTYPE_MARGIN), 1 - PROTOTYPE_MARGIN)
    odds = np.log(inner / (1 - inner))
    if marginal == DISTANCE:
        return np.log(np.maximum(inner, 1 - inner)), zero, -np.abs(odds), zero
    return np.log(1 - inner) + rho * odds, odds, zero, zero


def compute_terms(op: Operator, rho: np.ndarray, sigma: Any) -> np.ndarray:
    """Stack ``rho, a, b, c, q``, which describe any marginal, along a new first axis.

    With ``d = x - rho``, the log marginal is ``a + b d + c |d| + q d^2 + offset(x)``.
    """
    return np.array([rho, *_compute_coefficients.py_func(op.marginal, rho, sigma)])


def compute_log_offset(op: Operator, x: np.ndarray) -> np.ndarray:
    """Return the term of the log marginal that is the same for every class."""
    if op.marginal != CENTER:
        return np.zeros_like(x)
    both = np.array([x, 1 - x])
    return -(both * np.log(np.maximum(both, 1e-30))).sum(axis=0)


@jit
def _log_marginal(x: Any, offset: Any, rho: Any, a: Any, b: Any, c: Any, q: Any) -> Any:
    d = x - rho
    return a + (b + q * d) * d + c * np.abs(d) + offset


def compute_log_marginal(op: Operator, x: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the log adequacy of descriptors `x` to the broadcast terms `table`."""
    return np.minimum(_log_marginal.py_func(x, compute_log_offset(op, x), *table), 0)


@jit
def _compute_generators(op: Operator, log_mu: Any) -> tuple[Any, Any]:
    if op.norm == MIN_MAX:
        return -log_mu, -log_mu
    bounded = np.minimum(np.maximum(log_mu, -60.0), -1e-9)
    mu = np.exp(bounded)
    complement = np.maximum(
        1 - mu, -bounded * (1 + bounded / 2)
    )  # expm1 is not vectorised
    if op.norm == PRODUCT:
        return -log_mu, np.log1p(mu / complement)
    if op.norm == HAMACHER:
        return complement / mu, mu / complement
    power = 1 / op.yager_lambda if op.norm == YAGER else 1.0
    return complement**power, mu**power


@jit
def _compute_adequacy(op: Operator, t: Any, s: Any) -> Any:
    if op.norm == MIN_MAX:
        norm, conorm = np.exp(-t), np.exp(-s)
    elif op.norm == PRODUCT:
        norm, conorm = np.exp(-t), -np.expm1(-s)
    elif op.norm == HAMACHER:
        norm, conorm = 1 / (1 + t), s / (1 + s)
    else:
        root = op.yager_lambda if op.norm == YAGER else 1.0
        norm, conorm = 1 - np.minimum(t**root, 1.0), np.minimum(s**root, 1.0)
    return op.exigency * norm + (1 - op.exigency) * conorm


@jit
def _compute_cost(op: Operator, t: Any, s: Any, total: Any, degree: Any) -> Any:
    alpha = op.exigency
    if alpha == 1 and op.norm <= PRODUCT:
        return t
    if op.norm == MIN_MAX:
        return s - np.log(alpha * np.exp(np.maximum(s - t, -60.0)) + (1 - alpha))
    if op.norm == PRODUCT:
        # With many descriptors the adequacy is 1 - alpha + exp(u) - exp(v) with
        # both exponents far below 0, so the order lies in their difference.
        u, v = (np.log(alpha) if alpha > 0 else -np.inf) - t, np.log(1 - alpha) - s
        log_magnitude = np.maximum(u, v) + np.log(1e-300 - np.expm1(-np.abs(u - v)))
        underflow_cost = np.maximum(-np.log(2 * degree / (1 - alpha) + 1e-300), 0.0)
        return (
            np.sign(v - u) / (1 - log_magnitude)
            + underflow_cost
            + 1e-9 * total * (underflow_cost > 40)
        )
    # These norms saturate, and then the product settles the tie.
    return 1e-9 * total - np.log(degree + 1e-30)


compute_generators = _compute_generators.py_func
"""What one descriptor, given as a log marginal, adds to `t` and to `s`."""
compute_adequacy = _compute_adequacy.py_func
"""The global adequacy from `t` and `s`."""


def compute_cost(
    op: Operator, t: np.ndarray, s: np.ndarray, total: np.ndarray
) -> np.ndarray:
    """Return a cost that falls as the global adequacy rises, without underflow.

    `total` is the sum of ``-log(marginal)``.
    """
    if is_logarithmic(op):
        return _compute_cost.py_func(op, t, s, total, None)
    t, s, total = (np.asarray(a, np.float64) for a in (t, s, total))
    return _compute_cost.py_func(op, t, s, total, compute_adequacy(op, t, s))


def is_logarithmic(op: Operator) -> bool:
    """Whether the logs of the marginals are all that the operator needs."""
    return op.norm == MIN_MAX or (op.norm == PRODUCT and op.exigency == 1)


def reduce_descriptors(op: Operator, x: np.ndarray, table: np.ndarray) -> Sums:
    """Return `t`, `s` and `total`, each (class, voxel), from (5, class, feature) terms.

    A sum that the operator does not use is an alias of another.
    """
    table, offset = table.astype(np.float32, order="C"), compute_log_offset(op, x)

    def reduce_losses(reduction: int) -> np.ndarray:
        out = np.empty((table.shape[1], x.shape[1]), np.float32)
        _write_reduced_losses(x, offset, table, reduction, out)
        return out

    if op.norm == MIN_MAX:
        max_losses = reduce_losses(_REDUCE_MAX)
        return (
            max_losses,
            max_losses if op.exigency == 1 else reduce_losses(_REDUCE_MIN),
            max_losses,
        )
    total = reduce_losses(_REDUCE_SUM)
    if is_logarithmic(op):
        return total, total, total
    t, s = np.zeros((2, *total.shape), np.float32)
    for f, values in enumerate(x):
        increments = compute_generators(
            op, compute_log_marginal(op, values, table[:, :, f, None])
        )
        t += increments[0]
        s += increments[1]
    return t, s, total


@jit
def _write_reduced_losses(
    x: np.ndarray,
    offset: np.ndarray,
    table: np.ndarray,
    reduction: int,
    out: np.ndarray,
) -> None:
    """Write the maximum, minimum or sum over descriptors of ``-log(marginal)``."""
    # Two buffers, since updating in place compiles to slow masked stores.
    (p, n), zero = x.shape, np.float32(0)
    before, after = (
        np.zeros(_TILE_VOXELS, np.float32),
        np.zeros(_TILE_VOXELS, np.float32),
    )
    for first in range(0, n, _TILE_VOXELS):
        start, size = np.uint64(first), np.uint64(min(_TILE_VOXELS, n - first))
        for k in range(table.shape[1]):
            for f in range(p):
                rho, a, b = table[0, k, f], table[1, k, f], table[2, k, f]
                c, q = table[3, k, f], table[4, k, f]
                for i in range(size):
                    j = start + i
                    loss = -_log_marginal(x[f, j], offset[f, j], rho, a, b, c, q)
                    loss = loss if loss > zero else zero
                    if f == 0:
                        after[i] = loss
                    elif reduction == _REDUCE_MAX:
                        after[i] = max(loss, before[i])
                    else:
                        after[i] = (
                            min(loss, before[i])
                            if reduction == _REDUCE_MIN
                            else loss + before[i]
                        )
                before, after = after, before
            for i in range(size):
                out[k, start + i] = before[i]


def learn_prototypes(
    op: Operator,
    x: np.ndarray,
    nic: np.ndarray,
    sigma: float,
    prior: int,
    max_classes: int,
) -> np.ndarray:
    """Form classes from (feature, object) descriptors, taken in order.

    An object that suits the non-informative class best founds a class, until there
    are `max_classes`. Any other moves the prototype of its class to the running mean.

    Parameters
    ----------
    nic
        The (5, feature) `terms` of the non-informative class.
    sigma
        The width of every new Gaussian class.
    prior
        How many members at 0.5 a new class starts with.

    Returns
    -------
    The prototypes, (class, feature).
    """
    objects = x.T.astype(np.float64, order="C")
    table = np.zeros((max_classes + 1, len(x), 5))
    table[0] = nic.T
    count = _run_sequential_learning(
        op, objects, compute_log_offset(op, objects), table, sigma, prior
    )
    return table[1 : count + 1, :, 0]


@jit
def _run_sequential_learning(
    op: Operator,
    objects: np.ndarray,
    offset: np.ndarray,
    table: np.ndarray,
    sigma: float,
    prior: int,
) -> int:
    n, p = objects.shape
    members, count = np.zeros(len(table)), 0
    for i in range(n):
        min_cost, winner = np.inf, 0
        for k in range(count + 1 if count + 1 < len(table) else count):
            row = k + 1 if k < count else 0  # last, so that classes win ties with it
            t, s, total = 0.0, np.inf if op.norm == MIN_MAX else 0.0, 0.0
            for f in range(p):
                e = table[row, f]
                log_mu = min(
                    _log_marginal(
                        objects[i, f], offset[i, f], e[0], e[1], e[2], e[3], e[4]
                    ),
                    0.0,
                )
                total -= log_mu
                if op.norm == MIN_MAX:
                    t, s = max(t, -log_mu), min(s, -log_mu)
                else:
                    increments = _compute_generators(op, log_mu)
                    t, s = t + increments[0], s + increments[1]
            degree = 0.0 if op.norm == MIN_MAX else _compute_adequacy(op, t, s)
            class_cost = _compute_cost(op, t, s, total, degree)
            if class_cost < min_cost - (1e-12 * abs(min_cost) if k else 0.0):
                min_cost, winner = class_cost, row
        if winner == 0:
            count += 1
            winner, members[count] = count, prior
            for f in range(p):
                table[winner, f, 0] = 0.5
        members[winner] += 1
        for f in range(p):
            e = table[winner, f]
            e[0] += (objects[i, f] - e[0]) / members[winner]
            e[1], e[2], e[3], e[4] = _compute_coefficients(op.marginal, e[0], sigma)
    return count
