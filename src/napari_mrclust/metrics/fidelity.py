"""Fidelity indices: the error of the quantized image (Santos et al.)."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from .slice_sums import Tally, get_axis_rows

if TYPE_CHECKING:
    import pandas as pd

INDICES = ("me", "mae", "mse", "rmse", "psnr")


@dataclass(frozen=True)
class Fidelity:
    """Indices of e, the Euclidean distance over channels from a voxel to its centre.

    Attributes
    ----------
    me, mae, mse, rmse
        The largest e, the mean e, the mean of e squared, and its root.
    psnr
        ``20 log10(peak / rmse)`` in dB.
    peak
        The value taken as the top of the range.
    """

    me: float
    mae: float
    mse: float
    rmse: float
    psnr: float
    peak: float
    _tally: Tally = field(repr=False, compare=False)

    @classmethod
    def from_tally(cls, tally: Tally, peak: float) -> Fidelity:
        """Compute the indices from the errors in `tally`, with `peak` for PSNR."""
        errors = get_axis_rows(tally.errors, tally.shape, 0)
        overall = np.array([[*errors[:, :2].sum(axis=0), errors[:, 2].max()]])
        indices = _compute_indices(overall, tally.voxels.sum(keepdims=True), peak)
        return cls(
            **{k: float(v[0]) for k, v in indices.items()}, peak=peak, _tally=tally
        )

    def get_columns(self, axis: int = 0) -> dict[str, np.ndarray]:
        """Return the voxel count and indices per slice along `axis`; NaN if empty."""
        tally = self._tally
        voxels = get_axis_rows(tally.counts, tally.shape, axis).sum(axis=1)
        errors = get_axis_rows(tally.errors, tally.shape, axis)
        return {"voxels": voxels, **_compute_indices(errors, voxels, self.peak)}

    def along(self, axis: int) -> pd.DataFrame:
        """Return a table with one row per slice along `axis`."""
        return make_slice_table(self.get_columns(axis))

    @property
    def per_slice(self) -> pd.DataFrame:
        """The table along the first axis, which is axial for a file."""
        return self.along(0)


def make_slice_table(columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return the per-slice `columns` as a table indexed by slice."""
    import pandas as pd

    return pd.DataFrame(columns).rename_axis("slice")


def _compute_indices(
    errors: np.ndarray, voxels: np.ndarray, peak: float
) -> dict[str, np.ndarray]:
    """Compute `INDICES` from `errors`, rows of (sum, sum of squares, maximum)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        mse = errors[:, 1] / voxels
        return {
            "me": np.where(voxels > 0, errors[:, 2], np.nan),
            "mae": errors[:, 0] / voxels,
            "mse": mse,
            "rmse": np.sqrt(mse),
            "psnr": 20 * np.log10(peak / np.sqrt(mse)),
        }
