"""The Compare tab: score several methods, or several class counts."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyqtgraph as pg
from magicgui import widgets

from ...algorithms import methods
from ...io.tables import format_cell
from ...metrics.fidelity import INDICES
from .. import dialogs
from ..controls import (
    Dropdown,
    MultiSelectList,
    create_button,
    create_column,
    create_row,
    show_and_scroll_to,
)
from ..dock import DockContext
from ..forms import Form, create_form_row
from ..plot import ACCENT_COLOR, LINE_COLOR, Plot
from ..table import Table
from .activity import Activity
from .cluster_tab import ClusterTab
from .inputs import Inputs, LayerDropdown

if TYPE_CHECKING:
    from ...workflows.compare import Comparison
    from ...workflows.sweep import Sweep

_TABLE_CHOICES = [
    ("Scores: mean ± deviation", "table"),
    ("Paired test of RMSE: p", "paired"),
    ("F similarity of RMSE", "f_test"),
    ("Chi-squared similarity", "chi_squared"),
]


class CompareTab:
    def __init__(
        self,
        context: DockContext,
        inputs: Inputs,
        activity: Activity,
        cluster: ClusterTab,
    ) -> None:
        self._context, self._inputs = context, inputs
        self._activity, self._cluster = activity, cluster
        self.comparison: Comparison | None = None
        self.sweep: Sweep | None = None
        guard = context.catch_input_errors
        self.methods = MultiSelectList(
            "Click the methods to compare, with the Cluster tab's classes and options."
        )
        self.methods.set_choices(
            [(cls.title, kind) for kind, cls in methods().items()],
            ["kmeans", "fcm"],
        )
        self.reference = LayerDropdown(
            context,
            [("None", "")],
            "True labels, for Dice and the adjusted Rand index.",
        )
        self.table_kind = Dropdown(_TABLE_CHOICES, "Which table to show.")
        self.table = Table()
        self.table.setToolTip("Click a method to show its result.")
        self.table.setMinimumHeight(110)
        self.min_classes, self.max_classes = (
            widgets.SpinBox(
                value=value, min=2, max=60, tooltip="The class counts to try."
            )
            for value in (2, 10)
        )
        self.validity_index = Dropdown([], "The validity index to plot.")
        self.plot = Plot(context)
        self.plot.setFixedHeight(130)
        self.plot.setToolTip("Click a count to use it in the Cluster tab.")
        save_button = create_button(
            "Save…", "Write the comparison's tables as CSV.", guard(self._prompt_save)
        )
        self._tables = create_column(
            create_row(self.table_kind, save_button), self.table
        )
        self._plots = create_column(self.validity_index, self.plot)
        compare_button = create_button(
            "Compare", "Run and score the chosen methods.", guard(self.compare_methods)
        )
        sweep_button = create_button(
            "Sweep",
            "Score the Cluster tab's method at each class count.",
            guard(self.sweep_class_counts),
        )
        self.form = Form(
            create_form_row("Reference", self.reference, compare_button),
            create_form_row(
                "Classes", self.min_classes, self.max_classes, sweep_button
            ),
        )
        self.native = create_column(
            self.methods,
            self.form,
            self._tables,
            self._plots,
            None,
        )
        self._tables.hide()
        self._plots.hide()
        self.table_kind.changed.connect(lambda: self._update_table())
        self.validity_index.changed.connect(lambda: self._draw_sweep())
        self.table.connect_click(self._show_result)
        self.plot.connect_click(lambda x, _: self._use_class_count(round(x)))

    def compare_methods(self) -> None:
        from ...workflows.compare import compare

        inputs, options = self._inputs.get_snapshot(), self._cluster.get_options()
        configured_method = self._cluster.method.value
        selected_methods: list[Any] = [
            configured_method if kind == configured_method.kind else methods()[kind]()
            for kind in self.methods.value
        ]
        if class_count := getattr(configured_method, "n_clusters", None):
            selected_methods = [
                replace(m, n_clusters=class_count) if hasattr(m, "n_clusters") else m
                for m in selected_methods
            ]
        options |= {
            "mask": inputs.mask,
            "reference": self.reference.value,
            "axis": self._context.session.slice[0],
        }
        self._activity.start_task(
            "Comparing",
            lambda: compare(inputs.load_volume(), selected_methods, **options),
            self._show_comparison,
            inputs.layers,
        )

    def sweep_class_counts(self) -> None:
        from ...workflows.sweep import sweep

        inputs, options = self._inputs.get_snapshot(), self._cluster.get_options()
        method = self._cluster.method.value
        class_counts = range(self.min_classes.value, self.max_classes.value + 1)
        self._activity.start_task(
            "Sweeping",
            lambda: sweep(
                inputs.load_volume(), method, class_counts, mask=inputs.mask, **options
            ),
            self._show_sweep,
            inputs.layers,
        )

    def _show_comparison(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self._update_table()
        self._activity.show_status(" ".join(comparison.notes))
        show_and_scroll_to(self._tables)

    def _update_table(self) -> None:
        table = getattr(self.comparison, self.table_kind.value).reset_index()
        if self.table_kind.value == "table":
            for name in INDICES:
                pairs = zip(table[name], table.pop(f"{name}_sd"), strict=True)
                table[name] = [
                    f"{format_cell(mean)} ± {format_cell(deviation)}"
                    for mean, deviation in pairs
                ]
            leading_columns = [
                n
                for n in ("method", "classes", "mean_dice", "ari", "rmse")
                if n in table
            ]
            table = table[list(dict.fromkeys([*leading_columns, *table]))]
        self.table.set_columns(table)

    def _show_result(self, row: int) -> None:
        assert self.comparison is not None
        session = self._context.session
        result = list(self.comparison.results.values())[row]
        matching_runs = [run for run in session.runs if run.result is result]
        if matching_runs:
            session.select(matching_runs[0])
        else:
            session.show(result)

    def _show_sweep(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.validity_index.set_choices(
            [
                (f"{sweep.titles[name]}: best at {count}", name)
                for name, count in sweep.best.items()
            ],
        )
        self._draw_sweep()
        show_and_scroll_to(self._plots)

    def _draw_sweep(self) -> None:
        assert self.sweep is not None
        scores, best_count = (
            self.sweep.table[self.validity_index.value],
            self.sweep.best[self.validity_index.value],
        )
        self.plot.clear()
        self.plot.plot(
            scores.index.to_numpy(),
            scores.to_numpy(),
            pen=pg.mkPen(LINE_COLOR, width=2),
            symbol="o",
            symbolSize=5,
            symbolBrush=LINE_COLOR,
            symbolPen=None,
        )
        self.plot.plot(
            [best_count],
            [scores[best_count]],
            symbol="o",
            symbolBrush=ACCENT_COLOR,
            symbolPen=None,
        )
        self.plot.getAxis("bottom").setTickSpacing(levels=[(len(scores) // 12 + 1, 0)])

    def _use_class_count(self, count: int) -> None:
        control = self._cluster.method.controls.get("n_clusters")
        if control is not None and self.sweep and count in self.sweep.table.index:
            control.value = count
            self._activity.show_status(f"The Cluster tab now asks for {count} classes.")

    def _prompt_save(self) -> None:
        comparison = self.comparison
        assert comparison is not None
        if directory := dialogs.prompt_existing_path(
            self.native, "Choose a folder for the tables"
        ):
            self._activity.write_files(lambda: comparison.save(directory))
