"""Plan the forward sweep through a network's layers, and the backward sweep to its first source of noise."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edgemp.compiler.plan import layers, norms
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.signals import Feature, Gather, Passage, Sensitivity, Signal
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.graph.coupling import coupling
from edgemp.graph.layers import Dense, Node, Operation
from edgemp.graph.network import Network
from edgemp.graph.structure import DroqBlock
from edgemp.rules import units
from edgemp.support.arrays import levels_and_steps


@dataclass
class Sweep:
    builder: PlanBuilder
    network: Network
    signals: dict[Node, Signal]
    blocks: dict[Node, DroqBlock] = field(default_factory=dict)
    masks: dict[Node, Place] = field(default_factory=dict)
    """Dropouts whose mask is known, with the factor for each unit."""
    passages: dict[Node, Passage] = field(default_factory=dict)
    shares: dict[Node, list[Place]] = field(default_factory=dict)
    """After the backward sweep: columns that add up to what each layer's own noise does to the outputs' variances."""

    def forward(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self.signals and (node not in self.blocks or node is self.blocks[node].activation):
                with self.builder.at(node):
                    self.passages[node] = self._through(node, [self.signals[source] for source in self._sources(node)])
                self.signals[node] = self.passages[node].signal

    def backward(self, gather: Gather, *, curved: bool = False) -> Place | None:
        """Returns the Jacobian, if the inputs are noisy. Noise that is met on the way goes to `gather`."""
        network = self.network
        pending: dict[Node, Sensitivity] = {}

        def send(node: Node, new: Sensitivity) -> None:
            """Where branches forked, their sensitivities are summed."""
            slopes, curvatures = new.slopes, new.curvatures if curved else None
            if old := pending.get(node):
                slopes = self.builder.map("slopes", units.plus, old.slopes, slopes)
                curvatures = layers.total(self.builder, "curvatures", old.curvatures, curvatures)
            if self.signals[node].variance:
                pending[node] = Sensitivity(slopes, curvatures)

        def gather_from(node: Node, slopes: Place, noise: Place) -> None:
            gather(slopes, noise)
            self.shares.setdefault(node, []).append(self.builder.sum("share", units.add_noise, slopes, noise))

        output = network.output
        if isinstance(output, Dense):  # its slopes are its weights
            send(output.source, Sensitivity(self.builder.weight_rows(layers.matrix_of(self.builder, output))))
        else:
            send(output, Sensitivity(self.builder.constant("identity", np.eye(output.width), layout=output.width)))
        for node in reversed(network.nodes[1:]):
            if node in pending:
                with self.builder.at(node):
                    before = self.passages[node].back(pending.pop(node), partial(gather_from, node))
                    for source, sensitivity in zip(self._sources(node), before, strict=True):
                        send(source, sensitivity)
        return pending[network.input].slopes if pending else None

    def features(self, nodes: Iterable[Node]) -> list[Feature]:
        return [feature for node in nodes if (feature := self.passages[node].feature)]

    def _sources(self, node: Node) -> tuple[Node, ...]:
        return self.blocks[node].dropout.sources if node in self.blocks else node.sources

    def _through(self, node: Node, sources: list[Signal]) -> Passage:
        if node in self.blocks:
            return norms.droq(self.builder, self.blocks[node], sources[0])
        if node in self.masks:
            return layers.scale(self.builder, sources[0], self.masks[node])
        both_noisy = isinstance(node, Operation) and all(source.variance for source in sources)
        return layers.through(self.builder, node, sources, self._covariance(node) if both_noisy else None)

    def _covariance(self, pair: Node) -> Place | None:
        builder, found, result = self.builder, coupling(self.network, pair), None
        for origin, weights in found.weights.items():
            if variance := self.signals[origin].variance:
                levels, steps = levels_and_steps(weights, self.network.precision)
                matrix = Matrix(f"{builder.label(pair)}_over_{builder.label(origin)}", levels, None, steps)
                result = layers.total(builder, "covariance", result, builder.product("covariance", matrix, variance))
        for gate in found.gates:  # the way back multiplies by the gate's slope
            result = result and self.passages[gate].back(Sensitivity(result), lambda *_: None)[0].slopes
        return result
