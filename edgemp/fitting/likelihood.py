"""Fit the terms of a predictive variance to the errors, by maximum likelihood."""

import numpy as np
from numpy.typing import NDArray

from edgemp.support.arrays import Float64

# Where dropout says nothing about the errors seen, the best scale is 0. That would also discard the variance's
# growth away from the data, so dropout keeps this fraction of the squared error, at next to no cost in likelihood.
_LEAST_DROPOUT_SHARE = 0.05
# A fitted noise keeps this fraction, so that no input gets a variance near zero.
_LEAST_NOISE_SHARE = 1e-4
# On familiar rows the distance and dropout explain much the same, but far from them only the distance keeps growing.
_DISTANCE_OVER_DROPOUT = 1.5
# A squared error counts for at most this many variances, or a few contacts would widen every interval.
_GREATEST_SQUARE = 16
_ITERATIONS = 300


def fit_variance(
    errors: Float64,
    dropout: Float64,
    known: Float64,
    least_variance: Float64,
    noise: Float64 | None,
    distance: Float64 | None = None,
) -> tuple[Float64, Float64, Float64]:
    """Fit variance = scale * dropout + noise + growth * distance + known, and return each column's three unknowns.

    A given `noise` is kept, but raised to `least_variance`. Each iteration minimises a bound on the negative
    log-likelihood that is separate in the unknowns. So they all stay positive, and clipping at a floor is exact.
    """
    squares = errors**2
    usual_squares = np.minimum(squares, _GREATEST_SQUARE * np.quantile(squares, 0.9, axis=0))
    mean_square = np.maximum(usual_squares.mean(axis=0), least_variance)
    mean_dropout = dropout.mean(axis=0)
    # Scaling up a variance that is only rounding error would fit noise.
    usable = mean_dropout > least_variance
    whole_scale = np.divide(mean_square, mean_dropout, out=np.ones_like(mean_square), where=usable)
    least_scale = np.minimum(_LEAST_DROPOUT_SHARE * whole_scale, 1)
    least_noise = np.maximum(_LEAST_NOISE_SHARE * mean_square, least_variance)

    scale = np.where(usable, whole_scale / 2, 1)
    fitted_noise = mean_square / 2 if noise is None else np.maximum(noise, least_variance)
    distance = distance[:, None] if distance is not None and distance.any() else None
    growth = np.zeros_like(scale) if distance is None else mean_square / (2 * distance.mean())
    for _ in range(_ITERATIONS):
        variance = scale * dropout + fitted_noise + known
        precision = 1 / (variance if distance is None else variance + growth * distance)
        surprise = np.minimum(squares * precision, _GREATEST_SQUARE) * precision
        scale = np.maximum(scale * _root_ratio(dropout * surprise, dropout * precision, usable), least_scale)
        if noise is None:
            fitted_noise = np.maximum(fitted_noise * _root_ratio(surprise, precision, True), least_noise)
        if distance is not None:
            least_growth = _DISTANCE_OVER_DROPOUT * scale * mean_dropout / distance.mean()
            growth = np.maximum(growth * _root_ratio(distance * surprise, distance * precision, True), least_growth)
    return scale, fitted_noise, growth


def _root_ratio(above: Float64, below: Float64, where: bool | NDArray[np.bool_]) -> Float64:
    ratio: Float64 = np.divide(above.sum(axis=0), below.sum(axis=0), out=np.ones(above.shape[1]), where=where)
    return np.sqrt(ratio)


def robust_nll(errors: Float64, variance: Float64) -> float:
    """Return the loss that `fit_variance` lowers, averaged over the rows and columns."""
    squares = errors**2 / variance
    beyond = np.log(np.maximum(squares / _GREATEST_SQUARE, 1))
    return float(np.mean(np.minimum(squares, _GREATEST_SQUARE) + _GREATEST_SQUARE * beyond + np.log(variance)))
