"""The kinds of node in a network. Each is immutable, and checks itself as it is made."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph import activations
from edgemp.support.arrays import Float32, Float64, frozen_array

MAX_NODES = 2_000
MAX_WIDTH = 16_384

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node:
    """One vector. `name` is the user's text: it is for messages, and never reaches generated code."""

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
    def arrays(self) -> dict[str, Float32]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _takes(self, count: int) -> bool:
        return count == 1

    def _check(self) -> None:
        """Validate and normalise the fields that a subclass adds."""

    def _require(self, condition: object, problem: str) -> None:
        if not condition:
            raise EdgempError(f"{self!r} is not usable: {problem}.")

    def _freeze(self, field: str, *shape: int) -> None:
        object.__setattr__(self, field, frozen_array(getattr(self, field), f"The {field} of {self!r}", shape))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Input(Node):
    """All of the model's inputs, concatenated."""

    size: int

    @cached_property
    def width(self) -> int:
        return self.size

    def _takes(self, count: int) -> bool:
        return count == 0

    def _check(self) -> None:
        self._require(type(self.size) is int, "its size is not a whole number")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dense(Node):
    """weight @ x + bias"""

    weight: Float32
    bias: Float32

    @cached_property
    def width(self) -> int:
        return len(self.weight)

    def _check(self) -> None:
        self._freeze("weight", self.width, self.source.width)
        self._freeze("bias", self.width)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scale(Node):
    """scale * x + shift, unit by unit: BatchNorm, scalers and arithmetic with constants."""

    scale: Float32
    shift: Float32

    def _check(self) -> None:
        self._freeze("scale", self.width)
        self._freeze("shift", self.width)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dropout(Node):
    """PyTorch's dropout. `declared` marks a site or a rate that came from the user, not from the model."""

    rate: float
    declared: bool = False

    def _check(self) -> None:
        inside = 0 < self.rate < 1 and np.float32(self.rate) < 1
        self._require(inside, f"its rate is {self.rate:g}, but must lie above 0 and below 1")
        self._require(isinstance(self.declared, bool), "`declared` is neither true nor false")
        object.__setattr__(self, "rate", float(self.rate))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Activation(Node):
    """One of `activations.FUNCTIONS`. An infinite bound of `clip` is kept as the largest float32."""

    kind: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: Float64) -> Float64:
        return activations.FUNCTIONS[self.kind](x, *self.parameters)

    def _check(self) -> None:
        self._require(self.kind in activations.FUNCTIONS, f"there is no activation {self.kind!r}")
        values = np.clip(self.parameters, -_FLOAT32_MAX, _FLOAT32_MAX) if self.kind == "clip" else self.parameters
        values = frozen_array(values, f"The parameters of {self!r}", (activations.parameter_count(self.kind),))
        self._require(self.kind != "clip" or values[0] <= values[1], "its lower bound is above its upper bound")
        object.__setattr__(self, "parameters", tuple(values.tolist()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerNorm(Node):
    gain: Float32
    shift: Float32
    epsilon: float

    def _check(self) -> None:
        self._freeze("gain", self.width)
        self._freeze("shift", self.width)
        self._require(0 <= self.epsilon < _FLOAT32_MAX, f"its epsilon is {self.epsilon}")
        object.__setattr__(self, "epsilon", float(self.epsilon))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Add(Node):
    def _takes(self, count: int) -> bool:
        return count == 2

    def _check(self) -> None:
        left, right = (source.width for source in self.sources)
        self._require(left == right, f"it adds vectors of widths {left} and {right}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Concat(Node):
    @cached_property
    def width(self) -> int:
        return sum(source.width for source in self.sources)

    def _takes(self, count: int) -> bool:
        return 1 <= count <= MAX_NODES

    def parts(self) -> Iterator[tuple[Node, int]]:
        """Each source, and where it starts."""
        start = 0
        for source in self.sources:
            yield source, start
            start += source.width


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Slice(Node):
    """x[start:stop]"""

    start: int
    stop: int

    @cached_property
    def width(self) -> int:
        return self.stop - self.start

    def _check(self) -> None:
        whole = type(self.start) is int and type(self.stop) is int
        inside = whole and 0 <= self.start < self.stop <= self.source.width
        self._require(inside, f"{self.start}:{self.stop} is not inside a width of {self.source.width}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Softmax(Node):
    """Allowed only as the output, or as a direct part of a Concat that is the output."""

    log: bool = False

    def _check(self) -> None:
        self._require(isinstance(self.log, bool), "`log` is neither true nor false")
