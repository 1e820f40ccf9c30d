"""The kinds of node in a network. Each is immutable, and checks itself as it is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from edgemp.errors import EdgempError
from edgemp.graph import activations, operations
from edgemp.support.arrays import Float32, Float64, Table, as_float32, frozen_array, frozen_table

MAX_NODES = 2_000
MAX_WIDTH = 16_384

_FLOAT32_MAX = float(np.finfo(np.float32).max)

_T = TypeVar("_T")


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
    def arrays(self) -> dict[str, Table]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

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

    def scaled(self, factors: Float64, shift: Float32 | float = 0) -> "Dense":
        """The layer that gives factors * this + shift."""
        return replace(self, bias=as_float32(factors * self.bias + shift, "bias"), **self._scaled_weights(factors))

    def _scaled_weights(self, factors: Float64) -> dict[str, Any]:
        return {"weight": factors[:, None] * self.weight}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RoundedDense(Dense):
    """Its weights are int8 or float16 `levels`, times a step for each output."""

    weight: Float32 = field(init=False)
    levels: Table
    steps: Float32

    @property
    def arrays(self) -> dict[str, Table]:
        return {"levels": self.levels, "steps": self.steps, "bias": self.bias}

    def _check(self) -> None:
        levels = frozen_table(self.levels, f"The levels of {self!r}")
        self._require(levels.ndim == 2 and levels.dtype != np.float32, "its levels are no matrix of small numbers")
        self._require(levels.dtype != np.int8 or levels.min(initial=0) >= -127, "it has a level of -128")
        object.__setattr__(self, "levels", levels)
        self._freeze("steps", len(levels))
        object.__setattr__(self, "weight", self.steps[:, None].astype(np.float64) * levels)
        super()._check()

    def _scaled_weights(self, factors: Float64) -> dict[str, Any]:
        return {"steps": factors * self.steps}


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
    """gain * d / max(sqrt(mean(d²) + epsilon) + margin, floor) + shift, where d is x less its mean, or x itself.

    That covers RMSNorm, L2 normalisation and the norms that people write by hand.
    """

    gain: Float32
    shift: Float32
    epsilon: float
    centred: bool = True
    margin: float = 0.0
    floor: float = 0.0

    @property
    def is_standard(self) -> bool:
        return self.centred and not (self.margin or self.floor)

    def _check(self) -> None:
        self._freeze("gain", self.width)
        self._freeze("shift", self.width)
        self._require(isinstance(self.centred, bool), "`centred` is neither true nor false")
        for name in ("epsilon", "margin", "floor"):
            self._require(0 <= getattr(self, name) < _FLOAT32_MAX, f"its {name} is {getattr(self, name)}")
            object.__setattr__(self, name, float(getattr(self, name)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operation(Node):
    """One of `operations.FUNCTIONS`. Its operands are the sources, with the rows of `constants` at `constant_at`."""

    kind: str
    constants: Float32
    constant_at: tuple[int, ...]

    @staticmethod
    def of(kind: str, *operands: Node | ArrayLike, name: str = "") -> "Operation":
        sources = tuple(operand for operand in operands if isinstance(operand, Node))
        fixed = {at: operand for at, operand in enumerate(operands) if not isinstance(operand, Node)}
        width = sources[0].width
        constants = np.array([np.broadcast_to(values, width) for values in fixed.values()]).reshape(-1, width)
        return Operation(name=name, sources=sources, kind=kind, constants=constants, constant_at=tuple(fixed))

    def operands(self, sources: Sequence[_T], constants: Sequence[_T]) -> tuple[_T, ...]:
        """Put whatever stands for the sources and for the constants in the function's order."""
        varying, fixed = iter(sources), iter(constants)
        return tuple(next(fixed if at in self.constant_at else varying) for at in range(len(sources) + len(constants)))

    def __call__(self, *sources: Float64) -> Float64:
        with np.errstate(all="ignore"):
            return operations.FUNCTIONS[self.kind](*self.operands(sources, list(self.constants.astype(np.float64))))

    def _takes(self, count: int) -> bool:
        return count >= 1

    def _check(self) -> None:
        self._require(self.kind in operations.FUNCTIONS, f"there is no operation {self.kind!r}")
        count, places = operations.operand_count(self.kind), tuple(self.constant_at)
        self._require(len(self.sources) + len(places) == count, f"{self.kind} takes {count} operands")
        in_order = all(type(at) is int for at in places) and list(places) == sorted(set(places) & set(range(count)))
        self._require(in_order, "its constants have no places among the operands")
        self._require(all(source.width == self.width for source in self.sources), "its operands differ in width")
        self._freeze("constants", len(places), self.width)
        object.__setattr__(self, "constant_at", places)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Formula(Node):
    """Unit-wise layers as one function. `formulas.fused` derives it, and no bundle holds one.

    Its values are the sources, the rows of `constants`, and then each term's. The last is the result.
    """

    terms: tuple[operations.Term, ...]
    constants: Float32
    is_curve: bool = False
    """It has one variable, and is defined and continuous everywhere, as an activation is."""

    def __call__(self, *sources: Float64) -> Float64:
        return operations.evaluated(self.terms, *sources, *self.constants.astype(np.float64))[-1]

    def _takes(self, count: int) -> bool:
        return count >= 1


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
    """Allowed only as a direct part of the output, whole or in slices."""

    log: bool = False

    def _check(self) -> None:
        self._require(isinstance(self.log, bool), "`log` is neither true nor false")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ensemble(Node):
    """One of its sources, drawn evenly, or with noise off their mean. Allowed only as the output."""

    def _takes(self, count: int) -> bool:
        return 2 <= count <= MAX_NODES

    def _check(self) -> None:
        self._require(all(source.width == self.width for source in self.sources), "its members differ in width")


Layer = (
    Input
    | Dense
    | Scale
    | Dropout
    | Activation
    | LayerNorm
    | Operation
    | Formula
    | Add
    | Concat
    | Slice
    | Softmax
    | Ensemble
)
"""Every kind of node. A pass matches on `as_layer(node)` and ends in `assert_never`, so mypy finds a missing kind."""


def is_curve(node: Node) -> TypeGuard[Activation | Formula]:
    return isinstance(node, Activation) or (isinstance(node, Formula) and node.is_curve)


def as_layer(node: Node) -> Layer:
    """An importer has nodes of its own, which must not outlive the import."""
    if not isinstance(node, Layer):
        raise EdgempError(f"{node!r} is not a kind of layer that edgemp has.")
    return node
