"""Register the atlas to a scan: a multi-start affine search, then a nonlinear warp."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np
from numpy.polynomial import polynomial

from ..core.errors import InputError
from ..core.progress import report_progress
from ..core.raster import Source
from ..core.volume import Volume, quote_names
from ..engine.tiles import downsample_nearest
from ..model.tissue_rule import GREY, WHITE
from ..preprocess.bias import (
    Linearization,
    combine_rows,
    evaluate_basis,
    fit_log_fields,
)
from ..preprocess.pipeline import PRIORS, PipelineState, Stage
from ..preprocess.scan import Scan
from ..preprocess.stages.bias_correction import BiasCorrection
from ..spatial.registration import Likelihood, fit_affine, fit_warp, transform_points
from . import atlas
from .atlas_fit import WARP_GRID, AtlasFit, NoAtlas, encode_warp
from .downsampling import (
    PROGRESS_LABEL,
    DownsampledVolume,
    normalize_intensities,
    quantize_intensities,
)

_SEARCH_SAMPLE_SIZE = 80_000
"""Number of voxels sampled for the affine search."""
_MIN_VOXELS, _MIN_SLICES = 500, 4
"""Registration needs at least so many voxels, and slices along each axis."""
_BACKGROUND_THRESHOLD = 0.2
"""Normalized intensity below which a voxel is background."""
_BRAIN_MARGIN_MM = 20.0
"""Voxels within this distance of the brain take part in the registration."""
_MIN_BRAIN_PRIOR = 0.004
"""The blurred atlas has this brain probability about 13 mm outside the brain."""
_WARP_SCHEDULE = (("medium", 25_000, 2), ("fine", 70_000, 2))
"""For each step: the atlas level, the voxel count, and the iteration count."""
_WARP_STIFFNESS = 1.3
_QUADRATIC_TERMS = np.r_[np.eye(3), 2 * np.eye(3), 1 - np.eye(3)[::-1]].astype(int)
"""The (term, axis) degrees of the bias field that is removed before registration."""
_MIN_AXIS_COSINE = 0.5
"""Minimum cosine between a header axis and the head's, for sides to be known."""
_MIN_EVIDENCE, _SUFFICIENT_EVIDENCE = 0.045, 0.075
"""`Pose.evidence` in nats: the minimum for a head, and enough to stop searching."""
_ADULT_SCALE = 1.08
"""The atlas is this many times as long as the average adult's head."""
_INFANT_SCALE = 1.5
_VERTEX_Z_MM = 88.0
"""The MNI z of the top of the atlas's head, midway between scalp and brain."""
_CRANIUM_HEIGHT_MM = 110.0
"""Distance below the top of a head that includes no face or neck."""
_SEARCH_SCHEDULE = (("coarse", 35, 3000, 3), ("medium", 15, 6000, 2))
_FINAL_SCHEDULE = (("medium", 12, 12_000, 2),)
"""For each step: the atlas level, margin in mm, voxel count and iteration count."""
_BASELINE_SHIFTS_MM = 7.0 * np.array(
    [[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]], np.float32
)
"""Displacements of 12 mm that give the baseline of `Pose.match`."""


@dataclass(frozen=True, eq=False)
class HeadRegistration:
    """An atlas fit, with intermediate results for the voxels near the brain.

    Attributes
    ----------
    flat_indices, coordinates
        Their indices in `downsampled`, and their (3, n) MNI coordinates.
    likelihood_ratios
        (class, n): the likelihood of each one's values in a class, relative to overall.
    """

    fit: AtlasFit
    downsampled: DownsampledVolume
    flat_indices: np.ndarray
    coordinates: np.ndarray
    likelihood_ratios: np.ndarray


class AtlasFitting(Stage, kind="atlas fitting"):
    """Adds an `AtlasFit`, unless brain extraction has already done so."""

    order = PRIORS

    required: bool = False

    def run(self, state: PipelineState) -> None:
        if not (
            state.scan.find_estimate(AtlasFit) or state.scan.find_estimate(NoAtlas)
        ):
            registration = register_atlas(state.scan.volume)
            state.add_estimate(NoAtlas() if registration is None else registration.fit)
        if self.required and state.scan.find_estimate(NoAtlas):
            raise make_no_brain_error(state.scan.volume, "leave the atlas to 'auto'")


def register_atlas(volume: Volume) -> HeadRegistration | None:
    """Register the atlas to `volume`; return None if it shows no human head."""
    downsampled = DownsampledVolume.from_volume(volume)
    pose = _estimate_pose(downsampled.drop_partial_channels())
    if pose is None or pose.evidence < _MIN_EVIDENCE:
        return None
    affine = pose.affine @ np.diag([*volume.spacing, 1])
    flat_indices, coordinates = _select_brain_voxels(downsampled, affine)
    coverage = _measure_channel_coverage(downsampled, flat_indices, coordinates, affine)
    covered = downsampled.covered.take(flat_indices)
    flat_indices, coordinates = (
        flat_indices[covered],
        coordinates.compress(covered, axis=1),
    )
    displacements, ratios = _estimate_warp(downsampled, flat_indices, coordinates)

    axes = pose.affine[:, :3] / np.linalg.norm(pose.affine[:, :3], axis=0)
    fit = AtlasFit(
        affine=affine,
        warp=encode_warp(displacements),
        match=pose.match,
        coverage=coverage[0],
        channel_coverage=coverage[1:],
        sided=bool(
            volume.grid.is_anatomical
            and not volume.grid.assumed_position
            and axes.diagonal().min() > _MIN_AXIS_COSINE
        ),
    )
    return HeadRegistration(
        fit,
        downsampled,
        flat_indices,
        WARP_GRID.displace_points(displacements, coordinates),
        ratios,
    )


def refit_warp(fit: AtlasFit, volume: Volume, lesions: Source) -> AtlasFit:
    """Return `fit` with its warp estimated again, outside the mask `lesions`."""
    downsampled = DownsampledVolume.from_volume(volume)
    flat_indices, coordinates = _select_brain_voxels(downsampled, fit.affine)
    usable = (
        downsampled.covered
        & ~downsample_nearest(lesions, downsampled.steps, PROGRESS_LABEL)
    ).take(flat_indices)
    if np.count_nonzero(usable) < _MIN_VOXELS:
        return fit
    displacements, _ = _estimate_warp(
        downsampled, flat_indices[usable], coordinates.compress(usable, axis=1)
    )
    return replace(fit, warp=encode_warp(displacements))


def make_no_brain_error(volume: Volume, remedy: str) -> InputError:
    """Return the error for a failed registration, with its likeliest cause."""
    extent_mm = np.multiply(volume.shape, volume.spacing)
    if extent_mm.max() > 600 or extent_mm.max() < 90:
        cause = (
            f"it is {extent_mm.max():.0f} mm long, so it is "
            f"{'a whole body' if extent_mm.max() > 600 else 'an animal'} or its "
            "voxel size is wrong"
        )
    elif min(volume.shape) < _MIN_SLICES or extent_mm.min() < 15:
        cause = "it is one slice, or too thin a slab"
    else:
        cause = (
            "it may show another part of the body, an animal or too little of the "
            "brain, or its voxel size may be wrong"
        )
    return InputError(
        f"No human brain was found in {quote_names(volume.names)} "
        f"({volume.grid}): {cause}. "
        f"If the scan is as you meant it, {remedy}."
    )


def _estimate_warp(
    downsampled: DownsampledVolume, flat_indices: np.ndarray, coordinates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the warp's displacements, and the voxels' (class, n) likelihood ratios."""
    bins = quantize_intensities(
        normalize_intensities(
            _remove_quadratic_bias(downsampled.get_values(flat_indices), coordinates)
        )
    )
    displacements, ratios = np.zeros((3, *WARP_GRID.shape), np.float32), None
    random_values = np.random.default_rng(0).random(len(flat_indices), np.float32)
    for step, (level, count, iterations) in enumerate(_WARP_SCHEDULE):
        report_progress(PROGRESS_LABEL, step, len(_WARP_SCHEDULE) + 1)
        indices = np.flatnonzero(random_values < count / len(flat_indices))
        sampled_coordinates = coordinates.take(indices, axis=1)
        likelihood = Likelihood(atlas.load_class_priors(level), bins[indices], ratios)
        likelihood.update_histograms(
            WARP_GRID.displace_points(displacements, sampled_coordinates)
        )
        displacements = fit_warp(
            likelihood,
            sampled_coordinates,
            WARP_GRID,
            displacements,
            _WARP_STIFFNESS,
            iterations,
            8,
        )
        ratios = likelihood.ratios
    assert ratios is not None
    return displacements, ratios.T.astype(np.float32).take(bins, axis=1)


def _estimate_pose(downsampled: DownsampledVolume) -> Pose | None:
    """Return the best affine pose, or None if there is too little evidence."""
    flat_indices = downsampled.sample_indices(_SEARCH_SAMPLE_SIZE)
    voxel_ml = (
        downsampled.covered.size
        * float(downsampled.spacing.prod())
        / 1000
        / len(flat_indices)
    )
    flat_indices = flat_indices[downsampled.covered.take(flat_indices)]
    if len(flat_indices) < _MIN_VOXELS or min(downsampled.volume.shape) < _MIN_SLICES:
        return None
    spacing = np.array(downsampled.volume.spacing, np.float32)[:, None]
    coordinates, x = (
        downsampled.to_scan_indices(flat_indices) * spacing,
        normalize_intensities(downsampled.get_values(flat_indices)),
    )
    foreground_coordinates = np.flatnonzero(x.mean(axis=0) > _BACKGROUND_THRESHOLD)
    if len(foreground_coordinates) < _MIN_VOXELS:
        return None
    head_coordinates = coordinates.take(
        _subsample_indices(foreground_coordinates, 8000), axis=1
    )
    pose = _search_poses(
        _QuantizedSample(coordinates, quantize_intensities(x), voxel_ml),
        head_coordinates,
    )
    if pose.evidence < _MIN_EVIDENCE / 3:
        return None
    # A strong bias field hides a match, and can be measured only once there is one.
    near_indices = _select_near_brain(coordinates, pose.affine, _BRAIN_MARGIN_MM)
    coordinates = coordinates.take(near_indices, axis=1)
    corrected = _remove_quadratic_bias(
        downsampled.get_values(flat_indices[near_indices]),
        transform_points(pose.affine, coordinates),
    )
    return _finalize_pose(
        _QuantizedSample(
            coordinates,
            quantize_intensities(normalize_intensities(corrected)),
            voxel_ml,
        ),
        pose,
    )


def _select_brain_voxels(
    downsampled: DownsampledVolume, affine: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices and MNI coordinates of voxels near the brain."""
    steps = np.array(downsampled.steps)
    to_atlas = np.c_[affine[:, :3] * steps, affine @ [*(steps // 2), 1]]
    cells = np.ix_(*(np.arange(n, dtype=np.float32) for n in downsampled.shape))
    flat_indices = _select_near_brain(cells, to_atlas, _BRAIN_MARGIN_MM)
    coordinates = transform_points(affine, downsampled.to_scan_indices(flat_indices))
    is_near = (
        atlas.load_class_priors("coarse")
        .interpolate_at(coordinates)[atlas.INTRACRANIAL]
        .sum(axis=0)
        > _MIN_BRAIN_PRIOR
    )
    return flat_indices[is_near], coordinates.compress(is_near, axis=1)


def _measure_channel_coverage(
    downsampled: DownsampledVolume,
    flat_indices: np.ndarray,
    coordinates: np.ndarray,
    affine: np.ndarray,
) -> tuple[float, ...]:
    """Return the fraction of tissue covered by all channels, then by each."""
    indices = _subsample_indices(np.arange(len(flat_indices)), 40_000)
    tissue = (
        atlas.load_class_priors("medium")
        .interpolate_at(coordinates.take(indices, axis=1))[atlas.TISSUE]
        .sum(0)
    )
    voxel_ml = np.prod(downsampled.steps) * abs(np.linalg.det(affine[:, :3])) / 1000
    tissue *= voxel_ml * len(flat_indices) / len(indices) / atlas.get_tissue_ml()
    is_finite = np.isfinite(downsampled.get_values(flat_indices[indices]))
    fractions = (np.array([is_finite.all(axis=0), *is_finite]) * tissue).sum(
        axis=1, dtype=float
    )
    return tuple(fractions.round(2).clip(0, 1).tolist())


def _remove_quadratic_bias(values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Divide a quadratic bias field out of (channel, n) `values` at MNI `coordinates`.

    The field would blur the class histograms. It is fitted robustly where the atlas
    gives grey or white matter a high probability.
    """
    normalized = (coordinates - atlas.BRAIN_CENTER[:, None]) / atlas.BRAIN_RADII[
        :, None
    ]
    basis = evaluate_basis(
        normalized.clip(-1.1, 1.1), _QUADRATIC_TERMS, polynomial.polyvander
    )
    indices = _subsample_indices(np.arange(basis.shape[1]), 30_000)
    priors = atlas.load_class_priors("medium").interpolate_at(
        coordinates.take(indices, axis=1)
    )
    is_pure = np.array([priors[GREY] > 0.7, priors[WHITE] > 0.8])
    indices, is_pure = indices[is_pure.any(axis=0)], is_pure[:, is_pure.any(axis=0)]
    if len(indices) < _MIN_VOXELS // 5:
        return values
    # The last two rows give each tissue its own, unpenalized log intensity.
    design = np.concatenate([basis.take(indices, axis=1), is_pure]).astype(float)
    penalties = [np.array([3e-3] * len(basis) + [1e-9] * len(is_pure))] * 5
    corrected, log_values = np.empty_like(values), np.empty((len(values), len(indices)))
    for row, log_row, channel in zip(corrected, log_values, values, strict=True):
        row[:] = channel - min(np.quantile(channel[::20], 0.02), 0)
        floor = max(1e-3 * float(np.abs(row[indices]).mean()), 1e-30)
        log_row[:] = np.log(np.maximum(row[indices], floor))

    def linearize_model(log_fields: np.ndarray, iteration: int) -> Linearization:
        residuals, weights = log_values - log_fields, np.ones_like(log_values)
        if iteration:  # Cauchy weights discount outliers
            scale = 1.5 * np.median(np.abs(residuals), axis=1, keepdims=True) + 1e-6
            weights /= 1 + (residuals / scale) ** 2
        return Linearization(weights, weights * residuals)

    initial_coefficients = np.zeros((len(values), len(design)))
    coefficients = fit_log_fields(
        linearize_model, design, initial_coefficients, penalties
    )
    corrected *= np.exp(-combine_rows(coefficients[:, : len(basis)], basis).clip(-2, 2))
    return corrected


@dataclass(frozen=True, eq=False)
class _QuantizedSample:
    """A uniform sample of a scan, with quantized intensities.

    Attributes
    ----------
    coordinates
        (3, n), in mm from the first voxel along the scan's axes.
    bins
        Each voxel's histogram bin.
    voxel_ml
        The volume that each voxel represents.
    """

    coordinates: np.ndarray
    bins: np.ndarray
    voxel_ml: float


@dataclass(frozen=True, eq=False)
class Pose:
    """A candidate affine registration, with its scores.

    Attributes
    ----------
    affine
        (3, 4), from the scan's mm to the atlas's.
    match
        The information that the atlas gives about intracranial intensities, in nats,
        minus that when displaced by 12 mm. An outline or smooth gradient adds nothing.
    coverage
        The fraction of the atlas's brain that lies in the scan.
    """

    affine: np.ndarray
    match: float
    coverage: float

    @property
    def evidence(self) -> float:
        """`match` discounted by `coverage`, since a small part can match by chance."""
        return self.match * self.coverage**0.5


def _search_poses(voxels: _QuantizedSample, foreground_coordinates: np.ndarray) -> Pose:
    """Return the best pose of many starts, stopping early if one is sufficient."""
    best = Pose(np.eye(3, 4), 0.0, 0.0)
    for batch_index, starts in enumerate(_iter_initial_affines(foreground_coordinates)):
        report_progress(PROGRESS_LABEL, batch_index, 3)
        for start in starts:
            candidate = _refine_pose(voxels, start, _SEARCH_SCHEDULE)
            best = max(best, candidate, key=lambda pose: pose.evidence)
        if best.evidence > _SUFFICIENT_EVIDENCE and (
            batch_index or best.coverage > 0.9
        ):
            break
    return best


def _finalize_pose(voxels: _QuantizedSample, pose: Pose) -> Pose:
    """Refine `pose` on a larger sample of `voxels`."""
    return _refine_pose(voxels, pose.affine, _FINAL_SCHEDULE)


def _select_near_brain(
    coordinates: Iterable[np.ndarray], affine: np.ndarray, margin_mm: float
) -> np.ndarray:
    """Return flat indices of `coordinates` within about `margin_mm` of the brain."""
    centred = affine - np.c_[np.zeros((3, 3)), atlas.BRAIN_CENTER]
    to_ball = (centred / (atlas.BRAIN_RADII + margin_mm)[:, None]).astype(np.float32)
    z, y, x = coordinates
    squares = sum((a * z + b * y + d + c * x) ** 2 for a, b, c, d in to_ball)
    return np.flatnonzero(squares < 1)


def _subsample_indices(indices: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced elements of `indices`."""
    return indices[
        np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)
    ]


def _iter_initial_affines(
    foreground_coordinates: np.ndarray,
) -> Iterator[list[np.ndarray]]:
    """Yield batches of initial (3, 4) affines, the likeliest first."""

    def make_affine(
        rotation: np.ndarray,
        scale: float = _ADULT_SCALE,
        shift: tuple[int, int, int] = (0, 0, 0),
    ) -> np.ndarray:
        rotated = transform_points(
            np.c_[scale * rotation, np.zeros(3)], foreground_coordinates
        )
        top = np.quantile(rotated[0], 0.998)
        ends = np.quantile(
            rotated[1:, rotated[0] > top - _CRANIUM_HEIGHT_MM], (0.05, 0.95), axis=1
        )
        return np.c_[
            scale * rotation,
            np.add([_VERTEX_Z_MM, *atlas.BRAIN_CENTER[1:]], shift)
            - [top, *ends.mean(axis=0)],
        ]

    upright = np.eye(3)
    yield [make_affine(upright)]
    # A pitched head, an infant's, a partial one, or one below the top of a scan whose
    # background is bright, as in MP2RAGE.
    shifts = [(z, 0, 0) for z in (-35, -70, -105, 30, 60)]
    shifts += [(0, 45, 0), (0, -45, 0), (0, 0, 35), (0, 0, -35)]
    yield [
        *(make_affine(_make_pitch_rotation(degrees)) for degrees in (-25, 25)),
        make_affine(upright, _INFANT_SCALE),
        *(make_affine(upright, shift=shift) for shift in shifts),
    ]
    # Permuted axes. The atlas is symmetric, so rotations without reflection suffice.
    rotations = (
        np.eye(3)[list(order)] * np.c_[list(signs)]
        for order in permutations(range(3))
        for signs in product((1, -1), repeat=3)
    )
    yield [
        make_affine(rotation) for rotation in rotations if np.linalg.det(rotation) > 0
    ][1:]


def _make_pitch_rotation(degrees: float) -> np.ndarray:
    c, s = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[c, s, 0], [-s, c, 0], [0, 0, 1]])


def _refine_pose(
    voxels: _QuantizedSample,
    affine: np.ndarray,
    schedule: Iterable[tuple[str, int, int, int]],
) -> Pose:
    for level, margin_mm, count, iterations in schedule:
        indices = _subsample_indices(
            _select_near_brain(voxels.coordinates, affine, margin_mm), count
        )
        if len(indices) < 200:
            return Pose(affine, 0.0, 0.0)
        coordinates = voxels.coordinates.take(indices, axis=1)
        likelihood = Likelihood(atlas.load_class_priors(level), voxels.bins[indices])
        likelihood.update_histograms(transform_points(affine, coordinates))
        affine, _ = fit_affine(
            likelihood, coordinates, affine, _compute_shape_prior, iterations, 8
        )
    return _score_pose(voxels, affine)


def _score_pose(voxels: _QuantizedSample, affine: np.ndarray) -> Pose:
    """Return the pose of `affine`, with its match and coverage on `voxels`."""
    maps, near_indices = (
        atlas.load_class_priors("medium"),
        _select_near_brain(voxels.coordinates, affine, 8),
    )
    indices = _subsample_indices(near_indices, 12_000)
    coordinates = transform_points(affine, voxels.coordinates.take(indices, axis=1))
    priors = maps.interpolate_at(coordinates)
    intracranial_indices = np.flatnonzero(priors[atlas.INTRACRANIAL].sum(axis=0) > 0.9)
    if len(intracranial_indices) < 200:
        return Pose(affine, 0.0, 0.0)

    def measure_information(shift: np.ndarray) -> float:
        sampled_coordinates = (
            coordinates.take(intracranial_indices, axis=1) + shift[:, None]
        )
        is_intracranial = (
            maps.interpolate_at(sampled_coordinates)[atlas.INTRACRANIAL].sum(axis=0)
            > 0.9
        )
        if is_intracranial.sum() < 100:
            return np.inf
        sampled_coordinates = sampled_coordinates.compress(is_intracranial, axis=1)
        likelihood = Likelihood(
            maps, voxels.bins[indices[intracranial_indices[is_intracranial]]]
        )
        likelihood.update_histograms(sampled_coordinates, 8)
        return likelihood(sampled_coordinates)[0]

    match = measure_information(np.zeros(3, np.float32)) - np.mean(
        [measure_information(s) for s in _BASELINE_SHIFTS_MM]
    )
    covered_ml = (
        priors[atlas.TISSUE].sum() * len(near_indices) / len(indices) * voxels.voxel_ml
    )
    covered_ml *= abs(np.linalg.det(affine[:, :3]))
    return Pose(
        affine, float(match), min(float(covered_ml) / atlas.get_tissue_ml(), 1.0)
    )


def _compute_shape_prior(matrix: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the log prior of `matrix`, weak on size, and its gradient."""
    u, lengths, vt = np.linalg.svd(matrix)
    logs = np.log(np.maximum(lengths, 1e-6))
    size, shape = logs.mean() - np.log(_ADULT_SCALE), logs - logs.mean()
    slopes = (0.3 * size / 3 + 2 * shape) / np.exp(logs)
    return -(0.3 * size**2 + 2 * shape @ shape) / 2, -(u * slopes) @ vt


class TissueBiasCorrection(BiasCorrection, kind="tissue bias correction"):
    """`BiasCorrection` that takes its classes from the atlas, where that fits."""

    def get_prior_function(
        self, scan: Scan
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        fit = scan.find_estimate(AtlasFit)
        return None if fit is None else fit.priors
