"""The layout of the caller's state array, which is read at the start of a step and written at its end."""

from collections.abc import Hashable
from typing import NamedTuple, cast

from edgemp.compiler.language.ir import Type
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.compiler.plan.passes.lower import STATUS
from edgemp.compiler.plan.steps import Place
from edgemp.errors import EdgempError
from edgemp.rules.basic import boundary
from edgemp.rules.methods import state as rules

MAX_STATE_FLOATS = 2**24


class _Slot(NamedTuple):
    start: int
    width: int
    rows: int


class Slots:
    """Every slot is added before the first entry point is planned, so that all of them agree on the layout."""

    def __init__(self, builder: PlanBuilder) -> None:
        self._builder = builder
        self._slots: dict[Hashable, _Slot] = {}
        self._next: dict[Hashable, Place] = {}
        self.size = 0

    def add(self, key: Hashable, width: int, rows: int = 1) -> None:
        self._slots[key] = _Slot(self.size, width, rows)
        self.size += width * rows
        if self.size > MAX_STATE_FLOATS:
            raise EdgempError(f"The state would hold over {MAX_STATE_FLOATS:,} numbers. Use fewer samples.")

    def begin(self) -> Place:
        """Return the array for a new entry point."""
        self._array, self._next = callers_array("state", Type.OUT, self.size), {}
        return self._array

    def read(self, key: Hashable) -> Place:
        start, width, rows = self._slots[key]
        padded = self._builder.buffer("state", width, rows)
        self._builder.call(rules.read_rows, rows, width, padded.stride, self._array + start, padded)
        return padded

    def write(self, key: Hashable, values: Place) -> None:
        """The values are checked now, but they are stored only by `commit`."""
        _, width, rows = self._slots[key]
        with self._builder.repeat("row", rows) as row:
            self._builder.check(boundary.check_finite, width, values.row(row))
        self._next[key] = values

    def commit(self) -> None:
        """Call this once the status is final."""
        for key, (start, width, rows) in self._slots.items():
            values = self._next[key]
            target = self._array + start
            self._builder.call(rules.keep_rows, cast(int, STATUS), rows, width, values.stride, values, target)
