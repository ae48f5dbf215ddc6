"""Regions: boxes of voxels, as tuples of slices with a start, a stop and no step."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any

import numpy as np

Region = tuple[slice, ...]
Shape = tuple[int, ...]
Chunks = tuple[tuple[int, ...], ...]
"""For each axis, the lengths of its chunks, as in dask."""


def get_full_region(shape: Sequence[int]) -> Region:
    """Return the region that covers an array of `shape`."""
    return tuple(slice(0, n) for n in shape)


def get_region_shape(region: Region) -> Shape:
    """Return the number of voxels along each axis of `region`."""
    return tuple(s.stop - s.start for s in region)


def permute_axes(values: Sequence[Any], axes: Shape) -> tuple[Any, ...]:
    """Reorder a shape or a region as ``transpose(axes)`` would."""
    return tuple(values[axis] for axis in axes)


def invert_axes(axes: Shape) -> Shape:
    """Return the permutation that undoes ``transpose(axes)``."""
    return tuple(axes.index(axis) for axis in range(len(axes)))


def to_relative(region: Region, outer: Region) -> Region:
    """Return `region` relative to the first voxel of `outer`."""
    return tuple(
        slice(s.start - o.start, s.stop - o.start)
        for s, o in zip(region, outer, strict=True)
    )


def intersect_regions(first: Region, second: Region) -> Region:
    """Return the intersection; if it is empty, some axis has a length of 0 or less."""
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def to_absolute(region: Region, outer: Region) -> Region:
    """Convert `region`, which is relative to `outer`, to absolute indices."""
    return tuple(
        slice(s.start + o.start, s.stop + o.start)
        for s, o in zip(region, outer, strict=True)
    )


def find_bounding_box(values: np.ndarray, tight: bool = True) -> Region:
    """Return the bounding box of the non-zero `values`; empty if there are none.

    Unless `tight`, only the slowest axis is cropped if over a fifth of the central
    plane is non-zero, which is faster.
    """
    # Reduce the slowest axis in memory first: that is fast, and leaves one plane.
    axis = max(range(values.ndim), key=lambda a: abs(values.strides[a]))
    box = list(get_full_region(values.shape))
    box[axis] = _find_nonzero_range(values, axis)
    slab = values[tuple(box)]
    if not tight and slab.size:
        central_plane = slab.swapaxes(0, axis)[slab.shape[axis] // 2]
        if 5 * np.count_nonzero(central_plane) > central_plane.size:
            return tuple(box)
    plane = _get_or_ufunc(values).reduce(slab, axis, keepdims=True)
    return tuple(
        s if a == axis else _find_nonzero_range(plane, a) for a, s in enumerate(box)
    )


def _find_nonzero_range(values: np.ndarray, axis: int) -> slice:
    other_axes = tuple(a for a in range(values.ndim) if a != axis)
    (nonzero_indices,) = _get_or_ufunc(values).reduce(values, other_axes).nonzero()
    return (
        slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1)
        if len(nonzero_indices)
        else slice(0, 0)
    )


def _get_or_ufunc(values: np.ndarray) -> np.ufunc:
    """Return an OR ufunc for `values`; the bitwise one avoids casting integers."""
    return np.bitwise_or if values.dtype.kind in "iu" else np.logical_or


def expand_region(region: Region, shape: Shape, halo: int, block: Shape) -> Region:
    """Pad `region` by `halo` voxels, align it to `block`, and clip it to `shape`."""
    return tuple(
        slice(max(s.start - halo, 0) // b * b, min(-(-(s.stop + halo) // b) * b, n))
        for s, n, b in zip(region, shape, block, strict=True)
    )


def make_chunks(shape: Sequence[int], chunk_shape: Sequence[int]) -> Chunks:
    """Return the chunk lengths that divide `shape` into chunks of `chunk_shape`."""
    return tuple(
        ((c,) * (n // c) + (n % c,) * (n % c > 0)) or (0,)
        for n, c in zip(shape, chunk_shape, strict=True)
    )


def list_regions(chunks: Chunks, origin: Region | None = None) -> list[Region]:
    """Return the region of every chunk in C order, offset by the start of `origin`."""
    starts = [s.start for s in origin] if origin else [0] * len(chunks)
    axes = [
        [slice(a, b) for a, b in pairwise(accumulate(lengths, initial=start))]
        for lengths, start in zip(chunks, starts, strict=True)
    ]
    return list(product(*axes))


def fit_tile_shape(
    shape: Shape, chunk_shape: Sequence[int], max_voxels: int, min_length: int = 1
) -> Shape:
    """Return the largest multiple of `chunk_shape` with at most `max_voxels`.

    The last axes grow first. No axis is shorter than `min_length`, which bounds the
    fraction of work that a halo adds.
    """
    tile = [
        min(-(-min_length // u) * u, n) or 1
        for u, n in zip(chunk_shape, shape, strict=True)
    ]
    for axis in reversed(range(len(shape))):
        max_length = max_voxels // (prod(tile) // tile[axis])
        if max_length >= shape[axis]:
            tile[axis] = max(shape[axis], 1)
        else:
            tile[axis] = max(
                tile[axis], max_length // chunk_shape[axis] * chunk_shape[axis]
            )
    return tuple(tile)


def split_region(region: Region, max_voxels: int, min_length: int = 1) -> list[Region]:
    """Split `region` into regions of about `max_voxels`; see `fit_tile_shape`."""
    shape = get_region_shape(region)
    tile_shape = fit_tile_shape(shape, (1,) * len(shape), max_voxels, min_length)
    return list_regions(make_chunks(shape, tile_shape), region)
