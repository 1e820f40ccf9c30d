"""A `Log` holds runs of rows, with their columns' names and the place that each row came from."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.clocks import frame_clocks
from edgemp.logs.columns import Request, as_names, by_name, labels_of
from edgemp.logs.precision import sampled
from edgemp.logs.reading import Source
from edgemp.logs.table import Indices, Table
from edgemp.support.arrays import Float32, as_float32, as_real
from edgemp.support.files import PathLike, checked_path


class Log:
    """A log holds one or more runs. Each is an array of shape (steps, d), whose rows are in the order of time.

    Args:
        runs: Arrays, tensors or data frames.
        names: One for each column. The default is a data frame's own.
    """

    source: Source | None = None
    """A log that is read from files keeps them here."""
    _last_read: Table | None = None

    def __init__(self, runs: Iterable[Any], names: Sequence[str] | None = None) -> None:
        if not np.iterable(runs) or isinstance(runs, str) or hasattr(runs, "columns"):
            raise EdgempError("A Log takes a list of runs, as in Log([run]). Log.read takes files.")
        runs = list(runs)
        are_frames = bool(runs) and all(hasattr(run, "columns") for run in runs)
        if names is None and runs and hasattr(runs[0], "columns"):
            names = as_names(labels_of(runs[0]))
        names = None if names is None else _texts(names, "names")
        arrays = [as_real(by_name(run, names, f"run {index}"), f"run {index}") for index, run in enumerate(runs)]
        _check_runs(arrays, names)
        self.table = Table(
            rows=np.concatenate([as_float32(run, "a run") for run in arrays]),
            starts=np.cumsum([0, *map(len, arrays[:-1])]),
            names=names,
            sample=np.concatenate([sampled(run) for run in arrays]),
            clocks=frame_clocks(runs) if are_frames else {},
        )

    @staticmethod
    def read(
        path_or_paths: PathLike | Iterable[PathLike],
        columns: str | Sequence[str] | None = None,
        run_column: str | None = None,
    ) -> "Log":
        """Read CSV, `.npy`, NPZ, Parquet, HDF5, ULog or ROS bags. Each file is a run.

        Args:
            path_or_paths: One file, or several.
            columns: Names, patterns with `*`, or names of vectors. Without them, a bundle's names choose later.
            run_column: A column whose value changes wherever a new run starts.
        """
        is_several = isinstance(path_or_paths, Iterable) and not isinstance(path_or_paths, str | bytes)
        given: Any = path_or_paths if is_several else [path_or_paths]
        paths = tuple(map(checked_path, given))
        if not paths:
            raise EdgempError("Log.read needs the path of at least one file.")
        if not isinstance(run_column, str | None):
            raise EdgempError(f"run_column must be the name of a column, not {run_column!r}.")
        source = Source(paths, () if columns is None else _texts(columns, "columns"), run_column)
        if source.has_topics and not source.patterns:
            # The rows' times depend on the columns, so nothing can be read until a bundle has named them.
            source.check_readable()
            return Log.of(source)
        return Log.of(source, source.read(Request(vector_is_row=False)))

    @staticmethod
    def of(source: Source | None, table: Table | None = None) -> "Log":
        """For edgemp's own use: wrap a table. Without one, the source is read once its columns are known."""
        log = Log.__new__(Log)
        log.source = source
        if table is not None:
            log.table = table
        return log

    @cached_property
    def table(self) -> Table:
        assert self.source is not None
        return self.source.read(Request())

    def table_for(self, names: Sequence[str] | None, width: int | None) -> Table:
        """For edgemp's own use: return the table, and read it with these columns if it is still unread."""
        if self.source is None or self.is_read:
            return self.table
        last = self._last_read
        if last is None or (last.names, last.rows.shape[1]) != (tuple(names) if names else None, width):
            last = self._last_read = self.source.read(Request(names=names or (), width=width))
        return last

    @property
    def is_read(self) -> bool:
        return "table" in vars(self)

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.table.names

    @property
    def runs(self) -> list[Float32]:
        return np.split(self.rows, self.starts[1:])

    @property
    def rows(self) -> Float32:
        """Return the rows of all the runs, one run after another. A value that is missing is NaN."""
        return self.table.rows

    @property
    def starts(self) -> Indices:
        """Return the index in `rows` of each run's first row."""
        return self.table.starts

    @property
    def run_of_row(self) -> Indices:
        """Return the index of each row's run."""
        return self.table.run_of_row

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Return the shape that each row had before it was flattened, such as that of a window or an image."""
        return self.table.row_shape or self.rows.shape[1:]

    def origin(self, row: int) -> str:
        """Say where a user finds this row, as in "walk.csv, row 12". Files count from 1, and arrays from 0."""
        if self.table.places is not None:
            file, number = self.table.places[row]
            return f"{self.table.files[file]}, row {number}"
        run = int(np.searchsorted(self.starts, row, side="right")) - 1
        return f"run {run}, row {row - self.starts[run]}" if len(self.starts) > 1 else f"row {row}"

    def finite_rows(self, what: str) -> Float32:
        """Return all the rows, or refuse one that is not finite. This is for callers that cannot set rows aside."""
        if not np.isfinite(self.rows).all():
            row, column = np.argwhere(~np.isfinite(self.rows))[0]
            place = f"{what}[{row}, {column}]"
            if self.table.files or len(self.starts) > 1:
                place = f"{what}: {self.origin(row)}, {self.column_label(column)}"
            raise EdgempError(f"{place} is {self.rows[row, column]} in float32. Remove or repair that row.")
        return self.rows

    def column_label(self, column: int) -> str:
        return f"column {self.names[column]!r}" if self.names else f"column {column + bool(self.table.files)}"


def _texts(values: Any, what: str) -> tuple[str, ...]:
    texts = tuple(values) if np.iterable(values) and not isinstance(values, str) else (values,)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise EdgempError(f"{what} must be a list of one or more names, not {values!r}.")
    return texts


def _check_runs(runs: Sequence[Any], names: Sequence[str] | None) -> None:
    if not runs:
        raise EdgempError("A Log needs at least one run.")
    for index, run in enumerate(runs):
        if run.ndim != 2 or not run.size:
            raise EdgempError(f"Run {index} has shape {run.shape}, but a Log takes a list of runs of shape (steps, d).")
        if run.shape[1] != runs[0].shape[1]:
            raise EdgempError(f"Run {index} has {run.shape[1]} columns, and run 0 has {runs[0].shape[1]}.")
    if names is not None and (len(names) != runs[0].shape[1] or as_names(names) is None):
        raise EdgempError(f"names must be {runs[0].shape[1]} different names, one for each column, not {names!r}.")
