"""How far a changed network's results are from the original's."""

from typing import NamedTuple

import numpy as np

from edgemp.support.arrays import Table


class Movement(NamedTuple):
    median: float
    max: float


def output_movement(before: Table, after: Table) -> Movement | None:
    """Measure the change as a fraction of each output's spread over the rows, or of its size if it has none."""
    rows = np.asarray(before, np.float64)
    with np.errstate(all="ignore"):
        fractions = np.abs(after - rows) / np.where(np.ptp(rows, axis=0) > 0, rows.std(0), np.abs(rows[0]))
    fractions = fractions[np.isfinite(fractions)]
    return Movement(float(np.median(fractions)), float(fractions.max())) if fractions.size else None
