"""The limits behind `Status.INPUT_OUT_OF_RANGE` and `Status.VARIANCE_HIGH`."""

import math

import numpy as np

from edgemp.support.arrays import Float32, Float64

FALSE_ALARM_RATE = 0.001
"""The share of fresh rows, from the same source, that each limit aims to flag. It holds for all columns together."""

_LEAST_MARGIN = 0.1  # of the range seen, which is also the most
_ROUNDING_MARGIN = 1e-6  # of the value, for a column that never changed
_VARIANCE_HEADROOM = 1.5
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def input_range(inputs: Float32) -> tuple[Float64, Float64]:
    both_sides = np.hstack([inputs, -inputs]).astype(np.float64)
    high, negated_low = np.split(_upper_limit(both_sides), 2)
    return -negated_low, high


def variance_limit(variance: Float64) -> Float64:
    headroom: Float64 = np.minimum(_VARIANCE_HEADROOM * variance.max(axis=0), _FLOAT32_MAX)
    return np.maximum(_upper_limit(variance), headroom)


def _upper_limit(values: Float64) -> Float64:
    """Each column's largest value, plus a margin that suits its tail, the number of rows and the number of columns.

    A fresh value exceeds the largest of n with probability 1 / (n + 1). Beyond that the tail is taken to be
    exponential, with the mean excess of the largest few values as its length.
    """
    rows, columns = values.shape
    ordered = np.sort(values, axis=0)
    tail = ordered[-math.isqrt(rows) - 1 :]
    tail_length = np.mean(tail[1:] - tail[0], axis=0)
    lengths = max(math.log(columns / ((rows + 1) * FALSE_ALARM_RATE)), 0)
    largest, span = ordered[-1], ordered[-1] - ordered[0]
    margin = np.clip(lengths * tail_length, _LEAST_MARGIN * span, span) + _ROUNDING_MARGIN * np.abs(largest)
    limit: Float64 = np.minimum(largest + margin, _FLOAT32_MAX)
    return limit
