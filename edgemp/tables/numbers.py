"""Turn a text table's rows of data into numbers, or name the first cell that is wrong or ambiguous."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32, as_float32
from edgemp.tables.cells import Row, filled_length, number
from edgemp.tables.layout import Layout

BLOCK_VALUES = 2**16
_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum(me)?|gesamt\w*):?")
_STATISTIC = re.compile(r"(?i)(mean|average|avg|median|std|min|max|mittelwert):?")


def number_blocks(data: Iterator[Row], layout: Layout, separator: str, keep_going: bool) -> Iterator[Float32]:
    width, mark, count, sums = len(layout.columns), "", 0, np.zeros(len(layout.columns))

    def fault(index: int, cause: str) -> EdgempError:
        place = f"row {block[index // width][0]}, column {layout.columns[index % width] + 1}"
        return EdgempError(f"{place}: {cells[index][:40]!r} {cause}." if cells[index] else f"{place} is empty.")

    while block := list(islice(data, max(1, BLOCK_VALUES // width))):
        cells = [cell for row in block for cell in _taken(row, layout, keep_going)]
        rows = as_float32(np.array(list(map(number, cells)), float), "the table").reshape(-1, width)
        is_finite = np.isfinite(rows).ravel()
        if not keep_going and not is_finite.all():
            index = int(is_finite.argmin())
            cause = "a plain number" if number(cells[index]) is None else "finite in float32"
            raise fault(index, f"is not {cause}. Repair it or remove that row")

        has_new_mark = any(each in "".join(cells) for each in {".", ","} - {mark})
        marked = [at for at, cell in enumerate(cells if has_new_mark else ()) if is_finite[at] and {".", ","} & {*cell}]
        if marked and not mark:
            mark, column = "," if "," in cells[marked[0]] else ".", cells[marked[0] % width :: width]
            # Semicolons come with either decimal mark, so there only whole numbers among the others raise a doubt.
            is_doubtful = any(map(str.isdecimal, column)) if separator == ";" else mark == ","
            if is_doubtful and all(_THOUSANDS.fullmatch(cells[at]) for at in marked):
                raise fault(marked[0], "may have a mark for decimals or thousands. Remove it, or add a decimal")
        if others := [at for at in marked if mark not in cells[at]]:
            raise fault(others[0], "makes numbers hold both points and commas. Use one, and only for decimals")

        last, words = block[-1][1], {cell for _, row in block for cell in row if cell >= "A"}
        # A word that the rows above use too is a category, such as a mode called "max".
        labels = set(filter(_STATISTIC.fullmatch, last)).difference(*(row for _, row in block[:-4] or block[:1]))
        labels |= {*filter(_TOTAL.fullmatch, words)} - {*block[0][1]}
        count, sums = count + len(rows), sums + np.nan_to_num(rows).sum(0, float)
        if labels or (count > 4 + 4 // width and rows[-1].all() and np.allclose(sums / 2, rows[-1], 1e-4, 0)):
            line = next((line for line, row in block if labels.intersection(row)), block[-1][0])
            raise EdgempError(f"row {line} looks like a total or a summary of the rows above. Remove it.")
        yield rows


def _taken(row: Row, layout: Layout, keep_going: bool) -> list[str]:
    line, cells = row
    stray = [column + 1 for column in layout.empty_columns if any(cells[column : column + 1])]
    if len(cells) < layout.shortest:
        cause = f"{len(cells) + 1} is empty: the row ends early. Complete or remove it"
    elif stray or any(cells[layout.longest :]):
        cause = f"{min(stray or [filled_length(cells)])} lies beyond the table. Look for a stray comma or separator"
    else:
        return [cells[column] for column in layout.columns]
    if not keep_going:
        raise EdgempError(f"row {line}, column {cause}.")
    return [""] * len(layout.columns)
