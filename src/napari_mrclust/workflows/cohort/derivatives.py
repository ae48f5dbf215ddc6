"""Mirror the results of a batch on a BIDS dataset as BIDS derivatives.

The derivative files are copies: each subject's result directory stays authoritative.
"""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypedDict

from ... import __version__
from ...core.errors import InputError
from ...core.image_names import get_template_space, parse_image_name
from ...io.atomic import WriteError, stage_output, translate_write_errors, write_text
from ...io.directories import get_stem
from ...io.images import read_images, write_image
from ...results.storage.record import RECORD_FILENAME, ResultRecord
from ...results.storage.revisions import compute_crc32
from ...results.storage.serialization import load_model, read_document
from ...subjects.bids import is_bids
from ...subjects.subject import MANIFEST_DIRECTORY, Subject
from .manifest import MODEL
from .rows import Row

DESCRIPTION = "dataset_description.json"
_GENERATOR = "napari-mrclust"
_BIDS_VERSION = "1.10.0"
_STATE_PATH = Path(MANIFEST_DIRECTORY, ".derivatives.json")
"""Starts with a dot, so no subject's manifest entry has this name."""
_IGNORE_PATTERNS = (
    "/*.csv",
    "/index.html",
    f"/{MODEL}",
    "/sub-*_*",
    "/sub-*/*",
    "!/sub-*/anat",
    "!/sub-*/ses-*",
    "changed-*",
)
_SUBJECT_NAME = re.compile(r"sub-[A-Za-z0-9+]+(_(ses|space|chunk)-[A-Za-z0-9+]+)*")
_FILENAME_ENTITIES = ("sub", "ses", "chunk", "space")
"""In the order that BIDS prescribes."""
_PROBABILITY_MAPS = ("fractions", "membership")
"""Saved maps that can serve as ``probseg``, in order of preference."""
_TISSUE_LABELS = {"Grey matter": "GM", "White matter": "WM"}

type _Writer = Callable[[Path], None]


class _Scan(TypedDict):
    """A subject's BIDS entities, and the BIDS URIs of its source images."""

    entities: dict[str, str]
    sources: list[str]


class _Export(TypedDict):
    """The `key` of a subject's result, and the checksum of each file made from it."""

    key: str
    checksums: dict[str, int]


class _State(TypedDict):
    """By subject name. `scans` is empty unless the batch's input is a BIDS dataset."""

    scans: dict[str, _Scan]
    exports: dict[str, _Export]


def register_bids_input(
    output_directory: Path, source: object, subjects: Sequence[Subject]
) -> None:
    """Record whether `source`, the input of a batch, is a BIDS dataset.

    If it is, write the dataset-level files. Call this before `sync_derivatives`.
    """
    state = _read_state(output_directory)
    was_bids, state["scans"] = bool(state["scans"]), {}
    if isinstance(source, str | os.PathLike):
        root = Path(source).expanduser().absolute()
        if is_bids(root):
            state["scans"] = {s.name: _describe_scan(s, root) for s in subjects}
            _write_description(output_directory, root)
            _extend_bidsignore(output_directory / ".bidsignore")
    if was_bids or state["scans"]:
        write_text(output_directory / _STATE_PATH, json.dumps(state))


def get_bids_columns(
    output_directory: Path, subject_names: Sequence[str]
) -> dict[str, list[str]]:
    """Return the columns that join ``participants.tsv``; none for other input."""
    scans = _read_state(output_directory)["scans"]
    entities = [scans[n]["entities"] if n in scans else {} for n in subject_names]
    columns = {
        heading: [f"{key}-{e[key]}" if key in e else "" for e in entities]
        for heading, key in (("participant_id", "sub"), ("session_id", "ses"))
    }
    return columns if scans else {}


def sync_derivatives(
    output_directory: Path, results: Mapping[str, tuple[str, Row]]
) -> None:
    """Write the derivatives of `results` that are outdated, and remove all others.

    Parameters
    ----------
    results
        For the name of each subject with status "done": the name of its result
        directory, and its row.
    """
    state = _read_state(output_directory)
    scans, exports = state["scans"], state["exports"]
    names = [n for n in results if n in scans and _SUBJECT_NAME.fullmatch(n)]
    previous_exports = dict(exports)
    try:
        for name in exports.keys() - names:
            _remove_export(output_directory, exports[name])
            del exports[name]
        for name in names:
            directory_name, row = results[name]
            result_directory = output_directory / directory_name
            key = _compute_key(result_directory, scans[name], row)
            if export := exports.get(name):
                paths = (output_directory / path for path in export["checksums"])
                if export["key"] == key and all(map(Path.exists, paths)):
                    continue
                _remove_export(output_directory, export)
            export = exports[name] = _Export(key="", checksums={})
            try:
                writers = _plan_files(result_directory, scans[name], row)
                for path, write in writers.items():
                    export["checksums"][path] = _write_file(
                        output_directory / path, write
                    )
                export["key"] = key
            except WriteError:
                raise
            except InputError:  # a damaged result must not block the other subjects
                _remove_export(output_directory, exports.pop(name))
    finally:
        if exports != previous_exports:
            write_text(output_directory / _STATE_PATH, json.dumps(state))


def _read_state(output_directory: Path) -> _State:
    with suppress(OSError, ValueError, KeyError, TypeError):
        state = json.loads((output_directory / _STATE_PATH).read_bytes())
        return _State(scans=state["scans"], exports=state["exports"])
    return _State(scans={}, exports={})


def _describe_scan(subject: Subject, root: Path) -> _Scan:
    paths = list(subject.files.values())
    participant, *pairs = re.split(r"_(?=(?:ses|space|chunk)-)", subject.name)
    entities = dict(pair.split("-", 1) for pair in (participant, *pairs))
    if paths:  # the subject's name omits entities that all of its images share
        parsed = parse_image_name(get_stem(paths[0]))
        file_entities = re.findall(r"_(ses|chunk|space)-([A-Za-z0-9+]+)", paths[0].name)
        entities |= {
            key: value
            for key, value in file_entities
            if (get_template_space(parsed) if key == "space" else key not in entities)
        }
    relative_paths = [p.relative_to(root) for p in paths if p.is_relative_to(root)]
    sources = [f"bids:raw:{path.as_posix()}" for path in relative_paths]
    return _Scan(entities=entities, sources=sources)


def _write_description(output_directory: Path, root: Path) -> None:
    """Keep the fields that the user added, and any file of another generator."""
    path, description = output_directory / DESCRIPTION, {}
    if path.exists():
        try:
            description = json.loads(path.read_bytes())
            if description["GeneratedBy"][0]["Name"] != _GENERATOR:
                return
        except OSError, ValueError, LookupError, TypeError:
            return
    try:
        link = Path(os.path.relpath(root.resolve(), output_directory.resolve()))
        location = link.as_posix()
    except ValueError:  # on different Windows drives
        location = root.as_uri()
    description = {
        "Name": f"{_GENERATOR} segmentations",
        **description,
        "BIDSVersion": _BIDS_VERSION,
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": _GENERATOR, "Version": __version__}],
        "DatasetLinks": {**description.get("DatasetLinks", {}), "raw": location},
    }
    _write_json(description, path)


def _extend_bidsignore(path: Path) -> None:
    with translate_write_errors(path):
        lines = path.read_text("utf-8", "replace").splitlines() if path.exists() else []
    if missing := [pattern for pattern in _IGNORE_PATTERNS if pattern not in lines]:
        write_text(path, "\n".join([*missing, *lines, ""]))


def _compute_key(result_directory: Path, scan: _Scan, row: Row) -> str:
    """Identify a result's state without reading its images.

    The row's class volumes reflect edits inside a Zarr directory, whose own
    modification time does not.
    """
    stamps = []
    for path in (
        result_directory / RECORD_FILENAME,
        *sorted(result_directory.glob("labels.*")),
    ):
        with suppress(OSError):
            stamps.append([path.stat().st_size, path.stat().st_mtime_ns])
    return json.dumps([stamps, scan, row["labels"], row["names"], row["mL"]])


def _plan_files(result_directory: Path, scan: _Scan, row: Row) -> dict[str, _Writer]:
    """Return a writer for each derivative file, by its path in the dataset."""
    suffix = read_document(result_directory / RECORD_FILENAME, ResultRecord).suffix
    entities = scan["entities"]
    pairs = {k: f"{k}-{entities[k]}" for k in _FILENAME_ENTITIES if k in entities}
    directories = [pairs[key] for key in ("sub", "ses") if key in pairs]
    prefix = "/".join([*directories, "anat", "_".join(pairs.values())])
    metadata: dict[str, object] = {"Sources": scan["sources"]}
    if scan["sources"]:
        metadata["SpatialReference"] = scan["sources"][0]

    def plan_sidecar(description: str) -> _Writer:
        return partial(_write_json, {"Description": description, **metadata})

    labels_path = result_directory / f"labels{suffix}"
    writers: dict[str, _Writer] = {
        f"{prefix}_dseg.nii.gz": partial(_copy_labels, labels_path),
        f"{prefix}_dseg.tsv": partial(_write_lookup_table, row),
        f"{prefix}_dseg.json": plan_sidecar("Class labels; 0 is outside the mask."),
    }
    map_paths = {n: result_directory / f"{n}{suffix}" for n in _PROBABILITY_MAPS}
    if map_name := next((n for n, path in map_paths.items() if path.exists()), None):
        volume = read_images(map_paths[map_name])[0]
        names = [c.name for c in load_model(result_directory).classes]
        for label, name, channel in zip(
            _abbreviate_names(names), names, volume.channels.values(), strict=False
        ):
            stem = f"{prefix}_label-{label}_probseg"
            writers[f"{stem}.nii.gz"] = partial(
                write_image, array=channel, grid=volume.grid
            )
            writers[f"{stem}.json"] = plan_sidecar(f"{name}: {map_name}, from 0 to 1.")
    return writers


def _abbreviate_names(class_names: Iterable[str]) -> list[str]:
    """Return an alphanumeric ``label`` entity for each class, unique in any case."""
    labels: list[str] = []
    for name in class_names:
        stem = _TISSUE_LABELS.get(name, re.sub(r"[^A-Za-z0-9]", "", name)[:40])
        label, numbers = stem or "Class", count(2)
        while label.lower() in map(str.lower, labels):
            label = f"{stem or 'Class'}{next(numbers)}"
        labels.append(label)
    return labels


def _copy_labels(source_path: Path, path: Path) -> None:
    if source_path.name.endswith(".nii.gz") and source_path.is_file():
        shutil.copyfile(source_path, path)
    else:
        volume = read_images(source_path)[0]
        write_image(path, volume[volume.names[0]], volume.grid, labels=True)


def _write_lookup_table(row: Row, path: Path) -> None:
    names = [" ".join(name.split()) for name in row["names"]]
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(["index", "name", "abbreviation", "color"])
    colors = row.get("colors") or ["n/a"] * len(names)
    writer.writerows(
        zip(row["labels"], names, _abbreviate_names(names), colors, strict=True)
    )
    write_text(path, text.getvalue())


def _write_json(content: Mapping[str, object], path: Path) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def _write_file(path: Path, write: _Writer) -> int:
    """Write `path` atomically and return its checksum. Other content is preserved."""
    with stage_output(path) as staging_path:
        write(staging_path)
        new_checksum = compute_crc32(staging_path)
        _preserve_if_changed(path, new_checksum)
    return new_checksum


def _remove_export(output_directory: Path, export: _Export) -> None:
    for relative_path, expected_checksum in export["checksums"].items():
        path = output_directory / relative_path
        with translate_write_errors(path):
            _preserve_if_changed(path, expected_checksum)
            path.unlink(missing_ok=True)
        for parent in Path(relative_path).parents[:-1]:
            with suppress(OSError):  # not empty
                (output_directory / parent).rmdir()


def _preserve_if_changed(path: Path, expected_checksum: int) -> None:
    """Rename a file that may hold the user's edits to ``changed-N_<name>``."""
    if path.exists() and compute_crc32(path) != expected_checksum:
        backups = (path.with_name(f"changed-{n}_{path.name}") for n in count(1))
        path.rename(next(backup for backup in backups if not backup.exists()))
