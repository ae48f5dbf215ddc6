"""The labelled images that `recognize` ranks: their descriptors and file format.

A codebook file is a zip archive of a JSON header and the prototypes' bytes.
"""

import json
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Interval, MinLen

from ... import __version__
from ...core.aliases import ImageLike, PathLike, VolumeLike
from ...core.errors import InputError
from ...core.grid import as_axis
from ...core.limits import MAX_HEADER_BYTES
from ...core.memory import BUFFER_VOXELS
from ...core.progress import report_progress
from ...core.raster import get_chunk_shape, read_region
from ...core.records import Axes, Floats, Record, from_json, to_json
from ...core.regions import get_full_region
from ...core.volume import Volume, quote_names
from ...io.atomic import stage_output
from ...io.images import can_read
from ...io.layer_images import is_layer
from ...io.loading import as_volume
from ...io.writing import lock_output_file

Scale = Literal["image", "fixed"]
_MAX_DEFAULT_SIDE = 256
"""Maximum rows and columns of a prototype, in pixels, unless ``size`` is passed."""

FORMAT_VERSION = 1
MAX_CODEBOOK_BYTES = 2**31
"""Maximum bytes of all prototypes."""
_HEADER, _PROTOTYPES = "codebook.json", "prototypes.bin"

SideLength = Annotated[int, Interval(ge=1)]

_MAX_ASPECT_RATIO_CHANGE = 1.25
"""Maximum factor by which resizing may change an image's aspect ratio."""
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_SLAB_VALUES = 2 * BUFFER_VOXELS
"""Number of values, over all channels, that `iter_slices` reads at a time."""


@dataclass(frozen=True, eq=False, repr=False)
class Codebook:
    """Labelled images, each kept as a prototype of its own.

    Make one with `from_images`, `from_slices` or `load`.

    Attributes
    ----------
    prototypes
        Bytes, (prototype, channel, row, column).
    layout
        Their labels, channel names, size and scale.
    inputs
        The files that it was built from, which `save` never replaces.

    Examples
    --------
    >>> mr.Codebook.from_slices(volume, axis=0).save("axial.codebook")
    >>> mr.Codebook.load("axial.codebook").channels
    ('t1', 't2')
    """

    prototypes: np.ndarray
    layout: CodebookHeader
    inputs: tuple[Path, ...] = ()

    @classmethod
    def from_images(
        cls,
        images: ImageLike | Iterable[ImageLike],
        labels: Sequence[int | str] | None = None,
        *,
        size: tuple[int, int] | None = None,
        scale: Scale = "image",
        color: bool = False,
    ) -> Codebook:
        """Build a codebook from 2D images.

        Parameters
        ----------
        images
            Arrays, layers, files or directories, or one directory. An array is (row,
            column), (channel, row, column) or an RGB picture.
        labels
            A name or whole number for each image; several may share one. By default
            it is the image's subdirectory, else its file or layer name, else its index.
        size
            Rows and columns of the prototypes. By default those of the first image,
            reduced to at most 256 a side.
        scale
            ``"image"`` puts each image on its own scale, so that units do not matter.
            ``"fixed"`` uses one for all: 0 to 255 for bytes, else the data's range.
        color
            Keep the red, green and blue of pictures, rather than make them grey.

        Examples
        --------
        >>> t1 = np.asarray(volume["t1"])
        >>> codebook = mr.Codebook.from_images([t1[12], t1[28]], ["low", "high"])
        """
        is_single = isinstance(images, str | os.PathLike | Volume) or is_layer(images)
        sources: Any = [images] if is_single else images
        labelled_images: list[tuple[Any, int | str]] = []
        for image in sources:
            if not isinstance(image, str | os.PathLike):
                labelled_images.append(
                    (image, image.name if is_layer(image) else len(labelled_images))
                )
            elif (path := Path(image).expanduser()).is_dir():
                labelled_images += _list_labelled_images(path)
            else:
                labelled_images.append((path, _get_stem(path)))
        if not labelled_images:
            raise InputError("A codebook needs at least one image.")
        image_labels = (
            [label for _, label in labelled_images] if labels is None else list(labels)
        )
        if len(image_labels) != len(labelled_images):
            raise InputError(
                f"There are {len(labelled_images)} images but {len(image_labels)} "
                "labels."
            )

        def iter_planes() -> Iterator[Plane]:
            channels: tuple[str, ...] = ()
            for i, (image, _) in enumerate(labelled_images):
                plane = read_plane(image, f"Image {i}", color, channels)
                channels = channels or plane.channels
                yield plane

        codebook = cls._from_planes(iter_planes, image_labels, size, scale, color, None)
        return replace(
            codebook, inputs=tuple(x for x, _ in labelled_images if isinstance(x, Path))
        )

    @classmethod
    def from_slices(
        cls,
        volume: VolumeLike,
        axis: int = 0,
        *,
        size: tuple[int, int] | None = None,
        scale: Scale = "image",
    ) -> Codebook:
        """Build a codebook of a volume's slices, labelled with their numbers from 0.

        Parameters
        ----------
        volume
            A `Volume` of any number of channels, or the paths, layers or arrays to
            make one from.
        axis
            The axis to slice along; 0 is axial for a file.
        size, scale
            As in `from_images`.
        """
        volume = as_volume(volume)
        axis = as_axis(axis)
        indices = range(volume.shape[axis])

        def iter_planes() -> Iterator[Plane]:
            return iter_slices(volume, axis, indices, False, "Each slice")

        codebook = cls._from_planes(iter_planes, indices, size, scale, False, axis)
        return replace(codebook, inputs=volume.files)

    @classmethod
    def _from_planes(
        cls,
        iter_planes: Callable[[], Iterator[Plane]],
        labels: Sequence[object],
        size: tuple[int, int] | None,
        scale: Scale,
        color: bool,
        axis: Any,
    ) -> Codebook:
        """Build a codebook; a fixed `scale` calls `iter_planes` twice."""
        if scale not in ("image", "fixed"):
            raise InputError(f"scale must be 'image' or 'fixed', got {scale!r}.")
        label_values = [
            int(v) if isinstance(v, int | np.integer) else str(v) for v in labels
        ]
        limits = (
            _compute_limits(iter_planes(), len(label_values))
            if scale == "fixed"
            else None
        )
        for i, plane in enumerate(iter_planes()):
            report_progress("Building the codebook", i, len(label_values))
            if i == 0:
                layout = CodebookHeader(
                    labels=tuple(label_values),
                    channels=plane.channels,
                    size=_limit_size(*plane.values.shape[1:]) if size is None else size,
                    limits=limits,
                    color=color,
                    axis=axis,
                )
                prototypes = np.empty(layout.shape, np.uint8)
            prototypes[i] = compute_descriptors(plane, layout)
        prototypes.flags.writeable = False
        return cls(prototypes, layout)

    @classmethod
    def load(cls, path: PathLike) -> Codebook:
        """Read the codebook file at `path`. No code in it is executed."""
        layout, prototypes = read_codebook(Path(path).expanduser())
        return cls(prototypes, layout)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the codebook to one compressed file at `path`, atomically."""
        path = Path(path).expanduser()
        with lock_output_file(path, overwrite=overwrite, inputs=self.inputs):
            write_codebook(path, self.layout, self.prototypes)

    @property
    def labels(self) -> tuple[int | str, ...]:
        """The label of each prototype."""
        return self.layout.labels

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the channels, in order."""
        return self.layout.channels

    @property
    def axis(self) -> int | None:
        """The axis that was sliced; None for a codebook of images."""
        return self.layout.axis

    def __len__(self) -> int:
        return len(self.prototypes)

    def __repr__(self) -> str:
        return f"<Codebook of {self}>"

    def __str__(self) -> str:
        n, channels, rows, columns = self.prototypes.shape
        labels = len(set(self.labels))
        return (
            f"{n:,} image{'s' * (n != 1)} with {labels:,} label{'s' * (labels != 1)}, "
            f"{rows} x {columns} pixels in {channels} channel{'s' * (channels != 1)}"
        )


def _limit_size(rows: int, columns: int) -> tuple[int, int]:
    """Scale `rows` and `columns` down to at most `_MAX_DEFAULT_SIDE`."""
    factor = min(_MAX_DEFAULT_SIDE / max(rows, columns), 1)
    return max(round(rows * factor), 1), max(round(columns * factor), 1)


def _compute_limits(planes: Iterator[Plane], count: int) -> np.ndarray:
    """Return the (channel, 2) minima and maxima of the `count` `planes`."""
    ranges: list[np.ndarray] = []
    for i, plane in enumerate(planes):
        report_progress("Finding the range", i, count)
        # `compute_descriptors` later rejects an image with another channel count, by
        # name.
        if not ranges or len(plane.values) == len(ranges[0]):
            ranges.append(plane.compute_ranges())
    return np.stack([np.min(ranges, axis=(0, 2)), np.max(ranges, axis=(0, 2))], axis=1)


class CodebookHeader(Record, kind="codebook"):
    """The metadata of a codebook.

    Attributes
    ----------
    labels
        One for each prototype.
    channels, size
        The names of a prototype's channels, and its rows and columns.
    limits
        The values that become 0 and 255 in each channel. None if every image is
        put on its own scale.
    color
        Whether colour pictures keep their three channels.
    axis
        The axis along which a volume was sliced, if one was.
    """

    labels: Annotated[tuple[int | str, ...], MinLen(1)]
    channels: Annotated[tuple[str, ...], MinLen(1)]
    size: tuple[SideLength, SideLength]
    limits: Annotated[Floats | None, Axes("channel", "end")] = None
    color: bool = False
    axis: Literal[0, 1, 2] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limits is not None and self.limits.shape != (len(self.channels), 2):
            raise ValueError(
                f"limits must have shape ({len(self.channels)}, 2), "
                f"got {self.limits.shape}"
            )
        if prod(self.shape) > MAX_CODEBOOK_BYTES:
            raise ValueError(f"size {self.size} makes the codebook exceed 2 GiB")

    @property
    def shape(self) -> tuple[int, ...]:
        """(prototype, channel, row, column)."""
        return (len(self.labels), len(self.channels), *self.size)


def write_codebook(path: Path, layout: CodebookHeader, prototypes: np.ndarray) -> None:
    """Write a codebook to `path`; equal content gives identical bytes."""
    header = {
        "format_version": FORMAT_VERSION,
        "written_by": f"napari-mrclust {__version__}",
        layout.kind: layout,
    }
    members = {_HEADER: to_json(header).encode(), _PROTOTYPES: prototypes.tobytes()}
    with (
        stage_output(path) as staging_path,
        zipfile.ZipFile(staging_path, "w") as archive,
    ):
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def read_codebook(path: Path) -> tuple[CodebookHeader, np.ndarray]:
    """Return the header and prototypes at `path`, verified by the zip checksums."""
    if not path.exists():
        raise InputError(f"'{path}' does not exist.")
    try:
        with zipfile.ZipFile(path) as archive:
            with archive.open(_HEADER) as file:
                text = file.read(MAX_HEADER_BYTES)
            version = json.loads(text)["format_version"]
            if version <= FORMAT_VERSION:
                layout = from_json(text)[CodebookHeader.kind]
                if archive.getinfo(_PROTOTYPES).file_size != prod(layout.shape):
                    raise ValueError("the prototypes' size differs from the header's")
                data = np.frombuffer(archive.read(_PROTOTYPES), np.uint8)
                return layout, data.reshape(layout.shape)
    except Exception as error:  # zipfile, zlib and json each have their own
        raise InputError(f"'{path}' is damaged or not a codebook file.") from error
    raise InputError(
        f"'{path}' has format version {version}, and this release reads up to "
        f"{FORMAT_VERSION}; upgrade napari-mrclust."
    )


@dataclass(frozen=True, eq=False)
class Plane:
    """One image as (channel, row, column); `name` is for messages."""

    values: np.ndarray
    channels: tuple[str, ...]
    name: str

    def compute_ranges(self) -> np.ndarray:
        """Return each channel's finite range, extended to 0; (0, 255) for uint8."""
        if self.values.dtype == np.uint8:
            return np.tile([0.0, 255.0], (len(self.values), 1))
        finite_values = [v[np.isfinite(v)].astype(float) for v in self.values]
        return np.array([(v.min(initial=0), v.max(initial=0)) for v in finite_values])


def iter_slices(
    volume: Volume, axis: int, indices: range, color: bool, name: str
) -> Iterator[Plane]:
    """Yield the consecutive slices `indices` along `axis`, reading a slab at a time.

    RGB is converted to grey unless `color`. `name` is for error messages.
    """
    slice_value_count = len(volume.names) * np.prod(volume.shape) // volume.shape[axis]
    chunk_depth = get_chunk_shape(volume[volume.names[0]])[axis]
    slab_depth = chunk_depth * max(
        int(_SLAB_VALUES // (slice_value_count * chunk_depth)), 1
    )
    for start in indices[::slab_depth]:
        region = list(get_full_region(volume.shape))
        region[axis] = slice(start, min(start + slab_depth, indices.stop))
        slab = np.stack(
            [read_region(c, tuple(region)) for c in volume.channels.values()]
        )
        for values in np.moveaxis(slab, axis + 1, 0):
            if volume.color and not color and len(values) == 3:
                grey = np.tensordot(_LUMA_WEIGHTS, values, 1)[None]
                grey = grey if values.dtype.kind == "f" else grey.round()
                yield Plane(grey.astype(values.dtype), ("grey",), name)
            else:
                yield Plane(values, volume.names, name)


def read_plane(
    image: VolumeLike,
    name: str,
    color: bool,
    channels: Sequence[str] = (),
    index: int | None = None,
    axis: int = 0,
) -> Plane:
    """Return the 2D `image`, or slice `index` along `axis` of a volume.

    If the image has all of `channels`, they are selected in that order.
    """
    if isinstance(image, str | os.PathLike):
        name = f"'{image}'"
    elif not isinstance(image, Volume | list | tuple | dict) and not any(
        hasattr(image, attribute) for attribute in ("shape", "data")
    ):
        raise InputError(f"{name} should be an array, a layer, a volume or a path.")
    volume = as_volume(image)
    if index is None and len(getattr(image, "shape", ())) == 3:
        volume = _reinterpret_as_channels(image, volume)
    has_channel_names = volume.names[0] != "channel 1"  # bare arrays are only numbered
    if has_channel_names and channels and set(channels) <= set(volume.names):
        volume = volume.select(*channels)
    axis = as_axis(axis)
    if index is None:
        if 1 not in volume.shape:
            raise InputError(f"{name} is a volume, not one image; choose a slice.")
        index, axis = 0, volume.shape.index(1)
    if not 0 <= index < volume.shape[axis]:
        raise InputError(
            f"{name} has slices 0 to {volume.shape[axis] - 1}, and no slice {index}."
        )
    return next(iter_slices(volume, axis, range(index, index + 1), color, name))


def _reinterpret_as_channels(image: Any, volume: Volume) -> Volume:
    """Treat the 3D array `image` as (channel, row, column), unless it is RGB."""
    if isinstance(image, Volume) or volume.color:
        return volume
    return Volume.from_arrays([image[c] for c in range(image.shape[0])])


def compute_descriptors(plane: Plane, layout: CodebookHeader) -> np.ndarray:
    """Return `plane` as uint8, at the size and on the intensity scale of `layout`."""
    size = plane.values.shape[1:]
    if len(plane.values) != len(layout.channels):
        raise InputError(
            f"{plane.name} has {len(plane.values)} channel"
            f"{'s' * (len(plane.values) != 1)}, but the codebook has "
            f"{len(layout.channels)}: {quote_names(layout.channels)}."
        )
    aspect_ratio_change = size[0] * layout.size[1] / (size[1] * layout.size[0])
    if max(aspect_ratio_change, 1 / aspect_ratio_change) > _MAX_ASPECT_RATIO_CHANGE:
        raise InputError(
            f"{plane.name} is {size[0]} x {size[1]} pixels; its aspect ratio differs "
            f"from the codebook's {layout.size[0]} x {layout.size[1]} by a factor of "
            f"more than {_MAX_ASPECT_RATIO_CHANGE}."
        )
    descriptors = np.empty(layout.shape[1:], np.uint8)
    for c, channel in enumerate(plane.values.astype(np.float64)):
        is_finite = np.isfinite(channel)
        low, high = (
            _estimate_range(channel[is_finite])
            if layout.limits is None
            else layout.limits[c]
        )
        scaled = np.where(is_finite, (channel - low) / (high - low or 1), 0).clip(0, 1)
        if size != layout.size:
            from skimage.transform import resize

            scaled = resize(scaled, layout.size, order=1)
        descriptors[c] = np.rint(255 * scaled)
    return descriptors


def _estimate_range(values: np.ndarray) -> tuple[float, float]:
    """Return a robust (low, high) range of the nonzero `values`, with low at most 0."""
    nonzero_values = values[values != 0]
    if not len(nonzero_values):
        return 0.0, 1.0
    low, high = np.quantile(nonzero_values, (0.005, 0.995))
    return min(low, 0.0), high


def _list_labelled_images(directory: Path) -> list[tuple[Path, str]]:
    """Return each image below `directory` with its label: its subdirectory or stem."""
    labelled_paths = []
    for path in sorted(directory.rglob("*"), key=_get_natural_sort_key):
        parts = path.relative_to(directory).parts
        if path.is_file() and can_read(path) and not any(p[0] == "." for p in parts):
            labelled_paths.append(
                (path, parts[0] if len(parts) > 1 else _get_stem(path))
            )
    if not labelled_paths:
        raise InputError(f"'{directory}' holds no images.")
    return labelled_paths


def _get_stem(path: Path) -> str:
    """Return the name of `path` without its suffix and any ``.gz``."""
    return Path(path.name.removesuffix(".gz")).stem


def _get_natural_sort_key(path: Path) -> list[int | str]:
    parts = re.split(r"([0-9]+)", path.as_posix())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]
