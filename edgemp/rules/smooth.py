"""Smooth activations. Their moments come from quadrature for a narrow input, and a fitted mixture for a wide one."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from edgemp.rules.constants import HERMITE_NODES
from edgemp.rules.elementary import TINY, exp_parts, exponential, log_one_plus, mills_ratio, normal_density
from edgemp.rules.language import Const, Lanes, absolute, any_lane, fma, maximum, reciprocal, rsqrt, select, splat
from edgemp.rules.piecewise import Moments, relu


@dataclass(frozen=True)
class Smooth:
    """A step between two `limits`, odd about its middle; or, without limits, a ramp with f(x) = x + f(-x).

    Each of `terms` is a normal density's variance and two weights. Summed with the first, the densities give a step's
    f' or a ramp's f''. Summed with the second, they give a bump: (f - low)(high - f) for a step, f(x) f(-x) for a ramp.
    A normal input only adds its variance to theirs.
    """

    value_and_slope: Callable[[Lanes], tuple[Lanes, Lanes]]
    narrow: float
    """The widest std that the quadrature serves."""
    terms: tuple[tuple[float, float, float], ...]
    limits: tuple[float, float] | None = None
    nodes: tuple[tuple[float, float], ...] = HERMITE_NODES
    """The positive nodes and their weights."""


def tanh(x: Lanes) -> tuple[Lanes, Lanes]:
    power, rest = exp_parts(-2.0 * absolute(x))
    decay = fma(power, rest, power)
    share = reciprocal(1.0 + decay)
    below = fma(power, rest, power - 1.0) * share
    return select(x > 0.0, -below, below), 4.0 * decay * share * share


def sigmoid(x: Lanes) -> tuple[Lanes, Lanes]:
    decay = exponential(-absolute(x))
    larger = reciprocal(1.0 + decay)
    smaller = decay * larger
    return select(x > 0.0, larger, smaller), larger * smaller


def softsign(x: Lanes) -> tuple[Lanes, Lanes]:
    share = reciprocal(1.0 + absolute(x))
    return x * share, share * share


def silu(x: Lanes) -> tuple[Lanes, Lanes]:
    gate, gate_slope = sigmoid(x)
    return x * gate, fma(x, gate_slope, gate)


def softplus(x: Lanes) -> tuple[Lanes, Lanes]:
    decay = exponential(-absolute(x))
    return relu(x) + log_one_plus(decay), select(x > 0.0, 1.0, decay) * reciprocal(1.0 + decay)


def gelu(x: Lanes) -> tuple[Lanes, Lanes]:
    density = normal_density(x)
    tail = density * mills_ratio(absolute(x))
    gate = select(x > 0.0, 1.0 - tail, tail)
    return x * gate, fma(x, density, gate)


def gelu_tanh(x: Lanes) -> tuple[Lanes, Lanes]:
    scaled = math.sqrt(8 / math.pi) * x
    gate, gate_slope = sigmoid(scaled * fma(0.044715 * x, x, 1.0))
    return x * gate, fma(gate_slope * scaled, fma(3 * 0.044715 * x, x, 1.0), gate)


def smooth(x: Lanes, curve: Const[Smooth]) -> Lanes:
    value, _ = curve.value_and_slope(x)
    return value


def narrow_moments(m: Lanes, v: Lanes, curve: Const[Smooth]) -> Moments:
    """Expand f' in Hermite polynomials. Unlike differences of f, that does not cancel as v goes to 0."""
    per_std = rsqrt(v + TINY)
    s = v * per_std
    centre, centre_slope = curve.value_and_slope(m)
    lift = splat(0.0)
    slope = centre_slope
    first = splat(0.0)
    second = splat(0.0)
    third = splat(0.0)
    for z, weight in curve.nodes:
        right, right_slope = curve.value_and_slope(fma(z, s, m))
        left, left_slope = curve.value_and_slope(fma(-z, s, m))
        even = fma(-2.0, centre_slope, right_slope + left_slope)
        odd = right_slope - left_slope
        lift = fma(weight, fma(-2.0, centre, right + left), lift)
        slope = fma(weight, even, slope)
        first = fma(weight * z, odd, first)
        second = fma(weight * (z**2 - 1), even, second)
        third = fma(weight * (z**3 - 3 * z), odd, third)
    residual = v * (first * first * (1 / 2) + second * second * (1 / 6) + third * third * (1 / 24))
    return centre + lift, slope, first * per_std, residual


def normal_at(distance: Lanes, variance: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """For N(0, variance): the tail beyond `distance`, the density there, and 1 / variance."""
    per_std = rsqrt(variance)
    t = distance * per_std
    density = normal_density(t)
    return density * mills_ratio(t), density * per_std, per_std * per_std


def wide_moments(m: Lanes, v: Lanes, curve: Const[Smooth]) -> Moments:
    """Worked at -|m|, where every sum is small, and then mirrored."""
    distance = absolute(m)
    tails = splat(0.0)
    densities = splat(0.0)
    scaled = splat(0.0)
    bump = splat(0.0)
    for spread, weight, bump_weight in curve.terms:
        tail, density, precision = normal_at(distance, v + spread)
        tails = fma(weight, tail, tails)
        densities = fma(weight, density, densities)
        scaled = fma(weight * density, precision if curve.limits else v + spread, scaled)
        bump = fma(bump_weight, density, bump)
    if curve.limits:
        mean = select(m > 0.0, curve.limits[1] - tails, curve.limits[0] + tails)
        slope = densities
        curvature = -m * scaled
        residual = tails * (curve.limits[1] - curve.limits[0] - tails) - bump - slope * slope * v
    else:
        lift = scaled - distance * tails
        mean = relu(m) + lift
        slope = select(m > 0.0, 1.0 - tails, tails)
        curvature = densities
        residual = v * tails * (1.0 - tails) - lift * (distance + lift) + bump
    return mean, slope, curvature, maximum(0.0, residual)


def smooth_moments(m: Lanes, v: Lanes, curve: Const[Smooth]) -> Moments:
    mean, slope, curvature, residual = narrow_moments(m, v, curve)
    wide = v > curve.narrow**2
    if any_lane(wide):
        wide_mean, wide_slope, wide_curvature, wide_residual = wide_moments(m, v, curve)
        mean = select(wide, wide_mean, mean)
        slope = select(wide, wide_slope, slope)
        curvature = select(wide, wide_curvature, curvature)
        residual = select(wide, wide_residual, residual)
    return mean, slope, curvature, residual
