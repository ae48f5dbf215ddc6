"""``mrclust run``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..algorithms.method import Method
from ..core.errors import InputError
from ..core.grid import Plane, as_axis
from ..io.loading import load
from ..model.options import ClusterOptions
from ..results.result import Result
from ..workflows.cluster import cluster
from . import options as o


@o.expand_options(ClusterOptions)
def run_method(
    method: Method,
    files: o.Files,
    output: o.Output,
    mask: o.Mask = "auto",
    mask_labels: o.MaskLabels = None,
    channels: o.Channels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    slices: Annotated[
        str | None,
        typer.Option(
            metavar="N|START:STOP", help="Fit on these slices only, counted from 0."
        ),
    ] = None,
    axis: Annotated[
        Plane,
        typer.Option(help="The plane of --slices."),
    ] = "axial",
    strokes: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Labels to learn or start from; 0 is unlabelled."
        ),
    ] = None,
    priors: o.Priors = None,
    reference_region: o.ReferenceRegion = None,
    subsegment: Annotated[
        str | None,
        typer.Option(metavar="T[,T]", help="Also split classes at these typicalities."),
    ] = None,
    maps: o.Maps = None,
    measure: o.Measure = None,
    format: o.Format = "nii.gz",
    report: o.Report = False,
    overwrite: o.Overwrite = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    destination = o.Destination(
        output, o.split_list(maps), measure or [], format, report, overwrite
    )
    slice_bounds = o.parse_numbers(slices, int, "--slices", ":")
    if len(slice_bounds) > 2:
        raise InputError(f"--slices takes N or START:STOP, not '{slices}'.")

    def cluster_files() -> Result:
        return cluster(
            load(files, channels=o.split_list(channels), grid=grid),
            method,
            mask=mask,
            mask_labels=o.split_list(mask_labels) or None,
            slices=range(*slice_bounds)
            if len(slice_bounds) == 2
            else slice_bounds[0]
            if slice_bounds
            else None,
            axis=as_axis(axis),
            strokes=strokes,
            priors=priors or None,
            reference_region=reference_region,
            **options,
        ).subsegment(*o.parse_numbers(subsegment, float, "--subsegment"))

    destination.compute_and_save(cluster_files, scheduler, quiet)


command = o.create_method_commands(run_method)
