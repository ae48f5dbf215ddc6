"""Measure one result as a JSON-serializable row of the cohort table."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from ...brain.class_scheme import get_class_scheme
from ...core.volume import make_unique_names
from ...edits.base import EditCall
from ...metrics.fidelity import INDICES
from ...metrics.intensities import STATISTICS
from ...model.model import Model
from ...results.findings import count_verdicts
from ...results.history import ApplyCall, History
from ...results.result import Result

Row = dict[str, Any]

SCORES = (*INDICES, "ici", "icc", "typicality")
_MAX_BORDER_CLASS_COUNT = 12
"""Maximum number of classes for which each pair gets a border area column."""


def compute_row(result: Result, images: Mapping[str, Path]) -> Row:
    """Return the volumes, scores and measures of `result`, also within `images`."""
    fidelity, sicm, voxels = result.fidelity(), result.sicm(), result.get_tally().voxels
    per_slice = fidelity.get_columns()["voxels"]
    typicality = np.nansum(result.mean_typicality() * per_slice) / max(voxels.sum(), 1)
    classes = result.model.classes
    names = make_unique_names(["total", *(c.name for c in classes)])[1:]
    measures = [
        *_iter_lesion_measures(result),
        *_iter_anatomy_measures(result),
        *_iter_spatial_measures(result, names),
        *_iter_intensity_measures(result, names, images),
    ]
    return {
        "channels": list(result.volume.names),
        "labels": [c.label for c in classes],
        "names": names,
        "original_names": get_original_names(
            result.model, result.history, [c.label for c in classes]
        ),
        "colors": [c.color for c in classes],
        "mL": (voxels * result.volume.grid.voxel_ml).tolist(),
        "voxels": int(voxels.sum()),
        **{name: getattr(fidelity, name) for name in INDICES},
        "ici": sicm.ici,
        "icc": sicm.icc,
        "typicality": float(typicality),
        "concerns": list(result.quality.concerns),
        "brain": get_class_scheme(result.model).is_brain,
        "region": result.model.mask == "given" and bool(result.model.reference.value),
        "measures": {name: float(value) for name, value in measures},
    }


def get_original_names(
    model: Model, history: History, labels: Sequence[int]
) -> list[str | None]:
    """Return each label's name before the user's edits; None if an edit added it."""
    edit_count = sum(isinstance(edit, EditCall) for edit in history.edits)
    table = model.tables[max(len(model.steps) - edit_count, 0)]
    unique_names = make_unique_names(["total", *(c.name for c in table)])[1:]
    names = dict(zip((c.label for c in table), unique_names, strict=True))
    return [names.get(label) for label in labels]


def rename_classes(row: Row, names: Sequence[str]) -> Row:
    """Return `row` with its classes, and their measures, under these `names`."""
    new_names = dict(zip(row["names"], names, strict=True))
    if list(names) == row["names"]:
        return row
    name_pattern = "|".join(map(re.escape, sorted(new_names, key=len, reverse=True)))
    statistic_pattern = "|".join([*STATISTICS, "matched mean"])
    suffix_pattern = (
        rf"parts$|largest part \(mL\)$|border with |(?:{statistic_pattern}) "
    )
    pattern = re.compile(
        rf"^(?:{name_pattern})(?= (?:{suffix_pattern}))"
        rf"|(?<= border with )(?:{name_pattern})(?= mm2$)"
    )
    measures = {
        pattern.sub(lambda match: new_names[match[0]], key): value
        for key, value in row.get("measures", {}).items()
    }
    return row | {"names": list(names), "measures": measures}


def _iter_lesion_measures(result: Result) -> Iterator[tuple[str, float]]:
    if result.has_lesions:
        yield from result.lesion_summary().items()
    if any((counts := count_verdicts(result)).values()):
        yield from ((f"findings {verdict}", n) for verdict, n in counts.items())


def _iter_anatomy_measures(result: Result) -> Iterator[tuple[str, float]]:
    yield from result.quality.scores.items()
    if result.has_structures:
        structures = result.get_structure_columns()
        for name, side, ml in zip(
            structures["name"], structures["side"], structures["mL"], strict=True
        ):
            yield " ".join(filter(None, (name, side, "mL"))), ml


def _iter_spatial_measures(
    result: Result, class_names: list[str]
) -> Iterator[tuple[str, float]]:
    heterogeneity = result.heterogeneity()
    yield "entropy", heterogeneity.entropy
    yield "ITH score", heterogeneity.ith_score
    for name, component_count, largest_voxel_count in zip(
        class_names, heterogeneity.parts, heterogeneity.largest, strict=True
    ):
        yield f"{name} parts", component_count
        yield f"{name} largest part (mL)", largest_voxel_count * heterogeneity.voxel_ml
    if len(class_names) <= _MAX_BORDER_CLASS_COUNT:
        for i, j in combinations(range(len(class_names)), 2):
            yield (
                f"{class_names[i]} border with {class_names[j]} mm2",
                heterogeneity.areas[i, j],
            )


def _iter_intensity_measures(
    result: Result, class_names: list[str], images: Mapping[str, Path]
) -> Iterator[tuple[str, float]]:
    measured, workflow_call = result.measure_intensities(images), result.history.verb
    scan_scaling, model_scaling = result.segmentation.scan.scaling, result.model.scaling
    is_matched = isinstance(workflow_call, ApplyCall) and workflow_call.adapt
    # Use names that do not depend on file names, so that subjects share columns.
    channels = get_class_scheme(result.model).channel_names
    titles = make_unique_names([*channels, *list(measured)[len(channels) :]])
    for channel_index, (image, table) in enumerate(
        zip(titles, measured.values(), strict=True)
    ):
        for name, values in zip(class_names, table, strict=True):
            statistics = dict(zip(STATISTICS, values, strict=True))
            yield from ((f"{name} {key} {image}", v) for key, v in statistics.items())
            # Scanner units are not comparable between subjects, but the model's units
            # are.
            if is_matched and channel_index in scan_scaling.used:
                feature = (
                    statistics["mean"] - scan_scaling.offset[channel_index]
                ) / scan_scaling.scale[channel_index]
                matched = (
                    model_scaling.offset[channel_index]
                    + feature * model_scaling.scale[channel_index]
                )
                yield f"{name} matched mean {image}", matched
