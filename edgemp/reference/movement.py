"""How far a changed network's results are from the original's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Movement(NamedTuple):
    median: float
    max: float


def movement(before: ArrayLike, after: ArrayLike, unit: ArrayLike) -> Movement | None:
    """As a share of `unit`, where that is finite and above 0."""
    with np.errstate(all="ignore"):
        shares = np.abs(np.subtract(after, before, dtype=np.float64)) / np.where(np.isfinite(unit), unit, 0)
    shares = shares[np.isfinite(shares)]
    return Movement(float(np.median(shares)), float(shares.max())) if shares.size else None


def output_movement(before: ArrayLike, after: ArrayLike) -> Movement | None:
    """As a share of each output's spread over the rows, or of its size where it has no spread."""
    rows = np.asarray(before, np.float64)
    return movement(rows, after, np.where(np.ptp(rows, axis=0) > 0, rows.std(0), np.abs(rows[0])))
