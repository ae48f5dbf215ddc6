"""The progress bar, Cancel and the status line of the main dock."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from magicgui import widgets
from napari.utils.notifications import show_info
from napari.utils.theme import get_theme

from ...core.errors import InputError
from ...core.raster import read_region
from ...results.result import Result
from ...viewer.runs import Run
from ...workflows.tissues import DISCLAIMER
from ..controls import (
    create_button,
    create_column,
    create_label,
    create_row,
    create_scroll_area,
)
from ..dock import DockContext

SOURCES_MISSING_MESSAGE = (
    "This result's source images are missing or have changed, so it has only its "
    "saved maps and tables."
)
_DEFERRED_DRAW_DELAY_MS = 60
"""Delay, in ms, between drawing the visible layers and updating the hidden ones."""
_CHARACTERS_PER_LINE = 45
"""Approximate width of the message area, in characters."""
_MAX_MESSAGE_LINES = 9
"""Maximum height of the message area, in lines; further text scrolls."""


class _PendingEdit(NamedTuple):
    run: Run | None
    apply_edit: Callable[[Result], Result]
    on_applied: Callable[[], object]
    title: str


class Activity:
    """Runs one task at a time and shows its progress; a new task cancels the last."""

    def __init__(self, context: DockContext) -> None:
        self._context = context
        self._required_layers: list[object] = []
        self._described_run: Run | None = None
        self.elapsed_seconds = 0.0
        self.progress_bar = widgets.ProgressBar()
        self.cancel_button = create_button("Cancel", "Stop the work.", self.cancel)
        self.status, self.concerns, self.notes = (
            create_label(),
            create_label(),
            create_label(),
        )
        self._pending_edits: deque[_PendingEdit] = deque()
        self._pending_actions: deque[Callable[[], None]] = deque()
        self._messages = create_scroll_area(
            create_column(self.status, self.concerns, self.notes, None)
        )
        self._messages.widget().layout().setContentsMargins(0, 0, 0, 0)  # type: ignore[union-attr]
        self._messages.widget().layout().setSpacing(0)  # type: ignore[union-attr]
        self._progress_row = create_row(self.progress_bar, self.cancel_button)
        self._progress_row.hide()
        self.native = create_column(self._progress_row, self._messages)
        self.task = context.create_task(on_busy=self._on_busy_changed)
        # Show progress only for slow tasks: each widget change makes Qt recompose the
        # whole window, which delays the task.
        self._progress_timer = context.create_timer(
            150, self._show_progress, repeat=True
        )
        self._deferred_draw_timer = context.create_timer(
            _DEFERRED_DRAW_DELAY_MS, self._draw_deferred
        )
        context.show_error = self.show_error
        context.connect_event(
            context.viewer.layers.events.removed, self._on_layer_removed
        )
        context.connect_signal(context.session.runs.changed, self._on_run_changed)
        self._on_run_changed()
        self.show_status("")

    def start_task[T](
        self,
        title: str,
        function: Callable[[], T],
        on_done: Callable[[T], object],
        required_layers: Iterable[object] = (),
    ) -> None:
        """Run `function` in a thread; removing one of `required_layers` cancels it."""
        self._check_not_writing()
        if self._pending_edits:
            self.run_after_edits(
                lambda: self.start_task(title, function, on_done, required_layers)
            )
            return
        start_time = time.perf_counter()

        def on_finished(output: T) -> None:
            self.elapsed_seconds = time.perf_counter() - start_time
            self.update_visible_first(lambda: on_done(output))

        self.task.start(function, on_finished, title)
        self._required_layers = list(required_layers)

    def queue_edit(
        self,
        apply_edit: Callable[[Result], Result],
        on_applied: Callable[[], object] = lambda: None,
        title: str = "Editing",
    ) -> None:
        """Apply `apply_edit` to the current result in a thread, after earlier edits."""
        self._check_not_writing()
        session = self._context.session
        session.runs.commit_edits()
        run = session.runs.current
        self._pending_edits.append(_PendingEdit(run, apply_edit, on_applied, title))
        if len(self._pending_edits) == 1:
            self._start_next_edit()

    def run_after_edits(self, action: Callable[[], object]) -> None:
        """Call `action` now, or when the pending edits have been applied."""
        if self._pending_edits:
            self._pending_actions.append(self._context.catch_input_errors(action))
        else:
            action()

    def _start_next_edit(self) -> None:
        session = self._context.session
        while (
            self._pending_edits
            and self._pending_edits[0].run is not session.runs.current
        ):
            self._pending_edits.popleft()
        if not self._pending_edits:
            while self._pending_actions and not self._pending_edits:
                self._pending_actions.popleft()()
            return
        run, apply_edit, on_applied, title = self._pending_edits[0]
        base_result = session.result

        def try_edit() -> Result | Exception:
            try:
                return apply_edit(base_result)
            except Exception as error:
                return error

        def on_finished(output: Result | Exception) -> None:
            try:
                # If a stroke or an undo changed the result meanwhile, the edit stays
                # queued and is applied to the new result.
                if session.runs.current is run and session.result is base_result:
                    self._pending_edits.popleft()
                    if isinstance(output, Exception):
                        raise output
                    self.update_visible_first(lambda: session.update(output))
                    on_applied()
            finally:
                self._start_next_edit()

        self.task.start(try_edit, on_finished, title)

    def write_files(
        self,
        function: Callable[[], object],
        on_done: Callable[[], object] = lambda: None,
    ) -> None:
        """Run `function`, which writes files and returns their path, in the background.

        Only the Cancel button stops it.
        """
        self._check_not_writing()
        if self._pending_edits:
            raise InputError("An edit is still being made; try again in a moment.")

        def on_finished(path: object) -> None:
            on_done()
            if path is not None:
                (show_info if self._context.is_closed else self.show_status)(
                    f"Saved {path}"
                )

        self.task.start(function, on_finished, "Saving", is_writing=True)
        self._required_layers = []

    def _check_not_writing(self) -> None:
        if self.task.is_writing:
            raise InputError("Wait for the files to be written, or press Cancel.")

    def update_visible_first(self, action: Callable[[], object]) -> None:
        """Call `action`, and update hidden layers only after the next draw."""
        try:
            with self._context.session.runs.defer_hidden_layers():
                action()
        finally:
            self._deferred_draw_timer.start()

    def cancel(self) -> None:
        if self.task.is_running:
            self.task.cancel()
            self._pending_edits.clear()
            self._pending_actions.clear()
            self.show_status("Cancelled.")

    def show_status(self, message: str, color: str | None = None) -> None:
        style = f"color: {color}" if color else ""
        if style != self.status.styleSheet():
            self.status.setStyleSheet(style)
        self.status.setText(message)
        self.status.setVisible(bool(message))
        self._messages.ensureVisible(0, 0)

    def show_error(self, message: str) -> None:
        is_dark_theme = get_theme(self._context.viewer.theme).type == "dark"
        self.show_status(message, "#ff8a80" if is_dark_theme else "#b00020")

    def _draw_deferred(self) -> None:
        """Update deferred layers; add new ones singly, to keep Qt responsive."""
        maps = self._context.session.runs.map_layers
        maps.draw_deferred(None if all(role in maps for role in maps.deferred) else 1)
        if maps.deferred:
            self._deferred_draw_timer.start()

    def _show_progress(self) -> None:
        stage, completed, total = self.task.progress
        self._progress_row.show()
        self.progress_bar.native.setRange(0, total)
        self.progress_bar.native.setValue(completed)
        self.show_status(f"{stage}…")

    def _on_busy_changed(self, is_busy: bool) -> None:
        if is_busy:
            self._progress_timer.start()
        else:
            self._progress_timer.stop()
            self._progress_row.hide()
            self._required_layers = []
            self.show_status("")

    def _on_run_changed(self) -> None:
        """Show the current run's concerns and notes, and clear another run's status."""
        run = self._context.session.runs.current
        if run is not self._described_run and not self.task.is_running:
            self.show_status("")
        self._described_run = run
        concerns, notes = _get_concerns_and_notes(run.result) if run else ([], [])
        is_dark_theme = get_theme(self._context.viewer.theme).type == "dark"
        self.concerns.setStyleSheet(
            f"color: {'#ffcc66' if is_dark_theme else '#8a5a00'}"
        )
        for label, lines in ((self.concerns, concerns), (self.notes, notes)):
            label.setText("\n".join(lines))
            label.setVisible(bool(lines))
        line_count = min(
            3 + sum(len(c) // _CHARACTERS_PER_LINE + 1 for c in concerns),
            _MAX_MESSAGE_LINES,
        )
        self._messages.setFixedHeight(
            line_count * self.status.fontMetrics().lineSpacing() + 6
        )

    def _on_layer_removed(self, event: Any) -> None:
        if any(layer is event.value for layer in self._required_layers):
            self.task.cancel()
            self.show_status(f"Cancelled, because '{event.value.name}' was removed.")


def _get_concerns_and_notes(result: Result) -> tuple[list[str], list[str]]:
    """Return the quality warnings of `result`, and its notes, routine ones last."""
    concerns = [
        *[SOURCES_MISSING_MESSAGE] * (not result.has_sources),
        *result.quality.concerns,
    ]
    routine_notes = (result.segmentation.scan.mask.description, DISCLAIMER)
    notes = [note for note in result.notes if note not in concerns]
    return concerns, sorted(notes, key=lambda note: note in routine_notes)


def precompile_kernels(result: Result) -> Result:
    """Compute two rows of the maps, so that kernels compile off the GUI thread."""
    depth, height, width = result.volume.shape
    for z in {depth // 2, depth // 3}:
        line = (slice(z, z + 1), slice(height // 2, height // 2 + 1), slice(0, width))
        for name in ("labels", "typicality"):
            read_region(result.raster(name), line)
    return result
