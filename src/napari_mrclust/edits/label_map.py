"""Replace a result's labels by a label map that the user edited."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..core.aliases import ImageLike
from ..core.errors import InputError
from ..core.raster import Source, convert_source, get_chunk_shape, read_region
from ..core.regions import Region
from ..engine.tasks import run_tasks
from ..engine.tiles import list_tiles
from ..io.loading import Origin
from ..io.maps import load_map
from ..model.fitting import check_labels
from ..model.segmentation import LabelledBox, Segmentation
from ..model.step import Class, ClassTable, Step, assign_distinct_colors
from ..preprocess.masks import Mask, is_set
from ..preprocess.sample import sample_mask
from ..preprocess.scan import Box, Scan
from .base import (
    Edit,
    EditCall,
    EditTarget,
    Overlay,
    estimate_mask_voxel_count,
    make_drawing_name,
)


class LabelsCall(EditCall, kind="call with_labels"):
    positional = ("labels",)

    labels: Origin


class Paint(Overlay, kind="paint"):
    """Take labels from the drawing `name` wherever it is positive.

    Attributes
    ----------
    erases
        Whether the drawing is a whole label map, whose zeros leave the mask.
    """

    name: str
    erases: bool = False
    title: str = "Edit the labels by hand"

    @property
    def drawing_name(self) -> str | None:
        return self.name

    @property
    def changes_context(self) -> bool:
        return self.erases

    def update_scan(
        self, scan: Scan, group: Sequence[Step], steps: Sequence[Step]
    ) -> Scan:
        if not self.erases or self.name not in scan.drawings:
            return scan
        return replace(scan, mask=Mask(scan.mask.description, scan.drawings[self.name]))

    def describe(self) -> str:
        return self.title

    def compute_labels(self, box: Box) -> np.ndarray:
        return box.read_drawing(self.name)


def replace_labels(result: EditTarget, labels: ImageLike) -> Edit:
    """Implement `Result.with_labels`."""
    label_map, _ = load_map(labels, result.volume, "labels", on_result=True)
    label_map, unique_labels = validate_label_map(label_map)
    step = Paint(
        name=make_drawing_name(result.model, "labels"),
        classes=_create_classes(result, label_map, unique_labels),
        erases=True,
    )
    return Edit(step, LabelsCall(labels=Origin.from_source(labels)), label_map)


def validate_label_map(label_map: Source) -> tuple[Source, np.ndarray]:
    """Return `label_map` in the smallest unsigned dtype, and its non-zero labels."""
    regions = list_tiles(label_map.shape, get_chunk_shape(label_map))
    per_tile = run_tasks(partial(_find_unique, label_map), regions, "Reading labels")
    labels = np.unique(np.concatenate(per_tile))
    labels = labels[is_set(labels)]
    if not len(labels):
        raise InputError("The edited labels are empty.")
    check_labels(labels, "The edited labels")
    dtype = np.min_scalar_type(int(labels.max()))
    # This copies an in-memory array, which the caller may go on modifying.
    return convert_source(label_map, dtype, np.nan_to_num), labels


def _create_classes(
    result: EditTarget, label_map: Source, labels: np.ndarray
) -> ClassTable:
    """Return a class for each of `labels` that `result` lacks."""
    scan, model = result.segmentation.scan, result.model
    segmentation = Segmentation(replace(scan, mask=Mask("", label_map)), model)
    classes = []
    for label in np.setdiff1d(labels, model.labels).astype(int).tolist():
        class_mask = segmentation.make_map(partial(_has_label, label_map, label), bool)
        voxels = sample_mask(result.volume, Mask("", class_mask), model.seed)
        features = scan.scaling.to_features(scan.correct_bias(voxels))[:, 0]
        center = features.sum(axis=1, dtype=float) / max(len(voxels), 1)
        fraction = len(voxels) * voxels.stride / estimate_mask_voxel_count(result)
        classes.append(Class.from_label(label, center, fraction))
    return assign_distinct_colors(classes, model.classes)


def _has_label(label_map: Source, label: int, labelled: LabelledBox) -> np.ndarray:
    return labelled.box.read_dense(label_map) == label


def _find_unique(label_map: Source, region: Region) -> np.ndarray:
    values = read_region(label_map, region).ravel()
    # Labels occur in long runs, so one value per run leaves little to sort.
    return np.unique(values[np.append(True, values[1:] != values[:-1])])
