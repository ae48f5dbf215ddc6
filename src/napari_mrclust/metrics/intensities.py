"""Per-class mean, standard deviation and percentiles of images, in one pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.jit import as_bytes, jit
from ..core.raster import Source, read_region
from ..core.regions import Region
from ..engine.tasks import stream_tasks
from ..engine.tiles import get_common_chunk_shape, list_tiles

STATISTICS = ("mean", "sd", "median", "p10", "p90")
_QUANTILES = np.array([0.5, 0.1, 0.9])
_MAX_HISTOGRAM_BINS = 2**16
"""Maximum number of distinct values kept per class and image; at least seven bits of
mantissa always fit.
"""


def compute_intensity_statistics(
    labels: Source, classes: Sequence[int], images: Sequence[Source]
) -> np.ndarray:
    """Return the (image, class, statistic) `STATISTICS` of the finite voxels.

    They are NumPy's `mean`, `std` and `percentile`, and NaN for an empty class.
    Percentiles are exact up to 65,536 distinct values; past that, neighbouring
    values are pooled, which moves none by more than 0.4%.
    """
    accumulator = IntensityAccumulator(len(images), len(classes))
    regions = list_tiles(
        labels.shape, get_common_chunk_shape([labels, *images]), len(images)
    )
    stream_tasks(
        partial(_compute_tile_histograms, labels, classes, images),
        regions,
        "Measuring",
        accumulator.add,
    )
    return accumulator.compute_statistics()


class IntensityAccumulator:
    """Merges the histograms that `compute_class_histograms` returns for each tile."""

    def __init__(self, image_count: int, class_count: int) -> None:
        self._shape = image_count, class_count, len(STATISTICS)
        self._histograms: list[list[_Histogram]] = [
            [] for _ in range(image_count * class_count)
        ]

    def add(self, histograms: dict[int, _Histogram]) -> None:
        for slot, histogram in histograms.items():
            partials = self._histograms[slot]
            partials.append(histogram)
            if (
                len(partials) > 64
                or sum(len(p.keys) for p in partials) > 4 * _MAX_HISTOGRAM_BINS
            ):
                partials[:] = [_Histogram.merge_all(partials)]

    def compute_statistics(self) -> np.ndarray:
        """Return the (image, class, statistic) table; NaN for an empty class."""
        table = np.full((len(self._histograms), len(STATISTICS)), np.nan)
        for row, partials in zip(table, self._histograms, strict=True):
            if partials:
                row[:] = _Histogram.merge_all(partials).compute_statistics()
        return table.reshape(self._shape)


@dataclass(frozen=True)
class _Histogram:
    """A histogram in bounded memory that does not depend on the order of merging.

    Attributes
    ----------
    squared_deviations
        The sum of squared differences from `mean`.
    keys, counts
        The distinct float32 values as order-preserving integers without their last
        `shift` bits, and the count of each.
    """

    size: int
    mean: float
    squared_deviations: float
    keys: np.ndarray
    counts: np.ndarray
    shift: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> _Histogram:
        centered = values.astype(float)
        mean = centered.mean()
        centered -= mean
        keys = np.sort(_toggle_sortable_bits(values.astype(np.float32).view(np.int32)))
        starts = _find_group_starts(keys)
        counts = np.diff(starts, append=len(keys))
        squares = np.square(centered, out=centered).sum()
        return cls(len(keys), mean, squares, *_coarsen_bins(keys[starts], counts, 0))

    @classmethod
    def from_counts(cls, values: np.ndarray, counts: np.ndarray) -> _Histogram:
        """Build from sorted integer `values`, exact in float32, and their `counts`."""
        size = int(counts.sum())
        mean = int(values @ counts) / size
        squares = (np.square(values - mean) * counts).sum()
        keys = _toggle_sortable_bits(values.astype(np.float32).view(np.int32))
        return cls(size, mean, squares, keys, counts, 0)

    @classmethod
    def merge_all(cls, partials: Sequence[_Histogram]) -> _Histogram:
        size, shift = (
            sum(p.size for p in partials),
            max(p.shift for p in partials),
        )
        mean = sum(p.size * p.mean for p in partials) / size
        squares = sum(
            p.squared_deviations + p.size * (p.mean - mean) ** 2 for p in partials
        )
        keys = np.concatenate([p.keys >> (shift - p.shift) for p in partials])
        order = np.argsort(keys, kind="stable")
        keys, counts = (
            keys[order],
            np.concatenate([p.counts for p in partials])[order],
        )
        starts = _find_group_starts(keys)
        counts = np.add.reduceat(counts, starts)
        return cls(size, mean, squares, *_coarsen_bins(keys[starts], counts, shift))

    def compute_statistics(self) -> list[float]:
        ranks = _QUANTILES * (self.size - 1)
        bracketing_bins = np.searchsorted(
            self.counts.cumsum(), [np.floor(ranks), np.ceil(ranks)], side="right"
        )
        keys = self.keys[bracketing_bins]
        # Use the center of each coarsened bin, except that 0 stays exact.
        keys = (keys << self.shift) + (keys != 0) * np.int32(2**self.shift // 2)
        low, high = _toggle_sortable_bits(keys).view(np.float32).astype(float)
        quantiles = low + (high - low) * (ranks % 1)
        return [self.mean, np.sqrt(self.squared_deviations / self.size), *quantiles]


def _compute_tile_histograms(
    labels: Source, classes: Sequence[int], images: Sequence[Source], region: Region
) -> dict[int, _Histogram]:
    tile_labels = read_region(labels, region).ravel()
    flat_indices = np.flatnonzero(tile_labels != 0)
    if not len(flat_indices):
        return {}
    row_by_label = np.zeros(max(classes) + 2, np.uint8)
    row_by_label[list(classes)] = range(1, len(classes) + 1)
    rows = row_by_label.take(tile_labels[flat_indices], mode="clip")
    values = (read_region(image, region).take(flat_indices) for image in images)
    return compute_class_histograms(rows, len(classes), values)


def compute_class_histograms(
    rows: np.ndarray, class_count: int, images: Iterable[np.ndarray]
) -> dict[int, _Histogram]:
    """Return a histogram for each key ``image_index * class_count + class_index``.

    `rows` holds each voxel's uint8 class index, counted from 1; each of `images` holds
    one value per voxel. Empty classes are omitted.
    """
    histograms, order = {}, None
    for i, values in enumerate(images if len(rows) else ()):
        if values.dtype.kind in "iu" and values.itemsize <= 2:
            low = int(values.min())
            span = int(values.max()) - low + 1
            if span * class_count <= len(rows):  # counting is then faster than sorting
                table = np.zeros((class_count + 1, span), np.int64)
                bits = as_bytes(values.astype(np.uint16, copy=False)).view(np.uint16)
                _count_values(as_bytes(rows), bits, low, table)
                for k, counts in enumerate(table[1:], i * class_count):
                    if len(nonzero_bins := np.flatnonzero(counts)):
                        histograms[k] = _Histogram.from_counts(
                            nonzero_bins + low, counts[nonzero_bins]
                        )
                continue
        if order is None:
            order = np.argsort(rows, kind="stable")
            ends = np.searchsorted(rows[order], np.arange(class_count + 1), "right")
        for k, class_values in enumerate(
            np.split(values[order], ends)[1:-1], i * class_count
        ):
            class_values = (
                class_values[np.isfinite(class_values)]
                if class_values.dtype.kind == "f"
                else class_values
            )
            if len(class_values):
                histograms[k] = _Histogram.from_values(class_values)
    return histograms


@jit
def _count_values(
    rows: np.ndarray, bits: np.ndarray, low: int, out: np.ndarray
) -> None:
    """Increment ``out[row, value - low]``; uint16 wraparound handles negatives."""
    for i in range(len(rows)):
        out[rows[i], np.uint16(bits[i] - low)] += 1


def _toggle_sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Map float32 bits to integers that sort like the floats; its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _find_group_starts(keys: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))


def _coarsen_bins(
    keys: np.ndarray, counts: np.ndarray, shift: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Drop the fewest low bits of `keys` that leave `_MAX_HISTOGRAM_BINS` at most."""
    if len(keys) <= _MAX_HISTOGRAM_BINS:
        return keys, counts, shift
    # Adjacent keys stay distinct while their highest differing bit is kept.
    differences = (keys[1:] ^ keys[:-1]).view(np.uint32)
    extra_shift = int(
        np.partition(differences, -_MAX_HISTOGRAM_BINS)[-_MAX_HISTOGRAM_BINS]
    ).bit_length()
    starts = _find_group_starts(keys >> extra_shift)
    return (
        keys[starts] >> extra_shift,
        np.add.reduceat(counts, starts),
        shift + extra_shift,
    )
