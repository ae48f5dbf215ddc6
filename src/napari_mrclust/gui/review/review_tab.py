"""The Review tab: class visibility, the findings list and the editing tools."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval
from magicgui import widgets
from napari import Viewer
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QApplication, QCheckBox, QPushButton, QWidget
from superqt import QFlowLayout

from ...core.parameters import Help, parameters
from ...edits.base import get_lesion_labels
from ...engine.tiles import compute_array
from ...results.findings import DEFAULT_MAX_FINDINGS, Finding, list_findings
from ...viewer import planes
from ...viewer.runs import Run
from ..controls import (
    CLICK_TOLERANCE_PX,
    Dropdown,
    create_button,
    create_column,
    create_label,
    create_row,
)
from ..dock import DockContext
from ..forms import Form
from ..run.activity import Activity
from ..table import Table

_VERDICT_LABELS = {"accepted": "✓ accepted", "rejected": "✗ rejected", None: ""}
_REFRESH_DELAY_MS = 250
"""Delay, in ms, between an edit and recomputing the findings."""
_NEW_CLASS = -1
"""Value of the class drop-down list that stands for a new class."""
_TOOLS = {
    "Paint": ("Paint a class in the canvas.", ("label", "brush")),
    "Erase": (
        "Erase lesions and paint, to the tissue beneath. If one class is shown "
        "alone, it erases that.",
        ("brush",),
    ),
    "Grow": ("A click takes in the like voxels around, in 3D.", ("label", "tolerance")),
    "Remove": ("A click removes a lesion, or a part of a class.", ()),
    "Islands": ("Drop the small parts of the classes on show.", ("ml", "drop")),
}
"""Each tool's tooltip, and the names of the controls that it uses."""


class ReviewTab:
    def __init__(self, context: DockContext, activity: Activity) -> None:
        self.classes = ClassCheckboxes(context)
        self.findings = FindingsList(context, activity)
        self.tools = EditTools(context, activity)
        self.native = create_column(self.classes, self.findings, self.tools)
        self.native.layout().setStretch(1, 1)
        _forward_canvas_clicks(context)

    def set_active(self, is_active: bool) -> None:
        """List the findings when the tab is shown; deselect the tool when it is hidden.

        Listing takes a pass over the volume, so it waits until the tab is visible.
        """
        if is_active:
            self.findings.refresh_findings()
        elif self.tools.tool is not None:
            self.tools.select_tool(None)


class ClassCheckboxes:
    """A check box for each class, which shows or hides it."""

    def __init__(self, context: DockContext) -> None:
        self._session = context.session
        self._displayed_state: object = None
        self.boxes: dict[int, QCheckBox] = {}
        self.native = QWidget()
        self.native.setToolTip("The classes that are drawn.")
        self.native.setStyleSheet("QCheckBox { spacing: 2px }")
        self._flow = QFlowLayout(self.native)
        self._flow.setContentsMargins(0, 0, 0, 0)
        self._flow.setHorizontalSpacing(2)
        self._flow.setVerticalSpacing(2)
        context.connect_signal(self._session.runs.changed, self._refresh_controls)
        context.connect_signal(self._session.view_changed, self._refresh_controls)
        self._refresh_controls()

    def _refresh_controls(self) -> None:
        run = self._session.runs.current
        classes = run.result.model.classes if run else ()
        class_styles = [(c.label, c.name, c.color) for c in classes]
        if class_styles != self._displayed_state:
            for box in self.boxes.values():
                box.setParent(None)
            self._displayed_state, self.boxes = class_styles, {}
            for label, name, color in class_styles:
                box = self.boxes[label] = QCheckBox(name[:24].replace("&", "&&"))
                box.setIcon(_create_color_icon(color))
                box.clicked.connect(self._apply_visibility)
                self._flow.addWidget(box)
        visible_labels = self._session.display.visible_classes
        for label, box in self.boxes.items():
            box.setChecked(label in visible_labels)

    def _apply_visibility(self) -> None:
        checked_labels = [label for label, box in self.boxes.items() if box.isChecked()]
        self._session.show_classes(checked_labels)


def _create_color_icon(color: str) -> QIcon:
    pixmap = QPixmap(10, 10)
    pixmap.fill(QColor(color))
    return QIcon(pixmap)


class FindingsList:
    """The findings table: a click visits a finding, and buttons or keys judge it."""

    def __init__(self, context: DockContext, activity: Activity) -> None:
        self._session = session = context.session
        self._activity, self._task = activity, context.create_task()
        self._displayed_state: object = None
        self.kind = Dropdown([], "What to list, the largest or strongest first.")
        self.count = create_label(wrap=False)
        self.table = Table(sortable=False)
        self.table.setToolTip("Click a finding to centre all planes on it.")
        self.table.setMinimumHeight(84)
        self.note = widgets.LineEdit(tooltip="Saved with the next verdict.")
        self.note.native.setPlaceholderText("note")
        actions: dict[str, tuple[str, str, Callable[[], None]]] = {
            "Accept": (
                "A",
                "Keep it, and go on",
                partial(self.judge_current, "accepted"),
            ),
            "Reject": (
                "R",
                "Erase it, and go on",
                partial(self.judge_current, "rejected"),
            ),
            "Restore": (
                "U",
                "Clear its verdict, and bring it back if it was erased",
                partial(self.judge_current, None),
            ),
            "Next": ("J", "Go on; Shift+K goes back", self.visit_next),
        }
        self.buttons = {}
        for name, (key, tooltip, action) in actions.items():
            self.buttons[name] = create_button(
                name, f"{tooltip} (Shift+{key}).", context.catch_input_errors(action)
            )
            context.bind_key(f"Shift-{key}", action)
        context.bind_key("Shift-K", partial(self.visit_next, -1))
        self._verdict_row = create_row(*self.buttons.values(), self.note)
        header_row = create_row(self.kind, self.count)
        header_row.layout().setStretch(0, 1)
        header_row.layout().setStretch(1, 1)
        self.native = create_column(header_row, self.table, self._verdict_row)
        self._refresh_timer = context.create_timer(
            _REFRESH_DELAY_MS, self.refresh_findings
        )
        self.kind.native.activated.connect(lambda _: self.refresh_findings())
        self.table.connect_click(session.visit)
        context.connect_signal(session.runs.changed, self._on_run_changed)
        context.connect_signal(session.review.changed, self._update_table)
        self._on_run_changed()

    def refresh_findings(self, on_done: Callable[[], object] = lambda: None) -> None:
        """Compute outdated findings in the background, then call `on_done`."""
        session = self._session
        if session.runs.current is None:
            return
        result, kind = session.runs.current.result, self.kind.value
        if self._displayed_state == (result, kind):
            on_done()
            return

        def store_findings(new_findings: list[Finding]) -> None:
            self._displayed_state = (result, kind)
            session.findings(kind, new_findings)
            on_done()

        if not session.review.findings or kind != session.review.kind:
            self.count.setText("Looking…")
        self._task.start(
            lambda: list_findings(result, kind), store_findings, "Listing findings"
        )

    def visit_next(self, step: int = 1) -> None:
        visit = partial(self._session.next_finding, step)
        if self._session.review.findings:
            visit()
        else:
            self.refresh_findings(visit)

    def judge_current(self, verdict: str | None) -> None:
        """Record `verdict` and visit the next unjudged finding; None only clears it."""
        session, note = self._session, self.note.value
        finding, kind = session.review.get_current(), session.review.kind
        rows_below = session.review.findings[
            session.review.findings.index(finding) + 1 :
        ]
        self._activity.queue_edit(
            lambda result: result.judge(finding.voxel, verdict, kind, note),
            lambda: session.review.record_verdict(finding.voxel, verdict, note),
        )
        unjudged = [other for other in rows_below if other.verdict is None]
        if verdict and unjudged:
            session.visit(unjudged[0])

    def _on_run_changed(self) -> None:
        run = self._session.runs.current
        self._task.cancel()
        if run is None:
            self._displayed_state = None
            return
        choices = [("Lesions", "lesions")] * bool(get_lesion_labels(run.result))
        choices += [("Anomalies", "anomalies")] * (run.result.has_sources)
        component_choices = [
            (f"Parts of {c.name}", c.label) for c in run.result.model.classes
        ]
        self.kind.set_choices([*choices, *component_choices], self._session.review.kind)
        if self.native.isVisible() or self._session.review.current:
            self._refresh_timer.start()

    def _update_table(self) -> None:
        session, current_findings = self._session, self._session.review.findings
        if session.review.kind in self.kind.choices:
            self.kind.value = session.review.kind
        columns: dict[str, Any] = {"#": range(1, len(current_findings) + 1)}
        if session.review.kind == "anomalies":
            columns["score"] = [finding.score for finding in current_findings]
        columns |= {
            "mL": [finding.ml for finding in current_findings],
            "verdict": [
                _VERDICT_LABELS[finding.verdict] for finding in current_findings
            ],
            "note": [finding.note for finding in current_findings],
        }
        if columns != self.table.columns:
            self.table.set_columns(columns)
            self.table.stretch_last_column()
        selected_finding = session.review.current
        self.table.select_source_row(
            current_findings.index(selected_finding)
            if selected_finding in current_findings
            else None
        )
        self.note.value = selected_finding.note if selected_finding else ""
        for name in ("Accept", "Reject"):
            self.buttons[name].enabled = selected_finding is not None
        self.buttons["Restore"].enabled = bool(
            selected_finding and selected_finding.verdict
        )
        self._verdict_row.setVisible(bool(current_findings))
        judged_count = sum(finding.verdict is not None for finding in current_findings)
        count_text = (
            f"The first {DEFAULT_MAX_FINDINGS}"
            if len(current_findings) >= DEFAULT_MAX_FINDINGS
            else f"{len(current_findings)} found"
        )
        self.count.setText(count_text + f", {judged_count} judged" * bool(judged_count))


@dataclass
class _ToolSettings:
    brush: Annotated[int, Interval(ge=1, le=200), Help("In voxels across.")] = 5
    tolerance: Annotated[
        float, Interval(gt=0, le=5), Help("Lower is tighter, and higher looser.")
    ] = 1.0
    ml: Annotated[
        float, Interval(gt=0, le=1000), Help("Smaller parts go.", "Under, mL")
    ] = 0.1


class EditTools:
    """The editing tools. At most one is selected, and only its settings are shown."""

    def __init__(self, context: DockContext, activity: Activity) -> None:
        self._session = session = context.session
        self._activity = activity
        self.tool: str | None = None
        self.buttons = {name: QPushButton(name) for name in _TOOLS}
        for name, control in self.buttons.items():
            control.setCheckable(True)
            control.setToolTip(_TOOLS[name][0])
            control.setStyleSheet(
                "QPushButton:checked { background: #4a63c8; color: white }"
            )
            control.clicked.connect(
                context.catch_input_errors(partial(self._toggle_tool, name))
            )
        self.label = Dropdown([], "The class to give.", name="label", label="Class")
        drop_button = create_button(
            "Drop islands", "", context.catch_input_errors(self.drop_islands)
        )
        drop_button.name = "drop"
        self.form = Form(self.label, *parameters(_ToolSettings), drop_button)
        self.native = create_column(create_row(*self.buttons.values()), self.form)
        self.label.changed.connect(lambda: self._configure_paint_layer())
        self.form["brush"].changed.connect(lambda: self._configure_paint_layer())
        context.connect_event(session.navigation.voxel_clicked, self._on_voxel_clicked)
        context.connect_signal(session.runs.changed, self._refresh_controls)
        context.connect_event(session.runs.stroke_rejected, activity.show_error)
        context.create_timer(300, self._commit_layer_edits, repeat=True).start()
        self._run: Run | None = None
        self._refresh_controls()

    def select_tool(self, tool: str | None) -> None:
        """Select `tool`; None deselects the current one."""
        session, self.tool = self._session, tool
        for name, control in self.buttons.items():
            control.setChecked(name == tool)
        for control in self.form:
            control.visible = tool is not None and control.name in _TOOLS[tool][1]
        if tool in ("Paint", "Erase") and session.runs.editor is None:
            base_result = session.result

            def start_editing(labels: np.ndarray) -> None:
                if self.tool in ("Paint", "Erase"):
                    session.edit(labels if session.result is base_result else None)
                    self._configure_paint_layer()

            labels = base_result.raster("labels")
            self._activity.start_task(
                "Copying the labels", lambda: compute_array(labels), start_editing
            )
        else:
            self._configure_paint_layer()

    def drop_islands(self) -> None:
        visible_labels, min_ml = (
            self._session.display.visible_classes,
            self.form["ml"].value,
        )
        self._activity.queue_edit(
            lambda result: result.drop_islands(visible_labels, min_ml)
        )

    def _toggle_tool(self, name: str) -> None:
        self.select_tool(None if self.tool == name else name)

    def _configure_paint_layer(self) -> None:
        """Set the mode, label and brush size of the editable layer, if any."""
        session = self._session
        if session.runs.editor is None:
            return
        layer, label = session.runs.editor.layer, self.label.value
        if self.tool not in ("Paint", "Erase"):
            layer.mode = "pan_zoom"
            return
        if label == _NEW_CLASS:
            label = int(session.result.model.labels[-1]) + 1
        self._show_class(label if self.tool == "Paint" else None)
        session.viewer.layers.selection.active = layer
        layer.selected_label, layer.brush_size = label, self.form["brush"].value
        layer.mode = self.tool.lower()

    def _show_class(self, label: int | None) -> None:
        session = self._session
        session.only("labels")
        if label in session.runs.map_layers.hidden_classes:
            session.show_classes([*session.display.visible_classes, label])

    def _on_voxel_clicked(self, voxel: tuple[int, ...]) -> None:
        if self.tool == "Remove":
            self._activity.queue_edit(lambda result: result.remove_component(voxel))
        elif self.tool == "Grow":
            label = None if self.label.value == _NEW_CLASS else self.label.value
            tolerance = self.form["tolerance"].value
            self._activity.queue_edit(
                lambda result: result.grow(voxel, label, tolerance),
                partial(self._show_class, label),
            )

    def _commit_layer_edits(self) -> None:
        """Commit direct writes to the layer's array, which emit no paint event."""
        if QApplication.mouseButtons() == Qt.MouseButton.NoButton:
            self._session.runs.commit_edits()

    def _refresh_controls(self) -> None:
        session, run = self._session, self._session.runs.current
        is_new_run, self._run = run is not self._run, run
        if run is not None:
            result, previous_labels = run.result, set(self.label.choices)
            classes = [(c.name, c.label) for c in result.model.classes]
            selected_label = self.label.value
            if is_new_run:
                selected_label = next(iter(get_lesion_labels(result)), _NEW_CLASS)
            elif selected_label == _NEW_CLASS and classes[-1][1] not in previous_labels:
                # Select the class just created, so that the next click extends it.
                selected_label = classes[-1][1]
            extra_choices = [("A new class", _NEW_CLASS), ("Outside the mask", 0)]
            self.label.set_choices([*classes, *extra_choices], selected_label)
            self.native.setVisible(result.has_sources)
        if (
            is_new_run
            or run is None
            or (self.tool in ("Paint", "Erase") and not session.runs.editor)
        ):
            self.select_tool(None)


def _forward_canvas_clicks(context: DockContext) -> None:
    """Forward canvas clicks that the active layer does not handle to the session."""
    session = context.session

    def on_mouse_press(viewer: Viewer, event: Any) -> Iterator[None]:
        active_layer, dims = viewer.layers.selection.active, viewer.dims
        if event.button != 1 or event.modifiers or dims.ndisplay != 2:
            return
        if active_layer is not None and active_layer.mode != "pan_zoom":
            return
        press_position, position = np.array(event.pos), event.position
        yield
        while event.type == "mouse_move":
            if np.abs(event.pos - press_position).sum() >= CLICK_TOLERANCE_PX:
                return
            yield
        if session.layout() != "single":
            planes.snap_point_to_slices(
                dims, dims.displayed, np.take(position, dims.displayed)
            )
        if session.runs.current and (
            voxel := planes.get_voxel_at(viewer, session.volume, position)
        ):
            session.navigation.voxel_clicked.emit(voxel)

    callbacks = context.viewer.mouse_drag_callbacks
    callbacks.append(on_mouse_press)
    context.add_cleanup(
        lambda: on_mouse_press in callbacks and callbacks.remove(on_mouse_press)
    )
