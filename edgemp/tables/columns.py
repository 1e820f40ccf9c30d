"""Match the columns of a table or a data frame to a bundle's names."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from edgemp.errors import EdgempError


def labels_of(values: Any) -> list[Any]:
    """The columns of a data frame, or the index of one of its rows. Other values have none."""
    if hasattr(values, "columns"):
        return list(values.columns)
    return list(values.keys()) if hasattr(values, "iloc") else []


def by_name(values: Any, names: Sequence[str] | None, what: str) -> Any:
    """A data frame's columns in the order of `names`. Other values come back as they are."""
    labels = labels_of(values) if names else []
    if not names or not any(isinstance(label, str) for label in labels):
        return values
    header = list(map(str, labels))
    if not count_named(names, header):
        warn_taken_in_order(names, what)
        return values
    try:
        return values[[labels[column_named(name, header)] for name in names]]
    except EdgempError as error:
        raise EdgempError(f"{what}: {error}") from None


def count_named(names: Sequence[str], header: Sequence[str]) -> int:
    cells = set(map(_loosely, header))
    return sum(_loosely(name) in cells for name in names)


def column_named(name: str, header: list[str]) -> int:
    exact = [column for column, cell in enumerate(header) if cell == name]
    matches = exact or [column for column, cell in enumerate(header) if _loosely(cell) == _loosely(name)]
    if not matches:
        raise EdgempError(f"no column is named {name!r}; the header has {header}. Add or rename that column.")
    if len(matches) > 1:
        raise EdgempError(f"columns {matches[0] + 1} and {matches[1] + 1} are both named {name!r}. Rename one.")
    return matches[0]


def warn_taken_in_order(names: Sequence[str], what: str) -> None:
    warnings.warn(
        f"No column of {what} has one of the names {', '.join(names)}, so they are taken in order.", stacklevel=3
    )


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name)).casefold()
