"""Plan each member of an ensemble as the network that it is, and mix their moments. Any other network has one."""

from collections.abc import Iterable
from dataclasses import replace

from edgemp.bundle import Bundle
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.fitted.correction import Corrector
from edgemp.compiler.plan.layers.signals import Signal
from edgemp.compiler.plan.methods import moments, monte_carlo
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.request import Estimate, Request, Spread
from edgemp.compiler.plan.steps import Place
from edgemp.graph import structure
from edgemp.graph.channels import has_feature_maps
from edgemp.graph.fold import fold_scalings
from edgemp.graph.layers import Dropout
from edgemp.graph.network import Network
from edgemp.graph.stages import Stages, staged
from edgemp.methods import Method, Traits
from edgemp.rules.basic import vectors
from edgemp.rules.methods import cases, sampling


def swept_network(network: Network, uncertain: bool) -> Stages:
    trunk, tail = staged(network if uncertain else structure.without_dropout(network))
    return Stages(fold_scalings(trunk), tail and fold_scalings(tail))


class Member:
    def __init__(self, builder: PlanBuilder, bundle: Bundle, index: int, method: Method) -> None:
        self._builder, self._method = builder, method
        self.trunk, self.tail = swept_network(bundle.network.members[index], method.traits.uncertain)
        if self.tail and bundle.calibration:
            self.tail = bundle.calibration.tempered(self.tail)
        self._has_dropout = bool(self.trunk.every(Dropout))
        for node in self.trunk.nodes:
            builder.label(node)
        self.corrector = Corrector.of(builder, bundle, method, index, self.trunk)

    @property
    def is_forward_only(self) -> bool:
        """Say whether the forward sweep is all that it takes, without sensor noise."""
        traits = self._method.traits
        swept = not traits.sampled and (not traits.correlated or moments.diagonal_is_exact(self.trunk, False))
        return swept and not self.tail and not has_feature_maps(self.trunk)

    def estimate(self, request: Request) -> Estimate:
        builder, trunk, tail, traits = self._builder, self.trunk, self.tail, self._method.traits
        if not traits.sampled or not (self._has_dropout or request.noise):
            return moments.estimate(builder, trunk, tail, traits, request, self.corrector)
        estimate = monte_carlo.sample(builder, trunk, tail, self._method, request)
        with builder.when_given(request.jacobian_if):
            swept = moments.estimate(builder, trunk, tail, Traits(), replace(request, jacobian_if=None))
        return replace(estimate, jacobian=swept.jacobian)

    def estimate_rows(self, x: Place) -> Estimate:
        """Plan several rows at once. The member must be `is_forward_only`."""
        sweep = Sweep(self._builder, self.trunk, {self.trunk.input: Signal(x)})
        sweep.forward(self.trunk.nodes)
        result = sweep.signals[self.trunk.output]
        variances = result.variance or self._builder.zeros("variances", result.mean.width, x.rows)
        if self.corrector:
            variances = self.corrector.corrected_rows(sweep, variances)
        return Estimate(result.mean, Spread(variances, result.mean.width, full=False), hidden=sweep)


def mixed(builder: PlanBuilder, methods: list[Method], request: Request, estimates: Iterable[Estimate]) -> Estimate:
    """Each estimate is planned as it is taken, and is absorbed at once, so that the members share one workspace."""
    remaining, count, traits = iter(estimates), len(methods), methods[0].traits
    first = next(remaining)
    if count == 1:
        return first
    outputs, rows, full = first.spread.outputs, first.mean.rows, first.spread.full
    mean, spread = builder.zeros("mixed_mean", outputs, rows), builder.zeros("mixed", first.spread.values.width, rows)
    jacobian = builder.zeros("mixed_jacobian", request.x.width, outputs) if request.jacobian else None
    # The scatter of sampled means holds some of the members' own variance already.
    own_share = 1 - (1 - 1 / count) / methods[0].samples if traits.sampled else 1
    own, even = builder.filled("own_weight", own_share / count, 1), builder.filled("member_weight", 1 / count, 1)

    for seen in range(count):
        member, weight = next(remaining) if seen else first, seen / (seen + 1) / count
        if traits.uncertain:
            builder.call(vectors.add_weighted, spread.size, own, member.spread.values, spread)
        if traits.uncertain and full:
            builder.call(sampling.add_outer, outputs, weight, member.mean, mean, True, spread)
        variances = spread if traits.uncertain and not full else None
        builder.call(cases.absorb, mean.size, 1 / (seen + 1), weight, member.mean, mean, variances)
        if jacobian and member.jacobian:
            with builder.when_given(request.jacobian_if):
                builder.call(vectors.add_weighted, jacobian.size, even, member.jacobian, jacobian)
    return Estimate(mean, Spread(spread, outputs, full), jacobian, hidden=first.hidden)
