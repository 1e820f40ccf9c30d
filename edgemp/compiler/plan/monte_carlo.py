"""Plan `mc`: what no noise reaches is computed once, and the rest for several samples at a time."""

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, Spread
from edgemp.compiler.plan.signals import Signal
from edgemp.compiler.plan.steps import Place
from edgemp.compiler.plan.sweeps import Sweep
from edgemp.compiler.plan.tail import run_tail
from edgemp.graph import draws, structure
from edgemp.graph.layers import Dropout
from edgemp.graph.network import Network
from edgemp.methods import Method
from edgemp.rules import sampling, units


def sample(builder: PlanBuilder, network: Network, tail: Network | None, method: Method, request: Request) -> Estimate:
    noise, sites, outputs = request.noise, network.every(Dropout), (tail or network).output.width
    noisy = structure.downstream(network, [network.input] if noise else sites)
    rounds = -(-method.samples // builder.instruction_set.batch_rows)
    rows = -(-method.samples // rounds)

    sweep = Sweep(builder, network, {network.input: Signal(request.x)})
    sweep.forward(node for node in network.nodes if node not in noisy)
    factor = _noise_factor(builder, noise)

    mean, spread = builder.zeros("average", outputs), Spread.zeros(builder, outputs, request.full)
    with builder.repeat("sample", method.samples, rows) as first:
        if noise:
            normals = builder.buffer("normals", request.x.width, rows)
            key = _key(builder, "sensor", method.seed, draws.SENSOR_STREAM, request.salt)
            builder.call(sampling.draw_normals, rows, normals.width, normals.stride, key, first, normals)
            sweep.signals[network.input] = Signal(_scattered(builder, request.x, noise, factor, normals))
        for node in network.nodes:
            if isinstance(node, Dropout):
                key = _key(builder, builder.label(node), method.seed, sites.index(node), request.salt)
                x, y = sweep.signals[node.source].mean, builder.buffer("samples", node.width, rows)
                builder.call(sampling.drop_at_random, rows, y.width, y.stride, node.rate, key, first, x, x.step, y)
                sweep.signals[node] = Signal(y)
            sweep.forward([node])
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


def _key(builder: PlanBuilder, owner: str, seed: int, stream: int, salt: Place | None) -> Place:
    key = builder.constant(f"{owner}_random_key", divmod(draws.stream_key(seed, stream), 2**16), layout=seed)
    return builder.map("salted_key", units.plus, key, salt) if salt else key


def _noise_factor(builder: PlanBuilder, noise: SensorNoise | None) -> Place | None:
    if noise is None or noise.covariance is None:
        return None
    with builder.when_given(noise.covariance):
        factor = builder.zeros("noise_factor", noise.variance.width, noise.variance.width)
        builder.call(sampling.cholesky, factor.width, factor.stride, noise.covariance, factor)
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
