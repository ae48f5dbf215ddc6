"""Convert (class, voxel) distances or energies to memberships and typicalities."""

import numpy as np

from ..core.jit import jit

TINY = 1e-30
_TILE_VOXELS = 512


def compute_fuzzy_memberships(
    squared_distances: np.ndarray, fuzziness: float
) -> np.ndarray:
    """Return Bezdek's memberships; classes at distance 0 divide membership 1 equally.

    Ratios of the minimum distance to each distance are at most 1, so no power
    overflows.
    """
    u = np.maximum(
        squared_distances,
        np.float32(TINY),
        out=np.empty(squared_distances.shape, squared_distances.dtype),
    )
    np.divide(u.min(axis=0), u, out=u)
    if fuzziness != 2:
        u **= np.float32(1 / (fuzziness - 1))
    u /= u.sum(axis=0)
    return u


def compute_fuzzy_weights(
    squared_distances: np.ndarray, weights: np.ndarray, fuzziness: float
) -> tuple[np.ndarray, float]:
    """Return the (class, point) weights ``weights * u^m``, and the objective."""
    if fuzziness == 2:
        out = np.empty_like(squared_distances)
        return out, _write_quadratic_fuzzy_weights(squared_distances, weights, out)
    out = compute_fuzzy_memberships(squared_distances, fuzziness)
    out **= fuzziness
    out *= weights
    return out, float((out * squared_distances).sum(axis=1).sum(dtype=float))


def compute_possibility(
    squared_distances: np.ndarray, penalty: np.ndarray, exponent: float
) -> np.ndarray:
    """Return Krishnapuram and Keller's typicality, which is 1/2 at the `penalty`."""
    with np.errstate(over="ignore"):
        t = squared_distances / np.maximum(penalty, TINY).astype(np.float32, copy=False)
    return convert_ratios_to_possibility(t, exponent)


def convert_ratios_to_possibility(ratios: np.ndarray, exponent: float) -> np.ndarray:
    """Convert `ratios` of squared distance to penalty into typicalities, in place."""
    if exponent != 2:
        with np.errstate(over="ignore"):
            ratios **= np.float32(1 / (exponent - 1))
    ratios += 1
    return np.reciprocal(ratios, out=ratios)


def softmax(energies: np.ndarray) -> np.ndarray:
    """Convert negative log-likelihoods to probabilities over the first axis."""
    out = np.empty(energies.shape, np.float32)
    _write_softmax(np.ascontiguousarray(energies, np.float32), out)
    return out


@jit
def _write_quadratic_fuzzy_weights(
    squared_distances: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> float:
    """Write ``weights * u^2`` to `out` and return the objective: the case of m = 2."""
    minimum, total = (
        np.zeros(_TILE_VOXELS, np.float32),
        np.zeros(_TILE_VOXELS, np.float32),
    )
    errors, n, tiny, cost = np.zeros(_TILE_VOXELS), len(weights), np.float32(TINY), 0.0
    for first in range(0, n, _TILE_VOXELS):
        start, size = np.uint64(first), np.uint64(min(_TILE_VOXELS, n - first))
        for i in range(size):
            minimum[i], total[i] = np.inf, 0
        for k in range(len(out)):
            for i in range(size):
                minimum[i] = min(max(squared_distances[k, start + i], tiny), minimum[i])
        for k in range(len(out)):
            for i in range(size):
                out[k, start + i] = minimum[i] / max(
                    squared_distances[k, start + i], tiny
                )
                total[i] += out[k, start + i]
        for k in range(len(out)):
            for i in range(size):
                u = out[k, start + i] / total[i]
                out[k, start + i] = weight = u * u * weights[start + i]
                errors[i] += weight * squared_distances[k, start + i]
    for i in range(_TILE_VOXELS):
        cost += errors[i]
    return cost


@jit
def _write_softmax(energies: np.ndarray, out: np.ndarray) -> None:
    minimum, next_minimum = (
        np.zeros(_TILE_VOXELS, np.float32),
        np.zeros(_TILE_VOXELS, np.float32),
    )
    total, n = np.zeros(_TILE_VOXELS, np.float32), energies.shape[1]
    for first in range(0, n, _TILE_VOXELS):
        start, size = np.uint64(first), np.uint64(min(_TILE_VOXELS, n - first))
        for i in range(size):
            minimum[i], total[i] = np.inf, 0
        for k in range(len(out)):
            for i in range(size):
                energy, current_minimum = energies[k, start + i], minimum[i]
                next_minimum[i] = (
                    energy if energy < current_minimum else current_minimum
                )
            minimum, next_minimum = next_minimum, minimum
        for k in range(len(out)):
            for i in range(size):
                odds = exp_negative(energies[k, start + i] - minimum[i])
                out[k, start + i] = odds
                total[i] += odds
        for k in range(len(out)):
            for i in range(size):
                out[k, start + i] /= total[i]


@jit
def exp_negative(t: np.float32) -> np.float32:
    """Return ``exp(-t)`` for t >= 0 to within 3e-7; unlike numba's, this vectorises.

    `t` is capped at 60, since subnormal results would slow every later sum. The cached
    machine code of `poles.run_competition` is not invalidated by edits here.
    """
    t = t if t < np.float32(60) else np.float32(60)
    halvings = np.int32(t * np.float32(1.44269504) + np.float32(0.5))
    # ln 2 in two parts, of which the first multiplies exactly.
    r = np.float32(halvings) * np.float32(0.693359375) - t
    r -= np.float32(halvings) * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + r * np.float32(1 / 720)
    for term in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = np.float32(term) + r * series
    return series * np.int32((127 - halvings) << 23).view(np.float32)
