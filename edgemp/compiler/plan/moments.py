"""Plan the methods that propagate moments: `diagonal`, `adjoint` and `skew`, and `plain` with them."""

from dataclasses import replace

import numpy as np

from edgemp.compiler.language.ir import Expression
from edgemp.compiler.language.operators import offset
from edgemp.compiler.plan.backward import Backward
from edgemp.compiler.plan.builder import Builder, row
from edgemp.compiler.plan.forward import Forward, Signal
from edgemp.compiler.plan.request import Estimate, Request, new_spread
from edgemp.graph import draws, structure
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, LayerNorm, Node
from edgemp.graph.network import Network
from edgemp.graph.structure import InputCases, SoftmaxHead
from edgemp.rules import cases as case_rules
from edgemp.rules import sampling, softmax, vectors


def estimate(builder: Builder, logits: Network, heads: list[SoftmaxHead], method: str, request: Request) -> Estimate:
    noisy = bool(logits.every(Dropout)) or request.noise is not None
    inner = replace(request, full=request.full or (noisy and bool(heads)))
    cases = structure.input_cases(logits) if method == "skew" else None
    result = _enumerate(builder, logits, cases, inner) if cases else _sweep(builder, logits, method, inner, {})
    return _through_softmax(builder, logits, heads, request, result, noisy) if heads else result


def diagonal_is_exact(network: Network, noisy_inputs: bool) -> bool:
    """Whether the forward variances need no correction: linear after the noise, and with no correlated units summed."""
    noisy = structure.downstream(network, [network.input] if noisy_inputs else network.every(Dropout))
    correlated: set[Node] = set()
    for node in network.nodes:
        sources = [source for source in node.sources if source in noisy]
        if sources and isinstance(node, Activation | LayerNorm):
            return False
        if (isinstance(node, Add) and len(sources) > 1) or (isinstance(node, Dense) and node.source in correlated):
            return False
        mixes = isinstance(node, Dense) or (isinstance(node, Concat) and len(sources) > 1)
        if sources and (mixes or correlated.intersection(sources)):
            correlated.add(node)
    return True


def _sweep(
    builder: Builder, network: Network, method: str, request: Request, masks: dict[Node, Expression]
) -> Estimate:
    noise, outputs = request.noise, network.output.width
    exact = not (request.full or request.jacobian) and diagonal_is_exact(network, noise is not None)
    corrects = method in ("adjoint", "skew") and not exact
    variance = noise.variance if noise else None
    if variance is None and request.jacobian:
        variance = builder.constant("zeros", np.zeros(network.input.width))
    forward = Forward(builder, {network.input: Signal(request.x, variance)}, keeps=corrects or request.jacobian)
    forward.masks = masks
    if corrects:
        forward.blocks = structure.droq_blocks(network, next(iter(masks), None))
    if corrects and method == "skew":
        forward.curved = structure.downstream(network, [node for node in network.every(Dropout) if node not in masks])
    forward.run(network.nodes)
    output = forward.signals[network.output]
    if corrects:
        spread = new_spread(builder, network, request.full)
        jacobian = Backward(forward, network, spread, request.full).run()
        if noise and jacobian:
            noise.add_to(builder, network, jacobian, request.full, spread)
        return Estimate(output.mean, spread, jacobian)
    jacobian = None
    if request.jacobian:
        with builder.when_given(request.jacobian_if):
            jacobian = Backward(forward, network, None, request.full).run()
    if output.variance and not request.full:
        return Estimate(output.mean, output.variance, jacobian)
    spread = new_spread(builder, network, request.full)
    if output.variance:
        builder.call(vectors.copy, outputs, 1, output.variance, 1, spread, outputs + 1)
    return Estimate(output.mean, spread, jacobian)


def _enumerate(builder: Builder, network: Network, cases: InputCases, request: Request) -> Estimate:
    output, dropout, count, slots = network.output, cases.dropout, len(cases.dropped), len(cases.dropped[-1])
    table = builder.constant("dropped_inputs", [(*units, *[-1] * slots)[:slots] for units in cases.dropped], pad=False)
    weights = builder.constant("case_weights", cases.weights)
    means, spread = builder.rows(output, "case_means", count), new_spread(builder, network, request.full)
    jacobian = builder.rows(network.input, "jacobian", output.width, cleared=True) if request.jacobian else None
    with builder.repeat("mask_case", count) as case:
        mask, weight = builder.rows(dropout, "mask"), offset(weights, case)
        builder.call(case_rules.case_mask, builder.stride(dropout), dropout.rate, slots, row(table, case, slots), mask)
        result = _sweep(builder, network, "skew", request, {dropout: mask})
        stride = builder.stride(output)
        builder.call(vectors.copy, 1, stride, result.mean, 0, row(means, case, stride), 0)
        builder.call(vectors.add_weighted, output.width ** (2 if request.full else 1), weight, result.spread, spread)
        if jacobian:
            builder.call(vectors.add_weighted, jacobian.size, weight, result.jacobian, jacobian)
    mean, spread_weights = builder.rows(output, "mean"), builder.constant("case_weights", cases.spread_weights)
    builder.call(
        case_rules.mix_cases,
        *(count, output.width, stride, weights, spread_weights, cases.about_mean, means, request.full, mean, spread),
    )
    return Estimate(mean, spread, jacobian)


def apply_softmax(
    builder: Builder, output: Node, heads: list[SoftmaxHead], rows: int, logits: Expression
) -> Expression:
    if not heads:
        return logits
    stride, results = builder.stride(output), builder.rows(output, "softmax", rows)
    builder.call(vectors.copy, 1, rows * stride, logits, 0, results, 0)
    for head in heads:
        scratch = builder.buffer("exponentials", head.width, cleared=True)
        ends = offset(logits, head.start), scratch, offset(results, head.start)
        builder.call(softmax.softmax, rows, head.width, stride, head.log, *ends)
    return results


def _through_softmax(
    builder: Builder, network: Network, heads: list[SoftmaxHead], request: Request, logits: Estimate, noisy: bool
) -> Estimate:
    """Average over fixed points that have the logits' mean and covariance."""
    output, stride = network.output, builder.stride(network.output)
    count, points = 1, logits.mean
    if noisy:
        normals = draws.normal_points(output.width)
        count, points = len(normals), builder.rows(output, "points", len(normals))
        factor = builder.rows(output, "factor", output.width, cleared=True)
        builder.call(sampling.cholesky, output.width, stride, logits.spread, factor)
        table = builder.constant("normal_points", normals)
        builder.call(sampling.scatter_correlated, count, output.width, stride, logits.mean, factor, table, points)
    results = apply_softmax(builder, output, heads, count, points)
    mean, spread = builder.rows(output, "mean", cleared=True), new_spread(builder, network, request.full)
    builder.call(sampling.tally, count, output.width, stride, 0, count, 1 / count, results, request.full, mean, spread)
    if not request.jacobian or logits.jacobian is None:
        return Estimate(mean, spread)
    with builder.when_given(request.jacobian_if):
        inputs, jacobian = builder.stride(network.input), builder.rows(network.input, "jacobian", output.width)
        builder.call(vectors.copy, 1, jacobian.size, logits.jacobian, 0, jacobian, 0)
        if any(head.log for head in heads):
            results = apply_softmax(builder, output, [replace(head, log=False) for head in heads], count, points)
        for head in heads:
            ends = offset(logits.jacobian, head.start * inputs), offset(jacobian, head.start * inputs)
            probabilities = offset(results, head.start)
            builder.call(softmax.softmax_jacobian, count, head.width, stride, head.log, probabilities, inputs, *ends)
    return Estimate(mean, spread, jacobian)
