"""The limits behind the warnings."""

import math

import numpy as np

from edgemp.bundle.calibration import GREATEST_SURPRISE, MONITOR_MEMORY
from edgemp.bundle.guard import FARTHEST
from edgemp.reference.monitor import levels
from edgemp.support.arrays import Float32, Float64

FALSE_ALARM_RATE = 0.001
"""The share of fresh rows, from the same source, that each limit aims to flag. It holds for all columns together."""

_LEAST_MARGIN = 0.1  # of the range seen, which is also the most
_ROUNDING_MARGIN = 1e-6  # of the value, for a column that never changed
_VARIANCE_HEADROOM = 1.5
_DISTANCE_HEADROOM = 1.3
_SHORTEST_STRETCH = 200
_MOST_STRETCHES = 5
_MONITOR_HEADROOM = 1.2
_LEAST_MONITOR_STDS = 4
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def input_range(inputs: Float32) -> tuple[Float32, Float32]:
    sides = 2 * inputs.shape[1]
    columns = (column.astype(np.float64) for column in inputs.T)
    low, high = np.transpose([(-_upper_limit(-values, sides), _upper_limit(values, sides)) for values in columns])
    return low.astype(np.float32), high.astype(np.float32)


def variance_limit(variance: Float64) -> Float64:
    headroom: Float64 = np.minimum(_VARIANCE_HEADROOM * variance.max(axis=0), _FLOAT32_MAX)
    return np.maximum([_upper_limit(column, variance.shape[1]) for column in variance.T], headroom)


def distance_limit(unseen: Float64) -> float:
    """From the distances of rows that were not fitted, in order. A median of stretches, since one may hold a fall."""
    stretches = np.array_split(unseen, np.clip(len(unseen) // _SHORTEST_STRETCH, 1, _MOST_STRETCHES))
    rare = [np.quantile(values, 1 - FALSE_ALARM_RATE) + _unseen_tail(values, 1) for values in stretches]
    return float(np.clip(_DISTANCE_HEADROOM * np.median(rare), 1, FARTHEST / 2))


def monitor_limit(errors: Float64, variance: Float64) -> float:
    """Above the levels of these rows, in their order, but for one stretch that is far worse than all the others."""
    stretches = np.array_split(levels(errors, variance), _MOST_STRETCHES)
    second, highest = np.sort([stretch.max() for stretch in stretches])[-2:]
    limit = min(1 + _MONITOR_HEADROOM * (highest - 1), _MONITOR_HEADROOM * second, GREATEST_SURPRISE - 1)
    # Few rows reach no high level, so independent normal errors set a floor. Their level's cube root is nearly normal.
    root_variance = 2 / (9 * errors.shape[1] * (2 * MONITOR_MEMORY - 1))
    return float(max(limit, (1 - root_variance + _LEAST_MONITOR_STDS * math.sqrt(root_variance)) ** 3))


def _upper_limit(values: Float64, columns: int) -> float:
    """The largest value, plus a margin that suits the tail, the number of rows and the number of such `columns`."""
    largest, span = values.max(), np.ptp(values)
    margin = np.clip(_unseen_tail(values, columns), _LEAST_MARGIN * span, span) + _ROUNDING_MARGIN * abs(largest)
    return float(min(largest + margin, _FLOAT32_MAX))


def _unseen_tail(values: Float64, columns: int) -> float:
    """How far beyond the largest value the false alarms become rare enough.

    A fresh value exceeds the largest of n with probability 1 / (n + 1). Beyond that the tail is taken to be
    exponential, with the mean excess of the largest few values as its length.
    """
    tail = np.sort(values)[-math.isqrt(len(values)) - 1 :]
    lengths = max(math.log(columns / ((len(values) + 1) * FALSE_ALARM_RATE)), 0)
    return float(lengths * np.mean(tail[1:] - tail[0]))
