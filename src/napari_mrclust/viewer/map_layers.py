"""The layers that display the current result's maps, updated in place."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from napari.components import LayerList
from napari.layers import Layer
from napari.utils.events import Event

from ..io.layer_images import METADATA_KEY
from ..results.result import Result
from .layer_data import get_world_matrix
from .map_data import (
    INITIALLY_HIDDEN_ROLES,
    LABELS,
    SUBSEGMENTS,
    Role,
    apply_labels_style,
    get_label_rows,
    make_image_style,
    make_map_array,
    make_map_layer_data,
    make_map_metadata,
)


class MapLayers:
    """Manages at most one layer per map in a viewer's layer list.

    Attributes
    ----------
    deferred
        The result to display, for each hidden map whose redraw was postponed.
    hidden_classes
        The labels of the classes that are transparent.
    """

    def __init__(self, layers: LayerList) -> None:
        self._layer_list = layers
        self._layers: dict[Role, Layer] = {}
        self.deferred: dict[Role, Result] = {}
        self.hidden_classes: set[int] = set()
        layers.events.removed.connect(self._on_layer_removed)
        layers.events.connect(self._on_layers_event)

    def __contains__(self, role: Role) -> bool:
        return role in self._layers

    def __getitem__(self, role: Role) -> Layer:
        return self._layers[role]

    def get(self, role: Role) -> Layer | None:
        """Return the layer of `role`, or None."""
        return self._layers.get(role)

    def get_roles(self) -> list[Role]:
        """Return the roles that have a layer, from bottom to top."""
        return sorted(
            self._layers, key=lambda role: self._layer_list.index(self._layers[role])
        )

    def get_layers(self) -> list[Layer]:
        """Return the map layers, from bottom to top."""
        return [self._layers[role] for role in self.get_roles()]

    def register_layer(self, layer: Layer) -> None:
        """Manage `layer`, which was created from `make_map_layer_data`."""
        metadata = layer.metadata[METADATA_KEY]
        name = metadata["role"].get_title(metadata["result"])
        # Another layer may have the name, such as reference labels from labels.nii.gz.
        is_name_in_use = (
            name in self._layer_list and self._layer_list[name] is not layer
        )
        layer.name = f"{name} (result)" if is_name_in_use else name
        self._layers[metadata["role"]] = layer
        make_read_only(layer)
        spec = metadata["role"].spec
        if spec.has_colorbar and not spec.is_label_map:
            layer.colorbar.visible = True

    def draw_map(self, result: Result, role: Role) -> Layer:
        """Display the map `role` of `result`, reusing its layer if possible."""
        self.deferred.pop(role, None)
        layer = self._layers.get(role)
        old_result = result if layer is None else layer.metadata[METADATA_KEY]["result"]
        if layer is not None and _has_same_data(old_result, result, role):
            self._update_style(layer, old_result, result, role)
            return layer
        data = None if layer is None else make_map_array(result, role)
        if layer is None or not _can_reuse_layer(layer, old_result, result, data):
            new_layer = Layer.create(*make_map_layer_data(result, role))
            if role in (LABELS, SUBSEGMENTS):
                self._update_label_colors(new_layer, result, role)
            return self._replace_layer(layer, new_layer)
        layer.metadata[METADATA_KEY] = make_map_metadata(result, role)
        # Assigning data makes the layer editable; block that event, which would rebuild
        # the layer controls.
        editable, level = layer.editable, layer.locked_data_level
        with layer.events.editable.blocker():
            layer.data, layer.editable = data, editable
        if level is not None:
            layer.locked_data_level = level
        if role.spec.is_label_map and role.map != "supervoxels":
            self._update_label_colors(layer, result, role)
        elif role.map in ("quantized", "residual", "corrected") and not layer.rgb:
            limits = make_image_style(result, role)["contrast_limits"]
            layer.contrast_limits_range = layer.contrast_limits = limits
        return layer

    def hide_classes(self, labels: set[int]) -> None:
        """Make the classes in `labels` transparent, and all others visible."""
        self.hidden_classes = labels
        for role in {LABELS, SUBSEGMENTS} & set(self._layers):
            self._update_label_colors(
                self[role], self[role].metadata[METADATA_KEY]["result"], role
            )

    def draw_if_visible(self, result: Result, role: Role) -> None:
        """Draw the map `role` if it is visible; otherwise defer it."""
        if (
            self._layers[role].visible
            if role in self
            else role not in INITIALLY_HIDDEN_ROLES
        ):
            self.draw_map(result, role)
        else:
            self.deferred[role] = result

    def draw_deferred(self, max_count: int | None = None) -> None:
        """Draw up to `max_count` deferred maps (default: all), keeping selection."""
        for role, result in list(self.deferred.items())[:max_count]:
            selection = self._layer_list.selection
            selected = set(selection)
            self.draw_map(result, role)
            if selected != set(selection):  # napari selects each new layer
                selection.clear()
                selection.update(x for x in selected if x in self._layer_list)

    def remove(self, role: Role) -> None:
        """Remove the layer of `role` from the viewer, if there is one."""
        self.deferred.pop(role, None)
        if role in self._layers:
            layer = self._layers[role]
            self._layer_list.remove(layer)
            if layer.visible and LABELS in self._layers and self.get_top_role() is None:
                self._layers[LABELS].visible = True

    def get_top_role(self) -> Role | None:
        """Return the role of the top visible map layer, or None."""
        return next(
            (r for r in self.get_roles()[::-1] if self._layers[r].visible), None
        )

    def release_layers(self, prefix: str) -> None:
        """Hide the layers, prepend `prefix` to their names, and stop managing them."""
        self.draw_deferred()
        for layer in self._layers.values():
            layer.name, layer.visible = f"{prefix}: {layer.name}", False
        self._layers.clear()

    def _replace_layer(self, old: Layer | None, new: Layer) -> Layer:
        index = len(self._layer_list)
        if old is not None:
            index, new.visible = self._layer_list.index(old), old.visible
            self._layer_list.remove(old)
        elif (
            LABELS in self._layers
            and new.metadata[METADATA_KEY]["role"] in INITIALLY_HIDDEN_ROLES
        ):
            index = self._layer_list.index(self._layers[LABELS])
        self.register_layer(new)
        self._layer_list.insert(index, new)
        return new

    def _update_style(
        self, layer: Layer, old: Result, result: Result, role: Role
    ) -> None:
        layer.metadata[METADATA_KEY] = {
            **layer.metadata[METADATA_KEY],
            "result": result,
        }
        if old.model is result.model:
            return
        if role in (LABELS, SUBSEGMENTS):
            self._update_label_colors(layer, result, role)
        elif layer.name == role.get_title(old):
            layer.name = role.get_title(result)

    def _update_label_colors(self, layer: Layer, result: Result, role: Role) -> None:
        if layer.show_selected_label:  # every assignment redraws the layer
            layer.show_selected_label = False
        apply_labels_style(layer, get_label_rows(result, role, self.hidden_classes))

    def _on_layers_event(self, event: Event) -> None:
        if event.type == "visible":
            for role, result in list(self.deferred.items()):
                if role in self and self[role].visible:
                    self.draw_map(result, role)

    def _on_layer_removed(self, event: Event) -> None:
        for role in [r for r, x in self._layers.items() if x is event.value]:
            del self._layers[role]
            self.deferred.pop(role, None)
        if not self._layer_list:
            self.deferred.clear()


def show_exclusively(target: Layer | None, layers: Iterable[Layer]) -> None:
    """Make `target` the only visible layer among `layers`."""
    for layer in layers:
        if layer.visible != (layer is target):  # every assignment slices the layer
            layer.visible = layer is target


def make_read_only(layer: Layer) -> None:
    """Disable painting in a Labels `layer`, also after its data are replaced."""
    if hasattr(layer, "brush_size"):
        layer.editable = False
        layer.events.editable.connect(_on_editable_changed)


def _on_editable_changed(event: Event) -> None:
    event.source.editable = False


def _has_same_data(old: Result, new: Result, role: Role) -> bool:
    """Return whether the map `role` has the same values in both results."""
    return old.labels_digest == new.labels_digest and (
        role != SUBSEGMENTS or old.thresholds == new.thresholds
    )


def _can_reuse_layer(layer: Layer, old: Result, new: Result, data: Any) -> bool:
    """Return whether `data` of `new` matches `layer` in shape, dtype and affine."""

    def get_shapes_and_dtypes(arrays: Any) -> list[Any]:
        arrays = (
            [arrays]
            if hasattr(arrays, "dask") or isinstance(arrays, np.ndarray)
            else arrays
        )
        return [(array.shape, array.dtype) for array in arrays]

    return get_shapes_and_dtypes(layer.data) == get_shapes_and_dtypes(
        data
    ) and np.allclose(get_world_matrix(old.volume), get_world_matrix(new.volume))
