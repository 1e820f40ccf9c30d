"""What an entry point asks of a method, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass

from edgemp.compiler.language.ir import Expression
from edgemp.compiler.plan.builder import Builder
from edgemp.graph.network import Network
from edgemp.rules import backward


@dataclass(frozen=True)
class SensorNoise:
    variance: Expression
    covariance: Expression | None = None
    """The caller's matrix, which may be NULL. If it is not, `variance` holds its diagonal."""

    def dispatch(
        self, builder: Builder, correlated: Callable[[Expression], None], independent: Callable[[], None]
    ) -> None:
        if self.covariance is None:
            independent()
            return
        with builder.when_given(self.covariance):
            correlated(self.covariance)
        with builder.otherwise():
            independent()

    def add_to(self, builder: Builder, network: Network, jacobian: Expression, full: bool, spread: Expression) -> None:
        """spread += J S J.T"""
        outputs, inputs, stride = network.output.width, network.input.width, builder.stride(network.input)

        def correlated(covariance: Expression) -> None:
            scratch = builder.rows(network.input, "scratch")
            builder.call(
                backward.gather_correlated_noise, outputs, inputs, stride, jacobian, covariance, scratch, spread
            )

        def independent() -> None:
            builder.call(backward.gather_noise, outputs, stride, jacobian, self.variance, full, spread)

        self.dispatch(builder, correlated, independent)


@dataclass(frozen=True)
class Request:
    x: Expression
    noise: SensorNoise | None = None
    full: bool = False
    """Whether the spread is a covariance matrix, not a vector of variances."""
    jacobian: bool = False
    jacobian_if: Expression | None = None
    """A pointer that is NULL when the Jacobian can be skipped after all."""


@dataclass(frozen=True)
class Estimate:
    mean: Expression
    spread: Expression
    jacobian: Expression | None = None
    """Padded rows, one for each output."""


def new_spread(builder: Builder, network: Network, full: bool) -> Expression:
    outputs = network.output.width
    return builder.buffer("covariances" if full else "variances", outputs**2 if full else outputs, cleared=True)
