"""The fitted model: everything about a clustering that applies to another scan."""

from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Annotated, Any

import numpy as np
from annotated_types import Interval

from ..algorithms.method import Fit, Method
from ..core.image_roles import find_quantitative_channels
from ..core.limits import MAX_CLASSES
from ..core.records import Deferred, Floats, Record, make_deferred_validator
from ..preprocess.pipeline import Pipeline, PipelineState
from ..preprocess.scaling import Scaling
from ..preprocess.stages.bias_correction import BiasCorrection
from ..preprocess.stages.masking import Masking, MaskKind
from ..preprocess.stages.matching import (
    Reference,
    defer_fitted_reference,
    defer_reference_medians,
)
from .assign import Context
from .imported import ImportedRule
from .step import Class, ClassTable, Step

_NO_REFERENCE: Deferred[Reference | None] = Deferred.from_value(None)


class Model(Record, kind="model"):
    """A fitted clustering: the method's rule, and the steps that followed it.

    Attributes
    ----------
    method, seed
        What was run.
    channels
        The names of the channels, in the order that the rule expects.
    pipeline
        The stages that prepare a scan. They run again for each one.
    scaling
        The scale of the scan that was fitted.
    reference_medians
        That scan's median features inside the mask and overall. `apply` scales a
        new scan to match.
    reference
        Its levels outside a small mask or in a reference region, which then take
        the place of those medians. Only `apply` and saving need these two, so each
        is worked out when its ``value`` is first read.
    quantitative
        The channels that `apply` leaves as they are: by default, those named as
        quantitative maps when the model was fitted.
    slices
        The axis, first slice and stop that were fitted, if not the whole volume.
    context
        Blocks, smoothing and priors.
    fit
        The rule, with its convergence trace.
    fitted
        The rule's classes, row by row.
    steps
        Merges, names, focusing and edits, in order.
    names_tissues
        Whether `segment_tissues` made it, so that its classes are CSF, grey and white.
    voxels
        About how many were in the mask, which is what `Class.share` refers to.

    Examples
    --------
    >>> model = result.model
    >>> model.channels
    ('t1', 't2')
    >>> applied = mr.apply(model, ["t1.nii.gz", "t2.nii.gz"], mask="brain.nii.gz")
    """

    method: Method
    seed: Annotated[int, Interval(ge=0, lt=2**63)]
    channels: tuple[str, ...]
    pipeline: Pipeline
    scaling: Scaling
    reference_medians: Annotated[Deferred[np.ndarray], make_deferred_validator(Floats)]
    reference: Annotated[
        Deferred[Reference | None], make_deferred_validator(Reference | None)
    ] = _NO_REFERENCE
    quantitative: tuple[str, ...] = ()
    slices: tuple[int, int, int] | None = None
    context: Context = Context()
    fit: Fit
    fitted: tuple[Class, ...]
    steps: tuple[Step, ...] = ()
    names_tissues: bool = False
    voxels: Annotated[int, Interval(ge=0)] = 0

    def __post_init__(self) -> None:
        # Kernels do not check bounds, so a corrupt file must be rejected here.
        super().__post_init__()
        feature_count, class_count = len(self.scaling.used), len(self.fitted)
        labels, medians = [c.label for c in self.fitted], self.reference_medians
        reference = self.reference.value if self.reference.is_computed else None
        if (
            len(self.channels) != len(self.scaling.scale)
            or (medians.is_computed and medians.value.shape != (2, feature_count))
            or (reference and len(reference.zero) != len(self.channels))
            or self.fit.rule.centers.shape
            != (class_count, feature_count * prod(self.context.block))
            or self.context.priors not in (0, class_count)
            or self.pipeline.find_stage(Masking) is None
            or labels != sorted(set(labels))
            or not all(step.accepts_feature_count(feature_count) for step in self.steps)
            or any(
                len(c.center) != feature_count for table in self.tables for c in table
            )
        ):
            raise ValueError("its channels, centres and classes do not agree")
        if max(map(len, self.tables)) > MAX_CLASSES:
            raise ValueError(f"at most {MAX_CLASSES} classes are supported")

    @classmethod
    def from_pipeline_state(cls, state: PipelineState, **fields: Any) -> Model:
        """Create a model from `fields` and the pipeline `state` of the fitted scan."""
        return cls(
            seed=state.seed,
            channels=state.scan.volume.names,
            pipeline=state.pipeline,
            scaling=state.scan.scaling,
            voxels=len(state.mask_sample) * state.mask_sample.stride,
            reference_medians=defer_reference_medians(state),
            reference=defer_fitted_reference(state),
            quantitative=find_quantitative_channels(state.scan.volume.names),
            **fields,
        )

    @property
    def mask(self) -> MaskKind:
        """The kind of mask that it was fitted in."""
        masking = self.pipeline.find_stage(Masking)
        assert masking is not None
        return masking.name

    @property
    def bias_correction(self) -> bool:
        """Whether bias fields are estimated and divided out."""
        return self.pipeline.find_stage(BiasCorrection) is not None

    @property
    def has_imported_labels(self) -> bool:
        """Whether its labels come from a label map or strokes, and not `method`."""
        return isinstance(self.fit.rule, ImportedRule)

    @cached_property
    def tables(self) -> list[ClassTable]:
        """The class table before each step, and last the final one."""
        return list(
            accumulate(
                self.steps, lambda t, step: step.update_table(t), initial=self.fitted
            )
        )

    @property
    def classes(self) -> ClassTable:
        """The classes after all steps, by rising label."""
        return self.tables[-1]

    @cached_property
    def labels(self) -> np.ndarray:
        """The number of each class, in the smallest unsigned type that holds them."""
        labels = [c.label for c in self.classes]
        return np.array(labels, np.min_scalar_type(labels[-1]))
