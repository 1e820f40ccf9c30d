"""Choose the rows of a log that no fit may see, so that a finished bundle can be judged on them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

FOLDS = 5

_FEWEST_RUNS = 8  # With fewer, a run may be the only one of its condition.
_LEAST_SHARE, _MOST_SHARE = 0.1, 0.35
_STRETCHES = 50
_HELD_OUT_FOLD = 2


def held_out_rows(run_lengths: Sequence[int]) -> NDArray[np.bool_]:
    """Mark about a fifth of the rows: whole runs where there are enough, and otherwise ten unbroken stretches.

    Neighbouring rows are alike, so single rows would flatter a fit. The choice depends on the lengths alone,
    so every step that is given the same log makes the same one.
    """
    is_held_out: NDArray[np.bool_] = folds(run_lengths, _STRETCHES) == _HELD_OUT_FOLD
    return is_held_out


def folds(run_lengths: Sequence[int], stretches: int) -> NDArray[np.int_]:
    """Give each row one of `FOLDS` numbers: by its run where there are enough runs, and otherwise by its stretch."""
    if len(run_lengths) >= _FEWEST_RUNS:
        by_run = np.repeat(_dealt(np.arange(len(run_lengths))), run_lengths)
        shares = np.bincount(by_run) / len(by_run)
        if shares[_HELD_OUT_FOLD] >= _LEAST_SHARE and shares.max() <= _MOST_SHARE:
            return by_run
    rows = sum(run_lengths)
    return _dealt(np.arange(rows) * min(stretches, rows) // rows)


def _dealt(parts: NDArray[np.int_]) -> NDArray[np.int_]:
    """Deal the parts out to the folds. Each round starts one fold on, so that a periodic event meets them all."""
    return (parts + parts // FOLDS) % FOLDS
