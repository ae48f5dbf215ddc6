"""Each job as a researcher would script it, to set our features against.

All take a list of (z, y, x) channels. Where they need a mask, labels or centres,
those are handed over ready made.
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, special
from skimage import filters
from skimage.util import view_as_blocks
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture


def stack_features(channels, mask):
    return np.stack([c[mask] for c in channels], 1, dtype=np.float32)


def fit_model(table, n=3, mixture=False):
    model = (GaussianMixture if mixture else KMeans)(n, random_state=0)
    return model.fit(table[:: len(table) // 100_000 + 1])


def scatter_to_mask(values, mask, dtype=np.uint8):
    out = np.zeros((*mask.shape, *values.shape[1:]), dtype)
    out[mask] = values
    return out


def cluster_voxels(channels, mask, n=3, mixture=False):
    """Fit on about 100,000 voxels of the mask, and predict all, in storage order."""
    axes = np.argsort(np.abs(channels[0].strides))[::-1]
    inside = mask.transpose(axes)
    table = stack_features([c.transpose(axes) for c in channels], inside)
    labels = scatter_to_mask(fit_model(table, n, mixture).predict(table) + 1, inside)
    return labels.transpose(np.argsort(axes))


def threshold_foreground(channels):
    mean = np.mean(channels, axis=0, dtype=np.float32)
    return mean > filters.threshold_otsu(mean.ravel()[::50])


def keep_largest_component(foreground_mask):
    parts, _ = ndimage.label(foreground_mask)
    return parts == np.bincount(parts.ravel())[1:].argmax() + 1


def fill_holes(foreground_mask):
    return np.array([ndimage.binary_fill_holes(plane) for plane in foreground_mask])


def find_head_mask(channels):
    """Otsu's threshold, the largest part, and its holes filled."""
    return fill_holes(keep_largest_component(threshold_foreground(channels)))


def cluster_blocks(channels, mask):
    """Cluster 2x2 blocks."""
    even = (slice(None), *(slice(n // 2 * 2) for n in mask.shape[1:]))
    used = mask[even][:, ::2, ::2]
    parts = [view_as_blocks(c[even], (1, 2, 2))[used].reshape(-1, 4) for c in channels]
    table = np.hstack(parts, dtype=np.float32)
    return (
        scatter_to_mask(fit_model(table).predict(table) + 1, used)
        .repeat(2, 1)
        .repeat(2, 2)
    )


def correct_with_n4(channels, mask):
    """ITK's N4 on every fourth voxel, with its field divided out of all."""
    shrink = [min(4, n) for n in mask.shape[::-1]]
    small_mask = sitk.Shrink(sitk.GetImageFromArray(mask.astype(np.uint8)), shrink)
    for channel in channels:
        image = sitk.GetImageFromArray(channel.astype(np.float32))
        corrector = sitk.N4BiasFieldCorrectionImageFilter()
        corrector.SetMaximumNumberOfIterations([20, 10])
        corrector.Execute(sitk.Shrink(image, shrink), small_mask)
        log = sitk.GetArrayFromImage(corrector.GetLogBiasFieldAsImage(image))
        yield channel * np.exp(-log)


def smooth_labels(channels, mask):
    """Two mean-field sweeps over the six neighbours."""
    table = stack_features(channels, mask)
    energies = total = fit_model(table).transform(table).T ** 2 / table.var()
    cross = ndimage.generate_binary_structure(3, 1).astype(np.float32)
    cross[1, 1, 1] = 0
    for _ in range(2):
        posteriors = (
            scatter_to_mask(p, mask, np.float32)
            for p in special.softmax(-total, axis=0)
        )
        total = energies - [ndimage.convolve(p, cross)[mask] for p in posteriors]
    return scatter_to_mask(total.argmin(axis=0) + 1, mask)


def compute_residuals(channels, labels, centers):
    """Each voxel's distance from its centre."""
    mask = labels > 0
    differences = (
        stack_features(channels, mask) - centers.astype(np.float32)[labels[mask] - 1]
    )
    return np.sqrt(np.einsum("nc,nc->n", differences, differences))


def compute_fidelity(channels, labels, centers):
    """Overall only, where ours are for every slice too."""
    residuals = compute_residuals(channels, labels, centers)
    return residuals.max(), residuals.mean(), (residuals**2).mean()


def compute_sicm(channels, labels, centers):
    """With the fidelity, as ours is."""
    scores = [compute_fidelity(channels, labels, centers)]
    for label in range(1, len(centers) + 1):
        table = stack_features(channels, labels == label)
        scores.append((np.abs(table - table.mean(axis=0)) <= 15).mean())
    return scores


def unmix_fractions(channels, labels, centers):
    """Linear unmixing by least squares, clipped to shares."""
    mask = labels > 0
    abundances = stack_features(channels, mask) @ np.linalg.pinv(centers).astype(
        np.float32
    )
    abundances = abundances.clip(1e-6, 1)
    return scatter_to_mask(
        abundances / abundances.sum(axis=1, keepdims=True), mask, np.float32
    )
