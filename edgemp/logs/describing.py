"""List what a log holds, for `edgemp inspect`."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgemp.logs.clocks import as_clock, period
from edgemp.logs.columns import Faults, Request
from edgemp.logs.formats import Field, FieldFile, format_of, opened
from edgemp.logs.reading import Source, errors_naming
from edgemp.support.progress import Progress

_PLAIN_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".data", ".log", ".npy")
_RISING_ROWS = 0.9  # A clock may fall back where a run starts.


class Group(NamedTuple):
    """A group holds columns that share their rows, as those of a topic or of a table do."""

    topic: str
    rows: int
    fields: list[Field]
    rate: float | None = None
    """A topic has this many messages in a second."""
    periods: tuple[tuple[str, float], ...] = ()
    """Each column that rises like a clock is listed with its usual change from one row to the next."""


def is_log(path: Path) -> bool:
    """Tell a log from a model. The suffix is not enough, since Keras saves its models as HDF5 too."""
    kind = format_of(path)
    if kind and kind.module == "hdf5":
        with errors_naming(path), opened(kind, path, lambda _topic: True, lambda _done: None) as file:
            return not any(field.name.startswith("model_weights/") for field in file.fields)
    return kind is not None or path.suffix.lower() in _PLAIN_SUFFIXES


def described(path: Path, progress: Progress) -> list[Group]:
    kind = format_of(path)
    if kind is None:
        return [_plain_table(Source((path,), progress_bar=lambda: nullcontext(progress)))]
    with errors_naming(path), opened(kind, path, lambda _topic: True, lambda done: progress("Reading", done)) as file:
        groups: dict[tuple[str, int], list[Field]] = {}
        for field in file.fields:
            groups.setdefault((field.topic, field.rows), []).append(field)
        if not kind.has_topics:
            return [
                Group("", rows, fields, periods=tuple(_periods(file, fields))) for (_, rows), fields in groups.items()
            ]
        durations = file.durations()
    return [
        Group(topic, rows, fields, rate=(rows - 1) / durations[topic] if durations[topic] > 0 else None)
        for (topic, rows), fields in groups.items()
    ]


def _periods(file: FieldFile, fields: list[Field]) -> Iterator[tuple[str, float]]:
    """Yield each clock's name and period, judging by the first part of the file."""
    scalars = [field for field in fields if field.is_scalar]
    start = next(file.parts(scalars), None) if scalars else None
    for name, values in start.arrays.items() if start else ():
        clock = as_clock(values.ravel())
        is_numeric = clock.dtype.kind != "U"
        if is_numeric and len(clock) > 1 and np.mean(clock[1:] > clock[:-1]) > _RISING_ROWS:
            yield name, period(clock)


def _plain_table(source: Source) -> Group:
    blocks = source.blocks(source.paths[0], Request(faults=Faults.KEEP_ALL, vector_is_row=False))
    first = next(blocks)
    rows = len(first.rows) + sum(len(block.rows) for block in blocks)
    names = first.names or ()
    fields = [Field.of(name, rows, (), name in names or not names) for name in first.header if name]
    periods = tuple((name, period(clock)) for name, clock in first.clocks.items() if clock.dtype.kind != "U")
    return Group("", rows, fields or [Field("", rows, first.row_shape or first.rows.shape[1:])], periods=periods)
