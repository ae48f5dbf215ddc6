"""Open viewers and docks, and show a result in them."""

from typing import Any

import napari

from ..results.result import Result
from ..viewer.session import Session


def show(
    result: Result, viewer: Any = None, *, name: str | None = None, keep: bool = False
) -> Session:
    """Show a result's layers and open the docks.

    Parameters
    ----------
    viewer
        A ``napari.Viewer``, or a ``ViewerModel`` for layers without a window. By
        default the open viewer, or a new one.
    name
        What to call it in the list of runs.
    keep
        Keep the layers of the last run, hidden, rather than updating them.

    Returns
    -------
    Session
        With a call for everything that the docks do.

    Examples
    --------
    >>> session = mr.show(result, viewer)
    >>> session.view("coronal")
    """
    if viewer is None:
        viewer = napari.current_viewer() or create_viewer()
    session = Session.of(viewer)
    session.show(result, name, keep)
    for dock in ("Cluster", "Metrics"):
        open_dock(viewer, dock)
    return session


def create_viewer() -> Any:
    """Create a viewer that fills the screen, as the docks take half of a laptop's."""
    from qtpy.QtWidgets import QApplication

    viewer = napari.Viewer(title="MR Clustering")
    screen_area = QApplication.primaryScreen().availableGeometry()  # type: ignore[union-attr]
    # The frame's size is not known until the window manager has drawn it.
    viewer.window.set_geometry(*screen_area.adjusted(4, 32, -4, -8).getRect())
    return viewer


def open_dock(viewer: Any, name: str) -> Any:
    """Return the dock `name`, opened if necessary; None without a window."""
    if not hasattr(viewer, "window"):
        return None
    from .review.metrics_dock import MetricsDock
    from .run.cluster_dock import ClusterDock

    return {"Cluster": ClusterDock, "Metrics": MetricsDock}[name].open_in(viewer)
