"""Layers that apply a function to each unit by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from edgemp.graph import activations, operations
from edgemp.graph.node import LayerTraits, Node
from edgemp.support.arrays import FLOAT32_MAX, Float32, Float64, frozen_array

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scale(Node):
    """It gives scale * x + shift, unit by unit. That covers BatchNorm, scalers and arithmetic with constants."""

    scale: Float32
    shift: Float32

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("scale", is_linear=True, mixes_units=False, multiply_adds=0)

    def _check(self) -> None:
        self._freeze("scale", self.width)
        self._freeze("shift", self.width)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Activation(Node):
    """It applies one of `activations.FUNCTIONS`. An infinite bound of `clip` is kept as the largest float32."""

    kind: str
    parameters: tuple[float, ...] = ()
    own_rule: bool = False
    """If set, moments go through this layer by its own rule, and it forms no formula with the layers ahead of it."""

    def __call__(self, x: Float64) -> Float64:
        return activations.FUNCTIONS[self.kind](x, *self.parameters)

    @property
    def traits(self) -> LayerTraits:
        description = " ".join([self.kind, *(f"{value:g}" for value in self.parameters)])
        return LayerTraits(description, is_linear=False, mixes_units=False, multiply_adds=0)

    def _check(self) -> None:
        self._require(self.kind in activations.FUNCTIONS, f"there is no activation {self.kind!r}")
        values = np.clip(self.parameters, -FLOAT32_MAX, FLOAT32_MAX) if self.kind == "clip" else self.parameters
        values = frozen_array(values, f"The parameters of {self!r}", (activations.parameter_count(self.kind),))
        self._require(self.kind != "clip" or values[0] <= values[1], "its lower bound is above its upper bound")
        object.__setattr__(self, "parameters", tuple(values.tolist()))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Operation(Node):
    """It applies one of `operations.FUNCTIONS` to its sources, with the rows of `constants` at `constant_at`."""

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

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits(self.kind, is_linear=False, mixes_units=False, multiply_adds=0)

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
    """It joins unit-wise layers into one function. `formulas.fused` derives it, and no bundle holds one.

    Its values are the sources, the rows of `constants`, and then each term's. The last is the result.
    """

    terms: tuple[operations.Term, ...]
    constants: Float32
    is_curve: bool = False
    """It has one variable, and is defined and continuous everywhere, as an activation is."""

    def __call__(self, *sources: Float64) -> Float64:
        return operations.evaluated(self.terms, *sources, *self.constants.astype(np.float64))[-1]

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("formula", is_linear=False, mixes_units=False, multiply_adds=0)

    def _takes(self, count: int) -> bool:
        return count >= 1
