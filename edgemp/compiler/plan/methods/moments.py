"""Plan the methods that propagate moments: `diagonal`, `adjoint` and `skew`, and `plain` with them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.fitted.correction import Corrector
from edgemp.compiler.plan.layers.channels import at_every_position
from edgemp.compiler.plan.methods.tail import through_tail
from edgemp.compiler.plan.request import Estimate, Request, Spread
from edgemp.compiler.plan.steps import Place
from edgemp.graph import structure
from edgemp.graph.layers import Concat, Dropout, Node, traits_of
from edgemp.graph.network import Network
from edgemp.graph.structure import InputCases
from edgemp.methods import Traits
from edgemp.rules.basic import vectors
from edgemp.rules.methods import cases as case_rules


def estimate(
    builder: PlanBuilder,
    trunk: Network,
    tail: Network | None,
    traits: Traits,
    request: Request,
    corrector: Corrector | None = None,
) -> Estimate:
    noisy = bool(trunk.every(Dropout)) or request.noise is not None
    cases = structure.input_cases(trunk) if traits.skewed else None

    def raw(asked: Request) -> Estimate:
        return _enumerate(builder, trunk, traits, cases, asked) if cases else _sweep(builder, trunk, traits, asked, {})

    return finished(builder, tail, request, noisy, raw, corrector)


def finished(
    builder: PlanBuilder,
    tail: Network | None,
    request: Request,
    noisy: bool,
    raw: Callable[[Request], Estimate],
    corrector: Corrector | None,
) -> Estimate:
    """Correct the trunk's `raw` estimate, and take it through the tail."""
    inner = replace(request, full=request.full or (noisy and tail is not None))
    result = corrector.corrected(raw, inner) if corrector else raw(inner)
    if tail is None or request.trunk_only:
        return result
    return replace(through_tail(builder, tail, request, result, noisy), hidden=result.hidden)


def diagonal_is_exact(network: Network, noisy_inputs: bool) -> bool:
    """Say whether the forward variances are exact: nothing noisy is nonlinear, or sums correlated units."""
    noisy = structure.noisy_nodes(network, noisy_inputs)
    correlated: set[Node] = set()
    for node in network.nodes:
        sources = [source for source in node.sources if source in noisy]
        if isinstance(node, Dropout) and node.drops_channels:
            correlated.add(node)
        if not sources:
            continue
        traits, reads_correlated = traits_of(node), bool(correlated.intersection(sources))
        sums_branches = len(sources) > 1 and not isinstance(node, Concat)
        if not traits.is_linear or sums_branches or (traits.mixes_units and reads_correlated):
            return False
        if traits.mixes_units or reads_correlated or len(sources) > 1:
            correlated.add(node)
    return True


def _sweep(
    builder: PlanBuilder, network: Network, traits: Traits, request: Request, masks: dict[Node, Place]
) -> Estimate:
    noise, outputs = request.noise, network.output.width
    exact = not (request.full or request.jacobian) and diagonal_is_exact(network, noise is not None)
    corrects = traits.correlated and not exact
    variance = noise.variance if noise else None
    if variance is None and request.jacobian:
        variance = builder.filled("zeros", 0, network.input.width)
    blocks = structure.droq_blocks(network, next(iter(masks), None)) if corrects else {}
    sweep = replace(request.sweep(builder, network, variance), blocks=blocks, masks=masks)
    sweep.forward(network.nodes)
    output = sweep.signals[network.output]
    hidden = None if blocks or masks else sweep
    spread = Spread.zeros(builder, outputs, request.full)
    if corrects:
        jacobian = sweep.backward(partial(spread.add_noise, builder), curved=traits.skewed)
        if noise and jacobian:
            noise.add_to(builder, jacobian, spread)
        return Estimate(output.mean, spread, jacobian, sweep, hidden)
    with builder.when_given(request.jacobian_if):
        jacobian = sweep.backward(lambda *_: None)
    if output.variance and not request.full:
        spread = replace(spread, values=output.variance)
    elif output.variance:
        builder.call(vectors.copy, outputs, 1, output.variance, 1, spread.values, spread.step)
    return Estimate(output.mean, spread, jacobian, sweep, hidden)


def _enumerate(builder: PlanBuilder, network: Network, traits: Traits, cases: InputCases, request: Request) -> Estimate:
    outputs, dropout, count, slots = network.output.width, cases.dropout, len(cases.dropped), len(cases.dropped[-1])
    name = builder.label(dropout)
    listed = [(*units, *[-1] * slots)[:slots] for units in cases.dropped]
    table = builder.constant(f"{name}_cases", listed, pad=False)
    weights = builder.constant(f"{name}_case_weights", cases.weights)
    means, spread = builder.buffer("case_means", outputs, count), Spread.zeros(builder, outputs, request.full)
    jacobian = builder.zeros("jacobian", network.input.width, outputs) if request.jacobian else None
    with builder.repeat("mask_case", count) as case:
        mask, weight = builder.buffer("mask", dropout.masks), weights + case
        builder.call(case_rules.case_mask, mask.stride, dropout.rate, slots, table.row(case), mask)
        result = _sweep(
            builder, network, traits, request, {dropout: at_every_position(builder, "mask", mask, dropout.width)}
        )
        builder.call(vectors.copy, 1, means.stride, result.mean, 0, means.row(case), 0)
        builder.call(vectors.add_weighted, spread.values.width, weight, result.spread.values, spread.values)
        if jacobian and result.jacobian:
            builder.call(vectors.add_weighted, jacobian.size, weight, result.jacobian, jacobian)
    mean = builder.buffer("mean", outputs)
    builder.call(
        case_rules.mix_cases,
        cases=count,
        outputs=outputs,
        stride=means.stride,
        weights=weights,
        spread_weights=builder.constant(f"{name}_spread_weights", cases.spread_weights),
        about_mean=cases.about_mean,
        means=means,
        full=request.full,
        mean=mean,
        spread=spread.values,
    )
    return Estimate(mean, spread, jacobian)
