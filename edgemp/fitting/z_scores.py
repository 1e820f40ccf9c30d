"""Learn from errors that are divided by their predictive stds: how far they reach, and how they go together."""

import math

import numpy as np

from edgemp.support.arrays import Float32, Float64
from edgemp.trust.screening import RowNumbers

_PARTS = 10
_LARGEST = 5  # A larger z-score is clipped, so that one contact does not decide a correlation.
_LAGS, _FEWEST_PAIRS = 10, 10
_LEAST_SHRINKAGE = 1e-3  # This keeps a covariance positive semidefinite in float32.


def conformal_factors(z_scores: Float64, coverage: float) -> Float64:
    """Find for each column the multiple of the std that covers `coverage` of fresh rows, by split conformal prediction.

    The rows are in the log's order. Where parts of the log differ in coverage by more than chance, the rows count
    for less than their number, so the coverage that is asked for is raised by one standard error.
    """
    sizes, count = np.abs(z_scores), len(z_scores)
    ordered = np.sort(sizes, axis=0)

    def factors(coverages: Float64) -> Float64:
        ranks = np.clip(np.ceil(np.round((count + 1) * coverages, 6)), 1, count).astype(int)
        return np.asarray(ordered[ranks - 1, np.arange(len(ranks))])

    first = factors(np.full(sizes.shape[1], coverage))
    if count < _PARTS:
        return first
    covered = [np.mean(part <= first, axis=0) for part in np.array_split(sizes, _PARTS)]
    by_chance = coverage * (1 - coverage) / count
    standard_error = np.sqrt(np.maximum(np.var(covered, axis=0, ddof=1) / _PARTS - by_chance, 0))
    return factors(np.minimum(coverage + standard_error, 1 - (1 - coverage) / 4))


def correlation(z_scores: Float64) -> Float32:
    """Estimate the columns' correlations about zero, shrunk towards none where the rows are few."""
    clipped = z_scores.clip(-_LARGEST, _LARGEST)
    count, width = clipped.shape
    moments = clipped.T @ clipped
    lengths = np.sqrt(np.maximum(np.diag(moments), math.ulp(1)))
    shrinkage = max(2 * width / (count + 2 * width), _LEAST_SHRINKAGE)
    matrix = (1 - shrinkage) * moments / np.outer(lengths, lengths)
    np.fill_diagonal(matrix, 1)
    return _symmetric(matrix)


def long_run_covariance(z_scores: Float64, rows: RowNumbers, runs: RowNumbers) -> Float32 | None:
    """Sum the covariances between each step and those near it, with Newey and West's weights.

    Errors that persist add up along a rollout as independent errors with this covariance would. `rows` and `runs`
    number each z-score's row and run, so that no pair spans two runs. Without neighbouring rows, this is unknown.
    """
    clipped = z_scores.clip(-_LARGEST, _LARGEST)
    total, times = clipped.T @ clipped / len(clipped), rows + _LAGS * runs
    for lag in range(1, _LAGS):
        _, earlier, later = np.intersect1d(times + lag, times, return_indices=True)
        if lag == 1 and len(later) < _FEWEST_PAIRS:
            return None
        lagged = clipped[later].T @ clipped[earlier] / max(len(later), 1)
        total += (1 - lag / _LAGS) * (lagged + lagged.T)
    variances, directions = np.linalg.eigh(total)
    return _symmetric((directions * np.maximum(variances, _LEAST_SHRINKAGE)) @ directions.T)


def _symmetric(matrix: Float64) -> Float32:
    return ((matrix + matrix.T) / 2).astype(np.float32)
