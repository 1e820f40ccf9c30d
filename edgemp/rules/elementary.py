"""Branch-free elementary functions, good to about one float32 rounding. None needs libm."""

import math

from edgemp.rules.constants import EXP_REMAINDER, LOG_SERIES, MILLS_RATIO, MILLS_SCALE
from edgemp.rules.language import (
    Const,
    Lanes,
    as_bits,
    fma,
    from_bits,
    maximum,
    minimum,
    reciprocal,
    splat,
    to_lanes,
    truncate,
)

TINY = 1e-36
"""A floor that keeps reciprocals finite."""

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def polynomial(x: Lanes, coefficients: Const[tuple[float, ...]]) -> Lanes:
    value = splat(coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(value, x, coefficient)
    return value


def exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """exp(x) = power * (1 + rest), where power is a power of two. It overflows to infinity and underflows to 0."""
    clamped = minimum(89.0, maximum(-88.0, x))
    biased = truncate(maximum(fma(clamped, 1 / math.log(2), 127.5), 0.0))
    exponent = to_lanes(biased) - 127.0
    reduced = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, clamped))
    return from_bits(biased << 23), fma(reduced * reduced, polynomial(reduced, EXP_REMAINDER), reduced)


def exponential(x: Lanes) -> Lanes:
    power, rest = exp_parts(x)
    return power * (1.0 + rest)


def exp_minus_one(x: Lanes) -> Lanes:
    power, rest = exp_parts(x)
    return fma(power, rest, power - 1.0)


def log_one_plus(x: Lanes) -> Lanes:
    """For x from 0 to 1."""
    ratio = x * reciprocal(2.0 + x)
    return ratio * polynomial(ratio * ratio, LOG_SERIES)


def logarithm(x: Lanes) -> Lanes:
    """For finite x from 1 up."""
    bits = as_bits(x)
    mantissa = from_bits((bits & 0x007FFFFF) | 0x3F800000)
    return fma(to_lanes(bits >> 23) - 127.0, math.log(2), log_one_plus(mantissa - 1.0))


def normal_density(t: Lanes) -> Lanes:
    return exponential(-0.5 * t * t) * (1 / math.sqrt(2 * math.pi))


def mills_ratio(t: Lanes) -> Lanes:
    """The normal tail beyond t >= 0, over the density at t."""
    y = reciprocal(fma(t, MILLS_SCALE, 1.0))
    return y * polynomial(y, MILLS_RATIO)
