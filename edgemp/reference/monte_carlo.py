"""Monte Carlo in float64, with the masks and the sensor noise that the compiled `mc` draws."""

import numpy as np
from numpy.typing import NDArray

from edgemp.graph import draws
from edgemp.graph.layers import Dropout
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.reference.masks import counters, dropped, hashed
from edgemp.reference.sampling import run
from edgemp.support.arrays import Float64

_SAMPLES_AT_ONCE = 2_000


def monte_carlo(network: Network, method: Method, x: Float64, noise: Float64) -> tuple[Float64, Float64]:
    """The mean and covariance for one input row, under sensor noise of covariance `noise`."""
    factor = cholesky(noise)
    starts = range(0, method.samples, _SAMPLES_AT_ONCE)
    chunks = (np.arange(start, min(start + _SAMPLES_AT_ONCE, method.samples)) for start in starts)
    outputs = np.vstack([_outputs(network, method.seed, samples, x, factor) for samples in chunks])
    return outputs.mean(0), np.atleast_2d(np.cov(outputs.T))


def cholesky(covariance: Float64) -> Float64:
    """An upper factor that allows for singular matrices: a direction without variance gets a row of zeros."""
    factor, rest = np.zeros_like(covariance), covariance.copy()
    for i in range(len(rest)):
        if rest[i, i] > 1e-5 * covariance[i, i]:
            factor[i, i:] = rest[i, i:] / np.sqrt(rest[i, i])
            rest -= np.outer(factor[i], factor[i])
    return factor


def _outputs(network: Network, seed: int, samples: NDArray[np.int64], x: Float64, factor: Float64) -> Float64:
    def drop(site: Dropout, values: Float64) -> Float64:
        return np.where(dropped(network, site, seed, samples), 0, values / (1 - site.rate))

    counts = counters(seed, draws.SENSOR_STREAM, samples, len(x))
    words = hashed(counts[..., None] * np.uint32(3) + np.arange(3, dtype=np.uint32))
    normals = (words.view(np.uint8) - 127.5).sum(-1) / np.sqrt(256**2 - 1)
    return run(network, x + normals @ factor, drop)
