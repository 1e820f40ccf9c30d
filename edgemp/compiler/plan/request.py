"""What an entry point asks of a method, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.steps import Place
from edgemp.compiler.plan.sweeps import Sweep
from edgemp.rules import correction, covariance, units, vectors
from edgemp.support.arrays import Float32


@dataclass(frozen=True)
class Spread:
    """The outputs' variances or, where it is `full`, their covariance matrix, whose rows are not padded."""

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
        """From one variance to the next."""
        return self.outputs + 1 if self.full else 1

    def variances(self, builder: PlanBuilder) -> Place:
        if not self.full:
            return self.values
        diagonal = builder.zeros("variances", self.outputs)
        builder.call(vectors.copy, self.outputs, 1, self.values, self.step, diagonal, 1)
        return diagonal

    def rescale(self, builder: PlanBuilder, std_factors: Place) -> None:
        builder.call(correction.rescale, self.outputs, self.full, std_factors, self.values)

    def gather(self, builder: PlanBuilder, slopes: Place, noise: Place) -> None:
        """Add what independent noise in each unit does to the outputs."""
        if self.full:
            builder.call(covariance.gather_noise, self.outputs, slopes.stride, slopes, noise, self.values)
        else:
            builder.add_sum(self.values, units.add_noise, slopes, noise)


@dataclass(frozen=True)
class SensorNoise:
    variance: Place
    covariance: Place | None = None
    """The caller's matrix, which may be NULL. If it is not, `variance` holds its diagonal."""

    def dispatch(
        self, builder: PlanBuilder, correlated: Callable[[Place], None], independent: Callable[[], None]
    ) -> None:
        if self.covariance is None:
            independent()
            return
        with builder.when_given(self.covariance):
            correlated(self.covariance)
        with builder.otherwise():
            independent()

    def add_to(self, builder: PlanBuilder, jacobian: Place, spread: Spread) -> None:
        """spread += J S J.T"""

        def correlated(matrix: Place) -> None:
            builder.call(
                covariance.gather_correlated_noise,
                outputs=spread.outputs,
                width=jacobian.width,
                stride=jacobian.stride,
                slopes=jacobian,
                noise=matrix,
                scratch=builder.buffer("scratch", jacobian.width),
                covariance=spread.values,
            )

        self.dispatch(builder, correlated, lambda: spread.gather(builder, jacobian, self.variance))


@dataclass(frozen=True)
class Request:
    x: Place
    noise: SensorNoise | None = None
    full: bool = False
    """Whether the spread is to be a covariance matrix."""
    jacobian: bool = False
    jacobian_if: Place | None = None
    """The caller's array, which is NULL when the Jacobian can be skipped after all."""
    salt: Place | None = None
    """Two whole numbers below 2**16 that give a sampled method other draws."""


@dataclass(frozen=True)
class Estimate:
    mean: Place
    spread: Spread
    jacobian: Place | None = None
    """Padded rows, one for each output."""
    sweep: Sweep | None = None
    """If it came from a single one."""
    hidden: Place | None = None
    """The guard's hidden layer, if a plain forward sweep has passed it."""


def frozen_noise(builder: PlanBuilder, variance: Float32 | None) -> Place | None:
    return None if variance is None else builder.constant("sensor_variance", variance)
