"""Segment structures from strokes that are painted inside and around them."""

from functools import partial

import numpy as np

from ..core.aliases import ImageLike, VolumeLike
from ..core.errors import InputError
from ..core.raster import Source, get_chunk_shape, read_region
from ..core.regions import Region, to_relative
from ..core.volume import Volume
from ..edits.base import format_labels
from ..engine.tasks import run_tasks
from ..engine.tiles import list_tiles
from ..io.loading import Origin, as_volume
from ..results.history import StrokesCall
from ..results.result import Result
from ..seeded.solver import Seeds, segment_object
from .label_import import create_result, load_label_map


def segment_from_strokes(
    volume: VolumeLike, strokes: ImageLike, background_label: int = 2
) -> Result:
    """Segment one or more structures in 3D from a few painted strokes.

    Parameters
    ----------
    volume
        The images, with any number of channels. Only a box around each structure
        is read.
    strokes
        An array, Labels layer or file, where 0 is unlabelled. Paint each structure
        with its own label, and its surroundings with `background_label`.
    background_label
        The label of the strokes outside every structure; it becomes 0.

    Notes
    -----
    Each structure is segmented against all other strokes, and the highest score wins
    where they overlap. Every painted voxel keeps its label, except that a voxel that
    is not finite in some channel has label 0, as in every result. The model cannot be
    passed to `apply`.

    Examples
    --------
    >>> z, y, x = (length // 2 for length in volume.shape)
    >>> strokes = np.zeros(volume.shape, np.uint8)
    >>> strokes[z, y - 2 : y + 3, x] = 1
    >>> strokes[z, [y - 10, y + 10], x - 8 : x + 9] = 2
    >>> mr.segment_from_strokes(volume, strokes).classes["label"].tolist()
    [1]
    """
    if not isinstance(background_label, int | np.integer) or background_label < 1:
        raise InputError(
            f"background_label must be a positive integer, got {background_label!r}; "
            "0 marks the unlabelled voxels of strokes."
        )
    volume, background_label = as_volume(volume), int(background_label)
    painted = load_label_map(strokes, volume, "strokes")
    _check_stroke_labels(painted.labels.tolist(), background_label)
    tiles = list_tiles(volume.shape, get_chunk_shape(painted.array))
    per_tile = run_tasks(partial(_list_seeds, painted.array), tiles, "Reading strokes")
    seeds = np.concatenate(per_tile)
    # The solver subsamples seeds by position, so their order must not depend on tiles.
    seeds = seeds[np.lexsort(seeds[:, 2::-1].T)]
    voxels, seed_labels = seeds[:, :3], seeds[:, 3]
    object_labels = painted.labels[painted.labels != background_label]
    labels = _segment_objects(volume, voxels, seed_labels, object_labels)
    labels[*voxels.T] = np.where(seed_labels == background_label, 0, seed_labels)
    call = StrokesCall(
        strokes=Origin.from_source(strokes), background_label=background_label
    )
    return create_result(
        volume, painted._replace(array=labels, labels=object_labels), call
    )


def _check_stroke_labels(labels: list[int], background_label: int) -> None:
    if labels == [background_label]:
        raise InputError(
            f"strokes has only background_label={background_label} inside the scan; "
            "also paint inside the structure with another label."
        )
    if background_label not in labels:
        raise InputError(
            f"strokes has no background stroke inside the scan, only label "
            f"{format_labels(labels)}; also paint around the structure with "
            f"background_label={background_label}."
        )


def _list_seeds(strokes: Source, tile: Region) -> np.ndarray:
    """Return a (z, y, x, label) row for each painted voxel of `tile`."""
    values = read_region(strokes, tile)
    indices = np.argwhere(values)
    voxels = indices + [side.start for side in tile]
    return np.column_stack([voxels, values[*indices.T]])


def _segment_objects(
    volume: Volume, voxels: np.ndarray, seed_labels: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the map of the one of `labels` with the highest positive score, or 0."""
    read_channels = partial(_read_finite_channels, volume)
    spacing = np.array(volume.spacing)
    objects = [
        segment_object(
            read_channels, volume.shape, spacing, Seeds(voxels, seed_labels == label)
        )
        for label in labels
    ]
    union = tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*(mask.box for mask in objects), strict=True)
    )
    label_map = np.zeros(volume.shape, np.min_scalar_type(int(labels[-1])))
    best_scores = np.zeros(label_map[union].shape, np.float32)
    for label, mask in zip(labels.tolist(), objects, strict=True):
        box_scores = best_scores[to_relative(mask.box, union)]
        label_map[mask.box][mask.scores > box_scores] = label
        np.maximum(box_scores, mask.scores, out=box_scores)
    return label_map


def _read_finite_channels(volume: Volume, box: Region) -> list[np.ndarray]:
    """Read `box`, with each channel's median in place of its non-finite values."""
    channels = []
    for source in volume.channels.values():
        values = read_region(source, box)
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            median = np.median(values[is_finite]) if is_finite.any() else 0
            values = np.where(is_finite, values, median)
        channels.append(values)
    return channels
