"""Gather the voxels inside a mask into a flat array, and scatter them back."""

from functools import cached_property

import numpy as np

from ..core.jit import (
    TypedArrays,
    as_bytes,
    as_kernel_dtype,
    as_typed_arrays,
    get_flat_memory,
    jit,
)
from ..core.regions import Shape

_COPY_BLOCK_BYTES = np.uint64(128)
"""Copies are padded to a multiple of this, so that they use whole SIMD vectors."""
_MIN_ROW_VOXELS = 16
"""Rows shorter than this are not copied one by one."""
_DTYPE_BY_ITEMSIZE = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}
"""For each item size in bytes, the dtype of `TypedArrays` in which it is copied."""


class Masker:
    """Copies values between a (z, y, x) array and a flat array of the voxels `inside`.

    Masks are mostly contiguous, so whole runs of voxels are copied at once. That is
    several times faster than boolean indexing.

    Attributes
    ----------
    runs, run_shape
        The runs along which values are copied, and the array shape that they index.
        They equal `row_runs` and `shape` unless rows are short, as in a sagittal
        slice; the array is then treated as one long row.
    count
        The number of voxels inside.
    """

    def __init__(self, inside: np.ndarray) -> None:
        self.inside, self.shape = inside, inside.shape
        self.run_shape = (
            self.shape if self.shape[2] >= _MIN_ROW_VOXELS else (1, 1, inside.size)
        )
        self._packed_mask = np.zeros(inside.size // 64 + 1, np.uint64)
        packed = np.packbits(inside, bitorder="little")
        self._packed_mask.view(np.uint8)[: len(packed)] = packed
        self.runs, self.count = self._encode_runs(self.run_shape)

    @cached_property
    def row_runs(self) -> np.ndarray:
        """(run, 4) uint64: the z, y, x and length of each contiguous run within a row.

        They are unsigned so that loops over them vectorise.
        """
        return (
            self.runs
            if self.run_shape == self.shape
            else self._encode_runs(self.shape)[0]
        )

    def _encode_runs(self, shape: Shape) -> tuple[np.ndarray, int]:
        """Return the runs and the voxel count of the mask, reshaped to `shape`."""
        run_count = 2 * shape[0] * shape[1] + 1024
        for _ in range(2):  # retry only if the first buffer is too small
            runs = np.empty((run_count, 4), np.uint64)
            run_count, voxel_count = _find_runs(self._packed_mask, *shape[1:], runs)
            if run_count <= len(runs):
                break
        return runs[:run_count], voxel_count

    def get_memory(self, dense: np.ndarray) -> tuple[np.ndarray, tuple[int, int, int]]:
        """Return `get_row_memory` of `dense` in the shape that `runs` index."""
        return get_row_memory(make_rows_contiguous(dense).reshape(self.run_shape))

    def get_typed_memory(
        self, dense: np.ndarray
    ) -> tuple[TypedArrays, tuple[int, int, int]]:
        """Return `get_memory` of `dense` as `TypedArrays`, for a kernel."""
        memory, strides = self.get_memory(as_kernel_dtype(dense))
        return as_typed_arrays(memory), strides

    def gather_voxels(self, dense: np.ndarray) -> np.ndarray:
        """Return ``dense[inside]`` for a (z, y, x) array."""
        if self.count == dense.size:
            return make_rows_contiguous(dense).ravel()
        out, (memory, strides) = (
            np.empty(self.count, dense.dtype),
            self.get_memory(dense),
        )
        flat = out.view(np.uint8)
        _copy_runs(as_bytes(memory), flat, self.runs, strides, out.itemsize, True)
        return out

    def scatter_voxels(self, values: np.ndarray) -> np.ndarray:
        """Convert (..., voxel) `values` to (..., z, y, x), with 0 outside the mask."""
        leading_shape = values.shape[:-1]
        if self.count == self.inside.size:
            return values.reshape(*leading_shape, *self.shape)
        out = np.zeros((*leading_shape, *self.shape), values.dtype)
        strides = (0, self.run_shape[1] * self.run_shape[2], self.run_shape[2])
        itemsize = out.itemsize
        flat = out.reshape(-1, self.inside.size).view(np.uint8)
        for row, dense in zip(values.reshape(len(flat), -1), flat, strict=True):
            _copy_runs(as_bytes(row), dense, self.runs, strides, itemsize, False)
        return out


def get_row_memory(dense: np.ndarray) -> tuple[np.ndarray, tuple[int, int, int]]:
    """Return the flat memory of `dense`, and its (start index, z stride, y stride).

    Strides are in elements. `dense` is copied only if its rows are strided or reversed.
    """
    dense = make_rows_contiguous(dense)
    (memory, start_index), itemsize = get_flat_memory(dense), dense.itemsize
    return memory, (
        start_index,
        dense.strides[0] // itemsize,
        dense.strides[1] // itemsize,
    )


def make_rows_contiguous(array: np.ndarray) -> np.ndarray:
    """Return the (z, y, x) `array` with an x stride of +1, copying it if needed."""
    itemsize, (z, y, x) = array.itemsize, array.strides
    has_rows = abs(x) == itemsize and array.shape[2] >= _MIN_ROW_VOXELS and array.size
    if (
        not has_rows
        or z % itemsize
        or y % itemsize
        or itemsize not in _DTYPE_BY_ITEMSIZE
    ):
        return np.ascontiguousarray(array)
    if x > 0:
        return array
    out, (memory, start_index) = (
        np.empty(array.shape, array.dtype),
        get_flat_memory(array),
    )
    strides = (start_index, z // itemsize, y // itemsize)
    copy_dtype = _DTYPE_BY_ITEMSIZE[itemsize]
    targets = tuple(
        out.reshape(-1).view(dtype) if dtype == copy_dtype else np.empty(0, dtype)
        for dtype in _DTYPE_BY_ITEMSIZE.values()
    )
    _reverse_rows(
        as_typed_arrays(memory.view(copy_dtype)), array.shape, strides, targets
    )
    return out


@jit
def _reverse_rows(
    values: TypedArrays,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    targets: TypedArrays,
) -> None:
    """Copy `values`, whose x stride is -1, in C order into the non-empty target."""
    (u1, _, u2, f4, f8), (o1, o2, o4, o8) = values, targets
    width, zero, position = np.uint64(shape[2]), np.uint64(0), np.uint64(0)
    for z in range(shape[0]):
        for y in range(shape[1]):
            start_index = np.uint64(strides[0] + z * strides[1] + y * strides[2])
            for i in range(width if len(u1) else zero):
                o1[position + i] = u1[start_index - i]
            for i in range(width if len(u2) else zero):
                o2[position + i] = u2[start_index - i]
            for i in range(width if len(f4) else zero):
                o4[position + i] = f4[start_index - i]
            for i in range(width if len(f8) else zero):
                o8[position + i] = f8[start_index - i]
            position += width


@jit
def _copy_runs(
    source: np.ndarray,
    target: np.ndarray,
    runs: np.ndarray,
    strides: tuple[int, int, int],
    itemsize: int,
    pack: bool,
) -> None:
    """Copy the bytes of `runs`: from dense to flat if `pack`, else from flat to dense.

    `strides` are the start index, z stride and y stride of the dense array, in voxels.
    """
    position = np.uint64(0)
    for n in range(len(runs)):
        z, y, x = np.int64(runs[n, 0]), np.int64(runs[n, 1]), np.int64(runs[n, 2])
        start = np.uint64((strides[0] + z * strides[1] + y * strides[2] + x) * itemsize)
        length = runs[n, 3] * np.uint64(itemsize)
        source_start, target_start = (start, position) if pack else (position, start)
        # Whole vectors copy faster than a byte tail; the next run overwrites the
        # excess.
        padded = (
            (length + _COPY_BLOCK_BYTES - np.uint64(1))
            // _COPY_BLOCK_BYTES
            * _COPY_BLOCK_BYTES
        )
        fits = source_start + padded <= len(source) and target_start + padded <= len(
            target
        )
        for i in range(padded if pack and fits else length):
            target[target_start + i] = source[source_start + i]
        position += length


@jit
def _find_runs(
    bits: np.ndarray, height: int, width: int, runs: np.ndarray
) -> tuple[int, int]:
    """Return the run and voxel counts of the mask `bits`; fill `runs` until full."""
    run_count = voxel_count = z = y = row_start = 0
    start, one, carry_bit = -1, np.uint64(1), np.uint64(0)
    for word in range(len(bits)):
        edges = bits[word] ^ (bits[word] << one | carry_bit)
        carry_bit = bits[word] >> np.uint64(63)
        while edges:
            lowest_bit, edges = edges & ~(edges - one), edges & (edges - one)
            # The float exponent of a power of two is the index of its bit.
            edge_index = (
                64 * word + int(np.float64(lowest_bit).view(np.int64) >> 52) - 1023
            )
            if start < 0:
                start = edge_index
                continue
            voxel_count += edge_index - start
            while start < edge_index:
                while start >= row_start + width:
                    row_start += width
                    z, y = (z, y + 1) if y + 1 < height else (z + 1, 0)
                end = min(edge_index, row_start + width)
                if run_count < len(runs):
                    runs[run_count, 0], runs[run_count, 1] = z, y
                    runs[run_count, 2] = start - row_start
                    runs[run_count, 3] = end - start
                run_count, start = run_count + 1, end
            start = -1
    return run_count, voxel_count
