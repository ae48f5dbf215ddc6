"""Read napari layers as volumes and masks, whichever plugin opened them.

This module does not import napari at run time; layers are recognized by attributes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import permutations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from isal import isal_zlib

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.raster import Raster, Source, as_3d, read_region, slice_source
from ..core.regions import (
    Region,
    Shape,
    get_full_region,
    get_region_shape,
    intersect_regions,
    to_relative,
)
from ..core.volume import Volume, check_size, split_colors
from .axes import (
    get_storage_geometry,
    make_oriented_grid,
    to_grid_order,
    to_storage_order,
    unit_to_mm,
)
from .images import can_read, read_images

if TYPE_CHECKING:
    from napari.layers import Layer, Shapes

METADATA_KEY = "mrclust"
"""Key in ``layer.metadata`` of this plugin's dict, which holds ``"grid"`` and more."""

_REVERSE_AXES = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])
"""Index that converts a 4 x 4 matrix between (z, y, x) and (x, y, z) order."""
_CLOSED_SHAPE_TYPES = ("polygon", "rectangle", "ellipse")
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 360, endpoint=False)

_Patch = tuple[Region, np.ndarray]
"""A shape's bounding box and its mask, which broadcasts along the slice axis."""


def is_layer(value: object) -> TypeGuard[Layer]:
    return hasattr(value, "data_to_world") and hasattr(value, "metadata")


def fingerprint_data(data: object) -> int:
    """Return a value that changes when a layer's `data` is painted on or replaced."""
    if isinstance(data, np.ndarray):
        return isal_zlib.crc32(np.ascontiguousarray(data))
    return id(data)


def get_file_channel(layer: Layer) -> str | None:
    """Return the file channel that `layer` shows; None if it was edited or moved."""
    metadata = layer.metadata.get(METADATA_KEY, {})
    if not metadata.get("files") or metadata.get("stamp") != fingerprint_data(
        _get_full_resolution(layer)
    ):
        return None
    world = _get_placement(layer, list(range(layer.ndim)))["world"]
    return (
        metadata["channel"]
        if np.allclose(world, compute_display_matrix(metadata["grid"]))
        else None
    )


def _get_full_resolution(layer: Layer) -> Source:
    return layer.data[0] if layer.multiscale else layer.data


def read_layer(
    layer: Layer, reference_volume: Volume | None = None, name: str = ""
) -> Volume:
    """Read an Image or Labels `layer` in its own axis order, as the channel `name`.

    A layer without geometry, such as a newly painted one, takes it from its position in
    the viewer relative to `reference_volume`.
    """
    name = name or layer.name
    metadata = layer.metadata.get(METADATA_KEY, {})
    source = cache(partial(_read_source_file, layer.source.path))
    channels, axes = _split_layer(layer, name, source)
    shape = tuple(next(iter(channels.values())).shape)
    placement = _get_placement(layer, axes)
    grid, files = metadata.get("grid"), tuple(metadata.get("files", ()))
    series_reference = metadata.get("series")
    if grid is None or grid.shape != shape:
        grid, files = _recover_grid(source(), next(iter(channels.values())))
        if grid is None and np.array_equal(placement["world"], np.eye(4)):
            grid, files = _recover_spacing(source(), shape)
        recovered = source() if files else None
        series_reference = recovered and recovered.series.get(recovered.names[0])
    elif reference_volume is not None and _is_displaced(
        grid, placement, reference_volume
    ):
        grid = None
    if grid is None:
        grid = _infer_grid(shape, placement, reference_volume)
    rgb = getattr(layer, "rgb", False) or metadata.get("color", False)
    levels = (
        list(layer.data)[1:] if layer.multiscale and layer.ndim == 3 and not rgb else []
    )
    pyramid = {name: levels} if levels else {}
    return Volume(
        channels,
        grid,
        files,
        color=rgb,
        pyramid=pyramid,
        placement=placement,
        series={name: series_reference} if series_reference else {},
    )


def _infer_grid(
    shape: tuple[int, ...],
    placement: Mapping[str, Any],
    reference_volume: Volume | None,
) -> Grid:
    """Infer the grid of a layer without metadata from its `placement` in the viewer."""
    world = placement["world"]
    if reference_volume is None or not reference_volume.placement:
        return Grid(shape, _get_world_matrix_mm(placement)[_REVERSE_AXES])
    placements = (reference_volume.placement, placement)
    # napari converts between lengths, but draws pixels as any unit.
    units = [str(unit) for each in placements for unit in each["settings"]["units"]]
    reference_world, layer_world = (
        each["world"] if "pixel" in units else _get_world_matrix_mm(each)
        for each in placements
    )
    shift = np.linalg.solve(reference_world, layer_world)[_REVERSE_AXES]
    grid = replace(
        reference_volume.grid, shape=shape, affine=reference_volume.grid.affine @ shift
    )
    if grid.matches(reference_volume.grid):
        return reference_volume.grid
    # An identity transform is napari's default, and says nothing about the position.
    has_position = reference_volume.grid.in_scanner_space and not np.array_equal(
        world, np.eye(4)
    )
    return replace(
        grid, header=None, orientation=grid.orientation if has_position else None
    )


def _get_world_matrix_mm(placement: Mapping[str, Any]) -> np.ndarray:
    lengths = [1.0, *map(unit_to_mm, placement["settings"]["units"])][-3:]
    return np.diag([*lengths, 1.0]) @ placement["world"]


def compute_display_matrix(grid: Grid) -> np.ndarray:
    """Return the data-to-world matrix of a layer on `grid`, omitting any rotation.

    The origin is measured along the scan's own axes, so that series with the same
    tilt lie on each other whatever their fields of view.
    """
    matrix = np.diag([*grid.spacing, 1.0])
    matrix[:3, 3] = grid.origin
    if grid.is_anatomical:
        axes = grid.affine[:3, :3] / grid.spacing[::-1]
        matrix[:3, 3] = np.linalg.solve(axes, grid.affine[:3, 3])[::-1]
    return matrix


def _is_displaced(
    grid: Grid, placement: dict[str, Any], reference_volume: Volume
) -> bool:
    """Return whether the user has moved a layer relative to `reference_volume`."""
    if not reference_volume.placement or np.allclose(
        placement["world"], compute_display_matrix(grid)
    ):
        return False
    displacement = placement["world"] @ np.linalg.inv(compute_display_matrix(grid))
    return not np.allclose(
        displacement @ compute_display_matrix(reference_volume.grid),
        reference_volume.placement["world"],
    )


def _split_layer(
    layer: Layer, name: str, source: Callable[[], Volume | None]
) -> tuple[dict[str, Source], list[int]]:
    """Return the channels of `layer`, and its spatial axes."""
    data = _get_full_resolution(layer)
    if not hasattr(data, "dtype") or not hasattr(layer, "colormap") or layer.ndim > 4:
        raise InputError(f"Layer '{layer.name}' is not a 2D, 3D or 4D image.")
    axes = list(range(layer.ndim))
    if getattr(layer, "rgb", False):
        channels = split_colors(data)
    elif layer.ndim == 4:
        axis = axes.pop(_find_channel_axis(tuple(data.shape), source()))
        count = data.shape[axis]
        check_size(f"Layer '{layer.name}'", [data.shape[a] for a in axes], count)
        channels = {
            f"{name} {i + 1}" if count > 1 else name: slice_source(
                data, (*[slice(None)] * axis, i)
            )
            for i in range(count)
        }
    else:
        channels = {name: data}
    return {key: as_3d(getattr(a, "raster", a)) for key, a in channels.items()}, axes


def _get_placement(layer: Layer, axes: list[int]) -> dict[str, Any]:
    """Return the name, (z, y, x) world matrix and transform settings of `layer`."""
    corner = np.array(layer.data_to_world(np.zeros(layer.ndim)))
    steps = np.array([layer.data_to_world(row) for row in np.eye(layer.ndim)]) - corner
    world, ndim = np.eye(4), len(axes)
    world[3 - ndim : 3, 3 - ndim : 3] = steps.T[np.ix_(axes, axes)]
    world[3 - ndim : 3, 3] = corner[axes]
    settings: dict[str, Any] = {
        key: tuple(getattr(layer, key)[a] for a in axes)
        for key in ("scale", "translate", "units", "axis_labels")
    }
    linear_index, affine_index = (
        np.ix_(axes, axes),
        np.ix_([*axes, layer.ndim], [*axes, layer.ndim]),
    )
    settings |= {
        "rotate": layer.rotate[linear_index],
        "affine": layer.affine.affine_matrix[affine_index],
    }
    if ndim == layer.ndim:
        settings["shear"] = layer.shear
    return {"world": world, "settings": settings, "layers": (layer.name,)}


def _read_source_file(path: str | None) -> Volume | None:
    """Read the file that another plugin's reader opened, if its format is known."""
    try:
        return read_images(path)[0] if path is not None and can_read(path) else None
    except InputError:
        return None


def _find_channel_axis(shape: tuple[int, ...], source: Volume | None) -> int:
    """Return the non-spatial axis of a 4D layer: in an ImageJ hyperstack, axis 1."""
    candidates = (0, 3, 1) if shape[0] <= shape[3] else (3, 0, 1)
    if source is not None and not source.grid.in_scanner_space:
        for axis in candidates:
            if shape[:axis] + shape[axis + 1 :] == source.shape:
                return axis
    return candidates[0]


def _recover_spacing(
    source: Volume | None, shape: tuple[int, ...]
) -> tuple[Grid | None, tuple[Path, ...]]:
    """Return the grid of a file that states only a voxel size, such as a TIFF."""
    if source is None or source.grid.in_scanner_space or source.shape != shape:
        return None, ()
    return (None if source.spacing == (1, 1, 1) else source.grid), source.files


def _recover_grid(
    volume: Volume | None, array: Source
) -> tuple[Grid | None, tuple[Path, ...]]:
    """Find how another plugin's reader reoriented `volume` to `array`, by its voxels.

    Return the grid of `array` and the source files, or (None, ()) if nothing matches.
    """
    if volume is None or not volume.grid.in_scanner_space:
        return None, ()
    stored = to_storage_order(volume[volume.names[0]], volume.grid)
    shape, affine = get_storage_geometry(volume.grid)
    planes = _sample_nonblank_planes(array)
    for signs, order in product(product((1, -1), repeat=3), permutations(range(3))):
        grid = make_oriented_grid(
            shape, affine, np.column_stack([order, signs]), volume.grid.header
        )
        if grid.shape == tuple(array.shape) and all(
            np.allclose(
                read_region(to_grid_order(stored, grid), region),
                values,
                1e-4,
                equal_nan=True,
            )
            for region, values in planes
        ):
            return replace(grid, assumed_ras=volume.grid.assumed_ras), volume.files
    return None, ()


def _sample_nonblank_planes(array: Source) -> list[tuple[Region, np.ndarray]]:
    """Read up to three non-constant slices, off-centre so that a flip is detected."""
    count, planes = array.shape[0], []
    for z in sorted(range(count), key=lambda z: (z % 7, abs(z - 0.4 * count))):
        region = (slice(z, z + 1), *get_full_region(array.shape[1:]))
        values = read_region(array, region)
        if (values != values.flat[0]).any():
            planes.append((region, values))
        if len(planes) == 3:
            break
    return planes


def is_shapes_layer(value: object) -> TypeGuard[Layer]:
    """Return whether `value` is a Shapes layer."""
    return is_layer(value) and hasattr(value, "shape_type")


def rasterize_shapes(layer: Shapes, volume: Volume) -> tuple[Raster, tuple[str, ...]]:
    """Return the mask of voxel centres inside the shapes of `layer`, and any notes.

    A shape applies to the slice that it was drawn on, in any plane. A shape of a 2D
    layer applies to every slice, as napari displays it.
    """
    world = (
        volume.placement["world"]
        if volume.placement
        else compute_display_matrix(volume.grid)
    )
    patches = []
    for number, (shape_type, data) in enumerate(
        zip(layer.shape_type, layer.data, strict=True), 1
    ):
        if shape_type not in _CLOSED_SHAPE_TYPES:
            continue
        world_points = np.array([[0, *layer.data_to_world(v), 1][-4:] for v in data])
        points = np.linalg.solve(world, world_points.T)[:3].T.round(4)
        axis = 0 if layer.ndim == 2 else int(np.ptp(points, axis=0).argmin())
        if layer.ndim > 2 and np.ptp(points[:, axis]) >= 1:
            raise InputError(
                f"Shape {number} of '{layer.name}' does not lie in one slice."
            )
        slice_index = int(np.floor(points[:, axis].mean() + 0.5))
        slices = (
            slice(0, volume.shape[0])
            if layer.ndim == 2
            else slice(slice_index, slice_index + 1)
        )
        outline = np.delete(
            _sample_ellipse(points) if shape_type == "ellipse" else points, axis, 1
        )
        patches += _fill_polygon(outline, axis, slices, volume.shape)
    open_count = sum(
        shape_type not in _CLOSED_SHAPE_TYPES for shape_type in layer.shape_type
    )
    if open_count == len(layer.data):
        raise InputError(f"'{layer.name}' holds no polygon, rectangle or ellipse.")
    note = f"The lines and paths in '{layer.name}' enclose nothing, and were left out."
    unit = (1, 1, volume.shape[2])
    raster = Raster(partial(_read_patches, patches), volume.shape, np.dtype(bool), unit)
    return raster, (note,) * bool(open_count)


def _sample_ellipse(corners: np.ndarray) -> np.ndarray:
    """Return the outline of an ellipse, which napari stores as its box's `corners`."""
    radii = np.diff(corners[:3], axis=0) / 2
    return np.asarray(
        corners.mean(0)
        + np.c_[np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)] @ radii
    )


def _fill_polygon(
    outline: np.ndarray, axis: int, slices: slice, shape: Shape
) -> list[_Patch]:
    from skimage.draw import polygon2mask

    start = np.maximum(np.ceil(outline.min(0)), 0).astype(int)
    stop = np.minimum(np.floor(outline.max(0)) + 1, np.delete(shape, axis)).astype(int)
    if (stop <= start).any():
        return []
    box = list(map(slice, start.tolist(), stop.tolist(), strict=True))
    box.insert(axis, slices)
    inside = polygon2mask(stop - start, outline - start)
    return [(tuple(box), np.expand_dims(inside, axis))]


def _read_patches(patches: Sequence[_Patch], region: Region) -> np.ndarray:
    out = np.zeros(get_region_shape(region), bool)
    for box, inside in patches:
        common = intersect_regions(box, region)
        if all(side.start < side.stop for side in common):
            box_mask = np.broadcast_to(inside, get_region_shape(box))
            out[to_relative(common, region)] |= box_mask[to_relative(common, box)]
    return out
