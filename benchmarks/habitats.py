"""The habitat study of the BraTS cases: its accuracy, a race with HABIT, and scale."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from harness import parse_arguments, print_table, time_interleaved

import napari_mrclust as mr

CONTRASTS = ("t1", "t2", "flair", "t1ce")
CONFIGURATIONS = {
    "voxels, 3 classes": (["--sweep", "none"], ["0", "3"]),
    "voxels, 2 to 8 classes tried": ([], ["0", "auto"]),
    "50 supervoxels, 2 to 8 classes tried": (["--supervoxels", "50"], ["50", "auto"]),
}
"""Our options, and the arguments of habit_study.py."""


def measure_accuracy(study, scratch, _):
    cases = sorted(directory.name for directory in study.iterdir())
    masks = (np.asarray(nib.load(study / c / "seg.nii.gz").dataobj) for c in cases)
    enhancing = [(seg == 4).sum() / (seg > 0).sum() for seg in masks]
    rows = []
    for count in range(2, 6):
        out, method = scratch / f"{count} classes", mr.KMeans(n_clusters=count)
        table = mr.batch(study, method, out, pooled=True, mask="seg", sweep=[])
        model = mr.load_model(out)
        bright = model.fit.rule.centers[:, model.channels.index("t1ce")].argmax() + 1
        fraction = table.set_index("subject")[f"Class {bright} share"][cases]
        rows.append({"habitats": count, "r": np.corrcoef(fraction, enhancing)[0, 1]})
    print_table(rows, "The T1ce-bright habitat's share against the enhancing share")


def time_against_habit(study, scratch, options):
    """Each side is a whole process, from files to maps and a table."""
    if options.habit is None:
        return
    for case in study.iterdir():
        sources = {f"images/{case.name}/{name}": name for name in CONTRASTS}
        for relative_path, name in {**sources, f"masks/{case.name}/t1": "seg"}.items():
            (directory := scratch / "habit" / relative_path).mkdir(parents=True)
            (directory / f"{name}.nii.gz").symlink_to(case.resolve() / f"{name}.nii.gz")
    run = partial(subprocess.run, check=True, capture_output=True)
    mrclust_command = [sys.executable, "-m", "napari_mrclust", "batch", "kmeans", study]
    mrclust_command += [
        "-o",
        scratch / "ours",
        "--pooled",
        "--mask",
        "seg",
        "--overwrite",
    ]
    habit_command = [options.habit, Path(__file__).with_name("habit_study.py")]
    habit_command += [scratch / "habit", scratch / "theirs"]
    rows = []
    for title, (mrclust_options, habit_options) in CONFIGURATIONS.items():
        run(
            [*mrclust_command, *mrclust_options]
        )  # compiles the kernels, and fills the disk's cache
        calls = {
            "ours": partial(run, [*mrclust_command, *mrclust_options]),
            "HABIT": partial(run, [*habit_command, *habit_options, "10"]),
            "HABIT, one start": partial(run, [*habit_command, *habit_options, "1"]),
        }
        seconds, _ = time_interleaved(calls, options.repeats, warm_up=False)
        rows.append({"recipe": title, **{f"{k} s": v for k, v in seconds.items()}})
    print_table(rows, "Files to table. HABIT's recipes start k-means ten times")


def measure_scaling(_, scratch, options):
    """Generated heads, each with a cube of its brain as the region."""
    rows, directories = [], []
    for i in range(300):
        (directory := scratch / "many" / f"p{i}").mkdir(parents=True)
        if i < 10:
            volume = mr.make_phantom((40, 48, 40), seed=i).volume
            seg = np.pad(np.ones((10, 12, 10), np.uint8), ((15,), (18,), (15,)))
            arrays = {"t1": volume["T1"], "t2": volume["T2"], "seg": seg}
            for name, array in arrays.items():
                image = nib.Nifti1Image(np.asarray(array).T, volume.grid.affine)
                nib.save(image, directory / f"{name}.nii.gz")
        else:
            for file in directories[i % 10].iterdir():
                (directory / file.name).write_bytes(file.read_bytes())
        directories.append(directory)
    for run_index, count in enumerate((5, 30, 100, 300)):
        wall, cpu = time.perf_counter(), time.process_time()
        out = scratch / f"{count} subjects"
        mr.batch(directories[:count], "kmeans", out, pooled=True, mask="seg", sweep=[])
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        each = {"ms each": 1000 * wall / count, "CPU ms each": 1000 * cpu / count}
        rows += [{"subjects": count, **each}] * (run_index > 0)  # the first warms up
    print_table(rows, "Time for each subject")


def main():
    parts = {
        "accuracy": measure_accuracy,
        "habit": time_against_habit,
        "scale": measure_scaling,
    }

    def add_arguments(parser):
        parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
        parser.add_argument("--habit", help="a Python that has habitat-analysis")
        parser.add_argument("--repeats", type=int, default=3)

    options = parse_arguments(__doc__, add_arguments)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            parts[name](options.data / "brats", Path(scratch), options)


if __name__ == "__main__":
    main()
