"""``mrclust recognize``: build a codebook, or look images up in one."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import InputError
from ..core.grid import Plane, as_axis
from ..io.loading import load
from ..io.tables import write_csv
from ..io.writing import check_output_file, lock_output_file
from ..workflows.recognition.codebook import Codebook, Scale
from ..workflows.recognition.recognize import RecognitionOptions, recognize
from . import options as o
from .console import print_message, print_table, show_progress_and_connect

command = typer.Typer()


@command.command()
def build(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Pictures, or folders whose subfolders name the labels. With "
            "--slices, the channels of one volume."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The codebook.")
    ],
    slices: Annotated[
        Plane | None, typer.Option(help="Learn a volume's slices in this plane.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="ROWS,COLUMNS", help="Resize to this.")
    ] = None,
    scale: Annotated[
        Scale, typer.Option(help="Each image on its own scale, or one for all.")
    ] = "image",
    color: Annotated[
        bool, typer.Option("--color", help="Keep the colours of pictures.")
    ] = False,
    overwrite: o.Overwrite = False,
    quiet: o.Quiet = False,
) -> None:
    """Build a codebook from labelled pictures, or from a volume's slices."""
    image_shape: Any = tuple(o.parse_numbers(size, int, "--size")) or None
    if image_shape and len(image_shape) != 2:
        raise InputError(f"--size takes ROWS,COLUMNS, not '{size}'.")
    with (
        lock_output_file(output, overwrite=overwrite, inputs=files),
        show_progress_and_connect(quiet=quiet),
    ):
        if slices is None:
            codebook = Codebook.from_images(
                files, size=image_shape, scale=scale, color=color
            )
        else:
            codebook = Codebook.from_slices(
                files, as_axis(slices), size=image_shape, scale=scale
            )
        codebook.save(output, overwrite)
    if not quiet:
        print_message(f"Saved {codebook} in {output}")


@command.command()
@o.expand_options(RecognitionOptions)
def query(
    codebook: Annotated[Path, typer.Argument(help="A file that build wrote.")],
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Pictures to recognise. With --slice, the channels of one volume."
        ),
    ],
    slice_index: Annotated[
        int | None,
        typer.Option("--slice", metavar="N", help="Take this slice, counted from 0."),
    ] = None,
    axis: Annotated[
        Plane | None, typer.Option(help="The plane of --slice, if not the codebook's.")
    ] = None,
    *,
    options: dict[str, Any],
    top: Annotated[int, typer.Option(min=1, help="Labels to print per image.")] = 5,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CSV", help="Write the full rankings."),
    ] = None,
    overwrite: o.Overwrite = False,
    quiet: o.Quiet = False,
) -> None:
    """Name the best match for each image, with ranked adequacies."""
    inputs = [codebook, *files]
    if output is not None:
        check_output_file(output, overwrite=overwrite, inputs=inputs)
    loaded_codebook = Codebook.load(codebook)
    images: dict[str, Any] = (
        {str(file): file for file in files}
        if slice_index is None
        else {f"{files[0]}, slice {slice_index}": load(files)}
    )
    with show_progress_and_connect(quiet=quiet):
        rankings = {
            name: recognize(
                loaded_codebook,
                image,
                slice_index=slice_index,
                axis=None if axis is None else as_axis(axis),
                **options,
            ).columns()
            for name, image in images.items()
        }
    table: dict[str, list[Any]] = {}
    for name, ranking in rankings.items():
        for key, column in {"image": [name] * len(ranking["rank"]), **ranking}.items():
            table.setdefault(key, []).extend(column)
        if not quiet:
            prefix = "" if loaded_codebook.axis is None else "slice "
            print_message(f"{name}: {prefix}{ranking['label'][0]}")
            print_table({key: column[:top] for key, column in ranking.items()})
    if output is not None:
        with lock_output_file(output, overwrite=overwrite, inputs=inputs):
            write_csv(output.expanduser(), table)
