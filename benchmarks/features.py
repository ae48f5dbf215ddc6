"""The brain features and the measures, through the API, the command and the dock.

Each runs on a head and on a glioma case, at about an eighth of their voxels, as they
are, and at ten times as many. It needs a display.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import (
    make_python_call,
    parse_arguments,
    print_table,
    time_interleaved,
    upsample_volume,
)
from viewer import ViewerDriver

import napari_mrclust as mr
from napari_mrclust.io.images import write_image

SIZES = {"an eighth": 1 / 8, "as it is": 1, "ten times": 10}


def add_arguments(parser):
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))


def write_channels(volume, directory):
    paths = [directory / f"{name}.nii.gz" for name in volume.names]
    for path, array in zip(paths, volume.channels.values(), strict=True):
        write_image(path, array, volume.grid)
    return paths


def build_api_calls(head, glioma, tumour, scratch):
    def make_label_call(workflow, *args, **options):
        return lambda: workflow(*args, **options).labels.compute()

    def make_uncached_call(name, *args, **options):
        """With none of the passes that an earlier call left."""
        return lambda: getattr(result.with_segmentation(result.segmentation), name)(
            *args, **options
        )

    result = mr.segment_tissues(head)
    saved = result.save(scratch / "saved")
    return {
        "tissues": make_label_call(mr.segment_tissues, head),
        "tissues and lesions": make_label_call(
            mr.segment_tissues, glioma, pathology=True
        ),
        "align": lambda: [np.asarray(c) for c in mr.align(glioma).channels.values()],
        "habitats": make_label_call(mr.cluster, glioma, mask=tumour),
        "200 supervoxels": make_label_call(
            mr.cluster, glioma, mask=tumour, supervoxels=200
        ),
        "structures": make_uncached_call("structure_columns"),
        "anomaly": result.anomaly.compute,
        "measure": make_uncached_call("measure"),
        "components": make_uncached_call("components"),
        "heterogeneity": make_uncached_call("heterogeneity"),
        "export": make_uncached_call("export", scratch / "a.seg.nrrd", overwrite=True),
        "report": make_uncached_call("report", scratch / "a.html", overwrite=True),
        "save": make_uncached_call("save", saved, overwrite=True),
        "reopen": lambda: mr.load_result(saved, head).classes,
    }


def build_commands(head, glioma, tumour, scratch):
    mask = mr.Volume({"tumour": tumour.astype(np.uint8)}, glioma.grid)
    head, glioma, (mask,) = (
        write_channels(volume, scratch / name)
        for name, volume in {"head": head, "glioma": glioma, "mask": mask}.items()
    )

    def make_command(*arguments, to=("-o", scratch / "out")):
        return make_python_call("-m", "napari_mrclust", *arguments, *to, "--overwrite")

    return {
        "tissues": make_command("tissues", *head),
        "export": make_command("export", scratch / "out", to=[scratch / "a.seg.nrrd"]),
        "tissues and lesions": make_command("tissues", *glioma, "--pathology"),
        "200 supervoxels": make_command(
            "run", "kmeans", *glioma, "--mask", mask, "--supervoxels", 200
        ),
    }


def time_dock(volume, pathology):
    """Seconds from a press until it shows on screen; medians of three."""
    bench = ViewerDriver(volume)
    tab, session, times = bench.main.tissues, bench.session, []
    bench.main.open_tab("tissues")
    tab.form["pathology"].value = pathology
    for _ in range(4):
        render_seconds = bench.time_to_screen(
            tab.run_button.native.click, session.runs.current
        )
        bench.wait_until_idle()
        session.layout("single")
        bench.wait_until_idle()
        times.append(
            (render_seconds, bench.time_to_screen(partial(session.layout, "planes")))
        )
        bench.wait_until_idle()
    bench.restore()
    bench.viewer.close()
    return np.median(times[1:], axis=0)


def main():
    args, rows = parse_arguments(__doc__, add_arguments), {}
    case = max((args.data / "brats").iterdir())
    sources = args.data / "heads" / "aomic" / "t1.nii.gz", case, case / "seg.nii.gz"
    for size in args.sizes:
        head, glioma, labels = (
            upsample_volume(mr.load(s), SIZES[size]) for s in sources
        )
        seconds, repeat_count = {}, 1 if SIZES[size] > 1 else 3
        for interface, build_calls in {
            "api": build_api_calls,
            "command": build_commands,
        }.items():
            with TemporaryDirectory() as scratch:
                calls = build_calls(head, glioma, labels["seg"] > 0, Path(scratch))
                for name, call in calls.items():
                    seconds[interface, name] = time_interleaved(
                        {0: call}, repeat_count
                    )[0][0]
        seconds["dock", "tissues"], seconds["dock", "three planes"] = time_dock(
            head, False
        )
        seconds["dock", "tissues and lesions"] = time_dock(glioma, True)[0]
        for (interface, name), time in seconds.items():
            rows.setdefault((interface, name), {"through": interface, "work": name})[
                size
            ] = time
    print_table(list(rows.values()), "Seconds")


if __name__ == "__main__":
    main()
