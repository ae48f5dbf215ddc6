"""Read DICOM as one volume for each series, contrast and repeat.

`headers` reads each frame's metadata, `names` removes patient identifiers from channel
names, `stacks` checks that the frames of a contrast form complete volumes, and
`conversion` decodes their voxels with dcm2niix.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path

from ....core.errors import InputError
from ....core.limits import MAX_CHANNELS
from ....core.memory import MAX_IN_MEMORY_INPUT_BYTES
from ....core.provenance import SeriesReference
from ....core.volume import Volume, make_unique_names, quote_names, rename_channels
from ...decompression import map_in_threads
from .. import DAMAGED_NOTE_PREFIX, IncompleteStudyError
from .conversion import convert_stack
from .headers import Frame, read_study
from .names import append_contrast_agent
from .stacks import (
    IncompleteSeriesError,
    Stack,
    UnreadableSeriesError,
    get_complex_component,
    group_frames,
    hash_headers,
    split_into_stacks,
)


def read_volumes(path: Path, name: str) -> list[Volume]:
    """Read one file, or every series in a directory tree."""
    return _convert_frames(path, read_study(path))


def read_referenced(
    path: Path, references: Mapping[str, SeriesReference]
) -> dict[str, tuple[Volume, list[Frame]]]:
    """Read those of `references` that `path` holds, whatever else it holds.

    Returns each one's volume and frames, under its key and in the same order.
    """
    series_uids = {reference.series_uid for reference in references.values()}
    digests = {reference.header_digest for reference in references.values()}
    current_frames = read_study(path)
    matches: dict[SeriesReference, tuple[Volume, list[Frame]]] = {}
    for extended_tags in {each.extended_tags for each in references.values()}:
        frames = current_frames if extended_tags else read_study(path, False)
        frames = [frame for frame in frames if frame.series.uid in series_uids]
        stacks = [
            stack
            for group in group_frames(frames, lambda f: (f.patient, f.series.uid))
            for stack in _group_into_stacks(path, group)[0]
            if not digests.isdisjoint(map(hash_headers, stack.volumes))
        ]
        for stack, outcome in zip(stacks, _convert_stacks(stacks), strict=True):
            if not isinstance(outcome, UnreadableSeriesError):
                for volume, slices in zip(outcome, stack.volumes, strict=True):
                    matches[volume.series[volume.names[0]]] = volume, slices
    current_names = _get_names_by_digest(path, current_frames)
    results = {}
    for name, reference in references.items():
        if reference in matches:
            volume, slices = matches[reference]
            volume = _set_loaded_as(rename_channels(volume, [name]), current_names)
            results[name] = volume, slices
    return results


def read_legacy_studies(path: Path) -> list[list[Volume]]:
    """Read `path` with the names and values of file formats 1 and 2.

    Returns the volumes of the whole directory, then those of each study alone, since
    a study may have been added after a result was saved.
    """
    frames = read_study(path, extended_tags=False)
    studies = group_frames(
        frames, lambda frame: (frame.patient, frame.series.study_uid)
    )
    current_names = _get_names_by_digest(path, read_study(path))
    alternatives = []
    for group in [frames, *studies] if len(studies) > 1 else studies:
        try:
            volumes = _convert_frames(path, group)
        except IncompleteStudyError as error:
            volumes = error.volumes
        except InputError:
            continue
        alternatives.append([_set_loaded_as(v, current_names) for v in volumes])
    return alternatives


def _get_names_by_digest(path: Path, frames: list[Frame]) -> dict[str, list[str]]:
    """Map each header digest to the channel names that `read` gives it."""
    names_by_digest: dict[str, list[str]] = {}
    with suppress(InputError):
        stacks = _group_into_stacks(path, frames)[0]
        names = make_unique_names(
            name for stack in stacks for name in stack.channel_names
        )
        volumes = [volume for stack in stacks for volume in stack.volumes]
        for name, volume in zip(names, volumes, strict=True):
            names_by_digest.setdefault(hash_headers(volume), []).append(name)
    return names_by_digest


def _set_loaded_as(volume: Volume, names_by_digest: dict[str, list[str]]) -> Volume:
    name = volume.names[0]
    names = names_by_digest.get(volume.series[name].header_digest, [])
    return replace(volume, loaded_as={name: names[0] if len(names) == 1 else name})


def _convert_stacks(stacks: list[Stack]) -> list[list[Volume] | UnreadableSeriesError]:
    pixel_count = sum(len(s.frames) * prod(s.first_frame.pixels.shape) for s in stacks)
    convert_one = partial(
        _try_convert_stack, on_disk=2 * pixel_count > MAX_IN_MEMORY_INPUT_BYTES
    )
    return list(map_in_threads(convert_one, stacks))


def _convert_frames(path: Path, frames: list[Frame]) -> list[Volume]:
    stacks, unused, notes = _group_into_stacks(path, frames)
    volumes: list[Volume] = []
    for outcome in _convert_stacks(stacks):
        if isinstance(outcome, UnreadableSeriesError):
            unused.append(outcome)
        else:
            volumes += outcome
    damage = "; ".join(str(e) for e in unused if isinstance(e, IncompleteSeriesError))
    skipped = [str(e) for e in unused if not isinstance(e, IncompleteSeriesError)]
    if not volumes:
        cause = damage or "; ".join(skipped[:3]) or "its files hold no pixels"
        raise InputError(f"'{path}' has no DICOM volume: {cause}.")
    if skipped:
        notes.append(f"Skipped DICOM series: {'; '.join(skipped)}.")
    if damage:
        notes.append(f"{DAMAGED_NOTE_PREFIX} {damage}.")
    volumes = [
        replace(rename_channels(v, [label]), notes=(*notes, *v.notes))
        for label, v in zip(
            make_unique_names(v.names[0] for v in volumes), volumes, strict=True
        )
    ]
    if damage:
        raise IncompleteStudyError(
            f"In '{path}', {damage}. The other series open if they are chosen as "
            f"channels: {quote_names(v.names[0] for v in volumes[:8])}.",
            volumes,
        )
    return volumes


def _group_into_stacks(
    path: Path, all_frames: list[Frame]
) -> tuple[list[Stack], list[UnreadableSeriesError], list[str]]:
    """Return the readable stacks, the errors of the unreadable series, and notes."""
    if len({frame.patient for frame in all_frames}) > 1:
        raise InputError(f"'{path}' holds several patients; open the folder of one.")
    # Anonymisers may give every file the same UID, so compare positions too.
    copies = group_frames(
        all_frames,
        lambda f: (f.uid or f.pixels.path, f.order, f.contrast, str(f.position)),
    )
    frames = [group[0] for group in copies]
    notes = []
    if len(frames) < len(all_frames):
        notes.append(f"Left out {len(all_frames) - len(frames)} repeated DICOM slices.")
    series_groups = group_frames(frames, lambda f: (f.series.number, f.series.uid))
    series_groups.sort(key=lambda group: group[0].series.number)
    keys = [(_name_series(g), get_complex_component(g)) for g in series_groups]
    stacks, unused = [], []
    for key, group in zip(keys, series_groups, strict=True):
        series = group[0].series
        label = key[0] + f" (series {series.number})" * (keys.count(key) > 1)
        try:
            series_stacks = split_into_stacks(label, group)
        except UnreadableSeriesError as reason:
            is_localiser = series.is_localiser and isinstance(
                reason, IncompleteSeriesError
            )
            unused.append(
                UnreadableSeriesError(label, "is a localiser")
                if is_localiser
                else reason
            )
            continue
        stacks += series_stacks
        if sum(len(stack.frames) for stack in series_stacks) < len(group):
            notes.append(f"Left out slices of '{label}' of another plane or kind.")
    if not all(stack.skip_reason for stack in stacks):
        unused += [
            UnreadableSeriesError(stack.name, stack.skip_reason)
            for stack in stacks
            if stack.skip_reason
        ]
        stacks = [stack for stack in stacks if not stack.skip_reason]
    if sum(len(stack.volumes) for stack in stacks) > MAX_CHANNELS:
        # Time series must not keep the anatomical scans beside them from opening.
        skip_reason = f"is a mosaic that takes the folder past {MAX_CHANNELS} channels"
        if non_mosaics := [
            stack for stack in stacks if not stack.first_frame.series.is_mosaic
        ]:
            unused += [
                UnreadableSeriesError(s.name, skip_reason)
                for s in stacks
                if s not in non_mosaics
            ]
            stacks = non_mosaics
    if (
        len(
            {stack.first_frame.series.frame_of_reference_uid for stack in stacks} - {""}
        )
        > 1
    ):
        notes.append(
            "The DICOM series have different frames of reference, as from separate "
            "visits, so their anatomy may not line up."
        )
    if len(frames) == 1 and not (path.is_dir() or frames[0].series.is_mosaic):
        notes.append("This DICOM file is one slice; open its folder for the series.")
    return stacks, unused, notes


def _name_series(frames: list[Frame]) -> str:
    name = frames[0].series.name
    is_enhanced = all(frame.has_contrast_agent for frame in frames)
    return append_contrast_agent(name) if is_enhanced else name


def _try_convert_stack(
    stack: Stack, on_disk: bool
) -> list[Volume] | UnreadableSeriesError:
    try:
        return convert_stack(stack, on_disk)
    except UnreadableSeriesError as reason:
        return reason
