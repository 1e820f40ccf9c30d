"""Recognise a layer that a model spells out in arithmetic, such as x * sigmoid(x).

Exporters order the same arithmetic in many ways, so a formula is known by its values, not by its shape.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import Activation, Dense, LayerNorm, Node, Scale
from edgemp.importers.sites import Site
from edgemp.reference.sampling import apply
from edgemp.support.arrays import Float64

_SPELLED_OUT = ("silu", "gelu", "gelu_tanh", "softsign", "softplus")
_MAX_STEPS = 24
_TOLERANCE = 1e-5
_FIT_ROWS = 48

erf = np.vectorize(math.erf, otypes=[np.float64])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Formula(Node):
    """Arithmetic that no rule covers. Unless it turns out to be part of a known layer, `refusal` is raised."""

    function: Callable[..., Float64]
    refusal: EdgempError

    def _takes(self, count: int) -> bool:
        return count >= 1


def recognised(formula: Formula) -> Node:
    """Known layers that compute what `formula` does, or else `formula` itself."""
    with np.errstate(all="ignore"):
        for base, steps in _bases(formula):
            probes = _probes(base.width)
            values = _evaluated(steps, base, probes)
            for candidate in _candidates(base, steps):
                layer_values = apply(candidate, values[candidate.source])
                if match := _fitted(candidate, layer_values, values[formula]):
                    return match
    return formula


def _bases(formula: Formula) -> Iterator[tuple[Node, list[Node]]]:
    """Each nearby node that alone decides `formula`, nearest first, with the steps that lead from it."""
    nearby: list[Node] = [formula]
    for node in nearby:
        if len(nearby) < 2 * _MAX_STEPS and not isinstance(node, Site):
            nearby += [source for source in dict.fromkeys(node.sources) if source not in nearby]
    for base in nearby[1:]:
        steps: list[Node] = []
        if base.width == formula.width and _collect(formula, base, steps, _MAX_STEPS):
            yield base, steps


def _collect(node: Node, base: Node, steps: list[Node], depth: int) -> bool:
    """List the nodes from `base` to `node`, sources first. False if anything else has a say in `node`."""
    if node is base or node in steps:
        return True
    if not depth or not node.sources or isinstance(node, Site):
        return False
    if not all(_collect(source, base, steps, depth - 1) for source in node.sources):
        return False
    steps.append(node)
    return len(steps) <= _MAX_STEPS


def _probes(width: int) -> Float64:
    """Ordinary rows to fit on, then tiny and huge ones that show an epsilon or a distant threshold."""
    sizes = np.concatenate([np.full(_FIT_ROWS, 2.0), np.logspace(-4, 6, 80)])
    probes: Float64 = sizes[:, None] * np.random.default_rng(0).normal(size=(len(sizes), width))
    return probes


def _evaluated(steps: list[Node], base: Node, probes: Float64) -> dict[Node, Float64]:
    values = {base: probes}
    for step in steps:
        sources = [values[source] for source in step.sources]
        result = step.function(*sources) if isinstance(step, Formula) else apply(step, *sources)
        values[step] = np.asarray(result, np.float64)
    return values


def _candidates(base: Node, steps: list[Node]) -> Iterator[Node]:
    rescaled = [step for step in steps if isinstance(step, Scale) and step.source is base]  # as in x * sigmoid(b * x)
    for source in (base, *rescaled):
        for kind in _SPELLED_OUT:
            yield Activation(name=kind, sources=(source,), kind=kind)
    scalars = [step for step in steps if step.width == 1 and isinstance(step, Dense | Scale)]
    ones, zeros = np.ones(base.width, np.float32), np.zeros(base.width, np.float32)
    for step in scalars:
        epsilon = float((step.bias if isinstance(step, Dense) else step.shift)[0])
        if epsilon >= 0:
            yield LayerNorm(name="layer_norm", sources=(base,), gain=ones, shift=zeros, epsilon=epsilon)


def _fitted(layer: Node, values: Float64, wanted: Float64) -> Node | None:
    """`layer`, scaled and shifted unit by unit if need be, provided that this gives `wanted`."""
    x, y = values[:_FIT_ROWS], wanted[:_FIT_ROWS]
    scale = ((x - x.mean(0)) * y).mean(0) / x.var(0)
    shift = y.mean(0) - scale * x.mean(0)
    if not (np.isfinite(y).all() and np.isfinite(scale).all() and y.std(0).all()):
        return None
    # The model's constants were rounded to float32, which must not leave a Scale of almost 1 behind.
    scale = np.where(np.isclose(scale, scale.round(), rtol=1e-6, atol=0), scale.round(), scale)
    shift = np.where(np.abs(shift) < 1e-6 * np.abs(scale), 0, shift)
    agrees = np.abs(scale * values + shift - wanted) <= _TOLERANCE * (np.abs(scale) + np.abs(wanted))
    if not (agrees | ~np.isfinite(wanted)).all():
        return None
    if (scale == 1).all() and not shift.any():
        return layer
    return Scale(sources=(layer,), scale=scale, shift=shift)
