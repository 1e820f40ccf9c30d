"""Tell from a table's first rows where its data starts and which columns the model takes."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high

from edgemp.errors import EdgempError
from edgemp.tables.cells import is_comment, is_number, is_value

Row = tuple[int, list[str]]
"""A line's number, and its trimmed cells, of which there is at least one."""


@dataclass(frozen=True)
class Layout:
    first_line: int
    columns: list[int]
    """The position of each value that the model takes, in the model's order."""
    empty_columns: list[int]
    lengths: range
    """How many cells a row may have."""


def find_layout(sample: list[Row], width: int | None, names: Sequence[str] | None) -> Layout:
    start = _first_data_row(sample)
    data = [cells for _, cells in sample[start:] if not is_comment(cells)]
    length = median_high(len(cells) for cells in data)
    headers = [_uncommented(cells) for _, cells in sample[:start]]
    first_line = sample[start][0]

    if names and (header := _header_with(names, headers)):
        if len(header) < length:
            raise EdgempError(
                f"row {first_line} has {length} cells under a header of {len(header)}."
                " Name every column, and use semicolons between numbers with decimal commas."
            )
        columns = [_column_named(name, header) for name in names]
        return Layout(first_line, columns, [], range(length, len(header) + 1))

    header = next((cells for cells in reversed(headers) if len(cells) == length), None)
    empty = [column for column in range(length) if not any("".join(cells[column : column + 1]) for cells in data)]
    empty = [column for column in empty if not (header and header[column])]
    columns = [column for column in range(length) if column not in empty]
    if header and not header[0] and columns[0] == 0 and len(columns) != width:
        columns.pop(0)  # the unnamed index that pandas and R write
    if width not in (None, len(columns)):
        remedy = f"Head them {', '.join(names)}." if names else "Keep just those, or give the model's columns names."
        raise EdgempError(f"row {first_line} has {len(columns)} columns, but {width} are needed. {remedy}")
    if names and header and not header[-1].isdigit():
        warnings.warn(
            f"No column of the table has one of the names {', '.join(names)}, so they are taken in order.", stacklevel=2
        )
    return Layout(first_line, columns, empty, range(length, length + 1))


def _first_data_row(sample: list[Row]) -> int:
    """Skip titles, notes and headers, but never a row of data that has a fault in it."""
    rows = [[] if is_comment(cells) else cells for _, cells in sample]
    counts = [sum(map(is_number, cells)) for cells in rows]
    if not any(counts):
        raise EdgempError(
            "no row of numbers was found. Save the table as UTF-8 text, with plain numbers"
            " between commas, semicolons, tabs or spaces, or as a .npy file."
        )
    if _starts_with_column_numbers(rows):
        return 1
    usual = median_high(count for count in counts if count)
    start = next(index for index, count in enumerate(counts) if count >= usual)
    filled = sum(map(bool, rows[start]))
    for index in reversed(range(start)):
        cells = rows[index]
        is_full = sum(map(bool, cells)) >= filled
        if is_full and not any(map(is_value, cells)):
            break
        is_note = not counts[index] or (not is_value(cells[0]) and bool(cells[0]))
        if (is_full and len(cells) == len(rows[start])) or not is_note:
            start = index
    return start


def _starts_with_column_numbers(rows: list[list[str]]) -> bool:
    """pandas heads unnamed columns 0, 1, 2 and so on, which could also be data."""
    cells = rows[0]
    labels = [cell for cell in cells if cell]
    if len(rows) == 1 or not (cells and rows[1]) or labels != [str(number) for number in range(len(labels))]:
        return False
    if not cells[0] and len(rows[1]) == len(cells) and rows[1][0].isdigit():  # above an index column
        return True
    if not re.search("[.,]", "".join(rows[1])):
        return False
    is_header = len(labels) > 2
    warnings.warn(
        f"The table's first row, {' '.join(labels)}, could be data or column numbers, and is taken as"
        f" {'a header' if is_header else 'data'}. Give the columns names to settle it.",
        stacklevel=2,
    )
    return is_header


def _uncommented(cells: list[str]) -> list[str]:
    """`numpy.savetxt` writes the header as a comment."""
    return cells[1:] if cells[0] == "#" else [cells[0].lstrip("# "), *cells[1:]]


def _header_with(names: Sequence[str], headers: list[list[str]]) -> list[str] | None:
    wanted = set(map(_loosely, names))
    best = max(reversed(headers), key=lambda cells: len(wanted.intersection(map(_loosely, cells))), default=[])
    return best if wanted.intersection(map(_loosely, best)) else None


def _column_named(name: str, header: list[str]) -> int:
    exact = [column for column, cell in enumerate(header) if cell == name]
    matches = exact or [column for column, cell in enumerate(header) if _loosely(cell) == _loosely(name)]
    if not matches:
        raise EdgempError(f"no column is named {name!r}; the header has {header}. Add or rename that column.")
    if len(matches) > 1:
        raise EdgempError(f"columns {matches[0] + 1} and {matches[1] + 1} are both named {name!r}. Rename one.")
    return matches[0]


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name)).casefold()
