"""Read and write images by dispatching to the module of their format."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.aliases import PathLike
from ..core.errors import Cancelled, InputError
from ..core.grid import Grid
from ..core.raster import Source, convert_source
from ..core.volume import Volume
from .atomic import stage_output
from .decompression import make_read_error
from .directories import (
    exclude_phase_channels,
    is_scan,
    list_image_files,
    read_directory,
)
from .formats import (
    DICOM,
    FORMATS,
    ZARR,
    ZARR_METADATA,
    Format,
    IncompleteStudyError,
    get_format,
    is_dicom,
    iter_dicom_files,
)

READ_SUFFIXES = tuple(s for f in FORMATS for s in (*f.suffixes, *f.companions))
WRITE_SUFFIXES = tuple(s for f in FORMATS for s in f.writes)

_WRITABLE_DTYPES = {"bool": np.uint8, "float16": np.float32}
"""Replacements for the dtypes that the image formats cannot store."""
_MAX_PROBED_ENTRIES = 300
"""Maximum directory entries that a fast format check searches for DICOM."""


def resolve_path(path: PathLike) -> Path:
    """Make `path` absolute, keeping a symbolic link's name: it names the channel."""
    path = Path(path).expanduser()
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()


def can_read(path: PathLike) -> bool:
    """Return whether `read_images` is likely to open `path`, without reading voxels."""
    path = Path(path).expanduser()
    try:
        return bool(
            _detect_format(path, _MAX_PROBED_ENTRIES)
            or (path.is_dir() and list_image_files(path))
        )
    except OSError:
        return False


def filter_dicom_paths(paths: Iterable[Path]) -> list[Path]:
    """Return those of `paths` that are read as DICOM."""
    return [path for path in paths if path.exists() and _detect_format(path) is DICOM]


def read_images(path: PathLike, selects_channels: bool = False) -> list[Volume]:
    """Read the images in a file or directory, each on its own grid.

    With `selects_channels`, the caller selects channels: a damaged DICOM series is
    omitted with a note instead of raising, and a directory's phase images are kept.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"'{path}' does not exist.")
    try:
        image_format = _detect_format(path)
        volumes = (
            _read_format(image_format, path) if image_format else _read_directory(path)
        )
        if not (image_format or selects_channels):
            volumes = exclude_phase_channels(volumes)
    except IncompleteStudyError as error:
        if not selects_channels:
            raise
        volumes = error.volumes
    except InputError, Cancelled:
        raise
    except Exception as error:  # each library raises its own exception types
        raise make_read_error(path, error) from error
    return [replace(v, files=v.files or (resolve_path(path),)) for v in volumes]


def write_image(path: Path, array: Source, grid: Grid, labels: bool = False) -> None:
    """Write a (z, y, x) or (n, z, y, x) `array` atomically, as a label map or not."""
    image_format = get_format(path)
    if image_format is None or not path.name.lower().endswith(image_format.writes):
        raise InputError(f"'{path}' should end in one of {', '.join(WRITE_SUFFIXES)}.")
    if len(array.shape) > 4 or tuple(array.shape[-3:]) != grid.shape:
        raise InputError(
            f"'{path}' cannot be written: array shape {tuple(array.shape)} does not "
            f"match grid shape {grid.shape}."
        )
    if writable_dtype := _WRITABLE_DTYPES.get(np.dtype(array.dtype).name):
        array = convert_source(array, writable_dtype)
    writer = image_format.load_module(path)
    with stage_output(path) as staged_path:
        writer.write_image(staged_path, array, grid, labels)


def _detect_format(path: Path, max_entries: int | None = None) -> Format | None:
    """Return the format of a file, Zarr store or DICOM directory; otherwise None."""
    if not path.is_dir():
        return DICOM if is_dicom(path) else get_format(path)
    if any((path / name).is_file() for name in ZARR_METADATA):
        return ZARR
    files = list_image_files(path)
    if any(map(is_scan, files)):
        return None
    # DICOM takes precedence over previews and masks, but then the search is limited.
    return (
        DICOM
        if any(iter_dicom_files(path, _MAX_PROBED_ENTRIES if files else max_entries))
        else None
    )


def _read_format(image_format: Format, path: Path) -> list[Volume]:
    try:
        with np.errstate(all="ignore"):  # invalid header values are refused later
            read_volumes = getattr(image_format.load_module(path), image_format.reader)
            return list(read_volumes(path, image_format.get_stem(path.absolute())))
    except ModuleNotFoundError as error:
        raise image_format.make_missing_extra_error(path) from error


def _read_directory(path: Path) -> list[Volume]:
    if not path.is_dir():
        raise InputError(
            f"'{path}' is not in a known format ({', '.join(READ_SUFFIXES)})."
        )
    files = list_image_files(path)
    if not files:
        raise InputError(f"'{path}' holds no images in a known format.")
    return read_directory(resolve_path(path), files, read_images)
