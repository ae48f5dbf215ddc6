"""Write the tables of a saved result, and read back the scores that were cached."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.errors import InputError
from ...io.tables import write_csv
from ...metrics.fidelity import INDICES
from ...metrics.intensities import STATISTICS
from ...metrics.scores import get_sicm_key
from ...metrics.sicm import DEFAULT_SICM_THRESHOLD, SICM
from ...metrics.slice_sums import Tally
from ...model.segmentation import Segmentation
from ..cache import IntensityTables, ResultCache
from ..export.documents import write_color_table
from ..measurements import get_largest_components
from ..scoring import get_typicality_sums

if TYPE_CHECKING:
    from ..result import Result

SCORES_FILENAME = "scores.npz"
TABLE_FILENAMES = (
    "classes.csv",
    "slices.csv",
    "measures.csv",
    "components.csv",
    "heterogeneity.csv",
    "metrics.json",
    SCORES_FILENAME,
)
COLOR_TABLE_FILENAMES = ("labels.txt", "labels.ctbl")
STRUCTURES_FILENAME = "structures.csv"
LESIONS_FILENAME = "lesions.csv"


def write_tables(result: Result, intensities: IntensityTables, directory: Path) -> None:
    """Write all CSV tables, colour tables, metrics and cached scores to `directory`."""
    slice_columns = result.get_slice_columns()  # first: computes all scores in one pass
    sicm, tally = result.sicm(), result.get_tally()
    components = get_largest_components(result)
    names = {c.label: c.name for c in result.model.classes}
    tables = {
        "slices.csv": {"slice": range(result.volume.shape[0]), **slice_columns},
        "classes.csv": {**result.get_class_columns(), "ici": sicm.intimacy},
        "measures.csv": result.get_measure_columns(intensities),
        "components.csv": {
            "label": components.label,
            "name": [names[label] for label in components.label],
            **components.get_columns(),
        },
        "heterogeneity.csv": result.heterogeneity().get_columns(),
    }
    if result.has_structures:
        tables[STRUCTURES_FILENAME] = result.get_structure_columns()
    if result.has_lesions:
        tables[LESIONS_FILENAME] = result.get_lesion_columns()
    for filename, columns in tables.items():
        write_csv(directory / filename, columns)
    metrics = json.dumps(_collect_metrics(result), indent=1)
    (directory / "metrics.json").write_text(metrics + "\n")
    for filename in COLOR_TABLE_FILENAMES:
        write_color_table(directory / filename, result.model.classes)
    np.savez(
        directory / SCORES_FILENAME,
        counts=tally.counts,
        errors=tally.errors,
        sums=tally.sums,
        peak=tally.peak,
        non_finite=tally.non_finite,
        close=sicm.close,
        typicality=get_typicality_sums(result),
        images=list(intensities),
        intensities=list(intensities.values()),
    )


def read_cache(path: Path, segmentation: Segmentation) -> ResultCache:
    """Read the scores file at `path`, and check its shapes against `segmentation`."""
    model, slice_count = segmentation.model, sum(segmentation.shape)
    class_count, channel_count = len(model.classes), len(model.channels)
    shapes = {
        "counts": (slice_count, class_count),
        "errors": (slice_count, 3),
        "sums": (class_count, np.prod(model.context.block), channel_count + 1),
        "peak": (),
        "non_finite": (),
        "close": (slice_count, class_count),
        "typicality": (slice_count,),
    }
    try:
        with np.load(path) as archive:
            arrays = {name: archive[name] for name in shapes}
            peak, non_finite = float(arrays["peak"]), int(arrays["non_finite"])
            image_names = [str(name) for name in archive.get("images", ())]
            if image_names:  # format 1 has none
                arrays["intensities"] = archive["intensities"]
                shapes["intensities"] = (len(image_names), class_count, len(STATISTICS))
    except Exception as error:  # zipfile and numpy raise many unrelated types
        raise InputError(f"'{path}' cannot be read: {error}") from error
    if 0 < len(image_names) < channel_count or any(
        arrays[name].shape != shape or arrays[name].dtype.kind not in "iuf"
        for name, shape in shapes.items()
    ):
        raise InputError(f"'{path}' belongs to another result.")
    sums = arrays["counts"], arrays["errors"], arrays["sums"]
    tally = Tally(segmentation.shape, *sums, peak, non_finite)
    sicm = SICM(DEFAULT_SICM_THRESHOLD, model.labels, arrays["close"], tally)
    cache = ResultCache(tally, arrays["typicality"], {get_sicm_key(segmentation): sicm})
    if image_names:
        tables = arrays["intensities"]
        cache.channel_intensities = tables[:channel_count]
        cache.saved_intensities = dict(
            zip(image_names[channel_count:], tables[channel_count:], strict=True)
        )
    return cache


def _collect_metrics(result: Result) -> dict[str, Any]:
    """Return the contents of ``metrics.json``."""
    tally, quality = result.get_tally(), result.quality
    sicm_names = ("ici", "icc", "weighted_ici", "threshold")
    metrics = {
        "method": result.history.verb.function
        if result.model.has_imported_labels
        else result.model.method.kind,
        "classes": len(result.model.classes),
        "voxels": int(tally.voxels.sum()),
        "non_finite_voxels": tally.non_finite,
        "fidelity": _get_finite_values(result.fidelity(), (*INDICES, "peak")),
        "sicm": _get_finite_values(result.sicm(), sicm_names),
        "heterogeneity": _get_finite_values(
            result.heterogeneity(), ("entropy", "ith_score")
        ),
        "quality": {**quality.scores, "doubtful": quality.doubtful},
    }
    if result.has_lesions:
        sensitivity = result.sensitivity
        metrics["lesions"] = {**result.lesion_summary(), "sensitivity": sensitivity}
    return {**metrics, "notes": list(result.notes)}


def _get_finite_values(scores: object, names: Sequence[str]) -> dict[str, float | None]:
    """Return the attributes `names` of `scores`, with None for NaN and infinity."""
    values = {name: getattr(scores, name) for name in names}
    return {name: v if np.isfinite(v) else None for name, v in values.items()}
