"""``mrclust batch``."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..algorithms.method import Method
from ..core.errors import InputError
from ..io.label_maps import parse_labels
from ..model.options import ClusterOptions, TissueOptions
from ..workflows.cohort.batch import batch
from ..workflows.cohort.manifest import INDEX, MANIFEST_DIRECTORY, MODEL, TABLE
from ..workflows.cohort.table import get_review_reasons
from . import options as o
from .console import print_message, print_table, show_progress_and_connect

if TYPE_CHECKING:
    import pandas as pd

Source = Annotated[
    Path, typer.Argument(help="A BIDS folder, a folder of subjects, or a CSV list.")
]
Mask = Annotated[
    str | None,
    typer.Option(
        "--mask",
        metavar="M",
        help="auto, none, head or brain; or a file name or pattern to look for in "
        "each subject's folder, in which {subject} is its name.",
    ),
]
ReferenceRegion = Annotated[
    str | None,
    typer.Option(
        metavar="M",
        help="With one model for all, match scans on this region, found as --mask is.",
    ),
]
Measure = Annotated[
    str | None,
    typer.Option(
        metavar="A,B", help="Images to measure in each class, not to cluster."
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", help="Subjects at a time.  [default: one per core, up to 8]"
    ),
]
Adapt = Annotated[
    bool, typer.Option(help="With one model for all, match each scan's intensities.")
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Do every subject again, instead of resuming."),
]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="DIR", help="Where to write.  [required]"),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only print who has which files.")
]
_MAX_PRINTED_SUBJECTS = 40
"""Largest number of subjects for which the summary prints a table."""
_MAX_PRINTED_CLASSES = 6
"""Largest number of classes for which that table has a volume column each."""


@o.expand_options(ClusterOptions)
def _run_method(
    method: Method,
    source: Source,
    output: Output = None,
    pooled: Annotated[
        bool,
        typer.Option(
            "--pooled", help="Fit one model on all, so that classes mean the same."
        ),
    ] = False,
    refit: Annotated[
        bool,
        typer.Option(
            "--refit", help="With --pooled, replace the model of an earlier run."
        ),
    ] = False,
    sweep: Annotated[
        str | None,
        typer.Option(
            metavar="FIRST:LAST",
            help="With --pooled, the class counts to score, or none.  [default: 2:8]",
        ),
    ] = None,
    adapt: Adapt = True,
    quantitative: o.Quantitative = None,
    reference_region: ReferenceRegion = None,
    mask: Mask = None,
    mask_labels: o.MaskLabels = None,
    channels: o.Channels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    measure: Measure = None,
    jobs: Jobs = None,
    maps: o.Maps = None,
    format: o.Format = "nii.gz",
    report: o.Report = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    arguments = dict(locals())
    if sweep is not None:
        arguments["sweep"] = (
            [] if sweep == "none" else list(o.parse_class_counts(sweep))
        )
    if not pooled:
        if not adapt or sweep or quantitative:
            raise InputError("--no-adapt, --quantitative and --sweep need --pooled.")
        del arguments["adapt"], arguments["sweep"], arguments["quantitative"]
    _run_batch(**arguments)


command = o.create_method_commands(_run_method)


@command.command("tissues", short_help="CSF, grey and white matter")
@o.expand_options(TissueOptions)
def _run_tissues(
    source: Source,
    output: Output = None,
    mask: Mask = None,
    mask_labels: o.MaskLabels = None,
    contrasts: o.Contrasts = None,
    lesion_mask: Annotated[
        str | None,
        typer.Option(
            metavar="M",
            help="Lesions to leave out of the fit, found as --mask is.",
        ),
    ] = None,
    channels: o.Channels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    measure: Measure = None,
    jobs: Jobs = None,
    maps: o.Maps = None,
    format: o.Format = "nii.gz",
    report: o.Report = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    """Name CSF, grey and white matter in every subject, with their volumes."""
    arguments = dict(locals())
    arguments["contrasts"] = o.split_list(contrasts) or None
    _run_batch(method="tissues", **arguments)


@command.command("apply", short_help="A saved model")
@o.expand_options(ClusterOptions, o.APPLY_OPTION_NAMES)
def _run_model(
    source: Source,
    model: Annotated[
        Path, typer.Option("--model", help="A model.json, or a result's folder.")
    ],
    output: Output = None,
    adapt: Adapt = True,
    quantitative: o.Quantitative = None,
    reference_region: ReferenceRegion = None,
    mask: Mask = None,
    mask_labels: o.MaskLabels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    measure: Measure = None,
    jobs: Jobs = None,
    maps: o.Maps = None,
    format: o.Format = "nii.gz",
    report: o.Report = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    """Label every subject with a saved model. Channels are matched by name."""
    arguments = dict(locals())
    _run_batch(method=arguments.pop("model"), **arguments)


def _run_batch(
    source: Path,
    output: Path | None,
    maps: str | None,
    scheduler: str | None,
    quiet: bool,
    measure: str | None,
    options: dict[str, Any],
    channels: str | None = None,
    **arguments: Any,
) -> None:
    """Call `batch` with `options` and `arguments`; raise if any subject fails."""
    options |= arguments
    if labels := parse_labels(o.split_list(options.pop("mask_labels", None)) or None):
        options["mask_labels"] = labels
    if output is None and not options["dry_run"]:
        raise InputError("--output is required, unless --dry-run is given.")
    # A dry run needs a path, but writes nothing.
    output = output or source / MANIFEST_DIRECTORY
    if "quantitative" in options:
        options["quantitative"] = o.parse_quantitative(options["quantitative"])
    with show_progress_and_connect(scheduler, quiet):
        table = batch(
            source,
            output=output,
            maps=o.split_list(maps),
            channels=o.split_list(channels),
            measure=o.split_list(measure),
            **options,
        )
    failed = table[table["error"] != ""]
    if options["dry_run"]:
        _print_subject_files(table, source)
    elif not quiet:
        _print_summary(table, output)
    for name, error in zip(failed["subject"], failed["error"], strict=True):
        typer.echo(f"{name}: {error}", err=True)
    if len(failed):
        outcome = "would fail" if options["dry_run"] else "failed"
        raise InputError(f"{len(failed)} of {len(table)} subjects {outcome}.")


def _print_subject_files(table: pd.DataFrame, source: Path) -> None:
    root = source.absolute() if source.is_dir() else source.absolute().parent
    for row in table.to_dict("records"):
        print_message(row.pop("subject"))
        del row["error"]
        width = max(len(str(name)) for name in row)
        for name, file in row.items():
            if file:
                print_message(
                    f"  {name:{width}}  {file.removeprefix(f'{root}{os.sep}')}"
                )
    print_message(f"{len(table)} subject{'s' * (len(table) > 1)}; nothing was written.")


def _print_summary(table: pd.DataFrame, output: Path) -> None:
    volume_columns = list(table.loc[:, "total mL":"voxels"])[:-1]
    volume_columns = (
        volume_columns
        if len(volume_columns) <= _MAX_PRINTED_CLASSES + 1
        else volume_columns[:1]
    )
    completed = table[table["status"] == "done"]
    if 0 < len(completed) <= _MAX_PRINTED_SUBJECTS:
        print_table(completed[["subject", *volume_columns, "psnr", "ici"]])
    for name, warning in zip(
        completed["subject"], get_review_reasons(dict(completed)), strict=True
    ):
        if warning:
            print_message(f"{name}: {warning}")
    if table.attrs["is_model_reused"]:
        print_message(
            f"Kept {output / MODEL}; --refit fits it again on the present subjects."
        )
    resumed_count = table.attrs["resumed"]
    resumed_note = f" ({resumed_count} from an earlier run)" * bool(resumed_count)
    print_message(
        f"{len(completed)} of {len(table)} subjects done{resumed_note}; "
        f"see {output / TABLE}"
    )
    print_message(f"Check them in {output / INDEX}")
