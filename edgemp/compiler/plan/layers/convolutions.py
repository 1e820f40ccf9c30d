"""Plan convolutions and gathers. Feature maps are flat, with the channels of each position side by side."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.layers.channels import in_whole_vectors, new_map
from edgemp.compiler.plan.layers.signals import AddNoise, LayerPlan, Sensitivity, Signal
from edgemp.compiler.plan.steps import Matrix, Place, Product
from edgemp.graph.feature_maps import Convolution, Offsets, summed_offsets
from edgemp.rules.basic import units
from edgemp.rules.layers import patches as rules
from edgemp.rules.layers.patches import Patches, Positions

_PATCHES_WITH_A_CACHE = 48
_TAPS_IN_REGISTERS = 9
_SHORTEST_LINE = 6
"""With fewer positions on a line, too few would share each load of a weight."""

_Maps = tuple[Place, Place | None]
"""The first goes with the weights, and the second with their squares."""


def convolution(builder: PlanBuilder, node: Convolution, matrix: Matrix, x: Signal) -> LayerPlan:
    """The patches that a convolution reads are the rows of an ordinary matrix product."""
    if node.is_depthwise:
        return _depthwise(builder, node, matrix, x)
    isa, positions = builder.instruction_set, math.prod(node.output_size)
    inputs, outputs = node.input_channels // node.groups, node.channels // node.groups
    rounds = -(-positions // (isa.batch_rows if isa.microcontroller else _PATCHES_WITH_A_CACHE))
    rows, runs, length = -(-positions // rounds), _taps(node, node.input_channels), inputs
    if runs.column_step == length:  # The taps of one line are neighbours, and move as one run.
        runs, length = replace(runs, columns=1), runs.columns * length
    patches = Patches(_corners(node, node.input_channels), runs, length, rows, isa.padded(matrix.weight.shape[1]))
    results = Patches(
        Positions(1, 0, positions, node.channels), Positions(1, 0, 1, 0), outputs, rows, isa.padded(outputs)
    )

    def multiply_gathered(sources: _Maps, targets: _Maps, backward: bool) -> None:
        """A few patches at a time are copied into rows, one group after another."""
        read, written = (results, patches) if backward else (patches, results)

        def gathered(feature_map: Place, first: int) -> Place:
            block = builder.buffer("patches", outputs if backward else matrix.weight.shape[1], rows)
            builder.call(rules.gather_patches, read, first, feature_map, block)
            return block

        for group in range(node.groups):
            source_start = group * (outputs if backward else inputs)
            target_start = group * (inputs if backward else outputs)
            with builder.repeat("map", sources[0].rows) as row, builder.repeat("position", positions, rows) as first:
                block = gathered(sources[0].row(row) + source_start, first)
                block2 = sources[1] and gathered(sources[1].row(row) + source_start, first)
                weights = _group(matrix, group, node.groups)
                sums = builder.products(("sums", "squared_sums"), weights, block, block2, backward=backward)
                for part, target in zip(sums, targets, strict=True):
                    if part and target:
                        at = target.row(row) + target_start
                        builder.call(rules.scatter_patches, written, backward, first, part, at)

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        slopes = builder.zeros("slopes_before", node.source.width, after.slopes.rows)
        curvatures = after.curvatures and builder.zeros("curvatures_before", slopes.width, slopes.rows)
        multiply_gathered((after.slopes, after.curvatures), (slopes, curvatures), backward=True)
        return [Sensitivity(slopes, curvatures)]

    mean = new_map(builder, "mean", node.width, x.mean.rows)
    variance = x.variance and new_map(builder, "variance", node.width, x.mean.rows)
    is_simple = matrix.scales is None and node.groups == 1 and results.stride == outputs
    if is_simple and 1 in (runs.lines, runs.columns) and node.output_size[1] >= min(positions, _SHORTEST_LINE):
        _multiply_in_place(builder, matrix, patches, x, Signal(mean, variance))
    else:
        multiply_gathered((x.mean, x.variance), (mean, variance), backward=False)
    return LayerPlan(Signal(mean, variance), back)


def _multiply_in_place(builder: PlanBuilder, matrix: Matrix, patches: Patches, x: Signal, y: Signal) -> None:
    """The patches along a line are evenly spaced, so a product in floats can read them as rows where they lie."""
    corners, runs, (outputs, inputs) = patches.corners, patches.runs, matrix.weight.shape

    def as_rows(feature_map: Place, width: int, line_step: int, column_step: int) -> Place:
        start = replace(feature_map.row(row), stride=line_step).row(line)
        return replace(start, width=width, stride=column_step, rows=corners.columns)

    read = partial(as_rows, width=inputs, line_step=corners.line_step, column_step=corners.column_step)
    written = partial(as_rows, width=outputs, line_step=corners.columns * outputs, column_step=outputs)
    spacing = runs.lines * runs.columns, runs.line_step if runs.lines > 1 else runs.column_step
    with builder.repeat("map", x.mean.rows) as row, builder.repeat("line", corners.lines) as line:
        x2, y2 = x.variance and read(x.variance), y.variance and written(y.variance)
        builder.add(Product(matrix, False, read(x.mean), written(y.mean), x2, y2, runs=spacing))


def _corners(node: Convolution, channels: int) -> Positions:
    (lines, columns), (down, across) = node.output_size, node.stride
    return Positions(lines, down * node.size[1] * channels, columns, across * channels)


def _taps(node: Convolution, channels: int) -> Positions:
    (lines, columns), (down, across) = node.kernel, node.dilation
    return Positions(lines, down * node.size[1] * channels, columns, across * channels)


def _group(matrix: Matrix, index: int, groups: int) -> Matrix:
    if groups == 1:
        return matrix
    bias, scales = (None if table is None else np.split(table, groups)[index] for table in (matrix.bias, matrix.scales))
    return Matrix(f"{matrix.name}_group{index + 1}", np.split(matrix.weight, groups)[index], bias, scales)


def _depthwise(builder: PlanBuilder, node: Convolution, matrix: Matrix, x: Signal) -> LayerPlan:
    """A product of one column would waste the registers, so the lanes run along the channels."""
    plan = partial(in_whole_vectors, builder, node.channels, partial(_by_channel, builder, node, matrix))
    if node.channels == node.input_channels:
        return plan(x)
    # Each input channel feeds several outputs, so it is repeated first.
    (lines, columns), inputs = node.size, node.input_channels
    offsets = (
        np.arange(lines) * columns * inputs,
        np.arange(columns) * inputs,
        np.repeat(range(inputs), node.channels // inputs),
    )
    repeated = gather(builder, matrix.name, tuple(tuple(table.tolist()) for table in offsets), 0.0, x)
    result = plan(repeated.signal)
    return LayerPlan(result.signal, lambda after, add_noise: repeated.back(result.back(after, add_noise)[0], add_noise))


def _by_channel(builder: PlanBuilder, node: Convolution, matrix: Matrix, x: Signal) -> LayerPlan:
    weights = builder.constant(f"{matrix.name}_weights", matrix.weight.T)
    channels, positions = weights.stride, math.prod(node.output_size)
    grid = _taps(node, channels)
    taps = [i * grid.line_step + j * grid.column_step for i in range(grid.lines) for j in range(grid.columns)]
    parts = []
    for first in range(0, len(taps), _TAPS_IN_REGISTERS):
        offsets = tuple(tap - taps[first] for tap in taps[first : first + _TAPS_IN_REGISTERS])
        parts.append((rules.Depthwise(_corners(node, channels), offsets, channels), weights.row(first), taps[first]))
    scales = None if matrix.scales is None else builder.constant(f"{matrix.name}_scales", matrix.scales)

    def each_position(role: str, rule: Callable[..., object], values: Place, *operands: object) -> Place:
        by_position = replace(values, width=channels, stride=channels, rows=values.rows * positions)
        return replace(values, memory=builder.map(role, rule, by_position, *operands).memory)

    def convolved(role: str, source: Place, squared: bool) -> Place:
        result = builder.buffer(role, positions * channels, source.rows)
        with builder.repeat("map", result.rows) as row:
            for part, own, start in parts:
                builder.call(
                    rules.convolve_channels, part, squared, start > 0, own, source.row(row) + start, result.row(row)
                )
        return result

    def convolved_back(role: str, after: Place, squared: bool) -> Place:
        if scales:
            after = each_position("scaled", units.times_square if squared else units.times, after, scales)
        before = builder.zeros(role, x.mean.width, after.rows)
        with builder.repeat("output", before.rows) as row:
            for part, own, start in parts:
                builder.call(rules.convolve_channels_back, part, squared, own, after.row(row), before.row(row) + start)
        return before

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        curvatures = after.curvatures and convolved_back("curvatures_before", after.curvatures, True)
        return [Sensitivity(convolved_back("slopes_before", after.slopes, False), curvatures)]

    bias = builder.constant(f"{matrix.name}_bias", node.bias)
    mean = each_position("mean", units.times_plus, convolved("sums", x.mean, False), scales or 1.0, bias)
    variance = x.variance and convolved("variance", x.variance, True)
    if variance and scales:
        variance = each_position("variance", units.times_square, variance, scales)
    return LayerPlan(Signal(mean, variance), back)


def gather(builder: PlanBuilder, name: str, offsets: Offsets, fill: float, x: Signal) -> LayerPlan:
    width, has_gaps = math.prod(map(len, offsets)), min(map(min, offsets)) < 0
    down, across, length = _as_runs(offsets)
    tables = [
        builder.constant(f"{name}_{axis}", table, pad=False, layout=offsets)
        for axis, table in (("down", down), ("across", across))
    ]

    def moved(source: Place, target: Place, is_back: bool) -> Place:
        with builder.repeat("map", target.rows) as row:
            sizes = len(down), len(across), length
            builder.call(rules.gather_runs, *sizes, is_back, tables[0], tables[1], source.row(row), target.row(row))
        return target

    def forward(role: str, source: Place, value: float) -> Place:
        return moved(source, new_map(builder, role, width, source.rows, value if has_gaps else None), False)

    def backward(role: str, after: Place) -> Place:
        return moved(after, builder.zeros(role, x.mean.width, after.rows), True)

    def back(after: Sensitivity, _: AddNoise) -> list[Sensitivity]:
        curvatures = after.curvatures and backward("curvatures_before", after.curvatures)
        return [Sensitivity(backward("slopes_before", after.slopes), curvatures)]

    return LayerPlan(Signal(forward("mean", x.mean, fill), x.variance and forward("variance", x.variance, 0.0)), back)


def _as_runs(offsets: Offsets) -> tuple[np.ndarray, np.ndarray, int]:
    """Return two short tables whose sums are where runs of neighbouring units start, and the runs' length."""
    tables, length = list(offsets), 1
    while tables and tables[-1] == tuple(range(0, length * len(tables[-1]), length)):
        length *= len(tables.pop())
    sizes = list(map(len, tables))
    cut = min(range(len(tables) + 1), key=lambda cut: math.prod(sizes[:cut]) + math.prod(sizes[cut:]))
    return summed_offsets(tables[:cut]), summed_offsets(tables[cut:]), length
