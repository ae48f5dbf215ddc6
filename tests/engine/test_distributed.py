"""The public functions on real worker processes, which listen only on loopback."""

import os
import shutil
import threading
import time
from dataclasses import replace
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest

import napari_mrclust as mr
from napari_mrclust.core.progress import check_cancelled
from napari_mrclust.core.raster import Raster
from napari_mrclust.engine import tiles
from napari_mrclust.engine.tasks import run_jobs, run_tasks

distributed = pytest.importorskip("distributed")

use_local_threads = partial(dask.config.set, scheduler="threads")


@pytest.fixture(scope="module")
def cluster():
    settings = {
        "distributed.scheduler.allowed-failures": 1,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.profile.enabled": False,
    }
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=50,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_VALUES", 60_000)


def count_completed_tasks(cluster):
    prefixes = list(cluster.scheduler.task_prefixes.values())
    return sum(prefix.state_counts["memory"] for prefix in prefixes)


def map_channels(volume, convert):
    return replace(volume, channels={n: convert(a) for n, a in volume.channels.items()})


@pytest.mark.parametrize("kind", ["memory", "dask", "persisted", "files"])
def test_maps_scores_and_files_are_identical(
    kind, cluster, client, head, head_files, tmp_path
):
    volume = mr.load(head_files) if kind == "files" else head.volume
    with use_local_threads():
        expected = mr.cluster(volume, "fcm", mask=head.brain, smoothing=1)
        expected.save(tmp_path / "here", maps=["membership"])
        labels = np.asarray(expected.labels)
    if kind in ("dask", "persisted"):
        volume = map_channels(volume, partial(da.from_array, chunks=(13, 48, 21)))
    if kind == "persisted":
        volume = map_channels(volume, lambda array: (array + 0).persist())
    before = count_completed_tasks(cluster)
    result = mr.cluster(volume, "fcm", mask=head.brain, smoothing=1)
    np.testing.assert_array_equal(result.labels, labels)
    assert (result.labels > 0).sum().compute() == head.brain.sum()
    assert result.fidelity().mse == pytest.approx(expected.fidelity().mse, rel=1e-9)
    assert result.sicm().ici == expected.sicm().ici
    result.save(tmp_path / "there", maps=["membership"])
    for name in ("labels", "quantized", "typicality", "membership"):
        local_output, cluster_output = (
            mr.load(tmp_path / d / f"{name}.nii.gz") for d in ("here", "there")
        )
        for channel in local_output.names:
            np.testing.assert_allclose(
                cluster_output[channel], local_output[channel], atol=1e-6
            )
    assert count_completed_tasks(cluster) > before + 10


def test_tissues_and_zarr_output_are_identical(client, head, tmp_path):
    pytest.importorskip("zarr")
    with use_local_threads():
        expected = np.asarray(mr.segment_tissues(head.volume, head.brain).labels)
    mr.segment_tissues(head.volume, head.brain).save(tmp_path, format="ome.zarr")
    saved = mr.load(tmp_path / "labels.ome.zarr")
    np.testing.assert_array_equal(saved[saved.names[0]], expected)


def test_batch_is_identical_with_scheduler_option(
    cluster, head_files, tmp_path, mrclust
):
    for name in ("a", "b", "c"):
        (tmp_path / "in" / name).mkdir(parents=True)
        for file in head_files:
            shutil.copy(file, tmp_path / "in" / name)
    (tmp_path / "in/b/t1.nii.gz").write_bytes(b"damaged")
    command = ("batch", "kmeans", tmp_path / "in", "--pooled", "-o")
    assert mrclust(*command, tmp_path / "here").code == 1
    before = count_completed_tasks(cluster)
    address = ("--scheduler", cluster.scheduler_address)
    assert mrclust(*command, tmp_path / "there", *address).code == 1
    assert count_completed_tasks(cluster) >= before + 6
    local_output, cluster_output = (
        pd.read_csv(tmp_path / d / "cohort.csv") for d in ("here", "there")
    )
    assert list(cluster_output["status"]) == ["done", "failed", "done"]
    pd.testing.assert_frame_equal(local_output, cluster_output)


def test_progress_and_cancelling(client, tmp_path):
    cancel, reports = threading.Event(), []

    def record_progress(stage, done, total):
        reports.append((stage, done, total))
        if done == 3:
            cancel.set()

    with pytest.raises(mr.Cancelled), mr.watch(record_progress, cancel):
        run_tasks(lambda i: (tmp_path / str(i)).touch(), range(500), "Touching")
    assert reports == [("Touching", done, 500) for done in range(4)]
    assert os.getpid() not in run_tasks(lambda _: os.getpid(), range(4), "")
    assert len(list(tmp_path.iterdir())) < 20


def test_cancel_stops_job_running_on_worker(client):
    def run_item(item):
        if item == "short":
            return distributed.Event("begun").wait(20)
        distributed.Event("begun").set()
        try:
            for _ in range(2000):
                check_cancelled()
                time.sleep(0.01)
        except mr.Cancelled:
            return distributed.Event("stopped").set()

    cancel = threading.Event()
    with pytest.raises(mr.Cancelled), mr.watch(cancel=cancel):  # noqa: PT012
        for _ in run_jobs(run_item, ["long", "short"], "", 2):
            cancel.set()
    assert distributed.Event("stopped").wait(20)


def test_worker_errors_keep_type_and_message(client):
    def raise_input_error(_):
        raise mr.InputError("Bad voxels.")

    with pytest.raises(mr.InputError, match="Bad voxels"):
        run_tasks(raise_input_error, range(3), "")
    with pytest.raises(mr.InputError, match="cannot be sent"):
        run_tasks(partial(max, threading.Lock()), range(3), "")


def test_labels_are_identical_when_a_worker_is_killed_mid_run(client, head, tmp_path):
    with use_local_threads():
        expected = np.asarray(mr.cluster(head.volume).labels)
    kill_marker, main_pid = tmp_path / "fuse", os.getpid()

    def read_or_kill_worker(array, region):
        if os.getpid() != main_pid and region[0].start >= 20:
            try:
                kill_marker.unlink()
            except FileNotFoundError:
                return array[region]
            psutil.Process().kill()
        return array[region]

    result = mr.cluster(
        map_channels(
            head.volume,
            lambda a: Raster(
                partial(read_or_kill_worker, a), a.shape, a.dtype, (1, 1, 1)
            ),
        )
    )
    before = set(client.run(os.getpid).values())
    kill_marker.touch()
    np.testing.assert_array_equal(result.labels, expected)
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1


def test_job_that_kills_workers_does_not_stop_other_jobs(client):
    def run_item(item):
        return psutil.Process().kill() if item == "fatal" else item

    results = dict(run_jobs(run_item, ["a", "fatal", "b"], "", 1))
    assert (results[0], results[2]) == ("a", "b")
    assert "died" in str(results[1])
