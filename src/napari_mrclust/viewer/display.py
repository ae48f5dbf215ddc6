"""The session component for the visible map, classes and channel."""

from collections.abc import Iterable

from napari.components import ViewerModel
from napari.layers import Labels, Layer
from psygnal import Signal

from ..core.errors import InputError
from ..core.volume import quote_names
from ..results.display import select_surface_labels
from .map_data import LABELS, SUBSEGMENTS, Role
from .map_layers import show_exclusively
from .runs import Run, RunList
from .source_layers import get_channel_layers, get_top_image

_NO_TOOL_MODE = "pan_zoom"
_CHANNEL_OPACITY_FACTOR_3D = 0.3
"""Multiplies the opacity of the channels in 3D, where the projection of a head is
nearly white and would hide the classes."""


class Display:
    """Applies the choice of map, classes and channel to the current run's layers.

    Attributes
    ----------
    changed
        Emitted when the visible classes, the channel or `outline` changes.
    """

    changed = Signal()

    def __init__(self, viewer: ViewerModel, runs: RunList) -> None:
        self._viewer, self._runs = viewer, runs
        self._outline = False
        # The labels hidden by `show_classes` (None for the default), and their run.
        self._user_hidden_labels: set[int] | None = None
        self._styled_run: Run | None = None
        self._undimmed_opacities: dict[Layer, float] = {}
        viewer.dims.events.ndisplay.connect(self._apply_style_and_notify)
        runs.changed.connect(self._apply_style)

    def get_or_add_layer(self, role: Role) -> Layer:
        """Return the up-to-date layer of the map `role`, adding it if necessary."""
        self._runs.commit_edits()
        layer = self._runs.map_layers.draw_map(self._runs.result, role)
        self._apply_style()
        return layer

    def show_only(self, role: Role | None) -> None:
        """Show and select the map `role`, hiding the other maps; None hides all."""
        target = None if role is None else self.get_or_add_layer(role)
        layers = self._runs.map_layers.get_layers()
        if (editor := self._runs.editor) is not None:
            layers.append(editor.layer)
            if role == LABELS:
                target = editor.layer
        show_exclusively(target, layers)
        selection = self._viewer.layers.selection
        has_no_tool = getattr(selection.active, "mode", _NO_TOOL_MODE) == _NO_TOOL_MODE
        # In 3D, napari fails on selecting labels that the mouse has not moved over.
        if target is not None and has_no_tool and self._viewer.dims.ndisplay == 2:
            selection.active = target

    @property
    def visible_classes(self) -> list[int]:
        """The labels of the classes that are not hidden."""
        run, hidden = self._runs.current, self._runs.map_layers.hidden_classes
        labels = run.result.model.labels.tolist() if run else []
        return [label for label in labels if label not in hidden]

    def show_classes(self, labels: Iterable[int] | None) -> None:
        """Show only the classes in `labels`; see `Session.show_classes`."""
        all_labels = set(self._runs.result.model.labels.tolist())
        selected = None if labels is None else set(labels)
        if unknown := (selected or set()) - all_labels:
            raise InputError(f"There is no class {quote_names(unknown)}.")
        self._user_hidden_labels = None if selected is None else all_labels - selected
        self._styled_run = self._runs.current
        if not any(layer.visible for layer in self.get_class_layers()):
            self.show_only(LABELS)
        self._apply_style_and_notify()

    @property
    def isolated_class(self) -> int | None:
        """The label of the class that the user chose to show alone, or None."""
        visible = self.visible_classes
        is_isolated = len(visible) == 1 and self._user_hidden_labels is not None
        return visible[0] if is_isolated else None

    def toggle_isolation(self, label: int) -> None:
        """Show only the class `label`, or all classes if it is already isolated."""
        self.show_classes(None if self.isolated_class == label else [label])

    @property
    def outline(self) -> bool:
        """Whether classes are drawn as contours instead of filled."""
        return self._outline

    @outline.setter
    def outline(self, value: bool) -> None:
        self._outline = bool(value)
        for layer in self.get_class_layers():
            layer.contour = int(self._outline and self._viewer.dims.ndisplay == 2)
        self._apply_style_and_notify()

    def set_contours(self, enabled: bool) -> None:
        """Enable or disable contours on the mask and, if `outline`, on the classes."""
        class_layers = self.get_class_layers() if self._outline else []
        for layer in [*class_layers, self._runs.map_layers.get(Role("mask"))]:
            if layer is not None and bool(layer.contour) != enabled:
                layer.contour = int(enabled)

    @property
    def channel(self) -> str | None:
        """The name of the channel visible under the maps, or None."""
        image = get_top_image(self._viewer)
        layers = get_channel_layers(self._viewer, self._runs.volume)
        return next((name for name, layer in layers.items() if layer is image), None)

    @channel.setter
    def channel(self, name: str) -> None:
        layers = get_channel_layers(self._viewer, self._runs.volume)
        if name not in layers:
            raise InputError(
                f"There is no channel '{name}', only {quote_names(layers)}."
            )
        show_exclusively(layers[name], layers.values())
        while (image := get_top_image(self._viewer)) and image is not layers[name]:
            image.visible = False
        self.changed.emit()

    def get_undimmed_opacity(self, layer: Layer) -> float:
        """Return the opacity of `layer` without the dimming applied in 3D."""
        return self._undimmed_opacities.get(layer, layer.opacity)

    def get_class_layers(self) -> list[Labels]:
        """Return the labels, subsegments and paintable layers that exist."""
        map_layers, editor = self._runs.map_layers, self._runs.editor
        layers = [map_layers.get(LABELS), map_layers.get(SUBSEGMENTS)]
        layers.append(editor.layer if editor else None)
        return [layer for layer in layers if layer is not None]

    def _apply_style_and_notify(self) -> None:
        self._apply_style()
        self.changed.emit()

    def _apply_style(self) -> None:
        """Apply the hidden classes, contours and blending where they differ."""
        run, map_layers = self._runs.current, self._runs.map_layers
        is_2d = self._viewer.dims.ndisplay == 2
        self._set_channels_dimmed(run is not None and not is_2d)
        if run is None:
            return
        if run is not self._styled_run:  # labels denote other classes in another run
            self._styled_run, self._user_hidden_labels = run, None
        hidden = self._user_hidden_labels or set()
        if self._user_hidden_labels is None and not is_2d:
            hidden = {*run.result.model.labels.tolist()} - {
                *select_surface_labels(run.result)
            }
        if hidden != map_layers.hidden_classes:
            map_layers.hide_classes(hidden)
        if self._runs.editor is not None:
            self._runs.editor.update_style(run.result, hidden)
        self.set_contours(is_2d)
        # In 3D, depth testing would hide labels behind the projection's maxima.
        blending = "translucent" if is_2d else "translucent_no_depth"
        for layer in self.get_class_layers():
            if layer.blending.startswith("translucent") and layer.blending != blending:
                layer.blending = blending

    def _set_channels_dimmed(self, dimmed: bool) -> None:
        layers = set()
        if dimmed:
            layers = set(get_channel_layers(self._viewer, self._runs.volume).values())
        for layer in self._undimmed_opacities.keys() - layers:
            layer.opacity = self._undimmed_opacities.pop(layer)
        for layer in layers - self._undimmed_opacities.keys():
            self._undimmed_opacities[layer] = layer.opacity
            layer.opacity *= _CHANNEL_OPACITY_FACTOR_3D
