"""The napari reader for images, image directories, saved results and cohorts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.volume import Volume
from ..io.formats import DAMAGED_NOTE_PREFIX, find_label_images
from ..io.images import can_read, read_images
from ..io.layer_images import METADATA_KEY
from ..results.storage.loading import is_saved_result, load_result
from ..workflows.cohort.review import Cohort, is_cohort
from .layer_data import LayerData, make_channel_layer_data, make_missing_layer_data
from .map_data import DEFAULT_ROLES, SUBSEGMENTS, make_map_layer_data
from .session import Session
from .source_layers import (
    find_source_layers,
    focus_on_layer,
    get_top_image,
    move_to_top,
)


def get_reader(path: str | Sequence[str]) -> Callable[[Any], list[LayerData]] | None:
    """Return `read_layers` if every item of `path` looks readable, else None."""
    paths = [path] if isinstance(path, str | Path) else path
    return (
        read_layers
        if all(is_saved_result(p) or is_cohort(p) or can_read(p) for p in paths)
        else None
    )


def read_layers(path: str | Sequence[str]) -> list[LayerData]:
    """Return layer data for the channels, saved results or cohort at `path`."""
    layers: list[LayerData] = []
    session = attach_current_session()
    for item in [path] if isinstance(path, str | Path) else path:
        if is_cohort(item) and session is not None:
            session.open_cohort(item)
        elif is_cohort(item):  # without a viewer, read only its first subject
            cohort = Cohort(item)
            for name in cohort.names[:1]:
                layers += _read_saved_result(
                    cohort.folder / cohort[name].folder, None, layers
                )
        elif is_saved_result(item):
            layers += _read_saved_result(Path(item), session, layers)
        else:
            layers += [
                x
                for volume in _read_volumes(item)
                for x in make_channel_layer_data(volume)
            ]
    return layers or [(None,)]  # type: ignore[list-item]  # napari's sign for "none to add"


def _read_volumes(path: str) -> list[Volume]:
    """Read the images and label images at `path`; warn about damaged DICOM series."""
    from napari.utils.notifications import show_warning

    label_paths = find_label_images(Path(path))
    is_labels_group = bool(label_paths) and label_paths[0].parent == Path(path)
    volumes = [] if is_labels_group else read_images(path, selects_channels=True)
    volumes += [volume for p in label_paths for volume in read_images(p)]
    for note in volumes[0].notes:
        if note.startswith(DAMAGED_NOTE_PREFIX):
            show_warning(note)
    return volumes


def attach_current_session() -> Session | None:
    """Return the current viewer's session, which orients the layers added later."""
    import napari

    viewer = napari.current_viewer()
    return None if viewer is None else Session.of(viewer)


def _read_saved_result(
    directory: Path, session: Session | None, pending_layers: list[LayerData]
) -> list[LayerData]:
    """Return layer data for the result in `directory`: its channels, then its maps.

    Channels that are in the viewer or in `pending_layers` are skipped.
    """
    result = load_result(directory)
    layers = [
        make_map_layer_data(result, role)
        for role in (*DEFAULT_ROLES, SUBSEGMENTS)
        if role.is_available(result)
    ]
    for _, settings, _ in layers:
        settings["metadata"][METADATA_KEY]["opened"] = directory.resolve().name
    if not result.has_sources:
        return layers
    existing_metadata = [settings["metadata"] for _, settings, _ in pending_layers]
    if session is not None:
        viewer, top_layer = session.viewer, get_top_image(session.viewer)
        source_layers = find_source_layers(viewer, result.volume)
        move_to_top(viewer, source_layers)  # above any other subject
        if source_layers and top_layer is not None:
            focus_on_layer(viewer, source_layers[0], top_layer)
        existing_metadata += [layer.metadata for layer in viewer.layers]
    return make_missing_layer_data(result.volume, existing_metadata) + layers
