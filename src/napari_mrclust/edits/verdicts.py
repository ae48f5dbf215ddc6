"""Accept or reject a finding: a lesion, a connected component or an anomaly."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.raster import slice_source
from ..core.sparse import UNSET
from ..engine.tiles import compute_array
from ..model import maps
from ..model.model import Model
from ..model.segmentation import Segmentation
from ..model.step import Label
from .base import Call, Edit, EditCall, EditTarget, check_classes, get_lesion_labels
from .erase import make_removal_patch
from .voxels import (
    LabelPatch,
    Relabel,
    Voxel,
    get_voxel_region,
    make_patch_edit,
    parse_voxel,
    read_voxel_label,
)

FindingKind = Literal["lesions", "anomalies"] | tuple[Label, ...]
Status = Literal["accepted", "rejected"]

_TITLES = {"accepted": "Accept", "rejected": "Reject", None: "Clear the verdict on"}


class JudgeCall(EditCall, kind="call judge"):
    positional = ("voxel",)

    voxel: Voxel
    verdict: Status | None = None
    of: FindingKind
    note: str | None = None


class Verdict(Relabel, kind="verdict"):
    """A reviewer's verdict on the finding that holds a voxel, and what that changed.

    Attributes
    ----------
    label, ml
        Of a finding that was erased, so that it can still be listed.
    """

    voxel: Voxel
    of: FindingKind
    status: Status | None
    note: str = ""
    label: int = 0
    ml: float = 0.0


def judge_finding(
    result: EditTarget,
    voxel: Sequence[int],
    verdict: str | None,
    of: ArrayLike,
    note: str,
    last_call: Call | None,
) -> Edit | None:
    """Implement `Result.judge`; repeating `last_call` changes nothing."""
    segmentation, voxel = result.segmentation, parse_voxel(voxel, result.volume.shape)
    kind = parse_finding_kind(result.model, of)
    call = JudgeCall(voxel=voxel, verdict=verdict, of=kind, note=note or None)  # type: ignore[arg-type]
    if call == last_call:
        return None
    drawings, voxel_region = segmentation.scan.drawings, get_voxel_region(voxel)
    rejections = (
        (index, step)
        for index, step in get_latest_verdicts(segmentation, kind)
        if step.ml and drawings[step.name][voxel_region].item() != UNSET
    )
    label, ml, patches = 0, 0.0, []
    if rejection := next(rejections, None):
        index, step = rejection
        voxel = step.voxel
        if verdict == "rejected":  # only the note changes
            label, ml = step.label, step.ml
        else:
            patches = [_make_restoring_patch(segmentation, index, step)]
    elif kind != "anomalies":
        labels = get_finding_labels(result, kind)
        if (label := read_voxel_label(result, voxel)) not in labels:
            raise InputError(f"The voxel {voxel} is of class {label}: no finding.")
        if verdict == "rejected":
            patches = [make_removal_patch(result, voxel, labels)]
            ml = int((patches[0].new != UNSET).sum()) * result.volume.grid.voxel_ml
    title = f"{_TITLES[call.verdict]} the finding at {voxel}"
    fields = {"voxel": voxel, "of": kind, "status": call.verdict, "note": note}
    return make_patch_edit(
        result, patches, title, call, step_type=Verdict, label=label, ml=ml, **fields
    )


def parse_finding_kind(model: Model, of: ArrayLike) -> FindingKind:
    """Validate the `of` argument of `Result.findings` and `Result.judge`."""
    if not isinstance(of, str):
        return check_classes(model, of)
    if of not in ("lesions", "anomalies"):
        raise InputError(f"Findings are 'lesions', 'anomalies' or labels, not {of!r}.")
    return "lesions" if of == "lesions" else "anomalies"


def get_finding_labels(result: EditTarget, kind: FindingKind) -> tuple[int, ...]:
    """Return the labels whose components are findings; `kind` is not "anomalies"."""
    return kind if isinstance(kind, tuple) else tuple(get_lesion_labels(result))


def get_latest_verdicts(
    segmentation: Segmentation, kind: FindingKind
) -> list[tuple[int, Verdict]]:
    """Return the step index and the last verdict for each judged voxel, oldest first.

    A finding that was rejected repeatedly has the step that erased it, with the last
    note.
    """
    latest: dict[Voxel, tuple[int, Verdict]] = {}
    drawings = segmentation.scan.drawings
    for index, step in enumerate(segmentation.model.steps):
        if isinstance(step, Verdict) and step.of == kind and step.name in drawings:
            previous_index, previous = latest.pop(step.voxel, (index, step))
            if step.ml and step.keeps_labels:
                latest[step.voxel] = previous_index, replace(previous, note=step.note)
            else:
                latest[step.voxel] = index, step
    return list(latest.values())


def _make_restoring_patch(
    segmentation: Segmentation, index: int, step: Verdict
) -> LabelPatch:
    """Restore the labels that `step`, which is ``model.steps[index]``, overwrote."""
    scan, model = segmentation.scan, segmentation.model
    labels = maps.make_label_map(
        Segmentation(scan, replace(model, steps=model.steps[:index]))
    )
    old = compute_array(slice_source(labels, step.changed_region), "Labelling").astype(
        np.int32
    )
    was_changed = scan.drawings[step.name][step.changed_region] != UNSET
    return LabelPatch(step.changed_region, np.where(was_changed, old, UNSET))
