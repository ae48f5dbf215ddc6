"""Grow a connected region from a seed voxel, reading only its neighbourhood."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from annotated_types import Interval

from ..algorithms.distances import compute_squared_distances, find_nearest_centers
from ..core.raster import Source, read_region
from ..core.regions import (
    Region,
    expand_region,
    find_bounding_box,
    get_full_region,
    get_region_shape,
    to_absolute,
    to_relative,
)
from ..core.sparse import UNSET
from ..engine.tasks import run_tasks
from ..model.segmentation import LabelledBox, Segmentation
from ..preprocess.sample import SINGLE_VOXEL
from .base import Edit, EditCall, EditTarget, resolve_label
from .voxels import (
    LabelPatch,
    Voxel,
    get_voxel_region,
    make_patch_edit,
    parse_voxel,
    read_voxel_label,
)

MAX_RADIUS_MM = 50.0
"""Bounds the distance of a grown region from its seed along each axis."""
_INITIAL_RADIUS_VOXELS = 16
"""Half the side of the first region that `flood_fill` reads."""


class GrowCall(EditCall, kind="call grow"):
    positional = ("voxel",)

    voxel: Voxel
    label: int
    tolerance: Annotated[float, Interval(gt=0, le=10)]


def grow_region(
    result: EditTarget, voxel: Sequence[int], label: int | None, tolerance: float
) -> Edit | None:
    """Implement `Result.grow`."""
    seed = parse_voxel(voxel, result.volume.shape)
    read_voxel_label(result, seed)  # raises outside the mask
    label = resolve_label(result.model, label)
    call = GrowCall(voxel=seed, label=label, tolerance=tolerance)
    region, mask = find_similar_region(result.segmentation, seed, label, call.tolerance)
    patch = LabelPatch(region, np.where(mask, np.int32(label), np.int32(UNSET)))
    return make_patch_edit(result, [patch], f"Grow class {label} from {seed}", call)


def flood_fill(
    source: Source,
    target_values: Sequence[int],
    voxel: tuple[int, ...],
    fully_connected: bool,
    limit: Region | None = None,
) -> tuple[Region, np.ndarray, np.ndarray]:
    """Find the connected component of `target_values` in `source` that contains
    `voxel`.

    Return its bounding box with a margin of one voxel and, within that, its mask and
    the values of `source`. The search expands on the sides that the component touches,
    up to `limit`. It is 26-connected if `fully_connected`, and 6-connected otherwise.
    """
    from scipy import ndimage

    limits = np.array(
        [(s.start, s.stop) for s in limit or get_full_region(source.shape)]
    )
    radii, region = (
        np.full((3, 2), _INITIAL_RADIUS_VOXELS),
        tuple(slice(i, i) for i in voxel),
    )
    structure = ndimage.generate_binary_structure(3, 3 if fully_connected else 1)
    values = np.empty((0, 0, 0), source.dtype)
    while True:
        bounds = (np.c_[list(voxel)] + radii * [-1, 1] + [0, 1]).clip(
            *limits.T[..., None]
        )
        expanded = tuple(slice(*pair) for pair in bounds.tolist())
        region, values = expanded, _read_expanded(source, values, region, expanded)
        is_target = np.logical_or.reduce([values == value for value in target_values])
        is_target[seed_index := tuple(voxel - bounds[:, 0])] = True
        components, _ = ndimage.label(is_target, structure)
        component = components == components[seed_index]
        touches_border = [
            [component.take(end, axis).any() for end in (0, -1)] for axis in range(3)
        ]
        if not (touches_border & (bounds != limits)).any():
            break
        # Expand all sides of a large component, since each iteration labels the whole
        # region.
        radii = np.maximum(np.where(touches_border, 2 * radii, radii), radii.max())
    crop = expand_region(find_bounding_box(component), component.shape, 1, SINGLE_VOXEL)
    return to_absolute(crop, region), component[crop], values[crop]


def _read_expanded(
    source: Source, old_values: np.ndarray, old: Region, new: Region
) -> np.ndarray:
    """Read the region `new` of `source`, reusing `old_values` for the region `old`."""
    out = np.empty(get_region_shape(new), source.dtype)
    out[to_relative(old, new)] = old_values
    shell = [
        (*old[:axis], side, *new[axis + 1 :])
        for axis, (a, b) in enumerate(zip(old, new, strict=True))
        for side in (slice(b.start, a.start), slice(a.stop, b.stop))
    ]
    run_tasks(
        partial(read_region, source),
        [slab for slab in shell if all(get_region_shape(slab))],
        "Following the region",
        lambda slab, values: out.__setitem__(to_relative(slab, new), values),
    )
    return out


def find_similar_region(
    segmentation: Segmentation, voxel: tuple[int, ...], label: int, tolerance: float
) -> tuple[Region, np.ndarray]:
    """Find the voxels connected to `voxel` that resemble it more than any class.

    The seed acts as one more centre. The classes that it is typical of, and the one
    that is being grown, do not compete with it.
    """
    seed_region = get_voxel_region(voxel)
    neighbourhood = expand_region(seed_region, segmentation.shape, 1, SINGLE_VOXEL)
    x = np.hstack(
        [labelled.box.features for labelled in segmentation.iter_boxes(neighbourhood)]
    )
    (seed_box,) = segmentation.iter_boxes(seed_region)
    # Average the most similar third of the neighbours: this reduces noise without
    # crossing a small lesion's edge.
    by_distance = np.argsort(
        compute_squared_distances(x, seed_box.box.features.T)[0], kind="stable"
    )
    seed = x[:, by_distance[: -(-len(by_distance) // 3)]].mean(axis=1)
    centers = np.array([c.center for c in segmentation.model.classes])
    competitors = _select_competing_centers(
        seed, centers, segmentation.model.labels != label
    )
    is_similar = segmentation.with_margin(1).make_map(
        partial(_compute_similarity_mask, seed, competitors, tolerance), bool
    )
    radii = np.ceil(MAX_RADIUS_MM / np.array(segmentation.scan.volume.spacing)).astype(
        int
    )
    limit = tuple(
        slice(max(i - r, 0), min(i + r + 1, n))
        for i, r, n in zip(voxel, radii.tolist(), segmentation.shape, strict=True)
    )
    return flood_fill(is_similar, [True], voxel, False, limit)[:2]


def _select_competing_centers(
    seed: np.ndarray, centers: np.ndarray, is_other: np.ndarray
) -> np.ndarray:
    """Return the centres of `is_other`, except one that is by far the nearest to
    `seed`.
    """
    centers = centers[is_other] if is_other.any() else centers
    seed_distances = np.linalg.norm(centers - seed, axis=1)
    order = np.argsort(seed_distances)
    is_seed_class = (
        len(order) > 1 and seed_distances[order[0]] < seed_distances[order[1]] / 2
    )
    return centers[order[int(is_seed_class) :]]


def _compute_similarity_mask(
    seed: np.ndarray, competitors: np.ndarray, tolerance: float, requested: LabelledBox
) -> np.ndarray:
    from scipy import ndimage

    box = requested.with_margin().box
    seed_squared = compute_squared_distances(box.features, seed[None])[0]
    nearest_squared = float(((competitors - seed) ** 2).sum(axis=1).min())
    margin = (
        tolerance**2
        * np.minimum(
            find_nearest_centers(box.features, competitors)[1], nearest_squared
        )
        - seed_squared
    )
    # Smooth the margins, so that noise neither perforates nor connects regions.
    margin = box.scatter_voxels(margin.clip(-nearest_squared, nearest_squared))
    for axis in range(3):
        margin = ndimage.correlate1d(margin, [1, 4, 1], axis, mode="nearest")
    return ((margin > 0) & box.inside)[to_relative(requested.region, box.region)]
