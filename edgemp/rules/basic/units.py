"""Rules for one unit at a time, which a plan maps over rows or sums along them."""

from edgemp.rules.basic.elementary import TINY
from edgemp.rules.language import Const, Lanes, fma, reciprocal


def plus(a: Lanes, b: Lanes) -> Lanes:
    return a + b


def times(a: Lanes, b: Lanes) -> Lanes:
    return a * b


def times_plus(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return fma(a, b, c)


def times_square(x: Lanes, factor: Lanes) -> Lanes:
    return x * factor * factor


def add_product(sums: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return fma(a, b, sums)


def add_noise(sums: Lanes, slope: Lanes, variance: Lanes) -> Lanes:
    return fma(slope * variance, slope, sums)


def activation_variance(slope: Lanes, variance: Lanes, residual: Lanes) -> Lanes:
    return fma(slope * slope, variance, residual)


def chain_rule(slope: Lanes, curvature: Lanes | None, own_slope: Lanes, own_curvature: Lanes) -> Lanes:
    """Return an output's curvature ahead of an activation."""
    bend = slope * own_curvature
    return bend if curvature is None else fma(curvature, own_slope * own_slope, bend)


def dropout_noise(m: Lanes, v: Lanes | None, rate: Const[float]) -> Lanes:
    """Dropout leaves the mean alone, and adds this to the variance."""
    return rate / (1 - rate) * (m * m if v is None else fma(m, m, v))


def dropout_skew(m: Lanes, v: Lanes | None, rate: Const[float]) -> Lanes:
    """This factor turns an output's curvature into a slope in dropout's noise."""
    skew = (rate - 0.5) / (1 - rate) * m
    return skew if v is None else skew * fma(2.0 * v, reciprocal(fma(m, m, v) + TINY), 1.0)
