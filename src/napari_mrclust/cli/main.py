"""The entry point, which imports only the requested command."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from .. import __version__
from ..core.errors import InputError

COMMANDS = {
    "run": "Cluster images with one method, and save maps, tables and the model.",
    "tissues": "Name CSF, grey and white matter in a brain scan, with their volumes.",
    "apply": "Label images with a saved model.",
    "compare": "Score several methods, or several class counts, on the same images.",
    "recognize": "Find the known image that is most like a new one.",
    "batch": "Run a method, or tissues, on a whole cohort.",
    "export": "Write saved labels for 3D Slicer, or as a DICOM Segmentation.",
    "view": "Open images or a saved result in napari.",
    "demo": "Cluster a generated head phantom, and show the result.",
}
"""Summaries by name; module ``cli.<name>`` has `command`, a function or a group."""


def entry() -> None:
    """Run ``mrclust`` as a process of its own."""
    # Importing numba creates many long-lived objects. A short command would spend a
    # fifth of its time scanning them in garbage collection, during import and at exit.
    if sys.argv[1:2] not in (["batch"], ["view"], ["demo"]):
        gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    main()


def main(argv: Sequence[str] | None = None, width: int | None = None) -> None:
    """Run ``mrclust``; help is as wide as the terminal unless `width` is given."""
    args = list(sys.argv[1:] if argv is None else argv)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "max_content_width": 100,
        },
    )
    app.callback(help="Cluster multispectral MR volumes.")(_declare_global_options)
    for name, summary in COMMANDS.items():
        is_requested = args[:1] == [name]
        command = (
            import_module(f".{name}", __package__).command
            if is_requested
            else _stub_command
        )
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(command)
    try:
        _check_method_position(args)
        app(args, prog_name="mrclust", terminal_width=width)
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {str(error) or 'There is not enough memory.'}", file=sys.stderr)
        sys.exit(1)


def _check_method_position(args: list[str]) -> None:
    """Raise an error with a usage example if `args` misplaces the method's name."""
    first, second, *_ = *args, "--help", "--help"
    if first.startswith("-") or (first in COMMANDS and first not in ("run", "batch")):
        return
    from ..algorithms import methods

    names = [*methods(), *["tissues", "apply"] * (first == "batch")]
    if first in names or (first in COMMANDS and second not in (*names, "-h", "--help")):
        command = first if first in COMMANDS else "run"
        raise InputError(
            f"Name the method after '{command}', as in: mrclust {command} fcm INPUT "
            f"-o DIR. The methods are {', '.join(names)}."
        )


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"napari-mrclust {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: bool = typer.Option(
        False,
        "--version",
        callback=_print_version,
        is_eager=True,
        help="Show the version.",
    ),
) -> None:
    pass


def _stub_command() -> None:
    """Stand in for a command that is only listed in the help, and so not imported."""
