"""The Classes, Slices, Measures and Fit tabs of the Metrics dock, and their scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyqtgraph as pg
from magicgui import widgets
from napari.layers import Layer
from qtpy.QtCore import QModelIndex

from ...core.errors import InputError
from ...core.volume import Volume
from ...io.tables import format_cell
from ...metrics.fidelity import INDICES
from ...results.result import Result
from ...results.review import worst_slices
from ...viewer.source_layers import find_source_layers
from ...viewer.subject_matching import are_same_subject
from ..controls import (
    Dropdown,
    create_button,
    create_column,
    create_label,
    create_row,
    shorten_names,
)
from ..dialogs import prompt_class_color
from ..dock import DockContext
from ..plot import ACCENT_COLOR, LINE_COLOR, Plot
from ..run.inputs import ImageLayerList, LayerDropdown
from ..table import Table, get_column_title

SUMMARY_SCORES = (*INDICES, "ici", "icc")
_MARK_STYLES = {"accepted": ("o", "#009e73"), "flagged": ("t", "#d55e00")}
"""The plot symbol and colour of each slice mark."""
_MAX_LISTED_COMPONENTS = 200
"""Number of largest connected components that the Measures tab lists."""
_VOXEL_COLUMNS = ("voxel z", "voxel y", "voxel x")


@dataclass(frozen=True, eq=False)
class Scores:
    """Scores for the volume, for each class, and per slice along each axis."""

    result: Result
    overall: dict[str, float]
    classes: dict[str, Any]
    slices: list[dict[str, Any]]
    areas: list[dict[str, Any]]

    @classmethod
    def from_result(cls, result: Result, threshold: float) -> Scores:
        # Compute the slice scores first: their pass also yields the other scores.
        slices = [result.get_slice_columns(axis, threshold) for axis in range(3)]
        fidelity, sicm = result.fidelity(), result.sicm(threshold)
        overall = {
            name: getattr(fidelity if name in INDICES else sicm, name)
            for name in SUMMARY_SCORES
        }
        classes = list(result.get_class_columns().items())
        classes.insert(5, ("ici", sicm.intimacy))
        areas = [result.get_area_columns(axis) for axis in range(3)]
        return cls(result, overall, dict(classes), slices, areas)


class ClassesTab:
    """The class table, and its agreement with reference labels."""

    def __init__(self, context: DockContext) -> None:
        self._context, self._session = context, context.session
        self._scores: Scores | None = None
        self._volume: Volume | None = None
        self._references: WeakKeyDictionary[Layer, int | str] = WeakKeyDictionary()
        self._task = context.create_task()
        self.table = Table()
        self.table.setToolTip(
            "Click a class to see it alone. Double-click to rename or recolour it."
        )
        self.reference = LayerDropdown(
            context,
            [("None", "")],
            "True labels, for Dice and the adjusted Rand index.",
        )
        self.agreement = create_label(wrap=False)
        footer_row = create_row(create_row("Reference", self.reference))
        self.footer: Any = footer_row.layout()
        self.footer.setStretch(0, 1)
        self.native = create_column(self.table, self.agreement, footer_row)
        self.native.layout().setStretch(0, 1)
        self.table.connect_click(
            lambda row: self._session.display.toggle_isolation(self._get_label(row))
        )
        self.table.edit_handlers["name"] = self._rename_class
        self.table.doubleClicked.connect(self._on_double_click)
        self.reference.changed.connect(lambda: self.show_scores(self._scores))
        context.connect_signal(self._session.view_changed, self._select_isolated_class)
        context.connect_signal(
            self._session.runs.changed, self._restore_subject_reference
        )
        self._restore_subject_reference()

    def show_scores(self, scores: Scores | None) -> None:
        from ...workflows.compare import overlap

        self._scores = scores
        self._task.cancel()
        self._update_table()
        reference = self.reference.value
        if scores is not None and reference is not None:
            self._task.start(
                lambda: overlap(scores.result, reference), self._update_table
            )

    def _restore_subject_reference(self) -> None:
        """Switch to the current subject's reference: another's gives a wrong Dice."""
        run, previous_volume, control = (
            self._session.runs.current,
            self._volume,
            self.reference,
        )
        self._volume = current_volume = run.result.volume if run else None
        if (
            previous_volume is None
            or current_volume is None
            or previous_volume is current_volume
        ):
            return
        previous_layers, current_layers = (
            find_source_layers(self._context.viewer, v)
            for v in (previous_volume, current_volume)
        )
        if (
            previous_layers
            and current_layers
            and not are_same_subject(previous_layers, current_layers)
        ):
            self._references.update(dict.fromkeys(previous_layers, control.get_value()))
            stored_references = map(self._references.get, current_layers)
            with control.changed.blocked():
                control.value = next(
                    (x for x in stored_references if x in control.choices), ""
                )

    def _update_table(self, overlap: Any = None) -> None:
        columns = dict(self._scores.classes) if self._scores else {}
        colors = columns.pop("colour", ())
        self.agreement.setVisible(bool(overlap))
        self.agreement.setText("")
        if overlap:
            self.agreement.setText(
                f"Mean Dice {overlap.mean_dice:.3f} over the reference's "
                f"{len(overlap.per_class['dice'])} classes; ARI {overlap.ari:.3f}"
            )
            dice = dict(
                zip(
                    overlap.per_class["matched"], overlap.per_class["dice"], strict=True
                )
            )
            items = list(columns.items())
            items.insert(
                4, ("dice", [dice.get(label, np.nan) for label in columns["label"]])
            )
            columns = dict(items)
        names = self._scores.result.volume.names if self._scores else ()
        pairs = zip(names, shorten_names(names), strict=True)
        short_titles = {f"centre {name}": f"centre {title}" for name, title in pairs}
        self.table.set_columns(
            {short_titles.get(k, k): v for k, v in columns.items()}, colors
        )
        self._select_isolated_class()

    def _select_isolated_class(self) -> None:
        labels, isolated_label = (
            list(self.table.columns.get("label", ())),
            self._session.display.isolated_class,
        )
        self.table.select_source_row(
            labels.index(isolated_label) if isolated_label in labels else None
        )

    def _get_label(self, row: int) -> int:
        return self.table.columns["label"][row]

    def _rename_class(self, row: int, name: str) -> None:
        session, label = self._session, self._get_label(row)
        self._context.catch_input_errors(
            lambda: session.update(session.result.rename(label, name))
        )()

    def _on_double_click(self, index: QModelIndex) -> None:
        self._session.isolate(None)
        if index.column() == 0:
            prompt_class_color(
                self._session,
                self._get_label(self.table.get_source_row(index)),
                self.native,
            )


class SlicesTab:
    """Scores and marks per slice; `native` is the plot, `table` a separate tab."""

    def __init__(self, context: DockContext) -> None:
        self._session = context.session
        self._scores: Scores | None = None
        self._axis = 0
        self._ranking_score = "rmse"
        guard = context.catch_input_errors
        names = (*SUMMARY_SCORES, "weighted_ici", "typicality", "voxels")
        self.score = Dropdown(
            [
                ("Class areas", "areas"),
                *((get_column_title(name), name) for name in names),
            ],
            "The index to plot and rank slices by.",
        )
        self._task = context.create_task()
        self._area_curves: list[pg.PlotDataItem] = []
        self.note = widgets.LineEdit(
            tooltip="Saved with this slice's mark. Enter flags an unmarked slice."
        )
        self.note.native.setPlaceholderText("note")
        self.plot = Plot(context)
        self.curve = self.plot.plot(pen=pg.mkPen(LINE_COLOR, width=2), connect="finite")
        self.marks = pg.ScatterPlotItem(size=9, pen=None)
        self.cursor = pg.InfiniteLine(movable=True, pen=pg.mkPen(ACCENT_COLOR, width=2))
        self.plot.addItem(self.marks)
        self.plot.addItem(self.cursor, ignoreBounds=True)
        self.table = Table()
        actions = {
            "Worst": (
                "W",
                "Go to the slice where the classes fit worst",
                self.go_to_worst,
            ),
            "Next": ("N", "Go to the next worst slice", self.go_to_next_worst),
            "Atypical": (
                "T",
                "Go to the slice with the most anomaly",
                self.go_to_most_atypical,
            ),
            "Accept": (
                "Y",
                "Mark this slice as accepted, or clear that",
                lambda: self.toggle_mark("accepted"),
            ),
            "Flag": (
                "F",
                "Flag this slice, or clear that",
                lambda: self.toggle_mark("flagged"),
            ),
        }
        self.buttons = {}
        for name, (key, tooltip, action) in actions.items():
            self.buttons[name] = create_button(
                name, f"{tooltip} (Shift+{key}).", guard(action)
            )
            context.bind_key(f"Shift-{key}", action)
        navigation_buttons, mark_buttons = (
            list(self.buttons.values())[s] for s in (slice(3), slice(3, 5))
        )
        self.bar = create_row(
            create_row(self.score, *navigation_buttons),
            create_row(*mark_buttons, self.note),
        )
        self.native = create_column(self.bar, self.plot)
        self.score.changed.connect(lambda: self._draw_plot())
        context.connect_signal(self._session.view_changed, self._draw_plot)
        self.note.native.returnPressed.connect(guard(self._save_note))
        self.cursor.sigDragged.connect(lambda line: self._go_to_slice(line.value()))
        self.plot.connect_click(lambda x, _: self._go_to_slice(x))
        self.table.connect_click(self._go_to_slice)
        self.table.activated.connect(
            lambda index: self._go_to_slice(self.table.get_source_row(index))
        )

    def show_scores(self, scores: Scores | None) -> None:
        self._scores = scores
        self._update_table()

    def set_current_slice(self, axis: int, index: int | None) -> None:
        """Move the plot cursor and table selection to slice `index` along `axis`."""
        if axis != self._axis:
            self._axis = axis
            self._update_table()
        self.cursor.setVisible(index is not None and self._scores is not None)
        if index is not None and self._scores is not None:
            self.cursor.setValue(index)
            self.note.value = self._get_columns()["note"][index]
            self.note.native.setCursorPosition(0)
            if self.table.isVisible():
                self.table.select_source_row(index)

    def go_to_worst(self) -> None:
        self._go_to_ranked_slice(
            "rmse" if self.score.value == "areas" else self.score.value
        )

    def go_to_most_atypical(self) -> None:
        self._go_to_ranked_slice("typicality")

    def go_to_next_worst(self) -> None:
        self._go_to_ranked_slice(self._ranking_score, after=self._session.slice[1])

    def toggle_mark(self, status: str) -> None:
        """Set the current slice's mark to `status`, or clear it if it already is."""
        self._session.mark(
            None if self._get_mark_status() == status else status, self.note.value
        )

    def _save_note(self) -> None:
        self._session.mark(self._get_mark_status() or "flagged", self.note.value)

    def _get_mark_status(self) -> str | None:
        marks = {(m.axis, m.slice): m.status for m in self._session.result.marks}
        return marks.get(self._session.slice)  # type: ignore[arg-type]

    def _go_to_ranked_slice(self, score_name: str, after: int | None = None) -> None:
        """Go to the worst slice by `score_name`, or to the one ranked below `after`."""
        session, self._ranking_score = self._session, score_name
        result, axis = session.result, session.slice[0]

        def on_ranked(ranking: list[int]) -> None:
            rank = ranking.index(after) + 1 if after in ranking else 0
            if ranking and session.runs.current and session.slice[0] == axis:
                session.go_to(ranking[rank % len(ranking)])

        self._task.start(
            lambda: worst_slices(result, score_name, axis), on_ranked, "Ranking slices"
        )

    def _go_to_slice(self, position: float) -> None:
        if self._scores is not None:
            self._session.go_to(
                int(np.clip(round(position), 0, len(self._get_columns()["voxels"]) - 1))
            )

    def _get_columns(self) -> dict[str, Any]:
        if self._scores is None:
            raise InputError("The slices have no scores yet.")
        return self._scores.slices[self._axis]

    def _update_table(self) -> None:
        columns = self._get_columns() if self._scores else {}
        self.table.set_columns(
            columns and {"slice": range(len(columns["voxels"])), **columns}
        )
        self._draw_plot()

    def _draw_plot(self) -> None:
        for curve in self._area_curves:
            self.plot.removeItem(curve)
        self._area_curves = []
        if self._scores is None:
            self.curve.setData([])
            self.marks.setData([])
            return
        columns = self._get_columns()
        if self.score.value == "areas":
            values = self._draw_areas(self._scores)
            self.curve.setData([])
        else:
            values = columns[self.score.value]
            values = np.where(np.isfinite(values), values, np.nan)
            self.curve.setData(values)
        self.plot.set_axis_labels(left="cm²" * (self.score.value == "areas"))
        self.plot.setXRange(0, len(values) - 1, padding=0.01)
        self.cursor.setBounds((0, len(values) - 1))
        heights = np.nan_to_num(values, nan=np.nanmin(values, initial=0.0))
        self.marks.setData(
            [
                {
                    "pos": (i, heights[i]),
                    "symbol": _MARK_STYLES[mark][0],
                    "brush": _MARK_STYLES[mark][1],
                }
                for i, mark in enumerate(columns["mark"])
                if mark
            ]
        )

    def _draw_areas(self, scores: Scores) -> np.ndarray:
        """Plot each visible class's area, and return zero heights for the marks."""
        areas, hidden = (
            scores.areas[self._axis],
            self._session.runs.map_layers.hidden_classes,
        )
        for c, values in zip(scores.result.model.classes, areas.values(), strict=True):
            if c.label not in hidden:
                pen = pg.mkPen(c.color, width=2)
                self._area_curves.append(self.plot.plot(values / 100, pen=pen))
        return np.zeros(len(values))


class MeasuresTab:
    """Tables of intensities, lesions, structures, heterogeneity and components."""

    def __init__(self, context: DockContext) -> None:
        self._session, self._task = context.session, context.create_task()
        self._result: Result | None = None
        self._displayed_request: object = None
        self.kind = Dropdown([], "Which table to show.")
        self.images = ImageLayerList(
            context,
            "Click further images to measure. Save and the report include them.",
            max_rows=3,
        )
        self.summary, self.table = create_label(), Table()
        side_column = create_column(self.kind, self.images, self.summary, None)
        side_column.setFixedWidth(125)
        self.native = create_row(self.table, side_column)
        self.kind.changed.connect(lambda: self._start_measuring())
        self.images.changed.connect(lambda: self._start_measuring())
        self.table.connect_click(self._center_on_row)

    def show_result(self, result: Result) -> None:
        self._result = result
        choices: list[Any] = [("Intensities", "intensities")]
        choices += [("Lesions", "lesions")] * result.has_lesions
        choices += [("Structures", "structures")] * result.has_structures
        choices += [("Heterogeneity", "heterogeneity")]
        choices += [(f"Parts of {c.name}", c.label) for c in result.model.classes]
        has_new_structures = (
            result.has_structures and "structures" not in self.kind.choices
        )
        self.kind.set_choices(choices, "structures" if has_new_structures else ...)
        self._start_measuring()

    def get_extra_images(self) -> list[Layer]:
        """Return the selected images that are not channels of the current run."""
        channel_layers = find_source_layers(self._session.viewer, self._session.volume)
        return [layer for layer in self.images.layers if layer not in channel_layers]

    def get_table_function(
        self, max_rows: int | None = None
    ) -> Callable[[], tuple[Any, str]]:
        """Return a function that computes the selected table's columns and summary."""
        result, kind, images = self._result, self.kind.value, self.get_extra_images()
        assert result is not None

        def compute_table() -> tuple[Any, str]:
            if kind == "intensities":
                return result.get_measure_columns(
                    result.measure_intensities(*images)
                ), ""
            if kind == "lesions":
                count, load, *_ = map(format_cell, result.lesion_summary().values())
                return result.get_lesion_columns(), f"Lesions: {count}\nLoad: {load} mL"
            if kind == "structures":
                return result.get_structure_columns(), ""
            if kind == "heterogeneity":
                heterogeneity = result.heterogeneity()
                score, entropy = (
                    format_cell(heterogeneity.ith_score),
                    format_cell(heterogeneity.entropy),
                )
                return (
                    heterogeneity.get_columns(),
                    f"ITH score {score}\nEntropy {entropy}",
                )
            components = result.get_components(kind)
            count = f"{len(components):,} parts"
            if max_rows is not None and len(components) > max_rows:
                count += f"; the {max_rows} largest are listed"
            return components.take(slice(max_rows)).get_columns(), count

        return compute_table

    def _start_measuring(self) -> None:
        if self._result is None or self._session.runs.current is None:
            return
        request = (self._result, self.kind.value, self.images.value)
        self.images.visible = (
            self.kind.value == "intensities" and self._result.has_sources
        )
        if request != self._displayed_request:
            self._displayed_request = request
            self._update_table(({}, "Measuring…"))
            self._task.start(
                self.get_table_function(_MAX_LISTED_COMPONENTS),
                self._update_table,
                "Measuring",
            )

    def _update_table(self, columns_and_summary: tuple[Any, str]) -> None:
        self.table.set_columns(columns_and_summary[0])
        self.summary.setText(columns_and_summary[1])

    def _center_on_row(self, row: int) -> None:
        columns = self.table.columns
        if _VOXEL_COLUMNS[0] in columns:
            self._session.center_on([columns[name][row] for name in _VOXEL_COLUMNS])


class FitTab:
    """The convergence curve, and the history of a dialectical method's poles."""

    def __init__(self, context: DockContext) -> None:
        self.plot = Plot(context)
        self.curve = self.plot.plot(pen=pg.mkPen(LINE_COLOR, width=2))
        self.poles = Table()
        self.poles.setToolTip("What became of each pole in each historical phase.")
        self.poles.setMinimumWidth(250)
        self.native = create_row(self.plot, self.poles)

    def show_result(self, result: Result) -> None:
        fit = result.model.fit
        self.curve.setData(range(1, len(fit.trace) + 1), fit.trace)
        self.plot.set_axis_labels(
            *(
                ("iteration", "objective")
                if fit.trace
                else ("This fit has no iterations.",)
            )
        )
        self.poles.setVisible(bool(fit.poles))
        names = ("phase", "pole", "force", "fate") if fit.poles else ()
        self.poles.set_columns(
            {name: [getattr(event, name) for event in fit.poles] for name in names}
        )
