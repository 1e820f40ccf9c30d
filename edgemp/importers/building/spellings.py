"""Recognise a layer that a model spells out in arithmetic, such as x * sigmoid(x) or a norm.

People and exporters order the same arithmetic in many ways, so a layer is known by its values, not by its shape.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.feature_maps import Convolution
from edgemp.graph.layers import Activation, Add, Dense, Input, LayerNorm, Node, Operation, Scale
from edgemp.importers.building.sites import Site
from edgemp.importers.building.softmaxes import OpenSoftmax
from edgemp.reference.sampling import apply
from edgemp.support.arrays import Float64

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "softsign", "softplus", "mish")
_MAX_STEPS = 48
_TOLERANCE = 1e-5
_FIT_ROWS = 48
_NARROW = 256
_WIDEST_NORM = 16_384

erf = np.vectorize(math.erf, otypes=[np.float64])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Erf(Node):
    """No rule covers it. Unless it turns out to be part of a GELU, `refusal` is raised."""

    refusal: EdgempError

    def __call__(self, x: Float64) -> Float64:
        return np.asarray(erf(x))


def recognised(last: Node) -> Node:
    """Return one layer that computes what `last` and the steps before it do, or else `last` itself."""
    with np.errstate(all="ignore"):
        for base, steps in _bases(last):
            is_unit_wise = all(isinstance(step, Scale | Activation | Operation | Add | Erf) for step in steps)
            if is_unit_wise and base.width > _NARROW:
                match = _matched_on_distinct_units(base, steps)
            else:
                match = _matched(base, steps) if base.width <= _WIDEST_NORM else None
            if match:
                return match
    return last


def _matched(base: Node, steps: list[Node]) -> Node | None:
    spelled = partial(_evaluated, base, steps)
    probes = _probes(base.width)
    wanted = spelled(probes)
    for layer in _candidates(base, steps, spelled):
        inputs = probes if layer.source is base else apply(layer.source, probes)
        if match := _fitted(layer, _applied(layer, inputs), wanted):
            return match
    return None


def _matched_on_distinct_units(base: Node, steps: list[Node]) -> Node | None:
    """A feature map is too wide to probe, but its units share their constants, so a few can stand for all."""
    constants = np.vstack([np.zeros(base.width), *(array for step in steps for array in step.arrays.values())])
    _, distinct, stand_in = np.unique(constants, axis=1, return_index=True, return_inverse=True)
    if len(distinct) > _WIDEST_NORM:
        return None

    def copied(node: Node, known: dict[Node, Node], units: Any) -> Node:
        if node not in known:
            sources = tuple(copied(source, known, units) for source in node.sources)
            arrays: dict[str, Any] = {name: array[..., units] for name, array in node.arrays.items()}
            known[node] = replace(node, sources=sources, **arrays)
        return known[node]

    narrow: dict[Node, Node] = {base: Input(size=len(distinct))}
    match = _matched(narrow[base], [copied(step, narrow, distinct) for step in steps])
    return match and copied(match, {copy: node for node, copy in narrow.items()}, stand_in.ravel())


def _bases(last: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Yield each nearby node that alone decides `last`, with the steps that lead from it. The farthest is first."""
    nearby = [last]
    for node in nearby:
        if len(nearby) < 2 * _MAX_STEPS and _may_be_a_step(node):
            nearby += [source for source in dict.fromkeys(node.sources) if source not in nearby]
    found = []
    for base in nearby[1:]:
        steps: list[Node] = []
        if base.width == last.width and _collect(last, base, steps, _MAX_STEPS):
            first, *others = (step for step in steps if base in step.sources)
            is_only_scaled = isinstance(first, Scale) and not others  # The scaling is a layer of its own.
            is_spelled = len(steps) > 1 and any(isinstance(step, Operation | OpenSoftmax) for step in steps)
            # No probe would hit the one value that a test for equality singles out.
            has_sentinel = any(isinstance(step, Operation) and step.kind == "equal" for step in steps)
            if is_spelled and not is_only_scaled and not has_sentinel:
                found.append((base, steps))
    return iter(sorted(found, key=lambda each: -len(each[1])))


def _may_be_a_step(node: Node) -> bool:
    """A dense layer may be a step only if it is a sum or a broadcast."""
    is_layer = isinstance(node, Site | Convolution) or (isinstance(node, Dense) and min(node.weight.shape) > 1)
    return bool(node.sources) and not is_layer


def _collect(node: Node, base: Node, steps: list[Node], depth: int) -> bool:
    """List the nodes from `base` to `node`, sources first. Return False if `node` depends on anything else."""
    if node is base or node in steps:
        return True
    if not (depth and _may_be_a_step(node) and all(_collect(each, base, steps, depth - 1) for each in node.sources)):
        return False
    steps.append(node)
    return len(steps) <= _MAX_STEPS


def _probes(width: int) -> Float64:
    """Return ordinary rows to fit on, then tiny and huge ones that show an epsilon or a distant threshold."""
    sizes = np.concatenate([np.full(_FIT_ROWS, 2.0), np.logspace(-15, -4, 24), np.logspace(-4, 6, 80)])
    probes: Float64 = sizes[:, None] * np.random.default_rng(0).normal(size=(len(sizes), width))
    return probes


def _evaluated(base: Node, steps: list[Node], probes: Float64) -> Float64:
    values = {base: probes}
    for step in steps:
        values[step] = _applied(step, *(values[source] for source in step.sources))
    return values[steps[-1]]


def _applied(node: Node, *sources: Float64) -> Float64:
    return node(*sources) if isinstance(node, Erf | OpenSoftmax) else apply(node, *sources)


def _candidates(base: Node, steps: list[Node], spelled: Callable[[Float64], Float64]) -> Iterator[Node]:
    if any(step.width != base.width or isinstance(step, OpenSoftmax) for step in steps):
        yield from _norms(base, spelled)
        for log in (False, True):
            yield OpenSoftmax(name="softmax", sources=(base,), log=log)
        return
    # One example is x * sigmoid(b * x).
    rescaled = [step for step in steps if isinstance(step, Scale) and step.source is base]
    for source in (base, *rescaled):
        for kind in _ACTIVATIONS:
            yield Activation(name=kind, sources=(source,), kind=kind)
    below, above = spelled(np.outer([-1.0, 1.0], np.ones(base.width)))[:, 0]
    if np.isfinite(slope := np.float32(-below / above)):  # One example is max(x, 0.1 * x).
        kind, parameters = ("leaky_relu", (float(slope),)) if slope else ("relu", ())
        yield Activation(name=kind, sources=(base,), kind=kind, parameters=parameters)


def _norms(base: Node, spelled: Callable[[Float64], Float64]) -> Iterator[LayerNorm]:
    """A norm shrinks only tiny vectors, and by how much tells its epsilon, for each place where one may stand."""
    direction = np.arange(base.width) - (base.width - 1) / 2
    direction /= direction.std()

    def response(size: float) -> float:
        plus, minus = spelled(size * np.stack([direction, -direction]))
        return np.abs(plus - minus).sum()  # type: ignore[no-any-return]

    ones, zeros = np.ones(base.width, np.float32), np.zeros(base.width, np.float32)
    for size in (1e-30, 1e-6):  # Beside a shift, the first is lost to rounding.
        divisor = size * response(1e12) / response(size)
        guards = {"epsilon": divisor**2 - size**2, "margin": divisor - size, "floor": divisor}
        for place, amount in guards.items() if divisor < 1e6 else ():
            guard = {"epsilon": 0.0} | {place: float(f"{max(amount, 0):.6g}")}
            for centred in (True, False):
                name = "layer_norm" if centred else "rms_norm"
                yield LayerNorm(
                    name=name, sources=(base,), gain=ones, shift=zeros, centred=centred, own_rule=False, **guard
                )


def _fitted(layer: Node, values: Float64, wanted: Float64) -> Node | None:
    """Return `layer`, scaled and shifted unit by unit if need be, provided that this gives `wanted`."""
    x, y = values[:_FIT_ROWS], wanted[:_FIT_ROWS]
    if (x.std(0) <= 1e-9 * np.abs(x).max(0)).any():  # A constant, as of x * 0, would fit anything by its rounding.
        return None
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
    if isinstance(layer, LayerNorm):
        return replace(layer, gain=scale, shift=shift)
    if (scale == 1).all() and not shift.any():
        return layer
    return Scale(sources=(layer,), scale=scale, shift=shift)
