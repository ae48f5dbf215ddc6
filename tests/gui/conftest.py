from types import SimpleNamespace

import pytest
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QOpenGLWidget

from napari_mrclust.gui.background import is_any_task_running
from napari_mrclust.gui.show import open_dock
from napari_mrclust.viewer import planes

TIMEOUT_MS = 120_000
"""Limit on each wait, in ms; it is long because the first run compiles kernels."""


@pytest.fixture
def plugin_viewer(qtbot):
    """A real viewer that knows the installed plugins."""
    import napari

    viewer = napari.Viewer(show=True)
    initial_geometry = viewer.window.geometry()
    viewer.window.set_geometry(0, 0, 1366, 900)
    yield viewer
    viewer.window.set_geometry(
        *initial_geometry
    )  # napari saves it in the user's settings
    viewer.close()


@pytest.fixture
def ui(plugin_viewer, head_files, head_directory, qtbot):
    """Both docks on the phantom's files, with the brain mask selected."""
    viewer = plugin_viewer
    viewer.open([*head_files, head_directory / "truth.nii.gz"], plugin="napari-mrclust")
    viewer.open(head_directory / "brain.nii.gz", plugin="napari-mrclust")
    main, metrics = open_dock(viewer, "Cluster"), open_dock(viewer, "Metrics")
    qtbot.waitUntil(lambda: main.main_window is not None)
    main.inputs.mask.value = viewer.layers["brain"]

    def wait_until_idle():
        def is_idle():
            run, scores = main.session.runs.current, metrics.scores
            is_busy = is_any_task_running() or main.session.runs.map_layers.deferred
            return not is_busy and (not run or (scores and scores.result is run.result))

        qtbot.waitUntil(lambda: bool(is_idle()), timeout=TIMEOUT_MS)

    def click_button(button):
        getattr(button, "native", button).click()
        wait_until_idle()

    def select_choice(dropdown, value):
        dropdown.value = value
        dropdown.native.activated.emit(dropdown.native.currentIndex())

    canvas = main.main_window.centralWidget().findChild(QOpenGLWidget)

    def press_key(letter, modifiers=Qt.KeyboardModifier.ShiftModifier):
        qtbot.keyClick(canvas, getattr(Qt.Key, f"Key_{letter}"), modifiers)

    def get_canvas_position(voxel):
        """Return the canvas pixel at `voxel` of the current run."""
        point = planes.voxel_to_world(viewer, main.session.volume, voxel)
        return QPoint(*planes.world_to_canvas(viewer, point)[::-1].round().astype(int))

    return SimpleNamespace(
        viewer=viewer,
        main=main,
        metrics=metrics,
        session=main.session,
        wait_until_idle=wait_until_idle,
        click_button=click_button,
        select_choice=select_choice,
        canvas=canvas,
        press_key=press_key,
        get_canvas_position=get_canvas_position,
        run_clustering=lambda: click_button(main.cluster.run_button),
        wait_until=lambda condition: qtbot.waitUntil(
            lambda: bool(condition()), timeout=TIMEOUT_MS
        ),
    )
