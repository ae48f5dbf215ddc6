"""Sample the head on a grid, as lazy channels and ground-truth labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real

import numpy as np

from ..core.errors import InputError
from ..core.grid import Grid
from ..core.memory import TILE_VOXELS
from ..core.raster import Raster
from ..core.regions import Region, Shape, get_region_shape, split_region, to_relative
from ..core.volume import Volume, check_size, quote_names
from .anatomy import FIELD_OF_VIEW, FIELD_SPACING_MM, get_distance_fields
from .rendering import (
    CHANNELS,
    INTRACRANIAL,
    LABELS,
    add_rician_noise,
    get_intensities,
    get_max_brain_intensity,
    render_head,
)

_PARTIAL_VOLUME_MM = 1.2
"""Width of the intensity ramp between two materials."""
_LABEL_SHARPNESS = 1e300
"""Reciprocal ramp width, in 1/mm, at which materials do not mix."""


@dataclass(frozen=True, eq=False)
class Phantom:
    """A generated scan and its ground truth. ``np.asarray`` computes any array.

    Attributes
    ----------
    volume
        The uint16 channels, on a grid whose axes run superior, anterior and right.
    labels
        The uint8 tissue at each voxel's centre; `TISSUES` names the values.
    brain
        The boolean intracranial mask: CSF, grey matter, white matter and lesion.
    """

    volume: Volume
    labels: Raster
    brain: Raster


def make_phantom(
    shape: Sequence[int] = (144, 176, 144),
    *,
    seed: int = 0,
    noise: float = 0.03,
    bias: float = 0.0,
    lesion: bool = False,
    channels: Sequence[str] = ("PD", "T1", "T2", "FLAIR"),
    skull: bool = True,
) -> Phantom:
    """Generate a multispectral MR scan of a head, computing only what is read.

    Parameters
    ----------
    shape
        Voxels along (z, y, x). The field of view is always 180 x 220 x 180 mm,
        so this sets the voxel size; an axis of one voxel cuts through the middle.
    seed
        Chooses the cortical folds, the lesion's outline, the bias and the noise.
    noise
        The Rician noise's sigma, as a fraction of the channel's brightest brain tissue.
    bias
        Each channel is multiplied by its own smooth field, which spans about
        ``1 - bias`` to ``1 + bias`` over the brain.
    lesion
        Whether the right frontal lobe holds a tumour with oedema.
    channels
        Any of "PD", "T1", "T2", "FLAIR" and "T1ce", in which the tumour's rim enhances.
    skull
        If False, channels and labels are zero outside the brain mask.

    Returns
    -------
    Phantom
        The scan, its true labels and its brain mask.

    Examples
    --------
    >>> head = mr.make_phantom((40, 48, 40), noise=0.05)
    >>> result = mr.cluster(head.volume, "kmeans", mask=head.brain)
    >>> mr.overlap(result, head.labels).mean_dice
    """
    names = (channels,) if isinstance(channels, str) else tuple(channels)
    _validate_arguments(shape, seed, noise, bias, names)
    size = tuple(int(n) for n in shape)
    head = _Head(size, int(seed), bool(lesion), bool(skull))
    spacing = np.divide(FIELD_OF_VIEW, size)
    grid = Grid.from_spacing(
        size, spacing.tolist(), ((spacing - FIELD_OF_VIEW) / 2).tolist()
    )
    grid = replace(grid, orientation=np.array([[0, 1], [1, 1], [2, 1]]))
    scans = {
        name: _make_raster(
            partial(head.render_channel, name, float(noise), float(bias)),
            size,
            np.uint16,
        )
        for name in names
    }
    return Phantom(
        Volume(scans, grid),
        _make_raster(partial(head.render_ground_truth, LABELS), size, np.uint8),
        _make_raster(partial(head.render_ground_truth, INTRACRANIAL), size, np.bool_),
    )


def _validate_arguments(
    shape: Sequence[int], seed: int, noise: float, bias: float, names: tuple[str, ...]
) -> None:
    lengths = list(shape) if np.iterable(shape) else []
    if len(lengths) != 3 or not all(isinstance(n, Integral) for n in lengths):
        raise InputError(f"shape must be three integers (z, y, x), not {shape!r}.")
    check_size("The phantom", lengths, len(names))
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a non-negative integer, not {seed!r}.")
    if not isinstance(noise, Real) or not 0 <= noise <= 1:
        raise InputError(f"noise must be a fraction from 0 to 1, not {noise!r}.")
    if not isinstance(bias, Real) or not 0 <= bias < 1:
        raise InputError(f"bias must be at least 0 and below 1, not {bias!r}.")
    for name in names:
        if name not in CHANNELS:
            raise InputError(
                f"The phantom has no channel '{name}', only {quote_names(CHANNELS)}."
            )
        if names.count(name) > 1:
            raise InputError(f"channels names '{name}' more than once.")


def _make_raster(compute: partial[np.ndarray], shape: Shape, dtype: type) -> Raster:
    return Raster(
        partial(_compute_in_blocks, compute, dtype), shape, np.dtype(dtype), (1, 1, 1)
    )


def _compute_in_blocks(
    compute: partial[np.ndarray], dtype: type, region: Region
) -> np.ndarray:
    """Compute `region` block by block, which bounds the float64 temporaries."""
    out: np.ndarray = np.empty(get_region_shape(region), dtype)
    for block in split_region(region, TILE_VOXELS // 4) if out.size else ():
        out[to_relative(block, region)] = compute(block)
    return out


@dataclass(frozen=True)
class _Head:
    """The parameters of one head on one grid; no arrays, so that it pickles small."""

    shape: Shape
    seed: int
    lesion: bool
    skull: bool

    def render_ground_truth(self, values: np.ndarray, region: Region) -> np.ndarray:
        """Return the entry of `values` for the material at each voxel's centre."""
        return np.maximum(self._render_region(values, _LABEL_SHARPNESS, region), 0)

    def render_channel(
        self, name: str, noise: float, bias: float, region: Region
    ) -> np.ndarray:
        """Return `region` of channel `name`, with partial volume, bias and noise."""
        rng = np.random.default_rng([self.seed, 1 + CHANNELS.index(name)])
        key = rng.integers(1 << 63, dtype=np.uint64)
        clean = self._render_region(
            get_intensities(name), 1 / _PARTIAL_VOLUME_MM, region
        )
        if bias:
            clean *= 1 + bias * _make_bias_pattern(self._get_coordinates(region), rng)
        z, y, x = (np.arange(s.start, s.stop, dtype=np.uint64) for s in region)
        counters = key + (z[:, None] * self.shape[1] + y) * self.shape[2] + x[0]
        rows = clean.reshape(-1, len(x))
        out = np.empty(rows.shape, np.uint16)
        add_rician_noise(
            rows, counters.ravel(), noise * get_max_brain_intensity(name), out
        )
        return out.reshape(clean.shape)

    def _get_coordinates(self, region: Region) -> list[np.ndarray]:
        """Return the voxel centres per axis, as fractions of the field of view."""
        return [
            (np.arange(s.start, s.stop) + 0.5) / n
            for s, n in zip(region, self.shape, strict=True)
        ]

    def _render_region(
        self, intensities: np.ndarray, sharpness: float, region: Region
    ) -> np.ndarray:
        coordinates = zip(self._get_coordinates(region), FIELD_OF_VIEW, strict=True)
        axes = [
            fractions * (size / FIELD_SPACING_MM) for fractions, size in coordinates
        ]
        out = np.empty(get_region_shape(region))
        render_head(
            get_distance_fields(self.seed),
            *axes,
            intensities,
            sharpness,
            self.lesion,
            self.skull,
            out,
        )
        return out


def _make_bias_pattern(
    coordinates: list[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Return a coil sensitivity from -1 to 1, with linear and quadratic terms."""
    direction = rng.normal(size=3)
    direction /= np.linalg.norm(direction)
    z, y, x = (
        # The brain spans about -1 to 1 on each axis.
        slope * t - 0.3 * t * t
        for slope, t in zip(
            direction, ((p - 0.5) / 0.39 for p in coordinates), strict=True
        )
    )
    level = np.clip((z[:, None, None] + y[:, None] + x + 0.28) / 1.6, -1, 1)
    # Saturate smoothly, so that the gain stays positive in the corners.
    return level * (1.5 - 0.5 * level * level)
