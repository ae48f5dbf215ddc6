"""Anomalies, worst slices and clicks, against the raters' lesions.

Every case is clustered by the default fuzzy c-means, with no mask given.
"""

from functools import partial

import numpy as np
from harness import parse_arguments, print_table, time_interleaved
from scipy import ndimage
from sklearn.metrics import average_precision_score

import napari_mrclust as mr

TRUTHS = ("GOLD_STANDARD.nii.gz", "seg.nii.gz")


def iter_cases(data, collection):
    """Each case's name, its clustering, and where its raters saw lesions."""
    for directory in sorted((data / collection).iterdir()):
        files = sorted(directory.glob("*.nii.gz"))
        for file in (f for f in files if f.name in TRUTHS):
            volume = mr.load([f for f in files if f != file])
            (truth,) = mr.load(file, grid=volume.grid).channels.values()
            yield directory.name, mr.cluster(volume, "fcm"), np.asarray(truth) > 0


def measure_precision(name, result, truth):
    inside = np.asarray(result.labels) > 0
    maps = -np.asarray(result.typicality), np.asarray(result.anomaly)
    old, new = (average_precision_score(truth[inside], m[inside]) for m in maps)
    return {"case": name, "typicality": old, "anomaly": new, "ratio": new / old}


def measure_worst_slices(name, result, truth):
    areas = truth.sum(axis=(1, 2)) / truth.sum(axis=(1, 2)).max()
    table = result.slices().query("voxels > 0.05 * voxels.max()")
    peak_voxels = result.findings("anomalies")["voxel"]
    return {
        "case": name,
        "highest mean RMSE": areas[table["rmse"].idxmax()],
        "worst": areas[mr.worst_slices(result)[0]],
        "least typical": areas[mr.worst_slices(result, "typicality")[0]],
        "rank of the first anomaly in a lesion": next(
            (rank for rank, voxel in enumerate(peak_voxels, 1) if truth[voxel]), "none"
        ),
    }


def measure_clicks(name, result, truth):
    """Click the deepest voxel of the raters' largest lesions, up to ten."""
    components, _ = ndimage.label(truth, np.ones((3, 3, 3)))
    sizes, depth = (
        np.bincount(components.ravel())[1:],
        ndimage.distance_transform_edt(truth),
    )
    largest_ids = [
        component_id + 1
        for component_id in np.argsort(-sizes)[:10]
        if sizes[component_id] >= 30
    ]
    dices, slowest = [], {"grow": 0, "remove": 0}
    for component_id in largest_ids:
        voxel = np.unravel_index(
            np.where(components == component_id, depth, 0).argmax(), components.shape
        )
        grown = result.grow(voxel, 9)
        grown_mask, lesion = np.asarray(grown.labels) == 9, components == component_id
        dices.append(
            2 * (grown_mask & lesion).sum() / (grown_mask.sum() + lesion.sum())
        )
        calls = {
            "grow": partial(result.grow, voxel, 9),
            "remove": partial(grown.remove_component, voxel),
        }
        slowest = {
            k: max(slowest[k], s) for k, s in time_interleaved(calls, 1)[0].items()
        }
    return {
        "case": name,
        "lesions": len(largest_ids),
        "median Dice": np.median(dices),
        **{f"slowest {k}, ms": 1000 * seconds for k, seconds in slowest.items()},
    }


def main():
    data, rows = (
        parse_arguments(__doc__).data,
        {measure_precision: [], measure_worst_slices: [], measure_clicks: []},
    )
    for collection in ("ms", "brats"):
        for case in iter_cases(data, collection):
            for measure, case_rows in rows.items():
                case_rows.append(measure(*case))
    print_table(
        rows[measure_precision], "Average precision for the raters' lesion voxels"
    )
    print_table(
        rows[measure_worst_slices],
        "Lesion area in the slice jumped to, over the largest",
    )
    print_table(rows[measure_clicks], "One click in a lesion")


if __name__ == "__main__":
    main()
