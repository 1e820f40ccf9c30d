"""Check the sensor noise that comes with a call."""

from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32, as_float32

_ROUNDING = 1e-4  # allowed in a correlation matrix, which a filter's updates leave slightly off


def checked_noise(x: Float32, variance: Any, covariance: Any) -> tuple[Float32 | None, Float32 | None]:
    """Variances for each row of `x`, or one covariance matrix, or neither."""
    if variance is not None and covariance is not None:
        raise EdgempError("Give input_variance or input_covariance, not both.")
    if variance is not None:
        return _variances(variance, *x.shape), None
    return None, None if covariance is None else _covariance(covariance, x.shape[1])


def _variances(values: Any, rows: int, width: int) -> Float32:
    variance = as_float32(values, "input_variance")
    if variance.shape not in ((), (width,), (rows, width)):
        raise EdgempError(f"input_variance has shape {variance.shape}, but needs ({width},) or ({rows}, {width}).")
    variance = np.ascontiguousarray(np.broadcast_to(variance, (rows, width)))
    usable = np.isfinite(variance) & (variance >= 0)
    if not usable.all():
        row, column = np.argwhere(~usable)[0]
        raise EdgempError(
            f"input_variance is {variance[row, column]} in row {row}, column {column}. It must be finite and >= 0."
        )
    return variance


def _covariance(values: Any, width: int) -> Float32:
    covariance = as_float32(values, "input_covariance")
    if covariance.shape != (width, width):
        raise EdgempError(f"input_covariance has shape {covariance.shape}, but needs ({width}, {width}).")
    if not np.isfinite(covariance).all():
        raise EdgempError("input_covariance holds values that are not finite.")
    std = np.sqrt(np.abs(np.diag(covariance), dtype=np.float64)) + 1e-30
    correlation = covariance / np.outer(std, std)
    if np.abs(correlation - correlation.T).max() > _ROUNDING:
        raise EdgempError("input_covariance is not symmetric. Check how it was built, or pass (S + S.T) / 2.")
    if np.linalg.eigvalsh(correlation)[0] < -_ROUNDING:
        raise EdgempError("input_covariance is not positive semidefinite, so no noise has it. Check how it was built.")
    return covariance
