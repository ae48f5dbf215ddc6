"""Find the subjects of a BIDS dataset."""

from collections import Counter
from pathlib import Path

from ..core.image_names import (
    find_subject_mismatch,
    get_template_space,
    parse_image_name,
)
from ..core.image_roles import is_mask_name, is_phase_name
from ..io import directories
from .subject import Subject, filter_subdirectories, sort_by_contrast

_WEIGHTED_SUFFIXES = (
    "T1w",
    "T2w",
    "PDw",
    "PD",
    "PDT2",
    "FLAIR",
    "T2starw",
    "T2star",
    "UNIT1",
)
_DIFFUSION_MAPS = ("ADC", "expADC", "FA", "trace", "S0map")
"""Suffixes of the scalar, scanner-derived maps in ``dwi``."""
_CONTRAST_ENTITIES = ("ce", "echo", "flip", "inv", "mt")
"""Entities that change the contrast, and so are always part of a channel's name."""
_NON_CHANNEL_ENTITIES = ("sub", "ses", "run", "chunk", "space")
"""Entities that do not distinguish the channels of a volume."""


def is_bids(root: Path) -> bool:
    """Return whether `root` has the BIDS layout, with an ``anat`` directory."""
    return any(root.glob("sub-*/anat")) or any(root.glob("sub-*/ses-*/anat"))


def find_bids_subjects(root: Path) -> list[Subject]:
    """Return one subject for each session in `root` that has anatomical images."""
    return [
        s
        for directory in filter_subdirectories(root.glob("sub-*"))
        for s in _find_sessions(directory)
    ]


def _find_sessions(directory: Path) -> list[Subject]:
    """Return the subjects of one ``sub-*`` directory, or one with an error if none."""
    session_directories = {directory.name: directory} | {
        f"{directory.name}_{session.name}": session
        for session in filter_subdirectories(directory.glob("ses-*"))
    }
    return [
        subject
        for name, session_directory in session_directories.items()
        if (session_directory / "anat").is_dir()
        for subject in _find_anat_subjects(name, session_directory / "anat")
    ] or [Subject(directory.name, error=f"'{directory}' has no anat directory.")]


def _find_anat_subjects(name: str, anat: Path) -> list[Subject]:
    """Return one subject for each session, chunk and space in the directory `anat`."""
    paths = [
        *directories.list_image_files(anat),
        *_find_diffusion_maps(anat.with_name("dwi")),
    ]
    stems = {path: directories.get_stem(path) for path in paths}
    if mismatch := find_subject_mismatch(list(stems.values()), name):
        return [Subject(name, error=f"{mismatch}; move or rename it.")]
    scans = {
        path: parse_image_name(stem)
        for path, stem in stems.items()
        if not is_mask_name(stem.rpartition("_")[2])
    }
    notes = []
    template_paths = [
        path for path, parsed in scans.items() if get_template_space(parsed)
    ]
    if template_paths and any(
        path.parent == anat for path in scans.keys() - template_paths
    ):
        scans = {
            path: parsed for path, parsed in scans.items() if path not in template_paths
        }
        notes.append(
            f"Left out, being in a template's space: {len(template_paths)} images."
        )
    groups: dict[tuple[str, ...], list[Path]] = {}
    for path, parsed in scans.items():
        grouping_entities = {
            "ses": ""
            if "ses" in parse_image_name(name).entities
            else parsed.entities.get("ses"),
            "space": get_template_space(parsed),
            "chunk": parsed.entities.get("chunk"),
        }
        key = tuple(f"{k}-{value}" for k, value in grouping_entities.items() if value)
        groups.setdefault(key, []).append(path)
    groups = {k: group for k, group in groups.items() if group[0].parent == anat}
    shared_entities = set.intersection(*map(set, groups)) if groups else set()
    return [
        _create_bids_subject(
            "_".join([name, *(k for k in key if k not in shared_entities)]),
            paths,
            notes,
        )
        for key, paths in groups.items()
    ] or [Subject(name, directory=anat)]


def _find_diffusion_maps(directory: Path) -> list[Path]:
    paths = directories.list_image_files(directory) if directory.is_dir() else []
    return [
        p for p in paths if directories.get_stem(p).split("_")[-1] in _DIFFUSION_MAPS
    ]


def _shorten_name(words: tuple[str, ...]) -> str:
    """Join `words` without the entities that leave the contrast unchanged."""
    if is_phase_name(full_name := "_".join(words)):
        return full_name
    return "_".join(
        word
        for word in words
        if word == words[-1] or word.partition("-")[0] in _CONTRAST_ENTITIES
    )


def _create_bids_subject(name: str, paths: list[Path], notes: list[str]) -> Subject:
    """Return the subject of `paths`, which uses the first run of each channel.

    Channels are named by their BIDS suffix, with other entities where it is ambiguous.
    """
    runs: dict[tuple[str, ...], list[Path]] = {}
    for path in paths:
        words = directories.get_stem(path).split("_")
        if channel_words := [
            w for w in words if w.partition("-")[0] not in _NON_CHANNEL_ENTITIES
        ]:
            runs.setdefault(tuple(channel_words), []).append(path)
    short_names = {k: _shorten_name(k) for k in runs}
    counts = Counter(short_names.values())
    names = {
        k: "_".join(k) if counts[short_names[k]] > 1 else short_names[k] for k in runs
    }
    anat = paths[0].parent
    magnitude_keys = [
        k for k in runs if runs[k][0].parent == anat and not is_phase_name(names[k])
    ]
    default_keys = [
        k for k in magnitude_keys if k[-1] in _WEIGHTED_SUFFIXES
    ] or magnitude_keys
    later_runs = {
        f"run-{run}_{names[k]}": path
        for k in runs
        for path in runs[k][1:]
        if (run := parse_image_name(directories.get_stem(path)).entities.get("run"))
    }
    return Subject(
        name,
        sort_by_contrast({names[k]: runs[k][0] for k in default_keys}),
        optional_files={names[k]: runs[k][0] for k in runs if k not in default_keys}
        | later_runs,
        directory=anat,
        notes=tuple(notes)
        + tuple(
            f"'{names[k]}' has {len(runs[k])} runs; the first is used."
            for k in default_keys
            if len(runs[k]) > 1
        ),
    )
