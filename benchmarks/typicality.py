"""The fuzzy family on brains, and what atypical voxels catch."""

import numpy as np
from harness import load_brainweb, parse_arguments, print_table
from scipy.io import loadmat
from scipy.ndimage import distance_transform_edt
from scipy.spatial.distance import pdist

import napari_mrclust as mr

THRESHOLDS = (0.1, 0.05, 0.02)


def load_channels(directory, *names):
    return mr.load([directory / f"{name}.nii.gz" for name in names])


def tissue_dice(data):
    volume, mask, truth = load_brainweb(data)
    methods = ["fcm", "pcm", "pfcm", "gk", "gkpfcm", mr.GKPFCM.preset("paper")]
    table = mr.compare(volume, methods, mask=mask, reference=truth).table
    rows = table[["mean_dice", "ari"]].reset_index().to_dict("records")
    print_table(rows, "BrainWeb, three classes in the brain mask")


def iter_brains(data):
    volume, mask, _ = load_brainweb(data)
    yield volume, mask
    yield volume, "auto"
    yield load_channels(data / "sri24", "pd", "t1", "t2"), "auto"
    yield load_channels(data / "ms" / "patient19", "T1", "T2", "FLAIR"), "auto"
    for case in sorted((data / "brats").iterdir()):
        yield load_channels(case, "t1", "t1ce", "t2", "flair"), "auto"


def measure_separation(data):
    kinds = {
        "PFCM": mr.PFCM,
        "GK": mr.GK,
        "GKPFCM": mr.GKPFCM,
        "PFCM (paper)": lambda **more: mr.PFCM.preset("paper", **more),
        "GKPFCM (paper)": lambda **more: mr.GKPFCM.preset("paper", **more),
    }
    rows = {n: dict.fromkeys(kinds, np.inf) for n in (3, 4, 6, 10)}
    for volume, mask in iter_brains(data):
        for count, row in rows.items():
            fcm_separation = measure_min_separation(
                volume, mr.FuzzyCMeans(n_clusters=count), mask
            )
            for name, kind in kinds.items():
                gap = measure_min_separation(volume, kind(n_clusters=count), mask)
                row[name] = min(row[name], round(gap / fcm_separation, 2))
    print_table(
        [{"Classes": count, **row} for count, row in rows.items()],
        "The nearest two centres over those of fuzzy c-means: the worst of all brains",
    )


def measure_min_separation(volume, method, mask):
    return pdist(mr.cluster(volume, method, mask=mask).model.fit.rule.centers).min()


def score_atypical_voxels(result, target):
    """For each threshold, how atypical voxels and a target's coincide, in percent."""
    inside = np.asarray(result.labels) > 0
    for threshold in THRESHOLDS:
        parts = np.asarray(result.subsegment(threshold).subsegments)
        atypical = inside & (parts % 2 == 0)
        caught = (atypical & target).sum()
        yield {
            "Threshold": threshold,
            "Atypical %": 100 * atypical.sum() / inside.sum(),
            "Target caught %": 100 * caught / (target & inside).sum(),
            "Atypical on target %": 100 * caught / max(atypical.sum(), 1),
            "Chance %": 100 * target[inside].mean(),
        }


def score_lesions(data):
    directory = data / "ms" / "patient19"
    volume = load_channels(directory, "T1", "T2", "FLAIR")
    truth = np.asarray(load_channels(directory, "GOLD_STANDARD")["GOLD_STANDARD"]) > 0
    result = mr.cluster(volume, "gkpfcm")
    depth = distance_transform_edt(np.asarray(result.labels), volume.spacing)
    targets = {"lesions": truth, "outer 3 mm": depth <= 3}
    rows = [
        {"Target": name, **row}
        for name, target in targets.items()
        for row in score_atypical_voxels(result, target)
    ]
    print_table(rows, "GKPFCM with three classes on multiple sclerosis")


def score_photographs(data):
    rows = []
    for path in sorted((data / "bsds").glob("*.jpg")):
        drawings = loadmat(path.with_suffix(".mat"))["groundTruth"][0]
        edges = np.any([d["Boundaries"][0, 0] for d in drawings], axis=0)
        near = distance_transform_edt(~edges) <= 2
        result = mr.cluster(path, mr.GKPFCM(n_clusters=2), mask="none")
        rows += [
            {"Image": path.stem, **row}
            for row in score_atypical_voxels(result, near[None])
        ]
    print_table(rows, "Two classes; the target is within 2 pixels of a drawn boundary")


if __name__ == "__main__":
    data = parse_arguments(__doc__).data
    for measure in (tissue_dice, score_lesions, score_photographs, measure_separation):
        measure(data)
