"""List what a reviewer should inspect: lesions, connected components and anomalies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from ..edits.verdicts import (
    FindingKind,
    Verdict,
    get_finding_labels,
    get_latest_verdicts,
    parse_finding_kind,
)
from ..engine.tiles import downsample_nearest
from ..metrics.components import find_components
from ..model.anomaly import ANOMALY_THRESHOLD
from ..preprocess.stages.masking import get_downsampling_steps
from .cache import AnomalyOverview

if TYPE_CHECKING:
    from .result import Result

DEFAULT_MAX_FINDINGS = 200
"""Default maximum number of findings in a list, not counting rejected ones."""
_MAX_OVERVIEW_VOXELS = 128**3
"""Maximum number of voxels of the subsampled anomaly map."""
_WINDOW_MM = 13.0
"""Width in mm of the mean filter on the anomaly map. It suppresses vessels and
misregistered borders, which are thinner, and keeps tumours."""
_SLICE_SCORE_EXPONENT = 6
"""Exponent of the filtered anomaly in a slice's score, so that a small region with high
values outweighs a large one with low values."""


@dataclass(frozen=True)
class Finding:
    """A lesion, a connected component of a class, or an anomaly.

    Attributes
    ----------
    voxel
        A (z, y, x) index inside it.
    name, label
        Of the class at `voxel`; "Anomaly" and 0 for an anomaly.
    ml
        The volume in mL.
    score
        For an anomaly, the value of the anomaly map at `voxel`; otherwise NaN.
    verdict
        ``"accepted"``, ``"rejected"`` or None.
    """

    voxel: tuple[int, ...]
    name: str
    label: int
    ml: float
    score: float = np.nan
    verdict: str | None = None
    note: str = ""


def list_findings(
    result: Result,
    of: str | int | Sequence[int] = "lesions",
    most: int = DEFAULT_MAX_FINDINGS,
) -> list[Finding]:
    """Return the rows of `Result.findings`, which documents `of` and `most`."""
    return _collect_findings(result, parse_finding_kind(result.model, of), most)


def count_verdicts(result: Result) -> dict[str, int]:
    """Count the findings of all kinds whose latest verdict is accepted or rejected."""
    kinds = {step.of for step in result.model.steps if isinstance(step, Verdict)}
    verdicts = [
        finding.verdict
        for kind in kinds
        for finding in _collect_findings(result, kind, None)
    ]
    return {status: verdicts.count(status) for status in ("accepted", "rejected")}


def get_anomaly_overview(result: Result) -> AnomalyOverview:
    """Return the subsampled and mean-filtered anomaly map, computed on first use."""
    from scipy import ndimage

    if result.cache.anomaly_overview is None:
        steps = get_downsampling_steps(result.volume, _MAX_OVERVIEW_VOXELS)
        values = downsample_nearest(
            result.raster("anomaly"), steps, "Finding anomalies"
        )
        spacing = np.multiply(steps, result.volume.spacing)
        # Narrow the window in a small field of view, such as that of a mouse.
        width_mm = min(_WINDOW_MM, (spacing * values.shape).max() / 12)
        window = tuple(2 * int(width_mm / mm / 2) + 1 for mm in spacing)
        local_mean = ndimage.uniform_filter(values, window, mode="nearest").clip(min=0)
        result.cache.anomaly_overview = AnomalyOverview(
            steps, values, window, local_mean
        )
    return result.cache.anomaly_overview


def score_slice_anomalies(result: Result, axis: int, weights: np.ndarray) -> np.ndarray:
    """Sum the filtered anomaly times `weights` in each slice along `axis`.

    `weights` broadcasts to the shape of the anomaly overview.
    """
    weighted = (
        get_anomaly_overview(result).local_mean ** _SLICE_SCORE_EXPONENT * weights
    )
    sums = weighted.sum(axis=tuple(a for a in range(3) if a != axis), dtype=float)
    indices = np.arange(result.volume.shape[axis])
    return np.interp(indices, _get_sampled_slices(result, axis), sums)


def _collect_findings(
    result: Result, kind: FindingKind, max_count: int | None
) -> list[Finding]:
    """Return the first `max_count` findings; with None, at least all judged ones."""
    verdicts = [step for _, step in get_latest_verdicts(result.segmentation, kind)]
    # A verdict with a volume erased its finding, which the labels no longer contain.
    erasing = [step for step in verdicts if step.ml]
    annotating = [step for step in verdicts if not step.ml]
    voxels = [step.voxel for step in annotating]
    names = {c.label: c.name for table in result.model.tables for c in table}
    if kind == "anomalies":
        findings, rows = _find_anomalies(result, voxels, max_count)
    else:
        labels = get_finding_labels(result, kind)
        findings, rows = _find_label_components(result, labels, voxels, max_count)
    for row, step in zip(rows, annotating, strict=True):
        if row >= 0:
            findings[row] = replace(findings[row], verdict=step.status, note=step.note)
    findings += [
        Finding(s.voxel, names[s.label], s.label, s.ml, verdict=s.status, note=s.note)
        for s in erasing
    ]
    if kind != "anomalies":
        findings.sort(key=lambda finding: (-finding.ml, finding.voxel))
    return findings


def _find_label_components(
    result: Result,
    labels: Sequence[int],
    query_voxels: Sequence[tuple[int, ...]],
    max_count: int | None,
) -> tuple[list[Finding], list[int]]:
    """Return the components of `labels`, and the row that contains each query voxel.

    The row is -1 for a voxel in no listed component. If `max_count` is None, only the
    components that contain a query voxel are listed.
    """
    label_map, grid = result.raster("labels"), result.volume.grid
    components = find_components(label_map, grid, labels)
    if max_count is None:
        components = components.take(
            np.setdiff1d(components.find_containing(query_voxels), -1)
        )
    else:
        components = components.take(slice(max_count))
    names = {c.label: c.name for c in result.model.classes}
    findings = []
    for voxel, voxel_count in zip(
        components.interior_voxel.tolist(), components.voxels.tolist(), strict=True
    ):
        label = label_map[tuple(slice(i, i + 1) for i in voxel)].item()
        ml = voxel_count * grid.voxel_ml
        findings.append(Finding(tuple(voxel), names[label], label, ml))
    return findings, components.find_containing(query_voxels).tolist()


def _find_anomalies(
    result: Result, query_voxels: Sequence[tuple[int, ...]], max_count: int | None
) -> tuple[list[Finding], list[int]]:
    """Return the strongest anomalies, and the row that contains each query voxel.

    The row is -1 for a voxel in no listed anomaly.
    """
    overview = get_anomaly_overview(result)
    ranks, peaks = _segment_anomalies(overview, max_count)
    voxels = np.column_stack(
        [_get_sampled_slices(result, axis)[peaks[axis]] for axis in range(3)]
    )
    voxel_counts = np.bincount(ranks.ravel())[1:] * prod(overview.steps)
    volumes_ml = voxel_counts * result.volume.grid.voxel_ml
    scores = overview.values[peaks]
    findings = [
        Finding(tuple(voxel), "Anomaly", 0, ml, score)
        for voxel, ml, score in zip(
            voxels.tolist(), volumes_ml.tolist(), scores.tolist(), strict=True
        )
    ]
    last_index = np.subtract(ranks.shape, 1)
    rows = [
        ranks[tuple(np.minimum(np.floor_divide(voxel, overview.steps), last_index))] - 1
        for voxel in query_voxels
    ]
    return findings, rows


def _segment_anomalies(
    overview: AnomalyOverview, max_count: int | None
) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """Split the overview into regions, and keep the `max_count` strongest.

    Return a map of each region's rank from 1, and the (z, y, x) overview indices of
    the regions' maxima in rank order.
    """
    from scipy import ndimage
    from skimage.segmentation import watershed

    is_anomalous = overview.values >= ANOMALY_THRESHOLD
    strength = overview.values * overview.local_mean
    # Vessels connect distant anomalies, so each local maximum gets its own basin.
    footprint = [3 * size for size in overview.window]
    is_maximum = strength == ndimage.maximum_filter(strength, footprint)
    markers, basin_count = ndimage.label(is_maximum & is_anomalous)
    basins = watershed(-strength, markers, mask=is_anomalous)
    unseeded, unseeded_count = ndimage.label(is_anomalous & (basins == 0))
    regions = np.where(unseeded, unseeded + basin_count, basins)
    region_count = basin_count + unseeded_count
    flat_indices = np.flatnonzero(regions)
    region_ids, strengths = regions.take(flat_indices) - 1, strength.take(flat_indices)
    totals = np.bincount(region_ids, strengths**3, region_count)
    order = np.argsort(-totals, kind="stable")[:max_count]
    ranks = np.zeros(region_count + 1, np.int32)
    ranks[order + 1] = np.arange(1, len(order) + 1)
    # In ascending order, the last assignment to each region is its maximum.
    ascending = np.argsort(strengths, kind="stable")
    peak_indices = np.zeros(region_count, np.intp)
    peak_indices[region_ids[ascending]] = flat_indices[ascending]
    return ranks[regions], np.unravel_index(peak_indices[order], regions.shape)


def _get_sampled_slices(result: Result, axis: int) -> np.ndarray:
    """Return the volume's slice index of each anomaly overview slice along `axis`."""
    step, length = get_anomaly_overview(result).steps[axis], result.volume.shape[axis]
    return np.arange(min(step // 2, length - 1), length, step)
