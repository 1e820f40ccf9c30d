"""Plan what works on a feature map channel by channel."""

from collections.abc import Callable
from dataclasses import replace

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.signals import AddNoise, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.steps import Place
from edgemp.rules.basic import units, vectors
from edgemp.rules.layers import patches


def new_map(builder: PlanBuilder, role: str, width: int, rows: int, fill: float | None = None) -> Place:
    """Return a buffer that holds `fill`. Without one, its units are about to be written, so only padding is cleared."""
    buffer = builder.buffer(role, width, rows)
    start = width - width % builder.instruction_set.lanes if fill is None else 0
    if start < buffer.stride:
        builder.call(patches.fill, rows, start, buffer.stride, fill or 0.0, buffer)
    return buffer


def in_whole_vectors(builder: PlanBuilder, channels: int, plan: Callable[[Signal], LayerPlan], x: Signal) -> LayerPlan:
    """Run `plan` on a copy of the map in which each position's channels are padded to whole vectors."""
    padded = builder.instruction_set.padded(channels)
    if padded == channels:
        return plan(x)

    def copied(source: Place, old: int, new: int) -> Place:
        positions = source.width // old
        target = builder.zeros("channels", positions * new, source.rows)
        with builder.repeat("map", source.rows) as row:
            builder.call(vectors.copy, positions, channels, source.row(row), old, target.row(row), new)
        return target

    def resized(first: Place, second: Place | None, old: int, new: int) -> tuple[Place, Place | None]:
        return copied(first, old, new), second and copied(second, old, new)

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        [before] = inner.back(Sensitivity(*resized(after.slopes, after.curvatures, channels, padded)), add_noise)
        return [Sensitivity(*resized(before.slopes, before.curvatures, padded, channels))]

    inner = plan(Signal(*resized(x.mean, x.variance, channels, padded)))
    return LayerPlan(Signal(*resized(inner.signal.mean, inner.signal.variance, padded, channels)), back)


def channel_sums(builder: PlanBuilder, role: str, channels: int, values: Place, factors: Place | None = None) -> Place:
    """For each row and channel, sum the values times one row of factors over the positions."""
    sums = builder.zeros(role, channels, values.rows)
    with builder.repeat("map", values.rows) as row:
        builder.call(patches.sum_positions, values.width // channels, channels, values.row(row), factors, sums.row(row))
    return sums


def at_every_position(builder: PlanBuilder, role: str, values: Place, width: int) -> Place:
    """Repeat rows that have a value for each channel until they have `width` units."""
    if values.width == width:
        return values
    target = new_map(builder, role, width, values.rows)
    with builder.repeat("map", values.rows) as row:
        builder.call(
            vectors.copy, width // values.width, values.width, values.row(row), 0, target.row(row), values.width
        )
    return target


def channel_dropout(builder: PlanBuilder, rate: float, channels: int, x: Signal, by_unit: LayerPlan) -> LayerPlan:
    """Each unit's own moments are those `by_unit`, but one mask moves all of a channel's means together."""
    odds = rate / (1 - rate)

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        mask_slopes = channel_sums(builder, "mask_slopes", channels, after.slopes, x.mean)
        add_noise(mask_slopes, builder.filled("odds", odds, channels))
        if x.variance:
            add_noise(after.slopes, builder.map("noise", units.times, x.variance, odds))
        return [Sensitivity(after.slopes)]

    return replace(by_unit, back=back)
