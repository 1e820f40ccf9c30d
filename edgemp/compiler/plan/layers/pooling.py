"""Plan pooling, one window at a time."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.channels import in_whole_vectors, new_map
from edgemp.compiler.plan.layers.signals import AddNoise, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.steps import Place
from edgemp.graph.feature_maps import Pair
from edgemp.graph.pooling import Pooling
from edgemp.rules.basic import units
from edgemp.rules.layers import pooling as rules


def pool(builder: PlanBuilder, pooling: Pooling, x: Signal) -> LayerPlan:
    """`x` is the signal of the pooling's `source`."""
    plan = _mean if pooling.pool.kind == "mean" else _maximum if x.variance or pooling.dropout else _certain_maximum
    return in_whole_vectors(builder, pooling.pool.channels, partial(plan, _Windows(builder, pooling)), x)


class _Window(NamedTuple):
    """This is one window, inside the loops that visit them all."""

    listed: Place
    line: int
    column: int
    output_size: Pair

    def of(self, results: Place, row: int = 0) -> Place:
        """Return this window's part of a place that has an equal part for each."""
        lines, columns = self.output_size
        line = replace(results.row(row), stride=results.width // lines).row(self.line)
        return replace(line, stride=line.stride // columns).row(self.column)


class _Windows:
    """These are a pool's windows, on a map whose channels fill whole vectors."""

    def __init__(self, builder: PlanBuilder, pooling: Pooling) -> None:
        self.builder, self.pooling, node = builder, pooling, pooling.pool
        self.channels = builder.instruction_set.padded(node.channels)
        self.width = math.prod(node.output_size) * self.channels
        self.taps = math.prod(node.window_size)

    def tables(self, role: str, by_axis: Iterable[ArrayLike]) -> list[Place]:
        """Store a constant for each axis, with a row for each window along it."""
        name = f"{self.builder.label(self.pooling.pool)}_{role}"
        rows = [
            np.reshape(table, (count, -1)) for table, count in zip(by_axis, self.pooling.pool.output_size, strict=True)
        ]
        return [self.builder.constant(f"{name}{axis + 1}", table, pad=False) for axis, table in enumerate(rows)]

    @contextmanager
    def each(self) -> Iterator[_Window]:
        builder, node = self.builder, self.pooling.pool
        steps = node.size[1] * self.channels, self.channels
        gaps = node.dilation[0] * steps[0], node.dilation[1] * steps[1]
        axes = zip(node.windows, steps, strict=True)
        down, across = self.tables("windows", ([(at * step, count) for at, count, _ in axis] for axis, step in axes))
        with builder.repeat("line", down.rows) as line, builder.repeat("column", across.rows) as column:
            listed = builder.buffer("window", 1 + self.taps)
            builder.call(rules.list_window, *gaps, down.row(line), across.row(column), listed)
            yield _Window(listed, line, column, node.output_size)


def _mean(windows: _Windows, x: Signal) -> LayerPlan:
    builder, channels, pooling = windows.builder, windows.channels, windows.pooling
    factors = [np.array([1 / divisor for _, _, divisor in axis]) for axis in pooling.pool.windows]
    noise = pooling.dropout and builder.map("noise", units.dropout_noise, x.mean, x.variance, pooling.dropout.rate)

    def summed(role: str, source: Place, by_axis: Iterable[ArrayLike]) -> Place:
        result, (down, across) = builder.buffer(role, windows.width, source.rows), windows.tables(role, by_axis)
        with windows.each() as window, builder.repeat("map", source.rows) as row:
            own = down.row(window.line), across.row(window.column)
            builder.call(rules.average, channels, window.listed, *own, source.row(row), window.of(result, row))
        return result

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        before = builder.zeros("slopes_before", x.mean.width, after.slopes.rows)
        down, across = windows.tables("mean", factors)
        with windows.each() as window, builder.repeat("output", before.rows) as row:
            own = down.row(window.line), across.row(window.column)
            builder.call(
                rules.average_back, channels, window.listed, *own, window.of(after.slopes, row), before.row(row)
            )
        if noise:
            add_noise(before, noise)
        return [Sensitivity(before)]

    variance = x.variance and summed("variance", x.variance, pooling.variance_factors)
    if noise:
        added = summed("noise", noise, [each**2 for each in factors])
        variance = builder.map("variance", units.plus, variance, added) if variance else added
    return LayerPlan(Signal(summed("mean", x.mean, factors), variance), back)


def _certain_maximum(windows: _Windows, x: Signal) -> LayerPlan:
    builder = windows.builder
    mean = builder.buffer("mean", windows.width, x.mean.rows)
    with windows.each() as window, builder.repeat("map", mean.rows) as row:
        builder.call(rules.largest, windows.channels, window.listed, x.mean.row(row), window.of(mean, row))
    return LayerPlan(Signal(mean), lambda after, _: [after])


def _maximum(windows: _Windows, x: Signal) -> LayerPlan:
    builder, channels, pooling = windows.builder, windows.channels, windows.pooling
    assert x.mean.rows == 1, "The moments of feature maps are planned for one input at a time."
    mean, variance = builder.buffer("mean", windows.width), builder.buffer("variance", windows.width)
    slopes, curvatures = (builder.buffer(role, windows.width * windows.taps) for role in ("slopes", "curvatures"))
    residuals = builder.buffer("residuals", windows.width) if x.variance else variance
    apart = x.variance and builder.map("own_variance", units.times, x.variance, 1 - pooling.correlation)
    with windows.each() as window:
        moments, own_slopes = (window.of(mean), window.of(variance)), window.of(slopes)
        if pooling.dropout:
            layer = rules.Dropped(channels, pooling.dropout.rate, pooling.ranks, pooling.rectified)
            scratch = builder.buffer("rivals", 2 * windows.taps * builder.instruction_set.lanes)
            wanted = own_slopes if apart or pooling.shares_masks else None
            builder.call(rules.largest_kept, layer, window.listed, x.mean, apart, scratch, *moments, wanted)
        elif apart:
            builder.call(rules.largest_moments, channels, window.listed, x.mean, apart, *moments, own_slopes)
        if apart and x.variance:
            gain = (1 - pooling.correlation) / (1 - (pooling.dropout.rate if pooling.dropout else 0))
            known = own_slopes, apart, window.of(variance)
            builder.call(rules.maximum_curvatures, channels, gain, window.listed, *known, window.of(curvatures))
            found = own_slopes, x.variance, window.of(variance), window.of(residuals)
            builder.call(rules.finish_maximum, channels, pooling.correlation, window.listed, *found)

    def through(role: str, *terms: tuple[Place, bool, Place | None]) -> Place:
        """Each term has a factor for each tap, whether to square it, and the rows that it multiplies."""
        given = [(by_tap, squared, after) for by_tap, squared, after in terms if after]
        before = builder.zeros(role, x.mean.width, given[0][2].rows)
        with windows.each() as window, builder.repeat("output", before.rows) as row:
            for by_tap, squared, after in given:
                found = window.of(by_tap), window.of(after, row)
                builder.call(rules.largest_back, channels, squared, window.listed, *found, before.row(row))
        return before

    def back(after: Sensitivity, add_noise: AddNoise) -> list[Sensitivity]:
        if pooling.shares_masks:
            shares = builder.buffer("shares", slopes.width)
            with windows.each() as window:
                found = window.of(slopes), window.of(residuals), window.of(shares)
                builder.call(rules.share_residual, channels, window.listed, *found)
            mask_slopes = through("mask_slopes", (shares, False, after.slopes))
            add_noise(mask_slopes, new_map(builder, "ones", x.mean.width, 1, fill=1.0))
        else:
            add_noise(after.slopes, builder.map("noise", units.times, residuals, pooling.residual_weight))
        curved = x.variance and through(
            "curvatures_before", (curvatures, False, after.slopes), (slopes, True, after.curvatures)
        )
        return [Sensitivity(through("slopes_before", (slopes, False, after.slopes)), curved)]

    return LayerPlan(Signal(mean, variance), back)
