"""Checksums that detect whether a result's source images have changed."""

import zlib
from collections.abc import Sequence
from functools import partial
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from ...core.jit import (
    TypedArrays,
    as_kernel_dtype,
    as_typed_arrays,
    jit,
    load_as_float,
)
from ...core.raster import Source, get_axis_order, read_region
from ...core.regions import Region, Shape, get_full_region, permute_axes
from ...core.volume import Volume
from ...engine.masker import get_row_memory
from ...engine.tasks import run_tasks
from ...engine.tiles import get_common_chunk_shape, list_tiles


class SourceChecksums(NamedTuple):
    """The values of `compute_fingerprint` and `compute_volume_digest` for a volume."""

    fingerprint: int
    digest: str | None
    """None for a result that was saved in format 1."""


class RegionChecksums(NamedTuple):
    """The contribution of one region to a `ChecksumAccumulator`."""

    sums: np.ndarray
    region: Region
    central_slice: np.ndarray | None
    """(channel, y, x); None if `region` does not intersect the central slice."""


class ChecksumAccumulator:
    """Compute `SourceChecksums` from the regions that another pass reads."""

    def __init__(self, volume: Volume) -> None:
        channel_count = len(volume.names)
        self._central_slice = np.empty((channel_count, *volume.shape[1:]), np.float32)
        self._sums = np.zeros(channel_count, np.uint64)

    def add_region(self, checksums: RegionChecksums) -> None:
        self._sums += checksums.sums
        if checksums.central_slice is not None:
            self._central_slice[:, *checksums.region[1:]] = checksums.central_slice

    def get_checksums(self) -> SourceChecksums:
        """Return the checksums, once the added regions cover the volume."""
        return SourceChecksums(_hash_slice(self._central_slice), _hash_sums(self._sums))


def compute_source_checksums(volume: Volume) -> SourceChecksums:
    """Return both checksums of `volume` as it was before motion correction."""
    original = volume.unaligned
    return SourceChecksums(
        compute_fingerprint(original), compute_volume_digest(original)
    )


def compute_fingerprint(volume: Volume) -> int:
    """Return the CRC-32 of each channel's central slice, as a fast identity test."""
    z = volume.shape[0] // 2
    region = (slice(z, z + 1), *get_full_region(volume.shape[1:]))
    return _hash_slice(
        np.array([read_region(c, region) for c in volume.channels.values()], np.float32)
    )


def compute_volume_digest(volume: Volume) -> str:
    """Return a digest of all voxels, independent of file format, dtype and chunks.

    It hashes a position-weighted sum, so tiles can be added in any order.
    """
    sources = list(volume.channels.values())
    regions = list_tiles(volume.shape, get_common_chunk_shape(sources), len(sources))
    sums = run_tasks(
        partial(_read_weighted_sums, sources), regions, "Checking the images"
    )
    return _hash_sums(np.array(sums, np.uint64).sum(axis=0))


def compute_region_checksums(
    arrays: Sequence[np.ndarray], region: Region, shape: Shape
) -> RegionChecksums:
    """Checksum `arrays`, the channels at `region` of a volume of `shape`."""
    z, central_slice = shape[0] // 2 - region[0].start, None
    if 0 <= z < len(arrays[0]):
        central_slice = np.array([array[z] for array in arrays], np.float32)
    return RegionChecksums(
        _compute_weighted_sums(arrays, region), region, central_slice
    )


def _hash_slice(values: np.ndarray) -> int:
    return zlib.crc32((np.nan_to_num(values) + 0).tobytes())  # + 0 normalizes -0.0


def _hash_sums(sums: np.ndarray) -> str:
    return sha256(str(sums.tolist()).encode()).hexdigest()[:32]


def _read_weighted_sums(sources: Sequence[Source], region: Region) -> np.ndarray:
    return _compute_weighted_sums(
        [read_region(source, region) for source in sources], region
    )


def _compute_weighted_sums(arrays: Sequence[np.ndarray], region: Region) -> np.ndarray:
    """Return the position-weighted sum of each of `arrays`, which cover `region`."""
    weights = [_compute_axis_weights(axis, span) for axis, span in enumerate(region)]
    weights[2] &= np.uint64(2**32 - 1)
    sums = np.zeros(len(arrays), np.uint64)
    for channel, array in enumerate(arrays):
        # A voxel's weight is a product over axes, so iterate in memory order.
        order = get_axis_order(array)
        buffer, layout = get_row_memory(as_kernel_dtype(array).transpose(order))
        sums[channel] = _sum_weighted_bits(
            as_typed_arrays(buffer), layout, *permute_axes(weights, order)
        )
    return sums


def _compute_axis_weights(axis: int, span: slice) -> np.ndarray:
    """Return a SplitMix64 weight for each index in `span` along `axis`.

    The weights are odd, and so invertible modulo 2**64: changing one voxel always
    changes the sum.
    """
    weights = np.arange(
        3 * span.start + axis + 1, 3 * span.stop + 1, 3, dtype=np.uint64
    )
    weights *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        weights = (weights ^ (weights >> np.uint64(shift))) * np.uint64(factor)
    return weights | np.uint64(1)


@jit
def _sum_weighted_bits(
    buffer: TypedArrays,
    layout: tuple[int, int, int],
    z_weights: np.ndarray,
    y_weights: np.ndarray,
    x_weights: np.ndarray,
) -> np.uint64:
    """Sum the weighted float32 bit patterns, with -0.0 as 0.0 and one canonical NaN.

    `layout` is the offset, plane stride and row stride in `buffer`, in elements.
    """
    offset, z_stride, y_stride = layout
    total, row = np.uint64(0), np.empty(len(x_weights))
    width = np.uint64(len(x_weights))
    for z in range(len(z_weights)):
        for y in range(len(y_weights)):
            load_as_float(
                buffer, np.uint64(offset + z * z_stride + y * y_stride), width, row
            )
            row_sum = np.uint64(0)
            for x in range(len(x_weights)):
                bits = np.float32(row[x]).view(np.uint32)
                magnitude = np.uint32(bits & np.uint32(0x7FFFFFFF))
                value = bits if magnitude else magnitude
                is_nan = magnitude > np.uint32(0x7F800000)
                value = np.uint32(0x7FC00000) if is_nan else value
                row_sum += np.uint64(value) * x_weights[x]
            total += row_sum * z_weights[z] * y_weights[y]
    return total
