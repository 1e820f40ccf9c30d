"""A refinement's factors, from what a method's sweeps found. docs/methods.md has the formula."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Correction, Refinement
from edgemp.graph.features import Sources
from edgemp.graph.layers import Activation, Dropout
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.reference.quadrature import activation_moments
from edgemp.reference.sweeps import Moments, Sweep
from edgemp.support.arrays import Float64, Table

_TINY = 1e-36


class Readings(NamedTuple):
    """For n rows and k outputs."""

    units: Table
    """(n, width): activations' slopes, and the means that go into dropouts."""
    noises: Table
    """(n, dropouts): the variance that each adds, over all its units."""
    parts: Table
    """(n, parts, k)"""
    variance: Table
    """(n, k)"""

    def features(self, sources: Sources, floors: Table) -> Table:
        scales = np.ones((len(self.units), len(sources.units)), self.units.dtype)
        scales[:, [isinstance(node, Dropout) for node in sources.units]] = (self.noises + floors) ** -0.5
        return np.asarray(self.units * np.repeat(scales, [node.width for node in sources.units], axis=1))

    def shares(self) -> Table:
        shares = self.parts / (self.parts + self.variance[:, None] + _TINY)
        return np.hstack([shares, np.sqrt(shares)])

    def factors(self, sources: Sources, correction: Correction) -> Table:
        """On the variances."""
        z = self.features(sources, correction.floors) @ correction.levels.T * correction.steps + correction.bias
        exponents = z @ correction.straight.T + (np.hypot(z, 1) - 1) @ correction.bent.T + correction.offset
        exponents += (self.shares() * correction.by_share).sum(1)
        factors: Table = np.exp(exponents.clip(correction.lowest, correction.highest))
        return factors


def corrected(
    bundle: Bundle,
    method: Method,
    member: int,
    trunk: Network,
    x: Float64,
    noise: Float64,
    raw: Callable[[Float64], Moments],
) -> Moments:
    """`raw` gives the trunk's moments under sensor noise of a given covariance."""
    result, frozen = raw(noise), bundle.input_variance
    correction = bundle.refinement and bundle.refinement.corrections.get(Refinement.key(method.name, member))
    if not correction:
        return result
    fitted = np.zeros(bundle.inputs) if frozen is None else frozen.astype(np.float64)
    as_fitted = np.array_equal(np.diag(noise).astype(np.float32), fitted)
    sources, variance = Sources.of(trunk, method.traits, frozen is not None), _variances(result)
    readings = _read(trunk, sources, x, fitted, variance if as_fitted else _variances(raw(np.diag(fitted))))
    factors = readings.factors(sources, correction)
    if not as_fitted:
        factors = 1 + (factors - 1) * np.minimum(_variances(raw(0 * noise)) / (variance + _TINY), 1)
    return result._replace(covariance=result.covariance * np.sqrt(factors[:, None] * factors[..., None]))


def _variances(moments: Moments) -> Float64:
    return np.diagonal(moments.covariance, axis1=1, axis2=2)


def _read(trunk: Network, sources: Sources, x: Float64, noise: Float64, variance: Float64) -> Readings:
    sweep = Sweep(trunk, sources.traits, x, np.broadcast_to(noise, x.shape), {})
    sweep.moments()
    units, noises = [x[:, :0]], [x[:, :0]]
    for node in sources.units:
        m, v = sweep.means[node.source], sweep.variances[node.source]
        units.append(activation_moments(node, m, v).slope if isinstance(node, Activation) else m)
        if isinstance(node, Dropout):
            noises.append((m**2 + v).sum(1, keepdims=True) * node.rate / (1 - node.rate))
    parts = np.stack([*(sweep.shares[node] for node in sources.shares), sweep.variances[trunk.output]], axis=1)
    return Readings(np.hstack(units), np.hstack(noises), parts[:, : sources.parts], variance)
