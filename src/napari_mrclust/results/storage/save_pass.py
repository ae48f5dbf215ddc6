"""Compute the maps, scores and checksums for a save in one pass over the source."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.memory import fits_in_memory
from ...core.raster import Source
from ...core.regions import (
    Region,
    Shape,
    expand_region,
    get_region_shape,
    invert_axes,
    permute_axes,
    to_relative,
)
from ...engine.spill import SpillArray
from ...engine.tasks import get_cluster_client, get_scheduler
from ...io.formats import ZARR, get_format
from ...metrics.intensities import IntensityAccumulator, compute_class_histograms
from ...metrics.scores import compute_scores, get_sicm_key
from ...metrics.slice_sums import (
    Reducer,
    get_box_labels,
    get_box_typicality,
    get_reduction_tiles,
)
from ...model.segmentation import LabelledBox, Segmentation
from .checksums import (
    ChecksumAccumulator,
    RegionChecksums,
    SourceChecksums,
    compute_region_checksums,
    compute_source_checksums,
)

if TYPE_CHECKING:
    from ..result import Result

_MIN_ZARR_CHUNK_SIZE = 32
"""Minimum edge length in voxels of a tile that is written directly as a Zarr chunk."""


@dataclass(frozen=True)
class SavePassOutput:
    """The output of `run_save_pass`."""

    result: Result
    """The result with its scores cached and, where possible, its labels stored."""
    checksums: SourceChecksums
    maps: dict[str, Source | None] = field(default_factory=dict)
    """The computed maps by name; None for a map whose file is already written."""


def run_save_pass(
    result: Result, typicality_path: Path, spill_directory: Path
) -> SavePassOutput:
    """Compute labels, typicality, scores, intensities and checksums in one pass.

    Maps that do not fit in memory are spilled to `spill_directory`. A large typicality
    map is written directly to `typicality_path` if that is a suitable Zarr store.
    """
    if not result.has_sources:
        return SavePassOutput(result, result.get_source_checksums())
    segmentation, volume, cache = result.segmentation, result.volume, result.cache
    is_local = not get_cluster_client(
        get_scheduler()
    )  # remote workers cannot read a spill file

    def create_sink(dtype: np.dtype) -> SpillArray | None:
        in_memory = fits_in_memory(volume.shape, dtype)
        if not (in_memory or is_local):
            return None
        return SpillArray(volume.shape, dtype, spill_directory, in_memory=in_memory)

    typicality: SpillArray | ZarrTileWriter | None
    if not fits_in_memory(volume.shape, np.float32) and can_write_zarr_tiles(
        typicality_path, segmentation
    ):
        typicality = ZarrTileWriter(typicality_path, segmentation)
    else:
        typicality = create_sink(np.dtype(np.float32))
    labels = create_sink(result.model.labels.dtype)
    reducers = []
    if typicality is not None:
        reducers.append(
            Reducer(
                get_box_typicality,
                lambda box, v: typicality.write(box.region, v),
                False,
            )
        )
    if labels is not None:
        reducers.append(
            Reducer(get_box_labels, lambda box, v: labels.write(box.region, v), False)
        )
    intensities = IntensityAccumulator(len(volume.names), len(result.model.classes))
    if cache.channel_intensities is None:
        reducers.append(Reducer(_group_intensities, lambda _, v: intensities.add(v)))
    accumulator = ChecksumAccumulator(volume)
    if not volume.originals:  # otherwise the pass reads motion-corrected channels
        reducers.append(Reducer(_checksum_box, lambda _, v: accumulator.add_region(v)))
    compute_scores(
        segmentation,
        cache,
        typicality=True,
        sicm_keys=[get_sicm_key(segmentation)],
        reducers=reducers,
        spill_directory=spill_directory,
        labels=None if labels is None else labels.array,
    )
    if cache.channel_intensities is None:
        cache.channel_intensities = intensities.compute_statistics()
    maps: dict[str, Source | None] = {}
    if isinstance(typicality, ZarrTileWriter):
        typicality.pyramid.finish()
        maps["typicality"] = None
    elif typicality is not None:
        maps["typicality"] = typicality.to_source()
    if labels is not None:
        segmentation = replace(segmentation, stored_labels=labels.to_source())
        result = replace(result, segmentation=segmentation)
    if volume.originals:
        return SavePassOutput(result, compute_source_checksums(volume), maps)
    return SavePassOutput(result, accumulator.get_checksums(), maps)


def can_write_zarr_tiles(path: Path, segmentation: Segmentation) -> bool:
    """Return whether `path` is OME-Zarr and the pass's tiles are valid as chunks."""
    if get_format(path) is not ZARR:
        return False
    tile_shape = get_region_shape(get_reduction_tiles(segmentation)[0])
    return all(
        size == length or (size >= _MIN_ZARR_CHUNK_SIZE and size % 2 == 0)
        for size, length in zip(tile_shape, segmentation.shape, strict=True)
    )


class ZarrTileWriter:
    """Assemble the float32 boxes of a pass into tiles, and write each to OME-Zarr."""

    def __init__(self, path: Path, segmentation: Segmentation) -> None:
        ZARR.load_module(path)  # raises an InputError if zarr is not installed
        from ...io.formats.ome_zarr import Pyramid

        self._shape, grid = segmentation.shape, segmentation.scan.volume.grid
        self._tile_shape = get_region_shape(get_reduction_tiles(segmentation)[0])
        self._incomplete_tiles: dict[Shape, np.ndarray] = {}
        self.pyramid: Pyramid = Pyramid(
            path, self._shape, np.float32, self._tile_shape, grid, False
        )

    def write(self, region: Region, values: np.ndarray) -> None:
        """Store `values` at `region`. The boxes of one tile must arrive in order."""
        tile = expand_region(region, self._shape, 0, self._tile_shape)
        if tile != region:
            corner = tuple(s.start for s in tile)
            buffer = self._incomplete_tiles.setdefault(
                corner, np.empty(get_region_shape(tile), np.float32)
            )
            buffer[to_relative(region, tile)] = values
            if any(a.stop < b.stop for a, b in zip(region, tile, strict=True)):
                return
            values = self._incomplete_tiles.pop(corner)
        self.pyramid.add(tile, values)


def _group_intensities(labelled: LabelledBox) -> Any:
    """Group the channel values of a box by class, without bias correction."""
    box = labelled.box
    values = map(box.gather_voxels, box.channels) if box.scan.bias else box.values
    return compute_class_histograms(
        labelled.rows, len(labelled.segmentation.centers), values
    )


def _checksum_box(labelled: LabelledBox) -> RegionChecksums:
    """Checksum the channels of a box, transposed back to the volume's axis order."""
    axes = invert_axes(labelled.segmentation.order)
    arrays = [channel.transpose(axes) for channel in labelled.box.channels]
    region = permute_axes(labelled.region, axes)
    return compute_region_checksums(arrays, region, labelled.segmentation.shape)
