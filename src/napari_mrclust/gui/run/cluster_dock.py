"""The main dock: a tab for each task, and the result below."""

import numpy as np
from napari import Viewer
from napari.utils.colormaps import label_colormap
from qtpy.QtCore import QSize
from qtpy.QtWidgets import QTabWidget

from ...algorithms.fcm import FuzzyCMeans
from ...brain.class_scheme import get_class_scheme
from ...edits.base import get_lesion_labels
from ...viewer.runs import Run
from ...workflows.cluster import cluster
from ..controls import create_scroll_area, get_native_widget
from ..dock import Dock
from ..review.cohort_bar import CohortBar
from ..review.metrics_dock import MetricsDock
from ..review.review_tab import ReviewTab
from .activity import Activity, precompile_kernels
from .cluster_tab import ClusterTab
from .compare_tab import CompareTab
from .inputs import Inputs
from .refine_tab import RefineTab
from .result_panel import ResultPanel
from .similar_tab import SimilarTab
from .tissues_tab import TissuesTab

_TAB_NAMES = ("cluster", "tissues", "review", "refine", "compare", "similar")
_RESULT_TAB_NAMES = ("review", "refine")
"""Tabs that operate on the current result instead of the inputs."""


class ClusterDock(Dock):
    """Plugins > MR Clustering > Cluster."""

    title, area = "Cluster", "right"

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        context = self.context
        self._last_run: Run | None = None
        self.activity = activity = Activity(context)
        self.inputs = inputs = Inputs(context)
        self.cluster = ClusterTab(context, inputs, activity)
        self.tissues = TissuesTab(context, inputs, activity)
        self.review = ReviewTab(context, activity)
        self.refine = RefineTab(context, inputs, activity)
        self.compare = CompareTab(context, inputs, activity, self.cluster)
        self.similar = SimilarTab(context, inputs, activity)
        self.result = ResultPanel(context, activity)
        self.cohort = CohortBar(context, activity)
        self.tabs = QTabWidget()
        self.tabs.setUsesScrollButtons(False)
        self.tabs.setStyleSheet(
            "QTabBar::tab { padding: 3px 1px; margin: 0; min-width: 0 }"
        )
        for name in _TAB_NAMES:
            self.tabs.addTab(
                create_scroll_area(getattr(self, name).native), name.capitalize()
            )
        for panel in (self.cohort, self.tabs, activity, self.result):
            self.main_layout.addWidget(
                get_native_widget(panel), stretch=int(panel is self.tabs)
            )
        self.tabs.currentChanged.connect(lambda _: self._on_tab_changed())
        self._on_tab_changed()
        self._open_metrics_timer = context.create_timer(
            30, lambda: MetricsDock.open_in(context.viewer)
        )
        # Build the Metrics dock now, so that it does not delay the first run.
        self._open_metrics_timer.start()
        context.connect_signal(self.session.runs.changed, self._on_run_changed)
        self._on_run_changed()
        context.connect_signal(
            self.session.navigation.layout_changed, self.refit_canvas
        )
        context.create_task().start(_load_kernels, lambda _: None, "Loading")

    def sizeHint(self) -> QSize:
        return QSize(max(340, self.minimumSizeHint().width()), 640)

    def open_tab(self, name: str) -> None:
        self.tabs.setCurrentIndex(_TAB_NAMES.index(name))

    def _on_tab_changed(self) -> None:
        """Move the inputs panel to the top of the current tab, if that uses it."""
        name = _TAB_NAMES[self.tabs.currentIndex()]
        if name not in _RESULT_TAB_NAMES:
            getattr(self, name).native.layout().insertWidget(0, self.inputs.native)
        mask_description = "the brain" if name == "tissues" else "leave out air"
        self.inputs.mask.rename_first_entry(f"Automatic: {mask_description}")
        self.review.set_active(name == "review")

    def _on_run_changed(self) -> None:
        """Show the result tabs, and load a newly selected run's settings."""
        run = self.session.runs.current
        for name in _RESULT_TAB_NAMES:
            self.tabs.setTabVisible(_TAB_NAMES.index(name), run is not None)
        if run is not None and run is not self._last_run:
            if self._last_run is None:
                self._open_metrics_timer.start()
                if self.session.cohort_review.cohort is not None:
                    self.open_tab("review")
            self._last_run = run
            self.cluster.load_settings(run.result)
            was_loaded = (
                run.saved is run.result
                and _TAB_NAMES[self.tabs.currentIndex()] == "cluster"
            )
            if was_loaded and get_class_scheme(run.result.model).has_fixed_labels:
                self.open_tab("review" if get_lesion_labels(run.result) else "tissues")


def _load_kernels() -> None:
    """Cluster a small random volume, to load the kernels before the first run."""
    noise = np.random.default_rng(0).integers(1, 255, (2, 8, 32, 32), np.uint8)
    precompile_kernels(cluster(noise, FuzzyCMeans(n_init=1), mask="none"))
    cluster(noise, "kmeans").get_slice_columns()
    # Do not map labels with the colormap here: napari uses a parallel kernel for that,
    # and numba aborts the process if the GUI thread enters one concurrently.
    label_colormap()
