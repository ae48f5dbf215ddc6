"""Read FreeSurfer MGH, AFNI and Philips PAR/REC, whose headers nibabel parses."""

from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from nibabel.brikhead import AFNIHeader
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype
from nibabel.parrec import PARRECHeader

from ...core.errors import InputError
from ...core.raster import Raster
from ...core.volume import Volume, check_size
from ..axes import (
    LPS_TO_RAS,
    make_oriented_volume,
    make_plane_raster,
    name_channels,
    rescale_lazily,
    split_channels,
)
from ..decompression import (
    get_compression,
    read_first_bytes,
    read_header_text,
    read_voxels,
)
from ..raw import RawFile
from . import find_companion_file

_AFNI_AXES = np.eye(3).repeat(2, axis=0)
"""The scanner axis of each of AFNI's six orientation codes."""


def read_mgh(path: Path, name: str) -> list[Volume]:
    """Read each frame of an MGH or MGZ file as a channel."""
    # nibabel would decompress the whole file to reach a footer of scan settings.
    header = MGHHeader(read_first_bytes(path, header_dtype.itemsize), check=False)
    if header["version"] % 256 != 1:  # the higher bytes encode the intent
        raise InputError(f"'{path}' does not start with an MGH header.")
    shape, affine = tuple(header["dims"][::-1].tolist()), header.get_affine()
    check_size(f"'{path}'", shape[:0:-1], shape[0])
    dtype, affine = header.get_data_dtype(), affine.astype(float)
    stored = read_voxels(
        path, shape, dtype, get_compression(path), skip=DATA_OFFSET, affine=affine
    )
    channels = name_channels(name, split_channels(stored, (1, 2, 3)))
    return [make_oriented_volume(str(path), channels, affine)]


def read_afni(path: Path, name: str) -> list[Volume]:
    """Read each sub-brick of a HEAD and BRIK pair as a scaled channel."""
    header = AFNIHeader.from_fileobj(
        read_header_text(find_companion_file(path, name, ".HEAD"))
    )
    data_path = find_companion_file(path, name, ".BRIK", ".BRIK.gz", ".BRIK.bz2")
    *size, count = header.get_data_shape()
    check_size(f"'{path}'", size, count)
    affine, dtype = _get_afni_affine(header), header.get_data_dtype()
    shape = (count, *size[::-1])
    stored = read_voxels(
        data_path, shape, dtype, get_compression(data_path), affine=affine
    )
    arrays, factors = split_channels(stored, (1, 2, 3)), header.get_data_scaling()
    if factors is not None:
        arrays = [rescale_lazily(a, f, 0) for a, f in zip(arrays, factors, strict=True)]
    return [make_oriented_volume(str(path), name_channels(name, arrays), affine)]


def _get_afni_affine(header: AFNIHeader) -> np.ndarray:
    if "IJK_TO_DICOM_REAL" in header.info:
        return np.array(header.get_affine())
    # Older files have no matrix, and cannot be oblique.
    axes, affine = _AFNI_AXES[header.info["ORIENT_SPECIFIC"]].T, np.eye(4)
    affine[:3, :3] = axes * header.info["DELTA"]
    affine[:3, 3] = axes @ header.info["ORIGIN"]
    return LPS_TO_RAS @ affine


def read_parrec(path: Path, name: str) -> list[Volume]:
    """Read each echo or dynamic as a channel, in the console's displayed values."""
    text = read_header_text(find_companion_file(path, name, ".PAR"))
    header = PARRECHeader.from_fileobj(text, strict_sort=True)
    dims = [int(n) for n in header.get_data_shape()]
    count = prod(dims[3:])
    check_size(f"'{path}'", dims[:3], count)
    stored_shape = tuple(int(n) for n in header.get_rec_shape()[::-1])
    data_path = find_companion_file(path, name, ".REC")
    stored = RawFile(data_path, stored_shape, header.get_data_dtype()).to_raster()
    slice_indices = header.get_sorted_slice_indices().reshape(count, -1)
    slopes, intercepts = (
        scaling.ravel("F").reshape(count, -1)
        for scaling in header.get_data_scaling("dv")
    )
    arrays = [
        make_plane_raster(
            partial(_read_parrec_rows, stored, *table), tuple(dims[2::-1]), np.float32
        )
        for table in zip(slice_indices, slopes, intercepts, strict=True)
    ]
    return [
        make_oriented_volume(
            str(path), name_channels(name, arrays), header.get_affine()
        )
    ]


def _read_parrec_rows(
    stored: Raster,
    slice_indices: np.ndarray,
    slopes: np.ndarray,
    intercepts: np.ndarray,
    k: int,
    rows: slice,
) -> np.ndarray:
    return np.asarray(stored[slice_indices[k], rows] * slopes[k] + intercepts[k])
