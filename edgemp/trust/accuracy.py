"""Hold a bundle's predictions to true values or class labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

from edgemp.support.arrays import Float64
from edgemp.trust.classes import ClassScores
from edgemp.trust.findings import Finding, listed
from edgemp.trust.moments import RowNumbers, resolution, tamed

WORSE_THAN_A_CONSTANT, POOR_COVERAGE, OVERCONFIDENT = "worse_than_a_constant", "poor_coverage", "overconfident"
TRUTH_IS_LATE = "truth_is_late"

_FEWEST_ROWS = 16
_STANDARD_ERRORS = 3
_CLEARLY_WORSE, _HARDLY_BETTER = 1.05, 0.98  # These are ratios of an output's RMSE to a constant's.
_LEAST_SLACK, _MOST_SLACK = 0.05, 0.1
_STRETCHES = 10
_MOST_STDS_AT_REST = 3.5
_CALIBRATION_CHANCE = 1.3  # The intervals' width was itself fitted to a sample, half as large again as the judged one.
_USUAL_SHIFT, _LONGEST_SHIFT = 10, 200
_AMPLE_ROWS, _SHIFTED_ROWS = 500, 4_000
_OUT_OF_STEP = 3  # A slow truth that holds its last value fits at most twice as well once it is shifted.
_CHECK_THE_COLUMNS = (
    "Check the order and the units of the columns, that each row of the truth belongs to its row of the inputs,"
    " and that the trained weights were loaded."
)


def worse_than_a_constant(labels: Sequence[str], mean: Float64, truth: Float64) -> Iterator[Finding]:
    """Calibration widens the intervals around any mean, however wrong, so coverage cannot show this.

    One output that nothing could predict is no fault. It is one if it is clearly worse, or if no output is better.
    """
    if len(truth) < _FEWEST_ROWS:
        return
    ours, constants = tamed((truth - mean) ** 2), tamed((truth - tamed(truth).mean(0)) ** 2)
    rmse, spread = np.sqrt(ours.mean(0)), np.sqrt(constants.mean(0))
    varies = spread > resolution(truth)
    if not varies.any():
        evidence = f"The truth is the same in all {len(truth):,} rows, so no model could do better than a constant."
        yield Finding(WORSE_THAN_A_CONSTANT, evidence, "Check that it was logged, and that these are its columns.")
    excess = ours - constants
    beyond_chance = excess.mean(0) > _STANDARD_ERRORS * excess.std(0) / math.sqrt(len(truth))
    failing = varies & beyond_chance & (rmse > _CLEARLY_WORSE * spread)
    if not (rmse < _HARDLY_BETTER * spread)[varies].any():
        failing = varies
    cases = {
        labels[column]: f"has an RMSE of {rmse[column]:.3g}, where a constant has {spread[column]:.3g}"
        for column in np.flatnonzero(failing).tolist()
    }
    if cases:
        evidence = f"On {len(truth):,} rows, the model does no better than a constant: {listed(cases)}."
        yield Finding(WORSE_THAN_A_CONSTANT, evidence, _CHECK_THE_COLUMNS)


def out_of_step(mean: Float64, truth: Float64, rows: RowNumbers, runs: RowNumbers) -> Iterator[Finding]:
    """Find a shift of the truth that fits far better. `rows` and `runs` say where in the log each entry is.

    No model knows the future, so a late truth is a fault of the log. An early one may be the model's own delay.
    """
    times = (rows + _LONGEST_SHIFT * runs)[:_SHIFTED_ROWS]  # No shift may reach into another run.
    floor = resolution(truth)
    varies = tamed(truth).std(0) > floor

    @cache
    def gains(shift: int) -> Float64:
        _, own, shifted = np.intersect1d(times + shift, times, return_indices=True)
        if len(own) < _FEWEST_ROWS or not varies.any():
            return np.zeros(1)
        before, after = (np.sqrt(tamed((truth[each] - mean[own]) ** 2).mean(0)) for each in (own, shifted))
        return np.asarray(np.where(varies, before / np.maximum(after, floor), np.nan))

    def gain(shift: int) -> float:
        """One sensor may be late by itself, but it takes many rows to show that."""
        return float((np.nanmax if shift > 0 and len(times) >= _AMPLE_ROWS else np.nanmedian)(gains(shift)))

    # Longer shifts are tried only while they help, since periodic motion fits again a period later.
    best = max(range(-_USUAL_SHIFT, _USUAL_SHIFT + 1), key=gain)
    while _USUAL_SHIFT <= best < _LONGEST_SHIFT and gain(best + 1) > gain(best):
        best += 1
    if best == 0 or gain(best) < _OUT_OF_STEP:
        return
    count = f"{abs(best)} row{'s' * (abs(best) > 1)}"
    which = f" of output {np.nanargmax(gains(best))}" * bool(np.nanmin(gains(best)) < _OUT_OF_STEP)
    evidence = f"The errors{which} are {gain(best):,.0f} times smaller against the truth of {count} "
    if best > 0:
        remedy = f"Move the truth up by {count}. If the delay is meant, give --keep-all, or keep_all=True in Python."
        yield Finding(TRUTH_IS_LATE, f"{evidence}later, so the truth was logged late.", remedy)
    else:
        remedy = f"If the model has no such delay, the truth is early: move it down by {count}."
        yield Finding("model_lags_truth", f"{evidence}earlier. The intervals include that lag.", remedy)


def no_better_than_the_commonest_class(probabilities: Float64, labels: RowNumbers) -> Iterator[Finding]:
    """Only the rows on which one of the two is right and the other is wrong can tell them apart."""
    ours, constants = probabilities.argmax(1) == labels, labels == np.bincount(labels).argmax()
    if len(labels) < _FEWEST_ROWS or (constants.all() and ours.mean() > 0.5):
        return
    wins, losses = np.sum(ours & ~constants), np.sum(constants & ~ours)
    if wins - losses <= _STANDARD_ERRORS * math.sqrt(wins + losses):
        evidence = (
            f"On {len(labels):,} rows, the model does no better than the commonest class, beyond chance:"
            f" it is right on {ours.mean():.1%} of them, and that class on {constants.mean():.1%}."
        )
        remedy = f"Check that the labels count the outputs from 0. {_CHECK_THE_COLUMNS}"
        yield Finding(WORSE_THAN_A_CONSTANT, evidence, remedy)


def miscoverage(is_covered: Mapping[str, Float64], coverage: float, *, calibrated: bool) -> Iterator[Finding]:
    """`is_covered` holds, for each output, a 1 or a 0 for each row in the log's order."""
    too_few, too_many = {}, {}
    for label, hits in is_covered.items():
        slack = _slack(hits, coverage, len(is_covered), calibrated=calibrated)
        if hits.mean() < coverage - slack:
            too_few[label] = f"has a coverage of {hits.mean():.1%}"
        elif hits.mean() > coverage + slack:
            too_many[label] = f"has a coverage of {hits.mean():.1%}"
    remedy = "Calibrate the bundle."
    if calibrated:
        remedy = "These rows' errors are unlike those that it was calibrated on. Calibrate on more runs, of every kind."
    intervals = f"The {100 * coverage:g}% intervals"
    if too_few:
        yield Finding(POOR_COVERAGE, f"{intervals} do not cover the data: {listed(too_few)}.", remedy)
    if too_many:
        yield Finding("intervals_too_wide", f"{intervals} are too wide: {listed(too_many)}.", remedy)


def unflagged_incidents(missed: Mapping[str, float]) -> Iterator[Finding]:
    """`missed` holds, for each output, the share of the log that was set aside, is not covered, and has a status of 0.

    A fall may be set aside, because the status flags it. Large errors on familiar inputs would go unnoticed in use.
    """
    cases = {label: f"in {share:.1%} of the log" for label, share in missed.items() if share > _LEAST_SLACK}
    if cases:
        yield Finding(
            POOR_COVERAGE,
            f"On rows that were set aside for their errors, the intervals miss and the status is 0: {listed(cases)}.",
            "If those rows were disturbed, cut them from the log. If not, train the model on such rows,"
            " or give --keep-all to widen the intervals.",
        )


def misses_at_rest(z_scores: Mapping[str, Float64], factors: Sequence[float]) -> Iterator[Finding]:
    """`z_scores` are for the idle rows that were set aside. The other figures say little about a rest.

    A rest is one state, and sound intervals miss one state in ten by a little. So only a wide miss is a fault.
    """
    cases = {
        label: f"is off by {np.median(z):.1f} stds"
        for (label, z), factor in zip(z_scores.items(), factors, strict=True)
        if len(z) >= _FEWEST_ROWS and np.median(z) > max(_MOST_STDS_AT_REST, factor)
    }
    if cases:
        yield Finding(
            POOR_COVERAGE,
            f"On most of the idle rows that were set aside, the intervals miss and the status is 0: {listed(cases)}.",
            "If the model is not used at rest, cut those rows from the log. If it is, train it on such rows,"
            " or give --keep-all to widen the intervals.",
        )


def overconfidence(scores: ClassScores, is_right: Float64, *, calibrated: bool) -> Iterator[Finding]:
    slack = _slack(is_right, scores.confidence, 1, calibrated=calibrated)
    if scores.accuracy < scores.confidence - max(slack, _LEAST_SLACK):
        evidence = f"The classifier is {scores.confidence:.1%} sure on average, but {scores.accuracy:.1%} right."
        remedy = "Calibrate on more runs, of every kind." if calibrated else "Calibrate the bundle with these labels."
        yield Finding(OVERCONFIDENT, evidence, remedy)


def _slack(hits: Float64, rate: float, outputs: int, *, calibrated: bool) -> float:
    """Return how far the fraction of hits may lie from `rate` before it is clearly off.

    Errors persist in a log, so its stretches differ by more than independent rows would. That earns a bounded slack.
    One of many outputs will be unlucky, so they share the chance of a false alarm.
    """
    standard_errors = -NormalDist().inv_cdf(NormalDist().cdf(-_STANDARD_ERRORS) / outputs)
    standard_error = math.sqrt(max(rate * (1 - rate), 0) / len(hits)) * (_CALIBRATION_CHANCE if calibrated else 1)
    by_chance = standard_errors * standard_error
    stretches = [each.mean() for each in np.array_split(hits, min(_STRETCHES, len(hits)))]
    by_stretch = standard_errors * float(np.std(stretches)) / math.sqrt(len(stretches))
    return max(by_chance, min(by_stretch, _MOST_SLACK), min(_LEAST_SLACK, 1 - rate))
