"""The Qt-free model of a viewer's results, which both docks and scripts act on."""

import inspect
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from numpy.typing import ArrayLike
from psygnal import Signal

from ..core.aliases import PathLike
from ..core.errors import InputError
from ..core.grid import Plane
from ..core.raster import Source
from ..core.volume import Volume
from ..results.findings import Finding
from ..results.result import Result
from ..results.review import Probe, disagreement, probe, worst_slices
from . import planes
from .display import Display
from .editing import make_paintable_layer_data
from .map_data import Role
from .navigation import Layout, Navigation
from .review import CohortReview, FindingQuery, FindingReview
from .runs import Run, RunList

_LASSO_COLOR = "#ff2d95"
_DIFFERENCE_COLOR = "#ffffff"


class Session:
    """The runs of a viewer, with a method for every action of the docks.

    `show` returns the session, and ``Session.of(viewer)`` looks it up.

    Attributes
    ----------
    viewer
        The napari viewer.
    runs
        The selectable runs, oldest first, and the layers of the current one.
    navigation
        The layout, orientation and framing of the view.
    display
        The visible map, classes and channel.
    review
        The list of findings and the position in it.
    cohort_review
        The open cohort and its current subject.
    view_changed
        Emitted when `navigation` or `display` changes.

    Examples
    --------
    >>> session = mr.Session.of(viewer)
    >>> session.go_to_worst("rmse")
    >>> session.mark("flagged", "motion")
    >>> session.update(session.result.merge([1, 2]))
    >>> session.save("reviewed")
    """

    view_changed = Signal()
    _instances: ClassVar[weakref.WeakSet[Session]] = weakref.WeakSet()

    def __init__(self, viewer: ViewerModel) -> None:
        self.viewer = viewer
        self.runs = RunList(viewer)
        self.navigation = Navigation(viewer, self.runs)
        self.display = Display(viewer, self.runs)
        self.review = FindingReview(viewer, self.runs, self.navigation, self.display)
        self.cohort_review = CohortReview(
            viewer, self.runs, self.navigation, self.display
        )
        self.navigation.changed.connect(self.view_changed)
        self.display.changed.connect(self.view_changed)
        # napari holds bound methods weakly but lambdas strongly, so this connection
        # keeps the session alive for as long as its viewer.
        viewer.layers.events.inserted.connect(
            lambda event: self.runs.adopt_layer(event.value)
        )

    @classmethod
    def of(cls, viewer: ViewerModel) -> Session:
        """Return the session of `viewer`, creating it on first use."""
        # Docks receive a proxy, whose layers would fail comparisons by identity.
        viewer = inspect.unwrap(viewer)
        for session in cls._instances:
            if session.viewer is viewer:
                return session
        cls._instances.add(session := cls(viewer))
        return session

    # Runs

    @property
    def result(self) -> Result:
        """The current result, including uncommitted paint."""
        return self.runs.result

    @property
    def volume(self) -> Volume:
        """The volume of the current result."""
        return self.runs.volume

    def show(
        self,
        result: Result,
        name: str | None = None,
        keep: bool = False,
        replace: bool = False,
    ) -> Run:
        """Add `result` as a new run and display it.

        Parameters
        ----------
        name
            The name of the run; by default its number, method and class count.
        keep
            Hide the existing map layers and create new ones, instead of reusing them.
        replace
            Replace the current run, unless it has edits or marks.
        """
        return self.runs.add(result, name, keep, replace)

    def select(self, run: Run | int) -> None:
        """Display `run`, given as an item of `runs` or as its index."""
        self.runs.select(self.runs[run] if isinstance(run, int) else run)

    def flip(self) -> None:
        """Switch to the previously displayed run."""
        self.runs.select(self.runs.get_previous())

    def differences(self, mask: Source | None = None) -> Labels:
        """Add a layer of the voxels where the current and previous runs disagree.

        Pass `mask` if those voxels have been computed already.
        """
        previous = self.runs.get_previous()
        if mask is None:
            mask = disagreement(self.result, previous.result)
        return self.runs.show_highlight(
            Role("differences"), mask, "runs disagree", _DIFFERENCE_COLOR
        )

    def save(self, folder: PathLike, **options: object) -> Path:
        """Save the current result with `Result.save`, and mark its run as saved."""
        return self.runs.save(folder, **options)

    def unsaved(self) -> list[str]:
        """Return one line of text for each run with unsaved edits or marks."""
        return self.runs.describe_unsaved()

    # Navigation

    def layout(self, name: Layout | None = None) -> Layout:
        """Set the panes beside the canvas, and return the current layout.

        Parameters
        ----------
        name
            ``"planes"`` for the two other planes through the crosshair,
            ``"channels"`` for the other channels, or ``"single"`` for no panes.
            None leaves the layout unchanged.
        """
        if name is not None:
            self.navigation.layout = name
        return self.navigation.layout

    def view(self, plane: Plane | Literal["3d"]) -> None:
        """Show "axial", "coronal" or "sagittal" slices, or render in "3d"."""
        if plane == "3d":
            # Disable contours first: napari warns that it cannot render them in 3D.
            self.display.set_contours(False)
            self.viewer.dims.ndisplay = 3
        else:
            planes.set_plane(self.viewer, plane)
        self.navigation.fit_to_mask()

    @property
    def radiological(self) -> bool:
        """Whether the patient's right is on the left of the screen."""
        return self.navigation.radiological

    @radiological.setter
    def radiological(self, value: bool) -> None:
        self.navigation.radiological = value

    @property
    def slice(self) -> tuple[int, int | None]:
        """The slice axis and the displayed index; None in 3D or outside the volume."""
        if self.runs.current is None:
            return 0, None
        return planes.get_viewed_slice(self.viewer, self.volume)

    @property
    def crosshair(self) -> tuple[int, ...] | None:
        """The (z, y, x) voxel where the planes intersect; None outside the volume."""
        return planes.get_voxel_at(self.viewer, self.volume, self.viewer.dims.point)

    def center_on(self, voxel: Sequence[int]) -> None:
        """Move the crosshair to a (z, y, x) `voxel`, panning if it is out of view."""
        self.navigation.center_on(voxel)

    def go_to(self, index: int) -> None:
        """Display slice `index` along the current slice axis."""
        planes.go_to_slice(self.viewer, self.volume, index)

    def go_to_worst(self, index: str = "rmse", rank: int = 0) -> int:
        """Display the worst slice by the metric `index`, and return its number.

        `rank` 1 selects the second worst slice, and so on.
        """
        ranked_slices = worst_slices(self.result, index, self.slice[0])
        slice_index = ranked_slices[rank % len(ranked_slices)]
        self.go_to(slice_index)
        return slice_index

    def probe(self, position: Sequence[float] | None = None) -> Probe | None:
        """Read the voxel at a world `position`, by default that of the cursor."""
        position = self.viewer.cursor.position if position is None else position
        voxel = planes.get_voxel_at(self.viewer, self.volume, position)
        return None if voxel is None else probe(self.result, voxel)

    # Display

    def layer(self, map: str = "labels", item: int | str | None = None) -> Layer:
        """Return the layer of `map`, adding it if it does not exist.

        `item` is a class label for "membership", "typicalities" and "fractions",
        and a channel name for "bias_field", "corrected", "checkerboard" and
        "unaligned".
        """
        return self.display.get_or_add_layer(Role(map, item))

    def only(self, map: str | None, item: int | str | None = None) -> None:
        """Show `map` and hide the other maps; None shows only the source images."""
        self.display.show_only(None if map is None else Role(map, item))

    def show_classes(self, labels: Iterable[int] | None) -> None:
        """Show only the classes in `labels`.

        None shows all classes in 2D. In 3D it shows the lesions if there are any,
        and otherwise the classes that do not enclose the others.
        """
        self.display.show_classes(labels)

    def isolate(self, label: int | None) -> None:
        """Show only the class `label`; None shows all classes again."""
        self.display.show_classes(None if label is None else [label])

    @property
    def outline(self) -> bool:
        """Whether classes are drawn as contours instead of filled."""
        return self.display.outline

    @outline.setter
    def outline(self, value: bool) -> None:
        self.display.outline = value

    @property
    def channel(self) -> str | None:
        """The name of the channel visible under the maps, or None."""
        return self.display.channel

    @channel.setter
    def channel(self, name: str) -> None:
        self.display.channel = name

    # Edits

    def update(self, result: Result) -> None:
        """Replace the current result with `result`, an edited version of it."""
        self.runs.update(result)

    def undo(self) -> None:
        """Undo the last edit."""
        if not self.runs.can_undo:
            raise InputError("There is no step to undo.")
        self.update(self.result.undo())

    def redo(self) -> None:
        """Redo the last undone edit."""
        self.update(self.result.redo())

    def edit(self, labels: np.ndarray | None = None) -> Labels:
        """Add a paintable copy of the labels, in which each stroke becomes an edit.

        Pass `labels` if the result's label array has been computed already.
        """
        return self.runs.start_editing(labels)

    def sketch(self, volume: Volume, name: str = "strokes") -> Labels:
        """Add an empty Labels layer on `volume`, for painting strokes or a region."""
        data, settings, _ = make_paintable_layer_data(
            None, volume, np.zeros(volume.shape, np.uint8), name
        )
        layer = self.viewer.add_labels(data, **settings)
        layer.mode, layer.brush_size = "paint", 3
        return layer

    def paint(self, voxels: ArrayLike, label: int) -> None:
        """Assign the (z, y, x) `voxels` to the class `label`, as one edit."""
        self.update(self.result.paint(voxels, label))

    def erase(self, voxels: ArrayLike) -> None:
        """Restore the labels that `voxels` have without lesions and paint."""
        self.update(self.runs.apply_eraser(self.result, voxels))

    def grow(
        self, voxel: Sequence[int], label: int | None = None, tolerance: float = 1.0
    ) -> None:
        """Grow a region from the seed `voxel` into `label`, by default a new class."""
        self.update(self.result.grow(voxel, label, tolerance))

    def remove_component(self, voxel: Sequence[int]) -> None:
        """Erase the lesion or connected component that contains `voxel`."""
        self.update(self.result.remove_component(voxel))

    def drop_islands(
        self, labels: Sequence[int] | None = None, ml: float = 0.1
    ) -> None:
        """Merge components of `labels` smaller than `ml` into the surrounding class."""
        self.update(self.result.drop_islands(labels, ml))

    def preview_lasso(
        self, channels: Sequence[str], polygon: ArrayLike | None
    ) -> Labels | None:
        """Add a layer of the voxels that `lasso` would select.

        ``polygon=None`` removes the layer.
        """
        if polygon is None:
            self.runs.remove_highlight()
            return None
        mask = self.result.in_lasso(channels, polygon)
        return self.runs.show_highlight(
            Role("lasso"), mask, "in the lasso", _LASSO_COLOR
        )

    def lasso(
        self,
        channels: Sequence[str],
        polygon: ArrayLike,
        label: int | None = None,
        name: str | None = None,
    ) -> None:
        """Assign to `label` the voxels whose two `channels` lie inside `polygon`."""
        self.update(self.result.lasso(channels, polygon, label, name))

    # Review

    def mark(self, status: str | None, note: str = "") -> None:
        """Mark the displayed slice "accepted" or "flagged"; None clears its mark."""
        axis, index = self.slice
        if index is None:
            raise InputError("No slice of the result is on screen.")
        self.update(self.result.mark(index, status, note, axis))

    def findings(
        self, of: FindingQuery | None = None, precomputed: list[Finding] | None = None
    ) -> list[Finding]:
        """List the findings to step through.

        Parameters
        ----------
        of
            "lesions", "anomalies", or the labels whose connected components to list.
            By default the kind listed last; initially lesions, if there are any.
        precomputed
            The findings, if they have been computed already.

        Examples
        --------
        >>> first = session.findings("anomalies")[0]
        >>> session.visit(first)
        """
        return self.review.list_findings(of, precomputed)

    def visit(self, finding: Finding | int) -> None:
        """Center all planes on `finding`, an item of `findings` or its index."""
        self.review.go_to_finding(finding)

    def next_finding(self, step: int = 1) -> Finding:
        """Visit and return the next finding; ``step=-1`` gives the previous one."""
        return self.review.go_to_next(step)

    def judge(self, verdict: str | None, note: str = "") -> None:
        """Mark the visited finding "accepted" or "rejected", which erases a lesion."""
        voxel = self.review.get_current().voxel
        self.update(self.result.judge(voxel, verdict, self.review.kind, note))
        self.review.record_verdict(voxel, verdict, note)

    def open_cohort(self, folder: PathLike) -> None:
        """Open the batch output `folder` at its least reliable unreviewed subject.

        Examples
        --------
        >>> session.open_cohort("cohort")
        >>> session.judge_subject("accepted")
        >>> session.next_subject()
        """
        self.cohort_review.open_cohort(folder)

    def go_to_subject(self, name: str) -> None:
        """Save the edits of the current subject, and open the subject `name`."""
        self.cohort_review.run_transition(name)

    def next_subject(self, step: int = 1) -> None:
        """Save the current subject and open the next; ``step=-1`` opens the previous.

        At either end of the list, only save.
        """
        self.cohort_review.run_transition(self.cohort_review.get_adjacent_subject(step))

    def judge_subject(self, verdict: str, note: str | None = None) -> None:
        """Save the current subject as "accepted" or "rejected"; "" clears that."""
        self.cohort_review.run_transition(None, verdict, note)
