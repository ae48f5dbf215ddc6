"""Segment one object by a minimum cut over intensity, distance and shape terms.

Each term is a log-odds for the object. Intensity alone suits tumours and fails on
organs, and distance does the opposite, so intensity is weighted by how well it
separates the seeds. Lengths are in units of the *radius*, the median distance of the
background seeds from the object's centre, so no constant depends on the object's size.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from ..core.errors import InputError
from ..core.progress import check_cancelled
from ..core.regions import Region, Shape
from .cells import CellGrid
from .kernels import denoise_total_variation, solve_svm_dual, sum_kernels

_ITERATION_COUNT = 3
"""Cuts per solve. Each refits the intensity and shape models to the previous one."""
_BOX_RADII = 1.35
"""Half-width of the first box, in radii."""
_IMAGE_SIGMA = 0.43
"""Blur of the channels, in cell sides."""
_BANDWIDTH = 0.28
"""Intensity kernel width for one channel, in standard deviations of the seeds."""
_MAX_LOG_RATIO = 5.5
"""Limit of the intensity log-likelihood ratio, in nats."""
_INTENSITY_WEIGHTS = (0.55, 1.2)
"""Weight of that ratio when fitted to the seeds, and to a previous cut."""
_SEED_FRACTION = 0.1
"""Weight of the seeds in an intensity model that is fitted to a previous cut."""
_GEODESIC_WEIGHT = 2.25
"""Log-odds at a foreground seed from the relative geodesic distance."""
_GEODESIC_COSTS = (1.65, 1.4, 12.7)
"""Path cost per radius, per standard deviation, and per unit of `tanh(ratio / 2)`."""
_SPHERE_WEIGHT, _SPHERE_RADIUS = 1.43, 0.83
"""The first shape prior: log-odds per radius, and the radius where it is neutral."""
_ELLIPSOID_WEIGHT = 6.15
"""Log-odds at the centre of the ellipsoid that is fitted to a previous cut."""
_SEED_WEIGHT, _SEED_RADIUS = 1.77, 0.24
"""Log-odds at a seed, and the distance in radii at which they fall to 0."""
_CORRECTION_WIDTH = 0.665
"""Width in radii of the kernel that spreads a seed's contradiction of a term."""
_SEED_GROUP_WIDTH = 0.15
"""Seeds within cubes of this side, in radii, are one support vector."""
_SHAPE_CORRECTION = (0.22, 0.6, 1.25)
_UNARY_CORRECTION = (2.4, 5.4, 0.78)
"""Margin, maximum support vector weight, and gain of each term's correction."""
_BOUNDARY_WEIGHT, _MIN_BOUNDARY_FRACTION = 10.0, 0.09
"""Cost of a cell face in a uniform region, and the fraction added at any contrast."""
_EDGE_SHARPNESS = 3.0
"""The cost of a face halves at this fraction's reciprocal of the mean gradient."""
_HARD_LOG_ODDS = 30
"""Unary term of a seed; more than all of a cell's faces can outweigh."""
_BAND_LEVEL = 0.7
"""Voxels where the interpolated cut, in -1..1, is within this are reclassified."""


@dataclass(frozen=True)
class Seeds:
    """Painted (voxel, 3) indices, and which of them are inside the object."""

    voxels: np.ndarray
    is_foreground: np.ndarray


@dataclass(frozen=True)
class ObjectMask:
    """A segmented object: signed scores in `box`, positive inside it."""

    box: Region
    scores: np.ndarray


@dataclass(frozen=True)
class _Scale:
    """The seeds' geometry in mm; `gap` is the median distance between the classes."""

    center: np.ndarray
    radius: float
    gap: float


def segment_object(
    read_channels: Callable[[Region], list[np.ndarray]],
    shape: Shape,
    spacing: np.ndarray,
    seeds: Seeds,
) -> ObjectMask:
    """Segment the object that `seeds` mark, which must be of both classes.

    Only a box around the foreground seeds is read. It is enlarged wherever the object
    touches a face, so the cost follows the object's size and not `shape`.
    """
    if seeds.is_foreground.all() or not seeds.is_foreground.any():
        raise InputError("seeds must have both foreground and background voxels.")
    foreground = seeds.voxels[seeds.is_foreground] * spacing
    background = seeds.voxels[~seeds.is_foreground] * spacing
    low, high = foreground.min(axis=0), foreground.max(axis=0)
    center = foreground.mean(axis=0) / 2 + (low + high) / 4
    radius = float(np.median(np.linalg.norm(background - center, axis=1)))
    gap = float(np.median(KDTree(foreground).query(background)[0]))
    radius = max(radius, gap)
    # A margin of `gap` puts at least half of the background seeds inside the box.
    low = np.minimum(center - _BOX_RADII * radius, low - gap)
    high = np.maximum(center + _BOX_RADII * radius, high + gap)
    while True:
        start = np.floor(low / spacing).astype(int).clip(0)
        stop = np.minimum(np.ceil(high / spacing).astype(int) + 1, shape)
        box = tuple(map(slice, start.tolist(), stop.tolist(), strict=True))
        in_box = ((seeds.voxels >= start) & (seeds.voxels < stop)).all(axis=1)
        box_seeds = Seeds(seeds.voxels[in_box] - start, seeds.is_foreground[in_box])
        scale = _Scale(center - start * spacing, radius, gap)
        scores = _CutProblem(read_channels(box), spacing, box_seeds, scale).solve()
        touches_low, touches_high = (
            np.array(
                [np.moveaxis(scores, axis, 0)[face].max() > 0 for axis in range(3)]
            )
            for face in (0, -1)
        )
        touches_low &= start > 0
        touches_high &= stop < shape
        if not (touches_low | touches_high).any():
            return ObjectMask(box, scores)
        growth = np.maximum((high - low) / 2, spacing)
        low, high = low - growth * touches_low, high + growth * touches_high


class _CutProblem:
    """The terms of one object's cut, on the cells of one box."""

    def __init__(
        self,
        channels: list[np.ndarray],
        spacing: np.ndarray,
        seeds: Seeds,
        scale: _Scale,
    ) -> None:
        self.channels, self.seeds, self.scale = channels, seeds, scale
        self.grid = grid = CellGrid(np.array(channels[0].shape), spacing)
        self.deviations = _estimate_deviations(channels, seeds)
        cells = np.array([grid.downsample_channel(c, _IMAGE_SIGMA) for c in channels])
        self.features = cells / self.deviations
        self.kernel_width = np.float32(_BANDWIDTH * len(channels) ** 0.25)
        self.positions = grid.compute_positions() - np.float32(scale.center[:, None])
        self.positions /= np.float32(scale.radius)
        self.foreground = grid.locate_voxels(seeds.voxels[seeds.is_foreground])
        background = grid.locate_voxels(seeds.voxels[~seeds.is_foreground])
        only_background = np.setdiff1d(background, self.foreground, assume_unique=True)
        self.background = only_background if len(only_background) else background
        self.corrector = _SeedCorrector(
            self.positions, self.foreground, self.background
        )

    def solve(self) -> np.ndarray:
        """Return signed scores for the box's voxels, positive inside the object."""
        grid, seed_cells = self.grid, [self.foreground, self.background]
        to_foreground, to_background = grid.compute_geodesics(
            [], 1 / self.scale.radius, seed_cells
        )
        proximity = np.float32(_SEED_WEIGHT / _SEED_RADIUS) * (
            to_background.clip(0, _SEED_RADIUS) - to_foreground.clip(0, _SEED_RADIUS)
        )
        is_far = grid.is_inside & (to_foreground > self.scale.gap / self.scale.radius)
        model = self._fit_to_seeds(np.flatnonzero(is_far))
        shape_prior = np.float32(_SPHERE_RADIUS) - np.linalg.norm(
            self.positions, axis=0
        )
        shape_weight, intensity_weight = _SPHERE_WEIGHT, _INTENSITY_WEIGHTS[0]
        face_costs, offsets = self._compute_face_costs(), grid.strides[::-1].copy()
        flow, levels = np.zeros_like(face_costs), np.empty_like(proximity)
        for iteration in range(_ITERATION_COUNT):
            check_cancelled()
            log_ratio = model.compute_log_ratio(self.features / self.kernel_width)
            posterior = np.tanh(log_ratio / 2)
            contrast = (
                posterior[self.foreground].mean() - posterior[self.background].mean()
            )
            separation = max(float(contrast) / 2, 0.05) ** 0.86
            unary = intensity_weight * separation * log_ratio + proximity
            unary += shape_weight * shape_prior
            unary += self.corrector.compute_correction(unary, *_UNARY_CORRECTION)
            unary += self.corrector.compute_correction(shape_prior, *_SHAPE_CORRECTION)
            unary += _GEODESIC_WEIGHT * self._compare_geodesics(posterior)
            unary[self.background] = unary[~grid.is_inside] = -_HARD_LOG_ODDS
            unary[self.foreground] = _HARD_LOG_ODDS
            denoise_total_variation(
                unary, face_costs, offsets, 25, flow, flow.copy(), levels
            )
            levels[self.background] = levels[self.background].clip(None, -1)
            levels[self.foreground] = levels[self.foreground].clip(1)
            mask = grid.keep_seeded_components(levels > 0, self.foreground)
            if iteration + 1 < _ITERATION_COUNT:
                shape_prior = 1 - self._compute_ellipsoid_radii(mask).clip(0, 2)
                model = self._fit_to_cut(mask, grid.is_inside & (shape_prior > -0.6))
                shape_weight, intensity_weight = (
                    _ELLIPSOID_WEIGHT,
                    _INTENSITY_WEIGHTS[1],
                )
        confidence = (2 * np.abs(levels) + np.float32(0.3)).clip(0, 1)
        return self._refine_boundary(
            np.where(mask, confidence, -confidence), model, separation
        )

    def _sample_intensities(self, *groups: tuple[np.ndarray, int, float]) -> _Density:
        """Mix `groups` of cells, each with a sample size and a total weight."""
        samples, weights = [], []
        for cells, size, weight in groups:
            samples.append(_subsample_evenly(cells, size))
            weights.append(np.full(len(samples[-1]), weight / max(len(samples[-1]), 1)))
        centers = (
            self.features.take(np.concatenate(samples), axis=1) / self.kernel_width
        )
        return _Density(centers, np.concatenate(weights, dtype=np.float32))

    def _fit_to_seeds(self, far_cells: np.ndarray) -> _IntensityModel:
        """Fit to the seeds; `far_cells` add the tissues that no stroke crosses."""
        return _IntensityModel(
            self._sample_intensities((self.foreground, 64, 1.0)),
            self._sample_intensities(
                (self.background, 96, 0.55), (far_cells, 48, 0.45)
            ),
        )

    def _fit_to_cut(self, mask: np.ndarray, is_near: np.ndarray) -> _IntensityModel:
        """Fit to the cells of `mask`, and to those around it that are `is_near`."""
        inside, outside = np.flatnonzero(mask), np.flatnonzero(is_near & ~mask)
        return _IntensityModel(
            self._sample_intensities(
                (self.foreground, 32, _SEED_FRACTION), (inside, 64, 1 - _SEED_FRACTION)
            ),
            self._sample_intensities(
                (self.background, 48, _SEED_FRACTION), (outside, 96, 1 - _SEED_FRACTION)
            ),
        )

    def _compare_geodesics(self, posterior: np.ndarray) -> np.ndarray:
        """Return each cell's relative nearness to the foreground seeds, in -1..1."""
        space_cost, channel_cost, posterior_cost = _GEODESIC_COSTS
        channels = self.features * (channel_cost / len(self.features) ** 0.5)
        to_foreground, to_background = self.grid.compute_geodesics(
            [*channels, posterior_cost * posterior],
            space_cost / self.scale.radius,
            [self.foreground, self.background],
        )
        return (to_background - to_foreground) / (to_background + to_foreground + 1e-6)

    def _compute_face_costs(self) -> np.ndarray:
        """Return the (x, y, z) cost of cutting each cell face; low at image edges."""
        grid, sides = self.grid, self.grid.spacing[::-1, None]
        gradients = grid.compute_gradients(self.features)
        gradients /= np.float32(np.sqrt(sides / sides.min()))
        gradients *= _EDGE_SHARPNESS / (gradients[0].mean() + np.float32(1e-6))
        mean_side = sides[np.array(grid.shape[::-1]) > 3].prod() ** (
            1 / self._count_axes()
        )
        # Larger objects are smoother at the scale of a cell; a radius of 15 is usual.
        gain = _BOUNDARY_WEIGHT * (self.scale.radius / mean_side / 15) ** 0.36
        costs = _MIN_BOUNDARY_FRACTION + 1 / (1 + gradients**2)
        costs *= np.float32(gain * mean_side / sides)
        for axis_costs, offset in zip(costs, grid.strides[::-1], strict=True):
            axis_costs[offset:] *= grid.is_inside[offset:] & grid.is_inside[:-offset]
        return costs

    def _count_axes(self) -> int:
        """Count the axes of more than one cell: 2 in a single slice."""
        return max(sum(length > 3 for length in self.grid.shape), 1)

    def _compute_ellipsoid_radii(self, mask: np.ndarray) -> np.ndarray:
        """Return each cell's radius, where 1 is the ellipsoid with `mask`'s moments."""
        points = self.positions[:, _subsample_evenly(np.flatnonzero(mask), 3000)]
        cell_variance = (self.grid.spacing / self.scale.radius) ** 2 / 12
        covariance = np.cov(points, bias=True) + np.diag(cell_variance)
        # A uniform ball in d dimensions has a variance of 1 / (d + 2) along each axis.
        whiten = np.linalg.inv(
            np.linalg.cholesky((self._count_axes() + 2) * covariance)
        )
        offsets = self.positions - points.mean(axis=1, keepdims=True)
        whitened = np.einsum("ij,jn->in", whiten.astype(np.float32), offsets)
        return np.sqrt(np.einsum("in,in->n", whitened, whitened))

    def _refine_boundary(
        self, cell_scores: np.ndarray, model: _IntensityModel, separation: float
    ) -> np.ndarray:
        """Interpolate `cell_scores`, and add each boundary voxel's own intensity."""
        scores = self.grid.upsample_field(cell_scores, 1.0)
        band = np.unravel_index(
            np.flatnonzero(np.abs(scores) < _BAND_LEVEL), scores.shape
        )
        values = np.array([channel[band] for channel in self.channels], np.float32)
        log_ratio = model.compute_log_ratio(
            values / (self.deviations * self.kernel_width)
        )
        scores[band] += separation * np.tanh(log_ratio / 2)
        return scores


@dataclass(frozen=True)
class _Density:
    """A kernel density with (feature, sample) `centers`, in kernel widths."""

    centers: np.ndarray
    weights: np.ndarray

    def evaluate_at(self, x: np.ndarray) -> np.ndarray:
        out = np.empty(x.shape[1], np.float32)
        sum_kernels(x, self.centers, self.weights, out)
        return out


@dataclass(frozen=True)
class _IntensityModel:
    foreground: _Density
    background: _Density

    def compute_log_ratio(self, x: np.ndarray) -> np.ndarray:
        inside, outside = (
            density.evaluate_at(x) + np.float32(1e-30)
            for density in (self.foreground, self.background)
        )
        return np.log(inside / outside).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


class _SeedCorrector:
    """Bends a term around the seeds that contradict it, as a kernel SVM's residual.

    A correcting stroke thus changes its neighbourhood, and not only its own cells.
    """

    def __init__(
        self, positions: np.ndarray, foreground: np.ndarray, background: np.ndarray
    ) -> None:
        self.positions = positions / np.float32(_CORRECTION_WIDTH)
        self.cells = np.concatenate([foreground, background])
        signs = np.repeat([1, -1], [len(foreground), len(background)])
        cubes = np.floor(positions[:, self.cells] / _SEED_GROUP_WIDTH).astype(int)
        keys, self.groups, self.counts = np.unique(
            np.vstack([cubes, signs]), axis=1, return_inverse=True, return_counts=True
        )
        self.signs = keys[-1]
        self.centers = np.array(
            [self._average_groups(p) for p in self.positions], np.float32
        )
        squared = np.square(self.centers[:, :, None] - self.centers[:, None]).sum(
            axis=0
        )
        self.gram = np.outer(self.signs, self.signs) * (1.0 + squared) ** -4

    def compute_correction(
        self, term: np.ndarray, margin: float, max_weight: float, gain: float
    ) -> np.ndarray:
        """Return a field that moves `term` towards `margin` at each seed."""
        deficits = margin - self.signs * self._average_groups(term)
        weights = np.zeros(len(deficits))
        solve_svm_dual(self.gram, deficits, max_weight, weights)
        support = np.flatnonzero(weights)
        signed_weights = (gain * weights * self.signs)[support].astype(np.float32)
        field = _Density(self.centers.take(support, axis=1), signed_weights)
        return field.evaluate_at(self.positions)

    def _average_groups(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, values[self.cells]) / self.counts


def _estimate_deviations(channels: list[np.ndarray], seeds: Seeds) -> np.ndarray:
    """Return each channel's (channel, 1) standard deviation over balanced seeds."""
    values = np.array([channel[*seeds.voxels.T] for channel in channels], float)
    inside, outside = values[:, seeds.is_foreground], values[:, ~seeds.is_foreground]
    within = (inside.var(axis=1) + outside.var(axis=1)) / 2
    between = (inside.mean(axis=1) - outside.mean(axis=1)) ** 2 / 4
    deviations = np.sqrt(within + between)
    return np.where(deviations > 0, deviations, 1)[:, None].astype(np.float32)


def _subsample_evenly(cells: np.ndarray, size: int) -> np.ndarray:
    return cells[np.linspace(0, len(cells) - 1, min(size, len(cells))).astype(int)]
