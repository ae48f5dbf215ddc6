"""Translate a workflow's arguments into a pipeline, a context and points to fit."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from ..algorithms.method import Method
from ..algorithms.points import Points
from ..brain.extraction import BrainExtraction
from ..core.aliases import LabelsLike, MaskLike
from ..core.errors import InputError
from ..core.grid import as_axis
from ..core.limits import MAX_SUPERVOXELS
from ..core.regions import Shape, get_full_region
from ..io.label_maps import parse_labels
from ..model.assign import Context
from ..model.model import Model
from ..model.options import Align, ClusterOptions
from ..preprocess.pipeline import MASK_NAMES, Pipeline, PipelineState
from ..preprocess.sample import SINGLE_VOXEL, sample_mask
from ..preprocess.stages.alignment import Alignment, MotionDetection
from ..preprocess.stages.bias_correction import BiasCorrection
from ..preprocess.stages.masking import Masking, MaskKind
from ..preprocess.stages.normalization import Normalization
from ..preprocess.stages.priors import UserPriors
from ..preprocess.stages.supervoxels import Slic, get_supervoxel_points

Slices = int | range | slice | tuple[int, int] | None
SliceRange = tuple[int, int, int]
"""The axis, first slice and stop of the slices to fit."""


def build_pipeline(
    method: Method,
    options: ClusterOptions,
    mask: MaskLike,
    mask_labels: LabelsLike | None = None,
    prior_count: int = 0,
) -> Pipeline:
    """Return the preprocessing stages of `cluster` and of a pooled fit."""
    class_count = getattr(method, "n_clusters", 3)
    pipeline = Pipeline().with_stages(
        make_alignment_stage(options.align, make_masking_stage(mask).name == "brain"),
        make_masking_stage(mask, mask_labels),
        UserPriors(count=prior_count) if prior_count else None,
        Normalization(mode=options.scaling),
        BiasCorrection(n_classes=class_count) if options.bias_correction else None,
    )
    return with_supervoxels(pipeline, options.supervoxels, build_context(options))


def build_context(options: ClusterOptions, prior_count: int = 0) -> Context:
    """Return the blocks, smoothing and priors that `options` specify."""
    if options.block is not None and len(options.block) not in (2, 3):
        raise InputError(
            "block should be voxels along (z, y, x), such as (1, 2, 2), "
            f"not {options.block!r}."
        )
    block: Any = SINGLE_VOXEL if options.block is None else (1, *options.block)[-3:]
    return Context(block=block, smoothing=options.smoothing, priors=prior_count)


def make_alignment_stage(
    align: Align, is_brain: bool
) -> Alignment | MotionDetection | None:
    """Return the stage for the `align` argument. A brain always gets one, since it also
    excludes the voxels that a channel does not cover.
    """
    if align not in (True, False, "auto", "detect"):
        raise InputError(
            f"align should be True, False, 'auto' or 'detect', not {align!r}."
        )
    if isinstance(align, str) and not is_brain:
        return MotionDetection(on_shared_grid=align == "detect")
    return Alignment(move=bool(align)) if align or is_brain else None


def add_batch_alignment(
    recipe: Method | Model | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a batch's `options` with ``align="auto"`` resolved to ``"detect"``.

    Tissue segmentation (`recipe` None), and a model that always or never aligns,
    keep their own default.
    """
    detects_motion = isinstance(recipe, Method) or (
        recipe is not None and recipe.pipeline.find_stage(MotionDetection) is not None
    )
    if detects_motion and options.get("align", "auto") == "auto":
        return {**options, "align": "detect"}
    return dict(options)


def with_supervoxels(
    pipeline: Pipeline, count: int | None, context: Context
) -> Pipeline:
    """Return `pipeline` with `count` supervoxels; None keeps its setting, and 0 removes
    it.
    """
    if count is None:
        return pipeline
    if not isinstance(count, int | np.integer) or not (
        count == 0 or 2 <= count <= MAX_SUPERVOXELS
    ):
        raise InputError(
            f"supervoxels should be a whole number from 2 to {MAX_SUPERVOXELS}, "
            f"not {count!r}."
        )
    if count and context.block != SINGLE_VOXEL:
        raise InputError("The objects can be blocks or supervoxels, but not both.")
    return (
        pipeline.with_stages(Slic(count=int(count)))
        if count
        else pipeline.without_stage(Slic)
    )


def make_masking_stage(
    mask: MaskLike, mask_labels: LabelsLike | None = None
) -> Masking:
    """Return the stage for the arguments `mask` and `mask_labels`."""
    mask = "none" if mask is None else mask
    if not (isinstance(mask, str) and mask in MASK_NAMES):
        return Masking(name="given", labels=parse_labels(mask_labels))
    if mask_labels is not None:
        raise InputError(
            "mask_labels chooses among the labels of a mask file, layer or array, "
            f"but the mask is '{mask}'."
        )
    return BrainExtraction() if mask == "brain" else Masking(name=cast(MaskKind, mask))


def sample_points(
    state: PipelineState, context: Context, span: SliceRange | None = None
) -> Points:
    """Sample the voxels, blocks or supervoxels to fit, within `span` if it is given."""
    scan, voxels, block = state.scan, state.mask_sample, context.block
    supervoxel_maps = () if scan.supervoxels is None else (scan.supervoxels,)
    if block != SINGLE_VOXEL or context.priors or span:
        region = list(get_full_region(scan.volume.shape))
        if span is not None:
            axis, start, stop = span
            region[axis] = slice(start // block[axis] * block[axis], stop)
        voxels = sample_mask(
            scan.volume,
            scan.mask,
            state.seed,
            block=block,
            region=tuple(region),
            extras=scan.priors[: context.priors] + supervoxel_maps,
        )
        if not len(voxels):
            raise InputError("The slices to fit hold no voxel inside the mask.")
    if supervoxel_maps:
        selected_voxels = None if voxels is state.mask_sample else voxels
        return get_supervoxel_points(scan, selected_voxels, context.priors)
    return scan.to_points(voxels, prior_count=context.priors)


def parse_slices(slices: Slices, axis: int, shape: Shape) -> SliceRange | None:
    """Validate the `slices` and `axis` of `cluster` against `shape`."""
    if slices is None:
        return None
    axis = as_axis(axis)
    if isinstance(slices, int | np.integer):
        slices = range(slices, slices + 1)
    elif isinstance(slices, slice):
        slices = range(shape[axis])[slices]
    elif not isinstance(slices, range):
        if np.shape(slices) != (2,) or np.asarray(slices).dtype.kind not in "iu":
            raise InputError(
                f"slices should be a number, a range or (start, stop), not {slices!r}."
            )
        slices = range(*slices)
    if slices.step != 1 or not 0 <= slices.start < slices.stop <= shape[axis]:
        raise InputError(
            f"The slices to fit should be neighbours within 0 to {shape[axis] - 1}, "
            f"not {slices.start} to {slices.stop - 1}."
        )
    return axis, slices.start, slices.stop
