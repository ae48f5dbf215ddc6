"""Progress reports and cancellation for the code inside a `watch` block."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

from .errors import Cancelled

ProgressCallback = Callable[[str, int, int], None]

COMPILING_STAGE = "Compiling (first run only)"
POLL_SECONDS = 0.05
"""Interval between cancellation checks while waiting for another thread."""
_CANCEL_TIMEOUT_SECONDS = 0.15
"""Maximum wait for a cancelled background thread before it is abandoned."""

_watcher: ContextVar[tuple[ProgressCallback | None, Event | None]] = ContextVar(
    "watcher", default=(None, None)
)


@contextmanager
def watch(
    progress: ProgressCallback | None = None, cancel: Event | None = None
) -> Iterator[None]:
    """Report the progress of, or cancel, the work that this thread starts in the block.

    Parameters
    ----------
    progress
        Called on this thread with the stage's name, completed tasks and total tasks.
    cancel
        Once it is set, the work raises `Cancelled` at its next task.

    Examples
    --------
    >>> with mr.watch(lambda stage, done, total: print(stage, done, total)):
    ...     mr.cluster(volume, "kmeans").save("out")
    """
    with _watcher.set((progress, cancel)):
        yield


def get_watcher() -> tuple[ProgressCallback | None, Event | None]:
    """Return the `progress` and `cancel` arguments of the enclosing `watch`."""
    return _watcher.get()


def report_progress(stage: str, done: int, total: int) -> None:
    """Report `done` of `total` steps of `stage`; raise `Cancelled` if cancelled."""
    check_cancelled()
    progress, _ = _watcher.get()
    if progress is not None:
        progress(stage, done, total)


def check_cancelled() -> None:
    """Raise `Cancelled` if the `cancel` event is set. Call it in every long loop."""
    _, cancel = _watcher.get()
    if cancel is not None and cancel.is_set():
        raise Cancelled


def run_in_background(
    function: Callable[[Callable[..., None]], None],
) -> Generator[Any]:
    """Run ``function(emit)`` on another thread, and yield the arguments of each `emit`.

    Progress is reported on this thread. Cancellation returns even if `function` is
    blocked.
    """
    events: SimpleQueue[Any] = SimpleQueue()
    stop, executor = Event(), ThreadPoolExecutor(1, "mrclust")
    with watch(lambda *state: events.put((True, state)), stop):
        context = copy_context()
    future = executor.submit(
        context.run, function, lambda *item: events.put((False, item))
    )
    future.add_done_callback(lambda _: events.put(None))
    executor.shutdown(wait=False)
    timeout_seconds = None
    try:
        while True:
            check_cancelled()
            try:
                event = events.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if event is None:
                return future.result()
            if event[0]:
                report_progress(*event[1])
            else:
                yield event[1]
    except Cancelled:
        timeout_seconds = _CANCEL_TIMEOUT_SECONDS
        raise
    finally:
        stop.set()
        wait([future], timeout_seconds)
