"""Named channels on one grid."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import InputError
from .grid import Grid
from .limits import MAX_CHANNELS, MAX_VOXELS
from .provenance import Motion, SeriesReference
from .raster import Source, as_3d, slice_source
from .regions import Shape

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Volume:
    """A multispectral image: one (z, y, x) array per channel, and their geometry.

    Make one with `load`, `from_layers` or `Volume.from_arrays`.

    Attributes
    ----------
    channels
        The arrays by name. They may be lazy; ``np.asarray`` reads one.
    grid
        Their common geometry.
    files
        The files or folders that `load` read them from, if it did.
    loaded_as, base
        The name that `load` gives each channel of `files`, and that of the channel
        whose grid is used. Empty if loading the files would not give this volume.
    series
        For each channel that was read from DICOM, the identity of its images.
    notes
        What a user should know about how they were read, such as resampling.
    color
        Whether the channels are the red, green and blue of a picture.
    pyramid
        Coarser copies of each channel for display, where the file holds them.
    placement
        For a volume made from layers, how those layers sit in the viewer.
    motions, originals
        After `align`: each channel's motion, and those that it changed as they were.

    Examples
    --------
    >>> volume = mr.load("t1.nii.gz", "t2.nii.gz")
    >>> volume.shape, volume.spacing  # voxels and mm, along (z, y, x)
    >>> t1 = np.asarray(volume["t1"])
    """

    channels: Mapping[str, Source]
    grid: Grid
    files: tuple[Path, ...] = ()
    loaded_as: Mapping[str, str] = field(default_factory=dict)
    base: str = ""
    notes: tuple[str, ...] = ()
    color: bool = False
    pyramid: Mapping[str, Sequence[Source]] = field(default_factory=dict)
    placement: Mapping[str, Any] = field(default_factory=dict)
    motions: Mapping[str, Motion] = field(default_factory=dict)
    originals: Mapping[str, Source] = field(default_factory=dict)
    series: Mapping[str, SeriesReference] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_size("The volume", self.grid.shape, len(self.channels))
        for name, array in self.channels.items():
            if tuple(array.shape) != self.grid.shape:
                raise InputError(
                    f"Channel '{name}' has shape {tuple(array.shape)}, "
                    f"but '{self.names[0]}' has {self.grid.shape}."
                )
            if np.dtype(array.dtype).kind not in "biuf":
                raise InputError(
                    f"Channel '{name}' holds {array.dtype} values, not real numbers."
                )

    @classmethod
    def from_arrays(cls, arrays: Any, spacing: Sequence[float] | None = None) -> Volume:
        """Wrap numpy, dask or zarr arrays without copying or turning them.

        Parameters
        ----------
        arrays
            A dict from channel name to a 2D or 3D array; a list of such arrays;
            or one array that is (y, x), (z, y, x), (channel, z, y, x), or an
            RGB(A) picture of bytes shaped (y, x, 3 or 4).
        spacing
            Voxel size in mm along the arrays' axes; 1 mm if not given.

        Examples
        --------
        >>> t1 = np.zeros((20, 64, 64))
        >>> mr.Volume.from_arrays({"T1": t1}, spacing=(3, 1, 1)).shape
        (20, 64, 64)
        """
        if hasattr(arrays, "shape"):
            arrays = as_source(arrays, "The image")
        color = _is_rgb_image(arrays)
        if color:
            arrays = split_colors(arrays)
        elif hasattr(arrays, "shape"):
            has_channel_axis = len(arrays.shape) == 4
            check_size(
                "The array",
                arrays.shape[-3:],
                arrays.shape[0] if has_channel_axis else 1,
            )
            arrays = (
                [slice_source(arrays, i) for i in range(arrays.shape[0])]
                if has_channel_axis
                else [arrays]
            )
        if not isinstance(arrays, Iterable):
            raise InputError(
                f"A volume is made of arrays, files or layers, not {arrays!r:.60}."
            )
        if not isinstance(arrays, Mapping):
            arrays = {f"channel {i}": array for i, array in enumerate(arrays, 1)}
        channels = {str(name): _as_channel(name, a) for name, a in arrays.items()}
        if not channels:
            raise InputError("A volume needs at least one channel.")
        shape = tuple(next(iter(channels.values())).shape)
        voxel_size = (
            (1.0, 1.0, 1.0) if spacing is None else tuple(np.ravel(spacing).tolist())
        )
        if len(voxel_size) == 2 and shape[0] == 1:
            voxel_size = (1.0, *voxel_size)
        return cls(channels, Grid.from_spacing(shape, voxel_size), color=color)

    @property
    def names(self) -> tuple[str, ...]:
        """The channel names, in order."""
        return tuple(self.channels)

    @property
    def shape(self) -> Shape:
        """Voxels along (z, y, x)."""
        return self.grid.shape

    @property
    def spacing(self) -> tuple[float, ...]:
        """Voxel size in mm along (z, y, x)."""
        return self.grid.spacing

    @property
    def motion(self) -> pd.DataFrame:
        """A table of how far `align` moved each channel, in mm and degrees."""
        import pandas as pd

        motions = [(name, self.motions.get(name)) for name in self.names]
        rows = [
            (name, m.mm, m.degrees) if m else (name, 0.0, 0.0) for name, m in motions
        ]
        return pd.DataFrame(rows, columns=["channel", "mm", "degrees"])

    @property
    def unaligned(self) -> Volume:
        """The channels as they were before `align`."""
        channels = {n: self.originals.get(n, a) for n, a in self.channels.items()}
        return replace(self, channels=channels, motions={}, originals={})

    def __getitem__(self, name: str) -> Source:
        return self.channels[name]

    def select(self, *names: str) -> Volume:
        """Return a volume of the named channels, in that order.

        Examples
        --------
        >>> volume.select("t2").names
        ('t2',)
        """
        for name in names:
            if name not in self.channels:
                raise InputError(
                    f"There is no channel '{name}', only {quote_names(self.names)}."
                )
        return replace(self, channels={name: self.channels[name] for name in names})

    def __repr__(self) -> str:
        return f"<Volume of {quote_names(self.names)}: {self.grid}>"


def rename_channels(volume: Volume, names: Iterable[str]) -> Volume:
    """Return `volume` with its channels, and their DICOM series, under `names`."""
    new_names = dict(zip(volume.names, names, strict=True))
    other_series = {n: s for n, s in volume.series.items() if n not in new_names}
    series = {new_names[n]: s for n, s in volume.series.items() if n in new_names}
    return replace(
        volume,
        channels={new: volume[old] for old, new in new_names.items()},
        series=other_series | series,
    )


def check_size(description: str, shape: Sequence[int], channel_count: int) -> None:
    """Raise `InputError` if the image named by `description` is empty or too large."""
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise InputError(
            f"{description} has {channel_count} channels; "
            f"1 to {MAX_CHANNELS} are supported."
        )
    if min(shape, default=0) < 1 or prod(int(n) for n in shape) > MAX_VOXELS:
        raise InputError(
            f"{description} claims {' x '.join(str(n) for n in shape)} voxels; "
            f"1 to {MAX_VOXELS:,} are supported."
        )


def as_source(array: Any, description: str) -> Source:
    """Return `array` unchanged if it is a `Source`, and convert nested lists to one.

    `description` names it in the error for a path or another object.
    """
    if hasattr(array, "shape") and hasattr(array, "dtype"):
        return array
    if hasattr(array, "shape") or isinstance(array, str | PathLike):
        raise InputError(
            f"{description} is a {type(array).__name__}, not an array; "
            "give its voxels, or open its file with load."
        )
    return np.asarray(array)


def split_colors(picture: Source) -> dict[str, Source]:
    """Return the red, green and blue channels along the last axis of `picture`."""
    names = ("red", "green", "blue")
    return {name: slice_source(picture, (..., i)) for i, name in enumerate(names)}


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Append " (2)", " (3)" and so on to repeated `names`."""
    unique_names: list[str] = []
    for name in names:
        candidate, count = name, 1
        while candidate in unique_names:
            count += 1
            candidate = f"{name} ({count})"
        unique_names.append(candidate)
    return unique_names


def quote_names(names: Iterable[object]) -> str:
    """Return `names` quoted and separated by commas, for a message."""
    return ", ".join(f"'{name}'" for name in names)


def _is_rgb_image(array: Any) -> bool:
    shape: Shape = getattr(array, "shape", ())
    return len(shape) == 3 and shape[2] in (3, 4) and array.dtype == np.uint8


def _as_channel(name: object, array: Any) -> Source:
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(np.float32), np.nan)
    source = as_source(array, f"Channel '{name}'")
    if len(source.shape) not in (2, 3):
        raise InputError(
            f"Channel '{name}' has {len(source.shape)} axes; it needs 2 or 3."
        )
    return as_3d(source)
