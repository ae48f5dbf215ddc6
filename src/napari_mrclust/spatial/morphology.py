"""Morphology in millimetres, on small grids with anisotropic voxels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from ..core.jit import jit
from ..core.raster import Raster
from ..core.regions import Region, Shape, get_region_shape

CROSS = np.abs(np.indices((3, 3, 3)) - 1).sum(axis=0) <= 1
"""The footprint of a voxel and its six neighbours."""

_MIN_3D_SLICES = 8
"""With fewer slices than this on any axis, `fill_cavities` fills in 2D."""


NEIGHBOR_OFFSETS = (
    np.array([step for step in np.ndindex(3, 3, 3) if step != (1, 1, 1)]) - 1
)
"""(26, 3) offsets of a voxel's neighbours."""


@dataclass(frozen=True)
class Morphology:
    """Morphological operations on a grid of `shape`, with voxels of `spacing` mm."""

    spacing: np.ndarray
    shape: Shape

    def make_ball(self, radius: float) -> np.ndarray:
        """Return a ball of `radius` mm that spans at least one neighbour per axis."""
        is_long = np.array(self.shape) > 1
        return make_ball_footprint(
            np.where(is_long, np.minimum(self.spacing, radius), 2 * radius), radius
        )

    def dilate_geodesic(
        self, mask: np.ndarray, radius_mm: float, within: np.ndarray | None = None
    ) -> np.ndarray:
        """Dilate `mask` by `radius_mm`, one voxel at a time, inside `within`."""
        step_counts = (radius_mm / self.spacing + 0.45).astype(int)
        for step in range(step_counts.max()):
            axes = tuple(slice(None) if n > step else slice(1, 2) for n in step_counts)
            dilated = dilate_mask(mask, CROSS[axes])
            mask = dilated if within is None else mask | (dilated & within)
        return mask

    def close_and_fill(self, mask: np.ndarray, radius: float) -> np.ndarray:
        """Close `mask` with a ball of `radius` mm, and fill holes in every plane."""
        from scipy import ndimage

        bounds = ndimage.find_objects(mask.view(np.uint8))[0]
        pad = (radius / self.spacing + 1).astype(int) * (np.array(self.shape) > 1)
        padded = np.pad(mask[bounds], np.c_[pad, pad])
        footprint = make_ball_footprint(
            np.where(pad > 0, self.spacing, 2 * radius), radius
        )
        padded = erode_mask(dilate_mask(padded, footprint), footprint)
        for axis in range(3):
            if pad[axis - 1] and pad[axis - 2]:
                padded = fill_holes_2d(padded, axis)
        out = mask.copy()
        out[bounds] |= padded[tuple(map(slice, pad, padded.shape - pad, strict=True))]
        return out


def upsample_positive(coarse: np.ndarray, factors: Shape, shape: Shape) -> Raster:
    """Upsample the float32 `coarse` linearly by `factors`; return where it is > 0."""
    return Raster(
        partial(_read_upsampled_positive, coarse, factors),
        shape,
        np.dtype(bool),
        (1, 1, 1),
    )


def make_ball_footprint(spacing: np.ndarray, radius: float) -> np.ndarray:
    """Return a footprint of the voxels within `radius` mm of its centre."""
    half_shape = (radius / spacing).astype(int)
    offsets = np.moveaxis(np.indices(2 * half_shape + 1), 0, -1) - half_shape
    return np.linalg.norm(offsets * spacing, axis=-1) <= radius + 1e-6


def make_box_footprint(size: int | Sequence[int]) -> np.ndarray:
    """Return a full footprint of odd `size`, given once or per axis."""
    return np.ones(np.broadcast_to(size, 3), bool)


def apply_majority_filter(
    mask: np.ndarray, size: int | Sequence[int], fraction: float
) -> np.ndarray:
    """Return where `mask` fills over `fraction` of a box of `size` 1 or 3 per axis."""
    footprint = make_box_footprint(size)
    counts = np.pad(mask.view(np.uint8), np.c_[list(footprint.shape)] // 2, "edge")
    for axis in np.flatnonzero(np.array(footprint.shape) > 1):
        leading_axes = (slice(None),) * axis
        a, b, c = (counts[(*leading_axes, slice(i, i - 2 or None))] for i in range(3))
        counts = a + b + c
    return counts > int(fraction * footprint.size)


def dilate_mask(mask: np.ndarray, footprint: np.ndarray = CROSS) -> np.ndarray:
    """Dilate `mask` by a symmetric `footprint` with contiguous rows, such as a ball.

    It shifts whole arrays once per footprint row. That is about 15 times as fast as
    scipy, which visits the footprint at every voxel.
    """
    half_shape = np.array(footprint.shape) // 2
    shape = mask.shape + 2 * half_shape
    inner = tuple(map(slice, half_shape, shape - half_shape, strict=True))
    padded = np.zeros(shape, bool)
    padded[inner] = mask
    flat = padded.ravel()
    out = np.zeros(padded.size, bool)
    widths = footprint.sum(axis=2)
    margin = int(np.ravel_multi_index(half_shape, shape))
    out_interior, undilated = out[margin : len(out) - margin], flat.copy()
    for width in range(1, widths.max() + 1, 2):
        if shift := width // 2:
            flat[shift:] |= undilated[:-shift]
            flat[:-shift] |= undilated[shift:]
        for z, y in np.argwhere(widths == width):
            out_interior |= flat[(z * shape[1] + y) * shape[2] + half_shape[2] :][
                : len(out_interior)
            ]
    return out.reshape(shape)[inner].copy()


def erode_mask(mask: np.ndarray, footprint: np.ndarray = CROSS) -> np.ndarray:
    """Erode `mask` by `footprint`, treating voxels beyond the array as inside."""
    return ~dilate_mask(~mask, footprint)


def fill_holes_2d(mask: np.ndarray, axis: int) -> np.ndarray:
    """Fill the holes of `mask` in each slice perpendicular to `axis`."""
    from scipy import ndimage

    structure = CROSS.copy()
    np.moveaxis(structure, axis, 0)[::2] = False
    # One labelling; binary_fill_holes would dilate once for each voxel of depth.
    background_labels, count = ndimage.label(~np.pad(mask, 1), structure, np.intp)
    is_filled = np.ones(count + 1, bool)
    is_filled[np.moveaxis(background_labels, axis, 0)[:, 0, 0]] = False
    return is_filled.take(background_labels)[1:-1, 1:-1, 1:-1]


def fill_cavities(mask: np.ndarray) -> np.ndarray:
    """Add to `mask` the voxels that it encloses in at least two of the three planes.

    Unlike 3D hole filling, this includes cavities with a narrow opening. In a thin
    slab, one plane is sufficient.
    """
    votes = np.array([fill_holes_2d(mask, axis) for axis in range(3)]).sum(axis=0)
    return votes >= (1 if min(mask.shape) < _MIN_3D_SLICES else 2)


def select_seeded_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the connected components of `mask` that contain a voxel of `seeds`."""
    return select_major_components(mask, seeds, 0)


def select_major_components(
    mask: np.ndarray, seeds: np.ndarray, fraction: float = 0.1
) -> np.ndarray:
    """Return the components of `mask` with over `fraction` of the top seed count."""
    from scipy import ndimage

    components, count = ndimage.label(mask, output=np.intp)
    seed_counts = np.bincount(components[seeds & mask], minlength=count + 1)
    return (seed_counts > fraction * seed_counts.max()).take(components)


def sum_by_component(mask: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
    """Return, for each voxel of `mask`, the sum of `weights` over its component."""
    from scipy import ndimage

    components, count = ndimage.label(mask)
    mask_weights = np.broadcast_to(weights, mask.shape)[mask]
    return np.bincount(components[mask], mask_weights, count + 1)[components]


def _read_upsampled_positive(
    coarse: np.ndarray, factors: Shape, region: Region
) -> np.ndarray:
    """Return where the linear interpolation of `coarse` is positive in `region`."""
    axes = []
    for s, factor, n in zip(region, factors, coarse.shape, strict=True):
        lower, remainder = np.divmod(np.arange(s.start, s.stop) - factor // 2, factor)
        neighbors = np.clip([lower, lower + 1], 0, n - 1).astype(np.uint64)
        axes += [neighbors, (remainder / factor).astype(np.float32)]
    out = np.zeros(get_region_shape(region), bool)
    _threshold_trilinear(coarse, *axes, out)
    return out


@jit
def _threshold_trilinear(
    coarse: np.ndarray,
    zs: np.ndarray,
    z_weights: np.ndarray,
    ys: np.ndarray,
    y_weights: np.ndarray,
    xs: np.ndarray,
    x_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Set `out` where the trilinear interpolation of `coarse` is positive.

    For each axis, `zs`, `ys` and `xs` are the (2, n) indices of the neighbours in
    `coarse`, and the weights are those of the second neighbour.
    """
    row = np.empty(coarse.shape[2], np.float32)
    for z in range(len(z_weights)):
        z0, z1, dz = zs[0, z], zs[1, z], z_weights[z]
        for y in range(len(y_weights)):
            y0, y1, dy, positive = ys[0, y], ys[1, y], y_weights[y], False
            for x in range(xs[0, 0], xs[1, -1] + np.uint64(1)):
                low = coarse[z0, y0, x] + dy * (coarse[z0, y1, x] - coarse[z0, y0, x])
                high = coarse[z1, y0, x] + dy * (coarse[z1, y1, x] - coarse[z1, y0, x])
                row[x] = low + dz * (high - low)
                positive |= row[x] > 0
            for i in range(len(x_weights) if positive else 0):
                left, right = row[xs[0, i]], row[xs[1, i]]
                out[z, y, i] = left + x_weights[i] * (right - left) > 0


def apply_area_opening(
    flat_indices: np.ndarray, values: np.ndarray, shape: Shape, min_voxels: float
) -> np.ndarray:
    """Return the grayscale area opening of the sparse `values` at `flat_indices`.

    No threshold of the result has a 26-connected component under `min_voxels`.
    scikit-image's version visits every voxel, and takes about 1,000 times as long.
    """
    padded_shape = tuple(n + 2 for n in shape)
    order = np.argsort(-values, kind="stable")
    padded_indices = np.ravel_multi_index(
        np.add(np.unravel_index(flat_indices[order], shape), 1), padded_shape
    )
    ranks = np.full(np.prod(padded_shape), len(flat_indices), np.int32)
    ranks[padded_indices] = np.arange(len(flat_indices))
    neighbor_offsets = NEIGHBOR_OFFSETS @ [prod(padded_shape[1:]), padded_shape[2], 1]
    level_ranks = np.empty(len(flat_indices), np.int64)
    _merge_small_components(
        padded_indices,
        ranks,
        neighbor_offsets,
        int(np.ceil(min_voxels)),
        np.empty_like(level_ranks),
        level_ranks,
    )
    out = np.empty_like(values)
    out[order] = np.append(values[order], -np.inf)[level_ranks]
    return out


@jit
def _merge_small_components(
    flat_indices: np.ndarray,
    ranks: np.ndarray,
    neighbor_offsets: np.ndarray,
    min_voxels: int,
    sizes: np.ndarray,
    parents: np.ndarray,
) -> None:
    """Run union-find over the voxels in descending order of value.

    On return, `parents` holds the rank of each voxel's output value, or the voxel count
    if its component never reaches `min_voxels`.
    """
    for i in range(len(flat_indices)):
        parents[i], sizes[i] = i, 1
        for offset in neighbor_offsets:
            root = np.int64(ranks[flat_indices[i] + offset])
            if root < i:
                while parents[root] != root:
                    root = parents[root]
                if root != i:
                    sizes[i] = min(sizes[i] + sizes[root], min_voxels)
                    if sizes[root] < min_voxels:
                        parents[root] = i
    for i in range(len(flat_indices) - 1, -1, -1):
        if parents[i] != i:
            parents[i] = parents[parents[i]]
        elif sizes[i] < min_voxels:
            parents[i] = len(flat_indices)
