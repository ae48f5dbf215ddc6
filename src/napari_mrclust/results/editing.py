"""Apply, undo and redo the edits of a result, and set its marks and thresholds."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, Literal
from uuid import uuid4

import numpy as np
from annotated_types import Interval

from ..core.errors import InputError
from ..core.grid import as_axis
from ..core.raster import Source
from ..core.records import Record, to_json
from ..core.sparse import SparseLabels
from ..edits.base import Edit, EditCall
from ..model.segmentation import Segmentation
from ..model.step import Step
from ..preprocess.scan import Scan
from .cache import ResultCache

if TYPE_CHECKING:
    from .result import Result

_MAX_THRESHOLD_COUNT = 8
"""Maximum number of typicality thresholds of `Result.subsegment`."""


class Mark(Record, kind="mark"):
    """A reviewer's verdict on one slice."""

    axis: Annotated[int, Interval(ge=0, le=2)]
    slice: Annotated[int, Interval(ge=0)]
    status: Literal["accepted", "flagged"]
    note: str = ""


def apply_edit(result: Result, edit: Edit | None) -> Result:
    """Return `result` with `edit` applied, or `result` itself if `edit` is None."""
    if edit is None:
        return result
    edited = append_step(result, edit.step, edit.drawing, edit.call)
    return replace(edited, notes=(*result.notes, *edit.notes))


def append_step(
    result: Result, step: Step, drawing: Source | None, call: EditCall | None
) -> Result:
    """Add `step` to the model, `drawing` to the scan and `call` to the history."""
    scan = result.segmentation.scan
    if step.drawing_name is not None and drawing is not None:
        scan = replace(scan, drawings={**scan.drawings, step.drawing_name: drawing})
    history = result.history if call is None else result.history.append_call(call)
    edited = _replace_steps(result, (*result.model.steps, step), scan, step)
    return replace(edited, history=history, undone=None)


def undo_step(result: Result) -> Result:
    """Remove the model's last step, and keep `result` for `redo_step`."""
    if not result.model.steps:
        raise InputError("There is no step to undo.")
    scan, last_step = result.segmentation.scan, result.model.steps[-1]
    drawings = {k: v for k, v in scan.drawings.items() if k != last_step.drawing_name}
    scan = replace(scan, drawings=drawings)
    previous = _replace_steps(result, result.model.steps[:-1], scan, last_step)
    return replace(previous, history=result.history.record_undo(), undone=result)


def redo_step(result: Result) -> Result:
    """Return `result.undone` with the marks and thresholds of `result`."""
    if result.undone is None:
        raise InputError("There is no step to redo.")
    if not result.undone.model.steps[-1].keeps_labels:
        result.map_provider.require_sources()
    return replace(result.undone, marks=result.marks, thresholds=result.thresholds)


def set_thresholds(result: Result, thresholds: Sequence[float]) -> Result:
    """Return `result` with the typicality `thresholds`, sorted in descending order."""
    values = sorted(np.ravel(thresholds).tolist(), reverse=True)
    if len(values) > _MAX_THRESHOLD_COUNT or not all(0 <= v <= 1 for v in values):
        raise InputError(
            f"thresholds must be at most {_MAX_THRESHOLD_COUNT} typicalities from 0 "
            f"to 1, got {values}."
        )
    return replace(result, thresholds=tuple(values))


def set_mark(
    result: Result, index: int, status: str | None, note: str, axis: int
) -> Result:
    """Replace the mark of slice `index` along `axis`; a `status` of None removes it."""
    axis = as_axis(axis)
    if not 0 <= index < (slice_count := result.volume.shape[axis]):
        raise InputError(
            f"There is no slice {index} along axis {axis}; index must be from 0 to "
            f"{slice_count - 1}."
        )
    marks = [m for m in result.marks if (m.axis, m.slice) != (axis, index)]
    if status is not None:
        marks.append(Mark(axis=axis, slice=index, status=status, note=note))  # type: ignore[arg-type]
    return replace(result, marks=tuple(marks))


def _replace_steps(
    result: Result, steps: tuple[Step, ...], scan: Scan, changed_step: Step
) -> Result:
    """Return `result` with `steps` and `scan`; `changed_step` was added or removed."""
    model = replace(result.model, steps=steps)
    if changed_step.keeps_labels:
        segmentation = replace(result.segmentation, scan=scan, model=model)
        return replace(result, segmentation=segmentation)
    result.map_provider.require_sources()
    drawing = scan.drawings.get(changed_step.drawing_name or "")
    return replace(
        result,
        segmentation=Segmentation(scan, model),
        cache=ResultCache(),
        labels_digest=_extend_digest(
            result.labels_digest, steps, changed_step, drawing
        ),
    )


def _extend_digest(
    digest: str, steps: Sequence[Step], changed_step: Step, drawing: Source | None
) -> str:
    """Hash `digest` with the step that was appended to or removed from `steps`."""
    hasher = sha256(f"{digest} {len(steps)} {to_json(changed_step)}".encode())
    if isinstance(drawing, SparseLabels):
        hasher.update(drawing.runs.tobytes())
    elif drawing is not None:  # hashing a dense drawing would take a pass over it
        hasher.update(uuid4().bytes)
    return hasher.hexdigest()[:32]
