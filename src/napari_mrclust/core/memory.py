"""The memory budget, from which buffer, tile and cache sizes are derived.

The budget does not depend on the machine. Tile shapes set the order of floating-point
sums, so a fixed budget gives the same scores everywhere. Sample sizes are not derived
from it, because they determine labels.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike

MEMORY_BUDGET_BYTES = 512 * 2**20
"""Maximum bytes of one allocation, such as a chunk that can only be decoded whole."""
MAX_IN_MEMORY_INPUT_BYTES = MEMORY_BUDGET_BYTES // 4
"""Maximum bytes of one decompressed file, or of all resampled channels, in memory."""
MAX_IN_MEMORY_MAP_BYTES = MEMORY_BUDGET_BYTES * 5 // 32
"""Maximum bytes of one computed map in memory; a float32 map of 256 ** 3 fits."""
BUFFER_BYTES = MEMORY_BUDGET_BYTES // 16
"""Maximum bytes that one read, memory mapping or spill list holds at a time."""
BUFFER_VOXELS = BUFFER_BYTES // 4
"""`BUFFER_BYTES` in float32 voxels."""
TILE_BYTES = MEMORY_BUDGET_BYTES // 128
"""Bytes of one channel in one task: enough to amortize dask's overhead per task, and
few enough to bound peak memory and the latency of cancellation."""
TILE_VOXELS = TILE_BYTES // 4
"""`TILE_BYTES` in float32 voxels."""


def fits_in_memory(shape: Sequence[int], dtype: DTypeLike) -> bool:
    """Return whether such a map has at most `MAX_IN_MEMORY_MAP_BYTES`."""
    return prod(shape) * np.dtype(dtype).itemsize <= MAX_IN_MEMORY_MAP_BYTES
