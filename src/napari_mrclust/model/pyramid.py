"""A segmentation on the coarser levels of its volume's pyramid, for display."""

from dataclasses import replace

import numpy as np

from ..core.grid import Grid
from ..core.raster import Source
from ..core.regions import Shape
from ..core.sparse import SparseLabels
from ..core.volume import Volume
from ..spatial.resample import resample_by_header
from .segmentation import Segmentation


def get_pyramid_levels(segmentation: Segmentation) -> list[Segmentation]:
    """Return `segmentation` on each pyramid level of all channels, finest first."""
    volume = segmentation.scan.volume
    levels = []
    for arrays in zip(
        *(volume.pyramid.get(name, ()) for name in volume.names), strict=False
    ):
        if len({tuple(array.shape) for array in arrays}) == 1:
            channels = dict(zip(volume.names, arrays, strict=True))
            levels.append(
                _resample_to_level(
                    segmentation,
                    Volume(channels, _downsample_grid(volume.grid, arrays[0].shape)),
                )
            )
    return levels


def _downsample_grid(grid: Grid, shape: Shape) -> Grid:
    factors = np.divide(grid.shape, shape)[::-1]
    zoom = np.diag([*factors, 1.0])
    zoom[:3, 3] = (factors - 1) / 2
    return _mark_as_oriented(Grid(tuple(shape), grid.affine @ zoom))


def _mark_as_oriented(grid: Grid) -> Grid:
    """Give `grid` an orientation, so that resampling trusts its affine."""
    return replace(grid, orientation=np.zeros((3, 2), int))


def _resample_to_level(segmentation: Segmentation, level: Volume) -> Segmentation:
    scan = segmentation.scan
    factors = np.divide(scan.volume.shape, level.shape)[:, None]

    def downsample(array: Source) -> Source:
        if isinstance(array, SparseLabels):
            return array.downsample_to(level.shape)
        return resample_by_header(
            array,
            _mark_as_oriented(scan.volume.grid),
            level.grid,
            "the mask",
            nearest=True,
        )

    def downsample_optional(array: Source | None) -> Source | None:
        return None if array is None else downsample(array)

    level_scan = replace(
        scan,
        volume=level,
        mask=replace(
            scan.mask,
            region=downsample_optional(scan.mask.region),
            core=downsample_optional(scan.mask.core),
        ),
        bias=scan.bias
        and replace(scan.bias, box=(scan.bias.box + 0.5) / factors - 0.5),
        estimates=tuple(e.downsample_by(factors[:, 0]) for e in scan.estimates),
        priors=tuple(map(downsample, scan.priors)),
        supervoxels=downsample_optional(scan.supervoxels),
        drawings={name: downsample(array) for name, array in scan.drawings.items()},
    )
    return Segmentation(
        level_scan, segmentation.model, downsample_optional(segmentation.stored_labels)
    )
