"""``mrclust view``."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import InputError


def command(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Images, or the folder of a result or a batch."),
    ] = None,
) -> None:
    """Open images or a saved result in napari, with the docks."""
    if not has_display():
        raise InputError("There is no display to open the viewer on.")
    from ..viewer.reader import read_layers

    viewer = create_viewer()
    import napari

    from ..gui.show import open_dock

    for layer in read_layers([str(path) for path in paths or ()]):
        if layer[0] is not None:
            viewer.add_layer(napari.layers.Layer.create(*layer))
    open_dock(viewer, "Cluster")
    napari.run()


def has_display() -> bool:
    """Return whether a window can be opened; on Linux, Qt aborts if it cannot."""
    names = ("DISPLAY", "WAYLAND_DISPLAY")
    return not sys.platform.startswith("linux") or any(map(os.environ.get, names))


def create_viewer() -> Any:
    """Create a viewer; raise `InputError` if no Qt binding is installed."""
    try:
        import qtpy  # noqa: F401
    except ImportError:
        raise InputError(
            'The viewer needs Qt: pip install "napari-mrclust[all]"'
        ) from None
    from ..gui import show

    return show.create_viewer()
