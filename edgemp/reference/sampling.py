"""Run the network itself: with dropout off, or under given masks."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import assert_never

from edgemp.graph import layers
from edgemp.graph.layers import Dropout, Node, as_layer
from edgemp.graph.network import Network
from edgemp.support.arrays import Float64


def plain(network: Network, rows: ArrayLike) -> Float64:
    """Outputs (n, k) for inputs (n, d), with dropout off."""
    return every_value(network, rows)[network.output]


def run(network: Network, rows: ArrayLike, drop: Callable[[Dropout, Float64], Float64]) -> Float64:
    return every_value(network, rows, drop)[network.output]


def every_value(
    network: Network, rows: ArrayLike, drop: Callable[[Dropout, Float64], Float64] = lambda _, values: values
) -> dict[Node, Float64]:
    values = {network.input: np.asarray(rows, np.float64)}
    for node in network.nodes[1:]:
        sources = [values[source] for source in node.sources]
        values[node] = drop(node, sources[0]) if isinstance(node, Dropout) else apply(node, *sources)
    return values


def apply(node: Node, x: Float64, *others: Float64) -> Float64:
    """What a node does with dropout off, along the last axis."""
    match layer := as_layer(node):
        case layers.Input() | layers.Dropout():
            return x
        case layers.Dense():
            return x @ layer.weight.T + layer.bias
        case layers.Scale():
            return np.asarray(x * layer.scale + layer.shift)
        case layers.Activation():
            return layer(x)
        case layers.Operation():
            return layer(x, *others)
        case layers.Formula():  # one unit outside its domain fails the row, whether or not an output reads it
            values = layer(x, *others)
            return np.where(np.isnan(values).any(-1, keepdims=True), np.nan, values)
        case layers.LayerNorm():
            deviations = x - layer.centred * x.mean(-1, keepdims=True)
            spread = np.sqrt((deviations**2).mean(-1, keepdims=True) + layer.epsilon)
            return np.asarray(deviations / np.maximum(spread + layer.margin, layer.floor) * layer.gain + layer.shift)
        case layers.Add():
            return x + others[0]
        case layers.Ensemble():
            return np.asarray(np.mean([x, *others], 0))
        case layers.Concat():
            return np.concatenate([x, *others], -1)
        case layers.Slice():
            return x[..., layer.start : layer.stop]
        case layers.Softmax():
            logarithm: Float64 = x - np.logaddexp.reduce(x, -1, keepdims=True)
            return logarithm if layer.log else np.exp(logarithm)
        case _:
            assert_never(layer)
