"""Lesions and tumours: accuracy, time, robustness, and constants chosen on others."""

import tracemalloc
from dataclasses import asdict, replace

import numpy as np
from harness import parse_arguments, print_table, time_interleaved, upsample_volume
from scipy import ndimage

import napari_mrclust as mr
from napari_mrclust.brain.atlas_fit import AtlasFit
from napari_mrclust.brain.lesions.constants import LesionConstants
from napari_mrclust.brain.lesions.search import compute_evidence, fit_normal_tissue
from napari_mrclust.model.lesion_evidence import threshold_lesions
from napari_mrclust.preprocess.pipeline import PipelineState

BRATS = ("t1", "t1ce", "t2", "flair")
MS = {
    "patient19": ("T1", "T2", "FLAIR"),
    "mslesseg_P39": ("T1", "FLAIR"),
    "patient07": ("T1", "T2", "FLAIR"),
    "mslesseg_P18": ("T1", "FLAIR"),
}
FACTORS = (1, 0.8, 1.25)


def load_channels(directory, names):
    return mr.load([directory / f"{name}.nii.gz" for name in names])


def iter_patients(data):
    """Each one's folder, channels and the raters' labels, as ours are numbered."""
    cases = [(data / "ms" / n, names, "GOLD_STANDARD") for n, names in MS.items()]
    cases += [
        (p, BRATS, "seg") for p in sorted((data / "brats").iterdir()) if p.is_dir()
    ]
    for directory, names, truth in cases:
        codes = np.asarray(load_channels(directory, [truth])[truth]).astype(int)
        yield (
            directory,
            names,
            np.array([0, 6, 4, 0, 5] if names == BRATS else [0, 4], "u1")[codes],
        )


def segment_lesions(volume):
    return np.asarray(mr.segment_tissues(volume, pathology=True).labels)


def compute_dice(predicted, truth):
    return (
        2 * np.count_nonzero(predicted & truth) / max(predicted.sum() + truth.sum(), 1)
    )


def compute_overlap_fraction(these, those):
    """The share of 26-connected parts that overlap the other map."""
    parts, count = ndimage.label(these, np.ones((3, 3, 3)))
    return len(np.unique(parts[these & those])) / max(count, 1)


def score_labels(labels, truth):
    row = {"Dice": compute_dice(labels >= 4, truth >= 4)}
    if (truth == 5).any():
        row["core"] = compute_dice(labels >= 5, truth >= 5)
        row["enhancing"] = compute_dice(labels == 5, truth == 5)
    return row


def print_groups(rows, title):
    for group, is_ms in (("multiple sclerosis", True), ("tumours", False)):
        group_rows = [row for row in rows if (row["case"] in MS) == is_ms]
        means = {
            key: np.mean([row[key] for row in group_rows])
            for key in list(group_rows[0])[1:]
        }
        print_table([*group_rows, {"case": "mean", **means}], f"{title}: {group}")


def measure_accuracy(data):
    rows = []
    for directory, names, truth in iter_patients(data):
        work = {"": lambda f=directory, n=names: segment_lesions(load_channels(f, n))}
        seconds, predicted = time_interleaved(work, repeats=1)
        labels, ml = predicted[""][0], load_channels(directory, names[:1]).grid.voxel_ml
        row = {"case": directory.name, **score_labels(labels, truth)}
        if directory.name in MS:
            row["lesion recall"] = compute_overlap_fraction(truth >= 4, labels >= 4)
            row["lesion precision"] = compute_overlap_fraction(labels >= 4, truth >= 4)
        row |= {"mL": (labels >= 4).sum() * ml, "raters' mL": (truth >= 4).sum() * ml}
        rows.append(row | {"seconds, from files": seconds[""]})
    print_groups(rows, "Defaults")


def measure_unlabelled_scans(data):
    visit = [f"study2_{name}" for name in ("T1W", "T2W", "FLAIR")]
    scans = {
        "flair_only (no lesions known)": load_channels(
            data / "heads" / "flair_only", ["flair"]
        ),
        "BrainWeb (healthy)": load_channels(data / "brainweb", ("pd", "t1", "t2")),
        "phantom (healthy)": mr.make_phantom().volume,
        "second_visit (a new 2 cm lesion)": load_channels(
            data / "ms" / "second_visit", visit
        ),
    }
    rows = []
    for name, volume in scans.items():
        table = mr.segment_tissues(volume, pathology=True).lesions
        rows.append(
            {
                "scan": name,
                "lesions": len(table),
                "mL": table["mL"].sum(),
                "longest, mm": max(table["diameter mm"], default=0),
            }
        )
    print_table(rows, "Scans without labels")


def cross_validate_constants(data):
    """Score each patient with the constants that are best for all the others."""
    defaults = asdict(LesionConstants())

    def make_scorer(directory, names, truth):
        # No channel of these is off by enough to be moved when lesions are sought.
        tissues = mr.segment_tissues(load_channels(directory, names), align=False)
        prepared = PipelineState(
            tissues.model.pipeline, tissues.segmentation.scan, 0, {}
        )
        crop, normal = fit_normal_tissue(prepared)
        return lambda **constants: score_labels(
            threshold_lesions(
                compute_evidence(crop, normal, LesionConstants(**constants)), 0.5
            ),
            crop.read_map(truth),
        )

    scorers = {case[0].name: make_scorer(*case) for case in iter_patients(data)}
    objective = []
    for score in scorers.values():
        default_scores = score()
        rows = [
            [default_scores, *(score(**{name: value * by}) for by in FACTORS[1:])]
            for name, value in defaults.items()
        ]
        objective.append(
            [[r["Dice"] + r.get("enhancing", 0) for r in row] for row in rows]
        )
    objective, rows = np.array(objective), []
    for i, (case, score) in enumerate(scorers.items()):
        best = np.take(
            FACTORS, np.delete(objective, i, axis=0).sum(axis=0).argmax(axis=1)
        )
        selected_constants = dict(
            zip(defaults, best * list(defaults.values()), strict=True)
        )
        rows.append({"case": case, **score(**selected_constants)})
    print_groups(rows, "Leaving one patient out")
    changes = (objective - objective[..., :1]).mean(axis=0)[:, 1:]
    print_table(
        [
            {"constant": name, "value": value, "x 0.8": low, "x 1.25": high}
            for (name, value), (low, high) in zip(
                defaults.items(), changes, strict=True
            )
        ],
        "The mean change in Dice plus enhancing Dice",
    )


def degrade_volume(volume, noise=0.0, bias=0.0, thick=1):
    """With noise (a share of the median), a field, or thicker slices."""
    rng, channels = np.random.default_rng(0), {}
    z, y, x = np.ix_(*(np.linspace(-1, 1, n, dtype="f4") for n in volume.shape))
    for name, source in volume.channels.items():
        values = np.array(source, np.float32)
        inside = values != 0
        values *= np.exp(bias * (z + y + x - x * x))
        extra = rng.standard_normal(values.shape, np.float32)
        values += noise * np.median(values[inside]) * extra * inside
        channels[name] = ndimage.uniform_filter1d(values, thick, 0)[thick // 2 :: thick]
    return mr.Volume.from_arrays(channels, np.multiply(volume.spacing, (thick, 1, 1)))


def measure_robustness(data):
    changes = {
        "FLAIR alone": lambda v: v.select(v.names[-1]),
        "5 mm slices": lambda v: degrade_volume(v, thick=5),
        "8% noise": lambda v: degrade_volume(v, noise=0.08),
        "a field of about 30%": lambda v: degrade_volume(v, bias=0.25),
    }
    rows = []
    for directory, names, truth in iter_patients(data):
        volume, row = load_channels(directory, names), {"case": directory.name}
        for title, change in changes.items():
            labels = segment_lesions(change(volume))
            step = 1 if len(labels) == len(truth) else 5
            row[title] = compute_dice(labels >= 4, truth[step // 2 :: step] >= 4)
        rows.append(row)
    print_groups(rows, "Dice of poorer scans")


def measure_tumour_effect(data):
    """Paste a ball of oedema into a whole head, and compare with the head before."""
    volume = load_channels(data / "heads" / "flair_only", ["flair"])
    before, flair = mr.segment_tissues(volume), np.asarray(volume["flair"])
    labels = np.asarray(before.labels)
    brain = np.array(np.nonzero(ndimage.binary_closing(labels > 1, iterations=2)))
    atlas_coordinates = before.segmentation.scan.find_estimate(AtlasFit).to_mni(
        brain.astype("f4")
    )
    rows = []
    for site, center, radius in (
        ("deep", (20, 0, 25), 32),
        ("surface", (30, -20, 55), 38),
    ):
        at = brain[
            :, np.linalg.norm(atlas_coordinates - np.c_[list(center)], axis=0) < radius
        ]
        pasted = flair.astype("f4")
        pasted[tuple(at)] += 0.7 * np.median(flair[labels == 3])
        for pathology in (False, True):
            after = mr.segment_tissues(
                replace(volume, channels={"flair": pasted}), None, pathology
            )
            old, new = (r.segmentation.scan for r in (before, after))
            moves = [
                scan.find_estimate(AtlasFit).to_mni(at.astype("f4"))
                for scan in (old, new)
            ]
            rows.append(
                {
                    "site": site,
                    "mL": at.shape[1] * volume.grid.voxel_ml,
                    "pathology": pathology,
                    "atlas, mm": np.linalg.norm(moves[0] - moves[1], axis=0).mean(),
                    "field, %": 100
                    * np.abs(
                        new.bias.evaluate_at(at) / old.bias.evaluate_at(at) - 1
                    ).mean(),
                    "centres, %": 100
                    * np.abs(after.centers[1:3] / before.centers[1:] - 1).max(),
                    "outside the mask, mL": (
                        np.asarray(after.labels)[tuple(at)] == 0
                    ).sum()
                    * volume.grid.voxel_ml,
                }
            )
    print_table(rows, "What a pasted tumour changes where it lies")


def measure_memory(data):
    """Beyond the images themselves, for a patient and one with ten times the voxels."""
    volume, rows = load_channels(data / "ms" / "patient19", MS["patient19"]), []
    for large in (volume, upsample_volume(volume)):
        tracemalloc.start()
        result = mr.segment_tissues(large, pathology=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        load_ml = result.lesions["mL"].sum()
        rows.append(
            {"voxels": np.prod(large.shape), "mL": load_ml, "peak MB": peak / 2**20}
        )
    print_table(rows, "Memory")


PARTS = {
    "accuracy": measure_accuracy,
    "unlabelled": measure_unlabelled_scans,
    "left_out": cross_validate_constants,
    "robustness": measure_robustness,
    "bending": measure_tumour_effect,
    "memory": measure_memory,
}


def add_arguments(parser):
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=["accuracy", "unlabelled"]
    )


if __name__ == "__main__":
    args = parse_arguments(__doc__, add_arguments)
    for part in args.parts:
        PARTS[part](args.data)
