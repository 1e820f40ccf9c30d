"""Plan the guard's distances."""

from edgemp.bundle.guard import FARTHEST, Distance
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.request import Request
from edgemp.compiler.plan.signals import Signal
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.compiler.plan.sweeps import Sweep
from edgemp.graph import structure
from edgemp.graph.network import Network
from edgemp.rules import guard as rules
from edgemp.rules import vectors


def sweep_to_hidden(builder: PlanBuilder, network: Network, x: Place, noise: Place | None) -> Place:
    sweep = Sweep(builder, network, {network.input: Signal(x, noise)})
    sweep.forward(network.nodes)
    return sweep.signals[structure.hidden_layer(network)].mean


def hidden_vector(
    builder: PlanBuilder, network: Network, request: Request, frozen_noise: Place | None, swept: Place | None
) -> Place:
    """The vector that the guard was fitted on. The estimate has `swept` it already, unless the call brought noise."""
    if swept is None:
        return sweep_to_hidden(builder, network, request.x, frozen_noise)
    if request.noise is None or request.noise.variance == frozen_noise:
        return swept
    hidden = builder.buffer("hidden", swept.width)
    with builder.when(vectors.differs, request.x.width, request.noise.variance, frozen_noise):
        again = sweep_to_hidden(builder, network, request.x, frozen_noise)
        builder.call(vectors.copy, 1, hidden.size, again, 0, hidden, 0)
    with builder.otherwise():
        builder.call(vectors.copy, 1, hidden.size, swept, 0, hidden, 0)
    return hidden


def check_distance(builder: PlanBuilder, name: str, table: Distance, z: Place) -> Place:
    """Returns a row for each of `z`'s, which holds its distance."""
    clusters, rank, width = table.projection.shape
    centre, scale, limit = (
        builder.constant(f"{name}_{part}", getattr(table, part)) for part in ("centre", "scale", "limit")
    )
    steps = None if table.steps is None else table.steps.ravel()
    matrix = Matrix(f"{name}_projection", table.projection.reshape(-1, width), table.shift.ravel(), steps)
    projected = builder.product("projected", matrix, builder.map("standardised", rules.standardise, z, centre, scale))
    distance = builder.buffer("distance", 1, z.rows)
    with builder.repeat("row", z.rows) as row:
        builder.check(rules.guard_distance, clusters, rank, FARTHEST, limit, projected.row(row), distance.row(row))
    return distance
