"""Lazy arrays that read or compute only the requested region."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from .regions import Region, Shape, get_full_region

_FORTRAN_CHUNK_SLICES = 96
"""Slices per read of an array in Fortran order, where slices are adjacent in memory."""


class Source(Protocol):
    """A sliceable array: numpy, dask, zarr or `Raster`."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Raster:
    """A read-only array defined by a function from a region to its values.

    Attributes
    ----------
    read
        Takes one slice per axis. It must pickle, to run on a dask cluster.
    shape, dtype
        As in numpy.
    chunk_shape
        The smallest region that is efficient to read, such as a compressed chunk.
        Tiles are multiples of it.
    order
        The axes of the arrays that `read` returns, from slowest to fastest in memory.
        Empty for C order.
    support
        A region outside which all values are 0, if one is known.
    """

    read: Callable[[Region], np.ndarray]
    shape: Shape
    dtype: np.dtype
    chunk_shape: Shape
    order: Shape = field(default=(), kw_only=True)
    support: Region | None = field(default=None, kw_only=True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __getitem__(self, key: Any) -> np.ndarray:
        if _is_region(key, self.shape):
            return self.read(key)
        view = self.get_view(key)
        return np.asarray(self)[key] if view is None else np.asarray(view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.size == 0:
            return np.empty(self.shape, dtype or self.dtype)
        return np.asarray(
            self.read(get_full_region(self.shape)), dtype, copy=copy or None
        )

    def get_view(self, key: Any) -> Raster | None:
        """Index lazily; return None unless `key` holds only integers and slices."""
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipsis_index = next(
            (i for i, k in enumerate(keys) if k is Ellipsis), len(keys)
        )
        before, after = keys[:ellipsis_index], keys[ellipsis_index + 1 :]
        omitted_count = self.ndim - len(before) - len(after)
        keys = [*before, *[slice(None)] * omitted_count, *after]
        if omitted_count < 0 or any(
            isinstance(k, bool) or not isinstance(k, slice | Integral) for k in keys
        ):
            return None
        selections = tuple(range(n)[k] for n, k in zip(self.shape, keys, strict=True))
        remaining_axes = [
            i for i, selection in enumerate(selections) if isinstance(selection, range)
        ]
        return Raster(
            partial(_read_view, self.read, selections),
            tuple(len(selections[i]) for i in remaining_axes),
            self.dtype,
            tuple(
                -(-self.chunk_shape[i] // abs(selections[i].step))
                for i in remaining_axes
            ),
            order=tuple(
                remaining_axes.index(axis)
                for axis in self.order
                if axis in remaining_axes
            ),
        )


def _is_region(key: Any, shape: Shape) -> bool:
    """Return whether `key` is a non-empty region inside `shape`."""
    return (
        type(key) is tuple
        and len(key) == len(shape)
        and all(
            type(s) is slice
            and type(s.start) is type(s.stop) is int
            and s.step is None
            and 0 <= s.start < s.stop <= n
            for s, n in zip(key, shape, strict=True)
        )
    )


def _read_view(
    read_base: Callable[[Region], np.ndarray],
    selections: tuple[range | int, ...],
    region: Region,
) -> np.ndarray:
    """Read `region` of a view with one range or index per axis in `selections`."""
    view_slices = iter(region)
    ranges = [
        p[next(view_slices)] if isinstance(p, range) else range(p, p + 1)
        for p in selections
    ]
    box = tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in ranges)
    steps = tuple(slice(None, None, r.step) for r in ranges)
    axis_keys = tuple(slice(None) if isinstance(p, range) else 0 for p in selections)
    return read_base(box)[steps][(*axis_keys, ...)]


def get_chunk_shape(source: Source) -> Shape:
    """Return the shape of the smallest region of `source` that is efficient to read."""
    if isinstance(source, np.ndarray):
        return (
            (_FORTRAN_CHUNK_SLICES, 1, 1)
            if _is_z_fastest(source)
            else (1,) * source.ndim
        )
    if isinstance(raster := getattr(source, "raster", source), Raster):
        return raster.chunk_shape
    chunks = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
    return tuple(chunks or (1,) * len(source.shape))


def get_axis_order(source: Source) -> Shape:
    """Return the axes of `source`, from slowest to fastest in memory."""
    axes = tuple(range(len(source.shape)))
    if not isinstance(source, np.ndarray) or source.flags.c_contiguous:
        raster = getattr(source, "raster", source)
        return (raster.order if isinstance(raster, Raster) else ()) or axes
    return tuple(sorted(axes, key=lambda axis: -abs(source.strides[axis])))


def _is_z_fastest(array: np.ndarray) -> bool:
    """Return whether z has the smallest stride, as in nibabel's Fortran order."""
    if array.ndim != 3 or 1 in array.shape[::2]:
        return False
    z, y, x = map(abs, array.strides)
    return 0 < z < min(y, x)


def to_row_major(array: np.ndarray) -> np.ndarray:
    """Return `array` in a memory layout that is cheap to copy to C order.

    Transposing one contiguous plane at a time is twice as fast as numpy's copy, which
    strides through the whole array for every row.
    """
    if not _is_z_fastest(array):
        return array
    planes = np.ascontiguousarray(array.transpose(1, 2, 0))
    return planes.transpose(0, 2, 1).copy().transpose(1, 0, 2)


def read_region(source: Source, region: Region) -> np.ndarray:
    """Read `region` of `source` on this thread.

    A dask array is computed without callbacks, because napari's cache is a callback and
    is not thread-safe.
    """
    values = getattr(source, "raster", source)[region]
    if hasattr(values, "dask"):
        if "distributed" in sys.modules:
            from distributed import futures_of, get_client

            if futures_of(values):  # persisted: the workers hold it
                return np.asarray(values.compute(scheduler=get_client()))
        values = values.compute(scheduler="sync", callbacks=[])
    return np.asarray(values)


def as_raster(source: Source) -> Raster:
    """Wrap `source` in a `Raster` without reading it."""
    source = getattr(source, "raster", source)
    if isinstance(source, Raster):
        return source
    shape, dtype = tuple(source.shape), np.dtype(source.dtype)
    return Raster(
        partial(read_region, source),
        shape,
        dtype,
        get_chunk_shape(source),
        order=get_axis_order(source),
    )


def slice_source(source: Source, key: Any) -> Source:
    """Index `source` lazily by the integers and slices in `key`."""
    if isinstance(source, np.ndarray):
        return source[key]
    view = as_raster(source).get_view(key)
    assert view is not None
    return view


def transpose_source(source: Source, axes: Shape) -> Source:
    """Permute the axes of `source` lazily."""
    if isinstance(source, np.ndarray):
        return source.transpose(axes)
    raster, axes = as_raster(source), tuple(axes)
    return Raster(
        partial(_read_transposed, raster, axes),
        tuple(raster.shape[a] for a in axes),
        raster.dtype,
        tuple(raster.chunk_shape[a] for a in axes),
        order=tuple(axes.index(a) for a in get_axis_order(raster)),
    )


def _read_transposed(raster: Raster, axes: Shape, region: Region) -> np.ndarray:
    return raster.read(tuple(region[a] for a in np.argsort(axes))).transpose(axes)


def stack_sources(*sources: Source) -> Raster:
    """Stack `sources` of one shape lazily along a new first axis."""
    dtype = np.result_type(*(source.dtype for source in sources))
    shape = (len(sources), *sources[0].shape)
    read_all = partial(_read_stack, sources, dtype)
    return Raster(read_all, shape, dtype, (1, *get_chunk_shape(sources[0])))


def _read_stack(
    sources: tuple[Source, ...], dtype: np.dtype, region: Region
) -> np.ndarray:
    arrays = [read_region(source, region[1:]) for source in sources[region[0]]]
    return (
        arrays[0][None].astype(dtype, copy=False)
        if len(arrays) == 1
        else (np.stack(arrays, dtype=dtype))
    )


def convert_source(
    source: Source,
    dtype: DTypeLike,
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Source:
    """Apply the elementwise `convert` and cast to `dtype`; lazily if `source` is."""
    if isinstance(source, np.ndarray):
        return convert(source).astype(dtype, copy=False)
    return map_voxels(convert, dtype, source)


def map_voxels(
    function: Callable[..., np.ndarray], dtype: DTypeLike, *sources: Source
) -> Raster:
    """Apply the elementwise `function` lazily to `sources` and cast to `dtype`."""
    shape, chunk_shape = tuple(sources[0].shape), get_chunk_shape(sources[0])
    read_all = partial(_read_voxelwise, function, dtype, sources)
    return Raster(
        read_all, shape, np.dtype(dtype), chunk_shape, order=get_axis_order(sources[0])
    )


def _read_voxelwise(
    function: Callable[..., np.ndarray],
    dtype: DTypeLike,
    sources: tuple[Source, ...],
    region: Region,
) -> np.ndarray:
    return function(*(read_region(s, region) for s in sources)).astype(
        dtype, copy=False
    )


def as_3d(source: Source) -> Source:
    """Add a z axis of length 1 to a 2D `source`; return any other unchanged."""
    if len(source.shape) != 2:
        return source
    return source[None] if isinstance(source, np.ndarray) else stack_sources(source)
