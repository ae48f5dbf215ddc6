"""Write a batch's table and index page from its subjects' results."""

import csv
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...io.atomic import translate_write_errors, write_text
from ...io.tables import write_csv
from ...results.result import Result
from ...results.storage.revisions import compute_crc32
from ...results.storage.serialization import load_model
from .derivatives import get_bids_columns, sync_derivatives
from .index import render_index_page, render_thumbnails
from .integrity import (
    compute_checksums,
    digest_labels,
    digest_result,
    get_identity,
    is_same_identity,
    read_record,
)
from .manifest import INDEX, TABLE, Manifest, SubjectEntry
from .rows import Row, compute_row
from .table import SubjectSummary, build_cohort_columns


def read_identity(directory: Path) -> list[Any]:
    """Return `get_identity` of a saved result; empty if it cannot be read."""
    with suppress(InputError):
        if record := read_record(directory):
            return get_identity(load_model(directory), record)
    return []


def has_identity(directory: Path, entry: SubjectEntry) -> bool:
    """Whether `directory` holds the result of `entry`, or an edit of it."""
    return is_same_identity(read_identity(directory), entry.identity)


def record_result(
    manifest: Manifest,
    directory_name: str,
    entry: SubjectEntry,
    result: Result,
    images: Mapping[str, Path],
) -> Row:
    """Measure `result`, render its thumbnails, and complete its manifest `entry`."""
    directory = manifest.output_directory / directory_name
    row = compute_row(result, images)
    row["missing_images"] = [n for n in entry.measured_images if n not in images]
    write_text(manifest.get_thumbnail_path(directory_name), render_thumbnails(result))
    labels_digest = digest_labels(result)
    digest = digest_result(result, labels_digest)
    if not entry.checksums:  # a new result
        entry = replace(
            entry, original_digest=digest, identity=read_identity(directory)
        )
    manifest.write_subject(
        directory_name,
        entry,
        row=row,
        checksums=compute_checksums(directory),
        labels_digest=labels_digest,
        is_edited=digest != entry.original_digest,
    )
    return row


def read_summary(
    manifest: Manifest,
    name: str,
    directory_name: str,
    error: str,
    is_done: bool,
    aliases: Mapping[str, str],
) -> SubjectSummary:
    """Return a subject's summary from `manifest`, with its row only if `is_done`."""
    entry = manifest.read_subject(directory_name)
    return SubjectSummary(
        name,
        directory_name,
        entry.row if is_done else None,
        error,
        verdict=entry.verdict,
        note=entry.note,
        edited=entry.is_edited,
        version=entry.software_version,
        alias=aliases.get(name, ""),
        channel_digests=entry.channel_digests,
    )


def build_columns(
    manifest: Manifest, summaries: Sequence[SubjectSummary], pathology: bool
) -> dict[str, Any]:
    """Return the columns of ``cohort.csv``."""
    names = [summary.name for summary in summaries]
    return build_cohort_columns(summaries, pathology) | get_bids_columns(
        manifest.output_directory, names
    )


def read_table(output_directory: Path) -> list[list[Any]]:
    """Return each row's subject, directory, error and whether it is done."""
    try:
        with (output_directory / TABLE).open(encoding="utf-8-sig", newline="") as file:
            delimiter = max(",;\t", key=file.readline().count)  # as Excel saved it
            file.seek(0)
            return [
                [
                    row["subject"],
                    row["folder"].removeprefix("'"),
                    row.get("error", ""),
                    row["status"] == "done",
                ]
                for row in csv.DictReader(file, delimiter=delimiter, restval="")
            ]
    except OSError, ValueError, KeyError, csv.Error:
        raise InputError(
            f"'{output_directory / TABLE}' cannot be read as a table with the columns "
            "'subject', 'folder' and 'status'; run the batch again."
        ) from None


def write_table(
    manifest: Manifest, summaries: Sequence[SubjectSummary], pathology: bool
) -> dict[str, Any]:
    """Write the table and return its columns; back up a file that the user edited."""
    path, columns = (
        manifest.output_directory / TABLE,
        build_columns(manifest, summaries, pathology),
    )
    expected_checksum = manifest.read_entry(TABLE).get("checksum")
    if path.exists() and expected_checksum not in (None, compute_crc32(path)):
        names = (path.with_stem(f"{path.stem} (changed {n})") for n in count(1))
        with translate_write_errors(path):
            path.rename(next(name for name in names if not name.exists()))
    subjects = [
        [summary.name, summary.folder, summary.error, bool(summary.row)]
        for summary in summaries
    ]
    manifest.write_entry(
        TABLE, subjects=subjects, pathology=pathology, is_outdated=True
    )
    write_csv(path, columns)
    manifest.update_entry(TABLE, checksum=compute_crc32(path), is_outdated=False)
    sync_derivatives(
        manifest.output_directory,
        {c.name: (c.folder, c.row) for c in summaries if c.row},
    )
    return columns


def write_index(
    manifest: Manifest, summaries: Sequence[SubjectSummary], columns: Mapping[str, Any]
) -> None:
    """Write ``index.html``, with the stored thumbnails of the finished subjects."""
    strips = {}
    for summary in filter(lambda summary: summary.row, summaries):
        with suppress(OSError):
            path = manifest.get_thumbnail_path(summary.folder)
            strips[summary.folder] = path.read_text("utf-8")
    manifest.write_entry(INDEX)
    page = render_index_page(manifest.output_directory, summaries, columns, strips)
    write_text(manifest.output_directory / INDEX, page)
