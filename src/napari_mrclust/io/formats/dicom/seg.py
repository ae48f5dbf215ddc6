"""Write labels as a DICOM Segmentation that references their source series."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import dcmread, uid
from pydicom.dataset import Dataset
from pydicom.sr.codedict import codes
from pydicom.valuerep import DA, TM

from .... import __version__
from ....core.errors import InputError
from ....core.grid import Grid
from ....core.raster import Source
from ....core.volume import Volume, quote_names
from ....engine.tiles import compute_array
from ...axes import LPS_TO_RAS, get_storage_geometry, to_storage_order
from ...images import filter_dicom_paths
from .. import Segment
from . import read_referenced
from .headers import Frame
from .stacks import Stack

_MANUFACTURER = "napari-mrclust"
_COPIED_KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "Modality", "Rows"),
    *("Columns", "NumberOfFrames", "LossyImageCompression", "ImagePositionPatient"),
    *("ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
    *("PerFrameFunctionalGroupsSequence", "PatientID", "StudyInstanceUID"),
    "FrameOfReferenceUID",
)
"""Source tags that position the segmentation and assign it to its study."""
_BLANKED_KEYWORDS = (
    *("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"),
    *("ReferringPhysicianName", "PatientID", "StudyDate", "StudyTime"),
)
_MAX_LABEL_BYTES = 64
"""Maximum length of a segment label, which pydicom counts in bytes."""


def write_segmentation(
    path: Path,
    labels: Source,
    volume: Volume,
    segments: Sequence[Segment],
    algorithm_types: Mapping[int, str],
) -> None:
    """Write one binary segment for each class, numbered from 1 in their order.

    `algorithm_types` gives each label's Segment Algorithm Type.
    """
    frames, grid, is_on_frames = _select_source(volume)
    numbers = np.zeros(max(s.label for s in segments) + 1, np.uint16)
    numbers[[s.label for s in segments]] = range(1, len(segments) + 1)
    values = numbers.astype(np.min_scalar_type(len(segments)))[
        np.asarray(
            to_storage_order(compute_array(labels, f"Writing {path.name}"), grid)
        )
    ]
    sources = [
        _read_anonymized_source(f) for f in {f.pixels.path: f for f in frames}.values()
    ]
    if "ImageOrientationPatient" in sources[0]:
        # Slices may differ in the last digit, and highdicom requires equality.
        for source in sources:
            source.ImageOrientationPatient = sources[0].ImageOrientationPatient
    segmentation = hd.seg.Segmentation(
        sources,
        np.ascontiguousarray(values),
        hd.seg.SegmentationTypeValues.BINARY,
        [
            _describe_segment(n, s, algorithm_types[s.label])
            for n, s in enumerate(segments, 1)
        ],
        series_instance_uid=hd.UID(),
        series_number=1000 + frames[0].series.number,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer=_MANUFACTURER,
        manufacturer_model_name=_MANUFACTURER,
        software_versions=__version__,
        device_serial_number="0",
        series_description="Clusters",
        content_label="CLUSTERS",
        specific_character_set="ISO_IR 192",
        omit_empty_frames=False,  # so that it reads back in the shape of its series
        **_make_geometry_arguments(grid, frames if is_on_frames else ()),
    )
    _remove_other_frame_references(segmentation, frames)
    segmentation.save_as(path)


def _select_source(volume: Volume) -> tuple[list[Frame], Grid, bool]:
    """Select the series whose grid `volume` is on, or else its first DICOM channel.

    Returns its frames, the grid to write, and whether its planes are the frames.
    """
    names = dict.fromkeys([*volume.names, *volume.series])
    references = {name: volume.series[name] for name in names if name in volume.series}
    paths = filter_dicom_paths(volume.files)
    matches: dict[str, tuple[Volume, list[Frame]]] = {}
    for path in paths:
        pending = {n: r for n, r in references.items() if n not in matches}
        matches |= read_referenced(path, pending)
    clustered = [name for name in references if name in volume.names]
    missing = [name for name in clustered if name not in matches]
    if missing or not clustered:
        raise InputError(
            "The DICOM series that was clustered as "
            f"{quote_names(missing or volume.names)} "
            f"is not in {quote_names(paths)}: the patient "
            "ID, UIDs or voxels there differ. "
            "Restore the original files, or export to .seg.nrrd."
        )
    if not volume.grid.in_scanner_space:
        raise InputError(
            "A DICOM Segmentation needs the positions of the DICOM images that were "
            "clustered; export to .seg.nrrd instead."
        )
    for source, frames in (matches[name] for name in references if name in matches):
        # Layers from another reader may hold the same voxels in another axis order.
        for grid in (source.grid, volume.grid):
            reoriented = replace(volume.grid, orientation=grid.orientation)
            if Grid(*get_storage_geometry(reoriented)).matches(
                Grid(*get_storage_geometry(source.grid))
            ):
                is_stack = (
                    not frames[0].series.is_mosaic and frames[0].position is not None
                )
                return (
                    frames,
                    reoriented,
                    is_stack and Stack("", [frames]).is_evenly_spaced,
                )
    return matches[clustered[0]][1], volume.grid, False


def _remove_other_frame_references(segmentation: Dataset, frames: list[Frame]) -> None:
    """Of a multi-frame source's echoes at one position, keep the clustered one."""
    if frames[0].pixels.frame_count == 1:
        return
    frame_numbers = {frame.order[3] + 1 for frame in frames}
    for groups in segmentation.PerFrameFunctionalGroupsSequence:
        for derivation in groups.get("DerivationImageSequence", ()):
            derivation.SourceImageSequence = [
                item
                for item in derivation.SourceImageSequence
                if item.ReferencedFrameNumber in frame_numbers
            ]


def _read_anonymized_source(frame: Frame) -> Dataset:
    """Read the header of `frame` without the patient's name, for highdicom to copy."""
    stored = dcmread(frame.pixels.path, stop_before_pixels=True, force=True)
    dataset: Any = Dataset()
    dataset.file_meta = stored.file_meta
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    dataset.update(dict.fromkeys(_BLANKED_KEYWORDS, ""))
    # Anonymisers remove these, and a segmentation cannot do without them.
    for keyword in ("StudyInstanceUID", "FrameOfReferenceUID", "SeriesInstanceUID"):
        generated_uid = uid.generate_uid(entropy_srcs=[keyword, frame.series.uid])
        setattr(dataset, keyword, generated_uid)
    dataset.update(
        {key: stored[key].value for key in _COPIED_KEYWORDS if stored.get(key)}
    )
    # Anonymisers write anything here, and highdicom takes only what is valid.
    for keyword, value_type in (("StudyDate", DA), ("StudyTime", TM)):
        with suppress(ValueError):
            setattr(dataset, keyword, str(value_type(stored.get(keyword, "")) or ""))
    if frame.position is None:  # a mosaic that keeps it in private tags
        dataset.ImagePositionPatient = [0, 0, 0]
    if "PerFrameFunctionalGroupsSequence" in dataset:
        # highdicom looks for these only among the shared groups.
        shared, plane = Dataset(), _make_plane_sequences(frame.axes, frame.thickness)
        shared.PlaneOrientationSequence, shared.PixelMeasuresSequence = plane
        dataset.SharedFunctionalGroupsSequence = [shared]
    return dataset


def _describe_segment(
    number: int, segment: Segment, algorithm_type: str
) -> hd.seg.SegmentDescription:
    name = " ".join(segment.name.replace("\\", "/").split())
    return hd.seg.SegmentDescription(
        number,
        name.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore") or f"Segment {number}",
        codes.SCT.Tissue,
        codes.SCT.Tissue,
        algorithm_type,
        None
        if algorithm_type == "MANUAL"
        else hd.AlgorithmIdentificationSequence(
            _MANUFACTURER, codes.DCM.MultispectralProcessing, __version__
        ),
        display_color=hd.color.CIELabColor.from_rgb(*segment.color),
    )


def _make_geometry_arguments(grid: Grid, frames: Sequence[Frame]) -> dict[str, Any]:
    """Return the planes of `grid`, at the positions of the source `frames` if given.

    Scanners round positions, and viewers match planes to their sources exactly.
    """
    shape, affine = get_storage_geometry(grid)
    *axes, step, origin = (LPS_TO_RAS @ affine)[:3].T
    gap = abs(np.linalg.det(affine[:3, :3])) / np.linalg.norm(np.cross(*axes))
    orientation, measures = _make_plane_sequences(np.array(axes), float(gap))
    positions = [np.asarray(frame.position).tolist() for frame in frames] or [
        (origin + k * step).tolist() for k in range(shape[0])
    ]
    return {
        "plane_positions": [
            hd.PlanePositionSequence("PATIENT", position) for position in positions
        ],
        "plane_orientation": orientation,
        "pixel_measures": measures,
    }


def _make_plane_sequences(
    axes: np.ndarray, gap: float
) -> tuple[hd.PlaneOrientationSequence, hd.PixelMeasuresSequence]:
    """Return orientation and pixel measures, from the column and row steps `axes`."""
    lengths = np.linalg.norm(axes, axis=1)
    cosines = (axes / lengths[:, None]).ravel().tolist()
    return (
        hd.PlaneOrientationSequence("PATIENT", cosines),
        hd.PixelMeasuresSequence(lengths[::-1].tolist(), gap, gap),
    )
