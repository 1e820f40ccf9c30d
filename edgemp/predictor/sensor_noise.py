"""Check the sensor noise that comes with a call."""

from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.network import MAX_CORRELATED_INPUTS
from edgemp.support.arrays import Float32, as_float32, as_variances

_ROUNDING = 1e-4
"""A correlation matrix may be off by this much, since a filter's updates leave it slightly wrong."""


def checked_noise(x: Float32, variance: Any, covariance: Any) -> tuple[Float32 | None, Float32 | None]:
    """Return variances for each row of `x`, or covariance matrices (one for all rows or one for each), or neither."""
    if variance is not None and covariance is not None:
        raise EdgempError("Give input_variance or input_covariance, not both.")
    if variance is not None:
        return as_variances(variance, "input_variance", x.shape), None
    if covariance is not None and x.shape[1] > MAX_CORRELATED_INPUTS:
        raise EdgempError(f"input_covariance serves up to {MAX_CORRELATED_INPUTS:,} inputs. Give input_variance.")
    return None, None if covariance is None else checked_covariances(covariance, "input_covariance", *x.shape)


def checked_covariances(values: Any, what: str, rows: int, d: int) -> Float32:
    given = as_float32(values, what)
    if given.shape not in ((d, d), (rows, d, d)):
        raise EdgempError(f"{what} has shape {given.shape}, but needs {d, d} or {rows, d, d}.")

    def refuse(is_wrong: Any, fault: str) -> None:
        if is_wrong.any():
            where = f" for row {is_wrong.argmax()}" if given.ndim == 3 else ""
            raise EdgempError(f"{what}{where} {fault}.")

    matrices = given.reshape(-1, d, d)
    refuse(~np.isfinite(matrices).all(axis=(1, 2)), "holds values that are not finite")
    std = np.sqrt(np.abs(matrices.diagonal(axis1=1, axis2=2), dtype=np.float64)) + 1e-30
    correlations = matrices / std[:, :, None] / std[:, None]
    asymmetry = np.abs(correlations - correlations.swapaxes(1, 2)).max(axis=(1, 2))
    refuse(asymmetry > _ROUNDING, "is not symmetric. Check how it was built, or pass (S + S.T) / 2")
    least = np.linalg.eigvalsh(correlations)[:, 0]
    refuse(least < -_ROUNDING, "is not positive semidefinite, so no noise has it. Check how it was built")
    return matrices
