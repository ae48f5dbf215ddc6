"""Build napari layer data for a volume's channels, and for arrays on its grid."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np
import psutil
from napari.layers import Layer

from ..core.display import get_contrast_limits
from ..core.image_roles import is_mask_name
from ..core.raster import Raster, Source, read_region, slice_source
from ..core.regions import (
    Region,
    get_full_region,
    get_region_shape,
    intersect_regions,
    to_relative,
)
from ..core.volume import Volume
from ..engine.lazy import as_lazy_array
from ..io.formats import is_label_image
from ..io.label_maps import convert_to_labels
from ..io.layer_images import METADATA_KEY, compute_display_matrix, fingerprint_data

LayerData = tuple[Any, dict[str, Any], str]
"""napari's (data, keyword arguments, layer type) tuple."""

_CHUNK_CACHE_MEMORY_FRACTION = 1 / 64
"""Maximum size of one chunk cache, as a fraction of total RAM. Each pyramid level of
each channel has its own cache.
"""


def get_transform_settings(volume: Volume) -> dict[str, Any]:
    """Return the layer keyword arguments that position an array on `volume`."""
    if volume.placement:
        return dict(volume.placement["settings"])
    grid = volume.grid
    if has_2d_layers(volume):
        return {"scale": grid.spacing[1:], "translate": grid.origin[1:]}
    origin = tuple(compute_display_matrix(grid)[:3, 3].tolist())
    settings: dict[str, Any] = {"scale": grid.spacing, "translate": origin}
    if grid.in_scanner_space:
        settings["units"] = ("mm",) * 3
    if grid.is_anatomical:
        settings["axis_labels"] = ("S", "A", "R")
    return settings


def get_world_matrix(volume: Volume) -> np.ndarray:
    """Return the 4 x 4 affine from (z, y, x) indices to the last three world axes."""
    return (
        volume.placement["world"]
        if volume.placement
        else compute_display_matrix(volume.grid)
    )


def has_2d_layers(volume: Volume) -> bool:
    """Return whether the layers of `volume` are 2D."""
    if volume.placement:
        return len(volume.placement["settings"]["scale"]) == 2
    return volume.shape[0] == 1 and not volume.grid.in_scanner_space


def is_derived_layer(layer: Layer) -> bool:
    """Return whether `layer` is a duplicate or projection, with copied metadata."""
    grid = layer.metadata.get(METADATA_KEY, {}).get("grid")
    projected = grid is not None and layer.ndim == 2 and grid.shape[0] > 1
    return layer.source.parent is not None or projected


def make_layer_array(volume: Volume, levels: Sequence[Source]) -> Any:
    """Convert (z, y, x, ...) pyramid `levels` to layer data; a list if multiscale."""
    arrays = [
        slice_source(level, 0) if has_2d_layers(volume) else level for level in levels
    ]
    arrays = [a if isinstance(a, np.ndarray) else as_lazy_array(a) for a in arrays]
    return arrays if len(arrays) > 1 else arrays[0]


def make_channel_layer_data(volume: Volume) -> list[LayerData]:
    """Describe one layer per channel; masks and OME-Zarr label images are Labels."""
    layers = []
    is_label_file = bool(volume.files) and all(map(is_label_image, volume.files))
    for name, array in volume.channels.items():
        labels = (
            convert_to_labels(array) if is_label_file or is_mask_name(name) else None
        )
        levels = [array, *volume.pyramid.get(name, ())]
        if labels is not None and labels is not array:
            levels = [labels]
        data = make_layer_array(volume, [with_chunk_cache(level) for level in levels])
        metadata = {
            "grid": volume.grid,
            "files": volume.files,
            "channel": volume.loaded_as.get(name, name),
            "series": volume.series.get(name),
            "alone": len(volume.names) == len(volume.files) == 1,
            "color": volume.color,
            "source": array,
            "stamp": fingerprint_data(data[0] if len(levels) > 1 else data),
        }
        settings = {
            **get_transform_settings(volume),
            "name": name,
            "metadata": {METADATA_KEY: metadata},
            "cache": False,
        }
        if labels is not None:
            layers.append((data, settings, "labels"))
            continue
        settings |= {
            "contrast_limits": estimate_contrast_limits(levels[-1]),
            "rgb": False,
        }
        if volume.color and name in ("red", "green", "blue"):
            settings |= {"colormap": name, "blending": "additive"}
            if array.dtype == np.uint8:
                settings["contrast_limits"] = (0, 255)
        layers.append((data, settings, "image"))
    return layers


def make_missing_layer_data(
    volume: Volume, existing_metadata: Sequence[dict[str, Any]]
) -> list[LayerData]:
    """Describe a layer for each channel that no item of `existing_metadata` matches."""
    volume = volume.unaligned
    return [
        layer
        for name, array in volume.channels.items()
        if not any(
            matches_channel(x.get(METADATA_KEY, {}), volume, name, array)
            for x in existing_metadata
        )
        for layer in make_channel_layer_data(volume.select(name))
    ]


def matches_channel(
    metadata: dict[str, Any], volume: Volume, name: str, array: Source
) -> bool:
    """Return whether layer `metadata` describes the channel `name` or `array`."""
    if metadata.get("series") and name in volume.series:
        return (
            metadata.get("source") is array or metadata["series"] == volume.series[name]
        )
    same_file = set(metadata.get("files", ())) & set(volume.files)
    same_name = metadata.get("channel") == volume.loaded_as.get(name, name)
    return metadata.get("source") is array or (same_name and bool(same_file))


def estimate_contrast_limits(array: Source) -> tuple[float, float]:
    """Estimate display limits from three interior slices of `array`.

    For lazy data napari uses slice 0, which is usually background.
    """
    depth = array.shape[0]
    planes = [
        read_region(array, (slice(z, z + 1), *get_full_region(array.shape[1:]))).ravel()
        for z in {depth // 3, depth // 2, 2 * depth // 3}
    ]
    return get_contrast_limits(
        np.concatenate([p[:: len(p) // 50_000 + 1] for p in planes])
    )


def with_chunk_cache(source: Source) -> Source:
    """Add an LRU chunk cache to a (z, y, x) `source` with chunks thicker than a slice.

    Scrolling then decompresses each chunk once.
    """
    if not isinstance(source, Raster) or min(source.chunk_shape) == 1:
        return source
    budget_bytes = int(psutil.virtual_memory().total * _CHUNK_CACHE_MEMORY_FRACTION)
    max_chunks = budget_bytes // (prod(source.chunk_shape) * source.dtype.itemsize)
    return (
        replace(source, read=_CachingReader(source, max_chunks))
        if max_chunks
        else source
    )


class _CachingReader:
    """Reads thin regions of `raster` through a cache of `max_chunks` chunks."""

    def __init__(self, raster: Raster, max_chunks: int) -> None:
        self._raster, self._max_chunks = raster, max_chunks
        self._read_chunk = lru_cache(max_chunks)(
            lambda *bounds: raster.read(tuple(slice(*pair) for pair in bounds))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachingReader, (self._raster, self._max_chunks)

    def __call__(self, region: Region) -> np.ndarray:
        raster, shape = self._raster, get_region_shape(region)
        # Bypass the cache for thick regions: a full pass reads each chunk only once.
        if all(4 * n > unit for n, unit in zip(shape, raster.chunk_shape, strict=True)):
            return raster.read(region)
        chunk_bounds_by_axis = [
            [(i, min(i + unit, n)) for i in range(s.start // unit * unit, s.stop, unit)]
            for s, unit, n in zip(region, raster.chunk_shape, raster.shape, strict=True)
        ]
        values = np.empty(shape, raster.dtype)
        for bounds in product(*chunk_bounds_by_axis):
            chunk_region = tuple(slice(*pair) for pair in bounds)
            intersection = intersect_regions(chunk_region, region)
            values[to_relative(intersection, region)] = self._read_chunk(*bounds)[
                to_relative(intersection, chunk_region)
            ]
        return values
