"""Options that several commands share, and options generated from records."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..algorithms import methods
from ..algorithms.method import Method
from ..core.errors import InputError
from ..core.limits import MAX_CLASSES
from ..core.parameters import Parameter, parameters
from ..core.records import Record
from ..io.writing import lock_output_directory
from ..model.maps import MAP_SPECS
from ..results.result import Result
from ..results.storage.saving import RESERVED_FILENAMES, check_format
from .console import print_result, show_progress_and_connect

type Command = Callable[..., None]

APPLY_OPTION_NAMES = ("align", "supervoxels")
"""The fields of `ClusterOptions` that `apply` also takes."""

Files = Annotated[
    list[Path],
    typer.Argument(help="Image files or folders: the channels."),
]
Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")
]
Mask = Annotated[
    str | None,
    typer.Option(
        "--mask", metavar="M", help="auto, none, head, brain, or a mask file."
    ),
]
MaskLabels = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help="Only these labels of the mask, or these segments of a .seg.nrrd.",
    ),
]
Channels = Annotated[
    str | None,
    typer.Option(metavar="A,B", help="Use only these channels, in this order."),
]
Grid = Annotated[
    str | None,
    typer.Option(
        "--grid", metavar="CHANNEL", help="Resample onto this channel, not the first."
    ),
]
Contrasts = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help="t1, t2, pd, flair or t1ce for each channel, where the atlas cannot tell.",
    ),
]
Maps = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help=f"More maps to write, of: {', '.join(MAP_SPECS)}.",
    ),
]
Priors = Annotated[
    list[Path] | None,
    typer.Option(
        "--prior", metavar="FILE", help="For gmm: one probability map per class."
    ),
]
Measure = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE", help="A further image to measure in each class; may repeat."
    ),
]
Quantitative = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help="Channels that are not matched, or none. By default those named like ADC.",
    ),
]
ReferenceRegion = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The tissue on which apply matches two scans."),
]
Format = Annotated[str, typer.Option(help="nii.gz, nii, nrrd or ome.zarr.")]
Report = Annotated[bool, typer.Option("--report", help="Also write report.html.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier result.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on this dask.distributed cluster."),
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only errors.")]


@dataclass(frozen=True)
class Destination:
    """The arguments of `Result.save`, validated before any computation."""

    directory: Path
    maps: list[str]
    measure: list[Path]
    format: str
    report: bool
    overwrite: bool

    def __post_init__(self) -> None:
        check_format(self.format)
        for path in self.measure:
            if not path.expanduser().exists():
                raise InputError(f"'{path}' does not exist.")

    def compute_and_save(
        self, compute_result: Callable[[], Result], scheduler: str | None, quiet: bool
    ) -> None:
        """Call `compute_result` with progress shown, then save and print the result."""
        with (
            lock_output_directory(
                self.directory, RESERVED_FILENAMES, overwrite=self.overwrite
            ),
            show_progress_and_connect(scheduler, quiet),
        ):
            result = compute_result()
            result.save(
                self.directory,
                maps=self.maps,
                measure=self.measure,
                format=self.format,
                report=self.report,
                overwrite=self.overwrite,
            )
        if not quiet:
            print_result(result, self.directory)


def split_list(text: str | None) -> list[str]:
    """Return the stripped items of the comma-separated `text`; none for None."""
    return [item.strip() for item in text.split(",")] if text else []


def parse_numbers[T](
    text: str | None, convert: Callable[[str], T], flag: str, separator: str = ","
) -> list[T]:
    """Split `text` at `separator` and `convert` each item; errors name `flag`."""
    try:
        return [convert(item) for item in text.split(separator)] if text else []
    except ValueError:
        raise InputError(
            f"{flag} takes numbers joined by '{separator}', not '{text}'."
        ) from None


def parse_class_counts(text: str) -> range:
    """Return the inclusive range of class counts in ``--sweep FIRST:LAST``."""
    bounds = parse_numbers(text, int, "--sweep", ":")
    if len(bounds) != 2 or not 2 <= bounds[0] <= bounds[1] <= MAX_CLASSES:
        raise InputError(
            f"--sweep takes FIRST:LAST from 2 to {MAX_CLASSES}, such as 2:10, "
            f"not '{text}'."
        )
    return range(bounds[0], bounds[1] + 1)


def parse_quantitative(text: str | None) -> list[str] | None:
    """Return the channels in ``--quantitative``; None selects them by name."""
    return [] if text == "none" else split_list(text) or None


def expand_options(
    record: type[Record], names: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that replaces the parameter `options` with generated flags.

    There is one flag for each field of `record`, or for each of `names`. The command
    receives their values in `options`, as keyword arguments for a workflow.
    """
    fields = [f for f in parameters(record) if names is None or f.name in names]

    def decorate_command(handler: Command) -> Command:
        @wraps(handler)
        def run_command(*args: Any, **values: Any) -> None:
            options = {f.name: _parse_value(f, values.pop(f.name)) for f in fields}
            handler(*args, options=options, **values)

        signature = inspect.signature(handler).parameters
        index = list(signature).index("options")
        declarations = list(signature.values())
        declarations[index : index + 1] = map(_declare_option, fields)
        return _set_signature(run_command, declarations)

    return decorate_command


def _format_flag(field: Parameter) -> str:
    return f"--{field.name.replace('_', '-')}"


def _declare_option(field: Parameter) -> inspect.Parameter:
    """Return the typer parameter for `field` of an options record."""
    flag, help_text = _format_flag(field), field.help.text
    if field.type is bool and field.choices:  # --name, --no-name, or else the default
        return _create_keyword(field.name, bool, typer.Option(help=help_text))
    if field.type is bool and not field.default:
        option = typer.Option(flag, help=help_text)
        return _create_keyword(field.name, bool, option, default=False)
    if field.type is tuple:
        option = typer.Option(metavar="N,N,...", help=help_text)
        return _create_keyword(field.name, str, option)
    return _create_keyword(
        field.name, _get_value_type(field), typer.Option(help=help_text), field.default
    )


def _parse_value(field: Parameter, value: Any) -> object:
    """Convert the command-line `value` of `field`; None gives the field's default."""
    if field.type is tuple:
        value = parse_numbers(value, int, _format_flag(field)) or None
    return field.default if value is None else value


def create_method_commands(handler: Command) -> typer.Typer:
    """Create a command group with one subcommand for each clustering method.

    A subcommand has the method's parameters and those of `handler`, except its first,
    in which `handler` receives the configured method.
    """
    group = typer.Typer(subcommand_metavar="METHOD [ARGS]...")
    for name, method_class in methods().items():
        summary = f"{method_class.title}. {inspect.getdoc(method_class)}"
        group.command(
            name, help=summary.splitlines()[0], short_help=method_class.title
        )(_create_method_command(method_class, handler))
    return group


def _create_method_command(method_class: type[Method], handler: Command) -> Command:
    fields = parameters(method_class)

    def run_command(preset: str | None = None, **values: Any) -> None:
        # These flags default to None, so that only explicit ones override a preset.
        overrides = {
            field.name: value
            for field in fields
            if (value := values.pop(field.name)) is not None
        }
        if preset is None:
            handler(method_class(**overrides), **values)
        else:
            handler(method_class.preset(preset, **overrides), **values)

    method_options = [
        _create_keyword(
            field.name,
            _get_value_type(field),
            typer.Option(help=f"{field.help.text}  [default: {field.default}]"),
        )
        for field in fields
    ]
    if method_class.presets:
        option = typer.Option(help="Start from these settings.")
        preset = _create_keyword("preset", Literal[tuple(method_class.presets)], option)
        method_options.insert(0, preset)
    _, inputs, output, *others = inspect.signature(handler).parameters.values()
    return _set_signature(run_command, [inputs, output, *method_options, *others])


def _get_value_type(field: Parameter) -> Any:
    return Literal[field.choices] if field.choices else field.type


def _create_keyword(
    name: str, value_type: Any, option: object, default: object = None
) -> inspect.Parameter:
    """Return a keyword parameter that is annotated with the typer `option`."""
    annotation = Annotated[value_type | None if default is None else value_type, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _set_signature(
    command: Command, declarations: Sequence[inspect.Parameter]
) -> Command:
    """Make typer read `declarations` as the keyword parameters of `command`."""
    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in declarations]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in keywords}
    return command
