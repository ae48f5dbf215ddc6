"""The headline speed table: each job of races.py against its peer."""

import itertools
import statistics
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import parse_arguments, print_table, time_interleaved
from races import iter_comparisons


def add_arguments(parser):
    parser.add_argument("--turns", type=int, default=9, help="each with its own seed")
    parser.add_argument("--only", default="", help="the jobs whose names hold this")


def measure_job(job, repeat_count):
    def call_with_next_seed(side, seeds):
        return side(next(seeds))

    sides = {"ours": job.run_mrclust, "peer": job.run_peer}
    calls = {
        name: partial(call_with_next_seed, f, itertools.count())
        for name, f in sides.items()
    }
    seconds, outputs = time_interleaved(calls, repeat_count, summarize=job.compute_mse)
    errors = {name: statistics.median(a) for name, a in outputs.items()}
    return {
        "job": job.job,
        "peer": job.peer,
        "our ms": 1000 * seconds["ours"],
        "peer's ms": 1000 * seconds["peer"],
        "times faster": seconds["peer"] / seconds["ours"],
        "target": job.target,
        "our MSE": errors["ours"],
        "peer's MSE": errors["peer"],
    }


def main():
    args = parse_arguments(__doc__, add_arguments)
    with TemporaryDirectory() as scratch:
        jobs = (
            j for j in iter_comparisons(args.data, Path(scratch)) if args.only in j.job
        )
        print_table(
            [measure_job(job, args.turns) for job in jobs], "Medians over the turns"
        )


if __name__ == "__main__":
    main()
