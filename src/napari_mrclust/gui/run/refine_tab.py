"""The Refine tab: rename, merge, recluster and split the current run's classes."""

from typing import Any

from magicgui import widgets

from ...core.errors import InputError
from ..controls import (
    MultiSelectList,
    create_button,
    create_collapsible,
    create_column,
    create_label,
    create_row,
)
from ..dialogs import prompt_class_color
from ..dock import DockContext
from ..forms import Form, MethodForm
from .activity import Activity, precompile_kernels
from .inputs import Inputs, LayerDropdown

_MAX_LISTED_STEPS = 20
"""Number of most recent refinement steps that the tab lists."""


class RefineTab:
    def __init__(
        self, context: DockContext, inputs: Inputs, activity: Activity
    ) -> None:
        self._session, self._activity = context.session, activity
        self._suggestion_index = 0
        guard = context.catch_input_errors
        self.classes = MultiSelectList("Click the classes to work on.", max_rows=12)
        self.name = widgets.LineEdit(tooltip="The name for Rename and Merge.")
        self.name.native.setPlaceholderText("name")
        self.method = MethodForm("fcm")
        self.region = LayerDropdown(
            context, [("Anywhere", "")], "Recluster only where this layer is painted."
        )
        self.strokes = LayerDropdown(
            context,
            [("None", "")],
            "Painted prototypes to start from; new classes take their numbers.",
        )
        self.split = widgets.CheckBox(
            text="Split by typicality",
            tooltip="Show each class's atypical voxels in a paler shade.",
        )
        self.atypical, self.noise = (
            widgets.FloatSlider(
                label=label,
                value=value,
                min=0,
                max=maximum,
                step=0.001,
                tooltip=tooltip,
            )
            for label, value, maximum, tooltip in (
                ("Atypical", 0.1, 0.5, "Voxels less typical than this are atypical."),
                (
                    "Noise",
                    0.0,
                    0.1,
                    "Voxels less typical than this are noise; 0 for none.",
                ),
            )
        )
        self._sliders = Form(self.atypical, self.noise)
        self._sliders.hide()
        self.steps = create_label()
        self._region_form = Form(
            inputs.add_new_layer_button(self.region, "region"),
            inputs.add_new_layer_button(self.strokes, "prototypes"),
        )
        recluster_button = create_button(
            "Recluster",
            "Recluster the chosen classes, or all.",
            guard(self.recluster_classes),
        )
        self.native = create_column(
            self.classes,
            create_row(
                self.name,
                create_button(
                    "Rename",
                    "Give the chosen class this name.",
                    guard(self.rename_class),
                ),
                create_button(
                    "Colour",
                    "Choose the chosen class's colour.",
                    guard(self.recolor_class),
                ),
            ),
            create_row(
                create_button(
                    "Suggest",
                    "Choose the next pair of neighbouring classes.",
                    guard(self.suggest_merge),
                ),
                create_button(
                    "Merge", "Join the chosen classes.", guard(self.merge_classes)
                ),
            ),
            create_collapsible(
                "Recluster part",
                self.method.main,
                self._region_form,
                self.method.advanced,
                recluster_button,
            ),
            self.split,
            self._sliders,
            self.steps,
            None,
        )
        self._subsegment_timer = context.create_timer(0, self._apply_thresholds)
        for control in (self.split, self.atypical, self.noise):
            control.changed.connect(lambda: self._subsegment_timer.start())
        context.connect_signal(self._session.runs.changed, self._refresh_controls)
        self._refresh_controls()

    def rename_class(self) -> None:
        if not self.name.value.strip():
            raise InputError("Type a name first.")
        self._session.update(
            self._session.result.rename(
                self._get_selected_label(), self.name.value.strip()
            )
        )
        self.name.value = ""

    def recolor_class(self) -> None:
        prompt_class_color(self._session, self._get_selected_label(), self.native)

    def suggest_merge(self) -> None:
        """Select the next pair of classes that the result suggests merging."""
        pairs = self._session.result.suggest_merges()
        if pairs:
            self.classes.value = list(pairs[self._suggestion_index % len(pairs)])
            self._suggestion_index += 1

    def merge_classes(self) -> None:
        if len(self.classes.value) < 2:
            raise InputError("Choose two or more classes to merge.")
        self._session.update(
            self._session.result.merge(
                self.classes.value, self.name.value.strip() or None
            )
        )
        self.name.value = ""

    def recluster_classes(self) -> None:
        labels, method = self.classes.value or None, self.method.value
        layer_options = {"region": self.region.value, "strokes": self.strokes.value}
        self._activity.queue_edit(
            lambda result: precompile_kernels(
                result.focus(labels, method, **layer_options)
            ),
            title="Reclustering",
        )

    def _get_selected_label(self) -> int:
        if len(self.classes.value) != 1:
            raise InputError("Choose one class.")
        return self.classes.value[0]

    def _apply_thresholds(self) -> None:
        session, is_enabled = self._session, self.split.value
        thresholds = [self.atypical.value, *[self.noise.value] * (self.noise.value > 0)]
        was_toggled = is_enabled != bool(session.result.thresholds)
        session.update(session.result.subsegment(*thresholds * is_enabled))
        if was_toggled:
            session.only("subsegments" if is_enabled else "labels")

    def _refresh_controls(self) -> None:
        run = self._session.runs.current
        self.native.setEnabled(run is not None)
        if run is None:
            self.steps.setText("Run a method first.")
            return
        model, thresholds = run.result.model, run.result.thresholds
        self.classes.set_choices(
            [(f"{c.label}: {c.name}", c.label) for c in model.classes]
        )
        self._suggestion_index = 0
        steps = [f"{i}. {step.describe()}" for i, step in enumerate(model.steps, 1)]
        self.steps.setText("\n".join(steps[-_MAX_LISTED_STEPS:]))
        self._sliders.visible = bool(thresholds)
        control_values = [
            bool(thresholds),
            *(thresholds[:2] if len(thresholds) != 1 else (*thresholds, 0)),
        ]
        controls: list[Any] = [self.split, self.atypical, self.noise]
        for control, value in zip(controls, control_values, strict=False):
            with control.changed.blocked():
                control.value = min(value, getattr(control, "max", value))
