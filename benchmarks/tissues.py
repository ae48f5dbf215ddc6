"""Tissue maps of real people from the default call, and a race with a usual recipe."""

import json
import subprocess
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from brainweb import compute_dice
from harness import parse_arguments, print_table, time_interleaved, upsample_volume
from scipy import ndimage

import napari_mrclust as mr

NUCLEI = {"Thalamus": 4, "Caudate": 5, "Putamen": 6, "Pallidum": 7}
"""Their values in the references, beside 1 for ventricles, 2 grey and 3 white."""


def add_arguments(parser):
    parser.add_argument(
        "--peer", metavar="PYTHON", help="an interpreter with deepbet and antspyx"
    )
    parser.add_argument("--only-race", action="store_true", help="skip the accuracy")


def load_array(path):
    volume = mr.load(path)
    return np.asarray(volume[volume.names[0]])


def measure_tissue_volumes(labels, volume):
    return np.bincount(labels.ravel(), minlength=4)[1:4] * volume.grid.voxel_ml


def score_labels(labels, directory):
    """Against the folder's reference and deepbet's mask, where it has them."""
    row = {}
    if (directory / "reference.nii.gz").exists():
        true = load_array(directory / "reference.nii.gz")  # all have voxels of 1 mm
        far = ndimage.distance_transform_edt(true == 0) > 3
        row = {
            "grey": compute_dice(labels == 2, (true == 2) | (true > 3)),
            "white": compute_dice(labels == 3, true == 3),
            "deep grey": (labels[true > 3] == 2).mean(),
            "stray mL": np.count_nonzero(far & (labels > 1)) / 1000,
            "lost mL": np.count_nonzero((true > 1) & (labels == 0)) / 1000,
        }
    if (directory / "deepbet_mask.nii.gz").exists():
        row["mask"] = compute_dice(
            labels > 0, load_array(directory / "deepbet_mask.nii.gz") > 0
        )
    return row


def structure_scores(result, directory):
    true, table = load_array(directory / "reference.nii.gz"), result.structures
    predicted = np.asarray(result.structure_labels)
    return {
        name: compute_dice(
            np.isin(predicted, table.label[table.name.str.contains(name)]), true == k
        )
        for name, k in {"ventricle": 1, **NUCLEI}.items()
    }


def with_mean(rows):
    names = dict.fromkeys(name for row in rows for name in row if name != "scan")
    means = {n: np.mean([row[n] for row in rows if n in row]) for n in names}
    return [*rows, {"scan": "mean", **means}]


def measure_accuracy(data):
    parts, volumes = [], {}
    for group in ("heads", "oasis"):
        rows = []
        for path in sorted((data / group).glob("*/t1.nii.gz")):
            result, name = mr.segment_tissues(path), path.parent.name
            labels = np.asarray(result.labels)
            volumes[name] = measure_tissue_volumes(labels, result.volume)
            rows.append({"scan": name, **score_labels(labels, path.parent)})
            if "grey" in rows[-1]:
                parts.append({"scan": name, **structure_scores(result, path.parent)})
        print_table(with_mean(rows), f"{group}, from T1")
    print_table(with_mean(parts)[-1:], "Dice of structures")

    rows, truth = [], load_array(data / "sri24" / "tissues.nii.gz")
    for name in ("t1", "t2", "pd"):
        labels = np.asarray(
            mr.segment_tissues(data / "sri24" / f"{name}.nii.gz").labels
        )
        mean = np.mean([compute_dice(labels == k, truth == k) for k in (1, 2, 3)])
        rows.append({"channel": name, "mean Dice": mean})
    print_table(rows, "SRI24")
    return volumes


def measure_repeatability(data, volumes):
    def summarize_range(title, each):
        percent = 100 * np.ptp(each, axis=0) / np.mean(each, axis=0)
        return {
            "what differs": title,
            **dict(zip(("CSF", "grey", "white"), percent, strict=True)),
        }

    def measure_volumes(paths, **options):
        result = mr.segment_tissues(paths, **options)
        return result.classes.mL.to_numpy()

    rows = [
        summarize_range("two scans of OASIS 1003", [volumes["1003"], volumes["1023"]])
    ]
    for title, names in (("T1", ["T1W"]), ("all channels", ["T1W", "T2W", "FLAIR"])):
        visits = [
            [next((data / "ms" / visit).glob(f"*_{name}.nii.gz")) for name in names]
            for visit in ("three_grids", "second_visit")
        ]
        rows.append(
            summarize_range(
                f"two visits, {title}", [measure_volumes(v) for v in visits]
            )
        )
    for path in sorted((data / "heads").glob("*/t1.nii.gz")):
        seeds = [measure_volumes(path, seed=seed) for seed in range(4)]
        rows.append(summarize_range(f"four seeds, {path.parent.name}", seeds))
    print_table(rows, "Range of the volumes, in % of their mean")


def measure_memory(data):
    volume = mr.load(data / "heads" / "philips" / "t1.nii.gz")
    rows = []
    for scan in (volume, upsample_volume(volume)):
        tracemalloc.start()
        mr.segment_tissues(scan).get_tally()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append({"scan": str(scan.grid), "working memory, MB": peak / 1e6})
    print_table(rows, "Memory beside the scan itself")


def time_against_peer(data, python):
    rows = []
    for path in sorted((data / "heads").glob("*/t1.nii.gz")):
        times, outputs = time_interleaved(
            {
                "mask": lambda p=path: np.asarray(mr.cluster(p, mask="brain").labels),
                "all": lambda p=path: np.asarray(mr.segment_tissues(p).labels),
            },
            repeats=3,
        )
        with tempfile.TemporaryDirectory() as directory:
            script = Path(__file__).with_name("tissue_peer.py")
            subprocess.run(
                [python, script, path, directory], check=True, capture_output=True
            )
            seconds = json.loads(Path(directory, "seconds.json").read_text())
            predicted = {
                n: load_array(Path(directory, f"{n}.nii")).copy() for n in seconds
            }
        seconds["ours"], predicted["ours"] = times, outputs["all"][0]
        for tool, tool_seconds in seconds.items():
            row = {"scan": path.parent.name, "tool": tool}
            row |= {f"{part}, s": tool_seconds[part] for part in tool_seconds}
            row |= {
                f"{part}, times ours": tool_seconds[part] / times[part]
                for part in tool_seconds
            }
            rows.append(row | score_labels(predicted[tool], path.parent))
    print_table(rows, "From the file to every label, against two recipes of the peer")


if __name__ == "__main__":
    args = parse_arguments(__doc__, add_arguments)
    if not args.only_race:
        measure_repeatability(args.data, measure_accuracy(args.data))
        measure_memory(args.data)
    if args.peer:
        time_against_peer(args.data, args.peer)
