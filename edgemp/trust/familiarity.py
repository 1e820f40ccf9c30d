"""Measure the guard's distances on many rows, from the vectors that the compiled guard sees."""

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.guard import Distance
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.fitted.guard import summed_over, sweep_to_hidden
from edgemp.compiler.plan.methods.members import swept_network
from edgemp.compiler.plan.request import frozen_noise
from edgemp.compiler.plan.state.stepper import Stepper
from edgemp.compiler.plan.steps import Place
from edgemp.methods import Method
from edgemp.reference.guard import distance
from edgemp.support.arrays import Float32, Float64
from edgemp.trust.probing import LogProbe
from edgemp.trust.screening import RowNumbers, ScreenedLog

_FLOATS_AT_ONCE = 2**21
_FLOATS_READ_AT_ONCE = 2**26


def hidden_vectors(bundle: Bundle, layer: int = 0, positions: int = 1, *, uncertain: bool = True) -> LogProbe:
    """Read the hidden distance's vectors: for the methods that give a variance, or else for `plain`."""

    def plan(builder: PlanBuilder, x: Place, stepper: Stepper | None = None) -> list[Place]:
        if stepper:
            return [stepper.watched()]
        variance = frozen_noise(builder, bundle.input_variance if uncertain else None)
        trunk = swept_network(bundle.network.members[0], uncertain).trunk
        return [summed_over(builder, positions, sweep_to_hidden(builder, trunk, layer, x, variance))]

    return LogProbe(bundle, Method("plain"), plan)


def hidden_distances(bundle: Bundle, log: ScreenedLog, rows: RowNumbers) -> Float64:
    """Measure these rising `rows` of a log. The distance is 0 while a fresh state settles."""
    assert bundle.guard is not None
    table = bundle.guard.hidden
    probe = hidden_vectors(bundle, table.layer, table.positions)
    parts = np.array_split(rows, 1 + len(rows) * len(table.centre) // _FLOATS_READ_AT_ONCE)
    found = np.concatenate([distances(table, probe.at(log, part)) for part in parts])
    return np.where(log.ages(rows) < bundle.guard.settling, 0, found)


def distances(table: Distance, vectors: Float32) -> Float64:
    step = max(_FLOATS_AT_ONCE // (len(table.centre) + table.shift.size), 1)
    return np.concatenate([distance(table, vectors[at : at + step]) for at in range(0, len(vectors), step)])
