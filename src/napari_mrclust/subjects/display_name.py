"""Derive a subject's display name from the paths of a volume's files."""

import re
from itertools import takewhile
from pathlib import Path

from ..core.image_names import parse_image_name
from ..core.volume import Volume
from ..io.directories import get_stem, is_image_type_name
from ..io.formats import get_format, is_dicom, iter_dicom_files

_GENERIC_DIRECTORY_NAMES = (
    "anat",
    "dicom",
    "nifti",
    "images",
    "scans",
    "raw",
    "rawdata",
    "data",
)


def infer_subject_name(volume: Volume) -> str:
    """Return a subject name for a report's title; empty if `volume` has no files."""
    if not (volume.files and volume.files[0].exists()):
        return ""
    first = volume.files[0]
    parsed = parse_image_name(get_stem(first))
    if "sub" in parsed.entities:
        return "_".join(
            f"{k}-{parsed.entities[k]}" for k in ("sub", "ses") if k in parsed.entities
        )
    dicom_file = first if is_dicom(first) else next(iter_dicom_files(first, 300), None)
    is_series = dicom_file is not None and len(volume.files) > 1
    if get_format(first) and not dicom_file and parsed.subject:
        tokenized_stems = (
            re.split(r"(?=[\W_])", get_stem(path)) for path in volume.files
        )
        common_prefix = takewhile(
            lambda tokens: len(set(tokens)) == 1, zip(*tokenized_stems, strict=False)
        )
        name = "".join(tokens[0] for tokens in common_prefix) or get_stem(first)
    else:
        is_subject_directory = first.is_dir() and not (get_format(first) or is_series)
        name = _find_subject_directory_name(
            first if is_subject_directory else first.parent
        )
    return name if dicom_file is None else _remove_patient_name(name, dicom_file)


def _find_subject_directory_name(directory: Path) -> str:
    """Return the nearest directory name that is not generic, with any session."""
    if directory.name and (
        is_image_type_name(directory.name)
        or directory.name.lower() in _GENERIC_DIRECTORY_NAMES
    ):
        return _find_subject_directory_name(directory.parent)
    parsed = parse_image_name(directory.name)
    if parsed.session and not parsed.subject:
        return (
            f"{_find_subject_directory_name(directory.parent)} {directory.name}".strip()
        )
    return directory.name


def _remove_patient_name(name: str, file: Path) -> str:
    """Remove the patient in the DICOM `file` from `name`, as PACS exports need."""
    from ..io.formats.dicom.headers import remove_patient_identifiers

    return remove_patient_identifiers(name, file)
