"""Plan each kind of layer, forward and backward. docs/methods.md has the formulas."""

from dataclasses import replace

import numpy as np
from typing_extensions import assert_never

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers import channels, convolutions, norms, unitwise
from edgemp.compiler.plan.layers.signals import AddNoise, Feature, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.steps import Matrix, Place
from edgemp.graph import layers
from edgemp.graph.dense import Quantized, Weighted
from edgemp.graph.layers import Dense, Node, Softmax, as_layer
from edgemp.rules.basic import units, vectors
from edgemp.rules.layers import softmax as softmax_rules


def through(builder: PlanBuilder, node: Node, sources: list[Signal], covariance: Place | None = None) -> LayerPlan:
    """`covariance` is that of an operation's two sources, unit by unit."""
    x = sources[0]
    match layer := as_layer(node):
        case layers.Input() | layers.State():
            return LayerPlan(x, lambda after, _: [after])
        case layers.Dense():
            return dense(builder, layer, x)
        case layers.Convolution():
            return convolutions.convolution(builder, layer, matrix_of(builder, layer), x)
        case layers.Gather():
            return convolutions.gather(builder, builder.label(layer), layer.offsets, layer.fill, x)
        case layers.Recurrence():
            raise TypeError("A sweep plans a recurrence, with a sweep of its own for each time step.")
        case layers.Pool():
            raise TypeError("A sweep plans a pool together with the layers ahead of it.")
        case layers.Dropout(drops_channels=True):
            return channels.channel_dropout(builder, layer.rate, layer.masks, x, dropout(builder, layer.rate, x))
        case layers.Scale():
            return scale(builder, x, builder.parameter(layer, "scale"), builder.parameter(layer, "shift"))
        case layers.Dropout():
            return dropout(builder, layer.rate, x)
        case layers.Activation() | layers.Formula(is_curve=True):
            return unitwise.curve(builder, layer, x)
        case layers.Formula():
            return unitwise.first_order(builder, layer, sources)
        case layers.Operation():
            return unitwise.pair(builder, layer, x, sources[1], covariance)
        case layers.LayerNorm():
            return norms.layer_norm(builder, layer, x)
        case layers.Add():
            return add(builder, *sources)
        case layers.Concat():
            return rearrange(builder, layer.width, sources, [(0, part.width, start) for part, start in layer.parts()])
        case layers.Slice():
            return rearrange(builder, layer.width, sources, [(layer.start, layer.width, 0)])
        case layers.Softmax():
            return softmax(builder, layer, x)
        case layers.Ensemble():
            raise TypeError("A sweep takes one member at a time.")
        case _:
            assert_never(layer)


def matrix_of(builder: PlanBuilder, layer: Weighted) -> Matrix:
    if isinstance(layer, Quantized):
        return Matrix(builder.label(layer), layer.values, layer.bias, layer.scales)
    return Matrix(builder.label(layer), layer.weight, layer.bias)


def dense(builder: PlanBuilder, node: Dense, x: Signal) -> LayerPlan:
    matrix = matrix_of(builder, node)

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        roles = "slopes_before", "curvatures_before"
        return [Sensitivity(*builder.products(roles, matrix, after.slopes, after.curvatures, backward=True))]

    if x.variance and "squares_in" in node.arrays:
        return LayerPlan(Signal(builder.product("mean", matrix, x.mean), _by_factors(builder, node, x.variance)), back)
    return LayerPlan(Signal(*builder.products(("mean", "variance"), matrix, x.mean, x.variance, odds=x.odds)), back)


def _by_factors(builder: PlanBuilder, node: Dense, variance: Place) -> Place:
    name, tables = builder.label(node), node.arrays
    first = Matrix(f"{name}_squares_in", tables["squares_in"], takes_variances=True)
    second = Matrix(f"{name}_squares_out", tables["squares_out"], takes_variances=True)
    sums = builder.product("variance", second, builder.product("patterns", first, variance))
    scales = tables["square_scales"] * np.square(tables["scales"], dtype=np.float64)
    return builder.map("variance", units.times, sums, builder.constant(f"{name}_square_scales", scales))


def scale(builder: PlanBuilder, x: Signal, factors: Place, shift: Place | None = None) -> LayerPlan:
    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        slopes = builder.map("slopes_before", units.times, after.slopes, factors)
        curvatures = after.curvatures and builder.map(
            "curvatures_before", units.times_square, after.curvatures, factors
        )
        return [Sensitivity(slopes, curvatures)]

    mean = builder.map("mean", units.times, x.mean, factors)
    if shift:
        mean = builder.map("shifted", units.plus, mean, shift)
    return LayerPlan(
        Signal(mean, x.variance and builder.map("variance", units.times_square, x.variance, factors)), back
    )


def dropout(builder: PlanBuilder, rate: float, x: Signal) -> LayerPlan:
    noise = builder.map("noise", units.dropout_noise, x.mean, x.variance, rate)
    skews = builder.map("skews", units.dropout_skew, x.mean, x.variance, rate)
    live = builder.filled("live", 1, noise.width) if noise.width < noise.stride else 1.0
    feature = Feature(x.mean, builder.sum("all_noise", units.add_product, noise, live))

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        if after.curvatures is None:
            add_noise(after.slopes, noise)
            return [after]
        # A mask takes only two values, so its square is linear in it, and curvature acts as an extra slope.
        add_noise(builder.map("mask_slopes", units.times_plus, skews, after.curvatures, after.slopes), noise)
        return [
            Sensitivity(after.slopes, builder.map("curvatures_before", units.times, after.curvatures, 1 / (1 - rate)))
        ]

    if x.variance is None:
        return LayerPlan(Signal(x.mean, noise, odds=rate / (1 - rate)), back, feature)
    return LayerPlan(Signal(x.mean, builder.map("variance", units.plus, x.variance, noise)), back, feature)


def softmax(builder: PlanBuilder, node: Softmax, x: Signal) -> LayerPlan:
    """A softmax is always in a tail, whose points give the moments. Its slopes are averaged over the rows."""
    logits, live = x.mean, builder.filled("live", 1, node.width)
    largest = replace(builder.buffer("largest", logits.rows), is_column=True)
    builder.call(softmax_rules.row_maxima, logits.rows, logits.width, logits.stride, logits, largest)
    powers = builder.map("powers", softmax_rules.relative_exp, logits, largest, live)
    mass = builder.sum("mass", units.plus, powers)
    probabilities = builder.map("probabilities", softmax_rules.probability, powers, mass)

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        before = builder.zeros("slopes_before", node.width, after.slopes.rows)
        sizes = before.rows, probabilities.rows, probabilities.stride
        builder.call(softmax_rules.softmax_slopes, *sizes, node.log, probabilities, live, after.slopes, before)
        return [Sensitivity(before)]

    result = (
        builder.map("logarithms", softmax_rules.log_probability, logits, largest, mass) if node.log else probabilities
    )
    return LayerPlan(Signal(result, x.variance), back)


def add(builder: PlanBuilder, left: Signal, right: Signal) -> LayerPlan:
    mean = builder.map("mean", units.plus, left.mean, right.mean)
    variance = total(builder, "variance", left.variance, right.variance)
    return LayerPlan(Signal(mean, variance), lambda after, _: [after, after])


def total(builder: PlanBuilder, role: str, left: Place | None, right: Place | None) -> Place | None:
    """None stands for zeros."""
    return builder.map(role, units.plus, left, right) if left and right else left or right


def rearrange(builder: PlanBuilder, width: int, sources: list[Signal], pieces: list[tuple[int, int, int]]) -> LayerPlan:
    """Each source has a piece: the start and the width of what is taken from it, and where that goes."""

    def joined(role: str, parts: list[Place | None]) -> Place:
        whole = builder.zeros(role, width, max(source.mean.rows for source in sources))
        for part, (start, count, place) in zip(parts, pieces, strict=True):
            if part:
                builder.call(vectors.copy, whole.rows, count, part + start, part.step, whole + place, whole.stride)
        return whole

    def taken(role: str, whole: Place, source: Signal, start: int, count: int, place: int) -> Place:
        part = builder.zeros(role, source.mean.width, whole.rows)
        builder.call(vectors.copy, whole.rows, count, whole + place, whole.stride, part + start, part.stride)
        return part

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        return [
            Sensitivity(
                taken("slopes_before", after.slopes, source, *piece),
                after.curvatures and taken("curvatures_before", after.curvatures, source, *piece),
            )
            for source, piece in zip(sources, pieces, strict=True)
        ]

    mean, variances = joined("mean", [source.mean for source in sources]), [source.variance for source in sources]
    return LayerPlan(Signal(mean, joined("variance", variances) if any(variances) else None), back)
