"""The values that a result computes on first use and keeps while its labels stay."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..metrics.components import Components
from ..metrics.scores import ScoreCache

type IntensityTables = dict[str, np.ndarray]
"""The (class, statistic) table of each measured image, by image name."""

type Columns = dict[str, Any]
"""The columns of a table by name, each a list or a one-dimensional array."""


@dataclass(frozen=True, eq=False)
class AnomalyOverview:
    """A subsampled anomaly map."""

    steps: tuple[int, ...]
    """The (z, y, x) subsampling factors."""
    values: np.ndarray
    window: tuple[int, ...]
    """The (z, y, x) size of the mean filter, in subsampled voxels."""
    local_mean: np.ndarray
    """`values` after the mean filter."""


@dataclass(eq=False)
class ResultCache(ScoreCache):
    """Values that depend on the labels, but not on class names, colours or marks.

    An edit that changes no label shares the cache of the result that it was applied
    to. Any other edit starts with an empty one.
    """

    labels: np.ndarray | None = None
    """The whole label map, if a pass computed it and it fits in memory."""
    channel_intensities: np.ndarray | None = None
    """(channel, class, statistic)."""
    saved_intensities: IntensityTables = field(default_factory=dict)
    """The tables of the additional images that a saved directory had measured."""
    components: dict[tuple[int, ...] | None, Components] = field(default_factory=dict)
    """Connected components by the labels that form them; None for each class alone."""
    border_areas: np.ndarray | None = None
    """(class, class): the area of the common border in mm²."""
    structure_voxel_counts: np.ndarray | None = None
    lesion_columns: Columns | None = None
    anomaly_overview: AnomalyOverview | None = None
