"""The ordered stages that prepare a volume for fitting or labelling."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..core.errors import InputError
from ..core.records import Record
from ..core.volume import Volume
from ..engine.sampling import are_in_memory
from .masks import FULL_MASK
from .motions import Motions
from .sample import Sample, sample_mask, sample_volume
from .scaling import Scaling
from .scan import Estimate, Scan

ALIGN, MASK, PRIORS, SCALE, BIAS, SUPERVOXELS, MATCH = range(10, 80, 10)
"""The `Stage.order` of each job. Bias and supervoxels use the scan's own scale."""

MASK_NAMES = ("auto", "none", "head", "brain")
"""Values of the `mask` argument that name an automatic mask."""

_SURROUNDINGS_SAMPLE_SIZE = 10_000
"""Maximum number of voxels in `PipelineState.surroundings_sample`."""
_MAX_REGION_ML = 600
"""A mask of more mL is a whole organ, and its own intensity reference."""


class Stage(Record):
    """One preprocessing step.

    Its fields are its settings: they are saved with the model, and carry over to
    other scans. What `run` puts on the scan is saved with the result, and is
    estimated again for every scan.
    """

    order: ClassVar[int]
    """Stages run in ascending order; stages of equal order are alternatives."""

    @abstractmethod
    def run(self, state: PipelineState) -> None:
        """Store an estimate with `state.update_scan` or `state.add_estimate`."""


class Pipeline(Record, kind="pipeline"):
    """The stages that prepare each scan for a model."""

    stages: tuple[Stage, ...] = ()

    def with_stages(self, *stages: Stage | None) -> Pipeline:
        """Return a copy in which `stages` replace those of equal order."""
        by_order = {s.order: s for s in (*self.stages, *stages) if s is not None}
        return Pipeline(stages=tuple(by_order[n] for n in sorted(by_order)))

    def without_stage(self, kind: type[Stage]) -> Pipeline:
        """Return a copy without stages of type `kind`."""
        return Pipeline(stages=tuple(s for s in self.stages if not isinstance(s, kind)))

    def find_stage[Kind: Stage](self, kind: type[Kind]) -> Kind | None:
        """Return the first stage of type `kind`, or None."""
        return next((s for s in self.stages if isinstance(s, kind)), None)

    def run(
        self,
        volume: Volume,
        seed: int,
        *,
        mask_cache: MaskCache | None = None,
        **inputs: Any,
    ) -> PipelineState:
        """Run every stage on `volume`.

        Parameters
        ----------
        mask_cache
            Shares alignment and masking with other runs on the same volume and mask.
        **inputs
            The user's maps for this volume, by argument name, such as `mask`.
        """
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
            raise InputError(f"seed should be a whole number from 0 up, not {seed!r}.")
        cached = (mask_cache or MaskCache()).entries
        scan = Scan(volume, FULL_MASK, Scaling.make_identity(len(volume.names)))
        state = PipelineState(self, scan, int(seed), {"mask": None, **inputs})
        mask_stages = tuple(stage for stage in self.stages if stage.order <= MASK)
        if (mask_stages, seed) in cached:
            state.scan, state.notes = cached[mask_stages, seed]
        else:
            for stage in mask_stages:
                stage.run(state)
            if motions := state.scan.volume.motions:  # also those of `align`
                names = state.scan.volume.names
                state.add_estimate(
                    Motions(motions={name: motions[name] for name in names})
                )
            cached[mask_stages, seed] = state.scan, state.notes
        for stage in self.stages[len(mask_stages) :]:
            stage.run(state)
        return state


@dataclass(eq=False)
class MaskCache:
    """The outcome of alignment and masking, which take far longer than a fit.

    The key identifies neither the volume nor the `mask` argument: use a new cache
    when either changes.
    """

    entries: dict[tuple[tuple[Stage, ...], int], tuple[Scan, tuple[str, ...]]] = field(
        default_factory=dict
    )
    """The masked scan and its notes, by the stages that ran and their seed."""


@dataclass(eq=False)
class PipelineState:
    """A partly preprocessed scan, with the voxel samples that stages share.

    Attributes
    ----------
    inputs
        The user's maps for this scan, by argument name.
    notes
        The stages' messages for the user.
    """

    pipeline: Pipeline
    scan: Scan
    seed: int
    inputs: Mapping[str, Any]
    notes: tuple[str, ...] = ()

    @cached_property
    def volume_sample(self) -> Sample:
        """A sample of the whole volume, ignoring the mask."""
        return sample_volume(self.scan.volume, self.seed)

    @cached_property
    def mask_sample(self) -> Sample:
        """A sample of the voxels inside the mask."""
        scan = self.scan
        return sample_mask(
            scan.volume,
            scan.mask,
            self.seed,
            volume_sample=self._reusable_volume_sample,
        )

    @cached_property
    def surroundings_sample(self) -> Sample:
        """A subsample of the whole volume, for intensity matching.

        If `is_region`, the mask's values are its only extra array.
        """
        scan = self.scan
        extras = scan.mask.arrays[: self.is_region]
        return sample_volume(
            scan.volume,
            self.seed,
            _SURROUNDINGS_SAMPLE_SIZE,
            extras,
            self._reusable_volume_sample,
        )

    @property
    def is_region(self) -> bool:
        """Whether the mask is a region within a head or organ, not a whole one."""
        voxels = self.mask_sample
        mask_ml = len(voxels) * voxels.stride * self.scan.volume.grid.voxel_ml
        return self.scan.mask.is_user_defined and mask_ml <= _MAX_REGION_ML

    @property
    def _reusable_volume_sample(self) -> Sample | None:
        """`volume_sample`, or None if sampling from memory is faster."""
        scan = self.scan
        is_direct_faster = scan.mask.region is not None and "volume_sample" not in vars(
            self
        )
        is_direct_faster &= are_in_memory(
            [*scan.volume.channels.values(), *scan.mask.arrays]
        )
        return None if is_direct_faster else self.volume_sample

    def update_scan(self, *notes: str, **fields: Any) -> None:
        """Replace `fields` of the scan, and append `notes`."""
        self._set_scan(replace(self.scan, **fields), notes)

    def add_estimate(self, estimate: Estimate, *notes: str) -> None:
        """Attach `estimate`, which is saved with the result, and append `notes`."""
        self._set_scan(self.scan.with_estimate(estimate), notes)

    def _set_scan(self, scan: Scan, notes: tuple[str, ...]) -> None:
        """Replace the scan, and invalidate the samples that depend on a change."""
        if scan.volume is not self.scan.volume:
            vars(self).pop("volume_sample", None)
        if scan.volume is not self.scan.volume or scan.mask is not self.scan.mask:
            vars(self).pop("mask_sample", None)
            vars(self).pop("surroundings_sample", None)
        self.scan, self.notes = scan, self.notes + notes
