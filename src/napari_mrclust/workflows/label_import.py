"""Create a result from an existing label map."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..algorithms.kmeans import KMeans
from ..algorithms.method import Fit
from ..algorithms.rule import MIN_SPREAD
from ..core.aliases import ImageLike, VolumeLike
from ..core.errors import InputError
from ..core.raster import Source, convert_source, get_chunk_shape, read_region
from ..core.records import Deferred
from ..core.regions import Region, find_bounding_box, to_absolute
from ..core.volume import Volume
from ..engine.tasks import run_tasks
from ..engine.tiles import list_tiles, load_if_small
from ..io.label_maps import convert_to_labels, list_segments
from ..io.layer_images import METADATA_KEY
from ..io.loading import Origin, as_volume
from ..io.maps import load_map
from ..model.fitting import check_labels
from ..model.imported import IMPORTED_DRAWING, ImportedRule
from ..model.model import Model
from ..model.step import Class, assign_distinct_colors
from ..preprocess.masks import Mask, are_all_finite
from ..preprocess.pipeline import Pipeline
from ..preprocess.scaling import Scaling
from ..preprocess.stages.masking import Masking
from ..preprocess.stages.normalization import estimate_scaling
from ..results.history import ImportLabelsCall, WorkflowCall
from ..results.result import Result

_SAMPLE_SIZE_PER_TILE = 5000
"""Maximum number of a tile's voxels from which the scaling is estimated."""


class LabelMap(NamedTuple):
    """A validated label map on the grid of a volume."""

    array: Source
    labels: np.ndarray
    """Its non-zero values, ascending."""
    names: Mapping[int, str]
    notes: tuple[str, ...]


class _ClassMoments(NamedTuple):
    """Per-class sums over the finite voxels of a tile, in input units."""

    counts: np.ndarray
    sums: np.ndarray
    """(channel, class), like `squared_sums`."""
    squared_sums: np.ndarray
    sample: np.ndarray
    """(channel, voxel)."""


def import_labels(volume: VolumeLike, labels: ImageLike) -> Result:
    """Create a result from a label map, to measure, review, edit or export it.

    Parameters
    ----------
    volume
        The images that `labels` outlines.
    labels
        An array, Labels layer or file of integers, where 0 is unlabelled. Classes keep
        their numbers, and the segment names of a 3D Slicer ``.seg.nrrd``. A file or
        layer on another grid is resampled by its header.

    Notes
    -----
    Each class's centre is its mean. As in every result, a voxel that is not finite
    in some channel has label 0. The model cannot be passed to `apply`.

    Examples
    --------
    >>> imported = mr.import_labels(volume, "truth.nii.gz")
    >>> imported.measure()[["label", "mL", "mean t2"]]
    """
    volume = as_volume(volume)
    call = ImportLabelsCall(labels=Origin.from_source(labels))
    return create_result(volume, load_label_map(labels, volume, "labels"), call)


def load_label_map(image: ImageLike, volume: Volume, parameter_name: str) -> LabelMap:
    """Load and validate `image`, the argument `parameter_name`, on `volume`'s grid."""
    is_file = Origin.from_source(image).type == "file"
    source, notes = load_map(image, volume, parameter_name, on_result=not is_file)
    array = convert_to_labels(load_if_small(source))
    if array is None:
        raise InputError(
            f"{parameter_name} must hold integer labels, but has fractional or "
            "out-of-range values; threshold a probability map first."
        )
    tiles = list_tiles(volume.shape, get_chunk_shape(array))
    per_tile = run_tasks(partial(_find_labels, array), tiles, "Reading labels")
    labels = np.unique(np.concatenate(per_tile)).astype(np.int64)
    if not len(labels):
        raise InputError(
            f"{parameter_name} has no non-zero voxel inside the scan: it is empty, or "
            "lies outside the field of view."
        )
    check_labels(labels, f"The values of {parameter_name}")
    # np.array copies an in-memory array, which the caller may go on modifying.
    array = convert_source(array, np.min_scalar_type(int(labels[-1])), np.array)
    return LabelMap(array, labels, _read_segment_names(image), notes)


def create_result(volume: Volume, label_map: LabelMap, call: WorkflowCall) -> Result:
    """Return the result of `call`, whose labels and mask are `label_map`.

    Only the bounding boxes of the labelled voxels are read from `volume`.
    """
    tiles = list_tiles(volume.shape, get_chunk_shape(label_map.array))
    per_tile = run_tasks(
        partial(_sum_moments, volume, label_map), tiles, "Measuring classes"
    )
    moments = [tile for tile in per_tile if tile is not None]
    if not moments:
        raise InputError("No labelled voxel is finite in every channel of volume.")
    counts = np.sum([tile.counts for tile in moments], axis=0)
    divisors = np.maximum(counts, 1)
    means = np.sum([tile.sums for tile in moments], axis=0) / divisors
    squares = np.sum([tile.squared_sums for tile in moments], axis=0) / divisors
    scaling = _estimate_label_scaling(np.hstack([tile.sample for tile in moments]))
    centers = (means.T - scaling.offset) / scaling.scale
    spread = ((squares - means**2).T / scaling.scale**2).sum(axis=1)
    rule = ImportedRule(centers=centers, spread=np.maximum(spread, MIN_SPREAD))
    fractions = (counts / counts.sum()).tolist()
    classes = [
        Class.from_label(
            label, centers[row], fractions[row], label_map.names.get(label)
        )
        for row, label in enumerate(label_map.labels.tolist())
    ]
    model = Model(
        method=KMeans(),  # never run: its rule is also the nearest class mean
        seed=0,
        channels=volume.names,
        pipeline=Pipeline(stages=(Masking(name="given"),)),
        scaling=scaling,
        # Only `apply` reads these medians, and it rejects this model.
        reference_medians=Deferred.from_value(np.ones((2, len(volume.names)))),
        fit=Fit(rule=rule),
        fitted=assign_distinct_colors(classes, ()),
        voxels=int(counts.sum()),
    )
    description = "Only the labelled voxels are measured."
    state = Pipeline().run(volume, model.seed)  # records the channels' motions
    state.update_scan(
        *label_map.notes,
        mask=Mask(description, label_map.array, is_user_defined=True),
        scaling=scaling,
        drawings={IMPORTED_DRAWING: label_map.array},
    )
    return Result.from_prepared_scan(state, model, call)


def _find_labels(array: Source, tile: Region) -> np.ndarray:
    values = read_region(array, tile)
    return np.unique(values[values != 0])


def _read_segment_names(image: ImageLike) -> dict[int, str]:
    """Return the names by label, if `image` was read from a Slicer segmentation."""
    origin = Origin.from_source(image)
    files: Sequence[str | Path] = ()
    if origin.type == "file":
        files = [origin.name]
    elif isinstance(image, Volume):
        files = image.files
    elif origin.type == "layer":
        files = getattr(image, "metadata", {}).get(METADATA_KEY, {}).get("files", ())
    segments = list_segments([Path(file) for file in files])
    if any(segment.layer for segment in segments):  # labels repeat across layers
        return {}
    return {segment.label: segment.name for segment in segments}


def _sum_moments(
    volume: Volume, label_map: LabelMap, tile: Region
) -> _ClassMoments | None:
    """Return the moments of `tile`; None if it has no finite labelled voxel."""
    labels = read_region(label_map.array, tile)
    if not labels.any():
        return None
    bounds = find_bounding_box(labels)
    labels, box = labels[bounds], to_absolute(bounds, tile)
    channels = [read_region(source, box) for source in volume.channels.values()]
    is_inside = (labels > 0) & are_all_finite(channels)
    rows = label_map.labels.searchsorted(labels[is_inside])
    if not len(rows):
        return None
    values = np.array([channel[is_inside] for channel in channels], float)
    class_count = len(label_map.labels)
    return _ClassMoments(
        np.bincount(rows, minlength=class_count),
        np.array([np.bincount(rows, row, class_count) for row in values]),
        np.array([np.bincount(rows, row**2, class_count) for row in values]),
        values[:, :: len(rows) // _SAMPLE_SIZE_PER_TILE + 1].copy(),
    )


def _estimate_label_scaling(values: np.ndarray) -> Scaling:
    """Return a scaling for (channel, voxel) `values` that uses every channel.

    A channel that is constant inside the labels can vary where edits extend them.
    """
    identity = Scaling.make_identity(len(values))
    if not values.any():
        return identity
    # A voxel of zeros gives a constant channel a range.
    scaling = estimate_scaling(np.pad(values, ((0, 0), (0, 1))))
    return replace(
        scaling,
        scale=np.where(scaling.scale > 0, scaling.scale, 1),
        used=identity.used,
        feature_of=identity.feature_of,
    )
