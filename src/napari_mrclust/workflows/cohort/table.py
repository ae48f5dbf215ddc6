"""Build the columns of the cohort table, with its outliers and quality warnings."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import __version__
from ...core.image_names import get_contrast
from ...core.volume import make_unique_names, quote_names
from ...model.lesion_evidence import ABNORMAL, LESION_NAMES
from ...subjects.subject import Subject
from .rows import SCORES, Row, rename_classes

_MAX_INLIER_Z_SCORE = 3.5
"""Iglewicz and Hoaglin's limit for the modified z-score."""
_MIN_SUBJECT_COUNT = 4
"""Minimum number of subjects with a finite value for any to be an outlier."""
_MIN_SCORE_SPREADS = {"psnr": 1.0, "ici": 3.0, "typicality": 0.02}
"""Lower bound on the robust standard deviation of each score, in its unit."""
_MIN_ORGAN_SPREADS = (0.05, 0.02)
"""Lower bounds on the robust standard deviation of log volume and class fraction.

Without them, a few subjects that are similar by chance make the next an outlier.
"""
_MIN_REGION_SPREADS = (0.7, 0.2)
"""The same for masks such as tumours, which vary widely in size and composition."""


@dataclass(frozen=True)
class SubjectSummary:
    """The status, measurements and review of one subject of a batch.

    Attributes
    ----------
    name, folder
        The subject's name, and that of its result directory.
    row
        Its measurements; None if it failed or is pending.
    verdict, note
        "accepted" or "rejected" once it has been reviewed, and the reviewer's note.
    edited
        Whether its result was changed after the batch made it.
    version
        Of the package that made its result; empty if that was not recorded.
    alias
        If it is read from DICOM, the name that pages show, which may equal `name`.
    channel_digests
        Digests of each channel's content.
    """

    name: str
    folder: str
    row: Row | None = None
    error: str = ""
    verdict: str = ""
    note: str = ""
    edited: bool = False
    version: str = ""
    alias: str = ""
    channel_digests: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def status(self) -> str:
        """One of "done", "failed" and "pending"."""
        return "done" if self.row else "failed" if self.error else "pending"


def build_cohort_columns(
    summaries: Sequence[SubjectSummary], pathology: bool = False
) -> dict[str, Any]:
    """Return the table's columns; with `pathology`, also those of absent lesions."""
    summaries, indices = unify_class_names(summaries), range(len(summaries))
    rows = {i: summary.row for i, summary in enumerate(summaries) if summary.row}

    def make_column(values: Mapping[int, float]) -> np.ndarray:
        return np.array([values.get(i, np.nan) for i in indices], float)

    volumes_by_subject = {
        i: dict(zip(r["names"], r["mL"], strict=True)) for i, r in rows.items()
    }
    volumes = {
        name: make_column(
            {
                i: subject_values.get(name, 0)
                for i, subject_values in volumes_by_subject.items()
            }
        )
        for name in _list_class_names(summaries, pathology)
    }
    total = make_column({i: sum(row["mL"]) for i, row in rows.items()})
    scores = {n: make_column({i: row[n] for i, row in rows.items()}) for n in SCORES}
    outlier_reasons = _describe_outliers(rows, total, volumes, scores)
    concerns = _collect_concerns(summaries)
    measures = {i: row.get("measures", {}) for i, row in rows.items()}
    columns = {
        "subject": [summary.name for summary in summaries],
        "status": [summary.status for summary in summaries],
        "outlier": list(map(bool, outlier_reasons)),
        "total mL": total,
        **{f"{name} mL": values for name, values in volumes.items()},
        "voxels": [rows[i]["voxels"] if i in rows else None for i in indices],
        **scores,
        "channels": [", ".join(rows.get(i, {}).get("channels", ())) for i in indices],
        "folder": [summary.folder if summary.row else "" for summary in summaries],
        "outlier reason": outlier_reasons,
        "error": [summary.error for summary in summaries],
        "doubtful": list(map(bool, concerns)),
        "concerns": concerns,
        "verdict": [summary.verdict for summary in summaries],
        "note": [summary.note for summary in summaries],
        "edited": [summary.edited for summary in summaries],
    }
    with np.errstate(invalid="ignore"):
        columns |= {f"{name} share": values / total for name, values in volumes.items()}
    for name in dict.fromkeys(
        name for subject_values in measures.values() for name in subject_values
    ):
        values_by_index = {
            i: subject_values[name]
            for i, subject_values in measures.items()
            if name in subject_values
        }
        columns.setdefault(name, make_column(values_by_index))
    return columns


def unify_class_names(summaries: Sequence[SubjectSummary]) -> list[SubjectSummary]:
    """Give each class of the batch one name, and so one set of columns.

    A class has its original name until every subject has renamed it alike.
    Classes that edits added are matched by name, since their labels are arbitrary.
    """

    def get_keys(row: Row) -> list[tuple[int, str | None]]:
        original_names = row.get("original_names") or row["names"]
        return list(zip(row["labels"], original_names, strict=True))

    current_names = defaultdict(set)
    for row in (summary.row for summary in summaries if summary.row):
        for key, name in zip(get_keys(row), row["names"], strict=True):
            current_names[key].add(name)
    shared_keys = sorted((label, name) for label, name in current_names if name)
    titles: dict[tuple[int, str | None], str] = {
        key: next(iter(current_names[key])) if len(current_names[key]) == 1 else key[1]
        for key in shared_keys
    }

    def rename_row(row: Row) -> Row:
        pairs = zip(get_keys(row), row["names"], strict=True)
        return rename_classes(
            row, make_unique_names(titles.get(k, name) for k, name in pairs)
        )

    return [replace(c, row=rename_row(c.row)) if c.row else c for c in summaries]


def _find_shared_images(summaries: Sequence[SubjectSummary]) -> list[list[str]]:
    """Return each subject's warnings about channels that another subject has too."""
    indices_by_digest = defaultdict(set)
    for index, summary in enumerate(summaries):
        for digests in summary.channel_digests.values() if summary.row else ():
            for digest in digests:
                indices_by_digest[digest].add(index)
    warnings: list[list[str]] = [[] for _ in summaries]
    for index, summary in enumerate(summaries):
        channels_by_other = defaultdict(list)
        for channel, digests in summary.channel_digests.items() if summary.row else ():
            if others := {i for d in digests for i in indices_by_digest[d]} - {index}:
                channels_by_other[min(others)].append(channel)
        warnings[index] = [
            f"Subject '{summaries[other].alias or summaries[other].name}' has the "
            f"same image as {quote_names(channels)}."
            for other, channels in channels_by_other.items()
        ]
    return warnings


def _collect_concerns(summaries: Sequence[SubjectSummary]) -> list[str]:
    """Return each subject's quality warnings as one string."""
    all_concerns = [
        list((summary.row or {}).get("concerns", ())) for summary in summaries
    ]
    for concerns, summary, warnings in zip(
        all_concerns, summaries, _find_shared_images(summaries), strict=True
    ):
        concerns += warnings
        if names := (summary.row or {}).get("missing_images"):
            concerns.append(
                f"The images to measure, {quote_names(names)}, were not found after an "
                "edit; run the batch again."
            )
    brain_versions = {
        i: c.version for i, c in enumerate(summaries) if c.row and c.row.get("brain")
    }
    for i, version in (
        brain_versions.items() if len(set(brain_versions.values())) > 1 else ()
    ):
        if version != __version__:
            all_concerns[i].append(
                "Another version of napari-mrclust made this result, by other rules "
                "than the rest; it was kept for its review."
            )
    return [" ".join(messages) for messages in all_concerns]


def _list_class_names(
    summaries: Sequence[SubjectSummary], pathology: bool = False
) -> list[str]:
    """Return the names of the classes that any subject has, sorted by label."""
    rows = [summary.row for summary in summaries if summary.row]
    classes = {pair for r in rows for pair in zip(r["labels"], r["names"], strict=True)}
    if pathology:
        has_t1ce = any("t1ce" in map(get_contrast, r["channels"]) for r in rows)
        classes |= {
            pair for pair in LESION_NAMES.items() if has_t1ce or pair[0] == ABNORMAL
        }
    return list(dict.fromkeys(name for _, name in sorted(classes)))


def get_review_reasons(columns: Mapping[str, Any]) -> list[str]:
    """Return each row's error, warnings and outlier reason as one string."""
    reason_columns = (columns[name] for name in ("error", "concerns", "outlier reason"))
    return [
        " ".join(
            filter(
                None,
                (error, concerns, outlier_reason and f"Outlier: {outlier_reason}."),
            )
        )
        for error, concerns, outlier_reason in zip(*reason_columns, strict=True)
    ]


def sort_by_review_priority(columns: Mapping[str, Any]) -> list[int]:
    """Return row indices: failures, then warnings, then outliers, then the rest."""
    flag_columns = (columns[name] for name in ("error", "doubtful", "outlier"))
    sort_keys = [[not flag for flag in row] for row in zip(*flag_columns, strict=True)]
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)


def build_file_columns(subjects: Sequence[Subject]) -> dict[str, list[str]]:
    """Return the table of a dry run: each subject's files, regions and error."""
    files = [
        {**s.files, **{f"{k} (measured)": p for k, p in s.measured_files.items()}}
        for s in subjects
    ]
    names = dict.fromkeys(name for subject_files in files for name in subject_files)
    roles = dict.fromkeys(["mask", *(role for s in subjects for role in s.regions)])
    headings = make_unique_names(["subject", "error", *roles, *names])[2 + len(roles) :]
    return {
        "subject": [s.name for s in subjects],
        **{
            heading: [str(subject_files.get(name, "")) for subject_files in files]
            for heading, name in zip(headings, names, strict=True)
        },
        **{
            role: [_describe_region(s.regions.get(role, "")) for s in subjects]
            for role in roles
        },
        "error": [s.error for s in subjects],
    }


def _describe_region(region: object) -> str:
    return str(region) if isinstance(region, str | Path) else "(given)"


def _describe_outliers(
    rows: Mapping[int, Row],
    total: np.ndarray,
    volumes: Mapping[str, np.ndarray],
    scores: Mapping[str, np.ndarray],
) -> list[str]:
    """Return why each subject is an outlier, or "".

    `rows` holds the finished subjects by table index. `total`, and `volumes` by class
    name, are columns in mL; `scores` are columns by score name.
    """
    in_regions = 2 * sum(row.get("region", False) for row in rows.values()) > len(rows)
    min_volume_spread, min_fraction_spread = (
        _MIN_REGION_SPREADS if in_regions else _MIN_ORGAN_SPREADS
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        z_scores = {
            "total mL": compute_modified_z_scores(np.log(total), min_volume_spread),
            **{
                f"share of {n}": compute_modified_z_scores(
                    v / total, min_fraction_spread
                )
                for n, v in volumes.items()
            },
            **{
                name: compute_modified_z_scores(scores[name], min_spread)
                for name, min_spread in _MIN_SCORE_SPREADS.items()
                # The other scores depend on the brightest voxel of the region.
                if name == "typicality" or not in_regions
            },
        }
    reasons: list[list[str]] = [[] for _ in total]
    for i in _find_channel_outliers(rows):
        reasons[i].append("other channels than most")
    for name, z in z_scores.items():
        for i in np.flatnonzero(np.abs(z) > _MAX_INLIER_Z_SCORE).tolist():
            reasons[i].append(
                f"{name} {'high' if z[i] > 0 else 'low'} (z = {z[i]:.1f})"
            )
    return ["; ".join(messages) for messages in reasons]


def compute_modified_z_scores(values: np.ndarray, min_spread: float) -> np.ndarray:
    """Return the deviations of `values` from their median, in robust SDs.

    The SD is at least `min_spread`. Non-finite values score 0.
    """
    finite = np.isfinite(values)
    if finite.sum() < _MIN_SUBJECT_COUNT:
        return np.zeros(len(values))
    deviations = np.where(finite, values - np.median(values[finite]), 0)
    return deviations / max(np.median(np.abs(deviations[finite])) / 0.6745, min_spread)


def _find_channel_outliers(rows: Mapping[int, Row]) -> list[int]:
    """Return the keys of the `rows` whose channels differ from the majority's."""
    channel_sets = {
        i: frozenset(get_contrast(name) or name.casefold() for name in row["channels"])
        for i, row in rows.items()
    }
    counts = Counter(channel_sets.values())
    if 2 * max(counts.values(), default=0) <= len(channel_sets):
        return []
    return [
        i
        for i, channel_set in channel_sets.items()
        if 2 * counts[channel_set] < len(channel_sets)
    ]
