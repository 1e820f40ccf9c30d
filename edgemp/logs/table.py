"""A file gives its rows in blocks, and the blocks add up to a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32

Array = NDArray[Any]
Indices = NDArray[np.intp]

MAX_VALUES = 2**28
MAX_COLUMNS = 2**16
RECORDING_TIME = "time of recording"
"""The clock of a bag or a ULog is kept under this name. It counts nanoseconds."""

_BLOCK_VALUES = 2**17


def rows_per_block(width: int) -> int:
    return max(1, _BLOCK_VALUES // width)


def check_size(rows: int, width: int) -> None:
    if rows * width > MAX_VALUES:
        raise EdgempError(
            f"it has about {rows:,} rows of {width:,} values, and the limit is {MAX_VALUES:,} values in all."
            " Choose fewer columns, or give a part of the log."
        )


@dataclass(frozen=True)
class Block:
    """A block holds consecutive rows of one file, in the precision that the file has."""

    rows: Array
    row_numbers: Indices
    """These give each row's place in the file, counted from 1."""
    rows_in_file: int
    """For a text table this is an estimate."""
    names: tuple[str, ...] | None = None
    row_shape: tuple[int, ...] | None = None
    run_labels: Array | None = None
    clocks: Mapping[str, Array] = field(default_factory=dict)
    """These columns rise at the start of the file. They need not be among the chosen ones."""
    gaps: Mapping[int, int] = field(default_factory=dict)
    """A skipped line may stand for a row. This maps the number of rows above each such line to its line number."""
    header: Sequence[str] = ()
    """A text table lists the names of all its columns here."""


@dataclass(frozen=True)
class Table:
    """A table holds a log's rows, with what is needed to check them and to say where each came from."""

    rows: Float32
    starts: Indices
    names: tuple[str, ...] | None
    sample: Array
    """Some rows are kept in their original precision, to tell whether float32 is too coarse for a column."""
    row_shape: tuple[int, ...] | None = None
    clocks: Mapping[str, Array] = field(default_factory=dict)
    """These columns rise within each run, and keep their full precision. `as_log` drops the chosen ones."""
    files: Sequence[Path] = ()
    places: Indices | None = None
    """This holds, for each row, the index of its file and its number in that file."""
    gaps: Mapping[int, str] = field(default_factory=dict)
    """A skipped line may stand for a row. This maps the number of rows above each such line to its place."""

    @property
    def run_of_row(self) -> Indices:
        return np.searchsorted(self.starts, np.arange(len(self.rows)), side="right") - 1

    def with_columns(self, order: Sequence[int], names: Sequence[str] | None) -> "Table":
        """Take these columns under new names. None stays a clock, since a rising input need not equal the truth."""
        taken = {self.names[column] for column in order} if self.names else set()
        clocks = {name: clock for name, clock in self.clocks.items() if name not in taken}
        renamed = replace(self, names=tuple(names) if names else None, clocks=clocks)
        if list(order) == list(range(self.rows.shape[1])):
            return renamed
        rows = np.ascontiguousarray(self.rows[:, order])
        return replace(renamed, rows=rows, sample=self.sample[:, order], row_shape=None)

    def with_rows(self, is_kept: NDArray[np.bool_]) -> "Table":
        return replace(
            self,
            rows=self.rows[is_kept],
            starts=run_starts(self.run_of_row[is_kept]),
            clocks={name: clock[is_kept] for name, clock in self.clocks.items()},
            places=None if self.places is None else self.places[is_kept],
            gaps={},
        )


def run_starts(labels: Array) -> Indices:
    """Return the index of the first label, and of each one that differs from the one before it."""
    return np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
