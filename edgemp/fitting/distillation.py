"""Make what a refinement distils: made-up rows, Monte Carlo on them, and what the compiled methods read there."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.refinement import Correction
from edgemp.compiler.numba.probe import Probe
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.fitted import correction
from edgemp.compiler.plan.methods import moments, monte_carlo
from edgemp.compiler.plan.methods.members import swept_network
from edgemp.compiler.plan.request import Request, SensorNoise
from edgemp.compiler.plan.state.stepper import Stepper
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
RUN_LENGTH = 128
"""For a bundle with a state, the rows come as runs of this length, end to end."""

_MIXING, _JITTER = 0.7, 0.15
_STRETCHED_SHARE, _MOST_STRETCH = 0.25, 4


def made_up_rows(rows: Float32, count: int, random: np.random.Generator) -> Float32:
    """Make up rows between and around the given ones, and some far beyond them. A row may hold a whole run."""
    centre, spread = rows.mean(0, np.float64), rows.std(0, np.float64)
    centred = (rows - centre).astype(np.float32)
    first, second, third = random.integers(len(rows), size=(3, count))
    mixing, stretch, chance = random.random((3, count, 1), np.float32)
    mixing *= _MIXING
    # Images are large, so one array is changed in place. This mixture keeps the rows' covariance.
    near: Float32 = np.sqrt(1 - 2 * mixing**2) * centred[first]
    near += mixing * (centred[second] - centred[third])
    near += (_JITTER * spread).astype(np.float32) * random.standard_normal(near.shape, np.float32)
    near *= np.where(chance < _STRETCHED_SHARE, 1 + (_MOST_STRETCH - 1) * stretch, 1)
    near += centre
    return near


class Sampler:
    """It runs Monte Carlo with other masks for each row, so that its errors average out in a fit."""

    def __init__(self, bundle: Bundle, random: np.random.Generator) -> None:
        method = Method("mc", MASKS)

        def plan(builder: PlanBuilder, x: Place, salt: Place, stepper: Stepper | None = None) -> list[Place]:
            request = Request(x, SensorNoise.frozen(builder, bundle.input_variance), salt=salt)
            if stepper:
                estimate = stepper.estimate(request)
            else:
                estimate = monte_carlo.sample(builder, _trunk(bundle), None, method, request)
            return [estimate.mean, estimate.spread.values]

        self._probe, self._random = Probe([bundle.inputs, 2], plan, _new_stepper(bundle, method)), random

    def __call__(self, rows: Float32, progress: Callable[[float], None]) -> Predictions:
        salts = self._random.integers(2**16, size=(len(rows), 2)).astype(np.float32)
        found = self._probe(rows, salts, starts=range(0, len(rows), RUN_LENGTH), progress=progress)
        return Predictions(*np.hsplit(found.astype(np.float64), 2))

    def repeated(self, rows: Float32, repeats: int, progress: Callable[[float], None]) -> MonteCarlo:
        runs = self(np.tile(rows, (repeats, 1)), progress)
        if not np.isfinite(runs.variance).all():
            raise EdgempError("The model's outputs are not finite on some of the rows. Check their values and units.")
        return MonteCarlo(list(map(Predictions, np.split(runs.mean, repeats), np.split(runs.variance, repeats))), MASKS)


class Reader:
    """It reads what one method's correction will read, from the same plan that a refined bundle will run."""

    def __init__(self, bundle: Bundle, method: str) -> None:
        self.trunk, traits = _trunk(bundle), METHODS[method]
        self.sources = Sources.of(self.trunk, traits, bundle.input_variance is not None)

        def plan(builder: PlanBuilder, x: Place, stepper: Stepper | None = None) -> list[Place]:
            request, trunk = (
                Request(x, SensorNoise.frozen(builder, bundle.input_variance)),
                stepper.trunk if stepper else self.trunk,
            )
            estimate = stepper.estimate(request) if stepper else moments.estimate(builder, trunk, None, traits, request)
            sources = Sources.of(trunk, traits, bundle.input_variance is not None)
            found = correction.Readings.of(builder, trunk, sources, request, estimate)
            noises = [feature.noise for feature in found.features if feature.noise]
            return [*(feature.values for feature in found.features), *noises, *found.parts, found.variance]

        self._probe = Probe([bundle.inputs], plan, _new_stepper(bundle, Method(method)))

    def __call__(self, rows: Float32) -> Readings:
        sources, outputs = self.sources, self.trunk.output.width
        ends = np.cumsum([sources.width, sources.dropouts, sources.parts * outputs])
        units, noises, parts, variance = np.hsplit(self._probe(rows, starts=range(0, len(rows), RUN_LENGTH)), ends)
        return Readings(units, noises, parts.reshape(len(rows), sources.parts, outputs), variance)

    @np.errstate(all="ignore")
    def variances(self, rows: Float32, correction: Correction | None) -> Table:
        readings = self(rows)
        return readings.variance * (readings.factors(self.sources, correction) if correction else 1)


def _new_stepper(bundle: Bundle, method: Method) -> Callable[[PlanBuilder], Stepper] | None:
    return partial(Stepper, bundle=bundle, method=method, with_tail=False) if bundle.network.has_state else None


def _trunk(bundle: Bundle) -> Network:
    return swept_network(bundle.network, uncertain=True).trunk
