"""The parts of a method's variance, which a calibration weighs, and what they show to be amiss."""

import math
import warnings
from dataclasses import dataclass, replace

import numpy as np

from edgemp import reference
from edgemp.bundle import CALIBRATED_METHODS, Calibration, MethodFit
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.errors import EdgempError
from edgemp.methods import Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float32, Float64
from edgemp.trust.moments import Predictions, Rows, resolution
from edgemp.trust.outputs import Outputs

_MOST_NEGATIVE_HEAD_SHARE = 0.25
_SUSPICIOUS_RATIO = 2


@dataclass(frozen=True, eq=False)
class Shares:
    """One method's mean, and the parts of its variance, for every row and output."""

    mean: Float64
    dropout: Float64
    known: Float64
    """Variance heads and frozen sensor noise, which are never scaled."""

    @classmethod
    def of(cls, outputs: Outputs, method: str, inputs: Float32) -> "Shares":
        """Ask the kernels themselves, with dropout's share scaled by 1 and by 0."""
        bundle = outputs.bundle

        def scaled_by(scale: float) -> Predictions:
            zeros, no_range = np.zeros(bundle.outputs, np.float32), np.zeros(bundle.inputs, np.float32)
            fits = dict.fromkeys(CALIBRATED_METHODS, MethodFit(np.full_like(zeros, scale), zeros, zeros, zeros))
            calibration = Calibration(DEFAULT_COVERAGE, fits, no_range, no_range, outputs.variance_heads)
            return Rows(inputs).through(Predictor(replace(bundle, guard=None, calibration=calibration), Method(method)))

        whole, has_known = scaled_by(1), outputs.variance_heads or bundle.input_variance is not None
        known = scaled_by(0).variance if has_known else np.zeros_like(whole.variance)
        return cls(whole.mean, np.maximum(whole.variance - known, 0), known)


def check_heads(outputs: Outputs, inputs: Float32) -> None:
    if not outputs.variance_heads:
        return
    negative = np.mean(reference.plain(outputs.bundle.network, inputs) < 0, axis=0)
    for _, head in outputs.variance_heads:
        if negative[head] > _MOST_NEGATIVE_HEAD_SHARE:
            raise EdgempError(
                f"The variance head, {outputs.label(head)}, is negative on {negative[head]:.0%} of the rows."
                " If it is a log-variance, end the model with exp on it. In output_scaler, give it a mean of 0 and"
                " its output's scale squared. Then freeze again."
            )


def check_given_noise(outputs: Outputs, method: str, shares: Shares, given: Float64) -> None:
    floor = resolution(shares.mean) ** 2
    for output, noise in zip(outputs.predicted, given, strict=True):
        if noise == 0 and (shares.dropout[:, output] + shares.known[:, output] <= floor[output]).any():
            raise EdgempError(
                f"With a noise_variance of 0, {method} gives {outputs.label(output)} no variance on some rows."
                " Give a positive noise_variance, or leave it out to have it fitted."
            )


def warn_of_misfits(outputs: Outputs, shares: Shares, true_values: Float64) -> None:
    for truth, output in zip(true_values.T, outputs.predicted, strict=True):
        label, squared_error = outputs.label(output), np.mean((truth - shares.mean[:, output]) ** 2)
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
