"""Plan `mc`: what no noise reaches is computed once, and the rest for several samples at a time."""

from collections.abc import Mapping
from dataclasses import replace

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.channels import at_every_position
from edgemp.compiler.plan.layers.signals import Signal
from edgemp.compiler.plan.methods.tail import run_tail
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, Spread
from edgemp.compiler.plan.steps import Place
from edgemp.graph import draws, structure
from edgemp.graph.layers import Convolution, Dropout, Node, Pool
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.rules.basic import units, vectors
from edgemp.rules.methods import sampling


def rows_at_once(builder: PlanBuilder, network: Network, method: Method, sensor_noise: bool) -> int:
    """A feature map's positions share their weights already, and several samples of it would only take memory."""
    samples_maps = any(isinstance(node, Convolution | Pool) for node in structure.noisy_nodes(network, sensor_noise))
    rounds = -(-method.samples // (1 if samples_maps else builder.instruction_set.batch_rows))
    return -(-method.samples // rounds)


def sample(
    builder: PlanBuilder,
    network: Network,
    tail: Network | None,
    method: Method,
    request: Request,
    particles: Mapping[Node, tuple[Place, Place]] | None = None,
) -> Estimate:
    """`particles` gives each noisy state a row for each sample: where to read it, and where to write the next."""
    noise, sites, outputs = request.noise, network.every(Dropout), (tail or network).output.width
    noisy, particles = structure.noisy_nodes(network, noise is not None), particles or {}
    rows = rows_at_once(builder, network, method, noise is not None)

    sweep = request.sweep(builder, network, None)
    sweep.forward(node for node in network.nodes if node not in noisy)
    factor = _noise_factor(builder, noise)

    mean, spread = builder.zeros("average", outputs), Spread.zeros(builder, outputs, request.full)
    with builder.repeat("sample", method.samples, rows) as first:
        if noise:
            normals = builder.buffer("normals", request.x.width, rows)
            key = _key(builder, "sensor", method.seed, draws.SENSOR_STREAM, request.salt)
            builder.call(sampling.draw_normals, rows, normals.width, normals.stride, key, first, normals)
            sweep.signals[network.input] = Signal(_scattered(builder, request.x, noise, factor, normals))
        for state, (present, _) in particles.items():
            sweep.signals[state] = Signal(replace(present.row(first), rows=rows))
        for node in network.nodes:
            if isinstance(node, Dropout):
                key = _key(builder, builder.label(node), method.seed, sites.index(node), request.salt)
                sweep.signals[node] = Signal(_dropped(builder, node, key, first, rows, sweep.signals[node.source].mean))
            sweep.forward([node])
        for state, (_, following) in particles.items():
            update = sweep.signals[network.updates[state]].mean
            builder.call(vectors.copy, rows, update.width, update, update.step, following.row(first), following.stride)
        samples = sweep.signals[network.output]
        builder.call(
            sampling.tally,
            rows=rows,
            outputs=outputs,
            stride=mean.stride,
            first=first,
            limit=method.samples,
            weight=1 / (method.samples - 1),
            samples=(run_tail(builder, tail, samples).signals[tail.output] if tail else samples).mean,
            full=spread.full,
            mean=mean,
            spread=spread.values,
        )
    return Estimate(mean, spread)


def _dropped(builder: PlanBuilder, node: Dropout, key: Place, first: int, rows: int, x: Place) -> Place:
    """The masks of channels are drawn on ones, and then multiply each position."""
    source = builder.filled("ones", 1, node.masks) if node.drops_channels else x
    y = builder.buffer("samples", node.masks, rows)
    builder.call(sampling.drop_at_random, rows, y.width, y.stride, node.rate, key, first, source, source.step, y)
    if not node.drops_channels:
        return y
    return builder.map("samples", units.times, at_every_position(builder, "masks", y, node.width), x)


def _key(builder: PlanBuilder, owner: str, seed: int, stream: int, salt: Place | None) -> Place:
    key = builder.constant(f"{owner}_random_key", divmod(draws.stream_key(seed, stream), 2**16), layout=seed)
    return builder.map("salted_key", units.plus, key, salt) if salt else key


def _noise_factor(builder: PlanBuilder, noise: SensorNoise | None) -> Place | None:
    if noise is None or noise.matrix is None:
        return None
    with builder.when_given(noise.matrix):
        factor = builder.zeros("noise_factor", noise.variance.width, noise.variance.width)
        builder.call(sampling.cholesky, factor.width, factor.stride, noise.matrix, factor)
    return factor


def _scattered(builder: PlanBuilder, x: Place, noise: SensorNoise, factor: Place | None, normals: Place) -> Place:
    rows, points = normals.rows, builder.buffer("noisy_inputs", x.width, normals.rows)

    def correlated(_: Place) -> None:
        assert factor
        builder.call(sampling.scatter_correlated, rows, x.width, x.stride, x, factor, normals, points)

    def independent() -> None:
        builder.call(sampling.scatter_independent, rows, x.stride, x, noise.variance, normals, points)

    noise.dispatch(builder, correlated, independent)
    return points
