"""From input units to features, whose bulk lies between 0 and 1."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Literal

import numpy as np

from ..core.jit import TypedArrays, as_typed_arrays, jit
from ..core.records import Axes, Floats, Record
from ..engine.masker import Masker

ScalingKind = Literal["channel", "shared"]

_MAX_FEATURE = 1e6
"""Features are clipped to this magnitude, so their squares are finite in float32."""
_DARK_THRESHOLD = 0.15
"""Voxels with a lower mean feature are excluded from the medians."""
WRITE_FEATURE, _WRITE_SQUARE, _ADD_SQUARE = range(3)
_VECTOR_WIDTH = np.uint64(16)
"""Runs are padded to a multiple of this many elements, for SIMD."""


class Scaling(Record, kind="scaling"):
    """``feature = (value - offset) / scale``, for the channels that add something.

    Attributes
    ----------
    offset, scale
        Per channel. A constant channel has scale 0.
    used
        The channel behind each feature. Constant and repeated ones are left out.
    feature_of
        The feature from which each channel can be recovered.
    """

    mode: ScalingKind
    offset: Annotated[Floats, Axes("channel")]
    scale: Annotated[Floats, Axes("channel")]
    used: tuple[int, ...]
    feature_of: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        n = len(self.scale)
        if (
            len(self.feature_of) != n
            or not all(0 <= c < n and self.scale[c] > 0 for c in self.used)
            or not all(0 <= f < len(self.used) for f in self.feature_of)
        ):
            raise ValueError(
                f"used={self.used} and feature_of={self.feature_of} do not match "
                f"scale={self.scale}"
            )

    @classmethod
    @cache
    def make_identity(cls, channel_count: int) -> Scaling:
        """Return the scaling that leaves values unchanged."""
        indices, ones = tuple(range(channel_count)), np.ones(channel_count)
        return cls(
            mode="shared", offset=0 * ones, scale=ones, used=indices, feature_of=indices
        )

    def to_features(self, channels: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Return float32 (feature, ...) values from one array per channel."""
        out = np.empty((len(self.used), *channels[0].shape), np.float32)
        for row, c in zip(out, self.used, strict=True):
            self._scale_channel(channels, c, WRITE_FEATURE, row)
        return out

    def gather_features(
        self, channels: Sequence[np.ndarray], masker: Masker
    ) -> tuple[np.ndarray, bool]:
        """Return the features of the masked voxels of (z, y, x) `channels`.

        Also return whether all their input values are finite.
        """
        out, is_finite = np.empty((len(self.used), masker.count), np.float32), True
        for row, c in zip(out, self.used, strict=True):
            values, strides = masker.get_typed_memory(channels[c])
            is_finite &= scale_runs(
                values,
                masker.runs,
                strides,
                *self.get_offset_and_gain(c),
                WRITE_FEATURE,
                row,
            )
        return out, is_finite

    def sum_squared_features(
        self, channels: Sequence[np.ndarray] | np.ndarray
    ) -> np.ndarray:
        """Return the sum of the squared features, without storing the features."""
        out = np.empty(channels[0].shape, np.float32)
        for c in self.used:
            self._scale_channel(
                channels, c, _WRITE_SQUARE if c == self.used[0] else _ADD_SQUARE, out
            )
        return out

    def compute_brightness(
        self, channels: Sequence[np.ndarray] | np.ndarray
    ) -> np.ndarray:
        """Return the root mean square of the features of `channels`."""
        return np.sqrt(self.sum_squared_features(channels) / np.float32(len(self.used)))

    def _scale_channel(
        self,
        channels: Sequence[np.ndarray] | np.ndarray,
        channel: int,
        operation: int,
        out: np.ndarray,
    ) -> None:
        values, single_run = (
            as_typed_arrays(channels[channel]),
            np.array([[0, 0, 0, out.size]], np.uint64),
        )
        scale_runs(
            values,
            single_run,
            (0, 0, 0),
            *self.get_offset_and_gain(channel),
            operation,
            out.reshape(-1),
        )

    def get_offset_and_gain(self, channel: int) -> tuple[np.float32, np.float32]:
        """Return the offset and gain that convert `channel` to a feature."""
        return np.float32(self.offset[channel]), np.float32(1 / self.scale[channel])

    def to_input(self, centers: np.ndarray) -> np.ndarray:
        """Convert (class, feature) `centers` to (class, channel) input units."""
        return self.offset + self.scale * centers[:, self.feature_of]

    def compute_medians(self, values: np.ndarray) -> np.ndarray:
        """Return each feature's median over the `values` that are not dark.

        Unlike the top of the range, which a tumour can set, it is comparable across
        scans.
        """
        features = self.to_features(values)
        is_bright = features.mean(axis=0) > _DARK_THRESHOLD
        return np.median(
            features[:, is_bright] if is_bright.any() else features, axis=1
        )

    def match_medians(
        self, scan_scaling: Scaling, values: np.ndarray, medians: np.ndarray
    ) -> Scaling:
        """Adapt this scaling to another scan, so that it has these `medians`.

        `scan_scaling` was estimated for that scan, and `values` are its voxels.
        """
        trial = replace(
            self,
            offset=scan_scaling.offset,
            scale=np.where(self.scale > 0, scan_scaling.scale, 0),
        )
        scan_medians = trial.compute_medians(values)
        gain = np.divide(
            scan_medians,
            medians,
            out=np.ones(len(scan_medians)),
            where=scan_medians * medians > 0,
        )
        return replace(trial, scale=trial.scale * gain[list(self.feature_of)])


@jit
def scale_runs(
    values: TypedArrays,
    runs: np.ndarray,
    strides: tuple[int, int, int],
    offset: float,
    gain: float,
    operation: int,
    out: np.ndarray,
) -> bool:
    """Scale `values` on a `Masker`'s `runs`; return whether all were finite.

    `operation` selects whether `out` gets the feature, its square, or a sum of squares.
    """
    (u1, i2, u2, f4, f8), zero = values, np.uint64(0)
    length, written, has_nonfinite = (
        max(len(u1), len(i2), len(u2), len(f4), len(f8)),
        zero,
        False,
    )
    for n in range(len(runs)):
        z, y, size = np.int64(runs[n, 0]), np.int64(runs[n, 1]), runs[n, 3]
        start = np.uint64(strides[0] + z * strides[1] + y * strides[2]) + runs[n, 2]
        # Whole vectors are faster than a tail; the next run overwrites the excess.
        span = (size + _VECTOR_WIDTH - np.uint64(1)) // _VECTOR_WIDTH * _VECTOR_WIDTH
        span = span if start + span <= length and written + span <= len(out) else size
        for i in range(span if len(u1) else zero):
            value = np.float32(u1[start + i])
            out[written + i] = _scale_value(
                value, offset, gain, operation, out[written + i]
            )
        for i in range(span if len(i2) else zero):
            value = np.float32(i2[start + i])
            out[written + i] = _scale_value(
                value, offset, gain, operation, out[written + i]
            )
        for i in range(span if len(u2) else zero):
            value = np.float32(u2[start + i])
            out[written + i] = _scale_value(
                value, offset, gain, operation, out[written + i]
            )
        for i in range(span if len(f4) else zero):
            has_nonfinite |= (i < size) & (f4[start + i] - f4[start + i] != 0)
            out[written + i] = _scale_value(
                f4[start + i], offset, gain, operation, out[written + i]
            )
        for i in range(span if len(f8) else zero):
            has_nonfinite |= (i < size) & (f8[start + i] - f8[start + i] != 0)
            value = np.float32(f8[start + i])
            out[written + i] = _scale_value(
                value, offset, gain, operation, out[written + i]
            )
        written += size
    return not has_nonfinite


@jit
def _scale_value(
    value: np.float32, offset: float, gain: float, operation: int, total: float
) -> np.float32:
    x, limit = (value - offset) * gain, np.float32(_MAX_FEATURE)
    x = limit if x > limit else x
    x = -limit if x < -limit else x
    return (
        x
        if operation == WRITE_FEATURE
        else x * x
        if operation == _WRITE_SQUARE
        else total + x * x
    )
