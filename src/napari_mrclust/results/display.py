"""Arrays for displaying a result: colours, a checkerboard, and the extent in 3D."""

from functools import partial

import numpy as np

from ..core.display import parse_rgb
from ..core.raster import Raster, Source, get_chunk_shape, read_region, slice_source
from ..core.regions import Region
from .result import Result

_CHECKER_SIZE_MM = 25
"""Edge length in mm of one cube of the checkerboard."""
_MAX_BOUNDARY_FRACTION = 0.3
"""Maximum fraction of the mask's boundary voxels in a class that is rendered in 3D. A
class with more would occlude the others."""


def get_label_colors(result: Result) -> np.ndarray:
    """Return (label, 3) RGB values from 0 to 1, to index by a label map; 0 is black."""
    colors = np.zeros((int(result.model.labels.max()) + 1, 3))
    colors[result.model.labels] = [parse_rgb(c.color) for c in result.model.classes]
    return colors / 255


def make_checkerboard(
    channels: list[Source],
    contrast_limits: list[tuple[float, float]],
    spacing: tuple[float, ...],
) -> Raster:
    """Return a lazy map of two `channels` in alternating cubes, to show misalignment.

    Each channel is rescaled from its contrast `contrast_limits` to the range 0 to 1.
    """
    cube_shape = [
        max(round(_CHECKER_SIZE_MM / spacing_mm), 1) for spacing_mm in spacing
    ]
    read_checkerboard_region = partial(
        _read_checkerboard, channels, contrast_limits, cube_shape
    )
    shape = tuple(channels[0].shape)
    return Raster(
        read_checkerboard_region,
        shape,
        np.dtype(np.float32),
        get_chunk_shape(channels[0]),
    )


def estimate_mask_bounds(result: Result) -> np.ndarray:
    """Return the (2, 3) corners of the mask with a margin, from three label planes."""
    shape = np.array(result.volume.shape)
    low, high = shape.astype(float), np.zeros(3)
    for axis, plane in enumerate(_read_central_planes(result)):
        if plane.any():
            coordinates, in_plane = np.argwhere(plane), np.arange(3) != axis
            low[in_plane] = np.minimum(low[in_plane], coordinates.min(axis=0))
            high[in_plane] = np.maximum(high[in_plane], coordinates.max(axis=0))
    margin = np.maximum(0.03 * (high - low), 0.05 * shape - (high - low) / 2)
    is_empty = low > high
    low = np.where(is_empty, 0, low - margin)
    high = np.where(is_empty, shape, high + margin)
    return np.array([np.maximum(low, 0) - 0.5, np.minimum(high, shape - 1) + 0.5])


def select_surface_labels(result: Result) -> list[int]:
    """Return the labels to render in 3D: lesions, or classes that occlude no others."""
    from scipy.ndimage import binary_erosion, binary_fill_holes

    if (labels := result.class_scheme.surface_labels) is not None:
        return labels
    boundary = np.concatenate(
        [
            plane[(plane > 0) & ~binary_erosion(binary_fill_holes(plane))]
            for plane in _read_central_planes(result)
        ]
    )
    labels, max_count = (
        result.model.labels.tolist(),
        _MAX_BOUNDARY_FRACTION * len(boundary),
    )
    return [
        label for label in labels if np.sum(boundary == label) <= max_count
    ] or labels


def _read_checkerboard(
    channels: list[Source],
    limits: list[tuple[float, float]],
    cube_shape: list[int],
    region: Region,
) -> np.ndarray:
    cubes = (i // size for i, size in zip(np.ogrid[region], cube_shape, strict=True))
    first, second = (
        (read_region(channel, region).astype(np.float32) - low) / (high - low)
        for channel, (low, high) in zip(channels, limits, strict=True)
    )
    return np.where(sum(cubes) % 2, second, first).clip(0, 1)


def _read_central_planes(result: Result) -> list[np.ndarray]:
    """Read a label plane normal to each axis, through the previous plane's centroid."""
    labels, center = result.raster("labels"), np.array(result.volume.shape) // 2
    planes = []
    for axis in range(3):
        key = (slice(None),) * axis + (int(center[axis]),)
        planes.append(np.asarray(slice_source(labels, key)))
        if planes[-1].any():
            center[np.arange(3) != axis] = np.argwhere(planes[-1]).mean(axis=0)
    return planes
