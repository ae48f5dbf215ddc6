"""Kernels on flattened, padded grids, where a neighbour is a constant index offset.

An edge array is (direction, cell): entry ``[e, i]`` joins cells ``i - offsets[e]``
and ``i``.
"""

import numpy as np

from ..core.jit import jit_sum

_TILE_CELLS = 256
_SVM_SWEEPS = 30
_SVM_RIDGE = 0.3


@jit_sum
def write_edge_lengths(
    features: np.ndarray, offsets: np.ndarray, step_lengths: np.ndarray, out: np.ndarray
) -> None:
    """Write each edge's Euclidean length in space and (feature, cell) `features`."""
    for e in range(len(offsets)):
        lengths, count = out[e, offsets[e] :], features.shape[1] - offsets[e]
        for i in range(count):
            lengths[i] = step_lengths[e] * step_lengths[e]
        for f in range(len(features)):
            upper, lower = features[f, offsets[e] :], features[f]
            for i in range(count):
                lengths[i] += (upper[i] - lower[i]) * (upper[i] - lower[i])
        for i in range(count):
            lengths[i] = np.sqrt(lengths[i])


@jit_sum
def propagate_distances(
    lengths: np.ndarray, offsets: np.ndarray, width: int, distances: np.ndarray
) -> None:
    """Relax `distances` in one forward and one backward raster scan.

    ``offsets[0]`` must be 1, and `width` is the padded length of a row.
    """
    row_count, margin = len(distances) // width, offsets.max() // width + 1
    for sign in (1, -1):
        for index in range(margin, row_count):
            start = width * (index if sign > 0 else row_count - 1 - index)
            row = distances[start:]
            for e in range(1, len(offsets)):
                neighbor = start - sign * offsets[e]
                source, costs = distances[neighbor:], lengths[e, max(start, neighbor) :]
                for i in range(width - 1):
                    candidate = source[i] + costs[i]
                    row[i] = candidate if candidate < row[i] else row[i]
            costs = lengths[0, start:]
            for i in range(1, width - 1):
                row[i] = min(row[i], row[i - 1] + costs[i])
            for i in range(width - 3, -1, -1):
                row[i] = min(row[i], row[i + 1] + costs[i + 1])


@jit_sum
def denoise_total_variation(
    values: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    iteration_count: int,
    flow: np.ndarray,
    extrapolated: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the isotropic total-variation denoising of `values`, by dual FISTA.

    Thresholding `out` at 0 solves the minimum cut with unary terms `values` and edge
    `weights` (Chambolle 2005). `offsets` are the three axis strides, ascending. `flow`
    is the dual variable, which warm-starts a later call; `extrapolated` is its copy.
    """
    first = offsets[2]
    count, t, step = len(values) - first, 1.0, np.float32(1 / 12)
    for iteration in range(iteration_count + 1):
        dual = extrapolated if iteration < iteration_count else flow
        for i in range(len(values)):
            out[i] = values[i]
        for e in range(3):
            edges, upper, lower = (
                dual[e, first:],
                out[first:],
                out[first - offsets[e] :],
            )
            for i in range(count):
                upper[i] -= edges[i]
            for i in range(count):
                lower[i] += edges[i]
        if iteration == iteration_count:
            break
        next_t = (1 + np.sqrt(1 + 4 * t * t)) / 2
        momentum, t = np.float32((t - 1) / next_t), next_t
        for e in range(3):
            edges, limits = extrapolated[e, first:], weights[e, first:]
            upper, lower = out[first:], out[first - offsets[e] :]
            for i in range(count):
                ascended = edges[i] + step * (upper[i] - lower[i])
                edges[i] = min(max(ascended, -limits[i]), limits[i])
        # Project onto the unit ball; `out` is free until the next iteration.
        x, y, z = (
            extrapolated[0, first:],
            extrapolated[1, first:],
            extrapolated[2, first:],
        )
        wx, wy, wz = weights[0, first:], weights[1, first:], weights[2, first:]
        tiny, one = np.float32(1e-9), np.float32(1)
        for i in range(count):
            a, b, c = (
                x[i] / (wx[i] + tiny),
                y[i] / (wy[i] + tiny),
                z[i] / (wz[i] + tiny),
            )
            out[i] = one / np.sqrt(max(one, a * a + b * b + c * c))
        for e in range(3):
            previous, edges = flow[e, first:], extrapolated[e, first:]
            for i in range(count):
                projected = edges[i] * out[i]
                edges[i] = projected + momentum * (projected - previous[i])
                previous[i] = projected


@jit_sum
def sum_kernels(
    x: np.ndarray, centers: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Write the weighted sum of ``(1 + |x - center|^2)^-4`` for each column of `x`.

    The heavy tail ranks values far from every centre, and needs no exponential.
    """
    bases = np.empty(_TILE_CELLS, np.float32)
    for start in range(0, x.shape[1], _TILE_CELLS):
        count, sums = min(_TILE_CELLS, x.shape[1] - start), out[start:]
        for i in range(count):
            sums[i] = 0
        for k in range(centers.shape[1]):
            for i in range(count):
                bases[i] = 1
            for f in range(len(x)):
                center, row = centers[f, k], x[f, start:]
                for i in range(count):
                    bases[i] += (row[i] - center) * (row[i] - center)
            weight = weights[k]
            for i in range(count):
                inverse_square = np.float32(1) / (bases[i] * bases[i])
                sums[i] += weight * inverse_square * inverse_square


@jit_sum
def solve_svm_dual(
    gram: np.ndarray, deficits: np.ndarray, max_weight: float, weights: np.ndarray
) -> None:
    """Fit support vector `weights` in 0..`max_weight` by coordinate ascent.

    `gram` includes the signs of the classes. `deficits`, by which each point misses
    its margin, are updated in place.
    """
    for _ in range(_SVM_SWEEPS):
        for i in range(len(weights)):
            step = (deficits[i] - _SVM_RIDGE * weights[i]) / (1 + _SVM_RIDGE)
            change = min(max(weights[i] + step, 0.0), max_weight) - weights[i]
            if change != 0:
                weights[i] += change
                for j in range(len(weights)):
                    deficits[j] -= change * gram[i, j]
