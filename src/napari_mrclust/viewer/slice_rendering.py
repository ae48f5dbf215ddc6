"""Render a layer's slice to RGBA pixels, for the panes beside napari's canvas."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from ..core.raster import read_region
from .planes import get_unit_ratios

_LOOKUP_TABLE_STEPS = 1024
"""Number of intensity steps in the color lookup table of an Image layer."""
_MAX_SLICE_PIXELS = 1024**2
"""Maximum pixels per slice; selects the pyramid level of a multiscale layer."""


class LayerSlice:
    """A rendered slice of `layer`, normal to `axis` of the viewer's last three axes.

    It reads data only when the slice index changes. Create a new instance when the
    layer's data or display settings change.

    Attributes
    ----------
    pixels
        (row, column, 4) RGBA bytes; None if the plane does not intersect the layer.
    placement
        (2, 3) affine from (row, column, 1) to the plane's two world coordinates.
    """

    def __init__(self, viewer: ViewerModel, layer: Layer, axis: int) -> None:
        self.layer, self._axis = layer, axis
        self.pixels: np.ndarray | None = None
        self._values: np.ndarray | None = None
        self._index: list[int] = []
        self._lookup_table: np.ndarray | None = None
        corners = np.vstack([np.zeros(layer.ndim), np.eye(layer.ndim)[-3:]])
        world = np.array([layer.data_to_world(c)[-3:] for c in corners])
        world /= get_unit_ratios(viewer, layer.units)
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = (world[1:] - world[0]).T, world[0]
        self._data_axis = int(np.abs(matrix[axis, :3]).argmax())
        self._data = layer.data
        if layer.multiscale:
            shapes = np.array(layer.level_shapes)[:, : layer.ndim][:, -3:]
            sizes = np.delete(shapes, self._data_axis, axis=1).prod(axis=1)
            level = min(int((sizes > _MAX_SLICE_PIXELS).sum()), len(sizes) - 1)
            self._data, factors = layer.data[level], shapes[0] / shapes[level]
            zoom = np.diag([*factors, 1.0])
            zoom[:3, 3] = (factors - 1) / 2
            matrix = matrix @ zoom
        self._matrix, self._inverse = matrix, np.linalg.inv(matrix)
        self.placement = np.zeros((2, 3))

    def move_to(self, point: Sequence[float]) -> None:
        """Render the slice through the world `point`, unless it is rendered already."""
        layer, data_axis = self.layer, self._data_axis
        index = round(self._inverse[data_axis] @ [*point[-3:], 1])
        leading_indices = layer.world_to_data(point)[:-3] if layer.ndim > 3 else ()
        key = [*(round(i) for i in leading_indices), index]
        if key == self._index:
            return
        self._index, self.pixels = key, None
        shape = self._data.shape
        region = [slice(0, n) for n in shape]
        for axis, i in zip(
            [*range(len(leading_indices)), len(leading_indices) + data_axis],
            key,
            strict=True,
        ):
            if not 0 <= i < shape[axis]:
                return
            region[axis] = slice(i, i + 1)
        values = read_region(self._data, tuple(region))
        self.pixels = self._render_values(
            values.take(0, len(leading_indices) + data_axis)[
                (0,) * len(leading_indices)
            ]
        )
        matrix = np.delete(self._matrix[:3], self._axis, axis=0)
        matrix[:, 3] += index * matrix[:, data_axis]
        self.placement = np.delete(matrix, data_axis, axis=1)

    def get_brush_indices(
        self, start: Sequence[float], end: Sequence[float]
    ) -> tuple[Any, ...]:
        """Return the voxel indices that the brush covers from `start` to `end`.

        Both are points in the plane's two world coordinates.
        """
        steps, corner = self.placement[:, :2], self.placement[:, 2]
        pixel_sizes = np.linalg.norm(steps, axis=0)
        start_pixel, end_pixel = np.linalg.solve(
            steps, np.subtract([start, end], corner).T
        ).T.round()
        # Match napari's brush: a circle in world units, with `brush_size` counted in
        # voxels of the finer axis.
        radius = (self.layer.brush_size // 2 + 0.5) * pixel_sizes.min()
        shape = np.delete(self._data.shape, self._data_axis)
        low = np.maximum(
            np.minimum(start_pixel, end_pixel) - radius // pixel_sizes, 0
        ).astype(int)
        high = np.minimum(
            np.maximum(start_pixel, end_pixel) + radius // pixel_sizes + 1, shape
        ).astype(int)
        candidates = np.argwhere(np.ones(np.maximum(high - low, 0), bool)) + low
        offsets, line = (
            (candidates - start_pixel) * pixel_sizes,
            (end_pixel - start_pixel) * pixel_sizes,
        )
        projection = (offsets @ line / max(line @ line, 1e-9)).clip(0, 1)
        is_covered = (
            np.linalg.norm(offsets - projection[:, None] * line, axis=1) <= radius
        )
        return tuple(
            np.insert(
                candidates[is_covered], self._data_axis, self._index[-1], axis=1
            ).T
        )

    def _render_values(self, values: np.ndarray) -> np.ndarray:
        layer = self.layer
        if isinstance(layer, Labels):
            return self._render_labels(
                extract_contours(values) if layer.contour else values
            )
        low, high = layer.contrast_limits
        levels = np.subtract(values, low, dtype=np.float32) / np.float32(high - low)
        if layer.rgb:
            pixels = np.full((*values.shape[:2], 4), 255, np.uint8)
            pixels[..., :3] = np.nan_to_num(levels[..., :3]).clip(0, 1) * 255
            return pixels
        if self._lookup_table is None:
            steps = np.linspace(0, 1, _LOOKUP_TABLE_STEPS + 1) ** layer.gamma
            self._lookup_table = _pack_rgba(layer.colormap.map(steps))
        # Round up, so that only the minimum maps to entry 0, which may be transparent.
        index = np.ceil(np.fmin(np.fmax(levels, 0), 1) * _LOOKUP_TABLE_STEPS).astype(
            np.intp
        )
        return _unpack_rgba(self._lookup_table.take(index))

    def _render_labels(self, values: np.ndarray) -> np.ndarray:
        colors = self.layer.colormap.map
        if values.dtype.itemsize > 1 or values.dtype.kind == "i":
            labels, index = np.unique(values, return_inverse=True)
            return _unpack_rgba(
                _pack_rgba(colors(labels)).take(index.reshape(values.shape))
            )
        if self._lookup_table is None:
            self._lookup_table = _pack_rgba(colors(np.arange(256, dtype=np.uint8)))
        return _unpack_rgba(self._lookup_table.take(values.view(np.uint8)))


def get_rendered_layers(
    viewer: ViewerModel,
    get_opacity: Callable[[Layer], float],
    base_layer: Layer | None = None,
) -> list[Layer]:
    """Return the visible 3D layers from the top opaque image upwards.

    `base_layer`, if given, replaces that opaque image.
    """
    layers: list[Layer] = []
    for layer in reversed(viewer.layers):
        if layer.visible and isinstance(layer, Image | Labels) and layer.ndim >= 3:
            if get_opacity(layer) == 1 and _is_opaque(layer):
                return [layer if base_layer is None else base_layer, *layers]
            layers.insert(0, layer)
    return layers if base_layer is None else [base_layer, *layers]


def extract_contours(labels: np.ndarray) -> np.ndarray:
    """Return the 2D `labels` at pixels adjacent to another label, and 0 elsewhere."""
    edge = np.zeros(labels.shape, bool)
    rows, columns = labels[1:] != labels[:-1], labels[:, 1:] != labels[:, :-1]
    edge[1:] |= rows
    edge[:-1] |= rows
    edge[:, 1:] |= columns
    edge[:, :-1] |= columns
    return labels * edge


def _is_opaque(layer: Layer) -> bool:
    if isinstance(layer, Labels) or layer.blending == "additive":
        return False
    colormap = layer.colormap
    return layer.rgb or (
        colormap.low_color is None and colormap.colors[:, 3].min() == 1
    )


def _pack_rgba(colors: np.ndarray) -> np.ndarray:
    """Pack (n, 4) RGBA floats in [0, 1] into one uint32 each, for fast lookup."""
    return (
        np.ascontiguousarray((colors * 255).round(), np.uint8).view(np.uint32).ravel()
    )


def _unpack_rgba(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels).view(np.uint8).reshape(*pixels.shape, 4)
