"""The table of image formats, and format detection without their libraries.

A format's module has ``read_volumes(path, name) -> list[Volume]`` and optionally
``write_image(path, array, grid, labels)``. It is imported on first use.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType

from ...core.errors import InputError
from ...core.limits import MAX_HEADER_BYTES
from ...core.volume import Volume

DAMAGED_NOTE_PREFIX = "Left out as damaged:"
"""Start of the note that lists the damaged series of an `IncompleteStudyError`."""


class IncompleteStudyError(InputError):
    """A directory cannot be read whole, but channels can be selected from `volumes`.

    One DICOM series is damaged, or an OME-Zarr holds unrelated series.
    """

    def __init__(self, message: str, volumes: Sequence[Volume] = ()) -> None:
        super().__init__(message)
        self.volumes = list(volumes)


@dataclass(frozen=True)
class Segment:
    """A named label. Segments that overlap lie in different layers of their file."""

    label: int
    name: str
    color: tuple[int, ...] = (0, 0, 0)
    layer: int = 0


@dataclass(frozen=True)
class Format:
    """The file suffixes of an image format, and the module that implements it.

    Attributes
    ----------
    suffixes
        Of the main file, in lower case and longest first.
    companions
        Suffixes of a separate data file, which can be opened too.
    writes
        The suffixes that can be written.
    extra
        The package extra that installs its libraries.
    reader
        The name of the function in `module` that reads it.
    """

    title: str
    module: str
    suffixes: tuple[str, ...]
    companions: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    extra: str = "formats"
    reader: str = "read_volumes"

    def load_module(self, path: Path) -> ModuleType:
        """Import the format's module; `path` is named if a library is missing."""
        try:
            return import_module(f"{__name__}.{self.module}")
        except ModuleNotFoundError as error:
            raise self.make_missing_extra_error(path) from error

    def make_missing_extra_error(self, path: Path) -> InputError:
        """Return the error that tells the user which extra `path` needs."""
        return InputError(
            f"'{path}' is {self.title}, which needs an extra: "
            f'pip install "napari-mrclust[{self.extra}]"'
        )

    def get_stem(self, path: Path) -> str:
        """Return the name of `path` without this format's suffix."""
        for suffix in (*self.suffixes, *self.companions):
            if path.name.lower().endswith(suffix):
                return path.name[: -len(suffix)] or path.name
        return path.name


NIFTI = Format("NIfTI", "nifti", (".nii.gz", ".nii"), writes=(".nii.gz", ".nii"))
TIFF = Format("TIFF", "tiff", (".ome.tiff", ".ome.tif", ".tiff", ".tif"))
PICTURE = Format(
    "a picture", "pictures", (".png", ".jpg", ".jpeg", ".pgm", ".ppm", ".bmp")
)
ZARR = Format(
    "OME-Zarr", "ome_zarr", (".ome.zarr", ".zarr"), writes=(".ome.zarr",), extra="zarr"
)
DICOM = Format("DICOM", "dicom", (".dcm", ".dicom", ".ima"), extra="dicom")
SEG_NRRD = Format("a 3D Slicer segmentation", "nrrd", (".seg.nrrd", ".seg.nhdr"))
DICOM_SEG = Format("a DICOM Segmentation", "dicom.seg", (".dcm",), extra="dicom")
"""Segmentations are read as the formats that hold them, so are not in the table."""
NRRD = Format("NRRD", "nrrd", (".nrrd", ".nhdr"), writes=(".nrrd",))
FORMATS = (
    NIFTI,
    Format("Analyze", "nifti", (".hdr.gz", ".hdr"), (".img.gz", ".img")),
    Format("MGH", "nibabel_formats", (".mgh.gz", ".mgz", ".mgh"), reader="read_mgh"),
    Format("MINC", "minc", (".mnc.gz", ".mnc")),
    Format(
        "AFNI",
        "nibabel_formats",
        (".head",),
        (".brik.gz", ".brik.bz2", ".brik"),
        reader="read_afni",
    ),
    Format("PAR/REC", "nibabel_formats", (".par",), (".rec",), reader="read_parrec"),
    NRRD,
    Format("MetaImage", "metaimage", (".mha", ".mhd")),
    DICOM,
    ZARR,
    TIFF,
    PICTURE,
)
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_DICOM_FIRST_TAGS = tuple(
    b"\x08\0" + element + b"\0" + after
    for element, kind in ((b"\0", b"UL"), (b"\x05", b"CS"), (b"\x08", b"CS"))
    for after in (kind, *(bytes([size, 0, 0, 0]) for size in range(2, 66, 2)))
)
"""First bytes of DICOM without a preamble: one of three tags, and its VR or length."""


def get_format(path: Path) -> Format | None:
    """Return the format that the suffix of `path` indicates, if any."""
    name = path.name.lower()
    return next((f for f in FORMATS if name.endswith(f.suffixes + f.companions)), None)


def is_label_image(path: Path) -> bool:
    """Return whether `path` is an OME-Zarr group with ``image-label`` metadata."""
    return "image-label" in _read_ome_attributes(path)


def find_label_images(path: Path) -> list[Path]:
    """Return the label images of an OME-Zarr image, or of its ``labels`` group."""
    for group in (path, path / "labels"):
        if isinstance(names := _read_ome_attributes(group).get("labels"), list):
            paths = (group / str(name) for name in names)
            return [
                label_path
                for label_path in paths
                if label_path.resolve().is_relative_to(group.resolve())
                and _read_ome_attributes(label_path).get("multiscales")
            ]
    return []


def _read_ome_attributes(group: Path) -> dict[str, object]:
    """Return a Zarr group's OME metadata, if any, without importing zarr."""
    for path in (group / "zarr.json", group / ".zattrs"):
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            if path.is_file() and path.stat().st_size <= MAX_HEADER_BYTES:
                metadata = json.loads(path.read_bytes())
                attributes = metadata.get("attributes", metadata)
                return dict(attributes.get("ome", attributes))
    return {}


def is_dicom(path: Path) -> bool:
    """Detect DICOM by suffix or magic bytes; scanners often write no suffix."""
    image_format = get_format(path)
    # Some archives give DICOM files Analyze's .img suffix.
    if (image_format and path.suffix.lower() != ".img") or not path.is_file():
        return image_format is DICOM and path.is_file()
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or start.startswith(_DICOM_FIRST_TAGS)


def is_dicomdir(path: Path) -> bool:
    """Return whether `path` is the index file of a DICOM directory tree."""
    return path.name.upper() == "DICOMDIR" and path.is_file()


def iter_dicom_files(directory: Path, max_entries: int | None = None) -> Iterator[Path]:
    """Yield the DICOM files at any depth, among the first `max_entries` entries."""
    return filter(is_dicom, islice(_walk_directory(directory), max_entries))


def _walk_directory(root: Path) -> Iterator[Path]:
    visited: set[str] = set()
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited or (
            visited and root.resolve().is_relative_to(real_path)
        ):
            subdirectories.clear()  # a symlink cycle
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if name[0] != "." and not get_format(Path(name))
        )
        yield Path(parent)
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def find_companion_file(path: Path, stem: str, *suffixes: str) -> Path:
    """Find the sibling of `path` named `stem` plus one of `suffixes`, in any case."""
    names = sorted(entry.name for entry in os.scandir(path.parent))
    for suffix in suffixes:
        for name in names:
            if name.startswith(stem) and name[len(stem) :].lower() == suffix.lower():
                return path.with_name(name)
    raise InputError(f"'{path}' needs '{stem}{suffixes[0]}' beside it.")


def find_data_file(header: Path, name: str) -> Path:
    """Find the data file `name` that a detached `header` refers to."""
    # The program that wrote a Latin-1 header may have named the file in Latin-1 too.
    latin1_name = name.encode("latin-1", "replace").decode(errors="surrogateescape")
    for path in (header.parent / name, header.parent / latin1_name):
        if path.is_file():
            return path
    if name.upper().startswith("LIST") or "%" in name:
        raise InputError(
            f"'{header}' keeps its voxels in several files; save it as one."
        )
    raise InputError(f"'{header}' needs '{name}' beside it.")
