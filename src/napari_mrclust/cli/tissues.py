"""``mrclust tissues``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..io.loading import load
from ..model.options import TissueOptions
from ..results.result import Result
from ..workflows.tissues import segment_tissues
from . import options as o


@o.expand_options(TissueOptions)
def command(
    files: o.Files,
    output: o.Output,
    mask: o.Mask = "brain",
    mask_labels: o.MaskLabels = None,
    contrasts: o.Contrasts = None,
    lesion_mask: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Known lesions, to leave out of the fit."),
    ] = None,
    channels: o.Channels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    maps: o.Maps = None,
    measure: o.Measure = None,
    format: o.Format = "nii.gz",
    report: o.Report = False,
    overwrite: o.Overwrite = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    """Label CSF (1), grey matter (2) and white matter (3) in a brain scan.

    This is research software, and no medical device.
    """
    destination = o.Destination(
        output, o.split_list(maps), measure or [], format, report, overwrite
    )

    def segment_files() -> Result:
        return segment_tissues(
            load(files, channels=o.split_list(channels), grid=grid),
            mask,
            lesion_mask=lesion_mask,
            mask_labels=o.split_list(mask_labels) or None,
            contrasts=o.split_list(contrasts) or None,
            **options,
        )

    destination.compute_and_save(segment_files, scheduler, quiet)
