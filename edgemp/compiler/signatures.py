"""The entry points, each described by the arrays that it takes.

The Numba wrappers, the C functions, the self-test and the harness's calls are all written from these descriptions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from edgemp.bundle import Bundle
from edgemp.compiler.language import ir
from edgemp.compiler.plan.entries import Planner

Sizes = Mapping[str, int]
"""This gives the length of each named axis, such as "inputs"."""


class Role(Enum):
    INPUT = auto()
    RESULT = auto()
    """A call that fails fills it with NaN."""
    VARIANCE = auto()
    """A call that fails makes each variance in this result infinite, and each covariance 0."""
    STATE = auto()
    """The call reads it and writes it, and the caller keeps it for the next call."""


@dataclass(frozen=True)
class Argument:
    """This is a float32 array, which has the same name in the entry point's plan."""

    name: str
    axes: tuple[str, ...]
    role: Role = Role.INPUT
    optional: bool = False
    """If this is true, the caller may pass None, or NULL in C."""

    @property
    def is_result(self) -> bool:
        return self.role in (Role.RESULT, Role.VARIANCE)

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[axis] for axis in self.axes)


@dataclass(frozen=True)
class Signature:
    """Every entry point returns a status."""

    name: str
    arguments: tuple[Argument, ...]
    plan: Callable[[Planner], ir.Function]
    comment: str = ""
    """This text stands above the function in a header."""


X = Argument("x", ("inputs",))
INPUT_VARIANCE = Argument("input_variance", ("inputs",), optional=True)
INPUT_COVARIANCE = Argument("input_covariance", ("inputs", "inputs"), optional=True)
MEAN = Argument("mean", ("outputs",), Role.RESULT)
VARIANCE = Argument("variance", ("outputs",), Role.VARIANCE)
COVARIANCE = Argument("covariance", ("outputs", "outputs"), Role.VARIANCE)
JACOBIAN = Argument("jacobian", ("outputs", "inputs"), Role.RESULT, optional=True)
STATE = Argument("state", ("state",), Role.STATE)

PREDICT = Signature(
    "predict",
    (X, MEAN, VARIANCE),
    Planner.predict,
    "Writes the mean and the variance of each output, and returns the status.",
)
LINEARIZE = Signature(
    "linearize",
    (X, INPUT_COVARIANCE, MEAN, COVARIANCE, JACOBIAN),
    Planner.linearize,
    "Gives the outputs' covariance and the expected Jacobian (outputs by inputs), as row-major matrices."
    " input_covariance is the sensor noise. It may be NULL, and so may jacobian.",
)
LINEARIZE_WITH_VARIANCE = replace(
    LINEARIZE,
    arguments=(X, INPUT_VARIANCE, *LINEARIZE.arguments[1:]),
    plan=partial(Planner.linearize, takes_variance=True),
)
"""The Numba predictor also takes independent noise as a vector, which is cheaper than a matrix."""
STEP = Signature(
    "step",
    (X, MEAN, VARIANCE, STATE),
    Planner.step,
    "Takes the next row of a run. Writes the mean and the variance of each output, advances the state, and returns the"
    " status. A step that is NOT_FINITE leaves the state as it was.",
)
STEP_COVARIANCE = Signature("step_covariance", (X, MEAN, COVARIANCE, STATE), Planner.step_covariance)


def numba_signatures(bundle: Bundle) -> tuple[Signature, Signature]:
    """Return the entry point that gives variances, and the one that gives a covariance matrix."""
    return (STEP, STEP_COVARIANCE) if bundle.network.has_state else (PREDICT, LINEARIZE_WITH_VARIANCE)


def c_signatures(bundle: Bundle, *, predict_only: bool = False) -> list[Signature]:
    """List the entry points of a header. The first is the control loop's, and PREDICT_ONLY leaves out the others."""
    if bundle.network.has_state:
        return [STEP]
    return [PREDICT] if predict_only else [PREDICT, LINEARIZE]
