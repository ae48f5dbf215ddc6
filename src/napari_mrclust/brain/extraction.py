"""Brain extraction, the mask ``"brain"``: the brain and the CSF around it.

The registered atlas locates the brain to within a few mm, and the intensities of the
scan determine the boundary.
"""

from dataclasses import replace

import numpy as np

from ..core.memory import fits_in_memory
from ..core.volume import Volume
from ..engine.tiles import compute_array, upsample_nearest
from ..preprocess.masks import Background, Mask
from ..preprocess.pipeline import PipelineState
from ..preprocess.stages.masking import (
    Masking,
    MaskKind,
    estimate_background,
    ignore_moved_padding,
)
from ..preprocess.stages.normalization import estimate_scaling
from ..spatial.morphology import (
    Morphology,
    dilate_mask,
    erode_mask,
    fill_holes_2d,
    select_major_components,
    upsample_positive,
)
from . import atlas
from .atlas_fit import NoAtlas
from .downsampling import PROGRESS_LABEL, DownsampledVolume, normalize_intensities
from .registration import HeadRegistration, make_no_brain_error, register_atlas

_BLURRED_PRIOR_WEIGHT = 0.05
"""Weight of the blurred atlas in the prior; allows brain outside the atlas mask."""
_BRIDGE_MM = 3.0
"""Bridges of a smaller radius lead to dura, nerves and marrow."""
_GYRUS_MM = 4.0
"""Distance by which the opened brain grows back into tissue."""
_SULCUS_MM = 8.0
"""Radius of the closing that fills sulci."""
_FLUID_MM = 10.0
"""Maximum distance of included CSF from the brain."""
_BLUR_MM = 2.0
"""Gaussian sigma that smooths the mask's surface."""
_MASK_THRESHOLD = 0.35
"""Threshold on the blurred mask; below 0.5, since blurring erodes convex shapes."""
_MAX_BONE_RATIO = 0.7
"""Bone is darker than this fraction of the darkest voxels deep in the brain."""
_MAX_EXTRACRANIAL_FRACTION = 0.1
"""Maximum fraction of a stripped scan's voxels that lie outside the atlas."""

_STRIPPED_NOTE = "The scan has no skull, so only the background around it is left out."
_EXTRACTED_NOTE = (
    "The brain was extracted with the atlas; only it and its fluid are labelled."
)
_MIN_ENCLOSING_SLICES = 8
"""Along an axis of fewer slices, the brain extends beyond the scan."""
_MAX_FACE_FRACTION = 0.05
"""A whole brain covers less than this fraction of any face of the scan."""
_MAX_BRAIN_LENGTH_MM = 250.0
_SHELL_DEPTHS = np.linspace(0.1, 0.5, 13)
"""Depths, as fractions of the maximum, at which a skull would lie."""
_SKULL_SHELL_RATIO = 0.45
"""A shell with bone has a 30th percentile below this times the deepest's."""


class BrainExtraction(Masking, kind="brain extraction"):
    """Registers the atlas, and sets the scan's mask from it."""

    name: MaskKind = "brain"

    def compute_mask(self, state: PipelineState) -> tuple[Mask, tuple[str, ...]]:
        volume = state.scan.volume
        registration = register_atlas(volume)
        background, _ = estimate_background(state.volume_sample)
        padding = (
            ignore_moved_padding(Background(background.fill), volume)
            if background and background.fill
            else None
        )
        if registration is not None:
            state.add_estimate(registration.fit)
            return replace(_extract_brain(registration, padding), is_saved=True), ()
        if not _is_skull_stripped(volume, padding):
            raise make_no_brain_error(volume, "give a mask of the brain")
        state.add_estimate(NoAtlas())
        return Mask(_STRIPPED_NOTE, background=padding, is_saved=True), ()


def _extract_brain(registration: HeadRegistration, padding: Background | None) -> Mask:
    """Return the brain mask, from class posteriors cleaned up by morphology."""
    from scipy import ndimage

    overview, shape = registration.downsampled, registration.downsampled.volume.shape
    morphology = Morphology(overview.spacing, overview.shape)

    def scatter_to_grid(values: np.ndarray) -> np.ndarray:
        out = np.zeros(overview.shape, values.dtype)
        out.reshape(-1)[registration.flat_indices] = values
        return out

    priors = (1 - _BLURRED_PRIOR_WEIGHT) * atlas.load_class_priors(
        "fine"
    ).interpolate_at(registration.coordinates)
    priors += _BLURRED_PRIOR_WEIGHT * atlas.load_class_priors("coarse").interpolate_at(
        registration.coordinates
    )
    intracranial_prior = priors[atlas.INTRACRANIAL].sum(axis=0)
    has_data = overview.find_data_voxels(padding)
    if (
        has_data & ~scatter_to_grid(intracranial_prior > 0.02)
    ).sum() < _MAX_EXTRACRANIAL_FRACTION * has_data.sum():
        return Mask(_STRIPPED_NOTE, background=padding)

    posterior = priors * (registration.likelihood_ratios + np.float32(0.02))
    posterior /= posterior.sum(axis=0) + np.float32(1e-9)
    (bounds,) = ndimage.find_objects(
        scatter_to_grid(intracranial_prior > 0).view(np.uint8)
    )
    core = scatter_to_grid(intracranial_prior > 0.97)[bounds]
    tissue = scatter_to_grid(posterior[atlas.TISSUE].sum(axis=0) > 0.5)[bounds] | core
    ball = morphology.make_ball(_BRIDGE_MM)
    body = dilate_mask(select_major_components(erode_mask(tissue, ball), core), ball)
    brain = morphology.close_and_fill(
        morphology.dilate_geodesic(body, _GYRUS_MM, tissue) | core, _SULCUS_MM
    )
    inside = scatter_to_grid(posterior[atlas.INTRACRANIAL].sum(axis=0))[bounds]
    inside = np.maximum(brain, inside * morphology.dilate_geodesic(brain, _FLUID_MM))
    probability = np.zeros(overview.shape, np.float32)
    probability[bounds] = ndimage.gaussian_filter(
        inside, _BLUR_MM / overview.spacing, mode="nearest", truncate=2.5
    )
    deep = probability > 0.9
    bone = _estimate_bone_threshold(
        overview.get_values(np.flatnonzero(deep & overview.covered)[::7])
    )
    arrays = (
        upsample_positive(
            probability - np.float32(_MASK_THRESHOLD), overview.steps, shape
        ),
        upsample_nearest(deep, overview.steps, shape),
    )
    # Every pass reads them, so they are kept where that costs little memory.
    region, interior = (
        compute_array(a, PROGRESS_LABEL) if fits_in_memory(a.shape, np.float32) else a
        for a in arrays
    )
    return Mask(_EXTRACTED_NOTE, region, bone, interior)


def _estimate_bone_threshold(values: np.ndarray) -> Background | None:
    """Return a background of what is darker than (channel, voxel) `values`.

    The coarse mask includes a thin layer of bone, which would form its own class.
    """
    if not values.size or not np.ptp(values, axis=1).any():
        return None
    scaling = estimate_scaling(values)
    darkest = np.quantile(scaling.compute_brightness(values), 0.01)
    return Background(scaling=scaling, noise_threshold=_MAX_BONE_RATIO * float(darkest))


def _is_skull_stripped(volume: Volume, padding: Background | None) -> bool:
    """Return whether `padding` surrounds a brain-sized object with no skull."""
    from scipy import ndimage

    overview = DownsampledVolume.from_volume(volume, min(volume.spacing))
    body = overview.find_data_voxels(padding)
    long_axes = [
        axis for axis, n in enumerate(body.shape) if n >= _MIN_ENCLOSING_SLICES
    ]
    face_fractions = [body.take([0, -1], axis).mean() for axis in long_axes]
    if not long_axes or not body.any() or max(face_fractions) > _MAX_FACE_FRACTION:
        return False
    if (
        np.ptp(np.nonzero(body), axis=1) * overview.spacing
    ).max() > _MAX_BRAIN_LENGTH_MM:
        return False
    solid = fill_holes_2d(body, int(np.argmin(body.shape)))
    voxels = np.flatnonzero(solid & overview.covered)
    depth = ndimage.distance_transform_edt(solid, overview.spacing).take(voxels)
    shells = np.digitize(depth / depth.max(), _SHELL_DEPTHS)
    normalized = normalize_intensities(
        overview.get_values(np.flatnonzero(overview.covered))
    )
    brightness = normalized.mean(axis=0)[solid[overview.covered]]
    shell_quantiles = [
        np.quantile(brightness[shells == k], 0.3)
        for k in np.unique(shells)
        if 0 < k < len(_SHELL_DEPTHS)
    ]
    return (
        not shell_quantiles
        or min(shell_quantiles) >= _SKULL_SHELL_RATIO * shell_quantiles[-1]
    )
