"""Assign a class to the voxels inside a polygon in feature space."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from annotated_types import Len
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.raster import Raster
from ..model.segmentation import LabelledBox
from ..model.step import Class, Label, assign_distinct_colors
from ..preprocess.sample import sample_mask
from ..preprocess.scan import Box
from .base import Edit, EditCall, EditTarget, Overlay, resolve_label
from .voxels import Index

Polygon = Annotated[tuple[tuple[float, float], ...], Len(3)]


class LassoCall(EditCall, kind="call lasso"):
    positional = ("channels", "polygon")

    channels: tuple[str, ...]
    polygon: Polygon
    label: int
    name: str | None = None


class Lasso(Overlay, kind="lasso"):
    """Gives a class to the voxels whose two features lie in a polygon."""

    features: tuple[Index, Index]
    polygon: Polygon
    label: Label

    def accepts_feature_count(self, count: int) -> bool:
        return max(self.features) < count

    def describe(self) -> str:
        return f"Lasso class {self.label}"

    def compute_labels(self, box: Box) -> np.ndarray:
        return is_in_polygon(self.features, self.polygon, box.features) * self.label


def apply_lasso(
    result: EditTarget,
    channels: Sequence[str],
    polygon: ArrayLike,
    label: int | None,
    name: str | None,
) -> Edit:
    """Implement `Result.lasso`."""
    feature_rows, vertices = _scale_polygon(result, channels, polygon)
    model, input_vertices = result.model, np.asarray(polygon, float).tolist()
    label, classes = resolve_label(model, label), []
    call = LassoCall(
        channels=tuple(channels), polygon=input_vertices, label=label, name=name
    )
    if label not in model.labels:
        scan = result.segmentation.edited_scan
        voxels = sample_mask(result.volume, scan.mask, model.seed)
        features = scan.scaling.to_features(scan.correct_bias(voxels))[:, 0]
        inside = is_in_polygon(feature_rows, vertices, features)
        if not inside.any():
            raise InputError("Hardly any voxel lies in the lasso; draw it wider.")
        center = features[:, inside].mean(axis=1, dtype=float)
        classes = [Class.from_label(label, center, inside.mean(), name)]
    step = Lasso(
        features=feature_rows,
        polygon=vertices,
        label=label,
        classes=assign_distinct_colors(classes, model.classes),
    )
    return Edit(step, call)


def make_lasso_map(
    result: EditTarget, channels: Sequence[str], polygon: ArrayLike
) -> Raster:
    """Implement `Result.in_lasso`."""
    compute_box = partial(
        _compute_lasso_mask, *_scale_polygon(result, channels, polygon)
    )
    return result.segmentation.make_map(compute_box, np.uint8)


def is_in_polygon(
    feature_rows: Sequence[int], polygon: Polygon, features: np.ndarray
) -> np.ndarray:
    """Test each column of (feature, voxel) `features` on its two `feature_rows`."""
    from skimage.measure import points_in_poly

    (x, y), vertices = (features[row] for row in feature_rows), np.array(polygon)
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    inside = (x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1])
    inside[inside] = points_in_poly(np.column_stack([x[inside], y[inside]]), vertices)
    return inside


def _scale_polygon(
    result: EditTarget, channels: Sequence[str], polygon: ArrayLike
) -> tuple[Any, Polygon]:
    """Return the feature rows of `channels`, and `polygon` in scaled features."""
    vertices, scaling = np.asarray(polygon, float), result.segmentation.scan.scaling
    if vertices.shape[1:] != (2,) or len(vertices) < 3 or len(channels) != 2:
        raise InputError("A lasso needs two channels, and three corners or more.")
    result.volume.select(*channels)  # raises for an unknown name
    rows = [result.volume.names.index(name) for name in channels]
    if not (scaling.scale[rows].all() and np.isfinite(vertices).all()):
        raise InputError("A lasso needs finite corners, and channels that vary.")
    vertices = (vertices - scaling.offset[rows]) / scaling.scale[rows]
    return tuple(scaling.feature_of[row] for row in rows), vertices.tolist()


def _compute_lasso_mask(
    feature_rows: Sequence[int], polygon: Polygon, labelled: LabelledBox
) -> np.ndarray:
    box = labelled.box
    return box.scatter_voxels(
        is_in_polygon(feature_rows, polygon, box.features).view(np.uint8)
    )
