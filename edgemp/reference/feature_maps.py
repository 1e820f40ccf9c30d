"""Convolutions, pools and gathers along the last axis, in time and memory that grow with the positions alone."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgemp.graph.layers import Convolution, Pool
from edgemp.graph.pooling import Pooling
from edgemp.support.arrays import Float64, Table

Index = NDArray[np.int64]
"""An index lists units of a source, with -1 for none."""
Moments = tuple[Float64, Float64]

_TINY = 1e-30
_LOGISTIC_SLOPE = 1.6
"""Where the normal distribution function is w, its density is near this times w (1 - w)."""
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def taken(x: Float64, index: Index, fill: float = 0.0) -> Float64:
    return np.where(index < 0, fill, x[..., index])


def taken_back(slopes: Float64, index: Index, width: int) -> Float64:
    """Add each slope to the unit that it was taken from."""
    rows = slopes.reshape(-1, index.size)
    sums = [np.bincount(index.ravel() + 1, row, width + 1)[1:] for row in rows]
    return np.reshape(sums, (*slopes.shape[: slopes.ndim - index.ndim], width)).astype(np.float64)


def convolved(layer: Convolution, weight: Table, x: Float64) -> Float64:
    """Convolve `x` with any `weight` of the layer's shape, and add no bias."""
    maps, result = _by_group(layer, x, layer.size), np.zeros(())
    for region, matrices in _taps(layer, weight):
        result = result + maps[region].reshape(layer.groups, -1, maps.shape[-1]) @ matrices.swapaxes(1, 2)
    return result.swapaxes(0, 1).reshape(*x.shape[:-1], layer.width)


def convolved_back(layer: Convolution, weight: Float64, slopes: Float64) -> Float64:
    after = _by_group(layer, slopes, layer.output_size)
    before = np.zeros((*slopes.shape[:-1], layer.source.width))
    maps, rows = _by_group(layer, before, layer.size), after.reshape(layer.groups, -1, after.shape[-1])
    for region, matrices in _taps(layer, weight):
        maps[region] += (rows @ matrices).reshape(*after.shape[:-1], -1)
    return before


def patches(layer: Convolution, x: Float64, positions: Index) -> Float64:
    """Return what the weights multiply at one of the `positions` of each row of `x`, as (groups, rows, columns)."""
    maps, (lines, columns) = _by_group(layer, x, layer.size), np.divmod(positions, layer.output_size[1])
    return np.concatenate([maps[region][:, np.arange(len(x)), lines, columns] for region in _regions(layer)], -1)


def _by_group(layer: Convolution, x: Float64, size: tuple[int, int]) -> Float64:
    """Return a view of the shape (groups, rows, height, width, channels of a group)."""
    return np.moveaxis(x.reshape(-1, *size, layer.groups, x.shape[-1] // math.prod(size) // layer.groups), 3, 0)


def _regions(layer: Convolution) -> Iterator[tuple[slice, ...]]:
    """For each tap of the kernel, yield the positions that it reads."""
    for tap in np.ndindex(layer.kernel):
        axes = zip(tap, layer.dilation, layer.stride, layer.output_size, strict=True)
        yield slice(None), slice(None), *(slice(i * gap, i * gap + count * step, step) for i, gap, step, count in axes)


def _taps(layer: Convolution, weight: Table) -> Iterator[tuple[tuple[slice, ...], Float64]]:
    by_tap = weight.reshape(layer.groups, layer.channels // layer.groups, math.prod(layer.kernel), -1)
    return zip(_regions(layer), np.ascontiguousarray(np.moveaxis(by_tap, 2, 0)), strict=True)


def window_units(pool: Pool) -> Index:
    """For each unit of the result, list the units of its window."""
    positions = []
    for windows, gap in zip(pool.windows, pool.dilation, strict=True):
        starts, counts, _ = np.array(windows).T[..., None]
        taps = np.arange(counts.max())
        positions.append(np.where(taps < counts, starts + taps * gap, -1))
    down, across = positions[0][:, None, None, :, None], positions[1][None, :, None, None, :]
    units = (down * pool.size[1] + across) * pool.channels + np.arange(pool.channels)[:, None, None]
    return np.where((down < 0) | (across < 0), -1, units).reshape(pool.width, -1)


def by_window(pool: Pool, factors: Any) -> Float64:
    """For each unit of the result, multiply its window's factors along both axes."""
    return np.repeat(np.outer(*factors), pool.channels).astype(np.float64)


def mean_factors(pool: Pool) -> Float64:
    return by_window(pool, [[1 / divisor for _, _, divisor in axis] for axis in pool.windows])


def pooled(pool: Pool, x: Float64) -> Float64:
    if pool.kind == "max":
        return np.asarray(taken(x, window_units(pool), -np.inf).max(-1))
    return np.asarray(taken(x, window_units(pool)).sum(-1) * mean_factors(pool))


class PoolMoments(NamedTuple):
    mean: Float64
    variance: Float64
    back: Callable[[Float64], Float64]
    """It turns the outputs' slopes after the pool into those before it."""
    noise_slopes: Callable[[Float64], Float64]
    """It turns them into slopes in the pool's own noises, which are independent and have a variance of 1."""
    curvatures: Callable[[Float64, Float64], Float64]
    """It turns the outputs' slopes and curvatures after the pool into the curvatures before it."""


def pool_moments(pooling: Pooling, m: Float64, v: Float64) -> PoolMoments:
    """Take means `m` and variances `v` through a pool. docs/methods.md has the formulas."""
    pool, index = pooling.pool, window_units(pooling.pool)
    p = pooling.dropout.rate if pooling.dropout else 0
    means, variances = taken(m, index), taken(v, index)
    is_inside = np.broadcast_to(index >= 0, (len(m), *index.shape))  # A window at an edge has fewer units.

    def through(slopes: Float64) -> Callable[[Float64], Float64]:
        return lambda a: taken_back(a[..., None] * slopes[:, None], index, m.shape[1])

    if pool.kind == "mean":
        factors, q = mean_factors(pool), p / (1 - p) * (m**2 + v)
        variance = variances.sum(-1) * by_window(pool, pooling.variance_factors) + pooled(pool, q) * factors
        back = through(is_inside * factors[:, None])
        return PoolMoments(
            pooled(pool, m), variance, back, lambda a: back(a) * np.sqrt(q)[:, None], lambda a, _: back(0 * a)
        )
    common, variances = pooling.correlation * variances, (1 - pooling.correlation) * variances
    if p:
        mean, variance, slopes = _largest_kept(p, pooling.rectified, pooling.ranks, means, variances, is_inside)
    else:
        mean, variance, slopes = _largest(means, variances, np.zeros((len(m), pool.width), int), 1.0 * is_inside)
    r = pooling.residual_weight * np.maximum(variance - (slopes**2 * variances).sum(-1), 0)
    density = _LOGISTIC_SLOPE * slopes * np.maximum(1 - slopes, 0) * (variances > 0)
    h = (1 - pooling.correlation) / (1 - p) * density / np.sqrt(variances + variance[..., None] + _TINY)
    variance += (slopes * np.sqrt(common)).sum(-1) ** 2

    def noise_slopes(a: Float64) -> Float64:
        if not pooling.shares_masks:
            return np.asarray(a * np.sqrt(r)[:, None])
        return through(np.sqrt(slopes * (r / (slopes.sum(-1) + _TINY))[..., None]))(a)

    return PoolMoments(
        mean, variance, through(slopes), noise_slopes, lambda a, b: through(h)(a) + through(slopes**2)(b)
    )


def _largest(m: Float64, v: Float64, leader: Index, chances: Table) -> tuple[Float64, Float64, Float64]:
    """Return Clark's running maximum of a leader and the rivals that are there by their `chances`, with its slopes."""
    is_leader = np.arange(m.shape[-1]) == leader[..., None]
    moments = (m * is_leader).sum(-1), (v * is_leader).sum(-1)
    chances, wins = np.where(is_leader, 0, chances), np.zeros_like(m)
    for tap in range(m.shape[-1]):
        moments, wins[..., tap] = _with_rival(moments, (m[..., tap], v[..., tap]), chances[..., tap])
    unbeaten = np.flip(np.cumprod(np.flip(1 - wins, -1), -1), -1)
    later = np.concatenate([unbeaten[..., 1:], np.ones_like(unbeaten[..., :1])], -1)
    return *moments, np.where(is_leader, unbeaten[..., :1], wins * later)


def _with_rival(best: Moments, rival: Moments, chance: Float64) -> tuple[Moments, Float64]:
    """Apply equations 2 and 3 of Clark (1961) about the mean of `best`. Also return the slope in the rival."""
    lead, std = rival[0] - best[0], np.sqrt(best[1] + rival[1])
    z = np.where(std > 0, lead / np.where(std > 0, std, 1), np.where(lead > 0, 40, -40)).clip(-40, 40)
    wins = _erfc(-z / math.sqrt(2)) / 2 if std.any() else 1.0 * (z > 0)
    density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    gain = lead * wins + std * density
    square = (lead**2 + rival[1]) * wins + best[1] * (1 - wins) + lead * std * density
    variance = chance * square + (1 - chance) * best[1] - (chance * gain) ** 2
    return (best[0] + chance * gain, np.maximum(variance, 0)), chance * wins


def _largest_kept(
    p: float, rectified: bool, ranks: int, m: Float64, v: Float64, is_inside: NDArray[np.bool_]
) -> tuple[Float64, Float64, Float64]:
    """Return a mixture over which unit, in the order of their means, is the first that dropout keeps."""
    order = np.argsort(np.where(is_inside, -m, np.inf), axis=-1, kind="stable")
    places, count, zeros = np.argsort(order, axis=-1), is_inside.sum(-1), np.zeros(m.shape[:-1])
    parts, slopes = [(np.where(count > ranks, 0, p**count), zeros, zeros)], np.zeros_like(m)
    for rank in range(min(ranks, m.shape[-1])):
        weight = p**rank * np.where((rank == ranks - 1) & (count > ranks), 1, (1 - p) * (rank < count))
        mean, variance, own = _largest(m, v, order[..., rank], (1 - p) * (is_inside & (places > rank)))
        some_dropped = 1 - (1 - p) ** (count - 1) * (rank == 0 and not rectified)
        (mean, variance), zeroed = _with_rival((mean, variance), (zeros, zeros), some_dropped)
        parts.append((weight, mean, variance))
        slopes += own * (weight * (1 - zeroed))[..., None]
    weights, means, variances = map(np.array, zip(*parts, strict=True))
    mean = (weights * means).sum(0)
    return mean / (1 - p), (weights * (variances + (means - mean) ** 2)).sum(0) / (1 - p) ** 2, slopes / (1 - p)
