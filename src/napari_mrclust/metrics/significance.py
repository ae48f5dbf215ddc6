"""Significance tests between two methods' per-slice scores; each gives a p-value."""

import numpy as np

GLOBAL_INDICES = ("me", "mae", "rmse", "psnr")
"""The indices that the dialectical paper's chi-squared test reads."""


def compute_mean_and_std(scores: np.ndarray) -> tuple[float, float]:
    """Return the mean and sample standard deviation of the finite `scores`."""
    scores = scores[np.isfinite(scores)]
    return (
        float(scores.mean()) if len(scores) else np.nan,
        float(scores.std(ddof=1)) if len(scores) > 1 else np.nan,
    )


def compute_f_similarity(
    first: tuple[float, float], second: tuple[float, float]
) -> float:
    """Return the p-value of the dialectical paper's F test of two (mean, std) pairs.

    It takes each pair as a sample of two numbers, and compares their variances.
    The two-sided p-value of F(1, 1) has this closed form.
    """
    low, high = np.sort(np.abs([first[0] - first[1], second[0] - second[1]]))
    return 1.0 if low == high else float(4 / np.pi * np.arctan2(low, high))


def compute_chi_squared_similarity(observed: np.ndarray, expected: np.ndarray) -> float:
    """Return the p-value of the paper's chi-squared test of means and deviations."""
    from scipy.special import chdtrc

    is_finite = np.isfinite(observed) & np.isfinite(expected)
    observed, expected = observed[is_finite], expected[is_finite]
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = (observed - expected) ** 2 / np.abs(expected)
    return float(chdtrc(len(terms) - 1, terms[observed != expected].sum()))


def compute_paired_differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return ``first - second`` for the slices where both scores are finite."""
    is_finite = np.isfinite(first) & np.isfinite(second)
    return first[is_finite] - second[is_finite]


def compute_wilcoxon_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided signed-rank p-value; NaN with fewer than two pairs."""
    from scipy.stats import wilcoxon

    deltas = compute_paired_differences(first, second)
    if len(deltas) < 2:
        return np.nan
    # Drop zeros, which make SciPy use a slow permutation test on small samples.
    return float(wilcoxon(deltas[deltas != 0]).pvalue) if deltas.any() else 1.0
