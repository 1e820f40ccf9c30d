"""Find the columns whose changes float32 is too coarse to hold, such as Unix times and map coordinates."""

from collections.abc import Iterator

import numpy as np

from edgemp.logs.table import Array

_FEWEST_ROWS = 8  # Fewer say nothing about a column's spread.
_SAMPLED_ROWS = 128
_LARGEST_ROUNDING = 0.005  # This is a fraction of the column's standard deviation.
_FLOAT64_NOISE = 1e-13  # A constant that was computed in float64 varies by about this fraction.


def sampled(rows: Array) -> Array:
    """Copy a few evenly spaced rows, which is all that `unresolved_columns` needs."""
    return rows[:: max(1, len(rows) // _SAMPLED_ROWS)].copy()


def unresolved_columns(sample: Array, typical_std: Array | None = None) -> Iterator[tuple[int, str]]:
    """Yield each column that float32 cannot resolve, with the end of a sentence that says why.

    A column is measured against its own spread, or against `typical_std` where that is known to be larger.
    """
    if sample.dtype == np.float32:
        return
    exact = sample.astype(np.float64)
    is_usable = np.abs(exact) < np.finfo(np.float32).max
    judged = np.flatnonzero(is_usable.sum(axis=0) >= _FEWEST_ROWS)
    if not len(judged):
        return
    values = np.where(is_usable, exact, np.nan)[:, judged]
    # Quantiles are used so that a few wild values can neither hide the fault nor cause it.
    low, middle, high = np.nanquantile(values, [0.05, 0.5, 0.95], axis=0)
    std = np.maximum((high - low) / 3.3, 0 if typical_std is None else typical_std[judged])
    rounding = np.nanquantile(np.abs(values - values.astype(np.float32)), 0.9, axis=0)
    for at in np.flatnonzero((std > _FLOAT64_NOISE * np.abs(middle)) & (rounding > _LARGEST_ROUNDING * std)):
        step = abs(np.spacing(np.float32(middle[at])))
        yield (
            int(judged[at]),
            f"varies by about {std[at]:.2g} around {middle[at]:.9g}, where float32 moves in steps of {step:.2g}."
            " Subtract an offset from it, for the model too, or leave it out.",
        )
