"""Sine and cosine, and their moments under a normal input."""

import math

from edgemp.rules.activations.piecewise import Moments
from edgemp.rules.basic.elementary import exp_minus_one, exponential, floor, polynomial
from edgemp.rules.language import Const, Lanes, fma, maximum, minimum, select

# These have so few bits that their products with up to 16,384 half turns are exact.
_PI_HEAD = (3.140625, 2**-10 - 2**-17, -(2**-20) - 2**-22)
_PI_PARTS = (*_PI_HEAD, math.pi - sum(_PI_HEAD))
_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1))
_SERIES_VARIANCE = 0.3


def wave(x: Lanes, quarter_turns: Const[int]) -> Lanes:
    """Return sin(x + quarter_turns * pi / 2)."""
    half_turns = floor(fma(x, 1 / math.pi, 0.5 + quarter_turns / 2))
    taken = half_turns - quarter_turns / 2
    rest = x
    for part in _PI_PARTS:
        rest = fma(taken, -part, rest)
    rest = minimum(1.6, maximum(-1.6, rest))  # A very large angle has too few digits in float32 to tell turns apart.
    square = rest * rest
    sine = fma(rest * square, polynomial(square, _SINE_SERIES), rest)
    return select(half_turns > 2.0 * floor(0.5 * half_turns), -sine, sine)


def wave_moments(m: Lanes, v: Lanes, quarter_turns: Const[int]) -> Moments:
    value = wave(m, quarter_turns)
    slope = wave(m, quarter_turns + 1)
    damping = exponential(-0.5 * v)
    lost = -exp_minus_one(-v)
    kept = damping * damping
    # This is exp(-v) (sinh v - v), which cancels for a narrow input.
    series = kept * v * v * v * fma(v * v, 1 / 120, 1 / 6)
    odd = select(v < _SERIES_VARIANCE, series, fma(0.5 * lost, 1.0 + kept, -v * kept))
    mean = damping * value
    return mean, damping * slope, -mean, fma(slope * slope, odd, 0.5 * lost * lost * value * value)
