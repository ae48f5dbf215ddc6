"""Compute or update one subject's result, and decide whether it can be reused."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ... import __version__
from ...algorithms.method import Method
from ...core.errors import Cancelled, InputError
from ...core.image_names import parse_image_name
from ...core.volume import Volume, quote_names
from ...io.images import WRITE_SUFFIXES, resolve_path
from ...io.loading import Origin
from ...io.writing import check_output_directory, lock_output_directory
from ...model.maps import MAP_SPECS
from ...model.model import Model
from ...results.result import Result
from ...results.storage.loading import load_result
from ...results.storage.record import RECORD_FILENAME, ResultRecord
from ...results.storage.saving import REPORT_FILENAME, RESERVED_FILENAMES, check_format
from ...results.storage.serialization import write_document
from ...subjects.subject import Subject
from ..apply import apply
from ..cluster import cluster
from ..preparation import add_batch_alignment
from ..tissues import segment_tissues
from .integrity import (
    compute_checksums,
    digest_bytes,
    digest_channels,
    digest_files,
    digest_image,
    digest_inputs,
    digest_labels,
    digest_result,
    digest_values,
    is_complete,
    read_record,
)
from .manifest import MODEL, Manifest, SubjectEntry
from .output import has_identity, record_result
from .rows import Row


@dataclass(frozen=True)
class ResumeState:
    """How the result of an earlier run relates to this run.

    Attributes
    ----------
    is_reusable
        It was made from the same voxels with the same settings.
    is_reviewed
        It has edits or a verdict.
    row
        Its row, if neither that nor any file needs an update.
    """

    is_reusable: bool = False
    is_reviewed: bool = False
    software_version: str = ""
    row: Row | None = None


@dataclass(frozen=True, eq=False)
class SubjectProcessor:
    """The settings of a batch, as a callable that processes one subject.

    Attributes
    ----------
    method_or_model
        The method to fit or the model to apply; None for tissue segmentation.
    options, save_options
        Keyword arguments of `workflow`, and of `Result.save`.
    serialized_model
        The model as stored in its file. Digests use this, so that they do not change
        when `Model` gains a field.
    aliases
        See `read_aliases`.
    reusable_names
        The subjects whose existing results are kept.
    """

    method_or_model: Method | Model | None
    options: Mapping[str, Any]
    channels: tuple[str, ...]
    grid: str | None
    save_options: Mapping[str, Any]
    manifest: Manifest
    overwrite: bool
    serialized_model: Mapping[str, Any] | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    reusable_names: frozenset[str] = frozenset()

    def select_files(self, subject: Subject) -> Subject:
        """Return `subject` without the files that `workflow` cannot use."""
        if (
            self.method_or_model is not None
            or self.channels
            or self.options.get("contrasts")
        ):
            return subject.select_channels(self.required_channels)
        excluded_names = [
            name for name in subject.files if parse_image_name(name).is_other_modality
        ]
        if subject.is_listed or len(excluded_names) in (0, len(subject.files)):
            return subject
        note = f"Left out, being of no use for tissues: {quote_names(excluded_names)}."
        files = {
            n: path for n, path in subject.files.items() if n not in excluded_names
        }
        return replace(subject, files=files, notes=(*subject.notes, note))

    def get_directory(self, subject: Subject) -> Path:
        """Return a subject's result directory, which is named for its alias if new."""
        alias = self.aliases.get(subject.name, subject.name)
        uses_name = alias == subject.name or self.manifest.has_entry(
            subject.directory_name
        )
        return self.manifest.output_directory / (
            subject.directory_name if uses_name else alias
        )

    @cached_property
    def settings_digest(self) -> str:
        """A digest of everything but the inputs that determines the labels."""
        options = get_custom_options(
            self.options, get_parameter_defaults(self.workflow)
        )
        method_or_model = self.serialized_model or self.method_or_model
        return digest_values(method_or_model, options, self.channels, self.grid)

    def read_state(self, subject: Subject) -> ResumeState:
        """Compare a subject's earlier result with its inputs and these settings."""
        directory = self.get_directory(subject)
        record = read_record(directory)
        entry = self.manifest.read_subject(directory.name)
        if record is None or subject.error:
            return ResumeState()
        if entry.settings_digest != self.settings_digest:
            return ResumeState()
        file_digest = digest_files(subject.files, subject.regions)
        if not file_digest or file_digest != entry.file_digest:
            digests = self.open_inputs(subject)[1]
            if not entry.input_digest or digests["input_digest"] != entry.input_digest:
                return ResumeState()
            entry = self.manifest.write_subject(directory.name, entry, **digests)
        is_edited = _has_edits(directory, entry)
        is_finished = (
            entry.checksums == compute_checksums(directory)
            and "measures" in (entry.row or ())
            and not _has_moved(subject, directory, record)
            and not self._needs_save(subject, entry, record)
        )
        return ResumeState(
            is_reusable=is_edited or is_complete(directory),
            is_reviewed=is_edited or bool(entry.verdict),
            software_version=entry.software_version,
            row=entry.row if is_finished else None,
        )

    def __call__(self, subject: Subject) -> Row:
        """Update the directory and manifest entry of `subject`; return its row."""
        directory = self.get_directory(subject)
        with lock_output_directory(directory):  # which also recovers from a killed save
            entry = self.manifest.read_subject(directory.name)
            if subject.name in self.reusable_names:
                result, entry = self._update_result(subject, entry)
            else:
                result, entry = self._create_result(subject, entry)
            entry = replace(
                entry,
                measured_images=_describe_measured_images(subject),
                anchors=[str(directory.resolve()), *map(str, result.volume.files[:1])],
            )
            return record_result(
                self.manifest, directory.name, entry, result, subject.measured_files
            )

    def _create_result(
        self, subject: Subject, entry: SubjectEntry
    ) -> tuple[Result, SubjectEntry]:
        """Compute and save a result; clear the verdict if the labels changed."""
        directory = self.get_directory(subject)
        volume, digests = self.open_inputs(subject)
        if not (self.overwrite or self.manifest.has_entry(directory.name)):
            images = [name + suffix for name in MAP_SPECS for suffix in WRITE_SUFFIXES]
            check_output_directory(
                directory, [*RESERVED_FILENAMES, *images, "labels.txt", REPORT_FILENAME]
            )
        elif not self.overwrite and _has_edits(directory, entry):
            raise _make_edit_error(
                directory, "its inputs, the settings or the model have changed"
            )
        options = add_batch_alignment(self.method_or_model, self.options)
        result = self.workflow(volume, **subject.regions, **options)
        result = replace(result, subject=self.aliases.get(subject.name, subject.name))
        judged_digest = entry.labels_digest
        if entry.verdict and not judged_digest:
            with suppress(InputError):
                judged_digest = digest_labels(load_result(directory))
        entry = SubjectEntry(
            verdict=entry.verdict, note=entry.note, labels_digest=judged_digest
        )
        self.manifest.write_subject(directory.name, entry)
        result.save(
            directory,
            **self.save_options,
            measure=subject.measured_files,
            overwrite=True,
        )
        if entry.verdict and digest_labels(result) != judged_digest:
            note = f"Was {entry.verdict} before it was done again. {entry.note}"
            entry = replace(entry, verdict="", note=note.strip())
        return result, replace(
            entry,
            settings_digest=self.settings_digest,
            software_version=__version__,
            **digests,
        )

    def _update_result(
        self, subject: Subject, entry: SubjectEntry
    ) -> tuple[Result, SubjectEntry]:
        """Open a reusable result, and save it again if its files are outdated."""
        directory = self.get_directory(subject)
        volume = subject.open_volume(self.required_channels, self.grid)
        try:
            result = load_result(directory, volume)
        except InputError as error:
            cause = f"cannot be opened with its scans ({str(error).rstrip('.')})"
            raise _make_edit_error(directory, cause) from error
        record = read_record(directory)
        if record is None or not has_identity(directory, entry):
            raise _make_edit_error(directory, "holds another fit now")
        if _has_moved(subject, directory, record):
            _update_paths(subject, directory, record)
            result = load_result(directory, volume)
        if self._needs_save(subject, entry, record):
            name = self.aliases.get(subject.name, subject.name)
            result = replace(result, subject=name)
            result.save(
                directory,
                **self.save_options,
                measure=subject.measured_files,
                overwrite=True,
            )
        return result, entry

    def _needs_save(
        self, subject: Subject, entry: SubjectEntry, record: ResultRecord
    ) -> bool:
        """Return whether the saved files differ from those that are requested."""
        suffix = check_format(self.save_options["format"])
        expected_files = [
            f"{name}{suffix}" for name in ("labels", *self.save_options["maps"])
        ]
        expected_files += [REPORT_FILENAME] * self.save_options["report"]
        images = _describe_measured_images(subject)
        return (
            not set(expected_files) <= set(record.files)
            or self.aliases.get(subject.name, subject.name)
            not in (subject.name, record.subject)
            or bool((entry.row or {}).get("missing_images"))
            or {name: image["digest"] for name, image in images.items()}
            != {name: i.get("digest") for name, i in entry.measured_images.items()}
        )

    def open_inputs(self, subject: Subject) -> tuple[Volume, dict[str, Any]]:
        """Return a subject's volume, and the `SubjectEntry` fields that identify it."""
        file_digest = digest_files(subject.files, subject.regions)
        volume = subject.open_volume(self.required_channels, self.grid)
        voxel_digests = digest_channels(volume)
        channel_digests = {name: [digest] for name, digest in voxel_digests.items()}
        for name, path in subject.files.items():
            # Resampling onto each subject's grid would hide that a file is shared.
            if name in channel_digests and (digest := digest_bytes(path)):
                channel_digests[name].append(digest)
        return volume, {
            "file_digest": file_digest,
            "input_digest": digest_inputs(volume, voxel_digests, subject.regions),
            "channel_digests": channel_digests,
        }

    @property
    def required_channels(self) -> tuple[str, ...]:
        """The requested channels, else the model's; empty for all channels."""
        model_channels = (
            self.method_or_model.channels
            if isinstance(self.method_or_model, Model)
            else ()
        )
        return self.channels or model_channels

    @property
    def workflow(self) -> Callable[..., Result]:
        """The function that computes a result from a volume and options."""
        if self.method_or_model is None:
            return segment_tissues
        if isinstance(self.method_or_model, Model):
            # By path, so that scripts can name the model.
            return partial(apply, self.manifest.output_directory / MODEL)
        return partial(cluster, method=self.method_or_model)


def get_parameter_defaults(function: Callable[..., object]) -> dict[str, object]:
    """Return the default of each optional parameter of `function`."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def get_custom_options(
    options: Mapping[str, Any], defaults: Mapping[str, object]
) -> dict[str, Any]:
    """Return the `options` that are not None and differ from `defaults`, sorted.

    Only these enter digests, so that a new option invalidates no existing result.
    """
    return {
        name: repr(value) if isinstance(value, range | slice) else value
        for name, value in sorted(options.items())
        if value is not None and not (name in defaults and value == defaults[name])
    }


def _has_edits(directory: Path, entry: SubjectEntry) -> bool:
    """Return whether `directory` may hold user edits; damaged files count too."""
    checksums = compute_checksums(directory)
    if not any(checksums):
        return False
    if not entry.checksums:  # the batch was killed before it completed the entry
        record = read_record(directory)
        return record is not None and (
            checksums[-1] not in (0, record.labels_checksum)
            or bool(record.history.edits or record.marks or record.thresholds)
        )
    if all(a in (0, b) for a, b in zip(checksums, entry.checksums, strict=True)):
        return entry.is_edited
    try:
        result = load_result(directory)
    except InputError:
        return True
    digest = digest_result(result, digest_labels(result))
    return digest != entry.original_digest or not has_identity(directory, entry)


def _make_edit_error(directory: Path, cause: str) -> InputError:
    return InputError(
        f"'{directory}' was edited after an earlier batch, and {cause}. It is left as "
        "it is; move it away, or use --overwrite."
    )


def _describe_measured_images(subject: Subject) -> dict[str, dict[str, str]]:
    return {
        name: {"path": str(resolve_path(path)), "digest": digest_image(path)}
        for name, path in subject.measured_files.items()
    }


def _has_moved(subject: Subject, directory: Path, record: ResultRecord) -> bool:
    """Return whether `record` points to other paths than the files of `subject`."""
    if not subject.files:
        return False
    paths = [resolve_path(path) for path in subject.files.values()]
    with suppress(ValueError):  # on Windows, paths on another drive
        relative_paths = [os.path.relpath(p, record.folder) for p in record.sources]
        if paths == [resolve_path(directory / path) for path in relative_paths]:
            return False
    return paths != list(map(Path, record.sources))


def _update_paths(subject: Subject, directory: Path, record: ResultRecord) -> None:
    """Point a result's record to the subject's files; the maps are not rewritten."""
    workflow_call = record.history.verb
    origins: dict[str, Any] = {
        role: Origin.from_source(region)
        for role, region in subject.regions.items()
        if isinstance(region, Path)
        and isinstance(getattr(workflow_call, role, None), Origin)
    }
    record = replace(
        record,
        folder=str(directory.resolve()),
        sources=tuple(str(resolve_path(path)) for path in subject.files.values()),
        measured=tuple(
            (name, str(subject.measured_files.get(name, path)))
            for name, path in record.measured
        ),
        history=replace(record.history, verb=replace(workflow_call, **origins)),
    )
    write_document(directory / RECORD_FILENAME, record)


def call_catching_errors[T](
    function: Callable[[Subject], T], subject: Subject
) -> T | InputError:
    """Return ``function(subject)``, or an `InputError` that describes its failure.

    Only `Cancelled` propagates, so that one subject cannot stop the batch.
    """
    try:
        return function(subject)
    except Cancelled:
        raise
    except Exception as error:
        # Create a new exception: a traceback would keep the subject's volume in memory.
        prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return InputError(f"{prefix}{error}")
