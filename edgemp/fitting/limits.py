"""Set the limits beyond which a status bit is raised."""

import math
from collections.abc import Sequence

import numpy as np

from edgemp.bundle.calibration import GREATEST_SURPRISE, MONITOR_MEMORY
from edgemp.bundle.guard import FARTHEST
from edgemp.fitting.blocks import block_peaks
from edgemp.reference.monitor import levels
from edgemp.support.arrays import FLOAT32_MAX, Float32, Float64
from edgemp.trust.screening import ScreenedLog

FALSE_ALARM_RATE = 0.001
"""Each limit aims to flag this fraction of fresh rows from the same source, over all columns together."""

_LEAST_MARGIN = 0.1  # A margin is between this fraction of the range seen and the whole of it.
_ROUNDING_MARGIN = 1e-6  # A column that never changed still gets this fraction of its value.
_VARIANCE_HEADROOM = 1.5
_DISTANCE_HEADROOM = 1.3
_PEAK_HEADROOM = 1.1
_AMPLE_ROWS = 5_000
_MONITOR_HEADROOM = 1.35
_LEAST_MONITOR_STDS = 4


def range_of(log: ScreenedLog) -> tuple[Float32, Float32]:
    """Return the bounds of each input, which are those of its channel."""
    low, high = input_range(np.vstack(list(log.channels.extremes(log.inputs)[:, log.in_range])))
    return low[log.channels.of_input], high[log.channels.of_input]


def input_range(inputs: Float32) -> tuple[Float32, Float32]:
    sides = 2 * inputs.shape[1]
    low = [-_upper_limit(-column.astype(np.float64), sides) for column in inputs.T]
    high = [_upper_limit(column.astype(np.float64), sides) for column in inputs.T]
    return np.array(low, np.float32), np.array(high, np.float32)


def variance_limit(variance: Float64) -> Float64:
    headroom: Float64 = np.minimum(_VARIANCE_HEADROOM * variance.max(axis=0), FLOAT32_MAX)
    return np.maximum([_upper_limit(column, variance.shape[1]) for column in variance.T], headroom)


def distance_limit(peaks: Float64, rows: int) -> float:
    """Set the limit from the largest held-out distance in each block of a log that has this many `rows`.

    It follows the usual block, so that an odd one does not blind the guard. A short log has seen less of the tail.
    """
    median, high = np.quantile(peaks, [0.5, 0.9])
    unseen_tail = (high - median) * max(math.log(_AMPLE_ROWS / rows, 5), 0)
    third_highest = np.sort(peaks)[-3:][0]
    limit = max(_DISTANCE_HEADROOM * (high + unseen_tail), _PEAK_HEADROOM * third_highest)
    return float(np.clip(limit, 1, FARTHEST / 2))


def monitor_limit(z_scores: Sequence[Float64]) -> float:
    """Set the limit above the levels that a monitor reaches in most blocks. It starts afresh on each run's z-scores."""
    reached = np.concatenate([levels(run, np.ones_like(run)) for run in z_scores])
    usual_peak = np.quantile(block_peaks(reached), 0.9)
    limit = min(_MONITOR_HEADROOM * usual_peak, GREATEST_SURPRISE - 1)
    # Few rows reach no high level, so independent normal errors set a floor. Their level's cube root is nearly normal.
    root_variance = 2 / (9 * z_scores[0].shape[1] * (2 * MONITOR_MEMORY - 1))
    return float(max(limit, (1 - root_variance + _LEAST_MONITOR_STDS * math.sqrt(root_variance)) ** 3))


def _upper_limit(values: Float64, columns: int) -> float:
    """Return the largest value, plus a margin that suits the tail, the row count and the count of such `columns`."""
    largest, span = values.max(), np.ptp(values)
    margin = np.clip(_unseen_tail(values, columns), _LEAST_MARGIN * span, span) + _ROUNDING_MARGIN * abs(largest)
    return float(min(largest + margin, FLOAT32_MAX))


def _unseen_tail(values: Float64, columns: int) -> float:
    """Estimate how far beyond the largest value the false alarms become rare enough.

    A fresh value exceeds the largest of n with probability 1 / (n + 1). Beyond that the tail is taken to be
    exponential, with the mean excess of the largest few values as its length.
    """
    tail = np.sort(values)[-math.isqrt(len(values)) - 1 :]
    lengths = max(math.log(columns / ((len(values) + 1) * FALSE_ALARM_RATE)), 0)
    return float(lengths * np.mean(tail[1:] - tail[0]))
