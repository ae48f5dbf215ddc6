"""Fit a method to a volume."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..algorithms.method import Method
from ..core.aliases import ImageLike, LabelsLike, MaskLike, VolumeLike
from ..core.errors import InputError, TooFewValues
from ..io.label_maps import parse_labels
from ..io.loading import Origin, as_volume
from ..io.maps import load_map
from ..model.fitting import as_method, fit_classes, sample_painted_points
from ..model.model import Model
from ..model.options import Align, ClusterOptions
from ..preprocess.pipeline import MaskCache
from ..preprocess.scaling import ScalingKind
from ..preprocess.stages.alignment import get_align_argument
from ..results.history import ClusterCall, get_mask_argument, get_origin
from ..results.result import Result
from .preparation import (
    Slices,
    build_context,
    build_pipeline,
    make_masking_stage,
    parse_slices,
    sample_points,
)


def cluster(
    volume: VolumeLike,
    method: Method | str = "kmeans",
    *,
    mask: MaskLike = "auto",
    mask_labels: LabelsLike | None = None,
    align: Align = "auto",
    scaling: ScalingKind = "channel",
    block: Sequence[int] | None = None,
    supervoxels: int | None = None,
    bias_correction: bool = False,
    smoothing: float = 0.0,
    slices: Slices = None,
    axis: int = 0,
    strokes: ImageLike | None = None,
    priors: Sequence[ImageLike] | None = None,
    reference_region: ImageLike | None = None,
    seed: int = 0,
) -> Result:
    """Fit a method to a sample of a volume, and return its lazy maps.

    Parameters
    ----------
    volume
        A `Volume`, or the paths, layers or arrays to make one from.
    method
        Such as ``KMeans(n_clusters=4)``, or a name from `methods` for its defaults.
    mask
        ``"auto"`` leaves out the air; ``"none"`` nothing; ``"head"`` keeps the
        foreground with its holes filled; ``"brain"`` what is inside the skull.
        Or an array, layer or file that is non-zero inside, or a Shapes layer.
        Fractional values, as in a probability map, are cut at half their height.
        Voxels that are not finite are always left out.
    mask_labels
        The labels of `mask` that are inside, such as ``[1, 4]``; or the names of
        segments, if it is a 3D Slicer ``.seg.nrrd``. By default all but 0.
    align
        Move the channels rigidly onto the first; see `align`. ``"auto"`` does so
        with ``mask="brain"``, or if `volume` comes from `align`. Otherwise, if the
        channels have different grids, it moves those with a confirmed motion of more
        than a voxel. ``"detect"`` does that on a shared grid too.
    scaling
        ``"channel"`` puts each channel on its own scale. ``"shared"`` uses one, so
        that distances are in input units.
    block
        Voxels per object along (z, y, x), such as ``(1, 2, 2)``.
    supervoxels
        Group the mask's voxels into about so many supervoxels, by SLIC, and cluster
        their mean values.
    bias_correction
        Estimate a smooth multiplicative field per channel, and divide it out.
    smoothing
        How strongly neighbours pull a voxel to their class; 1 (or True) is usual.
    slices, axis
        Fit on one slice or a ``range`` of them along `axis`. The whole volume is
        still labelled.
    strokes
        An array, layer or file of painted class numbers, 0 elsewhere. They train
        supervised LAMDA and start other methods; classes keep their numbers.
    priors
        For ``gmm``: a probability map for each class, as arrays, layers or files.
    reference_region
        Tissue that is alike in everyone, such as a muscle, on which `apply` will
        match other scans to this one. It does not change this result.
    seed
        The same seed gives the same labels, for any chunking, threads or workers.

    Notes
    -----
    If scalp or background take up the classes, give a `mask`. If classes follow one
    side of the image, turn on `bias_correction`; if they are speckled, `smoothing`.

    Examples
    --------
    >>> volume = mr.load("t1.nii.gz", "t2.nii.gz")
    >>> result = mr.cluster(volume, mr.KMeans(n_clusters=3), mask="brain.nii.gz")
    >>> result.classes[["name", "mL"]]
    >>> result.save("out")
    """
    return run_clustering(**locals())


def run_clustering(
    volume: VolumeLike,
    method: Method | str,
    *,
    mask: MaskLike = "auto",
    mask_labels: LabelsLike | None = None,
    slices: Slices = None,
    axis: int = 0,
    strokes: ImageLike | None = None,
    priors: Sequence[ImageLike] | None = None,
    reference_region: ImageLike | None = None,
    mask_cache: MaskCache | None = None,
    **arguments: Any,
) -> Result:
    """Implement `cluster`; `arguments` are the fields of `ClusterOptions`.

    `mask_cache` shares alignment and masking among runs on one volume and mask.
    """
    method, options = as_method(method), ClusterOptions.from_arguments(arguments)
    if options.align in ("auto", "detect") and getattr(volume, "motions", None):
        # The volume was aligned, so the model must align the scans it is applied to.
        options = replace(options, align=True)
    if priors is not None and not method.takes_priors:
        raise InputError(
            f"{method.title} takes no prior maps; the Gaussian mixture does."
        )
    priors = () if priors is None else tuple(priors)
    mask = "none" if mask is None else mask
    context = build_context(options, len(priors))
    pipeline = build_pipeline(method, options, mask, mask_labels, len(priors))
    volume = as_volume(volume)
    span = parse_slices(slices, axis, volume.shape)
    state = pipeline.run(
        volume,
        options.seed,
        mask_cache=mask_cache,
        mask=mask,
        priors=priors,
        reference_region=reference_region,
    )
    points = sample_points(state, context, span)
    if strokes is not None:
        drawing, notes = load_map(strokes, state.scan.volume, "painted labels")
        painted = sample_painted_points(state.scan, drawing, state.seed, context.block)
        points = replace(points, painted=painted)
        state.update_scan(*notes)
    try:
        fit, classes = fit_classes(method, points, state.seed)
    except TooFewValues as error:
        if (
            make_masking_stage(mask).name != "auto"
            or state.scan.mask.background is None
        ):
            raise
        raise TooFewValues(
            f"{str(error).rstrip('.')}; the background was left out, and the mask "
            "'none' keeps it."
        ) from None
    model = Model.from_pipeline_state(
        state, method=method, slices=span, context=context, fit=fit, fitted=classes
    )
    call = ClusterCall.from_options(
        options,
        method=method,
        mask=get_mask_argument(mask),
        mask_labels=parse_labels(mask_labels),
        align=get_align_argument(pipeline),
        block=None if options.block is None else context.block,
        supervoxels=options.supervoxels or None,
        bias_correction=options.bias_correction or None,
        smoothing=options.smoothing or None,
        slices=span and span[1:],
        axis=span and span[0],
        strokes=get_origin(strokes),
        reference_region=get_origin(reference_region),
        priors=tuple(map(Origin.from_source, priors)) or None,
    )
    return Result.from_prepared_scan(state, model, call)
