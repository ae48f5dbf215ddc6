"""Distances from voxels to centres.

Arrays are (feature, voxel) float32. Each kernel iterates over tiles that fit the L1
cache with the voxel loop innermost, so that it vectorises. Voxel indices are unsigned,
which removes the check for negative indices from those loops.
"""

import numpy as np

from ..core.jit import as_bytes, jit

_TILE_VOXELS = 512
_SHORT_TILE_VOXELS, _ROW_STRIDE = 256, 272
"""Tile length for multi-row buffers, and a row stride that avoids cache aliasing."""


def find_nearest_centers(
    x: np.ndarray, centers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's nearest centre (first on a tie) and squared distance."""
    index, min_distances = (
        np.empty(x.shape[1], np.uint8),
        np.empty(x.shape[1], np.float32),
    )
    write_nearest_centers(
        x, centers.astype(np.float32, order="C"), index, min_distances
    )
    return index, min_distances


def compute_squared_distances(
    x: np.ndarray, centers: np.ndarray, whiten: np.ndarray | None = None
) -> np.ndarray:
    """Return (class, voxel) squared distances; with `whiten`, ``|whiten[k] @ (x -
    v)|^2``.
    """
    out = np.empty((len(centers), x.shape[1]), np.float32)
    centers = centers.astype(np.float32, order="C")
    if whiten is None:
        _write_euclidean_distances(x, centers, out)
    else:
        p, block_count = len(x), -(-len(x) // 4)
        padded = np.zeros((len(centers), 4 * block_count, 4 * block_count), np.float32)
        padded[:, :p, :p] = whiten
        blocks = padded.reshape(-1, block_count, 4, block_count, 4).swapaxes(2, 3)
        blocks = np.ascontiguousarray(blocks).reshape(-1, block_count, block_count, 16)
        work_buffer = np.zeros((4 * block_count + 4) * _ROW_STRIDE, np.float32)
        _write_whitened_distances(
            x, centers, blocks, blocks.any(axis=3), work_buffer, out
        )
    return out


def argmin_over_classes(costs: np.ndarray) -> np.ndarray:
    """Return ``costs.argmin(axis=0)`` of a (class, voxel) array, as uint8."""
    index = np.empty(costs.shape[1], np.uint8)
    _write_argmin(costs, index)
    return index


def select_assigned(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return ``values[index[i], i]`` for each voxel i of a (class, voxel) array."""
    out, rows = np.empty(len(index), np.float32), index.astype(np.uint8, copy=False)
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    _gather_strided(flat, len(out), 1, as_bytes(rows), out)
    return out


def look_up_by_class(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return ``table.take(index, axis=-1)`` in float32, without widening the uint8
    `index`.
    """
    out = np.empty((*table.shape[:-1], *index.shape), np.float32)
    for row in np.ndindex(table.shape[:-1]):
        column = table[row].astype(np.float32)
        _gather_strided(column, 1, 0, as_bytes(index), out[row].reshape(-1))
    return out


@jit
def _gather_strided(
    values: np.ndarray,
    class_stride: int,
    voxel_stride: int,
    index: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(out)):
        out[i] = values[np.uint64(index[i] * class_stride + i * voxel_stride)]


@jit
def write_nearest_centers(
    x: np.ndarray, centers: np.ndarray, index: np.ndarray, min_distances: np.ndarray
) -> None:
    """Write the nearest centre and squared distance of ``len(index)`` voxels."""
    # The last three features of four classes are fused with the comparison, which
    # avoids most loads and stores; missing ones are padded with zeros and the last
    # class. Results are double-buffered, since updating in place compiles to masked
    # stores.
    p, n, last_class, tile = (
        len(x),
        len(index),
        len(centers) - 1,
        np.uint64(_TILE_VOXELS),
    )
    work_buffer, zero = (
        np.zeros((9 * _TILE_VOXELS + 3 * (last_class + 4)), np.float32),
        np.float32(0),
    )
    partial_distances, zeros, last_features = (
        work_buffer,
        work_buffer[4 * _TILE_VOXELS :],
        work_buffer[9 * _TILE_VOXELS :],
    )
    minimum, next_minimum = (
        work_buffer[5 * _TILE_VOXELS :],
        work_buffer[6 * _TILE_VOXELS :],
    )
    winner, next_winner = (
        work_buffer[7 * _TILE_VOXELS :],
        work_buffer[8 * _TILE_VOXELS :],
    )
    for k in range(last_class + 4):
        for f in range(min(p, 3)):
            last_features[3 * k + f] = centers[min(k, last_class), p - 1 - f]
    for first in range(0, n, _TILE_VOXELS):
        start, size = np.uint64(first), np.uint64(min(_TILE_VOXELS, n - first))
        x0 = x[p - 1, first:]
        x1 = x[p - 2, first:] if p > 1 else zeros
        x2 = x[p - 3, first:] if p > 2 else zeros
        for k in range(0, last_class + 1, 4):
            for j in range(4 if p > 3 else 0):
                offset = np.uint64(j) * tile
                for i in range(size):
                    partial_distances[offset + i] = (
                        zero if k + j <= last_class else np.inf
                    )
                for f in range(p - 3 if k + j <= last_class else 0):
                    c = centers[k + j, f]
                    for i in range(size):
                        difference = x[f, start + i] - c
                        partial_distances[offset + i] += difference * difference
            t = last_features[3 * k :]
            center_group = (
                (t[0], t[1], t[2]),
                (t[3], t[4], t[5]),
                (t[6], t[7], t[8]),
                (t[9], t[10], t[11]),
            )
            output = min_distances[first:] if k + 4 > last_class else next_minimum
            for i in range(size):
                current_minimum = minimum[i] if k else np.float32(np.inf)
                current_winner = winner[i] if k else zero
                for j in range(4):
                    c0, c1, c2 = center_group[j]
                    d = partial_distances[np.uint64(j) * tile + i] + (x2[i] - c2) * (
                        x2[i] - c2
                    )
                    d += (x1[i] - c1) * (x1[i] - c1)
                    d += (x0[i] - c0) * (x0[i] - c0)
                    current_winner = (
                        np.float32(k + j) if d < current_minimum else current_winner
                    )
                    current_minimum = d if d < current_minimum else current_minimum
                output[i], next_winner[i] = current_minimum, current_winner
            minimum, next_minimum = next_minimum, minimum
            winner, next_winner = next_winner, winner
        for i in range(size):
            index[start + i] = np.int32(winner[i])


@jit
def _write_euclidean_distances(
    x: np.ndarray, centers: np.ndarray, out: np.ndarray
) -> None:
    p, n = x.shape
    for first in range(0, n, _TILE_VOXELS):
        for k in range(len(centers)):
            for f in range(p):
                c = centers[k, f]
                for i in range(
                    np.uint64(first), np.uint64(min(first + _TILE_VOXELS, n))
                ):
                    total = out[k, i] if f else np.float32(0)
                    out[k, i] = total + (x[f, i] - c) * (x[f, i] - c)


@jit
def _write_whitened_distances(
    x: np.ndarray,
    centers: np.ndarray,
    blocks: np.ndarray,
    is_nonzero: np.ndarray,
    work_buffer: np.ndarray,
    out: np.ndarray,
) -> None:
    """Apply whitening matrices stored as 4 x 4 `blocks`, skipping zero blocks.

    BLAS is avoided because its rounding depends on a voxel's position in the array, and
    so on the chunking.
    """
    (p, n), block_count, zero = x.shape, blocks.shape[1], np.float32(0)
    y, row1, row2, row3 = (
        work_buffer[4 * block_count * _ROW_STRIDE :],
        _ROW_STRIDE,
        2 * _ROW_STRIDE,
        3 * _ROW_STRIDE,
    )
    for first in range(0, n, _SHORT_TILE_VOXELS):
        size = min(_SHORT_TILE_VOXELS, n - first)
        for k in range(len(centers)):
            total = out[k, first:]
            for f in range(p):
                c, values, d = (
                    centers[k, f],
                    x[f, first:],
                    work_buffer[f * _ROW_STRIDE :],
                )
                for i in range(size):
                    d[i] = values[i] - c
            for g in range(block_count):
                for i in range(4 * _ROW_STRIDE if block_count > 1 else 0):
                    y[i] = zero
                for f in range(block_count):
                    if block_count > 1 and not is_nonzero[k, g, f]:
                        continue
                    w, d = blocks[k, g, f], work_buffer[4 * f * _ROW_STRIDE :]
                    a, b = (w[0], w[1], w[2], w[3]), (w[4], w[5], w[6], w[7])
                    c4, e = (w[8], w[9], w[10], w[11]), (w[12], w[13], w[14], w[15])
                    for i in range(size if block_count == 1 else 0):  # single block
                        v = d[i], d[row1 + i], d[row2 + i], d[row3 + i]
                        v = (
                            _add_dot_product(zero, a, v),
                            _add_dot_product(zero, b, v),
                            _add_dot_product(zero, c4, v),
                            _add_dot_product(zero, e, v),
                        )
                        total[i] = _add_dot_product(zero, v, v)
                    for i in range(size if block_count > 1 else 0):
                        v = d[i], d[row1 + i], d[row2 + i], d[row3 + i]
                        y[i] = _add_dot_product(y[i], a, v)
                        y[row1 + i] = _add_dot_product(y[row1 + i], b, v)
                        y[row2 + i] = _add_dot_product(y[row2 + i], c4, v)
                        y[row3 + i] = _add_dot_product(y[row3 + i], e, v)
                for i in range(size if block_count > 1 else 0):
                    v = y[i], y[row1 + i], y[row2 + i], y[row3 + i]
                    total[i] = _add_dot_product(total[i] if g else zero, v, v)


@jit
def _add_dot_product(total: float, a: tuple[float, ...], b: tuple[float, ...]) -> float:
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@jit
def _write_argmin(costs: np.ndarray, index: np.ndarray) -> None:
    minimum, next_minimum = (
        np.zeros(_TILE_VOXELS, np.float32),
        np.zeros(_TILE_VOXELS, np.float32),
    )
    winner, next_winner = (
        np.zeros(_TILE_VOXELS, np.float32),
        np.zeros(_TILE_VOXELS, np.float32),
    )
    n = len(index)
    for first in range(0, n, _TILE_VOXELS):
        start, size = np.uint64(first), np.uint64(min(_TILE_VOXELS, n - first))
        for i in range(size):
            minimum[i], winner[i] = np.inf, 0
        for k in range(len(costs)):
            class_index = np.float32(k)
            for i in range(size):
                cost, current_minimum, current_winner = (
                    costs[k, start + i],
                    minimum[i],
                    winner[i],
                )
                next_winner[i] = (
                    class_index if cost < current_minimum else current_winner
                )
                next_minimum[i] = cost if cost < current_minimum else current_minimum
            minimum, next_minimum = next_minimum, minimum
            winner, next_winner = next_winner, winner
        for i in range(size):
            index[start + i] = np.int32(winner[i])
