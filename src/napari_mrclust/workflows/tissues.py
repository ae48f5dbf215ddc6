"""Segment a brain scan into CSF, grey matter and white matter."""

from dataclasses import replace
from typing import Literal

from ..brain.atlas_fit import AtlasFit
from ..brain.contrasts import (
    ContrastCheck,
    Contrasts,
    DetectedContrasts,
    get_contrast_channels,
    get_contrast_hints,
)
from ..brain.lesions.search import LesionSearch, exclude_lesions, make_lesion_step
from ..brain.registration import AtlasFitting, TissueBiasCorrection
from ..brain.tissues import fit_tissue_model
from ..core.aliases import ImageLike, LabelsLike, MaskLike, VolumeLike
from ..core.volume import quote_names
from ..io.label_maps import parse_labels
from ..io.loading import as_volume
from ..model.options import DEFAULT_SENSITIVITY, Align, TissueOptions, check_sensitivity
from ..preprocess.pipeline import Pipeline, PipelineState
from ..preprocess.stages.alignment import Alignment, get_align_argument
from ..preprocess.stages.bias_correction import BiasCorrection
from ..preprocess.stages.normalization import Normalization
from ..results.history import TissuesCall, get_mask_argument, get_origin
from ..results.result import Result
from .preparation import make_alignment_stage, make_masking_stage

DISCLAIMER = "This is research software, and no medical device."

_LESION_MOTION_TOLERANCE = 2.5
"""The motion, in mm and degrees, below which a channel is not resampled when lesions
are searched. Resampling would blur a lesion of that size, and displace it from its
position in the FLAIR or T1ce file.
"""
_MIN_CHANNEL_COVERAGE = 0.9
"""Lower bound on a channel's brain coverage, as a fraction of the best channel's."""


def segment_tissues(
    volume: VolumeLike,
    mask: MaskLike = None,
    pathology: bool = False,
    *,
    sensitivity: float = DEFAULT_SENSITIVITY,
    lesion_mask: ImageLike | None = None,
    mask_labels: LabelsLike | None = None,
    align: Align = True,
    contrasts: Contrasts = None,
    atlas: bool | Literal["auto"] = "auto",
    seed: int = 0,
) -> Result:
    """Label CSF (1), grey matter (2) and white matter (3) in a brain scan.

    An atlas is fitted to the scan, the brain is extracted, and the bias field is
    corrected. The result's `fractions` are partial volumes, `structures` has the
    volumes of lobes and nuclei, and `quality` says whether to doubt it. This is
    research software, and no medical device.

    Parameters
    ----------
    volume
        A `Volume`, or the paths, layers or arrays to make one from: any of T1, T2,
        PD, FLAIR and T1ce, with or without skull. Channels that are named like a
        mask or a segmentation are left out.
    mask
        The brain and its fluid, as for `cluster`. It is found if not given.
    mask_labels
        As for `cluster`.
    pathology
        Also mark lesions and oedema (4) and, with T1ce, a tumour's enhancing part (5)
        and its other core (6), as candidates for review; see `Result.lesions`.
    sensitivity
        From 0 to 1: the higher, the more is marked. `Result.with_sensitivity`
        changes it afterwards.
    lesion_mask
        Lesions that you know of, as an array, layer or file. They are left out of
        the fit, and labelled as lesions.
    align
        Move the channels rigidly onto the first; see `align`.
    contrasts
        "t1", "t2", "pd", "flair" or "t1ce" for each channel: a list in their order,
        or a dict by channel name. Like names, they are hints that the voxels may
        overrule. They are needed only where the atlas does not fit.
    atlas
        ``"auto"`` uses the atlas where it fits, and else intensities alone. True
        refuses a scan that it does not fit; False uses it only to find the mask.
    seed
        The same seed gives the same labels.

    Examples
    --------
    >>> result = mr.segment_tissues("t1.nii.gz")
    >>> result.classes[["name", "mL"]]
    >>> result.structures.query("name == 'Thalamus'")
    """
    sensitivity, arguments = check_sensitivity(sensitivity), locals()
    options = TissueOptions.from_arguments(
        {name: arguments[name] for name in TissueOptions.get_names()}
    )
    input_volume = as_volume(volume)
    hints, notes = get_contrast_hints(input_volume.names, contrasts), []
    if skipped := [name for name in input_volume.names if name not in hints]:
        notes.append(
            f"Left out, being named like labels or a mask: {quote_names(skipped)}."
        )

    alignment = make_alignment_stage(align, is_brain=True)
    if isinstance(alignment, Alignment) and pathology:
        alignment = replace(alignment, slack=_LESION_MOTION_TOLERANCE)

    def run_pipeline(names: list[str]) -> PipelineState:
        pipeline = Pipeline().with_stages(
            alignment,
            make_masking_stage("brain" if mask is None else mask, mask_labels),
            AtlasFitting(required=atlas != "auto") if atlas else None,
            Normalization(),
            TissueBiasCorrection() if atlas else BiasCorrection(),
            ContrastCheck(hints=tuple(hints[name] for name in names)),  # type: ignore[misc]
        )
        return pipeline.run(
            input_volume.select(*names), seed, mask=mask, lesion_mask=lesion_mask
        )

    state = run_pipeline(list(hints))
    if partial_channels := _find_partial_channels(state, pathology):
        complete_channels = [name for name in hints if name not in partial_channels]
        state = run_pipeline(complete_channels)
        notes.append(
            "Left out, covering only part of the brain: "
            f"{quote_names(partial_channels)}."
        )
    search = LesionSearch(find=bool(pathology))
    if has_lesions := pathology or lesion_mask is not None:
        state.pipeline = state.pipeline.with_stages(search)
        search.run(state)
    model, trace = fit_tissue_model(exclude_lesions(state), bool(atlas))
    if has_lesions:
        model = replace(model, steps=(make_lesion_step(state, model, sensitivity),))
    call = TissuesCall.from_options(
        options,
        mask=get_mask_argument(mask),
        mask_labels=parse_labels(mask_labels),
        align=get_align_argument(state.pipeline),
        sensitivity=sensitivity if pathology else None,
        lesion_mask=get_origin(lesion_mask),
        contrasts=None if contrasts is None else _get_contrasts(state),
    )
    result = Result.from_prepared_scan(state, model, call)
    return replace(result, notes=(*result.notes, *notes, DISCLAIMER), trace=trace)


def _get_contrasts(state: PipelineState) -> tuple[str, ...]:
    estimate = state.scan.find_estimate(DetectedContrasts)
    assert estimate is not None
    return estimate.contrasts


def _find_partial_channels(state: PipelineState, pathology: bool) -> list[str]:
    """Return the channels to exclude because they cover only part of the brain."""
    fit, names = state.scan.find_estimate(AtlasFit), state.scan.volume.names
    if fit is None:
        return []
    required_channel = (
        get_contrast_channels(state.scan).get("flair") if pathology else None
    )
    min_coverage = _MIN_CHANNEL_COVERAGE * max(fit.channel_coverage)
    coverages = enumerate(fit.channel_coverage)
    return [
        names[c]
        for c, coverage in coverages
        if coverage < min_coverage and c != required_channel
    ]
