"""Time every method, map, score, mask, correction, format and start-up.

Each figure stands beside a peer, or else a floor: one copy of the input and one
write of the output. The last table ranks them by how far they are from either.
The dock's part needs a display.
"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import numpy as np
import recipes
from figures import TIMINGS, Timing, print_slowest, print_timings, record_timing
from formats import time_file_formats
from harness import make_python_call, parse_arguments, print_table, time_interleaved
from inputs import build_inputs

import napari_mrclust as mr
from napari_mrclust.algorithms.distances import find_nearest_centers

MAPS = (
    "labels",
    "quantized",
    "typicality",
    "membership",
    "fractions",
    "residual",
    "subsegments",
)
OPTIONS = {
    "no mask": {"mask": "none"},
    "auto mask": {"mask": "auto"},
    "head mask": {"mask": "head"},
    "brain mask": {"mask": "brain"},
    "blocks": {"block": (1, 2, 2)},
    "bias": {"bias_correction": True},
    "smoothing": {"smoothing": 1},
}
NO_HEAD = [("brain mask", "one slice")]


def make_copy_baseline(volume, output=None):
    """Return a call that copies the input, and fills an array like `output`."""

    def copy_and_fill():
        for channel in volume.channels.values():
            np.array(channel)
        if output is not None:
            np.ones(output.shape, output.dtype)

    return copy_and_fill


def make_scikit_learn_call(volume, result):
    """Fit the nearest scikit-learn model on a sample of the same mask, and predict."""
    mask, mixture = np.asarray(result.labels) > 0, result.model.method.kind == "gmm"
    return lambda: recipes.cluster_voxels(
        get_arrays(volume), mask, len(result.centers), mixture
    )


def get_arrays(volume):
    return [np.asarray(channel) for channel in volume.channels.values()]


def compute_labels(volume, *args, **options):
    return mr.cluster(volume, *args, **options).labels.compute()


def time_methods(volumes, files, scratch):
    for title, volume in volumes.items():
        mask = compute_labels(volume) > 0
        for name in mr.methods():
            peer = make_scikit_learn_call(volume, mr.cluster(volume, name, mask=mask))
            record_timing(
                name,
                title,
                partial(compute_labels, volume, name, mask=mask),
                peer=peer,
                repeats=1 if title == "ten times" else 3,
            )
    return "API: fit and label, against scikit-learn at the same class count and mask"


def make_peer_scripts(volume, result):
    """Return the peer script for each map, score and option."""
    channels, labels = get_arrays(volume), np.asarray(result.labels)
    mask, arguments = labels > 0, (channels, labels, result.centers)
    return {
        "fractions": partial(recipes.unmix_fractions, *arguments),
        "residual": lambda: recipes.scatter_to_mask(
            recipes.compute_residuals(*arguments), mask, np.float32
        ),
        "fidelity": partial(recipes.compute_fidelity, *arguments),
        "sicm": partial(recipes.compute_sicm, *arguments),
        "no mask": lambda: recipes.cluster_voxels(channels, np.ones_like(mask)),
        "auto mask": lambda: recipes.cluster_voxels(
            channels, recipes.threshold_foreground(channels)
        ),
        "head mask": lambda: recipes.cluster_voxels(
            channels, recipes.find_head_mask(channels)
        ),
        "blocks": partial(recipes.cluster_blocks, channels, mask),
        "bias": lambda: recipes.cluster_voxels(
            list(recipes.correct_with_n4(channels, mask)), mask
        ),
        "smoothing": partial(recipes.smooth_labels, channels, mask),
    }


def time_maps(volumes, files, scratch):
    for title, volume in volumes.items():
        result = mr.cluster(volume)
        scripts = make_peer_scripts(volume, result)
        for name in MAPS:
            array = getattr(result, name)
            baseline = make_copy_baseline(volume, array)
            record_timing(
                name, title, array.compute, floor=baseline, slow_peer=scripts.get(name)
            )
        for name in ("fidelity", "sicm"):
            call = partial(
                lambda r, n: getattr(r.with_segmentation(r.segmentation), n)(),
                result,
                name,
            )
            record_timing(
                name,
                title,
                call,
                floor=make_copy_baseline(volume),
                slow_peer=scripts[name],
            )
        for name, option in OPTIONS.items():
            if (name, title) in NO_HEAD:
                continue
            call, baseline = (
                partial(compute_labels, volume, **option),
                make_copy_baseline(volume, result.labels),
            )
            record_timing(
                f"fit and label, {name}",
                title,
                call,
                floor=baseline,
                slow_peer=scripts.get(name),
            )
    return "API: maps, scores and options of 3-class k-means"


def time_formats(volumes, files, scratch):
    return time_file_formats(ARGS.data, volumes, files, scratch)


def time_commands(volumes, files, scratch):
    mrclust, script = (
        ("-m", "napari_mrclust"),
        Path(__file__).with_name("scikit_script.py"),
    )
    out = ("-o", scratch / "out", "--overwrite")
    for title, paths in files.items():
        for name in mr.methods() if title == "BrainWeb" else ["kmeans"]:
            measured = make_python_call(
                *mrclust, "run", name, *paths, *out, "--mask", "none"
            )
            count = len(mr.cluster(volumes[title], name, mask="none").centers)
            peer = make_python_call(script, scratch / "peer", count, *paths)
            baseline = (
                make_python_call(script.with_name("bare_start.py"))
                if title == "one slice"
                else None
            )
            record_timing(
                f"run {name}",
                title,
                measured,
                peer=peer,
                floor=baseline,
                repeats=3 if name == "kmeans" else 1,
            )
    record_timing(
        "--help",
        "BrainWeb",
        make_python_call(*mrclust, "--help"),
        floor=make_python_call("-c", ""),
        repeats=5,
    )
    return "Whole processes, against a nibabel and scikit-learn script, or bare Python"


def time_dock(volumes, files, scratch):
    from viewer import ViewerDriver

    for title, volume in volumes.items():
        bench = ViewerDriver(volume)
        for name in mr.methods() if title == "BrainWeb" else ["kmeans"]:
            bench.time_run(name)
            measured = np.median([bench.time_run(name)[0] for _ in range(3)])
            script = make_scikit_learn_call(volume, bench.session.result)
            peer, baseline = (
                time_interleaved({"peer": script}, 1)[0]["peer"],
                bench.time_redraw(),
            )
            TIMINGS.append(
                Timing(f"Run {name}", title, measured, baseline, peer + baseline)
            )
        bench.viewer.close()
    return "Dock: Run to labels drawn, against napari alone, or scikit-learn and napari"


def measure_targets(volumes, files, scratch):
    options = {"method": mr.KMeans(n_clusters=13), "mask": "none"}
    floats, large = (
        mr.cluster(volumes[t], **options) for t in ("float32", "ten times")
    )
    seconds, _ = time_interleaved(
        {"labels": floats.labels.compute, "copy": make_copy_baseline(floats.volume)}, 9
    )

    def label_on_threads(count):
        with dask.config.set(num_workers=count):
            large.labels.compute()

    points, centers = np.ones((3, 2**19), np.float32), np.ones((13, 3))

    def run_bare_kernel(count):
        with ThreadPoolExecutor(count) as pool:
            list(
                pool.map(
                    lambda _: find_nearest_centers(points, centers)[0][0], range(150)
                )
            )

    threads, _ = time_interleaved(
        {
            (f, n): partial(f, n)
            for f in (label_on_threads, run_bare_kernel)
            for n in (1, 2)
        },
        9,
    )
    cache = scratch / "kernels"

    def compile_and_run(title):
        arguments = (
            "-m",
            "napari_mrclust",
            "run",
            "kmeans",
            *files[title],
            "-o",
            scratch / "out",
        )
        return make_python_call(*arguments, "--overwrite", NUMBA_CACHE_DIR=str(cache))()

    first, _ = time_interleaved(
        {"first": lambda: (shutil.rmtree(cache, True), compile_and_run("BrainWeb"))},
        3,
        False,
    )
    kernels = set(cache.rglob("*.nbc"))
    for title in (
        "BraTS int16",
        "float32",
        "sagittal .nii",
        "16 channels",
        "one slice",
    ):
        compile_and_run(title)
    new_kernels = [path for path in cache.rglob("*.nbc") if path not in kernels]
    recompiled_count = sum(not path.name.endswith(".1.nbc") for path in new_kernels)
    rows = {
        "13-class labels of float32, in copies of the input": seconds["labels"]
        / seconds["copy"],
        "two threads against one, at ten times BrainWeb": threads[label_on_threads, 1]
        / threads[label_on_threads, 2],
        "the same for a bare kernel, which is all that the machine gives": threads[
            run_bare_kernel, 1
        ]
        / threads[run_bare_kernel, 2],
        "the first run ever, compiling included, in s": first["first"],
        "kernels that other types and orders compile again": recompiled_count,
        "kernels that only those need": len(new_kernels) - recompiled_count,
    }
    print_table([{"": name, "measured": value} for name, value in rows.items()])


def main():
    with TemporaryDirectory() as scratch:
        volumes, files = build_inputs(ARGS.data, Path(scratch))
        for part in ARGS.parts:
            start = len(TIMINGS)
            if title := PARTS[part](volumes, files, Path(scratch)):
                print_timings(title, start)
    print_slowest()


PARTS = {
    "targets": measure_targets,
    "methods": time_methods,
    "maps": time_maps,
    "formats": time_formats,
    "command": time_commands,
    "dock": time_dock,
}

if __name__ == "__main__":
    ARGS = parse_arguments(
        __doc__,
        lambda p: p.add_argument(
            "--parts", nargs="+", choices=PARTS, default=list(PARTS)
        ),
    )
    main()
