"""How far a correct float32 implementation may stray from the reference."""

import numpy as np

from edgemp.graph import structure
from edgemp.graph.layers import Activation, Add, Concat, Dense, LayerNorm, Node, Scale, Slice
from edgemp.graph.network import Network
from edgemp.methods import Traits
from edgemp.reference.sampling import apply
from edgemp.reference.sweeps import Sweep
from edgemp.support.arrays import Float64

MEAN_SHARE = 0.002
STD_SHARE = 0.005
TOLERANCES = (
    f"The mean may differ by {MEAN_SHARE:.1%} of the std, and the std by {STD_SHARE:.1%} of itself."
    " Both also get the room for float32 rounding, which is typically 2e-5 of the output's size."
)

_SUM = 1e-5  # of the terms of a long sum
_ROUNDING = 5e-7  # of the result of a few operations
_FIT = 2e-4  # of the std of an activation's input
_EXACT_NEAR_ZERO = ("relu", "leaky_relu", "clip")


def rounding_room(network: Network, x: Float64, v: Float64) -> Float64:
    """Each layer's float32 error, carried to the outputs as if it were independent noise."""
    logits, heads = structure.split_softmax(network)
    sweep = Sweep(logits, Traits(), x, v, {})
    squares = {logits.input: np.zeros_like(x)}
    for node in logits.nodes[1:]:
        carried = _carried(node, sweep, [squares[source] for source in node.sources])
        squares[node] = carried + (_ROUNDING * sweep.means[node]) ** 2
    room = np.sqrt(squares[logits.output])
    for head in heads:
        part = room[:, head.start : head.start + head.width]
        part[:] = part.max(1, keepdims=True) * (2 if head.log else 0.5) + _SUM
    return room


def _carried(node: Node, sweep: Sweep, squares: list[Float64]) -> Float64:
    m, v, result = sweep.means[node.source], sweep.variances[node.source], sweep.means[node]
    error = squares[0]
    match node:
        case Dense():
            error = (error + _SUM**2 * (m**2 + v)) @ np.square(node.weight, dtype=np.float64).T
            error += (_SUM * (result - node.bias)) ** 2
        case Scale():
            error = (error + (_ROUNDING * m * (node.scale != 1)) ** 2) * np.square(node.scale, dtype=np.float64)
        case Activation(kind="exp"):
            error = (error + (_ROUNDING * m) ** 2) * result**2
        case Activation():
            steepest = 1 if node.kind == "clip" else max([1, *map(abs, node.parameters)])
            error = (error + _FIT**2 * v + _ROUNDING**2 * (node.kind not in _EXACT_NEAR_ZERO)) * steepest**2
        case LayerNorm():
            spread = (m.var(1) + v.mean(1) + node.epsilon)[:, None]
            error = (error + error.mean(1, keepdims=True) + _SUM**2 * (m**2 + spread)) * node.gain**2 / spread
        case Add() | Concat() | Slice():
            error = apply(node, *squares)
    return error
