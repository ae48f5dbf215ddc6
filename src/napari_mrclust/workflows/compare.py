"""Score several methods on one volume, and a result against reference labels."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..algorithms.method import Method
from ..core.aliases import ImageLike, PathLike, VolumeLike
from ..core.errors import InputError
from ..core.grid import as_axis
from ..core.parameters import parameters
from ..core.progress import report_progress
from ..core.raster import Source, get_chunk_shape, read_region
from ..core.regions import Region
from ..core.volume import Volume, make_unique_names, quote_names
from ..engine.tasks import run_tasks
from ..engine.tiles import list_tiles
from ..io.atomic import stage_directory
from ..io.loading import as_volume
from ..io.maps import load_map
from ..io.tables import write_csv
from ..io.writing import lock_output_directory
from ..metrics import significance
from ..metrics.fidelity import INDICES
from ..metrics.overlap import Overlap
from ..model.fitting import as_method
from ..results.result import Result
from .cluster import cluster

FILES = ("comparison.csv", "pairs.csv", "per_slice.csv", "overlap.csv")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Several methods' results on one volume, and how their scores differ.

    Attributes
    ----------
    results
        Each method's lazy result, by the name that the tables use.
    axis
        The axis whose slices were scored.
    seconds
        To sample, fit and label every voxel, once kernels are compiled.
    overlaps
        Each result's agreement with the reference, if there was one.
    notes
        What a user should know: the mask, resampling, a method's warnings.
    """

    results: dict[str, Result]
    axis: int
    seconds: dict[str, float]
    overlaps: dict[str, Overlap]
    notes: tuple[str, ...]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per method: each index's mean over slices, and ``_sd`` beside it.

        Also ``classes``, SICM's ``ici`` and ``icc``, ``seconds`` and, given a
        reference, ``mean_dice`` and ``ari``.
        """
        rows = {}
        for name, result in self.results.items():
            row: dict[str, float] = {"classes": len(result.model.classes)}
            for index in INDICES:
                row[index], row[f"{index}_sd"] = self._summarize_index(name, index)
            sicm = result.sicm()
            row |= {"ici": sicm.ici, "icc": sicm.icc, "seconds": self.seconds[name]}
            if reference_overlap := self.overlaps.get(name):
                row |= {
                    "mean_dice": reference_overlap.mean_dice,
                    "ari": reference_overlap.ari,
                }
            rows[name] = row
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    @cached_property
    def f_test(self) -> pd.DataFrame:
        """The paper's F similarity of RMSE, method by method: 1 is alike."""
        return self.f_test_of("rmse")

    @cached_property
    def chi_squared(self) -> pd.DataFrame:
        """The paper's overall similarity: rows are observed, columns expected."""

        def get_summaries(name: str) -> np.ndarray:
            indices = significance.GLOBAL_INDICES
            return np.ravel([self._summarize_index(name, index) for index in indices])

        return self._make_pairwise_table(
            get_summaries, significance.compute_chi_squared_similarity
        )

    @cached_property
    def paired(self) -> pd.DataFrame:
        """Wilcoxon's p-value for RMSE over slices: near 0, the two methods differ."""
        return self.paired_of("rmse")

    def f_test_of(self, index: str) -> pd.DataFrame:
        """`f_test` for ``"me"``, ``"mae"``, ``"mse"``, ``"rmse"`` or ``"psnr"``."""
        summary = partial(self._summarize_index, index=index)
        return self._make_pairwise_table(summary, significance.compute_f_similarity)

    def paired_of(self, index: str) -> pd.DataFrame:
        """`paired` for ``"me"``, ``"mae"``, ``"mse"``, ``"rmse"`` or ``"psnr"``."""
        scores = partial(self._get_slice_scores, index=index)
        return self._make_pairwise_table(scores, significance.compute_wilcoxon_p_value)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """Every test for each index and ordered pair, with the mean ``difference``."""
        rows = []
        for index in INDICES:
            tests = self.f_test_of(index), self.chi_squared, self.paired_of(index)
            for a, b in permutations(self.results, 2):
                scores = (
                    self._get_slice_scores(a, index),
                    self._get_slice_scores(b, index),
                )
                difference = significance.compute_mean_and_std(
                    significance.compute_paired_differences(*scores)
                )
                rows.append(
                    (index, a, b, difference[0], *(test.at[a, b] for test in tests))
                )
        names = ["index", "method", "against", "difference"]
        return pd.DataFrame(rows, columns=[*names, "f_test", "chi_squared", "paired"])

    @cached_property
    def per_slice(self) -> pd.DataFrame:
        """The five indices of every method on every slice."""
        tables = {n: r.fidelity().along(self.axis) for n, r in self.results.items()}
        return pd.concat(tables, names=["method"]).reset_index()

    def save(self, folder: PathLike, overwrite: bool = False) -> Path:
        """Write `table`, `pairs`, `per_slice` and any Dice per class as CSV files."""
        folder = Path(folder).expanduser()
        inputs = [path for result in self.results.values() for path in result.inputs]
        tables = [self.table.reset_index(), self.pairs, self.per_slice]
        if self.overlaps:
            dice = {
                name: reference_overlap.per_class
                for name, reference_overlap in self.overlaps.items()
            }
            tables.append(pd.concat(dice, names=["method"]).reset_index("method"))
        with (
            lock_output_directory(folder, FILES, overwrite=overwrite, inputs=inputs),
            stage_directory(folder, FILES) as staging_directory,
        ):
            for name, table in zip(FILES, tables, strict=False):
                write_csv(staging_directory / name, table)
        return folder

    def _get_slice_scores(self, name: str, index: str) -> np.ndarray:
        if index not in INDICES:
            raise InputError(
                f"There is no index '{index}', only {quote_names(INDICES)}."
            )
        return self.results[name].fidelity().get_columns(self.axis)[index]

    def _summarize_index(self, name: str, index: str) -> tuple[float, float]:
        return significance.compute_mean_and_std(self._get_slice_scores(name, index))

    def _make_pairwise_table(
        self, get_values: Callable[[str], Any], test: Callable[[Any, Any], float]
    ) -> pd.DataFrame:
        names, per_method = (
            list(self.results),
            [get_values(name) for name in self.results],
        )
        cells = [[test(first, second) for second in per_method] for first in per_method]
        return pd.DataFrame(cells, pd.Index(names, name="method"), names)

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.4g}".format)


def compare(
    volume: VolumeLike,
    methods: Iterable[Method | str] | Mapping[str, Method | str],
    *,
    reference: ImageLike | None = None,
    axis: int = 0,
    **options: Any,
) -> Comparison:
    """Run several methods on one volume, and score them slice by slice.

    Parameters
    ----------
    volume
        A `Volume`, or the paths, layers or arrays to make one from.
    methods
        Methods or their names; or a dict of them, to choose the names in the tables.
    reference
        True labels as an array, layer or file; see `overlap`.
    axis
        The slices to score: for a file, 0 is axial, 1 coronal and 2 sagittal.
    **options
        Those of `cluster`, such as `mask`, `scaling` and `seed`, for every method.

    Examples
    --------
    >>> found = mr.compare(volume, ["kmeans", "fcm"], mask="brain.nii.gz")
    >>> found.table[["classes", "rmse", "ici"]]
    >>> found.paired  # p-values
    """
    named = _name_methods(methods)
    axis = as_axis(axis)
    volume = as_volume(volume)
    notes: tuple[str, ...] = ()
    if reference is not None:  # an invalid one is refused before any fit
        load_map(reference, volume, "reference")
    results, seconds, overlaps = {}, {}, {}
    for index, (name, method) in enumerate(named.items()):
        report_progress(f"Comparing {name}", index, len(named))
        results[name] = result = cluster(volume, method, axis=axis, **options)
        if reference is not None:
            reference_labels, notes = load_map(reference, result.volume, "reference")
            overlaps[name] = Overlap.from_segmentation(
                result.segmentation, reference_labels
            )
        result.sicm()
        # Scoring has compiled every kernel, so a second run times the work alone.
        seconds[name] = _time_clustering(volume, method, axis=axis, **options)
    return Comparison(
        results, axis, seconds, overlaps, (*_merge_notes(results), *notes)
    )


def overlap(result: Result, reference: ImageLike) -> Overlap:
    """Score a result against true labels: Dice per class, and the adjusted Rand index.

    Parameters
    ----------
    result
        Only the voxels inside its mask are compared.
    reference
        An array, layer or file of whole numbers, where 0 is background.

    Examples
    --------
    >>> found = mr.overlap(result, "truth.nii.gz")
    >>> found.per_class, found.mean_dice, found.ari
    """
    truth, _ = load_map(reference, result.volume, "reference")
    return Overlap.from_segmentation(result.segmentation, truth)


def _name_methods(methods: Any) -> dict[str, Method]:
    if isinstance(methods, str | Method | type):
        methods = [methods]
    if isinstance(methods, Mapping):
        named = {str(name): as_method(method) for name, method in methods.items()}
    else:
        instances = [as_method(method) for method in methods]
        named = dict(
            zip(
                make_unique_names(_make_method_name(m, instances) for m in instances),
                instances,
                strict=True,
            )
        )
    if not named:
        raise InputError("Give at least one method to compare.")
    return named


def _make_method_name(method: Method, all_methods: Sequence[Method]) -> str:
    """Return the short title, with the settings that differ in `all_methods`."""
    title = method.get_short_title()
    same_type = [other for other in all_methods if type(other) is type(method)]
    differing = [
        p
        for p in parameters(type(method))
        if len({getattr(m, p.name) for m in same_type}) > 1
    ]
    presets = [name for name in method.presets if method == method.preset(name)]
    settings = presets[: len(differing) > 0] or [
        f"{p.name}={getattr(method, p.name)}"
        for p in differing
        if len(differing) == 1 or getattr(method, p.name) != p.default
    ]
    return f"{title} ({', '.join(settings)})" if settings else title


def _merge_notes(results: Mapping[str, Result]) -> list[str]:
    """List common notes once, and prefix the others with their method's name."""
    first = next(iter(results.values())).notes
    shared = [n for n in first if all(n in r.notes for r in results.values())]
    return shared + [
        f"{name}: {note}"
        for name, result in results.items()
        for note in result.notes
        if note not in shared
    ]


def _time_clustering(volume: Volume, method: Method, **options: Any) -> float:
    start = time.perf_counter()
    labels = cluster(volume, method, **options).raster("labels")
    regions = list_tiles(volume.shape, get_chunk_shape(labels), len(volume.channels))
    run_tasks(partial(_read_and_discard, labels), regions, "Timing")
    return time.perf_counter() - start


def _read_and_discard(labels: Source, region: Region) -> None:
    read_region(labels, region)
