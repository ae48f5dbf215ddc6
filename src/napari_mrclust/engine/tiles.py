"""Divide arrays into tiles, one per task, and compute them in parallel."""

from collections.abc import Iterable
from functools import partial
from math import prod

import numpy as np

from ..core.memory import TILE_VOXELS, fits_in_memory
from ..core.raster import (
    Raster,
    Source,
    get_axis_order,
    get_chunk_shape,
    read_region,
    slice_source,
)
from ..core.regions import (
    Chunks,
    Region,
    Shape,
    expand_region,
    fit_tile_shape,
    get_full_region,
    get_region_shape,
    invert_axes,
    list_regions,
    make_chunks,
    permute_axes,
    to_absolute,
)
from .tasks import run_tasks

TILE_VALUES = 3 * TILE_VOXELS
"""Maximum array elements that one task reads, over all channels."""


def get_common_chunk_shape(sources: Iterable[Source]) -> Shape:
    """Return the smallest shape that is efficient to read from all `sources`."""
    chunk_shapes = [get_chunk_shape(source) for source in sources]
    widest = tuple(map(max, zip(*chunk_shapes, strict=True)))
    largest = max(chunk_shapes, key=prod)
    # For sources chunked along different axes, the widest shape is the whole volume.
    return widest if prod(widest) <= 8 * prod(largest) else largest


def plan_tiles(shape: Shape, chunk_shape: Shape, values_per_voxel: int = 1) -> Chunks:
    """Return the tile lengths for a pass that handles `values_per_voxel`."""
    return make_chunks(
        shape,
        fit_tile_shape(shape, chunk_shape, TILE_VALUES // max(values_per_voxel, 3)),
    )


def list_tiles(
    shape: Shape, chunk_shape: Shape, values_per_voxel: int = 1, order: Shape = ()
) -> list[Region]:
    """Return the regions of `plan_tiles`, longest along the last axes of `order`."""
    if not order or list(order) == sorted(order):
        return list_regions(plan_tiles(shape, chunk_shape, values_per_voxel))
    transposed_chunks = plan_tiles(
        permute_axes(shape, order), permute_axes(chunk_shape, order), values_per_voxel
    )
    return [
        permute_axes(region, invert_axes(order))
        for region in list_regions(transposed_chunks)
    ]


def compute_array(source: Source, stage: str = "Computing") -> np.ndarray:
    """Read `source` in parallel into one array that has its axis order."""
    if isinstance(source, np.ndarray):
        return source
    order, shape, chunk_shape = (
        get_axis_order(source),
        tuple(source.shape),
        get_chunk_shape(source),
    )
    support = source.support if isinstance(source, Raster) else None
    box = expand_region(support or get_full_region(shape), shape, 0, chunk_shape)
    allocate = np.empty if get_region_shape(box) == shape else np.zeros
    out = allocate(permute_axes(shape, order), source.dtype).transpose(
        invert_axes(order)
    )
    if prod(get_region_shape(box)):
        regions = [
            to_absolute(tile, box)
            for tile in list_tiles(get_region_shape(box), chunk_shape, order=order)
        ]
        run_tasks(partial(read_region, source), regions, stage, collect=out.__setitem__)
    return out


def load_if_small(source: Source, stage: str = "Reading") -> Source:
    """Load `source` if it has at most `MAX_IN_MEMORY_MAP_BYTES`; else return it."""
    is_small = fits_in_memory(source.shape, source.dtype)
    return compute_array(source, stage) if is_small else source


def downsample_nearest(
    source: Source, factors: Shape, stage: str = "Reading"
) -> np.ndarray:
    """Return the central voxel of each block of `factors` voxels, as an array."""
    key = tuple(
        slice(min(s // 2, n - 1), None, s)
        for s, n in zip(factors, source.shape, strict=True)
    )
    view = slice_source(source, key)
    if isinstance(view, np.ndarray):
        return view
    out = np.empty(view.shape, view.dtype)
    regions = list_tiles(out.shape, get_chunk_shape(view), 3 * prod(factors))
    run_tasks(partial(read_region, view), regions, stage, collect=out.__setitem__)
    return out


def upsample_nearest(coarse: np.ndarray, factors: Shape, shape: Shape) -> Raster:
    """Repeat each value of `coarse` lazily by `factors`, up to `shape`."""
    return Raster(
        partial(_read_upsampled, coarse, factors),
        shape,
        coarse.dtype,
        (1,) * len(shape),
    )


def _read_upsampled(coarse: np.ndarray, factors: Shape, region: Region) -> np.ndarray:
    indices = [
        np.minimum(np.arange(s.start, s.stop) // factor, n - 1)
        for s, factor, n in zip(region, factors, coarse.shape, strict=True)
    ]
    coarse = coarse[tuple(slice(p[0], p[-1] + 1) for p in indices)]
    # Indexing the last axis is slowest, so do it first, while the array is small.
    for axis in reversed(range(coarse.ndim)):
        coarse = coarse.take(indices[axis] - indices[axis][0], axis)
    return coarse
