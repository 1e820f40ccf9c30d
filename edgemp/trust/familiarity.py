"""What the compiled guard sees, for many rows."""

from collections.abc import Callable

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.guard import Distance
from edgemp.compiler.numba.probe import Probe
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.guard import sweep_to_hidden
from edgemp.compiler.plan.members import swept_network
from edgemp.compiler.plan.request import frozen_noise
from edgemp.compiler.plan.steps import Place
from edgemp.reference.guard import distance
from edgemp.support.arrays import Float32, Float64

_FLOATS_AT_ONCE = 2**21


def hidden_vectors(bundle: Bundle, *, uncertain: bool = True) -> Callable[[Float32], Float32]:
    """From rows to the vectors of the hidden distance: for the methods that give a variance, or else for `plain`."""

    def plan(builder: PlanBuilder, x: Place) -> list[Place]:
        variance = frozen_noise(builder, bundle.input_variance if uncertain else None)
        return [sweep_to_hidden(builder, swept_network(bundle.network.members[0], uncertain).trunk, x, variance)]

    return Probe([bundle.inputs], plan)


def distances(table: Distance, rows: Float32, vectors: Callable[[Float32], Float32] = np.asarray) -> Float64:
    step = _FLOATS_AT_ONCE // (len(table.centre) + table.shift.size)
    return np.concatenate([distance(table, vectors(rows[at : at + step])) for at in range(0, len(rows), step)])
