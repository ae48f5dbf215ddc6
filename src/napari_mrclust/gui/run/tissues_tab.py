"""The Tissues tab: segment CSF, grey and white matter, and tune lesion marking."""

from typing import cast

from magicgui import widgets
from napari.layers import Image, Labels

from ...core.parameters import parameters
from ...edits.lesions import SensitivityCall
from ...io.tables import format_cell
from ...model.options import TissueOptions
from ...results.result import Result
from ..controls import create_button, create_collapsible, create_column, create_label
from ..dock import DockContext
from ..forms import Form, get_form_parameters
from ..table import get_column_title
from .activity import Activity, precompile_kernels
from .inputs import Inputs, LayerDropdown, connect_layer_changes

_ATLAS_CHOICES = [("auto", "auto"), ("required", True), ("mask only", False)]


class TissuesTab:
    def __init__(
        self, context: DockContext, inputs: Inputs, activity: Activity
    ) -> None:
        self._context, self._inputs, self._activity = context, inputs, activity
        self.contrasts = widgets.LineEdit(
            label="Contrasts",
            tooltip="A hint: t1, t2, pd, flair or t1ce for each channel, in order.",
        )
        self.contrasts.native.setPlaceholderText("from the voxels")
        self.lesion_mask = LayerDropdown(
            context,
            [("None", "")],
            "Lesions that you know of: they are left out of the fit, and labelled 4.",
            (Labels, Image),
            label="Lesion mask",
        )
        (sensitivity,) = (
            p for p in parameters(TissueOptions) if p.name == "sensitivity"
        )
        self.sensitivity = widgets.FloatSlider(
            name=sensitivity.name,
            label=sensitivity.label,
            value=sensitivity.default,
            min=cast(float, sensitivity.bounds.ge),
            max=cast(float, sensitivity.bounds.le),
            step=0.01,
            tooltip=f"{sensitivity.help.text} The lesions on show follow it at once.",
        )
        self.form = Form(
            self.contrasts, self.lesion_mask, *get_form_parameters(TissueOptions)
        )
        self.form.insert(self.form.index("pathology") + 1, self.sensitivity)
        self.form["atlas"].set_choices(_ATLAS_CHOICES)
        self.run_button = create_button(
            "Segment tissues",
            "Find CSF, grey and white matter.",
            context.catch_input_errors(self.start_run),
        )
        self.run_button.native.setStyleSheet("font-weight: bold")
        self.quality, self.trace = create_label(), create_label()
        self._trace_section = create_collapsible(
            "How the tissues were found", self.trace
        )
        self.native = create_column(
            self.form,
            self.run_button,
            create_label("For research; this is not a medical device."),
            self.quality,
            self._trace_section,
            None,
        )
        context.connect_signal(context.session.runs.changed, self._show_trace)
        context.connect_signal(inputs.changed, self._on_inputs_changed)
        context.connect_signal(
            context.session.runs.changed, self._sync_sensitivity_slider
        )
        self._sensitivity_timer = context.create_timer(
            0, context.catch_input_errors(self._apply_sensitivity)
        )
        self.sensitivity.changed.connect(lambda: self._sensitivity_timer.start())
        self.form["pathology"].changed.connect(lambda: self._sync_sensitivity_slider())
        self._show_trace()
        self._sync_sensitivity_slider()
        connect_layer_changes(context, self._on_inputs_changed)

    def start_run(self) -> None:
        """Segment in the background; the automatic mask here means the brain."""
        from ...workflows.tissues import segment_tissues

        inputs, options = self._inputs.get_snapshot(), self.form.get_values()
        mask = None if inputs.mask == "auto" else inputs.mask
        options["mask_labels"] = inputs.mask_labels
        options["lesion_mask"] = self.lesion_mask.value
        options["contrasts"] = self.contrasts.value.replace(",", " ").split() or None

        def show_result(result: Result) -> None:
            self._context.session.show(result)
            self._activity.show_status(
                f"Done in {self._activity.elapsed_seconds:.1f} s."
            )

        self._activity.start_task(
            "Segmenting",
            lambda: precompile_kernels(
                segment_tissues(inputs.load_volume(), mask, **options)
            ),
            show_result,
            required_layers=[*inputs.layers, inputs.mask, options["lesion_mask"]],
        )

    def _apply_sensitivity(self) -> None:
        """Apply the slider's value; consecutive changes form one undo step."""
        session, value = self._context.session, round(self.sensitivity.value, 2)
        if session.runs.current is None or session.result.sensitivity in (None, value):
            return
        try:
            session.runs.commit_edits()
            result = session.result
            if any(isinstance(e, SensitivityCall) for e in result.history.edits[-1:]):
                result = result.undo()
            if result.sensitivity != value:
                result = result.with_sensitivity(value)
            session.update(result)
        finally:
            self._sync_sensitivity_slider()

    def _sync_sensitivity_slider(self) -> None:
        run = self._context.session.runs.current
        sensitivity = run.result.sensitivity if run else None
        self.sensitivity.visible = (
            sensitivity is not None or self.form["pathology"].value
        )
        if sensitivity is not None and not self._sensitivity_timer.isActive():
            with self.sensitivity.changed.blocked():
                self.sensitivity.value = sensitivity

    def _on_inputs_changed(self) -> None:
        self.form["align"].visible = len(self._inputs.layers) != 1

    def _show_trace(self) -> None:
        run = self._context.session.runs.current
        lines = run.result.trace if run else ()
        self.trace.setText("\n".join(f"• {line}" for line in lines))
        self._trace_section.setVisible(bool(lines))
        scores = run.result.quality.scores if run and lines else {}
        self.quality.setText(
            "\n".join(
                f"{get_column_title(name)}: {format_cell(v)}"
                for name, v in scores.items()
            )
        )
