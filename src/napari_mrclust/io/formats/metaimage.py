"""Read ITK's MetaImage: ``key = value`` lines, with attached or detached data."""

from math import prod
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from ...core.volume import Volume, check_size
from ..axes import (
    LPS_TO_RAS,
    make_affine,
    make_oriented_volume,
    name_channels,
    split_channels,
)
from ..decompression import HeaderFile, decode_header_line, read_voxels
from . import find_data_file

_DTYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
_SYNONYMS = {
    "Position": "Offset",
    "Origin": "Offset",
    "Rotation": "TransformMatrix",
    "Orientation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read `path`; a fourth axis or vector components become channels."""
    header, start = _read_header(path)

    def get_flag(key: str, default: str = "False") -> bool:
        return header.get(key, default).startswith(("T", "t", "1"))

    sizes = [int(n) for n in header["DimSize"].split()]
    component_count = int(header.get("ElementNumberOfChannels", 1))
    check_size(f"'{path}'", sizes[:3], prod(sizes[3:]) * component_count)
    element = header["ElementType"].removesuffix("_ARRAY")
    if element not in _DTYPES or not get_flag("BinaryData", "True") or len(sizes) < 2:
        raise InputError(f"'{path}' is not a binary image of real numbers.")
    dtype = np.dtype(_DTYPES[element])
    dtype = dtype.newbyteorder(">" if get_flag("BinaryDataByteOrderMSB") else "<")
    affine, data_path = _compute_affine(header, len(sizes)), path
    if header["ElementDataFile"].upper() != "LOCAL":
        data_path, start = find_data_file(path, header["ElementDataFile"]), 0
    shape = (
        *(sizes if len(sizes) > 2 else [*sizes, 1])[::-1],
        *[component_count] * (component_count > 1),
    )
    skip = int(header.get("HeaderSize", 0))
    stored = read_voxels(
        data_path,
        shape,
        dtype,
        "zlib" if get_flag("CompressedData") else "raw",
        start=skip if skip > 0 else start,
        skip=min(skip, 0),
        affine=affine if component_count == 1 else None,
    )
    end = len(shape) - (component_count > 1)
    arrays = split_channels(stored, range(end - 3, end))
    is_guessed = not {"Offset", "TransformMatrix"} & set(header)
    return [
        make_oriented_volume(
            str(path), name_channels(name, arrays), affine, is_guessed=is_guessed
        )
    ]


def _read_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the fields and the header's size in bytes; ElementDataFile ends it."""
    header = {}
    with HeaderFile(path) as file:
        for line in file:
            key, _, value = (text.strip() for text in line.partition(b"="))
            field = key.decode("latin-1")
            header[_SYNONYMS.get(field, field)] = decode_header_line(value)
            if field == "ElementDataFile" and {"DimSize", "ElementType"} <= set(header):
                return header, file.tell()
    raise InputError(f"'{path}' does not start with a complete MetaImage header.")


def _compute_affine(header: dict[str, str], ndim: int) -> np.ndarray:
    def parse_array(key: str, default: np.ndarray) -> np.ndarray:
        if key not in header:
            return default
        return np.array(header[key].split(), float).reshape(default.shape)

    spacing = parse_array("ElementSpacing", parse_array("ElementSize", np.ones(ndim)))
    steps = parse_array("TransformMatrix", np.eye(min(ndim, 16))) * spacing[:, None]
    return LPS_TO_RAS @ make_affine(steps, parse_array("Offset", np.zeros(ndim)))
