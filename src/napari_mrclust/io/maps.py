"""Load a mask, prior or further image onto the grid of a volume.

If the volume has been aligned, the map receives the motion of the channel on which it
was defined.
"""

import os
import re
from dataclasses import replace
from functools import partial

import numpy as np

from ..core.aliases import ImageLike
from ..core.errors import InputError
from ..core.grid import Grid
from ..core.raster import Source, as_3d, convert_source
from ..core.volume import Volume, as_source
from ..spatial.morphology import dilate_mask, make_box_footprint
from ..spatial.pyramid import PyramidLevel
from ..spatial.resample import get_native_source, resample_by_header, resample_source
from ..spatial.rigid import MIN_OVERLAP_POINTS, EdgePoints, GradientMetric, dot_columns
from .axes import pair_by_index
from .label_maps import Labels, find_mask_threshold, has_segment_names, select_labels
from .layer_images import (
    METADATA_KEY,
    get_file_channel,
    is_layer,
    is_shapes_layer,
    rasterize_shapes,
    read_layer,
)
from .loading import PAIRED_BY_INDEX_NOTE, as_volume, load

_STAGE = "Aligning"
_IDENTITY = np.eye(4)
_LATTICE_TOLERANCE_VOXELS = 0.01
"""Maximum offset, in voxels, between two grids on the same lattice."""
_EDGE_POINT_COUNT = 4000
"""Number of edge points sampled from a map to compare candidate motions."""
_MAX_COMPARED_CHANNELS = 6
"""Maximum number of channels whose edges are compared with a map."""
_MIN_EDGE_AGREEMENT, _MIN_AGREEMENT_GAIN = 0.45, 1.15
"""What a motion needs to replace the default one. Agreement is the mean squared cosine
between gradients, which is 1/3 for unrelated images."""


def load_mask(
    image_like: ImageLike,
    volume: Volume,
    role: str,
    labels: Labels | None = None,
    on_result: bool = False,
) -> tuple[Source, tuple[str, ...]]:
    """Return a mask as `load_map` does, thresholding fractional values at half height.

    With `labels`, the mask is where the map holds one of them.
    """
    if is_shapes_layer(image_like) and labels:
        raise InputError(f"The {role} '{image_like.name}' holds shapes, not labels.")
    if is_shapes_layer(image_like):
        return rasterize_shapes(image_like, volume)
    image = _read_map(image_like, volume, role)
    if (
        is_layer(image_like)
        and has_segment_names(labels)
        and get_file_channel(image_like)
    ):
        # The segment may lie in another of the file's layers.
        image = replace(load(image.files), grid=image.grid)
    selected = _merge_channels(select_labels(image, labels, role), role)
    name, notes = selected.names[0], []
    array = image[name] if image.names == (name,) else selected[name]
    threshold = find_mask_threshold(array, labels)
    if threshold is not None:
        mask = convert_source(array, bool, partial(_is_inside, threshold))
        selected = replace(selected, channels={name: mask})
        notes.append(
            f"The {role} has fractional values, and was cut at {threshold:.3g}."
        )
    mask, resampling_notes = _resample_map(
        image_like, selected, volume, role, True, on_result
    )
    return mask, (*notes, *resampling_notes)


def _is_inside(threshold: float, values: np.ndarray) -> np.ndarray:
    return values >= threshold


def load_map(
    image_like: ImageLike,
    volume: Volume,
    role: str,
    nearest: bool = True,
    on_result: bool = False,
) -> tuple[Source, tuple[str, ...]]:
    """Load a file, layer or array onto the grid of `volume`; also return any notes.

    `role`, such as "mask", names the map in messages. The map moves with the channel
    that it lies on. With `on_result`, it was drawn over the aligned channels, unless it
    is a file on another grid than the volume's.
    """
    if is_shapes_layer(image_like):
        return rasterize_shapes(image_like, volume)
    image = _merge_channels(
        select_labels(_read_map(image_like, volume, role), None, role), role
    )
    return _resample_map(image_like, image, volume, role, nearest, on_result)


def _is_array(image_like: ImageLike) -> bool:
    return not (
        isinstance(image_like, str | os.PathLike | Volume) or is_layer(image_like)
    )


def _read_map(image_like: ImageLike, volume: Volume, role: str) -> Volume:
    if not _is_array(image_like):
        return (
            read_layer(image_like, volume)
            if is_layer(image_like)
            else as_volume(image_like)
        )
    array = as_3d(as_source(image_like, f"The {role}"))
    if tuple(array.shape) != volume.shape or np.dtype(array.dtype).kind not in "biuf":
        raise InputError(
            f"The {role} should be numbers shaped like the volume, {volume.shape} "
            f"as (z, y, x), not {array.dtype} shaped {tuple(array.shape)}."
        )
    return Volume({"array": array}, volume.grid)


def _merge_channels(image: Volume, role: str) -> Volume:
    """Return `image` with one channel. Only a colour picture may have several."""
    name = image.names[0]
    if image.color:  # a mask that was painted in any colour
        array = np.maximum.reduce([np.asarray(c) for c in image.channels.values()])
        return replace(image, channels={name: array})
    if len(image.names) > 1:
        raise InputError(
            f"The {role} '{name}' is one of {len(image.names)} images; give just one."
        )
    return image


def _resample_map(
    image_like: ImageLike,
    image: Volume,
    volume: Volume,
    role: str,
    nearest: bool,
    on_result: bool,
) -> tuple[Source, tuple[str, ...]]:
    """Resample `image`, which was read from `image_like`, onto the aligned `volume`."""
    name, grid = image.names[0], image.grid
    array = image[name]
    if is_layer(image_like) and isinstance(array, np.ndarray):
        array = array.copy()  # the user may go on painting
    is_placed_by_viewer = (
        is_layer(image_like)
        and image_like.metadata.get(METADATA_KEY, {}).get("grid") is not grid
    )
    notes: tuple[str, ...] = ()
    if (
        not is_placed_by_viewer
        and (paired := pair_by_index(array, grid, volume.grid)) is not None
    ):
        array, grid, notes = (
            paired,
            volume.grid,
            (f"The {role} '{name}' {PAIRED_BY_INDEX_NOTE}",),
        )
    elif (
        not volume.grid.in_scanner_space
        and grid.shape == volume.shape
        and not is_layer(image_like)
    ):
        if grid.in_scanner_space and not grid.matches(volume.grid):
            raise InputError(
                f"The {role} '{name}' has scanner coordinates and the volume has none, "
                f"so their axes may differ; give the {role} as an array."
            )
        grid = volume.grid
    by_header = resample_by_header(array, grid, volume.grid, name, nearest)
    if by_header is not array:
        notes = (f"The {role} '{name}' was resampled by header from {grid}.",)
    is_displayed = not image.files and not isinstance(image_like, Volume)
    is_aligned = name in image.motions
    if is_aligned or (on_result and (is_displayed or grid.matches(volume.grid))):
        return by_header, notes
    source, source_grid = get_native_source(array, grid)
    matrix = find_map_motion(source, source_grid, name, volume, is_displayed)
    if matrix is None:
        return by_header, notes
    note = f"The {role} '{name}' was moved with the channel that it lies on."
    return resample_source(source, source_grid, volume.grid, matrix, nearest), (note,)


def find_map_motion(
    array: Source, grid: Grid, name: str, volume: Volume, is_displayed: bool
) -> np.ndarray | None:
    """Return the motion of the channel that `array` lies on; None if it did not move.

    Candidates are the channels that were read on `grid`, or on a grid of which it is
    a crop. The default is the one that `name` mentions, or else the first. Another
    replaces it if the edges of `array` then agree clearly better with the images.

    Parameters
    ----------
    is_displayed
        Whether `array` is an array or a painted layer, not a file. On the volume's
        grid, its default is then to stay in place.
    """
    if not any(motion.moved for motion in volume.motions.values()):
        return None
    channel_names = _find_candidate_channels(grid, volume)
    channel_names.sort(key=lambda channel: not _mentions_channel(name, channel))
    matrices = [volume.motions[channel].matrix for channel in channel_names]
    if grid.matches(volume.grid):  # it may be an output of the aligned volume
        matrices.insert(0 if is_displayed else len(matrices), _IDENTITY)
    if not matrices:
        return None
    matrix = matrices[0]
    if any(not np.array_equal(matrix, other) for other in matrices):
        matrix = _select_by_edges(array, grid, matrices, channel_names, volume)
    return None if np.array_equal(matrix, _IDENTITY) else matrix


def _find_candidate_channels(grid: Grid, volume: Volume) -> list[str]:
    unaligned = volume.unaligned
    grids = {
        name: volume.motions[name].source_grid
        or get_native_source(array, volume.grid)[1]
        for name, array in unaligned.channels.items()
        if name in volume.motions
    }
    return [name for name, source in grids.items() if source.matches(grid)] or [
        name for name, source in grids.items() if _has_same_lattice(grid, source)
    ]


def _has_same_lattice(grid: Grid, other: Grid) -> bool:
    """Return whether two grids differ only by cropping, padding and axis order."""
    matrix = np.linalg.solve(other.affine, grid.affine)[:3]
    rounded = matrix.round()
    error = np.abs(matrix - rounded) @ [*grid.shape[::-1], 1]
    is_permutation = (np.abs(rounded[:, :3]).sum(axis=0) == 1).all()
    return bool(is_permutation and error.max() <= _LATTICE_TOLERANCE_VOXELS)


def _mentions_channel(name: str, channel: str) -> bool:
    pattern = rf"(?<![^\W_]){re.escape(channel)}(?![^\W_])"
    return re.search(pattern, name, re.IGNORECASE) is not None


def _sample_edges(array: Source, grid: Grid) -> EdgePoints:
    """Sample only near non-zero cells, so that a small mask yields enough points."""
    level = PyramidLevel.from_source(array, grid, _STAGE)
    is_near = dilate_mask(~np.isnan(level.values), make_box_footprint(7))
    values = np.where(is_near, level.filled.values, np.float32(np.nan))
    return EdgePoints.from_level(replace(level, values=values), _EDGE_POINT_COUNT)


def _select_by_edges(
    array: Source,
    grid: Grid,
    matrices: list[np.ndarray],
    channel_names: list[str],
    volume: Volume,
) -> np.ndarray:
    """Return the first of `matrices`, unless another fits `array` clearly better."""
    edges = _sample_edges(array, grid)
    if len(edges) < MIN_OVERLAP_POINTS:
        return matrices[0]
    distinct: list[np.ndarray] = []
    for matrix in matrices:
        if all(
            edges.measure_distance(matrix, other) > min(grid.spacing)
            for other in distinct
        ):
            distinct.append(matrix)
    if len(distinct) == 1:
        return matrices[0]
    scores, unaligned = np.zeros(len(distinct)), volume.unaligned
    for name in channel_names[:_MAX_COMPARED_CHANNELS]:
        try:
            level = PyramidLevel.from_source(
                *get_native_source(unaligned[name], volume.grid), _STAGE
            ).filled
        except InputError:  # a result that was reopened without its source images
            return matrices[0]
        for index, matrix in enumerate(distinct):
            transform = volume.motions[name].matrix @ np.linalg.inv(matrix)
            normals = GradientMetric(edges, level, transform).compute_normals(transform)
            scores[index] = max(
                scores[index], (dot_columns(edges.normals, normals) ** 2).sum()
            )
    scores /= dot_columns(edges.normals, edges.normals).sum()
    is_better = scores.max() > max(_MIN_EDGE_AGREEMENT, _MIN_AGREEMENT_GAIN * scores[0])
    return distinct[int(scores.argmax()) if is_better else 0]
