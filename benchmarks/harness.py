"""What the benchmarks share: the data, fair timing, and Markdown tables."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import napari_mrclust as mr


def parse_arguments(description, configure=None):
    """Parse the command line; ``.data`` is the directory of real scans."""
    pinned = [n for n in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if n in os.environ]
    if pinned:
        sys.exit(f"Unset {' and '.join(pinned)}: they slow the peers down.")
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="laid out as in docs/benchmarks.md")
    if configure:
        configure(parser)
    return parser.parse_args()


def load_brainweb(data):
    """Return the PD, T1 and T2 volume, the brain mask, and the tissue labels in it."""
    directory = data / "brainweb"
    volume = mr.load([directory / f"{name}.nii.gz" for name in ("pd", "t1", "t2")])
    mask = mr.load(directory / "brainmask.nii.gz")["brainmask"] > 0
    truth = mr.load(directory / "labels.nii.gz")["labels"]
    return volume, mask, np.where(truth == 8, 2, truth) * mask  # glial matter is grey


def upsample_volume(volume, times=10):
    """Return `volume` with `times` as many voxels, by nearest-neighbour upsampling."""
    if times == 1:
        return volume
    factor = times ** (1 / 3)
    indices = [
        np.arange(round(n * factor)) * n // round(n * factor) for n in volume.shape
    ]
    channels = {name: c[np.ix_(*indices)] for name, c in volume.channels.items()}
    affine = volume.grid.affine @ np.diag([1 / factor] * 3 + [1])
    grid = replace(
        volume.grid, shape=tuple(map(len, indices)), affine=affine, header=None
    )
    return mr.Volume(channels, grid)


def time_interleaved(calls, repeats=5, warm_up=True, summarize=None):
    """Time the `calls` in alternation, so that machine noise affects all equally.

    Return each call's median seconds, and the list of its outputs. `summarize` reduces
    each output before it is stored, since large stored outputs slow later calls.
    """
    times = {name: [] for name in calls}
    outputs = {name: [] for name in calls}
    for repeat in range(-warm_up, repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            output = call()
            if repeat >= 0:
                times[name].append(time.perf_counter() - start)
                outputs[name].append(summarize(output) if summarize else output)
            del output
    return {name: statistics.median(t) for name, t in times.items()}, outputs


def make_python_call(*arguments, **environment):
    arguments = [sys.executable, *map(str, arguments)]
    return partial(
        subprocess.run,
        arguments,
        check=True,
        stdout=subprocess.DEVNULL,
        env=os.environ | environment,
    )


def print_table(rows, title=None):
    """Print a list of dicts as a Markdown table."""
    # Not at the top: versus.py imports this module against other checkouts.
    from napari_mrclust.io.tables import format_cell

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names)]
    lines += [[format_cell(row.get(name, "")) for name in names] for row in rows]
    if title:
        print(f"{title}\n")
    print(
        "\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True
    )
