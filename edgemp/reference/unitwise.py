"""The moments of layers that work unit by unit: activations, formulas and pairs."""

from collections.abc import Callable

import numpy as np

from edgemp.graph import draws, operations
from edgemp.graph.layers import Activation, Formula, Input, Node
from edgemp.graph.operations import NUDGE, RESOLUTION, STEEPEST_AT, Term
from edgemp.reference.quadrature import ActivationMoments, activation_moments
from edgemp.support.arrays import Float64

# These give an operation's slope in each operand. A jump counts as flat.
_SLOPES: dict[str, Callable[..., tuple[Float64 | float, ...]]] = {
    "add": lambda a, b: (1, 1),
    "multiply": lambda a, b: (b, a),
    "maximum": lambda a, b: (a > b, a <= b),
    "minimum": lambda a, b: (a < b, a >= b),
    "expm1": lambda x: (np.exp(x),),
    "reciprocal": lambda x: (-1 / x**2,),
    "sqrt": lambda x: (0.5 / np.sqrt(np.maximum(x, STEEPEST_AT)),),
    "log": lambda x: (1 / x,),
    "log1p": lambda x: (1 / (1 + x),),
    "power": lambda a, b: (b * np.maximum(a, STEEPEST_AT) ** (b - 1), a**b * np.log(np.maximum(a, STEEPEST_AT))),
    "sign": lambda x: (0,),
    "floor": lambda x: (0,),
    "round": lambda x: (0,),
    "remainder": lambda a, b: (1, -np.floor(a / b)),
    "atan2": lambda y, x: (x / (x**2 + y**2 + STEEPEST_AT), -y / (x**2 + y**2 + STEEPEST_AT)),
    "greater": lambda a, b: (0, 0),
    "equal": lambda a, b: (0, 0),
}


def curve_moments(curve: Node, m: Float64, v: Float64) -> ActivationMoments:
    """A formula may be any function, so the method is defined by the points at which it is taken."""
    if isinstance(curve, Activation):
        return activation_moments(curve, m, v)
    assert isinstance(curve, Formula)
    m, s, (z, weights) = m - NUDGE, np.sqrt(v), draws.CURVE_POINTS.T
    value, [slope] = curve(m), formula_slopes(curve, m)
    changes = curve(m + s * z[:, None, None]) - value
    lift, first, second = (np.tensordot(weights * each, changes, 1) for each in (1, z, z**2 - 1))
    power = np.tensordot(weights, changes**2, 1)
    # Changes that float32 cannot resolve give way to the slope at the mean.
    blur = (RESOLUTION * (np.abs(value) + (1 + np.abs(m)) * np.abs(slope))) ** 2 + 1e-300
    trust, s = power / (power + blur), np.where(s > 0, s, 1)
    residual = np.maximum(power - lift**2 - first**2, 0) * power / (power + 1e-4 * blur)
    return ActivationMoments(value + lift, slope + trust * (first / s - slope), trust * second / s**2, residual)


def formula_slopes(formula: Formula, *sources: Float64) -> list[Float64]:
    """Return the slope in each source, by the chain rule."""
    values = operations.evaluated(formula.terms, *sources, *formula.constants.astype(np.float64))
    slopes = []
    for varied in range(len(sources)):
        changes: dict[int, Float64] = {varied: np.ones_like(sources[0])}
        for position, term in enumerate(formula.terms, len(values) - len(formula.terms)):
            operands = [values[at] for at in term.operands]
            if term.kind == "where":
                changes[position] = np.where(operands[0] != 0, *(changes.get(at, 0.0) for at in term.operands[1:]))
            elif changes.keys() & set(term.operands):
                partial = zip(term.operands, _term_slopes(term, operands), strict=True)
                changes[position] = np.asarray(sum(changes[at] * slope for at, slope in partial if at in changes))
        slopes.append(changes[len(values) - 1] + np.zeros_like(sources[0]))
    return slopes


def _term_slopes(term: Term, operands: list[Float64]) -> tuple[Float64 | float, ...]:
    if term.kind in _SLOPES:
        return _SLOPES[term.kind](*operands)
    activation = Activation(sources=(Input(size=1),), kind=term.kind, parameters=term.parameters)
    return (activation_moments(activation, operands[0], np.zeros_like(operands[0])).slope,)


def pair_moments(
    kind: str, ma: Float64, mb: Float64, va: Float64, vb: Float64, c: Float64
) -> tuple[Float64, list[Float64], Float64, Float64]:
    """Return the mean, the slope in each operand, the curvature and the residual. c is the operands' covariance."""
    if kind == "multiply":
        return ma * mb + c, [mb, ma], np.zeros_like(ma), va * vb + c**2
    sign = 1 if kind == "maximum" else -1
    relu = Activation(sources=(Input(size=1),), kind="relu")
    e, g, h, r = activation_moments(relu, sign * (ma - mb), np.maximum(va + vb - 2 * c, 0))
    return mb + sign * e, [g, 1 - g], sign * h, r
