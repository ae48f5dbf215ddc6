"""Decode the voxels of a stack with dcm2niix."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from math import ceil, prod
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import dcm2niix
import nibabel as nib
import numpy as np
from isal import isal_zlib
from pydicom import dcmwrite, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames

from ....core.errors import Cancelled
from ....core.grid import Grid
from ....core.memory import BUFFER_VOXELS
from ....core.progress import check_cancelled
from ....core.provenance import SeriesReference
from ....core.raster import Source, read_region
from ....core.regions import get_full_region
from ....core.volume import Volume
from ...axes import LPS_TO_RAS, make_oriented_volume
from ...decompression import assemble_array
from .headers import Frame, PixelData
from .stacks import (
    SPACING_TOLERANCE,
    IncompleteSeriesError,
    Stack,
    UnreadableSeriesError,
    compute_normal,
    hash_headers,
)

_DCM2NIIX_OPTIONS = {
    "-g": "i",  # ignore the user's defaults file
    "-s": "y",  # the input is a list of files
    "-b": "n",
    "-f": "%r",  # name outputs by instance number, never by patient
    "-x": "i",  # rows and columns stay as they are stored
    "-y": "n",
    # Stored values. dcm2niix would rescale in single precision, and Philips data to
    # other values than the console shows.
    "-p": "o",
}
_CHECKSUM_SLAB_VOXELS = 2 * BUFFER_VOXELS
"""Maximum voxels read at a time to compute a series' checksum."""
_MAX_COPIED_FRAMES = 1000
"""Maximum frames in one temporary DICOM copy, which is built in memory."""
_DERIVED_SUFFIX = re.compile(r"_(Eq|Tilt|ROI\d+)")
"""Resampled copies and overlays, which dcm2niix writes beside an image."""


@dataclass(frozen=True)
class _NiftiOutput:
    """One of dcm2niix's files, whose `shape` is (volume, slice, row, column)."""

    path: Path
    start: int
    shape: tuple[int, int, int, int]
    dtype: np.dtype
    affine: np.ndarray

    def read_plane(self, volume: int, k: int) -> np.ndarray:
        """Read slice `k` of the volume with index `volume`."""
        size = prod(self.shape[2:])
        skip = self.start + (volume * self.shape[1] + k) * size * self.dtype.itemsize
        values = np.fromfile(self.path, self.dtype, size, offset=skip)
        return values.reshape(self.shape[2:])


def convert_stack(stack: Stack, on_disk: bool) -> list[Volume]:
    """Return one volume for each repeat in `stack`, in a spill file if `on_disk`."""
    with TemporaryDirectory(prefix="mrclust-") as name:
        directory, files = Path(name), [frame.pixels.path for frame in stack.frames]
        images = _run_dcm2niix(files, directory) if _can_dcm2niix_sort(stack) else []
        shapes = {image.shape[2:] for image in images}
        if shapes and stack.first_frame.pixels.shape not in shapes:
            volumes = list(_iterate_mosaic_volumes(stack, images, on_disk))
        elif stack.first_frame.series.is_mosaic:
            raise UnreadableSeriesError(
                stack.name, "is a mosaic whose header lacks its layout"
            )
        else:
            planes = _order_planes(stack, images) or _decode_ordered_copy(
                stack, directory
            )
            count = len(stack.volumes[0])
            volumes = [
                _make_volume(stack, i, planes[i * count : (i + 1) * count], on_disk)
                for i in range(len(stack.volumes))
            ]
    return [
        replace(
            volume,
            channels={name: volume[stack.name]},
            series={name: _make_reference(frames, volume[stack.name])},
        )
        for name, volume, frames in zip(
            stack.channel_names, volumes, stack.volumes, strict=True
        )
    ]


def _make_reference(frames: list[Frame], array: Source) -> SeriesReference:
    checksum, series = 0, frames[0].series
    slab_depth = max(1, _CHECKSUM_SLAB_VOXELS // prod(array.shape[1:]))
    for start in range(0, array.shape[0], slab_depth):
        slab = slice(start, min(start + slab_depth, array.shape[0]))
        values = read_region(array, (slab, *get_full_region(array.shape[1:])))
        checksum = isal_zlib.crc32(np.ascontiguousarray(values), checksum)
    return SeriesReference(
        series_uid=series.uid,
        header_digest=hash_headers(frames),
        voxel_digest=checksum,
        extended_tags=series.extended_tags,
    )


_Plane = tuple[_NiftiOutput, int, int]
"""An output file, and the indices of a volume and a slice in it."""


def _can_dcm2niix_sort(stack: Stack) -> bool:
    """Return whether dcm2niix orders the unmodified files of `stack` correctly.

    It reads whole files, and sorts by their instance numbers and indices.
    """
    frames, first = stack.frames, stack.first_frame
    if first.series.is_mosaic or len(stack.volumes[0]) == 1:
        return all(
            frame.pixels.frame_count == 1 for frame in frames
        )  # perhaps a mosaic
    frames_by_position = list(zip(*stack.volumes, strict=True))
    # To rescale a slice, we must know which repeat it is.
    if first.position is None or any(
        len({f.scale for f in p}) > 1 for p in frames_by_position
    ):
        return False
    if first.pixels.frame_count > 1:
        files = [[frame.pixels for frame in volume] for volume in stack.volumes]
        if any(each != each[:1] * each[0].frame_count for each in files):
            return False  # a file is not one volume
    elif first.series.has_private_order and all(
        len({(frame.order[0], frame.indices) for frame in repeats}) == len(repeats)
        for repeats in frames_by_position
    ):
        return True
    keys = [[(f.order[2], f.indices) for f in volume] for volume in stack.volumes]
    step = 1 if keys[0][0] < keys[0][-1] else -1
    return all(a < b for a, b in pairwise(k for volume in keys for k in volume[::step]))


def _run_dcm2niix(files: Iterable[Path], parent: Path) -> list[_NiftiOutput]:
    """Convert `files` in a new directory; return the outputs in acquisition order."""
    directory, paths = Path(mkdtemp(dir=parent)), {f.absolute(): None for f in files}
    # dcm2niix limits path lengths, and on Windows accepts only ASCII.
    root = os.path.commonpath([path.parent for path in paths])
    lines = (os.fsencode(path.relative_to(root)) + b"\n" for path in paths)
    (directory / "files.txt").write_bytes(b"".join(lines))
    options = [word for pair in _DCM2NIIX_OPTIONS.items() for word in pair]
    with subprocess.Popen(
        [dcm2niix.bin, *options, "-o", directory, directory / "files.txt"],
        cwd=root,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,  # and dropped, since it may quote the patient's name
        stderr=subprocess.STDOUT,
    ) as process:
        _wait_or_cancel(process)
    # Its exit status also covers the derived copies, so callers count the slices.
    stems = {
        path.stem
        for path in directory.glob("*.nii")
        if not _DERIVED_SUFFIX.search(path.stem)
    }
    # The file named ADC is the whole series, with the trace images left in.
    selected_stems = [stem for stem in stems if f"{stem}_ADC" not in stems]
    selected_stems.sort(key=lambda stem: (int(re.split(r"\D", stem)[0] or 0), stem))
    return [_read_output_header(directory / f"{stem}.nii") for stem in selected_stems]


def _wait_or_cancel(process: subprocess.Popen[bytes]) -> None:
    while True:
        try:
            check_cancelled()
            process.communicate(timeout=0.1)
            return
        except subprocess.TimeoutExpired:
            continue
        except Cancelled, KeyboardInterrupt:
            process.kill()
            raise


def _read_output_header(path: Path) -> _NiftiOutput:
    with path.open("rb") as file:
        header = nib.Nifti1Header.from_fileobj(file, check=False)
    columns, rows, slices, *extra_dims = map(int, (*header.get_data_shape(), 1, 1))
    shape, dtype = (prod(extra_dims), slices, rows, columns), header.get_data_dtype()
    return _NiftiOutput(
        path, header.get_data_offset(), shape, dtype, header.get_sform()
    )


def _order_planes(stack: Stack, images: Sequence[_NiftiOutput]) -> list[_Plane]:
    """Return the planes of `images` along the normal, if they match `stack`."""
    if not images or stack.first_frame.position is None:
        return []
    planes, count = [], len(stack.slice_offsets)
    if count == 1 < len(stack.volumes):
        return []  # it orders the repeats of one slice by instance number alone
    for image in images:
        volumes, slices = image.shape[:2]
        order = list(range(slices))
        if count > 1:
            step, start = (
                compute_normal(stack.first_frame) @ (LPS_TO_RAS @ image.affine)[:3, 2:]
            )
            order = order[:: 1 if step > 0 else -1]
            deviation = abs(start - stack.slice_offsets[0 if step > 0 else -1])
            if (
                slices != count
                or not deviation
                <= SPACING_TOLERANCE * np.diff(stack.slice_offsets).min()
            ):
                return []
        planes += [(image, t, k) for t in range(volumes) for k in order]
    return planes if len(planes) == len(stack.frames) else []


def _decode_ordered_copy(stack: Stack, directory: Path) -> list[_Plane]:
    """Return the planes of `stack`, decoded from a copy with its frames in order."""
    planes: list[_Plane] = []

    def get_encoding(frame: Frame) -> tuple[object, ...]:
        return frame.pixels.syntax, frame.pixels.dtype, frame.pixels.bits

    for _, group in groupby(stack.frames, get_encoding):
        frames = [(frame.pixels, frame.order[3]) for frame in group]
        for start in range(0, len(frames), _MAX_COPIED_FRAMES):
            batch = frames[start : start + _MAX_COPIED_FRAMES]
            _write_frames(directory / "copy.dcm", batch)
            images = _run_dcm2niix([directory / "copy.dcm"], directory)
            if [image.shape for image in images] != [
                (1, len(batch), *batch[0][0].shape)
            ]:
                syntax = batch[0][0].syntax
                syntax_text = f" from {syntax.name}" if syntax else ""
                raise IncompleteSeriesError(
                    stack.name, f"could not be decoded{syntax_text} by dcm2niix"
                )
            planes += [(images[0], 0, k) for k in range(len(batch))]
    return planes


def _iterate_mosaic_volumes(
    stack: Stack, images: Sequence[_NiftiOutput], on_disk: bool
) -> Iterator[Volume]:
    """Yield a volume per mosaic, with dcm2niix's geometry: only it parses the tiles."""
    outputs = [(image, t) for image in images for t in range(image.shape[0])]
    if len(outputs) != len(stack.frames):
        raise IncompleteSeriesError(
            stack.name, f"has {len(stack.frames)} mosaics, of which {len(outputs)} open"
        )
    for frame, (image, t) in zip(stack.frames, outputs, strict=True):
        shape = image.shape[1:]
        values = (_read_scaled_plane(frame, (image, t, k)) for k in range(shape[0]))
        array = assemble_array(
            shape, _get_output_dtype([frame]), values, image.affine, on_disk
        )
        yield make_oriented_volume(stack.name, {stack.name: array}, image.affine)


def _make_volume(
    stack: Stack, volume_index: int, planes: Sequence[_Plane], on_disk: bool
) -> Volume:
    name, frames = stack.name, stack.volumes[volume_index]
    shape, dtype = (
        (len(frames), *stack.first_frame.pixels.shape),
        _get_output_dtype(frames),
    )
    values: Iterator[np.ndarray] = map(_read_scaled_plane, frames, planes, strict=True)
    if stack.first_frame.position is None:
        steps = np.linalg.norm(stack.first_frame.axes, axis=1)[::-1]
        grid = Grid.from_spacing(shape, (stack.first_frame.thickness, *steps))
        return Volume({name: assemble_array(shape, dtype, values, None, on_disk)}, grid)
    notes = []
    if not stack.is_evenly_spaced:
        gaps = np.diff(stack.slice_offsets)
        count = min(
            ceil(gaps.sum() / gaps.min() - SPACING_TOLERANCE) + 1, 2 * len(frames)
        )
        values = _interpolate_planes(values, stack.slice_offsets, count)
        shape, dtype = (count, *shape[1:]), np.dtype(np.float32)
        notes.append(
            f"The slices of '{name}' are {gaps.min():.3g} to {gaps.max():.3g} mm "
            "apart, and were interpolated to steps of "
            f"{gaps.sum() / (count - 1):.3g} mm."
        )
    affine = stack.compute_affine(volume_index, shape[0])
    array = assemble_array(shape, dtype, values, affine, on_disk)
    return replace(
        make_oriented_volume(name, {name: array}, affine), notes=tuple(notes)
    )


def _get_output_dtype(frames: Sequence[Frame]) -> np.dtype:
    if any(frame.scale != (1, 0) for frame in frames):
        return np.dtype(np.float32)
    return np.result_type(*{frame.pixels.dtype for frame in frames})


def _read_scaled_plane(frame: Frame, plane: _Plane) -> np.ndarray:
    """Read and rescale `plane`, restoring the dtype that dcm2niix may change."""
    values = _NiftiOutput.read_plane(*plane).view(frame.pixels.dtype.newbyteorder("="))
    unused_bits = 8 * values.itemsize - frame.pixels.bits
    if unused_bits and values.dtype.kind != "f":
        values = (values << unused_bits) >> unused_bits
    slope, intercept = frame.scale
    return values if (slope, intercept) == (1, 0) else values * slope + intercept


def _interpolate_planes(
    planes: Iterator[np.ndarray], offsets: np.ndarray, count: int
) -> Iterator[np.ndarray]:
    """Interpolate `planes` at `offsets` linearly to `count` evenly spaced planes."""
    targets = np.linspace(offsets[0], offsets[-1], count)
    indices = np.interp(targets, offsets, range(len(offsets)))
    lower_indices = np.minimum(indices.astype(int), len(offsets) - 2)
    for k, (low, high) in enumerate(pairwise(planes)):
        for weight in indices[lower_indices == k] - k:
            yield (1 - weight) * low + weight * high


def _write_frames(path: Path, frames: Sequence[tuple[PixelData, int]]) -> None:
    """Copy `frames` of one encoding to `path`, without patient or geometry tags."""
    template, dataset = frames[0][0], Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.MRImageStorage, "2.25.1"
    dataset.Modality, dataset.SeriesNumber, dataset.InstanceNumber = "MR", 1, 1
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    dataset.NumberOfFrames, (dataset.Rows, dataset.Columns) = (
        len(frames),
        template.shape,
    )
    dataset.BitsAllocated, dataset.BitsStored = (
        8 * template.dtype.itemsize,
        template.bits,
    )
    dataset.PixelRepresentation = int(template.dtype.kind == "i")
    encoded = list(_iterate_encoded_frames(frames))
    if template.syntax:
        # dcm2niix decodes this subset of HTJ2K, but does not know its number.
        renamed = {uid.HTJ2KLosslessRPCL: uid.HTJ2KLossless}
        dataset.file_meta.TransferSyntaxUID = renamed.get(
            template.syntax, template.syntax
        )
        dataset.PixelData = encapsulate(encoded)
    else:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        floats = {4: "FloatPixelData", 8: "DoubleFloatPixelData"}
        keyword = (
            floats[template.dtype.itemsize]
            if template.dtype.kind == "f"
            else "PixelData"
        )
        values = np.frombuffer(b"".join(encoded), template.dtype)
        setattr(
            dataset, keyword, values.astype(template.dtype.newbyteorder("<")).tobytes()
        )
    dcmwrite(path, dataset, enforce_file_format=True)


def _iterate_encoded_frames(frames: Sequence[tuple[PixelData, int]]) -> Iterator[bytes]:
    for pixels, run in groupby(frames, key=lambda frame: frame[0]):
        with pixels.path.open("rb") as file:
            file.seek(pixels.start)
            if pixels.syntax:
                all_frames = list(
                    generate_frames(file, number_of_frames=pixels.frame_count)
                )
                yield from (all_frames[index] for _, index in run)
                continue
            size = prod(pixels.shape) * pixels.dtype.itemsize
            for _, index in run:
                file.seek(pixels.start + index * size)
                yield file.read(size)
