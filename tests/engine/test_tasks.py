import io
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import pytest
from dask.cache import Cache
from dask.callbacks import Callback
from dask.diagnostics import Profiler, ProgressBar

import napari_mrclust as mr
from napari_mrclust.core.progress import check_cancelled, report_progress
from napari_mrclust.engine.tasks import (
    run_concurrently,
    run_jobs,
    run_tasks,
    stream_tasks,
)

TIMEOUT_SECONDS = 30
"""Maximum wait for an event that should occur immediately."""


@pytest.fixture(autouse=True)
def two_threads():
    with dask.config.set(num_workers=2):
        yield


def list_pool_threads():
    return [t for t in threading.enumerate() if t.name.startswith("mrclust")]


@pytest.mark.parametrize("scheduler", ["threads", "sync", dask.get])
@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_results_are_ordered_and_progress_is_on_calling_thread(scheduler, count):
    received = []

    def run_item(item):
        report_progress("Inner", 0, 1)
        return item**2

    def record_progress(*state):
        received.append((*state, threading.current_thread()))

    with dask.config.set(scheduler=scheduler), mr.watch(record_progress):
        assert run_tasks(run_item, range(count), "Squares") == [
            i**2 for i in range(count)
        ]
    calling_thread = threading.current_thread()
    assert received == [("Squares", i, count, calling_thread) for i in range(count + 1)]


def test_collect_releases_results():
    class Large:
        pass

    alive, counts = weakref.WeakSet(), []

    def collect_result(item, result):
        alive.add(result)
        counts.append(len(alive))
        return -item

    assert run_tasks(lambda _: Large(), range(99), "", collect_result) == [
        -i for i in range(99)
    ]
    assert max(counts) <= 2


def test_stream_preserves_order_and_bounds_lookahead():
    started, received = [threading.Event() for _ in range(60)], []

    def run_item(i):
        started[i].set()
        if i == 0:
            assert started[7].wait(TIMEOUT_SECONDS)
            assert not started[8].wait(0.05)
        return i

    stream_tasks(run_item, range(60), "", received.append)
    assert received == list(range(60))


def test_tasks_start_in_order():
    started = []
    with dask.config.set(scheduler="sync"):
        run_tasks(started.append, range(30), "")
    assert started == list(range(30))


@pytest.mark.parametrize("scheduler", ["threads", "sync"])
def test_dask_diagnostics_record_every_pass(scheduler, head, tmp_path):
    def profile_stages(call):
        output = io.StringIO()
        with Profiler() as profile, ProgressBar(out=output, dt=0.001):
            call()
        assert "100% Completed" in output.getvalue()
        return {task.key[0].split("-")[0] for task in profile.results}

    with dask.config.set(scheduler=scheduler):
        result = mr.cluster(head.volume)
        assert "Sampling" in profile_stages(lambda: mr.cluster(head.volume))
        assert profile_stages(result.labels.compute) == {"Computing"}
        assert profile_stages(result.fidelity) == {"Scoring"}
        assert "Writing labels.nii.gz" in profile_stages(lambda: result.save(tmp_path))


def test_scheduler_without_callbacks_gets_one_graph_per_pass(head):
    graphs = []

    def record_graph(graph, keys, **_):
        graphs.append(graph)
        return dask.get(graph, keys)

    result = mr.cluster(head.volume)
    with dask.config.set(scheduler=record_graph), mr.watch(print):
        labels = result.labels.compute()
    assert len(graphs) == 1
    assert (labels == result.labels.compute()).all()


def test_tasks_run_on_process_and_executor_schedulers():
    with dask.config.set(scheduler="processes"):
        assert os.getpid() not in run_tasks(lambda _: os.getpid(), range(2), "")
    with ThreadPoolExecutor(2, "theirs") as pool, dask.config.set(scheduler=pool):
        names = run_tasks(lambda _: threading.current_thread().name, range(4), "")
    assert all(name.startswith("theirs") for name in names)


def test_active_dask_cache_is_not_used_or_deactivated():
    with Cache(1e6) as cache:
        run_tasks(abs, range(9), "")
        assert not cache.cache.data
        assert Callback.active


def test_cancel_abandons_blocked_task_without_collecting_it():
    cancel, release, started, stored = threading.Event(), threading.Event(), [], []

    def run_item(item):
        started.append(item)
        cancel.set()
        assert release.wait(TIMEOUT_SECONDS)

    with pytest.raises(mr.Cancelled), mr.watch(cancel=cancel):
        run_tasks(run_item, range(100), "", lambda item, _: stored.append(item))
    release.set()
    for thread in list_pool_threads():
        thread.join(TIMEOUT_SECONDS)
    assert len(started) <= 2
    assert stored == []


def test_error_cancels_other_tasks_before_it_is_raised():
    barrier, ended = threading.Barrier(2), []

    def run_item(item):
        if item < 2:
            barrier.wait(TIMEOUT_SECONDS)
        if item == 0:
            raise mr.InputError("Bad part.")
        try:
            while True:
                check_cancelled()
        finally:
            ended.append(item)

    with pytest.raises(mr.InputError, match="Bad part"):
        run_tasks(run_item, range(100), "")
    assert 1 in ended
    assert len(ended) <= 2


def test_passes_from_new_threads_leak_no_threads():
    before = set(threading.enumerate())
    for _ in range(20):
        caller = threading.Thread(target=run_tasks, args=(abs, range(9), ""))
        caller.start()
        caller.join()
    for thread in set(threading.enumerate()) - before:
        thread.join(TIMEOUT_SECONDS)
    assert set(threading.enumerate()) <= before


def test_nested_pass_runs_on_the_task_thread():
    def uses_one_thread(_):
        inner = run_tasks(lambda _: threading.get_ident(), range(5), "")
        return set(inner) == {threading.get_ident()}

    assert all(run_tasks(uses_one_thread, range(4), ""))


def test_jobs_run_concurrently_and_single_job_gets_all_threads():
    job_barrier, task_barrier = threading.Barrier(3), threading.Barrier(2)
    results = dict(
        run_jobs(lambda i: (job_barrier.wait(TIMEOUT_SECONDS), i)[1], "abcdef", "", 3)
    )
    assert results == dict(enumerate("abcdef"))
    inner = partial(run_tasks, lambda _: task_barrier.wait(TIMEOUT_SECONDS), stage="")
    for _, iterations in run_jobs(inner, [range(2)] * 2, "", 1):
        assert sorted(iterations) == [0, 1]


def test_concurrent_function_runs_during_block_and_propagates_error():
    started = threading.Event()
    with (
        pytest.raises(ZeroDivisionError),
        run_concurrently(lambda: (started.set(), 1 / 0)),
    ):
        assert started.wait(TIMEOUT_SECONDS)


def test_concurrent_function_is_cancelled_when_block_raises():
    started, iterations = threading.Event(), []

    def run_item():
        for iteration in range(TIMEOUT_SECONDS * 100):
            started.set()
            iterations.append(iteration)
            check_cancelled()
            threading.Event().wait(0.01)

    with pytest.raises(ZeroDivisionError), run_concurrently(run_item):
        started.wait(TIMEOUT_SECONDS) / 0
    assert 0 < len(iterations) < TIMEOUT_SECONDS * 100
    assert not list_pool_threads()


def test_concurrent_function_runs_after_block_with_one_thread():
    order = []
    with dask.config.set(num_workers=1), run_concurrently(lambda: order.append("work")):
        order.append("block")
    assert order == ["block", "work"]
