"""Turn `inputs` and `truth`, in whatever form a user gives them, into a checked `Log`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from edgemp.errors import EdgempError
from edgemp.logs.clocks import frame_clocks
from edgemp.logs.columns import HOW_TO_CHOOSE, Faults, Header, Request, as_names, by_name, labels_of, listed
from edgemp.logs.log import Log
from edgemp.logs.precision import unresolved_columns
from edgemp.logs.reading import Source, file_table, with_columns_of
from edgemp.logs.table import Array, Table
from edgemp.support.arrays import Float32, as_real
from edgemp.support.files import checked_path


class Columns(NamedTuple):
    """A caller gives the names of the columns that it needs, if it knows them, and their number."""

    names: Sequence[str] | None
    width: int | None


def as_log(values: Any, names: Sequence[str] | None, width: int | None, what: str) -> Log:
    """Make a `Log` from an array, a tensor, a data frame, a path or a `Log`, with columns in the order of `names`.

    Rows that hold NaN are kept, so that the caller can set them aside.
    """
    if isinstance(values, str | os.PathLike):
        values = Log.of(Source((checked_path(values),)))
    if isinstance(values, Log):
        log = Log.of(values.source, values.table_for(names, width))
    else:
        log = Log.of(None, _table_of(values, names, width, what))
    log = _with_columns(log, Columns(names, width), what)
    _check_precision(log, what)
    return log


def streamed(source: Source, needed: Columns, faults: Faults, typical_rows: Float32) -> Iterator[Log]:
    """Yield the rows of some files in blocks, so that memory does not grow with their number. Runs are not kept."""
    template = None
    for path in source.paths:
        blocks = source.blocks(path, Request(names=needed.names or (), width=needed.width, faults=faults))
        for index, block in enumerate(blocks):
            table = file_table(path, [replace(block, rows_in_file=0, run_labels=None, clocks={})])
            template = template if template and template.names else table
            log = _with_columns(Log.of(source, with_columns_of(template, table)), needed, "inputs")
            if index == 0:
                _check_precision(log, "inputs", typical_rows.std(axis=0, dtype=float))
            yield log


def _with_columns(log: Log, needed: Columns, what: str) -> Log:
    try:
        order = _column_order(log, needed)
    except EdgempError as error:
        raise EdgempError(f"{_described(log, what)}: {error}") from None
    return Log.of(log.source, log.table.with_columns(order, needed.names or log.names))


def _check_precision(log: Log, what: str, typical_std: Array | None = None) -> None:
    for column, fault in unresolved_columns(log.table.sample, typical_std):
        raise EdgempError(f"{_described(log, what)}: {log.column_label(column)} {fault}")


def _described(log: Log, what: str) -> str:
    return str(log.table.files[0]) if log.table.files else what


def _column_order(log: Log, needed: Columns) -> list[int]:
    """Find each needed column. Those that the user chose under other names are taken in the order given."""
    order = list(range(log.rows.shape[1]))
    if needed.names and log.names:
        header = Header(log.names)
        matches = [header.named(name) for name in needed.names]
        is_misplaced = any(columns and place not in columns for place, columns in enumerate(matches))
        if all(matches) or is_misplaced or not (log.source and log.source.patterns):
            order = header.positions(needed.names)
    width = len(needed.names) if needed.names else needed.width
    if width not in (None, len(order)):
        found = f", {listed(log.names)}," if log.names else ","
        raise EdgempError(f"it has {len(order)} columns{found} but {width} are needed. {HOW_TO_CHOOSE}")
    return order


def _table_of(values: Any, names: Sequence[str] | None, width: int | None, what: str) -> Table:
    if isinstance(values, list | tuple) and values and _is_run(values[0], width):
        raise EdgempError(f"{what} is a list of runs or of files. Give edgemp.Log(runs) or edgemp.Log.read(paths).")
    chosen = by_name(values, names, what)
    array = as_real(chosen, what)
    rows = array
    if array.ndim == 1:
        rows = array[:, None] if width == 1 else array[None]
    elif array.ndim > 2 and array.size:
        rows = array.reshape(len(array), -1)
    if rows.ndim != 2 or not rows.size or width not in (None, rows.shape[1]):
        needed = f"one or more rows of {width or 'some'} values are needed"
        hint = " Give several runs as an edgemp.Log." if array.ndim == 3 and array.shape[2] == width else ""
        raise EdgempError(f"{what} has shape {array.shape}, but {needed}.{hint}")
    table = replace(Log([rows]).table, row_shape=array.shape[1:] if array.ndim > 2 else None)
    if not hasattr(values, "columns"):
        return table
    return replace(table, names=as_names(labels_of(chosen)), clocks=frame_clocks([values]))


def _is_run(value: Any, width: int | None) -> bool:
    shape: Sequence[int] = getattr(value, "shape", ())
    return isinstance(value, str | os.PathLike) or (len(shape) == 2 and shape[0] > 1 and shape[1] == width)
