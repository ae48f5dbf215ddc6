"""deepbet, N4 and Atropos on one T1, for tissues.py: T1_FILE OUTPUT_FOLDER.

It runs in an interpreter of its own, which has deepbet and antspyx.
"""

import json
import sys
import time
from pathlib import Path

import ants
import numpy as np
from deepbet import run_bet

ATROPOS = {"i": "kmeans[3]", "m": "[0.1,1x1x1]", "c": "[5,0]"}


def run_default_atropos(scan, mask):
    """As most people run it."""
    corrected = ants.n4_bias_field_correction(scan, mask)
    return ants.atropos(corrected, mask, **ATROPOS)["segmentation"]


def run_sampled_atropos(scan, mask):
    """Fit on every eighth voxel, about as many as we use, and then label them all."""
    values = ants.n4_bias_field_correction(scan, mask, shrink_factor=8).numpy()
    inside = mask.numpy() > 0
    subsample, subsample_mask = (
        values[::2, ::2, ::2],
        inside[::2, ::2, ::2].astype(np.float32),
    )
    fit = ants.atropos(
        ants.from_numpy(subsample), ants.from_numpy(subsample_mask), **ATROPOS
    )
    classes = [subsample[fit["segmentation"].numpy() == k] for k in (1, 2, 3)]
    x, labels = values[inside], np.zeros(inside.shape, np.float32)
    costs = [((x - c.mean()) / c.std()) ** 2 / 2 + np.log(c.std()) for c in classes]
    labels[inside] = np.argmin(costs, axis=0) + 1
    return scan.new_image_like(labels)


if __name__ == "__main__":
    t1, output_directory = sys.argv[1], Path(sys.argv[2])
    mask_path, seconds = str(output_directory / "mask.nii"), {}
    for _ in range(2):  # the first run warms it up, as ours is
        start = time.perf_counter()
        run_bet([t1], mask_paths=[mask_path], no_gpu=True)
        masking = time.perf_counter() - start
    for name, segment in {
        "usual": run_default_atropos,
        "sampled": run_sampled_atropos,
    }.items():
        start = time.perf_counter()
        scan, mask = ants.image_read(t1), ants.image_read(mask_path)
        labels = segment(scan, ants.copy_image_info(scan, mask))
        seconds[name] = {"mask": masking, "all": masking + time.perf_counter() - start}
        ants.image_write(labels.astype("uint8"), str(output_directory / f"{name}.nii"))
    (output_directory / "seconds.json").write_text(json.dumps(seconds))
