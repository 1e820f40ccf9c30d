"""`calibrate`: turn a bundle's variance into a predictive one, from rows with true values."""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgemp.bundle import CALIBRATED_METHODS, Bundle, Calibration, MethodFit
from edgemp.bundle.calibration import DEFAULT_COVERAGE, STARTUP_ROWS
from edgemp.errors import EdgempError
from edgemp.fitting import blocks, limits, z_scores
from edgemp.fitting.likelihood import fit_variance, robust_nll
from edgemp.fitting.misfits import check_errors, relative_squares
from edgemp.fitting.startup import Startup, is_young
from edgemp.fitting.steps import Fitted, run_and_warn
from edgemp.fitting.temperature import fit_temperature
from edgemp.fitting.variance_parts import VarianceParts
from edgemp.methods import DEFAULT_METHOD
from edgemp.reference.calibration import startup_variance
from edgemp.support.arrays import Float64, as_float32, as_variances
from edgemp.support.progress import Progress
from edgemp.trust.accuracy import worse_than_a_constant
from edgemp.trust.coverage import Residuals, fewest_conformal_rows, gaussian_factor
from edgemp.trust.familiarity import hidden_distances
from edgemp.trust.glitches import Mask
from edgemp.trust.moments import Predictions, resolution
from edgemp.trust.outputs import Outputs, VarianceOutput
from edgemp.trust.screening import RowNumbers, ScreenedLog, screen_for

_CONFORMAL_PERCENT = 30
_FEWEST_ROWS = 20
_MOST_STRETCHES, _STRETCH = 40, 1_000
_MOST_NEGATIVE_HEAD_SHARE = 0.25
# Familiar rows cannot show what the distance is worth far from them, so it stays unless it clearly costs more there.
_MOST_DISTANCE_LOSS = 0.05
_MOST_KNOWN_VARIANCE = 1.5  # A head or frozen noise that gives this many times the squared error is too large.


def calibrate(
    bundle: Bundle,
    inputs: Any,
    truth: Any,
    *,
    coverage: float = DEFAULT_COVERAGE,
    noise_variance: ArrayLike | None = None,
    variance_output: VarianceOutput = None,
    keep_all: bool = False,
) -> Bundle:
    """Return a new bundle with a predictive variance, a monitor, and a status that warns of inputs out of range.

    `inputs` (n, d) and `truth` (n, k) are arrays or logs that the model was not trained on. A scale on dropout's
    variance and a noise variance are fitted for each output, unless `noise_variance` (1/tau: one number, or one
    for each output) gives the noise. `variance_output` names, or numbers, the outputs that hold the model's own
    variance for each of the others. The conformal factor is for `coverage`. After `guard`, the variance also
    grows with the distance from the rows that it saw. Glitches, falls and most idle rows are set aside, unless
    `keep_all` is true.

    If the model ends in a softmax and `truth` holds class labels, one temperature is fitted instead.
    """
    step = CalibrateStep(coverage, noise_variance, variance_output)
    calibrated = run_and_warn(step, bundle, screen_for(bundle, inputs, truth, keep_all, variance_output))
    assert calibrated.calibration is not None
    for fault in calibrated.calibration.faults:
        warnings.warn(f"{fault} deploy will not ship this calibration.", stacklevel=2)
    return calibrated


@dataclass(frozen=True)
class CalibrateStep:
    name = "calibrate"
    reads_truth = True

    coverage: float = DEFAULT_COVERAGE
    noise_variance: ArrayLike | None = None
    variance_output: VarianceOutput = None

    def check(self, log: ScreenedLog) -> None:
        """Refuse what can be refused before any fit, so that `deploy` need not find it after the other steps."""
        if log.truth is None:
            raise EdgempError("calibrate needs a truth, with a row for each row of the inputs.")
        if not isinstance(self.coverage, Real) or not 0 < float(self.coverage) < 1:
            raise EdgempError(f"coverage is {self.coverage!r}, but must lie above 0 and below 1. For 90%, give 0.9.")
        needed = max(math.ceil(100 * fewest_conformal_rows(self.coverage) / _CONFORMAL_PERCENT), _FEWEST_ROWS)
        if (count := log.kept.sum()) < needed:
            raise EdgempError(
                f"A coverage of {self.coverage:g} needs at least {needed:,} rows, and there are {count:,}."
                " Give more rows that the model was not trained on."
            )

    def fit(self, bundle: Bundle, log: ScreenedLog, progress: Progress) -> Fitted:
        self.check(log)
        assert log.truth is not None
        outputs = Outputs.with_heads(bundle, self.variance_output)
        if outputs.takes_labels(log.truth):
            if self.noise_variance is not None:
                raise EdgempError("The truth holds class labels, which have no noise_variance. Leave it out.")
            progress("Fitting the temperature", 0)
            temperature, held_out = fit_temperature(bundle, log)
            fields: dict[str, Any] = {"fits": {}, "temperature": temperature, "held_out": held_out}
        else:
            fitter = _VarianceFitter(self, outputs, log)
            fields, log = fitter.fit(progress), fitter.log
        input_range = bundle.input_range or limits.range_of(log)
        calibration = Calibration(coverage=float(self.coverage), **fields)
        return Fitted(replace(bundle, calibration=calibration, input_range=input_range), log)


class _VarianceFitter:
    """It fits each method in turn to the same rows, which are split three ways."""

    def __init__(self, step: CalibrateStep, outputs: Outputs, log: ScreenedLog) -> None:
        assert log.truth is not None
        self._coverage, self._outputs, self._predicted = float(step.coverage), outputs, np.array(outputs.predicted)
        self._noise: Float64 | None = None
        if step.noise_variance is not None:
            self._noise = as_variances(step.noise_variance, "noise_variance", log.truth.shape[1:]).astype(np.float64)

        bundle, rows = outputs.bundle, _stretches(np.flatnonzero(log.kept))
        self._methods = [method for method in CALIBRATED_METHODS if not bundle.refusal(method)]
        self._default = DEFAULT_METHOD if DEFAULT_METHOD in self._methods else self._methods[0]
        parts, truth = VarianceParts.read(outputs, self._default, log, rows), log.truth[rows].astype(np.float64)
        _check_heads(outputs, parts.mean)
        errors = truth - parts.mean[:, self._predicted]
        # A fresh state's first errors are large, but they are no incident, and they get a term of their own.
        young = is_young(log, rows) & bundle.network.has_state
        self.log = _without_incidents(log, rows[~young], errors[~young])
        left = np.flatnonzero(self.log.kept[rows])
        self._rows, self._default_parts, self._truth = rows[left], parts[left], truth[left]
        check_errors(outputs.labels, errors[left], self.log, self._rows)
        _warn_of_absent_noise(outputs, self._default_parts, errors[left])

        self._fitting, self._conformal, self._held_out = split_rows(self.log, self._rows)
        self._young = np.flatnonzero(young[left])
        self._fitting = np.setdiff1d(self._fitting, self._young)
        self._startup = Startup(outputs, self._default, log, self._rows) if bundle.network.has_state else None
        self._distance = hidden_distances(bundle, log, self._rows) if bundle.guard else None

    def fit(self, progress: Progress) -> dict[str, Any]:
        """Return the fields of a `Calibration`."""
        fits, records, scores = {}, {}, {}
        for done, method in enumerate(self._methods):
            progress(f"Fitting {method}", done / len(self._methods))
            fits[method], records[method], scores[method] = self._fit_method(method)
        held_out = {"rows": len(self._held_out), **records[self._default]}
        held_out["methods"] = {method: record["after"] for method, record in records.items()}

        mean = self._default_parts.mean[:, self._predicted]
        held_out["faults"] = [each.message for each in worse_than_a_constant(self._outputs.labels, mean, self._truth)]

        # The methods' z-scores differ too little to need matrices of their own.
        z, runs = scores[self._default], self.log.source.run_of_row[self._rows]
        matrices = np.tile(np.eye(self._outputs.bundle.outputs, dtype=np.float32), (2, 1, 1))
        of_predicted = np.ix_(self._predicted, self._predicted)
        matrices[0][of_predicted] = z_scores.correlation(z)
        if (long_run := z_scores.long_run_covariance(z, self._rows, runs)) is not None:
            matrices[1][of_predicted] = long_run
        return {
            "fits": fits,
            "variance_heads": self._outputs.variance_heads,
            "held_out": held_out,
            "correlation": matrices[0],
            "long_run_covariance": None if long_run is None else matrices[1],
        }

    def _fit_method(self, method: str) -> tuple[MethodFit, dict[str, Any], Float64]:
        """Return the method's fit, how it does on the held-out rows, and every row's z-scores."""
        outputs, predicted = self._outputs, self._predicted
        is_default = method == self._default
        parts = self._default_parts if is_default else VarianceParts.read(outputs, method, self.log, self._rows)
        if self._noise is not None:
            _check_given_noise(outputs, method, parts, self._noise)
        errors = self._truth - parts.mean[:, predicted]
        # The other terms can only add, so a head that is far too large is scaled together with dropout's part.
        is_large = self._has_large_head(parts, errors)
        scaled = replace(parts, dropout=parts.dropout + is_large * parts.heads, heads=~is_large * parts.heads)
        (scale, noise, growth), variance = self._best_terms(scaled, errors)
        variance_limit, startup = limits.variance_limit(variance), self._startup_table(variance, growth)
        variance = variance + startup_variance(startup, self.log.ages(self._rows))

        z = errors / np.sqrt(variance[:, predicted])
        factor = np.full(outputs.bundle.outputs, gaussian_factor(self._coverage))
        factor[predicted] = z_scores.conformal_factors(z[self._conformal], self._coverage)
        record = {
            "before": self._accuracy(parts.mean, parts.dropout + parts.sensors + parts.heads, None),
            "after": self._accuracy(parts.mean, variance, factor[predicted]),
        }
        run_starts = np.flatnonzero(np.diff(self.log.source.run_of_row[self._rows])) + 1
        fit = MethodFit(
            variance_scale=as_float32(scale, "The fit"),
            noise_variance=as_float32(noise, "The fit"),
            conformal_factor=as_float32(factor, "The fit"),
            variance_limit=as_float32(variance_limit, "The fit"),
            distance_scale=None if self._distance is None else as_float32(growth, "The fit"),
            monitor_limit=limits.monitor_limit(np.split(z, run_starts)),
            head_scale=as_float32(np.where(is_large, scale, 1), "The fit") if outputs.variance_heads else None,
            startup_variance=None if startup is None else as_float32(startup, "The fit"),
        )
        return fit, record, z

    def _startup_table(self, variance: Float64, growth: Float64) -> Float64 | None:
        if self._startup is None:
            return None
        if (guard := self._outputs.bundle.guard) and self._distance is not None:
            # A restarted state has no distance until it has settled.
            variance = variance - np.outer(self._distance * (self._startup.ages < guard.settling), growth)
        table = np.zeros((STARTUP_ROWS, variance.shape[1]))
        table[:, self._predicted] = self._startup.table(variance[:, self._predicted])
        return table

    def _has_large_head(self, parts: VarianceParts, errors: Float64) -> Mask:
        squared_error = np.full(parts.mean.shape[1], np.inf)
        squared_error[self._predicted] = np.mean(errors[self._fitting] ** 2, axis=0)
        return np.asarray(parts.heads[self._fitting].mean(0) > _MOST_KNOWN_VARIANCE * squared_error)

    def _best_terms(self, parts: VarianceParts, errors: Float64) -> tuple[Float64, Float64]:
        """Return rows of each output's scale, noise and growth, and the variances that they give."""
        known, predicted = parts.sensors + parts.heads, self._predicted
        floor, fitting = resolution(parts.mean) ** 2, np.ix_(self._fitting, predicted)

        def fitted(distance: Float64 | None) -> tuple[Float64, Float64]:
            # A variance head has no true values, so it keeps its own variance.
            terms = np.array([np.ones_like(floor), floor, np.zeros_like(floor)])
            seen = None if distance is None else distance[self._fitting]
            terms[:, predicted] = fit_variance(
                errors[self._fitting], parts.dropout[fitting], known[fitting], floor[predicted], self._noise, seen
            )
            growth = 0 if distance is None else np.outer(distance, terms[2])
            return terms, terms[0] * parts.dropout + terms[1] + known + growth

        if self._distance is None:
            return fitted(None)
        # The distance is kept for all outputs or none: far from the data, even those go wrong that show no trend.
        rows = np.setdiff1d(self._conformal, self._young)
        tried = np.ix_(rows, predicted)
        rivals = fitted(None), fitted(self._distance)
        without, with_it = (robust_nll(errors[rows], variance[tried]) for _, variance in rivals)
        return rivals[0] if with_it > without + _MOST_DISTANCE_LOSS else rivals[1]

    def _accuracy(self, mean: Float64, variance: Float64, factor: Float64 | None) -> list[dict[str, float]]:
        rows = self._held_out
        residuals = Residuals(
            Predictions(mean[rows], variance[rows]).columns(self._outputs.predicted), self._truth[rows]
        )
        return [asdict(figures) for figures in residuals.accuracy(self._coverage, factor)]


def split_rows(log: ScreenedLog, rows: RowNumbers) -> tuple[RowNumbers, RowNumbers, RowNumbers]:
    """Return positions in `rows` for the likelihood, for the conformal factor and for the report, each in order.

    The first two are mixed at random, so that both see every condition of a sorted log.
    """
    is_held_out = log.held_out[rows]
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(~is_held_out))
    conformal, fitting = np.split(shuffled, [min(len(rows) * _CONFORMAL_PERCENT // 100, len(shuffled) // 2)])
    return np.sort(fitting), np.sort(conformal), np.flatnonzero(is_held_out)


def _stretches(rows: RowNumbers) -> RowNumbers:
    """Keep all the rows or, of a long log, enough unbroken stretches."""
    if len(rows) <= _MOST_STRETCHES * _STRETCH:
        return rows
    return np.concatenate([part[:_STRETCH] for part in np.array_split(rows, _MOST_STRETCHES)])


def _without_incidents(log: ScreenedLog, rows: RowNumbers, errors: Float64) -> ScreenedLog:
    squares = relative_squares(errors).mean(1)
    scores = np.array([squares[block].mean() for block in blocks.blocks(len(rows))])
    incidents = blocks.incident_rows(log, rows, blocks.stands_out(scores), blocks.is_raised(scores))
    return log.with_set_aside(incidents, "incident", "the errors are far larger than elsewhere, as in a fall")


def _check_heads(outputs: Outputs, mean: Float64) -> None:
    negative = np.mean(mean < 0, axis=0)
    for _, head in outputs.variance_heads:
        if negative[head] > _MOST_NEGATIVE_HEAD_SHARE:
            raise EdgempError(
                f"The variance head, {outputs.label(head)}, is negative on {negative[head]:.0%} of the rows."
                " If it is a log-variance, end the model with exp on it. In output_scaler, give it a mean of 0 and"
                " its output's scale squared. Then freeze again."
            )


def _check_given_noise(outputs: Outputs, method: str, parts: VarianceParts, given: Float64) -> None:
    has_none = (parts.dropout + parts.sensors + parts.heads).min(0) <= resolution(parts.mean) ** 2
    for output, noise in zip(outputs.predicted, given, strict=True):
        if noise == 0 and has_none[output]:
            raise EdgempError(
                f"With a noise_variance of 0, {method} gives {outputs.label(output)} no variance on some rows."
                " Give a positive noise_variance, or leave it out to have it fitted."
            )


def _warn_of_absent_noise(outputs: Outputs, parts: VarianceParts, errors: Float64) -> None:
    """The user declared this noise for the robot, so it stays, even if the log is a clean one from a simulator."""
    sensors, squared_errors = parts.sensors[:, outputs.predicted].mean(0), np.mean(errors**2, axis=0)
    for label, added, squared_error in zip(outputs.labels, sensors, squared_errors, strict=True):
        if 0 < _MOST_KNOWN_VARIANCE * squared_error < added:
            warnings.warn(
                f"The frozen sensor noise alone gives {label} {added / squared_error:.1f} times its squared error"
                " in this log. It is kept as declared. If the sensors are better than that, freeze with less.",
                stacklevel=7,
            )
