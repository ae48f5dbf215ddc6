"""Read OME-Zarr 0.4 to 0.6 lazily from a local directory, and write version 0.5.

yaozarrs is not used. It has no model of 0.6, and its writer takes each level as a
separate array, so lazy labels would be computed again for every level.
"""

from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from nibabel.orientations import io_orientation
from numpy.typing import DTypeLike
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from ...core.errors import Cancelled, InputError
from ...core.grid import Grid
from ...core.memory import MEMORY_BUDGET_BYTES, TILE_VOXELS
from ...core.raster import Raster, Source, get_chunk_shape, read_region
from ...core.regions import Region, Shape, get_region_shape, list_regions, make_chunks
from ...core.volume import Volume, check_size, make_unique_names, quote_names
from ...engine.sampling import count_blocks
from ...engine.spill import SpillArray
from ...engine.tasks import run_tasks
from ..axes import (
    LPS_TO_RAS,
    find_unit_length,
    get_storage_geometry,
    make_affine,
    make_oriented_volume,
    name_channels,
    split_channels,
    to_grid_order,
    to_storage_order,
)
from ..decompression import check_header_size, make_read_error, make_truncation_error
from ..raw import FileVersion
from . import ZARR_METADATA, IncompleteStudyError, find_label_images
from .zarr_chunks import ChunkFiles

type _Metadata = dict[str, Any]
"""A JSON object of Zarr attributes."""

_MAX_SHARD_VOXELS = 4 * TILE_VOXELS
"""Maximum voxels of a shard that is read whole; larger ones are read by chunk."""
_MAX_EMPTY_VOXELS = 2**33
"""Maximum voxels of an array with no chunk files; a larger one counts as damaged."""
_TRANSFORMS_KEY = "coordinateTransformations"
_DIMENSIONLESS_UNITS = ("", "pixel", "pixels", "px", "voxel", "voxels")
_GEOMETRY_KEY = "mrclust"
"""Attribute for what OME-Zarr cannot store: rotation and the source's axis order."""

_RAS_DIRECTIONS = {
    "left-to-right": (1, 0, 0),
    "right-to-left": (-1, 0, 0),
    "posterior-to-anterior": (0, 1, 0),
    "anterior-to-posterior": (0, -1, 0),
    "inferior-to-superior": (0, 0, 1),
    "superior-to-inferior": (0, 0, -1),
}
"""The values of an axis's ``orientation`` (NGFF RFC-4) that apply to a biped.

RFC-4 does not relate them to the translation. Its reference implementation,
ngff-zarr, stores ITK's origin there: the first voxel's LPS coordinates as x, y and z,
whichever way the axes run.
"""

_MAX_TILE_VALUES = 4 * TILE_VOXELS
"""Maximum values in one written tile, over all channels."""
_MAX_CHUNK_VOXELS = 2**20
"""Maximum voxels per written chunk; in smaller ones zarr's overhead dominates."""
_MAX_COARSEST_LENGTH = 128
"""Maximum voxels along any axis of the coarsest pyramid level."""


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read the first multiscale image; channels and time points become channels."""
    root = _open_zarr(path)
    if isinstance(root, zarr.Array):
        bare = Volume.from_arrays(_make_raster(path, root))
        arrays = name_channels(name, list(bare.channels.values()), bare.color)
        return [replace(bare, channels=arrays)]
    attributes: Any = root.attrs.asdict()
    ome = _get_ome_attributes(root)
    if "bioformats2raw.layout" in ome and "multiscales" not in ome:
        return _read_series(path, name)
    if not ome.get("multiscales"):
        if label_paths := find_label_images(path):
            return [v for p in label_paths for v in read_volumes(p, p.name)]
        raise InputError(f"'{path}' is a Zarr group without OME-Zarr multiscales.")
    image = ome["multiscales"][0]
    level_paths = [
        _join_relative_path(path, level["path"]) for level in image["datasets"]
    ]
    rasters = [
        _make_raster(directory, _open_zarr(directory)) for directory in level_paths
    ]
    shape = rasters[0].shape
    axes = _get_axes(image) or list("tczyx"[-len(shape) :])
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]
    spatial_axes = _find_spatial_axes(path, axes, len(shape))
    size = tuple(1 if axis is None else shape[axis] for axis in spatial_axes)
    check_size(f"'{path}'", size, prod(shape) // max(prod(size), 1))
    if prod(size) > _MAX_EMPTY_VOXELS and _has_no_chunks(level_paths[0]):
        raise make_truncation_error(path, prod(shape) * rasters[0].dtype.itemsize)
    levels = [split_channels(raster, spatial_axes) for raster in rasters]
    names = _get_channel_names(name, ome, levels[0])
    notes: tuple[str, ...] = ()
    if _GEOMETRY_KEY in attributes:
        geometry = attributes[_GEOMETRY_KEY]
        grid = Grid(size, np.array(geometry["affine"], float).reshape(4, 4))
        assumed_ras = bool(geometry.get("assumed_ras"))
        if geometry["orientation"] is None:
            return [_make_pyramid_volume(grid, names, levels)]
        grid = replace(grid, orientation=np.array(geometry["orientation"], int))
        levels = [
            [to_storage_order(array, grid) for array in level] for level in levels
        ]
        affine = get_storage_geometry(grid)[1]
    else:
        directions = _get_directions(axes, spatial_axes) or _inherit_directions(path)
        affine = _compute_affine(path, image, axes, spatial_axes, directions)
        assumed_ras = not directions
        notes = (
            f"'{name}' does not say how the subject lay; x, y and z are taken to run "
            "right, anterior and superior.",
        ) * assumed_ras
    first = dict(zip(names, levels[0], strict=True))
    grid = make_oriented_volume(str(path), first, affine).grid
    grid = replace(grid, assumed_ras=assumed_ras)
    levels = [[to_grid_order(array, grid) for array in level] for level in levels]
    return [replace(_make_pyramid_volume(grid, names, levels), notes=notes)]


def _read_series(path: Path, name: str) -> list[Volume]:
    """Read a bioformats2raw container, whose series are not channels of one image."""
    series_names = []
    if _find_metadata_files(path / "OME"):
        series_names = _get_ome_attributes(_open_zarr(path / "OME")).get("series", [])
    series_names = series_names or list(
        takewhile(lambda number: _find_metadata_files(path / number), map(str, count()))
    )
    first, *others = series_names or ["0"]
    volumes = read_volumes(_join_relative_path(path, first), name)
    if not others:
        return volumes
    for other in others:
        volumes += read_volumes(
            _join_relative_path(path, other), f"{name} series {other}"
        )
    raise IncompleteStudyError(
        f"'{path}' holds {len(series_names)} series; open one, such as "
        f"'{path / first}', or choose channels among "
        f"{quote_names([n for volume in volumes for n in volume.names][:8])}.",
        volumes,
    )


def _get_ome_attributes(group: zarr.Group) -> _Metadata:
    attributes: _Metadata = group.attrs.asdict()
    return dict(attributes.get("ome", attributes))


def _make_pyramid_volume(
    grid: Grid, names: list[str], levels: list[list[Source]]
) -> Volume:
    coarser = [level for level in levels[1:] if len(level) == len(names)]
    pyramid = {name: [level[i] for level in coarser] for i, name in enumerate(names)}
    channels = dict(zip(names, levels[0], strict=True))
    return Volume(channels, grid, pyramid=pyramid if coarser else {})


def _open_zarr(directory: Path) -> Any:
    metadata_files = _find_metadata_files(directory)
    if not metadata_files:
        raise InputError(f"'{directory}' is not Zarr: it has no zarr.json or .zarray.")
    for file in metadata_files:
        check_header_size(file, file.stat().st_size)
    store = LocalStore(directory.resolve(), read_only=True)
    version: Any = 3 if metadata_files[0].name == "zarr.json" else 2
    return zarr.open(store, mode="r", zarr_format=version, use_consolidated=False)


def _find_metadata_files(directory: Path) -> list[Path]:
    return [directory / name for name in ZARR_METADATA if (directory / name).is_file()]


def _join_relative_path(path: Path, relative_path: str) -> Path:
    if Path(relative_path).anchor or ".." in Path(relative_path).parts:
        raise InputError(
            f"'{path}' has the level path '{relative_path}', outside its directory."
        )
    return path / relative_path


def _has_no_chunks(directory: Path) -> bool:
    return not any(
        p.is_file() and p.name not in ZARR_METADATA for p in directory.rglob("*")
    )


def _make_raster(directory: Path, array: zarr.Array) -> Raster:
    # Decoding a pickle would run whatever the file says.
    if "pickle" in repr((array.filters, array.compressors)).lower():
        raise InputError(f"'{directory}' holds pickled Python objects, not voxels.")
    dtype = np.dtype(array.dtype).newbyteorder("=")
    if (chunk_bytes := prod(array.chunks) * dtype.itemsize) > MEMORY_BUDGET_BYTES:
        raise InputError(
            f"'{directory}' has chunks of {chunk_bytes:,} bytes; "
            f"up to {MEMORY_BUDGET_BYTES:,} are supported."
        )
    shards = array.shards
    block = shards if shards and prod(shards) <= _MAX_SHARD_VOXELS else array.chunks
    chunk_shape = tuple(map(min, block, array.shape, strict=True))
    version = FileVersion(_find_metadata_files(directory)[0])
    chunks = ChunkFiles.wrap_array(directory.resolve(), array)
    return Raster(
        partial(_read_chunks, version, chunks), tuple(array.shape), dtype, chunk_shape
    )


def _read_chunks(
    version: FileVersion, array: ChunkFiles | zarr.Array, region: Region
) -> np.ndarray:
    version.check_unchanged()
    try:
        values = np.asarray(array[region])
    except Cancelled:
        raise
    except Exception as error:  # each codec raises its own exception types
        raise make_read_error(version.path.parent, error) from error
    return np.asarray(values, values.dtype.newbyteorder("="))


def _get_axes(image: _Metadata) -> Any:
    """Return the axes of `image`; from 0.6 on, of its levels' coordinate system."""
    if "coordinateSystems" not in image:
        return image.get("axes")
    systems = {system["name"]: system["axes"] for system in image["coordinateSystems"]}
    return systems[image["datasets"][0][_TRANSFORMS_KEY][0]["output"]["name"]]


def _find_spatial_axes(
    path: Path, axes: list[_Metadata], ndim: int
) -> list[int | None]:
    """Return the indices of z, y and x in `axes`; z is None for a 2D image."""
    names = [str(axis["name"]).lower() for axis in axes]
    indices: list[int | None] = [names.index(n) for n in "zyx" if n in names]
    if len(indices) < 2:
        indices = [i for i, axis in enumerate(axes) if axis.get("type") == "space"]
    if len(axes) != ndim or len(indices) not in (2, 3):
        raise InputError(
            f"'{path}' must name its {ndim} axes, two or three of them spatial, "
            f"got {names}."
        )
    return indices if len(indices) == 3 else [None, *indices]


def _get_directions(
    axes: list[_Metadata], spatial_axes: list[int | None]
) -> list[tuple[int, int, int]]:
    """Return the RAS direction of x, y and any z; none unless each is stated."""
    orientations = [
        axes[a].get("orientation") for a in spatial_axes[::-1] if a is not None
    ]
    values = [o.get("value", "") if isinstance(o, dict) else "" for o in orientations]
    directions = [
        _RAS_DIRECTIONS[value] for value in values if value in _RAS_DIRECTIONS
    ]
    return directions if len(directions) == len(values) else []


def _inherit_directions(path: Path) -> list[tuple[int, int, int]]:
    """Return the directions of the image whose ``labels`` group holds `path`."""
    group = path.absolute().parent
    if group.name != "labels" or not _find_metadata_files(group.parent):
        return []
    images = _get_ome_attributes(_open_zarr(group.parent)).get("multiscales")
    axes = _get_axes(images[0]) if images else None
    if not axes or not all(isinstance(axis, dict) for axis in axes):
        return []
    return _get_directions(axes, _find_spatial_axes(group.parent, axes, len(axes)))


def _compute_affine(
    path: Path,
    image: _Metadata,
    axes: list[_Metadata],
    spatial_axes: list[int | None],
    directions: list[tuple[int, int, int]],
) -> np.ndarray:
    """Return the affine from (i, j, k) to RAS mm; see `_RAS_DIRECTIONS`."""
    steps = image["datasets"][0].get(_TRANSFORMS_KEY, [])
    if "coordinateSystems" in image:  # its own transforms lead to other systems
        steps = steps[0].get("transformations", steps)
    else:
        steps = [*steps, *image.get(_TRANSFORMS_KEY, ())]
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    for step in steps:
        scale = scale * step.get("scale", 1)
        shift = shift * step.get("scale", 1) + step.get("translation", 0)
    indices = [axis for axis in spatial_axes[::-1] if axis is not None]
    lengths = [_get_unit_length(path, axes[index]) for index in indices]
    spacing, origin = scale[indices] * lengths, shift[indices] * lengths
    if not directions:
        affine = np.diag([*spacing, 1.0, 1.0][:4])
        affine[: len(origin), 3] = origin
        return affine
    lps_directions = np.array(directions) @ LPS_TO_RAS[:3, :3]
    return LPS_TO_RAS @ make_affine(lps_directions * spacing[:, None], origin)


def _get_unit_length(path: Path, axis: _Metadata) -> float:
    unit = str(axis.get("unit") or "")
    length = 1.0 if unit.casefold() in _DIMENSIONLESS_UNITS else find_unit_length(unit)
    if length is None:
        raise InputError(
            f"Axis '{axis['name']}' of '{path}' has the unit '{unit}', which is not a "
            "known unit of length."
        )
    return length


def _get_channel_names(name: str, ome: _Metadata, arrays: list[Source]) -> list[str]:
    labels = [c.get("label") for c in (ome.get("omero") or {}).get("channels", ())]
    if len(labels) == len(arrays) > 1 and all(labels):
        return make_unique_names(map(str, labels))
    return list(name_channels(name, arrays))


def write_image(path: Path, array: Source, grid: Grid, labels: bool) -> None:
    """Write a (z, y, x) or (n, z, y, x) array on the grid's own axes."""
    shape = tuple(array.shape)
    tile = _compute_tile_shape(shape, get_chunk_shape(array))
    pyramid = Pyramid(path, shape, array.dtype, tile, grid, labels)
    pyramid.write_level(array)
    pyramid.finish()


class Pyramid:
    """A writer of a multiscale image that accepts tiles in any order.

    Coarser levels subsample labels and average other values. Each side of `tile` must
    be even, or span the image.
    """

    def __init__(
        self,
        path: Path,
        shape: Shape,
        dtype: DTypeLike,
        tile: Shape,
        grid: Grid,
        labels: bool,
    ) -> None:
        leading_ndim, factors = len(shape) - 3, _compute_level_factors(grid)
        attributes = _make_attributes(
            path.name.split(".")[0], grid, leading_ndim, factors, labels
        )
        store = LocalStore(path)
        self._group = zarr.create_group(store, zarr_format=3, attributes=attributes)
        self._path, self._labels = path, labels
        self._dtype = np.dtype(dtype).newbyteorder("=")
        self._factors = [(1,) * leading_ndim + factor for factor in factors]
        self._create_level(0, shape, tile)

    def add(self, region: Region, values: np.ndarray) -> None:
        """Write the tile `values` at `region`. Thread-safe."""
        # Zarr reads a missing chunk as 0, but an array with none would look truncated.
        is_blank = not values.view(f"u{values.itemsize}").max()
        if not is_blank or not any(s.start for s in region):
            self._array[region] = values
        if self._next_level:
            steps = self._factors[self._level]
            axes = zip(region, steps, strict=True)
            coarse_region = tuple(slice(s.start // n, -(-s.stop // n)) for s, n in axes)
            coarse_values = (
                np.zeros(get_region_shape(coarse_region), self._dtype)
                if is_blank
                else _downsample_tile(values, steps, self._labels)
            )
            self._next_level.write(coarse_region, coarse_values)

    def write_level(self, array: Source) -> None:
        """Compute and write every tile of `array` at the current level."""
        regions = list_regions(make_chunks(array.shape, self._tile))
        # A cluster's workers cannot see the temporary file of a coarser level.
        stage, local = f"Writing {self._path.name}", self._level > 0
        run_tasks(
            partial(read_region, array), regions, stage, collect=self.add, local=local
        )

    def finish(self) -> None:
        """Write the coarser levels, after all full-resolution tiles."""
        while self._next_level:
            array = self._next_level.to_source()
            self._create_level(
                self._level + 1,
                array.shape,
                _compute_tile_shape(array.shape, get_chunk_shape(array)),
            )
            self.write_level(array)

    def _create_level(self, level: int, shape: Shape, tile: Shape) -> None:
        array = self._group.create_array(
            str(level),
            shape=shape,
            dtype=self._dtype,
            chunks=_compute_chunk_shape(shape, tile),
            fill_value=0,
            compressors=_select_codecs(self._labels),
            dimension_names=list("czyx"[-len(shape) :]),
            config={"write_empty_chunks": True},
        )
        self._array = ChunkFiles.wrap_array(self._path / str(level), array)
        self._level, self._tile = level, tile
        self._next_level: SpillArray | None = None
        if level < len(self._factors):
            coarse_shape = count_blocks(shape, self._factors[level])
            self._next_level = SpillArray(coarse_shape, self._dtype, self._path.parent)


def _select_codecs(labels: bool) -> list[BytesBytesCodec]:
    """Use Zstandard for labels only: on other maps it is slow and gains little."""
    if labels:
        return [ZstdCodec(level=1, checksum=True)]
    return [BloscCodec(cname="lz4", shuffle="noshuffle"), Crc32cCodec()]


def _compute_level_factors(grid: Grid) -> list[Shape]:
    """Return each level's downsampling factors; the finest axes are halved first."""
    shape, spacing, factors = np.array(grid.shape), np.array(grid.spacing), []
    while shape.max() > _MAX_COARSEST_LENGTH:
        finest = spacing[shape > _MAX_COARSEST_LENGTH].min()
        factor = 1 + ((shape > 1) & (spacing < 2 * finest))
        factors.append(tuple(factor.tolist()))
        shape, spacing = -(-shape // factor), spacing * factor
    return factors


def _compute_tile_shape(shape: Shape, unit: Shape) -> Shape:
    """Return a tile shape that is a multiple of `unit` and of 2, or spans an axis.

    It is found by halving `shape`, which minimizes the padding of the edge chunks.
    """
    leading_shape, size = (
        tuple(map(min, unit[:-3], shape[:-3], strict=True)),
        np.array(shape[-3:]),
    )
    tile, step = size.copy(), np.lcm(unit[-3:], 2)
    max_voxels = min(_MAX_CHUNK_VOXELS, _MAX_TILE_VALUES // prod(leading_shape))
    while tile.prod() > max_voxels and (tile > step).any():
        axis = (tile * (tile > step)).argmax()
        tile[axis] = -(-tile[axis] // (2 * step[axis])) * step[axis]
    return (*leading_shape, *tile.tolist())


def _compute_chunk_shape(shape: Shape, tile: Shape) -> Shape:
    """Return a divisor of `tile` with at most `_MAX_CHUNK_VOXELS`, if possible."""
    chunk, is_whole = np.array(tile[-3:]), np.equal(tile[-3:], shape[-3:])
    while chunk.prod() > _MAX_CHUNK_VOXELS:
        can_halve = (chunk % 2 == 0) | (is_whole & (chunk > 1))
        if not can_halve.any():
            break
        axis = (chunk * can_halve).argmax()
        chunk[axis] = -(-chunk[axis] // 2)
    return (*[1] * (len(shape) - 3), *chunk.tolist())


def _downsample_tile(values: np.ndarray, steps: Shape, labels: bool) -> np.ndarray:
    if labels:
        return values[tuple(slice(None, None, step) for step in steps)]
    reduced, dtype = values, np.result_type(values.dtype, np.float32)
    for axis in np.flatnonzero(np.array(steps) == 2):
        rows = np.moveaxis(reduced, axis, 0)
        sums, pairs = np.empty_like(rows[::2], dtype), len(rows) // 2
        np.add(rows[:-1:2], rows[1::2], out=sums[:pairs], dtype=dtype)
        np.multiply(rows[2 * pairs :], 2, out=sums[pairs:], dtype=dtype)
        reduced = np.moveaxis(sums, 0, axis)
    reduced /= prod(steps)
    return reduced if values.dtype.kind == "f" else np.rint(reduced)


def _make_attributes(
    name: str, grid: Grid, leading_ndim: int, factors: list[Shape], labels: bool
) -> _Metadata:
    spatial_axes: list[dict[str, object]] = [
        {"name": axis, "type": "space", "unit": "millimeter"} for axis in "zyx"
    ]
    first_voxel = np.array(grid.origin)
    if grid.in_scanner_space and not grid.assumed_ras:
        first_voxel = (LPS_TO_RAS @ grid.affine)[2::-1, 3] + 0.0
        for axis, value in zip(spatial_axes, _name_directions(grid), strict=True):
            axis["orientation"] = {"type": "anatomical", "value": value}
    datasets = []
    for level, steps in enumerate(np.cumprod([(1, 1, 1), *factors], axis=0)):
        scale = steps * grid.spacing
        # A mean lies between the voxels that it comes from.
        origin = first_voxel + (0 if labels else 0.5) * (scale - grid.spacing)
        transforms = [
            {"type": "scale", "scale": [1.0] * leading_ndim + scale.tolist()},
            {
                "type": "translation",
                "translation": [0.0] * leading_ndim + origin.tolist(),
            },
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transforms})
    image = {
        "name": name,
        "axes": [*[{"name": "c", "type": "channel"}] * leading_ndim, *spatial_axes],
        "datasets": datasets,
        "type": "nearest" if labels else "mean",
    }
    ome: _Metadata = {"version": "0.5", "multiscales": [image]}
    if labels:
        ome["image-label"] = {}
    order = None if grid.orientation is None else grid.orientation.astype(int).tolist()
    geometry = {"affine": grid.affine.tolist(), "orientation": order}
    return {"ome": ome, _GEOMETRY_KEY: geometry | {"assumed_ras": grid.assumed_ras}}


def _name_directions(grid: Grid) -> list[str]:
    """Return the `_RAS_DIRECTIONS` key that is nearest to each of z, y and x."""
    names = {direction: name for name, direction in _RAS_DIRECTIONS.items()}
    return [
        names[tuple(sign * np.eye(3, dtype=int)[ras_axis])]
        for ras_axis, sign in io_orientation(grid.affine).astype(int)[::-1]
    ]
