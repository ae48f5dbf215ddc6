"""Convert between voxel, world and canvas coordinates, and orient the camera."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from napari.components import Dims, ViewerModel
from napari.components.overlays import TextOverlay
from napari.layers import Layer

from ..core.errors import InputError
from ..core.grid import PLANES, Plane
from ..core.volume import Volume
from ..io.layer_images import METADATA_KEY
from .layer_data import (
    get_transform_settings,
    get_world_matrix,
    has_2d_layers,
    is_derived_layer,
)
from .map_data import LABELS

type _Voxel = Sequence[int] | np.ndarray
type SliderRanges = tuple[tuple[float, ...], ...]
"""The (start, stop, step) of each of the viewer's axes, in world units."""

_AXIS_END_LETTERS = ("IS", "PA", "LR")
_LETTER_MARGIN_PIXELS = 36
"""Canvas pixels per axis that zooming to fit reserves for the orientation letters."""
_LETTER_POSITIONS = ("middle_left", "middle_right", "bottom_center", "top_center")


def get_viewed_slice(viewer: ViewerModel, volume: Volume) -> tuple[int, int | None]:
    """Return the slice axis of `volume` and the index of the displayed slice.

    The index is None in 3D, or if the viewer's point is outside the volume.
    """
    dims = viewer.dims
    slider_axes = [a - (dims.ndim - 3) for a in dims.order[:-2] if a >= dims.ndim - 3]
    axis = (
        int(np.abs(get_world_matrix(volume)[slider_axes[-1], :3]).argmax())
        if slider_axes
        else 0
    )
    index = _world_to_voxel(viewer, volume, dims.point)[axis]
    is_displayed = dims.ndisplay == 2 and 0 <= index < volume.shape[axis]
    return axis, index if is_displayed else None


def get_voxel_at(
    viewer: ViewerModel, volume: Volume, position: Sequence[float]
) -> tuple[int, ...] | None:
    """Return the (z, y, x) index at the world `position`; None outside `volume`."""
    voxel = _world_to_voxel(viewer, volume, position)
    return voxel if is_in_bounds(voxel, volume.shape) else None


def is_in_bounds(voxel: Sequence[int], shape: Sequence[int]) -> bool:
    """Return whether `voxel` is a valid non-negative index into `shape`."""
    return all(0 <= i < n for i, n in zip(voxel, shape, strict=True))


def go_to_slice(viewer: ViewerModel, volume: Volume, index: int) -> None:
    """Display slice `index` of `volume` along the current slice axis."""
    axis, _ = get_viewed_slice(viewer, volume)
    if not 0 <= index < volume.shape[axis]:
        raise InputError(
            f"There is no slice {index}; the last is {volume.shape[axis] - 1}."
        )
    if viewer.dims.ndim >= 3 and not has_2d_layers(volume):
        voxel = np.array(_world_to_voxel(viewer, volume, viewer.dims.point))
        voxel[axis] = index
        world_axis = int(np.abs(get_world_matrix(volume)[:3, axis]).argmax())
        point = voxel_to_world(viewer, volume, voxel)
        viewer.dims.set_point(viewer.dims.ndim - 3 + world_axis, point[world_axis])


def center_on_voxel(viewer: ViewerModel, volume: Volume, voxel: _Voxel) -> None:
    """Move the viewer's point to `voxel`; pan if it is not well inside the canvas."""
    dims, point = viewer.dims, voxel_to_world(viewer, volume, voxel)
    axis_count = 2 if has_2d_layers(volume) else 3
    dims.point = (*dims.point[:-axis_count], *point[-axis_count:])
    canvas_fraction = world_to_canvas(viewer, dims.point) / viewer.canvas.size
    if dims.ndisplay == 2 and np.abs(canvas_fraction - 0.5).max() > 0.45:
        viewer.scene.camera.center = tuple(np.take(dims.point, dims.displayed))


def snap_point_to_slices(
    dims: Dims, axes: Sequence[int], values: Sequence[float]
) -> None:
    """Move the viewer's point along `axes` to the slices nearest to `values`."""
    point = list(dims.point)
    for axis, value in zip(axes, values, strict=True):
        start, _, step = dims.range[axis]
        point[axis] = start + step * round((value - start) / step)
    dims.point = tuple(point)


def voxel_to_world(viewer: ViewerModel, volume: Volume, voxel: _Voxel) -> np.ndarray:
    """Return the last three world coordinates of the (z, y, x) index `voxel`."""
    layer = None if has_2d_layers(volume) else _find_labels_layer(viewer, volume)
    point = (
        (get_world_matrix(volume) @ [*voxel, 1])[:3]
        if layer is None
        else layer.data_to_world(voxel)
    )
    return np.divide(
        point, get_unit_ratios(viewer, get_transform_settings(volume).get("units"))
    )


def world_to_canvas(viewer: ViewerModel, point: Sequence[float]) -> np.ndarray:
    """Return the canvas (row, column) in pixels of the world `point`."""
    camera = viewer.scene.camera
    vertical, horizontal = camera.orientation2d
    signs = np.where([vertical == "up", horizontal == "left"], -1, 1)
    offset = np.take(point, viewer.dims.displayed[-2:]) - camera.center[-2:]
    return np.divide(viewer.canvas.size, 2) + signs * camera.zoom * offset


def get_slider_ranges(viewer: ViewerModel, layer: Layer) -> SliderRanges:
    """Return slider ranges that step through the slices of the 3D `layer`."""
    start_stop_step = np.vstack([layer.extent.world, layer.extent.step])
    ranges = (start_stop_step / get_unit_ratios(viewer, layer.units)).T
    return (*viewer.dims.range[:-3], *map(tuple, ranges.tolist()))


def set_plane(viewer: ViewerModel, plane: Plane) -> None:
    """Display 2D slices in `plane`, by reordering the viewer's last three axes."""
    if plane not in PLANES:
        raise InputError(f"plane must be axial, coronal or sagittal, got {plane!r}.")
    first_spatial_axis = viewer.dims.ndim - 3
    if first_spatial_axis >= 0:
        slice_axis = first_spatial_axis + PLANES.index(plane)
        displayed_axes = [
            axis
            for axis in range(first_spatial_axis, first_spatial_axis + 3)
            if axis != slice_axis
        ]
        viewer.dims.ndisplay = 2
        viewer.dims.order = (*range(first_spatial_axis), slice_axis, *displayed_axes)


def fit_camera(
    viewer: ViewerModel, bounds: np.ndarray | None, zoom_in_only: bool = False
) -> None:
    """Zoom to the (2, 3) world `bounds`, or to all layers if that is None.

    With `zoom_in_only`, leave the camera unchanged if it is zoomed in further.
    """
    axes = _get_displayed_spatial_axes(viewer.dims)
    if bounds is not None and len(axes) == 2 and min(axes) >= 0:
        camera, zoom = (
            viewer.scene.camera,
            _compute_fit_zoom(bounds, axes, viewer.canvas.size),
        )
        if not zoom_in_only or zoom > camera.zoom:
            camera.center, camera.zoom = tuple(bounds.mean(axis=0)[axes]), zoom
    elif not zoom_in_only:
        viewer.fit_to_view(margin=0.1)


def compute_pane_camera(
    viewer: ViewerModel,
    bounds: np.ndarray | None,
    axes: list[int],
    size: tuple[int, int],
) -> tuple[np.ndarray, float]:
    """Return the center and zoom of a pane that follows the main camera.

    The pane displays the spatial `axes` in `size` pixels (height, width). It fits
    `bounds` whenever the main canvas does.
    """
    dims, camera = viewer.dims, viewer.scene.camera
    if bounds is None:
        bounds = np.array(dims.range[-3:]).T[:2]
    center, zoom, canvas_axes = (
        bounds.mean(axis=0),
        _compute_fit_zoom(bounds, axes, size),
        _get_displayed_spatial_axes(dims),
    )
    if len(canvas_axes) == 2 and min(canvas_axes) >= 0:
        relative_zoom = camera.zoom / _compute_fit_zoom(
            bounds, canvas_axes, viewer.canvas.size
        )
        # Pan towards the viewer's point just enough to keep it within the pane.
        center += (np.array(dims.point[-3:]) - center) * max(1 - 1 / relative_zoom, 0)
        center[canvas_axes], zoom = camera.center[-2:], zoom * relative_zoom
    return center[axes], zoom


def get_axis_signs(axes: list[int], anatomical: bool, radiological: bool) -> list[int]:
    """Return the screen direction of the two `axes`: 1 for down or right, else -1."""
    return [-1, -1 if radiological and axes[1] == 2 else 1] if anatomical else [1, 1]


def get_edge_letters(axes: list[int], radiological: bool) -> list[str]:
    """Return the orientation letters of the left, right, bottom and top edges."""
    horizontal_sign = get_axis_signs(axes, True, radiological)[1]
    return [*_AXIS_END_LETTERS[axes[1]][::horizontal_sign], *_AXIS_END_LETTERS[axes[0]]]


def _compute_fit_zoom(
    bounds: np.ndarray, axes: list[int], size: Sequence[int]
) -> float:
    """Return the zoom at which `bounds` along `axes` fits in `size` pixels."""
    available_pixels = np.maximum(np.subtract(size, _LETTER_MARGIN_PIXELS), 1)
    return float(
        np.min(available_pixels / np.maximum(np.ptp(bounds, axis=0)[axes], 1e-9))
    )


def _get_displayed_spatial_axes(dims: Dims) -> list[int]:
    """Return the displayed axes, numbered so that the last three are 0, 1 and 2."""
    return [axis - (dims.ndim - 3) for axis in dims.displayed]


def orient_camera(viewer: ViewerModel, anatomical: bool, radiological: bool) -> None:
    """Point superior and anterior up, and show orientation letters at the canvas edges.

    The letters are hidden, and the camera unchanged, unless `anatomical` says that the
    viewer's axes are (S, A, R).
    """
    dims, camera, overlays = viewer.dims, viewer.scene.camera, viewer.canvas.overlays
    axes = _get_displayed_spatial_axes(dims)
    show_letters = anatomical and dims.ndim >= 3 and len(axes) == 2 and min(axes) >= 0
    letters = [""] * 4
    if show_letters:
        mirrored = get_axis_signs(axes, True, radiological)[1] < 0
        camera.orientation2d = ("up", "left" if mirrored else "right")
        letters = get_edge_letters(axes, radiological)
    for side, letter in zip(_LETTER_POSITIONS, letters, strict=True):
        name = f"mrclust_{side}"
        if letter and name not in overlays:
            overlays[name] = TextOverlay(
                position=side, font_size=11, box=False, color="#e69f00"
            )
        if name in overlays:
            overlays[name].text, overlays[name].visible = letter, bool(letter)


def _world_to_voxel(
    viewer: ViewerModel, volume: Volume, position: Sequence[float]
) -> tuple[int, ...]:
    """Return the nearest (z, y, x) index to `position`, without a bounds check."""
    point = np.multiply(
        [0.0, 0.0, 0.0, *position][-3:],
        get_unit_ratios(viewer, get_transform_settings(volume).get("units")),
    )
    if (layer := _find_labels_layer(viewer, volume)) is not None:
        voxel = [0, *layer.world_to_data(point)][-3:]
    else:
        if has_2d_layers(volume):  # napari draws a 2D layer on every slice
            point[0] = get_world_matrix(volume)[0, 3]
        voxel = np.linalg.solve(get_world_matrix(volume), [*point, 1])[:3].tolist()
    return tuple(np.round(voxel).astype(int).tolist())


def _find_labels_layer(viewer: ViewerModel, volume: Volume) -> Layer | None:
    """Return the labels layer of `volume`, which the user may have moved."""
    for layer in reversed(viewer.layers):
        metadata = layer.metadata.get(METADATA_KEY, {})
        is_labels_of_volume = (
            metadata.get("role") == LABELS and metadata["result"].volume is volume
        )
        if is_labels_of_volume and not is_derived_layer(layer):
            return layer
    return None


def get_unit_ratios(viewer: ViewerModel, layer_units: Any) -> list[float]:
    """Return the size of the viewer's unit in `layer_units`, along (z, y, x)."""
    viewer_units = viewer.dims.units
    pairs = (
        zip(viewer_units[::-1], layer_units[::-1], strict=False)
        if viewer_units and layer_units
        else ()
    )
    return [
        1.0,
        1.0,
        1.0,
        *reversed([_get_conversion_factor(*pair) for pair in pairs]),
    ][-3:]


@cache
def _get_conversion_factor(unit: Any, target_unit: Any) -> float:
    quantity = 1.0 * unit
    return (
        quantity.m_as(target_unit) if quantity.is_compatible_with(target_unit) else 1.0
    )
