"""Tell from a table's first rows where its data starts and which columns the model takes."""

import re
import warnings
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from edgemp.errors import EdgempError
from edgemp.tables.cells import Row, count_numbers, filled_length, has_value, is_comment
from edgemp.tables.columns import column_named, count_named, warn_taken_in_order


class Layout(NamedTuple):
    heading_lines: int
    columns: list[int]  # of each value that the model takes, in the model's order
    shortest: int
    longest: int
    empty_columns: Sequence[int] = ()


def find_layout(sample: list[Row], separator: str, width: int | None, names: Sequence[str]) -> Layout:
    rows = [row for row in sample if any(row[1])]
    start = _heading_rows(rows, names)
    data = [cells for _, cells in rows[start:] if not is_comment(cells)]
    if not any(map(count_numbers, data)):
        raise EdgempError("no row of numbers was found. Save the table as CSV with plain numbers, or as a .npy file.")
    heading_lines = max((line for line, cells in rows[:start] if not is_comment(cells)), default=0)
    length = median_high(map(filled_length, data))

    # `numpy.savetxt` writes the header as a comment, and as typed: its separator may not be the data's.
    headers = [[cells[0].lstrip("# "), *cells[1 : filled_length(cells)]] for _, cells in reversed(rows[:start])]
    texts = [separator.join(cells).strip() for cells in headers]
    retyped = [re.split(pattern, text) for text in texts for pattern in (r"\s*[,;|\t]\s*", r"\s+")]
    fitting = [cells for cells in retyped if len(cells) == len(data[0])]
    header = max(fitting + headers, key=lambda cells: count_named(names, cells), default=[])
    # Names beyond ASCII that match nothing were probably saved in another encoding.
    if count_named(names, header) or not ("".join(names).isascii() or "".join(texts).isascii()):
        columns = [column_named(name, header) for name in names]
        shortest = len(header) if separator == " " else min(length, len(header))  # spaces cannot show an empty cell
        return Layout(heading_lines, columns, max(shortest, max(columns) + 1), len(header))

    header = next((cells for cells in headers + fitting if len(cells) == length), [])
    empty = [at for at in range(length) if not any(any(cells[at : at + 1]) for cells in (header, *data))]
    columns = [column for column in range(length) if column not in empty]
    is_unnamed = header[:1] == [""] and columns[0] == 0 and separator != " "
    if is_unnamed and (len(columns) != width or all(cells[0].isdigit() for cells in data)):
        columns.pop(0)  # the index that pandas and R write
    if width is not None and width != len(columns):
        remedy = (
            "Keep just those, or name them: --input-names or --output-names."
            if len(columns) > width
            else "Add the missing ones."
        )
        remedy = f"Head them {', '.join(names)}." if names else remedy
        raise EdgempError(f"row {rows[start][0]} has {len(columns)} columns, but {width} are needed. {remedy}")
    if names and header and not header[-1].isdigit():
        warn_taken_in_order(names, "the table")
    return Layout(heading_lines, columns, length, length, empty)


def _heading_rows(rows: list[Row], names: Sequence[str]) -> int:
    """How many rows are titles, notes, names and units. A row of data with a fault in it is none of those."""
    table = [[] if is_comment(cells) else cells for _, cells in rows]
    shapes = [(filled_length(cells), count_numbers(cells)) for cells in table]
    length, numbers = median_high([shape for shape in shapes if shape[1]] or [(1, 1)])
    is_text = [size >= length and not has_value(cells) for cells, (size, _) in zip(table, shapes, strict=True)]
    typical = shapes.index((length, numbers)) if (length, numbers) in shapes else 0
    # Names head a table even if they look like values, as "Na" and "400" do, or follow a note like "Rate,100".
    above = rows if (length, numbers) == (2, 1) else rows[: typical + 1]
    named = [at for at, (_, row) in enumerate(above) if count_named(names, [c.lstrip("# ") for c in row]) == len(names)]
    titled = [at for at in range(typical) if is_text[at] and not (at and is_text[at - 1])]
    start = 1 + (named[0] if names and named else max(titled, default=-1))
    has_header = start > 0
    for (line, _), cells, (size, count) in zip(rows[start:], table[start:], shapes[start:], strict=True):
        is_note = size != length and any(cells[:1]) and not (count and has_value(cells[:1]))
        is_units = any(cells[length > 1 :]) and not has_value(cells)
        if cells and not (is_units if has_header else is_note):
            break
        if cells and (has_header or count):
            warnings.warn(f"Row {line} of the table is taken as a heading, not as data.", stacklevel=1)
        start += 1
    return start + (not has_header and _is_numbering(rows[start:]))


def _is_numbering(rows: list[Row]) -> bool:
    """Rising whole numbers above rows that have none may be names, such as wavelengths or pandas' 0, 1, 2."""
    if len(rows) < 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in rows[0][1] if cell):
        return False
    (line, first), *below = rows
    labels = [int(cell) for cell in first if cell]
    is_count = labels == list(range(len(labels)))
    if is_count and not first[0] and below[0][1][0]:  # above an index column
        return True
    stands_out = not any(cell.lstrip("-").isdecimal() for _, cells in below for cell in cells)
    doubt = f"row {line}, {' '.join(first)[:40]}, could be data or a header. Put a row of names above the data."
    if is_count and len(labels) > 2:
        warnings.warn(f"The table's {doubt} It is taken as {'a header' if stands_out else 'data'}.", stacklevel=1)
        return stands_out
    if stands_out and (is_count or (len(below) > 1 and len(labels) > 1 and labels == sorted(set(labels)))):
        raise EdgempError(doubt)
    return False
