"""Stream the numbers of a text table."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32, as_float32
from edgemp.tables.cells import is_comment, is_number, respelled, trimmed
from edgemp.tables.layout import Layout, Row, find_layout

SAMPLE_LINES = 500
_SEPARATORS = (",", ";", "\t", " ", "|")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def text_blocks(
    path: Path, width: int | None, names: Sequence[str] | None, block_values: int
) -> Iterator[tuple[Float32, float]]:
    size = path.stat().st_size
    with path.open("rb") as raw, io.TextIOWrapper(raw, "utf-8-sig", errors="replace", newline="") as file:
        head = list(islice(file, SAMPLE_LINES))
        separator = _find_separator(head, width)
        sample = list(_rows(head, separator))
        layout = find_layout(sample, width, names)
        _check_commas_are_decimal(sample, layout, separator)
        kept = 0 if separator == " " else layout.lengths.start  # between spaces, an empty cell cannot be seen
        data = (row for row in _rows(chain(head, file), separator, kept) if _is_data(row, layout))
        marks: set[str] = set()
        while block := list(islice(data, max(1, block_values // len(layout.columns)))):
            yield _numbers(block, layout, marks), raw.tell() / size if size else 0  # a pipe has no size


def _rows(lines: Iterable[str], separator: str, kept: int = 0) -> Iterator[Row]:
    """Empty cells at the end of a row are dropped, unless they are among the first `kept`."""
    if separator == " ":
        lines = (line.expandtabs(1) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for written in reader:
            if cells := trimmed(written):
                yield reader.line_num, cells + [""] * (min(len(written), kept) - len(cells))
    except csv.Error as error:
        raise EdgempError(f"row {reader.line_num} cannot be read ({error}). Save the table as UTF-8 CSV.") from error


def _find_separator(head: list[str], width: int | None) -> str:
    """The one that leaves the most digits inside numbers. `csv.Sniffer` would split at decimal commas."""
    lines = [line for line in head if any(map(str.isdigit, line))]
    below_titles = lines[len(lines) // 2 :]

    def digits_in_numbers(separator: str) -> int:
        numbers = (cell for _, cells in _rows(below_titles, separator) for cell in cells if is_number(cell))
        return sum(map(str.isdigit, "".join(numbers)))

    best = max(_SEPARATORS, key=digits_in_numbers)
    if best == "," and width == 1 and digits_in_numbers(";") == digits_in_numbers(","):
        # "1,5" is one number if the model takes one, unless a header names two columns.
        has_two_names = any(len(cells) == 2 and not is_number(cells[0]) for _, cells in _rows(head, ","))
        return "," if has_two_names else ";"
    return best


def _is_data(row: Row, layout: Layout) -> bool:
    line, cells = row
    return line >= layout.first_line and not is_comment(cells)


def _check_commas_are_decimal(sample: list[Row], layout: Layout, separator: str) -> None:
    rows = [row for row in sample if _is_data(row, layout)]
    if separator == ";" and layout.lengths.start > 1:
        return  # the spreadsheets that write semicolons also write decimal commas
    cells = list(_cells(rows, layout))
    with_comma = [(place, cell) for place, cell in cells if "," in cell]
    if 0 < len(with_comma) < len(cells) and all(_THOUSANDS.fullmatch(cell) for _, cell in with_comma):
        place, cell = with_comma[0]
        raise EdgempError(f"{place}: the comma in {cell!r} may mark decimals or thousands. Write it without a comma.")


def _cells(rows: list[Row], layout: Layout) -> Iterator[tuple[str, str]]:
    """Each cell that the model takes, after the words that say where it is."""
    for line, cells in rows:
        for column in layout.columns:
            yield f"row {line}, column {column + 1}", cells[column] if column < len(cells) else ""


def _numbers(block: list[Row], layout: Layout, marks: set[str]) -> Float32:
    """Convert a whole block at once, and look at single cells only to name a fault."""
    for row in block:
        _check_length(row, layout)
    try:
        text = "\0".join([cells[column] for _, cells in block for column in layout.columns])
        values = as_float32(list(map(float, respelled(text).split("\0"))), "the table")
        rows = values.reshape(len(block), len(layout.columns))
    except (IndexError, ValueError):
        raise _first_fault(block, layout, marks) from None
    found = marks | {mark for mark in ".," if mark in text}
    if len(found) > 1 or not np.isfinite(rows).all():
        raise _first_fault(block, layout, marks)
    marks |= found
    return rows


def _check_length(row: Row, layout: Layout) -> None:
    line, cells = row
    if len(cells) < layout.lengths.start:
        raise EdgempError(f"row {line}, column {len(cells) + 1} is empty: the row ends early. Complete or remove it.")
    if len(cells) not in layout.lengths:
        raise EdgempError(
            f"row {line}, column {len(cells)} lies beyond the table's {layout.lengths[-1]} columns."
            " Look for a stray separator or a decimal comma."
        )
    for column in layout.empty_columns:
        if cells[column]:
            raise EdgempError(f"row {line}, column {column + 1} is filled, unlike the rows above. Repair that row.")


def _first_fault(block: list[Row], layout: Layout, marks: set[str]) -> EdgempError:
    for place, cell in _cells(block, layout):
        if not cell:
            return EdgempError(f"{place} is empty. Fill it in or remove that row.")
        if not is_number(cell):
            return EdgempError(f"{place}: {cell[:40]!r} is not a plain number. Repair it or remove that row.")
        if not np.isfinite(as_float32(float(respelled(cell)), place)).all():
            return EdgempError(f"{place}: {cell[:40]!r} is not finite in float32. Repair it or remove that row.")
        marks |= {mark for mark in ".," if mark in cell}
        if len(marks) > 1:
            return EdgempError(
                f"{place}: with {cell[:40]!r}, numbers hold both points and commas."
                " Use one decimal mark, and none for thousands."
            )
    raise AssertionError("the block has no fault")
