"""Tell from a table's first rows where its data starts, what its header is, and which columns to take."""

import re
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from edgemp.errors import EdgempError
from edgemp.logs.columns import HOW_TO_CHOOSE, Request
from edgemp.logs.text.cells import Row, are_units, count_numbers, filled_length, has_value, is_comment, is_missing


class Layout(NamedTuple):
    heading_lines: int
    header: list[str]
    """It is empty if the table has no names."""
    columns: list[int]
    """These are the positions of the values to take, in the order in which they are needed."""
    run_column: int | None
    shortest: int
    """A row with fewer cells than this ends early."""
    longest: int
    empty_columns: Sequence[int] = ()


def find_layout(sample: list[Row], separator: str, request: Request) -> Layout:
    rows = [row for row in sample if any(row[1])]
    start = _count_heading_rows(rows, request)
    data = [cells for _, cells in rows[start:] if not is_comment(cells)]
    if not any(map(count_numbers, data)):
        raise EdgempError("no row of numbers was found. Save the table as CSV with plain numbers, or as a .npy file.")
    heading_lines = max((line for line, cells in rows[:start] if not is_comment(cells)), default=0)
    length = median_high(map(filled_length, data))

    headings = [cells for _, cells in reversed(rows[:start])]
    candidates = [header for cells in headings for header in _readings(cells, separator, len(data[0]))]
    header = max(candidates, key=request.count_found, default=[])
    if not request.count_found(header):
        header = _likeliest_header(headings, separator, length, len(data[0]))
    run_column = request.find_run_column(header)
    if request.patterns or (request.names and header):
        columns = request.choose(header)
        shortest = len(header) if separator == " " else min(length, len(header))  # Spaces cannot show an empty cell.
        return Layout(heading_lines, header, columns, run_column, max(shortest, max(columns) + 1), len(header))

    longest = max(length, len(header))
    empty = [at for at in range(longest) if not any(any(cells[at : at + 1]) for cells in (header, *data))]
    columns = [column for column in range(longest) if column not in empty and column != run_column]
    first_is_unnamed = separator != " " and any(cells[:1] == [""] for cells in (header, *headings[:1]))
    first_counts_rows = all(cells[0].isdigit() for cells in data)
    if first_is_unnamed and 0 in columns and (len(columns) != request.width or first_counts_rows):
        columns.remove(0)  # That is the index which pandas and R write.
    if request.width is None and header:
        columns = [column for column in columns if not _is_text(column, data)]
    if not columns or request.width not in (None, len(columns)):
        remedy = HOW_TO_CHOOSE if header else "Put a row of names above them, or keep just those."
        raise EdgempError(
            f"row {rows[start][0]} has {len(columns)} columns, but {request.width or 'some'} are needed."
            f" {remedy if len(columns) > (request.width or 0) else 'Add the missing ones.'}"
        )
    return Layout(heading_lines, header, columns, run_column, max(length, columns[-1] + 1), longest, empty)


def _readings(cells: list[str], separator: str, row_length: int) -> list[list[str]]:
    """List the ways to read a heading as names. `numpy.savetxt` writes it as a comment, with any separator."""
    as_split = [cells[0].lstrip("# "), *cells[1 : filled_length(cells)]]
    text = separator.join(as_split).strip()
    retyped = (re.split(pattern, text) for pattern in (r"\s*[,;|\t]\s*", r"\s+"))
    return [*(names for names in retyped if len(names) == row_length), as_split]


def _likeliest_header(headings: list[list[str]], separator: str, length: int, row_length: int) -> list[str]:
    """Choose the lowest heading that names each column, unless it holds the units of a heading above it."""
    headers: list[list[str]] = []
    for cells in sorted(headings, key=is_comment):
        if is_comment(cells) and headers:
            break
        # A title may have as many words as the table has columns, so only a comment is split anew.
        readings = _readings(cells, separator, row_length)[0 if is_comment(cells) else -1 :]
        headers += [names for names in readings if _could_name(names, cells, length, row_length)][:1]
    names = (cells for cells in headers if not are_units(cells) and len(set(cells)) > min(1, len(cells) - 1))
    return next(names, headers[-1] if headers else [])


def _could_name(names: list[str], cells: list[str], length: int, row_length: int) -> bool:
    if is_comment(cells):
        return len(names) == length and not has_value(names)
    return length <= len(names) <= max(row_length, length + 1) and count_numbers(names) < len(list(filter(None, names)))


def _is_text(column: int, data: list[list[str]]) -> bool:
    cells = [cell for row in data for cell in row[column : column + 1] if not is_missing(cell)]
    return bool(cells) and not count_numbers(cells)


def _count_heading_rows(rows: list[Row], request: Request) -> int:
    """Count the rows of titles, notes, names and units. A row of data with a fault in it is none of those."""
    table = [[] if is_comment(cells) else cells for _, cells in rows]
    shapes = [(filled_length(cells), count_numbers(cells)) for cells in table]
    usual_shape = median_high([shape for shape in shapes if shape[1]] or [(1, 1)])
    length = usual_shape[0]
    first_usual = shapes.index(usual_shape) if usual_shape in shapes else 0

    # The wanted names head a table even if they look like values, as "Na" and "400" do.
    # Notes such as "Rate,100" look just like the rows of a table with a label and one number.
    above = rows if usual_shape == (2, 1) else rows[: first_usual + 1]
    named = [at for at, (_, cells) in enumerate(above) if _has_all_names(cells, request)]
    is_text = [size >= length and not has_value(cells) for cells, (size, _) in zip(table, shapes, strict=True)]
    text_starts = [at for at in range(first_usual) if is_text[at] and not (at and is_text[at - 1])]
    start = 1 + (named[0] if named else max(text_starts, default=-1))

    has_header = start > 0
    for cells, (size, numbers) in zip(table[start:], shapes[start:], strict=True):
        is_note = size != length and any(cells[:1]) and not (numbers and has_value(cells[:1]))
        is_units = any(cells[1:] if length > 1 else cells) and not has_value(cells)
        if cells and not (is_units if has_header else is_note):
            break
        start += 1
    return start + (not has_header and _is_numbering(rows[start:]))


def _has_all_names(cells: list[str], request: Request) -> bool:
    if not request.wanted or (request.patterns and count_numbers(cells) and "*" in "".join(request.patterns)):
        return False  # A pattern such as "*" would match a row of data too.
    return request.count_found([cell.lstrip("# ") for cell in cells]) == len(request.wanted)


def _is_numbering(rows: list[Row]) -> bool:
    """Return whether the first row is pandas' 0, 1, 2. Other rising whole numbers may be names, so they are refused."""
    if len(rows) < 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in rows[0][1] if cell):
        return False
    (line, first), *below = rows
    labels = [int(cell) for cell in first if cell]
    is_count = labels == list(range(len(labels)))
    if is_count and not first[0] and below[0][1][0]:  # It stands above an index column.
        return True
    stands_out = not any(cell.lstrip("-").isdecimal() for _, cells in below for cell in cells)
    is_long_count = is_count and len(labels) > 2
    if is_long_count and stands_out:
        return True
    is_rising = len(below) > 1 and len(labels) > 1 and labels == sorted(set(labels))
    if is_long_count or (stands_out and (is_count or is_rising)):
        raise EdgempError(
            f"row {line}, {' '.join(first)[:40]}, could be data or a header. Put a row of names above the data."
        )
    return False
