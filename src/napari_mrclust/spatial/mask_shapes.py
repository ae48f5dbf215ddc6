"""Shape operations on a boolean (z, y, x) mask, with sizes in mm."""

import numpy as np
from scipy import ndimage


def find_sparse_axis(mask: np.ndarray) -> int | None:
    """Return the axis with the largest fraction of empty slices between drawn ones."""
    fractions = []
    for axis in range(3):
        drawn = np.flatnonzero(np.moveaxis(mask, axis, 0).any(axis=(1, 2)))
        fractions.append(1 - len(drawn) / (np.ptp(drawn) + 1))
    return int(np.argmax(fractions)) if max(fractions) > 0 else None


def interpolate_mask(mask: np.ndarray, spacing: np.ndarray, axis: int) -> np.ndarray:
    """Fill the empty slices between drawn ones along `axis`, keeping the drawn ones.

    Signed distances are interpolated by monotone cubics (Raya and Udupa 1990). They
    are taken about each outline's centroid, so that disjoint outlines are joined too.
    """
    from scipy.interpolate import PchipInterpolator

    planes, pixel_size = np.moveaxis(mask, axis, 0).copy(), np.delete(spacing, axis)
    drawn = np.flatnonzero(planes.any(axis=(1, 2)))
    centroids = np.array([np.argwhere(planes[index]).mean(axis=0) for index in drawn])
    padded = np.pad(planes[drawn], ((0, 0), (1, 1), (1, 1)))
    distances = [_compute_signed_distance(plane, pixel_size) for plane in padded]
    centroid_curve = PchipInterpolator(drawn, centroids)
    for gap in np.flatnonzero(np.diff(drawn) > 1):
        knots = np.arange(len(drawn))[max(gap - 1, 0) : gap + 3]
        for index in range(drawn[gap] + 1, drawn[gap + 1]):
            shifts = centroid_curve(index) - centroids[knots]
            aligned = [
                ndimage.shift(distances[knot], shift, order=1, mode="nearest")
                for knot, shift in zip(knots, shifts, strict=True)
            ]
            blend = PchipInterpolator(drawn[knots], aligned)(index)
            planes[index] = blend[1:-1, 1:-1] > 0
    return np.moveaxis(planes, 0, axis)


def fill_mask_holes(mask: np.ndarray) -> np.ndarray:
    """Add the cavities of `mask`; in a slice between empty ones, its 2D holes too."""
    filled: np.ndarray = ndimage.binary_fill_holes(mask)
    for axis in range(3):
        planes = np.moveaxis(mask, axis, 0)
        is_drawn = np.pad(planes.any(axis=(1, 2)), 1)
        for index in np.flatnonzero(is_drawn[1:-1] & ~is_drawn[:-2] & ~is_drawn[2:]):
            np.moveaxis(filled, axis, 0)[index] |= ndimage.binary_fill_holes(
                planes[index]
            )
    return filled


def smooth_mask(mask: np.ndarray, spacing: np.ndarray, radius_mm: float) -> np.ndarray:
    """Blur `mask` by a Gaussian of sigma `radius_mm`, and keep its voxel count.

    A threshold of one half would shrink every convex structure.
    """
    blurred = ndimage.gaussian_filter(mask, radius_mm / spacing, output=np.float32)
    outside_count = mask.size - np.count_nonzero(mask)
    return blurred >= np.partition(blurred, outside_count, axis=None)[outside_count]


def expand_mask(mask: np.ndarray, spacing: np.ndarray, margin_mm: float) -> np.ndarray:
    """Add the voxels within `margin_mm` of `mask`; if negative, remove its rim."""
    if margin_mm < 0:
        return mask if mask.all() else ~expand_mask(~mask, spacing, -margin_mm)
    # The tolerance keeps a margin of a whole number of voxels from rounding down.
    return ndimage.distance_transform_edt(~mask, spacing) <= margin_mm * (1 + 1e-6)


def _compute_signed_distance(plane: np.ndarray, pixel_size: np.ndarray) -> np.ndarray:
    inside = ndimage.distance_transform_edt(plane, pixel_size)
    return inside - ndimage.distance_transform_edt(~plane, pixel_size)
