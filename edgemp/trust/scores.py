"""Score two bundles against the same truth, and decide whether the new one is clearly worse."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.support.arrays import Float64
from edgemp.trust.classes import log_losses
from edgemp.trust.coverage import gaussian_factor
from edgemp.trust.moments import Predictions, RowNumbers, resolution

CLEARLY_WORSE = 1.1
_STANDARD_ERRORS = 3
_STRETCHES = 20
_MOST_SCATTER = 3
_WILD_SQUARE = 100


@dataclass(frozen=True)
class Score:
    """This is one measure of error for both bundles. Lower is better."""

    output: str
    measure: str
    old: float
    new: float
    is_clearly_worse: bool

    @property
    def sentence(self) -> str:
        return f"The {self.measure} of {self.output} rose from {self.old:.3g} to {self.new:.3g}."


def value_scores(labels: Sequence[str], old: Predictions, new: Predictions, truth: Float64) -> Iterator[Score]:
    """Score each output's mean, and its intervals if both bundles give a variance."""
    rounding = resolution(truth)
    squares = (truth - old.mean) ** 2, (truth - new.mean) ** 2
    has_variances = np.isfinite(old.variance).all() and np.isfinite(new.variance).all()
    intervals = (_interval_scores(old, truth), _interval_scores(new, truth)) if has_variances else None
    for column, label in enumerate(labels):
        # A few rows on which both bundles are wild would hide any change in the others, so those are scored alone too.
        lesser = np.minimum(*squares)[:, column]
        is_tame = lesser <= _WILD_SQUARE * np.quantile(lesser, 0.9)
        parts = {"": np.ones_like(is_tame)}
        if lesser[~is_tame].sum() > lesser[is_tame].sum() and is_tame.sum() >= _STRETCHES:
            parts[" (without wild rows)"] = is_tame
        for note, rows in parts.items():
            before, after = (each[rows, column] for each in squares)
            is_worse = _is_clearly_larger(before, after, CLEARLY_WORSE**2, rounding[column] ** 2)
            yield Score(label, f"RMSE{note}", math.sqrt(before.mean()), math.sqrt(after.mean()), is_worse)
            if intervals:
                before, after = (each[rows, column] for each in intervals)
                least_rise = rounding[column] / (1 - DEFAULT_COVERAGE)
                yield _mean_score(label, f"interval score{note}", before, after, least_rise)


def label_scores(old: Float64, new: Float64, labels: RowNumbers) -> list[Score]:
    """Score two tables of probabilities, each of the shape (rows, classes)."""
    losses = {
        "error rate": [(each.argmax(1) != labels).astype(np.float64) for each in (old, new)],
        "log loss": [log_losses(each, labels) for each in (old, new)],
    }
    scores = []
    for measure, (before, after) in losses.items():
        # A good classifier's loss comes from a few rows, and one or two more of those prove nothing.
        by_chance = _STANDARD_ERRORS * _standard_error(after - before)
        scores.append(_mean_score("the classes", measure, before, after, by_chance))
    return scores


def _interval_scores(predicted: Predictions, truth: Float64) -> Float64:
    """Charge each row for its interval's width and for how far the truth lies outside. Honest intervals cost least."""
    half_width = gaussian_factor(DEFAULT_COVERAGE) * predicted.std
    outside = np.maximum(np.abs(truth - predicted.mean) - half_width, 0)
    return np.asarray(2 * half_width + 2 * outside / (1 - DEFAULT_COVERAGE))


def _mean_score(output: str, measure: str, old: Float64, new: Float64, least_rise: float) -> Score:
    is_worse = _is_clearly_larger(old, new, CLEARLY_WORSE, least_rise)
    return Score(output, measure, float(old.mean()), float(new.mean()), is_worse)


def _is_clearly_larger(old: Float64, new: Float64, ratio: float, least_rise: float) -> bool:
    """Return whether the mean of the rows' losses rose by the ratio, by `least_rise`, and by more than chance.

    Neighbouring rows have like errors, so chance is measured over stretches of the log. It is limited to a few times
    what the old losses show, or a model that fails badly in one stretch would be excused by its own scatter.
    """
    old_means, new_means = (
        np.array([stretch.mean() for stretch in np.array_split(losses, _STRETCHES)]) for losses in (old, new)
    )
    scatter = min(_standard_error(new_means - old_means), _MOST_SCATTER * _standard_error(old_means))
    return bool(new.mean() - old.mean() > max((ratio - 1) * old.mean(), least_rise, _STANDARD_ERRORS * scatter))


def _standard_error(values: Float64) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))
