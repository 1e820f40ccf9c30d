"""Add to the outputs' covariance matrix, from one row for each output of its slopes in some noises."""

from edgemp.rules.language import Const, In, Out, fma, load, splat, total, unrolled, vectors


def add_symmetric(outputs: int, row: int, column: int, value: float, covariance: Out) -> None:
    covariance[row * outputs + column] += value
    covariance[column * outputs + row] = covariance[row * outputs + column]


def add_independent_noise(
    outputs: Const[int], tile: Const[int], stride: Const[int], slopes: In, noise: In, covariance: Out
) -> None:
    """Add what independent noise in each unit does to the outputs, in squares of `tile` rows and columns."""
    for band in range((outputs + tile - 1) // tile):
        for panel in range(band + 1):
            first_row = band * tile
            first_column = panel * tile
            # The last tiles step back over their neighbours, so that every tile is whole.
            top = first_row if first_row + tile <= outputs else outputs - tile
            left = first_column if first_column + tile <= outputs else outputs - tile
            sums = [[splat(0.0) for _ in unrolled(tile)] for _ in unrolled(tile)]
            for unit in vectors(stride):
                weighted = [load(slopes + left * stride, j * stride + unit) * load(noise, unit) for j in unrolled(tile)]
                for i in unrolled(tile):
                    slope = load(slopes + top * stride, i * stride + unit)
                    sums[i] = [fma(slope, weighted[j], sums[i][j]) for j in unrolled(tile)]
            for i in unrolled(tile):
                for j in unrolled(tile):
                    if top + i >= first_row and first_column <= left + j and left + j <= top + i:
                        add_symmetric(outputs, top + i, left + j, total(sums[i][j]), covariance)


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
