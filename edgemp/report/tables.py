"""Tables of figures, for every report."""

from collections.abc import Sequence
from typing import NamedTuple

from rich import box
from rich.table import Column, Table
from rich.text import Text

from edgemp.harness.device import NANOSECONDS


class Cells(NamedTuple):
    """This is a table's text, which the terminal and the HTML report share."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def figures_table(first: str, *others: str) -> Table:
    table = Table(Column(first, overflow="fold"), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def as_table(cells: Cells) -> Table:
    table = figures_table(*cells.header)
    for row in cells.rows:
        table.add_row(*map(Text, row))
    return table


def duration(value: float, unit: str) -> str:
    if unit != NANOSECONDS:
        return f"{value:,.0f}"
    if value < 1e3:
        return f"{value:.0f} ns"
    return f"{value / 1e3:.2f} us" if value < 1e6 else f"{value / 1e6:,.2f} ms"
