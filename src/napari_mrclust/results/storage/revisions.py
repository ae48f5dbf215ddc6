"""Detect that a saved directory changed after a result was loaded or saved."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from pathlib import Path

from ...core.errors import InputError
from ...io.formats import ZARR_METADATA
from ...io.images import WRITE_SUFFIXES

_LABEL_FILES = tuple(f"labels{suffix}" for suffix in WRITE_SUFFIXES)


class SaveConflictError(InputError):
    """Saving would discard changes that another writer made to the directory."""


def list_zarr_members(store: Path) -> list[Path]:
    """List the metadata files and pyramid levels of the Zarr `store`."""
    return [p for p in store.glob("*") if p.name in ZARR_METADATA or p.name.isdigit()]


def list_files(path: Path) -> list[Path]:
    """List a file or a tree's files, without user files in a Zarr label store."""
    is_label_store = path.name in _LABEL_FILES and (path / "0").is_dir()
    roots = list_zarr_members(path) if is_label_store else [path]
    files = (p for root in roots for p in (root, *root.rglob("*")) if p.is_file())
    return sorted(files, key=Path.as_posix)


def compute_digest(paths: Iterable[Path]) -> str:
    """Hash the contents of files and directory trees; missing paths add nothing."""
    digest = sha256()
    for path in paths:
        for file in list_files(path):
            with file.open("rb") as stream:
                digest.update(file_digest(stream, sha256).digest())
    return digest.hexdigest()[:32]


def compute_crc32(path: Path) -> int:
    """Return the CRC-32 of the file at `path`, or of all files in that directory."""
    checksum = 0
    for file in list_files(path):
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def read_revision(directory: Path) -> str | None:
    """Hash a saved result's record, model and labels; None if all are missing."""
    paths = [directory / name for name in ("result.json", "model.json", *_LABEL_FILES)]
    return compute_digest(paths) if any(map(Path.exists, paths)) else None


@dataclass(frozen=True, eq=False)
class RevisionTracker:
    """The last revision that a result loaded from, or saved to, each directory.

    Results derived by edits share one tracker. A directory is looked up by its
    `ResultRecord.directory_id`, which survives a move, and by its path, which survives
    deleting and recreating it.
    """

    _revisions: dict[Path | str | None, str | None] = field(default_factory=dict)

    def set_revision(
        self, directory: Path, directory_id: str, revision: str | None
    ) -> None:
        """Record that the result includes everything in this `revision`."""
        self._revisions[directory.resolve()] = self._revisions[directory_id] = revision

    def check_revision(self, directory: Path, directory_id: str | None) -> None:
        """Raise `SaveConflictError` if a tracked `directory` has another revision."""
        keys = self._revisions.keys() & {directory.resolve(), directory_id}
        expected = {self._revisions[key] for key in keys}
        if expected and read_revision(directory) not in {None, *expected}:
            raise SaveConflictError(
                f"'{directory}' was changed by another save or another program after "
                "this result was loaded or last saved. Save to a different directory "
                "to keep both versions."
            )
