"""The reader of a format gives a list of the file's fields, and then their values part by part."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from edgemp.logs.table import MAX_COLUMNS, Array

NOT_NUMERIC = "is not numeric"


class Field(NamedTuple):
    """A field is a number, an array or a text that the file has once in each row or message."""

    name: str
    rows: int
    shape: tuple[int, ...] = ()
    fault: str = ""
    """If the field cannot be a model's input, this says why, as the end of a sentence."""
    topic: str = ""
    is_list: bool = False
    """A list's length may change from row to row, so its `shape` is only that of the first."""

    @staticmethod
    def of(name: str, rows: int, shape: tuple[int, ...], is_numeric: bool, topic: str = "") -> "Field":
        size, fault = math.prod(shape), ""
        if not is_numeric:
            fault = "is a list of values that are not numbers" if shape else NOT_NUMERIC
        elif not 0 < size <= MAX_COLUMNS:
            fault = f"has {size:,} values in each row, where 1 to {MAX_COLUMNS:,} can be read"
        return Field(name, rows, shape, fault, topic)

    @property
    def is_readable(self) -> bool:
        """A single text or date can be read too, to mark runs or to serve as a clock."""
        return self.fault in ("", NOT_NUMERIC)

    @property
    def is_scalar(self) -> bool:
        return self.is_readable and not self.is_list and math.prod(self.shape) == 1


class Part(NamedTuple):
    """A part holds consecutive values of some fields, by name. The first axis of each array counts the rows."""

    arrays: Mapping[str, Array]
    topic: str = ""
    times: Array | None = None
    """A format with topics gives each row's time here, in nanoseconds."""


class FieldFile(NamedTuple):
    """This describes an open file, and `parts` reads the given fields from it."""

    fields: Sequence[Field]
    parts: Callable[[Sequence[Field]], Iterator[Part]]
    topics: Sequence[str] = ()
    """Every topic is listed, including those whose fields were not asked for."""
    durations: Callable[[], Mapping[str, float]] = dict
    """This returns the seconds from each topic's first message to its last."""


def total_width(fields: Sequence[Field]) -> int:
    return sum(math.prod(field.shape) for field in fields)
