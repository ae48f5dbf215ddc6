"""Mark lesions by thresholding their evidence, and change the threshold later."""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from ..core.errors import InputError
from ..core.raster import as_raster, slice_source
from ..core.regions import find_bounding_box
from ..core.sparse import UNSET, SparseLabels
from ..engine.tiles import compute_array
from ..model import maps
from ..model.lesion_evidence import LESION_DRAWING, make_evidence_map, threshold_lesions
from ..model.options import DEFAULT_SENSITIVITY, Fraction, check_sensitivity
from ..model.segmentation import Segmentation
from ..model.step import ClassTable, Step
from ..preprocess.scan import Box, Scan
from .base import (
    Edit,
    EditCall,
    EditTarget,
    Overlay,
    get_lesion_labels,
    make_drawing_name,
)
from .label_map import Paint
from .verdicts import Verdict
from .voxels import Relabel

Bounds = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]

_ACTIVE_EXCLUSION = "excluded lesion voxels"
_HELD_MARGIN_VOXELS = 4
"""How far beyond a box of `MarkLesions.held` its sensitivity applies."""


class SensitivityCall(EditCall, kind="call with_sensitivity"):
    positional = ("sensitivity",)

    sensitivity: float


class MarkLesions(Overlay, kind="mark lesions"):
    """Assign lesion labels where the evidence is at least 1 - `sensitivity`.

    Attributes
    ----------
    held
        Bounding boxes of rejected lesions, each with the sensitivity that applies in
        it. Results saved before format version 3 use these instead of an `exclusion`.
    """

    sensitivity: Fraction = DEFAULT_SENSITIVITY
    held: tuple[tuple[Bounds, Fraction], ...] = ()

    @property
    def drawing_name(self) -> str | None:
        return LESION_DRAWING

    def describe(self) -> str:
        return "Mark candidate abnormal regions"

    def compute_labels(self, box: Box) -> np.ndarray:
        drawing = box.read_drawing(LESION_DRAWING)
        labels = threshold_lesions(drawing, self.sensitivity)
        labels[box.read_drawing(_ACTIVE_EXCLUSION) > 0] = 0
        marked_indices = np.flatnonzero(labels)
        for bounds, sensitivity in self.held:
            limits, coordinates = np.array(bounds), box.indices[:, marked_indices]
            is_near = (coordinates >= limits[:, :1] - _HELD_MARGIN_VOXELS) & (
                coordinates < limits[:, 1:] + _HELD_MARGIN_VOXELS
            )
            held_indices = marked_indices[is_near.all(axis=0)]
            labels[held_indices] &= threshold_lesions(
                drawing[held_indices], sensitivity
            )
        return labels

    def resolve(self, steps: Sequence[Step], drawing_names: Container[str]) -> Step:
        """Take the sensitivity that `steps` end with."""
        final = get_sensitivity(steps) or 0.0
        verdicts = {
            step.voxel: (step, get_sensitivity(steps[:index]) or 0.0)
            for index, step in enumerate(steps)
            if isinstance(step, Verdict) and not step.keeps_labels
            if step.name in drawing_names and _get_exclusion_name(steps) is None
        }
        held = tuple(
            (step.bounds, sensitivity)
            for step, sensitivity in verdicts.values()
            if step.ml and sensitivity < final
        )
        return replace(self, sensitivity=final, held=held)

    def update_scan(
        self, scan: Scan, group: Sequence[Step], steps: Sequence[Step]
    ) -> Scan:
        """Attach the last `Sensitivity.exclusion`, less the lesions restored since."""
        exclusion = scan.drawings.get(_get_exclusion_name(steps) or "")
        if not isinstance(exclusion, SparseLabels):
            return scan
        verdict_voxels = {
            number: step.voxel
            for number, step in enumerate(steps, 1)
            if isinstance(step, Verdict) and not step.keeps_labels
        }
        last_numbers = {voxel: number for number, voxel in verdict_voxels.items()}
        superseded_numbers = list(verdict_voxels.keys() - last_numbers.values())
        runs = exclusion.runs[~np.isin(exclusion.runs[:, 4], superseded_numbers)]
        active = {_ACTIVE_EXCLUSION: replace(exclusion, runs=runs)}
        return replace(scan, drawings={**scan.drawings, **active})


class Sensitivity(Step, kind="sensitivity"):
    """Change the sensitivity of the earlier `MarkLesions`; later edits still override
    it.

    Attributes
    ----------
    exclusion
        The name of a `SparseLabels` drawing of the voxels that stay unmarked because
        they extend a removed lesion. Each holds the number, from 1, of the step that
        removed the lesion.
    """

    value: Fraction
    exclusion: str | None = None

    @property
    def drawing_name(self) -> str | None:
        return self.exclusion

    def describe(self) -> str:
        return f"Set the sensitivity to {self.value:g}"

    def update_table(self, before: ClassTable) -> ClassTable:
        return before


def set_sensitivity(result: EditTarget, sensitivity: float) -> Edit:
    """Implement `Result.with_sensitivity`."""
    value, model = check_sensitivity(sensitivity), result.model
    if get_sensitivity(model.steps) is None:
        raise InputError(
            "This result has no evidence of lesions; make one with "
            "segment_tissues(pathology=True)."
        )
    if any(isinstance(step, Paint) and step.erases for step in model.steps):
        raise InputError(
            "All labels were replaced by edited ones, so the sensitivity would "
            "change nothing; undo that step first."
        )
    exclusion = find_exclusion(result.segmentation, get_lesion_labels(result), value)
    name = None if exclusion is None else make_drawing_name(model, "exclusion")
    step = Sensitivity(value=value, exclusion=name)
    return Edit(step, SensitivityCall(sensitivity=value), exclusion)


def get_sensitivity(steps: Sequence[Step]) -> float | None:
    """Return the sensitivity that `steps` end with; None if they mark no lesions."""
    for step in reversed(steps):
        if isinstance(step, Sensitivity):
            return step.value
        if isinstance(step, MarkLesions):
            return step.sensitivity
    return None


def _get_exclusion_name(steps: Sequence[Step]) -> str | None:
    return next((s.exclusion for s in steps[::-1] if isinstance(s, Sensitivity)), None)


def find_exclusion(
    segmentation: Segmentation, lesion_labels: Sequence[int], sensitivity: float
) -> SparseLabels | None:
    """Compute `Sensitivity.exclusion`; None if `segmentation` has no hand edits.

    A watershed of the evidence assigns each voxel that `sensitivity` marks either to
    a removed lesion or to a remaining one. Connected components that contain no
    removed voxel are unaffected.
    """
    from skimage.segmentation import watershed

    scan, steps = segmentation.scan, segmentation.model.steps
    edits = [
        (number, step)
        for number, step in enumerate(steps, 1)
        if isinstance(step, Relabel) and step.name in scan.drawings
    ]
    if not edits or LESION_DRAWING not in scan.drawings:
        return None
    drawing = compute_array(
        as_raster(scan.drawings[LESION_DRAWING]), "Reading lesion evidence"
    )
    candidates = threshold_lesions(drawing, sensitivity) > 0
    markers = np.zeros(drawing.shape, np.int32)
    for number, step in edits:
        was_marked = (
            threshold_lesions(
                drawing[step.changed_region], get_sensitivity(steps[:number]) or 0
            )
            > 0
        )
        markers[step.changed_region][
            was_marked & (scan.drawings[step.name][step.changed_region] != UNSET)
        ] = number
    if not markers[candidates].any():
        return SparseLabels.from_overlays(drawing.shape, [])

    remaining_marker = len(steps) + 1
    # An accepted lesion counts even if the current sensitivity does not mark it.
    verdicts = {s.voxel: s.status for _, s in edits if isinstance(s, Verdict)}
    for voxel, status in verdicts.items():
        if status == "accepted" and not markers[voxel]:
            markers[voxel] = remaining_marker
    region = find_bounding_box(candidates)
    labels = compute_array(
        slice_source(maps.make_label_map(segmentation), region), "Labelling"
    )
    markers = np.where(
        np.isin(labels, lesion_labels), remaining_marker, markers[region]
    )
    elevation = -compute_array(
        make_evidence_map(drawing[region]), "Reading lesion evidence"
    )
    basins = watershed(elevation, markers, connectivity=3, mask=candidates[region])
    indices = np.flatnonzero((basins > 0) & (basins != remaining_marker))
    return SparseLabels.from_region_indices(
        drawing.shape, region, indices, basins.take(indices)
    )
