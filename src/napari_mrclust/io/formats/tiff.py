"""Read TIFF images and stacks, with the axes and spacing of ImageJ and OME-TIFF."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ...core.errors import InputError
from ...core.grid import Grid
from ...core.memory import MEMORY_BUDGET_BYTES
from ...core.raster import Source, slice_source
from ...core.volume import Volume, check_size
from ..axes import name_channels, rescale_lazily, split_channels, unit_to_mm
from ..decompression import (
    MAX_COMPRESSION_RATIO,
    HeaderFile,
    assemble_array,
    make_truncation_error,
)
from ..raw import RawFile
from .pictures import read_picture

_SLICE_AXES = "ZIQT"
_DIRECT_PHOTOMETRICS = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read the first series of `path`. Pages are slices unless its metadata differ."""
    with HeaderFile(path) as handle:
        file = tifffile.TiffFile(handle)
        if file.is_shaped and len(file.series) > 1 and len(file.series[0]) == 1:
            # Pages that were appended one at a time each claim to be a series.
            handle.seek(0)
            file = tifffile.TiffFile(handle, is_shaped=False)
        series = file.series[0]
        handle.end_header()
        page, axes, shape = series.keyframe, series.axes, tuple(series.shape)
        if axes == "SYX" and file.is_shaped and series.dtype != np.uint8:
            axes = "ZYX"  # tifffile saves any three or four slices as colours
        slice_axis = next((axes.rindex(a) for a in _SLICE_AXES if a in axes), None)
        spatial_axes = [slice_axis, axes.index("Y"), axes.index("X")]
        size = [1 if a is None else shape[a] for a in spatial_axes]
        check_size(f"'{path}'", size, prod(shape) // max(prod(size), 1))
        _check_not_truncated(path, file, series)
        if len(series) == 1 and _needs_rendering(page):
            return [read_picture(path, name, ("TIFF",))]
        stored: Source
        if series.dataoffset is None:
            stored = assemble_array(shape, series.dtype, _iterate_pages(path, series))
        else:
            dtype = series.dtype.newbyteorder(file.byteorder)
            stored = RawFile(path, shape, dtype, series.dataoffset).to_raster()
        spacing, metadata = _read_spacing(file), file.imagej_metadata or {}
        color = "S" in axes and page.photometric != tifffile.PHOTOMETRIC.MINISBLACK
    if color:
        stored = slice_source(
            stored, tuple(slice(3 if a == "S" else None) for a in axes)
        )
    arrays = split_channels(stored, spatial_axes)
    if metadata.get("cf") == 0:  # linear calibration, ImageJ's signed values
        arrays = [
            rescale_lazily(a, metadata.get("c1"), metadata.get("c0")) for a in arrays
        ]
    color = color and len(arrays) == 3
    grid = Grid.from_spacing(tuple(size), spacing)
    return [Volume(name_channels(name, arrays, color), grid, color=color)]


def _needs_rendering(page: tifffile.TiffPage) -> bool:
    """Return whether Pillow must convert the stored values of `page` for display."""
    # ImageJ gives measurements a palette, which is only for display.
    if page.is_imagej or page.bitspersample > 8:
        return page.compression not in tifffile.TIFF.DECOMPRESSORS
    return (
        page.photometric not in _DIRECT_PHOTOMETRICS
        or page.tags.valueof("Orientation", 1) != 1
        or tifffile.EXTRASAMPLE.UNASSALPHA in page.extrasamples
        or page.compression not in tifffile.TIFF.DECOMPRESSORS
    )


def _check_not_truncated(
    path: Path, file: Any, series: tifffile.TiffPageSeries
) -> None:
    """Raise for a truncated stack, which tifffile would read as a shorter one."""
    size, handle = path.stat().st_size, file.filehandle
    if series.nbytes > MAX_COMPRESSION_RATIO * size:
        raise make_truncation_error(path, series.nbytes)
    if series.dataoffset is not None and len(series) > 1:
        return
    handle.seek(file.pages.next_page_offset)
    next_page_offset = handle.read(file.tiff.offsetsize)
    if next_page_offset != bytes(file.tiff.offsetsize):
        raise InputError(f"'{path}' is cut short: its last pages are missing.")
    if series.dataoffset is None and series.keyframe.nbytes > MEMORY_BUDGET_BYTES:
        raise InputError(
            f"'{path}' has compressed pages of {series.keyframe.nbytes:,} bytes; "
            f"up to {MEMORY_BUDGET_BYTES:,} are supported."
        )


def _iterate_pages(path: Path, series: tifffile.TiffPageSeries) -> Iterator[np.ndarray]:
    keyframe = series.keyframe
    strips = prod(keyframe.chunked)
    for page in series:
        if page is None or len(page.dataoffsets) < strips:
            raise make_truncation_error(path, series.nbytes)
        if keyframe.compression in tifffile.TIFF.DECOMPRESSORS:
            yield page.asarray()
        else:
            raise ModuleNotFoundError(name="imagecodecs")


def _read_spacing(file: Any) -> tuple[float, ...]:
    """Return the (z, y, x) spacing in mm. A print resolution in DPI is ignored."""
    if file.is_ome:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        return tuple(
            float(pixels[key]) * unit_to_mm(pixels.get(f"{key}Unit", "um"))
            if key in pixels
            else 1.0
            for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
        )
    if not file.is_imagej:
        return (1.0, 1.0, 1.0)
    metadata = file.imagej_metadata
    x, y = file.pages.first.resolution
    steps = (metadata.get("spacing") or 1, 1 / (y or 1), 1 / (x or 1))
    units = (metadata.get(f"{axis}unit", metadata.get("unit")) for axis in "zyx")
    return tuple(abs(s) * unit_to_mm(u) for s, u in zip(steps, units, strict=True))
