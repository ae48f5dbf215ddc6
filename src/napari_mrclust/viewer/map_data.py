"""Build napari layer data and styles for the maps of a result."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Layer
from napari.utils.colormaps import Colormap, DirectLabelColormap

from ..brain.atlas import STRUCTURES
from ..core.display import get_class_color, parse_rgb, shade_color
from ..core.errors import InputError
from ..core.raster import Source, convert_source, slice_source, transpose_source
from ..io.layer_images import METADATA_KEY
from ..model import maps
from ..model.maps import MAP_SPECS, MapSpec, get_map_spec
from ..model.pyramid import get_pyramid_levels
from ..model.segmentation import LabelledBox
from ..results.display import make_checkerboard
from ..results.result import Result
from .layer_data import (
    LayerData,
    estimate_contrast_limits,
    get_transform_settings,
    make_layer_array,
)

LabelRows = list[tuple[int, str, str]]
"""The label, name and color of each entry in a Labels layer."""

_TRANSPARENT = ""
_MIN_DISPLAYED_TYPICALITY = 1e-9
"""Lower bound of the displayed typicality; 0 is transparent, for outside the mask."""
_RESERVED_COLOR_COUNT = 32
"""Number of unused labels that get a color in advance; see `make_labels_style`."""
_MAX_CLASSES_FOR_ALL_MAPS = 20
"""Maximum class count at which per-class maps other than membership are listed."""
_CHECKERBOARDS = ("checkerboard", "unaligned")
_VIEWER_MAP_SPECS = {
    "mask": MapSpec(
        lambda result: convert_source(result.raster("labels"), np.uint8, np.sign),
        is_label_map=True,
        title="mask outline",
    ),
    "checkerboard": MapSpec(
        lambda result: result.volume[result.volume.names[0]],
        indexed_by="channel",
        colormap="gray",
        has_colorbar=False,
    ),
    "unaligned": MapSpec(
        lambda result: result.volume.unaligned[result.volume.names[0]],
        indexed_by="channel",
        title="checkerboard before alignment",
        colormap="gray",
        has_colorbar=False,
    ),
}
"""Maps that exist only as layers. For a checkerboard, ``compute`` gives the first
channel, which `Role.get_array` interleaves with the role's channel."""
_FIRST_LISTED_MAPS = (
    *("labels", "lesion_evidence", "anomaly", "typicality", "quantized"),
    *("subsegments", "mask", "structure_labels", "supervoxels"),
)
"""The single-layer maps that `list_available_roles` puts first, in this order."""


class Role(NamedTuple):
    """Identifies a map layer: the map's name, and its class label or channel if any."""

    map: str
    item: int | str | None = None

    @property
    def spec(self) -> MapSpec:
        """The map's entry in `MAP_SPECS`, or among the viewer's own maps."""
        return _VIEWER_MAP_SPECS.get(self.map) or get_map_spec(self.map)

    @property
    def needs_item(self) -> bool:
        """Whether the map has one layer per class or channel."""
        return self.spec.indexed_by is not None and self.map != "quantized"

    def is_available(self, result: Result) -> bool:
        """Return whether `result` has this map."""
        if self.map == "unaligned":
            motion = result.volume.motions.get(str(self.item))
            return motion is not None and motion.moved
        if self.map == "checkerboard":
            return self.item in result.volume.names[1:]
        if self.map == "anomaly":
            return result.has_sources
        if self.needs_item:
            return self.item in self._get_items(result)
        return self.spec.is_available(result)

    def get_title(self, result: Result) -> str:
        """Return the layer name: the map's title, then any class or channel name."""
        title = self.spec.title or self.map
        if self.item is None:
            return title
        names: dict[int | str, str] = {c.label: c.name for c in result.model.classes}
        return f"{title}: {names.get(self.item, self.item)}"

    def get_array(self, result: Result) -> Source:
        """Return the map of `result` as a lazy array, in the map's own units."""
        if self.map in _CHECKERBOARDS:
            volume = (
                result.volume.unaligned if self.map == "unaligned" else result.volume
            )
            pair = [self.spec.compute(result), volume[str(self.item)]]
            limits = [estimate_contrast_limits(channel) for channel in pair]
            return make_checkerboard(pair, limits, volume.spacing)
        if self.map in _VIEWER_MAP_SPECS:
            return self.spec.compute(result)
        array = result.raster(self.map)
        if self.item is None:
            return array
        return slice_source(array, self._get_items(result).index(self.item))

    def _get_items(self, result: Result) -> list[int | str]:
        """Return the class labels or channel names along the map's leading axis."""
        if self.spec.indexed_by == "class":
            return result.model.labels.tolist()
        return list(result.volume.names)


LABELS, QUANTIZED, TYPICALITY = Role("labels"), Role("quantized"), Role("typicality")
SUBSEGMENTS = Role("subsegments")
INITIALLY_HIDDEN_ROLES = (QUANTIZED, TYPICALITY)
DEFAULT_ROLES = (*INITIALLY_HIDDEN_ROLES, LABELS)


def list_available_roles(result: Result) -> list[Role]:
    """Return the roles that `result` can display, the most used first."""
    roles = [Role(name) for name in _FIRST_LISTED_MAPS]
    if result.has_sources:
        labels, channels = result.model.labels.tolist(), result.volume.names
        items_by_axis = {None: [None], "class": labels, "channel": channels}
        roles += [
            Role(name, channel) for channel in channels for name in _CHECKERBOARDS
        ]
        for axis, items in items_by_axis.items():
            names = [
                name
                for name, spec in MAP_SPECS.items()
                if spec.indexed_by == axis
                and name not in _FIRST_LISTED_MAPS
                and spec.is_available(result)
            ]
            if axis == "class" and len(labels) > _MAX_CLASSES_FOR_ALL_MAPS:
                names = ["membership"]
            roles += [Role(name, item) for name in names for item in items]
    return [role for role in roles if role.is_available(result)]


def make_map_array(result: Result, role: Role) -> Any:
    """Return the lazy layer array of the map `role`; a list if it is multiscale."""
    if not role.is_available(result) or (role.item is None) == role.needs_item:
        raise InputError(f"The result has no map '{role.map}' for {role.item!r}.")
    levels = [result] + [
        result.with_segmentation(level)
        for level in get_pyramid_levels(result.segmentation)
    ]
    arrays = [_RENDERERS.get(role, role.get_array)(level) for level in levels]
    return make_layer_array(result.volume, arrays)


def make_map_layer_data(result: Result, role: Role) -> LayerData:
    """Describe the layer of the map `role`, without computing its data."""
    data, is_labels = make_map_array(result, role), role.spec.is_label_map
    if role.map == "supervoxels":  # too many to name; use napari's default colors
        style = {}
    elif is_labels:
        style = make_labels_style(get_label_rows(result, role))
    else:
        style = make_image_style(result, role)
    settings = {
        **get_transform_settings(result.volume),
        **style,
        "name": role.get_title(result),
        "metadata": {METADATA_KEY: make_map_metadata(result, role)},
        "cache": False,
        "multiscale": isinstance(data, list),
        "visible": role not in INITIALLY_HIDDEN_ROLES,
    }
    if role.map == "mask":
        settings["opacity"] = 1.0
    return data, settings, "labels" if is_labels else "image"


def make_map_metadata(result: Result, role: Role) -> dict[str, Any]:
    """Return the plugin's entry in the metadata of a map layer."""
    return {"grid": result.volume.grid, "result": result, "role": role}


def get_label_rows(
    result: Result, role: Role = LABELS, hidden: Collection[int] = ()
) -> LabelRows:
    """Return the rows of the label map `role`; `hidden` classes are transparent."""
    if role.map == "mask":
        return [(1, "mask", "#ff3b30")]
    if role.map == "structure_labels":
        names = list(dict.fromkeys(s.name for s in STRUCTURES))
        return [
            (
                s.label,
                f"{s.name} {s.side}".strip(),
                get_class_color(names.index(s.name) + 1),
            )
            for s in STRUCTURES
        ]
    is_hidden = [c.label in hidden for c in result.model.classes]
    rows = [(c.label, c.name, c.color) for c in result.model.classes]
    if role == SUBSEGMENTS:
        threshold_count = len(result.thresholds)
        subsegment_names = [
            "typical",
            *(
                f"atypical {i}" if threshold_count > 2 else "atypical"
                for i in range(1, max(threshold_count, 2))
            ),
        ]
        subsegment_names += ["noise"] * (threshold_count > 1)
        shades = [-0.25, *np.linspace(0.55, 0.9, threshold_count)]
        rows = [
            (
                row * len(subsegment_names) + i + 1,
                f"{name}, {subsegment_name}",
                shade_color(color, shades[i]),
            )
            for row, (_, name, color) in enumerate(rows)
            for i, subsegment_name in enumerate(subsegment_names)
        ]
        is_hidden = np.repeat(is_hidden, len(subsegment_names)).tolist()
    pairs = zip(rows, is_hidden, strict=True)
    return [
        (n, name, _TRANSPARENT if is_transparent else color)
        for (n, name, color), is_transparent in pairs
    ]


def make_labels_style(
    rows: LabelRows, fallback_color: str = "transparent"
) -> dict[str, Any]:
    """Return the ``colormap`` and ``features`` of a Labels layer with `rows`.

    Unused labels get their default class colors, so that a run with more classes
    needs no new colormap, which would make napari slice the layer again.
    """
    colors = {
        n: get_class_color(n) for n in range(1, len(rows) + _RESERVED_COLOR_COUNT)
    }
    colors |= {label: color for label, _, color in rows}
    values: dict[int | None, Any] = {None: fallback_color, 0: "transparent"}
    values |= {label: _to_rgba(color) for label, color in colors.items()}
    return {
        "colormap": DirectLabelColormap(color_dict=values),
        "features": _make_features(rows),
    }


def apply_labels_style(
    layer: Layer, rows: LabelRows, fallback_color: str = "transparent"
) -> None:
    """Apply the names and colors in `rows` to `layer`, setting only what differs."""
    current_colors = getattr(layer.colormap, "color_dict", {})
    if not all(
        n in current_colors and np.allclose(current_colors[n], _to_rgba(c))
        for n, _, c in rows
    ):
        layer.colormap = make_labels_style(rows, fallback_color)["colormap"]
    if layer.features.to_dict("list") != _make_features(rows):
        layer.features = _make_features(rows)


def _make_features(rows: LabelRows) -> dict[str, list[Any]]:
    # napari matches rows to labels through a column named "index".
    return {"index": [row[0] for row in rows], "name": [row[1] for row in rows]}


def _to_rgba(color: str) -> np.ndarray:
    return (
        np.zeros(4)
        if color == _TRANSPARENT
        else np.divide([*parse_rgb(color), 255], 255)
    )


def _render_quantized(result: Result) -> Source:
    """Return the quantized map: intensities for one channel, else RGB of three."""
    segmentation = result.segmentation
    if len(result.volume.names) == 1:
        return maps.make_lookup_map(
            segmentation, segmentation.centers[:, 0].astype(np.float32)
        )
    scaling = segmentation.scan.scaling
    levels = (segmentation.centers - scaling.offset) / np.where(
        scaling.scale > 0, scaling.scale, 1
    )
    if result.volume.color and all(
        c.dtype == np.uint8 for c in result.volume.channels.values()
    ):
        levels = segmentation.centers / 255
    colors = levels[:, [0, 1, 2 if levels.shape[1] > 2 else 0]].clip(0, 1) * 255
    return transpose_source(
        maps.make_lookup_map(segmentation, colors.round().astype(np.uint8).T),
        (1, 2, 3, 0),
    )


def _render_typicality(result: Result) -> Source:
    if not result.has_sources:
        return result.raster("typicality")
    return result.segmentation.make_map(_clip_typicality, np.float32)


def _clip_typicality(labelled: LabelledBox) -> np.ndarray:
    values = labelled.compute_degrees("typicality")
    return np.maximum(
        values, (labelled.index > 0) * np.float32(_MIN_DISPLAYED_TYPICALITY)
    )


_RENDERERS = {QUANTIZED: _render_quantized, TYPICALITY: _render_typicality}
"""The maps whose displayed values differ from `Role.get_array`."""


def make_image_style(result: Result, role: Role) -> dict[str, Any]:
    """Return the colormap and contrast limits of the Image layer of `role`."""
    spec, names = role.spec, result.volume.names
    if role == QUANTIZED and len(names) > 1:
        return {"rgb": True, "contrast_limits": (0, 255)}
    channel_index = names.index(role.item) if role.item in names else 0
    limits = spec.get_contrast_limits(result, channel_index)
    colormap = spec.colormap
    return {
        "rgb": False,
        "colormap": colormap
        if isinstance(colormap, str)
        else Colormap(**colormap._asdict()),
        "contrast_limits": tuple(map(float, limits)),
    }
