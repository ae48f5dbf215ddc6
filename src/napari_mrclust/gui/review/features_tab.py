"""The Features tab: a histogram of feature space with the classes, and a lasso."""

import numpy as np
import pyqtgraph as pg

from ...results.result import Result
from ...results.review import FeatureSpace, Probe, feature_space
from ..controls import (
    Dropdown,
    create_button,
    create_column,
    create_label,
    create_row,
    shorten_names,
)
from ..dock import DockContext
from ..plot import Plot
from ..run.activity import SOURCES_MISSING_MESSAGE

_HISTOGRAM_BINS = 110
"""Number of histogram bins along each plotted channel."""


class FeaturesTab:
    def __init__(self, context: DockContext) -> None:
        self._session = context.session
        self._task = context.create_task()
        self._result: Result | None = None
        self._space: FeatureSpace | None = None
        self.x = Dropdown([], "The channel along the bottom.")
        self.y = Dropdown(
            [], "The channel up the side; or voxels, for a histogram of one."
        )
        self.plot = Plot(context)
        self.plot.setToolTip(
            "Click a class to see it alone. Drag a lasso to see its voxels."
        )
        self.voxel = pg.ScatterPlotItem(symbol="+", size=16, brush="#ff2d95", pen=None)
        self._lasso_vertices: list[tuple[float, float]] = []
        self._lasso_curve = pg.PlotCurveItem(pen=pg.mkPen("#ff2d95", width=2))
        self.make_button = create_button(
            "Make a class",
            "Of the voxels in the lasso.",
            context.catch_input_errors(self._create_lasso_class),
        )
        self.make_button.hide()
        self._preview_timer = context.create_timer(40, self._preview_lasso)
        self.plot.connect_drag(self._on_drag)
        side_column = create_column(self.y, None, self.make_button, None, self.x)
        side_column.setFixedWidth(110)
        self.plot_row, self.hint = (
            create_row(self.plot, side_column),
            create_label(SOURCES_MISSING_MESSAGE),
        )
        self.native = create_column(self.plot_row, self.hint)
        self.hint.hide()
        self.x.changed.connect(lambda: self._draw_plot())
        self.y.changed.connect(lambda: self._draw_plot())
        self.plot.connect_click(self._on_click)
        context.connect_signal(context.viewer.events.theme, self._draw_plot)

    def show_result(self, result: Result) -> None:
        """Sample `result` in the background, unless its labels are already plotted."""
        previous_result, self._result = self._result, result
        if (
            previous_result
            and previous_result.labels_digest == result.labels_digest
            and self._space is not None
        ):
            if previous_result.model is not result.model:
                self._draw_plot()
            return
        self._space = None
        self._task.cancel()
        self._clear_lasso()
        self.plot.clear()
        self.plot_row.setVisible(result.has_sources)
        self.hint.setVisible(not result.has_sources)
        names = list(enumerate(shorten_names(result.volume.names)))
        if (
            previous_result is None
            or previous_result.volume.names != result.volume.names
        ):
            self.x.set_choices(
                [(f"x: {name}", i) for i, name in names], max(len(names) - 2, 0)
            )
            self.y.set_choices(
                [*((f"y: {name}", i) for i, name in names), ("y: voxels", -1)],
                len(names) - 1 or -1,
            )
        if result.has_sources:
            self._task.start(lambda: feature_space(result), self._set_feature_space)

    def mark_voxel(self, probe: Probe | None) -> None:
        """Mark `probe` in the plot, unless the plot shows another run's channels."""
        positions, names = [], self._result.volume.names if self._result else ()
        if probe and self._space is not None and set(names) == set(probe.corrected):
            values = [probe.corrected[names[c]] for c in self._get_plotted_channels()]
            positions = [(*values, 0)[:2]] if np.isfinite(values).all() else []
        self.voxel.setData([{"pos": position} for position in positions])

    def _get_plotted_channels(self) -> list[int]:
        return (
            [self.x.value]
            if self.y.value in (-1, self.x.value)
            else [self.x.value, self.y.value]
        )

    def _set_feature_space(self, space: FeatureSpace) -> None:
        self._space = space
        self._draw_plot()

    def _draw_plot(self) -> None:
        result, space, channels, plot = (
            self._result,
            self._space,
            self._get_plotted_channels(),
            self.plot,
        )
        if result is None or space is None:
            return
        plot.clear()
        self._clear_lasso()
        plot.addItem(self._lasso_curve, ignoreBounds=True)
        self._lasso_curve.setZValue(1)
        counts, edges = space.histogram(channels, _HISTOGRAM_BINS)
        colors, centers = (
            [c.color for c in result.model.classes],
            result.centers[:, channels],
        )
        if len(channels) == 1:
            plot.plot(edges[0], counts, stepMode="center", pen=plot.foreground_color)
            for class_index, color in enumerate(colors):
                class_counts = np.histogram(
                    space.values[channels[0], space.rows == class_index], edges[0]
                )[0]
                plot.plot(
                    edges[0],
                    class_counts,
                    stepMode="center",
                    fillLevel=0,
                    brush=f"{color}b0",
                    pen=None,
                )
            centers, edges = (
                np.insert(centers, 1, 0, axis=1),
                [*edges, np.array([0, counts.max()])],
            )
        else:
            plot.addItem(self._create_density_image(counts, edges))
            for class_index, color in enumerate(colors):
                plot.addItem(
                    pg.PlotCurveItem(
                        *space.ellipse(class_index, channels),
                        pen=pg.mkPen(color, width=2),
                        antialias=True,
                    )
                )
        plot.addItem(
            pg.ScatterPlotItem(
                pos=centers, brush=colors, pen=plot.foreground_color, size=9
            )
        )
        plot.addItem(self.voxel, ignoreBounds=True)
        plot.setRange(
            xRange=(edges[0][0], edges[0][-1]),
            yRange=(edges[1][0], edges[1][-1]),
            padding=0.02,
        )

    def _create_density_image(
        self, counts: np.ndarray, edges: list[np.ndarray]
    ) -> pg.ImageItem:
        pixels = np.empty((*counts.shape, 4), np.uint8)
        pixels[..., :3] = pg.mkColor(self.plot.foreground_color).getRgb()[:3]
        pixels[..., 3] = 220 * np.log1p(counts) / np.log1p(counts.max())
        (left, *_, right), (bottom, *_, top) = edges
        return pg.ImageItem(
            pixels,
            axisOrder="col-major",
            levels=(0, 255),
            rect=(left, bottom, right - left, top - bottom),
        )

    def _on_drag(self, x: float, y: float, is_first: bool) -> None:
        if self._space is None:
            return
        self._lasso_vertices = [*self._lasso_vertices * (not is_first), (x, y)]
        self._lasso_curve.setData(
            *np.transpose([*self._lasso_vertices, self._lasso_vertices[0]])
        )
        if not self._preview_timer.isActive():
            self._preview_timer.start()

    def _get_lasso(self) -> tuple[list[str], list[tuple[float, float]]]:
        """Return the lasso's two channels and vertices; on one channel, a square."""
        assert self._result is not None
        names = [self._result.volume.names[c] for c in self._get_plotted_channels()]
        if len(names) == 2:
            return names, self._lasso_vertices
        low, high = min(self._lasso_vertices)[0], max(self._lasso_vertices)[0]
        return names * 2, [(low, low), (high, low), (high, high), (low, high)]

    def _preview_lasso(self) -> None:
        if len(self._lasso_vertices) > 2 and self._session.runs.current:
            self._session.preview_lasso(*self._get_lasso())
            self.make_button.show()

    def _create_lasso_class(self) -> None:
        self._session.lasso(*self._get_lasso())
        self._session.only("labels")
        self._clear_lasso()

    def _clear_lasso(self) -> None:
        if self._lasso_vertices and self._session.runs.current:
            self._session.preview_lasso((), None)
        self._lasso_vertices = []
        self._lasso_curve.setData([], [])
        self.make_button.hide()

    def _on_click(self, x: float, y: float) -> None:
        """Clear the lasso, or toggle isolation of the class nearest (`x`, `y`)."""
        if self._lasso_vertices:
            self._clear_lasso()
        elif self._result is not None and self._space is not None:
            channels = self._get_plotted_channels()
            pixel_size = np.array(self.plot.getViewBox().viewPixelSize())[
                : len(channels)
            ]
            offsets_px = (
                self._result.centers[:, channels] - (x, y)[: len(channels)]
            ) / pixel_size
            self._session.display.toggle_isolation(
                self._result.model.classes[(offsets_px**2).sum(axis=1).argmin()].label
            )
