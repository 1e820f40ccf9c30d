"""Run the network itself: with dropout off, or under given masks."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, LayerNorm, Node, Scale, Slice, Softmax
from edgemp.graph.network import Network
from edgemp.support.arrays import Float64


def plain(network: Network, rows: ArrayLike) -> Float64:
    """Outputs (n, k) for inputs (n, d), with dropout off."""
    return run(network, rows, lambda _, values: values)


def run(network: Network, rows: ArrayLike, drop: Callable[[Dropout, Float64], Float64]) -> Float64:
    values = {network.input: np.asarray(rows, np.float64)}
    for node in network.nodes[1:]:
        sources = [values[source] for source in node.sources]
        values[node] = drop(node, sources[0]) if isinstance(node, Dropout) else apply(node, *sources)
    return values[network.output]


def apply(node: Node, x: Float64, *others: Float64) -> Float64:
    """What a deterministic node does, along the last axis."""
    match node:
        case Dense():
            return x @ node.weight.T + node.bias
        case Scale():
            return np.asarray(x * node.scale + node.shift)
        case Activation():
            return node(x)
        case LayerNorm():
            centred = x - x.mean(-1, keepdims=True)
            return np.asarray(centred / np.sqrt(x.var(-1, keepdims=True) + node.epsilon) * node.gain + node.shift)
        case Add():
            return x + others[0]
        case Concat():
            return np.concatenate([x, *others], -1)
        case Slice():
            return x[..., node.start : node.stop]
        case Softmax():
            logarithm: Float64 = x - np.logaddexp.reduce(x, -1, keepdims=True)
            return logarithm if node.log else np.exp(logarithm)
    raise NotImplementedError(node)
