"""Fit the model of CSF, grey and white matter.

The tissues are initialized from the atlas, or else by naming clusters; their centres
and noise are then estimated from pure voxels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..algorithms.distances import argmin_over_classes, find_nearest_centers
from ..algorithms.fcm import FuzzyCMeans
from ..algorithms.gmm import GaussianMixture
from ..algorithms.method import Fit, Method
from ..algorithms.points import Points
from ..core.errors import InputError
from ..core.records import Deferred
from ..core.regions import Region
from ..model.assign import Context
from ..model.model import Model
from ..model.step import Class
from ..model.tissue_rule import CSF, GREY, WHITE, TissueRule
from ..preprocess.pipeline import PipelineState
from ..preprocess.sample import Sample, get_block_shape, get_sample_bounds, sample_mask
from ..preprocess.scan import Scan
from .atlas_fit import AtlasFit
from .contrasts import (
    CONTRAST_TITLES,
    ContrastCheck,
    DetectedContrasts,
    estimate_tissue_values,
    has_every_tissue,
)

TISSUE_NAMES = ("CSF", "Grey matter", "White matter")

_CLUSTER_COUNT = 10
"""Number of fuzzy clusters to name when there is no atlas."""
_MAX_HEALTHY_RATIOS = {"flair": 1.2, "t1ce": 1.4}
"""Upper limit of healthy tissue, as a multiple of the 70th percentile."""
_MIN_HEALTHY_RATIOS = {"t2": 0.55, "pd": 0.6}
"""Lower limit, as a multiple of the 30th; below is bone, blood or padding."""
_CSF_QUANTILE = 0.02
"""Even a young or swollen brain has this fraction of pure CSF."""
_GREY_QUANTILE, _WHITE_QUANTILE = 0.3, 0.8
"""Grey matter is about the first 60% of the tissue, and white matter the rest."""
_SAMPLE_SIZE = 30_000
_SMOOTHING_FACTOR = 3.5
"""The smoothing strength is this divided by the contrast-to-noise ratio."""
_PRIOR_WEIGHT = 0.4
"""Maximum weight of the atlas priors while the centres are estimated."""
_TYPICAL_PATCHINESS = 0.6
"""Fraction of white-matter variance that neighbours share in real scans."""
_ITERATIONS = 5
_MIN_NEIGHBORHOODS, _MAX_NEIGHBORHOODS = 200, 80_000
_NOISE_FLOOR = 2e-3
"""Minimum standard deviation of the noise, in feature units."""
_DISAGREEMENT_PENALTIES = (10.0, 4.0, 6.0)
"""By tissue: the divisor of a voxel's weight per neighbour of another class. It is low
for the thin cortex, which bulky lesions of its intensity must not outweigh.
"""
_CENTRAL_FRACTION = 0.8
"""Fraction of voxels, nearest the centre, that is used without the atlas."""


@dataclass(frozen=True)
class _InitialTissues:
    """The initial estimate of the three tissues.

    Attributes
    ----------
    limits
        (2, feature): the minimum and maximum of healthy tissue.
    centers
        (tissue, feature).
    deviations
        The standard deviation of each feature within a tissue.
    method, trace
        The clustering method, and a description of how tissues were named.
    """

    limits: np.ndarray
    centers: np.ndarray
    deviations: np.ndarray
    method: Method
    trace: tuple[str, ...]

    def is_healthy(self, x: np.ndarray) -> np.ndarray:
        """Return which voxels of (feature, voxel) `x` are within `limits`."""
        return _is_within_limits(x, self.limits)


def _initialize_from_atlas(
    x: np.ndarray, priors: np.ndarray, contrasts: Sequence[str]
) -> _InitialTissues:
    """Estimate each tissue from the voxels of `x` where its prior is high."""
    limits = _estimate_healthy_limits(x, contrasts)
    is_healthy = _is_within_limits(x, limits)
    is_healthy |= is_healthy.mean() < 0.5
    healthy, priors = (
        x.compress(is_healthy, axis=1),
        priors.compress(is_healthy, axis=1),
    )
    tissue_centers = estimate_tissue_values(healthy, priors)
    deviations = (
        1.48
        * estimate_tissue_values(
            np.abs(healthy - tissue_centers[WHITE, :, None]), priors
        )[WHITE]
    )
    trace = _describe_outliers(x, limits, contrasts)
    trace.append("The atlas showed where each tissue is, and so what it looks like.")
    return _InitialTissues(
        limits,
        tissue_centers,
        deviations + 2e-3,
        GaussianMixture(n_clusters=3),
        tuple(trace),
    )


def _initialize_from_clusters(
    points: Points, contrasts: Sequence[str], seed: int
) -> _InitialTissues:
    """Cluster `points`, and name the clusters by each feature's contrast."""
    points.check_distinct_count(3)
    limits = _estimate_healthy_limits(points.x, contrasts)
    medians = np.median(points.x, axis=1).clip(min=1e-3)
    is_healthy = _is_within_limits(points.x, limits)
    healthy = points.take(np.flatnonzero(is_healthy))
    healthy.check_distinct_count(3)
    count = min(_CLUSTER_COUNT, np.unique(healthy.summary.x, axis=1).shape[1])
    method = FuzzyCMeans(n_clusters=count, n_init=2, tol=1e-3)
    centers = method.fit(healthy, np.random.default_rng(seed)).rule.centers
    measure_name, measure = _choose_ranking_measure(contrasts)
    voxel_values = measure(healthy.x / medians[:, None])
    csf, median = np.quantile(voxel_values, (_CSF_QUANTILE, 0.5))
    grey, white = np.quantile(
        voxel_values[voxel_values >= (csf + median) / 2],
        (_GREY_QUANTILE, _WHITE_QUANTILE),
    )
    if not csf < grey < white:
        raise InputError(
            f"The {measure_name} of this scan does not show three tissues."
        )
    # FLAIR is the one contrast in which grey matter does not lie between the others.
    order = [CSF, WHITE, GREY] if measure_name == "FLAIR" else [CSF, GREY, WHITE]
    centers = centers[np.argsort(measure((centers / medians).T))]
    center_values = measure((centers / medians).T)
    ranks = np.digitize(center_values, [(csf + grey) / 2, (grey + white) / 2])
    ranks[[0, 1 + np.abs(center_values[1:-1] - grey).argmin(), -1]] = range(3)
    index = find_nearest_centers(healthy.x, centers)[0]
    fractions = np.bincount(index, minlength=count) / len(points)
    tissue_centers = np.array(
        [
            np.average(centers[ranks == r], 0, fractions[ranks == r] + 1e-9)
            for r in range(3)
        ]
    )
    deviations = (
        1.48 * np.median(np.abs(healthy.x - tissue_centers[ranks[index]].T), axis=1)
        + 2e-3
    )
    trace = _describe_outliers(points.x, limits, contrasts)
    trace.append(f"Fuzzy c-means found {count} clusters, numbered by {measure_name}.")
    ends = (
        ("highest", "lowest") if measure_name in ("T2", "PD") else ("lowest", "highest")
    )
    for r, word in enumerate((ends[0], "in between", ends[1])):
        if len(cluster_indices := np.flatnonzero(ranks == r)):
            numbers = ", ".join(map(str, cluster_indices + 1))
            trace.append(
                f"Cluster{'s' * (len(cluster_indices) > 1)} {numbers} "
                f"({fractions[cluster_indices].sum():.0%}): {TISSUE_NAMES[order[r]]}, "
                f"{word} in {measure_name}."
            )
    return _InitialTissues(
        limits, tissue_centers[np.argsort(order)], deviations, method, tuple(trace)
    )


def _estimate_healthy_limits(x: np.ndarray, contrasts: Sequence[str]) -> np.ndarray:
    return np.quantile(x, (0.3, 0.7), axis=1).clip(min=1e-3) * [
        [_MIN_HEALTHY_RATIOS.get(c, -np.inf) for c in contrasts],
        [_MAX_HEALTHY_RATIOS.get(c, np.inf) for c in contrasts],
    ]


def _describe_outliers(
    x: np.ndarray, limits: np.ndarray, contrasts: Sequence[str]
) -> list[str]:
    low, high = limits[:, :, None]
    dark, bright = (x < low).mean(axis=1), (x > high).mean(axis=1)
    return [
        f"{fraction:.1%} is too {word} in {CONTRAST_TITLES[contrast]} for healthy "
        "tissue, and has no say in the fit."
        for word, fractions in (("dark", dark), ("bright", bright))
        for contrast, fraction in zip(contrasts, fractions, strict=True)
        if fraction >= 0.001
    ]


def _is_within_limits(x: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return ((x >= limits[0][:, None]) & (x <= limits[1][:, None])).all(axis=0)


def _choose_ranking_measure(
    contrasts: Sequence[str],
) -> tuple[str, Callable[[np.ndarray], np.ndarray]]:
    """Return the best measure that rises from CSF to tissue, with its name."""
    t1_index, t2_index = (
        next((contrasts.index(c) for c in choice if c in contrasts), None)
        for choice in (("t1", "t1ce"), ("t2", "pd"))
    )
    if t1_index is not None and t2_index is not None:
        name = "/".join(CONTRAST_TITLES[contrasts[c]] for c in (t1_index, t2_index))
        return name, lambda x: np.arctan2(x[t1_index], x[t2_index])
    if t2_index is not None:
        return CONTRAST_TITLES[contrasts[t2_index]], lambda x: -x[t2_index]
    return CONTRAST_TITLES[contrasts[t1_index or 0]], lambda x: x[t1_index or 0]


@dataclass(frozen=True)
class _Neighborhoods:
    """Sampled voxels with their face neighbours.

    Attributes
    ----------
    x
        (feature, voxel, neighbourhood), with the central voxel first.
    inside
        (voxel, neighbourhood): which voxels are in the mask.
    center_indices
        The (3, neighbourhood) indices of the central voxels.
    """

    x: np.ndarray
    inside: np.ndarray
    center_indices: np.ndarray


def fit_tissue_model(
    state: PipelineState, atlas: bool
) -> tuple[Model, tuple[str, ...]]:
    """Return the three-tissue model of a scan, and a trace of its fit."""
    scan, detected = state.scan, state.scan.find_estimate(DetectedContrasts)
    assert detected is not None
    contrasts = [detected.contrasts[c] for c in scan.scaling.used]
    voxels = state.mask_sample.take_every(len(state.mask_sample) // _SAMPLE_SIZE + 1)
    points, atlas_fit = (
        scan.to_points(_select_central_voxels(voxels)),
        scan.find_estimate(AtlasFit) if atlas else None,
    )
    priors = None if atlas_fit is None else atlas_fit.priors(voxels.get_voxel_indices())
    if priors is not None and has_every_tissue(priors):
        x = scan.scaling.to_features(scan.correct_bias(voxels))[:, 0]
        initial = _initialize_from_atlas(x, priors, contrasts)
    else:
        initial, atlas_fit = (
            _initialize_from_clusters(points, contrasts, state.seed),
            None,
        )
    rule = _fit_rule(state, contrasts, initial, points, atlas_fit)
    smoothing = round(min(_SMOOTHING_FACTOR / rule.separation, 1.5), 2)
    fractions = np.bincount(rule.assign(points.x), minlength=len(TISSUE_NAMES)) / len(
        points
    )
    model = Model.from_pipeline_state(
        state,
        method=initial.method,
        context=Context(smoothing=smoothing, sweeps=1),
        fit=Fit(rule=rule),
        fitted=tuple(
            Class.from_label(k + 1, rule.centers[k], fractions[k], name)
            for k, name in enumerate(TISSUE_NAMES)
        ),
        names_tissues=True,
    )
    check = ContrastCheck(hints=detected.contrasts, strict=True)
    pairs = zip(detected.contrasts, scan.volume.names, strict=True)
    pipeline = model.pipeline.with_stages(check)
    # A tissue model matches scans inside the brain, however small its mask is.
    return replace(model, pipeline=pipeline, reference=Deferred.from_value(None)), (
        f"Contrasts: {', '.join(f'{c} is {name!r}' for c, name in pairs)}.",
        *initial.trace,
        "Each tissue's centre was then taken from voxels deep inside it.",
        f"The closest tissues are {rule.separation:.1f} times the noise apart, "
        f"so smoothing is {smoothing:g}.",
    )


def _fit_rule(
    state: PipelineState,
    contrasts: Sequence[str],
    initial: _InitialTissues,
    points: Points,
    atlas_fit: AtlasFit | None,
) -> TissueRule:
    """Move the `initial` centres to the pure tissues, and estimate the noise.

    Partial volumes bias a cluster's mean, so voxels whose neighbours are all of the
    same class get the most weight.

    Parameters
    ----------
    contrasts
        The contrast of each feature.
    atlas_fit
        If given, voxels are also weighted by their tissue's prior.
    """
    region = None if atlas_fit is None else get_sample_bounds(state.mask_sample)
    neighborhoods = _sample_neighborhoods(state.scan, state.seed, region)
    priors = np.ones((4, neighborhoods.inside.shape[1]), np.float32)
    if atlas_fit is not None:
        priors = atlas_fit.priors(neighborhoods.center_indices)
    patchiness = (
        1.0
        if atlas_fit is None
        else _measure_patchiness(neighborhoods, priors, initial)
    )
    weight = 0 if atlas_fit is None else _PRIOR_WEIGHT * atlas_fit.trust * patchiness
    tiled_priors = np.tile(priors, len(neighborhoods.inside))
    center_x, all_x = (
        neighborhoods.x[:, 0],
        neighborhoods.x.reshape(len(neighborhoods.x), -1),
    )
    # Vessels enhance, so T1ce tells healthy tissues apart only if T1 is missing.
    is_used = np.array([c != "t1ce" or "t1" not in contrasts for c in contrasts])
    # Where fluid is bright in every channel, fluid and bone would look like tissue.
    fade = np.zeros(3)
    fade[CSF] = 0.5 * bool({"t1", "t1ce", "flair"} & set(contrasts))
    healthy = initial.is_healthy(all_x)
    usable = neighborhoods.inside & healthy.reshape(neighborhoods.inside.shape)
    centers, whiten = initial.centers.copy(), np.diag(is_used / initial.deviations)
    for _ in range(_ITERATIONS):
        rule = _make_rule(centers, whiten, fade)
        squared = rule.compute_distances(all_x)
        energies = (
            squared
            if atlas_fit is None
            else rule.compute_atlas_energies(all_x, tiled_priors, weight)
        )
        index = argmin_over_classes(energies).reshape(usable.shape)
        disagreement_counts = ((index != index[0]) | ~usable).sum(axis=0)
        min_squared = squared.min(axis=0)[: center_x.shape[1]]
        scatter = np.zeros((3, len(center_x), len(center_x)))
        for k in range(3):
            members = np.flatnonzero((index[0] == k) & usable[0])
            if len(members):
                purity = _DISAGREEMENT_PENALTIES[k] ** -disagreement_counts[
                    members
                ].astype(float)
                purity *= np.sqrt(priors[k, members]) + 1e-9
                centers[k], scatter[k] = _estimate_robust_moments(
                    center_x[:, members], purity, min_squared[members]
                )
        # Flow and bone make CSF vary far more than noise does.
        whiten = _compute_whitening_matrix(
            np.delete(scatter, CSF, axis=0).mean(axis=0), is_used
        )
    squared = _make_rule(centers, whiten, fade).compute_distances(points.x)
    index, min_squared = argmin_over_classes(squared), squared.min(axis=0)
    spread = [
        np.median(min_squared[index == k]) if (index == k).any() else 1
        for k in range(3)
    ]
    rule = _make_rule(centers, whiten, fade, np.maximum(spread, 1e-3))
    return replace(rule, atlas=atlas_fit is not None, patchiness=patchiness)


def _measure_patchiness(
    neighborhoods: _Neighborhoods, priors: np.ndarray, initial: _InitialTissues
) -> float:
    """Return the spatial correlation in white matter, from 0 to 1 (real scans)."""
    deep = (priors[WHITE] > 0.9) & neighborhoods.inside.all(axis=0)
    size = len(neighborhoods.inside)
    if size == 1 or deep.sum() < _MIN_NEIGHBORHOODS:
        return 1.0
    axis = (initial.centers[WHITE] - initial.centers[GREY]) / initial.deviations**2
    projections = np.einsum("f,fvn->vn", axis, neighborhoods.x[:, :, deep])
    voxel_spread, mean_spread = (
        np.ptp(np.quantile(v, (0.2, 0.8))) for v in (projections, projections.mean(0))
    )
    shared_fraction = (size * (mean_spread / max(voxel_spread, 1e-12)) ** 2 - 1) / (
        size - 1
    )
    return float(np.clip(shared_fraction / _TYPICAL_PATCHINESS, 0, 1))


def _select_central_voxels(voxels: Sample) -> Sample:
    """Drop the `voxels` farthest from the centre, which include bone and meninges."""
    offsets = voxels.get_voxel_indices().astype(float)
    offsets -= offsets.mean(axis=1, keepdims=True)
    covariance = np.einsum("an,bn->ab", offsets, offsets) / len(voxels) + np.eye(3)
    radii = np.einsum("an,ab,bn->n", offsets, np.linalg.inv(covariance), offsets)
    return voxels.select_objects(radii <= np.quantile(radii, _CENTRAL_FRACTION))


def _make_rule(
    centers: np.ndarray,
    whiten: np.ndarray,
    fade: np.ndarray,
    spread: np.ndarray | None = None,
) -> TissueRule:
    return TissueRule(
        centers=centers,
        whiten=np.array([whiten] * len(centers)),
        fade=fade,
        spread=np.ones(len(centers)) if spread is None else spread,
    )


def _sample_neighborhoods(
    scan: Scan, seed: int, region: Region | None, size: int = 3
) -> _Neighborhoods:
    """Sample neighbourhoods in `region`, or else in the centre of the mask."""
    block_shape = get_block_shape(scan.volume, size)
    blocks = sample_mask(scan.volume, scan.mask, seed, block=block_shape, region=region)
    center_distances = np.abs(
        np.indices(block_shape).reshape(3, -1).T - np.array(block_shape) // 2
    ).sum(axis=1)
    cross = np.argsort(center_distances, kind="stable")[
        : np.count_nonzero(center_distances <= 1)
    ]
    blocks = blocks.select_objects(blocks.inside[cross[0]])
    if (
        len(blocks) < _MIN_NEIGHBORHOODS and size > 1
    ):  # a thin mask misses their middles
        return _sample_neighborhoods(scan, seed, region, 1)
    blocks = blocks.take_every(len(blocks) // _MAX_NEIGHBORHOODS + 1)
    blocks = blocks if region else _select_central_voxels(blocks)
    inside = blocks.inside[cross]
    x = scan.scaling.to_features(
        [values[cross] for values in scan.correct_bias(blocks)]
    )
    center_indices = blocks.get_voxel_indices() + np.c_[list(block_shape)] // 2
    return _Neighborhoods(np.where(inside, x, np.float32(0)), inside, center_indices)


def _estimate_robust_moments(
    x: np.ndarray, weights: np.ndarray, squared: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and covariance of `x`, without outliers.

    `squared` holds each voxel's squared distance to the nearest centre.
    """
    median_squared = np.quantile(squared, 0.5, weights=weights, method="inverted_cdf")
    weights = weights * (squared <= (3 + 9 / len(x)) * median_squared)
    mean = np.average(x, axis=1, weights=weights)
    offsets = x - mean[:, None]
    return mean, np.einsum("an,bn->ab", offsets * weights, offsets) / weights.sum()


def _compute_whitening_matrix(scatter: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return the matrix that whitens covariance `scatter` in the used features."""
    # Anatomy and residual bias also correlate channels, and vary spatially, so the
    # correlations are shrunk by half.
    scatter = (scatter + np.diag(scatter.diagonal())) / 2
    scatter += _NOISE_FLOOR**2 * np.eye(len(scatter))
    whiten, submatrix = np.zeros_like(scatter), np.ix_(is_used, is_used)
    whiten[submatrix] = np.linalg.inv(np.linalg.cholesky(scatter[submatrix]))
    return np.tril(whiten)
