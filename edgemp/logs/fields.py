"""Turn the fields of a self-describing file into rows: choose the columns, and join topics of different rates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgemp.errors import EdgempError
from edgemp.logs.clocks import as_clock, may_be_clock
from edgemp.logs.columns import HOW_TO_CHOOSE, Request, as_names, listed, normalised
from edgemp.logs.formats import Field, FieldFile, Format, opened
from edgemp.logs.table import RECORDING_TIME, Array, Block, check_size

_ROW_INDEX = "__index_level_0__"  # This is pandas' count of the rows, which is neither data nor a clock.
_STEADY_MESSAGES, _SILENT_PERIODS = 50, 25


class Column(NamedTuple):
    name: str
    field: Field
    element: int

    def values(self, arrays: Mapping[str, Array]) -> Array:
        array = arrays[self.field.name]
        return array.reshape(len(array), -1)[:, self.element]


def field_blocks(kind: Format, path: Path, request: Request, progress: Callable[[float], None]) -> Iterator[Block]:
    wanted = [*request.wanted, *filter(None, [request.run_column])]

    def is_needed(topic: str) -> bool:
        return not request.wanted or any(_may_be_in(topic, pattern) for pattern in wanted)

    with opened(kind, path, is_needed, progress) as file:
        columns = [column for field in file.fields if field.name != _ROW_INDEX for column in _columns_of(field)]
        header = [column.name for column in columns]
        # Only the fields of the needed topics are known, so a wrong topic's closest names would mislead.
        lost = [each for each in request.wanted if not any(_may_be_in(topic, each) for topic in file.topics)]
        if not columns or (file.topics and lost):
            topics = f" Its topics are {listed(file.topics)}." if file.topics else ""
            which = f" for {listed(lost or wanted)}" if wanted else ""
            raise EdgempError(f"it has no values{which}.{topics}")
        run_position = request.find_run_column(header)
        run_column = None if run_position is None else columns[run_position]
        chosen = _chosen(columns, request, run_column)
        if kind.has_topics:
            yield _joined_block(file, chosen, run_column, request.times)
        else:
            yield from _table_blocks(file, columns, chosen, run_column)


def _may_be_in(topic: str, pattern: str) -> bool:
    """Return whether a name or a pattern could match a column of this topic, by its text before any `*`."""
    topic, start = normalised(topic), normalised(pattern.split("*")[0])
    return (
        start == topic or start.startswith((f"{topic}.", f"{topic}[")) or ("*" in pattern and topic.startswith(start))
    )


def _columns_of(field: Field) -> list[Column]:
    if field.fault:
        return [Column(field.name, field, 0)]
    suffixes = ("".join(f"[{at}]" for at in place) for place in np.ndindex(field.shape))
    return [Column(field.name + suffix, field, element) for element, suffix in enumerate(suffixes)]


def _chosen(columns: list[Column], request: Request, run_column: Column | None) -> list[Column]:
    if request.wanted:
        not_numeric = {at for at, column in enumerate(columns) if column.field.fault}
        chosen = [columns[at] for at in request.choose([column.name for column in columns], not_numeric)]
    else:
        chosen = [column for column in columns if not column.field.fault and column != run_column] or columns
        if len(topics := list(dict.fromkeys(column.field.topic for column in chosen))) > 1:
            raise EdgempError(f"it has the topics {listed(topics)}, so its columns must be named. {HOW_TO_CHOOSE}")
    for column in chosen:
        if column.field.fault:
            raise EdgempError(f"column {column.name!r} {column.field.fault}.")
    if run_column and not run_column.field.is_readable:
        raise EdgempError(f"the run column {run_column.name!r} {run_column.field.fault}.")
    return chosen


def _fields_of(columns: Sequence[Column | None]) -> list[Field]:
    return list(dict.fromkeys(column.field for column in columns if column))


def _side_by_side(columns: Sequence[Column], arrays: Mapping[str, Array]) -> Array:
    return np.column_stack([column.values(arrays) for column in columns])


def _row_shape(chosen: list[Column]) -> tuple[int, ...] | None:
    field = chosen[0].field
    return field.shape if len(field.shape) > 1 and chosen == _columns_of(field) else None


def _table_blocks(
    file: FieldFile, columns: list[Column], chosen: list[Column], run_column: Column | None
) -> Iterator[Block]:
    first, fields = chosen[0].field, _fields_of([*chosen, run_column])
    for field in fields:
        if field.rows != first.rows:
            raise EdgempError(
                f"{field.name!r} has {field.rows:,} rows, and {first.name!r} has {first.rows:,}."
                f" The columns of a log must be equally long. {HOW_TO_CHOOSE}"
            )
    scalars = [each for each in columns if each.field.is_scalar and each.field.rows == first.rows]
    clocks = _rising(file, scalars, run_column)
    names, row_shape = as_names([column.name for column in chosen]), _row_shape(chosen)
    count = 0
    for part in file.parts(_fields_of([*chosen, run_column, *clocks])):
        rows = _side_by_side(chosen, part.arrays)
        labels = run_column.values(part.arrays) if run_column else None
        readings = {clock.name: as_clock(clock.values(part.arrays)) for clock in clocks}
        yield Block(rows, count + 1 + np.arange(len(rows)), first.rows, names, row_shape, labels, readings)
        count += len(rows)


def _rising(file: FieldFile, scalars: list[Column], run_column: Column | None) -> list[Column]:
    """Find the columns that rise in the first part of the file."""
    start = next(file.parts(_fields_of([*scalars, run_column])), None) if scalars else None
    if start is None:
        return []
    labels = run_column.values(start.arrays) if run_column else None
    return [column for column in scalars if may_be_clock(column.values(start.arrays), labels)]


def _joined_block(file: FieldFile, chosen: list[Column], run_column: Column | None, times: Array | None) -> Block:
    """Make a row at each of `times`, or of the first column's times. Every column holds its latest value."""
    columns = [*chosen, *([run_column] if run_column else [])]
    check_size(max(column.field.rows for column in columns), len(columns))
    topic_times, values = _read_topics(file, columns)
    leading_topic = chosen[0].field.topic if times is None else None
    if times is None:
        times = topic_times[chosen[0].field.topic]
    latest = {topic: _latest(own, times) for topic, own in topic_times.items() if topic != leading_topic}
    if leading_topic is not None:
        latest[leading_topic] = np.arange(len(times))  # Messages with equal times each keep their row.
    kept = np.flatnonzero(np.all([indices >= 0 for indices in latest.values()], axis=0))
    if not len(kept):
        late = next(topic for topic, indices in latest.items() if indices.max() < 0)
        raise EdgempError(f"topic {late!r} starts after the last row, so no row has a value in every column.")

    def held(column: Column) -> Array:
        return values[column][latest[column.field.topic][kept]]

    rows = np.empty((len(kept), len(chosen)), np.result_type(*{values[column].dtype for column in chosen}))
    for at, column in enumerate(chosen):
        rows[:, at] = held(column)
    if leading_topic is None:  # A command may be held for long, but a measurement that has stopped is no truth.
        rows = rows.astype(np.result_type(rows, np.float32))
        for at, column in enumerate(chosen):
            own = topic_times[column.field.topic]
            rows[times[kept] - own[latest[column.field.topic][kept]] > _longest_silence(own), at] = np.nan
    names = as_names([column.name for column in chosen])
    labels = held(run_column) if run_column else None
    return Block(rows, kept + 1, len(rows), names, _row_shape(chosen), labels, {RECORDING_TIME: times[kept]})


def _read_topics(file: FieldFile, columns: list[Column]) -> tuple[dict[str, Array], dict[Column, Array]]:
    """Return the times of each topic, and the values of each column at the times of its topic."""
    times: dict[str, list[Array]] = {column.field.topic: [] for column in columns}
    pieces: dict[Column, list[Array]] = {column: [] for column in columns}
    for part in file.parts(_fields_of(columns)):
        assert part.times is not None
        times[part.topic].append(part.times)
        for column in pieces:
            if column.field.topic == part.topic:
                pieces[column].append(column.values(part.arrays).copy())
    values = {column: np.concatenate(pieces.pop(column)) for column in list(pieces)}
    return {topic: np.concatenate(each) for topic, each in times.items()}, values


def _longest_silence(own_times: Array) -> float:
    """A topic with few messages may be sent only when its value changes, so it is never taken to have stopped."""
    if len(own_times) < _STEADY_MESSAGES:
        return np.inf
    return _SILENT_PERIODS * float(np.percentile(np.diff(np.sort(own_times)), 90)) or np.inf


def _latest(own_times: Array, times: Array) -> Array:
    """For each of `times`, find the last message at or before it. The index is -1 if there is none yet."""
    order = np.argsort(own_times, kind="stable")
    place = np.searchsorted(own_times[order], times, side="right") - 1
    return np.where(place < 0, -1, order[place])
