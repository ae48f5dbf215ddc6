"""Convert the JSON of each format version to that of the next.

The functions operate on dicts, because the records of version 1 no longer exist.
"""

import json
from hashlib import sha256
from typing import Any

Json = dict[str, Any]

_UNEDITED_MASK = "unedited mask"
_ARRAY_ORIGIN = {"kind": "origin", "type": "array"}


def migrate_model_from_1(old: Json) -> Json:
    """Convert the mask and bias options to stages, and the prior names to a count."""
    model, priors = dict(old), len(old["context"]["priors"])
    mask = model.pop("mask")
    kind = "brain extraction" if mask == "brain" else "masking"
    stages: list[Json] = [{"kind": kind, "name": mask}]
    if priors:
        stages.append({"kind": "given priors", "count": priors})
    stages.append({"kind": "scale", "mode": old["scaling"]["mode"]})
    if model.pop("bias_correction"):
        n_classes = old["method"].get("n_clusters", 3)
        stages.append({"kind": "bias correction", "n_classes": n_classes})
    model["pipeline"] = {"kind": "pipeline", "stages": stages}
    model["context"] = {**old["context"], "priors": priors}
    model["reference_medians"] = model.pop("anchors")
    model["names_tissues"] = old["fit"]["rule"]["kind"] == "tissues"
    return model


def migrate_result_from_1(old: Json, model: Json) -> Json:
    """Convert the call and origins to a history, using the format 1 `model`."""
    result, priors = dict(old), model["context"]["priors"]
    call, origins = result.pop("call"), result.pop("origins")
    undo_count = call.get("undone", 0)
    first_edit = call.get("steps", 0) - undo_count
    edits = [{"kind": "call undo"}] * undo_count + [
        _convert_step_to_call(step, f"step {number}", origins)
        for number, step in enumerate(model["steps"][first_edit:], first_edit + 1)
    ]
    workflow = _convert_workflow_call(call, origins, model)
    result["history"] = {"kind": "history", "verb": workflow, "edits": edits}
    result["priors"] = [f"drawings/{name}" for name in priors]
    result["drawings"] = [
        n for n in old["drawings"] if n not in (*priors, _UNEDITED_MASK)
    ]
    if _UNEDITED_MASK in old["drawings"]:
        result["mask_file"] = f"drawings/{_UNEDITED_MASK}"
    return result


def migrate_result_from_2(old: Json) -> Json:
    """List the files in subdirectories, add a `directory_id` and drop the `stamp`."""
    result = {name: value for name, value in old.items() if name != "stamp"}
    images = [f"drawings/{name}" for name in old["drawings"]]
    images += filter(None, [*old.get("priors", ()), old.get("mask_file")])
    result["files"] = [n for n in old["files"] if n not in ("drawings", "priors")]
    result["files"] += [name + old["suffix"] for name in images]
    result["directory_id"] = sha256(json.dumps(old).encode()).hexdigest()[:32]
    return result


def _convert_workflow_call(call: Json, origins: Json, model: Json) -> Json:
    """Return the record of the workflow call that created a format 1 result."""
    function, context = call.get("function", "cluster"), model["context"]
    record = {"kind": f"call {function}", "mask": origins.get("mask")}
    if function == "segment_tissues":
        options = {name: call[name] for name in ("pathology", "contrasts")}
        return {**record, **options, "seed": model["seed"]}
    record["mask"] = record["mask"] or call.get("mask", model["mask"])
    record["priors"] = [origins[name] for name in context["priors"]] or None
    if function == "apply":
        path = {**_ARRAY_ORIGIN, "type": "file", "name": call["model"]}
        return {
            **record,
            "model": path if call["model"] else _ARRAY_ORIGIN,
            "adapt": call["adapt"],
        }
    axis, *slices = model["slices"] or [None]
    return {
        **record,
        "method": model["method"],
        "scaling": model["scaling"]["mode"],
        "block": None if context["block"] == [1, 1, 1] else context["block"],
        "bias_correction": model["bias_correction"] or None,
        "smoothing": context["smoothing"] or None,
        "slices": slices or None,
        "axis": axis,
        "strokes": origins.get("strokes"),
        "seed": model["seed"],
    }


def _convert_step_to_call(step: Json, prefix: str, origins: Json) -> Json:
    """Return the record of the edit call that added `step` to a format 1 model."""
    if step["kind"] == "rename":
        return {**step, "kind": "call rename"}
    if step["kind"] == "merge":
        return {**step, "kind": "call merge", "into": step["into"][0]}
    if step["kind"] == "paint":
        return {
            "kind": "call with_labels",
            "labels": origins.get(step["name"], _ARRAY_ORIGIN),
        }
    return {
        "kind": "call focus",
        "labels": step["labels"],
        "method": step["method"],
        **{role: origins.get(f"{prefix} {role}") for role in ("region", "strokes")},
    }
