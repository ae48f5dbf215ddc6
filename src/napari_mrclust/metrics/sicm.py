"""The shared-intimacy cluster measure, SICM (Sreedhar Kumar et al.)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..model.segmentation import Segmentation
from .fidelity import make_slice_table
from .slice_sums import MaskedVoxels, Tally, count_close_values, get_axis_rows

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_SICM_THRESHOLD = 15.0
"""Default maximum distance from the class mean, in grey levels out of 255."""


@dataclass(frozen=True, eq=False)
class SICM:
    """The percentage of values that lie within a threshold of their class mean.

    Attributes
    ----------
    threshold
        In grey levels, where a channel's scale is 255.
    close
        (slice, class): the count of values within the threshold, averaged over
        channels.
    """

    threshold: float
    labels: np.ndarray = field(repr=False)
    close: np.ndarray = field(repr=False)
    tally: Tally = field(repr=False)

    @classmethod
    def from_counts(
        cls,
        segmentation: Segmentation,
        tally: Tally,
        threshold: float,
        counts: np.ndarray,
    ) -> SICM:
        """Build from `counts`, the summed output of `make_close_counter`."""
        return cls(
            threshold,
            segmentation.model.labels,
            counts / len(segmentation.scan.scaling.used),
            tally,
        )

    @property
    def ici(self) -> float:
        """Intra-cluster intimacy in percent: the mean over classes."""
        return float(_mean_over_classes(self.intimacy[None])[0])

    @property
    def icc(self) -> float:
        """Intra-cluster contrast in percent: ``100 - ici``."""
        return 100 - self.ici

    @property
    def weighted_ici(self) -> float:
        """Intimacy with each class weighted by its size."""
        return float(_to_percent(self.close.sum(), self.tally.counts.sum()))

    @property
    def intimacy(self) -> np.ndarray:
        """The intimacy of each class in percent; NaN for an empty class."""
        return _to_percent(self.close.sum(axis=0), self.tally.counts.sum(axis=0))

    @property
    def per_class(self) -> pd.DataFrame:
        """A table of each class's label, voxels, intimacy and contrast."""
        import pandas as pd

        columns = {"label": self.labels, "voxels": self.tally.voxels}
        return pd.DataFrame(
            {**columns, "ici": self.intimacy, "icc": 100 - self.intimacy}
        )

    def get_columns(self, axis: int = 0) -> dict[str, np.ndarray]:
        """Return the scores per slice along `axis`, over its classes; NaN if empty."""
        close = get_axis_rows(self.close, self.tally.shape, axis)
        counts = get_axis_rows(self.tally.counts, self.tally.shape, axis)
        ici = _mean_over_classes(_to_percent(close, counts))
        weighted = _to_percent(close.sum(axis=1), counts.sum(axis=1))
        return {"ici": ici, "icc": 100 - ici, "weighted_ici": weighted}

    def along(self, axis: int) -> pd.DataFrame:
        """Return a table with one row per slice along `axis`."""
        return make_slice_table(self.get_columns(axis))

    @property
    def per_slice(self) -> pd.DataFrame:
        """The table along the first axis, which is axial for a file."""
        return self.along(0)

    def __repr__(self) -> str:
        return f"SICM(ici={self.ici:.2f}, icc={self.icc:.2f})"


def make_close_counter(
    segmentation: Segmentation, tally: Tally, threshold: float, blocks: bool
) -> Callable[[MaskedVoxels], np.ndarray]:
    """Return a function that counts values within `threshold` of their class mean.

    The means come from `tally`; with `blocks`, each position in a block has its own.
    """
    scaling = segmentation.scan.scaling
    sums = tally.sums if blocks else tally.sums.sum(axis=1, keepdims=True)
    means = sums[..., :-1] / np.maximum(sums[..., -1:], 1)
    # A negative tolerance excludes constant and duplicate channels, which were not
    # clustered.
    tolerances = np.full(len(scaling.scale), -1.0)
    used_channels = list(scaling.used)
    tolerances[used_channels] = threshold / 255 * scaling.scale[used_channels]
    return partial(count_close_values, means, tolerances)


def _to_percent(count: np.ndarray, segmentation: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return 100 * count / segmentation


def _mean_over_classes(scores: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=1) / np.isfinite(scores).sum(axis=1)
