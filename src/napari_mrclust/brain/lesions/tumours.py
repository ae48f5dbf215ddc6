"""Detect masses by left-right asymmetry, and label their enhancing part and core."""

from collections.abc import Mapping

import numpy as np

from ...core.regions import Region
from ...model.lesion_evidence import ABNORMAL, CORE, ENHANCING
from ...model.tissue_rule import GREY
from ...spatial.morphology import (
    Morphology,
    dilate_mask,
    erode_mask,
    fill_cavities,
    select_seeded_components,
    sum_by_component,
)
from .constants import NO_LESION_MARGIN, LesionConstants
from .crop import BrainCrop, smooth_gaussian
from .normal_tissue import NormalTissueModel, compute_enhancement

_RIM_MM = 4.0
"""No mass starts this near the brain's surface, among meninges and vessels."""
_NEUTRAL_SEED_ML = 3.0
"""A seed's volume times its excess z-score at which the evidence is 0.5."""
_SLAB_MM = 20.0
"""In a thinner scan, seed volumes are scaled up to this thickness."""
_NECK_MM = 3.0
"""A mass does not grow through bridges of a smaller radius."""
_MAX_GROWTH_MM = 10.0
_MASS_LOG_ODDS = 0.4
"""Log odds added in favour of the mass, to preserve its faint edge."""
_HISTOGRAM_BINS = 24
_NOISE_MM = 0.6
"""Gaussian sigma that denoises the enhancement."""
_ENHANCEMENT_EDGE_FRACTION = 0.25
"""Enhancement ends at this fraction of its peak."""
_GAP_MM = 6.0
"""An enhancing ring counts as closed across gaps of this radius."""
_MIN_RING_STRENGTH = 7.0
"""Minimum of the fraction of the mass that a ring encloses times its squared peak
z-score. Weaker enhancement is a patch in the core, not its boundary.
"""


def find_masses(normal: NormalTissueModel, constants: LesionConstants) -> np.ndarray:
    """Return a margin for each voxel of `normal.crop`: positive in a mass."""
    from scipy import ndimage

    crop, hyperintensity = normal.crop, normal.hyperintensity
    deep = crop.erode_inside(_RIM_MM)
    # A thin slab shows only part of a mass.
    slab_correction = np.maximum(_SLAB_MM / (crop.spacing * deep.shape), 1).prod()
    excess = (normal.asymmetry - constants.mass) * (crop.voxel_ml * slab_correction)
    strength = sum_by_component(deep & (excess > 0), excess) / _NEUTRAL_SEED_ML
    seeds = strength > 0.25
    if not seeds.any():
        return np.full(deep.shape, NO_LESION_MARGIN)

    threshold = max(
        constants.mass, constants.edge * float(np.median(hyperintensity[seeds]))
    )
    features = [normal.z_scores[c] for c in ("flair", "t2") if c in normal.z_scores]
    if "t1ce" in normal.z_scores:  # solid tumour may enhance and yet hold little water
        features.append(compute_enhancement(normal.z_scores))
        enhancing, ball = (
            deep & (features[-1] > 2 * constants.enhancing),
            crop.morphology.make_ball(2),
        )
        hyperintensity = np.where(
            dilate_mask(erode_mask(enhancing, ball), ball),
            2 * threshold,
            hyperintensity,
        )
    mass = _grow_from_seeds(
        crop,
        crop.smooth_inside(hyperintensity.clip(0, 2 * threshold), 2.0) > threshold,
        seeds,
    )
    margin = np.where(mass, np.float32(1), np.float32(-1))
    # The mass then gets a class of its own, and competes with its rim.
    for _ in range(2):
        near = crop.dilate_inside(mass, _MAX_GROWTH_MM)
        margin = crop.smooth_inside(
            _compute_log_odds(features, mass, near & ~mass), 1.3
        )
        margin += 2 * crop.smooth_inside(mass, 4.0) - 1 + _MASS_LOG_ODDS
        mass = _grow_from_seeds(crop, near & (margin > 0), seeds)

    near = crop.dilate_inside(mass, 4.0)
    margin = np.where(mass == (margin > 0), margin, np.where(mass, 1, -0.5))
    components, count = ndimage.label(near)
    strongest = np.full(count + 1, 1e-9)
    np.maximum.at(strongest, components[seeds], strength[seeds])
    margin = np.minimum(margin, np.log(strongest).take(components))
    return np.where(near, margin, NO_LESION_MARGIN).astype(np.float32)


def _grow_from_seeds(
    crop: BrainCrop, candidates: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    """Return `candidates` joined to `seeds` by thick bridges, with cavities filled."""
    candidates, ball = candidates & crop.inside, crop.morphology.make_ball(_NECK_MM)
    body = select_seeded_components(
        erode_mask(candidates, ball) | (seeds & candidates), seeds
    )
    return fill_cavities(body | (dilate_mask(body, ball) & candidates)) & crop.inside


def _compute_log_odds(
    features: list[np.ndarray], mass: np.ndarray, rim: np.ndarray
) -> np.ndarray:
    """Return the log odds that each voxel's `features` are of `mass`, not of `rim`."""
    from scipy import ndimage

    near, shape = mass | rim, (_HISTOGRAM_BINS,) * len(features)
    bin_coordinates = [
        (np.arcsinh(f[near] / 2) + 2) * (_HISTOGRAM_BINS / 5) for f in features
    ]
    bins = np.ravel_multi_index(np.array(bin_coordinates, np.intp), shape, mode="clip")
    mass_counts, rim_counts = (
        ndimage.gaussian_filter(
            np.bincount(bins, region[near], np.prod(shape)).reshape(shape), 0.9
        )
        for region in (mass, rim)
    )
    out = np.full(mass.shape, np.float32(-2))
    out[near] = (
        np.log((mass_counts + 0.01) / (rim_counts + 0.01)).clip(-2, 2).take(bins)
    )
    return out


def label_subregions(
    crop: BrainCrop,
    normal: NormalTissueModel,
    box: Region,
    lesions: np.ndarray,
    mass: np.ndarray,
    constants: LesionConstants,
) -> np.ndarray:
    """Return the label that each voxel in `box` of `crop` gets if it is marked."""
    morphology, labels = (
        Morphology(crop.spacing, mass.shape),
        np.full(mass.shape, ABNORMAL, np.uint8),
    )
    z_scores = {
        c: (normal.correct_bias(crop, c, box) - normal.medians[c][GREY:].mean())
        / normal.spreads[c]
        for c in crop.images
    }
    enhancement = smooth_gaussian(
        compute_enhancement(z_scores), _NOISE_MM, crop.spacing
    )
    # In a dark tumour, a part may enhance and yet stay darker than normal tissue.
    enhancement -= min(np.median(enhancement[lesions]), 0)
    enhancing = _segment_enhancing(
        morphology, enhancement, lesions, constants.enhancing
    )
    if mass.any():
        labels[
            _segment_core(morphology, z_scores, enhancement, enhancing & mass, mass)
        ] = CORE
    labels[enhancing] = ENHANCING
    return labels


def _segment_enhancing(
    morphology: Morphology,
    enhancement: np.ndarray,
    lesions: np.ndarray,
    min_enhancement: float,
) -> np.ndarray:
    enhancing = lesions & (enhancement > min_enhancement)
    if not enhancing.any():
        return enhancing
    threshold = max(
        min_enhancement,
        _ENHANCEMENT_EDGE_FRACTION * np.quantile(enhancement[enhancing], 0.9),
    )
    enhancing &= enhancement > threshold
    # Vessels are minor beside a tumour.
    strength = (
        sum_by_component(enhancing, enhancement - threshold)
        * morphology.spacing.prod()
        / 1000
    )
    return strength > max(0.2, 0.1 * strength.max())


def _segment_core(
    morphology: Morphology,
    z_scores: Mapping[str, np.ndarray],
    enhancement: np.ndarray,
    enhancing: np.ndarray,
    mass: np.ndarray,
) -> np.ndarray:
    """Return what the enhancing ring encloses; if weak, also the most fluid half."""
    core = (
        morphology.close_and_fill(enhancing, _GAP_MM) & mass
        if enhancing.any()
        else enhancing
    )
    if (
        enhancing.any()
        and core.sum() * np.quantile(enhancement[enhancing], 0.9) ** 2
        >= _MIN_RING_STRENGTH * mass.sum()
    ):
        return core
    fluid_score = (
        z_scores.get("t2", 0)
        - z_scores.get("t1", z_scores["t1ce"])
        - z_scores.get("flair", 0) / 2
    )
    fluid_score = smooth_gaussian(fluid_score * mass, 3.0, morphology.spacing) / (
        smooth_gaussian(mass, 3.0, morphology.spacing) + 1e-6
    )
    return (
        morphology.close_and_fill(
            core | (mass & (fluid_score >= np.median(fluid_score[mass]))), _GAP_MM
        )
        & mass
    )
