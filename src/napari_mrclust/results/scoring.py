"""Compute the scores and per-slice tables of a result, and cache them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..core.errors import InputError
from ..core.grid import as_axis
from ..core.memory import fits_in_memory
from ..core.volume import make_unique_names
from ..metrics.fidelity import Fidelity
from ..metrics.scores import SicmKey, compute_scores, get_sicm_key, is_out_of_core
from ..metrics.sicm import SICM
from ..metrics.slice_sums import (
    BoxLocation,
    Reducer,
    Tally,
    get_axis_rows,
    get_box_labels,
)
from ..model.tissue_rule import TissueRule
from ..preprocess.sample import SINGLE_VOXEL
from ..preprocess.scan import Quality
from .cache import Columns

if TYPE_CHECKING:
    from .result import Result


def get_quality(result: Result) -> Quality:
    """Combine the quality scores of the preprocessing estimates and the tissue rule."""
    qualities = [
        estimate.assess_quality() for estimate in result.segmentation.scan.estimates
    ]
    if isinstance(rule := result.model.fit.rule, TissueRule):
        qualities.append(rule.quality())
    return sum(qualities, Quality())


def get_tally(result: Result) -> Tally:
    """Return the per-slice voxel counts and error sums, computing them on first use."""
    _ensure_scores(result)
    assert result.cache.tally is not None
    return result.cache.tally


def get_typicality_sums(result: Result) -> np.ndarray:
    """Return the sum of typicality in each slice along z, then y, then x."""
    _ensure_scores(result, typicality=True)
    assert result.cache.typicality_sums is not None
    return result.cache.typicality_sums


def get_sicm(result: Result, threshold: float, on: str | None) -> SICM:
    """Return the SICM scores; see `Result.sicm` for `threshold` and `on`."""
    key = _parse_sicm_key(result, threshold, on)
    _ensure_scores(result, sicm_keys=[key])
    return result.cache.sicms[key]


def get_fidelity(result: Result, peak: float | None) -> Fidelity:
    """Return the quantization errors; see `Result.fidelity` for `peak`."""
    tally = get_tally(result)
    if peak is None:
        channels = result.volume.unaligned.channels.values()
        peak = 255.0 if all(c.dtype == np.uint8 for c in channels) else tally.peak
    return Fidelity.from_tally(tally, peak)


def get_mean_typicality(result: Result, axis: int) -> np.ndarray:
    """Return the mean typicality of each slice along `axis`; NaN for an empty one."""
    sums = get_typicality_sums(result)
    with np.errstate(invalid="ignore"):
        means = sums / get_tally(result).counts.sum(axis=1)
    return get_axis_rows(means, result.volume.shape, axis)


def get_class_columns(result: Result) -> Columns:
    """Return the columns of `Result.classes`."""
    classes, tally = result.model.classes, get_tally(result)
    centers = result.segmentation.centers
    if result.history.verb.function == "apply":  # the model's are from another scan
        sums = tally.sums.sum(axis=1)
        with np.errstate(invalid="ignore"):
            centers = sums[:, :-1] / sums[:, -1:]
    center_columns = zip(result.volume.names, centers.T, strict=True)
    return {
        "label": [c.label for c in classes],
        "name": [c.name for c in classes],
        "colour": [c.color for c in classes],
        "voxels": tally.voxels,
        "mL": tally.voxels * result.volume.grid.voxel_ml,
        **{f"centre {name}": column for name, column in center_columns},
    }


def get_area_columns(result: Result, axis: int) -> dict[str, np.ndarray]:
    """Return, by class name, the area in mm² of the class in each slice on `axis`."""
    axis, grid = as_axis(axis), result.volume.grid
    counts = get_axis_rows(get_tally(result).counts, grid.shape, axis)
    pixel_edges = np.delete(grid.affine[:3, 2::-1], axis, axis=1).T
    areas = counts.T * np.linalg.norm(np.cross(*pixel_edges))
    return dict(
        zip(make_unique_names(c.name for c in result.model.classes), areas, strict=True)
    )


def get_slice_columns(result: Result, axis: int, threshold: float) -> Columns:
    """Return the columns of `Result.slices`, with SICM at `threshold`."""
    axis, key = as_axis(axis), _parse_sicm_key(result, threshold, None)
    _ensure_scores(result, typicality=True, sicm_keys=[key])
    marks = {mark.slice: mark for mark in result.marks if mark.axis == axis}
    indices = range(result.volume.shape[axis])
    return {
        **get_fidelity(result, None).get_columns(axis),
        **result.cache.sicms[key].get_columns(axis),
        "typicality": get_mean_typicality(result, axis),
        "mark": [marks[i].status if i in marks else "" for i in indices],
        "note": [marks[i].note if i in marks else "" for i in indices],
    }


def _ensure_scores(
    result: Result, *, typicality: bool = False, sicm_keys: Sequence[SicmKey] = ()
) -> None:
    """Compute the tally and the requested scores, unless `result.cache` has them."""
    cache, segmentation = result.cache, result.segmentation
    if (
        cache.tally is not None
        and (cache.typicality_sums is not None or not typicality)
        and all(key in cache.sicms for key in sicm_keys)
    ):
        return
    has_later_pass = (
        cache.tally is None
        and (typicality or bool(sicm_keys))
        and segmentation.order == (0, 1, 2)
    )
    labels, reducers = None, []
    if cache.labels is not None:
        segmentation = replace(segmentation, stored_labels=cache.labels)
    elif (  # keep labels that would otherwise be read or classified a second time
        segmentation.stored_labels is None
        and (has_later_pass or is_out_of_core(segmentation))
        and fits_in_memory(segmentation.shape, np.uint8)
    ):
        labels = np.empty(segmentation.shape, result.model.labels.dtype)

        def store_labels(location: BoxLocation, values: np.ndarray) -> None:
            labels[location.region] = values

        reducers = [Reducer(get_box_labels, store_labels, needs_order=False)]
    compute_scores(
        segmentation,
        cache,
        typicality=typicality,
        sicm_keys=sicm_keys,
        reducers=reducers,
        labels=labels,
    )
    if labels is not None:
        cache.labels = labels


def _parse_sicm_key(result: Result, threshold: float, on: str | None) -> SicmKey:
    """Validate the arguments of `Result.sicm` and return their cache key."""
    if not threshold >= 0:
        raise InputError(f"The SICM threshold must be at least 0, got {threshold}.")
    has_blocks = result.model.context.block != SINGLE_VOXEL
    if on not in (None, "voxels", *["blocks"] * has_blocks):
        raise InputError(
            "on must be 'voxels', or 'blocks' for a result that was clustered with "
            f"blocks, got {on!r}."
        )
    return get_sicm_key(result.segmentation, threshold, on != "voxels")
