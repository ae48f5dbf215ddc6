import numpy as np
import pytest
from scipy import stats

from napari_mrclust.metrics.significance import (
    compute_chi_squared_similarity,
    compute_f_similarity,
    compute_mean_and_std,
    compute_wilcoxon_p_value,
)

# Table 1 of Santos et al.: the mean and deviation of ME, MAE, RMSE and PSNR.
ODC = np.array([50, 3, 12, 2, 15, 2, 25, 1.0])
KOHONEN = np.array([50, 5, 10, 3, 13, 2, 26, 2.0])
FUZZY = np.array([106, 15, 10, 2, 16, 3, 24, 2.0])
KMEANS = np.array([84, 22, 13, 4, 18, 5, 24, 3.0])


@pytest.mark.parametrize(
    ("other", "at", "printed"),
    [(FUZZY, 0, 0.61), (KMEANS, 0, 0.83), (KOHONEN, 4, 0.89), (KOHONEN, 6, 1.0)],
)
def test_f_similarity_gives_the_papers_table_2(other, at, printed):
    a, b = ODC[at : at + 2], other[at : at + 2]
    assert (
        compute_f_similarity(a, b)
        == compute_f_similarity(b, a)
        == pytest.approx(printed, abs=0.005)
    )
    ratio = min(a.var(), b.var()) / max(a.var(), b.var())
    assert compute_f_similarity(a, b) == pytest.approx(2 * stats.f.cdf(ratio, 1, 1))


@pytest.mark.parametrize(
    ("other", "printed"), [(KOHONEN, 0.96), (FUZZY, 0), (KMEANS, 0)]
)
def test_chi_squared_gives_the_papers_table_3_up_to_its_rounding(other, printed):
    p_value = compute_chi_squared_similarity(ODC, other)
    assert p_value == pytest.approx(printed, abs=0.03)
    assert p_value == pytest.approx(stats.chisquare(ODC, other, sum_check=False).pvalue)


def test_identical_perfect_scores_have_similarity_one():
    perfect = np.array([0, 0, 0, 0, 0, 0, np.nan, np.nan])
    assert (
        compute_chi_squared_similarity(perfect, perfect)
        == compute_f_similarity((0, 0), (0, 0))
        == 1
    )
    assert compute_chi_squared_similarity(ODC, perfect) == 0


def test_wilcoxon_detects_consistent_gain_that_f_test_misses():
    first = np.random.default_rng(0).uniform(10, 20, 12)
    second = first + np.linspace(0.01, 0.02, 12)
    assert compute_wilcoxon_p_value(first, second) == pytest.approx(2 / 2**12)
    assert compute_f_similarity(*map(compute_mean_and_std, (first, second))) > 0.99
    assert compute_wilcoxon_p_value(first, first) == 1


def test_non_finite_scores_are_ignored():
    scores = np.array([1, np.nan, 3, np.inf])
    assert compute_mean_and_std(scores) == pytest.approx((2, np.sqrt(2)))
    assert compute_wilcoxon_p_value(scores, np.array([2, 0, 5, 0])) == 0.5
    assert np.isnan(compute_wilcoxon_p_value(scores[:2], scores[:2]))
