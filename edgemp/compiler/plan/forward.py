"""Plan the forward sweep: values alone, or means with their variances."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from edgemp.compiler.language.ir import Expression
from edgemp.compiler.language.operators import offset
from edgemp.compiler.plan import products
from edgemp.compiler.plan.builder import Builder, row
from edgemp.compiler.plan.products import Pair
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, LayerNorm, Node, Scale, Slice
from edgemp.graph.structure import DroqBlock
from edgemp.rules import forward, layer_norm, vectors
from edgemp.rules.activations import curve_of


@dataclass(frozen=True)
class Signal:
    """A node's rows. There is no variance until the first noise."""

    mean: Expression
    variance: Expression | None = None
    odds: float | None = None
    """If the variance is known to be this multiple of the mean's square."""


@dataclass
class Forward:
    builder: Builder
    signals: dict[Node, Signal]
    rows: int = 1
    keeps: bool = False
    """Whether to save what a backward sweep needs."""
    curved: set[Node] = field(default_factory=set)
    """The nodes in which that sweep tracks the outputs' curvature."""
    blocks: dict[Node, DroqBlock] = field(default_factory=dict)
    masks: dict[Node, Expression] = field(default_factory=dict)
    """Dropouts whose mask is known, with the factor for each unit."""
    saved: dict[tuple[Node, str], Expression] = field(default_factory=dict)

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self.signals:
                continue
            if node not in self.blocks:
                self.signals[node] = self._through(node, self.signals[node.source])
            elif node is self.blocks[node].activation:
                self.signals[node] = self._droq(self.blocks[node])

    def live(self, node: Node) -> Expression:
        return self.builder.constant("ones", np.ones(node.width))

    def parameter(self, node: Node, name: str) -> Expression:
        return self.builder.constant(f"{self.builder.label(node)}_{name}", node.arrays[name])

    def _through(self, node: Node, x: Signal) -> Signal:
        match node:
            case Dense():
                y = self._new(node, x.variance is not None)
                products.multiply(
                    self.builder, node, self.rows, Pair(x.mean, x.variance, x.odds), Pair(y.mean, y.variance)
                )
                return y
            case Scale():
                shift = self.parameter(node, "shift") if node.shift.any() else None
                return self._scale(node, x, self.parameter(node, "scale"), shift)
            case Dropout():
                return self._scale(node, x, self.masks[node], None) if node in self.masks else self._dropout(node, x)
            case Activation():
                return self._activate(node, x)
            case LayerNorm():
                return self._layer_norm(node, x)
            case Add():
                return self._add(node, x, self.signals[node.sources[1]])
            case Concat():
                return self._gather(node, [(source, 0, source.width, start) for source, start in node.parts()])
            case Slice():
                return self._gather(node, [(node.source, node.start, node.width, 0)])
        raise NotImplementedError(node)

    def _new(self, node: Node, noisy: bool, *, cleared: bool = False) -> Signal:
        mean = self.builder.rows(node, "mean", self.rows, cleared=cleared)
        return Signal(mean, self.builder.rows(node, "variance", self.rows, cleared=cleared) if noisy else None)

    def _save(self, node: Node, what: str, wanted: bool = True, rows: int = 1) -> Expression | None:
        if not wanted:
            return None
        self.saved[node, what] = self.builder.rows(node, what, rows)
        return self.saved[node, what]

    def _count(self, node: Node) -> int:
        return self.rows * self.builder.stride(node)

    def _scale(self, node: Node, x: Signal, factors: Expression, shift: Expression | None) -> Signal:
        y, stride = self._new(node, x.variance is not None), self.builder.stride(node)
        self.builder.call(vectors.scale, self.rows, stride, factors, False, shift, x.mean, y.mean)
        if x.variance is not None:
            self.builder.call(vectors.scale, self.rows, stride, factors, True, None, x.variance, y.variance)
        self.saved[node, "factors"] = factors
        return y

    def _dropout(self, node: Dropout, x: Signal, *, keeps: bool = True) -> Signal:
        variance = self.builder.rows(node, "variance", self.rows)
        keeps = keeps and self.keeps
        saves = self._save(node, "noise", keeps), self._save(node, "skews", keeps and node in self.curved)
        self.builder.call(forward.dropout_moments, self._count(node), node.rate, x.mean, x.variance, variance, *saves)
        return Signal(x.mean, variance, None if x.variance else node.rate / (1 - node.rate))

    def _activate(self, node: Activation, x: Signal) -> Signal:
        y, curve = self._new(node, x.variance is not None), curve_of(node.kind, node.parameters)
        if x.variance is None:
            self.builder.call(forward.activate, self._count(node), curve, x.mean, y.mean)
            return y
        saves = (
            self._save(node, "slopes", self.keeps),
            self._save(node, "curvatures", node.source in self.curved),
            self._save(node, "residuals", self.keeps),
        )
        moments = x.mean, x.variance, y.mean, y.variance
        self.builder.call(forward.activate_moments, self._count(node), curve, *moments, *saves)
        return y

    def _layer_norm(self, node: LayerNorm, x: Signal) -> Signal:
        y, stride, live = self._new(node, x.variance is not None), self.builder.stride(node), self.live(node)
        parameters = node.epsilon, live, self.parameter(node, "gain"), self.parameter(node, "shift")
        saves = self._save(node, "normalised"), self._save(node, "factors")
        with self.builder.repeat("norm_row", self.rows) as index:
            mean_in, variance_in, mean_out, variance_out = (
                rows and row(rows, index, stride) for rows in (x.mean, x.variance, y.mean, y.variance)
            )
            sizes = node.width, stride
            self.builder.call(layer_norm.layer_norm, *sizes, *parameters, mean_in, variance_in, mean_out, *saves)
            if x.variance is not None:
                self.builder.call(layer_norm.layer_norm_variance, *sizes, live, *saves, variance_in, variance_out)
        return y

    def _droq(self, block: DroqBlock) -> Signal:
        dropout, norm, node = block.dropout, block.norm, block.activation
        builder, stride = self.builder, self.builder.stride(node)
        x = self.signals[dropout.source]
        zeros = builder.constant("zeros", np.zeros(node.width))
        self.saved[node, "variance_in"] = x.variance or zeros
        after = self._dropout(dropout, x, keeps=False)
        kept_in, dropped_in = self._new(norm, True), builder.rows(norm, "dropped")
        builder.call(
            layer_norm.normalise_kept_and_dropped,
            *(node.width, stride, norm.epsilon, dropout.rate),
            *(self.live(node), self.parameter(norm, "gain"), self.parameter(norm, "shift")),
            *(x.mean, x.variance or zeros, after.variance),
            *(kept_in.mean, kept_in.variance, dropped_in, self._save(node, "statistics", rows=2)),
        )
        curve, kept, dropped = curve_of(node.kind, node.parameters), self._new(node, True), self._new(node, True)
        kept_residuals = builder.rows(node, "kept_residuals")
        builder.call(
            forward.activate_moments,
            *(stride, curve, kept_in.mean, kept_in.variance, kept.mean, kept.variance),
            *(self._save(node, "slopes"), self._save(node, "curvatures", dropout.source in self.curved)),
            kept_residuals,
        )
        builder.call(
            forward.activate_moments,
            *(stride, curve, dropped_in, zeros, dropped.mean, dropped.variance),
            *(self._save(node, "dropped_slopes"), None, None),
        )
        y = self._new(node, True)
        builder.call(
            layer_norm.mix_kept_and_dropped,
            *(stride, dropout.rate, kept.mean, kept.variance, kept_residuals, dropped.mean),
            *(y.mean, y.variance, self._save(node, "jumps"), self._save(node, "residuals")),
        )
        return y

    def _add(self, node: Add, left: Signal, right: Signal) -> Signal:
        both_noisy = left.variance is not None and right.variance is not None
        y = self._new(node, both_noisy)
        self.builder.call(vectors.add, self._count(node), left.mean, right.mean, y.mean)
        if both_noisy:
            self.builder.call(vectors.add, self._count(node), left.variance, right.variance, y.variance)
        return Signal(y.mean, y.variance or left.variance or right.variance)

    def _gather(self, node: Node, pieces: list[tuple[Node, int, int, int]]) -> Signal:
        """Each piece is a source, the start and the width of what is taken from it, and where that goes."""
        builder = self.builder
        y = self._new(node, any(self.signals[source].variance for source in node.sources), cleared=True)
        for source, start, width, place in pieces:
            x = self.signals[source]
            for origin, target in ((x.mean, y.mean), (x.variance, y.variance)):
                if origin and target:
                    ends = offset(origin, start), builder.stride(source), offset(target, place), builder.stride(node)
                    builder.call(vectors.copy, self.rows, width, *ends)
        return y
