"""The moments of a formula of one variable, from its values at fixed points about the mean."""

from edgemp.graph.operations import RESOLUTION
from edgemp.rules.activations.piecewise import Moments
from edgemp.rules.basic.elementary import TINY
from edgemp.rules.language import In, Lanes, Out, absolute, fma, load, maximum, reciprocal, rsqrt, store, vectors


def curve_point(m: Lanes, v: Lanes, z: Lanes) -> Lanes:
    return fma(z * v, rsqrt(v + TINY), m)


def add_point(count: int, point: In, values: In, centre: In, lift: Out, first: Out, second: Out, power: Out) -> None:
    """`point` is a standard normal value and its weight. The sums are of the change from the value at the mean."""
    z = point[0]
    for i in vectors(count):
        change = load(values, i) - load(centre, i)
        weighted = change * point[1]
        store(lift, i, load(lift, i) + weighted)
        store(first, i, fma(weighted, z, load(first, i)))
        store(second, i, fma(weighted, z * z - 1.0, load(second, i)))
        store(power, i, fma(weighted, change, load(power, i)))


def curve_moments(
    m: Lanes, v: Lanes, value: Lanes, slope: Lanes, lift: Lanes, first: Lanes, second: Lanes, power: Lanes
) -> Moments:
    """Changes that float32 cannot resolve give way to the slope at the mean."""
    per_std = rsqrt(v + TINY)
    blur = RESOLUTION * fma(1.0 + absolute(m), absolute(slope), absolute(value))
    trust = power * reciprocal(fma(blur, blur, power + TINY))
    residual = maximum(0.0, fma(-first, first, fma(-lift, lift, power)))
    residual *= power * reciprocal(fma(1e-4 * blur, blur, power + TINY))  # Otherwise rounding would pass for variance.
    return value + lift, fma(trust, fma(first, per_std, -slope), slope), trust * second * per_std * per_std, residual
