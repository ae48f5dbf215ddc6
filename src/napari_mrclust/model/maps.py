"""The lazy maps of a result, and the `MAP_SPECS` table that describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Literal, NamedTuple, Protocol

import numpy as np

from ..algorithms.distances import look_up_by_class
from ..core.errors import InputError
from ..core.raster import (
    Raster,
    Source,
    as_raster,
    convert_source,
    get_chunk_shape,
    read_region,
    stack_sources,
)
from ..core.regions import Region, get_region_shape
from ..core.volume import Volume
from ..preprocess.scan import Scan
from .anomaly import make_anomaly_map
from .fractions import make_fraction_map
from .lesion_evidence import LESION_DRAWING, make_evidence_map
from .model import Model
from .residual import compute_box_residuals
from .segmentation import LabelledBox, Segmentation
from .step import Degree
from .tissue_rule import Anatomy

_DEFAULT_THRESHOLDS = (0.05,)
"""The typicality, from 0 to 1, that splits `subsegments` unless the user set any."""


class ResultLike(Protocol):
    """The part of a `Result` that maps are computed from."""

    @property
    def segmentation(self) -> Segmentation: ...
    @property
    def model(self) -> Model: ...
    @property
    def volume(self) -> Volume: ...
    @property
    def thresholds(self) -> tuple[float, ...]: ...
    @property
    def sensitivity(self) -> float | None: ...
    def raster(self, name: str) -> Source: ...


class ColorStops(NamedTuple):
    """The arguments of a napari ``Colormap``."""

    name: str
    colors: list[str]
    controls: list[float]
    low_color: str | None = None


@dataclass(frozen=True)
class MapSpec:
    """Every fact about one map. Its key in `MAP_SPECS` also names its file."""

    compute: Callable[[ResultLike], Source]
    """Builds the lazy map, which declares its dtype, without reading a voxel."""
    indexed_by: Literal["class", "channel"] | None = None
    """The leading axis, if the map has one before (z, y, x)."""
    is_label_map: bool = False
    """Whether it holds integer labels, which must not be interpolated."""
    needs_sources: bool = True
    """False if it can be computed from saved labels, without the source images."""
    is_available: Callable[[ResultLike], bool] = lambda result: True
    """Whether the map is meaningful for a result."""
    is_saved_by_default: Callable[[ResultLike], bool] = lambda result: False
    title: str | None = None
    """The layer name, if that is not the map's name."""
    colormap: str | ColorStops = "magma"
    has_colorbar: bool = True
    get_contrast_limits: Callable[[ResultLike, int], tuple[float, float]] = (
        lambda result, channel: (0, 1)
    )

    def get_row_count(self, model: Model) -> int:
        """Return the length of the leading axis; 1 if there is none."""
        counts = {"class": len(model.classes), "channel": len(model.channels), None: 1}
        return counts[self.indexed_by]


def get_map_spec(name: str) -> MapSpec:
    """Return the entry of `MAP_SPECS` for `name`; raise if there is none."""
    if name not in MAP_SPECS:
        raise InputError(
            f"There is no map '{name}'; choose from {', '.join(MAP_SPECS)}."
        )
    return MAP_SPECS[name]


def make_label_map(segmentation: Segmentation) -> Raster:
    """Return the lazy labels; 0 is outside the mask."""
    if segmentation.stored_labels is not None:
        return as_raster(segmentation.stored_labels)
    numbers = segmentation.model.labels
    if numbers[-1] == len(numbers):
        return segmentation.make_masked_map(_get_box_index, numbers.dtype)
    return make_lookup_map(segmentation, numbers)


def make_lookup_map(segmentation: Segmentation, values: np.ndarray) -> Raster:
    """Map each voxel to its class's entry in `values`, (class,) or (row, class)."""
    table = np.insert(values, 0, 0, axis=-1)
    if segmentation.stored_labels is None:
        rows = len(table) * (table.ndim == 2)
        return segmentation.make_masked_map(
            partial(_look_up_box, table), table.dtype, rows
        )
    stored = as_raster(segmentation.stored_labels)
    row_maps = [
        convert_source(stored, table.dtype, partial(_look_up_labels, segmentation, row))
        for row in np.atleast_2d(table)
    ]
    return stack_sources(*row_maps) if table.ndim == 2 else as_raster(row_maps[0])


def make_quantized_map(segmentation: Segmentation) -> Raster:
    """Return the (channel, z, y, x) map of each voxel's class centre."""
    return make_lookup_map(segmentation, segmentation.centers.T.astype(np.float32))


def make_degree_map(segmentation: Segmentation, degree: Degree) -> Raster:
    """Return the map of `degree`: one row for each class, except for "typicality"."""
    rows = 0 if degree == "typicality" else len(segmentation.model.classes)
    return segmentation.make_masked_map(
        methodcaller("compute_degrees", degree), np.float32, rows
    )


def make_mask_map(segmentation: Segmentation) -> Raster:
    """Return the mask as a boolean map."""
    return segmentation.make_masked_map(_get_box_mask, bool)


def make_supervoxel_map(segmentation: Segmentation) -> Raster:
    """Return each voxel's supervoxel number; 0 is outside the mask."""
    if segmentation.scan.supervoxels is None:
        raise InputError("There are no supervoxels; ask for some with supervoxels=.")
    return segmentation.make_masked_map(
        partial(_read_masked, segmentation.scan.supervoxels), np.uint16
    )


def _make_lesion_evidence_map(segmentation: Segmentation) -> Raster:
    """Return the evidence from the lesion search, from 0 to 1."""
    if LESION_DRAWING not in segmentation.scan.drawings:
        raise InputError(
            "There is no evidence of lesions; ask for it with "
            "segment_tissues(pathology=True)."
        )
    return make_evidence_map(segmentation.scan.drawings[LESION_DRAWING])


def make_residual_map(segmentation: Segmentation) -> Raster:
    """Return each voxel's distance from its class centre, in input units."""
    return segmentation.make_masked_map(compute_box_residuals, np.float32)


def make_subsegment_map(
    segmentation: Segmentation, thresholds: Sequence[float]
) -> Raster:
    """Split each class at the descending typicality `thresholds`.

    With n thresholds, the class in row r (from 0) takes the numbers from
    ``r * (n + 1) + 1`` for its most typical voxels to ``(r + 1) * (n + 1)``.
    """
    dtype = np.min_scalar_type(len(segmentation.model.classes) * (len(thresholds) + 1))
    return segmentation.make_masked_map(
        partial(_compute_subsegments, tuple(thresholds), dtype), dtype
    )


def _find_anatomy(result: ResultLike) -> Anatomy | None:
    """Return the atlas fit that divides the tissue labels into structures, if any."""
    scan = result.segmentation.scan
    return scan.find_estimate(Anatomy) if result.model.names_tissues else None  # type: ignore[type-abstract]


def _make_structure_map(result: ResultLike) -> Raster:
    if (anatomy := _find_anatomy(result)) is None:
        raise InputError(
            "Only a result of segment_tissues has structures, and only if the "
            "atlas was fitted to its scan."
        )
    return anatomy.label_structures(result.raster("labels"))


def _has_structures(result: ResultLike) -> bool:
    return _find_anatomy(result) is not None


def _has_supervoxels(result: ResultLike) -> bool:
    return result.segmentation.scan.supervoxels is not None


def _has_bias_field(result: ResultLike) -> bool:
    return result.segmentation.scan.bias is not None


def _get_intensity_limits(result: ResultLike, channel: int) -> tuple[float, float]:
    scaling = result.segmentation.scan.scaling
    low, scale = scaling.offset[channel], scaling.scale[channel]
    return low, low + 1.1 * scale + (scale == 0)


def _get_residual_limits(result: ResultLike, channel: int) -> tuple[float, float]:
    return 0, 0.25 * float(np.linalg.norm(result.segmentation.scan.scaling.scale))


MAP_SPECS = {
    "labels": MapSpec(
        lambda result: make_label_map(result.segmentation),
        is_label_map=True,
        needs_sources=False,
        is_saved_by_default=lambda result: True,
    ),
    "quantized": MapSpec(
        lambda result: make_quantized_map(result.segmentation),
        indexed_by="channel",
        needs_sources=False,
        is_saved_by_default=lambda result: True,
        colormap="gray",
        has_colorbar=False,
        get_contrast_limits=_get_intensity_limits,
    ),
    "typicality": MapSpec(
        lambda result: make_degree_map(result.segmentation, "typicality"),
        is_saved_by_default=lambda result: True,
        # Typicality is uniform in a Gaussian class, so only its low end is bright.
        colormap=ColorStops(
            "atypical",
            ["#fcfdbf", "#fc8961", "#b73779", "#51127c", "#1d1147"],
            [0, 0.01, 0.05, 0.25, 1],
            low_color="transparent",
        ),
    ),
    "membership": MapSpec(
        lambda result: make_degree_map(result.segmentation, "membership"),
        indexed_by="class",
    ),
    "typicalities": MapSpec(
        lambda result: make_degree_map(result.segmentation, "typicalities"),
        indexed_by="class",
        title="typicality",
    ),
    "anomaly": MapSpec(
        lambda result: make_anomaly_map(result.segmentation),
        colormap=ColorStops(
            "anomaly",
            ["#c0000000", "#c0000000", "#ff2000b0", "#ffa000e0", "#ffff80f0"],
            [0, 0.3, 0.55, 0.8, 1],
        ),
    ),
    "lesion_evidence": MapSpec(
        lambda result: _make_lesion_evidence_map(result.segmentation),
        is_available=lambda result: result.sensitivity is not None,
        title="lesion evidence",
        colormap=ColorStops(
            "evidence",
            ["#0060ff00", "#0090ff90", "#ff2000c0", "#ffff80f0"],
            [0, 0.25, 0.5, 1],
        ),
    ),
    "fractions": MapSpec(
        lambda result: make_fraction_map(result.segmentation),
        indexed_by="class",
        is_saved_by_default=lambda result: result.model.names_tissues,
        title="fraction",
    ),
    "residual": MapSpec(
        lambda result: make_residual_map(result.segmentation),
        colormap="inferno",
        get_contrast_limits=_get_residual_limits,
    ),
    "supervoxels": MapSpec(
        lambda result: make_supervoxel_map(result.segmentation),
        is_label_map=True,
        is_available=_has_supervoxels,
        is_saved_by_default=_has_supervoxels,
    ),
    "subsegments": MapSpec(
        lambda result: make_subsegment_map(
            result.segmentation, result.thresholds or _DEFAULT_THRESHOLDS
        ),
        is_label_map=True,
        is_available=lambda result: bool(result.thresholds),
        is_saved_by_default=lambda result: bool(result.thresholds),
    ),
    "bias_field": MapSpec(
        lambda result: _make_bias_map(result.segmentation.scan, corrected=False),
        indexed_by="channel",
        is_available=lambda result: result.model.bias_correction,
        is_saved_by_default=_has_bias_field,
        title="bias field",
        colormap="PiYG",
        get_contrast_limits=lambda result, channel: (0.7, 1.3),
    ),
    "corrected": MapSpec(
        lambda result: _make_bias_map(result.segmentation.scan, corrected=True),
        indexed_by="channel",
        is_available=lambda result: result.model.bias_correction,
        is_saved_by_default=_has_bias_field,
        colormap="gray",
        has_colorbar=False,
        get_contrast_limits=_get_intensity_limits,
    ),
    "structure_labels": MapSpec(
        _make_structure_map,
        is_label_map=True,
        needs_sources=False,
        is_available=_has_structures,
        is_saved_by_default=_has_structures,
        title="structures",
    ),
}


def _read_masked(source: Source, labelled: LabelledBox) -> np.ndarray:
    return labelled.box.read_dense(source) * labelled.box.inside


def _get_box_mask(labelled: LabelledBox) -> np.ndarray:
    return labelled.box.inside


def _make_bias_map(scan: Scan, corrected: bool) -> Raster:
    shape, dtype = scan.volume.shape, np.dtype(np.float32)
    return stack_sources(
        *(
            Raster(
                partial(_read_bias_region, scan, c, corrected),
                shape,
                dtype,
                get_chunk_shape(source),
            )
            for c, source in enumerate(scan.volume.channels.values())
        )
    )


def _read_bias_region(
    scan: Scan, channel: int, corrected: bool, region: Region
) -> np.ndarray:
    bias = scan.bias
    field = (
        bias.compute_field(channel, region)
        if bias
        else np.ones(get_region_shape(region), np.float32)
    )
    if not corrected:
        return field
    values = read_region(scan.volume[scan.volume.names[channel]], region)
    return (
        bias.divide_by_field(channel, values, field)
        if bias
        else values.astype(np.float32)
    )


def _get_box_index(labelled: LabelledBox) -> np.ndarray:
    return labelled.index


def _look_up_box(table: np.ndarray, labelled: LabelledBox) -> np.ndarray:
    return _look_up(table, labelled.index)


def _look_up_labels(
    segmentation: Segmentation, table: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    return _look_up(table, segmentation.get_class_index(labels))


def _look_up(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    if table.dtype == np.float32:
        return look_up_by_class(table, index)
    return table.take(index, axis=-1)


def _compute_subsegments(
    thresholds: tuple[float, ...], dtype: np.dtype, labelled: LabelledBox
) -> np.ndarray:
    answer = labelled.compute_assignment("typicality")
    assert answer.degrees is not None
    return split_classes(answer.index, answer.degrees, thresholds, dtype)


def split_classes(
    index: np.ndarray,
    typicality: np.ndarray,
    thresholds: Sequence[float],
    dtype: np.dtype,
) -> np.ndarray:
    """Compute the labels of `make_subsegment_map` from class rows, counted from 1."""
    out = index.astype(dtype) * dtype.type(len(thresholds) + 1)
    for threshold in thresholds:
        out -= (typicality >= threshold) & (index > 0)
    return out
