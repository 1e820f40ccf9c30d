"""Plan the backward sweep, from the outputs to the first source of noise."""

from dataclasses import dataclass

import numpy as np

from edgemp.compiler.language.ir import Expression
from edgemp.compiler.language.operators import offset
from edgemp.compiler.plan import products
from edgemp.compiler.plan.builder import row
from edgemp.compiler.plan.forward import Forward
from edgemp.compiler.plan.products import Pair
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, LayerNorm, Node, Slice
from edgemp.graph.network import Network
from edgemp.graph.structure import DroqBlock
from edgemp.rules import backward, layer_norm, vectors


@dataclass(frozen=True)
class Sensitivity:
    """One row per output, of its slope and its curvature in each of a node's units."""

    slopes: Expression
    curvatures: Expression | None = None


class Backward:
    def __init__(self, forward: Forward, network: Network, spread: Expression | None, full: bool) -> None:
        """Noise met on the way is added to `spread`, if there is one."""
        self._forward, self._builder, self._saved = forward, forward.builder, forward.saved
        self._network, self._outputs = network, network.output.width
        self._spread, self._full = spread, full
        self._pending: dict[Node, Sensitivity] = {}

    def run(self) -> Expression | None:
        """Returns the Jacobian, if the inputs are noisy."""
        network, output = self._network, self._network.output
        if isinstance(output, Dense):  # its slopes are its weights
            self._send(output.source, Sensitivity(products.weight_rows(self._builder, output)))
        else:
            self._send(output, Sensitivity(self._builder.constant("identity", np.eye(output.width))))
        for node in reversed(network.nodes[1:]):
            if node in self._pending:
                self._through(node, self._pending.pop(node))
        return self._pending[network.input].slopes if self._pending else None

    def _noisy(self, node: Node) -> bool:
        return self._forward.signals[node].variance is not None

    def _new(self, node: Node, curved: bool, *, cleared: bool = False) -> Sensitivity:
        slopes = self._builder.rows(node, "output_slopes", self._outputs, cleared=cleared)
        if not curved or node not in self._forward.curved:
            return Sensitivity(slopes)
        return Sensitivity(slopes, self._builder.rows(node, "output_curvatures", self._outputs, cleared=cleared))

    def _send(self, node: Node, new: Sensitivity) -> None:
        """Where branches forked, their sensitivities are summed."""
        if not self._noisy(node):
            return
        if (old := self._pending.get(node)) is not None:
            both = self._new(node, bool(old.curvatures and new.curvatures))
            count = self._outputs * self._builder.stride(node)
            self._builder.call(vectors.add, count, old.slopes, new.slopes, both.slopes)
            if both.curvatures:
                self._builder.call(vectors.add, count, old.curvatures, new.curvatures, both.curvatures)
            new = Sensitivity(both.slopes, both.curvatures or old.curvatures or new.curvatures)
        self._pending[node] = new if node in self._forward.curved else Sensitivity(new.slopes)

    def _gather(self, node: Node, slopes: Expression, noise: Expression) -> None:
        if self._spread is not None:
            stride = self._builder.stride(node)
            self._builder.call(backward.gather_noise, self._outputs, stride, slopes, noise, self._full, self._spread)

    def _through(self, node: Node, after: Sensitivity) -> None:
        if node in self._forward.blocks:
            block = self._forward.blocks[node]
            self._send(block.dropout.source, self._droq(block, after))
        elif isinstance(node, Add):
            for source in node.sources:
                self._send(source, after)
        elif isinstance(node, Concat):
            for source, start in node.parts():
                if self._noisy(source):
                    self._send(source, self._move(node, source, after, source.width, start, 0))
        else:
            self._send(node.source, self._before(node, after))

    def _before(self, node: Node, after: Sensitivity) -> Sensitivity:
        match node:
            case Dense():
                before = self._new(node.source, after.curvatures is not None)
                x = Pair(after.slopes, before.curvatures and after.curvatures)
                y = Pair(before.slopes, before.curvatures)
                products.multiply(self._builder, node, self._outputs, x, y, backward=True)
                return before
            case Dropout() if node not in self._forward.masks:
                return self._dropout(node, after)
            case Activation():
                return self._activation(node, after)
            case LayerNorm():
                before = self._scale(node, after)
                sizes = self._outputs, node.width, self._builder.stride(node)
                units = self._forward.live(node), self._saved[node, "normalised"]
                self._builder.call(layer_norm.back_through_normaliser, *sizes, *units, before.slopes)
                return before
            case Slice():
                return self._move(node, node.source, after, node.width, 0, node.start)
        return self._scale(node, after)

    def _scale(self, node: Node, after: Sensitivity) -> Sensitivity:
        before = self._new(node.source, after.curvatures is not None)
        shared = self._outputs, self._builder.stride(node), self._saved[node, "factors"]
        self._builder.call(vectors.scale, *shared, False, None, after.slopes, before.slopes)
        if before.curvatures:
            self._builder.call(vectors.scale, *shared, True, None, after.curvatures, before.curvatures)
        return before

    def _dropout(self, node: Dropout, after: Sensitivity) -> Sensitivity:
        mask_slopes, curvatures = after.slopes, None
        if after.curvatures:
            mask_slopes, curvatures = self._builder.rows(node, "mask_slopes", self._outputs), None
            if node.source in self._forward.curved:
                curvatures = self._builder.rows(node.source, "output_curvatures", self._outputs)
            self._builder.call(
                backward.back_through_dropout,
                *(self._outputs, self._builder.stride(node), node.rate, self._saved[node, "skews"]),
                *(after.slopes, after.curvatures, mask_slopes, curvatures),
            )
        self._gather(node, mask_slopes, self._saved[node, "noise"])
        return Sensitivity(after.slopes, curvatures)

    def _activation(self, node: Activation, after: Sensitivity) -> Sensitivity:
        self._gather(node, after.slopes, self._saved[node, "residuals"])
        before = self._new(node.source, curved=True)
        self._builder.call(
            backward.back_through_activation,
            *(self._outputs, self._builder.stride(node)),
            *(self._saved[node, "slopes"], self._saved.get((node, "curvatures"))),
            *(after.slopes, before.curvatures and after.curvatures, before.slopes, before.curvatures),
        )
        return before

    def _droq(self, block: DroqBlock, after: Sensitivity) -> Sensitivity:
        builder, node, source, rate = self._builder, block.activation, block.dropout.source, block.dropout.rate
        stride = builder.stride(node)
        before, mask_slopes = self._new(source, curved=True), builder.rows(node, "mask_slopes", self._outputs)
        rows = after.slopes, after.curvatures, mask_slopes, before.slopes, before.curvatures
        with builder.repeat("output", self._outputs) as index:
            builder.call(
                layer_norm.back_through_kept_and_dropped,
                *(node.width, stride, rate, self._forward.live(node), self._forward.parameter(block.norm, "gain")),
                *(self._saved[node, "statistics"], self._forward.signals[source].mean),
                *(self._saved.get((node, what)) for what in ("variance_in", "jumps", "slopes", "curvatures")),
                self._saved[node, "dropped_slopes"],
                *(each and row(each, index, stride) for each in rows),
            )
        self._gather(node, mask_slopes, builder.constant("mask_variance", np.full(node.width, rate * (1 - rate))))
        self._gather(node, after.slopes, self._saved[node, "residuals"])
        return before

    def _move(self, node: Node, source: Node, after: Sensitivity, width: int, start: int, place: int) -> Sensitivity:
        """Copy `width` columns from `start` in the node's rows to `place` in its source's."""
        builder, before = self._builder, self._new(source, after.curvatures is not None, cleared=True)
        for origin, target in ((after.slopes, before.slopes), (after.curvatures, before.curvatures)):
            if origin and target:
                ends = offset(origin, start), builder.stride(node), offset(target, place), builder.stride(source)
                builder.call(vectors.copy, self._outputs, width, *ends)
        return before
