"""Plan the layers that work unit by unit: activations, formulas, and the product or extreme of two signals."""

from collections.abc import Sequence
from dataclasses import replace

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers import formulas
from edgemp.compiler.plan.layers.signals import AddNoise, Feature, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.steps import Place
from edgemp.graph.layers import Activation, Formula, Operation
from edgemp.rules.activations.table import Curve, curve_of
from edgemp.rules.basic import units
from edgemp.rules.layers import pairs
from edgemp.rules.layers.operations import OPERATIONS


def curve(builder: PlanBuilder, node: Activation | Formula, x: Signal) -> LayerPlan:
    if x.variance is None:
        if isinstance(node, Formula):
            return _certain(formulas.evaluate(builder, node, [x.mean])[0])
        rules = _rules(builder, node)
        return _certain(builder.map("mean", rules.value, x.mean, *rules.arguments))
    mean, slopes, curvatures, residuals = curve_moments(builder, node, x.mean, x.variance)
    variance = builder.map("variance", units.activation_variance, slopes, x.variance, residuals)
    layer_plan = _expansion(builder, Signal(mean, variance), [slopes], curvatures, residuals)
    return replace(layer_plan, feature=Feature(slopes))


def curve_moments(builder: PlanBuilder, node: Activation | Formula, mean: Place, variance: Place | None) -> list[Place]:
    """Plan the mean, slope, curvature and residual. Without a variance, only the first two may be read."""
    if isinstance(node, Formula):
        return formulas.integrate(builder, node, mean, variance)
    rules = _rules(builder, node)
    return builder.map_several(formulas.MOMENTS, rules.moments, mean, variance or 0.0, *rules.arguments)


def _rules(builder: PlanBuilder, node: Activation) -> Curve:
    rules = curve_of(node.kind, node.parameters)
    if builder.fixed_layout and node.kind == "leaky_relu":  # PReLU learns its slope.
        slope = builder.filled(f"{builder.label(node)}_slope", node.parameters[0], node.width)
        return replace(rules, arguments=(slope,))
    return rules


def first_order(builder: PlanBuilder, node: Formula, sources: list[Signal]) -> LayerPlan:
    mean, slopes = formulas.evaluate(builder, node, [x.mean for x in sources])
    variance = None
    for x, slope in zip(sources, slopes, strict=True):
        if x.variance:
            variance = builder.map("variance", units.add_noise, variance or 0.0, slope, x.variance)
    return _expansion(builder, Signal(mean, variance), slopes)


def pair(builder: PlanBuilder, node: Operation, a: Signal, b: Signal, covariance: Place | None) -> LayerPlan:
    mean = builder.map("mean", OPERATIONS[node.kind].value, a.mean, b.mean)
    if not (a.variance or b.variance):
        return _certain(mean)
    noise = a.variance or 0.0, b.variance or 0.0, covariance or 0.0
    slopes, curvatures, residuals = [b.mean, a.mean], None, None
    if node.kind != "multiply":
        mean, *slopes, curvatures, residuals = builder.map_several(
            ["mean", "left_slopes", "right_slopes", "curvatures", "residuals"],
            *(pairs.extreme_moments, a.mean, b.mean, *noise, {"maximum": 1, "minimum": -1}[node.kind]),
        )
    elif a.variance and b.variance:
        mean = builder.map("mean", units.plus, mean, covariance) if covariance else mean
        residuals = builder.map("residuals", pairs.product_residual, a.variance, b.variance, covariance)
    variance = builder.map("variance", pairs.pair_variance, *slopes, *noise, residuals or 0.0)
    return _expansion(builder, Signal(mean, variance), slopes, curvatures, residuals)


def _certain(mean: Place) -> LayerPlan:
    return LayerPlan(Signal(mean), lambda after, _: [after])


def _expansion(
    builder: PlanBuilder,
    signal: Signal,
    slopes: Sequence[Place],
    curvatures: Place | None = None,
    residuals: Place | None = None,
) -> LayerPlan:
    """Plan a layer with a slope in each source, one curvature for all, and noise that the slopes do not explain."""

    def before(after: Sensitivity, own: Place) -> Sensitivity:
        curved = after.curvatures and builder.map("curvatures_before", units.times_square, after.curvatures, own)
        if curvatures:
            curved = builder.map("curvatures_before", units.chain_rule, after.slopes, after.curvatures, own, curvatures)
        return Sensitivity(builder.map("slopes_before", units.times, after.slopes, own), curved)

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        if residuals:
            add_noise(after.slopes, residuals)
        return [before(after, own) for own in slopes]

    return LayerPlan(signal, back)
