"""What a refinement learns from: made-up rows, Monte Carlo on them, and what the compiled methods read there."""

from collections.abc import Callable

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Correction
from edgemp.compiler.numba.probe import Probe
from edgemp.compiler.plan import correction, moments, monte_carlo
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.members import swept_network
from edgemp.compiler.plan.request import Request, SensorNoise, frozen_noise
from edgemp.compiler.plan.steps import Place
from edgemp.errors import EdgempError
from edgemp.graph.features import Sources
from edgemp.graph.network import Network
from edgemp.methods import METHODS, Method
from edgemp.reference.correction import Readings
from edgemp.support.arrays import Float32, Table
from edgemp.trust.moments import Predictions
from edgemp.trust.monte_carlo import MonteCarlo

MASKS = 500

_MIXING, _JITTER = 0.7, 0.15
_STRETCHED_SHARE, _MOST_STRETCH = 0.25, 4


def made_up_rows(rows: Float32, count: int, random: np.random.Generator) -> Float32:
    """Rows between and around the given ones, and some far beyond them."""
    centre, spread = rows.mean(0, np.float64), rows.std(0, np.float64)
    first, second, third = (rows - centre).astype(np.float32)[random.integers(len(rows), size=(3, count))]
    mixing, stretch, chance = random.random((3, count, 1), np.float32)
    mixing *= _MIXING
    near = np.sqrt(1 - 2 * mixing**2) * first + mixing * (second - third)  # which keeps the rows' covariance
    near += _JITTER * spread * random.standard_normal(near.shape, np.float32)
    return np.asarray(centre + near * (1 + (_MOST_STRETCH - 1) * stretch * (chance < _STRETCHED_SHARE)), np.float32)


class Sampler:
    """Monte Carlo with other masks for each row, so that its errors average out in a fit."""

    def __init__(self, bundle: Bundle, random: np.random.Generator) -> None:
        def plan(builder: PlanBuilder, x: Place, salt: Place) -> list[Place]:
            request = Request(x, _noise(builder, bundle), salt=salt)
            estimate = monte_carlo.sample(builder, _trunk(bundle), None, Method("mc", MASKS), request)
            return [estimate.mean, estimate.spread.values]

        self._probe, self._random = Probe([bundle.inputs, 2], plan), random

    def __call__(self, rows: Float32, progress: Callable[[float], None]) -> Predictions:
        salts = self._random.integers(2**16, size=(len(rows), 2)).astype(np.float32)
        return Predictions(*np.hsplit(self._probe(rows, salts, progress=progress).astype(np.float64), 2))

    def repeated(self, rows: Float32, repeats: int, progress: Callable[[float], None]) -> MonteCarlo:
        runs = self(np.tile(rows, (repeats, 1)), progress)
        if not np.isfinite(runs.variance).all():
            raise EdgempError("The model's outputs are not finite on some of the rows. Check their values and units.")
        return MonteCarlo(list(map(Predictions, np.split(runs.mean, repeats), np.split(runs.variance, repeats))), MASKS)


class Reader:
    """One method's readings, from the same plan that a refined bundle will run."""

    def __init__(self, bundle: Bundle, method: str) -> None:
        self.trunk, traits = _trunk(bundle), METHODS[method]
        self.sources = Sources.of(self.trunk, traits, bundle.input_variance is not None)

        def plan(builder: PlanBuilder, x: Place) -> list[Place]:
            request = Request(x, _noise(builder, bundle))
            estimate = moments.estimate(builder, self.trunk, None, traits, request)
            found = correction.Readings.of(builder, self.trunk, self.sources, request, estimate)
            noises = [feature.noise for feature in found.features if feature.noise]
            return [*(feature.values for feature in found.features), *noises, *found.parts, found.variance]

        self._probe = Probe([bundle.inputs], plan)

    def __call__(self, rows: Float32) -> Readings:
        sources, outputs = self.sources, self.trunk.output.width
        ends = np.cumsum([sources.width, sources.dropouts, sources.parts * outputs])
        units, noises, parts, variance = np.hsplit(self._probe(rows), ends)
        return Readings(units, noises, parts.reshape(len(rows), sources.parts, outputs), variance)

    @np.errstate(all="ignore")
    def variances(self, rows: Float32, correction: Correction | None) -> Table:
        readings = self(rows)
        return readings.variance * (readings.factors(self.sources, correction) if correction else 1)


def _trunk(bundle: Bundle) -> Network:
    return swept_network(bundle.network, uncertain=True).trunk


def _noise(builder: PlanBuilder, bundle: Bundle) -> SensorNoise | None:
    frozen = frozen_noise(builder, bundle.input_variance)
    return SensorNoise(frozen) if frozen else None
