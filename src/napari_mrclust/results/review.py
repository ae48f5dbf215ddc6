"""Inspect a result: probe a voxel, rank slices, sample features and compare labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from ..core.display import get_bin_edges
from ..core.errors import InputError
from ..core.grid import as_axis
from ..core.raster import Raster, map_voxels
from ..edits.voxels import parse_voxel
from ..engine.sampling import sample_voxels
from ..engine.tiles import downsample_nearest
from ..model.step import Class
from ..preprocess.sample import sample_mask
from .findings import get_anomaly_overview, score_slice_anomalies
from .result import Result

LOWER_IS_WORSE = ("psnr", "ici", "weighted_ici", "typicality")
_ANOMALY_RANKED_INDICES = ("anomaly", "typicality", "rmse", "mse", "mae", "psnr")
_PEAK_RADIUS_MM = 10.0
"""Radius in mm within which only the highest-scoring slice counts as a peak."""
_NOISE_FRACTION = 0.05
"""Fraction of the maximum voxel count, or anomaly score, below which a slice's score is
treated as noise."""
_MAX_OVERLAP_SAMPLES = 500_000
"""Approximate number of voxels that are sampled to match the classes of two results."""


@dataclass(frozen=True)
class Probe:
    """A voxel's raw and bias-corrected intensities, and its class (`found`)."""

    voxel: tuple[int, ...]
    values: dict[str, float]
    corrected: dict[str, float]
    found: Class | None
    membership: dict[int, float]
    typicality: float | None


def probe(result: Result, voxel: Sequence[int]) -> Probe:
    """Read the intensities, class, memberships and typicality at the (z, y, x) `voxel`.

    Examples
    --------
    >>> info = mr.probe(result, (20, 24, 20))
    >>> info.values["t1"], info.membership, info.typicality
    """
    voxel = parse_voxel(voxel, result.volume.shape)
    region = tuple(slice(i, i + 1) for i in voxel)
    (labelled,) = result.segmentation.iter_boxes(region)
    channels = zip(result.volume.names, labelled.box.channels, strict=True)
    values = {name: channel.item() for name, channel in channels}
    if not labelled.index.item():
        return Probe(voxel, values, values, None, {}, None)
    memberships = labelled.compute_degrees("membership").ravel()
    typicality = labelled.compute_degrees("typicality").ravel()
    return Probe(
        voxel,
        values,
        {name: v.item() for name, v in zip(values, labelled.box.values, strict=True)},
        result.model.classes[labelled.index.item() - 1],
        dict(zip(result.model.labels.tolist(), memberships.tolist(), strict=True)),
        typicality.item(),
    )


def worst_slices(result: Result, index: str = "rmse", axis: int = 0) -> list[int]:
    """Return the slice indices along `axis` in order of review priority.

    A slice's mean score is worst where the signal fades out, so slices are ranked by
    their spatially extended anomalies instead. The peak slice of each anomaly comes
    before its neighbours, and empty slices are omitted.

    Parameters
    ----------
    index
        ``"typicality"`` or ``"anomaly"`` ranks by the amount of anomaly. ``"rmse"``,
        ``"mse"``, ``"mae"`` and ``"psnr"`` rank by the squared error within it. Other
        columns of `Result.slices` rank by their values.

    Examples
    --------
    >>> worst, second, *_ = mr.worst_slices(result, "typicality")
    """
    axis = as_axis(axis)
    if index not in _ANOMALY_RANKED_INDICES or not result.has_sources:
        columns = result.get_slice_columns(axis)
        if index not in columns or index in ("mark", "note"):
            raise InputError(
                f"index must be 'anomaly' or a score in slices(), got {index!r}."
            )
        return rank_slices(columns, index)
    from scipy.ndimage import maximum_filter1d

    weights = np.ones(1)
    if index not in ("typicality", "anomaly"):
        steps = get_anomaly_overview(result).steps
        weights = downsample_nearest(result.raster("residual"), steps, "Scoring") ** 2
    scores = score_slice_anomalies(result, axis, weights)
    radius = round(_PEAK_RADIUS_MM / result.volume.spacing[axis])
    is_peak = scores == maximum_filter1d(scores, 2 * radius + 1)
    order = np.lexsort(
        (-scores, ~(is_peak & (scores > _NOISE_FRACTION * scores.max())))
    )
    return order[result.fidelity().get_columns(axis)["voxels"][order] > 0].tolist()


def rank_slices(columns: dict[str, np.ndarray], index: str) -> list[int]:
    """Sort slice indices by the column `index`, worst first and nearly empty last."""
    voxels = columns["voxels"]
    sort_key = columns[index] * (1 if index in LOWER_IS_WORSE else -1)
    order = np.lexsort((sort_key, voxels < _NOISE_FRACTION * voxels.max()))
    return order[voxels[order] > 0].tolist()


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """A sample of a result's voxels, for plotting.

    Attributes
    ----------
    values
        (channel, voxel), in input units with any bias divided out.
    rows
        Each voxel's row in the class table.
    """

    values: np.ndarray
    rows: np.ndarray

    def histogram(
        self, channels: Sequence[int], bins: int
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return counts and bin edges for one or two `channels`, excluding outliers."""
        edges = [get_bin_edges(v, bins) for v in self.values[list(channels)]]
        return np.histogramdd(self.values[list(channels)].T, edges)[0], edges

    def ellipse(
        self, row: int, channels: Sequence[int], deviations: float = 2.0
    ) -> np.ndarray:
        """Return (2, n) points on the covariance ellipse of the class in `row`.

        n is 0 if the class has fewer than 3 sampled voxels.
        """
        values = self.values[list(channels)][:, self.rows == row]
        if values.shape[1] < 3:
            return np.empty((2, 0))
        # Clip outliers, which would dominate the covariance.
        values = values.clip(
            *np.quantile(values, [0.002, 0.998], axis=1, keepdims=True)
        )
        variances, axes = np.linalg.eigh(np.cov(values))
        angles = np.linspace(0, 2 * np.pi, 49)
        circle = np.sqrt(variances.clip(min=0))[:, None] * [
            np.cos(angles),
            np.sin(angles),
        ]
        return values.mean(axis=1, keepdims=True) + deviations * axes @ circle


def feature_space(result: Result) -> FeatureSpace:
    """Sample the masked voxels with their classes.

    Examples
    --------
    >>> sample = mr.feature_space(result)
    >>> counts, edges = sample.histogram([0, 1], bins=64)  # t1 against t2
    """
    segmentation = result.segmentation
    voxels = sample_mask(
        result.volume,
        segmentation.edited_scan.mask,
        result.model.seed,
        extras=[result.raster("labels")],
    )
    values = np.array(segmentation.scan.correct_bias(voxels), float)[:, 0]
    rows = segmentation.get_class_index(voxels.get_extras(1)[0][0]).astype(int) - 1
    return FeatureSpace(values, rows)


def disagreement(first: Result, second: Result) -> Raster:
    """Return a lazy (z, y, x) map that is 1 where `first` and `second` differ in class.

    Classes are matched by overlap, whatever their labels. If one result has more
    classes, each of them is matched to the class that it overlaps most.

    Examples
    --------
    >>> other = mr.cluster(volume, "fcm", mask="brain.nii.gz")
    >>> differing_voxels = np.count_nonzero(mr.disagreement(result, other))
    """
    from scipy.optimize import linear_sum_assignment

    if not first.volume.grid.matches(second.volume.grid):
        raise InputError(
            "The two runs are on different grids, so they cannot be compared."
        )
    fine, coarse = sorted((first, second), key=lambda r: -len(r.model.classes))
    maps = fine.raster("labels"), coarse.raster("labels")
    stride = max(prod(maps[0].shape) // _MAX_OVERLAP_SAMPLES, 1)
    pairs = zip((fine, coarse), sample_voxels(maps, stride, 0).values, strict=True)
    counts = np.zeros((len(fine.model.classes) + 1, len(coarse.model.classes) + 1))
    np.add.at(counts, tuple(r.segmentation.get_class_index(v[0]) for r, v in pairs), 1)
    counts = counts[1:, 1:]
    same_count = len(counts) == counts.shape[1]
    matches = linear_sum_assignment(-counts)[1] if same_count else counts.argmax(axis=1)
    table = np.zeros(int(fine.model.labels[-1]) + 1, coarse.model.labels.dtype)
    table[fine.model.labels] = coarse.model.labels[matches]
    return map_voxels(partial(_compare_labels, table), np.uint8, *maps)


def _compare_labels(
    table: np.ndarray, fine: np.ndarray, coarse: np.ndarray
) -> np.ndarray:
    """Return 1 where `fine`, mapped through the lookup `table`, is not `coarse`."""
    return (table.take(fine) != coarse).view(np.uint8)
