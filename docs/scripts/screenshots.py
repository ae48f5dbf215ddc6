"""Take the screenshots of the README and the tutorial, in a real viewer.

Given the directory of real volumes as its argument, it also takes one of a real head.
"""

import sys
import time
from pathlib import Path

import napari
import numpy as np
from PIL import Image
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication

from napari_mrclust.gui.background import is_any_task_running
from napari_mrclust.gui.show import open_dock

IMAGES = Path(__file__).parents[1] / "images"


def wait_until_idle(idle_seconds=0.6):
    """Process events until the docks have been idle for `idle_seconds`."""
    deadline = time.monotonic() + idle_seconds
    while time.monotonic() < deadline:
        QApplication.processEvents()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        time.sleep(0.01)
        if session.runs.map_layers.deferred or is_any_task_running():
            deadline = time.monotonic() + idle_seconds


def save_screenshot(name):
    wait_until_idle()
    session.navigation.fit_to_mask()
    main.activity.show_status("")  # the elapsed time is not a benchmark
    viewer.cursor.position = [
        x - 15 * (axis in viewer.dims.displayed)
        for axis, x in enumerate(viewer.dims.point)
    ]
    wait_until_idle()
    screenshot = Image.fromarray(viewer.window.screenshot(flash=False)[..., :3])
    screenshot = screenshot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=4)
    screenshot.save(IMAGES / f"viewer-{name}.png", optimize=True)


viewer = napari.Viewer()
viewer.theme = "dark"
viewer.window.resize(1600, 960)
viewer.open_sample("napari-mrclust", "head")
main, metrics = open_dock(viewer, "Cluster"), open_dock(viewer, "Metrics")
session = main.session
main.cluster.more_options.expand()
viewer.dims.set_current_step(0, 78)

main.inputs.mask.value = "brain"
main.cluster.method.dropdown.value = "fcm"
main.cluster.start_run()
wait_until_idle()
metrics.classes.reference.value = viewer.layers["true labels"]
save_screenshot("run")

session.view("coronal")
session.outline = True
metrics.tabs.setCurrentWidget(metrics.slices.native)
metrics.slices.note.value = "ventricles"
metrics.slices.toggle_mark("flagged")
main.open_tab("refine")
save_screenshot("review")

session.outline = False
session.view("axial")
viewer.layers.clear()
viewer.open_sample("napari-mrclust", "tumour")
main.inputs.mask.value = "auto"
main.open_tab("tissues")
main.tissues.form["pathology"].value = True
main.tissues.start_run()
wait_until_idle()
session.center_on(session.findings("lesions")[0].voxel)
metrics.tabs.setCurrentWidget(metrics.features.native)
save_screenshot("tissues")

main.open_tab("review")
metrics.tabs.setCurrentWidget(metrics.slices.native)
session.layout("planes")
wait_until_idle()
session.visit(0)
main.review.tools.select_tool("Grow")
save_screenshot("findings")

if len(sys.argv) > 1:
    viewer.layers.clear()
    viewer.open(Path(sys.argv[1]) / "heads/aomic/t1.nii.gz", plugin="napari-mrclust")
    main.open_tab("tissues")
    main.tissues.form["pathology"].value = False
    main.tissues.start_run()
    wait_until_idle()
    session.layer().opacity = 0.55
    thalamus = session.result.structures.query("name == 'Thalamus'")["label"].iloc[0]
    inside = np.argwhere(np.asarray(session.result.structure_labels) == thalamus)
    session.center_on(inside.mean(axis=0).round())
    metrics.tabs.setCurrentWidget(metrics.classes.native)
    save_screenshot("planes")
viewer.close()
