"""The Metrics dock: scores of the volume and the current slice, and review tabs."""

from functools import partial
from pathlib import Path

import numpy as np
from magicgui import widgets
from napari import Viewer
from napari.utils.notifications import show_info
from qtpy.QtCore import QSize, Qt
from qtpy.QtWidgets import QBoxLayout, QSizePolicy, QTabWidget

from ...core.errors import InputError
from ...core.grid import PLANES
from ...io.tables import format_cell, write_csv
from ...io.writing import lock_output_file
from ...metrics.sicm import DEFAULT_SICM_THRESHOLD
from ...results.review import Probe, probe
from ...viewer.planes import get_voxel_at
from .. import dialogs
from ..controls import (
    MAX_WIDGET_SIZE,
    create_button,
    create_column,
    create_label,
    create_row,
    shorten_names,
)
from ..dock import Dock
from ..table import Table, get_column_title
from .features_tab import FeaturesTab
from .metrics_tabs import (
    SUMMARY_SCORES,
    ClassesTab,
    FitTab,
    MeasuresTab,
    Scores,
    SlicesTab,
)

_SUMMARY_COLUMN_WIDTHS_PX = (70, 68, 68)
_MIN_SCREEN_HEIGHT_PX = 900
"""Minimum screen height, in pixels, for docking at the bottom instead of the right."""
_SUMMARY_TOOLTIP = (
    "Errors are distances from each voxel to its class centre, in input units.\n"
    "PSNR is in dB. Intimacy and contrast are SICM's, in percent."
)
_NO_RESULT_HINT = (
    "Run a method, or segment tissues, in the Cluster dock.\n"
    "The classes, scores by slice, feature space and fit will appear here."
)


class MetricsDock(Dock):
    """Plugins > MR Clustering > Metrics."""

    title, area = "Metrics", "bottom"

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        context = self.context
        self.scores: Scores | None = None
        self._scored_shape: tuple[int, ...] | None = None
        self._scoring_task = context.create_task()
        self.summary = Table(sortable=False)
        self.summary.setToolTip(_SUMMARY_TOOLTIP)
        self.summary.setSelectionMode(Table.SelectionMode.NoSelection)
        self.classes, self.slices = ClassesTab(context), SlicesTab(context)
        self.features, self.fit = FeaturesTab(context), FitTab(context)
        self.measures = MeasuresTab(context)
        self.tabs = QTabWidget()
        self.tabs.setStyleSheet("QTabBar::tab { padding: 2px 3px; min-width: 0 }")
        pages = {
            "Classes": self.classes.native,
            "Slices": self.slices.native,
            "Table": self.slices.table,
            "Measures": self.measures.native,
            "Features": self.features.native,
            "Fit": self.fit.native,
        }
        for name, page in pages.items():
            self.tabs.addTab(page, name)
        self.threshold = widgets.FloatSpinBox(
            value=DEFAULT_SICM_THRESHOLD,
            min=0,
            max=255,
            step=0.5,
            tooltip="How near its class's mean a value must be, out of 255.",
        )
        self.threshold.native.setKeyboardTracking(False)
        export_button = create_button(
            "CSV…",
            "Write the table of classes, slices or measures, whichever is shown.",
            context.catch_input_errors(self._prompt_export),
        )
        self.readout, self.slice_label = (
            create_label(wrap=False),
            create_label(wrap=False),
        )
        self.readout.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        context.show_error = self.readout.setText
        self.classes.footer.addWidget(create_row("SICM θ", self.threshold))
        self._summary_column = summary_column = create_column(
            create_row(self.slice_label, export_button), self.summary
        )
        summary_column.setFixedWidth(sum(_SUMMARY_COLUMN_WIDTHS_PX) + 4)
        export_button.max_width, export_button.max_height = (
            48,
            self.fontMetrics().height() + 3,
        )
        export_button.native.setStyleSheet("padding: 0")
        self.hint = create_label(_NO_RESULT_HINT)
        self.hint.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._body = create_row(summary_column, self.tabs, self.hint)
        self.main_layout.addWidget(self._body, stretch=1)
        self.main_layout.addWidget(self.readout)
        self._placement_timer = context.create_timer(0, self._choose_dock_area)
        self._scoring_timer = context.create_timer(20, self._start_scoring)
        self._clear_timer = context.create_timer(300, lambda: self._show_scores(None))
        self._hover_timer = context.create_timer(30, self._probe_cursor_voxel)
        self.threshold.changed.connect(lambda: self._scoring_timer.start())
        self.tabs.currentChanged.connect(lambda _: self._update_current_tab())
        dims_events = context.viewer.dims.events
        for signal in (
            dims_events.current_step,
            dims_events.order,
            dims_events.ndisplay,
        ):
            context.connect_signal(signal, self._sync_with_slice)
        context.connect_signal(
            context.viewer.cursor.events.position, self._on_cursor_moved
        )
        context.connect_signal(self.session.runs.changed, self._on_run_changed)
        self._show_scores(None)
        self._on_run_changed()

    def sizeHint(self) -> QSize:
        return QSize(340, 215)

    def export_table(self, path: Path, table_name: str) -> None:
        """Write `table_name` ("classes", "slices" or "measures") to `path` as CSV."""
        result, axis = self.session.result, self.session.slice[0]
        threshold = self.threshold.value
        get_measures = (
            self.measures.get_table_function() if table_name == "measures" else None
        )

        def write_table() -> None:
            if get_measures is not None:
                columns = get_measures()[0]
            elif table_name == "classes":
                columns = Scores.from_result(result, threshold).classes
            else:
                index_column = {"slice": range(result.volume.shape[axis])}
                columns = index_column | result.get_slice_columns(axis, threshold)
            with lock_output_file(path, overwrite=True, inputs=result.inputs):
                write_csv(path, columns)

        self.context.create_task().start(
            write_table, lambda _: show_info(f"Saved {path}"), "Saving", is_writing=True
        )

    def on_docked(self) -> None:
        super().on_docked()
        self.dock_widget.dockLocationChanged.connect(
            lambda _: self._update_orientation()
        )
        self._placement_timer.start()

    def _choose_dock_area(self) -> None:
        """Tabify with the Cluster dock if the screen is too short for both."""
        window = self.main_window
        if window.screen().availableGeometry().height() < _MIN_SCREEN_HEIGHT_PX:
            window.addDockWidget(
                Qt.DockWidgetArea.RightDockWidgetArea, self.dock_widget
            )
            self._update_orientation()
            for other in (
                d for d in self.get_other_right_docks() if d.title == "Cluster"
            ):
                window.tabifyDockWidget(other.dock_widget, self.dock_widget)
                other.restore_width_later()
        else:
            height = self.sizeHint().height()
            window.resizeDocks([self.dock_widget], [height], Qt.Orientation.Vertical)
        self.refit_canvas()
        self._update_orientation()

    def _update_orientation(self) -> None:
        """Stack the widgets vertically in a side dock area, and else horizontally."""
        areas, directions = Qt.DockWidgetArea, QBoxLayout.Direction
        side_areas = (areas.LeftDockWidgetArea, areas.RightDockWidgetArea)
        is_vertical = self.main_window.dockWidgetArea(self.dock_widget) in side_areas
        direction = directions.TopToBottom if is_vertical else directions.LeftToRight
        containers = (self._body, self.slices.bar, self.measures.native)
        for container in (*containers, self.features.plot_row, self.fit.native):
            container.layout().setDirection(direction)
            # A hidden page would keep its previous minimum width.
            container.updateGeometry()
            container.parentWidget().updateGeometry()
        summary_height = (len(SUMMARY_SCORES) + 2) * (
            self.fontMetrics().height() + 3
        ) + 12
        self._summary_column.setMinimumHeight(summary_height * is_vertical)
        self._summary_column.setMaximumHeight(
            summary_height if is_vertical else MAX_WIDGET_SIZE
        )
        self.classes.footer.setDirection(direction)
        self.readout.setWordWrap(is_vertical)
        self.readout.setFixedHeight(
            self.fontMetrics().lineSpacing() * (1 + 2 * is_vertical) + 4
        )

    def _prompt_export(self) -> None:
        if self.session.runs.current is None:
            raise InputError("There is no result yet; run a method first.")
        table_names = {
            self.slices.native: "slices",
            self.slices.table: "slices",
            self.measures.native: "measures",
        }
        table_name = table_names.get(self.tabs.currentWidget(), "classes")
        if path := dialogs.prompt_save_path(
            self, "Save table", f"{table_name}.csv", "CSV (*.csv)"
        ):
            self.export_table(path, table_name)

    def _on_run_changed(self) -> None:
        """Discard the scores if the labels changed, and schedule rescoring.

        On an unchanged grid the old values stay visible briefly, to avoid flicker.
        """
        run, previous_scores = self.session.runs.current, self.scores
        self.hint.setVisible(run is None)
        for widget in (self.tabs, self._summary_column):
            widget.setVisible(run is not None)
        self._scoring_task.cancel()
        if run is None or run.result.volume.shape != self._scored_shape:
            self._show_scores(None)
        elif (
            previous_scores is not None
            and previous_scores.result.labels_digest != run.result.labels_digest
        ):
            self.scores = None
            self.slice_label.setText("Scoring…")
            self._clear_timer.start()
        self._scoring_timer.start()

    def _start_scoring(self) -> None:
        if (run := self.session.runs.current) is not None:
            result, threshold = run.result, self.threshold.value
            self._scoring_task.start(
                lambda: Scores.from_result(result, threshold), self._show_scores
            )

    def _show_scores(self, scores: Scores | None) -> None:
        self._clear_timer.stop()
        self.scores, self._scored_shape = (
            scores,
            scores.result.volume.shape if scores else None,
        )
        blank = [np.nan] * len(SUMMARY_SCORES)
        overall = list(scores.overall.values()) if scores else blank
        self.summary.set_columns(
            {
                "": [get_column_title(name) for name in SUMMARY_SCORES],
                "volume": overall,
                "slice": blank,
            }
        )
        for i, width in enumerate(_SUMMARY_COLUMN_WIDTHS_PX):
            self.summary.setColumnWidth(i, width)
        self.classes.show_scores(scores)
        self.slices.show_scores(scores)
        self.readout.setText("")
        self._update_current_tab()

    def _update_current_tab(self) -> None:
        page = self.tabs.currentWidget()
        for tab in (self.measures, self.features, self.fit):
            if page is tab.native and self.scores is not None:
                self.context.catch_input_errors(
                    partial(tab.show_result, self.scores.result)
                )()
        self._sync_with_slice()

    def _sync_with_slice(self) -> None:
        axis, index = self.session.slice
        self.slices.set_current_slice(axis, index)
        if self.scores is None:
            self.slice_label.setText(
                "Scoring…" if self.session.runs.current else "No result yet"
            )
            return
        columns = self.scores.slices[axis]
        self.summary.update_column(
            "slice",
            [np.nan if index is None else columns[n][index] for n in SUMMARY_SCORES],
        )
        grid = self.scores.result.volume.grid
        plane = PLANES[axis].capitalize() if grid.is_anatomical else "Slice"
        mark = "" if index is None else columns["mark"][index]
        self.slice_label.setText(
            "No slice on screen"
            if index is None
            else f"{plane} {index}" + f", {mark}" * bool(mark)
        )

    def _on_cursor_moved(self) -> None:
        if not self._hover_timer.isActive():
            self._hover_timer.start()

    def _probe_cursor_voxel(self) -> None:
        run, viewer = self.session.runs.current, self.context.viewer
        if run is None or not run.result.has_sources or viewer.dims.ndisplay == 3:
            return
        result = run.result
        voxel = get_voxel_at(viewer, result.volume, viewer.cursor.position)
        voxel_probe = probe(result, voxel) if voxel else None
        self.features.mark_voxel(voxel_probe)
        self.readout.setText(_describe_probe(voxel_probe) if voxel_probe else "")


def _describe_probe(voxel_probe: Probe) -> str:
    """Describe a voxel in one line, with its three highest memberships."""
    pairs = zip(
        shorten_names(list(voxel_probe.values)),
        voxel_probe.values.values(),
        strict=True,
    )
    values = ", ".join(f"{name} {format_cell(value)}" for name, value in pairs)
    if voxel_probe.found is None:
        return f"{values} | outside the mask"
    top_memberships = sorted(voxel_probe.membership.items(), key=lambda item: -item[1])[
        :3
    ]
    memberships = ", ".join(
        f"{label}: {membership:.2f}" for label, membership in top_memberships
    )
    degrees = f"typicality {voxel_probe.typicality:.2f} | membership {memberships}"
    return f"{values} | {voxel_probe.found.name} | {degrees}"
