"""Plan the guard's ranges and distances."""

import numpy as np

from edgemp.bundle.guard import FARTHEST, Distance
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.channels import channel_sums
from edgemp.compiler.plan.layers.signals import Signal
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.request import Request
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.graph import structure
from edgemp.graph.input_channels import InputChannels
from edgemp.graph.network import Network
from edgemp.rules.basic import units, vectors
from edgemp.rules.fitted import guard as rules
from edgemp.support.arrays import Float32

_WIDEST_SCALES = 100


def magnifies_small_units(table: Distance) -> bool:
    """Fixed point keeps too few digits of a unit that is far below the others. A new fit in int8 magnifies none."""
    scales = table.scale[table.scale > 0]
    return bool(scales.max(initial=0) > _WIDEST_SCALES * scales.min(initial=np.inf))


def check_range(builder: PlanBuilder, channels: InputChannels, bounds: tuple[Float32, Float32], x: Place) -> None:
    """Store one range for each channel, where its inputs share it."""
    shared = np.array(bounds)[:, [channel.start for channel in channels.members]]
    if not channels.are_grouped or not np.array_equal(shared[:, channels.of_input], bounds):
        low, high = map(builder.constant, ("input_low", "input_high"), bounds)
        builder.check(rules.guard_inputs, x.width, low, high, x)
        return
    low, high = map(builder.constant, ("input_low", "input_high"), shared)
    layout = [(each.start, len(range(x.width)[each]), each.step) for each in channels.members]
    builder.check(rules.guard_channels, len(layout), builder.constant("channel_layout", np.ravel(layout)), low, high, x)


def summed_over(builder: PlanBuilder, positions: int, z: Place) -> Place:
    return z if positions == 1 else channel_sums(builder, "features", z.width // positions, z)


def sweep_to_hidden(builder: PlanBuilder, network: Network, layer: int, x: Place, noise: Place | None) -> Place:
    sweep = Sweep(builder, network, {network.input: Signal(x, noise)})
    sweep.forward(network.nodes)
    return sweep.signals[structure.readable_layers(network)[layer]].mean


def hidden_vector(
    builder: PlanBuilder,
    network: Network,
    layer: int,
    request: Request,
    frozen_noise: Place | None,
    sweep: Sweep | None,
) -> Place:
    """The vector that the guard was fitted on. The estimate has swept it already, unless the call brought noise."""
    if sweep is None:
        return sweep_to_hidden(builder, network, layer, request.x, frozen_noise)
    swept = sweep.signals[structure.readable_layers(network)[layer]].mean
    if request.noise is None or request.noise.variance == frozen_noise:
        return swept
    hidden = builder.buffer("hidden", swept.width)
    with builder.when(vectors.differs, request.x.width, request.noise.variance, frozen_noise):
        again = sweep_to_hidden(builder, network, layer, request.x, frozen_noise)
        builder.call(vectors.copy, 1, hidden.size, again, 0, hidden, 0)
    with builder.otherwise():
        builder.call(vectors.copy, 1, hidden.size, swept, 0, hidden, 0)
    return hidden


def check_distance(builder: PlanBuilder, name: str, table: Distance, z: Place, gate: Place | None = None) -> Place:
    """Return a row for each of `z`'s, which holds its distance. A `gate` of zeros makes that 0, in the same time."""
    clusters, rank, width = table.projection.shape
    z = summed_over(builder, table.positions, z)
    centre, scale, limit = (
        builder.constant(f"{name}_{part}", getattr(table, part)) for part in ("centre", "scale", "limit")
    )
    scales = None if table.scales is None else table.scales.ravel()
    matrix = Matrix(f"{name}_projection", table.projection.reshape(-1, width), table.shift.ravel(), scales)
    projected = builder.product("projected", matrix, builder.map("standardised", rules.standardise, z, centre, scale))
    if gate:
        projected = builder.map("projected", units.times, projected, gate)
    distance = builder.buffer("distance", 1, z.rows)
    with builder.repeat("row", z.rows) as row:
        distances = builder.buffer("distances", clusters)
        builder.call(rules.cluster_distances, clusters, rank, projected.row(row), distances)
        builder.check(rules.guard_distance, clusters, FARTHEST, limit, distances, distance.row(row))
    return distance
