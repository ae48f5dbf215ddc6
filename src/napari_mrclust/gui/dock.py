"""The base class of the docks, and their lifetime in a viewer."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self
from weakref import WeakSet

from napari import Viewer
from napari.layers import Layer
from napari.utils.key_bindings import coerce_keybinding
from napari.utils.notifications import show_error
from qtpy.QtCore import QEvent, QObject, Qt, QTimer
from qtpy.QtWidgets import QApplication, QComboBox, QMainWindow, QVBoxLayout, QWidget

from ..core.errors import InputError
from ..viewer.session import Session
from . import dialogs
from .background import BackgroundTask

_docks: WeakSet[Dock] = WeakSet()


class DockContext:
    """Owns a dock's connections, key bindings, timers and tasks until `close`."""

    def __init__(self, viewer: Viewer) -> None:
        self.session = Session.of(viewer)
        self.viewer = self.session.viewer
        self.show_error: Callable[[str], None] = show_error
        self.is_closed = False
        self._cleanups: list[Callable[[], object]] = []

    def connect_signal(self, signal: Any, slot: Callable[[], object]) -> None:
        """Call `slot` without arguments when `signal` is emitted, until `close`."""
        self.connect_event(signal, lambda *_: slot())

    def connect_event(self, signal: Any, slot: Callable[..., object]) -> None:
        """Call `slot` with the event that `signal` emits, until `close`."""

        def relay_event(event: Any = None) -> None:
            slot(event)

        signal.connect(relay_event)
        self.add_cleanup(partial(signal.disconnect, relay_event))

    def bind_key(self, keys: str, action: Callable[[], object]) -> None:
        """Bind `keys` to `action` in the viewer, unless they are already bound."""
        viewer, binding = self.viewer, coerce_keybinding(keys)
        if binding in viewer.keymap or binding in viewer.class_keymap:
            return
        slot = self.catch_input_errors(action)
        viewer.bind_key(binding, slot)
        self.add_cleanup(
            lambda: viewer.keymap.get(binding) is slot and viewer.keymap.pop(binding)
        )

    def bind_layer_key(
        self, layer: Layer, keys: str, action: Callable[[], object]
    ) -> None:
        """Bind `keys` to `action` in `layer`, where they override napari's bindings."""
        if coerce_keybinding(keys) not in layer.keymap:
            layer.bind_key(keys, self.catch_input_errors(action))

    def create_task(
        self, on_busy: Callable[[bool], None] = lambda _: None
    ) -> BackgroundTask:
        task = BackgroundTask(lambda message: self.show_error(message), on_busy)
        self.add_cleanup(task.detach_from_dock)
        return task

    def create_timer(
        self, milliseconds: int, slot: Callable[[], object], repeat: bool = False
    ) -> QTimer:
        timer = QTimer()
        timer.setInterval(milliseconds)
        timer.setSingleShot(not repeat)
        timer.timeout.connect(self.catch_input_errors(slot))
        self.add_cleanup(timer.stop)
        return timer

    def catch_input_errors(self, action: Callable[[], object]) -> Callable[..., None]:
        """Wrap `action` in a slot that passes an `InputError` to `show_error`."""

        def call_action(*_: object) -> None:
            try:
                action()
            except InputError as error:
                self.show_error(str(error))

        return call_action

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def close(self, *_: object) -> None:
        """Run the cleanups in reverse order of registration."""
        self.is_closed, self.show_error = True, show_error
        while self._cleanups:
            with suppress(RuntimeError):  # at exit, Qt may have deleted a timer first
                self._cleanups.pop()()


class Dock(QWidget):
    """A dock widget's content, whose context is closed when napari removes it."""

    title: ClassVar[str]
    area: ClassVar[str]

    @classmethod
    def find_in(cls, viewer: Viewer) -> Self | None:
        """Return the open instance of this dock in `viewer`, or None."""
        return next(
            (dock for dock in get_open_docks(viewer) if isinstance(dock, cls)), None
        )

    @classmethod
    def open_in(cls, viewer: Viewer) -> Self:
        """Return the instance of this dock in `viewer`, opening it if necessary."""
        if (dock := cls.find_in(viewer)) is None:
            # The Plugins menu identifies a dock by this name. `add_plugin_dock_widget`
            # uses a different one, so the menu would open a second instance.
            dock, name = cls(viewer), f"{cls.title} (MR Clustering)"
            viewer.window.add_dock_widget(dock, name=name, area=cls.area)
        return dock

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.context = DockContext(viewer)
        self.session = self.context.session
        self.main_window: Any = None
        window = getattr(self.session.viewer, "window", None)
        self._initial_window_size = window.geometry()[2:] if window else (0, 0)
        self._on_screen_timer = self.context.create_timer(
            30, self._keep_window_on_screen
        )
        self._refit_timer = self.context.create_timer(
            30, self.session.navigation.fit_to_mask
        )
        self._width_timer = self.context.create_timer(30, self._restore_width)
        self._settle_timer = self.context.create_timer(600, lambda: None)
        self.context.connect_signal(
            self.session.viewer.canvas.events.size,
            lambda: self._settle_timer.isActive() and self._refit_timer.start(),
        )
        self.main_layout = QVBoxLayout(self)
        self.main_layout.setContentsMargins(4, 2, 4, 2)
        self.main_layout.setSpacing(4)
        _docks.add(self)
        self.destroyed.connect(self.context.close)
        QApplication.instance().aboutToQuit.connect(self.context.close)  # type: ignore[union-attr]

    @property
    def dock_widget(self) -> Any:
        """The QDockWidget in which napari wraps this widget."""
        return self.parentWidget()

    def on_docked(self) -> None:
        """Finish initialization; called once, when `main_window` has been set."""
        if self.main_window.findChild(CloseGuard) is None:
            CloseGuard(self.main_window, self.session)
        self._on_screen_timer.start()

    def get_other_right_docks(self) -> list[Dock]:
        """Return this plugin's other visible docks in the right dock area."""
        right = Qt.DockWidgetArea.RightDockWidgetArea
        return [
            dock
            for dock in get_open_docks(self.session.viewer)
            if dock is not self
            and not (dock.dock_widget.isFloating() or dock.dock_widget.isHidden())
            and self.main_window.dockWidgetArea(dock.dock_widget) == right
        ]

    def restore_width_later(self) -> None:
        """Schedule restoring the preferred width and raising the dock."""
        if not self.context.is_closed and self.main_window is not None:
            self._width_timer.start()

    def _restore_width(self) -> None:
        width = self.sizeHint().width()
        self.main_window.resizeDocks(
            [self.dock_widget], [width], Qt.Orientation.Horizontal
        )
        self.dock_widget.raise_()

    def refit_canvas(self) -> None:
        """Fit the camera to the mask, on each resize until the layout settles."""
        self._settle_timer.start()
        self._refit_timer.start()

    def _keep_window_on_screen(self) -> None:
        """Move and shrink the window if this dock enlarged it beyond the screen."""
        window = self.main_window
        screen_area, frame = window.screen().availableGeometry(), window.frameGeometry()
        width, height = self._initial_window_size
        if (window.width() > width or window.height() > height) and not (
            window.isMaximized() or window.isFullScreen() or screen_area.contains(frame)
        ):
            size = frame.size().boundedTo(screen_area.size())
            window.resize(size - (frame.size() - window.size()))
            window.move(
                max(
                    min(frame.x(), screen_area.right() + 1 - size.width()),
                    screen_area.x(),
                ),
                max(
                    min(frame.y(), screen_area.bottom() + 1 - size.height()),
                    screen_area.y(),
                ),
            )

    def event(self, event: Any) -> bool:
        event_type = event.type()
        if event_type == QEvent.Type.Show and self.main_window is None:
            dock_widget = self.dock_widget
            if dock_widget and isinstance(
                window := dock_widget.parentWidget(), QMainWindow
            ):
                self.main_window = window
                self.on_docked()
        elif event_type == QEvent.Type.Close or (
            event_type == QEvent.Type.ParentChange and not self.parent()
        ):
            self.context.close()
            self.session.runs.map_layers.draw_deferred()
        return super().event(event)


def get_open_docks(viewer: Viewer) -> list[Dock]:
    """Return this plugin's docks that are open in `viewer`."""
    return [w for w in viewer.window.dock_widgets.values() if isinstance(w, Dock)]


@atexit.register
def _close_docks() -> None:
    """Close every dock at exit, before Qt deletes widgets in arbitrary order."""
    for dock in list(_docks):
        dock.context.close()
        with suppress(RuntimeError):  # Qt has already deleted the dock
            for combo_box in dock.findChildren(QComboBox):
                combo_box.blockSignals(True)


class CloseGuard(QObject):
    """Asks for confirmation before a window with unsaved changes closes.

    Its parent is the window, since runs outlive the docks.
    """

    def __init__(self, window: QWidget, session: Session) -> None:
        super().__init__(window)
        self._session, self._is_confirmed = session, False
        window.installEventFilter(self)

    def eventFilter(self, window: Any, event: Any) -> bool:
        if event.type() != QEvent.Type.Close or self._is_confirmed:
            return False
        # A script's viewer.close() removes the layers first, and must not block.
        is_user_initiated = event.spontaneous() or len(self._session.viewer.layers) > 0
        if not (is_user_initiated and (unsaved_changes := self._session.unsaved())):
            return False
        event.ignore()
        self._is_confirmed = dialogs.confirm_discard(window, unsaved_changes)
        if (
            self._is_confirmed
        ):  # Close in a new event; napari would add its own confirmation to this one.
            QTimer.singleShot(0, window.close)
        return True
