"""Estimate the scaling that maps each channel's intensities from 0 to about 1."""

from collections.abc import Iterable, Sequence
from math import ceil

import numpy as np

from ...core.errors import InputError
from ...core.volume import quote_names
from ..pipeline import SCALE, PipelineState, Stage
from ..scaling import Scaling, ScalingKind

_TOP_QUANTILE = 0.995
_SAMPLE_SIZE = 50_000
"""Maximum number of voxels from which quantiles are computed."""
_MAX_RINGING_FRACTION = 0.05
"""Values below minus this fraction of the top are a shift, not ringing."""
_MAX_SCALE = 1e36
"""Maximum scale in input units: it and its inverse must both fit in float32."""


class Normalization(Stage, kind="scale"):
    """Sets the scaling that is estimated from the scan itself."""

    order = SCALE

    mode: ScalingKind = "channel"

    def run(self, state: PipelineState) -> None:
        inside = state.mask_sample.get_inside_values()
        surroundings = state.volume_sample.channels if inside.min() < 0 else None
        scaling, names = (
            estimate_scaling(inside, self.mode, surroundings),
            state.scan.volume.names,
        )
        state.update_scan(scaling=scaling)
        if unused_names := [
            name for c, name in enumerate(names) if c not in scaling.used
        ]:
            state.update_scan(
                "Not used, being constant or a copy of another channel: "
                f"{quote_names(unused_names)}."
            )


def estimate_scaling(
    values: np.ndarray,
    mode: ScalingKind = "channel",
    surroundings: Sequence[np.ndarray] | None = None,
) -> Scaling:
    """Scale by the 99.5th percentile, keeping zero at zero.

    Parameters
    ----------
    values
        Finite voxels inside the mask, (channel, voxel).
    surroundings
        Voxels of the whole scan. Where values were shifted below zero, as by
        z-scoring, its darkest show where zero was.
    """
    ranges = _estimate_ranges(values, values if surroundings is None else surroundings)
    offset, scale = ranges[:, 0], ranges[:, 1] - ranges[:, 0]
    if not scale.any():
        raise InputError(
            "The mask holds only 1 distinct value, so there is nothing to cluster."
        )
    for size in scale[scale != 0].tolist():
        if not 1 / _MAX_SCALE < size < _MAX_SCALE:
            raise InputError(
                f"A channel's values span {size:.1g}, and only {1 / _MAX_SCALE:g} to "
                f"{_MAX_SCALE:g} is supported; rescale it."
            )
    if mode == "shared":
        scale = np.where(scale > 0, scale.max(), 0)
    used: list[int] = []
    feature_of = [0] * len(values)

    def scale_channel(c: int) -> np.ndarray:
        return (values[c] - offset[c]) / scale[c]

    sample_means = values[:, :: values.shape[1] // 64 + 1].mean(axis=1, dtype=float)
    means = ((sample_means - offset) / np.where(scale, scale, 1)).tolist()
    for c in scale.nonzero()[0].tolist():
        duplicates = (
            f
            for f, other in enumerate(used)
            if abs(means[c] - means[other]) < 1e-5
            and np.abs(scale_channel(c) - scale_channel(other)).max() < 1e-5
        )
        feature_of[c] = next(duplicates, len(used))
        if feature_of[c] == len(used):
            used.append(c)
    return Scaling(
        mode=mode,
        offset=offset,
        scale=scale,
        used=tuple(used),
        feature_of=tuple(feature_of),
    )


def _subsample_voxels(values: np.ndarray) -> np.ndarray:
    return values[..., :: values.shape[-1] // _SAMPLE_SIZE + 1]


def _estimate_ranges(
    values: np.ndarray, surroundings: Iterable[np.ndarray]
) -> np.ndarray:
    """Return (channel, 2): the input values that become 0 and 1."""
    sorted_sample = np.sort(_subsample_voxels(values))
    extremes = sorted_sample[:, 0], sorted_sample[:, -1]
    if sorted_sample.shape != values.shape:
        extremes = values.min(axis=1), values.max(axis=1)
    rows = zip(
        values,
        sorted_sample,
        surroundings,
        extremes[0].tolist(),
        extremes[1].tolist(),
        strict=True,
    )
    return np.array([_estimate_channel_range(*row) for row in rows])


def _estimate_channel_range(
    values: np.ndarray,
    sorted_sample: np.ndarray,
    surroundings: np.ndarray,
    minimum: float,
    maximum: float,
) -> tuple[float, float]:
    """Return the `values` that become 0 and 1; equal for a constant channel."""
    if minimum == maximum:
        return minimum, maximum
    # Zeros are padding, and however many there are they must not set the top.
    if minimum <= 0:
        zero = sorted_sample.dtype.type(0)
        below, above = (
            sorted_sample.searchsorted(zero),
            sorted_sample.searchsorted(zero, "right"),
        )
        sorted_sample = (
            np.delete(sorted_sample, slice(below, above))
            if below
            else sorted_sample[above:]
        )
        sorted_sample = (
            sorted_sample if len(sorted_sample) else np.sort(values[values != 0])
        )
    tail_count = (
        ceil((1 - _TOP_QUANTILE) * (len(sorted_sample) - 1))
        if len(sorted_sample) > 20
        else 0
    )
    low, top = float(sorted_sample[tail_count]), float(sorted_sample[-1 - tail_count])
    if low >= -_MAX_RINGING_FRACTION * top:
        return 0.0, top
    if low == top:
        return minimum, maximum
    surroundings = _subsample_voxels(surroundings)
    darkest = float(
        np.quantile(np.append(surroundings[np.isfinite(surroundings)], low), 0.001)
    )
    return min(low, max(darkest, low - 3 * (top - low))), top
