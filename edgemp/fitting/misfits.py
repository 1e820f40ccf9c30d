"""Refuse a log that the model plainly does not fit, since a fit to it would hide the mistake."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float64, Table, rms
from edgemp.trust.accuracy import TRUTH_IS_LATE, WORSE_THAN_A_CONSTANT, out_of_step
from edgemp.trust.glitches import stale_rows, stuck_rows
from edgemp.trust.moments import tamed
from edgemp.trust.screening import RowNumbers, ScreenedLog

MISFIT = "misfit"

_MOST_ERROR = 2  # An RMSE of over this many stds of the truth is far worse than a constant's.
_WILD_SQUARE = 100  # A squared error this many times the usual one comes from no real state.
_FAR_BETTER = 2  # A mistake in the log is named if the errors would be this many times smaller without it.
_MOST_GAIN, _WILD_GAIN = 1.5, 3
_UNEXPLAINED = 0.7  # A line that leaves more of the truth's std shows no mistake.
_FEWEST_ROWS, _AMPLE_ROWS = 16, 100
_MOSTLY = 0.75
_WAY_ON = "If the log is right, give --keep-all, or keep_all=True in Python."


class MisfitError(EdgempError):
    """The model and the truth do not belong together. For `deploy` that is a verdict, and not bad usage."""

    def __init__(self, message: str, kind: str = MISFIT) -> None:
        super().__init__(message)
        self.kind = kind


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
    truth = log.truth[rows].astype(np.float64)
    for finding in out_of_step(truth - errors, truth, rows, log.source.run_of_row[rows]):
        if finding.kind == TRUTH_IS_LATE:
            raise MisfitError(finding.message, TRUTH_IS_LATE)
    causes = chain(_held_values(labels, errors, log, rows), _other_columns_or_units(labels, truth - errors, truth))
    if len(rows) >= _AMPLE_ROWS and (cause := next(causes, None)):
        raise MisfitError(f"{cause} {_WAY_ON}")
    rmse, spread = rms(errors), truth.std(0)
    for output in np.flatnonzero((spread > 0) & (rmse > _MOST_ERROR * spread)):
        evidence = (
            f"The RMSE of {labels[output]} is {rmse[output]:.3g}, where its true values have a std of only"
            f" {spread[output]:.3g}, so the model is far worse than a constant."
        )
        sizes = np.abs(errors[:, output])
        if np.quantile(sizes, 0.9) < spread[output]:
            place = log.source.origin(rows[sizes.argmax()])
            remedy = f"That comes from a few rows, such as {place}. If they hold glitches, make those NaN."
            raise MisfitError(f"{evidence} {remedy} {_WAY_ON}")
        remedy = "Check the order and the units of the columns, and the weights."
        raise MisfitError(f"{evidence} {remedy} {_WAY_ON}", WORSE_THAN_A_CONSTANT)


def check_labels(answers: RowNumbers, labels: RowNumbers, log: ScreenedLog) -> None:
    """Refuse labels that cannot judge the classifier's `answers`, or that number the classes in another way."""
    if log.keep_all:
        return
    if not np.ptp(labels):
        raise MisfitError(f"Every label is {labels[0]}, so a constant answer would pass. Give rows of other classes.")
    for label in np.unique(labels):
        given = np.bincount(answers[labels == label])
        answer, count = given.argmax(), given.max()
        if answer != label and count >= max(_FEWEST_ROWS, _MOSTLY * given.sum(), _MOSTLY * np.sum(answers == answer)):
            raise MisfitError(
                f"The model's class {answer} is nearly always labelled {label}."
                f" Number the labels in the order of its outputs, from 0. {_WAY_ON}"
            )


def _held_values(labels: list[str], errors: Float64, log: ScreenedLog, rows: RowNumbers) -> Iterator[str]:
    """A value may be held for good reasons, so it takes the errors to show that a sensor has stopped."""
    assert log.truth is not None
    held = [
        (log.channel_label(channel), stuck_rows(log.inputs[:, members.start]), errors)
        for channel, members in enumerate(log.channels.members)
    ]
    for label, column, own in zip(labels, log.truth.T, errors.T, strict=True):
        held.append((f"the truth of {label}", stuck_rows(column) | stale_rows(column), own[:, None]))
    for label, mask, affected in held:
        is_held = mask[rows]
        if is_held.any() and np.sum(~is_held) >= _FEWEST_ROWS:
            others = rms(affected[~is_held])
            if (rms(tamed(affected)) > _FAR_BETTER * others)[others > 0].any():
                yield (
                    f"The errors are far larger in the {is_held.sum():,} rows where {label} keeps its last value,"
                    f" from {log.source.origin(rows[is_held.argmax()])} on."
                    " If its sensor was stuck or silent there, make those values NaN, or cut the rows."
                )


def _other_columns_or_units(labels: list[str], mean: Float64, truth: Float64) -> Iterator[str]:
    """Fit a line from each output to each column of the truth, and find one that does far better than the model."""
    ours, theirs = (each - each.mean(0) for each in (tamed(mean), tamed(truth)))
    our_std, their_std = (np.maximum(rms(each), math.ulp(0) ** 0.25) for each in (ours, theirs))
    correlations = (theirs / their_std).T @ (ours / our_std) / len(truth)
    best, before = np.abs(correlations).argmax(1), rms(theirs - ours)
    for column, output in enumerate(best):
        correlation = correlations[column, output]
        unexplained = math.sqrt(max(1 - correlation**2, 0))
        is_far_better = before[column] > _FAR_BETTER * unexplained * their_std[column] and unexplained < _UNEXPLAINED
        if output != column and best[output] != output and is_far_better:
            yield f"The truth of {labels[column]} follows the model's {labels[output]}. Check the columns' order."
        correlation = correlations[column, column]
        gain = correlation * their_std[column] / our_std[column]
        is_far_better = before[column] > _FAR_BETTER * rms(theirs[:, column] - gain * ours[:, column])
        # A noisy truth in a far smaller unit gains little from the line, as the model explains only part of it.
        if correlation**2 > 1 - _UNEXPLAINED**2 and (
            gain > _WILD_GAIN or (is_far_better and not 1 / _MOST_GAIN < gain < _MOST_GAIN)
        ):
            yield f"The truth of {labels[column]} is about {gain:.3g} times the model's. Check its units."
