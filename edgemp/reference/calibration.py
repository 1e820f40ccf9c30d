"""The covariance of a calibrated bundle."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.bundle import Bundle, MethodFit
from edgemp.reference.input_noise import InputNoise
from edgemp.reference.sweeps import Moments
from edgemp.support.arrays import Float64, Table


def startup_variance(table: Table | None, ages: NDArray[np.integer[Any]]) -> Float64:
    """Return what each output gains at these counts of steps since the state was fresh."""
    if table is None:
        return np.zeros((len(ages), 1))
    rows = np.sqrt(ages).astype(int)
    return np.asarray(np.vstack([table, np.zeros(table.shape[1])])[np.minimum(rows, len(table))])


def calibrated(
    bundle: Bundle, fit: MethodFit, noisy: Moments, quiet: Float64, noise: InputNoise, distance: Float64 | None
) -> tuple[Float64, Float64]:
    """Return each row's predictive covariance, and the variances that are checked against the fit's limits.

    `noisy` has the moments under the inputs' `noise`, and `quiet` is the covariance without that noise.
    """
    calibration = bundle.calibration
    assert calibration is not None
    linear = noise.through(noisy.jacobian)
    sensors = linear + np.maximum(noisy.covariance - quiet - linear, 0) * np.eye(bundle.outputs)
    frozen = 0 if bundle.input_variance is None else bundle.input_variance
    came_with_call = bool((noise.variances.astype(np.float32) != frozen).any())

    scales = np.sqrt(fit.variance_scale, dtype=np.float64)
    covariance = quiet * np.outer(scales, scales) + np.diag(fit.noise_variance)
    if distance is not None and fit.distance_scale is not None:
        covariance += distance[:, None, None] * np.diag(fit.distance_scale)
    for output, head in calibration.variance_heads:
        covariance[:, output, output] += fit.head_scales[output] * np.maximum(noisy.mean[:, head], 0)
    if not came_with_call:
        covariance += sensors

    variances = np.diagonal(covariance, axis1=1, axis2=2)
    if calibration.correlation is not None:
        stds = np.sqrt(variances)
        covariance = stds[:, :, None] * calibration.correlation * stds[:, None]
    return covariance + sensors if came_with_call else covariance, variances
