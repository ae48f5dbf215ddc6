"""Stratified sampling that depends only on position and seed, not on chunking."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod

import numpy as np

from ..core.jit import get_flat_memory, jit
from ..core.memory import BUFFER_BYTES, TILE_VOXELS
from ..core.raster import Source, get_axis_order, read_region
from ..core.regions import (
    Region,
    Shape,
    expand_region,
    find_bounding_box,
    get_full_region,
    get_region_shape,
    to_absolute,
)
from .tasks import run_tasks
from .tiles import get_common_chunk_shape, list_tiles

_MAX_TASK_SPAN = 64 * TILE_VOXELS
"""Maximum in-memory objects that one task samples from. Smaller tasks take under a few
ms, which is less than starting threads costs."""


@dataclass(frozen=True)
class VoxelSample:
    """Objects (voxels, or blocks of voxels) sampled from several sources.

    Attributes
    ----------
    flat_indices
        Ascending flat indices of the objects, in the grid of blocks.
    values
        For each source, (voxel of the block, object) in its dtype. Blocks that
        extend beyond the array repeat their last voxel.
    """

    flat_indices: np.ndarray
    values: list[np.ndarray]

    def select_objects(self, is_selected: np.ndarray) -> VoxelSample:
        """Return the objects for which `is_selected` is true."""
        if is_selected.all():
            return self
        indices = np.flatnonzero(is_selected)
        return VoxelSample(
            self.flat_indices.take(indices),
            [v.take(indices, axis=1) for v in self.values],
        )


@dataclass(frozen=True)
class _SamplingPlan:
    """The arguments of `sample_voxels`."""

    sources: tuple[Source, ...]
    stride: int
    seed: int
    block: Shape
    select: Callable[[VoxelSample], np.ndarray] | None
    where: Source | None
    stratum_step: int


def count_blocks(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks of shape `block` that cover each axis of `shape`."""
    return tuple(-(-n // b) for n, b in zip(shape, block, strict=True))


def are_in_memory(sources: Sequence[Source]) -> bool:
    """Return whether all `sources` are numpy arrays, so that sampling is cheap."""
    return all(isinstance(source, np.ndarray) for source in sources)


def sample_voxels(
    sources: Sequence[Source],
    stride: int,
    seed: int,
    block: Shape = (1, 1, 1),
    select: Callable[[VoxelSample], np.ndarray] | None = None,
    where: Source | None = None,
    stratum_step: int = 1,
    bounds: Region | None = None,
) -> VoxelSample:
    """Sample one random object from each stratum of `stride` consecutive objects.

    Parameters
    ----------
    block
        Voxels per object along (z, y, x).
    select
        Returns a boolean mask of the objects to keep from the sample of a tile.
    where
        A map that is non-zero at every object that `select` keeps. It is read first,
        so that the sources need not be read elsewhere.
    stratum_step
        Sample only every so many strata.
    bounds
        The bounding box of `where` in voxels, if it is already known.
    """
    grid_shape = count_blocks(tuple(sources[0].shape), block)
    values_per_object = len(sources) * prod(block)
    plan = _SamplingPlan(
        tuple(sources), stride, seed, block, select, where, stratum_step
    )
    if local := are_in_memory(sources):
        if bounds is None and isinstance(where, np.ndarray):
            bounds = find_bounding_box(where, tight=False)
        regions = _list_slabs(plan, bounds or get_full_region(sources[0].shape))
    else:
        chunk_shape, order = (
            count_blocks(get_common_chunk_shape(sources), block),
            get_axis_order(sources[0]),
        )
        object_bytes = sum(np.dtype(s.dtype).itemsize for s in sources) * prod(block)
        slab_depth = (
            BUFFER_BYTES * grid_shape[order[0]] // (object_bytes * prod(grid_shape))
        )
        if order[0] and chunk_shape[order[0]] == 1 and slab_depth:
            # A slab perpendicular to the rows touches every row: use thick slabs.
            chunk_shape = tuple(
                slab_depth if a == order[0] else n for a, n in enumerate(grid_shape)
            )
        regions = list_tiles(grid_shape, chunk_shape, values_per_object, order)
    samples = run_tasks(partial(_sample_tile, plan), regions, "Sampling", local=local)
    if len(samples) == 1:
        return samples[0]
    flat_indices = np.concatenate([sample.flat_indices for sample in samples])
    columns = zip(*(sample.values for sample in samples), strict=True)
    values = [np.concatenate(column, axis=1) for column in columns]
    if not local and any(
        get_region_shape(region)[1:] != grid_shape[1:] for region in regions
    ):
        sort_order = _argsort_by_stratum(
            flat_indices, stride * stratum_step, prod(grid_shape)
        )
        flat_indices = flat_indices[sort_order]
        values = [v.take(sort_order, axis=1) for v in values]
    return VoxelSample(flat_indices, values)


def _argsort_by_stratum(
    flat_indices: np.ndarray, stratum_length: int, object_count: int
) -> np.ndarray:
    """Return ``argsort(flat_indices)``, in linear time if most strata have an index."""
    stratum_count = object_count // stratum_length + 1
    if stratum_count > 8 * len(flat_indices):
        return np.argsort(flat_indices)
    positions = np.full(stratum_count, -1)
    positions[flat_indices // stratum_length] = np.arange(len(flat_indices))
    return positions[positions >= 0]


def _list_slabs(plan: _SamplingPlan, bounds: Region) -> list[Region]:
    """Split `bounds` along z into the tasks for sampling in-memory sources."""
    shape = plan.sources[0].shape
    block = plan.block
    step = plan.stride * plan.stratum_step
    box = tuple(
        slice(s.start // b, -(-s.stop // b))
        for s, b in zip(expand_region(bounds, shape, 0, block), block, strict=True)
    )
    object_count, values_per_object = (
        prod(get_region_shape(box)),
        len(plan.sources) * prod(block),
    )
    value_count = object_count * values_per_object // step
    slab_count = max(value_count // TILE_VOXELS, object_count // _MAX_TASK_SPAN) + 1
    first, depth = box[0].start, box[0].stop - box[0].start
    slab_count = max(min(slab_count, depth), 1)
    edges = [first + depth * i // slab_count for i in range(slab_count + 1)]
    return [(slice(a, b), *box[1:]) for a, b in pairwise(edges)]


def _sample_tile(plan: _SamplingPlan, tile: Region) -> VoxelSample:
    """Sample the objects in `tile`, a region of the grid of blocks."""
    shape, block = tuple(plan.sources[0].shape), plan.block
    is_lazy, mask = not are_in_memory(plan.sources), None
    where = plan.where if prod(block) == 1 else None
    if where is not None:
        mask = read_region(where, tile if is_lazy else get_full_region(shape))
        if is_lazy and plan.stride < 16:  # cropping first is faster for a dense sample
            inner = find_bounding_box(mask)
            tile, mask = to_absolute(inner, tile), mask[inner]
    flat_indices = _sample_indices(plan, count_blocks(shape, block), tile)
    region = get_full_region(shape)
    if is_lazy:
        region = tuple(
            slice(s.start * b, min(s.stop * b, n))
            for s, b, n in zip(tile, block, shape, strict=True)
        )
    if mask is not None and len(flat_indices):
        mask_values = _gather_values([mask], flat_indices, plan, region)[0][0]
        flat_indices = flat_indices.take(
            mask_values.astype(bool, copy=False).nonzero()[0]
        )
    if not len(flat_indices):
        no_values = [
            np.empty((prod(block), 0), source.dtype) for source in plan.sources
        ]
        return VoxelSample(flat_indices, no_values)
    arrays = (read_region(source, region) for source in plan.sources)
    sample = VoxelSample(
        flat_indices, _gather_values(arrays, flat_indices, plan, region)
    )
    return sample if plan.select is None else sample.select_objects(plan.select(sample))


def _sample_indices(plan: _SamplingPlan, shape: Shape, tile: Region) -> np.ndarray:
    """Return the sampled flat indices in `tile`, for a grid of blocks of `shape`."""
    box, size = [[s.start, s.stop] for s in tile], get_region_shape(tile)
    if size[1:] == shape[1:]:  # whole planes are one long row
        box = [[0, 1], [0, 1], [end * prod(shape[1:]) for end in box[0]]]
        size = 1, 1, prod(size)
    row_capacity = min(size[2] // (plan.stride * plan.stratum_step) + 2, size[2])
    capacity = size[0] * size[1] * row_capacity
    flat_indices = np.empty(capacity + 1, np.int64)
    parameters = (plan.stride, plan.stratum_step, plan.seed)
    count = _write_sample_indices(
        np.array(box), np.array(shape), *parameters, flat_indices
    )
    # Copy if a view would keep a much larger buffer alive.
    return np.array(flat_indices[:count], copy=2 * count < capacity or None)


def _gather_values(
    arrays: Iterable[np.ndarray],
    flat_indices: np.ndarray,
    plan: _SamplingPlan,
    region: Region,
) -> list[np.ndarray]:
    """Return the (voxel of the block, object) values of `arrays` over `region`."""
    values, offsets, block = [], {}, plan.block
    shape, size = tuple(plan.sources[0].shape), get_region_shape(region)
    is_whole = prod(block) == 1 and size == shape
    for array in arrays:
        if any(stride % array.itemsize for stride in array.strides):
            array = array.copy()
        if is_whole and array.flags.c_contiguous:
            values.append(array.take(flat_indices)[None])
            continue
        memory, start_index = get_flat_memory(array)
        strides = (start_index, *(stride // array.itemsize for stride in array.strides))
        if strides not in offsets:
            sizes = [count_blocks(shape, block), block, [s.start for s in region], size]
            offsets[strides] = np.empty((prod(block), len(flat_indices)), np.int64)
            _compute_memory_offsets(
                flat_indices, np.array(sizes), strides, offsets[strides]
            )
        values.append(memory.take(offsets[strides]))
    return values


@jit
def _write_sample_indices(
    box: np.ndarray,
    shape: np.ndarray,
    stride: int,
    stratum_step: int,
    seed: int,
    out: np.ndarray,
) -> int:
    """Write the sampled flat indices in the (3, 2) `box` to `out`; return the count.

    The offset within a stratum is a SplitMix64 hash of the stratum's index and `seed`.
    """
    count = 0
    width, step = box[2, 1] - box[2, 0], stride * stratum_step
    salt = np.uint64(seed) * np.uint64(0xD1342543DE82EF95)
    for z in range(box[0, 0], box[0, 1]):
        for y in range(box[1, 0], box[1, 1]):
            row_start = (z * shape[1] + y) * shape[2] + box[2, 0]
            for stratum in range(
                row_start // step, (row_start + width - 1) // step + 1
            ):
                hashed = (np.uint64(stratum * stratum_step) + salt) * np.uint64(
                    0x9E3779B97F4A7C15
                )
                hashed = (hashed ^ (hashed >> np.uint64(30))) * np.uint64(
                    0xBF58476D1CE4E5B9
                )
                hashed = (hashed ^ (hashed >> np.uint64(27))) * np.uint64(
                    0x94D049BB133111EB
                )
                jitter = ((hashed >> np.uint64(32)) * np.uint64(stride)) >> np.uint64(
                    32
                )
                flat_index = stratum * step + np.int64(jitter)
                out[np.uint64(count)] = flat_index
                count += int(np.uint64(flat_index - row_start) < np.uint64(width))
    return count


@jit
def _compute_memory_offsets(
    flat_indices: np.ndarray,
    sizes: np.ndarray,
    strides: tuple[int, ...],
    out: np.ndarray,
) -> None:
    """Write the (voxel of the block, object) memory offsets of `flat_indices` to `out`.

    The rows of `sizes` are the shape of the grid of blocks, the block shape, and the
    array's origin and shape. `strides` are its start index and z, y and x strides. The
    arithmetic is in float64, which is exact here and, unlike integer division,
    vectorises.
    """
    height, width = np.float64(sizes[0, 1]), np.float64(sizes[0, 2])
    bz, by, bx = sizes[1, 0], sizes[1, 1], sizes[1, 2]
    lz, ly, lx = sizes[3, 0] - 1.0, sizes[3, 1] - 1.0, sizes[3, 2] - 1.0
    for voxel in range(len(out)):
        dz, dy = voxel // (by * bx) - sizes[2, 0], voxel // bx % by - sizes[2, 1]
        dx = voxel % bx - sizes[2, 2]
        for i in range(len(flat_indices)):
            row = np.floor((flat_indices[i] + 0.5) * (1 / width))
            z = np.floor((row + 0.5) * (1 / height))
            y, x = row - z * height, flat_indices[i] - row * width
            offset = strides[0] + min(z * bz + dz, lz) * strides[1]
            offset += (
                min(y * by + dy, ly) * strides[2] + min(x * bx + dx, lx) * strides[3]
            )
            out[voxel, i] = np.int64(offset)
