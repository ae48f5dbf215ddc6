"""White-matter lesions: brighter in FLAIR than the tissue that is expected there.

Levels are in spreads above cortex, and a margin is positive in a lesion.
"""

import numpy as np

from ...model.tissue_rule import GREY, PALE, WHITE
from ...spatial.morphology import NEIGHBOR_OFFSETS, apply_area_opening
from .. import atlas
from ..structures import look_up_structures
from .constants import NO_LESION_MARGIN, LesionConstants
from .crop import BrainCrop, smooth_gaussian
from .normal_tissue import NormalTissueModel

_NOISE_MM, _SHELL_MM = 0.6, 3.0
_MAX_GROWTH_MM = 4.0
"""Maximum distance of a lesion's voxels from its seeds."""
_MIN_LESION_MM3 = 8.0
_MIN_GREY_WHITE_GAP = 1.6
"""Cortex counts as this far above white matter: if it is less, noise sets the bar."""
_MAX_CSF_RATIO = 0.75
"""CSF is darker than this fraction of white matter."""
_MAX_SEED_SCORE = 4.0
"""No brightness counts for more in a seed, so that fat and marrow are none."""
_HALF_LOAD_ML = 2.0
"""With this volume of seeds, `Constants.load` counts by half."""
_MIN_MARGIN = -1.5
"""No sensitivity reaches below this margin."""
_BRAINSTEM = next(s.label for s in atlas.STRUCTURES if s.name == "Brainstem")


def find_white_matter_lesions(
    crop: BrainCrop,
    normal: NormalTissueModel,
    masses: np.ndarray,
    constants: LesionConstants,
) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of candidate voxels, and their margins.

    `masses` are on the normal model's crop, and hold no seeds.
    """
    coarse, (grey, white) = normal.crop, normal.medians["flair"][GREY:]
    z_scores, spread = _denoise_flair(crop, normal)
    gap = max((grey - white) / spread, _MIN_GREY_WHITE_GAP)
    z_scores -= white + gap * spread
    z_scores /= spread
    flat_indices = _select_candidates(crop, normal, z_scores)
    indices, candidate_scores = (
        np.array(np.unravel_index(flat_indices, z_scores.shape)),
        z_scores.take(flat_indices),
    )
    cells = coarse.to_flat_indices(indices, crop)

    nonwhite_prior, midline = _compute_anatomical_penalties(crop, normal, indices)
    rim = (1 - smooth_gaussian(coarse.inside, 4.0, coarse.spacing)).take(cells)
    # A seed is also judged by its surroundings, and so needs the atlas less.
    seed = (
        candidate_scores.clip(max=_MAX_SEED_SCORE)
        - 0.6 * constants.grey * nonwhite_prior
        - midline
        - 10 * rim
    )
    seed = np.where(masses.take(cells), NO_LESION_MARGIN, seed - constants.seed)
    likely = np.flatnonzero(seed + constants.load > _MIN_MARGIN)
    levels = np.array([_MAX_CSF_RATIO - 1, 0]) * white / spread - gap
    support, lining = _score_neighborhoods(
        crop, normal, z_scores, levels, indices[:, likely]
    )
    seed[likely] += support
    if mass := np.count_nonzero(masses) * coarse.voxel_ml:
        mass_fraction = mass / (mass + 10 * np.count_nonzero(seed > 0) * crop.voxel_ml)
        # The bright lining of the ventricles is then no seed at all.
        penalty = constants.beside * mass_fraction * (1 + 20 * lining)
        seed[likely] -= (
            penalty - (candidate_scores[likely] - _MAX_SEED_SCORE).clip(min=0)
        ).clip(min=0)

    # As in any mixture, the share of lesions and their level are the patient's own.
    contrast, is_seed = candidate_scores + gap, seed > 0
    load_fraction = is_seed.sum() / (is_seed.sum() + _HALF_LOAD_ML / crop.voxel_ml)
    seed += constants.load * load_fraction
    peak = _compute_local_maximum(coarse, cells, np.where(seed > -1, contrast, 0))
    if is_seed.any():
        peak += load_fraction / 2 * (np.quantile(contrast[is_seed], 0.75) - peak)
    atlas_margin = (
        candidate_scores
        + 0.3
        - constants.grey * nonwhite_prior
        - midline
        + constants.load * load_fraction
    )
    margin = np.minimum(_compute_local_maximum(coarse, cells, seed), atlas_margin)
    margin = np.minimum(margin, contrast - constants.edge * peak).astype(np.float32)
    flat_indices, margin = (
        flat_indices[margin > _MIN_MARGIN],
        margin[margin > _MIN_MARGIN],
    )
    return flat_indices, apply_area_opening(
        flat_indices, margin, z_scores.shape, _MIN_LESION_MM3 / crop.spacing.prod()
    )


def _denoise_flair(
    crop: BrainCrop, normal: NormalTissueModel
) -> tuple[np.ndarray, float]:
    """The smoothed FLAIR, and its spread without the noise that this took out."""
    flair, spread = normal.correct_bias(crop, "flair"), normal.spreads["flair"]
    smooth = smooth_gaussian(flair, _NOISE_MM, crop.spacing)
    before, after = flair[::3, ::3, ::3], smooth[::3, ::3, ::3]
    white = np.abs(after - normal.medians["flair"][WHITE]) < spread
    noise = 1.48 * np.median(np.abs(before - after)[white]) if white.any() else 0
    return smooth, float(np.sqrt(max(spread**2 - 1.5 * noise**2, spread**2 / 3)))


def _select_candidates(
    crop: BrainCrop, normal: NormalTissueModel, z_scores: np.ndarray
) -> np.ndarray:
    """The coarse priors rule out most of the cortex, which spares looking it up."""
    flat_indices = np.flatnonzero((z_scores > -1) & crop.inside)
    cells = normal.crop.to_flat_indices(
        np.array(np.unravel_index(flat_indices, z_scores.shape)), crop
    )
    nonwhite_prior = (
        0.8 - normal.crop.scatter_voxels(normal.priors[WHITE]).take(cells)
    ).clip(min=0)
    return flat_indices[z_scores.take(flat_indices) - 3 * nonwhite_prior > -1]


def _compute_anatomical_penalties(
    crop: BrainCrop, normal: NormalTissueModel, indices: np.ndarray
) -> np.ndarray:
    """The chance that voxels are no white matter, and their nearness to the midline.

    The septum, the fornix and the nuclei of the brainstem are bright in health, and
    the atlas takes them for white matter.
    """
    if normal.atlas_fit is None:
        return np.full((2, indices.shape[1]), np.c_[[0.6, 0]], np.float32)
    coordinates = normal.atlas_fit.to_mni(crop.to_scan_indices(indices))
    priors = atlas.load_class_priors("fine").interpolate_at(
        coordinates
    ) + atlas.load_class_priors("medium").interpolate_at(coordinates)
    white = (priors[WHITE] + priors[PALE] / 2) / 2
    stem = look_up_structures(coordinates, WHITE) == _BRAINSTEM
    white[stem] *= 0.7
    return np.array([1 - white, (1 + stem) * np.exp(-((coordinates[2] / 5) ** 2))])


def _score_neighborhoods(
    crop: BrainCrop,
    normal: NormalTissueModel,
    z_scores: np.ndarray,
    levels: np.ndarray,
    indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """What T1, T2 and a shell round each voxel add to it, and the shell's share of CSF.

    Cortex is a sheet, so some of its shell is cortex too. `levels` are the highest
    of CSF, and that of white matter.
    """
    offsets = NEIGHBOR_OFFSETS / np.linalg.norm(NEIGHBOR_OFFSETS, axis=1, keepdims=True)
    offsets = np.rint(
        offsets * max(_SHELL_MM, crop.spacing.min()) / crop.spacing
    ).astype(int)
    shell = np.array(
        [
            np.ravel_multi_index(indices + offset[:, None], z_scores.shape, mode="clip")
            for offset in offsets[offsets.any(axis=1)]
        ]
    )
    shell_scores = z_scores.take(shell)
    fluid = shell_scores < levels[0]
    cells, center_indices = (
        normal.crop.to_flat_indices(indices, crop),
        np.ravel_multi_index(indices, z_scores.shape),
    )
    t1 = _normalize_to_grey_white(crop, normal, "t1", shell, cells)
    t2 = _normalize_to_grey_white(crop, normal, "t2", center_indices, cells)
    is_grey = shell_scores > levels[1] / 2 if t1 is None else t1 > 0.5
    cortex = (is_grey & ~fluid & (shell_scores < 1.5)).mean(axis=0)
    high = np.sort(shell_scores, axis=0)[len(shell_scores) * 5 // 6].clip(-1, 1.5)
    water = 0 if t2 is None else t2.clip(-1, 3) - 1
    return 0.2 * water - 1.5 * cortex - 0.4 * high, fluid.mean(axis=0)


def _normalize_to_grey_white(
    crop: BrainCrop,
    normal: NormalTissueModel,
    contrast: str,
    flat_indices: np.ndarray,
    cells: np.ndarray,
) -> np.ndarray | None:
    """Values at flat indices, with white matter 0 and grey 1, if those differ."""
    if contrast not in crop.images:
        return None
    grey, white = normal.medians[contrast][GREY:]
    if abs(grey - white) < normal.spreads[contrast] / 2:
        return None
    values = crop.images[contrast].take(flat_indices) - np.float32(
        crop.offsets[contrast]
    )
    values = np.where(crop.inside.take(flat_indices), values, 0).astype(np.float32)
    return (values * normal.compute_gain(normal.crop, contrast).take(cells) - white) / (
        grey - white
    )


def _compute_local_maximum(
    coarse: BrainCrop, cells: np.ndarray, values: np.ndarray
) -> np.ndarray:
    from scipy import ndimage

    highest = np.full(coarse.inside.shape, NO_LESION_MARGIN)
    np.maximum.at(highest.reshape(-1), cells, values.astype(np.float32))
    sides = 2 * np.round(_MAX_GROWTH_MM / coarse.spacing).astype(int) + 1
    return ndimage.maximum_filter(highest, sides).take(cells)
