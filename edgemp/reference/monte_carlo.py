"""Monte Carlo in float64, with the masks and the sensor noise that the compiled `mc` draws."""

import numpy as np
from numpy.typing import NDArray

from edgemp.graph import draws
from edgemp.graph.layers import Dropout, Node
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.reference.input_noise import InputNoise
from edgemp.reference.masks import counters, dropped, hashed
from edgemp.reference.sampling import one_call, rows_at_once
from edgemp.support.arrays import Float64

_SAMPLES_AT_ONCE = 2_000


def monte_carlo(network: Network, method: Method, x: Float64, noise: InputNoise) -> tuple[Float64, Float64]:
    """Return the mean and covariance for one input row, under sensor `noise`."""
    step = rows_at_once(network, _SAMPLES_AT_ONCE)
    chunks = (np.arange(start, min(start + step, method.samples)) for start in range(0, method.samples, step))
    outputs = np.vstack([sampled_values(network, method.seed, each, x, noise)[network.output] for each in chunks])
    return outputs.mean(0), np.atleast_2d(np.cov(outputs.T))


def sampled_values(
    network: Network,
    seed: int,
    samples: NDArray[np.int64],
    x: Float64,
    noise: InputNoise,
    states: Float64 | None = None,
    salt: int = 0,
) -> dict[Node, Float64]:
    """Return every node's values, with a row for each of the numbered `samples`, as `states` has too."""

    def drop(site: Dropout, values: Float64) -> Float64:
        return np.where(dropped(network, site, seed, samples, salt), 0, values / (1 - site.rate))

    counts = counters(seed, draws.SENSOR_STREAM, samples, len(x), salt)
    words = hashed(counts[..., None] * np.uint32(3) + np.arange(3, dtype=np.uint32))
    normals = (words.view(np.uint8) - 127.5).sum(-1) / np.sqrt(256**2 - 1)
    inputs = x + noise.from_normals(normals)
    return one_call(network, inputs if states is None else np.hstack([inputs, states]), drop)
