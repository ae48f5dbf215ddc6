"""The bar that navigates the subjects of a batch and records their verdicts."""

from functools import partial

from magicgui import widgets
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QSizePolicy

from ...core.errors import InputError
from ...results.result import Result
from ..controls import Dropdown, create_button, create_column, create_label, create_row
from ..dock import DockContext
from ..run.activity import Activity

_VERDICT_SYMBOLS = {"accepted": "✓", "rejected": "✗"}


class CohortBar:
    """Subject navigation; hidden until a batch directory is opened."""

    def __init__(self, context: DockContext, activity: Activity) -> None:
        self._session, self._activity, guard = (
            context.session,
            activity,
            context.catch_input_errors,
        )
        actions = {
            "◀": (partial(self.step_subject, -1), "PageUp", "Save, and go back"),
            "▶": (partial(self.step_subject, 1), "PageDown", "Save, and go on"),
            "Accept subject": (
                partial(self.step_subject, 1, "accepted"),
                "Shift-Enter",
                "Accept this subject, and go on",
            ),
            "Reject": (
                partial(self.step_subject, 1, "rejected"),
                "Shift-Backspace",
                "Reject this subject, and go on",
            ),
        }
        self.buttons = {}
        for title, (step, keys, tooltip) in actions.items():
            action = partial(activity.run_after_edits, step)
            self.buttons[title] = create_button(
                title, f"{tooltip} ({keys.replace('-', '+')}).", guard(action)
            )
            self.buttons[title].native.setSizePolicy(*[QSizePolicy.Policy.Fixed] * 2)
            context.bind_key(keys, action)
        previous_button, next_button, accept_button, reject_button = (
            self.buttons.values()
        )
        self.subjects = Dropdown([], "The cohort's subjects, doubtful ones (!) first.")
        self.note = widgets.LineEdit(tooltip="Goes into cohort.csv with the verdict.")
        self.note.native.setPlaceholderText("Note")
        self.warning = create_label()
        self.native = create_column(
            create_row(previous_button, self.subjects, next_button),
            create_row(self.note, accept_button, reject_button),
            self.warning,
        )
        self.native.layout().setAlignment(Qt.AlignmentFlag.AlignTop)
        self._displayed_note: object = None
        self.subjects.changed.connect(guard(self._on_subject_selected))
        self.note.native.returnPressed.connect(guard(lambda: self._go_to_subject(None)))
        context.connect_signal(
            self._session.cohort_review.changed, self._refresh_controls
        )
        self._refresh_controls()

    def step_subject(self, step: int, verdict: str | None = None) -> None:
        """Record `verdict`, if given, and move by `step` subjects."""
        if self._session.cohort_review.cohort is not None:
            self._go_to_subject(
                self._session.cohort_review.get_adjacent_subject(step),
                verdict,
                report_end=True,
            )

    def _on_subject_selected(self) -> None:
        name = self.subjects.value
        # Keep the current subject selected until the requested one has loaded.
        self._refresh_controls()
        if name != self._session.cohort_review.subject:
            self._go_to_subject(name)

    def _go_to_subject(
        self, subject: str | None, verdict: str | None = None, report_end: bool = False
    ) -> None:
        session = self._session
        loaded_results: list[Result | None] = []
        if self._activity.task.is_writing:
            raise InputError("Wait for the subject to open.")
        assert session.cohort_review.cohort is not None
        assert session.cohort_review.subject is not None
        note = self.note.value
        is_note_changed = (
            note != session.cohort_review.cohort[session.cohort_review.subject].note
        )
        transition = session.cohort_review.plan_transition(
            subject, verdict, note if is_note_changed else None
        )
        self.note.native.clearFocus()

        def on_done() -> None:
            self._activity.update_visible_first(
                lambda: session.cohort_review.finish_transition(
                    transition, loaded_results[0]
                )
            )
            if report_end and subject is None:
                names = transition.cohort.names
                unjudged_count = sum(
                    not transition.cohort[name].verdict for name in names
                )
                self._activity.show_status(
                    f"End of the list; {unjudged_count} of {len(names)} "
                    "have no verdict."
                )

        self._activity.write_files(lambda: loaded_results.append(transition()), on_done)

    def _refresh_controls(self) -> None:
        cohort, name = (
            self._session.cohort_review.cohort,
            self._session.cohort_review.subject,
        )
        self.native.setVisible(cohort is not None)
        if cohort is None or name is None:
            return
        choices = []
        for number, subject in enumerate(cohort.names, 1):
            symbol = _VERDICT_SYMBOLS.get(
                cohort[subject].verdict, "!" * bool(cohort.doubt(subject))
            )
            choices.append(
                (f"{number}/{len(cohort.names)}  {subject}  {symbol}".strip(), subject)
            )
        self.subjects.set_choices(choices, name)
        if (note_state := (cohort, name, cohort[name].note)) != self._displayed_note:
            self._displayed_note, self.note.value = note_state, cohort[name].note
        # Omit the result's concerns, which the status area already shows.
        table_row = cohort[name].row or {}
        warning = (
            cohort.doubt(name)
            .removeprefix(" ".join(table_row.get("concerns", ())))
            .strip()
        )
        self.warning.setText(warning)
        self.warning.setVisible(bool(warning))
        self.native.updateGeometry()
