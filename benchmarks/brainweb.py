"""Tissue maps on BrainWeb: accuracy as given and degraded, and of fractions."""

from dataclasses import replace

import numpy as np
from harness import load_brainweb, parse_arguments, print_table

import napari_mrclust as mr

TISSUES = ("CSF", "grey", "white")


def add_arguments(parser):
    parser.add_argument("--draws", type=int, default=3, help="for each kind of field")


def compute_dice(a, b):
    return 2 * np.count_nonzero(a & b) / (np.count_nonzero(a) + np.count_nonzero(b))


def score_labels(labels, truth):
    labels = np.asarray(labels)
    each = {
        name: compute_dice(labels == k, truth == k) for k, name in enumerate(TISSUES, 1)
    }
    errors = [(labels == k).sum() / (truth == k).sum() - 1 for k in (1, 2, 3)]
    return {
        "mean Dice": f"{np.mean(list(each.values())):.4f}",
        **{name: f"{value:.3f}" for name, value in each.items()},
        "volume errors, %": ", ".join(f"{100 * error:+.1f}" for error in errors),
    }


def make_quadratic_field(axes, rng):
    terms = [a * b for i, a in enumerate(axes) for b in (1, *axes[i:])]
    return sum(rng.normal() * term for term in terms)


def make_wave_field(axes, rng):
    phases = (sum(rng.normal(0, 1.5) * a for a in axes) for _ in range(4))
    return sum(np.cos(phase + rng.uniform(0, 2 * np.pi)) for phase in phases)


def make_coil_field(axes, rng):
    squares = (sum((a - rng.uniform(-1, 1)) ** 2 for a in axes) for _ in range(6))
    return sum(rng.normal() * np.exp(-square / 0.6) for square in squares)


def degrade_volume(volume, mask, pattern, seed):
    """A field from 0.8 to 1.2 over the brain in each channel, and 6% Rician noise."""
    rng = np.random.default_rng(seed)
    axes = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in mask.shape))
    channels = {}
    for name, values in volume.channels.items():
        field = pattern(axes, rng)
        field = 0.8 + 0.4 * (field - field[mask].min()) / np.ptp(field[mask])
        sigma = 0.06 * float(np.percentile(values[mask], 95))
        real, imaginary = sigma * rng.standard_normal((2, *mask.shape), np.float32)
        channels[name] = np.hypot(values * field + real, imaginary, dtype=np.float32)
    return replace(volume, channels=channels)


def measure_accuracy(volume, mask, truth):
    rows = []
    for input_mask in (mask, None):
        for names in (volume.names, ("t1", "t2"), ("t1",), ("t2",), ("pd",)):
            labels = np.asarray(
                mr.segment_tissues(volume.select(*names), input_mask).labels
            )
            mask_dice = (
                "given"
                if input_mask is mask
                else f"{compute_dice(labels > 0, mask):.3f}"
            )
            row = {"channels": ", ".join(names), "mask Dice": mask_dice}
            rows.append(row | score_labels(labels, truth))
    print_table(rows, "BrainWeb")

    result = mr.segment_tissues(volume, mask)
    nuclei = result.structures.query("name in ['Thalamus', 'Putamen', 'Pallidum']")
    rest = ~np.isin(np.asarray(result.structure_labels), nuclei.label)
    row = score_labels(np.asarray(result.labels)[rest], truth[rest])
    print_table([row], "In the true mask, outside thalamus, putamen and pallidum")


def measure_robustness(volume, mask, truth, draws):
    rows = []
    patterns = {
        "quadratic": make_quadratic_field,
        "waves": make_wave_field,
        "coils": make_coil_field,
    }
    for kind, (name, pattern) in enumerate(patterns.items()):
        for draw in range(draws):
            copy = degrade_volume(volume, mask, pattern, [kind, draw])
            labels = mr.segment_tissues(copy, mask).labels
            rows.append({"field": name, **score_labels(labels, truth)})
    print_table(rows, "Degraded copies")


def measure_fractions(data, volume, mask):
    import nibabel as nib

    result, inside = mr.segment_tissues(volume, mask), mask[::2, ::2, ::2]
    labels = np.asarray(result.labels)[::2, ::2, ::2][inside]
    estimated = np.asarray(result.fractions)[:, ::2, ::2, ::2][:, inside]
    rows = []
    for k, name in enumerate(("csf", "gm", "wm")):
        image = nib.load(data / "brainweb" / "fuzzy_2mm" / f"{name}.nii.gz")
        true = np.asarray(image.dataobj).T[: len(inside)][inside] / 255
        row = {"tissue": TISSUES[k]}
        for title, values in (("fractions", estimated[k]), ("labels", labels == k + 1)):
            row[f"RMSE of {title}"] = f"{np.sqrt(np.mean((values - true) ** 2)):.3f}"
        row["volume error, %"] = f"{100 * (estimated[k].sum() / true.sum() - 1):+.1f}"
        rows.append(row)
    print_table(rows, "Partial volumes")


def measure_corrections(volume, mask, truth):
    copy, rows = degrade_volume(volume, mask, make_wave_field, [1, 0]), []
    options = {
        "neither": {},
        "bias_correction": {"bias_correction": True},
        "smoothing=1": {"smoothing": 1},
        "both": {"bias_correction": True, "smoothing": 1},
    }
    for title, scan in (("as given", volume), ("degraded", copy)):
        for method in ("kmeans", "fcm", "gk", "gmm"):
            row = {"scan": title, "method": method}
            for name, correction_options in options.items():
                three = mr.methods()[method](n_clusters=3)
                result = mr.cluster(scan, three, mask=mask, **correction_options)
                by_t1 = np.append(0, result.centers[:, 1].argsort().argsort() + 1)
                labels = by_t1.astype(np.uint8)[np.asarray(result.labels)]
                row[name] = f"{float(score_labels(labels, truth)['mean Dice']):.3f}"
            rows.append(row)
    print_table(rows, "Mean Dice of `cluster` with three classes")


if __name__ == "__main__":
    args = parse_arguments(__doc__, add_arguments)
    volume, mask, truth = load_brainweb(args.data)
    measure_accuracy(volume, mask, truth)
    measure_robustness(volume, mask, truth, args.draws)
    measure_fractions(args.data, volume, mask)
    measure_corrections(volume, mask, truth)
