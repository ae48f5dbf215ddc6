"""The Cluster tab: configure a method and run it."""

from dataclasses import asdict
from typing import Any

from magicgui import widgets
from napari.layers import Layer

from ...algorithms import methods
from ...brain.class_scheme import get_class_scheme
from ...core.errors import InputError
from ...model.options import ClusterOptions
from ...preprocess.pipeline import MaskCache
from ...results.result import Result
from ...viewer.planes import get_viewed_slice
from ...viewer.runs import Run
from ...viewer.source_layers import find_source_layers
from ...viewer.subject_matching import are_same_subject
from ...workflows.cluster import run_clustering
from ..controls import (
    Dropdown,
    create_button,
    create_collapsible,
    create_column,
    create_row,
)
from ..dock import DockContext
from ..forms import Form, MethodForm, create_form_row, get_form_parameters
from .activity import Activity, precompile_kernels
from .inputs import ImageLayerList, Inputs, LayerDropdown

_BLOCK_CHOICES = [
    ("Voxels", (1, 1, 1)),
    ("2x2 blocks", (1, 2, 2)),
    ("2x2x2 blocks", (2, 2, 2)),
]
_LIVE_DELAY_MS = 40
"""Debounce interval, in ms, between a change of settings and a live run."""


class ClusterTab:
    def __init__(
        self, context: DockContext, inputs: Inputs, activity: Activity
    ) -> None:
        self._context, self._inputs, self._activity = context, inputs, activity
        self._live_run: Run | None = None
        self._is_showing_result = False
        self._mask_caches: dict[tuple[object, ...], MaskCache] = {}
        self.method = MethodForm()
        self.run_button = create_button(
            "Run",
            "Fit the method, and show its layers.",
            context.catch_input_errors(self.start_run),
        )
        self.run_button.native.setStyleSheet("font-weight: bold")
        self.live = widgets.CheckBox(
            text="Live", tooltip="Run again whenever a setting changes."
        )
        self.keep_layers = widgets.CheckBox(
            text="Keep layers",
            tooltip="Keep the last run's layers, hidden, and make new ones.",
        )
        self.fit_region = Dropdown(
            [
                ("Whole volume", "volume"),
                ("This slice", "slice"),
                ("Slice range", "range"),
            ],
            "Which slices to learn from. The whole volume is labelled in any case.",
            label="Fit on",
        )
        self.first_slice, self.last_slice = (
            widgets.SpinBox(
                max=99_999,
                tooltip=f"The {end} slice to fit, along the axis being viewed.",
            )
            for end in ("first", "last")
        )
        self._slice_range = create_form_row("Slices", self.first_slice, self.last_slice)
        self.priors = ImageLayerList(
            context,
            "Click one probability map for each class, or none.",
            label="Prior maps",
        )
        strokes = LayerDropdown(
            context,
            [("None", "")],
            "Painted examples, which LAMDA learns and other methods start from.",
            name="strokes",
        )
        block_tooltip = "Cluster single voxels, or blocks of them."
        self.form = Form(
            self.priors,
            *get_form_parameters(ClusterOptions),
            Dropdown(_BLOCK_CHOICES, block_tooltip, name="block", label="Objects"),
            self.fit_region,
            self._slice_range,
            inputs.add_new_layer_button(strokes, "strokes"),
        )
        self.more_options = create_collapsible(
            "More options", self.form, self.method.advanced
        )
        buttons = create_row(self.run_button, self.live, self.keep_layers)
        self.native = create_column(self.method.main, buttons, self.more_options, None)
        self._slice_range.hide()
        self.priors.hide()
        self.method.dropdown.changed.connect(
            lambda kind: setattr(self.priors, "visible", methods()[kind].takes_priors)
        )
        self.priors.changed.connect(lambda: self._on_priors_changed())
        self.fit_region.changed.connect(self._on_fit_region_changed)
        self._live_timer = context.create_timer(
            _LIVE_DELAY_MS, lambda: self.start_run(is_live=True)
        )
        for control in (inputs, self.method, self.live, self.form):
            control.changed.connect(lambda: self._on_setting_changed())
        context.connect_signal(
            context.viewer.dims.events.current_step, self._on_slice_changed
        )
        # The cache keys are array ids, which Python reuses after a removal.
        context.connect_signal(
            context.viewer.layers.events.removed, lambda: self._mask_caches.clear()
        )

    def get_options(self) -> dict[str, Any]:
        """Return the keywords of `cluster` that do not depend on the current slice."""
        return self.form.get_values() | {
            "mask_labels": self._inputs.get_snapshot().mask_labels
        }

    def start_run(self, is_live: bool = False) -> None:
        """Fit in the background; if `is_live`, replace the previous live run."""
        inputs, method = self._inputs.get_snapshot(), self.method.value
        options = self.get_options()
        priors = self.priors.layers if method.takes_priors else []
        options["priors"] = priors or None
        if self.fit_region.value != "volume":
            axis, index = get_viewed_slice(self._context.viewer, inputs.load_volume())
            if index is None and self.fit_region.value == "slice":
                raise InputError("No slice of the channels is on screen.")
            slice_range = range(self.first_slice.value, self.last_slice.value + 1)
            options |= {
                "axis": axis,
                "slices": index if self.fit_region.value == "slice" else slice_range,
            }

        # Brain extraction takes far longer than a fit, so live runs reuse the mask.
        if isinstance(inputs.mask, str):
            cache_key = (inputs.mask, *(id(layer.data) for layer in inputs.layers))
            if not (is_live and cache_key in self._mask_caches):
                self._mask_caches = {cache_key: MaskCache()}
            options["mask_cache"] = self._mask_caches[cache_key]

        def show_result(result: Result) -> None:
            session = self._context.session
            should_replace = is_live and self._can_replace_current_run(inputs.layers)
            if (
                is_live
                and session.runs.current
                and session.runs.current.result.thresholds
            ):
                result = result.subsegment(*session.runs.current.result.thresholds)
            # Keep `load_settings` from undoing changes made during the fit.
            self._is_showing_result = True
            try:
                run = session.show(
                    result,
                    keep=self.keep_layers.value and not is_live,
                    replace=should_replace,
                )
            finally:
                self._is_showing_result = False
            self._live_run = run if is_live else None
            self._activity.show_status(
                f"Fitted in {self._activity.elapsed_seconds:.2f} s."
            )

        self._activity.start_task(
            "Clustering",
            lambda: precompile_kernels(
                run_clustering(
                    inputs.load_volume(), method, mask=inputs.mask, **options
                )
            ),
            show_result,
            required_layers=[
                *inputs.layers,
                inputs.mask,
                options["strokes"],
                *priors,
            ],
        )

    def load_settings(self, result: Result) -> None:
        """Set the inputs and the form to the settings that produced `result`."""
        model = result.model
        if self._is_showing_result:
            return
        layers = find_source_layers(self._context.viewer, result.volume)
        if layers and not any(x in self._inputs.layers for x in layers):
            # A signal would start a live run that replaces the result.
            with self._inputs.changed.blocked():
                self._inputs.layers = layers
                if not isinstance(self._inputs.mask.value, str):
                    self._inputs.mask.value = "auto"
        if self.live.value or not get_class_scheme(model).is_fitted_by_method:
            return
        self.method.value = model.method
        if model.mask != "given":
            self._inputs.mask.value = model.mask
        call = result.history.verb
        is_auto_aligned = (
            isinstance(call.align, str)
            or (call.align and model.mask == "brain")
            or len(result.volume.names) == 1
        )
        # The call that applied a saved model lacks the options that the model holds.
        self.form.set_values(
            asdict(call.options)
            | {
                "align": "auto" if is_auto_aligned else bool(call.align),
                "scaling": model.scaling.mode,
                "bias_correction": model.bias_correction,
                "smoothing": model.context.smoothing,
                "block": model.context.block,
                "supervoxels": getattr(call, "supervoxels", None),
                "seed": model.seed,
            }
        )

    def _can_replace_current_run(self, channels: tuple[Layer, ...]) -> bool:
        """Return whether the current run is a live run on the subject of `channels`."""
        run = self._context.session.runs.current
        if run is None or run is not self._live_run:
            return False
        run_channels = find_source_layers(self._context.viewer, run.result.volume)
        return bool(run_channels) and are_same_subject(run_channels, channels)

    def _on_setting_changed(self) -> None:
        if self.live.value and not self._activity.task.is_writing:
            self._activity.run_after_edits(self._activity.task.cancel)
            self._live_timer.start()

    def _on_priors_changed(self) -> None:
        """Exclude the prior maps from the channels, which they joined on opening."""
        priors = self.priors.layers
        self._inputs.exclude_channels(priors)
        if len(priors) > 1 and "n_clusters" in self.method.controls:
            self.method.controls["n_clusters"].value = len(priors)
        self._on_setting_changed()

    def _on_slice_changed(self) -> None:
        if self.fit_region.value == "slice":
            self._on_setting_changed()

    def _on_fit_region_changed(self, choice: str) -> None:
        self._slice_range.visible = choice == "range"
        if choice == "range" and self._inputs.layers and self.last_slice.value == 0:
            volume = self._inputs.get_snapshot().load_volume()
            axis, index = get_viewed_slice(self._context.viewer, volume)
            self.first_slice.value = max((index or 0) - 5, 0)
            self.last_slice.value = min((index or 0) + 5, volume.shape[axis] - 1)
