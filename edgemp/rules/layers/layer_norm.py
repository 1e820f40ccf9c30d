"""Norms, alone and between a dropout and an activation (the DroQ block), one unit at a time.

`live` is 1 in each real unit and 0 in the padding, and `share` is one over the number of real units. A norm that is not
centred has 0 for its centre and for every term that acts through it.
"""

from edgemp.rules.basic.elementary import TINY
from edgemp.rules.language import Const, Lanes, fma, maximum, reciprocal, rsqrt, select


def add_squared_deviation(sums: Lanes, m: Lanes, centre: Lanes, live: Lanes) -> Lanes:
    deviation = (m - centre) * live
    return fma(deviation, deviation, sums)


def squared_spread(
    squares: Lanes, variances: Lanes | None, share: float, epsilon: float, centred: Const[bool]
) -> Lanes:
    spread = fma(squares, share, epsilon)
    return spread if variances is None else fma(variances, share * (1.0 - share) if centred else share, spread)


def inverse_spread(squared: Lanes) -> Lanes:
    return fma(0.0, squared, rsqrt(squared))  # An overflow must give NaN, not 0.


def inverse_divisor(squared: Lanes, margin: float, least: float) -> tuple[Lanes, Lanes]:
    """Return 1 / R and 1 / Q, where R grows by the fraction d(squared) / 2Q². Without a margin or a floor, Q is R."""
    spread = squared * rsqrt(maximum(TINY, squared))
    divisor = maximum(least, spread + margin)
    return reciprocal(divisor), select(divisor > least, rsqrt(maximum(TINY, spread * divisor)), 0.0)


def normalised(m: Lanes, centre: Lanes, per_spread: Lanes, live: Lanes) -> Lanes:
    return (m - centre) * per_spread * live


def normalised_variance(
    v: Lanes, unit: Lanes, factor: Lanes, level: Lanes, trend: Lanes, bend: Lanes, share: float, centred: Const[bool]
) -> Lanes:
    """This is of first order, with each unit's effect on the centre and on the spread."""
    own = v * (1.0 - 2.0 * share * fma(unit, unit, float(centred)))
    return maximum(0.0, fma(fma(fma(bend, unit, 2.0 * trend), unit, level), share * share, own)) * factor * factor


def uncancelled(slope: Lanes, level: Lanes, trend: Lanes, live: Lanes, unit: Lanes, share: float) -> Lanes:
    """Return a slope, less what the centre and the spread cancel."""
    return slope - fma(level * share, live, trend * share * unit)


def kept_and_dropped(
    m: Lanes, v: Lanes, factor: Lanes, shift: Lanes, centre: Lanes, rate: Const[float]
) -> tuple[Lanes, Lanes, Lanes]:
    """Return what a DroQ block's activation sees: a kept unit's mean and variance, and a dropped unit's value."""
    kept_factor = factor * (1 / (1 - rate))
    dropped = shift - factor * centre
    return fma(kept_factor, m, dropped), kept_factor * kept_factor * v, dropped


def mixture(
    kept: Lanes, slope: Lanes, v: Lanes, residual: Lanes, dropped: Lanes, rate: Const[float]
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return a DroQ block's mean, its variance, the jump that keeping a unit makes, and what no slope explains."""
    jump = kept - dropped
    explained = slope * slope * v
    variance = (1 - rate) * fma(rate * jump, jump, explained + residual)
    return fma(1 - rate, jump, dropped), variance, jump, (1 - rate) * fma(rate, explained, residual)


def statistics_slopes(
    m: Lanes,
    factor: Lanes,
    centre: Lanes,
    pull: Lanes,
    kept_slope: Lanes,
    dropped_slope: Lanes,
    rate: Const[float],
    width: Const[int],
    centred: Const[bool],
) -> tuple[Lanes, Lanes]:
    """Return how a unit's mean moves with the sum of all units, and with the sum of their squared deviations."""
    kept = factor * kept_slope
    both = fma(rate * factor, dropped_slope, (1 - rate) * kept)
    return both * (-centred / width), (kept * m - both * centre) * (-0.5 / width) * pull * pull


def jump_slope(slope: Lanes, curvature: Lanes | None, jump: Lanes, rate: Const[float]) -> Lanes:
    return slope * jump if curvature is None else fma(curvature * (rate - 0.5), jump, slope) * jump


def mask_slope(
    direct: Lanes, v: Lanes, m: Lanes, centre: Lanes, by_centre: Lanes, by_spread: Lanes, rate: Const[float]
) -> Lanes:
    kept = m * (1 / (1 - rate))
    square = fma(kept, kept - 2.0 * centre, v * (1 / (1 - rate) ** 2))
    return fma(by_centre, kept, fma(by_spread, square, direct))


def unit_slope(
    slope: Lanes,
    factor: Lanes,
    kept_slope: Lanes,
    live: Lanes,
    m: Lanes,
    centre: Lanes,
    by_centre: Lanes,
    by_spread: Lanes,
    rate: Const[float],
) -> Lanes:
    indirect = fma(2.0 * by_spread, m * (1 / (1 - rate)) - centre, by_centre)
    return fma(slope * factor, kept_slope, indirect * live)


def unit_curvature(slope: Lanes, factor: Lanes, kept_curvature: Lanes, rate: Const[float]) -> Lanes:
    return slope * factor * factor * kept_curvature * (1 / (1 - rate))
