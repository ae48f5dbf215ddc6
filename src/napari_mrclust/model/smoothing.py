"""A Potts Markov random field over the six neighbours, solved by mean field.

All voxels are updated at once, a fixed number of times. So a voxel depends only
on those within that many steps, and any region can be computed on its own.
"""

from collections.abc import Sequence

import numpy as np

from ..algorithms.degrees import softmax
from ..core.jit import jit
from ..engine.masker import Masker

_VECTOR_LENGTH = 8
"""The float32 values in one SIMD register."""


def smooth_energies(
    energies: np.ndarray,
    masker: Masker,
    spacing: Sequence[float],
    strength: float,
    sweeps: int = 2,
) -> np.ndarray:
    """Add the Potts term to the (class, voxel) `energies` of the masked voxels. The
    closest neighbours have the weight `strength`, and others less in proportion to
    their `spacing`. Voxels outside the mask contribute nothing.
    """
    weights = np.array([strength * min(spacing) / s for s in spacing], np.float32)
    height, width = (n + 1 for n in masker.shape[1:])
    dense = np.zeros(
        (masker.shape[0] + 2) * height * width + _VECTOR_LENGTH, np.float32
    )
    energies = total = np.ascontiguousarray(energies, np.float32)
    for _ in range(sweeps):
        total = softmax(total)
        _run_sweep(energies, total, masker.row_runs, dense, height, width, weights)
    return total


@jit
def _run_sweep(
    energies: np.ndarray,
    responsibilities: np.ndarray,
    lines: np.ndarray,
    dense: np.ndarray,
    height: int,
    width: int,
    weights: np.ndarray,
) -> None:
    """Overwrite `responsibilities` with `energies` minus the neighbours' weighted sum.
    `dense` is a work buffer for the box, with a zero margin that adjacent rows share.
    """
    plane, row, one = np.uint64(height * width), np.uint64(width), np.uint64(1)
    pz, py, px, vector = weights[0], weights[1], weights[2], np.uint64(_VECTOR_LENGTH)
    starts = (lines[:, 0] + one) * plane + lines[:, 1] * row + lines[:, 2]
    for k in range(len(energies)):
        offset = np.uint64(0)
        for n in range(len(lines)):
            start, size = starts[n], lines[n, 3]
            for i in range(size):
                dense[start + i] = responsibilities[k, offset + i]
            offset += size
        offset = np.uint64(0)
        for n in range(len(lines)):
            start, size = starts[n], lines[n, 3]
            # Whole vectors are faster than a tail; the next line covers the excess.
            padded = (size + vector - one) // vector * vector
            for i in range(min(padded, np.uint64(energies.shape[1]) - offset)):
                index = start + i
                total = energies[k, offset + i] - px * (
                    dense[index - one] + dense[index + one]
                )
                total -= py * (dense[index - row] + dense[index + row])
                total -= pz * (dense[index - plane] + dense[index + plane])
                responsibilities[k, offset + i] = total
            offset += size
