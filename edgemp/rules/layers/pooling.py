"""Pool one window of a feature map whose channels fill whole vectors. docs/methods.md has the formulas.

A window is listed first: the number of its positions, and then where each of them starts.
"""

from dataclasses import dataclass

from edgemp.rules.activations.piecewise import relu_moments
from edgemp.rules.basic.elementary import TINY
from edgemp.rules.language import (
    Const,
    In,
    Lanes,
    Out,
    absolute,
    apart,
    fma,
    lane_count,
    load,
    maximum,
    reciprocal,
    rsqrt,
    select,
    splat,
    store,
    vectors,
)

_LOWEST = -3.4e38
_LOGISTIC_SLOPE = 1.6
"""Where the normal distribution function is w, its density is near this times w (1 - w)."""


def list_window(line_gap: int, column_gap: int, down: In, across: In, window: Out) -> None:
    """`down` and `across` each hold where the window starts along that axis, and how many positions it has."""
    corner = int(down[0]) + int(across[0])
    lines = int(down[1])
    columns = int(across[1])
    window[0] = float(lines * columns)
    for i in range(lines):
        for j in range(columns):
            window[1 + i * columns + j] = float(corner + i * line_gap + j * column_gap)


def average(channels: int, window: In, down: In, across: In, x: In, y: Out) -> None:
    """Compute the window's sum, times a factor for each axis."""
    factor = down[0] * across[0]
    for channel in vectors(channels):
        store(y, channel, splat(0.0))
    for tap in range(int(window[0])):
        source = x + int(window[1 + tap])
        for channel in vectors(channels):
            store(y, channel, fma(load(source, channel), factor, load(y, channel)))


def average_back(channels: int, window: In, down: In, across: In, after: In, before: Out) -> None:
    factor = down[0] * across[0]
    for tap in range(int(window[0])):
        target = before + int(window[1 + tap])
        for channel in vectors(channels):
            store(target, channel, fma(load(after, channel), factor, load(target, channel)))


def largest(channels: int, window: In, x: In, y: Out) -> None:
    """A maximum alone would lose a NaN. Adding zero times each value keeps it."""
    first = x + int(window[1])
    for channel in vectors(channels):
        store(y, channel, load(first, channel))
    for tap in range(1, int(window[0])):
        source = x + int(window[1 + tap])
        for channel in vectors(channels):
            value = load(source, channel)
            store(y, channel, fma(0.0, value, maximum(value, load(y, channel))))


def largest_back(channels: int, squared: Const[bool], window: In, slopes: In, after: In, before: Out) -> None:
    for tap in range(int(window[0])):
        target = before + int(window[1 + tap])
        for channel in vectors(channels):
            slope = load(slopes, tap * channels + channel)
            factor = slope * slope if squared else slope
            store(target, channel, fma(load(after, channel), factor, load(target, channel)))


def with_rival(mean: Lanes, variance: Lanes, m: Lanes, v: Lanes, chance: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the mean, the variance and the slope in the rival of Clark's maximum. The rival is there by `chance`."""
    gain, wins, _, residual = relu_moments(m - mean, variance + v)
    loses = 1.0 - wins
    absent = 1.0 - chance
    if_there = fma(loses * loses, variance, fma(wins * wins, v, residual))
    new_mean = fma(chance, gain, mean)
    new_variance = fma(chance, fma(absent * gain, gain, if_there), absent * variance)
    rival_slope = chance * wins
    return new_mean, new_variance, rival_slope


@apart
def largest_moments(channels: int, window: In, m: In, v: In, mean: Out, variance: Out, slopes: Out) -> None:
    """Compute the maximum of independent normal values, taken one at a time, and its slope in each."""
    count = int(window[0])
    for channel in vectors(channels):
        best = load(m, int(window[1]) + channel)
        spread = load(v, int(window[1]) + channel)
        store(slopes, channel, splat(1.0))
        for tap in range(1, count):
            at = int(window[1 + tap]) + channel
            best, spread, wins = with_rival(best, spread, load(m, at), load(v, at), splat(1.0))
            store(slopes, tap * channels + channel, wins)
        store(mean, channel, best)
        store(variance, channel, spread)
        unbeaten = splat(1.0)
        for back in range(count):
            at = (count - 1 - back) * channels + channel
            wins = load(slopes, at)
            store(slopes, at, unbeaten * wins)
            unbeaten *= 1.0 - wins


def maximum_curvatures(
    channels: int, gain: float, window: In, slopes: In, v: In, variance: In, curvatures: Out
) -> None:
    """A maximum is curved in each unit as much as that unit is likely to tie with the best of the others."""
    for tap in range(int(window[0])):
        for channel in vectors(channels):
            wins = load(slopes, tap * channels + channel)
            noise = load(v, int(window[1 + tap]) + channel)
            density = gain * _LOGISTIC_SLOPE * wins * maximum(0.0, 1.0 - wins)
            curvature = density * rsqrt(noise + load(variance, channel) + TINY)
            store(curvatures, tap * channels + channel, select(noise > 0.0, curvature, 0.0))


def finish_maximum(
    channels: int, correlation: float, window: In, slopes: In, v: In, variance: Out, residual: Out
) -> None:
    """Find the part of the variance that the slopes do not carry, and add the noise that the window has in common."""
    for channel in vectors(channels):
        carried = splat(0.0)
        common = splat(0.0)
        for tap in range(int(window[0])):
            noise = load(v, int(window[1 + tap]) + channel)
            moved = load(slopes, tap * channels + channel) * noise * rsqrt(noise + TINY)
            carried = fma(moved, moved, carried)
            common += moved
        store(residual, channel, maximum(0.0, fma(correlation - 1.0, carried, load(variance, channel))))
        store(variance, channel, fma(common * correlation, common, load(variance, channel)))


def share_residual(channels: int, window: In, slopes: In, residual: In, shares: Out) -> None:
    """Share a maximum's own noise among its units as their slopes are, and give the root of each share."""
    for channel in vectors(channels):
        all_slopes = splat(1e-30)
        for tap in range(int(window[0])):
            all_slopes += load(slopes, tap * channels + channel)
        per_slope = reciprocal(all_slopes)
        for tap in range(int(window[0])):
            share = maximum(0.0, load(slopes, tap * channels + channel) * per_slope) * load(residual, channel)
            store(shares, tap * channels + channel, share * rsqrt(share + TINY))


@dataclass(frozen=True)
class Dropped:
    """This describes a dropout directly ahead of a maximum."""

    channels: int
    rate: float
    ranks: int
    """This many of the largest units may be the first that is kept. The last stands for all the later ones."""
    rectified: bool
    """If this is true, a ReLU comes ahead of the dropout, and is part of this rule."""


@apart
def largest_kept(
    layer: Const[Dropped], window: In, m: In, v: In | None, scratch: Out, mean: Out, variance: Out, slopes: Out | None
) -> None:
    """Mix the cases of which unit, in the order of their means, is the first that is kept.

    `scratch` has two vectors for each position: its chance of being a rival, and its slope as one.
    """
    count = int(window[0])
    none_dropped = 1.0
    for _ in range(1, count):
        none_dropped *= 1 - layer.rate
    for channel in vectors(layer.channels):
        for tap in range(count):
            store(scratch, 2 * tap * lane_count(), splat(1 - layer.rate))
            if slopes is not None:
                store(slopes, tap * layer.channels + channel, splat(0.0))
        mixed = splat(0.0)
        spread = splat(0.0)
        seen = 0.0
        left = 1.0
        for rank in range(count if count < layer.ranks else layer.ranks):
            weight = left if rank == layer.ranks - 1 and count > layer.ranks else left * (1 - layer.rate)
            left -= weight
            seen += weight
            # A dropped unit is a zero, which beats negative values.
            zero = 1.0 if layer.rectified or rank > 0 else 1.0 - none_dropped
            best, noise = first_kept(layer, window, channel, m, v, weight, zero, scratch, slopes)
            mixed, spread = mix(mixed, spread, best, noise, splat(weight / seen))
        if count <= layer.ranks:
            mixed, spread = mix(mixed, spread, splat(0.0), splat(0.0), splat(left))
        store(mean, channel, mixed * (1 / (1 - layer.rate)))
        store(variance, channel, spread * (1 / (1 - layer.rate) ** 2))


def first_kept(
    layer: Const[Dropped],
    window: In,
    channel: int,
    m: In,
    v: In | None,
    weight: float,
    zero: float,
    scratch: Out,
    slopes: Out | None,
) -> tuple[Lanes, Lanes]:
    """Return the maximum's moments if the largest unit that is still a rival is kept. It is no rival from then on."""
    count = int(window[0])
    best = splat(_LOWEST)
    noise = splat(0.0)
    leader = splat(-1.0)
    for tap in range(count):
        value = load(m, int(window[1 + tap]) + channel)
        leads = select(load(scratch, 2 * tap * lane_count()) > 0.0, value, _LOWEST) > best
        best = fma(0.0, value, select(leads, value, best))
        leader = select(leads, float(tap), leader)
        if v is not None:
            noise = select(leads, load(v, int(window[1 + tap]) + channel), noise)
    for tap in range(count):
        chance = select(absolute(leader - float(tap)) < 0.5, 0.0, load(scratch, 2 * tap * lane_count()))
        store(scratch, 2 * tap * lane_count(), chance)
        if v is not None:
            at = int(window[1 + tap]) + channel
            best, noise, wins = with_rival(best, noise, load(m, at), load(v, at), chance)
            store(scratch, (2 * tap + 1) * lane_count(), wins)
    best, noise, zeroed = with_rival(best, noise, splat(0.0), splat(0.0), splat(zero))
    if slopes is not None:
        unbeaten = (1.0 - zeroed) * (weight * (1 / (1 - layer.rate)))
        if v is not None:
            for back in range(count):
                at = (count - 1 - back) * layer.channels + channel
                wins = load(scratch, (2 * (count - 1 - back) + 1) * lane_count())
                store(slopes, at, fma(unbeaten, wins, load(slopes, at)))
                unbeaten *= 1.0 - wins
        for tap in range(count):
            own = select(absolute(leader - float(tap)) < 0.5, unbeaten, 0.0)
            store(slopes, tap * layer.channels + channel, load(slopes, tap * layer.channels + channel) + own)
    return best, noise


def mix(mean: Lanes, variance: Lanes, m: Lanes, v: Lanes, share: Lanes) -> tuple[Lanes, Lanes]:
    """Return the moments of a mixture in which the second part has the weight `share`."""
    gap = m - mean
    new_mean = fma(share, gap, mean)
    new_variance = fma(1.0 - share, fma(share * gap, gap, variance), share * v)
    return new_mean, new_variance
