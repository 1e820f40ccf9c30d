"""How far a correct float32 implementation may stray from the reference."""

from typing import NamedTuple

import numpy as np
from typing_extensions import assert_never

from edgemp.graph import activations, formulas, layers, operations
from edgemp.graph.layers import Formula, Node, as_layer
from edgemp.graph.network import Network
from edgemp.methods import Traits
from edgemp.reference.sampling import apply
from edgemp.reference.sweeps import Sweep, norm_statistics
from edgemp.support.arrays import Float64


class Tolerances(NamedTuple):
    mean: float
    """Of the std."""
    std: float
    """Of itself."""
    jacobian: float
    """Of the output's steepest slope."""
    nudge: float
    """Of an input's size: so small a change is lost in rounding, and may put a unit on the other side of a kink."""


def tolerances_for(network: Network) -> Tolerances:
    """Integer products round their operands to 16 bits, and some slopes to 7."""
    return Tolerances(0.01, 0.04, 0.01, 1e-3) if network.precision == "int8" else Tolerances(0.002, 0.005, 0.005, 1e-5)


_OPERAND = 1e-4  # of the largest operand of an integer product
_SUM = 1e-5  # of the terms of a long sum
_ROUNDING = 5e-7  # of the result of a few operations
_FIT = 2e-4  # of the std of an activation's input
_EXACT_NEAR_ZERO = ("relu", "leaky_relu", "clip", "abs", "square")


def rounding_room(network: Network, x: Float64, v: Float64) -> Float64:
    """Each layer's float32 error, carried to the outputs as if it were independent noise."""
    network = formulas.fused(network)
    sweep = Sweep(network, Traits(), x, v, {})
    squares = {network.input: np.zeros_like(x)}
    for node in network.nodes[1:]:
        carried = _carried(node, sweep, [squares[source] for source in node.sources])
        squares[node] = carried + (_ROUNDING * sweep.means[node]) ** 2
    return np.sqrt(squares[network.output])


def _carried(node: Node, sweep: Sweep, squares: list[Float64]) -> Float64:
    m, v, result = sweep.means[node.source], sweep.variances[node.source], sweep.means[node]
    error = squares[0]
    match layer := as_layer(node):
        case layers.Input() | layers.Dropout():
            pass
        case layers.Dense():
            if isinstance(layer, layers.RoundedDense) and layer.levels.dtype == np.int8:
                error = error + (_OPERAND * max(1, m.shape[1] / 512)) ** 2 * (m**2 + v).max(1, keepdims=True)
            error = (error + _SUM**2 * (m**2 + v)) @ np.square(layer.weight, dtype=np.float64).T
            error += (_SUM * (result - layer.bias)) ** 2
        case layers.Scale():
            error = (error + (_ROUNDING * m * (layer.scale != 1)) ** 2) * np.square(layer.scale, dtype=np.float64)
        case layers.Activation(kind="exp"):
            error = (error + (_ROUNDING * m) ** 2) * result**2
        case layers.Activation(kind="square"):
            error = error * (4 * (m**2 + v) + error)
        case layers.Activation():
            steepest = 1 if layer.kind == "clip" else max([1, *map(abs, layer.parameters)])
            error = (error + _FIT**2 * v + _ROUNDING**2 * (layer.kind not in _EXACT_NEAR_ZERO)) * steepest**2
        case layers.Formula():
            means, stds = [sweep.means[source] for source in layer.sources], np.sqrt(v) * layer.is_curve
            errors = [_formula_error(layer, [each + z * stds for each in means], squares) for z in (-2, 0, 2)]
            error = np.max(errors, 0) ** 2 + _FIT**2 * sweep.variances[node]
        case layers.Operation(kind="multiply"):
            powers = [sweep.means[source] ** 2 + sweep.variances[source] for source in layer.sources]
            error = 2 * (squares[0] * powers[1] + squares[1] * powers[0])
        case layers.Operation():
            error = squares[0] + squares[1] + _FIT**2 * (v + sweep.variances[layer.sources[1]])
        case layers.LayerNorm():
            spread = norm_statistics(layer, m, v)[1] ** 2
            error = (error + error.mean(1, keepdims=True) + _SUM**2 * (m**2 + spread)) * layer.gain**2 / spread
        case layers.Add() | layers.Concat() | layers.Slice() | layers.Ensemble():
            error = apply(layer, *squares)
        case layers.Softmax():
            error = (np.sqrt(error.max(1, keepdims=True)) * (2 if layer.log else 0.5) + _SUM + 0 * error) ** 2
        case _:
            assert_never(layer)
    return error


def _formula_error(formula: Formula, sources: list[Float64], squares: list[Float64]) -> Float64:
    """Each operand is moved by its error both ways, which also finds a jump that rounding could cross."""
    values = operations.evaluated(formula.terms, *sources, *formula.constants.astype(np.float64))
    errors = [*map(np.sqrt, squares), *np.zeros(formula.constants.shape)]
    for term in formula.terms:
        value, operands = values[len(errors)], [values[at] for at in term.operands]
        exact = term.kind in operations.JUMPING - {"remainder", "atan2"}
        error = np.abs(value) * (0 if exact else _SUM if term.kind in ("exp", "expm1", "power") else _ROUNDING)
        if term.kind in activations.FUNCTIONS and term.kind not in _EXACT_NEAR_ZERO:
            error += _ROUNDING
        for i, at in enumerate(term.operands):
            moved = (term(*operands[:i], operands[i] + way * errors[at], *operands[i + 1 :]) for way in (-1, 1))
            error += np.nan_to_num(np.fmax(*(np.abs(each - value) for each in moved)))
        errors.append(error)
    return np.asarray(errors[-1])
