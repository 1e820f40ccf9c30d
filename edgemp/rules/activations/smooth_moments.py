"""A smooth activation's moments: by quadrature for a narrow input, and from a fitted mixture for a wide one."""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.rules.activations.piecewise import Moments, relu
from edgemp.rules.basic.elementary import FARTHEST_TAIL, TINY, decay, normal_beyond
from edgemp.rules.language import (
    Const,
    Lanes,
    absolute,
    any_lane,
    fma,
    maximum,
    minimum,
    reciprocal,
    rsqrt,
    select,
    splat,
)


@dataclass(frozen=True)
class Smooth:
    """This is a step between two `limits`, odd about its middle. Without limits, it is a ramp that ends as ReLU does.

    Each of `terms` is a normal density's mean and variance, and two weights. Summed with the first, the densities give
    a step's f' or a ramp's f''. Summed with the second, they give a bump: (f - low)(high - f) for a step, f (f - x) for
    a ramp. A normal input only adds its variance to theirs.
    """

    value: Callable[[Lanes], Lanes]
    slope: Callable[..., Lanes]
    narrow: float
    """The quadrature serves stds up to this one."""
    nodes: tuple[tuple[float, float, float], ...]
    """These are the positive nodes, evenly spaced, each with its weights for a mean of f' and for a mean of f."""
    terms: tuple[tuple[float, float, float, float], ...]
    limits: tuple[float, float] | None = None
    rate: float = 1.0
    """Unless it is 0, `slope` also takes two numbers whose ratio is exp(rate * x), which all nodes derive from one."""


def smooth_value(x: Lanes, curve: Const[Smooth]) -> Lanes:
    return curve.value(x)


def narrow_moments(m: Lanes, v: Lanes, curve: Const[Smooth]) -> Moments:
    """Expand f' in Hermite polynomials. Unlike differences of f, that does not cancel as v goes to 0."""
    per_std = rsqrt(v + TINY)
    s = v * per_std
    if curve.rate:
        fall = decay(curve.rate * absolute(m))
        above = select(m > 0.0, 1.0, fall)
        below = select(m > 0.0, fall, 1.0)
        growth = small_exponential(curve.rate * curve.nodes[0][0] * s)
        raised = above
        lowered = below
    centre = curve.slope(m, above, below) if curve.rate else curve.slope(m)
    lift = splat(0.0)
    slope = centre
    first = splat(0.0)
    second = splat(0.0)
    third = splat(0.0)
    for z, weight, lift_weight in curve.nodes:
        if curve.rate:
            raised *= growth
            lowered *= growth
        right = curve.slope(fma(z, s, m), raised, below) if curve.rate else curve.slope(fma(z, s, m))
        left = curve.slope(fma(-z, s, m), above, lowered) if curve.rate else curve.slope(fma(-z, s, m))
        even = fma(-2.0, centre, right + left)
        odd = right - left
        lift = fma(lift_weight, odd, lift)
        slope = fma(weight, even, slope)
        first = fma(weight * z, odd, first)
        second = fma(weight * (z**2 - 1) / 6**0.5, even, second)
        third = fma(weight * (z**3 - 3 * z) / 24**0.5, odd, third)
    residual = v * fma(0.5 * first, first, fma(second, second, third * third))
    return fma(lift, s, curve.value(m)), slope, first * per_std, residual


def small_exponential(x: Lanes) -> Lanes:
    """This Padé approximant is good to 1e-4 up to 1.4."""
    even = fma(0.1 * x, x, 1.0)
    odd = x * fma(x * x, 1 / 120, 0.5)
    return (even + odd) * reciprocal(even - odd)


def wide_moments(m: Lanes, v: Lanes, curve: Const[Smooth]) -> Moments:
    """Work at -|m|, where every sum is small, and then mirror the results."""
    distance = minimum(FARTHEST_TAIL * (v + 1.0) * rsqrt(v + 1.0), absolute(m))
    tails = splat(0.0)
    densities = splat(0.0)
    sums = splat(0.0)
    bump = splat(0.0)
    for centre, spread, weight, bump_weight in curve.terms:
        per_std = rsqrt(v + spread)
        t = (distance + select(m > 0.0, -centre, centre) if centre else distance) * per_std
        tail, excess = normal_beyond(absolute(t) if centre else t)
        if centre:
            tail = select(t < 0.0, 1.0 - tail, tail)
            excess += relu(-t)
        density = fma(t, tail, excess) * per_std
        tails = fma(weight, tail, tails)
        densities = fma(weight, density, densities)
        sums = fma(weight * per_std, density * per_std if curve.limits else excess * (v + spread), sums)
        bump = fma(bump_weight, density, bump)
    if curve.limits:
        mean = select(m > 0.0, curve.limits[1] - tails, curve.limits[0] + tails)
        slope = densities
        curvature = -m * sums
        residual = tails * (curve.limits[1] - curve.limits[0] - tails) - bump - slope * slope * v
    else:
        mean = relu(m) + sums
        slope = select(m > 0.0, 1.0 - tails, tails)
        curvature = densities
        residual = v * tails * (1.0 - tails) - sums * (distance + sums) + bump
    return mean, slope, curvature, maximum(0.0, residual)


def smooth_moments(m: Lanes, v: Lanes, curve: Const[Smooth]) -> Moments:
    """Each way is taken only if some lane needs it."""
    wide = v > curve.narrow**2
    mean = m
    slope = m
    curvature = m
    residual = m
    if any_lane(select(wide, 0.0, 1.0) > 0.0):  # A NaN goes this way.
        mean, slope, curvature, residual = narrow_moments(m, v, curve)
    if any_lane(wide):
        wide_mean, wide_slope, wide_curvature, wide_residual = wide_moments(m, v, curve)
        mean = select(wide, wide_mean, mean)
        slope = select(wide, wide_slope, slope)
        curvature = select(wide, wide_curvature, curvature)
        residual = select(wide, wide_residual, residual)
    return mean, slope, curvature, residual
