"""Migrate batch directories with manifest version 1, of releases 0.1.0 and 0.2.0.

No other module knows that format. `open_manifest` converts entries in memory, so
reading a batch writes nothing. The ``migrate_*`` functions store the conversion once,
when a batch or a review first writes to the directory. Version 1 keyed a result by
the paths, sizes and modification times of its inputs; keys that still match are
replaced with digests of content.
"""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...algorithms.method import Fit
from ...core.errors import InputError
from ...core.records import to_json
from ...preprocess.stages.alignment import get_align_argument
from ...results.storage.loading import load_result
from ...results.storage.record import ResultRecord
from ...results.storage.revisions import compute_crc32
from ...results.storage.serialization import load_model
from ...subjects.subject import Subject
from ..preparation import with_supervoxels
from .integrity import (
    compute_checksums,
    digest_labels,
    digest_result,
    digest_values,
    get_identity,
    read_record,
)
from .manifest import BATCH_FILES, MODEL, TABLE, Manifest, assign_aliases
from .pooling import PooledFit
from .processor import SubjectProcessor, get_custom_options, get_parameter_defaults
from .rows import get_original_names
from .table import SubjectSummary

_SALT = "0.1.0"
"""The first value of every version 1 digest."""
_ALWAYS_KEYED_OPTIONS = (
    "scaling",
    "block",
    "bias_correction",
    "smoothing",
    "seed",
    "slices",
    "adapt",
    "contrasts",
    "pathology",
)
"""Options that version 1 digests include even at their default values."""
_TISSUE_RULE_FIELDS = (
    "kind",
    "centers",
    "spread",
    "whiten",
    "fuzziness",
    "typicality_exponent",
    "typicality_gain",
    "by_typicality",
    "fade",
)
"""The fields that a tissue rule had when version 1 digested it."""
_PAIRED_SUFFIX = re.compile(
    r"\.(hdr|img|par|rec|head|brik|mhd|nhdr|z?raw)(\.gz)?$", re.IGNORECASE
)
"""Suffixes of formats that store the header and the voxels in separate files."""


def open_manifest(output_directory: Path) -> Manifest:
    """Return the manifest of `output_directory`, which may have any version."""
    return Manifest(output_directory, _upgrade_entry)


def migrate_table(manifest: Manifest, summaries: Iterable[SubjectSummary]) -> bool:
    """Store the upgraded entries of `summaries`, and assign missing aliases.

    Return False, having written nothing, if the table has the current version.
    """
    if not manifest.read_entry(TABLE).get("is_legacy"):
        return False
    source_paths = {}
    for summary in summaries:
        record = read_record(manifest.output_directory / summary.folder)
        source_paths[summary.name] = list(map(Path, record.sources)) if record else []
        if manifest.has_entry(summary.folder):
            manifest.update_entry(summary.folder)
    assign_aliases(manifest, source_paths)
    return True


def migrate_pooled_model(manifest: Manifest, fit: PooledFit) -> None:
    """Record the settings digest of `fit` if the stored model has its settings.

    Version 1 stored no such digest, so the model's fields are compared instead.
    """
    if not manifest.read_entry(MODEL).get("is_legacy"):
        return
    try:
        model = load_model(manifest.output_directory / MODEL)
    except InputError:
        return
    settings, options, pipeline = fit.settings, fit.settings.cluster, model.pipeline
    quantitative = {name.casefold() for name in settings.quantitative or ()}
    expected_pipeline = with_supervoxels(
        pipeline, options.supervoxels or 0, settings.context
    )
    if (
        to_json([model.method, model.context, pipeline])
        == to_json([settings.method, settings.context, expected_pipeline])
        and (model.seed, model.scaling.mode) == (options.seed, options.scaling)
        and model.bias_correction == options.bias_correction
        and options.align in ("auto", get_align_argument(pipeline))
        and len(quantitative) == len(model.quantitative)
    ):
        manifest.update_entry(
            MODEL, settings_digest=fit.settings_digest, is_legacy=False
        )


def migrate_subject(processor: SubjectProcessor, subject: Subject) -> None:
    """Replace the version 1 keys of `subject` with content digests, if they match."""
    directory = processor.get_directory(subject)
    record = read_record(directory)
    entry = processor.manifest.read_subject(directory.name)
    if record is None or subject.error or not entry.legacy_keys:
        return
    candidates = [subject]
    default_mask = (
        getattr(processor.method_or_model, "mask", "auto")
        if processor.method_or_model
        else None
    )
    is_automatic = isinstance(subject.mask, str) and subject.mask == "auto"
    if is_automatic and default_mask in ("auto", "given"):
        # Those releases needed no mask argument for "auto", which may now be required.
        candidates.append(replace(subject, mask=None))
    if not any(
        _matches_keys(entry.legacy_keys, processor, s, record) for s in candidates
    ):
        return
    volume, digests = processor.open_inputs(subject)
    result = load_result(directory, volume)  # raises unless the voxels match
    if not entry.is_edited and compute_checksums(directory) == entry.checksums:
        labels_digest = digest_labels(result)
        digests["labels_digest"] = labels_digest
        digests["original_digest"] = digest_result(result, labels_digest)
    processor.manifest.write_subject(
        directory.name,
        entry,
        settings_digest=processor.settings_digest,
        legacy_keys={},
        **digests,
    )


def _upgrade_entry(entry: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert the version 1 `entry` of the batch file or result at `path`."""
    if path.name in BATCH_FILES:
        fields = {k: entry[k] for k in ("subjects", "pathology") if k in entry}
        return fields | {"checksum": entry.get("seal"), "is_legacy": True}
    checksums = entry.get("measured", entry.get("seal")) or []
    images = entry.get("images", {})
    migrated = {
        "checksums": checksums,
        "is_edited": checksums != (entry.get("seal") or []),
        "measured_images": {name: {"path": p} for name, p in images.items()},
        "row": entry.get("row"),
        "verdict": entry.get("verdict", ""),
        "note": entry.get("note", ""),
        "software_version": entry.get("by", ""),
        "legacy_keys": {name: entry.get(name) for name in ("key", "settings", "fit")},
    }
    with suppress(InputError):
        model, record = load_model(path), read_record(path)
        if record and _digest_fit(model.fit) == entry.get("fit"):
            migrated["identity"] = get_identity(model, record)
            migrated["anchors"] = [record.folder, *record.sources[:1]]
            if row := migrated["row"]:
                row["original_names"] = get_original_names(
                    model, record.history, row["labels"]
                )
    return migrated


def _digest_settings(processor: SubjectProcessor) -> str:
    """Return the version 1 digest of the settings of `processor`."""
    options = {
        name: repr(value) if isinstance(value, range | slice) else value
        for name, value in processor.options.items()
        if name in _ALWAYS_KEYED_OPTIONS
    } | get_custom_options(
        processor.options, get_parameter_defaults(processor.workflow)
    )
    options = dict(sorted(options.items()))
    return _digest_with_salt(
        processor.serialized_model or processor.method_or_model,
        options,
        processor.channels,
        processor.grid,
    )


def _matches_keys(
    keys: Mapping[str, Any],
    processor: SubjectProcessor,
    subject: Subject,
    record: ResultRecord,
) -> bool:
    """Return whether `keys` match `processor`'s settings and `subject`'s regions.

    The caller must still compare the subject's voxels with those of the result.
    """
    regions = list(subject.regions.values())
    if not all(isinstance(region, str | Path) for region in regions):
        return False
    settings_digest = _digest_settings(processor)
    region_keys = [compute_crc32(r) if isinstance(r, Path) else r for r in regions]
    if keys["settings"] == _digest_with_salt(settings_digest, region_keys):
        return True
    paths = [*subject.files.values(), *subject.measured_files.values()]
    paths += [region for region in regions if isinstance(region, Path)]
    mask_name = subject.mask if isinstance(subject.mask, str) else None
    stamp = [list(subject.files), mask_name, *map(_compute_stamp, paths)]
    previous_options = {
        "format": record.suffix[1:],
        "report": "report.html" in record.files,
    }
    return keys["key"] in (
        _digest_with_salt(settings_digest, {**processor.save_options, **changes}, stamp)
        for changes in ({}, previous_options, previous_options | {"maps": ()})
    )


def _digest_with_salt(*values: object) -> str:
    return digest_values(_SALT, *values)


def _digest_fit(fit: Fit) -> str:
    """Return the digest by which version 1 identified `fit`."""
    fields = json.loads(to_json(fit))
    if fit.rule.kind == "tissues":
        fields["rule"] = {name: fields["rule"][name] for name in _TISSUE_RULE_FIELDS}
    return _digest_with_salt(fields)


def _compute_stamp(path: Path) -> int:
    """Return a CRC of the paths, sizes and modification times of an image's files."""
    total, stem = 0, path.name.partition(".")[0]
    with suppress(OSError):
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.is_file())
        elif _PAIRED_SUFFIX.search(path.name):
            pairs = (f for f in path.parent.iterdir() if _PAIRED_SUFFIX.search(f.name))
            files = sorted(file for file in pairs if file.name.startswith(f"{stem}."))
        else:
            files = [path]
        for file in files:
            status = file.stat()
            line = f"{file.resolve()!r} {status.st_size} {status.st_mtime_ns}"
            total = zlib.crc32(line.encode(), total)
    return total
