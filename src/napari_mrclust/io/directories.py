"""Read the images in one directory as the channels or slices of a volume."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.image_names import find_name_conflict, parse_image_name
from ..core.image_roles import (
    RESULT_MAPS,
    ImageRole,
    classify_image,
    has_mask_values,
    is_mask_name,
    is_phase_name,
)
from ..core.limits import MAX_CHANNELS
from ..core.raster import read_region, slice_source
from ..core.regions import get_full_region
from ..core.volume import Volume, quote_names
from .axes import name_channels, split_channels
from .decompression import assemble_array, map_in_threads
from .formats import DICOM, PICTURE, TIFF, ZARR, get_format, is_label_image

type FileReader = Callable[[Path], list[Volume]]

_MIN_SLICE_COUNT = 8
"""Minimum number of numbered pictures in a stack; t1.png and t2.png are channels."""
_SAMPLED_SLICE_COUNT = 32
"""Maximum number of slices that `contains_mask` reads."""
_SAMPLED_ROW_COUNT = 256
"""Maximum number of rows, and of columns, that `contains_mask` samples per slice."""


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` by name, comparing numbers by value, and drop hidden files."""

    def get_sort_key(path: Path) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", path.name.lower())
        return [int(p) if i % 2 else p for i, p in enumerate(parts)], path.name

    return sorted((p for p in paths if not p.name.startswith(".")), key=get_sort_key)


def list_image_files(directory: Path) -> list[Path]:
    """Return the non-DICOM images in `directory`; pictures only if it has no scans."""
    paths = [
        path
        for path in sort_naturally(directory.iterdir())
        if (file_format := get_format(path))
        and file_format is not DICOM
        and path.name.lower().endswith(file_format.suffixes)
        and (file_format is ZARR or not path.is_dir())
    ]
    if any(map(is_scan, paths)):
        return [path for path in paths if get_format(path) is not PICTURE]
    return paths


def is_scan(path: Path) -> bool:
    """Return whether the image at `path` is neither a picture nor named as a mask."""
    return get_format(path) is not PICTURE and not _is_mask_path(path)


def read_directory(
    directory: Path, files: list[Path], read_file: FileReader
) -> list[Volume]:
    """Read the `files` of `directory` as channels, or as slices if they are numbered.

    Masks are skipped with a note, unless there is nothing else.
    """
    scan_paths = [path for path in files if not is_mask(path, read_file)] or files
    notes = []
    if skipped_names := [
        path.name for path in sort_naturally({*files} - {*scan_paths})
    ]:
        overflow_text = f" and {len(skipped_names) - 5} more" * (len(skipped_names) > 5)
        notes.append(
            f"Skipped in '{directory.name}' as masks, labels or results: "
            f"{quote_names(skipped_names[:5])}{overflow_text}."
        )
    if (
        is_slice_sequence(scan_paths)
        and (first := read_file(scan_paths[0])[0]).shape[0] == 1
    ):
        volumes = [_stack_slices(directory.name, first, scan_paths, read_file)]
        notes.append(
            f"The {len(scan_paths)} numbered pictures in '{directory.name}' are "
            "read as slices."
        )
    elif len(scan_paths) > MAX_CHANNELS:
        raise InputError(
            f"'{directory}' holds {len(scan_paths)} images; up to {MAX_CHANNELS} "
            "are supported."
        )
    else:
        volumes = list(chain.from_iterable(map_in_threads(read_file, scan_paths)))
    return [replace(v, notes=(*v.notes, *notes)) for v in volumes]


def check_one_subject(directory: Path) -> None:
    """Raise `InputError` if the file names state several subjects, visits or spaces."""
    files = []
    with suppress(OSError):  # reading will report the cause
        files = [path for path in list_image_files(directory) if is_scan(path)]
    if len(files) > MAX_CHANNELS or is_slice_sequence(files):
        return
    if reason := find_name_conflict(
        [get_stem(path) for path in files], allow_series_numbers=True
    ):
        raise InputError(
            f"'{directory}' may hold one subject's {len(files)} channels, or images "
            f"that do not belong together: {reason}. Name the files or the channels "
            "to use; for a cohort, use batch."
        )


def is_image_type_name(name: str) -> bool:
    """Return whether `name` states an image type and no subject, as T1 or masks do."""
    parsed = parse_image_name(name)
    if is_mask_name(name):
        return not any(map(str.isdigit, parsed.subject))
    return bool(parsed.kind) and not (parsed.subject or parsed.session)


def get_stem(path: Path) -> str:
    """Return the name of `path` without its image format's suffix."""
    file_format = get_format(path)
    return file_format.get_stem(path) if file_format else path.name


def is_result_map(path: Path) -> bool:
    """Return whether `path` is a map of a result that was saved in its directory."""
    return get_stem(path) in RESULT_MAPS and path.with_name("result.json").exists()


def _is_mask_path(path: Path) -> bool:
    return is_result_map(path) or is_mask_name(get_stem(path)) or is_label_image(path)


def is_mask(path: Path, read_file: FileReader) -> bool:
    """Return whether `path` is a mask, a segmentation or a map of a saved result."""
    return _is_mask_path(path) or (
        classify_image(get_stem(path)) is ImageRole.REGION
        and contains_mask(read_file(path)[0])
    )


def contains_mask(volume: Volume) -> bool:
    """Return whether the first channel's values are those of a mask."""
    source, (slice_count, *plane_shape) = volume[volume.names[0]], volume.shape
    slice_step = slice_count // _SAMPLED_SLICE_COUNT + 1
    pixel_step = max(plane_shape) // _SAMPLED_ROW_COUNT + 1
    planes = (
        slice_source(source, i) for i in range(slice_step // 2, slice_count, slice_step)
    )
    samples = [
        read_region(p, get_full_region(p.shape))[::pixel_step, ::pixel_step].copy()
        for p in planes
    ]
    return has_mask_values(np.stack(samples))


def exclude_phase_channels(volumes: list[Volume]) -> list[Volume]:
    """Remove phase, real and imaginary channels, with a note, if others remain."""
    phase_names = [n for volume in volumes for n in volume.names if is_phase_name(n)]
    note = f"Skipped as phase, real or imaginary images: {quote_names(phase_names)}."
    remaining = [
        replace(volume.select(*names), notes=(*volume.notes, note))
        for volume in volumes
        if phase_names and (names := [n for n in volume.names if n not in phase_names])
    ]
    return remaining or volumes


def is_slice_sequence(files: Sequence[Path]) -> bool:
    """Return whether `files` are at least `_MIN_SLICE_COUNT` numbered pictures."""
    patterns = {re.sub(r"[0-9]+", "0", path.name.lower()) for path in files}
    return (
        len(files) >= _MIN_SLICE_COUNT
        and len(patterns) == 1
        and get_format(files[0]) in (PICTURE, TIFF)
    )


def _stack_slices(
    name: str, first: Volume, files: Sequence[Path], read_file: FileReader
) -> Volume:
    """Stack the 2D `files` into a volume; `first` is the first file's content."""

    def describe_layout(volume: Volume) -> str:
        dtype = volume[volume.names[0]].dtype
        size = "x".join(map(str, volume.shape[::-1]))
        return f"{size} with {len(volume.names)} {dtype} channels"

    def iter_planes() -> Iterator[np.ndarray]:
        volumes = chain([first], (v[0] for v in map_in_threads(read_file, files[1:])))
        for path, volume in zip(files, volumes, strict=True):
            if describe_layout(volume) != describe_layout(first):
                raise InputError(
                    f"'{path}' is {describe_layout(volume)}, but '{files[0].name}' is "
                    f"{describe_layout(first)}, so they are not slices of one volume."
                )
            yield from map(np.asarray, volume.channels.values())

    shape = (len(files), len(first.names), *first.shape[1:])
    stack = assemble_array(shape, first[first.names[0]].dtype, iter_planes())
    arrays = split_channels(stack, (0, 2, 3))
    grid = Grid.from_spacing(tuple(arrays[0].shape), first.spacing)
    return Volume(name_channels(name, arrays, first.color), grid, color=first.color)
