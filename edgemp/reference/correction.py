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
from edgemp.reference.input_noise import InputNoise
from edgemp.reference.quadrature import activation_moments
from edgemp.reference.sweeps import Moments, Sweep
from edgemp.support.arrays import Float64, Table

_TINY = 1e-36


class Readings(NamedTuple):
    """These are what a correction reads, for n rows and k outputs."""

    units: Table
    """This holds activations' slopes, and the means that go into dropouts. Its shape is (n, width)."""
    noises: Table
    """This holds the variance that each dropout adds, over all its units. Its shape is (n, dropouts)."""
    parts: Table
    """This holds what single layers add to each output's variance. Its shape is (n, parts, k)."""
    variance: Table
    """This is the method's own variance, of the shape (n, k)."""

    def features(self, sources: Sources, floors: Table) -> Table:
        scales = np.ones((len(self.units), len(sources.units)), self.units.dtype)
        scales[:, [isinstance(node, Dropout) for node in sources.units]] = (self.noises + floors) ** -0.5
        return np.asarray(self.units * np.repeat(scales, sources.widths, axis=1))

    def shares(self) -> Table:
        shares = self.parts / (self.parts + self.variance[:, None] + _TINY)
        return np.hstack([shares, np.sqrt(shares)])

    def factors(self, sources: Sources, correction: Correction) -> Table:
        """Return the factor on each variance."""
        z = self.features(sources, correction.floors) @ correction.values.T * correction.scales + correction.bias
        exponents = z @ correction.linear.T + (np.hypot(z, 1) - 1) @ correction.nonlinear.T + correction.offset
        exponents += (self.shares() * correction.by_share).sum(1)
        factors: Table = np.exp(exponents.clip(correction.lowest, correction.highest))
        return factors


def corrected(
    bundle: Bundle,
    method: Method,
    member: int,
    trunk: Network,
    x: Float64,
    noise: InputNoise,
    raw: Callable[[InputNoise], Moments],
) -> Moments:
    """`raw` gives the trunk's moments under a given sensor noise."""
    result, frozen = raw(noise), bundle.input_variance
    correction = bundle.refinement and bundle.refinement.corrections.get(Refinement.key(method.name, member))
    if not correction:
        return result
    fitted = np.zeros(bundle.inputs) if frozen is None else frozen.astype(np.float64)
    as_fitted = np.array_equal(noise.variances.astype(np.float32), fitted)
    sources, variance = Sources.of(trunk, method.traits, frozen is not None, correction.reads), _variances(result)
    sweep = Sweep(trunk, sources.traits, x, np.broadcast_to(fitted, x.shape), {})
    readings = read(trunk, sources, sweep, variance if as_fitted else _variances(raw(InputNoise(fitted))))
    factors = readings.factors(sources, correction)
    if not as_fitted:
        factors = 1 + (factors - 1) * np.minimum(_variances(raw(noise.silenced())) / (variance + _TINY), 1)
    return result._replace(covariance=result.covariance * np.sqrt(factors[:, None] * factors[..., None]))


def _variances(moments: Moments) -> Float64:
    return np.diagonal(moments.covariance, axis1=1, axis2=2)


def read(trunk: Network, sources: Sources, sweep: Sweep, variance: Float64) -> Readings:
    sweep.moments()
    units, noises = [variance[:, :0]], [variance[:, :0]]
    for node, width in zip(sources.units, sources.widths, strict=True):
        m, v = sweep.means[node.source], sweep.variances[node.source]
        by_unit = activation_moments(node, m, v).slope if isinstance(node, Activation) else m
        units.append(by_unit.reshape(len(m), -1, width).sum(1))
        if isinstance(node, Dropout):
            noises.append((m**2 + v).sum(1, keepdims=True) * node.rate / (1 - node.rate))
    parts = np.stack([*(sweep.shares[node] for node in sources.shares), sweep.variances[trunk.output]], axis=1)
    return Readings(np.hstack(units), np.hstack(noises), parts[:, : sources.parts], variance)
