"""What an entry point asks of a method, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.signals import Signal
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.steps import Place
from edgemp.graph.network import MAX_CORRELATED_INPUTS, Network
from edgemp.rules.basic import units, vectors
from edgemp.rules.fitted import correction
from edgemp.rules.methods import covariance
from edgemp.support.arrays import Float32


@dataclass(frozen=True)
class Spread:
    """A spread is the outputs' variances or, if it is `full`, their covariance matrix, whose rows are not padded."""

    values: Place
    outputs: int
    full: bool

    @classmethod
    def zeros(cls, builder: PlanBuilder, outputs: int, full: bool) -> "Spread":
        return cls(
            builder.zeros("covariances" if full else "variances", outputs**2 if full else outputs), outputs, full
        )

    @property
    def step(self) -> int:
        """Return the distance from one variance to the next."""
        return self.outputs + 1 if self.full else 1

    def variances(self, builder: PlanBuilder) -> Place:
        if not self.full:
            return self.values
        diagonal = builder.zeros("variances", self.outputs)
        builder.call(vectors.copy, self.outputs, 1, self.values, self.step, diagonal, 1)
        return diagonal

    def rescale(self, builder: PlanBuilder, std_factors: Place) -> None:
        builder.call(correction.rescale, self.outputs, self.full, std_factors, self.values)

    def add_noise(self, builder: PlanBuilder, slopes: Place, noise: Place) -> None:
        """Add what independent noise in each unit does to the outputs."""
        if self.full:
            tile = builder.instruction_set.square_tile(self.outputs)
            builder.call(
                covariance.add_independent_noise, self.outputs, tile, slopes.stride, slopes, noise, self.values
            )
        else:
            builder.add_sum(self.values, units.add_noise, slopes, noise)


@dataclass(frozen=True)
class SensorNoise:
    variance: Place
    covariance: Place | None = None
    """This is the caller's matrix, which may be NULL. If it is not, `variance` holds its diagonal."""

    @staticmethod
    def frozen(builder: PlanBuilder, variance: Float32 | None) -> "SensorNoise | None":
        """Return the noise that a bundle was frozen with, if it has any."""
        stored = frozen_noise(builder, variance)
        return SensorNoise(stored) if stored else None

    @property
    def matrix(self) -> Place | None:
        """Return the caller's matrix, unless it is too large for any plan to read."""
        return self.covariance if self.variance.width <= MAX_CORRELATED_INPUTS else None

    def dispatch(
        self, builder: PlanBuilder, correlated: Callable[[Place], None], independent: Callable[[], None]
    ) -> None:
        if self.matrix is None:
            independent()
            return
        with builder.when_given(self.matrix):
            correlated(self.matrix)
        with builder.otherwise():
            independent()

    def add_to(self, builder: PlanBuilder, jacobian: Place, spread: Spread) -> None:
        """Add J S J.T to the spread, where S is this noise's covariance."""

        def correlated(matrix: Place) -> None:
            builder.call(
                covariance.add_correlated_noise,
                outputs=spread.outputs,
                width=jacobian.width,
                stride=jacobian.stride,
                slopes=jacobian,
                noise=matrix,
                scratch=builder.buffer("scratch", jacobian.width),
                covariance=spread.values,
            )

        self.dispatch(builder, correlated, lambda: spread.add_noise(builder, jacobian, self.variance))


@dataclass(frozen=True)
class Request:
    x: Place
    noise: SensorNoise | None = None
    full: bool = False
    """If this is true, the spread is to be a covariance matrix."""
    jacobian: bool = False
    jacobian_if: Place | None = None
    """This is the caller's array, which is NULL when the Jacobian can be skipped after all."""
    trunk_only: bool = False
    """If this is true, a single shot stops ahead of the tail, as it does for a fit to a classifier's logits."""
    salt: Place | None = None
    """These two whole numbers below 2**16 give a sampled method other draws."""
    known: Sweep | None = None
    """With a state, this holds the layers that no noise reaches, which are planned first."""

    def sweep(self, builder: PlanBuilder, network: Network, variance: Place | None) -> Sweep:
        """Start a sweep from the inputs, with this `variance` on them, and from whatever is `known`."""
        known = self.known or Sweep(builder, network, {})
        signals = known.signals | {network.input: Signal(self.x, variance)}
        return Sweep(builder, network, signals, layer_plans=dict(known.layer_plans))


@dataclass(frozen=True)
class Estimate:
    mean: Place
    spread: Spread
    jacobian: Place | None = None
    """It has a padded row for each output."""
    sweep: Sweep | None = None
    """This is the sweep that gave the estimate, unless several were mixed."""
    hidden: Sweep | None = None
    """If the first member had an ordinary forward sweep, the guard can read its hidden layer there."""


def frozen_noise(builder: PlanBuilder, variance: Float32 | None) -> Place | None:
    return None if variance is None else builder.constant("sensor_variance", variance)
