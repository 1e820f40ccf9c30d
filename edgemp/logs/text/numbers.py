"""Turn a text table's rows of data into numbers, or name the first cell that is wrong or ambiguous."""

import re
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.logs.columns import Faults
from edgemp.logs.text.cells import Row, filled_length, is_missing, number
from edgemp.logs.text.layout import Layout
from edgemp.support.arrays import Float64, as_float32

_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum(me)?|gesamt\w*):?")
_STATISTIC = re.compile(r"(?i)(mean|average|avg|median|std|min|max|mittelwert):?")


class NumberParser:
    """This parses one table block by block, and remembers what the blocks must agree on."""

    def __init__(self, layout: Layout, separator: str, faults: Faults) -> None:
        self._layout, self._separator, self._faults = layout, separator, faults
        self._width = len(layout.columns)
        first = layout.columns[0]
        are_neighbours = layout.columns == list(range(first, first + self._width))
        self._take = itemgetter(slice(first, first + self._width)) if are_neighbours else itemgetter(*layout.columns)
        self._other_columns = sorted(set(range(layout.longest)) - set(layout.columns))
        self._decimal_mark = ""
        self._count, self._sums = 0, np.zeros(self._width)

    def parse(self, block: list[Row]) -> Float64:
        cells: list[str] = []
        for row in block:
            cells += self._taken(row)
        try:
            values = np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            values = np.array(list(map(number, cells)), np.float64)
            self._check_for_headers(block)
        is_finite = np.isfinite(as_float32(values, "the table"))
        if self._faults is not Faults.KEEP_ALL:
            for index in np.flatnonzero(~is_finite).tolist():
                self._check_cell(block, cells, index)
        self._check_decimal_marks(block, cells, is_finite)
        rows = values.reshape(-1, self._width)
        self._check_for_summaries(block, rows)
        return rows

    def _taken(self, row: Row) -> Sequence[str]:
        """Return the row's chosen cells. If a row of the wrong length is to be kept, they are all empty."""
        line, cells = row
        layout = self._layout
        stray = [column + 1 for column in layout.empty_columns if any(cells[column : column + 1])]
        if len(cells) < layout.shortest:
            cause = f"{len(cells) + 1} is empty: the row ends early, or the file is cut short. Complete or remove it"
        elif stray or any(cells[layout.longest :]):
            cause = f"{min(stray or [filled_length(cells)])} lies beyond the table. Look for a stray comma or separator"
        else:
            taken: Sequence[str] = self._take(cells)
            return taken
        if any(cells) and self._faults is not Faults.KEEP_ALL:
            raise EdgempError(f"row {line}, column {cause}.")
        return ("",) * self._width

    def _refusal(self, block: list[Row], cells: list[str], index: int, cause: str) -> EdgempError:
        column = self._layout.columns[index % self._width]
        place = f"row {block[index // self._width][0]}, column {column + 1}"
        heading = f" The column is {self._layout.header[column]!r}." if self._layout.header else ""
        fault = f"{place}: {cells[index][:40]!r} {cause}." if cells[index] else f"{place} is empty."
        return EdgempError(fault + heading)

    def _check_cell(self, block: list[Row], cells: list[str], index: int) -> None:
        """Refuse a cell that gave no finite number, unless it is only missing and that is allowed."""
        is_number = number(cells[index]) is not None
        if self._faults is Faults.REFUSE or not (is_number or is_missing(cells[index])):
            needed = "finite in float32" if is_number else "a plain number"
            raise self._refusal(block, cells, index, f"is not {needed}. Repair it or remove that row")

    def _check_for_headers(self, block: list[Row]) -> None:
        """Files that were joined may have their columns in different orders, so the rows below cannot be kept."""
        header = self._layout.header
        names = set(filter(None, header))
        for line, cells in block:
            if names and cells[: len(header)] != header and names.issubset(cells):
                raise EdgempError(f"row {line} is a header with another order. Give each table as a file of its own.")

    def _check_decimal_marks(self, block: list[Row], cells: list[str], is_finite: NDArray[np.bool_]) -> None:
        text = "".join(cells)
        if not any(mark in text for mark in ".," if mark != self._decimal_mark):
            return
        marked = [at for at, cell in enumerate(cells) if is_finite[at] and ("." in cell or "," in cell)]
        if marked and not self._decimal_mark:
            self._decimal_mark = "," if "," in cells[marked[0]] else "."
            column = cells[marked[0] % self._width :: self._width]
            # Semicolons come with either decimal mark, so there only whole numbers among the others raise a doubt.
            is_doubtful = any(map(str.isdecimal, column)) if self._separator == ";" else self._decimal_mark == ","
            if is_doubtful and all(_THOUSANDS.fullmatch(cells[at]) for at in marked):
                cause = "may have a mark for decimals or thousands. Remove it, or add a decimal"
                raise self._refusal(block, cells, marked[0], cause)
        if others := [at for at in marked if self._decimal_mark not in cells[at]]:
            cause = "makes numbers hold both points and commas. Use one, and only for decimals"
            raise self._refusal(block, cells, others[0], cause)

    def _check_for_summaries(self, block: list[Row], rows: Float64) -> None:
        """A spreadsheet's row of totals or means would pass for data, so its label or its sum gives it away."""
        words = {cells[at] for at in self._other_columns for _, cells in block if at < len(cells) and cells[at] >= "A"}
        labels = set(filter(_TOTAL.fullmatch, words)) - set(block[0][1])
        if statistics := set(filter(_STATISTIC.fullmatch, block[-1][1])):
            # A word that the rows above use too is a category, such as a mode called "max".
            labels |= statistics.difference(*(cells for _, cells in block[:-4] or block[:1]))
        self._count += len(rows)
        self._sums += np.nan_to_num(rows, posinf=0, neginf=0).clip(-1e100, 1e100).sum(axis=0)
        is_long_enough = self._count > 4 + 4 // self._width  # In a shorter table, a row may be a sum by chance.
        if labels or (is_long_enough and rows[-1].all() and np.allclose(self._sums / 2, rows[-1], 1e-4, 0)):
            line = next((line for line, cells in block if labels.intersection(cells)), block[-1][0])
            raise EdgempError(f"row {line} looks like a total or a summary of the rows above. Remove it.")
