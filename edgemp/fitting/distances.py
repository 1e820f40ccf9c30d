"""Find the directions in which familiar vectors vary least, next to vectors that only look familiar.

docs/trust.md has the method.
"""

from dataclasses import dataclass, replace

import numpy as np

from edgemp.bundle.guard import Distance
from edgemp.fitting.limits import distance_limit
from edgemp.reference.guard import distance
from edgemp.support.arrays import Float32, Float64, levels_and_steps

_STRETCHES = 5
_NO_VARIANCE = 1e-60  # its scale would leave no room in float32
_MOST_DIMENSIONS = 256
_ROWS_PER_DIMENSION = 20  # with fewer, a direction is thin by chance
_MOST_CLUSTERED_ROWS = 10_000
_ROUNDS = 10
_PRIOR_ROWS = 5
_BLUR = 0.2  # of the whole's covariance, added to each cluster's
_LEAST_THICKNESS = 1e-3  # of the strangers' variance in the same direction
_LEAST_VARIANCE = 1e-3  # of a scaled unit's, so that no direction magnifies rounding


@dataclass(frozen=True)
class Shape:
    clusters: int
    rank: int
    precision: str = "float32"


def fit_distance(familiar: Float32, strangers: Float32, variance: Float64, shape: Shape) -> Distance:
    """`familiar` is in the log's order. Neighbours are alike, so the limit comes from whole stretches left out."""
    centre = familiar.mean(0, dtype=np.float64).astype(np.float32)
    scale = np.divide(1, np.sqrt(variance), out=np.zeros_like(centre), where=variance > _NO_VARIANCE)
    dimensions = min(max(shape.rank, len(familiar) // _ROWS_PER_DIMENSION), _MOST_DIMENSIONS)
    basis = _basis(np.subtract(strangers, centre, dtype=np.float64) * scale, dimensions)
    points = (np.subtract(familiar, centre, dtype=np.float64) * scale) @ basis
    floor = (_LEAST_THICKNESS + (basis.shape[1] / len(points)) ** 2) * np.eye(basis.shape[1])
    floor += _LEAST_VARIANCE * basis.T @ basis

    def fitted(points: Float64) -> Distance:
        projection, shift = _thinnest(*_clusters(points, shape.clusters, floor), shape)
        levels, steps = levels_and_steps(projection @ basis.T, shape.precision)  # the limit allows for rounding
        return Distance(centre, scale, levels, shift.astype(np.float32), 1, steps)

    stretches = np.array_split(np.arange(len(points)), _STRETCHES)
    unseen = [distance(fitted(np.delete(points, rows, axis=0)), familiar[rows]) for rows in stretches]
    return replace(fitted(points), limit=distance_limit(np.concatenate(unseen)))


def _basis(values: Float64, dimensions: int) -> Float64:
    """Columns for the widest directions of `values`, along each of which they then have a variance of 1."""
    width = values.shape[1]
    sketch = np.eye(min(width, 2 * _MOST_DIMENSIONS))
    if width > len(sketch):
        sketch = np.linalg.qr(values.T @ np.random.default_rng(0).normal(size=(len(values), len(sketch))))[0]
        values = values @ sketch
    variances, directions = np.linalg.eigh(values.T @ values / len(values))
    basis: Float64 = sketch @ directions / np.sqrt(np.maximum(variances, _LEAST_VARIANCE**2))
    return basis[:, -dimensions:]


def _clusters(points: Float64, most: int, floor: Float64) -> tuple[Float64, Float64]:
    """The means and covariances of a Gaussian mixture."""
    rng, width = np.random.default_rng(0), points.shape[1]
    whole = np.atleast_2d(np.cov(points.T)) + floor
    count = min(most, len(points) // (_ROWS_PER_DIMENSION * width))
    if count <= 1:
        return points.mean(0)[None], whole[None]
    points = rng.permutation(points)[:_MOST_CLUSTERED_ROWS]
    costs = ((points - points[:count, None]) ** 2).sum(-1)
    for _ in range(_ROUNDS):
        shares = np.exp((costs.min(0) - costs) / 2)
        shares /= shares.sum(0)
        shares = shares[shares.sum(1) > 2 * width]  # a smaller cluster would be mostly its prior, which is wide
        sizes = shares.sum(1, keepdims=True)
        means = shares @ points / sizes
        deviations = points - means[:, None]
        scatters = (deviations * shares[..., None]).swapaxes(1, 2) @ deviations
        covariances = (scatters + _PRIOR_ROWS * whole) / (sizes[..., None] + _PRIOR_ROWS) + _BLUR * whole + floor
        costs = ((deviations @ np.linalg.inv(covariances)) * deviations).sum(-1)
        costs += np.linalg.slogdet(covariances)[1][:, None] - 2 * np.log(sizes)
    return means, covariances


def _thinnest(means: Float64, covariances: Float64, shape: Shape) -> tuple[Float64, Float64]:
    """Each cluster's projection and shift. Clusters are repeated to fill the shape, which owes the rows nothing."""
    variances, directions = np.linalg.eigh(covariances)
    projection = (directions / np.sqrt(shape.rank * variances[:, None])).swapaxes(1, 2)[:, : shape.rank]
    shift = -np.einsum("crw,cw->cr", projection, means)
    repeated = np.arange(shape.clusters) % len(means)
    return projection[repeated], shift[repeated]
