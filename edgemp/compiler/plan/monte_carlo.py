"""Plan `mc`: what no noise reaches is computed once, and the rest for several samples at a time."""

from edgemp.compiler.language.ir import Expression
from edgemp.compiler.plan.builder import Builder
from edgemp.compiler.plan.forward import Forward, Signal
from edgemp.compiler.plan.moments import apply_softmax
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, new_spread
from edgemp.graph import draws, structure
from edgemp.graph.layers import Dropout, Node
from edgemp.graph.network import Network
from edgemp.graph.structure import SoftmaxHead
from edgemp.methods import Method
from edgemp.rules import sampling, vectors


def sample(builder: Builder, network: Network, heads: list[SoftmaxHead], method: Method, request: Request) -> Estimate:
    noise = request.noise
    sites, output = network.every(Dropout), network.output
    noisy = structure.downstream(network, [network.input] if noise else sites or [output])
    rounds = -(-method.samples // builder.instruction_set.batch_rows)
    rows = -(-method.samples // rounds)

    prefix = Forward(builder, {network.input: Signal(request.x)})
    prefix.run(node for node in network.nodes if node not in noisy)
    sampled = Forward(builder, {}, rows)
    for node in network.nodes:
        if node not in noisy and noisy.intersection(network.consumers[node]):
            sampled.signals[node] = Signal(_repeated(builder, node, prefix.signals[node].mean, rows))
    factor = _noise_factor(builder, network.input, noise)

    mean, spread = builder.rows(output, "average", cleared=True), new_spread(builder, network, request.full)
    with builder.repeat("sample", method.samples, rows) as first:
        if noise:
            x = _noisy_inputs(builder, network.input, request.x, noise, factor, method.seed, first, rows)
            sampled.signals[network.input] = Signal(x)
        for node in network.nodes:
            if isinstance(node, Dropout):
                key, dropped = _key(builder, method.seed, sites.index(node)), builder.rows(node, "samples", rows)
                sizes, x = (rows, node.width, builder.stride(node)), sampled.signals[node.source].mean
                builder.call(sampling.drop_at_random, *sizes, node.rate, key, first, x, dropped)
                sampled.signals[node] = Signal(dropped)
            elif node in noisy:
                sampled.run([node])
        samples = apply_softmax(builder, output, heads, rows, sampled.signals[output].mean)
        counts = rows, output.width, builder.stride(output), first, method.samples, 1 / (method.samples - 1)
        builder.call(sampling.tally, *counts, samples, request.full, mean, spread)
    return Estimate(mean, spread)


def _key(builder: Builder, seed: int, stream: int) -> Expression:
    return builder.constant("random_key", divmod(draws.stream_key(seed, stream), 2**16))


def _repeated(builder: Builder, node: Node, values: Expression, rows: int) -> Expression:
    copies, stride = builder.rows(node, "copies", rows), builder.stride(node)
    builder.call(vectors.copy, rows, stride, values, 0, copies, stride)
    return copies


def _noise_factor(builder: Builder, node: Node, noise: SensorNoise | None) -> Expression | None:
    if noise is None or noise.covariance is None:
        return None
    with builder.when_given(noise.covariance):
        factor = builder.rows(node, "factor", node.width, cleared=True)
        builder.call(sampling.cholesky, node.width, builder.stride(node), noise.covariance, factor)
    return factor


def _noisy_inputs(
    builder: Builder,
    node: Node,
    x: Expression,
    noise: SensorNoise,
    factor: Expression | None,
    seed: int,
    first: Expression,
    rows: int,
) -> Expression:
    normals, points, stride = (
        builder.rows(node, "normals", rows),
        builder.rows(node, "samples", rows),
        builder.stride(node),
    )
    builder.call(
        sampling.draw_normals, rows, node.width, stride, _key(builder, seed, draws.SENSOR_STREAM), first, normals
    )
    noise.dispatch(
        builder,
        lambda _: builder.call(sampling.scatter_correlated, rows, node.width, stride, x, factor, normals, points),
        lambda: builder.call(sampling.scatter_independent, rows, stride, x, noise.variance, normals, points),
    )
    return points
