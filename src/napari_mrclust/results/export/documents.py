"""Write the HTML report, and colour tables for ITK-SNAP and 3D Slicer."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.display import parse_rgb
from ...core.errors import InputError
from ...io.atomic import write_text
from ...io.writing import lock_output_file
from ...model.step import ClassTable
from ..measurements import MeasuredImages

if TYPE_CHECKING:
    from ..result import Result


def export_report(
    result: Result,
    path: Path,
    measure: MeasuredImages,
    subject: str | None,
    overwrite: bool,
) -> Path:
    """Write the report to `path`; see `Result.report` for the parameters."""
    from ..report.page import write_report

    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report '{path}' should end in .html.")
    with lock_output_file(path, overwrite=overwrite, inputs=result.inputs):
        result.get_slice_columns()  # first: it caches the labels for the later passes
        named = replace(result, subject=subject or result.subject)
        return write_report(named, path, result.measure_intensities(measure))


def export_color_table(result: Result, path: Path, overwrite: bool) -> None:
    """Write the colour table to `path`, unless that is an input of `result`."""
    with lock_output_file(path, overwrite=overwrite, inputs=result.inputs):
        write_color_table(path, result.model.classes)


def write_color_table(path: Path, classes: ClassTable) -> None:
    """Write 3D Slicer's format if `path` ends in ``.ctbl``, otherwise ITK-SNAP's."""
    rows = [(c.label, c.name, parse_rgb(c.color)) for c in classes]
    lines = []
    for label, name, (red, green, blue) in [(0, "Clear Label", (0, 0, 0)), *rows]:
        visible = int(label > 0)
        if path.suffix.lower() == ".ctbl":
            token = re.sub(r"\s+", "_", name)
            lines.append(f"{label} {token} {red} {green} {blue} {255 * visible}\n")
        else:
            text = " ".join(name.replace('"', "'").split())
            flags = f"{visible} {visible} {visible}"
            lines.append(f'{label} {red} {green} {blue} {flags} "{text}"\n')
    write_text(path, "".join(lines))
