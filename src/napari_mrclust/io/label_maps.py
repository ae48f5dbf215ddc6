"""Interpret the values of a mask image: select labels, or threshold fractions.

Interpolated outlines and probability maps are thresholded at half their height. Label
maps and skull-stripped scans also serve as masks, and are inside wherever they are not
zero. A label map is piecewise constant. A stripped scan has neither a plateau nor a
tail that fades to zero, and a fractional mask has at least one of them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod
from numbers import Real
from pathlib import Path

import numpy as np

from ..core.aliases import LabelsLike
from ..core.errors import InputError
from ..core.progress import check_cancelled
from ..core.raster import (
    Source,
    convert_source,
    get_chunk_shape,
    map_voxels,
    read_region,
)
from ..core.regions import Region, to_relative
from ..core.volume import Volume, quote_names
from ..engine.tiles import list_tiles
from .formats import NRRD, SEG_NRRD, Segment, get_format

Labels = tuple[int | str, ...]
"""Numbers in a label map, or names of a Slicer segmentation's segments."""

_LABEL_TOLERANCE = 0.01
"""Maximum distance of a label from its integer, after a header's scale factor."""
_FULL_SCALES = (1.0, 255.0, 100.0)
"""Conventional values for "inside": a fraction, a byte and a percentage."""
_MAX_LABEL_PEAK = 50
"""Maximum value up to which integers are labels, not quantized probabilities."""
_PLATEAU_TOLERANCE = 0.01
"""Maximum deviation from a plateau or an integer, as a fraction of its value."""
_MAX_SAMPLE_SIZE = 2**22
"""Maximum number of non-zero voxels sampled to classify a map."""


def convert_to_labels(array: Source) -> Source | None:
    """Return `array` as integers, or None if it holds measurements or probabilities.

    Floats are labels if they are integers, or if all non-zero voxels have one value.
    """
    if np.dtype(array.dtype).kind != "f":
        return array
    extrema: set[float] = set()
    is_integer = True
    for region in _iterate_tiles(array):
        values = np.nan_to_num(read_region(array, region))
        values = np.unique(values[values != 0])
        is_integer &= bool((np.abs(values - values.round()) <= _LABEL_TOLERANCE).all())
        extrema.update(values[[0, -1]].tolist() if values.size else ())
        if not is_integer and len(extrema) > 1:
            return None
    low, high = min(extrema, default=0), max(extrema, default=0)
    if not is_integer or (low == high and not round(high)):
        return convert_source(array, np.uint8, _binarize_values)
    if max(high, -low) >= 2**31:
        return None
    dtype = np.uint8 if -0.5 < low <= high < 255.5 else np.int32
    return convert_source(array, dtype, partial(_round_values, dtype))


def _binarize_values(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(values) != 0, np.uint8)


def _round_values(dtype: type, values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(values).round(), dtype)


def parse_labels(
    selection: LabelsLike | None, parameter_name: str = "mask_labels"
) -> Labels | None:
    """Normalize one label or several to a tuple without duplicates; None stays None."""
    if selection is None:
        return None
    if isinstance(selection, str) or not isinstance(selection, Iterable):
        selection = [selection]
    labels: list[int | str] = []
    for label in selection:
        if isinstance(label, str) and label.strip():
            labels.append(int(label) if re.fullmatch(r" *-?[0-9]+ *", label) else label)
        elif isinstance(label, Real) and float(label).is_integer():
            labels.append(int(float(label)))
        else:
            raise InputError(
                f"{parameter_name} should be whole numbers or names of segments, "
                f"not {label!r}."
            )
    if not labels:
        raise InputError(
            f"{parameter_name} is empty; give a label, or None for all of them."
        )
    return tuple(dict.fromkeys(labels))


def has_segment_names(labels: Labels | None) -> bool:
    """Return whether any of `labels` is a segment name."""
    return any(isinstance(label, str) for label in labels or ())


def list_segments(files: Sequence[Path]) -> list[Segment]:
    """Return the named segments if `files` is one 3D Slicer segmentation."""
    if len(files) != 1 or get_format(files[0]) is not NRRD or not files[0].is_file():
        return []
    return list(SEG_NRRD.load_module(files[0]).read_segments(files[0]))


def select_labels(image: Volume, labels: Labels | None, role: str) -> Volume:
    """Return the mask of the voxels of `image` that have one of `labels`.

    If `labels` is None, return `image`. `role`, such as "mask", names it in messages.
    """
    arrays, name = list(image.channels.values()), image.names[0]
    segments = (
        list_segments(image.files)
        if has_segment_names(labels) or len(arrays) > 1
        else []
    )
    if segments:
        name = image.files[0].name
    layer_labels = [(0, label) for label in labels or () if isinstance(label, int)]
    if len(arrays) > 1 and segments and (layer_labels or labels is None):
        raise InputError(
            f"The {role} '{name}' has segments that overlap; choose by name among "
            f"{quote_names(segment.name for segment in segments)}."
        )
    if labels is None or (len(arrays) > 1 and not segments):
        return image
    for label in (label for label in labels if isinstance(label, str)):
        layer_labels += [
            (s.layer, s.label)
            for s in _find_segments(segments, label, f"{role} '{name}'")
        ]
    if any(segment.layer >= len(arrays) for segment in segments):
        raise InputError(
            f"The {role} '{image.names[0]}' is only a part of '{name}'; choose its "
            "labels by number."
        )
    mask = map_voxels(partial(_match_any_label, layer_labels), bool, *arrays)
    in_memory = isinstance(arrays[0], np.ndarray)
    return replace(image, channels={name: np.asarray(mask) if in_memory else mask})


def _find_segments(
    segments: Sequence[Segment], name: str, description: str
) -> list[Segment]:
    """Return the `segments` called `name`; if none, ignore case and punctuation."""

    def normalize_name(text: str) -> str:
        return re.sub(r"[\s,_-]+", " ", text).strip().casefold()

    if not segments:
        raise InputError(
            f"The {description} has no named segments, as a .seg.nrrd has; choose its "
            f"labels by number, not as '{name}'."
        )
    matches = [s for s in segments if s.name == name]
    matches = matches or [
        s for s in segments if normalize_name(s.name) == normalize_name(name)
    ]
    if not matches:
        names = quote_names(segment.name for segment in segments)
        raise InputError(f"The {description} has no segment '{name}', only {names}.")
    return matches


def _match_any_label(
    layer_labels: Sequence[tuple[int, int]], *layers: np.ndarray
) -> np.ndarray:
    return reduce(
        np.logical_or, (_match_label(layers[i], label) for i, label in layer_labels)
    )


def _match_label(values: np.ndarray, label: int) -> np.ndarray:
    if values.dtype.kind == "f":
        return np.asarray(np.abs(values - label) <= _LABEL_TOLERANCE)
    return np.asarray(values == label)


@dataclass(frozen=True, eq=False)
class _Sample:
    """Non-zero voxels of a map.

    Attributes
    ----------
    is_flat
        Whether the voxel equals a neighbour along every axis.
    is_on_slope
        Whether the voxel has a greater face neighbour.
    has_zeros
        Whether any voxel of the map is zero or not finite.
    """

    values: np.ndarray
    is_flat: np.ndarray
    is_on_slope: np.ndarray
    has_zeros: bool


def find_mask_threshold(array: Source, labels: Labels | None = None) -> float | None:
    """Return half the height of a fractional mask; None for any other map.

    With `labels`, only an interpolated mask of exactly that one label qualifies.
    """
    if np.dtype(array.dtype).kind == "b" or len(labels or ()) > 1:
        return None
    peak, is_integer, nonzero_count, is_binary = _summarize_values(array)
    if is_binary or peak <= 0 or (is_integer and peak <= _MAX_LABEL_PEAK):
        return None
    sample = _sample_nonzero_voxels(array, nonzero_count)
    if not is_integer and 2 - _PLATEAU_TOLERANCE <= peak <= _MAX_LABEL_PEAK:
        plateaus = _find_interpolated_labels(sample)
        if len(plateaus) > 1:
            return None if labels else float(plateaus[0]) / 2
    height = _estimate_height(sample, peak, is_integer)
    return height / 2 if height and labels in (None, (round(height),)) else None


def _estimate_height(sample: _Sample, peak: float, is_integer: bool) -> float | None:
    """Return the value that means "inside"; None for a label map or a scan."""
    values = sample.values
    if -values[values < 0].sum() > 0.7 * values[values > 0].sum():  # a z-scored scan
        return None
    has_ringing = values.min() < -_PLATEAU_TOLERANCE * peak
    if has_ringing:
        level = _compute_weighted_median(values[values > 0])
    else:
        level = float(np.median(values[values > values.max() / 2]))
    is_lower = (values > 0.1 * level * has_ringing) & (values < 0.9 * level)
    if (is_integer or level > 1.5) and _is_piecewise_constant(sample, is_lower):
        return None
    is_on_plateau = np.abs(values - level) <= _PLATEAU_TOLERANCE * level
    is_saturated = (values >= (1 - _PLATEAU_TOLERANCE) * peak).mean() >= 0.1
    is_mask = is_saturated or is_on_plateau.mean() >= 0.25 or not sample.has_zeros
    if not (is_mask or _has_tail(values, peak)):
        return None
    flat_count = (is_on_plateau & sample.is_flat).sum()
    if has_ringing or flat_count > 0.2 * (values > peak / 2).sum():
        return next((s for s in _FULL_SCALES if abs(level / s - 1) < 0.15), level)
    # Thin structures never reach the full scale, and clipped ringing overshoots it.
    return next((s for s in _FULL_SCALES if 0.55 <= peak / s <= 1.7), peak)


def _is_piecewise_constant(sample: _Sample, is_selected: np.ndarray) -> bool:
    """Return whether the selected voxels form regions rather than slopes."""
    return bool(
        not is_selected.any()
        or sample.is_flat[is_selected].mean() > 0.3
        or sample.is_on_slope[is_selected].mean() < 0.5
    )


def _find_interpolated_labels(sample: _Sample) -> np.ndarray:
    """Return the positive integers at which a non-integer map has plateaus."""
    values = sample.values[sample.values > 0.5]
    rounded = values.round()
    is_label = np.abs(values - rounded) <= _PLATEAU_TOLERANCE * rounded
    if is_label.mean() < 0.3:
        return np.zeros(0)
    labels, counts = np.unique(rounded[is_label], return_counts=True)
    return np.asarray(labels[counts > 0.02 * len(values)])


def _has_tail(values: np.ndarray, peak: float) -> bool:
    """Return whether many of the values are negligible beside the others."""
    magnitudes = np.abs(values)
    weighted_median = _compute_weighted_median(magnitudes)
    has_floor = peak <= 1 + _PLATEAU_TOLERANCE and np.median(magnitudes) < 0.06 * peak
    return bool(has_floor or np.quantile(magnitudes, 0.15) < 0.12 * weighted_median)


def _compute_weighted_median(values: np.ndarray) -> float:
    """Return the value below which positive `values` have half of their sum."""
    values = np.sort(values)
    cumulative = values.cumsum(dtype=float)
    return float(values[cumulative.searchsorted(cumulative[-1] / 2)])


def _iterate_tiles(array: Source) -> Iterator[Region]:
    for region in list_tiles(tuple(array.shape), get_chunk_shape(array)):
        check_cancelled()
        yield region


def _summarize_values(array: Source) -> tuple[float, bool, int, bool]:
    """Return the peak, whether all are integers, the non-zero count, and if binary."""
    lowest, peak, is_integer, nonzero_count = np.inf, -np.inf, True, 0
    for region in _iterate_tiles(array):
        values = read_region(array, region).ravel("K")
        values = values[values != 0]
        if values.dtype.kind == "f":
            values = values[np.isfinite(values)]
            errors = np.abs(values - values.round())
            is_integer &= bool((errors <= _PLATEAU_TOLERANCE).all())
        if values.size:
            lowest, peak = min(lowest, values.min()), max(peak, values.max())
            nonzero_count += values.size
    return float(peak), is_integer, nonzero_count, bool(lowest == peak)


def _sample_nonzero_voxels(array: Source, nonzero_count: int) -> _Sample:
    stride, shape = nonzero_count // _MAX_SAMPLE_SIZE + 1, tuple(array.shape)
    tile_samples = []
    for region in _iterate_tiles(array):
        outer = tuple(
            slice(max(side.start - 1, 0), min(side.stop + 1, length))
            for side, length in zip(region, shape, strict=True)
        )
        box = np.nan_to_num(
            read_region(array, outer).astype(np.float32), posinf=0, neginf=0
        )
        inner = to_relative(region, outer)
        indices = [
            index[::stride] + side.start
            for index, side in zip(np.nonzero(box[inner]), inner, strict=True)
        ]
        values = box[tuple(indices)]
        is_flat, is_on_slope = np.ones(len(values), bool), np.zeros(len(values), bool)
        for axis, length in enumerate(box.shape):
            before, after = (
                box[
                    *indices[:axis],
                    (indices[axis] + step).clip(0, length - 1),
                    *indices[axis + 1 :],
                ]
                for step in (-1, 1)
            )
            is_flat &= (before == values) | (after == values)
            is_on_slope |= np.maximum(before, after) > values
        tile_samples.append((values, is_flat, is_on_slope))
    values, is_flat, is_on_slope = map(np.concatenate, zip(*tile_samples, strict=True))
    return _Sample(values, is_flat, is_on_slope, nonzero_count < prod(shape))
