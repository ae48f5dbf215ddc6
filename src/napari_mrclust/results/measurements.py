"""Measure a result: intensities, connected components, structures and lesions."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..brain.atlas_fit import AtlasFit
from ..brain.lesions.locations import LOCATIONS, locate_lesions
from ..brain.structures import count_structures, list_structures
from ..core.aliases import ImageLike
from ..core.errors import InputError
from ..core.memory import fits_in_memory
from ..core.raster import Source
from ..core.volume import Volume, make_unique_names
from ..edits.base import check_classes
from ..engine.tiles import compute_array
from ..io.images import read_images
from ..io.layer_images import is_layer, read_layer
from ..io.loading import Origin
from ..io.maps import load_map
from ..metrics.components import Components, find_components
from ..metrics.heterogeneity import Heterogeneity, compute_border_areas
from ..metrics.intensities import STATISTICS, compute_intensity_statistics
from ..model.lesion_evidence import LESION_DRAWING
from .cache import Columns, IntensityTables

if TYPE_CHECKING:
    from .result import Result

type MeasuredImages = (
    ImageLike | Sequence[MeasuredImages] | Mapping[str, MeasuredImages] | None
)
"""Images to measure in addition to the channels: one, a list, or a dict by name."""


def measure_intensities(result: Result, images: MeasuredImages) -> IntensityTables:
    """Return the intensity statistics of each class in the channels and `images`."""
    cache, volume = result.cache, result.volume
    extra_images = list(_iter_resampled_images(images, volume))
    names = make_unique_names([*volume.names, *(name for name, _ in extra_images)])
    sources = [source for _, source in extra_images]
    if cache.channel_intensities is None:
        sources = [*volume.channels.values(), *sources]
    labels, class_labels = _load_labels(result), result.model.labels.tolist()
    tables = (
        list(compute_intensity_statistics(labels, class_labels, sources))
        if sources
        else []
    )
    first_extra = len(tables) - len(extra_images)
    if cache.channel_intensities is None:
        cache.channel_intensities = np.array(tables[:first_extra])
    all_tables = [*cache.channel_intensities, *tables[first_extra:]]
    return dict(zip(names, all_tables, strict=True))


def get_measure_columns(result: Result, tables: IntensityTables | None) -> Columns:
    """Return the columns of `Result.measure` for `tables`; None means the channels."""
    sizes = result.get_class_columns()
    return {
        **{name: sizes[name] for name in ("label", "name", "voxels", "mL")},
        "share": sizes["voxels"] / max(sizes["voxels"].sum(), 1),
        **{
            f"{statistic} {name}": column
            for name, table in (tables or measure_intensities(result, None)).items()
            for statistic, column in zip(STATISTICS, table.T, strict=True)
        },
    }


def get_components(result: Result, labels: int | Sequence[int] | None) -> Components:
    """Return the connected components of the union of `labels`, or of each class."""
    key = None if labels is None else check_classes(result.model, np.ravel(labels))
    cached = result.cache.components
    if key not in cached:
        cached[key] = find_components(_load_labels(result), result.volume.grid, key)
    # Components found during a save refer to a temporary file that no longer exists.
    return cached[key].with_source(_load_labels(result))


def get_largest_components(result: Result, max_per_class: int = 100) -> Components:
    """Return the largest components of each class; noise can produce thousands."""
    components = get_components(result, None)
    rows = [
        np.flatnonzero(components.label == label)[:max_per_class]
        for label in result.model.labels
    ]
    return components.take(np.concatenate(rows))


def get_component_columns(
    result: Result, labels: int | Sequence[int] | None
) -> Columns:
    """Return the columns of `Result.components`."""
    components = get_components(result, labels)
    label_column = {"label": components.label} if labels is None else {}
    return {**label_column, **components.get_columns()}


def get_heterogeneity(result: Result) -> Heterogeneity:
    """Return the heterogeneity scores, from the components and class borders."""
    cache, labels = result.cache, result.model.labels
    if cache.border_areas is None:
        grid = result.volume.grid
        cache.border_areas = compute_border_areas(_load_labels(result), grid, labels)
    names = [c.name for c in result.model.classes]
    components = get_components(result, None)
    return Heterogeneity.from_components(components, cache.border_areas, labels, names)


def find_atlas_fit(result: Result) -> AtlasFit | None:
    """Return the registration that defines the structures of `result`, if any."""
    return result.class_scheme.find_atlas_fit(result.segmentation.scan)


def get_structure_columns(result: Result) -> Columns:
    """Return the columns of `Result.structures`."""
    cache = result.cache
    if cache.structure_voxel_counts is None:
        structure_labels = result.raster("structure_labels")
        cache.structure_voxel_counts = count_structures(structure_labels)
    atlas_fit = find_atlas_fit(result)
    assert atlas_fit is not None  # otherwise there is no map of structure labels
    labels, names, sides = map(list, zip(*list_structures(atlas_fit), strict=True))
    ml = cache.structure_voxel_counts[labels] * result.volume.grid.voxel_ml
    return {"label": labels, "name": names, "side": sides, "mL": ml}


def has_lesion_table(result: Result) -> bool:
    """Return whether lesions were searched for, or a lesion class exists."""
    scheme = result.class_scheme
    was_searched = result.history.verb.get_arguments().get("pathology", False)
    return scheme.supports_lesions and bool(was_searched or scheme.lesion_labels)


def get_lesion_columns(result: Result) -> Columns:
    """Return the columns of `Result.lesions`."""
    scheme = result.class_scheme
    if not scheme.supports_lesions:
        raise InputError(
            "Only a result of segment_tissues has lesions; see `components`."
        )
    if result.cache.lesion_columns is None:
        scan, labels = result.segmentation.scan, _load_labels(result)
        lesions = find_components(labels, result.volume.grid, scheme.lesion_labels)
        mean_evidence = np.full(len(lesions), np.nan)
        if LESION_DRAWING in scan.drawings and len(lesions):
            evidence_sums = lesions.sum_maps(result.raster("lesion_evidence"))[0]
            mean_evidence = evidence_sums / lesions.voxels
        columns = lesions.get_columns()
        result.cache.lesion_columns = {
            "lesion": np.arange(len(lesions)) + 1,
            **{name: columns[name] for name in ("mL", "diameter mm")},
            **locate_lesions(lesions, labels, scan.find_estimate(AtlasFit)),
            "evidence": mean_evidence.round(3),
            **columns,
        }
    return dict(result.cache.lesion_columns)


def summarize_lesions(result: Result) -> dict[str, float]:
    """Return the lesion count and load, and with an atlas the count per location."""
    columns = get_lesion_columns(result)
    summary = {
        "lesions": len(columns["mL"]),
        "lesion load (mL)": float(columns["mL"].sum()),
    }
    if result.has_structures:
        summary |= {
            f"{name} lesions": columns["location"].count(name) for name in LOCATIONS
        }
    return summary


def iter_image_files(
    images: MeasuredImages, name: str = ""
) -> Iterator[tuple[str, Path]]:
    """Yield the user's name ("" if none) and the path of each file in `images`."""
    if isinstance(images, Mapping):
        for key, image in images.items():
            yield from iter_image_files(image, str(key))
    elif isinstance(images, list | tuple):
        for image in images:
            yield from iter_image_files(image, name if len(images) == 1 else "")
    elif isinstance(images, Volume):
        yield from iter_image_files(images.files, name)
    elif (origin := Origin.from_source(images)).type == "file":
        layer_name = getattr(images, "name", "") if is_layer(images) else ""
        yield name or layer_name, Path(origin.name)


def _iter_resampled_images(
    images: MeasuredImages, volume: Volume
) -> Iterator[tuple[str, Source]]:
    """Yield the name of each channel in `images`, and its values on `volume`'s grid."""

    def resample_image(image: ImageLike) -> Source:
        return load_map(image, volume, "image", nearest=False)[0]

    if isinstance(images, Mapping):
        for name, image in images.items():
            channels = list(_iter_resampled_images(image, volume))
            for channel, source in channels:
                yield f"{name} {channel}" if len(channels) > 1 else str(name), source
    elif isinstance(images, list | tuple):
        for image in images:
            yield from _iter_resampled_images(image, volume)
    elif isinstance(images, str | os.PathLike):
        yield from _iter_resampled_images(read_images(images), volume)
    elif is_layer(images):
        if len((layer_volume := read_layer(images, volume)).names) == 1:
            yield images.name, resample_image(images)
        else:
            yield from _iter_resampled_images(layer_volume, volume)
    elif isinstance(images, Volume):
        for name in images.names:
            yield name, resample_image(replace(images.select(name), color=False))
    elif images is not None:
        yield "image", resample_image(images)


def _load_labels(result: Result) -> Source:
    """Return the label map, cached in memory for later passes if it fits."""
    labels = result.raster("labels")
    is_stored = result.segmentation.stored_labels is not None
    if is_stored or not fits_in_memory(labels.shape, np.uint8):
        return labels
    if result.cache.labels is None:
        result.cache.labels = compute_array(labels, "Labelling")
    return result.cache.labels
