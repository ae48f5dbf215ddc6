"""Find subjects in a tree with one directory for each subject or each image type."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.image_names import (
    find_explicit_conflict,
    find_grouping_ambiguity,
    find_name_conflict,
    find_subject_mismatch,
    get_contrast,
    get_template_space,
    parse_image_name,
)
from ..core.image_roles import ImageRole, classify_image, is_mask_name, is_phase_name
from ..core.volume import make_unique_names, quote_names
from ..io import directories
from ..io.formats import PICTURE, get_format, is_label_image, iter_dicom_files
from ..io.images import can_read, read_images
from .subject import DEFAULT_CHANNEL, Subject, filter_subdirectories, sort_by_contrast

_SERIES_DIRECTORY = re.compile(r"(series|se|s)?[\W_]*\d+.*", re.IGNORECASE)
"""Directory names that scanners and archives give to the series of a study."""
_GROUP_DIRECTORY = re.compile(
    r"(group|site|cohort|scanner|scan|run|rater)[\W_]*\d+", re.IGNORECASE
)
"""Numbered directory names that denote a group of subjects."""
_AMBIGUITY_HINT = (
    "List the subjects in a CSV file, or name the channels with --channels."
)
_MAX_EXAMPLE_COUNT = 3
"""Maximum number of subjects in an error message; twice as many channels are shown."""

type PathPredicate = Callable[[Path], bool]


def find_directory_subjects(
    root: Path, subdirectories: list[Path], is_saved_result: PathPredicate
) -> list[Subject]:
    """Return the subjects in the `subdirectories` of `root`, in either layout."""
    subjects = [
        read_subject_directory(directory.name, directory, is_saved_result)
        for directory in subdirectories
    ]
    image_directories = [
        s.directory for s in subjects if s.directory and (s.files or s.optional_files)
    ]
    if all(
        directories.is_image_type_name(f.name) or f.name.lower() == "images"
        for f in image_directories
    ):
        entries = {
            directory: _list_images(directory) for directory in image_directories
        }
        stems = [
            directories.get_stem(path) for paths in entries.values() for path in paths
        ]
        if not all(map(directories.is_image_type_name, stems)):
            return _group_across_directories(root, entries)
    if not any(subject.files for subject in subjects):
        raise InputError(
            f"'{root}' is not a BIDS folder, and has no subfolders with images; "
            "give each subject its own directory, or list them in a CSV file."
        )
    return subjects


def read_subject_directory(
    name: str, directory: Path, is_saved_result: PathPredicate
) -> Subject:
    """Return the subject with the images, else the DICOM series, in `directory`.

    Subdirectories for which `is_saved_result` is true are skipped.
    """
    try:
        files = directories.list_image_files(directory)
        paths_by_channel = _key_by_channel(name, files)
        masks = {
            key: path
            for key, path in paths_by_channel.items()
            if is_mask_file(key, path)
        }
        scans = {
            key: path for key, path in paths_by_channel.items() if key not in masks
        }
        if get_format(directory) or directories.is_slice_sequence(files):
            scans = {DEFAULT_CHANNEL: directory}
        elif all(get_format(path) is PICTURE for path in scans.values()):
            subdirectories = [
                f
                for f in filter_subdirectories(directory.iterdir())
                if not is_saved_result(f)
            ]
            series = _key_by_channel(name, [f for f in subdirectories if can_read(f)])
            series = {
                key: path for key, path in series.items() if not is_mask_name(key)
            }
            is_named = all(get_contrast(key) or is_phase_name(key) for key in series)
            if series and (masks or is_named):
                scans = series
            elif not masks and any(iter_dicom_files(directory)):
                scans = {DEFAULT_CHANNEL: directory}
    except (OSError, InputError) as error:
        return Subject(name, error=str(error))
    return create_subject(
        name, sort_by_contrast(scans), masks, directory=directory, is_inferred=True
    )


def create_subject(
    name: str, scans: dict[str, Path], masks: dict[str, Path], **fields: Any
) -> Subject:
    """Return a subject whose masks and phase images are used only on request."""
    phases = {key: path for key, path in scans.items() if is_phase_name(key)}
    return Subject(
        name,
        {key: path for key, path in scans.items() if key not in phases},
        masks | phases,
        mask_names=tuple(
            k for k, p in masks.items() if not directories.is_result_map(p)
        ),
        **fields,
    )


def _key_by_channel(subject_name: str, files: list[Path]) -> dict[str, Path]:
    return dict(zip(derive_channel_names(subject_name, files), files, strict=True))


def is_mask_file(channel: str, path: Path) -> bool:
    """Return whether the image at `path`, named `channel`, is a mask."""
    # Classify the channel name, not the stem: in lesion07_t1, "lesion" names the
    # subject.
    if is_mask_name(channel) or directories.is_result_map(path) or is_label_image(path):
        return True
    if classify_image(channel) is not ImageRole.REGION:
        return False
    try:
        return directories.contains_mask(read_images(path)[0])
    except InputError:
        return False  # opening the subject reports the cause


def split_masks(images: dict[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Split `images` into scans and masks."""
    masks = {key: path for key, path in images.items() if is_mask_file(key, path)}
    return {key: path for key, path in images.items() if key not in masks}, masks


def derive_channel_names(subject_name: str, files: list[Path]) -> list[str]:
    """Return the stems of `files` without `subject_name` and their common prefix."""
    subject_pattern = re.compile(
        rf"^{re.escape(subject_name)}[\W_]+|[\W_]+{re.escape(subject_name)}$", re.I
    )
    names = [
        subject_pattern.sub("", directories.get_stem(file))
        or directories.get_stem(file)
        for file in files
    ]
    common_prefix = re.sub(r"[^\W_]*$", "", os.path.commonprefix(names))  # noqa: RUF071
    suffixes = [name.removeprefix(common_prefix) for name in names]
    can_strip_prefix = all(
        name[:1].isalpha() for name in suffixes
    ) and not get_contrast(common_prefix)
    return make_unique_names(suffixes if can_strip_prefix and len(names) > 1 else names)


def check_groupings(
    subjects: Sequence[Subject], channels: Sequence[str]
) -> list[Subject]:
    """Set the error of each subject whose files may belong to several subjects.

    Raise `InputError` if that applies to at least half of the inferred subjects, since
    the layout itself is then ambiguous.
    """
    inferred_subjects = [
        s for s in subjects if s.is_inferred and s.files and not s.error
    ]
    common_channels = _find_common_channels(inferred_subjects)
    ambiguities = {
        s: reason
        for s in inferred_subjects
        if (reason := _find_ambiguity(s, common_channels, channels))
    }
    if ambiguities and 2 * len(ambiguities) >= len(inferred_subjects):
        raise InputError(
            _describe_ambiguity(list(ambiguities), next(iter(ambiguities.values())))
        )
    return [
        replace(s, error=_describe_ambiguity([s], ambiguities[s], " "))
        if s in ambiguities
        else s
        for s in subjects
    ]


def _find_common_channels(subjects: Sequence[Subject]) -> set[str]:
    """Return the channel names of most `subjects`, counting only certain subjects.

    A directory is certainly a subject if it is numbered, or if a prefix or its own name
    was stripped from its file names.
    """
    counts = Counter(
        name
        for s in subjects
        for name, path in s.files.items()
        if _is_numbered(s.name) or directories.get_stem(path) != name
    )
    return {name for name, n in counts.items() if n > max(1, len(subjects) / 2)}


def _is_numbered(name: str) -> bool:
    """Return whether `name` is a numbered subject, such as p01, and not a group."""
    return any(
        map(str.isdigit, parse_image_name(name).subject)
    ) and not _GROUP_DIRECTORY.fullmatch(name)


def _find_ambiguity(
    subject: Subject, common_channels: set[str], channels: Sequence[str]
) -> str:
    """Return why the files of `subject` may not be its channels, or ""."""
    files = subject.select_channels(channels).files
    stems = [
        directories.get_stem(path) for path in _list_grouped_paths(subject, channels)
    ]
    for a, b in combinations(map(parse_image_name, stems), 2):
        if reason := find_explicit_conflict(a, b):
            return f"'{a.text}' and '{b.text}' {reason}"
    if DEFAULT_CHANNEL in files or set(files) == set(channels):
        return ""
    if all(p.is_dir() and _SERIES_DIRECTORY.fullmatch(p.name) for p in files.values()):
        return ""
    assert subject.directory is not None
    if reason := find_subject_mismatch(stems, subject.directory.name):
        return reason
    if channels and len(files) == len(channels):
        return find_name_conflict(list(files), allow_series_numbers=True)
    return find_grouping_ambiguity(
        list(files), common_channels, allow_series_numbers=True
    )


def _list_grouped_paths(subject: Subject, channels: Sequence[str] = ()) -> list[Path]:
    """Return the files of `subject`, or the subdirectories of its only directory."""
    only_path = subject.files.get(DEFAULT_CHANNEL)
    if only_path and only_path.is_dir():
        return filter_subdirectories(only_path.iterdir())
    return list(subject.select_channels(channels).files.values())


def _describe_ambiguity(
    subjects: Sequence[Subject], reason: str, separator: str = "\n  "
) -> str:
    """Return an error that shows `subjects` as grouped, and as split by name."""
    as_one_subject, as_many_subjects = [], []
    for subject in subjects:
        stems = [directories.get_stem(path) for path in _list_grouped_paths(subject)]
        as_one_subject.append(
            f"'{subject.name}' with the channels {_abbreviate_list(stems)}"
        )
        groups: dict[object, list[str]] = {}
        for parsed in map(parse_image_name, stems):
            key = (
                parsed.subject,
                parsed.session,
                get_template_space(parsed),
                parsed.entities.get("chunk"),
            )
            groups.setdefault(key, []).append(parsed.text)
        stem_groups = groups.values() if len(groups) > 1 else ([stem] for stem in stems)
        as_many_subjects += [
            f"{_abbreviate_list(group)} in '{subject.name}'" for group in stem_groups
        ]
    interpretations = [
        f"({n}) {len(descriptions)} subject{'s' * (len(descriptions) > 1)}: "
        f"{'; '.join(descriptions[:_MAX_EXAMPLE_COUNT])}"
        f"{'; ...' if len(descriptions) > _MAX_EXAMPLE_COUNT else '.'}"
        for n, descriptions in enumerate((as_one_subject, as_many_subjects), 1)
    ]
    if len(as_many_subjects) == len(as_one_subject):
        return f"{reason}; move or rename it, or list the subjects in a CSV file."
    return separator.join(
        [
            f"The files can be read in two ways, since {reason}:",
            *interpretations,
            _AMBIGUITY_HINT,
        ]
    )


def _abbreviate_list(names: Sequence[str]) -> str:
    """Return the first `names`, quoted, with an ellipsis if there are more."""
    return quote_names(names[: 2 * _MAX_EXAMPLE_COUNT]) + ", ..." * (
        len(names) > 2 * _MAX_EXAMPLE_COUNT
    )


def _list_images(directory: Path) -> list[Path]:
    """Return the image files in `directory`, or else its DICOM subdirectories."""
    inner = filter_subdirectories(directory.iterdir())
    return directories.list_image_files(directory) or [f for f in inner if can_read(f)]


def _group_across_directories(
    root: Path, entries: dict[Path, list[Path]]
) -> list[Subject]:
    """Return the subjects of a layout by image type, as in T1/p0.nii, T2/p0.nii."""
    files_by_subject: dict[str, dict[str, Path]] = {}
    for directory, paths in entries.items():
        for path in paths:
            name = _strip_image_type(directories.get_stem(path), directory.name)
            if parse_image_name(
                name
            ).contrast or directory.name in files_by_subject.get(name, {}):
                raise InputError(
                    f"'{root}' can be read in two ways: (1) '{directory.name}' is an "
                    f"image type, and '{path.name}' in it a subject; (2) "
                    f"'{directory.name}' is a subject or visit, and '{path.name}' its "
                    "channel. List the subjects in a CSV file."
                )
            files_by_subject.setdefault(name, {})[directory.name] = path
    return [
        create_subject(
            name, *split_masks(sort_by_contrast(files_by_subject[name])), directory=root
        )
        for name in (
            path.name
            for path in directories.sort_naturally(map(Path, files_by_subject))
        )
    ]


def _strip_image_type(stem: str, directory_name: str) -> str:
    """Return `stem` without a first or last word that repeats `directory_name`."""
    directory = parse_image_name(directory_name)
    for pattern in (
        r"(?P<name>.+)[-_ ](?P<word>.+)",
        r"(?P<word>.+?)[-_ ](?P<name>.+)",
    ):
        if match := re.fullmatch(pattern, stem):
            parsed_word = parse_image_name(match["word"])
            if (directory.kind and parsed_word.kind == directory.kind) or (
                is_mask_name(directory_name) and is_mask_name(match["word"])
            ):
                return match["name"]
    return stem
