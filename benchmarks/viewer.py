"""How the docks feel in a real viewer, at BrainWeb size and at ten times it.

It needs a display. Drawing is napari's work and is left out of "our share".
"""

import gc
import statistics
import time
from functools import partial

import napari
import numpy as np
import psutil
from harness import load_brainweb, parse_arguments, print_table, upsample_volume
from napari.layers import Layer
from qtpy.QtCore import QEventLoop, QTimer
from qtpy.QtWidgets import QApplication

from napari_mrclust.gui.background import BackgroundTask, is_any_task_running
from napari_mrclust.gui.review.panes_dock import PanesDock
from napari_mrclust.gui.show import open_dock
from napari_mrclust.viewer.layer_data import make_channel_layer_data


class ViewerDriver:
    def __init__(self, volume):
        self.viewer = napari.Viewer()
        self.viewer.window.resize(1366, 768)
        for layer in make_channel_layer_data(volume):
            self.viewer.add_layer(Layer.create(*layer))
        self.main = open_dock(self.viewer, "Cluster")
        self.metrics = open_dock(self.viewer, "Metrics")
        self.session = self.main.session
        self.blocking_seconds = []
        finish = BackgroundTask._deliver_response
        self.restore = partial(setattr, BackgroundTask, "_deliver_response", finish)
        BackgroundTask._deliver_response = lambda *args: self.time_call(
            partial(finish, *args)
        )
        maps, draw_deferred = (
            self.session.runs.map_layers,
            self.session.runs.map_layers.draw_deferred,
        )
        maps.draw_deferred = lambda *limits: self.time_call(
            partial(draw_deferred, *limits)
        )
        self.frames = []
        canvas = self.viewer.window._qt_viewer.canvas.native
        canvas.frameSwapped.connect(self.record_frame)
        self.wait_seconds(6)  # as a user would, choosing a method while kernels load

    def time_call(self, call):
        """Everything that a worker hands to the GUI thread passes through here."""
        start = time.perf_counter()
        call()
        self.blocking_seconds.append(time.perf_counter() - start)

    def record_frame(self):
        self.frames.append((time.perf_counter(), self.session.runs.current))

    def wait_until(self, condition):
        loop, timer = QEventLoop(), QTimer(interval=5)
        timer.timeout.connect(lambda: condition() and loop.quit())
        timer.start()
        loop.exec()
        timer.stop()

    def time_to_screen(self, action, stale=None):
        """Seconds from an act until a frame is on screen with no `stale` run in it."""
        self.frames.clear()
        start = time.perf_counter()
        action()
        self.wait_until(lambda: self.frames and self.frames[-1][1] is not stale)
        seconds = next(when for when, run in self.frames if run is not stale) - start
        self.frames.clear()
        return seconds

    def time_redraw(self):
        """The floor of a Run: seconds for napari to show labels that are in memory."""
        layer = self.session.layer("labels")
        lazy, ready = layer.data, np.asarray(layer.data)
        times = [
            self.time_to_screen(lambda: setattr(layer, "data", ready)) for _ in range(5)
        ]
        layer.data = lazy
        return statistics.median(times)

    def time_add_labels(self):
        """The floor of a first Run: seconds to add such a layer, and its hold."""
        layer = self.session.layer("labels")
        ready, transform = (
            np.asarray(layer.data),
            {k: getattr(layer, k) for k in ("scale", "translate", "units")},
        )
        add = partial(self.viewer.add_labels, ready, name="plain", **transform)
        seconds = self.time_to_screen(partial(self.time_call, add))
        self.viewer.layers.remove("plain")
        return seconds, self.blocking_seconds.pop()

    def wait_seconds(self, seconds):
        end = time.perf_counter() + seconds
        self.wait_until(lambda: time.perf_counter() > end)

    def time_run(self, method, scored=True):
        """Seconds from pressing Run until the labels are drawn, and until scored."""
        self.main.cluster.method.dropdown.value = method
        self.wait_seconds(0.1)
        click, start = self.main.cluster.run_button.native.click, time.perf_counter()
        render_seconds = self.time_to_screen(
            partial(self.time_call, click), self.session.runs.current
        )
        if not scored:
            return render_seconds, None
        self.wait_until(
            lambda: (
                self.metrics.scores
                and self.metrics.scores.result is self.session.runs.current.result
            )
        )
        scored = time.perf_counter() - start
        self.wait_until(lambda: not self.session.runs.map_layers.deferred)
        return render_seconds, scored

    def time_slices(self, axis, indices):
        """Milliseconds to compute each slice of the three layers."""
        layers = [
            self.session.layer(name) for name in ("labels", "quantized", "typicality")
        ]
        times = []
        for index in indices:
            start = time.perf_counter()
            for layer in layers:
                np.asarray(layer.data[(slice(None),) * axis + (index,)])
            times.append(1000 * (time.perf_counter() - start))
        return times

    def time_dock_updates(self, indices):
        """Milliseconds that the docks take to follow each slice and repaint."""
        times = []
        for index in indices:
            self.session.go_to(index)
            QApplication.processEvents()
            start = time.perf_counter()
            self.metrics._sync_with_slice()
            self.metrics.repaint()
            times.append(1000 * (time.perf_counter() - start))
        return times

    def wait_until_idle(self):
        self.wait_seconds(0.4)
        self.wait_until(lambda: not is_any_task_running())

    def time_crosshair_moves(self, voxels):
        """Milliseconds of ours for each: the canvas's slice, the panes and the docks.

        All three planes change. napari's own slicing and drawing are left out.
        """
        panes, layer, times = PanesDock.find_in(self.viewer), self.session.layer(), []
        for voxel in voxels:
            self.session.center_on(voxel)
            start = time.perf_counter()
            np.asarray(layer.data[voxel[0]])
            panes._on_view_moved()
            self.metrics._sync_with_slice()
            for pane in panes.panes:
                pane.grab()  # reads, colours and draws, without waiting for the screen
            times.append(1000 * (time.perf_counter() - start))
            QApplication.processEvents()
        return times

    def time_click(self, tool, voxel):
        """Milliseconds from a click with a tool until its result is in the layers."""
        self.main.review.tools.select_tool(tool)
        self.session.center_on(voxel)
        self.wait_until_idle()
        before, start = self.session.result, time.perf_counter()
        self.time_call(partial(self.session.navigation.voxel_clicked.emit, voxel))
        self.wait_until(lambda: not self.main.activity.task.is_running)
        assert self.session.result is not before, self.main.activity.status.text()
        return 1000 * (time.perf_counter() - start)


def measure_review(bench):
    """On fuzzy c-means with three classes, in the layout of three planes."""
    session, row = bench.session, {}
    bench.time_run("fcm")
    bench.main.open_tab("review")
    session.layout("planes")
    bench.wait_until_idle()
    center = np.array(session.volume.shape) // 2
    moves = bench.time_crosshair_moves(
        [tuple((center + i).tolist()) for i in range(-15, 15)]
    )
    row["our share of a crosshair move in three planes: ms"] = statistics.median(moves)
    bench.blocking_seconds.clear()
    # Seeds of every class, spread over the middle of the head.
    spread = np.random.default_rng(0).integers(-center // 3, center // 3, (7, 3))
    grown, removed, sizes = [], [], []
    for voxel in (tuple(v) for v in (center + spread).tolist()):
        bench.main.review.tools.label.value = -1
        grown.append(bench.time_click("Grow", voxel))
        sizes.append(session.result.classes["mL"].iloc[-1])
        removed.append(bench.time_click("Remove", voxel))
        for _ in range(2):
            bench.time_call(session.undo)
    row["the median region of those clicks: mL"] = statistics.median(sizes)
    for name, times in (("grows", grown), ("removes", removed)):
        row[f"a click that {name} a region: ms"] = statistics.median(times)
        row[f"the slowest that {name}: ms"] = max(times)
    row["longest hold in those clicks and their undoing: ms"] = 1000 * max(
        bench.blocking_seconds
    )
    bench.main.review.tools.select_tool("Paint")
    bench.wait_until_idle()
    bench.blocking_seconds.clear()
    for i in range(5):
        bench.time_call(partial(session.runs.editor.layer.paint, center + 8 * i, 4))
    row["longest hold at the end of a stroke: ms"] = 1000 * max(bench.blocking_seconds)
    bench.wait_until_idle()
    return row


def measure_viewer(volume):
    bench, row = ViewerDriver(volume), {}
    row["first Run, which adds the layers: ms"] = 1000 * bench.time_run("kmeans")[0]
    row["its longest hold of the GUI thread: ms"] = 1000 * max(bench.blocking_seconds)
    seconds, blocked_seconds = bench.time_add_labels()
    row["napari's own, to add one layer: ms"] = 1000 * seconds
    row["napari's own hold for that: ms"] = 1000 * blocked_seconds
    bench.blocking_seconds.clear()
    for method in ("kmeans", "fcm"):
        render_seconds, scored = np.median(
            [bench.time_run(method) for _ in range(5)], axis=0
        )
        row[f"Run to labels drawn, {method}: ms"] = 1000 * render_seconds
    row["napari's own, to show new labels: ms"] = 1000 * bench.time_redraw()
    row["Run to all metrics, fcm: ms"] = 1000 * scored
    center = np.array(volume.shape) // 2
    near = range(center[0] - 15, center[0] + 15)
    row["first coronal slice of three layers: ms"] = bench.time_slices(1, [center[1]])[
        0
    ]
    row["first sagittal slice of three layers: ms"] = bench.time_slices(2, [center[2]])[
        0
    ]
    compute = statistics.median(bench.time_slices(0, near))
    bench.metrics.tabs.setCurrentWidget(bench.metrics.slices.native)
    row["new axial slice of three layers: ms"] = compute
    row["our share of a step, with the docks: ms"] = compute + statistics.median(
        bench.time_dock_updates(near)
    )
    row["longest hold in later runs: ms"] = 1000 * max(bench.blocking_seconds)
    memory = []
    for count in (15, 50):  # the first fill the list of runs
        for remaining in reversed(range(count)):
            bench.time_run("kmeans", scored=remaining == 0)
        gc.collect()
        memory.append(psutil.Process().memory_info().rss / 1e6)
    row["growth over 50 more runs: MB"] = memory[1] - memory[0]
    row |= measure_review(bench)
    bench.restore()
    bench.viewer.close()
    return row


def main():
    volume = load_brainweb(parse_arguments(__doc__).data)[0]
    sizes = {
        "BrainWeb": measure_viewer(volume),
        "ten times it": measure_viewer(upsample_volume(volume)),
    }
    print_table(
        [
            {"": name, **{size: row[name] for size, row in sizes.items()}}
            for name in sizes["BrainWeb"]
        ]
    )


if __name__ == "__main__":
    main()
