"""Derive the package's atlas from the ICBM152 2009 templates.

Usage: python tools/derive_atlas.py FOLDER

FOLDER holds 2009a_1mm/ (csf, gm, wm, brain_mask, head_mask, regions_grey,
regions_white and regions_csf as .nii.gz, and regions.csv) and 2009c_2mm/ (t1_head and
t2_head), all in MNI space.
"""

import csv
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from napari_mrclust.brain import atlas

T1_LEVELS = (0.06, 0.17, 0.40, 0.70)
"""Air, bone, muscle and fat in the whole-head T1."""
T2_BONE, T2_FLUID = 0.25, 0.6
FLUID_MM = 5
"""How far beyond the tight brain mask the T2 is searched for CSF."""
STEM_END = (-4, -10)
"""The z and y where the brainstem ends; its region goes on into the hypothalamus."""
GREY_GAIN = {"Thalamus": 6, "Caudate": 1, "Putamen": 1.8, "Pallidum": 20}
"""The template's grey matter was told by brightness, and so misses the pale nuclei."""


def load_resampled(path, shape, mm, order=1):
    """Load `path` as (z, y, x) on the atlas's grid of `mm` voxels."""
    image = nib.load(path)
    steps, origin = np.diag(image.affine)[2::-1], image.affine[2::-1, 3]
    offset = (atlas.ORIGIN - origin) / steps
    values = image.get_fdata(dtype=np.float32).T
    return ndimage.affine_transform(
        values, mm / steps, offset, shape, order=order, mode="nearest"
    )


def build_structure_maps(template_directory, shape):
    """Return a map of structure labels for each of CSF, grey and white matter."""
    with (template_directory / "regions.csv").open() as file:
        rows = list(csv.DictReader(file))
    labels = {(s.name, s.side): s.label for s in atlas.STRUCTURES}
    structure_maps = {}
    for tissue in ("csf", "grey", "white"):
        table = np.zeros(256, np.uint8)
        for row in (row for row in rows if row["file"] == f"regions_{tissue}"):
            name = row["name"]
            if tissue != "csf" and name not in (*GREY_GAIN, "Brainstem"):
                name = f"{name} {tissue} matter"
            table[int(row["value"])] = labels.get((name, row["side"]), 0)
        values = load_resampled(
            template_directory / f"regions_{tissue}.nii.gz", shape, 1, order=0
        )
        midline = values[..., shape[2] // 2]  # the regions leave the midline blank
        midline[midline == 0] = values[..., shape[2] // 2 - 1][midline == 0]
        structure_maps[tissue] = table[values.astype(int)]
        z, y, _ = np.indices(shape, sparse=True)
        above = (z + atlas.ORIGIN[0] > STEM_END[0]) | (
            y + atlas.ORIGIN[1] > STEM_END[1]
        )
        structure_maps[tissue][
            select_structures(structure_maps[tissue], "Brainstem") & above
        ] = 0
    return structure_maps


def select_structures(labels, *names):
    return np.isin(labels, [s.label for s in atlas.STRUCTURES if s.name in names])


def fill_unlabelled(labels, *fixed):
    """Grow all structures but `fixed`, since a brain extends beyond the template."""
    gaps = (labels == 0) | select_structures(labels, *fixed)
    nearest_indices = ndimage.distance_transform_edt(
        gaps, return_distances=False, return_indices=True
    )
    return np.where(labels > 0, labels, labels[tuple(nearest_indices)])


def build_class_priors(template_directory, regions, shape):
    """Return (class, z, y, x) probabilities at 1 mm."""

    def load_template(name):
        return load_resampled(template_directory / f"{name}.nii.gz", shape, 1)

    csf, grey, white = (
        load_template(f"2009a_1mm/{n}") / 255 for n in ("csf", "gm", "wm")
    )
    brain, head = (
        load_template("2009a_1mm/brain_mask"),
        load_template("2009a_1mm/head_mask"),
    )
    t1, t2 = load_template("2009c_2mm/t1_head"), load_template("2009c_2mm/t2_head")

    tissue, pale = grey + white, np.zeros(shape)
    for name, gain in GREY_GAIN.items():
        pale += select_structures(regions["grey"], name) * (
            np.minimum(gain * grey, tissue) - grey
        )
    grey = grey * ~select_structures(regions["grey"], "Brainstem")
    white = tissue - grey - pale

    brain_distance = ndimage.distance_transform_edt(brain < 0.5)
    csf_fraction = np.clip((t2 - T2_BONE) / (T2_FLUID - T2_BONE), 0, 1)
    csf_fraction *= np.clip(1.5 - 1.5 * brain_distance / FLUID_MM, 0, 1)
    rest = np.clip(1 - csf - tissue, 0, 1)
    csf, rest = csf + rest * csf_fraction, rest * (1 - csf_fraction)
    air, *others = (np.interp(t1, T1_LEVELS, row) for row in np.eye(4))
    outside = [1 - head + head * air, *(head * other for other in others)]
    probabilities = np.array(
        [csf, grey, white, pale, *(rest * outside_class for outside_class in outside)]
    )
    return (probabilities + probabilities[..., ::-1]) / 2


def downsample_priors(probabilities, sigma, mm):
    """Blur and downsample to uint8 (z, y, x, class), with zeros on the faces."""
    blurred = ndimage.gaussian_filter(probabilities, (0, *[sigma] * 3), mode="nearest")
    blurred = np.moveaxis(blurred[:, ::mm, ::mm, ::mm], 0, -1)
    blurred = np.pad(blurred[1:-1, 1:-1, 1:-1], [(1, 1)] * 3 + [(0, 0)])
    blurred /= np.maximum(blurred.sum(axis=-1, keepdims=True), 1)
    return np.round(blurred * 255).astype(np.uint8)


def main(template_directory):
    shape = tuple(2 * n - 1 for n in atlas.SHAPE)
    regions = build_structure_maps(template_directory / "2009a_1mm", shape)
    probabilities = build_class_priors(template_directory, regions, shape)
    arrays = {
        f"classes_{name}": downsample_priors(probabilities, sigma, mm)
        for name, (sigma, mm) in atlas.LEVELS.items()
    }
    grey = fill_unlabelled(regions["grey"], "Brainstem", *GREY_GAIN)
    white = fill_unlabelled(regions["white"], "Brainstem")
    arrays["structures"] = np.array([regions["csf"], grey, white])
    np.savez_compressed(atlas.ATLAS_PATH, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
