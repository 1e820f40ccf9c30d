"""What a cell or a row of a text table holds."""

import re

Row = tuple[int, list[str]]
"""A line's number, and its cells without the spaces around them. A blank line has none."""

# What data frames write where a number is missing, and spreadsheets' errors in any language: #NV, #¡VALOR!
_MISSING = re.compile(r"(?i:n/?a|null|none)|#(?=.*\w)([^\sa-z]{1,12}|\w+!)")
# "15 m" and "about 1.5", but neither the unit "1/s" nor the name "joint 1".
_SPOILT_NUMBER = re.compile(r"^[-+(]?\d+\b(?!/)|(?<![\w.])\d+[.,]\d")


def number(cell: str) -> float | None:
    try:
        return None if cell.endswith(",") else float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def count_numbers(cells: list[str]) -> int:
    return sum(number(cell) is not None for cell in cells)


def has_value(cells: list[str]) -> bool:
    """A number, or a missing or spoilt one, as opposed to names only."""
    return any(number(cell) is not None or _MISSING.fullmatch(cell) or _SPOILT_NUMBER.search(cell) for cell in cells)


def is_comment(cells: list[str]) -> bool:
    """An id, a colour or a spreadsheet's error may start with # too, but no space follows it."""
    if not cells or not cells[0].startswith("#"):
        return False
    return not cells[0].split()[0].strip("#") or not (any(map(_MISSING.fullmatch, cells)) or count_numbers(cells))


def filled_length(cells: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)
