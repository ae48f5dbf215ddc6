"""Plain functions that several test files share."""

import nibabel as nib
import numpy as np
from scipy.optimize import linear_sum_assignment

import napari_mrclust as mr


def compute_mean_dice(labels, truth, classes=(1, 2, 3)):
    """Return the mean Dice of the true `classes`, each with its best-matching label."""
    labels, truth = np.asarray(labels), np.asarray(truth)
    label_masks = [labels == label for label in np.unique(labels) if label]
    dice = np.array(
        [
            [
                2 * (a & (truth == c)).sum() / (a.sum() + (truth == c).sum())
                for a in label_masks
            ]
            for c in classes
        ]
    )
    return dice[linear_sum_assignment(dice, maximize=True)].sum() / len(classes)


def make_table_volume(rows):
    """An (object, feature) table as a volume of one row of voxels."""
    return mr.Volume.from_arrays([column[None] for column in np.asarray(rows, float).T])


def save_nifti(path, xyz, affine=None):
    """Write an (x, y, z) array with nibabel, and return the path."""
    nib.save(nib.Nifti1Image(xyz, np.eye(4) if affine is None else affine), path)
    return path
