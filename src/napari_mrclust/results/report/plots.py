"""The report's plots, as SVG data URLs."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations, groupby
from operator import attrgetter
from threading import Lock

import numpy as np
from matplotlib import colors, style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from ...algorithms.method import PoleEvent
from ...core.display import get_bin_edges
from ...model.step import ClassTable
from .slice_images import make_data_url

_TEXT_COLOR, _LINE_COLOR, _WARNING_COLOR, _SUCCESS_COLOR = (
    "#46515e",
    "#0072b2",
    "#d55e00",
    "#009e73",
)
_PAGE_WIDTH_INCHES = 11.0
_MAX_NUMBERED_CENTERS = 20
"""Maximum class count at which the center markers show their labels."""
_STYLE = {
    "svg.fonttype": "none",  # the browser has glyphs for every script
    "svg.hashsalt": "mrclust",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bc",
    "axes.labelcolor": _TEXT_COLOR,
    "xtick.color": _TEXT_COLOR,
    "ytick.color": _TEXT_COLOR,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
}
_RC_PARAMS_LOCK = Lock()
"""Matplotlib's settings are shared by all threads."""


def plot_slice_indices(
    indices: Mapping[str, np.ndarray], flagged: Sequence[int], axis_name: str
) -> str:
    """Plot each of `indices` against slice number, marking the `flagged` slices."""
    rows = -(-len(indices) // 3)
    with _open_figure(_PAGE_WIDTH_INCHES, 1.9 * rows + 0.3) as figure:
        panels = figure.subplots(rows, 3, sharex=True, squeeze=False)
        for axes, (title, values) in zip(panels.flat, indices.items(), strict=True):
            finite_values = np.where(np.isfinite(values), values, np.nan)
            show_markers = np.isfinite(finite_values).sum() < 30
            axes.plot(finite_values, ".-" if show_markers else "-", color=_LINE_COLOR)
            for index in flagged:
                axes.axvline(index, color=_WARNING_COLOR, linewidth=0.8, linestyle=":")
            axes.set_title(title)
            axes.grid(axis="y", color="#e8ebef")
            _use_integer_ticks(axes.xaxis)
        for axes in panels[-1]:
            axes.set_xlabel(axis_name)
        return _encode_svg(figure)


def plot_feature_histograms(
    values: np.ndarray, names: Sequence[str], centers: np.ndarray, classes: ClassTable
) -> str:
    """Plot joint histograms of up to three (channel, voxel) rows, with `centers`."""
    pairs = list(combinations(range(len(values)), 2))
    with _open_figure(
        _PAGE_WIDTH_INCHES / 2 if len(pairs) == 1 else _PAGE_WIDTH_INCHES, 3.5
    ) as figure:
        panels = figure.subplots(1, max(len(pairs), 1), squeeze=False)[0]
        if not pairs:
            counts, edges = np.histogram(
                values[0], get_bin_edges(values[0], 128, centers[:, 0])
            )
            panels[0].stairs(counts, edges, fill=True, color="#b9c1cb")
            for x, c in zip(centers[:, 0], classes, strict=True):
                panels[0].axvline(x, color=c.color, linewidth=1.2)
            tops = np.full(len(classes), 1.05 * counts.max())
            _draw_centers(panels[0], centers[:, 0], tops, classes)
            panels[0].set(xlabel=_format_axis_label(names[0]), ylabel="Sampled voxels")
        for axes, (i, j) in zip(panels, pairs, strict=False):
            bins = [get_bin_edges(values[k], 96, centers[:, k]) for k in (i, j)]
            counts, xs, ys = np.histogram2d(values[i], values[j], bins)
            axes.imshow(
                np.ma.masked_equal(counts.T, 0),
                cmap="Greys",
                norm=colors.LogNorm(0.4, max(2 * counts.max(), 1)),
                origin="lower",
                aspect="auto",
                interpolation="none",
                extent=(xs[0], xs[-1], ys[0], ys[-1]),
            )
            _draw_centers(axes, centers[:, i], centers[:, j], classes)
            axes.set(
                xlabel=_format_axis_label(names[i]), ylabel=_format_axis_label(names[j])
            )
        return _encode_svg(figure)


def plot_convergence(trace: Sequence[float]) -> str:
    """Plot `trace`, the objective after each iteration."""
    with _open_figure(_PAGE_WIDTH_INCHES / 2, 2.9) as figure:
        axes = figure.subplots()
        line = ".-" if len(trace) < 60 else "-"
        axes.plot(range(1, len(trace) + 1), trace, line, color=_LINE_COLOR)
        axes.set(xlabel="Iteration", ylabel="Objective")
        axes.grid(axis="y", color="#e8ebef")
        _use_integer_ticks(axes.xaxis)
        return _encode_svg(figure)


def plot_pole_forces(events: Sequence[PoleEvent]) -> str:
    """Plot each pole's force against historical phase, with a marker for its fate."""
    by_pole = attrgetter("pole")
    with _open_figure(_PAGE_WIDTH_INCHES / 2, 2.9) as figure:
        axes = figure.subplots()
        for _, group in groupby(sorted(events, key=by_pole), by_pole):
            history = [(e.phase, e.force) for e in group]
            axes.plot(*zip(*history, strict=True), color="#c5ccd4", linewidth=0.9)
        fates = sorted({_get_fate_keyword(e) for e in events})
        marker_styles = {
            "survived": ("o", _LINE_COLOR),
            "dropped": ("x", _WARNING_COLOR),
            "fused": ("v", "#e69f00"),
        }
        for fate in fates:
            marker, color = marker_styles.get(fate, ("*", _SUCCESS_COLOR))
            points = [
                (e.phase, e.force) for e in events if _get_fate_keyword(e) == fate
            ]
            axes.plot(*zip(*points, strict=True), marker, color=color, ms=5, label=fate)
        axes.set(xlabel="Historical phase", ylabel="Force")
        _use_integer_ticks(axes.xaxis)
        figure.legend(loc="outside upper right", ncols=len(fates))
        return _encode_svg(figure)


@contextmanager
def _open_figure(width: float, height: float) -> Iterator[Figure]:
    with _RC_PARAMS_LOCK, style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), layout="constrained")


def _encode_svg(figure: Figure) -> str:
    out = io.BytesIO()
    figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return make_data_url("svg+xml", out.getvalue())


def _draw_centers(
    axes: Axes, x: np.ndarray, y: np.ndarray, classes: ClassTable
) -> None:
    numbered = len(classes) <= _MAX_NUMBERED_CENTERS
    fills = [c.color for c in classes]
    size = 150 if numbered else 30
    axes.scatter(x, y, size, fills, edgecolors="white", zorder=3, clip_on=False)
    for position, c in zip(zip(x, y, strict=True), classes * numbered, strict=False):
        is_dark = np.dot(colors.to_rgb(c.color), (0.3, 0.59, 0.11)) < 0.55
        text_color = "white" if is_dark else "black"
        axes.text(
            *position,
            str(c.label),
            color=text_color,
            size=7,
            ha="center",
            va="center_baseline",
        )


def _use_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))


def _get_fate_keyword(event: PoleEvent) -> str:
    return event.fate.partition(" ")[0].rstrip(":")


def _format_axis_label(name: str) -> str:
    """Return `name` cut to 40 characters, without characters that XML forbids."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return name if len(name) <= 40 else f"…{name[-39:]}"
