"""Time this checkout against another, such as the last release, back to back.

Each checkout runs in its own process, and the two alternate on every job.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import parse_arguments, print_table, time_interleaved
from races import iter_comparisons

import napari_mrclust as mr

CUBE = "a cube in OME-Zarr: fit, score and save"


def add_arguments(parser):
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--cube", type=int, default=256, metavar="SIDE")
    parser.add_argument("--only", default="", help="the jobs whose names hold this")
    parser.add_argument("--serve", type=Path, help="for the two processes")


def build_jobs(data, scratch):
    headline_jobs = {
        job.job: partial(job.run_mrclust, 0) for job in iter_comparisons(data, scratch)
    }
    files = [data / "brainweb" / f"{name}.nii.gz" for name in ("pd", "t1", "t2")]
    volume, out = mr.load(files), scratch / "out"
    result = mr.cluster(volume, "fcm")

    def make_label_call(workflow, *args, **options):
        return lambda: workflow(volume, *args, **options).labels.compute()

    def process_cube():
        fitted = mr.cluster(
            mr.load(scratch.parent / "cube.ome.zarr"), mr.KMeans(n_clusters=4)
        )
        fitted.slices()
        fitted.save(scratch / "cube", format="ome.zarr", overwrite=True)

    command = [sys.executable, "-m", "napari_mrclust", "run", "kmeans", *files]
    return headline_jobs | {
        "default k-means": make_label_call(mr.cluster),
        "Gaussian mixture": make_label_call(mr.cluster, "gmm"),
        "with smoothing": make_label_call(mr.cluster, smoothing=1),
        "with bias correction": make_label_call(mr.cluster, bias_correction=True),
        "tissues": make_label_call(mr.segment_tissues),
        "typicality": result.typicality.compute,
        "20 coronal slices": lambda: [
            result.labels[:, y].compute() for y in range(90, 110)
        ],
        "fit and score": lambda: mr.cluster(volume, "fcm").slices(),
        "fit and save": lambda: mr.cluster(volume, "fcm").save(out, overwrite=True),
        "mrclust run": partial(
            subprocess.run,
            [*command, "-o", scratch / "run", "--overwrite"],
            stdout=subprocess.DEVNULL,
            check=True,
        ),
        CUBE: process_cube,
    }


def serve_jobs(data, scratch):
    """Print the job names, then run each job named on standard input."""
    calls = build_jobs(data, scratch)
    print("\t".join(calls), flush=True)
    for line in sys.stdin:
        calls[line.rstrip("\n")]()
        print(flush=True)


def start_server(root, args, scratch):
    scratch.mkdir()
    return subprocess.Popen(
        [sys.executable, __file__, args.data, root, "--serve", scratch],
        env=os.environ | {"PYTHONPATH": str(root.resolve() / "src")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def request_job(process, job):
    print(job, file=process.stdin, flush=True)
    if not process.stdout.readline():
        sys.exit(f"A checkout failed at '{job}'.")


def main():
    args, rows = parse_arguments(__doc__, add_arguments), []
    if args.serve:
        return serve_jobs(args.data, args.serve)
    roots = {"this": Path(__file__).parents[1], "other": args.other}
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        if args.only in CUBE:
            # Not at the top: it uses internals that the other checkout may lack.
            from scale import run_in_subprocess, write_cube

            run_in_subprocess(write_cube, Path(scratch, "cube.ome.zarr"), args.cube)
        sides = {
            name: stack.enter_context(start_server(root, args, Path(scratch, name)))
            for name, root in roots.items()
        }
        names, _ = (
            p.stdout.readline().rstrip("\n").split("\t") for p in sides.values()
        )
        for job in (name for name in names if args.only in name):
            calls = {
                name: partial(request_job, process, job)
                for name, process in sides.items()
            }
            repeat_count = min(args.turns, 3) if job == CUBE else args.turns
            seconds = time_interleaved(calls, repeat_count)[0]
            times = {f"{name}, ms": 1000 * s for name, s in seconds.items()}
            speedup = seconds["other"] / seconds["this"]
            rows.append({"job": job, **times, "times faster": speedup})
    return print_table(rows, f"Against {args.other}; the cube's side is {args.cube}")


if __name__ == "__main__":
    main()
