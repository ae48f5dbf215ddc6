"""Render a batch's ``index.html``: volume plots and each subject's thumbnails."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ...core.display import get_class_color
from ...core.errors import InputError
from ...metrics.validity import INDICES
from ...model.model import Model
from ...results.report.slice_images import SliceRenderer
from ...results.report.templates import render_template
from ...results.result import Result
from ...results.storage.serialization import load_model
from .manifest import MODEL, SWEEP, TABLE
from .table import (
    SubjectSummary,
    get_review_reasons,
    sort_by_review_priority,
    unify_class_names,
)

_THUMBNAIL_PIXELS = 160
"""Size of a thumbnail, in pixels."""
_MAX_PLOTTED_CLASS_COUNT = 16
"""Maximum number of classes that get a dot plot."""
_STRIP_TEMPLATE = '{% from "parts.html.jinja" import strip %}{{ strip(pictures) }}'


def render_thumbnails(result: Result) -> str:
    """Return an HTML fragment that shows the labels of `result` in three planes."""
    return render_template(
        _STRIP_TEMPLATE, pictures=SliceRenderer(result).render_planes(_THUMBNAIL_PIXELS)
    )


def render_index_page(
    output_directory: Path,
    summaries: Sequence[SubjectSummary],
    columns: Mapping[str, Any],
    strips: Mapping[str, str],
) -> str:
    """Return the page's HTML; `strips` holds `render_thumbnails` by directory name."""
    summaries = unify_class_names(summaries)
    colors, model = _get_class_colors(summaries, columns), None
    with suppress(InputError):
        model = load_model(output_directory / MODEL)
    aliases = {c.name: c.alias for c in summaries if c.alias not in ("", c.name)}
    # An error may quote a path, and DICOM directories are often named for patients.
    errors = [f"see {TABLE}." if c.error and c.alias else c.error for c in summaries]
    review_reasons = [
        _hide_names(text, aliases)
        for text in get_review_reasons({**columns, "error": errors})
    ]
    subjects = [
        {
            "number": i,
            "case": replace(
                summary,
                name=summary.alias or summary.name,
                note=_hide_names(summary.note, aliases),
            ),
            "doubt": review_reasons[i],
            "strip": strips.get(summary.folder, ""),
            "report": (output_directory / summary.folder / "report.html").exists()
            and aliases.get(summary.name, summary.folder) == summary.folder
            and f"{quote(os.fsencode(summary.folder))}/report.html",
            "total": columns["total mL"][i],
            "classes": [
                (name, color, columns[f"{name} mL"][i], columns[f"{name} share"][i])
                for name, color in colors.items()
            ],
        }
        for i, summary in enumerate(summaries)
    ]
    finished_subjects = [
        subject
        for subject, summary in zip(subjects, summaries, strict=True)
        if summary.row
    ]
    plot_colors = {
        "total": "#5a6675",
        **dict(list(colors.items())[:_MAX_PLOTTED_CLASS_COUNT]),
    }
    has_shared_classes = model is not None or any(
        c.row and "CSF" in c.row["names"] for c in summaries
    )
    return render_template(
        files(__package__).joinpath("index.html.jinja").read_text("utf-8"),
        name=_hide_names(output_directory.resolve().name, aliases),
        model=model,
        is_shared=has_shared_classes,
        subjects=[subjects[i] for i in sort_by_review_priority(columns)],
        done=finished_subjects,
        classes=[{"name": name, "color": color} for name, color in colors.items()],
        plots=[
            _build_dot_plot(name, color, columns[f"{name} mL"], finished_subjects)
            for name, color in (plot_colors.items() if finished_subjects else ())
        ],
        reference=model and model.reference.value,
        profiles=_build_center_table(model) if model else {},
        sweep=_read_sweep(output_directory / SWEEP),
    )


def _hide_names(text: str, aliases: Mapping[str, str]) -> str:
    """Replace each name of `aliases` that occurs as whole words in `text`."""
    if not (text and aliases):
        return text
    names = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
    pattern = rf"(?<![^\W_])(?<!subject-)(?:{names})(?![^\W_])"
    return re.sub(pattern, lambda match: aliases[match[0]], text)


def _get_class_colors(
    summaries: Sequence[SubjectSummary], columns: Mapping[str, Any]
) -> dict[str, str]:
    """Return the colour of each class in `columns`, by name."""
    colors_by_name: dict[str, str] = {}
    for row in (summary.row for summary in summaries if summary.row):
        colors = row.get("colors") or map(get_class_color, row["labels"])
        colors_by_name = dict(zip(row["names"], colors, strict=True)) | colors_by_name
    names = [name.removesuffix(" mL") for name in columns if name.endswith(" mL")]
    return {
        n: colors_by_name.get(n, "#888888") for n in names if f"{n} share" in columns
    }


def _build_dot_plot(
    name: str, color: str, values: np.ndarray, finished_subjects: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return the template data of a dot plot of `values`, with positions in percent."""
    volumes = values[[subject["number"] for subject in finished_subjects]]
    magnitude = 10 ** np.floor(np.log10(volumes.max() or 1))
    tick_step = magnitude * next(
        s for s in (0.2, 0.5, 1, 2) if volumes.max() <= 5 * s * magnitude
    )
    axis_max = tick_step * max(np.ceil(volumes.max() / tick_step), 1)
    # Jitter by the golden ratio, so that dots with adjacent values do not overlap.
    heights = 15 + 70 * ((volumes.argsort().argsort() * 0.618 + 0.5) % 1)
    quartiles = np.quantile(volumes, (0.25, 0.5, 0.75))
    return {
        "name": name,
        "color": color,
        "median": quartiles[1],
        "quartiles": 100 * quartiles / axis_max,
        "ticks": [
            (f"{t:g}", 100 * t / axis_max)
            for t in np.arange(0, axis_max + tick_step / 2, tick_step)
        ],
        "dots": list(
            zip(
                finished_subjects,
                volumes,
                100 * volumes / axis_max,
                heights,
                strict=True,
            )
        ),
    }


def _build_center_table(model: Model) -> dict[str, Any]:
    """Return columns of `model`'s centres, relative to its reference tissue if any."""
    centers = model.scaling.to_input(np.array([c.center for c in model.classes]))
    columns: dict[str, Any] = {"Class": [c.name for c in model.classes]}
    for c, name in enumerate(model.channels):
        values, reference = centers[:, c], model.reference.value
        if (
            reference
            and name not in model.quantitative
            and reference.median[c] > reference.zero[c]
        ):
            values = (values - reference.zero[c]) / (
                reference.median[c] - reference.zero[c]
            )
            name = f"{name} (\N{MULTIPLICATION SIGN})"
        columns[name] = values.tolist()
    return columns


def _read_sweep(path: Path) -> dict[str, list[float]]:
    """Return the displayed columns of the sweep at `path`; empty if unreadable."""
    titles = {"classes": "Classes", "stability": "Stability", "stability p10": "P10"}
    titles |= {n: INDICES[n].title for n in ("silhouette", "davies_bouldin")}
    with suppress(OSError, ValueError, KeyError, csv.Error), path.open() as file:
        if rows := list(csv.DictReader(file)):
            return {t: [float(r[n] or "nan") for r in rows] for n, t in titles.items()}
    return {}
