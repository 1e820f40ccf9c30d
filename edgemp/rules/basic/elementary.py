"""Branch-free elementary functions, good to about one float32 rounding. None needs libm."""

import math

from edgemp.rules.activations.constants import (
    EXCESS_ROOT,
    EXP_REMAINDER,
    LOG_SERIES,
    MILLS_RATIO,
    MILLS_SCALE,
    TAIL_ROOT,
)
from edgemp.rules.language import (
    Const,
    Lanes,
    absolute,
    as_bits,
    fma,
    from_bits,
    maximum,
    minimum,
    reciprocal,
    select,
    splat,
    to_lanes,
    truncate,
    unrolled,
)

TINY = 1e-36
"""This floor keeps reciprocals finite."""
FARTHEST_TAIL = 1e3
"""At this many stds, `normal_beyond` has long been 0, and does not overflow yet."""

_LN2_HIGH = 0.693359375  # It has so few bits that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ALL_WHOLE = 2.0**23
_ARCTANGENT_SERIES = tuple((-1) ** n / (2 * n + 1) for n in range(7, -1, -1))


def polynomial(x: Lanes, coefficients: Const[tuple[float, ...]]) -> Lanes:
    value = splat(coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(value, x, coefficient)
    return value


def exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """exp(x) = power * (1 + rest), where power is a power of two. It overflows to infinity and underflows to 0."""
    clamped = minimum(89.0, maximum(-88.0, x))
    power, exponent = power_of_two(clamped * (1 / math.log(2)))
    return power, small_exp_minus_one(fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, clamped)))


def decay_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """Do what exp_parts does for exp(-x) with x >= 0, in fewer steps. Its error grows only where it hardly counts."""
    clamped = minimum(88.0, x)
    power, exponent = power_of_two(clamped * (-1 / math.log(2)))
    return power, small_exp_minus_one(fma(exponent, -math.log(2), -clamped))


def power_of_two(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return 2**n and n, for the whole n nearest to x. The large sum leaves n, with its bias, in the lowest bits."""
    biased = as_bits(x + (1.5 * _ALL_WHOLE + 127))
    return from_bits(biased << 23), to_lanes(biased & 0xFF) - 127.0


def small_exp_minus_one(x: Lanes) -> Lanes:
    return fma(x * x, polynomial(x, EXP_REMAINDER), x)


def decay(x: Lanes) -> Lanes:
    power, rest = decay_parts(x)
    return fma(power, rest, power)


def exponential(x: Lanes) -> Lanes:
    power, rest = exp_parts(x)
    return power * (1.0 + rest)


def exp_minus_one(x: Lanes) -> Lanes:
    power, rest = exp_parts(x)
    return fma(power, rest, power - 1.0)


def log_one_plus(x: Lanes) -> Lanes:
    """x must lie from -0.5 to 1."""
    ratio = x * reciprocal(2.0 + x)
    return ratio * polynomial(ratio * ratio, LOG_SERIES)


def logarithm(x: Lanes) -> Lanes:
    """x must be finite and above 0. The mantissa is taken from 0.75 to 1.5, so that nothing cancels near 1."""
    bits = as_bits(x) + 0x00400000
    mantissa = from_bits((bits & 0x007FFFFF) + 0x3F400000)
    return fma(to_lanes(bits >> 23) - 127.0, math.log(2), log_one_plus(mantissa - 1.0))


def floor(x: Lanes) -> Lanes:
    whole = to_lanes(truncate(minimum(absolute(x), _ALL_WHOLE)))
    inward = select(x < 0.0, -whole, whole)
    return select(absolute(x) < _ALL_WHOLE, select(inward > x, inward - 1.0, inward), x)


def angle(y: Lanes, x: Lanes) -> Lanes:
    """Return atan2(y, x), working within a sixteenth of a turn of an axis or a diagonal."""
    least = minimum(absolute(x), absolute(y))
    most = maximum(absolute(y), absolute(x))
    diagonal = least > most * math.tan(math.pi / 8)
    ratio = select(diagonal, least - most, least) * reciprocal(maximum(TINY, select(diagonal, least + most, most)))
    octant = fma(ratio, polynomial(ratio * ratio, _ARCTANGENT_SERIES), select(diagonal, math.pi / 4, 0.0))
    quadrant = select(absolute(y) > absolute(x), math.pi / 2 - octant, octant)
    half = select(x < 0.0, math.pi - quadrant, quadrant)
    return select(y < 0.0, -half, half)


def normal_density(t: Lanes) -> Lanes:
    return decay(0.5 * t * t) * (1 / math.sqrt(2 * math.pi))


def mills_ratio(t: Lanes) -> Lanes:
    """Return the normal tail beyond t >= 0, over the density at t."""
    y = reciprocal(fma(t, MILLS_SCALE, 1.0))
    return y * polynomial(y, MILLS_RATIO)


def normal_beyond(t: Lanes) -> tuple[Lanes, Lanes]:
    """Return P(z > t) and E max(z - t, 0) for t >= 0, to 1e-4. One over their 16th roots is nearly a polynomial."""
    tail_root = polynomial(t, TAIL_ROOT)
    excess_root = polynomial(t, EXCESS_ROOT)
    both = reciprocal(tail_root * excess_root)
    tail = both * excess_root
    excess = both * tail_root
    for _ in unrolled(4):
        tail *= tail
        excess *= excess
    return tail, excess
