"""Resample an image lazily from one grid to another.

scipy's ``affine_transform`` is not used: it takes nearly three times as long to
interpolate linearly, and its rounding depends on the tile boundaries.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.jit import jit
from ..core.memory import BUFFER_VOXELS
from ..core.raster import Raster, Source, get_chunk_shape, read_region
from ..core.regions import Region, Shape, get_region_shape


@dataclass(frozen=True, eq=False)
class ResampledRaster(Raster):
    """A raster on `grid` that keeps its `source`, to avoid interpolating twice."""

    source: Source
    source_grid: Grid
    grid: Grid


def resample_by_header(
    source: Source, source_grid: Grid, grid: Grid, name: str, nearest: bool = False
) -> Source:
    """Resample `source` from `source_grid` to `grid`; return it as is if they match.

    Intensities are interpolated linearly and are NaN outside `source`. With `nearest`,
    for masks and labels, values are preserved and are 0 outside. `name` identifies the
    image in errors.
    """
    if source_grid.matches(grid):
        return source
    if not (source_grid.in_scanner_space and grid.in_scanner_space):
        raise InputError(
            f"'{name}' has {source_grid}, but the volume has {grid}, and without "
            "scanner coordinates for both they cannot be aligned."
        )
    matrix = _get_index_matrix(source_grid, grid, np.eye(4))
    if not (
        _has_overlap(matrix, grid.shape, source_grid.shape)
        or _has_overlap(np.linalg.inv(matrix), source_grid.shape, grid.shape)
    ):
        raise InputError(
            f"'{name}' ({source_grid}) does not overlap the volume ({grid})."
        )
    return resample_source(source, source_grid, grid, nearest=nearest)


def resample_source(
    source: Source,
    source_grid: Grid,
    grid: Grid,
    transform: np.ndarray | None = None,
    nearest: bool = False,
) -> ResampledRaster:
    """Resample as `resample_by_header` does, through an optional `transform`.

    `transform` is (4, 4), from mm in `grid` to mm in `source_grid`.
    """
    matrix = _get_index_matrix(
        source_grid, grid, np.eye(4) if transform is None else transform
    )
    dtype = np.dtype(source.dtype if nearest else np.float32)
    read_resampled = partial(
        _resample_region, source, np.ascontiguousarray(matrix[:3]), nearest, dtype
    )
    chunk_shape = _map_chunk_shape(get_chunk_shape(source), matrix, grid.shape)
    if transform is not None:
        source_grid = replace(
            source_grid, affine=np.linalg.solve(transform, source_grid.affine)
        )
    return ResampledRaster(
        read_resampled, grid.shape, dtype, chunk_shape, source, source_grid, grid
    )


def get_native_source(source: Source, grid: Grid) -> tuple[Source, Grid]:
    """Return `source` and its grid as they were before any resampling to `grid`."""
    if isinstance(source, ResampledRaster) and source.grid.matches(grid):
        return source.source, source.source_grid
    return source, grid


def _get_index_matrix(
    source_grid: Grid, grid: Grid, transform: np.ndarray
) -> np.ndarray:
    """Return the affine from (z, y, x) indices of `grid` to those of `source_grid`."""
    zyx = [2, 1, 0, 3]
    matrix = np.linalg.solve(source_grid.affine, transform @ grid.affine)[zyx][:, zyx]
    # Headers hold float32, so a flip or a whole-voxel shift is only nearly exact.
    return np.where(np.abs(matrix - matrix.round()) < 1e-5, matrix.round(), matrix)


def _map_chunk_shape(chunk_shape: Shape, matrix: np.ndarray, shape: Shape) -> Shape:
    """Return the output shape of about one source chunk, to avoid repeated decoding."""
    steps = np.abs(matrix[:3, :3])
    lengths = np.array(chunk_shape)[steps.argmax(axis=0)] / np.maximum(
        steps.max(axis=0), 1
    )
    return tuple(np.clip(lengths.round(), 1, shape).astype(int).tolist())


def _has_overlap(matrix: np.ndarray, shape: Shape, target_shape: Shape) -> bool:
    """Return whether `matrix` maps any probe point of `shape` into `target_shape`."""
    probes = np.meshgrid(*(np.linspace(0, n - 1, min(n, 32)) for n in shape), [1])
    indices = matrix[:3] @ np.reshape(probes, (4, -1))
    return bool(
        ((indices >= -0.5) & (indices <= np.reshape(target_shape, (3, 1)) - 0.5))
        .all(axis=0)
        .any()
    )


def _resample_region(
    source: Source, matrix: np.ndarray, nearest: bool, dtype: np.dtype, region: Region
) -> np.ndarray:
    """Compute `region` of the output from the bounding box of its source voxels."""
    corners = np.array(list(product(*((s.start, s.stop - 1) for s in region), [1])))
    source_corners, shape = corners @ matrix.T, np.array(source.shape)
    low = np.clip(np.floor(source_corners.min(axis=0) - 1e-6).astype(int), 0, shape - 1)
    high = np.clip(
        np.floor(source_corners.max(axis=0) + 1e-6).astype(int) + 2, 1, shape
    )
    # A tilted slice spans a thick source region, so it may have to be split.
    if (high - low).prod() > BUFFER_VOXELS:
        spans = np.abs(matrix[:, :3]).max(axis=0) * (
            np.array(get_region_shape(region)) - 1
        )
        axis = int(spans.argmax())
        read_resampled = partial(_resample_region, source, matrix, nearest, dtype)
        return np.concatenate(
            [read_resampled(half) for half in _bisect_region(region, axis)], axis
        )
    box = read_region(
        source, tuple(map(slice, low.tolist(), high.tolist(), strict=True))
    )
    out = np.empty(get_region_shape(region), np.float32)
    start = np.array([s.start for s in region])
    # float32 cannot hold wide integers or doubles, so resample their indices instead.
    by_index = nearest and box.dtype.itemsize > 2
    input_values = np.arange(1, box.size + 1).reshape(box.shape) if by_index else box
    _interpolate_box(
        input_values.astype(np.float32, order="C"),
        low,
        shape,
        matrix,
        start,
        nearest,
        out,
    )
    if not nearest:
        return out
    out[np.isnan(out)] = 0
    if not by_index:
        return out.astype(dtype)
    return np.nan_to_num(np.append(box.dtype.type(0), box)[out.astype(np.intp)])


def _bisect_region(region: Region, axis: int) -> list[Region]:
    start, stop = region[axis].start, region[axis].stop
    halves = slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)
    return [(*region[:axis], half, *region[axis + 1 :]) for half in halves]


@jit
def _interpolate_box(
    box: np.ndarray,
    low: np.ndarray,
    shape: np.ndarray,
    matrix: np.ndarray,
    start: np.ndarray,
    nearest: bool,
    out: np.ndarray,
) -> None:
    """Fill `out`, whose first voxel is `start`, from `box`, whose first voxel is `low`.

    `matrix` maps output indices to indices of the whole source, which has `shape`.
    """
    # Coordinates are in whole-volume indices, so tiling cannot change the rounding.
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            gz, gy = z + start[0], y + start[1]
            row0 = matrix[0, 0] * gz + matrix[0, 1] * gy + matrix[0, 3]
            row1 = matrix[1, 0] * gz + matrix[1, 1] * gy + matrix[1, 3]
            row2 = matrix[2, 0] * gz + matrix[2, 1] * gy + matrix[2, 3]
            for x in range(out.shape[2]):
                gx = x + start[2]
                i, j, u = _find_neighbors(
                    row0 + matrix[0, 2] * gx, shape[0], low[0], nearest
                )
                k, m, v = _find_neighbors(
                    row1 + matrix[1, 2] * gx, shape[1], low[1], nearest
                )
                p, q, w = _find_neighbors(
                    row2 + matrix[2, 2] * gx, shape[2], low[2], nearest
                )
                if min(i, k, p) < 0:
                    out[z, y, x] = np.nan
                    continue
                a = box[i, k, p] + w * (box[i, k, q] - box[i, k, p])
                b = box[i, m, p] + w * (box[i, m, q] - box[i, m, p])
                c = box[j, k, p] + w * (box[j, k, q] - box[j, k, p])
                d = box[j, m, p] + w * (box[j, m, q] - box[j, m, p])
                near, far = a + v * (b - a), c + v * (d - c)
                out[z, y, x] = near + u * (far - near)


@jit
def _find_neighbors(
    coordinate: float, length: int, low: int, nearest: bool
) -> tuple[int, int, float]:
    """Return the two indices around `coordinate`, less `low`, and the second's weight.

    Both indices are -1 outside an axis of `length` voxels.
    """
    if not -0.5 <= coordinate <= length - 0.5:
        return -1, -1, 0.0
    coordinate = min(max(coordinate, 0.0), length - 1.0)
    first = int(coordinate + 0.5) if nearest else int(coordinate)
    weight = 0.0 if nearest else coordinate - first
    return first - low, first - low + (weight > 0), weight
