"""Label a scan with a model that was fitted on another."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..brain.class_scheme import get_class_scheme
from ..brain.lesions.search import recenter_lesion_classes
from ..core.aliases import ImageLike, LabelsLike, MaskLike, PathLike, VolumeLike
from ..core.errors import InputError
from ..core.matching import find_channel_indices, match_names
from ..core.volume import Volume
from ..edits.label_map import Paint
from ..io.label_maps import parse_labels
from ..io.layer_images import is_shapes_layer
from ..io.loading import Origin, as_volume
from ..model.model import Model
from ..model.options import Align
from ..preprocess.stages.alignment import Alignment, MotionDetection, get_align_argument
from ..preprocess.stages.masking import Masking
from ..preprocess.stages.matching import Matching
from ..preprocess.stages.priors import UserPriors
from ..results.history import ApplyCall, get_mask_argument, get_origin
from ..results.result import Result
from ..results.storage.serialization import load_model
from .preparation import make_alignment_stage, make_masking_stage, with_supervoxels


def apply(
    model: Model | Result | PathLike,
    volume: VolumeLike,
    *,
    mask: MaskLike = None,
    mask_labels: LabelsLike | None = None,
    align: Align = "auto",
    supervoxels: int | None = None,
    adapt: bool = True,
    quantitative: Sequence[str] | None = None,
    reference_region: ImageLike | None = None,
    priors: Sequence[ImageLike] | None = None,
) -> Result:
    """Use a fitted model on a volume, without fitting again.

    Parameters
    ----------
    model
        A model, a result, or the path of a ``model.json``.
    volume
        Its channels are matched to the model's by name, in any order or case, and
        also as the last words of longer names, such as ``sub-02_T1w``, or by
        contrast, such as ``MPRAGE``. Bare arrays are matched by order.
    mask
        As for `cluster`. By default the model's kind of mask is found again, or
        ``"auto"`` if the model was fitted inside a mask of the user's.
    mask_labels
        As for `cluster`. By default those that the model was fitted in, if `mask`
        is a label map.
    align
        Move the channels rigidly onto the model's first; see `cluster`. ``"auto"``
        does as the fit did, or aligns if `mask` is ``"brain"``.
    supervoxels
        By default as many as in the fit; 0 labels single voxels.
    adapt
        Scale each channel so that its median matches the model's. If the model was
        fitted in a region such as a tumour, that is the median outside the mask.
    quantitative
        Channels that are not scaled, such as ADC, whose values mean the same in
        every scan. By default those of the model.
    reference_region
        This scan's, if the model was fitted with one: an array, layer or file.
    priors
        This scan's prior maps, if the model was fitted with some.

    Notes
    -----
    If a channel of the model is not found, load the scans under the model's names,
    which ``model.channels`` lists.

    Examples
    --------
    >>> result.save("out")
    >>> later = mr.load("t2.nii.gz", "t1.nii.gz")  # in any order
    >>> mr.apply("out/model.json", later, mask="brain.nii.gz").classes
    """
    source = Origin.from_source(model)
    if isinstance(model, str | os.PathLike):
        model = load_model(model)
    elif isinstance(model, Result):
        model = model.model
    elif not isinstance(model, Model):
        raise InputError(
            "apply takes a model, a result or the path of a model.json, not a "
            f"{type(model).__name__}; fit one with cluster first."
        )
    if model.has_imported_labels:
        raise InputError(
            "model comes from import_labels or segment_from_strokes, and its labels "
            "belong to one scan. To classify other scans, fit a model with "
            "cluster(volume, strokes=labels)."
        )
    volume = match_channels(as_volume(volume), model.channels)
    priors = () if priors is None else tuple(priors)
    if priors and model.pipeline.find_stage(UserPriors) is None:
        raise InputError(f"The model needs 0 prior maps, not {len(priors)}.")
    if (
        reference_region is not None
        and getattr(model.reference.value, "place", "") != "given"
    ):
        raise InputError(
            "The model was fitted without a reference region, so there is nothing to "
            "match this one to; fit it again with one."
        )
    quantitative_indices = find_channel_indices(
        model.channels, model.quantitative if quantitative is None else quantitative
    )
    is_brain = make_masking_stage(mask).name == "brain"
    alignment: Alignment | MotionDetection | None = model.pipeline.find_stage(Alignment)
    if align != "auto" or (is_brain and alignment is None):
        alignment = make_alignment_stage(align, is_brain or alignment is not None)
    elif alignment is None and not volume.motions:
        alignment = model.pipeline.find_stage(MotionDetection)
    is_mask_missing = mask is None and model.mask == "given"
    mask = model.mask if mask is None and not is_mask_missing else mask
    fitted_masking = model.pipeline.find_stage(Masking)
    if mask_labels is None and fitted_masking and _is_label_map(mask):
        mask_labels = fitted_masking.labels
    matching = Matching(
        scaling=model.scaling,
        medians=model.reference_medians.value,
        reference=model.reference.value,
        adapt=bool(adapt),
        quantitative=quantitative_indices,
        lost_mask=is_mask_missing,
    )
    pipeline = model.pipeline.without_stage(MotionDetection).with_stages(
        alignment,
        make_masking_stage("auto" if is_mask_missing else mask, mask_labels),
        matching,
    )
    if supervoxels and not get_class_scheme(model).supports_supervoxels:
        raise InputError("A tissue model labels voxels, and takes no supervoxels.")
    pipeline = with_supervoxels(pipeline, supervoxels, model.context)
    state = pipeline.run(
        volume, model.seed, mask=mask, priors=priors, reference_region=reference_region
    )
    if is_mask_missing:
        state.update_scan(
            "The model was fitted inside a mask; give this scan's own to match it."
        )
    model = recenter_lesion_classes(model, state)
    if any(
        step.drawing_name not in (None, *state.scan.drawings) for step in model.steps
    ):
        state.update_scan(
            "Steps that were drawn on the fitted scan do not apply to this one."
        )
        while model.steps and isinstance(model.steps[-1], Paint):
            model = replace(model, steps=model.steps[:-1])
    call = ApplyCall(
        model=source,
        mask=get_mask_argument(mask),
        mask_labels=parse_labels(mask_labels),
        align=get_align_argument(pipeline),
        supervoxels=supervoxels,
        adapt=bool(adapt),
        quantitative=None
        if quantitative is None
        else tuple(model.channels[c] for c in quantitative_indices),
        reference_region=get_origin(reference_region),
        priors=tuple(map(Origin.from_source, priors)) or None,
    )
    return Result.from_prepared_scan(state, model, call)


def _is_label_map(mask: MaskLike) -> bool:
    is_bool = getattr(mask, "dtype", None) == np.dtype(bool)
    return make_masking_stage(mask).name == "given" and not (
        is_bool or is_shapes_layer(mask)
    )


def match_channels(volume: Volume, names: Sequence[str]) -> Volume:
    """Select the channels of `volume` that match `names`, in that order."""
    if len(names) == len(volume.names) and _has_default_names(
        names
    ) != _has_default_names(volume.names):
        pairs = (f"'{a}' as '{b}'" for a, b in zip(volume.names, names, strict=True))
        note = f"Channels were matched to the model's by order: {', '.join(pairs)}."
        return replace(volume, notes=(*volume.notes, note))
    return volume.select(*match_names(volume.names, names, "The model's channel"))


def _has_default_names(names: Sequence[str]) -> bool:
    """Test whether `names` are the defaults that `Volume.from_arrays` generates."""
    return all(name == f"channel {i}" for i, name in enumerate(names, 1))
