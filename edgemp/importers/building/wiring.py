"""Follow each number of a model's tensors back to the node that computes it.

Every element of every node has a whole number, its unit. A tensor is shadowed by an array of units of the same shape.
Reshaping, indexing and joining are then done to the shadow by the model's own library, and need no converter here.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.errors import EdgempError
from edgemp.graph.layers import Dense, Input, Node, Slice, side_by_side
from edgemp.graph.windows import gathered
from edgemp.importers.building.noise import Noise
from edgemp.importers.building.selection import FeatureMaps, picked, runs, with_axes
from edgemp.importers.refusals import MIXES_ROWS, Unsupported
from edgemp.support.arrays import Float64

Units = NDArray[np.int64]

CONSTANT = -1
"""This unit marks a number that does not depend on the input."""
OTHER_ROW = -2
"""This unit marks a number that belongs to another row of the batch."""

_MAX_PARTS = 512


@dataclass(frozen=True)
class Value:
    """A value stands for a tensor. `numbers` matter only where `units` is `CONSTANT`, or stands for noise."""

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
        """Join the parts along the last axis."""
        return Value(np.concatenate([p.numbers for p in parts], -1), np.concatenate([p.units for p in parts], -1))

    @staticmethod
    def stacked(parts: Sequence["Value"]) -> "Value":
        return Value(np.stack([part.numbers for part in parts]), np.stack([part.units for part in parts]))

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
        """Swap the last two axes. A vector stays as it is."""
        return self if len(self.shape) < 2 else self.moved(np.swapaxes, -1, -2)


class Wiring:
    """It hands out units, and turns units back into nodes."""

    def __init__(self, width: int) -> None:
        self._owners: list[Node | Noise | EdgempError] = []
        self._starts = [0]
        self._vectors: dict[bytes, Node] = {}
        self._maps = FeatureMaps()
        self.input = Input(size=width)
        self.input_units = self.units_of(self.input)
        self.state_units: dict[Node, Units] = {}
        self.updates: dict[Node, Value] = {}
        """These are the states' next values."""
        self.layer_states: list[tuple[Value, Value]] = []
        """Each state of a recurrent layer is listed with where it starts and where it ends."""
        self.takes_runs = False
        """If this is set, one step of a run is followed, and each recurrent layer is given a state."""
        self.carries_backward = False
        """This is true if a recurrent layer that runs backward in time starts from a state."""

    @property
    def nodes(self) -> list[Node]:
        """List the nodes in the order in which the model computed them."""
        return [owner for owner in self._owners if isinstance(owner, Node)]

    def units_of(self, owner: Node | Noise) -> Units:
        return self._allot(owner, len(owner.draws) if isinstance(owner, Noise) else owner.width)

    def value_of(self, node: Node) -> Value:
        return Value(np.zeros(node.width), self.units_of(node))

    def refused(self, error: EdgempError) -> int:
        """Return a unit that raises `error` when it is used, so that an unused branch may hold anything."""
        return int(self._allot(error, 1)[0])

    def check_usable(self, units: Units, noise_too: bool = False) -> None:
        """Raise the refusal that any of these units stands for."""
        for index in self._owners_of(units):
            if isinstance(owner := self._owners[index], EdgempError):
                raise owner
            if isinstance(owner, Noise) and not noise_too:
                raise owner.refusal

    def noise(self, value: Value) -> Noise | None:
        """Return the noise that all of `value` comes from, if there is one."""
        first = int(value.units.flat[0]) if value.units.size else CONSTANT
        index = bisect_right(self._starts, first) - 1
        if first < 0 or not isinstance(owner := self._owners[index], Noise):
            return None
        positions = value.units.ravel() - self._starts[index]
        return owner[positions] if ((positions >= 0) & (positions < len(owner.draws))).all() else None

    def holds_a_map(self, value: Value) -> bool:
        """Tell whether any of `value` comes from a feature map, whose units had best stay in their own order."""
        owners = (self._owners[index] for index in self._owners_of(value.units))
        return any(isinstance(owner, Node) and self._maps.holds(owner) for owner in owners)

    def vector(self, value: Value) -> Node:
        """Return the node that holds the elements of `value` in order. The same value always gives the same node."""
        self.check_usable(value.units)
        if (value.units == OTHER_ROW).any():
            raise Unsupported(MIXES_ROWS)
        key = value.units.tobytes() + value.numbers[value.units == CONSTANT].tobytes()
        if key not in self._vectors:
            flat = value.reshaped(-1)
            breaks = np.diff(np.searchsorted(self._starts, flat.units, side="right")) != 0
            is_scattered = breaks.sum() > _MAX_PARTS or len(value.shape) > 1 or self.holds_a_map(value)
            if is_scattered and not value.is_constant:
                self._vectors[key] = self._gathered(value)
            else:
                self._vectors[key] = side_by_side([node for run in runs(breaks) for node in self._part(flat[run])])
        return self._vectors[key]

    def _gathered(self, value: Value) -> Node:
        """Join the owners whole, and pick from them. A single constant, such as padding, needs no node."""
        index, parts, offset = np.full(value.shape, -1), [], 0
        for at in self._owners_of(value.units):
            owner, start = self._owners[at], self._starts[at]
            assert isinstance(owner, Node)
            is_own = (value.units >= start) & (value.units < start + owner.width)
            index[is_own] = value.units[is_own] - start + offset
            parts.append(owner)
            offset += owner.width
        is_constant = value.units == CONSTANT
        constants, which = np.unique(value.numbers[is_constant], return_inverse=True)
        if len(constants) > 1:
            index[is_constant] = offset + which
            parts += self._part(Value.of(constants))
        return gathered(side_by_side(parts), with_axes(index), fill=constants[0] if len(constants) == 1 else 0)

    def _owners_of(self, units: Units) -> list[int]:
        counts = np.bincount(np.searchsorted(self._starts, units[units >= 0], side="right") - 1)
        return list(map(int, np.flatnonzero(counts)))

    def _allot(self, owner: Node | Noise | EdgempError, count: int) -> Units:
        self._owners.append(owner)
        self._starts.append(self._starts[-1] + count)
        return np.arange(self._starts[-2], self._starts[-1], dtype=np.int64)

    def _part(self, value: Value) -> list[Node]:
        """Return nodes for elements that have one owner, or are all constant."""
        if value.is_constant:
            anchor = Slice(sources=(self.input,), start=0, stop=1)
            zeros = np.zeros((len(value.units), 1), np.float32)
            return [Dense(name="constant", sources=(anchor,), weight=zeros, bias=value.numbers.astype(np.float32))]
        index = bisect_right(self._starts, value.units[0]) - 1
        owner, positions = self._owners[index], value.units - self._starts[index]
        assert isinstance(owner, Node)
        return picked(owner, positions)
