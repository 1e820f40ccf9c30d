"""Split a text table into its rows of data."""

import csv
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import charset_normalizer

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32
from edgemp.tables.cells import Row, count_numbers, is_comment, number
from edgemp.tables.columns import count_named
from edgemp.tables.layout import Layout, find_layout
from edgemp.tables.numbers import number_blocks
from edgemp.tables.pairing import Gaps, Pairing

_SAMPLE_BYTES, _SAMPLE_LINES = 2**16, 500
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def text_blocks(
    path: Path, width: int | None, names: Sequence[str], pairing: Pairing, keep_going: bool
) -> Iterator[tuple[Float32, float]]:
    size = path.stat().st_size
    with io.BufferedReader(io.FileIO(path), _SAMPLE_BYTES) as raw:
        start = raw.peek().rstrip(bytes(range(128, 256)))  # without half a character at its end
        fits = charset_normalizer.from_bytes(start, threshold=9, cp_isolation=_ENCODINGS)
        # Take the first that decodes it, however odd it looks: the library's favourite can be cp1252 for UTF-8.
        encoding = min((fit.encoding for fit in fits), key=_ENCODINGS.index, default="utf_8")
        text = io.TextIOWrapper(raw, encoding, errors="replace")
        lines = (line.lstrip("\ufeff") for line in text)
        head = list(islice(lines, _SAMPLE_LINES))
        separator = _find_separator(head, width, names)
        layout = find_layout(list(_rows(head, separator)), separator, width, names)
        data = _data(_rows(chain(head, lines), separator), layout, path, pairing, keep_going)
        for rows in number_blocks(data, layout, separator, keep_going):
            yield rows, raw.tell() / size if size else 0  # a pipe has no size


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    lines = (line.strip().expandtabs(1) if separator == " " else line.rstrip(" \n") for line in lines)
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:  # a quoted note may have several lines, but they are not rows of numbers
                inside = [text.split(separator) for cell in cells for text in cell.splitlines()[1:]]
                if any(len(parts) >= min(2, len(cells)) and count_numbers(parts) for parts in inside):
                    raise csv.Error("a quote is left open")
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise EdgempError(f"row {line} cannot be read: {error}. Check its quotes.") from error


def _find_separator(head: list[str], width: int | None, names: Sequence[str]) -> str:
    """The first that shows the names, or else leaves the most digits in numbers. `csv.Sniffer` splits 1,5 in two."""
    lines = [line.strip() for line in head if line.strip() and not line.startswith("# ")]

    def merit(separator: str) -> tuple[bool, int]:
        rows = [cells for line in lines for _, cells in _rows([line], separator)]
        digits = "".join(cell for cells in rows[len(rows) // 2 :] for cell in cells if number(cell) is not None)
        is_named = bool(names and digits) and any(count_named(names, cells) == len(names) for cells in rows[:50])
        return is_named, 0 if is_named else sum(map(str.isdigit, digits))

    # "1,5" is one number if the model takes one, unless a header names two columns.
    is_one_column = width == 1 and all(number(line) is not None for line in lines if "," in line)
    return max("\t;,| " if is_one_column else ",;\t| ", key=merit)


def _data(rows: Iterator[Row], layout: Layout, path: Path, pairing: Pairing, keep_going: bool) -> Iterator[Row]:
    count, lost = 0, []
    gaps: Gaps = {}
    for line, cells in (row for row in rows if row[0] > layout.heading_lines):
        if not is_comment(cells) and (any(cells) or (cells and keep_going)):
            count += 1
            yield line, cells
        elif not any(cells) or count_numbers([cell.lstrip("# ") for cell in cells]) >= len(layout.columns):
            gaps[line] = count
            lost += [line] if cells or layout.longest == 1 else []  # between wider rows, a blank line is just space
    pairing.add(path, count, gaps)
    if lost := [line for line in lost if gaps[line] < count]:
        warnings.warn(f"{path}: skipped {len(lost):,} empty or commented rows, from row {lost[0]} on.", stacklevel=1)
