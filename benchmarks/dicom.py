"""Opening the prostate study, against another checkout and against dcm2niix alone.

    python benchmarks/dicom.py DATA --against OTHER_CHECKOUT

Each side opens the folder and reads every voxel, in a process of its own: once as
the first thing that the process does, and then again.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import dcm2niix
from harness import parse_arguments, print_table, time_interleaved

OPEN = """
import sys, time
import numpy as np
import napari_mrclust as mr
load = mr.load
for _ in range(2):
    start = time.perf_counter()
    volume = load(sys.argv[1])
    opened = time.perf_counter()
    [np.asarray(channel) for channel in volume.channels.values()]
    print(opened - start, time.perf_counter() - start)
"""
COLUMNS = ("first open", "first open and read", "open", "open and read")


def time_checkout(checkout, study):
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, "-c", OPEN, study]
    return list(map(float, subprocess.check_output(command, env=environment).split()))


def run_dcm2niix(study):
    with tempfile.TemporaryDirectory() as directory:
        dcm2niix.main(["-o", directory, str(study)], capture_output=True, check=True)


def main():
    options = parse_arguments(
        __doc__, lambda parser: parser.add_argument("--against", type=Path)
    )
    study = options.data / "prostate"
    sides = {"this checkout": Path(__file__).parents[1], "other": options.against}
    _, runs = time_interleaved(
        {n: lambda c=c: time_checkout(c, study) for n, c in sides.items() if c}
    )
    rows = [
        {"ms": name}
        | {
            column: round(1000 * statistics.median(times))
            for column, times in zip(COLUMNS, zip(*each, strict=True), strict=True)
        }
        for name, each in runs.items()
    ]
    print_table(rows)
    alone, _ = time_interleaved({"dcm2niix": lambda: run_dcm2niix(study)})
    print(f"dcm2niix alone: {1000 * alone['dcm2niix']:.0f} ms")


if __name__ == "__main__":
    main()
