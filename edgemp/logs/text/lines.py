"""Split a text table into its rows of data."""

import csv
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import charset_normalizer
import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.clocks import as_clock, may_be_clock
from edgemp.logs.columns import Faults, Request, as_names
from edgemp.logs.table import Array, Block, rows_per_block
from edgemp.logs.text.cells import Row, count_numbers, is_comment, number
from edgemp.logs.text.layout import Layout, find_layout
from edgemp.logs.text.numbers import NumberParser

_SAMPLE_BYTES, _SAMPLE_LINES, _FEWEST_SAMPLE_LINES = 2**16, 500, 100
_LONGEST_LINE = 2**21
_STRAY_NULS = 4  # A serial link may leave a few in a sound table, where a binary file has many.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NOT_TEXT = (
    "it is not a text table. Other logs are told by their suffix: .npy, .npz, .parquet, .h5, .ulg, .bag, .mcap or .db3."
)


def text_blocks(path: Path, request: Request, progress: Callable[[float], None]) -> Iterator[Block]:
    if path.is_dir():
        raise EdgempError("it is a folder, and not a ROS 2 bag, which has a metadata.yaml. Give its files one by one.")
    size = path.stat().st_size
    with (
        io.BufferedReader(io.FileIO(path), _SAMPLE_BYTES) as raw,
        io.TextIOWrapper(raw, _encoding(raw.peek()), errors="replace") as text,
    ):
        lines = _lines(text)
        head = list(islice(lines, _FEWEST_SAMPLE_LINES))
        if sum(map(len, head)) < _SAMPLE_BYTES:
            head += islice(lines, _SAMPLE_LINES - _FEWEST_SAMPLE_LINES)
        if "".join(head).rstrip("\0").count("\0") > _STRAY_NULS:
            raise EdgempError(_NOT_TEXT)
        separator = _find_separator(head, request)
        layout = find_layout(list(_rows(head, separator)), separator, request)
        parser = NumberParser(layout, separator, request.faults)
        names = as_names([layout.header[column] for column in layout.columns]) if layout.header else None

        gaps: dict[int, int] = {}
        data = _data(_rows(chain(head, lines), separator), layout, request.faults, gaps, path)
        clocks, count = None, 0
        while block := list(islice(data, rows_per_block(layout.longest))):
            rows = parser.parse(block)
            count += len(block)
            labels = None if layout.run_column is None else _column(block, layout.run_column)
            if clocks is None:
                clocks = _rising_columns(block, layout, labels)
            done = raw.tell() / size if size else 1  # A pipe has no size.
            yield Block(
                rows=rows,
                row_numbers=np.array([line for line, _ in block]),
                rows_in_file=int(count / done),
                names=names,
                run_labels=labels,
                clocks={layout.header[column]: as_clock(_column(block, column)) for column in clocks},
                gaps=dict(gaps),
                header=layout.header,
            )
            gaps.clear()
            progress(done)


def _encoding(start: bytes) -> str:
    whole_characters = start.rstrip(bytes(range(128, 256)))
    # Rows of numbers do not read like a language, so the library judges only whether the bytes decode.
    match = charset_normalizer.from_bytes(
        whole_characters, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS
    ).best()
    if match is None:
        raise EdgempError(_NOT_TEXT)
    return match.encoding


def _lines(text: TextIO) -> Iterator[str]:
    for line in iter(partial(text.readline, _LONGEST_LINE), ""):
        if len(line) == _LONGEST_LINE:
            raise EdgempError(f"it has a line of over {_LONGEST_LINE:,} characters, which is the limit for a table.")
        yield line.lstrip("\ufeff")


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    lines = (line.strip().expandtabs(1) if separator == " " else line.rstrip(" \n") for line in lines)
    is_bare = False

    def ended(text: str) -> str:
        """Also note whether the line's cells need no stripping, which is a large part of reading a long table."""
        nonlocal is_bare
        is_bare = text.isascii() and " " not in text and "\t" not in text and '"' not in text
        return f"{text}\n"

    reader = csv.reader(map(ended, lines), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line:  # A quoted note may have several lines, but not rows of numbers.
                inside = [text.split(separator) for cell in cells for text in cell.splitlines()[1:]]
                if any(len(parts) >= min(2, len(cells)) and count_numbers(parts) for parts in inside):
                    raise csv.Error("a quote is left open")
            yield line, cells if is_bare else list(map(str.strip, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise EdgempError(f"row {line} cannot be read: {error}. Check its quotes.") from error


def _find_separator(head: list[str], request: Request) -> str:
    """Choose the one that shows the names, or else leaves the most digits in numbers. `csv.Sniffer` splits 1,5."""
    lines = [line.strip() for line in head if line.strip() and not line.startswith("# ")]
    names = [name for name in request.wanted if "*" not in name]

    def score(separator: str) -> tuple[bool, int]:
        rows = [cells for line in lines for _, cells in _rows([line], separator)]
        digits = "".join(cell for cells in rows[len(rows) // 2 :] for cell in cells if number(cell) is not None)
        if names and digits and any(request.count_found(cells) == len(request.wanted) for cells in rows[:50]):
            return True, 0
        return False, sum(map(str.isdigit, digits))

    # "1,5" is one number if the model takes one, unless a header names two columns.
    is_one_column = request.width == 1 and all(number(line) is not None for line in lines if "," in line)
    return max("\t;,| " if is_one_column else ",;\t| ", key=score)


def _data(rows: Iterator[Row], layout: Layout, faults: Faults, gaps: dict[int, int], path: Path) -> Iterator[Row]:
    """Yield the rows of data. Skipped lines that may stand for a row are noted in `gaps`, unless they end the table."""
    count = 0
    skipped: list[Row] = []
    left_out: list[int] = []
    for line, cells in rows:
        if line <= layout.heading_lines:
            continue
        if not any(cells) or is_comment(cells):
            skipped.append((line, cells))
            continue
        for skipped_line, skipped_cells in skipped:
            # Between wider rows a blank line is only space, but empty cells are a row whose values are all missing.
            is_missing_row = not any(skipped_cells) and bool(skipped_cells or (layout.longest == 1 and count))
            if not count and layout.heading_lines and not layout.header:
                is_missing_row = False  # A spreadsheet writes the space below a title as empty cells.
            if is_missing_row and faults is not Faults.REFUSE:
                count += 1
                yield skipped_line, skipped_cells
            elif not any(skipped_cells) or _is_commented_row(skipped_cells, layout):
                gaps.setdefault(count, skipped_line)
                left_out += [skipped_line] if is_missing_row else []
        skipped.clear()
        count += 1
        yield line, cells
    if left_out:
        warnings.warn(f"{path}: skipped {len(left_out):,} empty rows, from row {left_out[0]} on.", stacklevel=1)


def _is_commented_row(cells: list[str], layout: Layout) -> bool:
    return count_numbers([cell.lstrip("# ") for cell in cells]) >= len(layout.columns)


def _column(block: list[Row], column: int) -> Array:
    return np.array([cells[column] if column < len(cells) else "" for _, cells in block])


def _rising_columns(block: list[Row], layout: Layout, labels: Array | None) -> list[int]:
    start = block[:_SAMPLE_LINES]
    labels = None if labels is None else labels[:_SAMPLE_LINES]
    return [at for at, name in enumerate(layout.header) if name and may_be_clock(_column(start, at), labels)]
