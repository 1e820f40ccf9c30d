"""Tell from a table's first rows where its data starts and which columns the model takes."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import median_high

from edgemp.errors import EdgempError
from edgemp.tables.cells import is_comment, is_number, is_value
from edgemp.tables.columns import column_named, count_named, warn_taken_in_order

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
    start = _first_data_row(sample, _rows_through_names(sample, names))
    data = [cells for _, cells in sample[start:] if not is_comment(cells)]
    length = median_high(len(cells) for cells in data)
    headers = [_uncommented(cells) for _, cells in sample[:start]]
    first_line = sample[start][0]

    if names and (header := _header_with(names, headers, length)):
        if len(header) < length:
            raise EdgempError(
                f"row {first_line} has {length} cells under a header of {len(header)}."
                " Name every column, and use semicolons between numbers with decimal commas."
            )
        columns = [column_named(name, header) for name in names]
        return Layout(first_line, columns, [], range(length, len(header) + 1))

    header = next((cells for cells in reversed(headers) if len(cells) == length), None)
    empty = [column for column in range(length) if not any("".join(cells[column : column + 1]) for cells in data)]
    empty = [column for column in empty if not (header and header[column])]
    columns = [column for column in range(length) if column not in empty]
    counts_rows = all(cells[0].isdigit() for cells in data)
    if header and not header[0] and columns[0] == 0 and (counts_rows or len(columns) != width):
        columns.pop(0)  # the unnamed index that pandas and R write
    if width not in (None, len(columns)):
        remedy = f"Head them {', '.join(names)}." if names else "Keep just those, or give the model's columns names."
        raise EdgempError(f"row {first_line} has {len(columns)} columns, but {width} are needed. {remedy}")
    if names and header and not header[-1].isdigit():
        warn_taken_in_order(names, "the table")
    return Layout(first_line, columns, empty, range(length, length + 1))


def _rows_through_names(sample: list[Row], names: Sequence[str] | None) -> int:
    """A row with all the names is the header, even if they look like values, as "Na" and "PM 2.5" do."""
    for end, (_, cells) in enumerate(sample, 1):
        if not names or sum(map(is_number, cells)) >= len(names):
            break
        if count_named(names, _uncommented(cells)) == len(names):
            return end
    return 0


def _first_data_row(sample: list[Row], known_headers: int) -> int:
    """Skip titles, notes and headers, but never a row of data that has a fault in it."""
    rows = [[] if index < known_headers or is_comment(cells) else cells for index, (_, cells) in enumerate(sample)]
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
    has_labels = known_headers and not is_number(rows[start][0])  # such as ids or dates, which no note can be told from
    for index in reversed(range(start)):
        cells = rows[index]
        is_full = sum(map(bool, cells)) >= filled
        if is_full and not any(map(is_value, cells)):
            break
        is_note = not counts[index] or (not is_value(cells[0]) and bool(cells[0]))
        if (is_full and len(cells) == len(rows[start])) or not is_note or (has_labels and any(cells[:1])):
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
    has_decimals = bool(re.search("[.,]", "".join(rows[1])))
    if not has_decimals and len(labels) <= 2:
        return False
    is_header = has_decimals and len(labels) > 2
    warnings.warn(
        f"The table's first row, {' '.join(labels)}, could be data or column numbers, and is taken as"
        f" {'a header' if is_header else 'data'}. Give the columns names to settle it.",
        stacklevel=2,
    )
    return is_header


def _uncommented(cells: list[str]) -> list[str]:
    """`numpy.savetxt` writes the header as a comment."""
    return cells[1:] if cells[0] == "#" else [cells[0].lstrip("# "), *cells[1:]]


def _respelled_headers(headers: list[list[str]], names: Sequence[str], length: int) -> Iterator[list[str]]:
    """`numpy.savetxt` takes its header as typed, so its separator may not be the data's."""
    for cells, separator in product(headers, ("[,;|]", r"\s+")):
        header = [cell.strip() for cell in re.split(separator, " ".join(cells))]
        if len(header) == length and count_named(names, header) == len(names):
            yield header


def _header_with(names: Sequence[str], headers: list[list[str]], length: int) -> list[str] | None:
    candidates = [*reversed(headers), *_respelled_headers(headers, names, length)]
    best = max(candidates, key=partial(count_named, names), default=[])
    return best if count_named(names, best) else None
