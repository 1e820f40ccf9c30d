"""What passes between the layers of a plan: signals on the way forward, and sensitivities on the way back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from edgemp.compiler.plan.steps import Place


@dataclass(frozen=True)
class Signal:
    """A node's rows. There is no variance until the first noise."""

    mean: Place
    variance: Place | None = None
    odds: float | None = None
    """If the variance is known to be this multiple of the mean's square."""


@dataclass(frozen=True)
class Sensitivity:
    """One row per output, of its slope and its curvature in each of a node's units."""

    slopes: Place
    curvatures: Place | None = None


Gather = Callable[[Place, Place], None]
"""Takes the outputs' slopes in independent noises, and those noises' variances. Adds their effect to the spread."""


class Feature(NamedTuple):
    """What a layer offers to a refinement's correction."""

    values: Place
    noise: Place | None = None
    """A column of the variance that the layer adds, if the values are to be taken relative to it."""


@dataclass(frozen=True)
class Passage:
    """What a layer's planner gives."""

    signal: Signal
    back: Callable[[Sensitivity, Gather], list[Sensitivity]]
    """Plans the sensitivity to each source from that to the layer. It is called only where there is a variance."""
    feature: Feature | None = None
