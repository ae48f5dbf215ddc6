"""The session component for the layout, orientation and framing of the view."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from napari.components import ViewerModel
from napari.utils.events import Event
from psygnal import Signal

from ..core.errors import InputError
from ..core.volume import Volume
from ..io.layer_images import METADATA_KEY
from ..results.display import estimate_mask_bounds
from . import planes
from .layer_data import is_derived_layer
from .map_data import LABELS
from .planes import SliderRanges
from .runs import RunList
from .source_layers import find_source_layers, get_top_image

Layout = Literal["single", "planes", "channels"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

_INITIAL_POINT_TOLERANCE = 0.02
"""Maximum distance from the volume's center, as a fraction of each axis, at which
the crosshair counts as not yet moved by the user."""
_MAX_MASK_CENTER_OFFSET = 0.15
"""Maximum distance of the initial crosshair from the mask's center, as a fraction
of the mask's extent, before it is moved there."""


class Navigation:
    """Keeps the camera, sliders and orientation labels in step with the current run.

    Attributes
    ----------
    is_anatomical
        Whether the viewer's axes are known to point superior, anterior and right.
    changed
        Emitted when the plane, orientation or layout changes.
    layout_changed
        Emitted when the layout changes.
    voxel_clicked
        Emitted by the docks with the (z, y, x) voxel of a click on the scan.
    """

    changed = Signal()
    layout_changed = Signal()
    voxel_clicked = Signal(tuple)

    def __init__(self, viewer: ViewerModel, runs: RunList) -> None:
        self._viewer, self._runs = viewer, runs
        self.is_anatomical = False
        self._radiological = False
        self._layout: Layout = "single"
        self._is_setting_ranges = False
        # napari's own slider ranges, while they are overridden.
        self._default_ranges: SliderRanges | None = None
        self._orientation_key: tuple[object, ...] | None = None
        # The current volume, and opposite corners of its mask in voxels.
        self._framed_mask: tuple[Volume, np.ndarray] | None = None
        dims_events = viewer.dims.events
        dims_events.order.connect(self._update_orientation)
        dims_events.ndisplay.connect(self._update_orientation)
        dims_events.range.connect(self._on_range_changed)
        dims_events.units.connect(self._update_slider_ranges)
        viewer.layers.events.connect(self._on_layers_event)
        runs.changed.connect(self._frame_current_run)
        self._update_orientation()

    @property
    def layout(self) -> Layout:
        """The panes beside the canvas; see `Session.layout`."""
        return self._layout

    @layout.setter
    def layout(self, name: Layout) -> None:
        if name == self._layout:
            return
        if name not in LAYOUTS:
            raise InputError(
                f"layout must be single, planes or channels, got {name!r}."
            )
        self._layout = name
        if name != "single":
            self._viewer.dims.ndisplay = 2
        self.changed.emit()
        self.layout_changed.emit()

    @property
    def radiological(self) -> bool:
        """Whether the patient's right is on the left of the screen."""
        return self._radiological

    @radiological.setter
    def radiological(self, value: bool) -> None:
        self._radiological = value
        self._update_orientation()

    @property
    def mask_bounds(self) -> np.ndarray | None:
        """The (2, 3) minimum and maximum world coordinates of the mask, or None."""
        if self._framed_mask is None:
            return None
        volume, corners = self._framed_mask
        return np.sort(
            [planes.voxel_to_world(self._viewer, volume, c) for c in corners], 0
        )

    def fit_to_mask(self) -> None:
        """Zoom to the current mask, or to all layers if there is no result."""
        planes.fit_camera(self._viewer, self.mask_bounds)

    def invalidate_mask_bounds(self) -> None:
        """Make the next run recompute `mask_bounds`, even on the same grid."""
        self._framed_mask = None

    def center_on(self, voxel: Sequence[int]) -> None:
        """Move the crosshair to a (z, y, x) `voxel`, panning if it is out of view."""
        volume = self._runs.volume
        if np.shape(voxel) != (3,) or not planes.is_in_bounds(voxel, volume.shape):
            raise InputError(
                f"voxel must be a (z, y, x) index within {volume.shape}, got {voxel}."
            )
        planes.center_on_voxel(self._viewer, volume, voxel)

    def _on_layers_event(self, event: Event) -> None:
        if event.type in ("inserting", "removing") and self._default_ranges:
            # Otherwise napari restores them itself, and slices the layers while its
            # list is half updated.
            self._set_slider_ranges(self._default_ranges, None)
        elif event.type in ("inserted", "removed", "reordered", "visible"):
            self._update_orientation()
            self._update_slider_ranges()

    def _frame_current_run(self) -> None:
        """Zoom in on the mask of a run on a new grid, unless already zoomed further."""
        framed, run = self._framed_mask, self._runs.current
        if run is None:
            self._framed_mask = None
        elif framed is None or not framed[0].grid.matches(run.result.volume.grid):
            self._framed_mask = run.result.volume, estimate_mask_bounds(run.result)
            planes.fit_camera(self._viewer, self.mask_bounds, zoom_in_only=True)
            if run.result.model.slices is None:
                self._center_initial_point(*self._framed_mask)
        else:
            self._framed_mask = run.result.volume, framed[1]
        self._update_slider_ranges()

    def _center_initial_point(self, volume: Volume, corners: np.ndarray) -> None:
        """Move the crosshair to the mask's center, unless the user has moved it.

        napari starts at the center of the scan, which may lie in the neck.
        """
        viewer = self._viewer
        voxel = planes.get_voxel_at(viewer, volume, viewer.dims.point)
        if voxel is None or viewer.dims.ndim < 3:
            return
        mask_center, mask_extent = corners.mean(axis=0), np.ptp(corners, axis=0)
        offset_fraction = np.abs(np.add(voxel, 0.5) / volume.shape - 0.5).max()
        is_off_center = (
            np.abs(voxel - mask_center) > _MAX_MASK_CENTER_OFFSET * mask_extent
        )
        if offset_fraction < _INITIAL_POINT_TOLERANCE and is_off_center.any():
            planes.center_on_voxel(viewer, volume, mask_center.round())

    def _on_range_changed(self) -> None:
        if not self._is_setting_ranges:
            self._default_ranges = None
            self._update_slider_ranges()

    def _update_slider_ranges(self) -> None:
        """Make the sliders count the current run's slices while its labels are on top.

        By default they step through the finest grid of all layers.
        """
        if self._runs.is_redrawing or self._is_setting_ranges:
            return
        dims, ranges = self._viewer.dims, self._default_ranges
        default_ranges = ranges or dims.range
        if self._are_labels_in_front():
            ranges = planes.get_slider_ranges(
                self._viewer, self._runs.map_layers[LABELS]
            )
        if ranges and len(ranges) == dims.ndim and not np.allclose(ranges, dims.range):
            self._set_slider_ranges(ranges, default_ranges)

    def _set_slider_ranges(
        self, ranges: SliderRanges, default_ranges: SliderRanges | None
    ) -> None:
        self._is_setting_ranges, self._default_ranges = True, default_ranges
        try:
            self._viewer.dims.range = ranges
        finally:
            self._is_setting_ranges = False

    def _are_labels_in_front(self) -> bool:
        """Return whether the run has 3D labels that no unrelated image covers."""
        viewer, labels = self._viewer, self._runs.map_layers.get(LABELS)
        if (
            self._runs.current is None
            or labels is None
            or labels not in viewer.layers
            or labels.ndim != 3
        ):
            return False
        image = get_top_image(viewer)
        return (
            image is None
            or viewer.layers.index(image) < viewer.layers.index(labels)
            or image in find_source_layers(viewer, self._runs.volume)
        )

    def _update_orientation(self) -> None:
        viewer, dims = self._viewer, self._viewer.dims
        has_anatomical_layer = any(
            layer.metadata[METADATA_KEY]["grid"].is_anatomical
            for layer in viewer.layers
            if METADATA_KEY in layer.metadata and "S" in layer.axis_labels
        )
        # All layers share one camera, and a 2D image's rows must run down the screen.
        is_anatomical = has_anatomical_layer and not _is_2d_file_on_top(viewer)
        key = (is_anatomical, self._radiological, dims.order, dims.ndisplay)
        if key == self._orientation_key:
            return
        if self.is_anatomical and not is_anatomical:
            viewer.scene.camera.orientation2d = ("down", "right")
        self._orientation_key, self.is_anatomical = key, is_anatomical
        planes.orient_camera(viewer, is_anatomical, self._radiological)
        self.changed.emit()


def _is_2d_file_on_top(viewer: ViewerModel) -> bool:
    """Return whether the top visible image is 2D and was read from a file.

    A 2D array created in the viewer may be a slice of the scan, so it does not count.
    """
    layer = get_top_image(viewer)
    if layer is None or layer.ndim != 2 or is_derived_layer(layer):
        return False
    return METADATA_KEY in layer.metadata or bool(layer.source.path)
