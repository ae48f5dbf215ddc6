"""Read and write C-ordered arrays in files, one region at a time."""

import struct
from collections.abc import Buffer
from contextlib import closing, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from ..core.errors import InputError
from ..core.memory import BUFFER_BYTES, BUFFER_VOXELS, TILE_BYTES
from ..core.progress import check_cancelled
from ..core.raster import Raster, Source, get_chunk_shape, read_region
from ..core.regions import (
    Region,
    Shape,
    fit_tile_shape,
    get_region_shape,
    list_regions,
    make_chunks,
    to_relative,
)
from ..engine.spill import SpillArray, SpillList
from ..engine.tasks import stream_tasks

_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
"""Has no file name or timestamp, so that equal results give identical files."""

_EncodedSlab = tuple[Buffer, int, int]
"""Bytes to write, and the CRC-32 and byte count of their uncompressed data."""


class FileVersion:
    """The size and modification time of a file, so lazy reads never mix versions."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        status = self.path.stat()
        self.size, self._mtime_ns = status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raise `InputError` if the file has been modified or removed."""
        with suppress(FileNotFoundError):
            status = self.path.stat()
            if (status.st_size, status.st_mtime_ns) == (self.size, self._mtime_ns):
                return
        raise InputError(
            f"'{self.path}' has changed since it was opened; open it again."
        )


class RawFile:
    """A C-ordered array in a file, memory-mapped only while a region is read."""

    def __init__(
        self, path: Path, shape: Shape, dtype: np.dtype, offset: int = 0
    ) -> None:
        self.path, self.offset = path.resolve(), offset
        self.shape, self.dtype = shape, dtype
        self._version = FileVersion(self.path)
        required_bytes = offset + prod(shape) * dtype.itemsize
        if self._version.size < required_bytes:
            raise InputError(
                f"'{path}' is cut short: its header needs {required_bytes:,} bytes, "
                f"but it has {self._version.size:,}."
            )

    def to_raster(self) -> Raster:
        """Return the lazy array, in native byte order."""
        unit = (1,) * (len(self.shape) - 1) + self.shape[-1:]
        return Raster(self._read_region, self.shape, self.dtype.newbyteorder("="), unit)

    def _read_region(self, region: Region) -> np.ndarray:
        self._version.check_unchanged()
        size, native_dtype = get_region_shape(region), self.dtype.newbyteorder("=")
        inner_axis = next((axis for axis, n in enumerate(size) if n > 1), 0) + 1
        if all(size) and size[inner_axis:] == self.shape[inner_axis:]:
            # Reading a contiguous byte range is faster than mapping it.
            out = np.empty(size, self.dtype)
            start = int(np.ravel_multi_index([s.start for s in region], self.shape))
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.dtype.itemsize)
                file.readinto(out.reshape(-1).view(np.uint8).data)
            self._version.check_unchanged()
            return out.astype(native_dtype, copy=False)
        out = np.empty(size, native_dtype)
        for block in self._split_region(region):
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
            out[to_relative(block, region)] = mapped[block]
        return out

    def _split_region(self, region: Region) -> list[Region]:
        """Split `region` so that each mapping spans at most `BUFFER_BYTES`.

        Mapped pages count as resident memory, and a slice across rows touches them all.
        """
        max_voxels = BUFFER_BYTES // self.dtype.itemsize
        block_shape = fit_tile_shape(self.shape, (1,) * len(self.shape), max_voxels)
        return list_regions(make_chunks(get_region_shape(region), block_shape), region)


def write_array(
    file: BinaryIO, array: Source, *, gzip: bool, stage: str, prefix: bytes = b""
) -> None:
    """Write `prefix` and then a (..., k, j, i) `array`, C-ordered and little-endian.

    With `gzip` they form one gzip member, which every reader accepts. Each task
    compresses the slab that it computed; ``isal.igzip_threaded`` would need the raw
    bytes in this process, and threads outside the scheduler's limit.
    """
    shape, unit = tuple(array.shape), get_chunk_shape(array)
    volume_count, slab_voxels = prod(unit[:-3]), unit[-3] * prod(shape[-2:])
    is_thick = (
        volume_count * unit[-3] > 1 and volume_count * slab_voxels > BUFFER_VOXELS
    )
    if local := is_thick or 1 < volume_count != prod(shape[:-3]):
        # Reading in file order would compute each tile many times.
        array = SpillArray.store_source(array, Path(file.name).parent, stage)
        unit, volume_count, slab_voxels = get_chunk_shape(array), 1, prod(shape[-2:])
    depth = max(
        TILE_BYTES // (volume_count * slab_voxels * np.dtype(array.dtype).itemsize), 1
    )
    slabs = list_regions(
        make_chunks(shape, (*unit[:-3], depth * unit[-3], *shape[-2:]))
    )
    checksum, length = isal_zlib.crc32(prefix), len(prefix)
    file.write(_GZIP_HEADER + _deflate_slab(prefix) if gzip else prefix)

    def write_slab(slab: _EncodedSlab) -> None:
        nonlocal checksum, length
        data, slab_checksum, slab_length = slab
        file.write(data)
        checksum = isal_zlib.crc32_combine(checksum, slab_checksum, slab_length)
        length += slab_length

    # Of volumes computed together, all but the first are buffered, encoded.
    with closing(SpillList(Path(file.name).parent)) as pending:

        def collect_slabs(volumes: list[_EncodedSlab]) -> None:
            write_slab(volumes[0])
            for slab in volumes[1:]:
                pending.append(slab)

        stream_tasks(
            partial(_encode_slabs, array, gzip),
            slabs,
            stage,
            collect_slabs,
            local=local,
        )
        for volume_index in range(volume_count - 1):
            for slab_index in range(volume_index, len(pending), volume_count - 1):
                check_cancelled()
                write_slab(pending[slab_index])
    if gzip:
        file.write(isal_zlib.compress(b"", wbits=-15))
        file.write(struct.pack("<II", checksum, length % 2**32))


def _encode_slabs(array: Source, gzip: bool, region: Region) -> list[_EncodedSlab]:
    """Read `region` of `array`, and encode one slab for each volume in it."""
    values = read_region(array, region)
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    volumes = values.reshape(-1, prod(values.shape[-3:])).view(np.uint8)
    if not gzip:
        return [(data, 0, len(data)) for data in volumes]
    return [(_deflate_slab(v.data), isal_zlib.crc32(v.data), len(v)) for v in volumes]


def _deflate_slab(data: bytes | memoryview) -> bytes:
    """Compress `data` to independent, byte-aligned blocks that can be concatenated."""
    compressor = isal_zlib.compressobj(1, wbits=-15)
    return compressor.compress(data) + compressor.flush(isal_zlib.Z_FULL_FLUSH)
