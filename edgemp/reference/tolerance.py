"""How far a correct float32 implementation may stray from the reference."""

from typing import NamedTuple

import numpy as np

from edgemp.graph import structure
from edgemp.graph.layers import Activation, Add, Concat, Dense, LayerNorm, Node, RoundedDense, Scale, Slice
from edgemp.graph.network import Network
from edgemp.methods import Traits
from edgemp.reference.sampling import apply
from edgemp.reference.sweeps import Sweep
from edgemp.support.arrays import Float64


class Shares(NamedTuple):
    mean: float
    """Of the std."""
    std: float
    """Of itself."""
    jacobian: float
    """Of the output's steepest slope."""
    nudge: float
    """Of an input's size: so small a change is lost in rounding, and may put a unit on the other side of a kink."""


def shares_for(network: Network) -> Shares:
    """Integer products round their operands to 16 bits, and some slopes to 7."""
    return Shares(0.01, 0.04, 0.01, 1e-3) if network.precision == "int8" else Shares(0.002, 0.005, 0.005, 1e-5)


_OPERAND = 1e-4  # of the largest operand of an integer product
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
            if isinstance(node, RoundedDense) and node.levels.dtype == np.int8:
                error = error + (_OPERAND * max(1, m.shape[1] / 512)) ** 2 * (m**2 + v).max(1, keepdims=True)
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
