"""Plan a norm, alone and between a dropout and an activation (the DroQ block)."""

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.signals import AddNoise, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.layers.unitwise import curve_moments
from edgemp.compiler.plan.steps import Place
from edgemp.graph.layers import LayerNorm
from edgemp.graph.structure import DroqBlock
from edgemp.rules.basic import units
from edgemp.rules.layers import layer_norm as rules


def layer_norm(builder: PlanBuilder, norm: LayerNorm, x: Signal) -> LayerPlan:
    live, gain, share = builder.filled("live", 1, norm.width), builder.parameter(norm, "gain"), 1 / norm.width
    centre, per_spread, pull = _statistics(builder, norm, x)
    normalised = builder.map("normalised", rules.normalised, x.mean, centre, per_spread, live)
    factors = builder.map("factors", units.times, gain, per_spread)
    mean = builder.map("mean", units.times_plus, gain, normalised, builder.parameter(norm, "shift"))
    # This is the direction in which the divisor grows, and so cancels a change.
    radial = normalised if pull is per_spread else builder.map("radial", rules.normalised, x.mean, centre, pull, live)

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        slopes = builder.map("direct_slopes", units.times, after.slopes, factors)
        curvatures = after.curvatures and builder.map(
            "curvatures_before", units.times_square, after.curvatures, factors
        )
        level = builder.sum("level", units.add_product, slopes, live) if norm.centred else 0.0
        trend = builder.sum("trend", units.add_product, slopes, radial)
        slopes = builder.map("slopes_before", rules.uncancelled, slopes, level, trend, live, radial, share)
        return [Sensitivity(slopes, curvatures)]

    if x.variance is None:
        return LayerPlan(Signal(mean), back)
    sums = (
        builder.sum("level", units.add_product, x.variance, live) if norm.centred else 0.0,
        builder.sum("trend", units.add_product, x.variance, radial) if norm.centred else 0.0,
        builder.sum("bend", units.add_noise, radial, x.variance),
    )
    variance = builder.map(
        "variance", rules.normalised_variance, x.variance, radial, factors, *sums, share, norm.centred
    )
    return LayerPlan(Signal(mean, variance), back)


def droq(builder: PlanBuilder, block: DroqBlock, x: Signal) -> LayerPlan:
    """Each unit is either kept or dropped. It acts on the outputs directly, and through the centre and the spread."""
    norm, rate = block.norm, block.dropout.rate
    variance = x.variance or 0.0
    noise = builder.map("noise", units.dropout_noise, x.mean, x.variance, rate)
    noisy = Signal(x.mean, builder.map("noisy", units.plus, noise, variance))
    centre, per_spread, pull = _statistics(builder, norm, noisy)
    factors = builder.map("factors", units.times, builder.parameter(norm, "gain"), per_spread)
    kept_in, kept_variance_in, dropped_in = builder.map_several(
        ["kept_in", "kept_variance_in", "dropped_in"],
        *(rules.kept_and_dropped, x.mean, variance, factors, builder.parameter(norm, "shift"), centre, rate),
    )
    kept, kept_slopes, kept_curvatures, kept_residuals = curve_moments(
        builder, block.activation, kept_in, kept_variance_in
    )
    dropped, dropped_slopes, *_ = curve_moments(builder, block.activation, dropped_in, None)
    mean_out, variance_out, jumps, residuals = builder.map_several(
        ["mean", "variance", "jumps", "residuals"],
        *(rules.mixture, kept, kept_slopes, kept_variance_in, kept_residuals, dropped, rate),
    )
    # How each unit's mean moves with the centre and with the spread is the same for every output.
    with_centre, with_spread = builder.map_several(
        ["with_centre", "with_spread"],
        *(rules.statistics_slopes, x.mean, factors, centre, pull, kept_slopes, dropped_slopes),
        *(rate, norm.width, norm.centred),
    )

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        by_centre = builder.sum("by_centre", units.add_product, after.slopes, with_centre)
        by_spread = builder.sum("by_spread", units.add_product, after.slopes, with_spread)
        live, indirect = builder.filled("live", 1, norm.width), (x.mean, centre, by_centre, by_spread, rate)
        direct = builder.map("direct", rules.jump_slope, after.slopes, after.curvatures, jumps, rate)
        mask_slopes = builder.map("mask_slopes", rules.mask_slope, direct, variance, *indirect)
        add_noise(mask_slopes, builder.filled("mask_variance", rate * (1 - rate), norm.width))
        add_noise(after.slopes, residuals)
        slopes = builder.map("slopes_before", rules.unit_slope, after.slopes, factors, kept_slopes, live, *indirect)
        curvatures = builder.map(
            "curvatures_before", rules.unit_curvature, after.slopes, factors, kept_curvatures, rate
        )
        return [Sensitivity(slopes, curvatures)]

    return LayerPlan(Signal(mean_out, variance_out), back)


def _statistics(builder: PlanBuilder, norm: LayerNorm, x: Signal) -> tuple[Place | float, Place, Place]:
    """Plan columns of each row's centre, and of the 1 / R and 1 / Q of `inverse_divisor`."""
    live, share = builder.filled("live", 1, norm.width), 1 / norm.width
    variances = x.variance and builder.sum("variances", units.add_product, x.variance, live)
    centre: Place | float = 0.0
    if norm.centred:
        centre = builder.map("centre", units.times, builder.sum("total", units.add_product, x.mean, live), share)
    squares = builder.sum("squares", rules.add_squared_deviation, x.mean, centre, live)
    squared = builder.map("squared", rules.squared_spread, squares, variances, share, norm.epsilon, norm.centred)
    if norm.margin or norm.floor:
        per_spread, pull = builder.map_several(
            ["per_spread", "pull"], rules.inverse_divisor, squared, norm.margin, norm.floor
        )
    else:
        per_spread = pull = builder.map("per_spread", rules.inverse_spread, squared)
    return centre, per_spread, pull
