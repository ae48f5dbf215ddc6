"""Density tests of whether two groups of points belong to one class."""

from collections.abc import Iterator

import numpy as np

from ..core.progress import check_cancelled
from .distances import find_nearest_centers
from .points import Points

_SUBSAMPLE_POINTS = 30_000
_MAX_QUANTIZATION_STEP = 0.01
"""Values further apart than this, in scaled units, are not adjacent grey levels."""
_BINS = 40
_WINDOW = np.array([1, 2, 3, 4, 3, 2, 1]) / 4
_SIGNIFICANCE_SIGMAS = 2.75
"""Standard deviations of Poisson noise subtracted from the depth of a valley."""
_MAX_UNIMODAL_GAIN = -0.05
"""In nats per point: halving one Gaussian gains -0.19, and a uniform density 0."""


def sample_dithered(points: Points, rng: np.random.Generator) -> np.ndarray:
    """Sample points and add uniform noise of one quantization step.

    Otherwise there would be a valley between every two grey levels.
    """
    x = points.x.take(rng.permutation(len(points))[:_SUBSAMPLE_POINTS], axis=1)
    for row in x:
        step = np.diff(np.unique(row)).min(initial=_MAX_QUANTIZATION_STEP)
        row += step * (rng.random(len(row), np.float32) - 0.5)
    return x


def iter_fusions(
    x: np.ndarray, poles: np.ndarray, min_valley: float, max_loss: float
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Merge the poles' groups in order of Ward cost, while any two form one class.

    Yields the rows of the larger and the smaller group, and their joint mean.
    """
    index = find_nearest_centers(x, poles)[0]
    groups = [x.compress(index == k, axis=1) for k in range(len(poles))]
    sizes = np.bincount(index, minlength=len(poles)).astype(float)
    means = poles.copy()
    means[sizes > 0] = [g.mean(axis=1, dtype=float) for g in groups if g.size]
    scatter = x.var(axis=1, dtype=float).sum() * x.shape[1]
    is_active, is_untested = np.ones(len(poles), bool), ~np.eye(len(poles), dtype=bool)
    losses = _compute_ward_costs(means, sizes)
    while is_untested.any():
        check_cancelled()
        pair = divmod(int(np.where(is_untested, losses, np.inf).argmin()), len(poles))
        small, large = sorted(pair, key=sizes.__getitem__)
        is_untested[small, large] = is_untested[large, small] = False
        a, b = groups[large], groups[small]
        if b.size and (
            measure_valley_depth(a, b) >= min_valley
            or (losses[pair] > max_loss * scatter and not _is_single_gaussian(a, b))
        ):
            continue
        groups[large] = np.hstack([a, b])
        sizes[large] += sizes[small]
        means[large] += (
            (means[small] - means[large]) * sizes[small] / max(sizes[large], 1)
        )
        is_active[small] = False
        is_untested[large] = is_untested[:, large] = is_active
        is_untested[small] = is_untested[:, small] = is_untested[large, large] = False
        losses = _compute_ward_costs(means, sizes)
        yield large, small, means[large].copy()


def measure_valley_depth(a: np.ndarray, b: np.ndarray) -> float:
    """Return the relative density dip, in 0..1, between the means of two groups."""
    start = a.mean(axis=1)
    direction = b.mean(axis=1) - start
    direction /= max(direction @ direction, 1e-20)
    projections = np.concatenate([direction @ a, direction @ b]) - direction @ start
    # From -0.5 to 1.5, with one bin at each end for all that lies beyond.
    bins = ((projections + 0.5) * (_BINS / 2) + 1).clip(0, _BINS + 1).astype(np.intp)
    counts = np.convolve(np.bincount(bins, minlength=_BINS + 2)[1:-1], _WINDOW, "same")
    rising, falling = np.maximum.accumulate([counts, counts[::-1]], axis=1)
    peaks = np.minimum(rising, falling[::-1])
    noise = _SIGNIFICANCE_SIGMAS * np.sqrt(
        (peaks + counts) * (_WINDOW @ _WINDOW) / _WINDOW.sum()
    )
    depths = (peaks - counts - noise) / np.maximum(peaks, 1)
    return max(float(depths[_BINS // 4 : -_BINS // 4].max()), 0.0)


def compute_split_gain(a: np.ndarray, b: np.ndarray) -> float:
    """Return the log-likelihood gain of two Gaussians over one, in nats per point."""
    both = np.hstack([a, b])
    joint_covariance = np.atleast_2d(np.cov(both, bias=True))
    # A group of a few points would otherwise have no volume.
    ridge = (1e-4 * joint_covariance.trace() / len(both) + 1e-20) * np.eye(len(both))

    def compute_entropy(x: np.ndarray) -> float:
        fraction, shrinkage = x.shape[1] / both.shape[1], len(x) / x.shape[1]
        covariance = (np.cov(x, bias=True) + shrinkage * joint_covariance) / (
            1 + shrinkage
        ) + ridge
        return fraction * (np.linalg.slogdet(covariance)[1] / 2 - np.log(fraction))

    return compute_entropy(both) - compute_entropy(a) - compute_entropy(b)


def _is_single_gaussian(a: np.ndarray, b: np.ndarray) -> bool:
    noise = (a.shape[1] + b.shape[1]) ** -0.5
    return compute_split_gain(a, b) < _MAX_UNIMODAL_GAIN + noise


def _compute_ward_costs(means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the squared error that merging each pair would add."""
    weights = np.outer(sizes, sizes) / np.maximum(np.add.outer(sizes, sizes), 1)
    return weights * ((means[:, None] - means) ** 2).sum(axis=2)
