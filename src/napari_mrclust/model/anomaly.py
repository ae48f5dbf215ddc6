"""Where a coherent region fits no class, and no mix of classes.

A voxel's offset from the best mix of its class with one other is measured on the
scale of its typicality. Neighbours average these offsets as vectors, so that noise
cancels and a shared deviation stays.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ..algorithms.fuzzy import compute_center_distances
from ..algorithms.rule import CenterRule
from ..core.jit import as_bytes, jit
from ..core.memory import TILE_VOXELS
from ..core.raster import Raster
from ..core.regions import Region, Shape, get_region_shape, split_region, to_relative
from ..preprocess.scan import Box, Tile
from .segmentation import LabelledBox, Segmentation

ANOMALY_THRESHOLD = 0.5
"""The anomaly score, from 0 to 1, from which a region is listed as a finding."""

_SIGMA_MM = 1.0
"""The standard deviation of the Gaussian that averages the offsets."""
_EDGE_FADE_MM = 7.0
"""The depth from which the score fades to 0 at the edge of the mask."""
_ISOLATION_RATIO = 1.5
"""A class is isolated if its nearest centre is this many median distances away."""
_MAX_EXTRAPOLATION = 0.5
"""Bounds how far an isolated class extends beyond its centre, as a fraction of the
distance to the other class.
"""
_MAX_RADIUS_VOXELS = 12
"""Bounds the radius of both filters."""
_MAX_ODDS = np.float32(1e4)
"""Bounds one voxel's odds, 1 / typicality - 1, so that no outlier dominates."""
_BOX_VALUES = 2 * TILE_VOXELS
"""Bounds the feature values of one box."""


def make_anomaly_map(segmentation: Segmentation) -> Raster:
    """Return one minus the typicality of the offset that no mixture explains.

    It is judged against the fitted classes, so merges and edits hide nothing.
    """
    fitted = Segmentation(
        segmentation.edited_scan, replace(segmentation.model, steps=())
    )
    is_extended = np.array(segmentation.shape) > 1
    spacing = np.array(segmentation.scan.volume.spacing)
    # Where voxels are finer than 1 mm, as in small animals, so are the lengths.
    voxels_per_mm = (
        min(np.exp(np.log(spacing[is_extended]).mean()), 1) / spacing * is_extended
    )
    sigmas = np.minimum(_SIGMA_MM * voxels_per_mm, _MAX_RADIUS_VOXELS / 2)
    weights = [_make_gaussian_kernel(sigma) for sigma in sigmas]
    fade_voxels = np.minimum(
        np.maximum(_EDGE_FADE_MM * voxels_per_mm, is_extended), _MAX_RADIUS_VOXELS
    ).round()
    radius = tuple(fade_voxels.astype(int).tolist())
    unit = tuple(
        -(-(2 * r + 1) // u) * u for r, u in zip(radius, segmentation.unit, strict=True)
    )
    read_region = partial(_read_region, fitted, weights, radius)
    return Raster(read_region, segmentation.shape, np.dtype(np.float32), unit)


def _make_gaussian_kernel(sigma: float) -> np.ndarray:
    radius = int(2 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 0.1)) ** 2)
    return (weights / weights.sum()).astype(np.float32)


def _read_region(
    segmentation: Segmentation, weights: list[np.ndarray], radius: Shape, region: Region
) -> np.ndarray:
    out, kernel_radius = (
        np.zeros(get_region_shape(region), np.float32),
        [len(w) // 2 for w in weights],
    )
    tile = Tile(
        segmentation.scan,
        segmentation.get_context_region(
            _expand_region(region, radius, segmentation.shape)[0]
        ),
    )
    for box_region in split_region(
        region, _BOX_VALUES // (len(segmentation.scan.scaling.used) + 1), 16
    ):
        fade_region, padding = _expand_region(box_region, radius, segmentation.shape)
        inside = np.pad(
            Box(tile, fade_region).inside.astype(np.uint16), padding, "edge"
        )
        box_mask = inside[
            tuple(slice(r, n - r) for r, n in zip(radius, inside.shape, strict=True))
        ]
        if not box_mask.any():
            continue
        neighbour_count = _correlate_separable(
            inside, [np.ones(2 * r + 1, np.uint16) for r in radius]
        )
        depth = neighbour_count * np.float32(2 / np.prod(2 * np.array(radius) + 1)) - 1
        kernel_region, padding = _expand_region(
            box_region, kernel_radius, segmentation.shape
        )
        labelled = LabelledBox(segmentation, tile, kernel_region)
        odds = np.zeros(get_region_shape(box_region), np.float32)
        for row in _compute_offsets(labelled):
            dense = np.pad(labelled.box.scatter_voxels(row), padding, "edge")
            odds += _correlate_separable(dense, weights) ** 2
        odds *= (depth.clip(min=0) * box_mask) ** 2
        out[to_relative(box_region, region)] = odds / (1 + odds)
    return out


def _expand_region(
    region: Region, radius: Shape | list[int], shape: Shape
) -> tuple[Region, list[tuple[int, int]]]:
    """Return `region` expanded by `radius` within `shape`, and the padding still
    needed.
    """
    axes = list(zip(region, radius, shape, strict=True))
    return (
        tuple(slice(max(s.start - r, 0), min(s.stop + r, n)) for s, r, n in axes),
        [(max(r - s.start, 0), max(s.stop + r - n, 0)) for s, r, n in axes],
    )


def _correlate_separable(values: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    """Correlate each axis with its symmetric `weights`; keep only the valid part."""
    for axis, taps in enumerate(weights):
        length = values.shape[axis] - len(taps) + 1
        shifts = [
            values[(*[slice(None)] * axis, slice(i, i + length))]
            for i in range(len(taps))
        ]
        values = shifts[len(taps) // 2] * taps[len(taps) // 2]
        for i, tap in enumerate(taps[: len(taps) // 2]):
            pair = shifts[i] + shifts[-1 - i]
            values += pair if tap == 1 else np.multiply(pair, tap, out=pair)
    return values


def _compute_offsets(labelled: LabelledBox) -> np.ndarray:
    """Return (feature, voxel) offsets, scaled so that length 1 has typicality 1/2."""
    box = labelled.box
    typicality = box.gather_voxels(labelled.compute_degrees("typicality"))
    odds = 1 / np.maximum(typicality, 1 / _MAX_ODDS) - 1
    if isinstance(rule := labelled.segmentation.model.fit.rule, CenterRule):
        # The steepness that a user chose must not make a whole class anomalous.
        with np.errstate(over="ignore"):
            odds **= np.float32(rule.typicality_exponent - 1)
        odds = np.minimum(odds / np.float32(rule.typicality_gain), _MAX_ODDS)
    # A class may also be mixed with what gives no signal, such as bone or air.
    centers = [c.center for c in labelled.segmentation.model.classes]
    endmembers = np.array([*centers, np.zeros(len(box.features))], np.float32)
    out = np.empty_like(box.features)
    _write_unmixed_offsets(
        box.features,
        as_bytes(labelled.rows),
        odds,
        endmembers,
        _get_min_mixing_fractions(endmembers),
        out,
    )
    return out


def _get_min_mixing_fractions(endmembers: np.ndarray) -> np.ndarray:
    """Return the (class, endmember) lower bounds of the mixing fraction. Partial-volume
    voxels pull the centre of an isolated class, such as CSF, inwards; its pure voxels
    lie beyond it, at a negative fraction.
    """
    min_fractions = np.zeros((len(endmembers) - 1, len(endmembers)), np.float32)
    nearest_squared = compute_center_distances(endmembers[:-1]).min(axis=1)
    min_fractions[
        nearest_squared > _ISOLATION_RATIO**2 * np.median(nearest_squared), :-1
    ] = -_MAX_EXTRAPOLATION
    return min_fractions


@jit
def _write_unmixed_offsets(
    x: np.ndarray,
    rows: np.ndarray,
    odds: np.ndarray,
    endmembers: np.ndarray,
    min_fractions: np.ndarray,
    out: np.ndarray,
) -> None:
    zero, tiny = np.float32(0), np.float32(1e-20)
    for i in range(len(rows)):
        row, squared_distance = rows[i] - 1, zero
        for f in range(len(x)):
            squared_distance += (x[f, i] - endmembers[row, f]) ** 2
        best, partner, fraction = zero, row, zero
        for k in range(len(endmembers)):
            projection, length = zero, tiny
            for f in range(len(x)):
                difference = endmembers[k, f] - endmembers[row, f]
                projection += (x[f, i] - endmembers[row, f]) * difference
                length += difference * difference
            mix = min(max(projection / length, min_fractions[row, k]), np.float32(1))
            gain = mix * (projection + projection - mix * length)
            if gain > best:
                best, partner, fraction = gain, k, mix
        scale = np.sqrt(max(odds[i], zero) / (squared_distance + tiny))
        for f in range(len(x)):
            mixed = endmembers[row, f] + fraction * (
                endmembers[partner, f] - endmembers[row, f]
            )
            out[f, i] = (x[f, i] - mixed) * scale
