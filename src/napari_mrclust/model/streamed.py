"""Find nearest centres directly from the channels, without storing a box's features.

The features do not fit the CPU cache, and writing and reading them costs as much as the
arithmetic. numba's cache does not detect edits to the two kernels called here.
"""

import numpy as np

from ..algorithms.distances import write_nearest_centers
from ..core.jit import TypedArrays, jit
from ..preprocess.scaling import WRITE_FEATURE, scale_runs
from ..preprocess.scan import Box

_MAX_CHANNELS = 4
"""numba compiles once per tuple length, so the channels are padded to this count."""
_BATCH_VOXELS = 2**15
"""Voxels whose features are held at a time, so that they stay in the CPU cache."""


def can_stream(box: Box) -> bool:
    """Test whether `find_nearest_centers` supports `box` and is the faster path."""
    scan = box.scan
    return not (scan.bias or box.has_features or len(scan.scaling.used) > _MAX_CHANNELS)


def find_nearest_centers(box: Box, centers: np.ndarray) -> np.ndarray:
    """``nearest(box.features, centers)[0]``."""
    scaling, index = box.scan.scaling, np.empty(box.count, np.uint8)
    channels = [box.masker.get_typed_memory(box.channels[c]) for c in scaling.used]
    channels += channels[:1] * (_MAX_CHANNELS - len(channels))
    _write_nearest_centers(
        tuple(channels),
        np.array([scaling.get_offset_and_gain(c) for c in scaling.used]),
        box.masker.runs,
        box.masker.run_shape[2],
        centers.astype(np.float32, order="C"),
        index,
    )
    return index


@jit
def _write_nearest_centers(
    channels: tuple[tuple[TypedArrays, tuple[int, int, int]], ...],
    scales: np.ndarray,
    lines: np.ndarray,
    width: int,
    centers: np.ndarray,
    index: np.ndarray,
) -> None:
    capacity = (
        min(_BATCH_VOXELS + width, len(index)) // 16 * 16 + 16
    )  # rows of whole vectors
    first = done = size = 0
    x, best = (
        np.empty((len(scales), capacity), np.float32),
        np.empty(capacity, np.float32),
    )
    for n in range(len(lines)):
        size += int(np.int64(lines[n, 3]))
        if size >= _BATCH_VOXELS or n == len(lines) - 1:
            for f in range(len(scales)):
                (values, steps), batch_lines = channels[f], lines[first : n + 1]
                offset, gain = scales[f, 0], scales[f, 1]
                scale_runs(
                    values,
                    batch_lines,
                    steps,
                    offset,
                    gain,
                    np.int64(WRITE_FEATURE),
                    x[f],
                )
            write_nearest_centers(x, centers, index[done : done + size], best)
            first, done, size = n + 1, done + size, 0
