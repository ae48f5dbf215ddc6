"""Closing the docks or the viewer loses no work, and restores napari's state."""

import threading

import napari
import pytest
from napari.utils.key_bindings import coerce_keybinding
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QMainWindow

import napari_mrclust as mr
from napari_mrclust.core.progress import check_cancelled
from napari_mrclust.gui import dialogs
from napari_mrclust.gui.show import open_dock


def test_save_completes_after_dock_is_closed(ui, tmp_path, monkeypatch):
    ui.run_clustering()
    ui.session.mark("flagged")
    release_event, save = threading.Event(), mr.Result.save

    def blocking_save(*args, **options):
        release_event.wait()
        check_cancelled()
        return save(*args, **options)

    monkeypatch.setattr(mr.Result, "save", blocking_save)
    ui.main.result.save_result(tmp_path / "out")
    ui.viewer.window.remove_dock_widget("all")
    release_event.set()
    ui.wait_until(lambda: not ui.session.unsaved())
    assert mr.load_result(tmp_path / "out").marks == ui.session.result.marks


@pytest.mark.parametrize("docks", ["open", "closed"])
def test_close_confirmation_lists_unsaved_changes(ui, monkeypatch, tmp_path, docks):
    ui.run_clustering()
    session, window, questions = ui.session, ui.main.main_window, []
    monkeypatch.setattr(
        dialogs, "_ask_confirmation", lambda _, text, *__: questions.append(text)
    )
    session.update(session.result.rename(1, "Fluid"))
    session.save(tmp_path / "out")
    assert session.unsaved() == []
    session.update(session.result.rename(2, "Grey"))
    session.mark("flagged")
    if docks == "closed":
        ui.viewer.window.remove_dock_widget("all")
    window.close()
    assert window.isVisible()
    (question,) = questions
    assert "1. k-means, 3 classes: Name class 2 'Grey'; slices marked: 1" in question
    assert "Fluid" not in question
    monkeypatch.setattr(dialogs, "_ask_confirmation", lambda *_: True)
    closed = []
    monkeypatch.setattr(window, "close", lambda: closed.append(True))
    QMainWindow.close(window)
    ui.wait_until(lambda: closed)


def test_user_key_bindings_and_windows_are_unchanged(qtbot):
    viewer, other_window = napari.Viewer(), QMainWindow()
    qtbot.addWidget(other_window)
    corner = Qt.Corner.BottomLeftCorner
    initial_area = other_window.corner(corner)

    def user_action(_):
        pass

    viewer.bind_key("Shift-W", user_action)
    dock = open_dock(viewer, "Metrics")
    qtbot.waitUntil(lambda: dock.main_window is not None)
    viewer.bind_key("Shift-F", user_action, overwrite=True)
    assert (
        other_window.corner(corner) == dock.main_window.corner(corner) == initial_area
    )
    viewer.window.remove_dock_widget("all")
    assert viewer.keymap == {
        coerce_keybinding(k): user_action for k in ("Shift-W", "Shift-F")
    }
    viewer.close()
