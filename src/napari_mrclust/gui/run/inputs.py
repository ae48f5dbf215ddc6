"""Controls that select layers: the channels, the mask and painted labels."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from magicgui import widgets
from napari import Viewer
from napari.layers import Image, Labels, Layer, Shapes
from psygnal import Signal

from ...core.errors import InputError
from ...core.volume import Volume
from ...io.label_maps import list_segments
from ...io.layer_images import METADATA_KEY
from ...io.loading import from_layers
from ...viewer.layer_data import is_derived_layer
from ...viewer.source_layers import focus_on_layer
from ...viewer.subject_matching import update_channel_selection
from ..controls import (
    Choices,
    Dropdown,
    MultiSelectList,
    create_button,
    create_column,
    create_label,
    shorten_names,
)
from ..dock import DockContext
from ..forms import Form, create_form_row

_MASK_CHOICES = [
    ("Automatic", "auto"),
    ("None: every voxel", "none"),
    ("Head", "head"),
    ("Brain", "brain"),
]
_MIN_REPORTED_TILT_DEGREES = 1.0
"""Smallest obliquity of a grid, in degrees, that the dock mentions."""


def get_input_layers(viewer: Viewer, *layer_types: type[Layer]) -> list[Layer]:
    """Return the layers of `layer_types` in `viewer` that are not maps of a result."""
    return [
        layer
        for layer in viewer.layers
        if isinstance(layer, layer_types) and not _is_result_map(layer)
    ]


def _is_result_map(layer: object) -> bool:
    return "role" in getattr(layer, "metadata", {}).get(
        METADATA_KEY, {}
    ) and not is_derived_layer(layer)


def connect_layer_changes(context: DockContext, refresh: Callable[[], None]) -> None:
    """Call `refresh` now, and whenever the input layers or their names change."""
    events = context.viewer.layers.events

    def on_event(event: Any) -> None:
        if not _is_result_map(getattr(event, "value", None)):
            refresh()

    for signal in (events.inserted, events.removed, events.reordered, events.renamed):
        context.connect_event(signal, on_event)
    refresh()


class LayerDropdown(Dropdown):
    """A drop-down list of `fixed_choices`, followed by the input layers.

    It stores layer ids, so that a removed layer can be garbage collected.
    """

    def __init__(
        self,
        context: DockContext,
        fixed_choices: Choices,
        tooltip: str,
        layer_types: tuple[type, ...] = (Labels,),
        **options: Any,
    ) -> None:
        self._viewer, self._fixed_choices, self._layer_types = (
            context.viewer,
            fixed_choices,
            layer_types,
        )
        super().__init__(fixed_choices, tooltip, **options)
        connect_layer_changes(context, self._refresh_layers)

    @property
    def value(self) -> Any:
        """The selected layer, or the value of a fixed choice."""
        selection = self.get_value()
        return next(
            (layer for layer in self._viewer.layers if id(layer) == selection),
            selection or None,
        )

    @value.setter
    def value(self, selection: Any) -> None:
        key = selection if isinstance(selection, str | int) else id(selection)
        self.native.setCurrentIndex(self.choices.index(key))

    def rename_first_entry(self, title: str) -> None:
        self._fixed_choices = [
            (title, self._fixed_choices[0][1]),
            *self._fixed_choices[1:],
        ]
        self._refresh_layers()

    def _refresh_layers(self) -> None:
        layers = get_input_layers(self._viewer, *self._layer_types)
        layers.sort(key=lambda layer: not isinstance(layer, Labels))
        previous_value = self.get_value()
        self.set_choices(
            [
                *self._fixed_choices,
                *((f"Layer: {layer.name}", id(layer)) for layer in layers),
            ]
        )
        if self.get_value() != previous_value:
            self.changed.emit(self.value)


class ImageLayerList(MultiSelectList):
    """A multiple-selection list of the input Image layers."""

    def __init__(self, context: DockContext, tooltip: str, **options: Any) -> None:
        super().__init__(tooltip, **options)
        self._viewer = context.viewer
        connect_layer_changes(context, self._refresh_layers)

    @property
    def layers(self) -> list[Layer]:
        """The selected layers, in the order of the layer list."""
        selected_ids = self.value
        return [layer for layer in self._viewer.layers if id(layer) in selected_ids]

    @layers.setter
    def layers(self, layers: list[Layer]) -> None:
        self.value = [id(layer) for layer in layers]

    def _refresh_layers(self) -> None:
        layers = get_input_layers(self._viewer, Image)
        names = shorten_names([layer.name for layer in layers])
        self.set_choices(list(zip(names, map(id, layers), strict=True)))
        for i, layer in enumerate(layers):
            self.native.item(i).setToolTip(f"<p>{html.escape(layer.name)}</p>")


@dataclass(frozen=True)
class InputSnapshot:
    """The selected inputs at the time when a task was started."""

    layers: tuple[Layer, ...]
    mask: Layer | str
    mask_labels: list[str] | None

    def load_volume(self) -> Volume:
        return from_layers(self.layers)


class Inputs:
    """The channels and the mask, which every tab uses."""

    changed = Signal()

    def __init__(self, context: DockContext) -> None:
        self._context = context
        self._seen_layer_ids: set[int] = set()
        self._replaced_channel_ids: list[int] = []
        self._has_run = False
        self.channels = ImageLayerList(
            context, "Click the image layers to use as channels.", label="Channels"
        )
        self.mask = LayerDropdown(
            context,
            _MASK_CHOICES,
            "Which voxels take part. In a layer, those that are not 0; fractional "
            "values are cut at half their height.",
            (Labels, Shapes, Image),
            label="Mask",
        )
        self.mask_labels = widgets.LineEdit(
            label="Its labels",
            tooltip="Which labels or segments of the layer make the mask, with commas.",
        )
        self.tilt = create_label()
        self.tilt.setToolTip(
            "The viewer's coordinates are not the scanner's. Channels are aligned by "
            "their headers, and saved files keep the tilt."
        )
        self.form = Form(self.channels, self.mask, self.mask_labels)
        self._on_mask_changed()
        self.mask.changed.connect(lambda: self._on_mask_changed())
        self.native = create_column(self.form, self.tilt)
        connect_layer_changes(context, self._refresh_layers)
        context.connect_signal(context.session.runs.changed, self._update_has_run)
        self._update_has_run()
        self.channels.changed.connect(lambda: self._update_tilt_label())
        self.mask_labels.native.editingFinished.connect(self.changed.emit)
        for control in (self.channels, self.mask):
            control.changed.connect(lambda: self.changed.emit())

    @property
    def layers(self) -> list[Layer]:
        """The selected channels, without the mask, in the order of the layer list."""
        return [layer for layer in self.channels.layers if layer is not self.mask.value]

    @layers.setter
    def layers(self, layers: list[Layer]) -> None:
        self.channels.layers = layers

    def exclude_channels(self, layers: list[Layer]) -> None:
        """Deselect `layers`; if no channel remains, restore the previous selection."""
        self.layers = [layer for layer in self.layers if layer not in layers] or [
            layer
            for layer in self._context.viewer.layers
            if id(layer) in self._replaced_channel_ids and layer not in layers
        ]

    def get_snapshot(self) -> InputSnapshot:
        """Return the current selection; raise `InputError` if it has no channel."""
        if not self.layers:
            raise InputError(
                "Choose at least one channel. To get images, drop files on the viewer "
                "or use File > Open Sample > MR Clustering."
            )
        words = [word.strip() for word in self.mask_labels.value.split(",")]
        labels = list(filter(None, words)) or None
        return InputSnapshot(tuple(self.layers), self.mask.value, labels)

    def add_new_layer_button(self, dropdown: LayerDropdown, name: str) -> Form:
        """Return a row of `dropdown` and a button that adds a Labels layer `name`."""

        def add_layer() -> None:
            dropdown.value = self._context.session.sketch(
                self.get_snapshot().load_volume(), name
            )

        new_button = create_button(
            "New",
            "Add an empty layer on the channels, to paint in.",
            self._context.catch_input_errors(add_layer),
        )
        return create_form_row(name.capitalize(), dropdown, new_button)

    def _refresh_layers(self) -> None:
        """Add new images to the channels; those of another subject replace them."""
        images = get_input_layers(self._context.viewer, Image)
        channels = self.channels.layers
        for new_layer in (
            layer
            for layer in images
            if id(layer) not in self._seen_layer_ids and not is_derived_layer(layer)
        ):
            previous_channels, channels = (
                channels,
                update_channel_selection(channels, new_layer, self._has_run),
            )
            if len(channels) <= len(previous_channels):
                self._replaced_channel_ids = [
                    id(layer)
                    for layer in previous_channels
                    if layer is not self.mask.value
                ]
                self._has_run = False
                if self._seen_layer_ids:  # empty for layers opened before the dock
                    focus_on_layer(
                        self._context.viewer, new_layer, previous_channels[0]
                    )
                if not isinstance(self.mask.value, str):
                    self.mask.value = "auto"
        self._seen_layer_ids = {id(layer) for layer in images}
        with self.channels.changed.blocked():
            self.channels.layers = channels
        if channels:
            view = self.channels.native
            view.scrollToItem(view.item(images.index(channels[-1])))
        self._update_tilt_label()

    def _on_mask_changed(self) -> None:
        mask, field = self.mask.value, self.mask_labels
        field.value, field.visible = "", isinstance(mask, Labels | Image)
        files = getattr(mask, "metadata", {}).get(METADATA_KEY, {}).get("files", ())
        names = ", ".join(segment.name for segment in list_segments(files))
        field.native.setPlaceholderText(names or "all but 0")

    def _update_has_run(self) -> None:
        self._has_run = self._context.session.runs.current is not None

    def _update_tilt_label(self) -> None:
        grids = [
            layer.metadata.get(METADATA_KEY, {}).get("grid") for layer in self.layers
        ]
        tilt = max((g.tilt_degrees for g in grids if g and g.is_anatomical), default=0)
        self.tilt.setText(f"Tilted by {tilt:.0f}°; drawn along its own axes.")
        self.tilt.setVisible(tilt >= _MIN_REPORTED_TILT_DEGREES)
