"""Read MINC 1, which is NetCDF, and MINC 2, which is HDF5."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from isal import igzip
from nibabel.minc1 import Minc1File
from nibabel.minc2 import Minc2File
from scipy.io import netcdf_file

from ...core.errors import InputError
from ...core.memory import MEMORY_BUDGET_BYTES, TILE_VOXELS
from ...core.raster import Raster, Source
from ...core.regions import Region, Shape, list_regions, make_chunks
from ...core.volume import Volume, check_size
from ..axes import make_oriented_volume, name_channels, split_channels
from ..decompression import (
    MAX_DEFLATE_RATIO,
    HeaderFile,
    assemble_array,
    get_compression,
    make_truncation_error,
    read_first_bytes,
)
from ..raw import FileVersion

_NETCDF_MAGIC, _HDF5_MAGIC = b"CDF", b"\x89HD"
_HDF5_IMAGE_PATH = "minc-2.0/image/0/image"


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read each time point of `path` as a channel, in scaled values."""
    if read_first_bytes(path, 3) not in (_NETCDF_MAGIC, _HDF5_MAGIC):
        raise InputError(f"'{path}' does not start with a MINC header.")
    if get_compression(path) == "raw":
        return [_read_volume(path, path, name)]
    with TemporaryDirectory(prefix="mrclust-") as directory:
        uncompressed_path = Path(directory, path.stem)
        with igzip.open(path) as compressed, uncompressed_path.open("wb") as file:
            shutil.copyfileobj(compressed, file)
        return [_read_volume(path, uncompressed_path, name)]


def _read_volume(path: Path, uncompressed_path: Path, name: str) -> Volume:
    shape, affine, chunk, axes = _query_file(uncompressed_path, _get_layout)
    if sum(axis.endswith("space") for axis in axes[-3:]) < 3:
        raise InputError(
            f"'{path}' has the axes {', '.join(axes)}; the last three must be spatial."
        )
    check_size(f"'{path}'", shape[:-4:-1], prod(shape[:-3]))
    size, affine = 4 * prod(shape), affine[:, [2, 1, 0, 3]]
    if prod(shape) > MAX_DEFLATE_RATIO * uncompressed_path.stat().st_size:
        raise make_truncation_error(path, size)
    unit = (*[1] * (len(shape) - 1), shape[-1])
    raster = Raster(
        partial(_read_region, FileVersion(uncompressed_path)),
        shape,
        np.dtype(np.float32),
        unit,
    )
    stored: Source = raster
    if chunk or uncompressed_path != path:
        slabs = _iterate_slabs(path, raster, chunk[-3] if chunk else 1)
        stored = assemble_array(shape, raster.dtype, slabs, affine)
    arrays = split_channels(stored, range(len(shape) - 3, len(shape)))
    return make_oriented_volume(str(path), name_channels(name, arrays), affine)


def _iterate_slabs(path: Path, raster: Raster, depth: int) -> Iterator[np.ndarray]:
    """Yield slabs of whole chunks, `depth` slices thick, to decompress each once."""
    *leading_shape, _, rows, columns = raster.shape
    if 4 * rows * columns > MEMORY_BUDGET_BYTES:
        raise InputError(
            f"'{path}' has slices of more than {MEMORY_BUDGET_BYTES:,} bytes."
        )
    depth *= max(TILE_VOXELS // (depth * rows * columns), 1)
    # Real values pass through float64.
    depth = min(depth, max(MEMORY_BUDGET_BYTES // (16 * rows * columns), 1))
    slab = (*[1] * len(leading_shape), depth, rows, columns)
    return map(raster.read, list_regions(make_chunks(raster.shape, slab)))


def _query_file[Output](path: Path, query: Callable[..., Output]) -> Output:
    """Open `path`; return ``query(minc_file, compressed_chunk_shape, axis_names)``."""
    if read_first_bytes(path, 3) == _HDF5_MAGIC:
        import h5py

        with h5py.File(path, "r") as file:
            image = file[_HDF5_IMAGE_PATH]
            if not image.id.get_storage_size():
                raise make_truncation_error(path, image.nbytes)
            chunk = image.chunks if image.compression else None
            axes = image.attrs["dimorder"].decode().split(",")[: image.ndim]
            return query(Minc2File(file), chunk, axes)
    with HeaderFile(path) as handle, netcdf_file(handle, mmap=True) as file:
        return query(Minc1File(file), None, file.variables["image"].dimensions)


def _get_layout(
    minc: Minc1File, chunk: Shape | None, axes: Sequence[str]
) -> tuple[Shape, np.ndarray, Shape | None, Sequence[str]]:
    return tuple(minc.get_data_shape()), minc.get_affine(), chunk, axes


def _read_region(version: FileVersion, region: Region) -> np.ndarray:
    version.check_unchanged()
    return _query_file(
        version.path,
        lambda minc, *_: np.array(minc.get_scaled_data(region), np.float32),
    )
