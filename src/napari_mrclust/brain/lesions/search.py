"""Compute lesion evidence, exclude lesions from every fit, and add them to a model."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...core.errors import InputError
from ...core.progress import report_progress
from ...core.raster import Source, convert_source, map_voxels
from ...core.regions import Region, Shape, expand_region
from ...core.volume import quote_names
from ...edits.lesions import MarkLesions
from ...io.maps import load_mask
from ...model.lesion_evidence import (
    ABNORMAL,
    CORE,
    ENHANCING,
    LESION_DRAWING,
    LESION_NAMES,
    encode_lesions,
    make_lesion_map,
)
from ...model.model import Model
from ...model.options import DEFAULT_SENSITIVITY
from ...model.step import Class
from ...preprocess.masks import Mask, is_set
from ...preprocess.pipeline import BIAS, MATCH, SCALE, PipelineState, Stage
from ...preprocess.sample import sample_mask
from ...preprocess.stages.masking import Masking
from ..atlas_fit import AtlasFit
from ..contrasts import get_contrast_channels
from ..registration import AtlasFitting, refit_warp
from .constants import NO_LESION_MARGIN, LesionConstants
from .crop import PROGRESS_LABEL, BrainCrop
from .normal_tissue import NormalTissueModel
from .tumours import find_masses, label_subregions
from .white_matter import find_white_matter_lesions

DISCLAIMER = (
    "Abnormal regions are candidates for research review. This software is not a "
    "medical device: a mark is no diagnosis, and the lack of one rules nothing out."
)

_USED_CONTRASTS = ("flair", "t2", "t1", "t1ce")
_COARSE_MM = 2.0
"""Voxel size at which normal tissue is modelled and masses are detected."""
_MIN_BRAIN_VOXELS = 500
_MIN_REFIT_ML = 5.0
"""Lesions of less volume distort neither the atlas warp nor the bias field."""
_EXCLUSION_SENSITIVITY = 0.7
"""Sensitivity at which lesions are excluded from fits, whatever the user's is."""
_COLORS = {ABNORMAL: "#882255", ENHANCING: "#f0e442", CORE: "#332288"}


class LesionSearch(Stage, kind="lesion search"):
    """Adds the lesion evidence: the user's mask and, with `find`, detections."""

    order = MATCH + 2

    find: bool = True

    def run(self, state: PipelineState) -> None:
        user_lesions = _load_lesion_mask(state)
        if user_lesions is None and not self.find:
            return
        if self.find:
            crop, normal = fit_normal_tissue(state, user_lesions)
            report_progress(PROGRESS_LABEL, 3, 4)
            evidence = compute_evidence(crop, normal, LesionConstants())
            drawing: Source = crop.to_scan_map(evidence, state.scan.volume.shape)
            if user_lesions is not None:
                drawing = map_voxels(
                    _merge_user_lesions, np.uint16, drawing, user_lesions
                )
        else:
            assert user_lesions is not None
            _refit_atlas_warp(state, user_lesions)
            drawing = convert_source(
                user_lesions,
                np.uint16,
                partial(_merge_user_lesions, np.zeros(1, np.uint16)),
            )
        state.update_scan(drawings={**state.scan.drawings, LESION_DRAWING: drawing})

        healthy = exclude_lesions(state)
        if not len(healthy.mask_sample):
            raise InputError(
                "The lesion mask covers the whole brain, so nothing is left."
            )
        if _get_mask_ml(state) - _get_mask_ml(healthy) > _MIN_REFIT_ML:
            for stage in state.pipeline.stages:
                if stage.order in (SCALE, BIAS, MATCH):
                    stage.run(healthy)
            state.update_scan(scaling=healthy.scan.scaling, bias=healthy.scan.bias)


def exclude_lesions(state: PipelineState) -> PipelineState:
    """Return a copy of `state` whose mask excludes the lesions."""
    scan = state.scan
    if LESION_DRAWING not in scan.drawings:
        return state
    lesions = make_lesion_map(scan.drawings[LESION_DRAWING], _EXCLUSION_SENSITIVITY)
    if scan.mask.region is None:
        region = convert_source(lesions, bool, np.logical_not)
    else:
        region = map_voxels(_subtract_lesions, bool, scan.mask.region, lesions)
    return replace(state, scan=replace(scan, mask=replace(scan.mask, region=region)))


def fit_normal_tissue(
    state: PipelineState, user_lesions: Source | None = None
) -> tuple[BrainCrop, NormalTissueModel]:
    """Return the brain crop and its normal tissue; may refit the scan's atlas."""
    report_progress(PROGRESS_LABEL, 0, 4)
    contrast_channels, volume = get_contrast_channels(state.scan), state.scan.volume
    state.update_scan(
        *_check_contrasts(contrast_channels, volume.names, _find_atlas_fit(state)),
        DISCLAIMER,
    )
    crop = BrainCrop.from_state(
        state,
        {c: contrast_channels[c] for c in _USED_CONTRASTS if c in contrast_channels},
    )
    coarse = crop.downsample_to(_COARSE_MM)
    if np.count_nonzero(coarse.inside) < _MIN_BRAIN_VOXELS:
        raise InputError(
            f"The brain in {quote_names(volume.names)} "
            "is too small to look for abnormal "
            f"regions; check the mask, and the voxel size ({volume.grid})."
        )
    coarse_user_lesions = np.zeros_like(coarse.inside)
    if user_lesions is not None:
        coarse_user_lesions = (
            crop.read_map(user_lesions)[crop.get_downsampling_slices(_COARSE_MM)]
            & coarse.inside
        )
    normal = NormalTissueModel(coarse, _find_atlas_fit(state), coarse_user_lesions)
    # An initially flexible field would absorb a tumour as bias.
    normal.refit_mixture(penalty_factor=10)
    report_progress(PROGRESS_LABEL, 1, 4)
    normal.refit_mixture()
    if np.count_nonzero(normal.abnormal) * coarse.voxel_ml > _MIN_REFIT_ML:
        _refit_atlas_warp(state, coarse.to_scan_map(normal.excluded, volume.shape))
        normal.set_atlas_priors(_find_atlas_fit(state))
    report_progress(PROGRESS_LABEL, 2, 4)
    normal.refit_mixture()
    return crop, normal


def _check_contrasts(
    contrast_channels: dict[str, int], names: tuple[str, ...], fit: AtlasFit | None
) -> list[str]:
    """Return notes on what this scan cannot show; raise if no contrast is usable."""
    if not {"flair", "t2", "t1ce"} & set(contrast_channels):
        raise InputError(
            "Abnormal regions need a FLAIR, T2 or T1ce image, and there is only "
            f"{quote_names(names)}."
        )
    notes = []
    if "flair" not in contrast_channels:
        notes.append(
            "Without FLAIR, only bulky lesions on one side are found: small ones, and "
            "parts as bright as CSF, are missed."
            if "t2" in contrast_channels
            else "Without FLAIR or T2, only bulky enhancing lesions are found."
        )
    if fit is None:
        notes.append(
            "Without the atlas, only masses and very bright lesions are found."
        )
    return notes


def _get_mask_ml(state: PipelineState) -> float:
    voxels = state.mask_sample
    return len(voxels) * voxels.stride * state.scan.volume.grid.voxel_ml


def _find_atlas_fit(state: PipelineState) -> AtlasFit | None:
    return (
        state.scan.find_estimate(AtlasFit)
        if state.pipeline.find_stage(AtlasFitting)
        else None
    )


def _refit_atlas_warp(state: PipelineState, lesions: Source) -> None:
    if (old := _find_atlas_fit(state)) is not None:
        scan = state.scan
        new = refit_warp(old, scan.volume, lesions)
        state.update_scan(
            estimates=tuple(new if e is old else e for e in scan.estimates)
        )


def _load_lesion_mask(state: PipelineState) -> Source | None:
    """Load the user's `lesion_mask`, and add it to an extracted brain mask."""
    if state.inputs.get("lesion_mask") is None:
        return None
    scan, masking = state.scan, state.pipeline.find_stage(Masking)
    region, notes = load_mask(state.inputs["lesion_mask"], scan.volume, "lesion mask")
    # Copy an array, since the caller may continue to edit it.
    user_lesions = convert_source(region, bool, _copy_as_mask)
    state.update_scan(*notes, "The given lesions were left out of the fit.")
    if masking is not None and masking.name == "brain":
        state.update_scan(mask=_extend_mask(scan.mask, user_lesions))
    return user_lesions


def _extend_mask(mask: Mask, user_lesions: Source) -> Mask:
    if mask.region is None:  # a stripped brain: there is only padding outside it
        return mask
    region, core = (
        user_lesions
        if old is None
        else map_voxels(np.logical_or, bool, old, user_lesions)
        for old in (mask.region, mask.core)
    )
    return replace(mask, region=region, core=core)


def _copy_as_mask(values: np.ndarray) -> np.ndarray:
    return is_set(values).copy()


def _merge_user_lesions(evidence: np.ndarray, user_lesions: np.ndarray) -> np.ndarray:
    return np.where(
        user_lesions,
        encode_lesions(np.maximum(evidence // 1000, ABNORMAL), np.ones(1)),
        evidence,
    )


def _subtract_lesions(region: np.ndarray, lesions: np.ndarray) -> np.ndarray:
    return is_set(region) & (lesions == 0)


def compute_evidence(
    crop: BrainCrop, normal: NormalTissueModel, constants: LesionConstants
) -> np.ndarray:
    """Return the encoded labels and evidence of `crop`, for `MarkLesions`."""
    shape, mass_margin = crop.inside.shape, find_masses(normal, constants)
    margin, mass = np.full(shape, NO_LESION_MARGIN), np.zeros(shape, bool)
    factors = tuple(a // b for a, b in zip(normal.crop.steps, crop.steps, strict=True))
    if box := _find_scaled_bounds(mass_margin > NO_LESION_MARGIN, factors, shape):
        margin[box] = np.where(
            crop.inside[box],
            _upsample_linear(mass_margin, factors, box),
            NO_LESION_MARGIN,
        )
        mass = margin > 0
    if "flair" in crop.images:
        near_mass = normal.crop.dilate_inside(mass_margin > 0, 4.0)
        flat_indices, lesion_margins = find_white_matter_lesions(
            crop, normal, near_mass, constants
        )
        margin.put(flat_indices, np.maximum(margin.take(flat_indices), lesion_margins))
    labels = np.full(shape, ABNORMAL, np.uint8)
    if "t1ce" in crop.images and (
        box := _find_scaled_bounds(margin > 0, (1, 1, 1), shape)
    ):
        labels[box] = label_subregions(
            crop, normal, box, margin[box] > 0, mass[box], constants
        )
    flat_indices, out = np.flatnonzero(margin > -3), np.zeros(shape, np.uint16)
    evidence = 1 / (1 + np.exp(-2 * margin.take(flat_indices)))
    out.put(
        flat_indices,
        encode_lesions(labels.take(flat_indices), evidence.clip(max=0.995)),
    )
    return out


def _find_scaled_bounds(
    mask: np.ndarray, factors: Shape, shape: Shape
) -> Region | None:
    """Return the padded bounding box of `mask` on a grid `factors` times finer."""
    from scipy import ndimage

    for box in ndimage.find_objects(mask.view(np.uint8)):
        box = tuple(
            slice(s.start * n, s.stop * n) for s, n in zip(box, factors, strict=True)
        )
        return expand_region(box, shape, 2, (1, 1, 1))
    return None


def _upsample_linear(coarse: np.ndarray, factors: Shape, box: Region) -> np.ndarray:
    """Return `box` of the map `coarse`, linearly upsampled by `factors`."""
    for axis, (s, n) in enumerate(zip(box, factors, strict=True)):
        below, remainder = np.divmod(np.arange(s.start, s.stop) - n // 2, n)
        low, high = (coarse.take(below + i, axis, mode="clip") for i in (0, 1))
        weight = (remainder / n).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        coarse = low + weight * (high - low)
    return coarse


def make_lesion_step(
    state: PipelineState, model: Model, sensitivity: float
) -> MarkLesions:
    """Return the step that marks the scan's lesions at `sensitivity`.

    Its classes follow from the contrasts alone, so that they are the same at every
    sensitivity and for every patient. One with no voxels is centred on white matter.
    """
    scan, search = state.scan, state.pipeline.find_stage(LesionSearch)
    assert search is not None
    has_subregions = search.find and "t1ce" in get_contrast_channels(scan)
    labels = list(LESION_NAMES) if has_subregions else [ABNORMAL]
    lesion_map = make_lesion_map(scan.drawings[LESION_DRAWING], DEFAULT_SENSITIVITY)
    voxels = sample_mask(scan.volume, scan.mask, state.seed, extras=[lesion_map])
    labels_at_voxels = voxels.get_extras(1)[0][0]
    labels_at_voxels, voxels = (
        labels_at_voxels[labels_at_voxels > 0],
        voxels.select_objects(labels_at_voxels > 0),
    )
    x = scan.scaling.to_features(scan.correct_bias(voxels))[:, 0]

    def make_class(label: int) -> Class:
        class_x = x.compress(labels_at_voxels == label, axis=1)
        center = np.array(model.fitted[-1].center)
        if class_x.size:
            center = class_x.mean(axis=1, dtype=float)
        fraction = class_x.shape[1] * voxels.stride / model.voxels
        return replace(
            Class.from_label(label, center, fraction, LESION_NAMES[label]),
            color=_COLORS[label],
        )

    return MarkLesions(classes=tuple(map(make_class, labels)), sensitivity=sensitivity)


def recenter_lesion_classes(model: Model, state: PipelineState) -> Model:
    """Return `model` with its lesion classes centred on another scan's."""
    if LESION_DRAWING not in state.scan.drawings:
        return model
    steps = [
        make_lesion_step(state, model, s.sensitivity)
        if isinstance(s, MarkLesions)
        else s
        for s in model.steps
    ]
    return replace(model, steps=tuple(steps))
