"""The shapes in a network that the methods treat specially. The compiler and the reference must agree on them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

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
    is_curve,
    traits_of,
)
from edgemp.graph.network import Network
from edgemp.support.arrays import Float64

_EVERY_MASK_UP_TO = 4
_PAIRS_UP_TO = 6
_SINGLES_UP_TO = 16_384


def without_dropout(network: Network) -> Network:
    return network.rewritten(lambda _, node: node.source if isinstance(node, Dropout) else node)


def downstream(network: Network, origins: Iterable[Node]) -> set[Node]:
    """Return the origins and every node that depends on one, in this call or through a state in a later one."""
    reached, pending = set[Node](), list(origins)
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            pending += network.consumers.get(node, [])
    return reached


def upstream(ends: Iterable[Node]) -> set[Node]:
    """Return the ends and every node that they depend on within one call."""
    reached, pending = set[Node](), list(ends)
    while pending:
        node = pending.pop()
        if node not in reached:
            reached.add(node)
            pending += node.sources
    return reached


def noisy_nodes(network: Network, sensor_noise: bool) -> set[Node]:
    return downstream(network, [*network.every(Dropout), *[network.input] * sensor_noise])


def noisy_states(network: Network, sensor_noise: bool) -> list[Node]:
    noisy = noisy_nodes(network, sensor_noise)
    return [state for state in network.states if state in noisy]


def readable_layers(trunk: Network) -> list[Node]:
    """List the layers that a guard can read. A saved guard holds a position in this list, so its order is fixed.

    Dense layers, scalings and dropouts are left out, since folding and the method change how many there are.
    """
    return [node for node in trunk.nodes if not isinstance(node, Dense | Scale | Dropout)]


@dataclass(frozen=True)
class SoftmaxHead:
    """It locates a softmax among the outputs, or a slice of one."""

    start: int
    width: int
    log: bool


def split_softmax(network: Network) -> tuple[Network, list[SoftmaxHead]]:
    """Return the network that gives logits in place of probabilities, and where they are."""
    ends = [(part.source if isinstance(part, Slice) else part, start, part.width) for part, start in network.heads]
    heads = [SoftmaxHead(start, width, end.log) for end, start, width in ends if isinstance(end, Softmax)]
    return network.rewritten(lambda _, node: passed_on(node.source) if isinstance(node, Softmax) else node), heads


def _swept(node: Node) -> Node:
    """Keep a norm that leads to `node` out of the tail."""
    if isinstance(node, Scale | Slice) and (source := _swept(node.source)) is not node.source:
        return replace(node, sources=(source,))
    return replace(node, own_rule=True) if isinstance(node, LayerNorm) else node


def passed_on(node: Node) -> Node:
    """Stand in for a last layer that is taken off, so that a norm ahead of it is swept as before."""
    node = _swept(node)
    return Scale(sources=(node,), scale=np.ones(node.width, np.float32), shift=np.zeros(node.width, np.float32))


def is_nonlinear(node: Node) -> bool:
    return not traits_of(node).is_linear


def dropout_after_activations(network: Network) -> Network:
    """Return the same random function, with no dropout ahead of an activation, even through scalings.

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
    """Use f(mask x / keep) = f(0) + mask (f(x / keep) - f(0)), where f is the scalings and then the activation."""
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
    """Find each dropout, LayerNorm and activation in a row, and list that block under all three of its nodes."""
    blocks: dict[Node, DroqBlock] = {}
    for activation in filter(is_curve, network.nodes):
        norm = activation.source
        if not isinstance(norm, LayerNorm) or not isinstance(dropout := norm.source, Dropout) or dropout is enumerated:
            continue
        if len(network.consumers[norm]) == len(network.consumers[dropout]) == 1 and not dropout.drops_channels:
            blocks |= dict.fromkeys((dropout, norm, activation), DroqBlock(dropout, norm, activation))
    return blocks


@dataclass(frozen=True)
class InputCases:
    """These are the likely masks of a dropout on the inputs, starting with the one that drops nothing."""

    dropout: Dropout
    dropped: list[tuple[int, ...]]
    weights: Float64
    spread_weights: Float64
    about_mean: bool
    """If this is true, the cases' scatter is taken about their mean, and otherwise about the first case."""


def input_cases(network: Network) -> InputCases | None:
    """Enumerate a few inputs' masks for `skew`, since dropped inputs are far from normal. Return None if it cannot."""
    mixed = downstream(network, [node for node in network.nodes if traits_of(node).mixes_units])
    dropout = next((node for node in network.every(Dropout) if node not in mixed), None)
    if dropout is None or network.has_state or not any(map(is_nonlinear, downstream(network, [dropout]))):
        return None
    d, p = dropout.masks, dropout.rate
    if d <= _EVERY_MASK_UP_TO:
        by_count = [p**count * (1 - p) ** (d - count) for count in range(d + 1)]
    elif d <= _PAIRS_UP_TO and (d - 1) * p <= 1:
        by_count = [1 - d * p + d * (d - 1) / 2 * p**2, p - (d - 1) * p**2, p**2]
    elif d * p <= 1 and d <= _SINGLES_UP_TO:
        by_count = [1 - d * p, p]
    else:
        return None
    dropped = [units for count in range(len(by_count)) for units in combinations(range(d), count)]
    weights = np.maximum([by_count[len(units)] for units in dropped], 0)
    about_mean = d <= _PAIRS_UP_TO
    return InputCases(dropout, dropped, weights, weights if about_mean else weights * (1 - p), about_mean)
