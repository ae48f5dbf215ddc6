"""The session components that step through findings and through a cohort."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import dist
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image
from psygnal import Signal

from ..core.aliases import PathLike
from ..core.errors import InputError
from ..core.image_names import get_contrast
from ..core.matching import match_names
from ..core.volume import Volume
from ..edits.base import get_lesion_labels
from ..results.findings import Finding, list_findings
from ..results.report.slice_images import SliceRenderer
from ..results.result import Result
from ..workflows.cohort.review import Cohort
from .display import Display
from .layer_data import make_missing_layer_data
from .map_data import LABELS, Role
from .navigation import Navigation
from .runs import Run, RunList
from .source_layers import find_source_layers, get_channel_layers

type FindingQuery = str | int | Sequence[int]
"""``"lesions"``, ``"anomalies"``, or the labels whose connected components to list."""


class FindingReview:
    """The list of findings in the current run, and the position in it.

    Attributes
    ----------
    kind, findings
        The query and the result of the last `list_findings`.
    current
        The finding visited last, or None.
    changed
        Emitted when `findings` or `current` changes.
    """

    changed = Signal()

    def __init__(
        self,
        viewer: ViewerModel,
        runs: RunList,
        navigation: Navigation,
        display: Display,
    ) -> None:
        self._viewer, self._runs = viewer, runs
        self._navigation, self._display = navigation, display
        self.kind: Any = "anomalies"
        self.findings: list[Finding] = []
        self.current: Finding | None = None
        self._reviewed_run: Run | None = None
        runs.changed.connect(self._reset_if_stale)

    def list_findings(
        self, kind: FindingQuery | None = None, precomputed: list[Finding] | None = None
    ) -> list[Finding]:
        """Update and return `findings`; see `Session.findings`."""
        kind = self.kind if kind is None else kind
        if precomputed is None:
            precomputed = list_findings(self._runs.result, kind)
        previous = self.current if kind == self.kind else None
        self.kind, self.findings, self.current = kind, precomputed, None
        if previous is not None:  # an edit may have moved it: take the nearest
            self.current = min(
                self.findings, key=lambda f: dist(f.voxel, previous.voxel), default=None
            )
        self.changed.emit()
        return self.findings

    def go_to_finding(self, finding: Finding | int) -> None:
        """Center the view on `finding`, given as an item of `findings` or its index."""
        if isinstance(finding, int):
            finding = (self.findings or self.list_findings())[finding]
        is_first, self.current = self.current is None, finding
        self._navigation.center_on(finding.voxel)
        if is_first:
            self._show_map_for_kind()
        self.changed.emit()

    def go_to_next(self, step: int) -> Finding:
        """Visit and return the finding `step` rows after `current`, wrapping around."""
        rows = self.findings or self.list_findings()
        if not rows:
            raise InputError("There is no finding to go to.")
        if self.current is not None and self.current in rows:
            index = rows.index(self.current) + step
        else:
            index = min(step, 0)
        self.go_to_finding(finding := rows[index % len(rows)])
        return finding

    def get_current(self) -> Finding:
        """Return `current`; raise `InputError` if no finding has been visited."""
        if self.current is None:
            raise InputError("Choose a finding first.")
        return self.current

    def record_verdict(
        self, voxel: tuple[int, ...], verdict: str | None, note: str
    ) -> None:
        """Update the finding at `voxel` in `findings`, without recomputing the list."""
        for index, finding in enumerate(self.findings):
            if finding.voxel == voxel:
                self.findings[index] = replace(finding, verdict=verdict, note=note)
                if finding is self.current:
                    self.current = self.findings[index]
        self.changed.emit()

    def _show_map_for_kind(self) -> None:
        """Show only the map and classes of `kind`; lesions over FLAIR, if present."""
        display = self._display
        display.show_only(Role("anomaly") if self.kind == "anomalies" else LABELS)
        if self.kind == "lesions":
            display.show_classes(get_lesion_labels(self._runs.result))
            for name in get_channel_layers(self._viewer, self._runs.volume):
                if get_contrast(name) == "flair":
                    display.channel = name
        elif self.kind != "anomalies":
            display.show_classes(np.ravel(self.kind).tolist())

    def _reset_if_stale(self) -> None:
        """Clear `findings` if the run has changed or no longer offers `kind`."""
        run = self._runs.current
        has_lesions = run is not None and bool(get_lesion_labels(run.result))
        valid_kinds = {"anomalies", *(run.result.model.labels.tolist() if run else ())}
        if has_lesions:
            valid_kinds.add("lesions")
        is_same_run, self._reviewed_run = run is self._reviewed_run, run
        if not (is_same_run and valid_kinds.issuperset(np.ravel(self.kind).tolist())):
            self.kind = "lesions" if has_lesions else "anomalies"
            self.findings, self.current = [], None
            self.changed.emit()


@dataclass(frozen=True, eq=False)
class SubjectTransition:
    """The file operations of changing subject; callable on any thread.

    Attributes
    ----------
    subject, result
        The name of the current subject, and its result if that has unsaved changes.
    verdict, note
        To record for `subject`; None leaves the stored value unchanged.
    target_subject
        The name of the subject to load; None to stay on `subject`.
    """

    cohort: Cohort
    subject: str | None = None
    result: Result | None = None
    verdict: str | None = None
    note: str | None = None
    target_subject: str | None = None

    def __call__(self) -> Result | None:
        """Save the changes to `subject`, and return the result of `target_subject`."""
        cohort, name = self.cohort, self.subject
        if name is not None and self.result is not None:
            cohort.save(name, self.result)
        if any(map(cohort.is_stale, cohort.names if name is None else [name])):
            cohort.refresh()
        if name is not None and (self.verdict, self.note) != (None, None):
            cohort.judge(name, self.verdict, self.note)
        return None if self.target_subject is None else cohort.load(self.target_subject)


class CohortReview:
    """Displays a cohort's subjects one at a time, saving the edits of each on exit.

    Attributes
    ----------
    cohort, subject
        The open `Cohort`, and the name of the subject loaded last.
    changed
        Emitted when `cohort`, `subject` or a verdict changes.
    """

    changed = Signal()

    def __init__(
        self,
        viewer: ViewerModel,
        runs: RunList,
        navigation: Navigation,
        display: Display,
    ) -> None:
        self._viewer, self._runs = viewer, runs
        self._navigation, self._display = navigation, display
        self.cohort: Cohort | None = None
        self.subject: str | None = None
        self._subject_run: Run | None = None

    def open_cohort(self, directory: PathLike) -> None:
        """Open the batch output `directory` at its first subject without a verdict."""
        cohort = Cohort(directory)
        if not cohort.names:
            raise InputError(f"No subject in '{cohort.folder}' has a result yet.")
        if self.cohort is not None:
            self.run_transition()
        unreviewed = [name for name in cohort.names if not cohort[name].verdict]
        first_subject = (unreviewed or cohort.names)[0]
        transition = SubjectTransition(cohort, target_subject=first_subject)
        self.finish_transition(transition, transition())

    def get_adjacent_subject(self, step: int) -> str | None:
        """Return the subject `step` rows after the current one; None past the end."""
        names = self._get_cohort().names
        index = names.index(self.subject) + step
        return names[index] if 0 <= index < len(names) else None

    def run_transition(
        self,
        target_subject: str | None = None,
        verdict: str | None = None,
        note: str | None = None,
    ) -> None:
        """Plan, execute and finish a `SubjectTransition` on the calling thread."""
        transition = self.plan_transition(target_subject, verdict, note)
        self.finish_transition(transition, transition())

    def plan_transition(
        self,
        target_subject: str | None = None,
        verdict: str | None = None,
        note: str | None = None,
    ) -> SubjectTransition:
        """Return a transition to call on any thread and pass to `finish_transition`."""
        cohort, run = self._get_cohort(), self._subject_run
        assert run is not None
        if verdict is not None and run is not self._runs.current:
            raise InputError(
                f"A verdict applies to the batch's result; show '{run.name}' first."
            )
        self._runs.commit_edits()
        unsaved_result = run.result if run.has_unsaved_changes else None
        return SubjectTransition(
            cohort, self.subject, unsaved_result, verdict, note, target_subject
        )

    def finish_transition(
        self, transition: SubjectTransition, loaded_result: Result | None
    ) -> None:
        """Replace the current subject with `loaded_result`, the transition's output."""
        self._runs.commit_edits()
        run = self._subject_run
        if run is not None and transition.result is not None:
            run.saved = transition.result
        try:
            if loaded_result is not None:
                if run is not None and run.has_unsaved_changes:
                    raise InputError(
                        f"'{run.name}' was edited meanwhile, so it remains open."
                    )
                self._replace_subject(transition, loaded_result)
        finally:
            self.changed.emit()

    def _get_cohort(self) -> Cohort:
        if self.cohort is None:
            raise InputError("No cohort is open; open a batch output directory first.")
        return self.cohort

    def _replace_subject(self, transition: SubjectTransition, result: Result) -> None:
        runs, navigation, old_run = self._runs, self._navigation, self._subject_run
        old_channel = self._display.channel if runs.current else None
        if old_run is not None:
            _reuse_channel_layers(self._viewer, old_run.result.volume, result)
        self.cohort, self.subject = transition.cohort, transition.target_subject
        navigation.invalidate_mask_bounds()
        self._subject_run = run = runs.add(result, self.subject)
        run.saved = result
        runs.discard(old_run)
        layers, pictures = (
            get_channel_layers(self._viewer, result.volume),
            SliceRenderer(result),
        )
        for name in filter(None, (old_channel, pictures.background_channel)):
            with suppress(InputError):
                (self._display.channel,) = match_names(list(layers), [name])
                break
        navigation.center_on(
            [int(np.argmax(counts)) for counts in pictures.selector.focus_profiles]
        )
        navigation.fit_to_mask()
        runs.changed.emit()


def _reuse_channel_layers(
    viewer: ViewerModel, old_volume: Volume, result: Result
) -> None:
    """Load the channels of `result` into the layers of `old_volume`.

    Layers that cannot be reused are removed. Replacing a layer's data is much
    faster than removing the layer and adding another.
    """
    new_layer_data = (
        make_missing_layer_data(result.volume, []) if result.has_sources else []
    )
    old_layers = find_source_layers(viewer, old_volume.unaligned)
    for layer in old_layers:  # free the names, which napari keeps unique
        layer.name = f"{layer.name} (leaving)"
    for layer, layer_data in zip_longest(old_layers, new_layer_data[: len(old_layers)]):
        data, settings, layer_type = layer_data or ([], {}, None)
        is_reusable = (
            layer_type == "image"
            and isinstance(layer, Image)
            and not (layer.multiscale or layer.source.path or isinstance(data, list))
            and layer.ndim == np.ndim(data)
            and old_volume.grid.in_scanner_space == result.volume.grid.in_scanner_space
            and not (old_volume.color or result.volume.color)
        )
        if not is_reusable:
            viewer.layers.remove(layer)
            continue
        layer.metadata, layer.name = settings["metadata"], settings["name"]
        layer.data = data
        for key in ("scale", "translate"):
            if not np.array_equal(getattr(layer, key), settings[key]):
                setattr(layer, key, settings[key])
        limits = settings["contrast_limits"]
        layer.contrast_limits_range = layer.contrast_limits = limits
