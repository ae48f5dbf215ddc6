"""Digests and checksums that identify a subject's inputs and its saved result."""

from collections.abc import Mapping, Sequence
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np

from ...core.aliases import ImageLike
from ...core.errors import InputError
from ...core.image_names import get_contrast
from ...core.records import to_json
from ...core.volume import Volume
from ...io.formats import NIFTI, get_format
from ...io.images import WRITE_SUFFIXES, read_images
from ...io.loading import as_volume
from ...io.writing import recover_directory
from ...model.model import Model
from ...results.result import Result
from ...results.storage.checksums import compute_volume_digest
from ...results.storage.record import RECORD_FILENAME, ResultRecord
from ...results.storage.revisions import compute_crc32
from ...results.storage.serialization import read_document


def digest_values(*values: object) -> str:
    """Return a digest of records and JSON values."""
    return sha256(to_json(list(values)).encode()).hexdigest()[:32]


def digest_bytes(path: Path) -> str:
    """Return a digest of a file or a directory tree, wherever it is located.

    Empty if `path` is unreadable, or if its format may store voxels in other files.
    """
    if path.is_dir():
        walk = path.walk()  # a link to a directory fails as a file would
        files = sorted(parent / name for parent, _, names in walk for name in names)
    elif get_format(path) is NIFTI and ".nii" in path.name.lower():
        files = [path]
    else:
        return ""
    digests = []
    try:
        for file in files:
            with file.open("rb") as stream:
                content = file_digest(stream, "sha256").hexdigest()
            digests.append((file.relative_to(path).as_posix(), content))
    except OSError:  # reading the image will report the cause
        return ""
    return digest_values(digests)


def digest_image(image: ImageLike) -> str:
    """Return a digest of an image's voxels and affine; empty if it has none."""
    try:
        volumes = read_images(image) if isinstance(image, Path) else [as_volume(image)]
        return digest_values(
            [(compute_volume_digest(v), _get_geometry(v)) for v in volumes]
        )
    except InputError:
        return ""


def digest_channels(volume: Volume) -> dict[str, str]:
    """Return a digest of each channel's voxels, by name."""
    return {name: compute_volume_digest(volume.select(name)) for name in volume.names}


def digest_files(files: Mapping[str, Path], regions: Mapping[str, ImageLike]) -> str:
    """Return a digest of a subject's input bytes; empty unless all are in files."""
    digests = {name: digest_bytes(path) for name, path in files.items()}
    region_digests = {
        role: digest_bytes(r)
        if isinstance(r, Path)
        else r
        if isinstance(r, str)
        else ""
        for role, r in regions.items()
    }
    is_complete = files and all(digests.values()) and all(region_digests.values())
    return digest_values(digests, region_digests) if is_complete else ""


def digest_inputs(
    volume: Volume, channel_digests: Mapping[str, str], regions: Mapping[str, ImageLike]
) -> str:
    """Return a digest of a scan and its regions; empty if a region is no image."""
    channels = [
        (get_contrast(n) or n.casefold(), d) for n, d in channel_digests.items()
    ]
    region_digests = {
        role: region if isinstance(region, str) else digest_image(region)
        for role, region in regions.items()
    }
    if not all(region_digests.values()):
        return ""
    return digest_values(channels, _get_geometry(volume), region_digests)


def digest_labels(result: Result) -> str:
    """Return a digest of the label voxels."""
    labels = result.raster("labels")
    return compute_volume_digest(Volume({"labels": labels}, result.volume.grid))


def digest_result(result: Result, labels_digest: str) -> str:
    """Return a digest of everything in a result that a user can edit."""
    return digest_values(
        labels_digest, result.model.steps, result.marks, result.thresholds
    )


def _get_geometry(volume: Volume) -> list[object]:
    # Rounded, since formats store the affine at different precisions.
    return [volume.shape, (np.round(volume.grid.affine, 3) + 0.0).tolist()]


def read_record(directory: Path) -> ResultRecord | None:
    """Return a result's record, or None if it is missing or damaged.

    An interrupted save is completed or rolled back first, so call this before
    inspecting any other file of the directory.
    """
    recover_directory(directory)
    try:
        return read_document(directory / RECORD_FILENAME, ResultRecord)
    except InputError:
        return None


def compute_checksums(directory: Path) -> list[int]:
    """Return the checksums of the record, model and labels; 0 for a missing file."""
    record = read_record(directory)
    suffixes = [record.suffix] if record else WRITE_SUFFIXES
    labels_checksum = sum(compute_crc32(directory / f"labels{s}") for s in suffixes)
    checksums = [
        compute_crc32(directory / name) for name in (RECORD_FILENAME, "model.json")
    ]
    return [*checksums, labels_checksum]


def is_complete(directory: Path) -> bool:
    """Whether every file of a result exists."""
    record = read_record(directory)
    return record is not None and all((directory / n).exists() for n in record.files)


def get_identity(model: Model, record: ResultRecord) -> list[Any]:
    """Return the digests of a result's fit and scan, which edits do not change."""
    return [digest_fit(model), record.fingerprint, record.digest]


def digest_fit(model: Model) -> str:
    """Return a digest of the fitted centres, which is independent of the format."""
    return digest_values(model.fit.rule.centers.tolist())


def is_same_identity(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Compare two identities. Results of format 1 have no digest of all voxels."""
    return len(first) == len(second) and all(
        a == b or None in (a, b) or "" in (a, b)
        for a, b in zip(first, second, strict=True)
    )
