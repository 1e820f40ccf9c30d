"""A refinement's factor on each output's std. docs/methods.md has the formula."""

from edgemp.rules.basic.elementary import TINY, exponential
from edgemp.rules.language import Const, In, Lanes, Out, fma, maximum, minimum, reciprocal, rsqrt


def per_noise(noise: Lanes, floor: Lanes) -> Lanes:
    return rsqrt(noise + floor)


def bend(z: Lanes) -> Lanes:
    """Return sqrt(z^2 + 1) - 1, which is the correction's only nonlinear term."""
    square = fma(z, z, 1.0)
    return fma(square, rsqrt(square), -1.0)


def add_share(exponent: Lanes, part: Lanes, variance: Lanes, weight: Lanes, root_weight: Lanes) -> Lanes:
    share = part * reciprocal(part + variance + TINY)
    return fma(share, fma(root_weight, rsqrt(share + TINY), weight), exponent)


def std_factor(exponent: Lanes, lowest: Lanes, highest: Lanes) -> Lanes:
    return exponential(0.5 * minimum(highest, maximum(lowest, exponent)))


def diluted(factor: Lanes, dropouts: Lanes, variance: Lanes) -> Lanes:
    """Return the factor on the whole std that amounts to `factor` on dropout's part of the variance."""
    share = minimum(1.0, dropouts * reciprocal(variance + TINY))
    square = fma(factor * factor, share, 1.0 - share)
    return square * rsqrt(square + TINY)


def rescale(outputs: int, full: Const[bool], factors: In, spread: Out) -> None:
    """Scale a covariance on both sides, which keeps it positive semidefinite."""
    for row in range(outputs):
        if full:
            for column in range(outputs):
                spread[row * outputs + column] *= factors[row] * factors[column]
        else:
            spread[row] *= factors[row] * factors[row]
