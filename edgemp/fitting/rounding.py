"""Round one dense layer's weights, so that its results move as little as they can."""

from typing import Literal

import numpy as np

from edgemp.support.arrays import Float64, Table

Precision = Literal["int8", "float16"]

_LARGEST_LEVEL = {"int8": 127, "float16": 2**12}
_COLUMNS_AT_ONCE = 256  # errors are carried within such blocks, so that the time grows only with the weights' number
_DAMPING = 0.05


def column_sizes(weight: Float64) -> Float64:
    """Divided by these, every column fills the range of the levels, whatever its input's units. The median is 1."""
    sizes = _largest(weight, 0)
    sizes = _largest(weight / _largest(weight / sizes, 1)[:, None], 0)
    return np.asarray(sizes / np.median(sizes))


def rounded(weight: Float64, x: Float64, noise: Float64, precision: Precision) -> tuple[Table, Float64]:
    """Levels, and each output's step, for centred inputs `x` that have the variances `noise` added to them.

    Each rounding error is carried into the weights of correlated inputs, as in GPTQ (Frantar et al., 2022).
    """
    largest = _LARGEST_LEVEL[precision]
    steps = _largest(weight, 1) / largest
    exact = weight / steps[:, None]
    if precision == "float16":
        return exact.astype(np.float16), steps
    levels = np.zeros(weight.shape, np.int8)
    for start in range(0, weight.shape[1], _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        carry, wanted = _carry(x[:, block], noise[block]), exact[:, block].T.copy()
        for column, values in enumerate(wanted):
            level = np.where(weight[:, start + column] == 0, 0, np.clip(np.rint(values), -largest, largest))
            levels[:, start + column] = level
            wanted[column + 1 :] -= np.outer(carry[column, column + 1 :], values - level)
    return levels, steps


def _carry(x: Float64, noise: Float64) -> Float64:
    """How much of each column's error goes into each later one. Few rows prove little, and carry less."""
    rows, width = x.shape
    moments = x.T @ x / rows + np.diag(noise)
    typical = np.diag(moments).mean() or 1
    factor = np.linalg.cholesky(np.linalg.inv(moments / typical + (_DAMPING + width / rows / 2) * np.eye(width))).T
    return np.asarray(factor / np.diag(factor)[:, None])


def _largest(weight: Float64, axis: int) -> Float64:
    """Where all are 0 any size serves, so a typical one stands in."""
    sizes = np.abs(weight).max(axis)
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)
