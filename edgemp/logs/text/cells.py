"""Tell what a cell or a row of a text table holds."""

import re

Row = tuple[int, list[str]]
"""A row is a line's number, and its cells without the spaces around them. A blank line has no cells."""

# These are what data frames write where a number is missing, and spreadsheets' errors in any language: #NV, #¡VALOR!
_MISSING = re.compile(r"(?i:n/?a|<na>|null|none)|#(?=.*\w)([^\sa-z]{1,12}|\w+!)")
# This finds "15 m", "about 1.5" and "ERR", but neither the unit "1/s" nor the name "joint 1".
_SPOILT_NUMBER = re.compile(r"^[-+(]?\d+\b(?!/)|(?<![\w.])\d+[.,]\d|^ERR(OR)?$")
_UNIT = re.compile(r"|-|[\[(].*[\])]|.*[/°%²^].*|[kMcmuµn]?(m|s|g|N|Nm|V|A|W|J|K|T|Pa|Hz|rad|bar)|deg\w*|rpm|sec|min|h")
_FLAGS = {"true": 1.0, "false": 0.0}


def number(cell: str) -> float | None:
    try:
        return None if cell.endswith(",") else float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return _FLAGS.get(cell.lower())


def is_missing(cell: str) -> bool:
    return not cell or bool(_MISSING.fullmatch(cell))


def count_numbers(cells: list[str]) -> int:
    return sum(number(cell) is not None for cell in cells)


def has_value(cells: list[str]) -> bool:
    """Return whether the row holds a number, even a missing or spoilt one, rather than only names."""
    return any(number(cell) is not None or _MISSING.fullmatch(cell) or _SPOILT_NUMBER.search(cell) for cell in cells)


def are_units(cells: list[str]) -> bool:
    """Return whether most cells look like units, as those of a second heading row often do."""
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)


def is_comment(cells: list[str]) -> bool:
    """An id, a colour or a spreadsheet's error may start with # too, but no space follows it."""
    if not cells or not cells[0].startswith("#"):
        return False
    return not cells[0].split()[0].strip("#") or not (any(map(_MISSING.fullmatch, cells)) or count_numbers(cells))


def filled_length(cells: list[str]) -> int:
    """Count the cells up to the last one that is not empty."""
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)
