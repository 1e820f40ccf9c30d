"""Turn a bundle's variance into a predictive one, from rows with true values."""

import math
from dataclasses import asdict, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgemp.bundle import CALIBRATED_METHODS, Bundle, Calibration, MethodFit
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.errors import EdgempError
from edgemp.fitting import limits
from edgemp.fitting.likelihood import fit_variance
from edgemp.fitting.order import ready_for
from edgemp.fitting.shares import Shares, check_given_noise, check_heads, warn_of_misfits
from edgemp.methods import DEFAULT_METHOD
from edgemp.support.arrays import Float64, as_float32, as_variances
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.coverage import Residuals, fewest_conformal_rows, gaussian_factor
from edgemp.trust.familiarity import distances, hidden_vectors
from edgemp.trust.moments import Predictions, RowNumbers, input_rows, resolution
from edgemp.trust.outputs import Outputs, VarianceOutput

# The rest of the rows fit the scale and the noise.
_CONFORMAL_PERCENT = 30
_HELD_OUT_PERCENT = 20
_FEWEST_ROWS = 20
_MOST_STRETCHES, _STRETCH = 40, 1_000


def calibrate(
    bundle: Bundle,
    inputs: ArrayLike,
    truth: ArrayLike,
    *,
    coverage: float = DEFAULT_COVERAGE,
    noise_variance: ArrayLike | None = None,
    variance_output: VarianceOutput = None,
) -> Bundle:
    """A new bundle whose variance is predictive, whose status warns of inputs out of range, and that has a monitor.

    `inputs` (n, d) and `truth` (n, k) should be rows that the model was not trained on. A scale on dropout's
    variance and a noise variance are fitted for each output, unless `noise_variance` (1/tau: one number, or one
    for each output) gives the noise. `variance_output` names, or numbers, the outputs that hold the model's own
    variance for each of the others. The conformal factor is for `coverage`. After `guard`, the variance also
    grows with the distance from the rows that it saw.
    """
    return Calibrator(bundle, inputs, truth, coverage, noise_variance, variance_output).run()


def split_rows(count: int) -> list[RowNumbers]:
    """The rows for the fit, for the conformal factor and for the report. Shuffled, because files are often sorted."""
    held_out = count * _HELD_OUT_PERCENT // 100
    conformal = count * _CONFORMAL_PERCENT // 100
    return np.split(np.random.default_rng(0).permutation(count), [count - conformal - held_out, count - held_out])


def _stretches(count: int) -> RowNumbers:
    """All the rows or, from a long log, enough unbroken stretches."""
    parts = np.array_split(np.arange(count), _MOST_STRETCHES)
    return np.concatenate([part[:_STRETCH] for part in parts])


class Calibrator:
    """A calibration's checked arguments. The command line runs it with a progress bar."""

    def __init__(
        self,
        bundle: Bundle,
        inputs: ArrayLike,
        truth: ArrayLike,
        coverage: float,
        noise_variance: ArrayLike | None,
        variance_output: VarianceOutput,
    ) -> None:
        self.bundle = ready_for("calibrate", bundle)
        self.coverage = _checked_coverage(coverage)
        self.inputs = input_rows(bundle, inputs)
        self.outputs = Outputs.with_heads(bundle, variance_output)
        self.truth = self.outputs.select(truth, len(self.inputs))
        self.noise: Float64 | None = None
        if noise_variance is not None:
            self.noise = as_variances(noise_variance, "noise_variance", self.truth.shape[1:]).astype(np.float64)
        self._check_row_count()
        self.distance: Float64 | None = None
        if bundle.guard:
            kept = _stretches(len(self.inputs))
            self.inputs, self.truth = self.inputs[kept], self.truth[kept]
            self.distance = distances(bundle.guard.hidden, self.inputs, hidden_vectors(bundle))
        check_heads(self.outputs, self.inputs)

    def run(self, progress: Progress = no_progress) -> Bundle:
        fits, reports = {}, {}
        for done, method in enumerate(CALIBRATED_METHODS):
            progress(f"Fitting {method}", done / len(CALIBRATED_METHODS))
            fits[method], reports[method] = self._fit(method)
        low, high = self.bundle.input_range or limits.input_range(self.inputs)
        calibration = Calibration(self.coverage, fits, low, high, self.outputs.variance_heads, reports[DEFAULT_METHOD])
        return replace(self.bundle, calibration=calibration)

    def _fit(self, method: str) -> tuple[MethodFit, dict[str, Any]]:
        """The method's fit, and how it does on rows that took no part in it."""
        shares, predicted = Shares.of(self.outputs, method, self.inputs), self.outputs.predicted
        fitting, conformal, held_out = split_rows(len(self.inputs))
        if self.noise is not None:
            check_given_noise(self.outputs, method, shares, self.noise)
        if method == DEFAULT_METHOD:
            warn_of_misfits(self.outputs, shares, self.truth)

        def variance_of(terms: Float64) -> Float64:
            growth = 0 if self.distance is None else np.outer(self.distance, terms[2])
            return np.asarray(terms[0] * shares.dropout + terms[1] + shares.known + growth)

        def residuals(rows: RowNumbers, variance: Float64) -> Residuals:
            return Residuals(Predictions(shares.mean[rows], variance[rows]).columns(predicted), self.truth[rows])

        terms = self._terms(shares, fitting, None)
        if self.distance is not None:
            rival = self._terms(shares, fitting, self.distance[fitting])
            # For all outputs together: far from the data even those go wrong that show no trend near it.
            terms = min(terms, rival, key=lambda each: residuals(held_out, variance_of(each)).nll.sum())
        variance = variance_of(terms)

        factor = np.full(self.bundle.outputs, gaussian_factor(self.coverage))
        factor[predicted] = residuals(conformal, variance).conformal_factor(self.coverage)
        before = residuals(held_out, shares.dropout + shares.known).accuracy(self.coverage)
        after = residuals(held_out, variance).accuracy(self.coverage, factor[predicted])
        report = {"rows": len(held_out), "before": list(map(asdict, before)), "after": list(map(asdict, after))}
        scale, noise, growth, limit, factors = as_float32([*terms, limits.variance_limit(variance), factor], "The fit")
        highest = limits.monitor_limit(self.truth - shares.mean[:, predicted], variance[:, predicted])
        return MethodFit(scale, noise, factors, limit, None if self.distance is None else growth, highest), report

    def _terms(self, shares: Shares, rows: RowNumbers, distance: Float64 | None) -> Float64:
        """Rows of each output's scale, noise and growth. A variance head has no true values, so it keeps its own."""
        floor, predicted = resolution(shares.mean) ** 2, self.outputs.predicted
        terms = np.array([np.ones_like(floor), floor, np.zeros_like(floor)])
        mean, dropout, known = (values[rows][:, predicted] for values in (shares.mean, shares.dropout, shares.known))
        errors = self.truth[rows] - mean
        terms[:, predicted] = fit_variance(errors, dropout, known, floor[predicted], self.noise, distance)
        return terms

    def _check_row_count(self) -> None:
        needed = max(math.ceil(100 * fewest_conformal_rows(self.coverage) / _CONFORMAL_PERCENT), _FEWEST_ROWS)
        if len(self.inputs) < needed:
            raise EdgempError(
                f"A coverage of {self.coverage:g} needs at least {needed:,} rows, and there are {len(self.inputs):,}."
                " Give more rows that the model was not trained on."
            )


def _checked_coverage(coverage: object) -> float:
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise EdgempError(f"coverage is {coverage!r}, but must lie above 0 and below 1. For 90%, give 0.9.")
    return float(coverage)
