"""``mrclust apply``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import InputError
from ..io.formats import get_format
from ..io.loading import load
from ..model.options import ClusterOptions
from ..results.result import Result
from ..results.storage.loading import is_saved_result
from ..results.storage.serialization import load_model
from ..workflows.apply import apply
from . import options as o


@o.expand_options(ClusterOptions, o.APPLY_OPTION_NAMES)
def command(
    model: Annotated[Path, typer.Argument(help="A model.json, or a result's folder.")],
    files: o.Files,
    output: o.Output,
    mask: o.Mask = None,
    mask_labels: o.MaskLabels = None,
    grid: o.Grid = None,
    *,
    options: dict[str, Any],
    adapt: Annotated[
        bool, typer.Option(help="Match the scan's intensity scale to the model's.")
    ] = True,
    quantitative: o.Quantitative = None,
    reference_region: o.ReferenceRegion = None,
    priors: o.Priors = None,
    maps: o.Maps = None,
    measure: o.Measure = None,
    format: o.Format = "nii.gz",
    report: o.Report = False,
    overwrite: o.Overwrite = False,
    scheduler: o.Scheduler = None,
    quiet: o.Quiet = False,
) -> None:
    """Label images with a saved model. Channels are matched by name."""
    if get_format(model) and not is_saved_result(model):
        raise InputError(f"'{model}' is an image; the model comes first.")
    destination = o.Destination(
        output, o.split_list(maps), measure or [], format, report, overwrite
    )
    load_model(model)  # reject a corrupt model before reading the images

    def apply_model() -> Result:
        return apply(
            model,
            load(files, grid=grid),
            mask=mask,
            mask_labels=o.split_list(mask_labels) or None,
            adapt=adapt,
            quantitative=o.parse_quantitative(quantitative),
            reference_region=reference_region,
            priors=priors,
            **options,
        )

    destination.compute_and_save(apply_model, scheduler, quiet)
