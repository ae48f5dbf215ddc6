"""The methods that find their own class count: iLIAC, DAAC, ONM and LAMDA."""

from functools import partial

import fastcluster
import numpy as np
from harness import load_brainweb, parse_arguments, print_table, time_interleaved
from skimage.transform import resize

import napari_mrclust as mr
from napari_mrclust.algorithms.agglomeration import build_dendrogram

MIPC = {"iLIAC": mr.ILIAC, "DAAC": mr.DAAC, "ONM": mr.ONM}
METHODS = {**MIPC, "LAMDA": mr.LAMDA}


def extract_grey_slice(volume, channel, z, side=124):
    """An axial slice as a square picture of bytes, like the paper's."""
    image = resize(np.asarray(volume[channel][z]), (side, side), preserve_range=True)
    return np.rint(image * (255 / image.max())).astype(np.uint8)


def slice_table(volume):
    rows = []
    for channel, z in (("t1", 60), ("t1", 90), ("t1", 120), ("t2", 90), ("pd", 90)):
        image, row = (
            extract_grey_slice(volume, channel, z),
            {"slice": f"{channel.upper()} {z}"},
        )
        for name, cls in MIPC.items():
            result = mr.cluster(image, cls.preset("paper"), mask="none", block=(2, 2))
            row[f"{name} classes"] = len(result.centers)
            row[f"{name} ICI"] = f"{result.sicm().ici:.1f}"
        rows.append(row)
    return rows


def count_table(data, volume):
    sets = {
        "BrainWeb": [volume],
        "SRI24": [
            mr.load([data / "sri24" / f"{c}.nii.gz" for c in ("pd", "t1", "t2")])
        ],
        "BraTS": [
            [case / f"{c}.nii.gz" for c in ("flair", "t1", "t1ce", "t2")]
            for case in sorted((data / "brats").iterdir())
        ],
    }
    settings = {
        "defaults": {},
        "no mask": {"mask": "none"},
        "2x2x2 blocks": {"block": (2, 2, 2)},
        "T1 alone": {},
    }
    rows = []
    for title, scans in sets.items():
        counts = {setting: {name: [] for name in METHODS} for setting in settings}
        for scan in scans:
            scan = scan if isinstance(scan, mr.Volume) else mr.load(scan)
            for setting, options in settings.items():
                channels = scan.select("t1") if setting == "T1 alone" else scan
                for name, cls in METHODS.items():
                    result = mr.cluster(channels, cls(), **options)
                    counts[setting][name].append(len(result.centers))
        for setting, class_counts in counts.items():
            spans = {
                name: " to ".join(map(str, sorted({min(n), max(n)})))
                for name, n in class_counts.items()
            }
            rows.append({"data": title, "setting": setting, **spans})
    return rows


def fit_and_label(volume, method):
    result = mr.cluster(volume, method)
    return result, np.asarray(result.labels)


def quality_table(volume, mask, truth):
    rows = []
    methods = {name: cls() for name, cls in METHODS.items()}
    for name, method in {
        **methods,
        "LAMDA classic": mr.LAMDA.preset("classic"),
    }.items():
        result, labels = fit_and_label(volume, method)
        n = len(result.centers)
        votes = np.zeros((n + 1, 4))
        np.add.at(votes, (labels[mask], truth[mask]), 1)
        peer = mr.KMeans(n_clusters=n)
        seconds, outputs = time_interleaved(
            {
                "own": partial(fit_and_label, volume, method),
                "peer": partial(fit_and_label, volume, peer),
            },
            repeats=3,
        )
        rows.append(
            {
                "method": name,
                "classes": n,
                "purity": votes.max(axis=1).sum() / votes.sum(),
                "RMSE": result.fidelity().rmse,
                "k-means RMSE": outputs["peer"][0][0].fidelity().rmse,
                "seconds": seconds["own"],
                "times k-means": seconds["own"] / seconds["peer"],
            }
        )
    return rows


def merging_table(volume):
    rng, rows = np.random.default_rng(0), []
    sets = {}
    for side in (130, 256):
        blocks = extract_grey_slice(volume, "t1", 90, side).reshape(side // 2, 2, -1, 2)
        sets[f"{side}x{side} slice"] = blocks.transpose(0, 2, 1, 3).reshape(-1, 4)
    voxels = np.stack([np.ravel(c) for c in volume.channels.values()], axis=1)
    sets["voxels"] = voxels[rng.choice(len(voxels), 4000, replace=False)]
    sets["noise"] = rng.normal(size=(4000, 16))
    for name, objects in sets.items():
        objects = objects.astype(float)
        seconds, _ = time_interleaved(
            {
                "ours, s": partial(build_dendrogram, objects.T),
                "fastcluster, s": partial(
                    fastcluster.linkage_vector, objects, "median"
                ),
            },
            repeats=3,
        )
        n, p = objects.shape
        rows.append({"data": name, "objects": n, "features": p, **seconds})
    return rows


def main():
    data = parse_arguments(__doc__).data
    volume, mask, truth = load_brainweb(data)
    print_table(slice_table(volume), "124x124 slices in 2x2 blocks, paper presets")
    print_table(count_table(data, volume), "Class counts on whole volumes")
    print_table(quality_table(volume, mask, truth), "Fitting and labelling BrainWeb")
    print_table(merging_table(volume), "Median linkage")


if __name__ == "__main__":
    main()
