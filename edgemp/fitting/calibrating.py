"""Turn a bundle's variance into a predictive one, from rows with true values."""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgemp import reference
from edgemp.bundle import CALIBRATED_METHODS, Bundle, Calibration, MethodFit
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.errors import EdgempError
from edgemp.fitting import limits
from edgemp.fitting.likelihood import fit_scale_and_noise
from edgemp.fitting.order import ready_for
from edgemp.methods import DEFAULT_METHOD, Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float64, as_float32, as_rows, as_variances
from edgemp.support.progress import Progress, no_progress
from edgemp.tables.columns import by_name
from edgemp.trust.coverage import Residuals, fewest_conformal_rows, gaussian_factor
from edgemp.trust.moments import Predictions, RowNumbers, Rows, resolution
from edgemp.trust.outputs import Outputs, VarianceOutput

# The rest of the rows fit the scale and the noise.
_CONFORMAL_PERCENT = 30
_HELD_OUT_PERCENT = 20
_FEWEST_ROWS = 20
_MOST_NEGATIVE_HEAD_SHARE = 0.25
_SUSPICIOUS_RATIO = 2


def calibrate(
    bundle: Bundle,
    inputs: ArrayLike,
    truth: ArrayLike,
    *,
    coverage: float = DEFAULT_COVERAGE,
    noise_variance: ArrayLike | None = None,
    variance_output: VarianceOutput = None,
) -> Bundle:
    """A new bundle whose variance is predictive, and whose status warns of unfamiliar inputs.

    `inputs` (n, d) and `truth` (n, k) should be rows that the model was not trained on. A scale on dropout's
    variance and a noise variance are fitted for each output, unless `noise_variance` (1/tau: one number, or one
    for each output) gives the noise. `variance_output` names, or numbers, the outputs that hold the model's own
    variance for each of the others. The conformal factor is for `coverage`.
    """
    return Calibrator(bundle, inputs, truth, coverage, noise_variance, variance_output).run()


def split_rows(count: int) -> list[RowNumbers]:
    """The rows for the fit, for the conformal factor and for the report. Shuffled, because files are often sorted."""
    held_out = count * _HELD_OUT_PERCENT // 100
    conformal = count * _CONFORMAL_PERCENT // 100
    return np.split(np.random.default_rng(0).permutation(count), [count - conformal - held_out, count - held_out])


@dataclass(frozen=True, eq=False)
class _Shares:
    """One method's mean, and the parts of its variance, for every row and output."""

    mean: Float64
    dropout: Float64
    known: Float64
    """Variance heads and frozen sensor noise, which are never scaled."""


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
        self.inputs = as_rows(by_name(inputs, bundle.input_names, "inputs"), bundle.inputs, "inputs")
        self.outputs = Outputs.with_heads(bundle, variance_output)
        self.truth = self.outputs.select(truth, len(self.inputs))
        self.noise: Float64 | None = None
        if noise_variance is not None:
            self.noise = as_variances(noise_variance, "noise_variance", self.truth.shape[1:]).astype(np.float64)
        self._check_row_count()
        self._check_heads()

    def run(self, progress: Progress = no_progress) -> Bundle:
        fits, reports = {}, {}
        for done, method in enumerate(CALIBRATED_METHODS):
            progress(f"Fitting {method}", done / len(CALIBRATED_METHODS))
            fits[method], reports[method] = self._fit(method)
        low, high = (limit.astype(np.float32) for limit in limits.input_range(self.inputs))
        calibration = Calibration(self.coverage, fits, low, high, self.outputs.variance_heads, reports[DEFAULT_METHOD])
        return replace(self.bundle, calibration=calibration)

    def _fit(self, method: str) -> tuple[MethodFit, dict[str, Any]]:
        """The method's fit, and how it does on rows that took no part in it."""
        shares = self._shares(method)
        fitting, conformal, held_out = split_rows(len(self.inputs))
        predicted = self.outputs.predicted

        # A variance head has no true values, so it keeps its own dropout variance.
        scale = np.ones(self.bundle.outputs)
        noise = resolution(shares.mean) ** 2
        mean, dropout, known = (values[fitting][:, predicted] for values in (shares.mean, shares.dropout, shares.known))
        scale[predicted], noise[predicted] = fit_scale_and_noise(
            self.truth[fitting] - mean, dropout, known, noise[predicted], self.noise
        )
        self._check_given_noise(method, shares)
        if method == DEFAULT_METHOD:
            self._warn_of_misfits(shares)
        variance = scale * shares.dropout + noise + shares.known

        def residuals(rows: RowNumbers, variance: Float64) -> Residuals:
            return Residuals(Predictions(shares.mean[rows], variance[rows]).columns(predicted), self.truth[rows])

        factor = np.full(len(scale), gaussian_factor(self.coverage))
        factor[predicted] = residuals(conformal, variance).conformal_factor(self.coverage)
        before = residuals(held_out, shares.dropout + shares.known).accuracy(self.coverage)
        after = residuals(held_out, variance).accuracy(self.coverage, factor[predicted])
        report = {"rows": len(held_out), "before": list(map(asdict, before)), "after": list(map(asdict, after))}
        fitted = (scale, noise, factor, limits.variance_limit(variance))
        return MethodFit(*(as_float32(values, "The fit") for values in fitted)), report

    def _shares(self, method: str) -> _Shares:
        """Ask the kernels themselves, with dropout's share scaled by 1 and by 0."""
        rows = Rows(self.inputs)
        whole = rows.through(Predictor(self._scaled_by(1), Method(method)))
        known = np.zeros_like(whole.variance)
        if self.outputs.variance_heads or self.bundle.input_variance is not None:
            known = rows.through(Predictor(self._scaled_by(0), Method(method))).variance
        return _Shares(whole.mean, np.maximum(whole.variance - known, 0), known)

    def _scaled_by(self, scale: float) -> Bundle:
        bundle = self.bundle
        zeros, no_range = np.zeros(bundle.outputs, np.float32), np.zeros(bundle.inputs, np.float32)
        fits = dict.fromkeys(CALIBRATED_METHODS, MethodFit(np.full_like(zeros, scale), zeros, zeros, zeros))
        return replace(
            bundle, calibration=Calibration(self.coverage, fits, no_range, no_range, self.outputs.variance_heads)
        )

    def _check_row_count(self) -> None:
        needed = max(math.ceil(100 * fewest_conformal_rows(self.coverage) / _CONFORMAL_PERCENT), _FEWEST_ROWS)
        if len(self.inputs) < needed:
            raise EdgempError(
                f"A coverage of {self.coverage:g} needs at least {needed:,} rows, and there are {len(self.inputs):,}."
                " Give more rows that the model was not trained on."
            )

    def _check_heads(self) -> None:
        if not self.outputs.variance_heads:
            return
        negative = np.mean(reference.plain(self.bundle.network, self.inputs) < 0, axis=0)
        for _, head in self.outputs.variance_heads:
            if negative[head] > _MOST_NEGATIVE_HEAD_SHARE:
                raise EdgempError(
                    f"The variance head, {self.outputs.label(head)}, is negative on {negative[head]:.0%} of the rows."
                    " If it is a log-variance, end the model with exp on it. In output_scaler, give it a mean of 0 and"
                    " its output's scale squared. Then freeze again."
                )

    def _warn_of_misfits(self, shares: _Shares) -> None:
        for truth, output in zip(self.truth.T, self.outputs.predicted, strict=True):
            label, squared_error = self.outputs.label(output), np.mean((truth - shares.mean[:, output]) ** 2)
            if 0 < _SUSPICIOUS_RATIO * truth.std() < math.sqrt(squared_error):
                warnings.warn(
                    f"The RMSE of {label} is {math.sqrt(squared_error):.3g}, where its true values have a std of only"
                    f" {truth.std():.3g}. Check the order and the units of the columns.",
                    stacklevel=5,
                )
            if 0 < _SUSPICIOUS_RATIO * squared_error < (known := shares.known[:, output].mean()):
                warnings.warn(
                    f"A variance head or frozen sensor noise gives {label} {known / squared_error:.1f} times its"
                    " squared error, and neither is scaled. The conformal interval holds, but the variance is too"
                    " large. Freeze the model without them to have the noise fitted.",
                    stacklevel=5,
                )

    def _check_given_noise(self, method: str, shares: _Shares) -> None:
        if self.noise is None:
            return
        floor = resolution(shares.mean) ** 2
        for output, noise in zip(self.outputs.predicted, self.noise, strict=True):
            if noise == 0 and (shares.dropout[:, output] + shares.known[:, output] <= floor[output]).any():
                raise EdgempError(
                    f"With a noise_variance of 0, {method} gives {self.outputs.label(output)} no variance on some rows."
                    " Give a positive noise_variance, or leave it out to have it fitted."
                )


def _checked_coverage(coverage: object) -> float:
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise EdgempError(f"coverage is {coverage!r}, but must lie above 0 and below 1. For 90%, give 0.9.")
    return float(coverage)
