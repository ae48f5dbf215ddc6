"""Find, add and reorder the layers that display a volume's channels."""

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer

from ..core.volume import Volume
from ..io.layer_images import METADATA_KEY
from ..io.loading import Origin
from .layer_data import (
    get_transform_settings,
    make_layer_array,
    make_missing_layer_data,
    matches_channel,
)
from .map_data import Role
from .planes import get_unit_ratios, get_viewed_slice, go_to_slice

ALIGNED = "aligned"
"""The ``Role.map`` of a layer that displays a channel after alignment."""


def find_source_layers(viewer: ViewerModel, volume: Volume) -> list[Layer]:
    """Return the layers that display the channels of `volume`, from bottom to top."""
    volume = volume.unaligned
    layer_names = volume.placement["layers"] if volume.placement else ()
    return [
        layer
        for layer in viewer.layers
        if (
            any(
                matches_channel(metadata, volume, *item)
                for item in volume.channels.items()
            )
            if (metadata := layer.metadata.get(METADATA_KEY))
            else layer.name in layer_names
            or any(layer.data is array for array in volume.channels.values())
        )
    ]


def get_channel_layers(viewer: ViewerModel, volume: Volume) -> dict[str, Layer]:
    """Return the layer of each channel by name; the aligned one if it was moved."""
    layers_by_name = _get_unaligned_layers(viewer, volume)
    for layer in viewer.layers:
        metadata = layer.metadata.get(METADATA_KEY, {})
        if _get_map_name(layer) == ALIGNED and metadata[
            "source"
        ] is volume.channels.get(metadata["role"].item):
            layers_by_name[metadata["role"].item] = layer
    return layers_by_name


def _get_unaligned_layers(viewer: ViewerModel, volume: Volume) -> dict[str, Layer]:
    """Return the unaligned layer by name, for each channel with a layer of its own."""
    layers_by_name, volume = {}, volume.unaligned
    for layer in find_source_layers(viewer, volume):
        metadata = layer.metadata.get(METADATA_KEY, {})
        names = [
            n
            for n, a in volume.channels.items()
            if metadata and matches_channel(metadata, volume, n, a)
        ]
        for name in [layer.name] if layer.name in volume.names else names[:1]:
            layers_by_name[name] = layer
    return {
        name: layers_by_name[name] for name in volume.names if name in layers_by_name
    }


def uncover_maps(
    viewer: ViewerModel, origin: object, map_layers: list[Layer], hide: bool
) -> None:
    """Raise `map_layers` above the layer that a mask or region was read from.

    `origin` identifies that layer, if it is an `Origin`. With `hide`, also hide it.
    """
    if not isinstance(origin, Origin) or origin.type == "array":
        return
    for layer in list(viewer.layers):
        if (
            layer.visible
            and layer not in map_layers
            and Origin.from_source(layer) == origin
        ):
            if any(
                viewer.layers.index(x) < viewer.layers.index(layer) for x in map_layers
            ):
                move_to_top(viewer, map_layers)
            layer.visible = not hide


def add_source_layers(viewer: ViewerModel, volume: Volume) -> None:
    """Add the missing channels of `volume`, unless it came from viewer layers."""
    if not (volume.placement and len(viewer.layers)):
        for layer_data in make_missing_layer_data(
            volume, [x.metadata for x in viewer.layers]
        ):
            viewer.layers.append(Layer.create(*layer_data))


def move_to_top(viewer: ViewerModel, layers: list[Layer]) -> None:
    """Move `layers` to the top of the layer list, in order."""
    for layer in layers:
        viewer.layers.move(viewer.layers.index(layer), len(viewer.layers))


def get_top_image(viewer: ViewerModel) -> Image | None:
    """Return the top visible Image layer that is not a result's map, or None."""
    images = [x for x in viewer.layers if isinstance(x, Image) and x.visible]
    return next((x for x in images[::-1] if _get_map_name(x) in (None, ALIGNED)), None)


def _get_map_name(layer: Layer) -> str | None:
    role = layer.metadata.get(METADATA_KEY, {}).get("role")
    return role and role.map


def bring_to_front(
    viewer: ViewerModel,
    volume: Volume,
    previous_volume: Volume | None,
    map_layers: list[Layer],
) -> None:
    """Stack `map_layers` over the channels of `volume`, above any other subject.

    If the viewer was displaying another subject, such as `previous_volume`, also move
    the camera to `volume`.
    """
    source_layers, index_of = find_source_layers(viewer, volume), viewer.layers.index
    other_layers = (
        [] if previous_volume is None else find_source_layers(viewer, previous_volume)
    )
    if set(source_layers) <= set(other_layers):
        return
    top_layer = get_top_image(viewer)
    if (
        top_layer is not None
        and _get_map_name(top_layer) is None
        and top_layer not in source_layers
        and not _have_similar_extent(viewer, top_layer, source_layers[0])
    ):
        other_layers = [*other_layers, top_layer]
    is_other_subject = bool(other_layers) and set(source_layers).isdisjoint(
        other_layers
    )
    is_covered = is_other_subject and index_of(source_layers[-1]) < max(
        map(index_of, other_layers)
    )
    if is_covered or any(
        index_of(layer) < index_of(source_layers[-1]) for layer in map_layers
    ):
        move_to_top(viewer, [*(source_layers if is_covered else ()), *map_layers])
    if is_other_subject:
        focus_on_layer(viewer, source_layers[0], other_layers[-1])
    axis, index = get_viewed_slice(viewer, volume)
    if index is None and viewer.dims.ndisplay == 2:
        go_to_slice(viewer, volume, volume.shape[axis] // 2)


def focus_on_layer(viewer: ViewerModel, layer: Layer, previous_layer: Layer) -> None:
    """Zoom to the central slice of `layer`, unless `previous_layer` has its extent."""
    if _have_similar_extent(viewer, layer, previous_layer):
        return
    dims, camera = viewer.dims, viewer.scene.camera
    center, size = _get_center_and_size(viewer, layer)
    first_axis = dims.ndim - len(center)
    for axis in dims.not_displayed:
        if axis >= first_axis:
            dims.set_point(axis, center[axis - first_axis])
    displayed_axes = [axis - first_axis for axis in dims.displayed]
    if min(displayed_axes) >= 0:
        camera.center = tuple(center[displayed_axes])
        camera.zoom = 0.9 * np.min(
            np.divide(viewer.canvas.size, size[displayed_axes[-2:]])
        )


def _have_similar_extent(viewer: ViewerModel, first: Layer, second: Layer) -> bool:
    """Return whether centers and sizes differ by at most 20% of the size."""
    a, b = _get_center_and_size(viewer, first), _get_center_and_size(viewer, second)
    return a.shape == b.shape and bool((np.abs(a - b) <= 0.2 * a[1]).all())


def _get_center_and_size(viewer: ViewerModel, layer: Layer) -> np.ndarray:
    """Return the center and size of the spatial axes of `layer`, in viewer units."""
    low, high = layer.extent.world[:, -3:]
    box = np.array([(low + high) / 2, high - low + layer.extent.step[-3:]])
    return box / get_unit_ratios(viewer, layer.units)[-len(low) :]


class AlignedLayers:
    """Displays each channel that alignment moved, instead of its source layer.

    Otherwise the labels would be offset from the channel by the motion.
    """

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self._layer_pairs: list[tuple[Layer, Image]] = []

    def update_for_volume(self, volume: Volume) -> None:
        """Display the moved channels of `volume`, and restore other source layers."""
        layers = self._viewer.layers
        originals = (
            _get_unaligned_layers(self._viewer, volume) if volume.motions else {}
        )
        moved = {n: x for n, x in originals.items() if volume.motions[n].moved}
        reused, selected = {}, list(layers.selection)
        pairs, self._layer_pairs = self._layer_pairs, []
        for original, layer in pairs:
            if layer not in layers:
                continue
            if original in moved.values() and layer.data.shape == volume.shape:
                reused[original] = layer
            else:
                original.visible = original.visible or layer.visible
                layers.remove(layer)
        for name, original in moved.items():
            layer = reused.get(original) or self._add_aligned_layer(
                volume, name, original
            )
            if layer.metadata[METADATA_KEY]["source"] is not volume[name]:
                layer.metadata[METADATA_KEY] |= {
                    "source": volume[name],
                    "grid": volume.grid,
                }
                layer.data = make_layer_array(volume, [volume[name]])
            if layers.index(layer) != layers.index(original) + 1:
                layers.move(layers.index(layer), layers.index(original) + 1)
            self._layer_pairs.append((original, layer))
        if set(selected) != set(layers.selection):  # napari selects each new layer
            layers.selection.clear()
            layers.selection.update(x for x in selected if x in layers)

    def _add_aligned_layer(self, volume: Volume, name: str, original: Layer) -> Image:
        metadata = {
            "grid": volume.grid,
            "role": Role(ALIGNED, name),
            "source": volume[name],
        }
        display_properties = (
            "contrast_limits",
            "colormap",
            "gamma",
            "blending",
            "opacity",
            "visible",
        )
        layer = Image(
            make_layer_array(volume, [volume[name]]),
            name=f"{original.name} (aligned)",
            metadata={METADATA_KEY: metadata},
            cache=False,
            rgb=False,
            **{key: getattr(original, key) for key in display_properties},
            **get_transform_settings(volume),
        )
        self._viewer.layers.append(layer)
        original.visible = False
        return layer
