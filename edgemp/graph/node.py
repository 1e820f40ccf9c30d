"""What every node of a network has in common."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Table, frozen_array

MAX_NODES = 2_000
MAX_WIDTH = 2**21


@dataclass(frozen=True)
class LayerTraits:
    """These tell the rest of edgemp what a kind of layer is like. There are no defaults, so a new kind must decide."""

    description: str
    """These few words go into tables and into comments in code. None of them is the user's."""
    is_linear: bool
    """This is true if the result is a linear function of the sources, plus a constant."""
    mixes_units: bool
    """This is true if one unit of a source reaches several of the result's, or several reach one."""
    multiply_adds: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node:
    """A node gives one vector. Its `name` is the user's text, so it never reaches generated code."""

    name: str = ""
    sources: tuple["Node", ...] = ()

    def __post_init__(self) -> None:
        self._require(isinstance(self.name, str), "its name is not text")
        self._require(self._takes(len(self.sources)), f"it cannot take {len(self.sources)} inputs")
        self._check()
        self._require(1 <= self.width <= MAX_WIDTH, f"its width of {self.width:,} is outside 1 to {MAX_WIDTH:,}")

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.name!r}" if self.name else type(self).__name__

    @property
    def source(self) -> "Node":
        return self.sources[0]

    @cached_property
    def width(self) -> int:
        return self.source.width

    @property
    def arrays(self) -> dict[str, Table]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def parameter_count(self) -> int:
        return sum(array.size for array in self.arrays.values())

    def _takes(self, count: int) -> bool:
        return count == 1

    def _check(self) -> None:
        """Validate and normalise the fields that a subclass adds."""

    def _require(self, condition: object, problem: str) -> None:
        if not condition:
            raise EdgempError(f"{self!r} is not usable: {problem}.")

    def _freeze(self, name: str, *shape: int) -> None:
        object.__setattr__(self, name, frozen_array(getattr(self, name), f"The {name} of {self!r}", shape))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Leaf(Node):
    """A leaf has no sources. Each call is given its values."""

    size: int

    @cached_property
    def width(self) -> int:
        return self.size

    def _takes(self, count: int) -> bool:
        return count == 0

    def _check(self) -> None:
        self._require(type(self.size) is int, "its size is not a whole number")
