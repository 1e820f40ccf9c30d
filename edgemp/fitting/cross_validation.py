"""Cross-validate a guard's distances, to find a log's incidents, the limits, and the rate of false alarms."""

from collections.abc import Sequence

import numpy as np

from edgemp.bundle.guard import Distance
from edgemp.fitting import blocks, limits
from edgemp.fitting.distances import DistanceFitter
from edgemp.support.arrays import Float32, Float64
from edgemp.trust.glitches import FEWEST_CONTINUOUS, Mask
from edgemp.trust.holdout import FOLDS, folds
from edgemp.trust.screening import RowNumbers, ScreenedLog

_MOST_STRETCHES, _ROWS_PER_STRETCH = 25, 200
_LASTING_ROWS = 20
_LEAST_FLAG_SHARE = 0.05


class CrossValidation:
    """It measures every row by distances that were fitted without its run, or without its stretch of the log."""

    def __init__(
        self, log: ScreenedLog, rows: RowNumbers, fitters: Sequence[DistanceFitter], states: Float32 | None
    ) -> None:
        """Each fitter has a vector for each of the log's `rows`. So do the `states` of a model that has them."""
        self._log, self._rows, self._fitters = log, rows, fitters
        self._extremes = log.channels.extremes(log.inputs)[:, rows]
        self._blocks = blocks.blocks(len(rows))
        self._flags = [] if log.channels.are_grouped else _rare_flags(self._extremes[0])
        self._drifts = blocks.drifts(np.hstack(list(self._extremes))) or (states is not None and blocks.drifts(states))
        # Short stretches keep each condition in several folds, but slow inputs would make them alike.
        stretches = np.clip(len(rows) // _ROWS_PER_STRETCH, FOLDS, _MOST_STRETCHES) if self._drifts else _MOST_STRETCHES
        fold_of_row = folds([len(run) for run in log.by_run(rows)], int(stretches))
        self._folds = [fold_of_row == fold for fold in np.unique(fold_of_row)]
        self._unseen = np.zeros((len(fitters), len(rows)))
        for tried in self._folds:
            self._unseen[:, tried] = self._distances(tried)

    def incident_rows(self) -> RowNumbers:
        """Find the log's rows that lie far from all the others for a while, as in a fall. A spike is too brief."""
        marked = np.any([self._lasting_blocks(unseen) for unseen in self._unseen], axis=0)
        raised = np.any([blocks.is_raised(blocks.block_peaks(unseen)) for unseen in self._unseen], axis=0)
        could_go = marked | (raised & (np.convolve(marked, np.ones(3), "same") > 0))
        if self._drifts:  # A drift takes the log's ends far from the rest, and the guard's trial has to see that.
            at_an_end = np.logical_and.accumulate(could_go) | np.logical_and.accumulate(could_go[::-1])[::-1]
            marked, raised = marked & ~at_an_end, raised & ~at_an_end
        for flag in self._flags:
            has_flag = np.array([flag[block].any() for block in self._blocks])
            if could_go[has_flag].all():  # The guard would never see this flag.
                marked, raised = marked & ~has_flag, raised & ~has_flag
        return blocks.incident_rows(self._log, self._rows, marked, raised)

    def fitted_distances(self) -> list[Distance]:
        every_row = np.ones(len(self._rows), bool)
        pairs = zip(self._fitters, self._limits(every_row), strict=True)
        return [fitter.fit(self._with_flags(every_row), limit) for fitter, limit in pairs]

    def false_alarms(self) -> float:
        """Return the fraction of the rows that are flagged by distances and limits from the other folds."""
        return sum(self._flagged(tried, self._unseen[:, tried]).sum() for tried in self._folds) / len(self._rows)

    def false_alarms_at_ends(self) -> float:
        """Hold out the first and last fifths of a drifting log instead, since its folds lie between fitted rows."""
        if not self._drifts:
            return 0
        fifth = np.arange(len(self._rows)) * FOLDS // len(self._rows)
        ends = fifth == 0, fifth == FOLDS - 1
        return float(np.mean([self._flagged(tried, self._distances(tried)).mean() for tried in ends]))

    def _distances(self, tried: Mask) -> Float64:
        return np.array([fitter.unseen(self._with_flags(~tried), np.flatnonzero(tried)) for fitter in self._fitters])

    def _flagged(self, tried: Mask, distances: Float64) -> Mask:
        low, high = limits.input_range(np.vstack(list(self._extremes[:, ~tried])))
        outside = (self._extremes[0, tried] < low) | (self._extremes[-1, tried] > high)
        return np.asarray(outside.any(1) | (self._limits(~tried) < distances.T).any(1))

    def _limits(self, fitted: Mask) -> list[float]:
        count = int(fitted.sum())
        return [limits.distance_limit(blocks.block_peaks(unseen[fitted]), count) for unseen in self._unseen]

    def _with_flags(self, fitted: Mask) -> RowNumbers:
        """Number the `fitted` rows, and repeat those with a rare flag until they weigh enough to count as familiar."""
        flagged = [rows for flag in self._flags if len(rows := np.flatnonzero(flag & fitted))]
        each = int(fitted.sum() * min(_LEAST_FLAG_SHARE, 1 / (FOLDS * max(len(flagged), 1))))
        return np.concatenate([np.flatnonzero(fitted), *(np.resize(rows, each) for rows in flagged)])

    def _lasting_blocks(self, unseen: Float64) -> Mask:
        peaks = blocks.block_peaks(unseen)
        high_rows = [np.sum(unseen[block] > blocks.usual_score(peaks)) for block in self._blocks]
        with_neighbours = np.convolve(high_rows, np.ones(3), "same")
        return np.asarray(blocks.stands_out(peaks) & (with_neighbours >= _LASTING_ROWS))


def _rare_flags(inputs: Float32) -> list[Mask]:
    """Mark, for each rare value of each column of flags or modes, the rows that hold it."""
    masks = []
    for column in inputs.T:
        values, counts = np.unique(column, return_counts=True)
        if len(values) < min(FEWEST_CONTINUOUS, len(column) // 2):
            masks += [column == value for value in values[counts < _LEAST_FLAG_SHARE * len(column)]]
    return masks
