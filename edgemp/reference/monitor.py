"""The monitor's level, and a trial that any implementation must pass."""

from itertools import accumulate

import numpy as np

from edgemp.bundle.calibration import GREATEST_SURPRISE, MONITOR_MEMORY
from edgemp.support.arrays import Float64

TRIAL_MEAN, TRIAL_VARIANCE, TRIAL_DRIFT, TRIAL_STEPS = 1.0, 4.0, 0.125, 120
"""Every output is predicted alike, and its measurements drift away by this much at each step."""


def surprises(errors: Float64, variance: Float64) -> Float64:
    """Return each row's mean squared z-score, with each output's limited to `GREATEST_SURPRISE`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.fmin(errors**2 / variance, GREATEST_SURPRISE).mean(1))


def levels(errors: Float64, variance: Float64) -> Float64:
    """Return a fresh monitor's level after each row."""
    steps = accumulate(surprises(errors, variance), lambda old, new: old + (new - old) / MONITOR_MEMORY, initial=1.0)
    return np.fromiter(steps, np.float64)[1:]


def trial_alarms(limit: float) -> int:
    """Count the steps of the trial at which a monitor with this limit must raise its alarm."""
    errors = TRIAL_DRIFT * np.arange(TRIAL_STEPS, dtype=np.float64)[:, None]
    return int(np.sum(levels(errors, np.full_like(errors, TRIAL_VARIANCE)) > limit))
