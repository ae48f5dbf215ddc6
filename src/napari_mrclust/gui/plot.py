"""A pyqtgraph plot in napari's colours."""

import html
from collections.abc import Callable
from typing import Any

import pyqtgraph as pg
from napari.utils.theme import get_theme

from .dock import DockContext

ACCENT_COLOR = "#e69f00"
LINE_COLOR = "#2b8fd6"


class Plot(pg.PlotWidget):
    """A plot without panning, zooming or a menu, which follows the viewer's theme."""

    def __init__(self, context: DockContext) -> None:
        super().__init__(enableMenu=False)
        self._viewer = context.viewer
        self.foreground_color = ""
        self.setMinimumSize(120, 70)
        self.hideButtons()
        self.setMouseEnabled(False, False)
        for axis_name in ("left", "bottom"):
            self.getAxis(axis_name).enableAutoSIPrefix(False)
            self.getAxis(axis_name).setStyle(maxTickLevel=1, tickLength=3)
        context.connect_signal(context.viewer.events.theme, self._apply_theme)
        self._apply_theme()

    def set_axis_labels(self, bottom: str = "", left: str = "") -> None:
        for axis_name, name in (("bottom", bottom), ("left", left)):
            self.getAxis(axis_name).setLabel(html.escape(name) or None)

    def connect_click(self, action: Callable[[float, float], object]) -> None:
        """Call ``action(x, y)`` on a click, in data coordinates."""

        def on_click(event: Any) -> None:
            position = self.getViewBox().mapSceneToView(event.scenePos())
            action(position.x(), position.y())

        self.scene().sigMouseClicked.connect(on_click)

    def connect_drag(self, action: Callable[[float, float, bool], object]) -> None:
        """Call ``action(x, y, is_first)`` along a drag, in data coordinates."""

        def on_drag(event: Any, axis: Any = None) -> None:
            event.accept()
            positions = [event.buttonDownScenePos()] * event.isStart() + [
                event.scenePos()
            ]
            for i, position in enumerate(
                map(self.getViewBox().mapSceneToView, positions)
            ):
                action(position.x(), position.y(), event.isStart() and i == 0)

        self.getViewBox().mouseDragEvent = on_drag

    def _apply_theme(self) -> None:
        theme = get_theme(self._viewer.theme)
        self.foreground_color = theme.text.as_hex()
        self.setBackground(theme.background.as_hex())
        for axis_name in ("left", "bottom"):
            self.getAxis(axis_name).setPen(self.foreground_color)
            self.getAxis(axis_name).setTextPen(self.foreground_color)
