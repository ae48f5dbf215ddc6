"""``mrclust compare``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..algorithms.method import Method
from ..core.errors import InputError
from ..core.grid import PLANES, Plane, as_axis
from ..core.volume import make_unique_names
from ..io.loading import load
from ..io.tables import format_cell
from ..io.writing import lock_output_directory
from ..metrics.fidelity import INDICES
from ..model.fitting import as_method
from ..model.options import ClusterOptions
from ..workflows import compare, sweep
from . import options as o
from .console import print_message, print_table, show_progress_and_connect


@o.expand_options(ClusterOptions)
def command(
    files: o.Files,
    output: o.Output,
    methods: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Each as NAME[:PRESET][:PARAMETER=VALUE]..., such as "
            "kmeans,odc:paper,fcm:fuzziness=1.5.  "
            "[default: kmeans,fcm,som,odc; with --sweep, kmeans]",
        ),
    ] = None,
    n_clusters: Annotated[
        int | None, typer.Option(help="For every method that takes a class count.")
    ] = None,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="True labels, for Dice and the Rand index."),
    ] = None,
    axis: Annotated[
        Plane,
        typer.Option(help="The slices to score."),
    ] = "axial",
    counts: Annotated[
        str | None,
        typer.Option(
            "--sweep",
            metavar="FIRST:LAST",
            help="Score these class counts instead, such as 2:10, with a plot.",
        ),
    ] = None,
    mask: o.Mask = "auto",
    mask_labels: o.MaskLabels = None,
    channels: o.Channels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    overwrite: o.Overwrite = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    """Score several methods, or several class counts, on the same images."""
    default_methods = "kmeans,fcm,som,odc" if counts is None else "kmeans"
    selected_methods = [
        _parse_method(text, n_clusters)
        for text in o.split_list(methods or default_methods)
    ]
    options |= {
        "mask": mask,
        "mask_labels": o.split_list(mask_labels) or None,
        "axis": as_axis(axis),
    }
    if counts is None:
        with (
            lock_output_directory(output, compare.FILES, overwrite=overwrite),
            show_progress_and_connect(scheduler, quiet),
        ):
            volume = load(files, channels=o.split_list(channels), grid=grid)
            comparison = compare.compare(
                volume, selected_methods, reference=reference, **options
            )
            comparison.save(output, overwrite)
        if not quiet:
            _print_comparison(comparison)
    else:
        if reference is not None or n_clusters is not None:
            raise InputError("--sweep takes neither --reference nor --n-clusters.")
        class_counts = o.parse_class_counts(counts)
        for method in selected_methods:
            sweep.vary_class_count(method, class_counts)
        subdirectories = (
            make_unique_names(m.kind for m in selected_methods)
            if len(selected_methods) > 1
            else [""]
        )
        file_names = [
            str(Path(name, file)) for name in subdirectories for file in sweep.FILES
        ]
        with lock_output_directory(output, file_names, overwrite=overwrite):
            with show_progress_and_connect(scheduler, quiet):
                volume = load(files, channels=o.split_list(channels), grid=grid)
                sweeps = [
                    sweep.sweep(volume, m, class_counts, **options)
                    for m in selected_methods
                ]
            for name, method_sweep in zip(subdirectories, sweeps, strict=True):
                method_sweep.save(output / name, overwrite)
                if not quiet:
                    _print_sweep(method_sweep)
    if not quiet:
        print_message(f"Saved in {output}")


def _parse_method(text: str, n_clusters: int | None) -> Method:
    """Parse `text`, of the form ``NAME[:PRESET][:PARAMETER=VALUE]...``."""
    name, *items = text.split(":")
    method_class = type(as_method(name))
    values: dict[str, Any] = {}
    if n_clusters is not None and hasattr(method_class, "n_clusters"):
        values["n_clusters"] = n_clusters
    presets = [item for item in items if "=" not in item]
    if len(presets) > 1:
        raise InputError(f"'{text}' names more than one preset.")
    for key, _, value in (item.partition("=") for item in items if "=" in item):
        values[key.replace("-", "_")] = value
    return (
        method_class.preset(presets[0], **values) if presets else method_class(**values)
    )


def _print_comparison(comparison: compare.Comparison) -> None:
    for note in comparison.notes:
        print_message(note)
    table = comparison.table
    fidelity: dict[str, Any] = {"method": table.index}
    for index in INDICES:
        fidelity[index.upper()] = [
            f"{format_cell(mean)} ± {format_cell(deviation)}".removesuffix(" ± ")
            for mean, deviation in zip(table[index], table[f"{index}_sd"], strict=True)
        ]
    print_table(fidelity, f"Mean and deviation over {PLANES[comparison.axis]} slices")
    overall = table.filter(["classes", "ici", "icc", "mean_dice", "ari", "seconds"])
    print_table(overall.reset_index(), "Whole volume")
    if comparison.overlaps:
        dice = {
            n: overlap.per_class["dice"] for n, overlap in comparison.overlaps.items()
        }
        labels = next(iter(comparison.overlaps.values())).per_class["reference"]
        print_table({"reference label": labels, **dice}, "Dice")
    if len(table) > 1:
        for title, matrix in (
            ("F similarity of RMSE (1 is alike)", comparison.f_test),
            ("Chi-squared similarity (1 is alike)", comparison.chi_squared),
            ("Paired test of RMSE (p-value)", comparison.paired),
        ):
            print_table(matrix.reset_index(), title)


def _print_sweep(method_sweep: sweep.Sweep) -> None:
    titles = method_sweep.titles
    print_table(
        method_sweep.table.rename(columns=titles).reset_index(),
        method_sweep.method.title,
    )
    best = ", ".join(
        f"{titles[name]} {count}" for name, count in method_sweep.best.items()
    )
    print_message(f"Best class count: {best}")
