"""Lazy masks that select the voxels to fit and label."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.raster import Source
from ..core.regions import Region, find_bounding_box
from .scaling import Scaling


@dataclass(frozen=True, eq=False)
class Background:
    """Separates background from tissue by voxel values alone.

    Attributes
    ----------
    fill
        The padding value of each channel of a stripped or resampled scan. A channel
        with None is ignored.
    scaling, noise_threshold
        Voxels whose brightness under `scaling` is at most `noise_threshold` are noise.
    """

    fill: tuple[float | None, ...] | None = None
    scaling: Scaling | None = None
    noise_threshold: float = 0.0

    def is_foreground(self, channels: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Return where the voxels of `channels` are neither padding nor noise."""
        foreground = np.full(channels[0].shape, self.fill is None)
        for values, fill in zip(channels, self.fill or (), strict=False):
            if fill is not None:
                foreground |= values != values.dtype.type(fill)
        if self.scaling is not None:
            foreground &= self.scaling.sum_squared_features(
                channels
            ) > self.noise_threshold**2 * len(self.scaling.used)
        return foreground


@dataclass(frozen=True, eq=False)
class Mask:
    """A lazy mask. Voxels that are not finite in every channel are always outside.

    Attributes
    ----------
    description
        A note that tells the user what was excluded.
    region
        Voxels can be inside only where this is neither zero nor NaN.
    background
        Also excluded, except where `core` is set.
    is_saved
        Whether a saved result includes it as a separate file.
    is_user_defined
        Whether the user supplied it.
    """

    description: str
    region: Source | None = None
    background: Background | None = None
    core: Source | None = None
    is_saved: bool = False
    is_user_defined: bool = False

    @property
    def arrays(self) -> list[Source]:
        """The arrays that `contains_voxels` needs besides the channels."""
        return [array for array in (self.region, self.core) if array is not None]

    @cached_property
    def bounds(self) -> Region | None:
        """A bounding box of the mask, if `region` is in memory."""
        if not isinstance(self.region, np.ndarray):
            return None
        return find_bounding_box(self.region, tight=False)

    def contains_finite(
        self, channels: Sequence[np.ndarray], arrays: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return which voxels are in the mask and finite in every channel."""
        return self.contains_voxels(channels, arrays) & are_all_finite(channels)

    def contains_voxels(
        self, channels: Sequence[np.ndarray], arrays: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return which voxels are in the mask, from `channels` and `arrays`."""
        if self.background is None:
            inside = np.ones(channels[0].shape, bool)
        else:
            inside = self.background.is_foreground(channels)
        if self.core is not None:
            inside |= arrays[-1]
        if self.region is not None:
            inside &= is_set(arrays[0])
        return inside


FULL_MASK = Mask("No mask: every voxel is clustered.")


def are_all_finite(channels: Sequence[np.ndarray]) -> np.ndarray:
    """Return where all `channels` are finite."""
    is_finite = np.ones(channels[0].shape, bool)
    for values in channels:
        if values.dtype.kind == "f":
            is_finite &= np.isfinite(values)
    return is_finite


def is_set(values: np.ndarray) -> np.ndarray:
    """Return where `values` are neither zero nor NaN."""
    return (
        np.abs(values) > 0
        if values.dtype.kind == "f"
        else values.astype(bool, copy=False)
    )
