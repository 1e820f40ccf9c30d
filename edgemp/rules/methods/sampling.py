"""Draw masks and normal points, and take the moments of samples.

A draw is a hash of its key, sample and unit, so every instruction set draws the same, and no state is kept.
"""

import math

from edgemp.rules.basic.elementary import TINY
from edgemp.rules.language import (
    Bits,
    Const,
    In,
    Out,
    apart,
    first_lane,
    fma,
    lane_count,
    lane_indices,
    load,
    rsqrt,
    select,
    splat,
    splat_bits,
    store,
    to_lanes,
    truncate,
    unrolled,
    vectors,
)
from edgemp.rules.methods.covariance import add_symmetric


def scramble(counter: Bits) -> Bits:
    """This integer hash has the constants of Chris Wellons's lowbias32."""
    bits = (counter ^ (counter >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


def counters(key: In, sample: int, width: int) -> Bits:
    """The key comes as two floats of 16 bits each, so that a new seed needs no new code."""
    return (truncate(splat(key[0])) << 16) + truncate(splat(key[1])) + splat_bits(sample) * width + lane_indices()


@apart
def drop_at_random(
    rows: int, width: int, stride: int, rate: Const[float], key: In, first: int, x: In, x_stride: int, y: Out
) -> None:
    for row in range(rows):
        counter = counters(key, first + row, width)
        for i in vectors(stride):
            dropped = to_lanes(scramble(counter) >> 8) < round(rate * 2**24)
            store(y, row * stride + i, select(dropped, 0.0, load(x, row * x_stride + i) * (1 / (1 - rate))))
            counter += lane_count()


def draw_normals(rows: int, width: int, stride: int, key: In, first: int, normals: Out) -> None:
    """Each is a sum of twelve uniform bytes, which is normal enough and needs no logarithm."""
    for row in range(rows):
        counter = counters(key, first + row, width)
        for i in vectors(stride):
            sums = splat(-12 * 127.5)
            for word in unrolled(3):
                bits = scramble((counter + i) * 3 + word)
                pairs = (bits & 0x00FF00FF) + ((bits >> 8) & 0x00FF00FF)
                sums += to_lanes((pairs & 0xFFFF) + (pairs >> 16))
            store(normals, row * stride + i, sums * (1 / math.sqrt(256**2 - 1)))


def cholesky(width: int, stride: int, covariance: In, factor: Out) -> None:
    """factor.T @ factor = covariance, into a cleared factor. A direction without variance keeps a row of zeros."""
    for row in range(width):
        own = factor + row * stride
        start = row - row % lane_count()
        for column in range(row, width):
            own[column] = covariance[row * width + column]
        for above in range(row):
            earlier = factor + above * stride
            for i in vectors(stride - start):
                store(own, start + i, fma(-earlier[row], load(earlier, start + i), load(own, start + i)))
        per_pivot = 0.0
        if own[row] > 1e-5 * covariance[row * width + row] + TINY:
            per_pivot = first_lane(rsqrt(splat(own[row])))
        for column in range(start, width):
            own[column] = 0.0 if column < row else own[column] * per_pivot


def scatter_correlated(rows: int, width: int, stride: int, mean: In, factor: In, normals: In, points: Out) -> None:
    """`factor` is upper triangular."""
    for row in range(rows):
        for i in vectors(stride):
            offset = splat(0.0)
            above = i + lane_count() if i + lane_count() < width else width
            for j in range(above):
                offset = fma(normals[row * stride + j], load(factor, j * stride + i), offset)
            store(points, row * stride + i, load(mean, i) + offset)


def scatter_independent(rows: int, stride: int, mean: In, variance: In, normals: In, points: Out) -> None:
    for i in vectors(stride):
        std = load(variance, i) * rsqrt(load(variance, i) + TINY)
        for row in range(rows):
            store(points, row * stride + i, fma(load(normals, row * stride + i), std, load(mean, i)))


def add_outer(outputs: int, weight: float, point: In, centre: In, full: Const[bool], spread: Out) -> None:
    for row in range(outputs):
        deviation = point[row] - centre[row]
        if full:
            for column in range(row + 1):
                add_symmetric(outputs, row, column, weight * deviation * (point[column] - centre[column]), spread)
        else:
            spread[row] += weight * deviation * deviation


def tally(
    rows: int,
    outputs: int,
    stride: int,
    first: int,
    limit: int,
    weight: float,
    samples: In,
    full: Const[bool],
    mean: Out,
    spread: Out,
) -> None:
    """Apply Welford's update to a mean, and to `weight` times the sum of squares. Ignore samples from `limit` on."""
    for row in range(rows):
        if first + row < limit:
            sample = samples + row * stride
            share = 1.0 / float(first + row + 1)
            add_outer(outputs, weight * (1.0 - share), sample, mean, full, spread)
            for i in range(outputs):
                mean[i] += (sample[i] - mean[i]) * share
