"""Convert between a file's axes and units, and (S, A, R) channels in millimetres.

A stored array is indexed (k, j, i), with the file's fastest axis last. Reorienting it
only flips and transposes axes; nothing is interpolated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import product
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.raster import (
    Raster,
    Source,
    as_3d,
    convert_source,
    slice_source,
    transpose_source,
)
from ..core.regions import Region, Shape, get_region_shape
from ..core.volume import Volume

if TYPE_CHECKING:
    from nibabel import Nifti1Header

IDENTITY_ORIENTATION = np.array([[0, 1], [1, 1], [2, 1]])
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""Converts the scanner coordinates of DICOM and ITK to RAS; its own inverse."""
_SI_EXPONENTS = {
    "yocto": -24, "zepto": -21, "atto": -18, "femto": -15, "pico": -12, "nano": -9,
    "micro": -6, "milli": -3, "centi": -2, "deci": -1, "": 0, "deca": 1, "hecto": 2,
    "kilo": 3, "mega": 6, "giga": 9, "tera": 12, "peta": 15, "exa": 18,
    "zetta": 21, "yotta": 24,
}  # fmt: skip
_MM_PER_UNIT = {
    **{
        prefix + spelling: float(f"1e{exponent + 3}")
        for prefix, exponent in _SI_EXPONENTS.items()
        for spelling in ("meter", "meters", "metre", "metres")
    },
    "fm": 1e-12,
    "pm": 1e-9,
    "nm": 1e-6,
    "mm": 1.0,
    "cm": 10.0,
    "dm": 100.0,
    "m": 1e3,
    "km": 1e6,
    **dict.fromkeys(("um", "μm", "\\u00b5m", "micron", "microns"), 1e-3),
    **dict.fromkeys(("å", "\\u00c5", "angstrom", "angstroms", "ångström"), 1e-7),
    **dict.fromkeys(("in", "inch", "inches"), 25.4),
    **dict.fromkeys(("ft", "foot", "feet"), 304.8),
    **dict.fromkeys(("yd", "yard"), 914.4),
    **dict.fromkeys(("mi", "mile"), 1_609_344.0),
    **dict.fromkeys(("pc", "parsec"), 3.085677581491367e19),
}


def make_oriented_volume(
    name: str,
    channels: Mapping[str, Source],
    affine: np.ndarray,
    header: Nifti1Header | None = None,
    is_guessed: bool = False,
) -> Volume:
    """Reorient arrays from their file's storage order to an (S, A, R) volume.

    Parameters
    ----------
    name
        The file, for messages.
    channels
        Arrays indexed (k, j, i): the file's fastest axis comes last.
    affine
        Maps (i, j, k, 1) to RAS mm.
    header, guessed
        See `Grid`.
    """
    if not _is_invertible(affine):
        raise InputError(
            f"'{name}' has no usable voxel size or orientation in its header."
        )
    stored_shape = tuple(next(iter(channels.values())).shape)
    grid = make_oriented_grid(
        stored_shape, affine, _import_orientations().io_orientation(affine), header
    )
    reoriented = {key: to_grid_order(array, grid) for key, array in channels.items()}
    # One copy here lets every later pass read contiguous memory.
    reoriented |= {
        k: np.ascontiguousarray(a)
        for k, a in reoriented.items()
        if isinstance(a, np.ndarray)
    }
    return Volume(reoriented, replace(grid, assumed_position=is_guessed))


def make_affine(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return the 4 x 4 affine of an `origin` and two or more axis `steps`, as rows."""
    steps, origin, affine = steps[:3, :3], origin[:3], np.eye(4)
    affine[: steps.shape[1], : len(steps)] = steps.T
    affine[: len(origin), 3] = origin
    if len(steps) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return affine


def allocate_oriented(shape: Shape, dtype: np.dtype, affine: np.ndarray) -> np.ndarray:
    """Return a (..., k, j, i) view of a new array that is contiguous as (S, A, R)."""
    if not _is_invertible(affine):
        return np.empty(shape, dtype)
    grid = make_oriented_grid(
        shape[-3:], affine, _import_orientations().io_orientation(affine), None
    )
    return np.asarray(
        to_storage_order(np.empty((*shape[:-3], *grid.shape), dtype), grid)
    )


def make_oriented_grid(
    stored_shape: Shape,
    affine: np.ndarray,
    orientation: np.ndarray,
    header: Nifti1Header | None,
) -> Grid:
    """Return the grid of a stored (k, j, i) array after applying `orientation`."""
    orientation = np.asarray(orientation, int)
    shape = tuple(stored_shape[a] for a in np.argsort(_get_grid_axes(orientation)))
    return Grid(
        shape,
        affine @ _import_orientations().inv_ornt_aff(orientation, stored_shape[::-1]),
        orientation,
        header,
    )


def to_grid_order(stored: Source, grid: Grid) -> Source:
    """Reorient a `stored` (k, j, i) array to the (z, y, x) axes of `grid`."""
    orientation = _get_orientation(grid)
    return transpose_source(
        slice_source(stored, _get_flip_slices(orientation)),
        tuple(np.argsort(_get_grid_axes(orientation))),
    )


def to_storage_order(array: Source, grid: Grid) -> Source:
    """Reorient a (..., z, y, x) `array` to its source file's (..., k, j, i) axes."""
    orientation, leading_ndim = _get_orientation(grid), len(array.shape) - 3
    axes = (
        *range(leading_ndim),
        *(leading_ndim + a for a in _get_grid_axes(orientation)),
    )
    return slice_source(
        transpose_source(array, axes), (..., *_get_flip_slices(orientation))
    )


def get_storage_geometry(grid: Grid) -> tuple[Shape, np.ndarray]:
    """Return the (k, j, i) shape and (i, j, k) affine of the source file of `grid`."""
    orientation = _get_orientation(grid)
    shape = tuple(grid.shape[a] for a in _get_grid_axes(orientation))
    return shape, grid.affine @ np.linalg.inv(
        _import_orientations().inv_ornt_aff(orientation, shape[::-1])
    )


def pair_by_index(array: Source, source_grid: Grid, grid: Grid) -> Source | None:
    """Map `array` from `source_grid` onto `grid` by equal indices in their files.

    This applies if one file states no geometry, both have the same shape, and the grids
    do not already match. Otherwise return None.
    """
    if not (
        source_grid.assumed_position or grid.assumed_position
    ) or source_grid.matches(grid):
        return None
    are_from_files = all(
        each.in_scanner_space or each.assumed_position for each in (source_grid, grid)
    )
    if (
        not are_from_files
        or get_storage_geometry(source_grid)[0] != get_storage_geometry(grid)[0]
    ):
        return None
    return to_grid_order(to_storage_order(array, source_grid), grid)


def _import_orientations() -> ModuleType:
    """Import nibabel lazily: it imports SciPy, which loading a model does not need."""
    return import_module("nibabel.orientations")


def _is_invertible(affine: np.ndarray) -> bool:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        return False
    return bool(0 < abs(np.linalg.det(affine[:3, :3])) < np.inf)


def _get_orientation(grid: Grid) -> np.ndarray:
    return IDENTITY_ORIENTATION if grid.orientation is None else grid.orientation


def _get_grid_axes(orientation: np.ndarray) -> Shape:
    """Return the grid axis of each of k, j and i."""
    return tuple(2 - int(axis) for axis in orientation[::-1, 0])


def _get_flip_slices(orientation: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(None, None, int(sign)) for sign in orientation[::-1, 1])


def find_unit_length(unit: str) -> float | None:
    """Return the length of `unit` in mm, or None if it is not a unit of length."""
    return _MM_PER_UNIT.get(unit.casefold())


def unit_to_mm(unit: object) -> float:
    """Return the length of `unit` in mm, or 1 if it is missing or unknown."""
    return find_unit_length(str(unit)) or 1.0


def split_channels(stored: Source, spatial_axes: Sequence[int | None]) -> list[Source]:
    """Return one lazy (k, j, i) array for each index along the non-spatial axes.

    `spatial_axes` gives the axes of `stored` that are k, j and i. For a single slice, k
    is None.
    """
    axes = [axis for axis in spatial_axes if axis is not None]
    order = tuple(sorted(axes).index(axis) for axis in axes)
    indices_by_axis = [
        [slice(None)] if axis in axes else range(length)
        for axis, length in enumerate(stored.shape)
    ]
    arrays = [slice_source(stored, key) for key in product(*indices_by_axis)]
    if axes != sorted(axes):
        arrays = [transpose_source(array, order) for array in arrays]
    return [as_3d(array) for array in arrays]


def make_plane_raster(
    read_rows: Callable[[int, slice], np.ndarray], shape: Shape, dtype: DTypeLike
) -> Raster:
    """Return a lazy (k, j, i) array from a picklable ``read_rows(k, rows)``."""
    read_region = partial(_read_planes, read_rows, dtype)
    return Raster(read_region, shape, np.dtype(dtype), (1, 1, shape[2]))


def name_channels(
    name: str, arrays: Sequence[Source], color: bool = False
) -> dict[str, Source]:
    """Key `arrays` by `name`, numbered if there are several, or by RGB component."""
    if color:
        return dict(zip(("red", "green", "blue"), arrays, strict=True))
    if len(arrays) == 1:
        return {name: arrays[0]}
    return {f"{name} {i}": array for i, array in enumerate(arrays, 1)}


def rescale_lazily(
    array: Source, slope: float | None, intercept: float | None
) -> Source:
    """Return ``slope * array + intercept`` as float32, or `array` if they are equal."""
    slope, intercept = 1 if slope is None else slope, intercept or 0
    if (slope, intercept) == (1, 0):
        return array
    return convert_source(array, np.float32, partial(_rescale_values, slope, intercept))


def _read_planes(
    read_rows: Callable[[int, slice], np.ndarray], dtype: DTypeLike, region: Region
) -> np.ndarray:
    out = np.empty(get_region_shape(region), dtype)
    for plane, k in zip(out, range(region[0].start, region[0].stop), strict=True):
        plane[:] = read_rows(k, region[1])[:, region[2]]
    return out


def _rescale_values(slope: float, intercept: float, values: np.ndarray) -> np.ndarray:
    out = np.multiply(values, np.float32(slope), dtype=np.float32)
    out += np.float32(intercept)
    return out
