"""Cancellable background tasks, of which only the latest request gets a response."""

import atexit
from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Any, NoReturn
from weakref import WeakSet

from napari.qt.threading import FunctionWorker, create_worker
from qtpy.QtCore import QThreadPool

from ..core.errors import Cancelled, InputError
from ..core.progress import watch

_MAX_THREADS = 256
"""Limit on concurrent requests. It exceeds the core count so that a click never queues
behind scoring; threads are created only on demand."""

_thread_pool = QThreadPool()
_thread_pool.setMaxThreadCount(_MAX_THREADS)
_tasks: WeakSet[BackgroundTask] = WeakSet()
_workers: dict[_Request, FunctionWorker] = {}
"""Keeps each worker alive until its signals have reached the GUI thread."""


class BackgroundTask:
    """Runs one request at a time in a thread.

    The callbacks run on the GUI thread, and never after `cancel`.

    Attributes
    ----------
    is_writing
        Whether the request writes files, and so outlives its dock and its window.
    """

    def __init__(
        self,
        on_error: Callable[[str], None],
        on_busy: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self._on_error, self._on_busy = on_error, on_busy
        self._request: _Request | None = None
        self.is_writing = False
        _tasks.add(self)

    @property
    def is_running(self) -> bool:
        return self._request is not None

    @property
    def progress(self) -> tuple[str, int, int]:
        """The current stage's title, completed step count and total step count."""
        return self._request.progress if self._request else ("", 0, 0)

    def start[T](
        self,
        function: Callable[[], T],
        on_done: Callable[[T], object],
        title: str = "Scoring",
        is_writing: bool = False,
    ) -> None:
        """Cancel the running request, then run ``on_done(function())``."""
        if self._request is not None:
            self._request.cancelled.set()
        request = self._request = _Request(function, on_done, title)
        self.is_writing = is_writing
        slots = {
            "returned": partial(self._deliver_response, request),
            "finished": partial(_workers.pop, request),
        }
        _workers[request] = create_worker(request, _start_thread=False, _connect=slots)
        _thread_pool.start(_workers[request])
        self._on_busy(True)

    def cancel(self) -> None:
        if self._request is not None:
            self._request.cancelled.set()
            self._request, self.is_writing = None, False
            self._on_busy(False)

    def detach_from_dock(self) -> None:
        """Stop reporting to a closed dock, and cancel unless `is_writing`."""
        self._on_busy = lambda _: None
        if not self.is_writing:
            self.cancel()

    def _deliver_response(
        self, request: _Request, response: Callable[[], object]
    ) -> None:
        if request is self._request:
            self.cancel()
            try:
                response()
            except InputError as error:
                self._on_error(str(error))


class _Request:
    """One call. It drops its callables on starting, since napari never frees it."""

    def __init__(
        self, function: Callable[[], Any], on_done: Callable[[Any], object], title: str
    ) -> None:
        self._callables = [(function, on_done)]
        self.progress, self.cancelled = (title, 0, 0), Event()

    def __repr__(self) -> str:
        """Return the text that napari shows if its window is closed meanwhile."""
        return f"MR Clustering: {self.progress[0]}"

    def __call__(self) -> Callable[[], object]:
        """Run the function, and return the callback for the GUI thread to run."""
        function, on_done = self._callables.pop()
        try:
            if self.cancelled.is_set():
                raise Cancelled
            with watch(self._record_progress, self.cancelled):
                return partial(on_done, function())
        except Exception as error:
            return partial(_raise_error, error)

    def _record_progress(self, stage: str, completed: int, total: int) -> None:
        self.progress = (stage, completed, total)


def is_any_task_running() -> bool:
    """Return whether any dock is waiting for a background task."""
    return any(task.is_running for task in list(_tasks))


def _raise_error(error: Exception) -> NoReturn:
    raise error


@atexit.register
def _wait_for_writes() -> None:
    for task in list(_tasks):
        task.detach_from_dock()
    _thread_pool.waitForDone()
