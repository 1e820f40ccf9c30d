"""Run a method on rows, and say how small a spread float32 can still tell from none."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.logs import Log
from edgemp.predictor import Predictor
from edgemp.predictor.batches import Statuses
from edgemp.status import UNUSABLE, Status
from edgemp.support.arrays import Float32, Float64

RowNumbers = NDArray[np.integer[Any]]

_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_STRETCHES = 4
_ROWS_FOR_A_WILD_ONE = 500
_FEWEST_ROWS_TO_TAME = 8
_SMALLEST_STD = 1e-18  # Its square is still a normal float32.


@dataclass(frozen=True, eq=False)
class Predictions:
    """Both arrays have the shape (rows, outputs)."""

    mean: Float64
    variance: Float64

    @property
    def std(self) -> Float64:
        return np.sqrt(self.variance)

    def columns(self, outputs: list[int]) -> "Predictions":
        return Predictions(self.mean[:, outputs], self.variance[:, outputs])

    def take(self, rows: RowNumbers | NDArray[np.bool_]) -> "Predictions":
        return Predictions(self.mean[rows], self.variance[rows])


@dataclass(frozen=True, eq=False)
class Rows:
    """These are inputs, with each row's sensor noise if there is any. A model with a state takes them in order."""

    inputs: Float32
    input_variance: Float32 | None = None
    source: tuple[Log, RowNumbers] | None = None
    """This is the log that they come from, and their row numbers in it."""

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def starts(self) -> list[int]:
        """A state is fresh at the first row, and again at each of these."""
        if self.source is None:
            return []
        log, numbers = self.source
        return (np.flatnonzero(np.diff(log.run_of_row[numbers])) + 1).tolist()

    def take(self, numbers: RowNumbers) -> "Rows":
        variance = None if self.input_variance is None else self.input_variance[numbers]
        return Rows(self.inputs[numbers], variance, self.source and (self.source[0], self.source[1][numbers]))

    def sample(self, count: int, seed: int) -> "Rows":
        return self.take(np.random.default_rng(seed).permutation(len(self))[:count])

    def stretches(self, count: int) -> "Rows":
        """Take `count` rows in a few unbroken stretches, over which a state's errors can build up."""
        parts = np.array_split(np.arange(len(self)), _STRETCHES)
        return self.take(np.concatenate([part[: -(-count // _STRETCHES)] for part in parts]))

    def magnified(self, factor: float) -> "Rows":
        centre = self.inputs.mean(0)
        return replace(self, inputs=centre + factor * (self.inputs - centre))

    def usable_by(self, predictor: Predictor) -> "Rows":
        """Leave out the rows that overflow, or that have no noise."""
        return self.take(np.flatnonzero(self.unchecked(predictor)[1] & UNUSABLE == 0))

    def unchecked(self, predictor: Predictor) -> tuple[Predictions, Statuses]:
        mean, variance, statuses = predictor.unchecked(self.inputs, self.input_variance, None, self.starts)
        return Predictions(mean.astype(np.float64), variance.astype(np.float64)), statuses

    def with_statuses(self, predictor: Predictor) -> tuple[Predictions, Statuses]:
        moments, statuses = self.unchecked(predictor)
        for row in np.flatnonzero(statuses & UNUSABLE):
            place = self.source[0].origin(self.source[1][row]) if self.source else f"row {row}"
            if statuses[row] & Status.NOT_FINITE:
                raise EdgempError(f"The model overflows float32, or is undefined, on the inputs of {place}.")
            raise EdgempError(f"The model has no dropout, and input_variance gives no noise for {place}.")
        return moments, statuses

    def through(self, predictor: Predictor) -> Predictions:
        return self.with_statuses(predictor)[0]


def resolution(values: Float64) -> Float64:
    """For each column, return the standard deviation that rounding alone could cause."""
    rounding: Float64 = _ROUNDING * np.median(np.abs(values), axis=0)
    return np.maximum(rounding, _SMALLEST_STD)


def tamed(values: Float64) -> Float64:
    """Pull each column's few outermost values in to the next one, so that a wild row cannot inflate a mean or a std."""
    wild = min(1 + len(values) // _ROWS_FOR_A_WILD_ONE, len(values) // _FEWEST_ROWS_TO_TAME)
    ordered = np.sort(values, axis=0)
    clipped: Float64 = np.clip(values, ordered[wild], ordered[-1 - wild])
    return clipped
