"""Read a list of subjects from a CSV file, in the dialects that spreadsheets write."""

import csv
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError
from ..core.image_names import parse_image_name
from ..core.limits import MAX_HEADER_BYTES
from ..io.formats import FORMATS, get_format
from ..io.images import can_read

_SUBJECT_HEADING = re.compile(
    r"(subject|participant|patient|case|sub|subj)(id|name)?|id|name"
)
_SESSION_HEADING = re.compile(r"(session|ses|visit)(id)?")
_MASK_HEADING = re.compile(r"mask(file|path)?")
_BRAIN_MASK_HEADING = re.compile(r"brainmask(file|path)?")
_SUMMARY_ROW = re.compile(r"(grand |sub)?totals?|sum|mean|average|median|sd|count|n")
_EMPTY_VALUES = ("", "n/a", "na", "nan", "null", "none", "#n/a", "-")
_NON_PATH_VALUE = re.compile(r"[\W\d]*|yes|no|y|n|x|true|false|ok", re.IGNORECASE)
"""Clinical values, such as "yes" or a score in a column headed PD or T2."""

NumberedRow = tuple[int, list[str]]


@dataclass(frozen=True)
class SubjectListEntry:
    """One row of a subject list.

    Attributes
    ----------
    images
        Paths by column heading.
    mask_column
        The heading of the default mask column; empty if the list has none.
    """

    name: str
    images: dict[str, Path]
    mask: Path | None
    mask_column: str


def read_subject_list(path: Path) -> list[SubjectListEntry]:
    """Read the table at `path`, which has a subject column and one for each image.

    Relative paths start at the table's directory. Columns without paths are ignored.
    """
    header, lines = _read_table(path)
    subject_index, session_index, mask_index = (
        _find_column(header, p)
        for p in (_SUBJECT_HEADING, _SESSION_HEADING, _MASK_HEADING)
    )
    assert subject_index is not None
    mask_index = (
        _find_column(header, _BRAIN_MASK_HEADING) if mask_index is None else mask_index
    )
    mask_column = "" if mask_index is None else header[mask_index]
    other_indices = [
        i
        for i in range(len(header))
        if i not in (subject_index, session_index, mask_index)
    ]
    lines = [
        (line_number, cells)
        for line_number, cells in lines
        if not _SUMMARY_ROW.fullmatch(cells[subject_index].casefold().strip(":"))
        or any(_is_image(path, cells[i]) for i in other_indices)
    ]
    image_indices = [
        i for i in other_indices if any(_is_image(path, cells[i]) for _, cells in lines)
    ]
    for i in (i for i in other_indices if i not in image_indices):
        for line_number, cells in lines:
            if _is_missing_image(path, header[i], cells[i]):
                raise InputError(
                    f"Column '{header[i]}' of '{path}' seems to hold paths, but none "
                    f"leads to an image, such as '{cells[i]}' on line {line_number}; "
                    "correct them, or remove the column."
                )
    if not image_indices:
        raise InputError(f"No column of '{path}' names an image file or directory.")
    names = [header[i].casefold() for i in image_indices]
    for i, name in zip(image_indices, names, strict=True):
        if not name or names.count(name) > 1:
            raise InputError(
                f"Column {i + 1} of '{path}' holds images, and needs a heading of "
                "its own to name their channel."
            )
    entries = []
    for line_number, cells in lines:
        image_paths = {
            header[i]: file
            for i in image_indices
            if (file := _resolve_cell(path, cells[i]))
        }
        if not cells[subject_index] and image_paths:
            raise InputError(f"Line {line_number} of '{path}' has no subject name.")
        if cells[subject_index]:
            name = "_".join(
                cells[i] for i in (subject_index, session_index) if i is not None
            )
            mask_path = (
                None if mask_index is None else _resolve_cell(path, cells[mask_index])
            )
            entries.append(
                SubjectListEntry(
                    name.removesuffix("_"), image_paths, mask_path, mask_column
                )
            )
    return entries


def _read_table(path: Path) -> tuple[list[str], list[NumberedRow]]:
    """Return the header and the rows below it, padded to the header's length."""
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise InputError(f"'{path}' is too large to be a list of subjects.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        candidates = [_parse_from_header(text, delimiter) for delimiter in ",;\t"]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"'{path}' is not a table in UTF-8 text; save it as 'CSV UTF-8'."
        ) from error
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}.") from error
    if "\0" in text:
        raise InputError(
            f"'{path}' is not a table in UTF-8 text; save it as 'CSV UTF-8'."
        )
    if not any(candidates):
        raise InputError(
            f"'{path}' needs a row of headings: 'subject', then one for each channel, "
            "separated by commas, semicolons or tabs."
        )
    (_, header), *lines = max(filter(None, candidates), key=lambda s: len(s[0][1]))
    for line_number, cells in lines:
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {line_number} of '{path}' has more cells than the header; "
                "put quotes around a cell that contains the delimiter."
            )
    lines = [(n, (cells + [""] * len(header))[: len(header)]) for n, cells in lines]
    return header, [(n, cells) for n, cells in lines if cells != header]


def _parse_from_header(text: str, delimiter: str) -> list[NumberedRow]:
    """Return the rows of `text` from the header on, skipping any title above it."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines: list[NumberedRow] = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if lines or (
            sum(map(bool, cells)) > 1
            and _find_column(cells, _SUBJECT_HEADING) is not None
        ):
            lines.append((reader.line_num, cells))
    return lines


def _find_column(header: list[str], pattern: re.Pattern[str]) -> int | None:
    """Return the index of the heading that matches `pattern`, or None.

    Of several, the first is chosen; "id" and headings with "name" have low priority.
    """
    normalized = [re.sub(r"[\W_]", "", heading.casefold()) for heading in header]
    indices = [i for i, word in enumerate(normalized) if pattern.fullmatch(word)]
    return min(
        indices,
        key=lambda i: ("name" in normalized[i], normalized[i] == "id"),
        default=None,
    )


def _resolve_cell(table_path: Path, cell: str) -> Path | None:
    """Return the path in `cell`, or None; add a suffix that Windows may have hidden."""
    # Windows puts quotes around a path that is copied, and backslashes in it.
    text = cell.strip('"').replace("\\", "/")
    if text.casefold() in _EMPTY_VALUES:
        return None
    text = os.fsdecode(text.encode())  # file names are UTF-8 even in an ASCII locale
    file = table_path.absolute().parent / os.path.expanduser(text)  # noqa: PTH111
    if os.path.exists(file) or get_format(file):  # noqa: PTH110
        return file
    suffixes = (*(s for form in FORMATS for s in form.suffixes), ".gz")
    existing_paths = [name for s in suffixes if os.path.exists(name := f"{file}{s}")]  # noqa: PTH110
    return Path(existing_paths[0]) if len(existing_paths) == 1 else file


def _is_image(table_path: Path, cell: str) -> bool:
    file = _resolve_cell(table_path, cell)
    return file is not None and cell.strip("./") != "" and can_read(file)


def _is_missing_image(table_path: Path, heading: str, cell: str) -> bool:
    """Return whether `cell`, which names no readable image, appears to be a path."""
    file = _resolve_cell(table_path, cell)
    if file is None or _NON_PATH_VALUE.fullmatch(cell):
        return False
    if parse_image_name(heading).kind and heading.isalnum():
        return True
    has_existing_parent = file.parent != table_path.absolute().parent and os.path.isdir(  # noqa: PTH112
        file.parent
    )
    return has_existing_parent and not os.path.exists(file)  # noqa: PTH110
