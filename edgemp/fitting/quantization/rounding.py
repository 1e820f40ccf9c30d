"""Round one matrix of weights, so that its results move as little as they can."""

from typing import Literal

import numpy as np

from edgemp.support.arrays import LARGEST_INT8, Float32, Float64, Table, values_and_scales

Precision = Literal["int8", "float16"]

_COLUMNS_AT_ONCE = 256  # Errors are carried within such blocks, so that the time grows only with the weights' number.
_DAMPING = 0.05


def rounded(weight: Float64, x: Float64, noise: Float64, precision: Precision) -> tuple[Table, Float32]:
    """Return small values and each row's scale, for centred inputs `x` that have the variances `noise` added to them.

    In int8, each rounding error is carried into the weights of correlated inputs, as in GPTQ (Frantar et al., 2022).
    """
    values, scales = values_and_scales(weight, precision)
    assert scales is not None
    if precision == "float16":
        return values, scales
    exact = weight / scales[:, None]
    for start in range(0, weight.shape[1], _COLUMNS_AT_ONCE):
        block = slice(start, start + _COLUMNS_AT_ONCE)
        carry = _carry(x[:, block], noise[block])
        columns = exact[:, block].T.copy()
        for index, wanted in enumerate(columns):
            nearest = np.clip(np.rint(wanted), -LARGEST_INT8, LARGEST_INT8)
            chosen = np.where(weight[:, start + index] == 0, 0, nearest)
            values[:, start + index] = chosen
            columns[index + 1 :] -= np.outer(carry[index, index + 1 :], wanted - chosen)
    return values, scales


def _carry(x: Float64, noise: Float64) -> Float64:
    """Find how much of each column's error goes into each later one. Few rows prove little, and so carry less."""
    rows, width = x.shape
    moments = x.T @ x / rows + np.diag(noise)
    typical = np.diag(moments).mean() or 1
    damped = moments / typical + (_DAMPING + width / rows / 2) * np.eye(width)
    factor = np.linalg.cholesky(np.linalg.inv(damped)).T
    return np.asarray(factor / np.diag(factor)[:, None])
