"""Fit one method at several class counts, to help choose among them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..algorithms.method import Method
from ..core.aliases import PathLike, VolumeLike
from ..core.display import get_class_color
from ..core.errors import InputError
from ..core.progress import report_progress
from ..io.atomic import stage_directory
from ..io.loading import as_volume
from ..io.tables import write_csv
from ..io.writing import lock_output_directory
from ..metrics.validity import INDICES, compute_validity_indices
from ..model.fitting import as_method
from ..preprocess.pipeline import MaskCache
from ..preprocess.sample import sample_mask
from ..preprocess.stages.supervoxels import get_supervoxel_points
from .cluster import run_clustering

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILES = ("sweep.csv", "sweep.png")
_MAX_SCORED_POINTS = 50_000
"""Bounds the number of points on which the validity indices are computed."""


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Validity indices of one method over class counts.

    Attributes
    ----------
    method
        What was fitted, but for its class count.
    table
        A row for each class count, and a column for each index.
    inputs
        The files that were read, which `save` never replaces.
    """

    method: Method
    table: pd.DataFrame
    inputs: tuple[Path, ...] = ()

    @property
    def higher_is_better(self) -> dict[str, bool]:
        """For each index, which way is good."""
        return {name: index.higher_is_better for name, index in INDICES.items()}

    @property
    def titles(self) -> dict[str, str]:
        """For each index, its name for people."""
        return {name: index.title for name, index in INDICES.items()}

    @property
    def best(self) -> dict[str, int]:
        """The count that each index prefers; an index with no values is absent."""
        return {
            name: int(scores.sort_values(ascending=not higher, kind="stable").index[0])
            for name, higher in self.higher_is_better.items()
            if len(scores := self.table[name].dropna())
        }

    def plot(self) -> Figure:
        """A matplotlib figure with a panel for each index, its best count ringed."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(2.5 * len(INDICES), 2.9), layout="constrained")
        figure.suptitle(f"{self.method.title}: validity by class count")
        panels = figure.subplots(1, len(INDICES))
        for axes, (name, index) in zip(panels, INDICES.items(), strict=True):
            scores = self.table[name]
            axes.plot(scores, "o-", color=get_class_color(1), markersize=4)
            if best := self.best.get(name):
                ring = {"markersize": 11, "fillstyle": "none", "markeredgewidth": 2}
                axes.plot(best, scores[best], "o", color=get_class_color(7), **ring)
            direction = "higher" if index.higher_is_better else "lower"
            axes.set_title(f"{index.title}\n({direction} is better)", fontsize=10)
            axes.set_xlabel("Classes")
            axes.margins(0.08)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
            axes.spines[["top", "right"]].set_visible(False)
        return figure

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        """Write the table as ``sweep.csv`` and the plot as ``sweep.png``."""
        folder = Path(folder).expanduser()
        with (
            lock_output_directory(
                folder, FILES, overwrite=overwrite, inputs=self.inputs
            ),
            stage_directory(folder, FILES) as staging_directory,
        ):
            write_csv(staging_directory / FILES[0], self.table.reset_index())
            self.plot().savefig(staging_directory / FILES[1], dpi=100)
        return folder

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.4g}".format)


def sweep(
    volume: VolumeLike,
    method: Method | str = "kmeans",
    counts: Iterable[int] = range(2, 11),
    **options: Any,
) -> Sweep:
    """Fit a method at each class count, and score the fits on a sample of the mask.

    Parameters
    ----------
    volume
        A `Volume`, or the paths, layers or arrays to make one from.
    method
        A method that takes `n_clusters`, or its name.
    counts
        The class counts to try.
    **options
        Those of `cluster`, such as `mask`, `scaling` and `seed`. The indices
        judge each object by its own values, so `smoothing` does not change them.

    Examples
    --------
    >>> found = mr.sweep(volume, "kmeans", range(2, 6), mask="brain.nii.gz")
    >>> found.table, found.best
    """
    method = as_method(method)
    variants = vary_class_count(method, counts)
    volume, voxels, rows = as_volume(volume), None, {}
    mask_cache = MaskCache()
    for index, (count, variant) in enumerate(variants.items()):
        report_progress(f"Trying {count} classes", index, len(variants))
        fitted = run_clustering(volume, variant, mask_cache=mask_cache, **options)
        scan, model = fitted.segmentation.scan, fitted.model
        if voxels is None:
            inputs = fitted.inputs
            voxels = sample_mask(
                scan.volume, scan.mask, model.seed, block=model.context.block
            )
            order = np.random.default_rng(model.seed).permutation(len(voxels))
            voxels = voxels.select_objects(order < _MAX_SCORED_POINTS)
        points = (
            scan.to_points(voxels)
            if scan.supervoxels is None
            else get_supervoxel_points(scan, None)
        )
        rows[count] = compute_validity_indices(points, model.fit.rule)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("classes")
    return Sweep(method, table, inputs)


def vary_class_count(method: Method, counts: Iterable[int]) -> dict[int, Method]:
    """Return `method` with each of `counts` as its class count, in ascending order."""
    if not hasattr(method, "n_clusters"):
        raise InputError(
            f"{method.title} finds its own class count, so it cannot be swept."
        )
    if isinstance(counts, str) or not np.iterable(counts):
        raise InputError(
            "counts should be the class counts to try, such as range(2, 6), "
            f"not {counts!r}."
        )
    variants: list[Any] = [replace(method, n_clusters=n) for n in counts]  # type: ignore[call-arg]
    if not variants:
        raise InputError("Give at least one class count to try.")
    return {v.n_clusters: v for v in sorted(variants, key=lambda v: v.n_clusters)}
