"""Intermediate data that is written to a temporary file if it exceeds the budget."""

import errno
import os
import pickle
import shutil
import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir, mkstemp
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core.memory import BUFFER_BYTES
from ..core.progress import check_cancelled
from ..core.raster import Raster, Source, get_chunk_shape, read_region
from ..core.regions import (
    Region,
    Shape,
    get_full_region,
    get_region_shape,
    split_region,
    to_relative,
)
from .tasks import run_tasks
from .tiles import list_tiles

_append_lock = Lock()
"""Shared by all spill arrays, because an instance that held a lock would not pickle."""


class SpillArray:
    """An array that is written region by region, in memory or to a temporary file.

    Each region is appended to the file as one block, because scattered writes to a
    memory-mapped file take several times as long. The file is deleted when this object
    and the sources that read it have been garbage-collected.

    Parameters
    ----------
    shape, dtype
        As in numpy.
    directory
        Location of the temporary file; by default the system's temporary directory.
    in_memory
        Store the values in `array` and create no file; see `fits_in_memory`.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DTypeLike,
        directory: Path | None = None,
        *,
        in_memory: bool = False,
    ) -> None:
        self._shape, self._dtype = shape, np.dtype(dtype).newbyteorder("=")
        self.array = np.empty(shape, self._dtype) if in_memory else None
        # The region and byte offset of each block. An all-zero block has no offset.
        self._blocks: list[tuple[Region, int | None]] = []
        if not in_memory:
            descriptor, name = mkstemp(".raw", "mrclust-", directory)
            os.close(descriptor)
            self._path = Path(name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)

    def write(self, region: Region, values: np.ndarray) -> None:
        """Store `values` at `region`. Thread-safe; regions must not overlap."""
        if self.array is not None:
            self.array[region] = values
            return
        values = np.ascontiguousarray(values, self._dtype)
        # Testing bytes is faster than testing floats, and preserves -0.0.
        if not values.view(np.uint8).max():
            self._blocks.append((region, None))
            return
        with _append_lock, self._path.open("ab") as file:
            self._blocks.append((region, file.tell()))
            file.write(values.data)

    def to_source(self) -> Source:
        """Return the array for reading, once the written regions cover it."""
        return self._to_raster() if self.array is None else self.array

    @classmethod
    def store_source(cls, source: Source, directory: Path, stage: str) -> Raster:
        """Compute `source` once, tile by tile, into a temporary file in `directory`."""
        spilled = cls(tuple(source.shape), source.dtype, directory)
        spilled._check_disk_space()
        regions = list_tiles(spilled._shape, get_chunk_shape(source))
        run_tasks(partial(read_region, source), regions, stage, collect=spilled.write)
        return spilled._to_row_raster()

    @classmethod
    def store_stream(
        cls, shape: Shape, dtype: DTypeLike, segments: Iterable[np.ndarray]
    ) -> Raster:
        """Write the consecutive `segments` of a C-ordered array to a temporary file."""
        spilled = cls(shape, dtype)
        spilled._check_disk_space()
        with spilled._path.open("wb") as file:
            for segment in segments:
                check_cancelled()
                file.write(np.ascontiguousarray(segment, spilled._dtype).data)
        # Each of these regions is contiguous in C order, so the file is their blocks.
        offset, itemsize = 0, spilled._dtype.itemsize
        for region in split_region(get_full_region(shape), BUFFER_BYTES // itemsize):
            spilled._blocks.append((region, offset))
            offset += prod(get_region_shape(region)) * itemsize
        if spilled._path.stat().st_size < offset:
            raise EOFError(f"the stream has fewer than the expected {offset:,} bytes")
        return spilled._to_row_raster()

    def _check_disk_space(self) -> None:
        """Raise ENOSPC before writing if the whole array would not fit on the disk."""
        directory = self._path.parent
        if shutil.disk_usage(directory).free < prod(self._shape) * self._dtype.itemsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))

    def _to_raster(self) -> Raster:
        """Return a reader whose chunk shape is that of the largest block."""
        bounds = np.array(
            [[(s.start, s.stop) for s in region] for region, _ in self._blocks]
        )
        chunk_shape = tuple((bounds[..., 1] - bounds[..., 0]).max(axis=0).tolist())
        read_region = partial(self._read_region, bounds)
        return Raster(read_region, self._shape, self._dtype, chunk_shape)

    def _to_row_raster(self) -> Raster:
        """Return a reader whose chunk is one row, for passes with any tile shape."""
        row_shape = (1,) * (len(self._shape) - 1) + self._shape[-1:]
        return replace(self._to_raster(), chunk_shape=row_shape)

    def _read_region(self, bounds: np.ndarray, region: Region) -> np.ndarray:
        """Assemble `region` from the blocks whose (block, axis, 2) `bounds` meet it."""
        starts = np.maximum(bounds[..., 0], [s.start for s in region])
        stops = np.minimum(bounds[..., 1], [s.stop for s in region])
        out = np.empty(get_region_shape(region), self._dtype)
        with self._path.open("rb") as file:
            for i in np.flatnonzero((starts < stops).all(axis=1)):
                block, offset = self._blocks[i]
                common = tuple(
                    map(slice, starts[i].tolist(), stops[i].tolist(), strict=True)
                )
                target, selection = (
                    out[to_relative(common, region)],
                    to_relative(common, block),
                )
                block_shape = get_region_shape(block)
                if offset is None:
                    target[...] = 0
                elif _is_contiguous(target.shape, block_shape):
                    # Reading a contiguous byte range is faster than mapping it.
                    is_direct = target.flags.c_contiguous
                    values = target if is_direct else np.empty(target.shape, out.dtype)
                    corner = [s.start for s in selection]
                    first = int(np.ravel_multi_index(corner, block_shape))
                    file.seek(offset + first * out.itemsize)
                    file.readinto(values.reshape(-1).view(np.uint8).data)
                    if not is_direct:
                        target[...] = values
                else:
                    # Mapped pages count as resident memory: map one block at a time.
                    mapped = np.memmap(file, out.dtype, "r", offset, block_shape)
                    target[...] = mapped[selection]
        return out


def _is_contiguous(shape: Shape, outer_shape: Shape) -> bool:
    """Return whether a region of `shape` is one byte range of a C-ordered array."""
    axis = next((axis for axis, n in enumerate(shape) if n > 1), len(shape))
    return shape[axis + 1 :] == outer_shape[axis + 1 :]


class SpillList:
    """A thread-safe list of pickled objects that moves to disk above `BUFFER_BYTES`.

    Append all objects before reading the first.
    """

    def __init__(self, directory: Path | None = None) -> None:
        location = None if directory is None else str(directory)
        self._file = SpooledTemporaryFile(BUFFER_BYTES, dir=location)  # noqa: SIM115
        self._offsets: list[int] = []
        self._lock = Lock()

    @staticmethod
    def has_capacity(byte_count: int, directory: Path | None = None) -> bool:
        """Return whether `byte_count` fits in memory or a quarter of the free disk."""
        return (
            byte_count < BUFFER_BYTES
            or 4 * byte_count < shutil.disk_usage(directory or gettempdir()).free
        )

    def append(self, value: object) -> None:
        with self._lock:
            self._offsets.append(self._file.tell())
            pickle.dump(value, self._file, protocol=5)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            self._file.seek(self._offsets[index])
            return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
