"""Read ROS 1 and ROS 2 bags with rosbags. Only the messages of the topics that are needed are decoded."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from edgemp.errors import EdgempError
from edgemp.logs.formats.base import Field, FieldFile, Part, total_width
from edgemp.logs.table import Array, rows_per_block

_LONGEST_LIST = 1024  # Up to this length, each element of a list of messages or texts gets its own fields.
_MESSAGES_PER_REPORT = 4096
_ELEMENT_NAMES = re.compile(r".*(\.(joint_)?names?(?=\[\d+\]$)|\]\.child_frame_id$)")
"""This matches the fields that name the elements of a message's lists, as in JointState and TFMessage."""


@contextmanager
def open_file(path: Path, is_needed: Callable[[str], bool], progress: Callable[[float], None]) -> Iterator[FieldFile]:
    # Older ROS 2 bags do not describe their types, so the standard ones are assumed there.
    with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
        bag = _Bag(reader, is_needed, progress)
        yield FieldFile(bag.fields, bag.parts, list(bag.topics), bag.durations)


class _Bag:
    def __init__(self, reader: AnyReader, is_needed: Callable[[str], bool], progress: Callable[[float], None]) -> None:
        self._reader, self._progress = reader, progress
        self.topics = {name: topic for name, topic in reader.topics.items() if topic.msgcount}
        self.fields: list[Field] = []
        for name in filter(is_needed, self.topics):
            self.fields += self._fields_of(name)

    def _fields_of(self, name: str) -> Iterator[Field]:
        """The topic's first message says how long its lists are."""
        topic = self.topics[name]
        if topic.msgtype not in self._reader.typestore.fielddefs:
            fault = "is of a type that the bag does not describe" if topic.msgtype else "has messages of several types"
            yield Field(name, topic.msgcount, fault=fault, topic=name)
            return
        with closing(self._reader.messages(topic.connections)) as messages:
            connection, _, raw = next(messages)
        for field_name, value in _leaves(self._reader.deserialize(raw, connection.msgtype), name):
            shape = (len(value),) if isinstance(value, list | np.ndarray) else ()
            yield Field.of(field_name, topic.msgcount, shape, not isinstance(value, str | list), name)

    def parts(self, wanted: Sequence[Field]) -> Iterator[Part]:
        batches = {field.topic: self._batch_for(field.topic, wanted) for field in wanted}
        connections = [connection for topic in batches for connection in self.topics[topic].connections]
        total = sum(self.topics[topic].msgcount for topic in batches)
        count = 0
        for count, (connection, time, raw) in enumerate(self._reader.messages(connections), 1):
            batch = batches[connection.topic]
            if batch.add(time, self._reader.deserialize(raw, connection.msgtype)):
                yield batch.emptied()
                self._progress(count / total)
        if count < total:
            raise EdgempError(
                f"it is cut short: its index lists {total:,} messages of these topics, but it has {count:,}."
            )
        yield from (batch.emptied() for batch in batches.values() if batch.times)

    def durations(self) -> dict[str, float]:
        first: dict[str, int] = {}
        last: dict[str, int] = {}
        for count, (connection, time, _) in enumerate(self._reader.messages()):
            first.setdefault(connection.topic, time)
            last[connection.topic] = time
            if count % _MESSAGES_PER_REPORT == 0:
                self._progress(count / self._reader.message_count)
        return {topic: (last[topic] - first[topic]) / 1e9 for topic in first}

    def _batch_for(self, topic: str, wanted: Sequence[Field]) -> "_Batch":
        fields = [field for field in wanted if field.topic == topic]
        has_lists = any(field.shape or "[" in field.name for field in fields)
        texts = [field.name for field in self.fields if field.topic == topic and field.fault and has_lists]
        element_names = (found[0] for found in map(_ELEMENT_NAMES.match, texts) if found)
        return _Batch(topic, fields, list(dict.fromkeys(element_names)))


class _Batch:
    """A batch collects the values of one topic's messages until they make a part."""

    def __init__(self, topic: str, fields: list[Field], element_names: list[str]) -> None:
        self._topic, self._fields = topic, fields
        self._getters = [_getter(field.name[len(topic) :]) for field in fields]
        self._name_getters = [_getter(name[len(topic) :]) for name in element_names]
        self._first_names: list[Any] | None = None
        self._capacity = rows_per_block(total_width(fields))
        self._values: list[list[Any]] = []
        self.times: list[int] = []

    def add(self, time: int, message: Any) -> bool:
        """Add a message, and return whether the batch is now full."""
        names = [get(message) for get in self._name_getters]
        if self._first_names is None:
            self._first_names = names
        elif names != self._first_names:
            raise EdgempError(
                f"the messages of {self._topic!r} list different things in the same places, first {self._first_names}"
                f" and then {names}, so a column would mix them up. Record each publisher on a topic of its own."
            )
        self.times.append(time)
        # An array is a view of its message, and the copy lets the rest of a large message go.
        self._values.append([_detached(get(message)) for get in self._getters])
        return len(self.times) >= self._capacity

    def emptied(self) -> Part:
        columns = zip(self._fields, zip(*self._values, strict=True), strict=True)
        part = Part(
            {field.name: _stacked(values, field) for field, values in columns}, self._topic, np.array(self.times)
        )
        self.times, self._values = [], []
        return part


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        for member in dataclasses.fields(value):
            if not member.name.startswith("__"):
                yield from _leaves(getattr(value, member.name), f"{name}.{member.name}")
    elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
        for index, element in enumerate(value):
            yield from _leaves(element, f"{name}[{index}]")
    else:
        yield name, value


def _getter(path: str) -> Callable[[Any], Any]:
    """Make a function that follows a path such as `.poses[2].position.x`. An element that a message lacks is NaN."""
    if "[" not in path:
        return attrgetter(path[1:])
    steps = [int(index) if index else member for member, index in re.findall(r"\.(\w+)|\[(\d+)\]", path)]

    def follow(value: Any) -> Any:
        try:
            for step in steps:
                value = value[step] if isinstance(step, int) else getattr(value, step)
        except IndexError:
            return np.nan
        return value

    return follow


def _detached(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value


def _stacked(values: Sequence[Any], field: Field) -> Array:
    if not field.shape or all(getattr(value, "shape", None) == field.shape for value in values):
        return np.array(values)
    stacked = np.full((len(values), *field.shape), np.nan)
    for row, value in enumerate(values):
        if np.shape(value) == field.shape:
            stacked[row] = value
        elif np.ndim(value) and len(value):
            raise EdgempError(
                f"{field.name!r} has {field.shape[0]} values in its first message, and later {len(value)}."
            )
    return stacked
