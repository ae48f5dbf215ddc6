"""Apply label edits from another program to a result whose source images are missing.

The saved quantized map identifies each voxel's previous class, so the other maps can be
updated as they would be with the images. Values that need intensities become NaN.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ...core.raster import (
    Source,
    get_chunk_shape,
    map_voxels,
    read_region,
    slice_source,
    stack_sources,
)
from ...core.regions import Region
from ...edits.base import get_step_name
from ...edits.label_map import LabelsCall, Paint, validate_label_map
from ...engine.tasks import stream_tasks
from ...engine.tiles import list_tiles
from ...io.loading import Origin
from ...metrics.components import find_components
from ...metrics.scores import get_sicm_key
from ...metrics.sicm import DEFAULT_SICM_THRESHOLD, SICM
from ...metrics.slice_sums import Tally
from ...model import maps
from ...model.segmentation import Segmentation
from ...model.step import Class, assign_distinct_colors
from ..cache import ResultCache
from ..editing import append_step
from ..map_providers import ComputedMaps, SavedMaps
from ..result import Result

BLANK_SCORES_NOTE = (
    "The labels were edited in another program. Sizes and shapes follow them; "
    "scores and intensities are blank until the source images are back."
)


def recover_mask(quantized: Source, typicality: Source) -> Source:
    """Return where the labels were non-zero when these two maps were saved."""
    return map_voxels(_is_any_nonzero, bool, typicality, *_split_rows(quantized))


def apply_external_edit(
    result: Result, provider: SavedMaps, edited_labels: Source, quantized: Source
) -> Result:
    """Return ``result.with_labels(edited_labels)``, computed from saved maps alone.

    `provider` and `quantized` hold the maps that were saved before the edit.
    """
    labels, label_values = validate_label_map(edited_labels)
    new_labels = np.setdiff1d(label_values, result.model.labels).astype(int).tolist()
    classes = [_create_class(result, labels, label, quantized) for label in new_labels]
    step = Paint(
        name=f"{get_step_name(len(result.model.steps) + 1)} labels",
        classes=assign_distinct_colors(classes, result.model.classes),
        erases=True,
    )
    call = LabelsCall(labels=Origin(type="array"))
    # SavedMaps rejects a step that changes labels; its maps are updated below instead.
    edited = append_step(
        replace(result, map_provider=ComputedMaps()), step, labels, call
    )
    edited = edited.with_segmentation(
        replace(edited.segmentation, stored_labels=labels)
    )
    updated = _update_maps(
        provider.maps, result.model.labels, edited, labels, quantized
    )
    return replace(
        edited,
        map_provider=replace(provider, maps=updated),
        cache=_compute_label_scores(edited.segmentation, updated["typicality"]),
    )


def _create_class(
    result: Result, labels: Source, label: int, quantized: Source
) -> Class:
    """Return a class for `label`, centred on its mean `quantized` value."""
    scan = result.segmentation.scan
    assert scan.mask.region is not None
    components = find_components(labels, result.volume.grid, [label])
    inside = map_voxels(_is_any_nonzero, bool, scan.mask.region)
    count, *sums = components.sum_maps(inside, *_split_rows(quantized)).sum(axis=1)
    center = scan.scaling.to_features(np.array(sums)[:, None] / max(count, 1))[:, 0]
    fraction = components.voxels.sum() / max(result.get_tally().voxels.sum(), 1)
    return Class.from_label(label, center, fraction)


def _update_maps(
    old_maps: Mapping[str, Source],
    old_class_labels: np.ndarray,
    edited: Result,
    labels: Source,
    old_quantized: Source,
) -> dict[str, Source]:
    """Return `old_maps` for the `labels` of `edited`.

    A voxel is unchanged if its quantized value still equals `old_quantized`.
    """
    segmentation, updated = edited.segmentation, dict(old_maps)
    new_rows = _split_rows(maps.make_quantized_map(segmentation))
    unchanged = map_voxels(
        _are_halves_equal, bool, *new_rows, *_split_rows(old_quantized)
    )
    typicality = map_voxels(
        _zero_background, np.float32, old_maps["typicality"], labels
    )
    updated["typicality"] = typicality
    zeros = np.broadcast_to(np.float32(0), labels.shape)
    for name in {"membership", "fractions", "typicalities"} & set(old_maps):
        old_rows = dict(
            zip(old_class_labels, _split_rows(old_maps[name]), strict=False)
        )
        rows = []
        for label in edited.model.labels:
            old_row = old_rows.get(label, zeros)
            if name == "typicalities":
                rows.append(map_voxels(_zero_background, np.float32, old_row, labels))
            else:
                update = partial(_update_membership, label)
                rows.append(map_voxels(update, np.float32, old_row, labels, unchanged))
        updated[name] = stack_sources(*rows)
    if "residual" in old_maps:
        updated["residual"] = map_voxels(
            _update_residual, np.float32, old_maps["residual"], labels, unchanged
        )
    if "subsegments" in old_maps:
        thresholds = edited.thresholds or (0.05,)
        dtype = maps.make_subsegment_map(segmentation, thresholds).dtype
        split = partial(_compute_subsegments, segmentation, thresholds, dtype)
        updated["subsegments"] = map_voxels(split, dtype, labels, typicality)
    return updated


def _compute_label_scores(
    segmentation: Segmentation, typicality: Source
) -> ResultCache:
    """Count the stored labels and sum `typicality` per slice; other scores are NaN."""
    model, shape = segmentation.model, segmentation.shape
    class_count = len(model.classes)
    counts = np.zeros((sum(shape), class_count), np.int64)
    typicality_sums = np.zeros(sum(shape))

    def add_tile(tile: tuple[Region, np.ndarray, np.ndarray]) -> None:
        region, class_indices, values = tile
        for axis, span in enumerate(region):
            for i, plane in enumerate(np.moveaxis(class_indices, axis, 0)):
                row = sum(shape[:axis]) + span.start + i
                counts[row] += np.bincount(plane.ravel(), minlength=class_count + 1)[1:]
                typicality_sums[row] += values.take(i, axis).sum(dtype=float)

    read_tile = partial(_read_tile, segmentation, typicality)
    stream_tasks(
        read_tile,
        list_tiles(shape, get_chunk_shape(typicality)),
        "Reading labels",
        add_tile,
    )
    errors = np.full((len(counts), 3), np.nan)
    sums_shape = (class_count, np.prod(model.context.block), len(model.channels) + 1)
    tally = Tally(shape, counts, errors, np.full(sums_shape, np.nan), np.nan, 0)
    sicm = SICM(
        DEFAULT_SICM_THRESHOLD, model.labels, np.full(counts.shape, np.nan), tally
    )
    return ResultCache(tally, typicality_sums, {get_sicm_key(segmentation): sicm})


def _read_tile(
    segmentation: Segmentation, typicality: Source, region: Region
) -> tuple[Region, np.ndarray, np.ndarray]:
    """Return `region` with its class indices, from 1, and its `typicality`."""
    assert segmentation.stored_labels is not None
    class_indices = segmentation.get_class_index(
        read_region(segmentation.stored_labels, region)
    )
    return region, class_indices, read_region(typicality, region)


def _split_rows(source: Source) -> list[Source]:
    """Split a (row, z, y, x) map; a saved map with one row loads as (z, y, x)."""
    if len(source.shape) == 3:
        return [source]
    return [slice_source(source, i) for i in range(source.shape[0])]


def _is_any_nonzero(*arrays: np.ndarray) -> np.ndarray:
    return np.any(arrays, axis=0)


def _are_halves_equal(*arrays: np.ndarray) -> np.ndarray:
    """Return where the first half of `arrays` equals the second half, pairwise."""
    first, second = np.split(np.array(arrays), 2)
    return np.isclose(first, second, rtol=1e-6, atol=0).all(axis=0)


def _zero_background(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return values * (labels > 0)


def _update_membership(
    label: int, membership: np.ndarray, labels: np.ndarray, unchanged: np.ndarray
) -> np.ndarray:
    """Keep the `membership` in `label` of unchanged voxels; edited ones get 0 or 1."""
    return np.where(unchanged, membership, labels == label)


def _update_residual(
    residual: np.ndarray, labels: np.ndarray, unchanged: np.ndarray
) -> np.ndarray:
    """Keep the `residual` of unchanged voxels; edited ones in the mask get NaN."""
    return np.where(unchanged, residual, np.where(labels > 0, np.nan, 0))


def _compute_subsegments(
    segmentation: Segmentation,
    thresholds: tuple[float, ...],
    dtype: np.dtype,
    labels: np.ndarray,
    typicality: np.ndarray,
) -> np.ndarray:
    class_indices = segmentation.get_class_index(labels)
    return maps.split_classes(class_indices, typicality, thresholds, dtype)
