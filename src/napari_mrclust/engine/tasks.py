"""Map a function over items on the back end that dask is set to.

One call is a *pass*, with one task per item, progress reports and cancellation. Each
result is delivered as soon as it is ready, so memory does not grow with the item count.
There are four back ends: `_run_synchronously`, `_run_on_threads`, `_run_on_scheduler`
for any other dask scheduler, and `_run_on_cluster` for a `distributed.Client`.
"""

import pickle
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from ..core.errors import InputError
from ..core.progress import (
    COMPILING_STAGE,
    POLL_SECONDS,
    ProgressCallback,
    check_cancelled,
    get_watcher,
    report_progress,
    run_in_background,
    watch,
)

if TYPE_CHECKING:
    from distributed import Client

type _Scheduler = Callable[..., Any]
"""A dask ``get`` function."""
type _Task = Callable[[Any], Any]

_MAX_DEFAULT_JOBS = 8
"""Maximum concurrent jobs on one machine by default; each holds a subject in memory."""
_TASKS_PER_THREAD = 2
"""Tasks submitted per local thread, so that none idles while a result is delivered."""
_TASKS_PER_CLUSTER_THREAD = 4
"""Tasks submitted per thread of a cluster, which hides the network latency."""
_REMOTE_POLL_SECONDS = 0.25
"""Minimum interval between a worker's queries for cancellation."""
_MAX_INLINE_BYTES = 2**18
"""Maximum size of a pickled function that is sent with every task and not just once."""

_nested_thread_count: ContextVar[int | None] = ContextVar("threads", default=None)
"""Threads that the current task may use for nested passes; None outside a task."""


def run_tasks[Item](
    function: Callable[[Item], Any],
    items: Sequence[Item],
    stage: str,
    collect: Callable[[Item, Any], Any] | None = None,
    *,
    local: bool = False,
) -> list[Any]:
    """Return ``function(item)`` for every item, in order.

    Parameters
    ----------
    function
        Must pickle, unless `local` is set.
    stage
        The name under which progress is reported.
    collect
        Replaces each result by ``collect(item, result)``. It is called in this process,
        on any thread, so it can store a large result and release it.
    local
        Stay in this process whatever the scheduler.
    """
    results: list[Any] = [None] * len(items)
    _dispatch_pass(_Pass(function, items, stage, results.__setitem__, collect), local)
    return results


def stream_tasks[Item, Output](
    function: Callable[[Item], Output],
    items: Sequence[Item],
    stage: str,
    consume: Callable[[Output], object],
    *,
    collect: Callable[[Item, Output], Output] | None = None,
    lookahead: int = 4,
    local: bool = False,
) -> None:
    """Call `consume` with each ``function(item)``, in order.

    At most `lookahead` tasks per thread start beyond the first unfinished one, which
    bounds the buffered results. The other parameters are those of `run_tasks`.
    """
    buffered: dict[int, Output] = {}
    next_index = 0

    def receive_result(index: int, result: Output) -> None:
        nonlocal next_index
        buffered[index] = result
        while next_index in buffered:
            consume(buffered.pop(next_index))
            next_index += 1

    _dispatch_pass(
        _Pass(function, items, stage, receive_result, collect, lookahead), local
    )


def run_jobs[Item](
    function: Callable[[Item], Any], items: Sequence[Item], stage: str, jobs: int | None
) -> Generator[tuple[int, Any]]:
    """Yield each item's index and result as it completes, running `jobs` at a time.

    Use it for large items, such as subjects, that run nested passes. If an item kills
    its cluster workers, its result is an `InputError` and the other items continue.
    """
    client = get_cluster_client(get_scheduler())
    job_count = max(
        min(jobs or min(get_thread_count(), _MAX_DEFAULT_JOBS), len(items)), 1
    )

    def run_pass(receive: Callable[[int, Any], None]) -> None:
        pass_ = _Pass(function, items, stage, receive)
        if client:
            report_progress(stage, 0, len(items))
            _run_on_cluster(pass_, client, max_pending=jobs, return_crashes=True)
        else:
            pass_.nested_thread_count = max(get_thread_count() // job_count, 1)
            _dispatch_pass(pass_, local=True, thread_count=job_count)

    return run_in_background(run_pass)


@contextmanager
def run_concurrently(function: Callable[[], object]) -> Iterator[None]:
    """Call `function` on another thread during the block; with one thread, after it."""
    import dask.threaded

    if get_scheduler() is not dask.threaded.get or get_thread_count() == 1:
        yield
        function()
        return
    stop = Event()
    with ThreadPoolExecutor(1, "mrclust") as pool:
        future = pool.submit(_call_as_task, lambda _: function(), 1, None, stop, None)
        try:
            yield
            while not wait([future], POLL_SECONDS).done:
                check_cancelled()
        finally:
            stop.set()
    future.result()


def get_scheduler() -> _Scheduler:
    """Return the ``get`` function that dask is set to; inside a task, the threaded."""
    import dask.base
    import dask.threaded

    setting = None if _nested_thread_count.get() else dask.config.get("scheduler", None)
    # dask's own lookup imports distributed, which takes longer than most passes.
    if setting in (None, "threads", "threading"):
        return dask.threaded.get
    if setting in ("sync", "synchronous", "single-threaded"):
        return dask.get
    return dask.base.get_scheduler()


def get_cluster_client(scheduler: _Scheduler) -> Client | None:
    """Return the `distributed.Client` of `scheduler`, if any."""
    owner = getattr(scheduler, "__self__", None)
    return owner if hasattr(owner, "nthreads") else None


def get_thread_count() -> int:
    """Return the number of threads that a pass may use in this process."""
    import dask.system

    worker_count = dask.config.get("num_workers", None) or dask.system.CPU_COUNT
    is_synchronous = get_scheduler() is dask.get
    return _nested_thread_count.get() or (1 if is_synchronous else worker_count)


@dataclass
class _Pass:
    """The arguments of one pass, and its count of delivered results.

    `receive` takes an item's index and result, and is never called concurrently.
    """

    function: _Task
    items: Sequence[Any]
    stage: str
    receive: Callable[[int, Any], object]
    collect: Callable[[Any, Any], Any] | None = None
    lookahead: int | None = None
    nested_thread_count: int = 1
    done_count: int = 0

    def make_local_task(self, cancel: Event | None) -> _Task:
        """Return a task for this process, which also applies `collect`."""
        progress = partial(_forward_compile_progress, get_watcher()[0])
        return partial(
            _call_as_task,
            lambda item: self._collect_result(item, self.function(item)),
            self.nested_thread_count,
            progress,
            cancel,
        )

    def deliver_result(self, index: int, result: Any) -> None:
        """Pass the `result` of a local task to `receive`, and report progress."""
        check_cancelled()
        self.receive(index, result)
        self.done_count += 1
        report_progress(self.stage, self.done_count, len(self.items))

    def deliver_remote_result(self, index: int, result: Any) -> None:
        """Apply `collect` to a `result` from another process, and deliver it."""
        self.deliver_result(index, self._collect_result(self.items[index], result))

    def get_submittable_indices(
        self, pending: dict[Any, int], max_pending: int, thread_count: int
    ) -> range:
        """Return the items that may start; `pending` maps futures to item indices."""
        stop = min(self.done_count + max_pending, len(self.items))
        if self.lookahead:
            first_unfinished = min(pending.values(), default=self.done_count)
            stop = min(stop, first_unfinished + self.lookahead * thread_count)
        return range(self.done_count + len(pending), stop)

    def _collect_result(self, item: Any, result: Any) -> Any:
        check_cancelled()
        return self.collect(item, result) if self.collect else result


def _dispatch_pass(pass_: _Pass, local: bool, thread_count: int | None = None) -> None:
    """Select the back end for `pass_` and run it."""
    import dask.threaded

    scheduler, item_count = get_scheduler(), len(pass_.items)
    client, thread_count = (
        get_cluster_client(scheduler),
        thread_count or get_thread_count(),
    )
    # A single item, such as the slice on screen, is not worth a network round trip.
    local = local or scheduler in (dask.threaded.get, dask.get)
    local = local or (client is not None and item_count < 2)
    report_progress(pass_.stage, 0, item_count)
    if not local and client:
        _run_on_cluster(pass_, client)
    elif not local:
        _call_cancellably(partial(_run_on_scheduler, pass_, scheduler, thread_count))
    elif min(thread_count, item_count) > 1:
        _call_cancellably(partial(_run_on_threads, pass_, thread_count))
    else:
        _run_synchronously(pass_)


def _call_cancellably(function: Callable[[], None]) -> None:
    """Call `function`; inside `watch`, on a thread that cancellation can abandon."""
    if get_watcher() == (None, None):
        function()
    else:
        list(run_in_background(lambda _: function()))


def _run_synchronously(pass_: _Pass) -> None:
    """Run the tasks one by one on this thread."""
    import dask

    task = pass_.make_local_task(get_watcher()[1])
    if _get_diagnostics():
        _compute_graph(pass_, dask.get, task, pass_.deliver_result, 1)
        return
    for index, item in enumerate(pass_.items):
        pass_.deliver_result(index, task(item))


def _run_on_threads(pass_: _Pass, thread_count: int) -> None:
    """Run the tasks on a thread pool that ends with the pass.

    dask's default pool would outlive a calling thread that is not the main one.
    """
    import dask.threaded

    # This is never the user's event: `_call_cancellably` has installed its own.
    stop = get_watcher()[1] or Event()
    task, configured_pool = pass_.make_local_task(stop), dask.config.get("pool", None)
    with ThreadPoolExecutor(thread_count, "mrclust") as pool:
        try:
            if configured_pool or _get_diagnostics():
                scheduler = partial(dask.threaded.get, pool=configured_pool or pool)
                _compute_graph(
                    pass_, scheduler, task, pass_.deliver_result, thread_count
                )
                return
            pending: dict[Future[Any], int] = {}
            limits = _TASKS_PER_THREAD * thread_count, thread_count
            while pass_.done_count < len(pass_.items):
                for index in pass_.get_submittable_indices(pending, *limits):
                    pending[pool.submit(task, pass_.items[index])] = index
                done, _ = wait(pending, return_when=FIRST_COMPLETED)
                future = min(done, key=pending.__getitem__)
                pass_.deliver_result(pending.pop(future), future.result())
        except BaseException:
            stop.set()
            raise


def _run_on_scheduler(pass_: _Pass, scheduler: _Scheduler, thread_count: int) -> None:
    """Run the tasks as one graph on a scheduler that may use other processes."""
    task = partial(_call_as_task, pass_.function, 1, None, None)
    _compute_graph(pass_, scheduler, task, pass_.deliver_remote_result, thread_count)


def _run_on_cluster(
    pass_: _Pass,
    client: Client,
    max_pending: int | None = None,
    return_crashes: bool = False,
) -> None:
    """Submit `max_pending` tasks at a time to `client`; by default a few per thread.

    ``client.get`` could not be cancelled, and would hold all results at once. With
    `return_crashes`, the error of a task that kills its workers becomes its result.
    """
    import distributed

    def submit_call(name: str, *call: Any) -> distributed.Future[Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return client.submit(*call, key=f"{name}-{uuid4().hex}")

    event_name = f"mrclust-stop-{uuid4().hex}"
    function: Any = _pickle_for_workers(pass_.function)
    if len(function) > _MAX_INLINE_BYTES:
        # Unlike scattered data, a task's result is recomputed if its worker dies.
        function = submit_call("mrclust_input", pickle.loads, function)
    pending: dict[distributed.Future[Any], int] = {}
    completed: SimpleQueue[distributed.Future[Any]] = SimpleQueue()
    thread_count = 0
    try:
        while pass_.done_count < len(pass_.items):
            thread_count = thread_count or max(sum(client.nthreads().values()), 1)
            per_thread = pass_.lookahead or _TASKS_PER_CLUSTER_THREAD
            limit = max_pending or per_thread * thread_count
            for index in pass_.get_submittable_indices(pending, limit, thread_count):
                item = _pickle_for_workers(pass_.items[index])
                call = _call_on_worker, function, item, event_name
                future = submit_call(pass_.stage, *call)
                pending[future] = index
                future.add_done_callback(completed.put)
            try:
                future = completed.get(timeout=POLL_SECONDS)
                result = future.result()
            except Empty:
                check_cancelled()
                thread_count = 0  # count again, since workers join and leave
                continue
            except distributed.KilledWorker as error:
                result = InputError(
                    "Every dask worker that tried this died; they may need more memory."
                )
                if not return_crashes:
                    raise result from error
            pass_.deliver_remote_result(pending.pop(future), result)
    finally:
        if pending and client.status == "running":
            distributed.Event(event_name, client).set()
            client.cancel(list(pending))


def _get_diagnostics() -> list[Any]:
    """Return dask's active callbacks, such as a progress bar; none inside a task.

    Caches are excluded: napari activates one for the whole process while it slices,
    and it is not thread-safe. dask has no other way to run without just one callback.
    """
    from dask.cache import Cache
    from dask.callbacks import Callback

    return [
        hooks
        for hooks in (() if _nested_thread_count.get() else Callback.active.copy())
        if not any(isinstance(getattr(h, "__self__", None), Cache) for h in hooks)
    ]


def _compute_graph(
    pass_: _Pass,
    scheduler: _Scheduler,
    task: _Task,
    deliver: Callable[[int, Any], None],
    thread_count: int,
) -> None:
    """Compute `task` for each item with `scheduler`, and `deliver` results on
    completion.
    """
    from dask.callbacks import Callback, normalize_callback

    def deliver_holder(holder: list[tuple[int, Any]] | None) -> None:
        # dask keeps every output to the end, so the result is removed from its list.
        if holder:
            deliver(*holder.pop())

    on_result = Callback(posttask=lambda _key, holder, *_: deliver_holder(holder))
    callbacks = [*_get_diagnostics(), normalize_callback(on_result)]
    window = pass_.lookahead and pass_.lookahead * thread_count
    graph, keys = _build_graph(task, pass_.items, pass_.stage, window)
    for holder in scheduler(graph, keys, callbacks=callbacks):
        deliver_holder(holder)  # a custom scheduler may ignore callbacks


def _build_graph(
    task: _Task, items: Sequence[Any], stage: str, window: int | None
) -> tuple[dict[Any, Any], list[tuple[str, str]]]:
    """Return a dask graph with a task per item, and the keys of those tasks.

    Tasks form batches of half the `window`. A batch depends, through a barrier task,
    on all batches at least two before it.
    """
    name = f"{stage}-{uuid4().hex}"
    batch_size = max((window or 2 * len(items)) // 2, 1)
    # Among tasks of equal priority, dask starts the one with the greatest key.
    keys = [(name, f"{len(items) - index:09}") for index in range(len(items))]
    graph: dict[Any, Any] = {}
    for index, item in enumerate(items):
        awaited_batch = index // batch_size - 2
        barriers = [(f"wait-{name}", awaited_batch)] * (awaited_batch >= 0)
        graph[keys[index]] = (partial(_call_into_holder, task, index, item), *barriers)
        if barriers and not index % batch_size:
            previous = [(f"wait-{name}", awaited_batch - 1)] * (awaited_batch > 0)
            awaited_keys = keys[index - 2 * batch_size : index - batch_size]
            graph[barriers[0]] = (_pass_barrier, *previous, *awaited_keys)
    return graph, keys


def _call_into_holder(
    task: _Task, index: int, item: Any, *_dependencies: object
) -> list[tuple[int, Any]]:
    return [(index, task(item))]


def _pass_barrier(*_dependencies: object) -> None:
    """Do nothing; this task exists only for its dependencies."""


def _call_as_task(
    function: _Task,
    thread_count: int,
    progress: ProgressCallback | None,
    cancel: Event | None,
    item: Any,
) -> Any:
    """Return ``function(item)``, allowing `thread_count` threads for nested passes."""
    with _nested_thread_count.set(thread_count), watch(progress, cancel):
        check_cancelled()
        return function(item)


def _call_on_worker(function: _Task | bytes, item: bytes, event_name: str) -> Any:
    """Unpickle and run one task on a cluster worker."""
    task = pickle.loads(function) if isinstance(function, bytes) else function
    return _call_as_task(task, 1, None, _RemoteEvent(event_name), pickle.loads(item))


def _forward_compile_progress(
    progress: ProgressCallback | None, stage: str, done: int, total: int
) -> None:
    """Forward compilation reports from inside a task, and drop all others."""
    if progress and stage == COMPILING_STAGE:
        progress(stage, done, total)


def _pickle_for_workers(value: object) -> bytes:
    """Pickle `value`, so that dask does not compute the collections inside it."""
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The images cannot be sent to dask workers ({error}); "
            "give files, or numpy, dask or zarr arrays."
        ) from error


class _RemoteEvent(Event):
    """A `distributed.Event`, polled at most every `_REMOTE_POLL_SECONDS`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._last_poll_time = name, time.monotonic()

    def is_set(self) -> bool:
        import distributed

        if time.monotonic() - self._last_poll_time < _REMOTE_POLL_SECONDS:
            return False
        self._last_poll_time = time.monotonic()
        return bool(distributed.Event(self._name).is_set())
