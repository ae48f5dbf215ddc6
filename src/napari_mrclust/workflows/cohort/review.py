"""Review a batch's subjects, and write verdicts and edits to its table."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...core.aliases import PathLike
from ...core.errors import InputError
from ...core.volume import quote_names
from ...io.writing import lock_output_directory
from ...results.result import Result
from ...results.storage.loading import load_result
from .integrity import compute_checksums, digest_fit, digest_image, is_same_identity
from .manifest import INDEX, TABLE, SubjectEntry, read_aliases
from .migration import migrate_table, open_manifest
from .output import (
    build_columns,
    read_identity,
    read_summary,
    read_table,
    record_result,
    write_index,
    write_table,
)
from .table import SubjectSummary, get_review_reasons, sort_by_review_priority

if TYPE_CHECKING:
    import pandas as pd

VERDICTS = ("accepted", "rejected")


def is_cohort(directory: PathLike) -> bool:
    """Return whether `directory` is the output of `batch`."""
    return open_manifest(Path(directory).expanduser()).has_entry(TABLE)


def check_identity(directory: Path) -> None:
    """Refuse a batch's subject directory that holds another subject's result."""
    expected = open_manifest(directory.parent).read_subject(directory.name).identity
    identity = read_identity(directory)
    if expected and identity and not is_same_identity(identity, expected):
        raise InputError(
            f"'{directory}' holds a result of another scan or fit than the batch "
            "saved there."
        )


class Cohort:
    """The output directory of a `batch`, opened for review.

    Every change is written immediately to ``cohort.csv`` and ``index.html``.

    Attributes
    ----------
    folder
        The absolute path of the directory.
    names
        The subjects that have a result, those with warnings first. The order is
        fixed when the cohort is opened.

    Examples
    --------
    >>> cohort = mr.Cohort("cohort")
    >>> worst = cohort.names[0]
    >>> cohort.save(worst, cohort.load(worst).merge([1, 2]))
    >>> cohort.judge(worst, "accepted", "merged two classes")
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not is_cohort(self.folder):
            raise InputError(f"'{folder}' is not the output directory of a batch.")
        self._manifest = open_manifest(self.folder)
        self._read_manifest()
        summaries = list(self._summaries.values())
        ordered = (summaries[i] for i in sort_by_review_priority(self._columns))
        self.names = tuple(summary.name for summary in ordered if summary.row)

    @property
    def table(self) -> pd.DataFrame:
        """The content of ``cohort.csv``."""
        import pandas as pd

        return pd.DataFrame(self._columns).astype({"voxels": "Int64"})

    def __getitem__(self, name: str) -> SubjectSummary:
        """A subject's ``status``, ``error``, ``verdict``, ``note`` and ``edited``."""
        if name not in self._summaries:
            raise InputError(f"'{self.folder}' has no subject '{name}'.")
        return self._summaries[name]

    def doubt(self, name: str) -> str:
        """Return the error, warnings and outlier reason of subject `name`, or ""."""
        return self._review_reasons[self[name].name]

    def load(self, name: str) -> Result:
        """Open the result of subject `name`."""
        directory = self.folder / self._get_finished_summary(name).folder
        check_identity(directory)
        return load_result(directory)

    def judge(self, name: str, verdict: str | None, note: str | None = None) -> None:
        """Set the `verdict` of subject `name`: "accepted", "rejected" or "".

        A `verdict` or `note` of None stays as it is on disk.
        """
        if verdict not in (None, "", *VERDICTS):
            raise InputError(
                f"verdict must be one of {quote_names(VERDICTS)}, got {verdict!r}."
            )
        with self._update_outputs_after():
            if self.is_stale(name):
                with suppress(InputError):  # a damaged result can still be rejected
                    self._update_row(name, self.load(name))
            summary = self[name]
            self._manifest.update_entry(
                summary.folder,
                verdict=summary.verdict if verdict is None else verdict,
                note=summary.note if note is None else str(note),
            )

    def save(self, name: str, result: Result) -> None:
        """Replace the result of subject `name` with `result`, an edit of it.

        This is refused if the subject's directory has changed since `result` was
        loaded; `Result.save` can then write it to another one.
        """
        with self._update_outputs_after():
            directory = self.folder / self._get_finished_summary(name).folder
            entry = self._manifest.read_subject(directory.name)
            identity = _compute_identity(result)
            expected = entry.identity or _compute_identity(self.load(name))
            # Subjects may share a scan and a model, and differ only in their masks.
            other_names = {
                n for c in self._summaries.values() for n in (c.name, c.alias)
            }
            other_names -= {"", name, self[name].alias}
            if result.subject in other_names or not is_same_identity(
                identity, expected
            ):
                raise InputError(
                    f"result is not the result that the batch made for '{name}', nor "
                    "an edit of it; save it to another directory."
                )
            images = _find_measured_images(entry, directory, result)
            result.save(directory, measure=images, overwrite=True)
            record_result(self._manifest, directory.name, entry, result, images)

    def refresh(self) -> None:
        """Update the rows of results that were edited externally, as in ITK-SNAP."""
        errors = []
        with self._update_outputs_after():
            for name, summary in self._summaries.items():
                try:
                    if summary.row and self.is_stale(name):
                        self._update_row(name, self.load(name))
                except InputError as error:  # the other rows are still updated
                    errors.append(error)
        if errors:
            raise errors[0]

    def is_stale(self, name: str) -> bool:
        """Return whether the result of `name` changed after its row was measured."""
        directory = self.folder / self._get_finished_summary(name).folder
        checksums = compute_checksums(directory)
        return checksums != self._manifest.read_subject(directory.name).checksums

    def __repr__(self) -> str:
        return f"<Cohort of {len(self._summaries)} subjects in '{self.folder}'>"

    def _get_finished_summary(self, name: str) -> SubjectSummary:
        if not (summary := self[name]).row:
            raise InputError(f"'{name}' has no result. {summary.error}".strip())
        return summary

    def _update_row(self, name: str, result: Result) -> None:
        directory = self.folder / self[name].folder
        entry = self._manifest.read_subject(directory.name)
        images = _find_measured_images(entry, directory, result)
        record_result(self._manifest, directory.name, entry, result, images)

    @contextmanager
    def _update_outputs_after(self) -> Iterator[None]:
        """Lock and reread the manifest; on exit, rewrite the table and index.

        A batch or another reviewer may have changed the directory since it was read.
        """
        with lock_output_directory(self.folder):
            self._manifest.check_replaceable(INDEX, overwrite=False)
            self._read_manifest()
            if migrate_table(self._manifest, self._summaries.values()):
                self._read_manifest()
            self._manifest.update_entry(TABLE, is_outdated=True)
            yield
            self._read_manifest()
            summaries = list(self._summaries.values())
            write_table(self._manifest, summaries, self._pathology)
            write_index(self._manifest, summaries, self._columns)

    def _read_manifest(self) -> None:
        manifest = self._manifest
        table_entry, aliases = manifest.read_entry(TABLE), read_aliases(manifest)
        self._pathology = bool(table_entry.get("pathology"))
        subjects = table_entry.get("subjects") or read_table(self.folder)
        self._summaries = {
            name: read_summary(manifest, name, directory_name, error, is_done, aliases)
            for name, directory_name, error, is_done in subjects
        }
        summaries = list(self._summaries.values())
        self._columns = build_columns(manifest, summaries, self._pathology)
        self._review_reasons = dict(
            zip(self._summaries, get_review_reasons(self._columns), strict=True)
        )


def refresh_if_outdated(directory: Path) -> None:
    """Update a batch's table after an external edit or an interrupted save."""
    cohort = Cohort(directory)
    is_outdated = open_manifest(cohort.folder).read_entry(TABLE).get("is_outdated")
    if is_outdated or any(map(cohort.is_stale, cohort.names)):
        cohort.refresh()


def _compute_identity(result: Result) -> list[Any]:
    """Return `get_identity` of a result that is in memory."""
    return [digest_fit(result.model), *result.get_source_checksums()]


def _find_measured_images(
    entry: SubjectEntry, directory: Path, result: Result
) -> dict[str, Path]:
    """Find the images to measure, which may have moved with the result or its scan."""
    anchors = list(zip(entry.anchors, [directory, *result.volume.files], strict=False))
    images = {}
    for name, image in entry.measured_images.items():
        candidates = [Path(image["path"])]
        for previous, current in anchors:
            with suppress(ValueError):  # on Windows, a path on another drive
                relative_path = os.path.relpath(image["path"], previous)
                candidates.insert(0, Path(os.path.normpath(current / relative_path)))
        for path in filter(Path.exists, dict.fromkeys(candidates)):
            if "digest" not in image or digest_image(path) == image["digest"]:
                images[name] = path
                break
    return images
