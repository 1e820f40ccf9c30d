"""Plan a final softmax: on samples, or on fixed points that have the logits' moments."""

from dataclasses import replace

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.request import Estimate, Request, Spread
from edgemp.compiler.plan.steps import Place
from edgemp.graph import draws
from edgemp.graph.structure import SoftmaxHead
from edgemp.rules import sampling, softmax, vectors


def apply_softmax(builder: PlanBuilder, heads: list[SoftmaxHead], logits: Place) -> Place:
    if not heads:
        return logits
    results = builder.buffer("softmax", logits.width, logits.rows)
    builder.call(vectors.copy, 1, logits.size, logits, 0, results, 0)
    for head in heads:
        scratch, ends = builder.zeros("exponentials", head.width), (logits + head.start, results + head.start)
        builder.call(softmax.softmax, logits.rows, head.width, logits.stride, head.log, ends[0], scratch, ends[1])
    return results


def through_softmax(
    builder: PlanBuilder, heads: list[SoftmaxHead], request: Request, logits: Estimate, noisy: bool
) -> Estimate:
    points, outputs, stride = logits.mean, logits.mean.width, logits.mean.stride
    if noisy:
        normals = builder.constant("normal_points", draws.normal_points(outputs))
        points, factor = builder.buffer("points", outputs, normals.rows), builder.zeros("factor", outputs, outputs)
        builder.call(sampling.cholesky, outputs, stride, logits.spread.values, factor)
        builder.call(sampling.scatter_correlated, points.rows, outputs, stride, logits.mean, factor, normals, points)
    results, count = apply_softmax(builder, heads, points), points.rows
    mean, spread = builder.zeros("mean", outputs), Spread.zeros(builder, outputs, request.full)
    builder.call(sampling.tally, count, outputs, stride, 0, count, 1 / count, results, spread.full, mean, spread.values)
    if not request.jacobian or logits.jacobian is None:
        return Estimate(mean, spread)
    with builder.when_given(request.jacobian_if):
        jacobian = builder.buffer("jacobian", logits.jacobian.width, outputs)
        builder.call(vectors.copy, 1, jacobian.size, logits.jacobian, 0, jacobian, 0)
        if any(head.log for head in heads):
            results = apply_softmax(builder, [replace(head, log=False) for head in heads], points)
        for head in heads:
            builder.call(
                softmax.softmax_jacobian,
                rows=count,
                width=head.width,
                stride=stride,
                log=head.log,
                probabilities=results + head.start,
                inputs=jacobian.stride,
                slopes_in=logits.jacobian.row(head.start),
                slopes_out=jacobian.row(head.start),
            )
    return Estimate(mean, spread, jacobian)
