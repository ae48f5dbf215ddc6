"""Display ranges, histogram bins and class colours."""

from collections.abc import Iterable
from functools import cache
from math import dist

import numpy as np

# Okabe and Ito's set, then Paul Tol's muted and light sets.
_COLORBLIND_PALETTE = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#f0e442",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#332288",
    "#dddddd",
    "#882255",
    "#44aa99",
    "#999933",
    "#ffaabb",
    "#117733",
    "#aa4499",
    "#99ddff",
    "#ee8866",
    "#bbcc33",
    "#777777",
]


def get_contrast_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the values to display as black and white, ignoring zero padding."""
    values = values[np.isfinite(values) & (values != 0)].astype(float)
    low, high = np.quantile(values, [0.005, 0.997]) if len(values) else (0, 1)
    low = low if low < -0.05 * high else 0
    return float(low), float(high if high > low else low + 1)


def get_bin_edges(
    values: np.ndarray, bins: int, include: np.ndarray | tuple[float, ...] = ()
) -> np.ndarray:
    """Return the edges of about `bins` bins that cover `include` and most `values`.

    Integer values get bins of integer width, or the histogram would show aliasing.
    """
    bounds = np.append(np.quantile(values, [0.0005, 0.9995]), include)
    margin = 0.03 * np.ptp(bounds) or 0.5
    low, high = bounds.min() - margin, bounds.max() + margin
    if (values != np.round(values)).any():
        return np.linspace(low, high, bins + 1)
    width = np.ceil((high - low) / bins)
    return np.arange(np.floor(low) - 0.5, high + width, width)


@cache
def get_class_color(label: int) -> str:
    """Return the colour of `label`; beyond the palette, a shade of a palette colour."""
    cycle, index = divmod(label - 1, len(_COLORBLIND_PALETTE))
    return shade_color(
        _COLORBLIND_PALETTE[index], (-1) ** cycle * 0.6 * (cycle * 0.618 % 1)
    )


def is_distinct_color(color: str, others: Iterable[str]) -> bool:
    """Return whether `color` is easy to distinguish from all `others`."""
    return all(dist(parse_rgb(color), parse_rgb(other)) > 40 for other in others)


def shade_color(color: str, amount: float) -> str:
    """Mix `color` with white (`amount` up to 1) or black (`amount` down to -1)."""
    target = 255 * (amount > 0)
    return (
        "#"
        + bytes(round(v + abs(amount) * (target - v)) for v in parse_rgb(color)).hex()
    )


def parse_rgb(color: str) -> tuple[int, ...]:
    """Return the red, green and blue bytes of a ``#rrggbb`` colour."""
    return tuple(bytes.fromhex(color[1:]))
