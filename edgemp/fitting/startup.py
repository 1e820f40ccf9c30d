"""Fit the variance that a fresh state adds. It knows nothing of the past, and neither dropout nor noise shows that."""

import numpy as np

from edgemp.bundle.calibration import STARTUP_ROWS
from edgemp.fitting.likelihood import fit_variance
from edgemp.fitting.variance_parts import VarianceParts
from edgemp.support.arrays import Float64
from edgemp.trust.glitches import Mask
from edgemp.trust.moments import resolution
from edgemp.trust.outputs import Outputs
from edgemp.trust.screening import RowNumbers, ScreenedLog

_RESTARTS, _SHORTEST_RESTART = 25, 36
_MOST_YOUNG = 0.25
_FEWEST_ERRORS = 2


def is_young(log: ScreenedLog, rows: RowNumbers) -> Mask:
    """Mark the rows near the start of a run, but leave most of the rows for the variance's other terms."""
    ages = log.ages(rows)
    return np.asarray(ages < min(STARTUP_ROWS**2, np.quantile(ages, _MOST_YOUNG)))


class Startup:
    """A log has few starts, and a program may start anywhere, so the state is also started afresh all along it."""

    def __init__(self, outputs: Outputs, method: str, log: ScreenedLog, rows: RowNumbers) -> None:
        assert log.truth is not None
        every = int(np.clip(len(log.stepped) // _RESTARTS, _SHORTEST_RESTART, STARTUP_ROWS**2))
        self.ages = log.ages(rows, every)
        mean = VarianceParts.read(outputs, method, log, rows, every).mean[:, outputs.predicted]
        self._errors, self._floor = log.truth[rows] - mean, resolution(mean) ** 2
        self._truth_variance = log.truth[rows].var(0, dtype=np.float64)
        self._table_rows = np.where(log.held_out[rows], -1, np.sqrt(self.ages).astype(int))

    def table(self, variance: Float64) -> Float64:
        """Fit what must be added to these variances of the rows, for each row of the table and each output."""
        table = np.zeros((STARTUP_ROWS, variance.shape[1]))
        for row in range(min(self._table_rows.max() + 1, STARTUP_ROWS)):
            errors, known = self._errors[self._table_rows == row], variance[self._table_rows == row]
            if len(errors) < _FEWEST_ERRORS:  # A slow truth misses some ages, and they are no surer than a younger one.
                table[row] = np.maximum(table[row - 1], variance.mean(0)) if row else self._truth_variance
                continue
            table[row] = fit_variance(errors, np.zeros_like(known), known, self._floor, None)[1]
        return table
