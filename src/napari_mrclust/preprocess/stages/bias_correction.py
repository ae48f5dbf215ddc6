"""Estimate each channel's bias field jointly with a mixture of tissue classes."""

from collections.abc import Callable

import numpy as np

from ...algorithms.degrees import softmax
from ...algorithms.distances import compute_squared_distances
from ...algorithms.initialization import initialize_kmeans_plusplus
from ...algorithms.points import Points
from ...core.progress import report_progress
from ...core.regions import Region
from ...core.volume import Volume
from ..bias import (
    DEGREE,
    Bias,
    Linearization,
    combine_rows,
    evaluate_box_basis,
    fit_log_fields,
    list_terms,
)
from ..masks import Mask
from ..pipeline import BIAS, PipelineState, Stage
from ..sample import Sample, get_block_shape, get_sample_bounds, sample_mask
from ..scaling import Scaling
from ..scan import Scan

_BLOCK_SAMPLE_SIZE = 8000
"""Approximate number of homogeneous blocks that the fields are fitted to."""
_MIN_BLOCKS = 60
"""With fewer homogeneous blocks, the fields are 1."""
_HOMOGENEOUS_FRACTION = 0.25
"""Fraction of blocks, by lowest variance, taken as pure tissue; doubled with priors."""
_MIN_CLASSES, _MAX_CLASSES = 10, 16
"""Bounds on the class count. Extra classes absorb lesions, fat and partial volumes."""
_MIN_CLASS_WIDTHS = np.geomspace(0.03, 0.008, 20)
"""Minimum standard deviation of a class in each iteration, in feature units."""
_FIELD_PENALTIES = np.geomspace(1e-2, 5e-5, len(_MIN_CLASS_WIDTHS))
"""Ridge penalty by iteration: an early flexible field can merge two tissues."""
_CENTER_PENALTY = 1e-2
"""Ridge penalty on the relative step of a class centre."""
_PRIOR_FLOOR, _PRIOR_PENALTY_FACTOR = 0.01, 0.2
"""The floor added to priors, and the factor on `_FIELD_PENALTIES` with priors."""
_TERMS = list_terms(DEGREE)
_MAX_LOG_FIELD = 1.5
"""Maximum magnitude of the logarithm of a field."""


class BiasCorrection(Stage, kind="bias correction"):
    """Sets the scan's bias fields, fitted with at least `n_classes` classes."""

    order = BIAS

    n_classes: int = 3

    def get_prior_function(
        self, scan: Scan
    ) -> Callable[[np.ndarray], np.ndarray] | None:
        """Return the `priors` of `estimate_bias` for `scan`, if any."""
        return None

    def run(self, state: PipelineState) -> None:
        scan, voxels, seed = state.scan, state.mask_sample, state.seed
        state.update_scan(
            bias=estimate_bias(
                scan.volume,
                scan.mask,
                voxels,
                scan.scaling,
                self.n_classes,
                seed,
                self.get_prior_function(scan),
            )
        )


def estimate_bias(
    volume: Volume,
    mask: Mask,
    voxels: Sample,
    scaling: Scaling,
    n_classes: int,
    seed: int,
    priors: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Bias:
    """Estimate the fields under which pure tissues form the tightest classes.

    It fits a separate mixture of at least `_MIN_CLASSES` classes, so the fields are
    equally good for every clustering method.

    `priors` maps (3, n) voxel indices to (class, n) probabilities. If given, it defines
    the classes, which prevents a field from merging two tissues.
    """
    indices = voxels.take_every(
        len(voxels) // _BLOCK_SAMPLE_SIZE + 1
    ).get_voxel_indices()
    box = np.array([indices.min(axis=1), indices.max(axis=1)], float).T
    fraction, region = (
        (2 * _HOMOGENEOUS_FRACTION, get_sample_bounds(voxels))
        if priors
        else (_HOMOGENEOUS_FRACTION, None)
    )
    means, block_centers = _sample_homogeneous_blocks(
        volume, mask, scaling, seed, fraction, region
    )
    feature_coefficients = np.zeros((len(scaling.used), len(_TERMS)))
    limits = np.zeros((len(feature_coefficients), 2))
    if means.shape[1] >= _MIN_BLOCKS:
        block_priors = None if priors is None else priors(block_centers)
        if block_priors is None:
            class_count = min(max(n_classes, _MIN_CLASSES), _MAX_CLASSES)
            rng = np.random.default_rng(seed)
            initial_centers = initialize_kmeans_plusplus(
                Points.from_array(means), class_count, 1, rng
            )[0]
        else:
            class_weights = block_priors.astype(float) ** 4 + 1e-12
            initial_centers = (
                np.einsum("kn,fn->kf", class_weights, means)
                / class_weights.sum(axis=1)[:, None]
            )
        feature_coefficients[:, 1:] = _fit_mixture_fields(
            means,
            evaluate_box_basis(block_centers, box)[1:],
            initial_centers,
            block_priors,
        )
        log_fields = combine_rows(
            feature_coefficients, evaluate_box_basis(indices, box)
        )
        mean_logs = log_fields.mean(axis=1)
        feature_coefficients[:, 0] -= mean_logs
        limits = np.quantile(log_fields - mean_logs[:, None], (0, 1), axis=1).T
    coefficients = np.zeros((len(volume.channels), *(DEGREE + 1,) * 3))
    coefficients[:, *_TERMS.T] = feature_coefficients[list(scaling.feature_of)]
    return Bias(
        box=box,
        limits=limits.clip(-_MAX_LOG_FIELD, _MAX_LOG_FIELD)[list(scaling.feature_of)],
        offset=scaling.offset,
        coefficients=coefficients,
    )


def _sample_homogeneous_blocks(
    volume: Volume,
    mask: Mask,
    scaling: Scaling,
    seed: int,
    fraction: float,
    region: Region | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return mean features and centres of the `fraction` of flattest blocks."""
    block_shape = get_block_shape(volume, 2)
    blocks = sample_mask(volume, mask, seed, block=block_shape, region=region)
    blocks = blocks.select_objects(np.logical_and.reduce(blocks.inside))
    blocks = blocks.take_every(
        max(round(len(blocks) * fraction / _BLOCK_SAMPLE_SIZE), 1)
    )
    x = scaling.to_features(blocks.channels)
    means, centers = (
        x.mean(axis=1),
        blocks.get_voxel_indices() + (np.c_[list(block_shape)] - 1) / 2,
    )
    usable = np.flatnonzero((np.abs(means).max(axis=0) < 2) & (means.max(axis=0) > 0.1))
    if len(usable) > 0:
        variance = x.var(axis=1)[:, usable]
        roughness = (
            variance / (np.median(variance, axis=1, keepdims=True) + 1e-8)
        ).sum(0)
        usable = usable[roughness <= np.quantile(roughness, fraction)]
    return means.take(usable, axis=1), centers[:, usable]


def _fit_mixture_fields(
    observed: np.ndarray,
    basis: np.ndarray,
    centers: np.ndarray,
    priors: np.ndarray | None,
) -> np.ndarray:
    """Return field coefficients for (feature, n) `observed` values, by mixture EM.

    `centers` initializes the classes. Without (class, n) `priors`, the mixing
    proportions are estimated too.
    """
    (feature_count, block_count), class_count = observed.shape, len(centers)
    # Wide initial classes let the priors decide the first assignment.
    variances = np.zeros_like(centers) + (0 if priors is None else 0.2**2)
    class_sizes = np.ones(class_count)
    log_priors = None if priors is None else np.log(priors + np.float32(_PRIOR_FLOOR))

    def linearize_model(log_fields: np.ndarray, iteration: int) -> Linearization:
        nonlocal centers, variances, class_sizes
        report_progress("Estimating bias", iteration, len(_MIN_CLASS_WIDTHS))
        x = observed * np.exp(-log_fields.clip(-_MAX_LOG_FIELD, _MAX_LOG_FIELD))
        precision = 1 / (variances + _MIN_CLASS_WIDTHS[iteration] ** 2)
        whiten = np.sqrt(precision)[:, None] * np.eye(feature_count)
        squared = compute_squared_distances(x, centers, whiten)
        log_weights = np.log(class_sizes)[:, None] if log_priors is None else log_priors
        log_weights = log_weights + np.log(precision).sum(axis=1, keepdims=True) / 2
        responsibilities = softmax(squared / 2 - log_weights.astype(np.float32))
        class_sizes = responsibilities.sum(axis=1) + 1e-6
        centers = np.einsum("kn,fn->kf", responsibilities, x) / class_sizes[:, None]
        squares = np.einsum("kn,fn->kf", responsibilities, x * x) / class_sizes[:, None]
        variances = np.maximum(squares - centers**2, 0)
        # Student's t weights discount outliers.
        discounted = responsibilities * ((feature_count + 4) / (4 + squared))
        weights = combine_rows((centers**2 * precision).T, discounted)
        residuals = combine_rows((centers * precision).T, discounted) * x - weights
        # Centres move in the same step as the field: alternating updates would take
        # many iterations to merge a tissue that the field has split in two.
        return Linearization(weights, residuals, responsibilities, centers)

    roughness = _TERMS[1:].sum(axis=1) ** 3
    center_penalty = np.full(class_count, _CENTER_PENALTY)
    penalties = [
        np.append((stiffness + 0.1 / block_count) * roughness, center_penalty)
        for stiffness in _FIELD_PENALTIES
        * (1 if priors is None else _PRIOR_PENALTY_FACTOR)
    ]
    basis = basis - basis.mean(axis=1, keepdims=True)  # preserves the overall scale
    initial_coefficients = np.zeros((feature_count, len(basis)))
    return fit_log_fields(linearize_model, basis, initial_coefficients, penalties)
