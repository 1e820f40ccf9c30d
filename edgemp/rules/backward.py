"""The backward sweep: one row per output, of its mean slope and its curvature in each unit.

A `spread` is the outputs' variances or, where `full` is set, their covariance matrix.
"""

from edgemp.rules.language import Const, In, Out, fma, load, splat, store, total, vectors


def weighted_dot(stride: int, left: In, right: In, weights: In) -> float:
    sums = splat(0.0)
    for i in vectors(stride):
        sums = fma(load(left, i) * load(weights, i), load(right, i), sums)
    return total(sums)


def add_symmetric(outputs: int, row: int, column: int, value: float, covariance: Out) -> None:
    covariance[row * outputs + column] += value
    covariance[column * outputs + row] = covariance[row * outputs + column]


def gather_noise(outputs: int, stride: int, slopes: In, noise: In, full: Const[bool], spread: Out) -> None:
    """Add what independent noise in each unit does to the outputs."""
    for row in range(outputs):
        own = slopes + row * stride
        if full:
            for column in range(row + 1):
                add_symmetric(outputs, row, column, weighted_dot(stride, own, slopes + column * stride, noise), spread)
        else:
            spread[row] += weighted_dot(stride, own, own, noise)


def gather_correlated_noise(
    outputs: int, width: int, stride: int, slopes: In, noise: In, scratch: Out, covariance: Out
) -> None:
    """covariance += slopes @ noise @ slopes.T"""
    for row in range(outputs):
        for j in range(width):
            scratch[j] = 0.0
        for i in range(width):
            slope = slopes[row * stride + i]
            for j in range(width):
                scratch[j] += slope * noise[i * width + j]
        for column in range(row + 1):
            product = 0.0
            for j in range(width):
                product += scratch[j] * slopes[column * stride + j]
            add_symmetric(outputs, row, column, product, covariance)


def back_through_activation(
    outputs: int,
    stride: int,
    unit_slopes: In,
    unit_curvatures: In | None,
    slopes_in: In,
    curvatures_in: In | None,
    slopes_out: Out,
    curvatures_out: Out | None,
) -> None:
    """The chain rule, to second order."""
    for row in range(outputs):
        for i in vectors(stride):
            at = row * stride + i
            slope = load(slopes_in, at)
            unit_slope = load(unit_slopes, i)
            store(slopes_out, at, slope * unit_slope)
            if unit_curvatures is not None and curvatures_out is not None:
                curvature = slope * load(unit_curvatures, i)
                if curvatures_in is not None:
                    curvature = fma(load(curvatures_in, at), unit_slope * unit_slope, curvature)
                store(curvatures_out, at, curvature)


def back_through_dropout(
    outputs: int,
    stride: int,
    rate: float,
    skews: In,
    slopes: In,
    curvatures_in: In,
    mask_slopes: Out,
    curvatures_out: Out | None,
) -> None:
    """A mask takes only two values, so its square is linear in it, and curvature acts as an extra slope."""
    for row in range(outputs):
        for i in vectors(stride):
            at = row * stride + i
            curvature = load(curvatures_in, at)
            store(mask_slopes, at, fma(load(skews, i), curvature, load(slopes, at)))
            if curvatures_out is not None:
                store(curvatures_out, at, curvature * (1.0 / (1.0 - rate)))
