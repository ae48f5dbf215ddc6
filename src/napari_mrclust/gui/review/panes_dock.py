"""The panes of the "planes" and "channels" layouts, and the crosshair."""

from contextlib import ExitStack
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Layer
from qtpy.QtCore import QLineF, QPointF, Qt, Signal
from qtpy.QtGui import QColor, QImage, QPainter, QTransform
from qtpy.QtWidgets import QGridLayout, QOpenGLWidget, QSizePolicy, QWidget

from ...core.grid import PLANES
from ...viewer import planes
from ...viewer.session import Session
from ...viewer.slice_rendering import LayerSlice, get_rendered_layers
from ...viewer.source_layers import get_channel_layers
from ..controls import CLICK_TOLERANCE_PX, shorten_names
from ..dock import Dock
from ..plot import ACCENT_COLOR

_MAX_PANES = 8
"""Maximum number of panes in the "channels" layout."""
_REDRAW_EVENT_TYPES = {
    *("data", "paint", "labels_update", "colormap", "contour", "contrast_limits"),
    *("gamma", "opacity", "blending", "visible", "selected_label"),
    *("show_selected_label", "scale", "translate", "rotate", "shear", "affine"),
}
_CROSSHAIR_COLOR = QColor(90, 200, 255, 170)
_CROSSHAIR_GAP_PX = 8
"""Gap between the crosshair's centre and each of its lines, in pixels."""
_Align = Qt.AlignmentFlag
_EDGE_ALIGNMENTS = (
    _Align.AlignLeft | _Align.AlignVCenter,
    _Align.AlignRight | _Align.AlignVCenter,
    _Align.AlignBottom | _Align.AlignHCenter,
    _Align.AlignTop | _Align.AlignHCenter,
)
_WHEEL_DELTA_PER_STEP = 120
"""Wheel rotation per slice, in eighths of a degree: one notch."""


class PanesDock(Dock):
    """Opens beside the canvas while the session's layout is not "single"."""

    title, area = "Views", "right"

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        context, viewer = self.context, self.session.viewer
        self.panes: list[Pane] = []
        self._pane_specs: list[tuple[int, str, Layer | None]] | None = None
        self._is_positioned = False
        self._crosshair_lines: list[QWidget] = []
        self._grid = QGridLayout()
        self._grid.setSpacing(3)
        self.main_layout.setContentsMargins(0, 0, 0, 0)
        self.main_layout.addLayout(self._grid)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self._resize_timer = context.create_timer(0, self._resize_next_to_canvas)
        self._sync_timer = context.create_timer(0, self._sync_panes)
        camera = viewer.scene.camera.events
        for signal in (viewer.dims.events.point, camera.center, camera.zoom):
            context.connect_signal(signal, self._on_view_moved)
        context.connect_signal(viewer.canvas.events.size, self._on_view_moved)
        context.connect_signal(self.session.view_changed, self._sync_panes)
        context.connect_signal(self.session.runs.changed, self._redraw_panes)
        context.connect_event(viewer.layers.events, self._on_layer_event)
        context.add_cleanup(partial(self.session.layout, "single"))
        self._sync_panes()

    def on_docked(self) -> None:
        super().on_docked()
        # napari has no overlay at `dims.point`: its CrosshairOverlay follows the mouse.
        canvas = self.main_window.centralWidget().findChild(QOpenGLWidget)
        for _ in range(4):
            line = QWidget(canvas)
            line.setStyleSheet(f"background: rgba{_CROSSHAIR_COLOR.getRgb()}")
            line.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
            self.context.add_cleanup(line.deleteLater)
            self._crosshair_lines.append(line)
        self._resize_timer.start()

    def _resize_next_to_canvas(self) -> None:
        """Position the dock next to the canvas, and divide the width between them."""
        window, horizontal = self.main_window, Qt.Orientation.Horizontal
        if window is None or self.dock_widget.isFloating():
            return
        other_docks = sorted(self.get_other_right_docks(), key=lambda dock: dock.title)[
            :1
        ]
        if other_docks and not self._is_positioned:
            (other,), self._is_positioned = other_docks, True
            tabified_docks = window.tabifiedDockWidgets(other.dock_widget)
            window.splitDockWidget(self.dock_widget, other.dock_widget, horizontal)
            for dock_widget in tabified_docks:
                window.tabifyDockWidget(other.dock_widget, dock_widget)
            other.dock_widget.raise_()
            self.context.add_cleanup(other.restore_width_later)
        widths, canvas = (
            [d.sizeHint().width() for d in other_docks],
            window.centralWidget(),
        )
        available_width, column_count = (
            window.width() - canvas.x() - sum(widths),
            self._get_column_count(),
        )
        row_count = max(ceil(len(self.panes) / column_count), 1)
        # Make the panes square, but keep each column narrower than the canvas.
        pane_size = min(
            canvas.height() / row_count, available_width / (column_count + 1.15)
        )
        window.layout().activate()
        dock_widgets = [self.dock_widget, *(dock.dock_widget for dock in other_docks)]
        window.resizeDocks(
            dock_widgets, [int(column_count * pane_size), *widths], horizontal
        )
        self.refit_canvas()

    def _get_column_count(self) -> int:
        return max(ceil(len(self.panes) / 3), 1)

    def _get_pane_specs(self) -> list[tuple[int, str, Layer | None]]:
        """Return the axis, title and base layer of each pane in the current layout."""
        session, dims = self.session, self.session.viewer.dims
        canvas_axis = max(dims.order[-3] - (dims.ndim - 3), 0) if dims.ndim >= 3 else 0
        if session.layout() == "planes":
            names = (
                [p.capitalize() for p in PLANES]
                if session.navigation.is_anatomical
                else "zyx"
            )
            pane_axes = [a for a in range(3) if a != canvas_axis or dims.ndisplay == 3]
            return [(axis, names[axis], None) for axis in pane_axes]
        layers = (
            get_channel_layers(session.viewer, session.volume)
            if session.runs.current
            else {}
        )
        canvas_channel = session.channel if layers else None
        titles = dict(zip(layers, shorten_names(list(layers)), strict=True))
        specs = [
            (canvas_axis, titles[name], layer)
            for name, layer in layers.items()
            if name != canvas_channel
        ]
        return specs[:_MAX_PANES]

    def _sync_panes(self) -> None:
        """Rebuild the panes if their specifications changed; close in the "single"
        layout.
        """
        if self.context.is_closed:
            return
        if self.session.layout() == "single":
            self.session.viewer.window.remove_dock_widget(self.dock_widget)
            return
        specs = self._get_pane_specs()
        if specs != self._pane_specs:
            previous_count, self._pane_specs = len(self.panes), specs
            for pane in self.panes:
                pane.hide()
                pane.deleteLater()
                self._grid.removeWidget(pane)
            self.panes = [Pane(self.session, *spec) for spec in specs]
            for i, pane in enumerate(self.panes):
                self._grid.addWidget(pane, *divmod(i, self._get_column_count()))
                pane.double_clicked.connect(partial(self._swap_with_canvas, pane))
            if previous_count != len(self.panes):
                self._resize_timer.start()
        self._on_view_moved()

    def _redraw_panes(self) -> None:
        for pane in self.panes:
            pane.invalidate_slices()
        self._sync_panes()

    def _swap_with_canvas(self, pane: Pane) -> None:
        session = self.session
        if pane.base_layer is None:
            session.view(PLANES[pane.axis])
        else:
            layers = get_channel_layers(session.viewer, session.volume)
            session.channel = next(n for n, x in layers.items() if x is pane.base_layer)

    def _on_layer_event(self, event: Any) -> None:
        is_list_event = event.type in ("inserted", "removed", "reordered")
        if is_list_event or event.type in _REDRAW_EVENT_TYPES:
            for pane in self.panes:
                pane.invalidate_slices(None if is_list_event else event.sources[0])
        if is_list_event or event.type == "visible":
            self._sync_timer.start()

    def _on_view_moved(self) -> None:
        for pane in self.panes:
            pane.update()
        viewer = self.session.viewer
        height, width = viewer.canvas.size
        y, x = planes.world_to_canvas(viewer, viewer.dims.point)
        for line, endpoints in zip(
            self._crosshair_lines,
            _get_crosshair_lines(x, y, width, height),
            strict=False,
        ):
            left, top, right, bottom = (
                np.clip(endpoints, -1, 2**14).round().astype(int).tolist()
            )
            line.setGeometry(left, top, max(right - left, 1), max(bottom - top, 1))
            line.setVisible(viewer.dims.ndisplay == 2)


class Pane(QWidget):
    """A plane through the crosshair, zoomed and panned with the canvas.

    Parameters
    ----------
    axis
        The plane's normal, among the viewer's last three axes.
    base_layer
        The image layer to draw instead of the canvas's, or None.
    """

    double_clicked = Signal()
    """Requests that the canvas display this pane's plane or channel."""

    def __init__(
        self, session: Session, axis: int, title: str, base_layer: Layer | None
    ) -> None:
        super().__init__()
        self._session, self.axis, self.title, self.base_layer = (
            session,
            axis,
            title,
            base_layer,
        )
        self._displayed_axes = [a for a in range(3) if a != axis]
        self._slices: dict[int, LayerSlice] = {}
        self._press_position: QPointF | None = None
        self._wheel_remainder = 0
        self._stroke_history = ExitStack()
        self._brush_state: tuple[Layer, tuple[float, float]] | None = None
        self.setMinimumSize(80, 80)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)

    def invalidate_slices(self, layer: Layer | None = None) -> None:
        """Discard the cached slice of `layer`, or of all layers, and repaint."""
        if layer is None:
            self._slices.clear()
        self._slices.pop(id(layer), None)
        self.update()

    def get_screen_transform(self) -> QTransform:
        """Return the transform from the plane's (x, y) world coordinates to pixels."""
        session = self._session
        center, zoom = planes.compute_pane_camera(
            session.viewer,
            session.navigation.mask_bounds,
            self._displayed_axes,
            (self.height(), self.width()),
        )
        y_sign, x_sign = planes.get_axis_signs(
            self._displayed_axes, session.navigation.is_anatomical, session.radiological
        )
        transform = QTransform.fromTranslate(self.width() / 2, self.height() / 2)
        return transform.scale(x_sign * zoom, y_sign * zoom).translate(
            -center[1], -center[0]
        )

    def paintEvent(self, _: object) -> None:
        painter, viewer = QPainter(self), self._session.viewer
        try:
            painter.fillRect(self.rect(), Qt.GlobalColor.black)
            if viewer.dims.ndim >= 3:
                transform = self.get_screen_transform()
                for layer in get_rendered_layers(
                    viewer, self._session.display.get_undimmed_opacity, self.base_layer
                ):
                    self._draw_layer(painter, layer, transform)
                self._draw_annotations(painter, transform)
        finally:
            painter.end()

    def mousePressEvent(self, event: Any) -> None:
        if event.button() != Qt.MouseButton.LeftButton:
            return
        self._stroke_history.close()
        if (layer := self._get_brush_layer()) is not None:
            self._brush_state = layer, self._get_plane_position(event)
            self._stroke_history.enter_context(layer.block_history())
        else:
            self._press_position = event.position()
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: Any) -> None:
        if self._brush_state:
            self._paint_segment(*self._brush_state, self._get_plane_position(event))
        elif self._press_position is not None:
            dims = self._session.viewer.dims
            axes = [dims.ndim - 3 + a for a in self._displayed_axes]
            planes.snap_point_to_slices(dims, axes, self._get_plane_position(event))

    def mouseReleaseEvent(self, event: Any) -> None:
        self._brush_state = None
        self._stroke_history.close()
        press_position, self._press_position, session = (
            self._press_position,
            None,
            self._session,
        )
        is_click = (
            press_position is not None
            and (event.position() - press_position).manhattanLength()
            < CLICK_TOLERANCE_PX
        )
        if is_click and session.runs.current and (voxel := session.crosshair):
            session.navigation.voxel_clicked.emit(voxel)

    def mouseDoubleClickEvent(self, event: Any) -> None:
        if self._get_brush_layer() is None:
            self.double_clicked.emit()
        else:
            self.mousePressEvent(event)

    def wheelEvent(self, event: Any) -> None:
        self._wheel_remainder += event.angleDelta().y()
        steps = int(self._wheel_remainder / _WHEEL_DELTA_PER_STEP)
        self._wheel_remainder -= steps * _WHEEL_DELTA_PER_STEP
        dims = self._session.viewer.dims
        axis = dims.ndim - 3 + self.axis
        dims.set_current_step(axis, dims.current_step[axis] + steps)

    def _get_brush_layer(self) -> Layer | None:
        layer = self._session.viewer.layers.selection.active
        is_painting = layer is not None and layer.mode in ("paint", "erase")
        return layer if is_painting and layer.visible and layer.ndim == 3 else None

    def _get_plane_position(self, event: Any) -> tuple[float, float]:
        position = self.get_screen_transform().inverted()[0].map(event.position())
        return position.y(), position.x()

    def _paint_segment(
        self, layer: Layer, start: tuple[float, float], end: tuple[float, float]
    ) -> None:
        layer_slice, self._brush_state = self._get_layer_slice(layer), (layer, end)
        if layer_slice.pixels is not None and len(
            (voxels := layer_slice.get_brush_indices(start, end))[0]
        ):
            layer.data_setitem(voxels, layer.selected_label * (layer.mode == "paint"))
            self.invalidate_slices(layer)

    def _get_layer_slice(self, layer: Layer) -> LayerSlice:
        viewer = self._session.viewer
        if id(layer) not in self._slices:
            self._slices[id(layer)] = LayerSlice(viewer, layer, self.axis)
        self._slices[id(layer)].move_to(viewer.dims.point)
        return self._slices[id(layer)]

    def _draw_layer(
        self, painter: QPainter, layer: Layer, transform: QTransform
    ) -> None:
        layer_slice = self._get_layer_slice(layer)
        if layer_slice.pixels is None:
            return
        height, width, _ = layer_slice.pixels.shape
        pixels: Any = layer_slice.pixels.data
        image = QImage(pixels, width, height, 4 * width, QImage.Format.Format_RGBA8888)
        (a, b, y), (c, d, x) = layer_slice.placement
        modes = QPainter.CompositionMode
        painter.setTransform(QTransform(d, b, c, a, x, y) * transform)
        painter.setOpacity(self._session.display.get_undimmed_opacity(layer))
        painter.setCompositionMode(
            modes.CompositionMode_Plus
            if layer.blending == "additive"
            else modes.CompositionMode_SourceOver
        )
        painter.drawImage(QPointF(-0.5, -0.5), image)

    def _draw_annotations(self, painter: QPainter, transform: QTransform) -> None:
        session = self._session
        painter.resetTransform()
        painter.setOpacity(1)
        painter.setCompositionMode(QPainter.CompositionMode.CompositionMode_SourceOver)
        y, x = np.take(session.viewer.dims.point[-3:], self._displayed_axes)
        position = transform.map(QPointF(x, y))
        painter.setPen(_CROSSHAIR_COLOR)
        for endpoints in _get_crosshair_lines(
            position.x(), position.y(), self.width(), self.height()
        ):
            painter.drawLine(QLineF(*endpoints))
        text_rect = self.rect().adjusted(5, 3, -5, -3)
        painter.setPen(QColor(ACCENT_COLOR))
        if session.navigation.is_anatomical:
            letters = planes.get_edge_letters(
                self._displayed_axes, session.radiological
            )
            for edge, letter in zip(_EDGE_ALIGNMENTS, letters, strict=True):
                painter.drawText(text_rect, edge, letter)
        painter.setPen(Qt.GlobalColor.white)
        dims, title = session.viewer.dims, self.title
        if self.base_layer is None:
            title += f" {dims.current_step[dims.ndim - 3 + self.axis]}"
        title_width = self.width() // 2 - 14
        title = self.fontMetrics().elidedText(
            title, Qt.TextElideMode.ElideMiddle, title_width
        )
        painter.drawText(text_rect, _Align.AlignLeft | _Align.AlignTop, title)


def _get_crosshair_lines(
    x: float, y: float, width: int, height: int
) -> list[tuple[float, ...]]:
    """Return (left, top, right, bottom) of the four lines around pixel (`x`, `y`)."""
    return [
        (0, y, x - _CROSSHAIR_GAP_PX, y),
        (x + _CROSSHAIR_GAP_PX, y, width, y),
        (x, 0, x, y - _CROSSHAIR_GAP_PX),
        (x, y + _CROSSHAIR_GAP_PX, x, height),
    ]
