"""LAMDA: recognition under noise, and tissue classes from a few labels."""

from collections import defaultdict
from dataclasses import asdict

import numpy as np
from harness import load_brainweb, parse_arguments, print_table

import napari_mrclust as mr
from napari_mrclust.algorithms.adequacy import Operator
from napari_mrclust.workflows.recognition.recognize import (
    RecognitionOptions,
    rank_prototypes,
    sum_pixel_terms,
)

NOISES = [
    ("erosive", 60),
    ("erosive", 100),
    ("dilative", 60),
    ("dilative", 100),
    ("mixed", 30),
    ("mixed", 40),
]
COMBINATIONS = [
    (marginal, norm)
    for marginal in ("binomial", "binomial-center")
    for norm in ("min-max", "product")
]


def add_noise(image, kind, percent, rng):
    """Move a share of the pixels a random part of the way to black or to white."""
    chance_of_white = {"erosive": 0, "dilative": 1, "mixed": 0.5}[kind]
    goal = 255.0 * (rng.random(image.shape) < chance_of_white)
    strength = rng.random(image.shape) * (rng.random(image.shape) < percent / 100)
    return np.rint(image + strength * (goal - image)).astype(np.uint8)


def match_queries(references, queries, exigencies):
    """For each way of matching, the prototype that it picks for each query."""
    prototypes, book = np.array(references), mr.Codebook.from_images(references)
    matches = defaultdict(list)
    for query in queries:
        for marginal, norm in COMBINATIONS:
            sums = sum_pixel_terms(
                Operator.from_names(marginal, norm, 0), 1.0, query, prototypes
            )
            for exigency in exigencies:
                op = Operator.from_names(marginal, norm, exigency)
                matches[f"{marginal}, {norm}", exigency].append(
                    rank_prototypes(op, sums)[0]
                )
        differences = prototypes.astype(np.float32) - query
        matches["nearest neighbour", ""].append(
            np.einsum("nij,nij->n", differences, differences).argmin()
        )
        matches["our defaults", RecognitionOptions.exigency].append(
            mr.recognize(book, query).index
        )
    return matches


def measure_recognition(images, unseen, exigencies):
    """Percent recognised: noisy copies of the images, and images not in the codebook.

    `unseen` holds known images, queries, and a test of the picks among those.
    """
    rng, indices = np.random.default_rng(0), np.arange(len(images))
    trials = {"clean": (images, images, indices.__eq__)}
    for kind, percent in NOISES:
        noisy = [add_noise(image, kind, percent, rng) for image in images]
        trials[f"{kind} {percent}%"] = (images, noisy, indices.__eq__)
    trials["unseen"] = unseen
    scores = defaultdict(dict)
    for name, (references, queries, is_right) in trials.items():
        for matching, matches in match_queries(references, queries, exigencies).items():
            scores[matching][name] = round(
                100 * float(is_right(np.array(matches)).mean())
            )
    return merge_equal_rows(scores)


def merge_equal_rows(scores):
    """Table rows, with one row for neighbouring exigencies that score alike."""
    rows, previous = [], None
    for (matching, exigency), row in scores.items():
        text = f"{exigency:g}" if exigency != "" else ""
        if previous == (matching, row):
            rows[-1]["exigency"] = f"{rows[-1]['exigency'].split(' ')[0]} to {text}"
        else:
            rows.append({"matching": matching, "exigency": text, **row})
        previous = (matching, row)
    return rows


def load_faces(data):
    """All the photographs; unseen are the last five of each person."""
    people = sorted(p for p in (data / "faces").iterdir() if p.is_dir())
    volumes = [mr.load(p / f"{i}.pgm") for p in people for i in range(1, 11)]
    images = np.array([np.asarray(v[v.names[0]])[0] for v in volumes])
    first = np.arange(len(images)) % 10 < 5
    person = np.arange(len(images) // 2) // 5
    return images, (images[first], images[~first], lambda p: p // 5 == person)


def load_slices(data):
    """Every other axial T1 slice at 2 mm; unseen are those in between."""
    t1 = np.asarray(mr.load(data / "brainweb" / "t1.nii.gz")["t1"])[:160, ::2, ::2]
    below = np.arange(len(t1) // 2)
    return t1[::2], (t1[::2], t1[1::2], lambda p: np.isin(p - below, (0, 1)))


def measure_supervised_dice(data):
    """Dice of LAMDA trained on 1% of the tissue labels, scored on the others."""
    volume, mask, truth = load_brainweb(data)
    painted = np.random.default_rng(0).random(truth.shape) < 0.01
    methods = {
        "defaults": mr.LAMDA(),
        "reject": mr.LAMDA(reject=True),
        "product": mr.LAMDA(norm="product"),
        "exigency 0.8": mr.LAMDA(exigency=0.8),
        "binomial (paper)": mr.LAMDA.preset("paper"),
        "binomial-center": mr.LAMDA(marginal="binomial-center"),
        "binomial-distance": mr.LAMDA(marginal="binomial-distance"),
    }
    rows, true = [], truth[~painted]
    for name, method in methods.items():
        result = mr.cluster(volume, method, mask=mask, strokes=truth * painted)
        labels = np.asarray(result.labels)[~painted]
        dice = {
            tissue: 2
            * ((labels == c) & (true == c)).sum()
            / ((labels == c).sum() + (true == c).sum())
            for c, tissue in enumerate(("CSF", "grey", "white"), 1)
        }
        rows.append({"LAMDA": name, **dice, "mean": np.mean(list(dice.values()))})
    return rows


def main():
    args = parse_arguments(__doc__)
    print_table(
        measure_supervised_dice(args.data), "Dice on BrainWeb from 1% of its labels"
    )
    exigencies = [step / 10 for step in range(11)]
    print(f"Our defaults: {asdict(RecognitionOptions())}\n")
    for title, source in (("Faces", load_faces), ("MR slices", load_slices)):
        rows = measure_recognition(*source(args.data), exigencies)
        print_table(rows, f"{title}: percent recognised")


if __name__ == "__main__":
    main()
