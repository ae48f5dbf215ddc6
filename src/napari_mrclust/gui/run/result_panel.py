"""The panel below the tabs: selecting, displaying and saving the current run."""

from functools import partial
from pathlib import Path
from typing import Any

from magicgui import widgets
from napari.layers import Layer
from qtpy.QtWidgets import QApplication, QMenu, QPushButton

from ...core.grid import PLANES
from ...results.export.segmentation import (
    DICOM_SUFFIX,
    SLICER_SUFFIX,
    get_export_suffixes,
)
from ...results.review import disagreement
from ...results.storage.loading import is_saved_result
from ...viewer.map_data import LABELS, list_available_roles
from ...viewer.navigation import LAYOUTS
from ...viewer.source_layers import get_channel_layers
from .. import dialogs
from ..controls import Dropdown, create_button, create_column, create_row, shorten_names
from ..dock import DockContext
from ..forms import Form, create_form_row
from ..review.metrics_dock import MetricsDock
from ..review.panes_dock import PanesDock
from .activity import Activity

_EXPORT_TITLES = {
    SLICER_SUFFIX: "3D Slicer segmentation",
    DICOM_SUFFIX: "DICOM Segmentation",
}
_LAYOUT_TITLES = ("One plane", "Three planes", "All channels")
_NO_MAP = (None, None)


class ResultPanel:
    """The run selector, the view controls, and the undo, save and export buttons."""

    def __init__(self, context: DockContext, activity: Activity) -> None:
        self._session = session = context.session
        self._activity = activity
        self._context, guard = context, context.catch_input_errors
        undo = partial(activity.run_after_edits, session.undo)
        redo = partial(activity.run_after_edits, session.redo)
        self._key_actions = {"Control-Z": undo, "Control-Shift-Z": redo}
        self.runs = Dropdown([], "Earlier runs stay here.")
        self.flip_button = create_button(
            "Flip", "Show the run before this one (Shift+X).", guard(self.flip_runs)
        )
        self.diff_button = create_button(
            "Diff",
            "Add a layer of where this run and the one before disagree.",
            guard(self.show_differences),
        )
        self.view = ViewPanel(context)
        self.undo_button = create_button(
            "Undo", "Take back the last stroke or step (Ctrl+Z).", guard(undo)
        )
        self.redo_button = create_button(
            "Redo", "Do it again (Ctrl+Shift+Z).", guard(redo)
        )
        self.save_button = create_button(
            "Save…",
            "Write maps, tables and the model to a folder.",
            guard(self._prompt_save),
        )
        export = QPushButton("Export")
        export.setMenu(menu := QMenu(export))
        for title, action in (
            ("Report, as one web page…", self._prompt_report),
            ("Segmentation, for 3D Slicer or as DICOM…", self._prompt_export),
            ("Colour table for ITK-SNAP or 3D Slicer…", self._prompt_color_table),
            ("Copy as Python", self.copy_script),
        ):
            menu.addAction(title, guard(action))
        self._output_row = create_row(
            self.undo_button, self.redo_button, self.save_button, export
        )
        self.form = Form(
            create_form_row("Result", self.runs, self.flip_button, self.diff_button),
            *self.view.rows,
        )
        self.native = create_column(self.form, self._output_row)
        self.runs.changed.connect(guard(self._select_run))
        context.bind_key("Shift-X", self.flip_runs)
        for keys, action in self._key_actions.items():
            context.bind_key(keys, action)
        context.connect_signal(session.runs.changed, self._refresh_controls)
        self._refresh_controls()

    def flip_runs(self) -> None:
        self._activity.update_visible_first(self._session.flip)

    def show_differences(self) -> None:
        session = self._session
        results = session.result, session.runs.get_previous().result

        def on_done(difference_map: Any) -> None:
            if (session.result, session.runs.get_previous().result) == results:
                session.differences(difference_map)

        self._activity.start_task(
            "Pairing classes", lambda: disagreement(*results), on_done
        )

    def save_result(self, directory: Path, overwrite: bool = False) -> None:
        session = self._session
        session.runs.commit_edits()
        result, run, images = (
            session.result,
            session.runs.current,
            self._get_extra_images(),
        )
        self._activity.write_files(
            lambda: result.save(directory, measure=images, overwrite=overwrite),
            lambda: setattr(run, "saved", result),
        )

    def copy_script(self) -> None:
        QApplication.clipboard().setText(self._session.result.script())  # type: ignore[union-attr]
        self._activity.show_status("The script is on the clipboard.")

    def _get_extra_images(self) -> list[Layer]:
        metrics = MetricsDock.find_in(self._session.viewer)
        return metrics.measures.get_extra_images() if metrics else []

    def _prompt_save(self) -> None:
        directory = dialogs.prompt_existing_path(
            self.native, "Select or create the output directory"
        )
        if directory is None:
            return
        has_saved_result = is_saved_result(directory)
        # It holds other files, such as the scans, so use a new subdirectory.
        if not has_saved_result and any(directory.iterdir()):
            candidates = (directory / f"mrclust-{i}" for i in range(1, 10_000))
            directory = next(
                candidate for candidate in candidates if not candidate.exists()
            )
        if not has_saved_result or dialogs.confirm_overwrite(self.native, directory):
            self.save_result(directory, overwrite=has_saved_result)

    def _prompt_report(self) -> None:
        result = self._session.result
        if path := dialogs.prompt_save_path(
            self.native, "Save report", "report.html", "Web page (*.html)"
        ):
            self._activity.write_files(
                partial(
                    result.report,
                    path,
                    measure=self._get_extra_images(),
                    overwrite=True,
                )
            )

    def _prompt_export(self) -> None:
        result = self._session.result
        name_filter = ";;".join(
            f"{_EXPORT_TITLES[s]} (*{s})" for s in get_export_suffixes(result)
        )
        if path := dialogs.prompt_save_path(
            self.native, "Export", "labels.seg.nrrd", name_filter
        ):
            self._activity.write_files(lambda: result.export(path, overwrite=True))

    def _prompt_color_table(self) -> None:
        name_filter = "ITK-SNAP (*.txt);;3D Slicer (*.ctbl)"
        if path := dialogs.prompt_save_path(
            self.native, "Save colour table", "labels.txt", name_filter
        ):
            self._session.result.color_table(path, overwrite=True)
            self._activity.show_status(f"Saved {path}")

    def _select_run(self) -> None:
        self._activity.update_visible_first(
            lambda: self._session.select(self.runs.value)
        )

    def _refresh_controls(self) -> None:
        session, run = self._session, self._session.runs.current
        self.form[0].visible = bool(session.runs)
        self._output_row.setVisible(run is not None)
        has_previous_run = session.runs.previous in session.runs
        self.flip_button.visible = self.diff_button.visible = has_previous_run
        run_choices = [(r.name, i) for i, r in enumerate(session.runs)]
        if run is None:
            self.runs.set_choices([("None on show", -1), *run_choices], -1)
            return
        self.runs.set_choices(run_choices, session.runs.index(run))
        self.undo_button.enabled = session.runs.can_undo
        self.redo_button.enabled = run.result.undone is not None
        for layer in session.display.get_class_layers():
            for keys, action in self._key_actions.items():
                self._context.bind_layer_key(layer, keys, action)


class ViewPanel:
    """Controls for the map, channel, layout and plane; `rows` go into a parent form."""

    def __init__(self, context: DockContext) -> None:
        self._session = session = context.session
        guard = context.catch_input_errors
        self.top_map = Dropdown(
            [], "Which map is on top. The layer list can show several at once."
        )
        self.channel = Dropdown([], "The channel under the map (Shift+C).")
        self.layout = Dropdown(
            list(zip(_LAYOUT_TITLES, LAYOUTS, strict=True)),
            "What is drawn beside the canvas (Shift+G).",
        )
        self.plane = Dropdown(
            [*((plane.capitalize(), plane) for plane in PLANES), ("3D", "3d")],
            "The plane in the canvas.",
        )
        self.outline = widgets.CheckBox(
            text="Outline", tooltip="Draw classes in outline, or filled (Shift+O)."
        )
        self.radiological = widgets.CheckBox(
            text="Radiological", tooltip="Draw the patient's right on the left."
        )
        self.rows = [
            create_form_row("Show", self.top_map, self.channel),
            create_form_row("View", self.layout, self.plane),
            create_form_row(" ", self.outline, self.radiological),
        ]
        for control, action in (
            (self.top_map, lambda: session.only(*self.top_map.value)),
            (self.channel, lambda: setattr(session, "channel", self.channel.value)),
            (self.layout, lambda: session.layout(self.layout.value)),
            (self.plane, lambda: session.view(self.plane.value)),
        ):
            control.native.activated.connect(guard(action))
        self.outline.changed.connect(
            lambda is_checked: setattr(session, "outline", is_checked)
        )
        self.radiological.changed.connect(
            lambda is_checked: setattr(session, "radiological", is_checked)
        )
        context.bind_key("Shift-O", self.outline.native.toggle)
        context.bind_key("Shift-C", self._show_next_channel)
        context.bind_key("Shift-G", self._show_next_layout)
        # Defer to the event loop, since a layer is hidden while it is updated.
        self._layer_sync_timer = context.create_timer(0, self._sync_with_layers)
        context.connect_event(context.viewer.layers.events, self._on_layer_event)
        context.connect_signal(session.runs.changed, self._layer_sync_timer.start)
        context.connect_signal(session.view_changed, self._sync_with_view)
        self._layer_sync_timer.start()

    def _show_next_channel(self) -> None:
        session = self._session
        if names := list(get_channel_layers(session.viewer, session.volume)):
            current_channel = session.channel
            session.channel = names[
                (names.index(current_channel) + 1) % len(names)
                if current_channel
                else 0
            ]

    def _show_next_layout(self) -> None:
        layouts, current_layout = self.layout.choices, self.layout.value
        self._session.layout(
            layouts[(layouts.index(current_layout) + 1) % len(layouts)]
        )

    def _on_layer_event(self, event: Any) -> None:
        if event.type in ("visible", "inserted", "removed", "reordered"):
            self._layer_sync_timer.start()

    def _sync_with_layers(self) -> None:
        session, run = self._session, self._session.runs.current
        self.rows[0].visible = self.outline.visible = run is not None
        names = list(get_channel_layers(session.viewer, session.volume)) if run else []
        if run is not None:
            map_choices = [
                (role.get_title(run.result), tuple(role))
                for role in list_available_roles(run.result)
            ]
            map_choices.insert(1, ("no map", _NO_MAP))
            editor = session.runs.editor
            top_role = (
                LABELS
                if editor and editor.layer.visible
                else session.runs.map_layers.get_top_role()
            )
            self.top_map.set_choices(map_choices, tuple(top_role or _NO_MAP))
            titles = [f"on {title}" for title in shorten_names(names)]
            self.channel.set_choices(
                list(zip(titles, names, strict=True)), session.channel
            )
        self.channel.visible = len(names) > 1
        self.layout.set_choices(
            list(zip(_LAYOUT_TITLES, LAYOUTS, strict=True))[: 2 + (len(names) > 1)]
        )
        if session.layout() not in self.layout.choices:
            session.layout("single")
        self._sync_with_view()

    def _sync_with_view(self) -> None:
        session, dims = self._session, self._session.viewer.dims
        self.rows[1].visible = dims.ndim >= 3
        self.radiological.visible = session.navigation.is_anatomical
        for control, value in (
            (self.outline, session.outline),
            (self.radiological, session.radiological),
        ):
            with control.changed.blocked():
                control.value = value
        if session.layout() in self.layout.choices:
            self.layout.value = session.layout()
        if dims.ndim >= 3:
            axis = max(dims.order[-3] - (dims.ndim - 3), 0)
            self.plane.value = PLANES[axis] if dims.ndisplay == 2 else "3d"
        if session.layout() != "single":
            PanesDock.open_in(session.viewer)
