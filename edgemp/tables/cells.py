"""What a cell of a text table holds."""

import re

# What spreadsheets and data frames write where a number is missing.
_GAP = re.compile(r"(?i:n/?a|null|none)|#[A-Z/0]+[!?]|#N/A|#{3,}")
# "15 m" and "about 1.5", but neither the unit "1/s" nor the name "joint 1".
_SPOILT_NUMBER = re.compile(r"^[-+(]?\d+\b(?!/)|(?<![\w.])\d+[.,]\d")


def respelled(text: str) -> str:
    """A number as `float` reads it."""
    return text.replace(",", ".").replace("\N{MINUS SIGN}", "-")


def is_number(cell: str) -> bool:
    try:
        float(respelled(cell))
    except ValueError:
        return False
    return not cell.endswith(",")


def is_value(cell: str) -> bool:
    """A number or a spoilt one, as opposed to a column's name."""
    return is_number(cell) or bool(_GAP.fullmatch(cell) or _SPOILT_NUMBER.search(cell))


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not _GAP.fullmatch(cells[0])


def trimmed(cells: list[str]) -> list[str]:
    """Without the spaces around each cell, and without the empty cells at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
