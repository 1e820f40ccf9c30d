"""Add to the outputs' covariance matrix, from one row for each output of its slopes in some noises."""

from edgemp.rules.language import In, Out, fma, load, splat, total, vectors


def weighted_dot(stride: int, left: In, right: In, weights: In) -> float:
    sums = splat(0.0)
    for i in vectors(stride):
        sums = fma(load(left, i) * load(weights, i), load(right, i), sums)
    return total(sums)


def add_symmetric(outputs: int, row: int, column: int, value: float, covariance: Out) -> None:
    covariance[row * outputs + column] += value
    covariance[column * outputs + row] = covariance[row * outputs + column]


def add_independent_noise(outputs: int, stride: int, slopes: In, noise: In, covariance: Out) -> None:
    """Add what independent noise in each unit does to the outputs."""
    for row in range(outputs):
        for column in range(row + 1):
            product = weighted_dot(stride, slopes + row * stride, slopes + column * stride, noise)
            add_symmetric(outputs, row, column, product, covariance)


def add_correlated_noise(
    outputs: int, width: int, stride: int, slopes: In, noise: In, scratch: Out, covariance: Out
) -> None:
    """Add slopes @ noise @ slopes.T to the covariance."""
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
