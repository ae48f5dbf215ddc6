"""Display windows and histogram bins."""

import numpy as np
import pytest

from napari_mrclust.core.display import get_bin_edges, get_contrast_limits


def test_contrast_limits_ignore_padding_nan_and_outliers():
    values = np.r_[np.zeros(10**5), np.linspace(50, 100, 2000), np.nan, np.inf, 1e9]
    assert get_contrast_limits(values) == pytest.approx((0, 100), abs=1)
    assert get_contrast_limits(np.linspace(-3, 3, 2000)) == pytest.approx(
        (-3, 3), abs=0.1
    )
    assert get_contrast_limits(np.zeros(5)) == (0, 1)


def test_integer_bins_have_equal_counts_and_cover_included_values():
    values = np.arange(1000.0)
    counts, _ = np.histogram(values, get_bin_edges(values, 96))
    assert len(set(counts[counts > 0][1:-1])) == 1
    assert get_bin_edges(values, 96, (2000.0,))[-1] > 2000
