"""Modal dialogs for files, colours and confirmations."""

from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QColorDialog, QFileDialog, QMessageBox, QWidget

from ..viewer.session import Session

_Button = QMessageBox.StandardButton


def prompt_class_color(session: Session, label: int, parent: QWidget) -> None:
    """Prompt for the colour of class `label`, and apply it to the current run."""
    current_color = next(
        c.color for c in session.result.model.classes if c.label == label
    )
    color = QColorDialog.getColor(QColor(current_color), parent)
    if color.isValid():
        session.update(session.result.rename(label, color=color.name()))


def prompt_save_path(
    parent: QWidget, title: str, default_name: str, name_filter: str
) -> Path | None:
    """Prompt for a path to write, confirming an overwrite; None if cancelled."""
    path, _ = QFileDialog.getSaveFileName(parent, title, default_name, name_filter)
    return Path(path) if path else None


def prompt_existing_path(
    parent: QWidget, title: str, name_filter: str | None = None
) -> Path | None:
    """Prompt for a file matching `name_filter`, or a directory if it is None."""
    if name_filter is None:
        path = QFileDialog.getExistingDirectory(parent, title)
    else:
        path, _ = QFileDialog.getOpenFileName(parent, title, "", name_filter)
    return Path(path) if path else None


def confirm_overwrite(parent: QWidget, directory: Path) -> bool:
    """Return whether the user agrees to replace the result in `directory`."""
    question = f"'{directory.name}' already holds a result. Replace it?"
    return _ask_confirmation(parent, question, _Button.Yes, _Button.No)


def confirm_discard(parent: QWidget, unsaved_changes: list[str]) -> bool:
    """Return whether the user agrees to close the viewer and lose `unsaved_changes`."""
    lines = "".join(f"\n• {line}" for line in unsaved_changes)
    question = f"Close the viewer? This work is not saved, and would be lost:\n{lines}"
    return _ask_confirmation(parent, question, _Button.Discard, _Button.Cancel)


def _ask_confirmation(
    parent: QWidget, question: str, accept_button: _Button, reject_button: _Button
) -> bool:
    box = QMessageBox(parent)
    box.setWindowTitle("MR Clustering")
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setText(question)
    box.setStandardButtons(accept_button | reject_button)
    box.setDefaultButton(reject_button)
    return box.exec() == accept_button
