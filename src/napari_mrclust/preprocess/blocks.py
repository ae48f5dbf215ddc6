"""Blocks of voxels as objects, with one feature per voxel and channel."""

import numpy as np

from ..core.jit import jit
from ..core.regions import Shape
from ..engine.masker import Masker
from ..engine.sampling import count_blocks


def flatten_block_features(features: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Flatten (feature, voxel, block) to (feature x voxel, block).

    A voxel outside the mask takes the mean of its block's other voxels, so that
    the mask's edge neither loses voxels nor makes a class of its own.
    """
    partial_blocks = np.flatnonzero(~inside.all(axis=0))
    if len(partial_blocks):
        _fill_partial_blocks(features, np.ascontiguousarray(inside), partial_blocks)
    return features.reshape(-1, features.shape[-1])


def group_into_blocks(
    features: np.ndarray, masker: Masker, block: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """Group the (feature, voxel) `features` of a mask into blocks.

    Return the blocks' features and each voxel's block index. Blocks that extend past
    the edge repeat their last voxel.
    """
    runs, block_shape = masker.row_runs.view(np.int64), np.array(block)
    block_numbers = np.zeros(count_blocks(masker.shape, block), np.int32)
    count = _number_blocks(runs, block_shape, block_numbers)
    values = np.empty((len(features), *block, count), np.float32)
    is_set, block_indices = (
        np.zeros((*block, count), bool),
        np.empty(masker.count, np.intp),
    )
    _scatter_into_blocks(features, runs, block_numbers, values, is_set, block_indices)
    for axis, (size, block_size) in enumerate(zip(masker.shape, block, strict=True)):
        if remainder := size % block_size:
            last_blocks = block_numbers.take([-1], axis)
            last_blocks = last_blocks[last_blocks > 0] - 1
            for array in (values, is_set):
                by_offset = np.moveaxis(array, axis - 4, 0)
                by_offset[remainder:, ..., last_blocks] = by_offset[remainder - 1][
                    ..., last_blocks
                ]
    flat = values.reshape(len(values), -1, count)
    return flatten_block_features(flat, is_set.reshape(-1, count)), block_indices


@jit
def _number_blocks(
    runs: np.ndarray, block_shape: np.ndarray, block_numbers: np.ndarray
) -> int:
    """Number the blocks that `runs` intersect, from 1, and return their count."""
    for n in range(len(runs)):
        z, y, x = runs[n, 0] // block_shape[0], runs[n, 1] // block_shape[1], runs[n, 2]
        for block_x in range(
            x // block_shape[2], (x + runs[n, 3] - 1) // block_shape[2] + 1
        ):
            block_numbers[z, y, np.uint64(block_x)] = 1
    flat, count = block_numbers.ravel(), 0
    for i in range(len(flat)):
        count += flat[i]
        flat[i] *= count
    return count


@jit
def _scatter_into_blocks(
    features: np.ndarray,
    runs: np.ndarray,
    block_numbers: np.ndarray,
    values: np.ndarray,
    is_set: np.ndarray,
    block_indices: np.ndarray,
) -> None:
    """Copy `features` to (feature, dz, dy, dx, block) `values`.

    `is_set` marks the written elements, and `block_indices` gets each voxel's block.
    """
    (depth, height, width, _), run_start = is_set.shape, 0
    step = np.uint64(width)
    for n in range(len(runs)):
        (z, dz), (y, dy) = divmod(runs[n, 0], depth), divmod(runs[n, 1], height)
        size, (x, dx) = runs[n, 3], divmod(runs[n, 2], width)
        # Each iteration copies the voxels at one offset of successive blocks.
        for offset in range(min(width, size)):
            first_block, start = (
                np.uint64(block_numbers[z, y, x] - 1),
                np.uint64(run_start + offset),
            )
            block_count = np.uint64((size - offset + width - 1) // width)
            for i in range(block_count):
                is_set[dz, dy, dx, first_block + i], block_indices[start + i * step] = (
                    True,
                    first_block + i,
                )
            for f in range(len(features)):
                for i in range(block_count):
                    values[f, dz, dy, dx, first_block + i] = features[
                        f, start + i * step
                    ]
            x, dx = (x, dx + 1) if dx + 1 < width else (x + 1, 0)
        run_start += size


@jit
def _fill_partial_blocks(
    features: np.ndarray, inside: np.ndarray, partial_blocks: np.ndarray
) -> None:
    """Set the voxels outside the mask to the mean of their block's other voxels."""
    for f in range(len(features)):
        for b in partial_blocks:
            total = count = np.float32(0)
            for v in range(len(inside)):
                total += features[f, v, b] if inside[v, b] else np.float32(0)
                count += np.float32(inside[v, b])
            for v in range(len(inside)):
                features[f, v, b] = features[f, v, b] if inside[v, b] else total / count
