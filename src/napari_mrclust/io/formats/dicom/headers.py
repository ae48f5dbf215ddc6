"""Read the geometry, contrast and pixel data location of each DICOM frame."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydicom import dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.errors import BytesLengthException
from pydicom.fileutil import read_undefined_length_value
from pydicom.tag import SequenceDelimiterTag, Tag
from pydicom.values import convert_value

from ....core.errors import InputError
from ....core.memory import MEMORY_BUDGET_BYTES
from ....core.progress import report_progress
from ....core.volume import check_size
from ...decompression import MAX_COMPRESSION_RATIO, HeaderFile, make_read_error
from .. import is_dicomdir, iter_dicom_files
from .names import anonymize_description

_SUPPORTED_COMPRESSION = (
    uid.RLELossless,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
"""The compressed transfer syntaxes that dcm2niix decodes."""

_INTEGER_PIXEL_TAGS = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")
"""The tag of integer pixel data, in either byte order."""
_PIXEL_VRS = (b"OB", b"OW", b"OF", b"OD", b"UN")
_META_BYTES = 512
"""Bytes at the start of a file that are searched for its transfer syntax."""
_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "MREchoSequence",
    "MRModifierSequence",
    "MRDiffusionSequence",
    "MRImageFrameTypeSequence",
    "RealWorldValueMappingSequence",
    "ContrastBolusUsageSequence",
)
_PATIENT_NUMBER_KEYWORDS = ("PatientID", "PatientBirthDate", "AccessionNumber")
_PHILIPS_VOLUME_TAGS = (0x20011008, 0x20051063, 0x20051413, 0x20051596)
"""Private numbers of the phase, the dynamic, the gradient and the volume."""
_GE_COMPONENT = 0x0043102F
_GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_PRIVATE_B_VALUES = {
    "SI": (0x0019100C, "IS"),
    "GE": (0x00431039, "IS"),
    "PH": (0x20011003, "FL"),
    "UI": (0x00651009, "FD"),
}
"""The tag and its value representation, by the manufacturer's first two letters."""
_GE_B_VALUE_OFFSET = 10**9
"""Some GE software adds this to the b-value."""
_NO_AGENT = re.compile(r"\W*(?:no\b.*|none|n|n/?a|nein|0|without.*)?\W*", re.IGNORECASE)
_COIL_AND_COMPONENT_TAGS = (0x0051100F, _GE_COMPONENT)
"""Siemens' coil, and GE's magnitude or phase: these may share an instance number."""
_UIH_TILES = 0x00651050
_LOCALISER = re.compile(r"locali[sz]er|scout|survey|3.?pl(ane)?.?loc", re.IGNORECASE)
_get_tag = cache(Tag)
"""Cached, because pydicom's keyword lookup is slow."""
_COMPONENT_NAMES = {
    **dict.fromkeys(("M", "MAGNITUDE"), "magnitude"),
    **dict.fromkeys(("P", "PHASE", "PHASE MAP"), "phase"),
    **dict.fromkeys(("R", "REAL"), "real"),
    **dict.fromkeys(("I", "IMAGINARY"), "imaginary"),
    **dict.fromkeys(("W", "WATER"), "water"),
    **dict.fromkeys(("F", "FAT"), "fat"),
    **dict.fromkeys(("IP", "IN_PHASE"), "in phase"),
    **dict.fromkeys(("OP", "OPP_PHASE", "OUT_OF_PHASE"), "opposed phase"),
    "ADC": "ADC",
}


@dataclass(frozen=True)
class PixelData:
    """The location and encoding of one file's pixel data.

    Attributes
    ----------
    start
        Byte offset in the file.
    bits
        Significant bits per value; the higher bits are undefined.
    syntax
        The transfer syntax if it is compressed.
    is_truncated
        Whether the file holds fewer bytes than its header states.
    """

    path: Path
    start: int
    frame_count: int
    shape: tuple[int, int]
    dtype: np.dtype
    bits: int
    syntax: uid.UID | None
    is_truncated: bool


@dataclass(frozen=True)
class Series:
    """The tags that the slices of one acquisition share.

    Attributes
    ----------
    manufacturer
        The first two letters of its name, in upper case.
    extended_tags
        See `SeriesReference`.
    is_mosaic
        Whether each image is a whole volume, with its slices as tiles.
    has_private_order
        Whether private tags, which dcm2niix reads, number its volumes.
    unusable_reason
        Why it cannot be a channel; empty if it can.
    """

    number: int
    uid: str
    frame_of_reference_uid: str
    name: str
    is_localiser: bool
    is_mosaic: bool
    has_private_order: bool
    unusable_reason: str
    study_uid: str
    manufacturer: str
    extended_tags: bool


@dataclass(frozen=True)
class Frame:
    """The header of one slice.

    Attributes
    ----------
    axes
        The steps in LPS mm to the next column and to the next row.
    position
        Of the first pixel; None if the file does not state it.
    order
        Its time point, acquisition and instance numbers, and its index in the file.
    indices
        Its index along the dimensions of an enhanced file, or by private tags.
    contrast
        The (sort key, label) of each tag that distinguishes slices at one position.
    component
        Such as "phase" or "water"; empty for a magnitude image.
    scale
        The slope and intercept that convert stored values to real values.
    """

    series: Series
    patient: str
    uid: str
    order: tuple[float, float, float, int]
    indices: tuple[Any, ...]
    axes: np.ndarray
    position: np.ndarray | None
    thickness: float
    contrast: tuple[tuple[Any, str], ...]
    scale: tuple[float, float]
    pixels: PixelData
    component: str
    b_value: float
    has_contrast_agent: bool


def read_study(path: Path, extended_tags: bool = True) -> list[Frame]:
    """Read the frame headers of a file, a directory tree or a DICOMDIR's directory."""
    directory = path.parent if is_dicomdir(path) else path
    files = list(iter_dicom_files(directory)) if directory.is_dir() else [path]
    frames: list[Frame] = []
    for index, file in enumerate(files):
        report_progress("Reading DICOM headers", index, len(files))
        try:
            frames += _read_frames(file, extended_tags)
        except InputError:
            raise
        except Exception as error:  # to name the file, not just its directory
            raise make_read_error(file, error) from error
    return frames


def remove_patient_identifiers(text: str, file: Path) -> str:
    """Remove the name and numbers of the patient in the DICOM `file` from `text`."""
    return _anonymize_text(text, dcmread(file, stop_before_pixels=True, force=True))


def _anonymize_text(text: str, dataset: Dataset) -> str:
    numbers = tuple(
        str(dataset.get(keyword) or "") for keyword in _PATIENT_NUMBER_KEYWORDS
    )
    return anonymize_description(text, str(dataset.get("PatientName", "")), numbers)


def _read_frames(path: Path, extended_tags: bool) -> Iterator[Frame]:
    """Yield the frames of `path` from its header; none if it is not an image."""
    with HeaderFile(path) as file:
        # pydicom would inflate all of it at once, whatever its size.
        if uid.DeflatedExplicitVRLittleEndian.encode() in file.read(_META_BYTES):
            raise InputError(f"'{path}' is deflated DICOM, which is not supported.")
        file.seek(0)
        dataset = dcmread(file, stop_before_pixels=True, force=True)
        if not file.peek(1) or "Rows" not in dataset:
            sop_class = dataset.file_meta.get("MediaStorageSOPClassUID")
            sop_class = sop_class or dataset.get("SOPClassUID")
            if not sop_class or "Image Storage" in sop_class.name or not len(dataset):
                raise InputError(f"'{path}' is cut short or is not a DICOM image.")
            return
        series = _read_series(dataset, extended_tags)
        count = int(dataset.get("NumberOfFrames") or 1)
        check_size(f"'{path}'", (dataset.Columns, dataset.Rows, count), 1)
        file.end_header()
        pixels = _locate_pixel_data(path, file, dataset, count)
    shared = _get_functional_groups(dataset.get("SharedFunctionalGroupsSequence"), 0)
    mappings = list(dataset.get("RealWorldValueMappingSequence") or ())[:1]
    for index in range(1 if series.unusable_reason or pixels.is_truncated else count):
        frame_groups = _get_functional_groups(
            dataset.get("PerFrameFunctionalGroupsSequence"), index
        )
        tags = _TagLookup([*frame_groups, *shared, dataset, *mappings])
        directions = tags.get("ImageOrientationPatient")
        position = tags.get("ImagePositionPatient")
        has_position = directions and position and (frame_groups or count == 1)
        row_spacing, column_spacing = tags.get("PixelSpacing") or (1, 1)
        axes = np.array(directions or (1, 0, 0, 0, 1, 0), float).reshape(2, 3)
        component = _read_component(tags, dataset, series)
        b_value = _read_b_value(tags, dataset, series)
        yield Frame(
            series,
            patient=str(dataset.get("PatientID", "")),
            uid=str(dataset.get("SOPInstanceUID") or ""),
            order=(
                tags.get_number("TemporalPositionIndex", "TemporalPositionIdentifier"),
                tags.get_number("AcquisitionNumber"),
                tags.get_number("InstanceNumber"),
                index,
            ),
            indices=_read_dimension_indices(tags, dataset, series),
            axes=axes * [[float(column_spacing)], [float(row_spacing)]],
            position=np.array(position, float) if has_position else None,
            thickness=abs(tags.get_number("SpacingBetweenSlices", "SliceThickness"))
            or 1,
            # Mosaics keep the order of their acquisition, whatever their b-values.
            contrast=_read_contrast(
                tags, 0 if series.is_mosaic else b_value, component
            ),
            scale=_read_scale(tags, series),
            pixels=pixels,
            component=component,
            b_value=b_value,
            has_contrast_agent=extended_tags and _has_contrast_agent(tags),
        )


def _get_functional_groups(
    sequence: Sequence[Dataset] | None, index: int
) -> list[Dataset]:
    """Return the functional groups of item `index` of an enhanced file's `sequence`."""
    if not sequence:
        return []
    groups = _TagLookup([sequence[index]])
    return [group[0] for name in _FUNCTIONAL_GROUPS if (group := groups.get(name))]


class _TagLookup:
    """Datasets searched in order: a frame's groups, the shared groups, the file."""

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._datasets = datasets

    def get(self, *keywords: str) -> Any:
        tags = list(map(_get_tag, keywords))
        values = (p[tag].value for p in self._datasets for tag in tags if tag in p)
        return next((value for value in values if value not in (None, "")), None)

    def get_number(self, *keywords: str) -> float:
        value = self.get(*keywords) or 0
        return float(value if isinstance(value, float | int) else np.ravel(value)[0])


def _read_dimension_indices(
    tags: _TagLookup, dataset: Dataset, series: Series
) -> tuple[Any, ...]:
    if (values := tags.get("DimensionIndexValues")) is not None:
        return tuple(np.ravel(values).tolist())
    private = (
        _PHILIPS_VOLUME_TAGS if series.has_private_order else _COIL_AND_COMPONENT_TAGS
    )
    # Without its type in the file, such a number may come as bytes.
    return tuple(str(dataset[tag].value).zfill(8) for tag in private if tag in dataset)


def _read_private_number(dataset: Dataset, tag: int, representation: str) -> float:
    """Return the first value of a private tag, or 0 if it is absent or malformed."""
    try:
        value = dataset[tag].value
        if isinstance(value, bytes):  # implicit VR, or UN after anonymisation
            raw = RawDataElement(Tag(tag), None, len(value), value, 0, True, True)
            value = convert_value(representation, raw)
        number = float(np.ravel(value)[0])
    except KeyError, IndexError, TypeError, ValueError, BytesLengthException:
        return 0
    return number if np.isfinite(number) else 0


def _read_b_value(tags: _TagLookup, dataset: Dataset, series: Series) -> float:
    if not series.extended_tags:
        return 0 if series.is_mosaic else tags.get_number("DiffusionBValue")
    private = _PRIVATE_B_VALUES.get(series.manufacturer)
    if private is None or tags.get("DiffusionBValue") is not None:
        return tags.get_number("DiffusionBValue")
    return _read_private_number(dataset, *private) % _GE_B_VALUE_OFFSET


def _read_component(tags: _TagLookup, dataset: Dataset, series: Series) -> str:
    image_types = np.ravel(tags.get("FrameType", "ImageType") or ()).tolist()[2:]
    image_types.append(tags.get("ComplexImageComponent"))
    if series.extended_tags and series.manufacturer == "GE":
        code = int(_read_private_number(dataset, _GE_COMPONENT, "SS"))
        image_types.append(_GE_COMPONENTS.get(code))
    components = (
        _COMPONENT_NAMES[kind] for kind in image_types if kind in _COMPONENT_NAMES
    )
    return next((each for each in components if each != "magnitude"), "")


def _read_scale(tags: _TagLookup, series: Series) -> tuple[float, float]:
    """Return the slope and intercept that ``dcm2niix -p n`` applies."""
    scale = tags.get_number("RescaleSlope") or 1, tags.get_number("RescaleIntercept")
    if scale == (1, 0) and series.extended_tags and series.manufacturer == "PH":
        slope = tags.get_number("RealWorldValueSlope")
        return (slope, tags.get_number("RealWorldValueIntercept")) if slope else scale
    return scale


def _has_contrast_agent(tags: _TagLookup) -> bool:
    if administered := tags.get("ContrastBolusAgentAdministered"):
        return bool(administered == "YES")
    return not _NO_AGENT.fullmatch(str(tags.get("ContrastBolusAgent") or ""))


def _read_contrast(
    tags: _TagLookup, b_value: float, component: str
) -> tuple[tuple[Any, str], ...]:
    echo_time, echo_number = (
        tags.get_number("EffectiveEchoTime", "EchoTime"),
        tags.get_number("EchoNumbers"),
    )
    inversion = tags.get_number("InversionTimes", "InversionTime")
    return (
        (
            (echo_time, echo_number),
            f"TE {echo_time:g}" if echo_time else f"echo {echo_number:g}",
        ),
        (inversion, f"TI {inversion:g}"),
        (b_value, f"b {b_value:g}"),
        (component, component or "magnitude"),
    )


def _read_series(dataset: Dataset, extended_tags: bool) -> Series:
    number = int(dataset.get("SeriesNumber") or 0)
    image_types = np.ravel(dataset.get("ImageType", ""))
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    description = str(
        dataset.get("SeriesDescription") or dataset.get("ProtocolName") or ""
    )
    manufacturer = str(dataset.get("Manufacturer", "")).upper()
    unusable = ""
    if dataset.get("Modality") == "SEG" or dataset.BitsAllocated == 1:
        unusable = "is a segmentation"
    elif not dataset.get("PhotometricInterpretation", "MONO").startswith("MONO"):
        unusable = "is in colour"
    elif syntax and syntax not in (
        *uid.UncompressedTransferSyntaxes,
        *_SUPPORTED_COMPRESSION,
    ):
        unusable = f"has the transfer syntax {syntax.name}, which is not read"
    return Series(
        number,
        str(dataset.get("SeriesInstanceUID", "")),
        str(dataset.get("FrameOfReferenceUID") or ""),
        _anonymize_text(description, dataset) or f"series {number}",
        "LOCALIZER" in image_types or bool(_LOCALISER.search(description)),
        "MOSAIC" in image_types or ("VFRAME" in image_types and _UIH_TILES in dataset),
        manufacturer.startswith("PH")
        and any(tag in dataset for tag in _PHILIPS_VOLUME_TAGS),
        unusable,
        str(dataset.get("StudyInstanceUID") or ""),
        manufacturer[:2],
        extended_tags,
    )


def _locate_pixel_data(
    path: Path, file: BinaryIO, dataset: Dataset, count: int
) -> PixelData:
    """Describe the pixel data of `file`, which is positioned at their tag."""
    start, tag = file.tell(), file.read(6)
    # Test the bytes, since some files misstate whether their VR is explicit.
    start += 12 if tag[4:] in _PIXEL_VRS else 8
    kind = "i" if dataset.get("PixelRepresentation") else "u"
    dtype = np.dtype(
        ("<" if dataset.original_encoding[1] else ">")
        + (kind if tag[:4] in _INTEGER_PIXEL_TAGS else "f")
        + str(-(-dataset.BitsAllocated // 8))
    )
    shape, syntax = (
        (dataset.Rows, dataset.Columns),
        dataset.file_meta.get("TransferSyntaxUID"),
    )
    size, available_bytes = (
        prod(shape) * dataset.BitsAllocated // 8,
        path.stat().st_size - start,
    )
    if syntax in (None, "", *uid.UncompressedTransferSyntaxes):
        syntax, is_truncated = None, count * size > available_bytes
    else:
        is_truncated = (
            size > MEMORY_BUDGET_BYTES
            or count * max(size / MAX_COMPRESSION_RATIO, 8) > available_bytes
        )
        file.seek(start)
        try:  # a JPEG decoder would make up what is missing
            read_undefined_length_value(file, True, SequenceDelimiterTag, defer_size=0)
        except EOFError:
            is_truncated = True
    bits = dataset.get("BitsStored") or dataset.BitsAllocated
    return PixelData(path, start, count, shape, dtype, bits, syntax, is_truncated)
