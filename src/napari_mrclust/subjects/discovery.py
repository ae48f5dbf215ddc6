"""Find the subjects in any input of `batch`, and assign their regions."""

import glob
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.aliases import MaskLike, PathLike, VolumeLike
from ..core.errors import InputError
from ..core.image_roles import is_phase_name
from ..core.volume import quote_names
from ..io import directories
from ..io.images import can_read
from ..io.loading import as_volume
from .bids import find_bids_subjects, is_bids
from .layouts import (
    PathPredicate,
    check_groupings,
    create_subject,
    derive_channel_names,
    find_directory_subjects,
    read_subject_directory,
    split_masks,
)
from .subject import DEFAULT_CHANNEL, REGION_ROLES, Subject, filter_subdirectories
from .subject_list import SubjectListEntry, read_subject_list

type SubjectsLike = PathLike | Sequence[PathLike] | Mapping[str, VolumeLike]
"""A cohort's directory or CSV file, each subject's path, or images by subject name."""

type RegionsLike = MaskLike | Mapping[str, MaskLike]
"""One region or file pattern for all subjects, or regions by subject name."""


def find_subjects(
    source: SubjectsLike,
    mask: RegionsLike,
    output_directory: Path,
    channels: Sequence[str] = (),
    reference_region: RegionsLike = None,
    measured_names: Sequence[str] = (),
    lesion_mask: RegionsLike = None,
    expects_mask: bool = False,
    *,
    builtin_masks: Collection[str],
    is_saved_result: PathPredicate,
) -> list[Subject]:
    """Return the subjects of `source`, each with its channels and regions.

    Parameters
    ----------
    source, mask, channels, reference_region, lesion_mask
        As for `batch`.
    output_directory
        The output of the batch, which is not searched.
    measured_names
        The images to measure and not to cluster.
    expects_mask
        Without `mask`, an unused mask in a subject list is an error. If true, so is
        one in a subject's directory.
    builtin_masks
        The values of `mask` that name an algorithm, such as "brain", and not a file.
    is_saved_result
        Identifies the subdirectories that are results and not image series.
    """
    if isinstance(source, str | os.PathLike):
        subjects = _find_in_path(
            Path(source).expanduser().absolute(),
            output_directory,
            mask,
            is_saved_result,
        )
    elif isinstance(source, Mapping):
        subjects = [
            _create_explicit_subject(str(name), images, is_saved_result)
            for name, images in source.items()
        ]
    elif isinstance(source, list | tuple) and _are_paths(source):
        paths = [Path(path).expanduser().absolute() for path in source]
        subjects = [
            _create_explicit_subject(directories.get_stem(path), path, is_saved_result)
            for path in paths
        ]
    else:
        raise InputError(
            "subjects must be a directory, a CSV file, a list of paths, or a dict from "
            f"subject names to images, got {type(source).__name__}."
        )
    if not subjects:
        raise InputError("There are no subjects.")
    counts = Counter(subject.directory_name.casefold() for subject in subjects)
    if duplicate_names := [
        s.name for s in subjects if counts[s.directory_name.casefold()] > 1
    ]:
        raise InputError(
            f"Subject '{duplicate_names[0]}' is listed more than once; subject names "
            "must be unique, ignoring case."
        )
    for role, region in zip(
        REGION_ROLES, (mask, reference_region, lesion_mask), strict=True
    ):
        subjects = _assign_regions(subjects, role, region, builtin_masks)
    subjects = [
        _exclude_region_files(s).select_measured_files(measured_names, channels)
        for s in subjects
    ]
    if mask is None:
        for subject in (s for s in subjects if s.is_listed or expects_mask):
            _check_masks_are_used(subject.select_channels(channels))
    if isinstance(mask, Mapping) or mask is None:
        exempt_names = set(map(str, mask or ()))
        if any(subject.mask is not None for subject in subjects):
            subjects = [
                s if s.name in exempt_names else _require_mask(s) for s in subjects
            ]
    if not channels:
        subjects = [_add_phase_note(subject) for subject in subjects]
    return check_groupings(subjects, channels)


def _check_masks_are_used(subject: Subject) -> None:
    """Refuse masks that no argument selects, since the whole scan would be used."""
    used_paths = [
        *subject.files.values(),
        *subject.measured_files.values(),
        *(region for region in subject.regions.values() if isinstance(region, Path)),
    ]
    unused = [
        key
        for key in subject.mask_names
        if subject.optional_files[key] not in used_paths
    ]
    if unused and not subject.error:
        raise InputError(
            f"Subject '{subject.name}' has masks that no option selects: "
            f"{quote_names(unused)}. Give --mask '{unused[0]}' to work inside it, or "
            "--mask auto to ignore it."
        )


def _require_mask(subject: Subject) -> Subject:
    """Return `subject` with an error if it has no mask."""
    if subject.mask is not None or subject.error:
        return subject
    return replace(
        subject,
        error="The mask is blank for this subject, although others have one; give "
        "its mask, or --mask auto to find one in its scan.",
    )


def _add_phase_note(subject: Subject) -> Subject:
    if not (phase_names := list(filter(is_phase_name, subject.optional_files))):
        return subject
    note = f"Skipped as phase, real or imaginary images: {quote_names(phase_names)}."
    return replace(subject, notes=(*subject.notes, note))


def _find_in_path(
    path: Path,
    output_directory: Path,
    mask: RegionsLike,
    is_saved_result: PathPredicate,
) -> list[Subject]:
    """Return the subjects of the subject list, BIDS dataset or directory at `path`."""
    if not path.exists():
        raise InputError(f"'{path}' does not exist.")
    if not path.is_dir():
        entries = read_subject_list(path)
        mask_column = entries[0].mask_column if entries else ""
        if mask is None and mask_column and not any(e.mask for e in entries):
            raise InputError(
                f"Column '{mask_column}' of '{path}' is blank; fill it in or remove it."
            )
        selects_column = isinstance(mask, str | os.PathLike) and any(
            str(mask) in (*entry.images, mask_column) for entry in entries
        )
        return [_create_listed_subject(entry, selects_column) for entry in entries]
    if path.resolve() == output_directory.resolve():
        raise InputError(
            f"'{path}' contains the subjects; choose another output directory."
        )
    if is_bids(path):
        return find_bids_subjects(path)
    subdirectories = filter_subdirectories(path.iterdir())
    resolved_output = output_directory.resolve()
    subdirectories = [
        f for f in subdirectories if not resolved_output.is_relative_to(f.resolve())
    ]
    return find_directory_subjects(path, subdirectories, is_saved_result)


def _create_listed_subject(entry: SubjectListEntry, selects_column: bool) -> Subject:
    """Return the subject of one row of a subject list.

    With `selects_column`, the ``mask`` argument names a column, which replaces the
    default mask column.
    """
    scans, masks = split_masks(entry.images)
    directory = next(
        (p if os.path.isdir(p) else p.parent for p in scans.values()),  # noqa: PTH112
        None,
    )
    if selects_column and entry.mask:
        masks[entry.mask_column] = entry.mask
    mask = None if selects_column else entry.mask
    subject = create_subject(
        entry.name, scans, masks, directory=directory, mask=mask, is_listed=True
    )
    # A column headed "mask" selects the mask; "brain mask" is only one candidate.
    is_selected = entry.mask_column.casefold().startswith("mask")
    return replace(subject, mask_names=()) if is_selected else subject


def _create_explicit_subject(
    name: str, images: Any, is_saved_result: PathPredicate
) -> Subject:
    """Return the subject for one list or dict item; `images` is a `VolumeLike`."""
    if isinstance(images, str | os.PathLike):
        if (path := Path(images).expanduser()).is_dir():
            return read_subject_directory(name, path.absolute(), is_saved_result)
        images = [images]
    if isinstance(images, list | tuple) and _are_paths(images):
        names = derive_channel_names(name, [Path(path) for path in images])
        # A file name that equals the subject's name does not identify a channel.
        images = dict(
            zip([DEFAULT_CHANNEL] if names == [name] else names, images, strict=True)
        )
    if isinstance(images, Mapping) and _are_paths(images.values()):
        files = {str(k): Path(p).expanduser().absolute() for k, p in images.items()}
        directory = next((p.parent for p in files.values()), None)
        if len(files) == 1:
            return Subject(name, files, directory=directory, is_listed=True)
        return create_subject(
            name, *split_masks(files), directory=directory, is_listed=True
        )
    try:
        return Subject(name, volume=as_volume(images))
    except InputError as error:
        return Subject(name, error=str(error))


def _exclude_region_files(subject: Subject) -> Subject:
    """Drop the files of `subject` that are regions; set its error if none remain."""
    region_paths = {
        r.resolve() for r in subject.regions.values() if isinstance(r, Path)
    }
    files = {k: p for k, p in subject.files.items() if p.resolve() not in region_paths}
    if not (files or subject.volume or subject.error):
        detail = (
            f" It has only {quote_names(subject.optional_files)}."
            if subject.optional_files
            else ""
        )
        return replace(subject, error=f"No scan was found for this subject.{detail}")
    return replace(subject, files=files)


def _are_paths(values: Iterable[object]) -> bool:
    return all(isinstance(value, str | os.PathLike) for value in values)


def _assign_regions(
    subjects: list[Subject],
    role: str,
    argument: RegionsLike,
    builtin_masks: Collection[str],
) -> list[Subject]:
    """Return `subjects` with the field `role` set from that `argument` of `batch`.

    A region from a subject list takes precedence over one for the whole cohort.
    """
    role_title = role.replace("_", " ")

    def set_region(subject: Subject, region: Any) -> Subject:
        return replace(subject, **{role: region})

    if isinstance(argument, Mapping):
        regions = {
            str(name): _resolve_region(region, builtin_masks)
            for name, region in argument.items()
        }
        if unknown_names := regions.keys() - {subject.name for subject in subjects}:
            raise InputError(
                f"There is a {role_title} for "
                f"{quote_names(sorted(unknown_names))}, but no "
                "such subject."
            )
        return [
            set_region(s, regions[s.name]) if s.name in regions else s for s in subjects
        ]
    if not isinstance(_resolve_region(argument, builtin_masks), Path):
        return [s if role in s.regions else set_region(s, argument) for s in subjects]
    # One search location serves all subjects, so that a subject without a mask never
    # falls back to an unrelated file in the working directory.
    pattern = str(argument)
    matches = [
        [
            path
            for key, path in {**s.files, **s.optional_files}.items()
            if key == pattern
        ]
        for s in subjects
    ]
    if not any(matches):
        matches = [
            _glob_region(pattern, s, s.directory) if s.directory else []
            for s in subjects
        ]
    if not any(matches):
        matches = [_glob_region(pattern, s, Path.cwd()) for s in subjects]
    if not any(matches):
        choices = f"is not one of {quote_names(builtin_masks)}, and " * (role == "mask")
        raise InputError(
            f"The {role_title} '{pattern}' {choices}matches no file in the subjects' "
            "folders or the working directory."
        )

    def set_match(subject: Subject, paths: list[Path]) -> Subject:
        if role in subject.regions or subject.error:
            return subject
        if len(paths) == 1:
            return set_region(subject, paths[0])
        message = (
            f"The {role_title} '{pattern}' matches {len(paths)} files for this subject."
        )
        return replace(subject, error=message)

    return list(map(set_match, subjects, matches, strict=True))


def _resolve_region(region: MaskLike, builtin_masks: Collection[str]) -> MaskLike:
    """Return `region` as an absolute `Path` if it is a path, else unchanged."""
    if isinstance(region, str | os.PathLike) and region not in builtin_masks:
        return Path(region).expanduser().absolute()
    return region


def _glob_region(pattern: str, subject: Subject, root: Path) -> list[Path]:
    """Return the images below `root` that match `pattern` for `subject`."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    if os.path.exists(  # noqa: PTH110
        literal_path := root / pattern.replace("{subject}", subject.name)
    ):
        return [literal_path]
    pattern = pattern.replace("{subject}", glob.escape(subject.name))
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in sorted(names) if can_read(root / name)]
