"""Choose the columns of a file or a data frame, by a bundle's names or by a user's names and patterns."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.table import Array

_NAMES_SHOWN = 12
HOW_TO_CHOOSE = "Choose them with --columns or --truth-columns, or with `columns` in edgemp.Log.read."


class Faults(Enum):
    """These are the ways to treat a cell that holds no usable number."""

    REFUSE = "It is an error."
    KEEP_MISSING = "A missing value becomes NaN, and any other fault is an error."
    KEEP_ALL = "It becomes NaN, and so does a row of the wrong length."


@dataclass(frozen=True)
class Request:
    """A request says what to read from a file. Without patterns or names, it asks for every numeric column."""

    patterns: Sequence[str] = ()
    """These are the user's choice of columns. They take precedence over the bundle's `names`."""
    names: Sequence[str] = ()
    width: int | None = None
    run_column: str | None = None
    needs_run_column: bool = True
    faults: Faults = Faults.KEEP_MISSING
    vector_is_row: bool = True
    """If the width does not settle it, this says whether a one-dimensional array is a row or a column."""
    times: Array | None = None
    """The topics of a bag or a ULog are read at these times, in place of those of the first column."""

    @property
    def wanted(self) -> Sequence[str]:
        return self.patterns or self.names

    def count_found(self, cells: Sequence[str]) -> int:
        """Count the wanted names or patterns that these cells would match, if they were a header."""
        header = Header(cells)
        find = header.matching if self.patterns else header.named
        return sum(bool(find(each)) for each in self.wanted)

    def choose(self, cells: Sequence[str], not_numeric: Collection[int] = ()) -> list[int]:
        """Return the positions of the wanted columns. A pattern passes over those that are `not_numeric`."""
        header = Header(cells)
        if not self.patterns:
            return header.positions(self.names)
        chosen: list[int] = []
        for pattern in self.patterns:
            matches = header.matching(pattern)
            if not matches or header.named(pattern):
                matches = [header.position(pattern)]
            chosen += [column for column in matches if column not in not_numeric] or matches
        return chosen

    def find_run_column(self, cells: Sequence[str]) -> int | None:
        header = Header(cells)
        if self.run_column is None or not (self.needs_run_column or header.named(self.run_column)):
            return None
        return header.position(self.run_column)


class Header:
    """A header finds columns by name. A name matches exactly, or else apart from case, spaces and underscores."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.cells = cells
        self._by_normalised_name: dict[str, list[int]] = {}
        for column, cell in enumerate(cells):
            self._by_normalised_name.setdefault(normalised(cell), []).append(column)

    def named(self, name: str) -> list[int]:
        alike = self._by_normalised_name.get(normalised(name), [])
        return [column for column in alike if self.cells[column] == name] or alike

    def matching(self, pattern: str) -> list[int]:
        """Find the columns that a name, a pattern with `*` or a vector's name stands for, in the file's order."""
        if named := self.named(pattern):
            return named
        stem = ".*".join(map(re.escape, pattern.split("*")))
        for ending in ("", r"\..+", r"\[\d+\].*"):
            expression = re.compile(stem + ending)
            if matches := [column for column, cell in enumerate(self.cells) if cell and expression.fullmatch(cell)]:
                return matches
        return []

    def position(self, name: str) -> int:
        matches = self.named(name)
        if not self.cells:
            raise EdgempError(f"it has no header, so no column is named {name!r}.")
        if not matches:
            closest = difflib.get_close_matches(name, self.cells, _NAMES_SHOWN, cutoff=0)
            there = "It has" if len(self.cells) <= _NAMES_SHOWN else "`edgemp inspect` lists all; the closest are"
            raise EdgempError(f"no column is named {name!r}. {there} {listed(closest)}.")
        if len(matches) > 1:
            raise EdgempError(f"columns {matches[0] + 1} and {matches[1] + 1} are both named {name!r}. Rename one.")
        return matches[0]

    def positions(self, names: Sequence[str]) -> list[int]:
        if not any(map(self.named, names)):
            raise EdgempError(
                f"no column has one of the names {listed(names)}, so their order is unknown."
                f" It has {listed(self.cells)}. Rename them, or remove the header. {HOW_TO_CHOOSE}"
            )
        return [self.position(name) for name in names]


def normalised(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name)).casefold()


def listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(repr(name[:80]) for name in names[:_NAMES_SHOWN]) + rest


def as_names(labels: Sequence[Any]) -> tuple[str, ...] | None:
    """Return the labels if they can serve a bundle as names, which must be text and all different."""
    are_names = all(isinstance(label, str) and label for label in labels) and len(set(labels)) == len(labels)
    return tuple(labels) if labels and are_names else None


def labels_of(values: Any) -> list[Any]:
    """Return the column labels of a data frame, or of one of its rows. Other values have none."""
    if hasattr(values, "columns"):
        return list(getattr(values, "column_names", values.columns))  # Arrow has its own word for them.
    return list(values.keys()) if hasattr(values, "iloc") else []


def by_name(values: Any, names: Sequence[str] | None, what: str) -> Any:
    """Put a data frame's columns in the order of `names`, and make them numbers. What is missing or masked is NaN."""
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "fiub":
        return np.where(values.mask, np.nan, values.data)
    labels = labels_of(values)
    if names and any(isinstance(label, str) for label in labels):
        try:
            labels = [labels[column] for column in Header(list(map(str, labels))).positions(names)]
        except EdgempError as error:
            raise EdgempError(f"{what}: {error}") from None
        values = values.select(labels) if hasattr(type(values), "select") else values[labels]
    if not hasattr(values, "iloc") or np.asarray(values).dtype != object:
        return values
    try:  # pandas gives objects for flags beside floats, and for its nullable types.
        return values.astype(np.float64)
    except (TypeError, ValueError):
        others = [str(label) for label in labels if np.asarray(values[label]).dtype.kind not in "fiub"]
        raise EdgempError(f"{what}: {listed(others)} must hold numbers. Convert them, or leave them out.") from None
