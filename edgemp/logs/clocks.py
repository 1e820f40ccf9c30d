"""A clock is a column that rises. Two tables that share one show by it whether their rows belong together."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from edgemp.logs.table import RECORDING_TIME, Array, Indices, run_starts

_JITTER = 0.25  # Two clocks may differ by this fraction of the time between rows.
_RISES_FOR_A_FALL = 20  # A clock may be reset, wrap around or have a glitch.


def as_clock(values: Array) -> Array:
    """Convert a column to numbers, and dates to seconds, so that spelling does not matter. Other text stays text."""
    if values.dtype.kind in "OSU":
        text = values.astype(str)
        with suppress(ValueError):
            return np.char.replace(np.where(text == "", "nan", text), ",", ".").astype(np.float64)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # NumPy warns that it turns time zones into UTC.
                values = text.astype("datetime64[us]")
        except ValueError:
            return text
    if values.dtype.kind in "Mm":
        seconds: Array = (values - np.zeros((), values.dtype)) / np.timedelta64(1, "s")
        return seconds
    return values


def rises(clock: Array, starts: Indices) -> bool:
    """Return whether the column goes up, and hardly ever falls except where a run starts."""
    falls = np.setdiff1d(np.flatnonzero(clock[1:] < clock[:-1]) + 1, starts)
    return bool(_RISES_FOR_A_FALL * len(falls) < np.count_nonzero(clock[1:] > clock[:-1]))


def may_be_clock(values: Array, run_labels: Array | None) -> bool:
    return rises(as_clock(values), np.zeros(1, np.intp) if run_labels is None else run_starts(run_labels))


def joined_clocks(parts: Sequence[Mapping[str, Array]], starts: Indices) -> dict[str, Array]:
    """Join the clocks that every part of a log has, and keep those that rise throughout each run."""
    clocks = {}
    for name in parts[0]:
        if all(name in part for part in parts) and len({part[name].dtype.kind == "U" for part in parts}) == 1:
            clock = np.concatenate([part[name] for part in parts])
            if name == RECORDING_TIME or rises(clock, starts):
                clocks[name] = clock
    return clocks


def frame_clocks(frames: Sequence[Any]) -> dict[str, Array]:
    """Find the clocks of some data frames, of which each is a run."""
    parts = []
    for frame in frames:
        columns = {label: np.asarray(frame[label]) for label in frame.columns if isinstance(label, str)}
        parts.append({label: as_clock(column) for label, column in columns.items() if column.ndim == 1})
    return joined_clocks(parts, np.cumsum([0, *map(len, frames[:-1])]))


def period(clock: Array) -> float:
    """Return the usual time from one row to the next, in the clock's own unit."""
    steps = np.diff(clock.astype(np.float64))
    return float(np.median(steps[steps > 0]))


def disagreements(first: Array, second: Array) -> Indices:
    """Find the rows at which two clocks differ, up to the end of the shorter one."""
    count = min(len(first), len(second))
    if "U" in (first.dtype.kind, second.dtype.kind):
        return np.flatnonzero(first[:count].astype(str) != second[:count].astype(str))
    return np.flatnonzero(np.abs(first[:count].astype(np.float64) - second[:count]) > _JITTER * period(first))
