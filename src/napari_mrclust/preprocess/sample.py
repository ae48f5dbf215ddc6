"""Reproducible samples of the voxels or blocks of a volume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np

from ..core.raster import Source, slice_source
from ..core.regions import Region, Shape, get_full_region, get_region_shape
from ..core.volume import Volume
from ..engine.sampling import VoxelSample, count_blocks, sample_voxels
from .masks import Mask, are_all_finite

SINGLE_VOXEL = (1, 1, 1)

_SAMPLE_SIZE = 200_000
"""Number of objects that the first pass samples from the whole volume."""
_MAX_SAMPLE_VALUES = 4_000_000
"""Maximum number of values in a sample, over channels and block voxels."""
_MIN_MASKED_FRACTION = 0.15
"""If a smaller fraction of the sample is in the mask, it is drawn more densely."""
_MAX_PAINTED_VOXELS = 1_000_000
"""Approximate maximum number of painted voxels in a sample."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Sampled objects, voxels or blocks, with their positions.

    Attributes
    ----------
    data
        Their values in the channels, then the mask's arrays, then the extra arrays.
    inside
        (voxel of the block, object): which voxels are in the mask.
    stride
        The number of objects of the volume that each one represents.
    region
        The sampled region of the volume.
    """

    data: VoxelSample
    inside: np.ndarray
    channel_count: int
    stride: int
    region: Region
    block: Shape = SINGLE_VOXEL

    def __len__(self) -> int:
        return len(self.data.flat_indices)

    @property
    def shape(self) -> Shape:
        return get_region_shape(self.region)

    @property
    def channels(self) -> list[np.ndarray]:
        """For each channel, (voxel of the block, object)."""
        return self.data.values[: self.channel_count]

    def get_extras(self, count: int) -> list[np.ndarray]:
        """Return the values of the last `count` extra arrays."""
        return self.data.values[len(self.data.values) - count :]

    def get_inside_values(self) -> np.ndarray:
        """Return the (channel, voxel) values inside the mask, as floats."""
        dtype = np.result_type(np.float32, *self.channels)
        values = np.array(self.channels, dtype).reshape(self.channel_count, -1)
        return (
            values
            if self.inside.all()
            else values.compress(self.inside.ravel(), axis=1)
        )

    def get_voxel_indices(self) -> np.ndarray:
        """Return the (3, object) indices of each object's first voxel."""
        block_indices = np.unravel_index(
            self.data.flat_indices, count_blocks(self.shape, self.block)
        )
        steps = zip(block_indices, self.block, self.region, strict=True)
        return np.array([index * size + bounds.start for index, size, bounds in steps])

    def select_objects(self, is_selected: np.ndarray) -> Sample:
        """Return the objects for which `is_selected` is true."""
        if is_selected.all():
            return self
        return replace(
            self,
            data=self.data.select_objects(is_selected),
            inside=self.inside.compress(is_selected, axis=1),
        )

    def take_every(self, step: int) -> Sample:
        """Return every `step`-th object."""
        data = VoxelSample(
            self.data.flat_indices[::step], [v[:, ::step] for v in self.data.values]
        )
        return replace(
            self, data=data, inside=self.inside[:, ::step], stride=self.stride * step
        )

    def select_finite(self) -> Sample:
        """Return the objects that are finite in every channel."""
        return self.select_objects(np.logical_and.reduce(are_all_finite(self.channels)))


def sample_volume(
    volume: Volume,
    seed: int,
    max_size: int = _SAMPLE_SIZE * 2,
    extras: Sequence[Source] = (),
    volume_sample: Sample | None = None,
) -> Sample:
    """Sample up to about `max_size` voxels of `volume`, without a mask.

    `volume_sample`, the full-size sample for this `seed`, avoids reading it again.
    """
    stride = _get_stride(prod(volume.shape), _get_sample_size(volume, SINGLE_VOXEL))
    every, channels = (
        prod(volume.shape) // stride // max_size + 1,
        volume.channels.values(),
    )
    if volume_sample is None:
        data = sample_voxels([*channels, *extras], stride, seed, stratum_step=every)
    else:
        data = volume_sample.take_every(every).data
        extra_values = (
            sample_voxels(extras, stride, seed, stratum_step=every).values
            if extras
            else []
        )
        data = VoxelSample(data.flat_indices, data.values + extra_values)
    inside = np.ones((1, len(data.flat_indices)), bool)
    return Sample(
        data, inside, len(channels), stride * every, get_full_region(volume.shape)
    )


def sample_mask(
    volume: Volume,
    mask: Mask,
    seed: int,
    *,
    block: Shape = SINGLE_VOXEL,
    region: Region | None = None,
    extras: Sequence[Source] = (),
    painted: bool = False,
    volume_sample: Sample | None = None,
) -> Sample:
    """Sample objects that have a voxel inside `mask`; all, if the mask is small.

    Parameters
    ----------
    region
        Sample only this region of the volume.
    extras
        Further arrays on the same grid, to be read at the same indices.
    painted
        Sample only where the last extra array is set, up to `_MAX_PAINTED_VOXELS`.
    volume_sample
        The result of `sample_volume` for this `seed`, which avoids a pass.
    """
    region = region or get_full_region(volume.shape)
    channel_count = len(volume.channels)
    sources = [
        slice_source(s, region)
        for s in (*volume.channels.values(), *mask.arrays, *extras)
    ]
    is_inside = partial(_is_inside, mask, channel_count, painted)
    keep = partial(_is_any_inside, mask, channel_count, painted)
    mask_source = None if mask.region is None else sources[channel_count]
    where = sources[-1] if painted else mask_source
    bounds = (
        mask.bounds if region == get_full_region(volume.shape) and not painted else None
    )
    sample_inside = partial(
        sample_voxels, block=block, select=keep, where=where, bounds=bounds
    )
    sample_size = _get_sample_size(volume, block)
    stride = _get_stride(
        prod(count_blocks(get_region_shape(region), block)), sample_size
    )
    if (
        volume_sample
        and volume_sample.block == block
        and volume_sample.region == region
    ):
        unread = sources[channel_count:]
        extra_values = sample_voxels(unread, stride, seed).values if unread else []
        data = VoxelSample(
            volume_sample.data.flat_indices, volume_sample.data.values + extra_values
        )
        data = data.select_objects(keep(data))
    else:
        data = sample_inside(sources, stride, seed)
    inside_count = len(data.flat_indices)
    if stride > 1 and (painted or inside_count < _MIN_MASKED_FRACTION * sample_size):
        target_size = (
            _MAX_PAINTED_VOXELS * sample_size // _SAMPLE_SIZE
            if painted
            else sample_size // 2
        )
        stride = _get_stride(stride * (inside_count + 3), target_size)
        data = sample_inside(sources, stride, seed)
    inside = (
        np.ones((1, len(data.flat_indices)), bool)
        if block == SINGLE_VOXEL
        else is_inside(data)
    )
    return Sample(data, inside, channel_count, stride, region, block)


def _get_sample_size(volume: Volume, block: Shape) -> int:
    return min(
        _SAMPLE_SIZE,
        max(_MAX_SAMPLE_VALUES // (len(volume.channels) * prod(block)), 500),
    )


def _get_stride(object_count: int, sample_size: int) -> int:
    return max(round(object_count / sample_size), 1)


def _is_inside(
    mask: Mask, channel_count: int, painted: bool, data: VoxelSample
) -> np.ndarray:
    inside = mask.contains_finite(
        data.values[:channel_count],
        data.values[channel_count : channel_count + len(mask.arrays)],
    )
    return inside & (data.values[-1] > 0).any(axis=0) if painted else inside


def _is_any_inside(
    mask: Mask, channel_count: int, painted: bool, data: VoxelSample
) -> np.ndarray:
    return np.logical_or.reduce(_is_inside(mask, channel_count, painted, data))


def get_sample_bounds(voxels: Sample) -> Region:
    """Return the bounding box of `voxels`, in which blocks are cheaper to sample.

    It starts at a multiple of 6, so blocks of 2 or 3 align with those of the volume.
    """
    indices = voxels.get_voxel_indices()
    first, last = (indices.min(axis=1) // 6 * 6).tolist(), indices.max(axis=1).tolist()
    return tuple(slice(a, b + 1) for a, b in zip(first, last, strict=True))


def get_block_shape(volume: Volume, size: int) -> Shape:
    """Return a cube of `size` voxels, flat along thick or short axes."""
    is_long = [channel_count >= 2 * size for channel_count in volume.shape]
    finest = min(
        (
            s
            for s, is_long_axis in zip(volume.spacing, is_long, strict=True)
            if is_long_axis
        ),
        default=0,
    )
    return tuple(
        size if is_long_axis and s <= 2 * finest else 1
        for s, is_long_axis in zip(volume.spacing, is_long, strict=True)
    )
