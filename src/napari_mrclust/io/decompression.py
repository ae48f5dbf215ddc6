"""Read headers within a size limit, and decode voxels to memory or a spill file."""

import bz2
import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from itertools import islice, repeat
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np
from isal import igzip, isal_zlib

from ..core.errors import InputError
from ..core.limits import MAX_HEADER_BYTES
from ..core.memory import MAX_IN_MEMORY_INPUT_BYTES, TILE_BYTES
from ..core.progress import check_cancelled
from ..core.raster import Source
from ..core.regions import Shape
from ..engine.spill import SpillArray
from .axes import allocate_oriented
from .raw import RawFile

Compression = Literal["raw", "gzip", "zlib", "bzip2"]

MAX_DEFLATE_RATIO = 1040
"""Maximum ratio of decompressed to compressed bytes for gzip and zlib."""
MAX_COMPRESSION_RATIO = 40_000
"""The same ratio for any other codec, even on a blank image."""
_READ_BYTES = TILE_BYTES // 2
"""Bytes decompressed per read; few enough to stay in the CPU cache."""
_MIN_LINE_BYTES = 256
"""Minimum bytes counted per header line, for the memory that parsing it takes."""
_DECODER_THREAD_COUNT = 4
"""Maximum number of files that are decoded concurrently."""


def make_truncation_error(path: Path, expected_bytes: int) -> InputError:
    """Return the error for a file with fewer than `expected_bytes` of voxels."""
    return InputError(
        f"'{path}' is cut short: its header needs {expected_bytes:,} bytes of voxels."
    )


def make_read_error(path: Path, error: Exception) -> InputError:
    """Return a one-line `InputError` for a library's `error` in reading `path`."""
    cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
    return InputError(f"'{path}' cannot be read: {cause}.")


def check_header_size(path: Path, size: float) -> None:
    """Raise `InputError` if `size` exceeds `MAX_HEADER_BYTES`."""
    if size > MAX_HEADER_BYTES:
        raise InputError(
            f"'{path}' has a header of more than {MAX_HEADER_BYTES:,} bytes."
        )


class HeaderFile(io.BufferedReader):
    """A binary file that raises after `MAX_HEADER_BYTES`, for libraries to parse."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(str(path)))
        self._path, self._bytes_read, self._is_limited = path, 0, True

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            size = max(self._path.stat().st_size - self.tell(), 0)
        self._count_bytes(size)
        return super().read(size)

    def __next__(self) -> bytes:
        line = self.readline(MAX_HEADER_BYTES + 1)
        if not line:
            raise StopIteration
        # Short lines take more memory than their bytes, once they are parsed.
        self._count_bytes(max(len(line), _MIN_LINE_BYTES))
        return line

    def end_header(self) -> None:
        """Disable the limit, so that the voxels can be read."""
        self._is_limited = False

    def _count_bytes(self, size: int) -> None:
        self._bytes_read += size * self._is_limited
        if self._bytes_read > MAX_HEADER_BYTES:  # pydicom reads a few bytes at a time
            check_header_size(self._path, self._bytes_read)


def read_header_text(path: Path) -> io.StringIO:
    """Read a detached text header as Latin-1, within the size limit."""
    check_header_size(path, path.stat().st_size)
    with HeaderFile(path) as file:
        return io.StringIO(b"".join(file).decode("latin-1"), newline=None)


def decode_header_line(line: bytes) -> str:
    """Decode `line` as UTF-8, falling back to the Latin-1 of older files."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1")


def get_compression(path: Path) -> Compression:
    """Return the compression that the suffix of `path` indicates."""
    by_suffix: dict[str, Compression] = {".gz": "gzip", ".mgz": "gzip", ".bz2": "bzip2"}
    return by_suffix.get(path.suffix.lower(), "raw")


def read_first_bytes(path: Path, count: int) -> bytes:
    """Read the first `count` bytes of `path`, after any decompression."""
    with path.open("rb") as file:
        return bytes(_open_decompressed(file, get_compression(path)).read(count))


def read_voxels(
    path: Path,
    shape: Shape,
    dtype: np.dtype,
    compression: Compression,
    *,
    start: int = 0,
    skip: int = 0,
    affine: np.ndarray | None = None,
) -> Source:
    """Read a C-ordered array from `path`; an uncompressed one is read lazily.

    Parameters
    ----------
    start, skip
        Bytes to pass over before decompressing, and after. A negative `skip` means
        that the voxels are at the end of the file.
    affine
        See `assemble_array`.
    """
    size = prod(shape) * dtype.itemsize
    if compression == "raw":
        offset = start + skip if skip >= 0 else max(path.stat().st_size - size, start)
        return RawFile(path, shape, dtype, offset).to_raster()
    if compression != "bzip2" and size > MAX_DEFLATE_RATIO * (
        path.stat().st_size - start
    ):
        raise make_truncation_error(path, size)
    with path.open("rb") as file:
        if skip < 0:
            file.seek(start)
            skip = max(
                _measure_stream(_open_decompressed(file, compression), size) - size, 0
            )
        check_header_size(path, skip)
        file.seek(start)
        stream = _open_decompressed(file, compression)
        try:
            stream.read(skip)
            stored = assemble_array(
                shape, dtype, _iterate_blocks(stream, shape, dtype), affine
            )
            stream.read(2**16)  # reaching the end verifies the checksum
        except EOFError as error:
            raise make_truncation_error(path, size) from error
    return stored


def assemble_array(
    shape: Shape,
    dtype: np.dtype,
    blocks: Iterable[np.ndarray],
    affine: np.ndarray | None = None,
    on_disk: bool = False,
) -> Source:
    """Concatenate the consecutive `blocks` of a C-ordered array, on disk if it is
    large.

    With the `affine` of a (..., k, j, i) array, each block must be whole planes of one
    volume. They are laid out so that reorienting to (S, A, R) needs no copy.
    """
    dtype = dtype.newbyteorder("=")
    if on_disk or prod(shape) * dtype.itemsize > MAX_IN_MEMORY_INPUT_BYTES:
        return SpillArray.store_stream(shape, dtype, blocks)
    out = (
        np.empty(shape, dtype)
        if affine is None
        else allocate_oriented(shape, dtype, affine)
    )
    offset = 0
    for block in blocks:
        check_cancelled()
        if affine is None:
            out.reshape(-1)[offset : offset + block.size] = block.reshape(-1)
        else:
            *volume_index, k, _, _ = np.unravel_index(offset, shape)
            planes = block.reshape(-1, *shape[-2:])
            out[tuple(volume_index)][k : k + len(planes)] = planes
        offset += block.size
    if offset != out.size:
        raise EOFError("some voxels are missing")
    return out


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item]
) -> Iterator[Output]:
    """Yield ``map(function, items)``, computed in batches on local threads.

    No thread is alive while the generator is suspended. A pool left in an abandoned
    generator would be joined by the garbage collector, which can deadlock.
    """
    remaining = iter(items)
    while batch := list(islice(remaining, 4 * _DECODER_THREAD_COUNT)):
        with ThreadPoolExecutor(_DECODER_THREAD_COUNT) as pool:
            contexts = [copy_context() for _ in batch]
            outputs = list(pool.map(Context.run, contexts, repeat(function), batch))
        yield from outputs


def _measure_stream(stream: io.BufferedIOBase, voxel_bytes: int) -> int:
    """Count the bytes of `stream`, stopping once its header would exceed the limit."""
    length = 0
    while length <= voxel_bytes + MAX_HEADER_BYTES and (
        block := stream.read(_READ_BYTES)
    ):
        check_cancelled()
        length += len(block)
    return length


def _iterate_blocks(
    stream: io.BufferedIOBase, shape: Shape, dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Yield consecutive planes of `stream` in one reused buffer."""
    plane_size, volume_size = prod(shape[-2:]), prod(shape[-3:])
    step = max(_READ_BYTES // (plane_size * dtype.itemsize), 1) * plane_size
    buffer = np.empty(
        min(step, volume_size, MAX_IN_MEMORY_INPUT_BYTES // dtype.itemsize), dtype
    )
    for _ in range(prod(shape[:-3])):
        for offset in range(0, volume_size, len(buffer)):
            block = buffer[: volume_size - offset]
            if stream.readinto(block.view(np.uint8)) < block.nbytes:
                raise EOFError
            yield block


def _open_decompressed(
    file: io.BufferedIOBase, compression: Compression
) -> io.BufferedIOBase:
    if compression == "zlib":
        return io.BufferedReader(_ZlibReader(file))
    if compression == "gzip":
        return igzip.open(file)
    return bz2.open(file) if compression == "bzip2" else file


class _ZlibReader(io.RawIOBase):
    """A zlib stream as a file, which the standard library offers only for gzip."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file, self._decompressor = file, isal_zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail or self._file.read(2**17)
            data = self._decompressor.decompress(compressed, len(buffer))
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not compressed:
                raise EOFError
        return 0
