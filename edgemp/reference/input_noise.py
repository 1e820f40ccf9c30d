"""Noise on the inputs. An image has too many inputs for a matrix, so independent noise is kept as a vector."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgemp.support.arrays import Float64


@dataclass(frozen=True)
class InputNoise:
    variances: Float64
    covariance: Float64 | None = None
    """If it is there, `variances` is its diagonal."""

    def any(self) -> bool:
        return bool(self.variances.any())

    def silenced(self) -> "InputNoise":
        return InputNoise(np.zeros_like(self.variances))

    def through(self, jacobian: Float64) -> Float64:
        """Return the covariance of outputs that have these slopes in the inputs."""
        weighted = jacobian * self.variances if self.covariance is None else jacobian @ self.covariance
        return weighted @ jacobian.swapaxes(1, 2)

    def from_normals(self, normals: Float64) -> Float64:
        return normals * np.sqrt(self.variances) if self._factor is None else normals @ self._factor

    @cached_property
    def _factor(self) -> Float64 | None:
        return None if self.covariance is None else cholesky(self.covariance)


def cholesky(covariance: Float64) -> Float64:
    """Return an upper factor. The matrix may be singular, and a direction without variance gets a row of zeros."""
    factor, rest = np.zeros_like(covariance), covariance.copy()
    for i in range(len(rest)):
        if rest[i, i] > 1e-5 * covariance[i, i]:
            factor[i, i:] = rest[i, i:] / np.sqrt(rest[i, i])
            rest -= np.outer(factor[i], factor[i])
    return factor
