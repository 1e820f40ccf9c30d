"""Follow each number of a model's tensors back to the node that computes it.

Every element of every node has a whole number, its unit. A tensor is shadowed by an array of units of the same shape.
Reshaping, indexing and joining are then done to the shadow by the model's own library, and need no converter here.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.errors import EdgempError
from edgemp.graph.layers import Concat, Dense, Input, Node, Slice
from edgemp.importers.noise import Noise
from edgemp.importers.refusals import MIXES_ROWS, Unsupported
from edgemp.support.arrays import Float64

Units = NDArray[np.int64]

CONSTANT = -1
"""In place of a unit: the number does not depend on the input."""
OTHER_ROW = -2
"""In place of a unit: the number belongs to another row of the batch."""

SELECTION = "select"
"""The name of a dense layer that only picks units."""

_MAX_SLICES = 8


@dataclass(frozen=True)
class Value:
    """A tensor. `numbers` matter only where `units` is `CONSTANT`, or stands for noise."""

    numbers: Float64
    units: Units

    @staticmethod
    def of(item: "Value | ArrayLike") -> "Value":
        if isinstance(item, Value):
            return item
        numbers = np.asarray(item, np.float64)
        return Value(numbers, np.broadcast_to(np.int64(CONSTANT), numbers.shape))

    @staticmethod
    def joined(parts: Sequence["Value"]) -> "Value":
        """Along the last axis."""
        return Value(*(np.concatenate(each, -1) for each in zip(*((p.numbers, p.units) for p in parts), strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.units.shape

    @property
    def is_constant(self) -> bool:
        return bool((self.units == CONSTANT).all())

    def __getitem__(self, index: Any) -> "Value":
        return Value(self.numbers[index], self.units[index])

    def moved(self, move: Callable[..., NDArray[Any]], *arguments: Any) -> "Value":
        return Value(move(self.numbers, *arguments), move(self.units, *arguments))

    def reshaped(self, *shape: int) -> "Value":
        return self.moved(np.reshape, shape)

    def broadcast(self, shape: tuple[int, ...]) -> "Value":
        return self.moved(np.broadcast_to, shape)

    def transposed(self) -> "Value":
        """With the last two axes swapped. A vector stays as it is."""
        return self if len(self.shape) < 2 else self.moved(np.swapaxes, -1, -2)


class Wiring:
    """Hands out units, and turns units back into nodes."""

    def __init__(self, width: int) -> None:
        self._owners: list[Node | Noise | EdgempError] = []
        self._starts = [0]
        self._vectors: dict[bytes, Node] = {}
        self.input = Input(size=width)
        self.input_units = self.units_of(self.input)

    @property
    def nodes(self) -> list[Node]:
        """In the order in which the model computed them."""
        return [owner for owner in self._owners if isinstance(owner, Node)]

    def units_of(self, owner: Node | Noise) -> Units:
        return self._allot(owner, len(owner.draws) if isinstance(owner, Noise) else owner.width)

    def value_of(self, node: Node) -> Value:
        return Value(np.zeros(node.width), self.units_of(node))

    def refused(self, error: EdgempError) -> int:
        """A unit that raises `error` when it is used, so that a branch which no output needs may hold anything."""
        return int(self._allot(error, 1)[0])

    def check_usable(self, units: Units, noise_too: bool = False) -> None:
        """Raise the refusal that any of these units stands for."""
        for index in np.unique(np.searchsorted(self._starts, units[units >= 0], side="right") - 1):
            if isinstance(owner := self._owners[index], EdgempError):
                raise owner
            if isinstance(owner, Noise) and not noise_too:
                raise owner.refusal

    def noise(self, value: Value) -> Noise | None:
        """The noise that all of `value` comes from, if there is one."""
        first = int(value.units.flat[0]) if value.units.size else CONSTANT
        index = bisect_right(self._starts, first) - 1
        if first < 0 or not isinstance(owner := self._owners[index], Noise):
            return None
        positions = value.units.ravel() - self._starts[index]
        return owner[positions] if ((positions >= 0) & (positions < len(owner.draws))).all() else None

    def vector(self, value: Value) -> Node:
        """The node that holds a one-dimensional value. The same value always gives the same node."""
        self.check_usable(value.units)
        if (value.units == OTHER_ROW).any():
            raise Unsupported(MIXES_ROWS)
        key = value.units.tobytes() + value.numbers[value.units == CONSTANT].tobytes()
        if key not in self._vectors:
            owners = np.searchsorted(self._starts, value.units, side="right")
            parts = [self._part(value[run]) for run in runs(np.diff(owners) != 0)]
            nodes = tuple(node for part in parts for node in part)
            self._vectors[key] = nodes[0] if len(nodes) == 1 else Concat(sources=nodes)
        return self._vectors[key]

    def _allot(self, owner: Node | Noise | EdgempError, count: int) -> Units:
        self._owners.append(owner)
        self._starts.append(self._starts[-1] + count)
        return np.arange(self._starts[-2], self._starts[-1], dtype=np.int64)

    def _part(self, value: Value) -> list[Node]:
        """Nodes for elements that have one owner, or are all constant."""
        if value.is_constant:
            anchor = Slice(sources=(self.input,), start=0, stop=1)
            zeros = np.zeros((len(value.units), 1), np.float32)
            return [Dense(name="constant", sources=(anchor,), weight=zeros, bias=value.numbers.astype(np.float32))]
        index = bisect_right(self._starts, value.units[0]) - 1
        owner, positions = self._owners[index], value.units - self._starts[index]
        assert isinstance(owner, Node)
        return picked(owner, positions)


def picked(owner: Node, positions: Units) -> list[Node]:
    """Nodes that hold these units of `owner`, side by side."""
    spans = [positions[run] for run in runs(np.diff(positions) != 1)]
    if len(spans) > _MAX_SLICES or len(set(positions)) < len(positions):
        picks = (positions[:, None] == np.arange(owner.width)).astype(np.float32)
        return [Dense(name=SELECTION, sources=(owner,), weight=picks, bias=np.zeros(len(picks), np.float32))]
    if len(spans[0]) == owner.width:
        return [owner]
    return [Slice(sources=(owner,), start=int(span[0]), stop=int(span[-1]) + 1) for span in spans]


def runs(breaks: NDArray[np.bool_]) -> list[slice]:
    """Split a sequence wherever `breaks` says that an element differs from the one before it."""
    edges = [0, *(np.flatnonzero(breaks) + 1), len(breaks) + 1]
    return [slice(start, stop) for start, stop in pairwise(edges)]
