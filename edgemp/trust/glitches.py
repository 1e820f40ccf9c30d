"""Find the values of a column that lie far from all its others, and tell glitches from rare but real values.

A column is judged by its sorted distinct values. So a sentinel counts once however often it is repeated, while
contact spikes, which vary, count many times and stay part of the column.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgemp.logs.table import Indices, run_starts
from edgemp.support.arrays import Float32, Float64

Mask = NDArray[np.bool_]

FEWEST_CONTINUOUS = 20
"""A column with fewer distinct values holds flags or modes."""

_FEWEST_OUTERMOST = 3
_DISTINCT_PER_OUTERMOST = 1_000
_DISCRETE_GAP = 1_000  # Modes are numbered freely, so only a gap of this many spans is suspect among them.
_MOST_GLITCHES = 0.005  # A far value in a larger fraction of the rows may be a real state,
_SENTINEL_GAP, _MOST_SENTINELS = 100, 0.05  # unless it lies this many spans away, and is still this rare.
_IQR_OF_A_NORMAL = 1.349
_STUCK_HOLDS, _STUCK_SHARE = 25, 0.03
_LONGEST_SAMPLE = 20
_LEAST_STALE, _LEAST_QUANTA = 0.1, 3


class FarValues(NamedTuple):
    """Both are masks over a column's rows."""

    glitches: Mask
    repeated: Mask
    """These far values are too common to be set aside. They are a real state, or a sentinel."""


def far_values(column: Float32) -> FarValues:
    """Values that are not finite are in neither mask."""
    found = FarValues(np.zeros(len(column), bool), np.zeros(len(column), bool))
    distinct = np.unique(column[np.isfinite(column)]).astype(np.float64)
    few_rows = max(_FEWEST_OUTERMOST, _MOST_GLITCHES * len(column))
    # A very far value can hide a nearer one, so the search goes on among the values that are left.
    while cut := _widest_cut(distinct):
        beyond, gap = cut
        rows = np.isin(column, beyond)
        glitches = np.count_nonzero(rows | found.glitches)
        is_sentinel = gap > _SENTINEL_GAP and glitches <= _MOST_SENTINELS * len(column)
        if glitches <= few_rows or is_sentinel:
            found.glitches[rows] = True
            few_rows += is_sentinel * np.count_nonzero(rows)
        else:
            found.repeated[rows] = True
        distinct = np.setdiff1d(distinct, beyond, assume_unique=True)
    return found


def stuck_rows(column: Float32) -> Mask:
    """Mark where a value is held for far longer than usual. A limit, such as no force, must also hold long."""
    values, lengths = _holds(column)
    distinct = np.unique(values[np.isfinite(values)])
    is_stuck = (lengths > _STUCK_HOLDS * np.median(lengths)) & (len(distinct) >= FEWEST_CONTINUOUS)
    is_stuck &= np.isin(values, distinct[1:-1]) | (lengths > _STUCK_SHARE * len(column))
    return np.asarray(np.repeat(is_stuck, lengths))


def stale_rows(column: Float32) -> Mask:
    """Mark the rows in which a sensor that is slower than the log only repeats its last sample."""
    values, lengths = _holds(column)
    _, which, recurrences = np.unique(values, return_inverse=True, return_counts=True)
    is_sample = (lengths <= 2 * np.median(lengths)) & (recurrences[which] <= len(values) / FEWEST_CONTINUOUS)
    is_stale = np.repeat(is_sample, lengths) & np.r_[False, column[1:] == column[:-1]]
    steps = np.abs(np.diff(values := values[np.isfinite(values)].astype(np.float64)))
    if is_stale.mean() < _LEAST_STALE:
        return np.zeros(len(column), bool)
    # A coarse sensor or a counter moves by its least step, and a setting such as a payload jumps after a long hold.
    is_coarse = np.median(steps) < _LEAST_QUANTA * steps[steps > 0].min()
    is_setting = np.median(lengths) > _LONGEST_SAMPLE and np.median(steps) > robust_std(values) / 2
    return np.asarray(is_stale & (not is_coarse and not is_setting))


def _holds(column: Float32) -> tuple[Float32, Indices]:
    """Return the value and the length of each stretch in which the column does not change."""
    starts = run_starts(column)
    return column[starts], np.diff(starts, append=len(column))


def robust_std(column: NDArray[Any]) -> float:
    """Return a spread that neither a sentinel nor a long rest changes. For flags and modes it is their whole range."""
    distinct = np.unique(column).astype(np.float64)
    if len(distinct) >= FEWEST_CONTINUOUS:
        lower, upper = np.percentile(distinct, [25, 75])
        return float(upper - lower) / _IQR_OF_A_NORMAL
    cut = _widest_cut(distinct)
    return float(np.ptp(np.setdiff1d(distinct, cut[0]) if cut else distinct))


def _widest_cut(distinct: Float64) -> tuple[Float64, float] | None:
    """Return the outermost values that a wide gap cuts off, and that gap as a multiple of the others' span."""
    if len(distinct) < 3:
        return None
    if len(distinct) >= FEWEST_CONTINUOUS:
        count = max(_FEWEST_OUTERMOST, len(distinct) // _DISTINCT_PER_OUTERMOST)
        low_span = high_span = distinct[-count - 1] - distinct[count]
        least_gap = 1
    else:
        count, least_gap = 1, _DISCRETE_GAP
        low_span, high_span = np.ptp(distinct[1:]), np.ptp(distinct[:-1])
    # Both lists of gaps run from the outside in.
    low_gaps = np.diff(distinct[: count + 1]) / low_span
    high_gaps = np.diff(distinct[-count - 1 :])[::-1] / high_span
    gaps, ordered = (low_gaps, distinct) if low_gaps.max() > high_gaps.max() else (high_gaps, distinct[::-1])
    return (ordered[: gaps.argmax() + 1], float(gaps.max())) if gaps.max() > least_gap else None
