"""The nodes of models with memory: a state that lasts from call to call, and a loop over a window's time steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from edgemp.graph.node import LayerTraits, Leaf, Node

if TYPE_CHECKING:
    from edgemp.graph.network import Network


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class State(Leaf):
    """It holds what the last call left, and zeros when it is fresh. `Network.updates` gives its next value."""

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("state", is_linear=True, mixes_units=False, multiply_adds=0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recurrence(Node):
    """It runs `cell` from a fresh state over the time steps that lie end to end in its source."""

    cell: "Network"
    reverse: bool = False
    """If this is true, it starts at the last time step. The results keep the source's order either way."""
    every_step: bool = True
    """If this is false, only the result that is computed last is kept."""

    @property
    def length(self) -> int:
        return self.source.width // self.cell.input.width

    @cached_property
    def width(self) -> int:
        return self.cell.output.width * (self.length if self.every_step else 1)

    @property
    def parameter_count(self) -> int:
        return self.cell.parameter_count

    @property
    def traits(self) -> LayerTraits:
        cost = self.length * self.cell.multiply_adds
        return LayerTraits(f"recurrence over {self.length}", is_linear=False, mixes_units=True, multiply_adds=cost)

    def _check(self) -> None:
        self._require(self.cell.has_state and not self.cell.every(Recurrence), "its cell is no recurrent step")
        self._require(not self.cell.is_random, "it has dropout inside its cell")
        self._require(self.source.width % self.cell.input.width == 0, "its source is no whole number of time steps")
        self._require(type(self.reverse) is type(self.every_step) is bool, "its flags are neither true nor false")
