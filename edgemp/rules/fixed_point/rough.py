"""Compute a correction's functions to about 1e-4, which is far below its own error, in whole numbers."""

import math

from edgemp.rules.basic.elementary import TINY
from edgemp.rules.fixed_point.arithmetic import high_product, shift_count
from edgemp.rules.language import (
    Lanes,
    apart,
    first_lane,
    float_bits,
    float_from_bits,
    fma,
    maximum,
    minimum,
    splat,
    unrolled,
)

_POWER_OF_TWO = (2565, 7409, 22794)  # From 0 to 1, this is the cubic of 2**x - 1 in units of 2**-15.
_HALF_LOG2_E = round(2**15 / math.log(4))


@apart
def rough_rsqrt(x: Lanes) -> Lanes:
    """A straight line guesses the root, and two of Newton's steps follow. A NaN or an infinity comes through."""
    bits = float_bits(first_lane(x))
    exponent = (bits >> 23) & 255
    digits = ((bits & 0x7FFFFF) | 0x800000) >> (8 + (exponent & 1))  # This is from 1 to 4, in units of 2**-14.
    root = 0x8880 - ((78 * digits) >> 8)
    for _ in unrolled(2):
        root = (root * (0xC000 - ((((root * root) >> 15) * digits) >> 15))) >> 15
    root = 0x4000 if root < 0x4000 else root
    return splat(float_from_bits(bits if exponent == 255 else ((189 - ((exponent + 1) >> 1)) << 23) + (root << 9)))


def rough_per_noise(noise: Lanes, floor: Lanes) -> Lanes:
    return rough_rsqrt(noise + floor)


def rough_bend(z: Lanes) -> Lanes:
    square = fma(z, z, 1.0)
    return fma(square, rough_rsqrt(square), -1.0)


def rough_add_share(exponent: Lanes, part: Lanes, variance: Lanes, weight: Lanes, root_weight: Lanes) -> Lanes:
    root = part * rough_rsqrt(part + TINY) * rough_rsqrt(part + variance + TINY)
    return fma(root, fma(root, weight, root_weight), exponent)


def rough_std_factor(exponent: Lanes, lowest: Lanes, highest: Lanes) -> Lanes:
    bits = float_bits(first_lane(minimum(highest, maximum(lowest, exponent))))
    field = (bits >> 23) & 255
    size = ((bits & 0x7FFFFF) | 0x800000) >> shift_count(134 - field)  # This is in units of 2**-16.
    value = -size if bits < 0 else size
    power = high_product(value, _HALF_LOG2_E)
    fraction = power & 0x7FFF
    rest = 0
    for coefficient in _POWER_OF_TWO:
        rest = ((rest + coefficient) * fraction) >> 15
    return splat(float_from_bits(bits if field == 255 else (((power >> 15) + 127) << 23) + (rest << 8)))
