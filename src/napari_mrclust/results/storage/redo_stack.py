"""Convert the chain of `Result.undone` to saved records, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ...core.raster import Source
from ...edits.base import EditCall
from ..editing import append_step
from ..map_providers import ComputedMaps
from .record import RedoEntry

if TYPE_CHECKING:
    from ..result import Result


def export_redo_stack(result: Result) -> tuple[list[RedoEntry], dict[str, Source]]:
    """Return the undone steps in redo order, and their drawings by name."""
    entries, drawings, state = [], {}, result.undone
    while state is not None:
        step, calls = state.model.steps[-1], state.history.edits
        call = calls[-1] if calls and isinstance(calls[-1], EditCall) else None
        state_drawings = state.segmentation.scan.drawings
        name = step.drawing_name if step.drawing_name in state_drawings else None
        if name is not None:
            drawings[name] = state_drawings[name]
        entries.append(RedoEntry(step=step, call=call, drawing=name))
        state = state.undone
    return entries, drawings


def restore_redo_stack(
    result: Result, entries: Sequence[RedoEntry], drawings: Mapping[str, Source]
) -> Result:
    """Return `result` with `entries` available to `redo`. No voxel is computed."""
    states = [result]
    for entry in entries:
        state = states[-1]
        if not entry.step.keeps_labels:  # saved maps are invalid after this step
            state = replace(state, map_provider=ComputedMaps())
        if entry.call is None:  # remove the UndoCall that recorded its removal
            history = replace(state.history, edits=state.history.edits[:-1])
            state = replace(state, history=history)
        drawing = drawings.get(entry.drawing or "")
        states.append(append_step(state, entry.step, drawing, entry.call))
    result = states.pop()
    for state in reversed(states):
        result = replace(state, undone=result)
    return result
