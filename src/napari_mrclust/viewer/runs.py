"""The runs of a viewer, and the layers that display the current run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from napari.utils.events import Event
from numpy.typing import ArrayLike
from psygnal import Signal

from ..brain.class_scheme import get_class_scheme
from ..core.aliases import PathLike
from ..core.errors import InputError
from ..core.raster import Source
from ..core.volume import Volume
from ..edits.base import EditCall, count_shared_steps
from ..engine.tiles import compute_array
from ..io.layer_images import METADATA_KEY
from ..model.step import Step
from ..results.result import Result
from .editing import LabelEditor, make_paintable_layer_data
from .layer_data import get_transform_settings, make_layer_array
from .map_data import DEFAULT_ROLES, LABELS, SUBSEGMENTS, Role, make_labels_style
from .map_layers import MapLayers, make_read_only, show_exclusively
from .source_layers import (
    AlignedLayers,
    add_source_layers,
    bring_to_front,
    uncover_maps,
)
from .subject_matching import get_subject_suffix

_MAX_UNEDITED_RUNS = 12
"""Maximum number of runs without edits or marks; older ones are discarded."""
_MAX_DESCRIBED_EDITS = 5
"""Maximum number of distinct edits named in a run's summary of unsaved changes."""
_NOTHING_TO_ERASE = (
    "The eraser removes lesions and paint. To erase another class, show it alone."
)


@dataclass(eq=False)
class Run:
    """A named result in a viewer. Each edit replaces `result`."""

    title: str
    result: Result
    subject_suffix: str | None = None
    """Distinguishes the name from other subjects' runs; None for a custom title."""
    saved: Result | None = None
    """The result as it was last saved or loaded."""

    @property
    def name(self) -> str:
        """The text of the run's entry in the list of runs."""
        if self.subject_suffix is None:
            return self.title
        class_count = len(self.result.model.classes)
        return f"{self.title}, {class_count} classes{self.subject_suffix}"

    @property
    def has_edits(self) -> bool:
        """Whether the result has edits or marks, saved or not."""
        return bool(_describe_changes(self.result, None))

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether the edits or marks differ from those last saved."""
        return bool(_describe_changes(self.result, self.saved))


class RunList(Sequence[Run]):
    """The selectable runs, oldest first, of which one is displayed in the layers.

    Attributes
    ----------
    current, previous
        The displayed run and the one displayed before it. Both are None once every
        layer has been removed.
    map_layers
        The layers of the current run's maps.
    editor
        The paintable copy of the current labels, if there is one.
    is_redrawing
        True while map layers are being replaced, when the layer list is inconsistent.
    changed
        Emitted when the displayed result changes.
    stroke_rejected
        Emitted with the reason why a brush stroke had no effect.
    """

    changed = Signal()
    stroke_rejected = Signal(str)

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self._runs: list[Run] = []
        self.current: Run | None = None
        self.previous: Run | None = None
        self.editor: LabelEditor | None = None
        self.map_layers = MapLayers(viewer.layers)
        self.is_redrawing = False
        self._aligned_layers = AlignedLayers(viewer)
        self._run_numbers = count(1)
        self._highlight_layer: Labels | None = None
        self._defer_hidden = False
        viewer.layers.events.removed.connect(self._on_layer_removed)
        for layer in viewer.layers:
            self.adopt_layer(layer)

    def __getitem__(self, index: Any) -> Any:
        return self._runs[index]

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        return f"RunList({[run.name for run in self._runs]})"

    @property
    def result(self) -> Result:
        """The current result, including uncommitted paint."""
        result = self._get_current().result
        return result if self.editor is None else self.editor.apply_pending(result)

    @property
    def volume(self) -> Volume:
        """The volume of the current result."""
        return self._get_current().result.volume

    @property
    def can_undo(self) -> bool:
        """Whether there is a step to undo; lesion detection does not count."""
        result = self.result
        if get_class_scheme(result.model).can_undo_model_steps:
            return bool(result.model.steps)
        return bool(_get_user_steps(result))

    def get_previous(self) -> Run:
        """Return the previously displayed run; raise `InputError` if there is none."""
        if self.previous is None or self.previous not in self._runs:
            raise InputError("There is only one run so far.")
        return self.previous

    def add(
        self,
        result: Result,
        name: str | None = None,
        keep: bool = False,
        replace: bool = False,
    ) -> Run:
        """Add `result` as a new run and display it; see `Session.show`."""
        self._stop_editing()
        old_run, map_layers = self.current, self.map_layers
        if keep and old_run is not None:
            map_layers.release_layers(old_run.name)
        if result.has_sources:
            add_source_layers(self._viewer, result.volume)
        suffix = get_subject_suffix(
            result.volume, [run.result.volume for run in self._runs]
        )
        if replace and old_run is not None and not old_run.has_edits:
            self._runs.remove(old_run)
            self.current = self.previous
        title = name or f"{next(self._run_numbers)}. {result.title}"
        run = Run(title, result, None if name else suffix)
        self._runs.append(run)
        for expired in [r for r in self._runs if not r.has_edits][:-_MAX_UNEDITED_RUNS]:
            self._runs.remove(expired)
        self.remove_highlight()
        self._activate_run(run, DEFAULT_ROLES)
        layers = map_layers.get_layers()
        uncover_maps(self._viewer, result.history.verb.mask, layers, hide=not replace)
        top_role = map_layers.get_top_role()
        if top_role is None or not (replace or top_role == SUBSEGMENTS):
            labels_layer = map_layers[LABELS]
            show_exclusively(labels_layer, layers[layers.index(labels_layer) :])
        return run

    def discard(self, run: Run | None) -> None:
        """Remove `run` from the list if it is there, and forget `previous`."""
        self.previous = None
        if run in self._runs:
            self._runs.remove(run)

    def select(self, run: Run) -> None:
        """Make `run` the current run and display it."""
        if run is self.current:
            return
        self._stop_editing()
        if run is not self.previous:
            self.remove_highlight()
        if run.result.has_sources:
            add_source_layers(self._viewer, run.result.volume)
        self._activate_run(run, () if self.map_layers.get_roles() else DEFAULT_ROLES)

    def update(self, result: Result) -> None:
        """Commit pending paint, then replace the current result with `result`."""
        self.commit_edits()
        self._replace_result(result)

    def save(self, output_directory: PathLike, **options: Any) -> Path:
        """Save the current result, and record it as its run's saved state."""
        self.commit_edits()
        result, run = self.result, self._get_current()
        path = result.save(output_directory, **options)
        run.saved = result
        return path

    def describe_unsaved(self) -> list[str]:
        """Return one line of text for each run with unsaved edits or marks."""
        lines = []
        for run in self._runs:
            result = self.result if run is self.current else run.result
            if changes := _describe_changes(result, run.saved):
                lines.append(f"{run.name}: {changes}")
        return lines

    @contextmanager
    def defer_hidden_layers(self) -> Iterator[None]:
        """Postpone redrawing hidden layers until they are shown or `draw_deferred`."""
        self._defer_hidden = True
        try:
            yield
        finally:
            self._defer_hidden = False

    def adopt_layer(self, layer: Layer) -> None:
        """Register `layer`, and its run, if the reader made it from a saved result."""
        metadata = layer.metadata.get(METADATA_KEY, {})
        if (name := metadata.pop("opened", None)) is None:
            return
        result = metadata["result"]
        if self.current is None or self.current.result is not result:
            self._stop_editing()
            self.map_layers.release_layers(self.current.name if self.current else "")
            self.previous, self.current = self.current, Run(name, result, saved=result)
            self._runs.append(self.current)
        self.map_layers.register_layer(layer)
        if metadata["role"] == LABELS:
            self._aligned_layers.update_for_volume(result.volume)
        self.changed.emit()

    def start_editing(self, labels: np.ndarray | None = None) -> Labels:
        """Return the paintable layer, creating it from `labels` or from the result."""
        if self.editor is None:
            result = self.result
            labels = (
                compute_array(result.raster("labels")) if labels is None else labels
            )
            data, settings, _ = make_paintable_layer_data(
                result, result.volume, np.array(labels), "labels (edited)"
            )
            self.editor = LabelEditor(self._viewer.add_labels(data, **settings), result)
            self.editor.layer.events.paint.connect(self._on_stroke)
            for layer in self.map_layers.get_layers():
                layer.visible = False
            self.changed.emit()
        return self.editor.layer

    def commit_edits(self) -> None:
        """Turn uncommitted paint into a step of the run, and redraw its maps."""
        if self.editor and self.current is not None and self.editor.has_pending_paint:
            try:
                result = self.result
            finally:
                self.editor.discard_pending()
            self._replace_result(result)

    def apply_eraser(self, result: Result, voxels: ArrayLike) -> Result:
        """Return `result` with `voxels` erased; only the isolated class, if any."""
        labels = result.model.labels.tolist()
        visible = [x for x in labels if x not in self.map_layers.hidden_classes]
        return result.erase(
            voxels, visible if len(visible) == 1 < len(labels) else None
        )

    def show_highlight(self, role: Role, mask: Source, name: str, color: str) -> Labels:
        """Display `mask` as the top layer, until the labels change.

        There is one highlight at most. `name` and `color` apply to its label 1.
        """
        layer, volume = self._highlight_layer, self.volume
        data = make_layer_array(volume, [mask])
        is_listed = layer is not None and layer in self._viewer.layers
        if (
            layer is not None
            and is_listed
            and layer.metadata[METADATA_KEY]["role"] == role
        ):
            layer.data = data
            return layer
        self.remove_highlight()
        self._highlight_layer = layer = self._viewer.add_labels(
            data,
            name=role.map,
            opacity=1.0,
            cache=False,
            metadata={METADATA_KEY: {"grid": volume.grid, "role": role}},
            **make_labels_style([(1, name, color)]),
            **get_transform_settings(volume),
        )
        make_read_only(layer)
        return layer

    def remove_highlight(self) -> None:
        """Remove the layer that `show_highlight` added, if there is one."""
        layer, self._highlight_layer = self._highlight_layer, None
        if layer is not None and layer in self._viewer.layers:
            self._viewer.layers.remove(layer)

    def _get_current(self) -> Run:
        if self.current is None:
            raise InputError("There is no result yet; run a method first.")
        return self.current

    def _replace_result(self, result: Result) -> None:
        run = self._get_current()
        old_result = run.result
        if self.editor is not None:
            if self.editor.try_update(old_result, result):
                self.editor.layer.refresh(extent=False)
            else:
                self._stop_editing()
        if old_result.labels_digest != result.labels_digest:
            self.remove_highlight()
        run.result = result
        self._redraw(
            () if old_result.thresholds == result.thresholds else (SUBSEGMENTS,)
        )
        if len(result.history.edits) > len(old_result.history.edits):
            region = getattr(result.history.edits[-1], "region", None)
            uncover_maps(self._viewer, region, [], hide=True)

    def _activate_run(self, run: Run, extra_layer_roles: tuple[Role, ...]) -> None:
        old_run = self.previous = self.current
        self.current = run
        self._redraw((*extra_layer_roles, SUBSEGMENTS))
        volume = run.result.volume
        old_volume = None if old_run is None else old_run.result.volume
        bring_to_front(self._viewer, volume, old_volume, self.map_layers.get_layers())
        self._aligned_layers.update_for_volume(volume)

    def _redraw(self, extra_layer_roles: tuple[Role, ...]) -> None:
        """Update the existing map layers, and add those of `extra_layer_roles`."""
        result, layers = self._get_current().result, self.map_layers
        draw = layers.draw_if_visible if self._defer_hidden else layers.draw_map
        self.is_redrawing = True
        try:
            for role in dict.fromkeys(
                [*layers.get_roles(), *layers.deferred, *extra_layer_roles]
            ):
                if role.is_available(result):
                    draw(result, role)
                else:
                    layers.remove(role)
        finally:
            self.is_redrawing = False
        self.changed.emit()

    def _stop_editing(self) -> None:
        """Commit pending paint and remove the paintable layer."""
        self.commit_edits()
        editor, self.editor = self.editor, None
        if editor is None:
            return
        if editor.layer in self._viewer.layers:
            self._viewer.layers.remove(editor.layer)
        if LABELS in self.map_layers:
            self.map_layers[LABELS].visible = True

    def _on_stroke(self) -> None:
        if self.editor is None or self.current is None:
            return
        layer, result = self.editor.layer, self.current.result
        voxels, labels = self.editor.get_pending_paint()
        self.editor.discard_pending()
        try:
            if labels.any() or (layer.selected_label == 0 and layer.mode != "erase"):
                result = result.paint(voxels, labels)
            elif len(voxels):
                result = self.apply_eraser(result, voxels)
                if result is self.current.result:
                    self.stroke_rejected.emit(_NOTHING_TO_ERASE)
        except InputError as error:
            self.stroke_rejected.emit(str(error))
        self._replace_result(result)

    def _on_layer_removed(self, event: Event) -> None:
        if self.editor is not None and event.value is self.editor.layer:
            self._stop_editing()
            self.changed.emit()
        # Replacing the only layer during a redraw also empties the list, briefly.
        if self.current is not None and not (self._viewer.layers or self.is_redrawing):
            self.current = self.previous = None
            self.changed.emit()


def _describe_changes(result: Result, saved: Result | None) -> str:
    """Summarize the user's edits and marks since `saved`, or all if it is None."""
    steps = _get_user_steps(result)
    saved_steps = _get_user_steps(saved) if saved else ()
    shared_count = count_shared_steps(steps, saved_steps)
    changed_marks = set(result.marks) ^ set(saved.marks if saved else ())
    counts = Counter(step.describe() for step in steps[shared_count:])
    items = [text + f" ({n} times)" * (n > 1) for text, n in counts.items()]
    if len(items) > _MAX_DESCRIBED_EDITS:
        items[_MAX_DESCRIBED_EDITS:] = [f"{len(items) - _MAX_DESCRIBED_EDITS} more"]
    if len(saved_steps) > shared_count:
        items.append(f"steps undone: {len(saved_steps) - shared_count}")
    if changed_marks:
        items.append(
            f"slices marked: {len({(m.axis, m.slice) for m in changed_marks})}"
        )
    return "; ".join(items)


def _get_user_steps(result: Result) -> tuple[Step, ...]:
    """Return the trailing model steps that come from edits, not from the workflow."""
    steps = result.model.steps
    edit_count = sum(isinstance(call, EditCall) for call in result.history.edits)
    return steps[len(steps) - edit_count :]
