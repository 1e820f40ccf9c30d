"""Plan a dense layer's matrix products: the shape of the register tiles, and the layout of the weights."""

from dataclasses import dataclass
from functools import cache

from edgemp.compiler.instruction_sets import CACHE_LINE, InstructionSet
from edgemp.compiler.language.ir import Constant, Expression
from edgemp.compiler.language.operators import offset
from edgemp.compiler.plan.builder import Builder
from edgemp.graph.layers import Dense
from edgemp.rules import dense as rules
from edgemp.rules import vectors

_MOST_TILE_ROWS = 6
_FMA_LATENCY = 4
_LOOP_INSTRUCTIONS = 3
_PREFETCHED_WEIGHTS = 2**15  # layers this large come from beyond the first caches
_PREFETCH_DISTANCE = 512


@dataclass(frozen=True)
class Pair:
    """Rows that go through the weights, and perhaps rows that go through the squared weights."""

    first: Expression
    second: Expression | None = None
    odds: float | None = None
    """If the second rows are known to be this multiple of the first's squares."""


def multiply(builder: Builder, layer: Dense, rows: int, x: Pair, y: Pair, *, backward: bool = False) -> None:
    """Forward, y = x @ W.T + b. Backward, y = x @ W."""
    isa = builder.instruction_set
    outputs, inputs = layer.weight.T.shape if backward else layer.weight.shape
    dot = _uses_dot(isa, layer, backward)
    x_stride, y_stride = isa.padded(inputs), isa.padded(outputs)
    steps, columns = (x_stride // isa.lanes, outputs) if dot else (inputs, y_stride // isa.lanes)
    if dot and outputs < y_stride:
        for target in filter(None, (y.first, y.second)):
            builder.call(vectors.clear, rows * y_stride, target)
    bias = builder.constant(f"{builder.label(layer)}_bias", layer.bias) if not backward and layer.bias.any() else None
    streams_from_far = isa.x86 and layer.weight.size >= _PREFETCHED_WEIGHTS
    tile_rows, tile_columns = _best_tile(isa, dot, rows, columns, 1 if x.second is None else 2)
    for first_column, width, panels in _runs(columns, tile_columns):
        weights, (panel_stride, step_stride, column_stride) = _weights(
            builder, layer, backward, dot, first_column, width, panels
        )
        lines = range(_PREFETCH_DISTANCE, _PREFETCH_DISTANCE + step_stride, CACHE_LINE)
        start = first_column * (1 if dot else isa.lanes)
        for first_row, height, groups in _runs(rows, tile_rows):
            tiling = rules.Tiling(
                rows=height,
                columns=width,
                groups=groups,
                panels=panels,
                steps=steps,
                dot=dot,
                panel_stride=panel_stride,
                step_stride=step_stride,
                column_stride=column_stride,
                x_stride=x_stride,
                y_stride=y_stride,
                burst=_bursts(isa, dot, width),
                odds=x.odds if rows == 1 else None,  # several rows do better to share the squared weights
                prefetches=tuple(lines) if streams_from_far else (),
                label=f"{inputs}_to_{outputs}",
            )
            x_at, y_at = first_row * x_stride, first_row * y_stride + start
            first = offset(x.first, x_at), offset(y.first, y_at)
            second = x.second and offset(x.second, x_at), y.second and offset(y.second, y_at)
            builder.call(rules.multiply, tiling, weights, bias and offset(bias, start), *first, *second)


def weight_rows(builder: Builder, layer: Dense) -> Constant:
    """The weights, one padded row for each of the layer's outputs."""
    return builder.constant(f"{builder.label(layer)}_weights", layer.weight)


def _uses_dot(isa: InstructionSet, layer: Dense, backward: bool) -> bool:
    """A few outputs would leave lanes or registers idle. With one copy of the weights, backward is the reverse."""
    if isa.microcontroller and backward:
        return not _uses_dot(isa, layer, backward=False)
    outputs, inputs = layer.weight.T.shape if backward else layer.weight.shape
    return bool(outputs < max(2 * isa.lanes, 8) and inputs >= max(2 * outputs, isa.lanes))


def _weights(
    builder: Builder, layer: Dense, backward: bool, dot: bool, first: int, width: int, panels: int
) -> tuple[Expression, tuple[int, int, int]]:
    """Where a run of panels starts, and the strides between its panels, steps and columns."""
    lanes, name = builder.instruction_set.lanes, f"{builder.label(layer)}_weights"
    matrix = builder.padded(layer.weight if dot != backward else layer.weight.T)
    if builder.instruction_set.microcontroller:
        step, column = (lanes, matrix.shape[1]) if dot else (matrix.shape[1], lanes)
        return offset(builder.constant(name, matrix), first * column), (width * column, step, column)
    # With a cache, each panel is laid out in the order in which it is read.
    vectors = matrix.reshape(len(matrix), -1, lanes)
    by_column = (vectors if dot else vectors.swapaxes(0, 1))[first : first + panels * width]
    packed = by_column.reshape(panels, width, -1, lanes).swapaxes(1, 2)
    return builder.constant(name, packed), (packed[0].size, width * lanes, lanes)


def _runs(count: int, tile: int) -> list[tuple[int, int, int]]:
    """Cut `count` into whole tiles and a remainder: (start, size, repeats) for each."""
    repeats, rest = divmod(count, tile)
    return [(0, tile, repeats), (count - rest, rest, 1)] if rest else [(0, tile, repeats)]


def _bursts(isa: InstructionSet, dot: bool, width: int) -> bool:
    return isa.lanes == 1 and not dot and width == rules.BURST


@cache
def _best_tile(isa: InstructionSet, dot: bool, rows: int, columns: int, powers: int) -> tuple[int, int]:
    def registers(height: int, width: int) -> int:
        sums, operand = powers * height * width, 0 if isa.scalar_operands and not dot else 1
        streams = height == 1 and isa.lanes > 1  # on scalar cores, compilers fetch a whole step's weights at once
        return sums + (1 + powers * operand if streams else width + operand)

    def step_cost(height: int, width: int) -> float:
        arithmetic, loads = width * (powers * height + powers - 1), powers * height
        loads += 1 if _bursts(isa, dot, width) else width
        if isa.microcontroller:
            return arithmetic + loads + _LOOP_INSTRUCTIONS
        # Two of each issue per cycle. The small term prefers fewer instructions in all.
        return max(arithmetic / 2, loads / 2, _FMA_LATENCY) + (arithmetic + loads + _LOOP_INSTRUCTIONS) / 8

    def cost(tile: tuple[int, int]) -> float:
        return sum(
            groups * panels * step_cost(height, width)
            for _, height, groups in _runs(rows, tile[0])
            for _, width, panels in _runs(columns, tile[1])
        )

    heights, widths = range(1, min(rows, _MOST_TILE_ROWS) + 1), range(1, min(columns, 16) + 1)
    return min(((h, w) for h in heights for w in widths if registers(h, w) <= isa.registers), key=cost)
