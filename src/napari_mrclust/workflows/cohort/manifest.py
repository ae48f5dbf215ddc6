"""The manifest: what a batch has written, for resuming and review."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from ...core.errors import InputError
from ...io.atomic import write_text
from ...io.formats import is_dicom, iter_dicom_files
from ...subjects.subject import MANIFEST_DIRECTORY

MANIFEST_VERSION = 2
"""The version of the entries written; `migration` upgrades older ones."""
TABLE, MODEL, SWEEP, INDEX = "cohort.csv", "model.json", "sweep.csv", "index.html"
BATCH_FILES = (TABLE, MODEL, SWEEP, INDEX)

_ALIASES_ENTRY = ".aliases"
"""The name of the entry for aliases; no subject's directory starts with a dot."""
_MAX_SEARCHED_ENTRIES = 300
"""Maximum number of directory entries searched for a DICOM file, per path."""


@dataclass(frozen=True)
class SubjectEntry:
    """The manifest's entry for one subject's result directory.

    Attributes
    ----------
    settings_digest, input_digest
        Of the settings, and of the voxels and geometry of the scan and its regions.
        Empty while the result is being replaced.
    file_digest
        Of the input files' bytes. While it matches, the voxels need no decoding.
    channel_digests
        For each channel, digests by which to find it in other subjects.
    identity
        `get_identity` of the result, which edits do not change.
    original_digest
        Of the result before any edit; empty if unknown.
    checksums, labels_digest, is_edited
        The state of the directory when `row` was measured.
    measured_images
        The ``path`` and ``digest`` of each image to measure, by name.
    anchors
        The result's directory and first source file when those paths were valid.
    software_version
        Of the package that made the result; empty for 0.1.0.
    legacy_keys
        The keys of manifest version 1, until a batch has verified them.
    """

    settings_digest: str = ""
    input_digest: str = ""
    file_digest: str = ""
    channel_digests: dict[str, list[str]] = field(default_factory=dict)
    identity: list[Any] = field(default_factory=list)
    original_digest: str = ""
    checksums: list[int] = field(default_factory=list)
    labels_digest: str = ""
    is_edited: bool = False
    measured_images: dict[str, dict[str, str]] = field(default_factory=dict)
    anchors: list[str] = field(default_factory=list)
    row: dict[str, Any] | None = None
    verdict: str = ""
    note: str = ""
    software_version: str = ""
    legacy_keys: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    """One JSON file for each file or directory that a batch wrote or began.

    An entry is created before its output is written and completed afterwards, so
    a kill leaves each output either complete or marked to be made again.

    Attributes
    ----------
    output
        The output directory of the batch.
    upgrade_entry
        Converts an entry of an older version, given the path of the output that it
        describes. `migration.open_manifest` supplies it.
    """

    output_directory: Path
    upgrade_entry: Callable[[dict[str, Any], Path], dict[str, Any]]

    def has_entry(self, name: str) -> bool:
        """Whether a batch has written the output `name`, and so may replace it."""
        return self._get_path(name).is_file()

    def read_entry(self, name: str) -> dict[str, Any]:
        """Return an entry in the current version; empty if missing or damaged."""
        try:
            entry = dict(json.loads(self._get_path(name).read_bytes()))
            version = int(entry.pop("version", 1))
        except OSError, ValueError, TypeError:
            return {}
        if version > MANIFEST_VERSION:
            raise InputError(
                f"'{self._get_path(name)}' has manifest version {version}, and this "
                f"release reads up to {MANIFEST_VERSION}; upgrade napari-mrclust."
            )
        if version == 1:
            return self.upgrade_entry(entry, self.output_directory / name)
        return entry

    def write_entry(self, name: str, **fields: Any) -> None:
        """Replace an entry."""
        text = json.dumps({"version": MANIFEST_VERSION, **fields})
        write_text(self._get_path(name), text)

    def update_entry(self, name: str, **fields: Any) -> None:
        """Set some fields of an entry, which is created if it is missing."""
        self.write_entry(name, **self.read_entry(name) | fields)

    def read_subject(self, directory_name: str) -> SubjectEntry:
        """Return a subject's entry; all defaults if it has none."""
        return SubjectEntry(**self.read_entry(directory_name))

    def write_subject(
        self, directory_name: str, entry: SubjectEntry, **changes: Any
    ) -> SubjectEntry:
        """Store and return `entry` with `changes` applied."""
        entry = replace(entry, **changes)
        self.write_entry(directory_name, **asdict(entry))
        return entry

    def remove_file(self, name: str) -> None:
        """Delete an output file and its entry, if a batch wrote it."""
        if self.has_entry(name):
            (self.output_directory / name).unlink(missing_ok=True)
            self._get_path(name).unlink()

    def check_replaceable(self, name: str, overwrite: bool) -> None:
        """Refuse to replace a file that no batch wrote, unless `overwrite`."""
        if (self.output_directory / name).exists() and not (
            overwrite or self.has_entry(name)
        ):
            raise InputError(
                f"'{self.output_directory}' already holds a '{name}' that no batch "
                "made; choose another folder, or use --overwrite."
            )

    def get_thumbnail_path(self, directory_name: str) -> Path:
        """Return the file of a subject's thumbnails for the index page."""
        return self.output_directory / MANIFEST_DIRECTORY / f"{directory_name}.html"

    def _get_path(self, name: str) -> Path:
        return self.output_directory / MANIFEST_DIRECTORY / f"{name}.json"


def read_aliases(manifest: Manifest) -> dict[str, str]:
    """Return the name that pages show for each DICOM subject, which may be its own."""
    return dict(manifest.read_entry(_ALIASES_ENTRY).get("aliases", {}))


def assign_aliases(
    manifest: Manifest, paths_by_name: Mapping[str, Iterable[Path]]
) -> dict[str, str]:
    """Give an alias to each subject whose name identifies its DICOM patient.

    Return the updated `read_aliases`. An alias is never changed or reused. Aliases are
    serial numbers, since a digest of a name can be reversed by guessing.
    """
    previous = read_aliases(manifest)
    aliases = dict(previous)
    used_names = {name.casefold() for name in (*paths_by_name, *aliases.values())}
    candidates = (f"subject-{number:03d}" for number in count(1))
    unused_aliases = (
        a for a in candidates if a not in used_names and not manifest.has_entry(a)
    )
    for name, paths in paths_by_name.items():
        if aliases.get(name, name) == name and (files := _find_dicom_files(paths)):
            is_identifying = any(_is_identifying(name, file) for file in files)
            aliases[name] = next(unused_aliases) if is_identifying else name
    if aliases != previous:
        manifest.write_entry(_ALIASES_ENTRY, aliases=aliases)
    return aliases


def _find_dicom_files(paths: Iterable[Path]) -> list[Path]:
    """Return the first DICOM file at or below each path that has one."""
    files = []
    for path in paths:
        try:
            file = next(iter_dicom_files(path, _MAX_SEARCHED_ENTRIES), None)
            files += [path] if is_dicom(path) else [file] if file else []
        except OSError:  # opening the subject will report the cause
            continue
    return files


def _is_identifying(name: str, file: Path) -> bool:
    """Return whether `name` contains the patient's name or ID in the DICOM `file`."""
    try:
        from ...io.formats.dicom.headers import remove_patient_identifiers

        remainder = remove_patient_identifiers(name, file)
    except Exception:  # without a readable header, any name may be the patient's
        return True
    return sum(map(str.isalnum, remainder)) < sum(map(str.isalnum, name))
