"""How far a correct float32 implementation may stray from the reference."""

from typing import NamedTuple

import numpy as np
from typing_extensions import assert_never

from edgemp.graph import activations, formulas, layers, operations
from edgemp.graph.layers import Formula, Node, as_layer
from edgemp.graph.network import Network
from edgemp.methods import Traits
from edgemp.reference import feature_maps
from edgemp.reference.sampling import apply, cell_leaves, kept_steps
from edgemp.reference.sweeps import Sweep, norm_statistics
from edgemp.support.arrays import Float64


class Tolerances(NamedTuple):
    mean: float
    """A mean may be off by this fraction of the std."""
    std: float
    """A std may be off by this fraction of itself."""
    jacobian: float
    """A slope may be off by this fraction of the output's steepest one."""
    nudge: float
    """This fraction of an input is lost in rounding, which may put a unit on the other side of a kink."""


def tolerances_for(network: Network) -> Tolerances:
    """Integer products round their operands to 16 bits, and some slopes to 7."""
    return Tolerances(0.01, 0.04, 0.01, 1e-3) if network.precision == "int8" else Tolerances(0.002, 0.005, 0.005, 1e-5)


_OPERAND = 1e-4  # An integer product's operands are rounded by this fraction of the largest.
_SUM = 1e-5  # A long sum is off by this fraction of its terms.
_ROUNDING = 5e-7  # A few operations are off by this fraction of their result.
_FIT = 2e-4  # A fitted activation rule is off by this fraction of its input's std.
REMEMBERED = 10  # A state holds about this many steps' errors.
_EXACT_NEAR_ZERO = ("relu", "leaky_relu", "clip", "abs", "square")


def rounding_room(network: Network, x: Float64, v: Float64) -> Float64:
    """Carry each layer's float32 error to the outputs, as if it were independent noise."""
    network = formulas.fused(network)
    sweep = Sweep(network, Traits(), x, v, {})
    squares = {leaf: np.zeros_like(sweep.means[leaf]) for leaf in network.leaves}
    for node in network.nodes[len(squares) :]:
        carried = _carried(node, sweep, [squares[source] for source in node.sources])
        squares[node] = carried + (_ROUNDING * sweep.means[node]) ** 2
    if not network.has_state:
        return np.sqrt(squares[network.output])
    # A state gathers each step's error for as long as it remembers, and passes it on in the next call.
    squares |= {state: REMEMBERED**2 * squares[update] for state, update in network.updates.items()}
    for node in network.nodes[len(network.leaves) :]:
        squares[node] += _carried(node, sweep, [squares[source] for source in node.sources])
    return np.sqrt(squares[network.output])


def _carried(node: Node, sweep: Sweep, squares: list[Float64]) -> Float64:
    m, v, result = sweep.means[node.source], sweep.variances[node.source], sweep.means[node]
    error = squares[0]
    match layer := as_layer(node):
        case layers.Input() | layers.State() | layers.Dropout():
            pass
        case layers.Recurrence():
            rooms = [rounding_room(layer.cell, leaves, 0 * leaves) for leaves in cell_leaves(layer, m)]
            error = kept_steps(layer, rooms) ** 2 + error.max(1, keepdims=True) + _FIT**2 * sweep.variances[node]
        case layers.Dense():
            if isinstance(layer, layers.QuantizedDense) and layer.values.dtype == np.int8:
                error = error + (_OPERAND * max(1, m.shape[1] / 512)) ** 2 * (m**2 + v).max(1, keepdims=True)
            error = (error + _SUM**2 * (m**2 + v)) @ np.square(layer.weight, dtype=np.float64).T
            error += (_SUM * (result - layer.bias)) ** 2
        case layers.Convolution():
            if isinstance(layer, layers.QuantizedConvolution) and layer.values.dtype == np.int8:
                terms = layer.weight.shape[1]
                error = error + (_OPERAND * max(1, terms / 512)) ** 2 * (m**2 + v).max(1, keepdims=True)
            error = feature_maps.convolved(
                layer, np.square(layer.weight, dtype=np.float64), error + _SUM**2 * (m**2 + v)
            )
            error += (_SUM * (result - np.resize(layer.bias, layer.width))) ** 2
        case layers.Pool(kind="mean"):
            error = apply(layer, error + _SUM**2 * m**2)
        case layers.Pool():
            error = apply(layer, error + _FIT**2 * v)
        case layers.Gather():
            error = feature_maps.taken(error, layer.index())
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
