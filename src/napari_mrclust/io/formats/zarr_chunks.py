"""Read and write the chunk files of a local Zarr array on the calling thread.

zarr passes every chunk through one event loop, which serializes the threads and takes
several times as long as the codec. Here zarr reads the metadata, and numcodecs the
chunks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ZstdCodec

from ...core.regions import (
    Region,
    Shape,
    get_region_shape,
    intersect_regions,
    to_relative,
)
from ...engine.tasks import get_thread_count, run_tasks

_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_MIN_PARALLEL_CHUNKS = 8
"""Chunks in one read from which several threads are used."""

type _Chunk = tuple[Path, Region, Region]
"""A chunk's file, its bounds, and their intersection with the requested region."""


@dataclass(frozen=True, eq=False)
class ChunkFiles:
    """Region indexing of the zarr `array` in `directory`."""

    directory: Path
    array: Any
    stored_dtype: np.dtype
    codecs: tuple[Any, ...]

    @classmethod
    def wrap_array(cls, directory: Path, array: Any) -> Any:
        """Wrap `array`, or return it if it has shards, filters or rare codecs."""
        dtype, codecs = (
            np.dtype(array.dtype),
            tuple(map(_to_numcodec, array.compressors)),
        )
        if array.shards or array.filters or None in codecs or dtype.kind not in "iuf":
            return array
        if array.metadata.zarr_format == 2:
            return cls(directory, array, dtype, codecs) if array.order == "C" else array
        if type(array.serializer) is not BytesCodec:
            return array
        settings: Any = array.serializer.to_dict().get("configuration", {})
        endian = settings.get("endian", "=")
        return cls(directory, array, dtype.newbyteorder(endian), codecs)

    def __getitem__(self, region: Region) -> np.ndarray:
        out = np.empty(get_region_shape(region), self.stored_dtype.newbyteorder("="))
        chunks, thread_count = list(self._iter_chunks(region)), get_thread_count()
        read_chunks = partial(self._read_chunks, out, region)
        if len(chunks) < _MIN_PARALLEL_CHUNKS or thread_count == 1:
            read_chunks(chunks)
        else:
            batches = [chunks[first::thread_count] for first in range(thread_count)]
            run_tasks(read_chunks, batches, "Reading", local=True)
        return out

    def __setitem__(self, region: Region, values: np.ndarray) -> None:
        """Write `region`, which must consist of whole chunks, clipped to the array."""
        for path, bounds, intersection in self._iter_chunks(region):
            chunk = values[to_relative(intersection, region)]
            if intersection != bounds:
                padding = np.subtract(get_region_shape(bounds), chunk.shape)
                chunk = np.pad(chunk, [(0, length) for length in padding])
            data: Any = np.ascontiguousarray(chunk, self.stored_dtype)
            for codec in self.codecs:
                data = codec.encode(data)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

    def _read_chunks(
        self, out: np.ndarray, region: Region, chunks: list[_Chunk]
    ) -> None:
        for path, bounds, intersection in chunks:
            target = out[to_relative(intersection, region)]
            try:
                data = path.read_bytes()
            except FileNotFoundError:
                target[...] = self.array.fill_value or 0
                continue
            for codec in reversed(self.codecs):
                data = codec.decode(data)
            chunk = np.frombuffer(data, self.stored_dtype).reshape(
                get_region_shape(bounds)
            )
            target[...] = chunk[to_relative(intersection, bounds)]

    def _iter_chunks(self, region: Region) -> Iterator[_Chunk]:
        chunk_shape: Shape = self.array.chunks
        axes = zip(region, chunk_shape, strict=True)
        for index in product(*(range(s.start // n, -(-s.stop // n)) for s, n in axes)):
            bounds = tuple(
                slice(i * n, (i + 1) * n)
                for i, n in zip(index, chunk_shape, strict=True)
            )
            path = self.directory / self.array.metadata.encode_chunk_key(index)
            yield path, bounds, intersect_regions(bounds, region)


def _to_numcodec(codec: Any) -> Any:
    """Return numcodecs' equivalent of a zarr compressor, or None if unsupported."""
    if isinstance(codec, BloscCodec):
        settings: Any = codec.to_dict()["configuration"]
        shuffle = _SHUFFLES.index(settings["shuffle"])
        return numcodecs.Blosc(
            settings["cname"], settings["clevel"], shuffle, settings["blocksize"]
        )
    if isinstance(codec, ZstdCodec):
        return numcodecs.Zstd(codec.level, codec.checksum)
    if isinstance(codec, Crc32cCodec):
        return numcodecs.CRC32C("end")
    return codec if isinstance(codec, numcodecs.Blosc | numcodecs.Zstd) else None
