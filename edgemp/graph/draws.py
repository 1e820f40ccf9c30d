"""The fixed numbers behind sampling, which the compiler and the reference share."""

import hashlib
from functools import cache
from statistics import NormalDist

import numpy as np

from edgemp.support.arrays import Float64

SENSOR_STREAM = -1
"""Dropout sites have the streams from 0 up, in the network's order."""

FEW_POINTS_UP_TO = 64
"""Up to this width, `normal_points` can afford two pairs for each coordinate."""


def _curve_points() -> Float64:
    """Return the trapezoid rule, on a grid that widens outwards so that no wave can fall in step with it."""
    even = np.arange(-7.5, 8) * 0.12
    z = 4 * np.sinh(even)
    weights = np.cosh(even) * np.exp(-(z**2) / 2)
    weights /= weights.sum()
    return np.column_stack([z / np.sqrt(weights @ z**2), weights])


CURVE_POINTS = _curve_points()
"""Each row holds a standard normal value and its weight. A formula of one variable is evaluated at these."""


def stream_key(seed: int, stream: int) -> int:
    """Return the value at which a stream's 32-bit counter starts."""
    return int.from_bytes(hashlib.sha256(f"{seed},{stream}".encode()).digest()[:4], "little")


@cache
def normal_points(width: int) -> Float64:
    """Return at least 64 evenly spread points, in opposite pairs, whose mean is exactly 0 and covariance exactly I."""
    candidates = np.arange(2, 10 * width + 10)
    primes = [n for n in candidates if (n % candidates[: int(n**0.5) - 1]).all()][:width]
    pairs = max(32, 2 * min(width, FEW_POINTS_UP_TO), width)
    uniform = np.outer(np.arange(pairs) + 0.5, np.sqrt(primes)) % 1
    # Each coordinate takes the quantiles of the positive or negative half in the order of a Kronecker sequence.
    ranks = np.abs(uniform - 0.5).argsort(0).argsort(0)
    quantiles = np.array([NormalDist().inv_cdf(0.5 + (rank + 0.5) / (2 * pairs)) for rank in range(pairs)])
    left, _, right = np.linalg.svd(np.sign(uniform - 0.5) * quantiles[ranks], full_matrices=False)
    whitened = left @ right * np.sqrt(pairs)
    return np.vstack([whitened, -whitened])
