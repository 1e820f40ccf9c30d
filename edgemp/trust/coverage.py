"""Measure how well the intervals cover real data."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from edgemp.support.arrays import Float32, Float64, rms
from edgemp.trust.moments import Predictions, resolution


@dataclass(frozen=True)
class Accuracy:
    """These figures compare one output with its true values."""

    rmse: float
    nll: float
    """This is the mean negative log-likelihood under a Gaussian."""
    coverage: float
    """This fraction of the rows lies inside mean +- factor * std."""
    factor: float
    """This is the conformal factor of a calibrated bundle, and otherwise the Gaussian's."""
    gaussian_coverage: float
    """This fraction lies inside the Gaussian's interval, such as mean +- 1.645 std for 90%."""


@dataclass(frozen=True, eq=False)
class Residuals:
    """The predictions and the true values have the shape (rows, outputs)."""

    predicted: Predictions
    truth: Float64

    @property
    def errors(self) -> Float64:
        return self.truth - self.predicted.mean

    @property
    def rmse(self) -> Float64:
        return rms(self.errors)

    @property
    def std(self) -> Float64:
        """It is raised to float32's resolution, so that a variance of zero scores badly but finitely."""
        return np.maximum(self.predicted.std, resolution(self.truth))

    @property
    def z_scores(self) -> Float64:
        return np.abs(self.errors) / self.std

    @property
    def nll(self) -> Float64:
        return np.asarray(np.mean(self.z_scores**2 / 2 + np.log(self.std * math.sqrt(2 * math.pi)), axis=0))

    def covered(self, factor: float | Float32 | Float64) -> Float64:
        share: Float64 = np.mean(self.z_scores <= factor, axis=0)
        return share

    def accuracy(self, coverage: float, conformal_factor: Float32 | Float64 | None = None) -> list[Accuracy]:
        gaussian = np.full(self.truth.shape[1], gaussian_factor(coverage))
        factor = gaussian if conformal_factor is None else conformal_factor
        table = np.column_stack([self.rmse, self.nll, self.covered(factor), factor, self.covered(gaussian)])
        return [Accuracy(*row) for row in table.tolist()]


def gaussian_factor(coverage: float) -> float:
    return -NormalDist().inv_cdf((1 - coverage) / 2)


def fewest_conformal_rows(coverage: float) -> int:
    """With fewer, even the largest z-score does not reach the rank that `coverage` needs."""
    return math.ceil(round(coverage / (1 - coverage), 6))  # Rounding first keeps 0.9 / (1 - 0.9) at 9.
