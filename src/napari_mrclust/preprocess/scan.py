"""A volume with everything that was estimated for it, and tiled access to both."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np

from ..algorithms.points import Points
from ..core.raster import Source, read_region, to_row_major
from ..core.records import Record
from ..core.regions import Region, Shape, get_region_shape, to_relative
from ..core.volume import Volume
from ..engine.masker import Masker, make_rows_contiguous
from ..engine.tiles import get_common_chunk_shape
from .bias import Bias
from .blocks import flatten_block_features
from .masks import Mask, are_all_finite, is_set
from .sample import Sample
from .scaling import Scaling

_MAX_FITTED_FEATURE = 4.0
"""Objects with a feature of larger magnitude are labelled, but not fitted."""


@dataclass(frozen=True)
class Quality:
    """Quality measures of a scan, and warnings about it.

    Attributes
    ----------
    scores
        Those that apply of "atlas fit", "coverage", "motion mm" and "contrast to
        noise".
    concerns
        One sentence for each quality warning. They also come first in a result's notes.
    """

    scores: Mapping[str, float] = field(default_factory=dict)
    concerns: tuple[str, ...] = ()

    @property
    def doubtful(self) -> bool:
        """Whether there is any concern."""
        return bool(self.concerns)

    def __add__(self, other: Quality) -> Quality:
        return Quality({**self.scores, **other.scores}, self.concerns + other.concerns)

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:.2f}" for name, value in self.scores.items())


class Estimate(Record):
    """A stage's output for one scan, saved as JSON with the result."""

    def attach_to(self, scan: Scan) -> Scan:
        """Return `scan` with the lazy maps derived from this estimate.

        It must read no voxel: loading a result calls it, perhaps without the images.
        """
        return scan

    def downsample_by(self, factors: np.ndarray) -> Estimate:
        """Return the estimate for a grid with voxels `factors` times larger."""
        return self

    def assess_quality(self) -> Quality:
        """Return the quality scores and warnings of this estimate."""
        return Quality()


@dataclass(frozen=True, eq=False)
class Scan:
    """A volume with the pipeline's estimates, none of which apply to another scan.

    Attributes
    ----------
    priors
        A lazy probability map for each class, if the model uses priors.
    supervoxels
        A lazy map of supervoxel numbers, if supervoxels are the objects.
    estimates
        The outputs of further stages.
    drawings
        Regions and edited labels, which the model's steps refer to by name.
    """

    volume: Volume
    mask: Mask
    scaling: Scaling
    bias: Bias | None = None
    priors: tuple[Source, ...] = ()
    supervoxels: Source | None = None
    estimates: tuple[Estimate, ...] = ()
    drawings: Mapping[str, Source] = field(default_factory=dict)

    def with_estimate(self, estimate: Estimate) -> Scan:
        """Return a copy with `estimate` and the maps derived from it."""
        return estimate.attach_to(replace(self, estimates=(*self.estimates, estimate)))

    def find_estimate[Kind: Estimate](self, kind: type[Kind]) -> Kind | None:
        """Return the latest estimate of type `kind`, or None."""
        return next((e for e in self.estimates[::-1] if isinstance(e, kind)), None)

    @property
    def chunk_shape(self) -> Shape:
        """The smallest shape that all channels can read efficiently."""
        return get_common_chunk_shape(self.volume.channels.values())

    def correct_bias(self, sample: Sample) -> list[np.ndarray]:
        """Return the channels of `sample` divided by the bias fields."""
        if self.bias is None:
            return sample.channels
        fields = self.bias.evaluate_at(sample.get_voxel_indices())
        return [
            self.bias.divide_by_field(c, v, fields[c])
            for c, v in enumerate(sample.channels)
        ]

    def to_points(
        self, sample: Sample, prior_count: int = 0, painted: bool = False
    ) -> Points:
        """Convert `sample` to the input of a clustering method.

        Its extra arrays are `prior_count` prior maps or, if `painted`, the strokes.
        """
        x = flatten_block_features(
            self.scaling.to_features(self.correct_bias(sample)), sample.inside
        )
        points = Points.from_array(x, prod(sample.block))
        if painted:
            return replace(points, labels=sample.get_extras(1)[0].max(axis=0))
        if prior_count:
            points = replace(
                points,
                priors=normalize_priors([v[0] for v in sample.get_extras(prior_count)]),
            )
        if x.size and max(x.max(), -x.min()) > _MAX_FITTED_FEATURE:
            return points.take(
                np.flatnonzero(np.abs(x).max(axis=0) <= _MAX_FITTED_FEATURE)
            )
        return points


def normalize_priors(maps: list[np.ndarray]) -> np.ndarray:
    """Convert prior `maps` on any scale to positive values that sum to 1."""
    probabilities = np.nan_to_num(np.array(maps, np.float32), posinf=0).clip(min=0)
    probabilities /= np.maximum(probabilities.sum(axis=0), np.float32(1e-30))
    probabilities += np.float32(1e-3)
    return probabilities / probabilities.sum(axis=0)


class Tile:
    """A scan's arrays over one task's region, each read once, on first use."""

    def __init__(self, scan: Scan, region: Region) -> None:
        self.scan, self.region = scan, region
        self._arrays: dict[int, np.ndarray] = {}

    def read_source(self, source: Source, region: Region) -> np.ndarray:
        if id(source) not in self._arrays:
            self._arrays[id(source)] = to_row_major(read_region(source, self.region))
        return self._arrays[id(source)][to_relative(region, self.region)]


class Box:
    """A region of a tile, small enough to bound a thread's working memory.

    `values`, `features` and `read_drawing` hold only the voxels inside the mask, in C
    order along their last axis. `scatter_voxels` makes such arrays dense again.
    """

    def __init__(self, tile: Tile, region: Region) -> None:
        self.scan, self.region, self.shape = tile.scan, region, get_region_shape(region)
        self._tile = tile
        self._features: np.ndarray | None = None

    def read_dense(self, source: Source) -> np.ndarray:
        """Read this box from `source`, an array on the scan's grid."""
        return self._tile.read_source(source, self.region)

    @cached_property
    def channels(self) -> list[np.ndarray]:
        """The channels in their own types, as (z, y, x)."""
        sources = self.scan.volume.channels.values()
        return [make_rows_contiguous(self.read_dense(source)) for source in sources]

    @property
    def inside(self) -> np.ndarray:
        return self.masker.inside

    @cached_property
    def finite(self) -> np.ndarray:
        """Where every channel is finite."""
        return are_all_finite(self.channels)

    @cached_property
    def masker(self) -> Masker:
        mask = self.scan.mask
        arrays = [self.read_dense(array) for array in mask.arrays]
        if (
            mask.region is not None and mask.background is None
        ):  # spares reading the channels
            masker = Masker(
                np.ascontiguousarray(make_rows_contiguous(is_set(arrays[0])))
            )
        else:
            masker = Masker(mask.contains_voxels(self.channels, arrays))
        sources, scaling = self.scan.volume.channels.values(), self.scan.scaling
        float_channels = [
            c for c, s in enumerate(sources) if np.dtype(s.dtype).kind == "f"
        ]
        if not float_channels or not masker.count:
            return masker
        features, is_finite = scaling.gather_features(self.channels, masker)
        unused_values = [
            masker.gather_voxels(self.channels[c])
            for c in float_channels
            if c not in scaling.used
        ]
        if not is_finite or (unused_values and not are_all_finite(unused_values).all()):
            return Masker(masker.inside & self.finite)
        self._features = features
        return masker

    @property
    def count(self) -> int:
        """The number of voxels inside the mask."""
        return self.masker.count

    @cached_property
    def indices(self) -> np.ndarray:
        """The float32 (3, voxel) scan indices of the voxels inside the mask."""
        z, y, x, lengths = self.masker.row_runs.view(np.int64).T
        starts = np.array([z, y, x - (lengths.cumsum() - lengths)])
        starts += np.c_[[s.start for s in self.region]]
        out = np.repeat(starts.astype(np.int32), lengths, axis=1)
        out[2] += np.arange(self.count, dtype=np.int32)
        return out.astype(np.float32)

    @cached_property
    def values(self) -> list[np.ndarray]:
        """Each channel in input units, with the bias divided out."""
        bias, values = self.scan.bias, [self.gather_voxels(c) for c in self.channels]
        return bias.correct_region(values, self.region, self.masker) if bias else values

    @property
    def has_features(self) -> bool:
        """Whether `features` is cached, as after the check for NaNs."""
        return self._features is not None or "features" in vars(self)

    @cached_property
    def features(self) -> np.ndarray:
        """C-ordered float32 (feature, voxel)."""
        scaling, masker = self.scan.scaling, self.masker
        if self.scan.bias:
            return scaling.to_features(self.values)
        if self._features is not None:
            return self._features
        return scaling.gather_features(self.channels, masker)[0]

    def read_drawing(self, name: str) -> np.ndarray:
        """Return the masked voxels of drawing `name`; zeros if the scan lacks it."""
        if name not in self.scan.drawings:
            return np.zeros(self.count, np.uint8)
        return self.gather_voxels(self.read_dense(self.scan.drawings[name]))

    def gather_voxels(self, dense: np.ndarray) -> np.ndarray:
        """Return the voxels of the (z, y, x) array `dense` that are in the mask."""
        return self.masker.gather_voxels(dense)

    def scatter_voxels(self, values: np.ndarray) -> np.ndarray:
        """Return (..., voxel) `values` as (..., z, y, x), with 0 outside the mask."""
        return self.masker.scatter_voxels(values)
