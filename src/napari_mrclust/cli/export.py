"""``mrclust export``."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import InputError
from ..io.directories import sort_naturally
from ..results.storage.loading import is_saved_result, load_result
from ..workflows.cohort.manifest import TABLE
from ..workflows.cohort.output import read_table
from ..workflows.cohort.review import check_identity, is_cohort, refresh_if_outdated
from . import options as o
from .console import print_message, show_progress_and_connect

_SUBJECT_PLACEHOLDER = "{subject}"


def command(
    folder: Annotated[
        Path, typer.Argument(help="A saved result, or a batch's output.")
    ],
    file: Annotated[
        Path,
        typer.Argument(
            help="Ends in .seg.nrrd, .dcm, .nii.gz or .nii. For a batch, {subject} in "
            "it stands for each subject's folder name."
        ),
    ],
    labels: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Only these labels. By default all."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files of the same name.")
    ] = False,
    quiet: o.Quiet = False,
) -> None:
    """Write saved labels for 3D Slicer, as a DICOM Segmentation or as NIfTI."""
    selected = None if labels is None else o.parse_numbers(labels, int, "--labels")
    subject_directories = _find_subject_directories(folder)
    if subject_directories and _SUBJECT_PLACEHOLDER not in str(file):
        raise InputError(
            f"'{folder}' holds a result for each subject, so put "
            f"{_SUBJECT_PLACEHOLDER} in the name, as in "
            f"'exports/{_SUBJECT_PLACEHOLDER}.seg.nrrd'."
        )
    if subject_directories and is_cohort(folder):
        try:
            with show_progress_and_connect(None, quiet):
                refresh_if_outdated(folder)
        except InputError as error:  # a read-only batch can still be exported
            typer.echo(f"{TABLE} is not up to date: {error}", err=True)
    failure_count = 0
    for directory in subject_directories or [folder]:
        path = Path(str(file).replace(_SUBJECT_PLACEHOLDER, directory.absolute().name))
        try:
            with show_progress_and_connect(None, quiet):
                if subject_directories:
                    check_identity(directory)
                load_result(directory).export(
                    path, labels=selected, overwrite=overwrite
                )
        except InputError as error:
            if not subject_directories:
                raise
            typer.echo(f"{directory.name}: {error}", err=True)
            failure_count += 1
        else:
            if not quiet:
                print_message(f"Wrote {path}")
    if failure_count:
        raise InputError(
            f"{failure_count} of {len(subject_directories)} subjects failed."
        )


def _find_subject_directories(directory: Path) -> list[Path]:
    """Return the result directories in `directory`; for a batch, the completed ones."""
    if not directory.is_dir() or is_saved_result(directory):
        return []
    if not (is_cohort(directory) or (directory / TABLE).exists()):
        return list(filter(is_saved_result, sort_naturally(directory.iterdir())))
    directories = []
    for name, directory_name, _, is_done in read_table(directory):
        if is_done:
            directories.append(directory / Path(directory_name).name)
        else:
            typer.echo(f"{name}: skipped, since {TABLE} has no result.", err=True)
    if not directories:
        raise InputError(f"No subject in '{directory / TABLE}' has the status 'done'.")
    return directories
