"""Try a guard on inputs that have been moved far out, and say what would keep it from shipping."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.reference.guard import distance
from edgemp.support.arrays import Float32
from edgemp.trust.glitches import FEWEST_CONTINUOUS, robust_std
from edgemp.trust.screening import RowNumbers, ScreenedLog

MOVED_STDS = 20
MOST_FALSE_ALARMS, LEAST_FOUND = 0.05, 0.9

_MOST_AT_ENDS = 0.1  # Two stretches are a small sample, and one odd run in them is no drift.
_MOVED_ROWS, _MOST_VALUES = 200, 1_000_000
_FAR_STDS = 5


def trial_record(
    guarded: Bundle, log: ScreenedLog, rows: RowNumbers, false_alarms: float, at_ends: float = 0
) -> dict[str, Any]:
    """Record the guard's two rates in JSON values, with a sentence for each fault. It was fitted to these `rows`."""
    sample = log.inputs[rows[:: max(len(rows) // _MOVED_ROWS, 1)]]
    repeated = {each.channel: each.text for each in log.repeated}
    found, faults = [], list(_alarm_faults(false_alarms, at_ends))
    for channel, members in enumerate(log.channels.members):
        seen = log.inputs[rows, members].ravel()
        seen = seen[:: max(len(seen) // _MOST_VALUES, 1)]
        spread = robust_std(seen) or 1 + abs(float(seen[0]))
        found.append(_found(guarded, sample, members.start, MOVED_STDS * spread))
        if found[-1] < LEAST_FOUND and (channel in repeated or not _far_values_vary(seen)):
            faults.append(_blind_fault(log.channel_label(channel), found[-1], repeated.get(channel)))
    rate = max(false_alarms, at_ends) if at_ends > _MOST_AT_ENDS else false_alarms
    return {"rows": len(rows), "false_alarms": float(rate), "found": found, "faults": faults}


def _found(guarded: Bundle, sample: Float32, column: int, shift: float) -> float:
    """Find the fraction of rows that the range or the inputs' distance flags once this input is moved, either way."""
    assert guarded.guard is not None and guarded.input_range is not None
    table, (low, high) = guarded.guard.inputs, guarded.input_range
    values = sample[:, column] + np.resize([shift, -shift], len(sample))
    is_missed = (low[column] <= values) & (values <= high[column])
    if table and is_missed.any():
        moved = sample[is_missed]
        moved[:, column] = values[is_missed]
        is_missed = distance(table, moved) <= table.limit
    return float(1 - np.count_nonzero(is_missed) / len(sample))


def _alarm_faults(false_alarms: float, at_ends: float) -> Iterator[str]:
    if at_ends > _MOST_AT_ENDS:
        yield (
            f"The log drifts, or is short: the guard flags {at_ends:.0%} of its first and last fifths when they are"
            " held out. Log until the conditions repeat, or give several runs."
        )
    elif false_alarms > MOST_FALSE_ALARMS:
        yield (
            f"The guard flags {false_alarms:.1%} of the held-out rows, and may flag {MOST_FALSE_ALARMS:.0%}."
            " Give a longer log, or more runs, in which each condition comes up several times."
        )


def _blind_fault(label: str, found: float, cause: str | None) -> str:
    cause = cause or f"{label} often takes a few values far from all its others"
    return (
        f"The guard finds only {found:.0%} of the rows in which {label} is moved {MOVED_STDS} robust stds out,"
        f" because {cause}. If that is a sentinel for a missing value, make it NaN in the log."
    )


def _far_values_vary(values: Float32) -> bool:
    """Far values that seldom repeat are real, as contact spikes are, and the guard is right to allow for them."""
    far = values[np.abs(values - np.median(np.unique(values))) > _FAR_STDS * robust_std(values)]
    return len(np.unique(far)) >= min(FEWEST_CONTINUOUS, len(far) / 2)
