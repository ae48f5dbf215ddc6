"""The inputs of everything.py: small, large, and in other types and orders."""

from dataclasses import replace

import nibabel as nib
import numpy as np
from harness import load_brainweb, upsample_volume

import napari_mrclust as mr
from napari_mrclust.io.images import write_image


def build_inputs(data, scratch):
    """The volumes, each saved as files too."""
    volume = load_brainweb(data)[0]
    arrays, rng = list(volume.channels.values()), np.random.default_rng(0)
    mixes = rng.dirichlet(np.full(3, 0.5), 16).astype(np.float32)
    case = min((data / "brats").iterdir())
    volumes = {
        "one slice": mr.Volume.from_arrays(
            {k: c[90] for k, c in volume.channels.items()}
        ),
        "BrainWeb": volume,
        "BraTS int16": mr.load(case),
        "float32": replace(
            volume,
            channels={k: c.astype(np.float32) for k, c in volume.channels.items()},
        ),
        "Fortran order": mr.Volume.from_arrays([a.astype(float).T for a in arrays]),
        "16 channels": mr.Volume.from_arrays(
            [
                (
                    10 * np.tensordot(mix, arrays, 1)
                    + rng.integers(0, 60, volume.shape, np.uint8)
                ).astype(np.int16)
                for mix in mixes
            ]
        ),
        "sagittal .nii": volume,
        "ten times": upsample_volume(volume),
    }
    files = {}
    for title, input_volume in volumes.items():
        suffix = ".nii" if "sagittal" in title else ".nii.gz"
        files[title] = [
            scratch / title / f"{name}{suffix}" for name in input_volume.names
        ]
        grid = input_volume.grid
        if "sagittal" in title:
            grid = replace(
                grid,
                header=None,
                orientation=nib.orientations.axcodes2ornt("PSR").astype(int),
            )
        for path, array in zip(
            files[title], input_volume.channels.values(), strict=True
        ):
            write_image(path, array, grid)
    volumes["sagittal .nii"] = mr.load(files["sagittal .nii"])
    return volumes, files
