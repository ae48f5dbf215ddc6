"""Partial-volume fractions: how much of a voxel each class fills."""

from dataclasses import replace

import numpy as np

from ..algorithms.distances import compute_squared_distances
from ..core.jit import as_bytes, jit
from ..core.raster import Raster
from ..core.regions import to_relative
from ..spatial.morphology import dilate_mask
from .segmentation import LabelledBox, Segmentation
from .tissue_rule import GREY, WHITE, TissueRule, find_anatomy, find_pale_voxels

_BATCH_VOXELS = 512
"""Voxels per batch of the kernel, so that its buffers fit the L1 cache."""
_NON_ADJACENT_PENALTY = 4.0
"""The cost, in squared units of noise, of mixing with a tissue that no neighbour has,
as in a sulcus thinner than a voxel.
"""


def make_fraction_map(segmentation: Segmentation) -> Raster:
    """Return (class, z, y, x) fractions: the best mixture of a voxel's class and one
    other.

    Mixtures lie at borders, so the other class has to be one of a neighbour's.
    Noise would otherwise give every voxel a little of something else.
    """
    return replace(segmentation, margin=1).make_masked_map(
        _unmix_box, np.float32, len(segmentation.model.classes)
    )


def _unmix_box(requested: LabelledBox) -> np.ndarray:
    segmentation, labelled = requested.segmentation, requested.with_margin()
    box, classes, rule = (
        labelled.box,
        segmentation.model.classes,
        segmentation.model.fit.rule,
    )
    centers = np.array([c.center for c in classes])
    whiten, penalties = None, np.full(len(classes), np.inf, np.float32)
    if isinstance(rule, TissueRule) and rule.whiten is not None:
        whiten = np.array([rule.whiten[0]] * len(classes))
        penalties[segmentation.model.labels <= len(rule.centers)] = (
            _NON_ADJACENT_PENALTY
        )
    squared = compute_squared_distances(box.features, centers, whiten)
    center_distances = compute_squared_distances(
        centers.T.astype(np.float32, order="C"), centers, whiten
    )
    is_adjacent = np.array(
        [
            box.gather_voxels(dilate_mask(labelled.index == k + 1))
            for k in range(len(classes))
        ]
    )
    out = np.empty_like(squared)
    _write_best_mixtures(
        squared, center_distances, as_bytes(labelled.rows), is_adjacent, penalties, out
    )
    labels, anatomy = segmentation.model.labels.tolist(), find_anatomy(rule, box.scan)
    if anatomy and {GREY + 1, WHITE + 1} <= set(labels):
        grey, white = labels.index(GREY + 1), labels.index(WHITE + 1)
        pale = find_pale_voxels(anatomy.priors(box.indices))
        pale = pale[labelled.rows[pale] == grey + 1]
        out[grey, pale] += out[white, pale]
        out[white, pale] = 0
    return box.scatter_voxels(out)[
        (slice(None), *to_relative(requested.region, labelled.region))
    ]


@jit
def _write_best_mixtures(
    squared: np.ndarray,
    center_distances: np.ndarray,
    index: np.ndarray,
    is_adjacent: np.ndarray,
    penalties: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write fractions to `out`, from squared distances to and between centres."""
    f32, zero, half, one = np.float32, np.float32(0), np.float32(0.5), np.float32(1)
    rows, assigned_squared = (
        np.zeros(_BATCH_VOXELS, np.uint8),
        np.zeros(_BATCH_VOXELS, f32),
    )
    lengths = np.zeros(_BATCH_VOXELS, f32)
    # Gain, share and partner; two sets, since updates in place do not vectorise well.
    best, updated = np.zeros((3, _BATCH_VOXELS), f32), np.zeros((3, _BATCH_VOXELS), f32)
    for first in range(0, len(index), _BATCH_VOXELS):
        start, size = (
            np.uint64(first),
            np.uint64(min(_BATCH_VOXELS, len(index) - first)),
        )
        for i in range(size):
            rows[i] = max(index[start + i], 1) - 1
            assigned_squared[i], best[0, i], best[1, i] = (
                squared[rows[i], start + i],
                0,
                0,
            )
        for k in range(len(center_distances)):
            for i in range(size):
                lengths[i] = center_distances[k, rows[i]]
            cost = penalties[k]
            for i in range(size):
                # The law of cosines gives the projection on the line between two
                # centres.
                length = lengths[i]
                projection = (
                    assigned_squared[i] - squared[k, start + i] + length
                ) * half
                mix = min(max(projection / max(length, f32(1e-12)), zero), half)
                gain = mix * (projection + projection - mix * length)
                gain -= zero if is_adjacent[k, start + i] else cost
                # Collinear centres, as in one channel, fit equally: prefer the nearest.
                gain *= one - f32(0.01) * (one - mix)
                best_gain, fraction, partner = best[0, i], best[1, i], best[2, i]
                updated[0, i] = gain if gain > best_gain else best_gain
                updated[1, i] = mix if gain > best_gain else fraction
                updated[2, i] = f32(k) if gain > best_gain else partner
            best, updated = updated, best
        for k in range(len(center_distances)):
            for i in range(size):
                fraction = best[1, i]
                other = fraction if best[2, i] == f32(k) else zero
                out[k, start + i] = one - fraction if rows[i] == k else other
