"""Write CSV files, and format table cells for display."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .atomic import write_text

if TYPE_CHECKING:
    import pandas as pd


def write_csv(path: Path, columns: Mapping[Any, Any] | pd.DataFrame) -> None:
    """Write a dict of columns, or a DataFrame without its index."""
    text = io.StringIO()
    rows = zip(*(columns[name] for name in columns), strict=True)
    csv.writer(text).writerows([map(_format_csv_cell, row) for row in (columns, *rows)])
    # Excel reads UTF-8 only after a byte-order mark. The mark confuses other readers,
    # so it is omitted from ASCII files.
    content = text.getvalue()
    write_text(path, content if content.isascii() else "\ufeff" + content)


def _format_csv_cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run it as a formula.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.9g}"
    return value


def format_cell(value: object) -> str:
    """Format `value` for display with about four digits; NaN gives an empty string."""
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if not isinstance(value, float | np.floating):
        return str(value)
    magnitude = abs(float(value))
    if np.isnan(magnitude):
        return ""
    return format(
        value, ",.1f" if magnitude >= 100 else ".2f" if magnitude >= 1 else ".3g"
    )
