"""A scan downsampled to about 2 mm, for atlas registration and brain extraction."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..algorithms.distances import find_nearest_centers
from ..algorithms.initialization import initialize_kmeans_plusplus
from ..algorithms.kmeans import run_lloyd
from ..algorithms.points import Points
from ..core.regions import Shape
from ..core.volume import Volume
from ..engine.tiles import downsample_nearest
from ..preprocess.masks import Background, are_all_finite
from ..preprocess.stages.masking import get_downsampling_steps

PROGRESS_LABEL = "Finding the brain"
_MAX_VOXELS = 144**3
_MIN_RELATIVE_COVERAGE = 0.9
"""A channel with less than this fraction of the best coverage is partial."""
_BIN_COUNT, _CLUSTER_COUNT = 32, 48
"""Intensity bins for one channel, and k-means clusters for several."""
_SAMPLE_SIZE = 6000
_MIN_RELATIVE_RANGE = 1e-5
"""A channel whose range is a smaller fraction of its maximum is constant."""


@dataclass(frozen=True, eq=False)
class DownsampledVolume:
    """The central voxel of each box of `steps` voxels, addressed by flat index."""

    volume: Volume
    steps: Shape
    channels: list[np.ndarray]
    blank: np.ndarray
    """Where all channels were NaN, as around a stripped brain; set to dark."""

    @classmethod
    def from_volume(cls, volume: Volume, spacing_mm: float = 2.0) -> DownsampledVolume:
        min_steps = get_downsampling_steps(volume, _MAX_VOXELS)
        steps = tuple(
            min(max(round(spacing_mm / size), step), n)
            for size, step, n in zip(
                volume.spacing, min_steps, volume.shape, strict=True
            )
        )
        channels = [
            downsample_nearest(c, steps, PROGRESS_LABEL)
            for c in volume.channels.values()
        ]
        blank = ~np.logical_or.reduce([are_all_finite([c]) for c in channels])
        if blank.any():
            darkest = (c.min(where=np.isfinite(c), initial=0) for c in channels)
            channels = [
                np.where(blank, *p) for p in zip(darkest, channels, strict=True)
            ]
        return cls(volume, steps, [np.ascontiguousarray(c) for c in channels], blank)

    @property
    def shape(self) -> Shape:
        return self.channels[0].shape

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size in mm."""
        return np.multiply(self.steps, self.volume.spacing)

    @cached_property
    def covered(self) -> np.ndarray:
        """Where every channel has a value."""
        return are_all_finite(self.channels)

    def drop_partial_channels(self) -> DownsampledVolume:
        """Return a copy without channels that cover far less than the best."""
        counts = [np.count_nonzero(are_all_finite([c])) for c in self.channels]
        pairs = zip(self.channels, counts, strict=True)
        channels = [
            c for c, count in pairs if count >= _MIN_RELATIVE_COVERAGE * max(counts)
        ]
        return (
            self if len(channels) == len(counts) else replace(self, channels=channels)
        )

    def find_data_voxels(self, padding: Background | None) -> np.ndarray:
        """Return where the scan is neither `padding` nor NaN."""
        has_value = self.covered & ~self.blank
        return (
            has_value
            if padding is None
            else has_value & padding.is_foreground(self.channels)
        )

    def to_scan_indices(self, flat_indices: np.ndarray) -> np.ndarray:
        """Convert `flat_indices` to (3, n) indices in the full scan."""
        steps = np.array(self.steps, np.float32)[:, None]
        cells = np.array(np.unravel_index(flat_indices, self.shape), np.float32)
        return cells * steps + steps // 2

    def get_values(self, flat_indices: np.ndarray) -> np.ndarray:
        """Return the float32 (channel, n) values at `flat_indices`."""
        return np.array([c.take(flat_indices) for c in self.channels], np.float32)

    def sample_indices(self, count: int) -> np.ndarray:
        """Return up to `count` stratified flat indices, independent of any seed."""
        size, rng = self.covered.size, np.random.default_rng(0)
        count = min(count, size)
        return ((np.arange(count) + rng.random(count)) * (size / count)).astype(np.intp)


def normalize_intensities(values: np.ndarray) -> np.ndarray:
    """Scale (channel, n) `values` from 0, the darkest, to about 1, the brightest.

    Constant and repeated channels are left out.
    """
    subsample = values[:, :: values.shape[1] // _SAMPLE_SIZE + 1]
    low, high = np.quantile(subsample, (0.02, 0.99), axis=1, keepdims=True)
    varying = np.flatnonzero(high - low > _MIN_RELATIVE_RANGE * np.abs(high)).tolist()
    used_channels = list({subsample[c].tobytes(): c for c in varying}.values()) or [0]
    if len(used_channels) < len(values):
        values, low, high = (
            values[used_channels],
            low[used_channels],
            high[used_channels],
        )
    span = np.maximum(high - low, 1e-30).astype(np.float32)
    return (values - low.astype(np.float32)).clip(0, 1.2 * span) / span


def quantize_intensities(x: np.ndarray) -> np.ndarray:
    """Return a uint8 histogram bin for each voxel of normalized (channel, n) `x`."""
    if len(x) == 1:
        return np.ceil(x[0] * _BIN_COUNT).astype(np.uint8)
    points = Points.from_array(x[:, :: x.shape[1] // _SAMPLE_SIZE + 1])
    initial_centers = initialize_kmeans_plusplus(
        points, _CLUSTER_COUNT, 1, np.random.default_rng(0)
    )[0]
    return find_nearest_centers(x, run_lloyd(points, initial_centers, 1e-2, 5).centers)[
        0
    ]
