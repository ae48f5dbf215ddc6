"""Progress bars, tables and summaries in the terminal."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.errors import InputError
from ..core.progress import watch
from ..io.tables import format_cell
from ..metrics.fidelity import INDICES
from ..results.result import Result


def print_message(text: str) -> None:
    """Print `text` as one line, without interpreting brackets as markup."""
    Console(highlight=False, soft_wrap=True).print(_to_encodable_text(text))


def _to_encodable_text(text: str) -> Text:
    """Replace the characters of `text` that stdout's encoding cannot represent."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(text.encode(encoding, "replace").decode(encoding))


@contextmanager
def show_progress_and_connect(
    scheduler: str | None = None, quiet: bool = False
) -> Iterator[None]:
    """Show progress on a terminal unless `quiet`; connect to `scheduler` if set."""
    with ExitStack() as stack:
        if scheduler is not None:
            stack.enter_context(_connect_to_scheduler(scheduler))
        if sys.stderr.isatty() and not quiet:
            from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TimeElapsedColumn(),
            )
            progress = Progress(*columns, console=Console(stderr=True), transient=True)
            task_id = stack.enter_context(progress).add_task("Reading", total=None)

            def update_progress(stage: str, completed: int, total: int) -> None:
                progress.update(
                    task_id, description=stage, completed=completed, total=total
                )

            stack.enter_context(watch(update_progress))
        yield


def _connect_to_scheduler(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            '--scheduler needs: pip install "napari-mrclust[distributed]"'
        ) from None
    try:
        return Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"No dask scheduler answers at '{address}'.") from error


def print_table(columns: Mapping[Any, Any] | Any, title: str | None = None) -> None:
    """Print a dict of columns, or a DataFrame without its index."""
    table = Table(
        box=box.SIMPLE_HEAD,
        title=title and _to_encodable_text(title),
        title_justify="left",
    )
    for name in columns:
        is_text = any(isinstance(value, str) for value in columns[name])
        table.add_column(
            _to_encodable_text(str(name)), justify="left" if is_text else "right"
        )
    for row in zip(*(columns[name] for name in columns), strict=True):
        table.add_row(*(_to_encodable_text(format_cell(value)) for value in row))
    console = Console(highlight=False)
    if not console.is_terminal:  # a log or a pipe has no width limit
        console.width = 200
    console.print(table)


def print_result(result: Result, directory: Path) -> None:
    """Print a summary of `result`, which was saved in `directory`."""
    volume = result.volume
    print_message(f"{result.title} on {', '.join(volume.names)}: {volume.grid}")
    for line in (*result.notes, *result.trace):
        print_message(f"  {line}")
    if non_finite_count := result.get_tally().non_finite:
        print_message(
            f"  {non_finite_count:,} voxels of the grid lie outside some channel, "
            "or are NaN."
        )
    columns = result.get_class_columns()
    del columns["colour"]
    print_table(columns)
    fidelity, sicm = result.fidelity(), result.sicm()
    scores = [
        f"{name.upper()} {format_cell(getattr(fidelity, name))}" for name in INDICES
    ]
    print_message(f"Fidelity  {'  '.join(scores)} dB")
    print_message(f"SICM      intimacy {sicm.ici:.1f}%  contrast {sicm.icc:.1f}%")
    if result.quality.scores:
        print_message(f"Quality   {result.quality}")
    print_message(f"Saved in {directory}")
    if result.has_structures:
        print_message(
            "The volumes of lobes, nuclei and ventricles are in its structures.csv."
        )
