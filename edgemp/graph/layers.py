"""The kinds of node in a network. Each is immutable, and checks itself as it is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.dense import Dense as Dense
from edgemp.graph.dense import QuantizedDense as QuantizedDense
from edgemp.graph.feature_maps import Convolution as Convolution
from edgemp.graph.feature_maps import Gather as Gather
from edgemp.graph.feature_maps import Pool as Pool
from edgemp.graph.feature_maps import QuantizedConvolution as QuantizedConvolution
from edgemp.graph.node import MAX_NODES as MAX_NODES
from edgemp.graph.node import MAX_WIDTH as MAX_WIDTH
from edgemp.graph.node import LayerTraits, Leaf
from edgemp.graph.node import Node as Node
from edgemp.graph.recurrent import Recurrence as Recurrence
from edgemp.graph.recurrent import State as State
from edgemp.graph.unitwise import Activation as Activation
from edgemp.graph.unitwise import Formula as Formula
from edgemp.graph.unitwise import Operation as Operation
from edgemp.graph.unitwise import Scale as Scale
from edgemp.support.arrays import FLOAT32_MAX, Float32

MAX_CLASSES = 16_384


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Input(Leaf):
    """It holds all of the model's inputs, end to end."""

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("input", is_linear=True, mixes_units=False, multiply_adds=0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dropout(Node):
    """It drops units as PyTorch does. `declared` marks a site or a rate that came from the user, not the model."""

    rate: float
    declared: bool = False
    channels: int | None = None
    """If set, it drops whole channels of a feature map: unit u takes the mask u % channels."""

    @property
    def masks(self) -> int:
        return self.channels or self.width

    @property
    def drops_channels(self) -> bool:
        return self.masks < self.width

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits(
            f"{'channel ' * self.drops_channels}dropout {self.rate:g}",
            is_linear=True,
            mixes_units=False,
            multiply_adds=0,
        )

    def _check(self) -> None:
        inside = 0 < self.rate < 1 and np.float32(self.rate) < 1
        self._require(inside, f"its rate is {self.rate:g}, but must lie above 0 and below 1")
        self._require(isinstance(self.declared, bool), "`declared` is neither true nor false")
        divides = type(self.channels) is int and self.channels > 0 and self.width % self.channels == 0
        self._require(self.channels is None or divides, f"its units do not make {self.channels} channels")
        object.__setattr__(self, "rate", float(self.rate))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerNorm(Node):
    """It gives gain * d / max(sqrt(mean(d²) + epsilon) + margin, floor) + shift. d is x, less its mean if `centred`.

    That covers RMSNorm, L2 normalisation and the norms that people write by hand.
    """

    gain: Float32
    shift: Float32
    epsilon: float
    centred: bool = True
    margin: float = 0.0
    floor: float = 0.0
    own_rule: bool = False
    """If set, moments go through this layer by its own rule, even where it is small and comes last."""

    @property
    def traits(self) -> LayerTraits:
        description = "layer_norm" if self.centred else "rms_norm"
        return LayerTraits(description, is_linear=False, mixes_units=True, multiply_adds=0)

    def _check(self) -> None:
        self._freeze("gain", self.width)
        self._freeze("shift", self.width)
        self._require(isinstance(self.centred, bool), "`centred` is neither true nor false")
        for name in ("epsilon", "margin", "floor"):
            self._require(0 <= getattr(self, name) < FLOAT32_MAX, f"its {name} is {getattr(self, name)}")
            object.__setattr__(self, name, float(getattr(self, name)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Add(Node):
    own_rule: bool = False
    """If set, moments go through this layer by its own rule, and it forms no formula with the layers ahead of it."""

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("add", is_linear=True, mixes_units=False, multiply_adds=0)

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

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("concat", is_linear=True, mixes_units=False, multiply_adds=0)

    def _takes(self, count: int) -> bool:
        return 1 <= count <= MAX_NODES

    def parts(self) -> Iterator[tuple[Node, int]]:
        """Yield each source, and where it starts."""
        start = 0
        for source in self.sources:
            yield source, start
            start += source.width


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Slice(Node):
    """It gives x[start:stop]."""

    start: int
    stop: int

    @cached_property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits(f"slice {self.start}:{self.stop}", is_linear=True, mixes_units=False, multiply_adds=0)

    def _check(self) -> None:
        whole = type(self.start) is int and type(self.stop) is int
        inside = whole and 0 <= self.start < self.stop <= self.source.width
        self._require(inside, f"{self.start}:{self.stop} is not inside a width of {self.source.width}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Softmax(Node):
    """A softmax may only be a direct part of the output, whole or in slices."""

    log: bool = False

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits("log_softmax" if self.log else "softmax", is_linear=False, mixes_units=True, multiply_adds=0)

    def _check(self) -> None:
        self._require(isinstance(self.log, bool), "`log` is neither true nor false")
        self._require(self.width <= MAX_CLASSES, f"it has {self.width:,} classes, and the limit is {MAX_CLASSES:,}")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ensemble(Node):
    """It gives one of its sources, drawn evenly, or their mean when noise is off. It may only be the output."""

    @property
    def traits(self) -> LayerTraits:
        return LayerTraits(f"ensemble of {len(self.sources)}", is_linear=False, mixes_units=False, multiply_adds=0)

    def _takes(self, count: int) -> bool:
        return 2 <= count <= MAX_NODES

    def _check(self) -> None:
        self._require(all(source.width == self.width for source in self.sources), "its members differ in width")


Layer = (
    Input
    | State
    | Recurrence
    | Dense
    | Convolution
    | Pool
    | Gather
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
"""This lists every kind of node. A pass matches on `as_layer(node)` and ends in `assert_never`, so mypy checks it."""


def is_curve(node: Node) -> TypeGuard[Activation | Formula]:
    return isinstance(node, Activation) or (isinstance(node, Formula) and node.is_curve)


def side_by_side(nodes: Sequence[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else Concat(sources=tuple(nodes))


def as_layer(node: Node) -> Layer:
    """An importer has nodes of its own, which must not outlive the import."""
    if not isinstance(node, Layer):
        raise EdgempError(f"{node!r} is not a kind of layer that edgemp has.")
    return node


def traits_of(node: Node) -> LayerTraits:
    return as_layer(node).traits
