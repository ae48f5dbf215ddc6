"""The napari writers, which save a layer on the grid of its scan."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import napari
import numpy as np
from napari.layers import Image, Layer

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.raster import Source, convert_source, stack_sources
from ..core.volume import Volume
from ..io.images import write_image
from ..io.layer_images import METADATA_KEY, read_layer
from ..io.writing import lock_output_file
from ..spatial.resample import resample_by_header


@contextmanager
def _raise_as_os_error() -> Iterator[None]:
    """Convert `InputError` to `OSError`, so that napari displays its message.

    napari interprets a `ValueError` as "no compatible writer".
    """
    try:
        yield
    except InputError as error:
        raise OSError(str(error)) from None


@_raise_as_os_error()
def write_labels(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    """Save a Labels layer's current `data` in the smallest dtype that holds it."""
    array, grid = _get_array_and_grid(data, meta, "labels")
    if isinstance(array, np.ndarray):
        dtypes = [np.min_scalar_type(int(v)) for v in (array.min(), array.max())]
        array = array.astype(np.result_type(*dtypes))
    return _write_array(path, meta, array, grid, is_labels=True)


@_raise_as_os_error()
def write_map(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    """Save an Image layer; for the RGB quantized map, save the channel values."""
    plugin_metadata = meta["metadata"].get(METADATA_KEY, {})
    if "result" in plugin_metadata and meta["rgb"]:
        array, grid = (
            plugin_metadata["role"].get_array(plugin_metadata["result"]),
            plugin_metadata["grid"],
        )
    else:
        array, grid = _get_array_and_grid(data, meta, "image")
    return _write_array(path, meta, array, grid, is_labels=False)


def _write_array(
    path: str, meta: dict[str, Any], array: Source, grid: Grid, is_labels: bool
) -> list[str]:
    # napari's save dialog has already confirmed overwriting.
    with lock_output_file(
        Path(path), overwrite=True, inputs=_iter_protected_paths(meta)
    ):
        write_image(Path(path), array, grid, is_labels)
    return [path]


def _get_open_layers() -> list[Layer]:
    viewer = napari.current_viewer()
    return list(viewer.layers) if viewer else []


def _iter_protected_paths(meta: dict[str, Any]) -> Iterator[Path]:
    """Yield the files of the open images, and the inputs of the displayed results.

    A Labels layer that no result uses may overwrite its own file.
    """
    layers = _get_open_layers()
    for metadata in (meta["metadata"], *(layer.metadata for layer in layers)):
        if result := metadata.get(METADATA_KEY, {}).get("result"):
            yield from result.inputs
    for layer in layers:
        plugin_metadata = layer.metadata.get(METADATA_KEY, {})
        if isinstance(layer, Image) and "result" not in plugin_metadata:
            yield from plugin_metadata.get("files") or map(
                Path, filter(None, [layer.source.path])
            )


def _get_array_and_grid(
    data: Any, meta: dict[str, Any], layer_type: str
) -> tuple[Source, Grid]:
    """Return the layer's (z, y, x) array and the grid to save it on."""
    layers = _get_open_layers()
    # Prefer the viewer's layer: `meta` does not include the source file.
    layer = next((x for x in layers if x.metadata is meta["metadata"]), None)
    if layer is None:
        layer = Layer.create(data, meta, layer_type)
    volume = read_layer(layer)
    if not volume.grid.in_scanner_space and METADATA_KEY not in layer.metadata:
        volume = _resample_to_scan(
            layer, volume, [x for x in layers if isinstance(x, Image)]
        )
    arrays = [
        convert_source(a, np.uint8) if a.dtype == bool else a
        for a in volume.channels.values()
    ]
    return arrays[0] if len(arrays) == 1 else stack_sources(*arrays), volume.grid


def _resample_to_scan(
    layer: Layer, unregistered_volume: Volume, images: list[Image]
) -> Volume:
    """Return `layer`, which has no geometry, on the grid of the scan it overlays.

    If none of `images` has geometry, warn and return `unregistered_volume`.
    """
    scans = [read_layer(image) for image in images if image is not layer]
    candidates = [
        (scan, read_layer(layer, scan)) for scan in scans if scan.grid.in_scanner_space
    ]
    for scan, volume in candidates:
        if volume.grid is scan.grid:
            return volume
    for scan, volume in candidates:
        if volume.grid.in_scanner_space:
            resampled = {
                n: resample_by_header(
                    volume[n], volume.grid, scan.grid, n, nearest=True
                )
                for n in volume.names
            }
            return Volume(resampled, scan.grid)
    if candidates:
        raise InputError(
            f"Layer '{layer.name}' is not drawn over any scan, so a file of it would "
            "not overlay one; select the scan before making a new Labels layer."
        )
    from napari.utils.notifications import show_warning

    show_warning(
        f"'{layer.name}' has no scanner coordinates and lies over no scan that has, so "
        "the file keeps its voxel size but cannot be aligned with any other."
    )
    return unregistered_volume
