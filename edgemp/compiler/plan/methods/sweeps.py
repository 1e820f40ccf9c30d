"""Plan the forward sweep through a network's layers, and the backward sweep to its first source of noise."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers import dispatch as layers
from edgemp.compiler.plan.layers import norms
from edgemp.compiler.plan.layers.channels import channel_sums
from edgemp.compiler.plan.layers.pooling import pool
from edgemp.compiler.plan.layers.signals import AddNoise, Feature, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.methods.recurrence import RecurrencePlanner
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.graph.channels import channels_of
from edgemp.graph.coupling import coupling
from edgemp.graph.layers import Dense, Node, Operation, Pool, Recurrence
from edgemp.graph.network import Network
from edgemp.graph.pooling import Pooling
from edgemp.graph.structure import DroqBlock
from edgemp.rules.basic import units
from edgemp.support.arrays import values_and_scales


@dataclass
class Sweep:
    builder: PlanBuilder
    network: Network
    signals: dict[Node, Signal]
    blocks: dict[Node, DroqBlock] = field(default_factory=dict)
    masks: dict[Node, Place] = field(default_factory=dict)
    """These dropouts' masks are known. Each has a factor for each unit."""
    layer_plans: dict[Node, LayerPlan] = field(default_factory=dict)
    shares: dict[Node, list[Place]] = field(default_factory=dict)
    """After the backward sweep, these columns add up to what each layer's own noise adds to the outputs' variances."""

    def forward(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self.signals and (node not in self.blocks or node is self.blocks[node].activation):
                with self.builder.at(node):
                    self.layer_plans[node] = self._through(
                        node, [self.signals[source] for source in self._sources(node)]
                    )
                self.signals[node] = self.layer_plans[node].signal

    def backward(self, add_noise: AddNoise, *, curved: bool = False) -> Place | None:
        """Return the Jacobian, if the inputs are noisy. Noise that is met on the way goes to `add_noise`."""
        network = self.network
        ends = self.pull_back([self.output_seed()], add_noise, set(network.nodes) if curved else ())
        return ends[network.input].slopes if network.input in ends else None

    def output_seed(self) -> tuple[Node, Place]:
        """Return the node at which the outputs' backward sweep starts, and their slopes there."""
        output = self.network.output
        if isinstance(output, Dense):  # Its slopes are its weights.
            return output.source, self.builder.weight_rows(layers.matrix_of(self.builder, output))
        return output, self.builder.constant("identity", np.eye(output.width), layout=output.width)

    def pull_back(
        self,
        seeds: Iterable[tuple[Node, Place]],
        add_noise: AddNoise,
        curved: Container[Node] = (),
        ends: Container[Node] = (),
    ) -> dict[Node, Sensitivity]:
        """Carry the `seeds` back to the noisy leaves and `ends`. Curvature reaches only the `curved` nodes."""
        pending: dict[Node, Sensitivity] = {}

        def send(node: Node, new: Sensitivity) -> None:
            """Where branches forked, their sensitivities are summed."""
            slopes, curvatures = new.slopes, new.curvatures if node in curved else None
            if old := pending.get(node):
                slopes = self.builder.map("slopes", units.plus, old.slopes, slopes)
                curvatures = layers.total(self.builder, "curvatures", old.curvatures, curvatures)
            if self.signals[node].variance:
                pending[node] = Sensitivity(slopes, curvatures)

        def add_noise_of(node: Node, slopes: Place, noise: Place) -> None:
            add_noise(slopes, noise)
            self.shares.setdefault(node, []).append(self.builder.sum("share", units.add_noise, slopes, noise))

        for node, slopes in seeds:
            send(node, Sensitivity(slopes))
        for node in reversed(self.network.nodes):
            if node in pending and node.sources and node not in ends:
                with self.builder.at(node):
                    before = self.layer_plans[node].back(pending.pop(node), partial(add_noise_of, node))
                    for source, sensitivity in zip(self._sources(node), before, strict=True):
                        send(source, sensitivity)
        return pending

    def features(self, nodes: Iterable[Node]) -> list[Feature]:
        found = []
        for node in nodes:
            if feature := self.layer_plans[node].feature:
                if channels_of(node) < node.width:
                    sums = channel_sums(self.builder, "features", channels_of(node), feature.values)
                    feature = feature._replace(values=sums)
                found.append(feature)
        return found

    def _sources(self, node: Node) -> tuple[Node, ...]:
        if isinstance(node, Pool):
            return (self._pooling(node).source,)
        return self.blocks[node].dropout.sources if node in self.blocks else node.sources

    def _through(self, node: Node, sources: list[Signal]) -> LayerPlan:
        if node in self.blocks:
            return norms.droq(self.builder, self.blocks[node], sources[0])
        if isinstance(node, Pool):
            return pool(self.builder, self._pooling(node), sources[0])
        if isinstance(node, Recurrence):
            return RecurrencePlanner(self.builder, node, sources[0], Sweep).plan()
        if node in self.masks:
            return layers.scale(self.builder, sources[0], self.masks[node])
        both_noisy = isinstance(node, Operation) and all(source.variance for source in sources)
        return layers.through(self.builder, node, sources, self._covariance(node) if both_noisy else None)

    def _pooling(self, node: Pool) -> Pooling:
        sampled = self.signals.keys() - self.layer_plans.keys()
        return Pooling.of(self.network, node, known={*self.masks, *sampled})

    def _covariance(self, pair: Node) -> Place | None:
        builder, found, result = self.builder, coupling(self.network, pair), None
        for origin, weights in found.weights.items():
            if variance := self.signals[origin].variance:
                values, scales = values_and_scales(weights, self.network.precision)
                matrix = Matrix(f"{builder.label(pair)}_over_{builder.label(origin)}", values, None, scales)
                result = layers.total(builder, "covariance", result, builder.product("covariance", matrix, variance))
        for gate in found.gates:  # The backward sweep multiplies by the gate's slope.
            result = result and self.layer_plans[gate].back(Sensitivity(result), lambda *_: None)[0].slopes
        return result
