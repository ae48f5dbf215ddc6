"""Read and write NRRD, with attached or detached data, and 3D Slicer segmentations.

A segmentation is an NRRD file whose header names and colours each segment.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, islice, takewhile
from math import prod
from pathlib import Path
from typing import Any, Literal

import nrrd
import numpy as np

from ...core.errors import InputError
from ...core.grid import Grid
from ...core.raster import Source, slice_source
from ...core.volume import Volume, check_size
from ..axes import (
    LPS_TO_RAS,
    get_storage_geometry,
    make_affine,
    make_oriented_volume,
    name_channels,
    split_channels,
    to_storage_order,
    unit_to_mm,
)
from ..decompression import (
    Compression,
    HeaderFile,
    assemble_array,
    decode_header_line,
    read_voxels,
)
from ..raw import write_array
from . import Segment, find_data_file

type _Header = dict[str, Any]
"""Parsed fields, keyed by their names in lower case without spaces."""

_COMPRESSION: dict[str, Compression] = {
    "raw": "raw",
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}
_TO_RAS = {
    **dict.fromkeys(("rightanteriorsuperior", "ras"), np.eye(4)),
    **dict.fromkeys(("leftanteriorsuperior", "las"), np.diag([-1.0, 1, 1, 1])),
}
"""Any other space is taken as LPS, as ITK does."""
_FIELD_NAMES = {
    "centers": "centerings",
    **{f"space{word}": f"space {word}" for word in ("directions", "origin", "units")},
}
"""The spelling that pynrrd parses, by a field's name in lower case without spaces."""
_BYTE_ORDERS: dict[str, Literal["<", ">"]] = {"little": "<", "big": ">"}
_SPACE_KINDS = ("domain", "space", "???", "none")
_COLOR_KINDS = ("rgb-color", "rgba-color")
_FLOAT_TYPE_NAMES = {"float32": "float", "float64": "double"}
_TYPE_ALIASES = {
    "int8": "signed char",
    "uint8": "uchar,unsigned char",
    "int16": "short,short int,signed short,signed short int",
    "uint16": "ushort,unsigned short,unsigned short int",
    "int32": "int,signed int",
    "uint32": "uint,unsigned int",
    "int64": "longlong,long long,long long int,signed long long,signed long long int",
    "uint64": "ulonglong,unsigned long long,unsigned long long int",
    **_FLOAT_TYPE_NAMES,
}
_DTYPES = {
    spelling: name
    for name, others in _TYPE_ALIASES.items()
    for spelling in (name, f"{name}_t", *others.split(","))
}
_SLICER_TERMINOLOGY = (
    "TerminologyEntry:Segmentation category and type - 3D Slicer General Anatomy list"
    "~SCT^85756007^Tissue~SCT^85756007^Tissue~^^"
    "~Anatomic codes - DICOM master list~^^~^^|"
)


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read `path`; non-spatial axes become channels."""
    header, _, start = read_header(path)
    sizes = [int(n) for n in header["sizes"]]
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * len(sizes))]
    spatial_axes, affine = _parse_geometry(path, header, kinds)
    size = [sizes[axis] for axis in spatial_axes]
    check_size(f"'{path}'", size, prod(sizes) // max(prod(size), 1))
    data_path = path
    if "datafile" in header:
        data_path, start = find_data_file(path, header["datafile"]), 0
    shape = tuple(sizes[::-1])
    stored = _read_data(
        data_path, start, header, shape, affine if spatial_axes == [0, 1, 2] else None
    )
    key = tuple(slice(3 if kind in _COLOR_KINDS else None) for kind in kinds[::-1])
    axes = [None, *(len(sizes) - 1 - axis for axis in spatial_axes[::-1])][-3:]
    arrays = split_channels(slice_source(stored, key), axes)
    color = len(arrays) == 3 and any(kind in _COLOR_KINDS for kind in kinds)
    channels = name_channels(name, arrays, color)
    if affine is None:
        spacing = _get_spacings(header, spatial_axes)[::-1]
        grid = Grid.from_spacing(tuple(arrays[0].shape), [1, *spacing][-3:])
        return [Volume(channels, replace(grid, assumed_position=True), color=color)]
    is_guessed = not {"spacedirections", "spaceorigin", "axismins"} & header.keys()
    volume = make_oriented_volume(str(path), channels, affine, is_guessed=is_guessed)
    return [replace(volume, color=color)]


def read_header(path: Path) -> tuple[_Header, dict[str, str], int]:
    """Return the fields, the ``key:=value`` pairs, and the header's size in bytes.

    Field names are in lower case without spaces. pynrrd alone would match them
    case-sensitively, take pairs for fields, and drop non-ASCII characters.
    """
    pairs = {}
    with HeaderFile(path) as file:
        lines = (decode_header_line(line).rstrip() for line in file)
        field_lines = [next(lines, "")]
        for line in takewhile(bool, lines):
            if line.startswith("#"):
                continue
            key, separator, value = line.partition(":")
            if value.startswith("="):
                pairs[key.strip()] = value[1:].strip()
            else:
                key = key.lower().replace(" ", "")
                value = value.lower() if key == "spacedirections" else value
                field_lines.append(_FIELD_NAMES.get(key, key) + separator + value)
        fields = nrrd.read_header(field_lines)
        return {k.replace(" ", ""): v for k, v in fields.items()}, pairs, file.tell()


def write_image(
    path: Path,
    array: Source,
    grid: Grid,
    labels: bool,
    pairs: Mapping[str, str] | None = None,
) -> None:
    """Write a (z, y, x) or (n, z, y, x) array in the storage order of its source.

    `pairs` are further keys and values for the header.
    """
    shape, affine = get_storage_geometry(grid)
    leading_shape, dtype = tuple(array.shape[:-3]), np.dtype(array.dtype).name
    *steps, origin = map(nrrd.format_vector, (LPS_TO_RAS @ affine)[:3].T + 0.0)
    fields = {
        "type": _FLOAT_TYPE_NAMES.get(dtype, dtype),
        "dimension": len(array.shape),
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, (*shape[::-1], *leading_shape))),
        "space directions": " ".join(steps + ["none"] * len(leading_shape)),
        "kinds": " ".join(["domain"] * 3 + ["list"] * len(leading_shape)),
        "endian": "little",
        "encoding": "gzip",
        "space origin": origin,
    }
    # pynrrd's writer takes the whole array at once, and adds the time of day.
    lines = ["NRRD0004", *(f"{key}: {value}" for key, value in fields.items())]
    lines += [*(f"{key}:={value}" for key, value in (pairs or {}).items()), "\n"]
    with path.open("wb") as file:
        file.write("\n".join(lines).encode())
        write_array(
            file, to_storage_order(array, grid), gzip=True, stage=f"Writing {path.name}"
        )


def _parse_geometry(
    path: Path, header: _Header, kinds: list[str]
) -> tuple[list[int], np.ndarray | None]:
    """Return the spatial axes, fastest first, and their affine if `header` has one."""
    steps = header.get("spacedirections")
    if steps is None:
        spatial_axes = [
            axis for axis, kind in enumerate(kinds) if kind in _SPACE_KINDS
        ][:3]
    else:
        spatial_axes = np.flatnonzero(~np.isnan(steps).all(axis=1))[:3].tolist()
    if len(spatial_axes) < 2:
        raise InputError(
            f"'{path}' needs two or three spatial axes, got {len(spatial_axes)}."
        )
    if steps is None:
        return spatial_axes, _compute_axis_aligned_affine(path, header, spatial_axes)
    return spatial_axes, _compute_affine(header, steps[spatial_axes])


def _compute_affine(header: _Header, steps: np.ndarray) -> np.ndarray:
    origin = header.get("spaceorigin", np.zeros(3))
    affine = make_affine(steps, np.zeros(3) if np.isnan(origin).all() else origin)
    affine[:3] *= _get_unit_lengths(header.get("spaceunits", ()), 3)[:, None]
    frame = re.sub(r"[- ]|(time|t)$", "", header.get("space", "").lower())
    return _TO_RAS.get(frame, LPS_TO_RAS) @ affine


def _compute_axis_aligned_affine(
    path: Path, header: _Header, spatial_axes: list[int]
) -> np.ndarray | None:
    """Return ITK's affine for a header without ``space directions``.

    It is None if the header states no more than the voxel size.
    """
    undefined = np.full(len(header["sizes"]), np.nan)
    has_spacing, has_min, has_max = (
        ~np.isnan(header.get(key, undefined)[spatial_axes])
        for key in ("spacings", "axismins", "axismaxs")
    )
    if "spaceorigin" in header:
        if has_spacing.any() or "space" in header:
            raise InputError(f"'{path}' has 'space origin' but no 'space directions'.")
        return _compute_affine(header, np.eye(len(spatial_axes)))
    if has_min.any() and not (has_min & has_spacing).all():
        # ITK would ignore the extent that 'axis maxs' gives, or return NaN.
        if has_spacing.any() or has_max.any():
            raise InputError(
                f"'{path}' needs both 'axis mins' and 'spacings' for each spatial axis."
            )
        return None
    spacings, origin = _get_spacings(header, spatial_axes), np.zeros(len(spatial_axes))
    if has_min.any():
        centerings = header.get("centerings", ["cell"] * len(undefined))
        is_cell = [centerings[axis].lower() != "node" for axis in spatial_axes]
        origin = header["axismins"][spatial_axes] * _get_axis_units(
            header, spatial_axes
        )
        origin += spacings * is_cell / 2
    elif (spacings >= 0).all():
        return None
    return LPS_TO_RAS @ make_affine(np.diag(spacings), origin)


def _get_spacings(header: _Header, spatial_axes: list[int]) -> np.ndarray:
    """Return the signed ``spacings`` of the spatial axes in mm; 1 where undefined."""
    spacings = header.get("spacings", np.ones(len(header["sizes"])))
    return np.nan_to_num(spacings, nan=1)[spatial_axes] * _get_axis_units(
        header, spatial_axes
    )


def _get_axis_units(header: _Header, spatial_axes: list[int]) -> np.ndarray:
    units = header.get("units") or header.get("spaceunits", ())
    return _get_unit_lengths(units, len(header["sizes"]))[spatial_axes]


def _get_unit_lengths(units: Sequence[str], ndim: int) -> np.ndarray:
    """Return the lengths in mm of `units`, repeating the last up to `ndim` axes."""
    lengths = [unit_to_mm(unit) for unit in units] or [1.0]
    return np.array((lengths + lengths[-1:] * ndim)[:ndim])


def _read_data(
    path: Path,
    start: int,
    header: _Header,
    shape: tuple[int, ...],
    affine: np.ndarray | None,
) -> Source:
    if (type_name := header["type"].lower()) not in _DTYPES:
        raise InputError(f"'{path}' holds '{header['type']}', not real numbers.")
    dtype = np.dtype(_DTYPES[type_name])
    encoding, skip = header["encoding"].lower(), header.get("byteskip", 0)
    with HeaderFile(path) as file:
        file.seek(start)
        start += sum(map(len, islice(file, header.get("lineskip", 0))))
    if encoding in ("ascii", "text", "txt"):
        with path.open("rb", buffering=0) as text:
            text.seek(start + max(skip, 0))
            values = np.fromfile(text, dtype, sep=" ")
        if values.size != prod(shape):
            raise InputError(
                f"'{path}' holds {values.size:,} of {prod(shape):,} values."
            )
        return assemble_array(shape, dtype, [values])
    if encoding not in _COMPRESSION:
        raise InputError(f"'{path}' has the unsupported encoding '{encoding}'.")
    if dtype.itemsize > 1:
        if (endian := header.get("endian", "").lower()) not in _BYTE_ORDERS:
            raise InputError(f"'{path}' needs 'endian' little or big, got '{endian}'.")
        dtype = dtype.newbyteorder(_BYTE_ORDERS[endian])
    compression = _COMPRESSION[encoding]
    return read_voxels(
        path, shape, dtype, compression, start=start, skip=skip, affine=affine
    )


def read_segments(path: Path) -> list[Segment]:
    """Return the Slicer segments that the header of `path` lists, if any."""
    _, fields, _ = read_header(path)
    keys = takewhile(
        lambda key: f"{key}Name" in fields, map("Segment{}_".format, count())
    )
    return [
        Segment(
            # Before Slicer 4.11, each segment had a layer to itself.
            label=int(fields.get(f"{key}LabelValue", 1)),
            layer=int(fields.get(f"{key}Layer", i)),
            name=fields[f"{key}Name"].replace("\\\\", "\\"),
        )
        for i, key in enumerate(keys)
    ]


def write_segmentation(
    path: Path, labels: Source, grid: Grid, segments: Sequence[Segment]
) -> None:
    """Write `labels` as a one-layer Slicer segmentation, keeping their numbers."""
    extent = " ".join(f"0 {n - 1}" for n in get_storage_geometry(grid)[0][::-1])
    custom_fields = {
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for i, segment in enumerate(segments):
        fields = {
            "Color": " ".join(f"{component / 255:.6g}" for component in segment.color),
            "ColorAutoGenerated": 0,
            "Extent": extent,
            "ID": f"Segment_{segment.label}",
            "LabelValue": segment.label,
            "Layer": 0,
            "Name": " ".join(segment.name.split()).replace("\\", "\\\\"),
            "NameAutoGenerated": 0,
            "Tags": _SLICER_TERMINOLOGY,
        }
        custom_fields |= {
            f"Segment{i}_{key}": str(value) for key, value in fields.items()
        }
    write_image(path, labels, grid, True, custom_fields)
