"""Pair the rows of tables that belong together, such as inputs and truth, or say why they do not match."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.clocks import disagreements
from edgemp.logs.columns import Request, normalised
from edgemp.logs.converting import Columns, as_log
from edgemp.logs.log import Log
from edgemp.logs.table import RECORDING_TIME


def paired(inputs: Log, truth: Any, choices: Sequence[Columns]) -> tuple[Log, Log]:
    """Return the inputs and their truth, row for row. The truth's columns are the first of `choices` that it has."""
    refusals = []
    for choice in choices:
        try:
            if _needs_times_of(inputs, truth):
                inputs, truth = _at_the_same_times(inputs, truth, choice)
            truth = as_log(truth, choice.names, choice.width, "truth")
        except EdgempError as refusal:
            refusals.append(refusal)
        else:
            check_aligned(inputs, truth, "truth")
            return inputs, truth
    raise refusals[0]


def check_aligned(inputs: Log, other: Log, what: str) -> None:
    """Refuse a table that should have one row for each row of the inputs, and shows that it has not."""
    _check_clocks(inputs, other, what)
    if len(other.rows) != len(inputs.rows):
        raise EdgempError(
            f"{what} has {len(other.rows):,} rows and inputs has {len(inputs.rows):,}. Give one for each input row."
        )
    starts, other_starts = set(inputs.starts.tolist()), set(other.starts.tolist())
    if not (starts <= other_starts or other_starts <= starts):
        row = min(starts ^ other_starts)
        raise EdgempError(
            f"The runs of inputs and {what} differ in length: only one of them starts a run at {inputs.origin(row)}"
            f" and {other.origin(row)}. Give the runs in the same order."
        )
    gaps, other_gaps = inputs.table.gaps, other.table.gaps
    if gaps and other_gaps and (unshared := gaps.keys() ^ other_gaps.keys()):
        place = {**gaps, **other_gaps}[min(unshared)]
        raise EdgempError(
            f"inputs and {what} have empty or commented rows in different places, first at {place},"
            " so their rows may not belong together. Remove the same rows from both."
        )


def _needs_times_of(inputs: Log, truth: Any) -> bool:
    """Return whether the truth comes from the same bags or ULogs as the inputs, and is not yet at their times."""
    if not isinstance(truth, Log) or truth.source is None or RECORDING_TIME not in inputs.table.clocks:
        return False
    if [path.resolve() for path in truth.source.paths] != [path.resolve() for path in inputs.table.files]:
        return False
    times = inputs.table.clocks[RECORDING_TIME]
    return not truth.is_read or not np.array_equal(times, truth.table.clocks[RECORDING_TIME])


def _at_the_same_times(inputs: Log, truth: Log, choice: Columns) -> tuple[Log, Log]:
    assert truth.source is not None and inputs.table.places is not None
    file_of_row, times = inputs.table.places[:, 0], inputs.table.clocks[RECORDING_TIME]
    times_by_file = [times[file_of_row == file] for file in range(len(inputs.table.files))]
    table = truth.source.read(Request(names=choice.names or (), width=choice.width), times_by_file)
    # The truth lacks the rows from before it had a value, and its row numbers say which it has.
    assert table.places is not None
    first_rows = np.searchsorted(file_of_row, table.places[:, 0])
    is_kept = np.zeros(len(times), bool)
    is_kept[first_rows + table.places[:, 1] - 1] = True
    kept = inputs.table.with_rows(is_kept)
    return Log.of(inputs.source, kept), Log.of(truth.source, replace(table, places=kept.places, starts=kept.starts))


def _check_clocks(inputs: Log, other: Log, what: str) -> None:
    other_clocks = {normalised(name): clock for name, clock in other.table.clocks.items()}
    for name, clock in inputs.table.clocks.items():
        if (other_clock := other_clocks.get(normalised(name))) is None or len(clock) < 2:
            continue
        for row in disagreements(clock, other_clock)[:1]:
            raise EdgempError(
                f"The clocks of inputs and {what} disagree: {name!r} is {clock[row]} at {inputs.origin(row)},"
                f" but {other_clock[row]} at {other.origin(row)}. Line the rows up."
                " If the offset is meant, rename that column in one table."
            )
