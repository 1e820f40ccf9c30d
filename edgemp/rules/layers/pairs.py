"""The product, maximum and minimum of two normal values, whose covariance is c."""

from edgemp.rules.activations.piecewise import relu, relu_moments
from edgemp.rules.language import Const, Lanes, fma, maximum, select


def product_residual(va: Lanes, vb: Lanes, c: Lanes | None) -> Lanes:
    return va * vb if c is None else fma(c, c, va * vb)


def extreme_moments(
    a: Lanes, b: Lanes, va: Lanes, vb: Lanes, c: Lanes, sign: Const[int]
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """max(a, b) is b + relu(a - b). Return the mean, the slope in each, the curvature in either, and the residual."""
    lead = sign * (a - b)
    mean, slope, curvature, residual = relu_moments(lead, maximum(0.0, fma(-2.0, c, va + vb)))
    return fma(sign, mean - relu(lead), select(lead > 0.0, a, b)), slope, 1.0 - slope, sign * curvature, residual


def pair_variance(slope_a: Lanes, slope_b: Lanes, va: Lanes, vb: Lanes, c: Lanes, residual: Lanes) -> Lanes:
    return maximum(0.0, fma(slope_a, fma(2.0 * slope_b, c, slope_a * va), slope_b * slope_b * vb)) + residual
