"""Run a method on rows, and say how small a spread float32 can still tell from none."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.bundle import Bundle
from edgemp.predictor import Predictor
from edgemp.status import UNUSABLE
from edgemp.support.arrays import Float32, Float64, as_rows
from edgemp.tables.columns import by_name

RowNumbers = NDArray[np.integer[Any]]

_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_SMALLEST_STD = 1e-18  # its square is still a normal float32


@dataclass(frozen=True, eq=False)
class Predictions:
    """Both of shape (rows, outputs)."""

    mean: Float64
    variance: Float64

    @property
    def std(self) -> Float64:
        return np.sqrt(self.variance)

    def columns(self, outputs: list[int]) -> "Predictions":
        return Predictions(self.mean[:, outputs], self.variance[:, outputs])


@dataclass(frozen=True, eq=False)
class Rows:
    """Inputs, with each row's sensor noise if there is any."""

    inputs: Float32
    input_variance: Float32 | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, numbers: RowNumbers) -> "Rows":
        return Rows(self.inputs[numbers], None if self.input_variance is None else self.input_variance[numbers])

    def sample(self, count: int, seed: int) -> "Rows":
        return self.take(np.random.default_rng(seed).permutation(len(self))[:count])

    def stretched(self, factor: float) -> "Rows":
        centre = self.inputs.mean(0)
        return Rows(centre + factor * (self.inputs - centre), self.input_variance)

    def usable_by(self, predictor: Predictor) -> "Rows":
        """Without the rows that overflow, or that have no noise."""
        statuses = predictor.status(self.inputs, input_variance=self.input_variance)
        return self.take(np.flatnonzero(statuses & UNUSABLE == 0))

    def through(self, predictor: Predictor) -> Predictions:
        mean, variance = predictor(self.inputs, input_variance=self.input_variance)
        return Predictions(mean.astype(np.float64), variance.astype(np.float64))


def resolution(values: Float64) -> Float64:
    """For each column, the standard deviation that rounding alone could cause."""
    rounding: Float64 = _ROUNDING * np.median(np.abs(values), axis=0)
    return np.maximum(rounding, _SMALLEST_STD)


def input_rows(bundle: Bundle, inputs: Any) -> Float32:
    """A user's rows, with a data frame's columns in the bundle's order."""
    return as_rows(by_name(inputs, bundle.input_names, "inputs"), bundle.inputs, "inputs")
