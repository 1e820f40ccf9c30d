"""Plan a network's tail: on samples, or on fixed points that have the trunk's moments."""

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.signals import Signal
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.request import Estimate, Request, Spread
from edgemp.compiler.plan.steps import Place
from edgemp.graph import draws
from edgemp.graph.layers import Softmax
from edgemp.graph.network import Network
from edgemp.rules.basic import vectors
from edgemp.rules.methods import sampling


def run_tail(builder: PlanBuilder, tail: Network, x: Signal) -> Sweep:
    sweep = Sweep(builder, tail, {tail.input: x})
    sweep.forward(tail.nodes)
    return sweep


def through_tail(builder: PlanBuilder, tail: Network, request: Request, trunk: Estimate, noisy: bool) -> Estimate:
    sampled = run_tail(builder, tail, Signal(fixed_points(builder, trunk) if noisy else trunk.mean))
    results = sampled.signals[tail.output].mean
    count, outputs = results.rows, results.width
    mean, spread = builder.zeros("mean", outputs), Spread.zeros(builder, outputs, request.full)
    builder.call(
        sampling.tally, count, outputs, results.stride, 0, count, 1 / count, results, spread.full, mean, spread.values
    )
    if not request.jacobian or trunk.jacobian is None:
        return Estimate(mean, spread)
    with builder.when_given(request.jacobian_if):
        # Slopes are taken at the mean, but a softmax's are averaged over the points.
        at_mean = run_tail(builder, tail, Signal(trunk.mean, builder.filled("zeros", 0, trunk.mean.width)))
        at_mean.layer_plans |= {softmax: sampled.layer_plans[softmax] for softmax in tail.every(Softmax)}
        slopes, inner = at_mean.backward(lambda *_: None), trunk.jacobian
        assert slopes
        jacobian = builder.buffer("jacobian", inner.width, outputs)
        builder.call(vectors.multiply, outputs, slopes.width, slopes, slopes.stride, inner, inner.stride, jacobian)
    return Estimate(mean, spread, jacobian)


def fixed_points(builder: PlanBuilder, trunk: Estimate) -> Place:
    width, stride = trunk.mean.width, trunk.mean.stride
    normals = builder.constant("normal_points", draws.normal_points(width), layout=width)
    points, factor = builder.buffer("points", width, normals.rows), builder.zeros("factor", width, width)
    builder.call(sampling.cholesky, width, stride, trunk.spread.values, factor)
    builder.call(sampling.scatter_correlated, points.rows, width, stride, trunk.mean, factor, normals, points)
    return points
