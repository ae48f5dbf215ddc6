"""A paintable copy of a result's labels, whose strokes become steps of the result."""

from collections.abc import Collection

import numpy as np
from napari.layers import Labels

from ..core.raster import slice_source
from ..core.volume import Volume
from ..edits.base import get_changed_regions
from ..engine.tiles import compute_array
from ..io.layer_images import METADATA_KEY, fingerprint_data
from ..results.result import Result
from .layer_data import LayerData, get_transform_settings, make_layer_array
from .map_data import apply_labels_style, get_label_rows, make_labels_style

_FALLBACK_COLOR = "white"
"""The color of painted labels that have no entry in the colormap."""


def make_paintable_layer_data(
    result: Result | None, volume: Volume, labels: np.ndarray, name: str
) -> LayerData:
    """Describe a Labels layer on `volume`, in the class colors of `result` if given."""
    style = make_labels_style(get_label_rows(result) if result else [], _FALLBACK_COLOR)
    settings = {**get_transform_settings(volume), **style, "name": name}
    settings["metadata"] = {METADATA_KEY: {"grid": volume.grid}}
    return make_layer_array(volume, [labels]), settings, "labels"


class LabelEditor:
    """Tracks the uncommitted paint in a Labels layer.

    It compares the layer with a copy of the committed labels, because scripts can
    write to ``layer.data`` without emitting a paint event.
    """

    def __init__(self, layer: Labels, result: Result) -> None:
        self.layer, self._shape = layer, result.volume.shape
        self._committed_labels = self._layer_labels.copy()
        self._committed_checksum = fingerprint_data(self._committed_labels)
        # The input, layer checksum and output of the last `apply_pending`.
        self._last_applied: tuple[Result, int, Result] | None = None

    @property
    def _layer_labels(self) -> np.ndarray:
        return np.asarray(self.layer.data).reshape(self._shape)

    @property
    def has_pending_paint(self) -> bool:
        """Whether the layer differs from the committed labels."""
        return fingerprint_data(self._layer_labels) != self._committed_checksum

    def apply_pending(self, result: Result) -> Result:
        """Return `result` with the uncommitted paint; label 0 removes from the mask."""
        if (
            checksum := fingerprint_data(self._layer_labels)
        ) == self._committed_checksum:
            return result
        if self._last_applied is None or self._last_applied[:2] != (result, checksum):
            painted = result.paint(*self.get_pending_paint())
            self._last_applied = (result, checksum, painted)
        return self._last_applied[2]

    def get_pending_paint(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, 3) indices and the labels of the uncommitted voxels."""
        flat_indices = np.flatnonzero(self._layer_labels != self._committed_labels)
        voxels = np.column_stack(np.unravel_index(flat_indices, self._shape))
        return voxels, self._layer_labels.take(flat_indices)

    def discard_pending(self) -> None:
        """Reset the layer to the committed labels."""
        self._layer_labels[...] = self._committed_labels

    def try_update(self, old: Result, new: Result) -> bool:
        """Rewrite the regions of the layer in which `new` differs from `old`.

        Return False, without changes, if the difference is not confined to known
        regions or the labels of `new` overflow the layer's dtype.
        """
        regions = get_changed_regions(old.model, new.model)
        overflows = new.model.labels[-1] > np.iinfo(self._committed_labels.dtype).max
        if regions is None or old.volume is not new.volume or overflows:
            return False
        for region in regions:
            labels = compute_array(
                slice_source(new.raster("labels"), region), "Labelling"
            )
            self._layer_labels[region] = self._committed_labels[region] = labels
        if regions:
            self._committed_checksum = fingerprint_data(self._committed_labels)
        return True

    def update_style(self, result: Result, hidden_labels: Collection[int]) -> None:
        """Apply the class names and colors of `result`, hiding `hidden_labels`."""
        apply_labels_style(
            self.layer, get_label_rows(result, hidden=hidden_labels), _FALLBACK_COLOR
        )
