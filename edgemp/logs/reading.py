"""Read files of any format block by block, and put the blocks together as runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.clocks import joined_clocks
from edgemp.logs.columns import Faults, Header, Request, listed
from edgemp.logs.fields import field_blocks
from edgemp.logs.formats import format_of, opened
from edgemp.logs.formats.npy import npy_blocks
from edgemp.logs.precision import sampled
from edgemp.logs.table import Array, Block, Indices, Table, check_size, run_starts
from edgemp.logs.text import text_blocks
from edgemp.support.arrays import as_float32
from edgemp.support.progress import Progress, no_progress_bar
from edgemp.support.text import printable

_SHORT_RUN = 10


@dataclass(frozen=True)
class Source:
    """A source is one or more files, with the user's choice of columns."""

    paths: tuple[Path, ...]
    patterns: tuple[str, ...] = ()
    run_column: str | None = None
    needs_run_column: bool = True
    progress_bar: Callable[[], AbstractContextManager[Progress]] = no_progress_bar
    """This opens a progress bar for as long as a file is being read."""

    @property
    def has_topics(self) -> bool:
        return any(kind and kind.has_topics for kind in map(format_of, self.paths))

    def check_readable(self) -> None:
        for path in self.paths:
            with errors_naming(path):
                if (kind := format_of(path)) is not None:
                    with opened(kind, path, lambda _topic: False, lambda _done: None):
                        pass

    def blocks(self, path: Path, request: Request) -> Iterator[Block]:
        """Yield the rows of one of the files in blocks. A bag or a ULog gives a single block."""
        request = replace(
            request, patterns=self.patterns, run_column=self.run_column, needs_run_column=self.needs_run_column
        )
        with errors_naming(path), self.progress_bar() as show:
            progress = partial(show, f"Reading {printable(path.name)}")
            if kind := format_of(path):
                blocks = field_blocks(kind, path, request, progress)
            else:
                blocks = (npy_blocks if path.suffix.lower() == ".npy" else text_blocks)(path, request, progress)
            for block in blocks:
                if request.faults is Faults.REFUSE:
                    _require_finite(block)
                yield block

    def read(self, request: Request, times_by_file: Sequence[Array] = ()) -> Table:
        tables: list[Table] = []
        for index, path in enumerate(self.paths):
            blocks = self.blocks(path, replace(request, times=times_by_file[index] if times_by_file else None))
            tables.append(file_table(path, blocks, rows_before=sum(len(table.rows) for table in tables)))
        return _stacked(tables)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Put the file's name in front of any refusal."""
    try:
        yield
    except OSError as error:
        raise EdgempError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except EdgempError as error:
        raise EdgempError(f"{path}: {error}") from None


def _require_finite(block: Block) -> None:
    rows = as_float32(block.rows, "it")
    for row, column in np.argwhere(~np.isfinite(rows))[:1]:
        label = repr(block.names[column]) if block.names else column + 1
        raise EdgempError(f"row {block.row_numbers[row]}, column {label} is {rows[row, column]}. Repair that row.")


def file_table(path: Path, blocks: Iterable[Block], rows_before: int = 0) -> Table:
    parts, samples = [], []
    for block in blocks:
        with errors_naming(path):
            check_size(rows_before + block.rows_in_file, block.rows.shape[1])
            parts.append(replace(block, rows=as_float32(block.rows, "it")))
        samples.append(sampled(block.rows))
    if not parts:
        raise EdgempError(f"{path}: it has no rows.")
    first, numbers = parts[0], np.concatenate([part.row_numbers for part in parts])
    labels = [part.run_labels for part in parts if part.run_labels is not None]
    with errors_naming(path):
        starts = _checked_run_starts(np.concatenate(labels), numbers) if labels else np.zeros(1, np.intp)
    return Table(
        rows=np.concatenate([part.rows for part in parts]),
        starts=starts,
        names=first.names,
        sample=np.concatenate(samples),
        row_shape=first.row_shape,
        clocks=joined_clocks([part.clocks for part in parts], starts),
        files=[path],
        places=np.column_stack([np.zeros_like(numbers), numbers]),
        gaps={above: f"row {line} of {path}" for part in parts for above, line in part.gaps.items()},
    )


def _checked_run_starts(labels: Array, row_numbers: Indices) -> Indices:
    for row in np.flatnonzero((labels != labels) | np.isin(labels.astype(str), ["", "None", "nan", "NaN"]))[:1]:
        raise EdgempError(f"row {row_numbers[row]} has no value in the run column. Give every row its run.")
    starts = run_starts(labels)
    lengths = np.sort(np.diff(starts, append=len(labels)))
    # A label may come back, as an activity's does, but then its runs are not just a few rows long.
    comes_back = len(set(labels[starts].tolist())) < len(starts)
    if len(starts) > 1 and (np.median(lengths) < 2 or (comes_back and lengths[len(starts) // 3] < _SHORT_RUN)):
        raise EdgempError(
            "the run column changes at most rows, or soon changes back. If the runs are interleaved, sort the rows by"
            " run and then by time. If it is a flag that marks a run's start or end, number the runs in its place."
        )
    return starts


def _stacked(tables: list[Table]) -> Table:
    """Put the files' tables one after another. Columns that have names are matched by them."""
    if len(tables) == 1:
        return tables[0]
    template = next((table for table in tables if table.names), tables[0])
    tables = [with_columns_of(template, table) for table in tables]
    offsets = np.cumsum([0, *(len(table.rows) for table in tables[:-1])]).tolist()
    placed = list(zip(offsets, tables, strict=True))
    starts = np.concatenate([offset + table.starts for offset, table in placed])
    places = [table.places + np.array([file, 0]) for file, table in enumerate(tables) if table.places is not None]
    return replace(
        template,
        rows=np.concatenate([table.rows for table in tables]),
        starts=starts,
        sample=np.concatenate([table.sample for table in tables]),
        clocks=joined_clocks([table.clocks for table in tables], starts),
        files=[table.files[0] for table in tables],
        places=np.concatenate(places),
        gaps={offset + above: place for offset, table in placed for above, place in table.gaps.items()},
    )


def with_columns_of(template: Table, table: Table) -> Table:
    with errors_naming(table.files[0]):
        if table.rows.shape[1] != template.rows.shape[1]:
            raise EdgempError(
                f"it has {table.rows.shape[1]} columns, and {template.files[0]} has {template.rows.shape[1]}"
                f"{f': {listed(template.names)}' if template.names else ''}. Every run needs the same columns."
            )
        if not template.names or not table.names or table.names == template.names:
            return table
        reordered = table.with_columns(Header(table.names).positions(template.names), template.names)
        return replace(reordered, clocks=table.clocks)
