"""Load files, layers and arrays as one volume, and reload a saved result's sources."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..core.aliases import PathLike, VolumeLike
from ..core.errors import InputError
from ..core.grid import Grid
from ..core.provenance import SeriesReference
from ..core.records import Record
from ..core.volume import Volume, make_unique_names, quote_names
from ..spatial.resample import resample_by_header
from .axes import pair_by_index
from .decompression import map_in_threads
from .directories import check_one_subject
from .formats import DAMAGED_NOTE_PREFIX, DICOM
from .images import filter_dicom_paths, read_images, resolve_path
from .layer_images import METADATA_KEY, get_file_channel, is_layer, read_layer

if TYPE_CHECKING:
    from napari.layers import Layer

PAIRED_BY_INDEX_NOTE = (
    "was paired voxel by voxel with the first image: they have one shape, and one of "
    "them does not state its place in the scanner."
)
_MAX_STUDY_COMBINATIONS = 64
"""Maximum number of combinations of DICOM studies that are tried for one result."""


class Origin(Record, kind="origin"):
    """The source of a mask or drawing, recorded so that a script can refer to it."""

    type: Literal["file", "layer", "array"]
    name: str = ""

    @classmethod
    def from_source(cls, source: object) -> Origin:
        if isinstance(source, str | os.PathLike):
            return cls(type="file", name=str(resolve_path(source)))
        if not is_layer(source):
            return cls(type="array")
        if get_file_channel(source) and source.metadata[METADATA_KEY]["alone"]:
            return cls.from_source(source.metadata[METADATA_KEY]["files"][0])
        return cls(type="layer", name=source.name)


def load(
    *paths: PathLike | Sequence[PathLike],
    channels: Sequence[str] | None = None,
    grid: str | Grid | None = None,
) -> Volume:
    """Open image files or directories as one volume, reoriented to (S, A, R).

    Parameters
    ----------
    *paths
        Channels are named after them. A 4D file, an RGB picture or a directory gives
        several channels.
    channels
        The channels to keep, in this order; all if not given.
    grid
        The channel whose grid the others are resampled onto; the first if not given.

    Notes
    -----
    If a file is refused, the message names it and the cause. Read ``volume.notes`` for
    whatever was skipped, assumed or resampled.

    Examples
    --------
    >>> volume = mr.load("t1.nii.gz", "t2.nii.gz")
    >>> volume.names
    ('t1', 't2')
    >>> volume = mr.load(".", channels=["flair", "t1"], grid="t1")  # from a directory
    """
    flat_paths = _flatten_arguments(paths)
    if not flat_paths:
        raise InputError("Give at least one image file.")
    for path in flat_paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"load takes paths, not a {type(path).__name__}; use "
                "Volume.from_arrays for arrays, and from_layers for layers."
            )
    channels = [channels] if isinstance(channels, str) else channels
    # A caller that names channels or a saved grid needs no check for mixed subjects.
    selects_channels = bool(channels) or isinstance(grid, Grid)
    if not selects_channels:
        for path in flat_paths:
            check_one_subject(Path(path).expanduser())
    volumes_by_path = map_in_threads(
        lambda path: read_images(path, selects_channels), flat_paths
    )
    volumes, files = (
        [v for each in volumes_by_path for v in each],
        tuple(map(resolve_path, flat_paths)),
    )
    volume = combine_volumes(volumes, channels, grid)
    return replace(volume, files=files, loaded_as={name: name for name in volume.names})


def from_layers(
    *layers: Layer | Sequence[Layer], grid: str | Grid | None = None
) -> Volume:
    """Use napari Image layers as channels. Results are displayed on the first layer.

    Examples
    --------
    >>> layers = viewer.open(["t1.nii.gz", "t2.nii.gz"], plugin="napari-mrclust")
    >>> result = mr.cluster(mr.from_layers(layers), "kmeans")
    """
    flat_layers = _flatten_arguments(layers)
    for layer in flat_layers:
        if not (is_layer(layer) and hasattr(layer, "colormap")):
            name = getattr(layer, "name", type(layer).__name__)
            raise InputError(f"'{name}' is not an image layer.")
    if not flat_layers:
        raise InputError("Choose at least one image layer.")
    # napari numbers a second subject's "t1" as "t1 [1]", which no file would match.
    names = [re.sub(r" \[\d+\]$", "", layer.name) for layer in flat_layers]
    if len(set(names)) < len(names):
        names = [layer.name for layer in flat_layers]
    first = read_layer(flat_layers[0], name=names[0])
    rest = [
        read_layer(x, first, n) for x, n in zip(flat_layers[1:], names[1:], strict=True)
    ]
    volume = combine_volumes([first, *rest], None, grid)
    placement = {
        **volume.placement,
        "layers": tuple(layer.name for layer in flat_layers),
    }
    file_channels = [get_file_channel(layer) for layer in flat_layers]
    if len(set(file_channels) - {None}) == len(volume.names):
        loaded_as = dict(zip(volume.names, map(str, file_channels), strict=True))
        volume = replace(
            volume, loaded_as=loaded_as, base=loaded_as.get(volume.base, "")
        )
    return replace(volume, placement=placement)


def _flatten_arguments(arguments: Iterable[Any]) -> list[Any]:
    """Flatten `arguments`, each of which is one path or layer, or a collection."""
    flat: list[Any] = []
    for source in arguments:
        is_collection = isinstance(source, Iterable) and not isinstance(source, str)
        flat.extend(source if is_collection else [source])
    return flat


def combine_volumes(
    volumes: Sequence[Volume], channels: Sequence[str] | None, grid: str | Grid | None
) -> Volume:
    """Join `channels` of `volumes` on `grid`, resampling lazily by their headers.

    `grid` is a `Grid` or a channel name; None selects the first channel's grid.
    """
    sources = [(volume, name) for volume in volumes for name in volume.names]
    names = make_unique_names(name for _, name in sources)
    by_name = dict(zip(names, sources, strict=True))
    for name in (*(channels or ()), *([grid] if isinstance(grid, str) else [])):
        if name not in by_name:
            damage_notes = {
                n for v in volumes for n in v.notes if n.startswith(DAMAGED_NOTE_PREFIX)
            }
            missing = f"There is no channel '{name}', only {quote_names(names)}."
            raise InputError(" ".join([missing, *sorted(damage_notes)]))
    names = list(channels or names)
    base = by_name[grid if isinstance(grid, str) else names[0]][0]
    target = grid if isinstance(grid, Grid) else base.grid
    # A saved grid does not record that it was guessed, but its source does.
    inferred_grids = (
        v.grid for v in volumes if v.grid.assumed_position and v.grid.matches(target)
    )
    pairing_grid = next(inferred_grids, target) if isinstance(grid, Grid) else target
    arrays, pyramid, resampled_names, pairing_notes = {}, {}, [], []
    for name in names:
        volume, source_name = by_name[name]
        if (
            by_index := pair_by_index(volume[source_name], volume.grid, pairing_grid)
        ) is not None:
            arrays[name] = by_index
            pairing_notes.append(f"'{name}' {PAIRED_BY_INDEX_NOTE}")
            continue
        arrays[name] = resample_by_header(
            volume[source_name], volume.grid, target, name
        )
        if arrays[name] is not volume[source_name]:
            resampled_names.append(name)
        elif source_name in volume.pyramid:
            pyramid[name] = volume.pyramid[source_name]
    used_volumes = [by_name[name][0] for name in names]
    notes = [note for volume in used_volumes for note in volume.notes] + pairing_notes
    if resampled_names:
        verb = "was" if len(resampled_names) == 1 else "were"
        notes.append(
            f"{quote_names(resampled_names)} {verb} resampled by "
            f"header onto {target}; voxels that a channel does not cover are left out."
        )
    files = [file for volume in used_volumes for file in volume.files]
    return Volume(
        arrays,
        target,
        files=tuple(dict.fromkeys(files)) if all(v.files for v in used_volumes) else (),
        base=next((n for n, (v, _) in by_name.items() if v.grid.matches(target)), ""),
        notes=tuple(dict.fromkeys(notes)),
        color=all(volume.color for volume in used_volumes),
        pyramid=pyramid,
        placement=base.placement,
        series={
            name: volume.series[source_name]
            for name, (volume, source_name) in by_name.items()
            if source_name in volume.series and (name in names or volume is base)
        },
    )


def as_volume(volume_like: VolumeLike) -> Volume:
    """Convert paths, layers or arrays to a `Volume`; return a `Volume` unchanged."""
    if isinstance(volume_like, Volume):
        return volume_like
    source: Any = volume_like  # dispatched on its first item
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(first, str | os.PathLike):
        return load(source)
    return from_layers(source) if is_layer(first) else Volume.from_arrays(source)


def iter_source_candidates(
    paths: Sequence[Path],
    grid: Grid,
    channels: Sequence[str],
    series: Mapping[str, SeriesReference],
) -> Iterator[Volume]:
    """Yield volumes on `grid` that may be the recorded one; the caller checks voxels.

    DICOM channels are selected by their references in `series`. Without references,
    as in file formats 1 and 2, each directory is tried whole and then study by study.
    """
    with suppress(InputError):
        dicom_paths = filter_dicom_paths(paths)
        if not dicom_paths:
            yield load(paths, grid=grid)
            return
        reader = DICOM.load_module(dicom_paths[0])
        pending = {name: series[name] for name in channels if name in series}
        loaded_as: dict[str, str] = {}
        alternatives: list[list[list[Volume]]] = []
        for path in paths:
            if path not in dicom_paths:
                alternatives.append([read_images(path, selects_channels=True)])
            elif series:
                matches = reader.read_referenced(path, pending)
                pending = {n: r for n, r in pending.items() if n not in matches}
                alternatives.append([[volume for volume, _ in matches.values()]])
            else:
                alternatives.append(reader.read_legacy_studies(path))
        if pending:
            return
        for selection in islice(product(*alternatives), _MAX_STUDY_COMBINATIONS):
            volumes = [volume for group in selection for volume in group]
            for volume in volumes:
                loaded_as |= volume.loaded_as
            with suppress(InputError):
                names = {name for volume in volumes for name in volume.names}
                has_names = names.issuperset(channels)
                combined = combine_volumes(
                    volumes, channels if has_names else None, grid
                )
                yield replace(
                    combined,
                    files=tuple(map(resolve_path, paths)),
                    loaded_as={n: loaded_as.get(n, n) for n in combined.names},
                )
