"""What passes between the layers of a plan: signals on the way forward, and sensitivities on the way back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from edgemp.compiler.plan.steps import Place


@dataclass(frozen=True)
class Signal:
    """A signal holds a node's means and variances. There is no variance until the first noise."""

    mean: Place
    variance: Place | None = None
    odds: float | None = None
    """If this is set, the variance is known to be this multiple of the mean's square."""


@dataclass(frozen=True)
class Sensitivity:
    """It has a row for each output, of its slope and its curvature in each of a node's units."""

    slopes: Place
    curvatures: Place | None = None


AddNoise = Callable[[Place, Place], None]
"""It takes the outputs' slopes in independent noises, and those noises' variances, and adds to the spread."""


class Feature(NamedTuple):
    """A layer offers this to a refinement's correction."""

    values: Place
    noise: Place | None = None
    """If the values are to be taken relative to the variance that the layer adds, this is a column of it."""


@dataclass(frozen=True)
class LayerPlan:
    """A layer's planner returns this."""

    signal: Signal
    back: Callable[[Sensitivity, AddNoise], list[Sensitivity]]
    """It plans each source's sensitivity from the layer's. It is called only where there is a variance."""
    feature: Feature | None = None
