"""Find the directions in which familiar vectors vary least, next to made-up outliers.

docs/trust.md has the method.
"""

from dataclasses import dataclass

import numpy as np

from edgemp.bundle.guard import Distance
from edgemp.reference.guard import distance
from edgemp.support.arrays import Float32, Float64, values_and_scales
from edgemp.trust.screening import RowNumbers

_NO_VARIANCE = 1e-60  # A smaller one's scale would leave no room in float32.
_MOST_DIMENSIONS = 256
_ROWS_PER_DIMENSION = 20  # With fewer, a direction is thin by chance.
_MOST_CLUSTERED_ROWS = 10_000
_ROUNDS = 10
_PRIOR_ROWS = 5
_BLUR = 0.2  # This much of the covariance of all the rows is added to each cluster's.
# No direction's variance falls below these fractions of the outliers' and of a scaled unit's.
# A thinner one would magnify rounding errors.
_LEAST_THICKNESS, _LEAST_VARIANCE = 1e-3, 1e-3


@dataclass(frozen=True)
class Shape:
    """This gives the size of a distance's tables, and the layer that it reads, as `Distance` describes them."""

    clusters: int
    rank: int
    precision: str = "float32"
    layer: int = 0
    positions: int = 1


class DistanceFitter:
    """It fits a distance to any part of the familiar vectors, so that the other vectors can try it."""

    def __init__(self, familiar: Float32, outliers: Float32, variance: Float64, shape: Shape) -> None:
        """Each unit is divided by the square root of its `variance`."""
        self.familiar, self._shape = familiar, shape
        self._centre = familiar.mean(0, dtype=np.float64).astype(np.float32)
        self._scale = np.divide(1, np.sqrt(variance), out=np.zeros_like(self._centre), where=variance > _NO_VARIANCE)
        dimensions = min(max(shape.rank, len(familiar) // _ROWS_PER_DIMENSION), _MOST_DIMENSIONS)
        self._basis = _basis(self._scaled(outliers), dimensions)
        self._points = self._scaled(familiar) @ self._basis
        width = self._basis.shape[1]
        thickness = _LEAST_THICKNESS + (width / len(familiar)) ** 2
        self._floor = thickness * np.eye(width) + _LEAST_VARIANCE * self._basis.T @ self._basis

    def fit(self, rows: RowNumbers, limit: float = 1) -> Distance:
        means, covariances = _clusters(self._points[rows], self._shape.clusters, self._floor)
        projection, shift = _thinnest(means, covariances, self._shape)
        # Held-out rows are measured with the rounded table too, so the limit allows for the rounding.
        values, scales = values_and_scales(projection @ self._basis.T, self._shape.precision)
        reads = self._shape.layer, self._shape.positions
        return Distance(self._centre, self._scale, values, shift.astype(np.float32), limit, scales, *reads)

    def unseen(self, fitted: RowNumbers, tried: RowNumbers) -> Float64:
        """Return the distances of the `tried` rows, under a fit to the `fitted` ones."""
        return distance(self.fit(fitted), self.familiar[tried])

    def _scaled(self, vectors: Float32) -> Float64:
        return np.asarray(np.subtract(vectors, self._centre, dtype=np.float64) * self._scale)


def _basis(values: Float64, dimensions: int) -> Float64:
    """Return the widest directions of `values` as columns, scaled so that the variance along each is 1."""
    width = values.shape[1]
    sketch = np.eye(min(width, 2 * _MOST_DIMENSIONS))
    if width > len(sketch):
        sketch = np.linalg.qr(values.T @ np.random.default_rng(0).normal(size=(len(values), len(sketch))))[0]
        values = values @ sketch
    variances, directions = np.linalg.eigh(values.T @ values / len(values))
    basis: Float64 = sketch @ directions / np.sqrt(np.maximum(variances, _LEAST_VARIANCE**2))
    return basis[:, -dimensions:]


def _clusters(points: Float64, most: int, floor: Float64) -> tuple[Float64, Float64]:
    """Fit a Gaussian mixture by expectation-maximisation, and return its means and covariances."""
    rng, width = np.random.default_rng(0), points.shape[1]
    whole = np.atleast_2d(np.cov(points.T)) + floor
    count = min(most, len(points) // (_ROWS_PER_DIMENSION * width))
    if count <= 1:
        return points.mean(0)[None], whole[None]
    points = rng.permutation(points)[:_MOST_CLUSTERED_ROWS]
    costs = ((points - points[:count, None]) ** 2).sum(-1)
    for _ in range(_ROUNDS):
        weights = np.exp((costs.min(0) - costs) / 2)
        weights /= weights.sum(0)
        weights = weights[weights.sum(1) > 2 * width]  # A smaller cluster would be mostly its wide prior.
        sizes = weights.sum(1, keepdims=True)
        means = weights @ points / sizes
        deviations = points - means[:, None]
        scatters = (deviations * weights[..., None]).swapaxes(1, 2) @ deviations
        covariances = (scatters + _PRIOR_ROWS * whole) / (sizes[..., None] + _PRIOR_ROWS) + _BLUR * whole + floor
        costs = ((deviations @ np.linalg.inv(covariances)) * deviations).sum(-1)
        costs += np.linalg.slogdet(covariances)[1][:, None] - 2 * np.log(sizes)
    return means, covariances


def _thinnest(means: Float64, covariances: Float64, shape: Shape) -> tuple[Float64, Float64]:
    """Return each cluster's projection on its thinnest directions, and its shift.

    Clusters are repeated to fill the shape, so that every training of a network gets tables of the same size.
    """
    variances, directions = np.linalg.eigh(covariances)
    projection = (directions / np.sqrt(shape.rank * variances[:, None])).swapaxes(1, 2)[:, : shape.rank]
    shift = -np.einsum("crw,cw->cr", projection, means)
    repeated = np.arange(shape.clusters) % len(means)
    return projection[repeated], shift[repeated]
