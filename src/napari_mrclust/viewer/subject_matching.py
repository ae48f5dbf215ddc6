"""Infer from files and names whether image layers belong to the same subject."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from napari.layers import Layer

from ..core.image_names import find_grouping_ambiguity, parse_image_name
from ..core.volume import Volume
from ..io.directories import get_stem, is_image_type_name
from ..io.layer_images import METADATA_KEY


def update_channel_selection(
    selected: list[Layer], new_layer: Layer, is_selection_used: bool
) -> list[Layer]:
    """Return the default channel selection after `new_layer` is opened.

    The layer is appended to `selected` if it belongs to the same subject, and otherwise
    starts a new selection. If `is_selection_used` in a run, a layer without a source
    file always starts a new selection.
    """
    same_volume = [x for x in selected if _have_same_source(x, new_layer)]
    others = [x for x in selected if x not in same_volume]
    if all(_is_same_subject(x, new_layer, others, is_selection_used) for x in others):
        return [*selected, new_layer]
    return [*same_volume, new_layer]


def are_same_subject(first: Sequence[Layer], second: Sequence[Layer]) -> bool:
    """Return whether two non-empty channel selections belong to the same subject."""
    if any(layer in first for layer in second):
        return True
    return len(
        update_channel_selection(list(first), second[0], is_selection_used=False)
    ) > len(first)


def get_subject_suffix(volume: Volume, earlier_volumes: Sequence[Volume]) -> str:
    """Return " in <path segment>" that distinguishes `volume` from `earlier_volumes`.

    Return "" if no earlier volume was read from different files.
    """
    files = set(volume.files)
    other_files = [
        v.files[0] for v in earlier_volumes if v.files and files.isdisjoint(v.files)
    ]
    if not (files and other_files):
        return ""
    segment_pairs = zip(volume.files[0].parts, other_files[-1].parts, strict=False)
    return next(
        (
            f" in {segment}"
            for segment, other_segment in segment_pairs
            if segment != other_segment
        ),
        "",
    )


def _have_same_source(old_layer: Layer, new_layer: Layer) -> bool:
    """Return whether the layers come from one volume or one DICOM directory."""
    old_metadata, new_metadata = (
        _get_plugin_metadata(old_layer),
        _get_plugin_metadata(new_layer),
    )
    if not (old_metadata and new_metadata):
        return False
    same_directory = (
        (file := _get_source_path(new_layer))
        and file.is_dir()
        and file == _get_source_path(old_layer)
    )
    return old_metadata["grid"] is new_metadata["grid"] or bool(
        same_directory and _get_channel_name(old_layer) != _get_channel_name(new_layer)
    )


def _is_same_subject(
    old_layer: Layer, new_layer: Layer, selected: list[Layer], is_selection_used: bool
) -> bool:
    """Return whether `new_layer` can belong to the subject of `old_layer`."""
    have_geometry = all(
        _get_plugin_metadata(x) and _get_plugin_metadata(x)["grid"].in_scanner_space
        for x in (old_layer, new_layer)
    )
    if not have_geometry and _get_spatial_shape(old_layer) != _get_spatial_shape(
        new_layer
    ):
        return False
    old_path, new_path = _get_source_path(old_layer), _get_source_path(new_layer)
    # sample data is its own subject; a plain array may match any
    if not (old_path and new_path):
        return not is_selection_used and not all(
            _get_plugin_metadata(x) or _get_source_path(x)
            for x in (old_layer, new_layer)
        )
    if old_path.is_dir() and any(
        _get_source_path(x) == old_path
        and _get_plugin_metadata(x).get("grid")
        is not _get_plugin_metadata(old_layer).get("grid")
        for x in selected
    ):
        return False  # a directory of several series is a complete visit
    subject_directory = _get_subject_directory(new_path)
    siblings = [
        x
        for x in selected
        if (file := _get_source_path(x))
        and _get_subject_directory(file) == subject_directory
    ]
    if _get_subject_directory(old_path) != subject_directory and not all(
        _has_bids_subject(file) for file in (old_path, new_path)
    ):
        return False
    # Compare file names, because the channel names within a file are arbitrary.
    names = {
        _get_source_path(x): _get_identifying_name(x)
        for x in (*siblings, old_layer, new_layer)
    }
    return old_path != new_path and not find_grouping_ambiguity(list(names.values()))


def _get_subject_directory(file: Path) -> Path:
    """Return the subject's directory, skipping a per-contrast subdirectory."""
    return file.parent.parent if _is_in_contrast_directory(file) else file.parent


def _is_in_contrast_directory(file: Path) -> bool:
    """Return whether the directory of `file`, and not its stem, names the contrast."""
    return is_image_type_name(file.parent.name) and not is_image_type_name(
        get_stem(file)
    )


def _has_bids_subject(file: Path) -> bool:
    """Return whether the name of `file` has a BIDS ``sub`` entity."""
    return "sub" in parse_image_name(get_stem(file)).entities


def _get_identifying_name(layer: Layer) -> str:
    """Return the name that best identifies the subject and contrast of `layer`."""
    file = _get_source_path(layer)
    assert file is not None
    stem = get_stem(file)
    if _is_in_contrast_directory(file):
        return f"{stem}_{file.parent.name}"
    # For DICOM use the series name, because the directory name is arbitrary.
    return (
        _get_channel_name(layer)
        if file.is_dir() and parse_image_name(_get_channel_name(layer)).kind
        else stem
    )


def _get_plugin_metadata(layer: Layer) -> dict[str, Any]:
    return layer.metadata.get(METADATA_KEY, {})


def _get_channel_name(layer: Layer) -> str:
    return _get_plugin_metadata(layer).get("channel", layer.name)


def _get_spatial_shape(layer: Layer) -> tuple[int, ...]:
    return tuple(layer.level_shapes[0][: layer.ndim][-3:])


def _get_source_path(layer: Layer) -> Path | None:
    files = _get_plugin_metadata(layer).get("files") or [layer.source.path]
    return Path(files[0]) if files[0] else None
