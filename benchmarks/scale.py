"""Time and memory on volumes larger than memory, and every method's working memory.

The folder is for scratch files, which take 10 GB at the largest size.
Each figure comes from a fresh process, with kernels already compiled.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import numpy as np
import psutil
from harness import parse_arguments, print_table

import napari_mrclust as mr
from napari_mrclust.core.grid import Grid
from napari_mrclust.core.raster import Raster
from napari_mrclust.core.regions import get_region_shape
from napari_mrclust.engine.tiles import compute_array
from napari_mrclust.io.images import write_image

CHANNELS = ("PD", "T1", "T2")
SHAPES = {"BrainWeb size": (181, 217, 181), "ten times it": (390, 468, 390)}
CHUNK = 64


def add_arguments(parser):
    parser.add_argument(
        "--sizes", type=int, nargs="*", default=[256, 512, 1024], metavar="SIDE"
    )
    parser.add_argument("--methods", nargs="*", default=list(mr.methods()))


def make_lazy_head(shape):
    """A lazy (channel, z, y, x) uint16 phantom of any size, with Rician noise."""
    head = mr.make_phantom((128, 128, 128), noise=0, channels=CHANNELS).volume
    small = np.array([compute_array(head[name]) for name in CHANNELS], np.float32)
    small *= 3000 / small.max(axis=(1, 2, 3), keepdims=True)
    read = partial(read_head_region, small, shape)
    return Raster(read, (3, *shape), np.dtype(np.uint16), (1, CHUNK, CHUNK, CHUNK))


def read_head_region(small, shape, region):
    values = small[region[0]]
    for axis, (s, n) in enumerate(zip(region[1:], shape, strict=True), 1):
        values = values.take(np.arange(s.start, s.stop) * small.shape[axis] // n, axis)
    rng = np.random.default_rng([s.start for s in region])
    real, imaginary = rng.integers(-100, 101, (2, *get_region_shape(region)), np.int8)
    return np.hypot(values + real, imaginary, dtype=np.float32).astype(np.uint16)


@contextmanager
def track_peak_memory():
    """Yields a list that holds the MB resident at the start, and then at the peak."""
    process, done = psutil.Process(), Event()
    resident_mb = [process.memory_info().rss / 1e6] * 2

    def poll_memory():
        while not done.wait(0.002):
            resident_mb[1] = max(resident_mb[1], process.memory_info().rss / 1e6)

    watcher = Thread(target=poll_memory)
    watcher.start()
    try:
        yield resident_mb
    finally:
        done.set()
        watcher.join()


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def write_cube(path, side):
    shape = (side,) * 3
    write_image(
        path, make_lazy_head(shape), Grid.from_spacing(shape, (200 / side,) * 3)
    )


def fit_score_write(path, warm_up):
    def time_stages(source):
        timestamps = [time.perf_counter()]
        result = mr.cluster(mr.load(source), mr.KMeans(n_clusters=4))
        timestamps.append(time.perf_counter())
        result.slices()
        timestamps.append(time.perf_counter())
        result.save(source.with_name("result"), format="ome.zarr", overwrite=True)
        return np.diff([*timestamps, time.perf_counter()])

    with track_peak_memory() as memory:
        time_stages(warm_up)
        busy = time.process_time()
        seconds = time_stages(path)
    voxels = np.prod(mr.load(path).shape)
    return {
        "input GB": 6 * voxels / 1e9,
        **dict(zip(("fit s", "score s", "write s"), seconds, strict=True)),
        "total s": seconds.sum(),
        "ns per voxel": 1e9 * seconds.sum() / voxels,
        "CPU ns per voxel": 1e9 * (time.process_time() - busy) / voxels,
        "peak MB": memory[1],
    }


def measure_working_memory(name, path):
    """MB beyond imports, input and labels, to fit, label and score."""

    def fit_and_score(channels):
        result = mr.cluster(mr.Volume.from_arrays(channels), name)
        labels = np.asarray(result.labels)
        result.fidelity(), result.sicm()
        return labels.nbytes / 1e6

    channels = np.load(path)
    step = channels.shape[1] // 20
    fit_and_score(
        channels[:, ::step, ::step, ::step].copy()
    )  # imports, and loads the kernels
    with track_peak_memory() as memory:
        output = fit_and_score(channels)
    return memory[1] - memory[0] - output


def write_head_array(path, shape):
    np.save(path, compute_array(make_lazy_head(shape)).astype(np.float32))


def main():
    args = parse_arguments(__doc__, add_arguments)
    with TemporaryDirectory(dir=args.data) as scratch:
        warm_up, rows = Path(scratch, "small.ome.zarr"), []
        run_in_subprocess(write_cube, warm_up, CHUNK)
        for side in args.sizes:
            with TemporaryDirectory(dir=scratch) as directory:
                path = Path(directory, "head.ome.zarr")
                run_in_subprocess(write_cube, path, side)
                rows.append(
                    {"side": side, **run_in_subprocess(fit_score_write, path, warm_up)}
                )
        if rows:
            print_table(rows, "k-means on a cube of 3 uint16 channels in OME-Zarr")
        rows = [{"method": name} for name in args.methods]
        for title, shape in SHAPES.items() if rows else ():
            run_in_subprocess(
                write_head_array, path := Path(scratch, "head.npy"), shape
            )
            for row in rows:
                row[title] = run_in_subprocess(
                    measure_working_memory, row["method"], path
                )
        if rows:
            print_table(rows, "Working memory in MB, on 3 float32 channels in memory")


if __name__ == "__main__":
    main()
