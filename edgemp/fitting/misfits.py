"""Refuse a log that the model plainly does not fit, since a fit to it would hide the mistake."""

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float64, Table
from edgemp.trust.screening import RowNumbers, ScreenedLog

_MOST_ERROR = 2  # An RMSE of over this many stds of the truth is far worse than a constant's.
_WILD_SQUARE = 100  # A squared error this many times the usual one comes from no real state.
_WAY_ON = "If the log is right, give --keep-all, or keep_all=True in Python."


class MisfitError(EdgempError):
    """The model and the truth do not belong together. For `deploy` that is a verdict, and not bad usage."""


def require_finite(results: Table, log: ScreenedLog, rows: RowNumbers) -> None:
    """`results` has what the model gave for each of the log's `rows`."""
    if not (is_finite := np.isfinite(results).all(1)).all():
        place = log.source.origin(rows[is_finite.argmin()])
        raise EdgempError(f"The model overflows float32, or is undefined, on the inputs of {place}. Repair that row.")


def relative_squares(errors: Float64) -> Float64:
    """Divide each squared error by its output's 90th percentile, which a few wild rows do not move."""
    squares = errors**2
    usual = np.quantile(squares, 0.9, axis=0)
    return np.asarray(np.divide(squares, usual, out=np.zeros_like(squares), where=usual > 0))


def check_errors(labels: list[str], errors: Float64, log: ScreenedLog, rows: RowNumbers) -> None:
    """`errors` has a column for each of the `labels`, and a row for each of the log's `rows`."""
    if log.keep_all:
        return
    for value in log.repeated:
        is_far = np.isin(rows, value.rows)
        if is_far.any() and not is_far.all():
            usual = np.quantile(errors[~is_far] ** 2, 0.9, axis=0)
            if (np.median(errors[is_far] ** 2, axis=0) > _WILD_SQUARE * usual)[usual > 0].any():
                raise MisfitError(
                    f"The model's errors are wild where {value.text}."
                    f" If that is a sentinel for a missing value, make it NaN in the log. {_WAY_ON}"
                )
    assert log.truth is not None
    rmse, spread = np.sqrt(np.mean(errors**2, axis=0)), log.truth[rows].std(0, dtype=np.float64)
    for output in np.flatnonzero((spread > 0) & (rmse > _MOST_ERROR * spread)):
        raise MisfitError(
            f"The RMSE of {labels[output]} is {rmse[output]:.3g}, where its true values have a std of only"
            f" {spread[output]:.3g}, so the model is far worse than a constant."
            f" Check the order and the units of the columns, and the weights. {_WAY_ON}"
        )
