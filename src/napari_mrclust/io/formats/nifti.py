"""Read NIfTI-1, NIfTI-2 and Analyze, as one file or a pair, and write NIfTI."""

from dataclasses import replace
from math import prod
from operator import itemgetter
from pathlib import Path

import nibabel as nib
import numpy as np

from ...core.errors import InputError
from ...core.grid import Grid
from ...core.raster import Source, convert_source
from ...core.volume import Volume, check_size
from ..axes import (
    get_storage_geometry,
    make_oriented_volume,
    name_channels,
    rescale_lazily,
    split_channels,
    to_storage_order,
)
from ..decompression import (
    check_header_size,
    get_compression,
    read_first_bytes,
    read_voxels,
)
from ..raw import write_array
from . import NIFTI, find_companion_file

_GEOMETRY_FIELDS = [
    "qform_code",
    "sform_code",
    "quatern_b",
    "quatern_c",
    "quatern_d",
    "qoffset_x",
    "qoffset_y",
    "qoffset_z",
    "srow_x",
    "srow_y",
    "srow_z",
]
_MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
"""Millimetres per unit, by the header's codes for metres and microns."""


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read each 3D volume of `path` as a channel; lazily, if uncompressed."""
    is_single_file = path.name.lower().endswith(NIFTI.suffixes)
    header_path = (
        path if is_single_file else find_companion_file(path, name, ".hdr", ".hdr.gz")
    )
    data_path = (
        path if is_single_file else find_companion_file(path, name, ".img", ".img.gz")
    )
    header = _read_header(header_path)
    dims, dtype = header.get_data_shape(), header.get_data_dtype()
    size, count = (*dims, 1, 1)[:3], prod(dims[3:])
    check_size(f"'{path}'", size, count)
    if dtype.kind not in "iuf" and not dtype.names:
        raise InputError(f"'{path}' holds {dtype.name} values, not real numbers.")
    geometry, offset = None, header.get_data_offset()
    if isinstance(header, nib.Nifti1Header):
        affine, geometry = header.get_best_affine(), _copy_geometry(header)
        affine[:3] *= _MM_BY_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1)
        offset = max(offset, header.single_vox_offset * is_single_file)
        is_guessed = not (header["qform_code"] or header["sform_code"])
    else:
        spm_affine = _read_spm_affine(header_path, name)
        is_guessed = spm_affine is None
        affine = (
            np.array(header.get_best_affine()) if spm_affine is None else spm_affine
        )
    shape = (count, *size[::-1])
    stored = read_voxels(
        data_path, shape, dtype, get_compression(data_path), skip=offset, affine=affine
    )
    arrays = split_channels(stored, (1, 2, 3))
    if dtype.names:
        arrays = [
            convert_source(a, np.uint8, itemgetter(c)) for a in arrays for c in "RGB"
        ]
    else:
        arrays = [rescale_lazily(a, *header.get_slope_inter()) for a in arrays]
    color = bool(dtype.names) and count == 1
    channels = name_channels(name, arrays, color)
    volume = make_oriented_volume(str(path), channels, affine, geometry, is_guessed)
    lacks_xform = is_guessed and geometry is not None
    note = (
        f"'{name}' has no qform or sform; its axes are taken to run left, anterior "
        "and superior."
    )
    return [replace(volume, color=color, notes=(note,) * lacks_xform)]


def write_image(path: Path, array: Source, grid: Grid, labels: bool) -> None:
    """Write a (z, y, x) or (n, z, y, x) array in the storage order of its source."""
    shape, affine = get_storage_geometry(grid)
    leading_shape = tuple(array.shape[:-3])
    if grid.header is None:
        header = nib.Nifti1Header() if max(shape) < 2**15 else nib.Nifti2Header()
        header.set_data_shape(shape[::-1])
        code = "scanner" if grid.in_scanner_space else "aligned"
        header.set_qform(affine, code)
        header.set_sform(affine, code)
        header.set_xyzt_units("mm")
    else:
        header = grid.header.copy()
    if leading_shape:
        spacing = header["pixdim"][:4].copy()
        header.set_data_shape((*shape[::-1], *leading_shape))
        header["pixdim"][:4] = spacing
    header.set_data_dtype(array.dtype)
    header.set_intent("label" if labels else "none")
    header.set_slope_inter(1, 0)
    header["magic"], header["vox_offset"] = (
        header.single_magic,
        header.single_vox_offset,
    )
    prefix = header.as_byteswapped("<").binaryblock.ljust(
        header.single_vox_offset, b"\0"
    )
    with path.open("wb") as file:
        write_array(
            file,
            to_storage_order(array, grid),
            gzip=path.suffix.lower() == ".gz",
            stage=f"Writing {path.name}",
            prefix=prefix,
        )


def _read_header(path: Path) -> nib.Nifti1Header | nib.Spm2AnalyzeHeader:
    """Read the fixed header only: extensions are unbounded, and hold no geometry."""
    block = read_first_bytes(path, nib.Nifti2Header.sizeof_hdr)
    for header_class in (nib.Nifti1Header, nib.Nifti2Header, nib.Spm2AnalyzeHeader):
        if header_class.may_contain_header(block):
            header = header_class(block[: header_class.sizeof_hdr], check=False)
            # nibabel's own repair would print what it finds.
            sizes = np.abs(header["pixdim"][1:4])
            header["pixdim"][1:4] = np.where(sizes > 0, sizes, 1)
            if isinstance(header, nib.Nifti1Header):
                header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
                for code in ("qform_code", "sform_code"):
                    header[code] *= int(header[code]) in nib.nifti1.xform_codes
            return header
    raise InputError(f"'{path}' does not start with a NIfTI or Analyze header.")


def _copy_geometry(header: nib.Nifti1Header) -> nib.Nifti1Header:
    """Copy the geometry of `header` to a blank one, so no free text reaches outputs."""
    is_nifti2 = isinstance(header, nib.Nifti2Header)
    geometry = nib.Nifti2Header() if is_nifti2 else nib.Nifti1Header()
    for field in _GEOMETRY_FIELDS:
        geometry[field] = header[field]
    geometry.set_data_shape(header.get_data_shape()[:3])
    geometry["pixdim"][:4] = header["pixdim"][:4]
    geometry["xyzt_units"] = header["xyzt_units"] % 8
    return geometry


def _read_spm_affine(path: Path, name: str) -> np.ndarray | None:
    """Read the affine in SPM's .mat file for an Analyze image; None without one."""
    try:
        mat_path = find_companion_file(path, name, ".mat")
    except InputError:
        return None
    check_header_size(mat_path, mat_path.stat().st_size)
    files = nib.Spm2AnalyzeImage.make_file_map(
        {"header": str(path), "image": str(path), "mat": str(mat_path)}
    )
    return np.array(nib.Spm2AnalyzeImage.from_file_map(files).affine)
