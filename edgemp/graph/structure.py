"""The shapes in a network that the methods treat specially. The compiler and the reference must agree on them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from typing_extensions import assert_never

from edgemp.graph import layers
from edgemp.graph.layers import (
    Activation,
    Dense,
    Dropout,
    Formula,
    LayerNorm,
    Node,
    Scale,
    Slice,
    Softmax,
    as_layer,
    is_curve,
)
from edgemp.graph.network import Network
from edgemp.support.arrays import Float64

_EVERY_MASK_UP_TO = 4
_PAIRS_UP_TO = 6


def without_dropout(network: Network) -> Network:
    return network.rewritten(lambda _, node: node.source if isinstance(node, Dropout) else node)


def downstream(network: Network, origins: Iterable[Node]) -> set[Node]:
    """The origins, and every node that depends on one."""
    reached: set[Node] = set(origins)
    for node in network.nodes:
        if reached.intersection(node.sources):
            reached.add(node)
    return reached


def hidden_layer(trunk: Network) -> Node:
    """What the last dense layer reads, ahead of any linear layers. Narrow ones near the output are passed over."""
    candidates = [trunk.input]
    for node in (dense.source for dense in trunk.every(Dense)):
        while isinstance(node, Dense | Scale | Dropout):
            node = node.source
        candidates.append(node)
    wide = [node for node in candidates if node is not trunk.input and node.width > trunk.output.width]
    return (wide or candidates)[-1]


@dataclass(frozen=True)
class SoftmaxHead:
    """A softmax among the outputs, or a slice of one."""

    start: int
    width: int
    log: bool


def split_softmax(network: Network) -> tuple[Network, list[SoftmaxHead]]:
    """The network that gives logits in place of probabilities, and where they are."""
    ends = [(part.source if isinstance(part, Slice) else part, start, part.width) for part, start in network.heads]
    heads = [SoftmaxHead(start, width, end.log) for end, start, width in ends if isinstance(end, Softmax)]
    return network.rewritten(lambda _, node: passed_on(node.source) if isinstance(node, Softmax) else node), heads


def passed_on(node: Node) -> Node:
    """Stands in for a last layer that is taken off, since a norm is staged differently once it is the output."""
    return Scale(sources=(node,), scale=np.ones(node.width, np.float32), shift=np.zeros(node.width, np.float32))


def bends(node: Node) -> bool:
    """Whether a layer is other than linear in its sources."""
    match layer := as_layer(node):
        case layers.Input() | Dense() | Scale() | Dropout() | layers.Add() | layers.Concat() | Slice():
            return False
        case Activation() | Formula() | layers.Operation() | LayerNorm() | Softmax() | layers.Ensemble():
            return True
        case _:
            assert_never(layer)


def dropout_after_activations(network: Network) -> Network:
    """The same random function, with no dropout directly (or through scalings) ahead of an activation.

    A dropped unit is a spike, not the normal input that the activation rules assume. After the move it is exact.
    """
    shared: set[Node] = set()

    def move(old: Node, node: Node) -> Node:
        if is_curve(node):
            scales: list[Scale] = []
            source = node.source
            while isinstance(source, Scale) and source not in shared:
                scales.insert(0, source)
                source = source.source
            if isinstance(source, Dropout) and source not in shared:
                node = _swapped(source, scales, node)
        if len(network.consumers[old]) > 1:
            shared.add(node)
        return node

    return network.rewritten(move)


def _swapped(dropout: Dropout, scales: list[Scale], activation: Activation | Formula) -> Node:
    """f(mask x / keep) = f(0) + mask (f(x / keep) - f(0)), where f is the scalings and then the activation."""
    if not scales and isinstance(activation, Activation) and activation.kind in ("relu", "leaky_relu"):
        return replace(dropout, sources=(replace(activation, sources=dropout.sources),))

    def scaled(source: Node, scale: float, shift: Float64) -> Node:
        factors = np.full(source.width, scale, np.float32)
        return Scale(sources=(source,), scale=factors, shift=shift.astype(np.float32))

    keep, dropped = 1 - dropout.rate, np.zeros(dropout.width)
    node = scaled(dropout.source, 1 / keep, dropped)
    for scale in scales:
        node, dropped = replace(scale, sources=(node,)), dropped * scale.scale + scale.shift
    node, dropped = replace(activation, sources=(node,)), activation(dropped)
    node = replace(dropout, sources=(scaled(node, keep, -keep * dropped),))
    return scaled(node, 1, dropped) if scales or dropped.any() else node


@dataclass(frozen=True)
class DroqBlock:
    dropout: Dropout
    norm: LayerNorm
    activation: Activation | Formula


def droq_blocks(network: Network, enumerated: Node | None) -> dict[Node, DroqBlock]:
    """Each dropout, LayerNorm and activation in a row, under all three of its nodes."""
    blocks: dict[Node, DroqBlock] = {}
    for activation in filter(is_curve, network.nodes):
        norm = activation.source
        if not isinstance(norm, LayerNorm) or not isinstance(dropout := norm.source, Dropout) or dropout is enumerated:
            continue
        if len(network.consumers[norm]) == len(network.consumers[dropout]) == 1:
            blocks |= dict.fromkeys((dropout, norm, activation), DroqBlock(dropout, norm, activation))
    return blocks


@dataclass(frozen=True)
class InputCases:
    """Masks of a dropout on the inputs, starting with the one that drops nothing."""

    dropout: Dropout
    dropped: list[tuple[int, ...]]
    weights: Float64
    spread_weights: Float64
    about_mean: bool
    """Whether the cases' scatter is taken about their mean. Otherwise it is taken about the first case."""


def input_cases(network: Network) -> InputCases | None:
    """A few dropped inputs are far from normal, so `skew` lists them. None where that is needless or impossible."""
    mixed = downstream(network, [node for node in network.nodes if isinstance(node, Dense | LayerNorm)])
    dropout = next((node for node in network.every(Dropout) if node not in mixed), None)
    if dropout is None or not any(map(bends, downstream(network, [dropout]))):
        return None
    d, p = dropout.width, dropout.rate
    if d <= _EVERY_MASK_UP_TO:
        by_count = [p**count * (1 - p) ** (d - count) for count in range(d + 1)]
    elif d <= _PAIRS_UP_TO and (d - 1) * p <= 1:
        by_count = [1 - d * p + d * (d - 1) / 2 * p**2, p - (d - 1) * p**2, p**2]
    elif d * p <= 1:
        by_count = [1 - d * p, p]
    else:
        return None
    dropped = [units for count in range(len(by_count)) for units in combinations(range(d), count)]
    weights = np.maximum([by_count[len(units)] for units in dropped], 0)
    about_mean = d <= _PAIRS_UP_TO
    return InputCases(dropout, dropped, weights, weights if about_mean else weights * (1 - p), about_mean)
