"""The first step of every model: a method's rule, over blocks and neighbours."""

from math import prod
from typing import Annotated

import numpy as np
from annotated_types import Interval

from ..algorithms.degrees import softmax
from ..algorithms.distances import argmin_over_classes, select_assigned
from ..algorithms.rule import Rule
from ..core.limits import MAX_BLOCK_VOXELS
from ..core.records import Record
from ..core.regions import Shape
from ..preprocess.blocks import group_into_blocks
from ..preprocess.sample import SINGLE_VOXEL
from ..preprocess.scan import Box, normalize_priors
from ..preprocess.stages.supervoxels import get_supervoxel_features
from .options import Smoothing
from .smoothing import smooth_energies
from .step import Assignment, Degree
from .streamed import can_stream, find_nearest_centers
from .tissue_rule import GREY, WHITE, TissueRule, find_anatomy, find_pale_voxels

_FORBIDDEN_ENERGY = np.float32(50)
"""An energy difference, in nats, that makes a class's membership effectively 0."""

Side = Annotated[int, Interval(ge=1)]


class Context(Record, kind="context"):
    """What besides its own values decides a voxel's class.

    Attributes
    ----------
    block
        Voxels per object along (z, y, x).
    smoothing
        The pull of the neighbours; 0 is none.
    sweeps
        How often neighbours are consulted; each time reaches one voxel further.
    priors
        How many of the scan's prior maps count: one for each class, or none.
    """

    block: tuple[Side, Side, Side] = SINGLE_VOXEL
    smoothing: Smoothing = 0.0
    sweeps: Annotated[int, Interval(ge=1, le=8)] = 2
    priors: Annotated[int, Interval(ge=0)] = 0

    def __post_init__(self) -> None:
        if prod(self.block) > MAX_BLOCK_VOXELS:
            raise ValueError(f"a block holds at most {MAX_BLOCK_VOXELS} voxels")

    @property
    def halo(self) -> int:
        """Voxels of context needed on each side of a region."""
        return self.sweeps if self.smoothing > 0 else 0


def _get_object_features(
    box: Box, block: Shape
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the features to classify and, for blocks or supervoxels, each voxel's
    column.
    """
    if (supervoxels := box.scan.supervoxels) is not None:
        return get_supervoxel_features(box.scan), box.gather_voxels(
            box.read_dense(supervoxels)
        )
    if block != SINGLE_VOXEL:
        return group_into_blocks(box.features, box.masker, block)
    return box.features, None


def assign_classes(
    rule: Rule, context: Context, box: Box, degree: Degree | None
) -> Assignment:
    """Classify the masked voxels of `box` by `rule`, with the priors and smoothing of
    `context`.
    """
    anatomy = find_anatomy(rule, box.scan)
    is_plain = not (context.smoothing or context.priors or anatomy)
    is_voxelwise = context.block == SINGLE_VOXEL and box.scan.supervoxels is None
    if (
        is_plain
        and is_voxelwise
        and not degree
        and rule.is_nearest_center
        and can_stream(box)
    ):
        return Assignment(find_nearest_centers(box, rule.centers))
    x, object_index = _get_object_features(box, context.block)

    def per_voxel(values: np.ndarray) -> np.ndarray:
        return values if object_index is None else values.take(object_index, axis=-1)

    if is_plain:
        if degree == "typicality":
            return Assignment(*map(per_voxel, rule.assign_with_typicality(x)))
        index = per_voxel(rule.assign(x))
        if degree == "membership":
            return Assignment(index, per_voxel(rule.compute_memberships(x)))
        if degree == "typicalities":
            return Assignment(index, per_voxel(rule.compute_typicalities(x)))
        return Assignment(index)

    pale = None
    if anatomy and isinstance(rule, TissueRule):
        atlas_priors = anatomy.priors(box.indices)
        energies = rule.compute_atlas_energies(
            box.features, atlas_priors, rule.prior_weight * anatomy.trust
        )
        pale = find_pale_voxels(atlas_priors)
    else:
        energies = per_voxel(rule.compute_energies(x))
    if context.priors:
        energies -= np.log(
            normalize_priors(
                [box.gather_voxels(box.read_dense(p)) for p in box.scan.priors]
            )
        )
    if context.smoothing:
        volume = box.scan.volume
        # The thickness of a lone slice says nothing of how near its voxels are.
        spacing = np.where(np.array(volume.shape) > 1, volume.spacing, np.inf).tolist()
        energies = smooth_energies(
            energies, box.masker, spacing, context.smoothing, context.sweeps
        )
    if pale is not None:
        energies[GREY, pale] = energies[[GREY, WHITE]].take(pale, axis=1).min(axis=0)
        energies[WHITE, pale] = energies[GREY, pale] + _FORBIDDEN_ENERGY
    index = argmin_over_classes(energies)
    if degree is None:
        return Assignment(index)
    if degree == "membership":
        return Assignment(index, softmax(energies))
    typicalities = per_voxel(rule.compute_typicalities(x))
    if pale is not None:
        typicalities[GREY, pale] = typicalities[[GREY, WHITE]][:, pale].max(axis=0)
    return Assignment(
        index,
        select_assigned(typicalities, index)
        if degree == "typicality"
        else typicalities,
    )
