"""Turn a product in floats into calls of its rule: choose the register tiles, and lay out the weights."""

from collections.abc import Iterator
from functools import cache

from edgemp.compiler.instruction_sets import CACHE_LINE, InstructionSet
from edgemp.compiler.plan.passes.tiles import LOOP_INSTRUCTIONS, best_tile, runs
from edgemp.compiler.plan.steps import Call, Matrix, Place, Product
from edgemp.compiler.plan.storage import Storage
from edgemp.rules.basic import vectors
from edgemp.rules.layers import dense as rules

_FMA_LATENCY = 4
_PREFETCHED_WEIGHTS = 2**15  # Layers this large come from beyond the first caches.
_PREFETCH_DISTANCE = 512


def calls(product: Product, storage: Storage) -> Iterator[Call]:
    isa, matrix, x, y = storage.instruction_set, product.matrix, product.x, product.y
    dot = product.runs is None and _uses_dot(isa, matrix, product.backward)
    x_runs, run_stride = product.runs or (1, 0)
    steps, columns = (x.stride // isa.lanes, y.width) if dot else (x.width, y.stride // isa.lanes)
    if dot and y.width < y.stride:
        yield from (Call.of(vectors.clear, target.size, target) for target in product.writes)
    bias = None if product.backward or matrix.bias is None else storage.constant(f"{matrix.name}_bias", matrix.bias)
    streams_from_far = isa.x86 and isa.packs_weights and matrix.weight.dtype == "float32"
    streams_from_far &= matrix.weight.size >= _PREFETCHED_WEIGHTS
    x2 = product.x2 if product.odds is None else None
    tile_rows, tile_columns = _best_tile(isa, dot, x.rows, columns, len(product.writes))
    for first_column, width, panels in runs(columns, tile_columns):
        weights, (panel_stride, step_stride, column_stride) = _weights(
            storage, product, dot, first_column, width, panels
        )
        lines = range(_PREFETCH_DISTANCE, _PREFETCH_DISTANCE + step_stride, CACHE_LINE)
        start = first_column * (1 if dot else isa.lanes)
        for first_row, height, groups in runs(x.rows, tile_rows):
            tiling = rules.Tiling(
                rows=height,
                columns=width,
                groups=groups,
                panels=panels,
                runs=x_runs,
                run_stride=run_stride,
                steps=steps // x_runs,
                dot=dot,
                panel_stride=panel_stride,
                step_stride=step_stride,
                column_stride=column_stride,
                x_stride=x.stride,
                y_stride=y.stride,
                burst=_bursts(isa, dot, width) and matrix.weight.dtype == "float32",
                odds=product.odds,
                prefetches=tuple(lines) if streams_from_far else (),
                label=f"{x.width}_to_{y.width}",
            )
            yield Call.of(
                rules.multiply,
                tiling,
                weights,
                bias and bias + start,
                x=x.row(first_row),
                y=y.row(first_row) + start,
                x2=x2 and x2.row(first_row),
                y2=product.y2 and product.y2.row(first_row) + start,
            )


def _uses_dot(isa: InstructionSet, matrix: Matrix, backward: bool) -> bool:
    """A few outputs would leave lanes or registers idle. With one copy of the weights, backward is the reverse."""
    if isa.microcontroller and backward:
        return not _uses_dot(isa, matrix, backward=False)
    outputs, inputs = matrix.weight.T.shape if backward else matrix.weight.shape
    return bool(outputs < max(2 * isa.lanes, 8) and inputs >= max(2 * outputs, isa.lanes))


def _weights(
    storage: Storage, product: Product, dot: bool, first: int, width: int, panels: int
) -> tuple[Place, tuple[int, int, int]]:
    """Return where a run of panels starts, and the strides between its panels, steps and columns."""
    lanes, name = storage.instruction_set.lanes, f"{product.matrix.name}_weights"
    is_by_row = dot != product.backward
    layout, weight = ("rows", product.matrix.weight) if is_by_row else ("columns", product.matrix.weight.T)
    if storage.instruction_set.microcontroller or not storage.instruction_set.packs_weights:
        whole = storage.constant(name, weight, layout=layout)
        step, column = (lanes, whole.stride) if dot else (whole.stride, lanes)
        return whole + first * column, (width * column, step, column)
    # With a cache, each panel is laid out in the order in which it is read.
    vectors = storage.padded(weight).reshape(len(weight), -1, lanes)
    by_column = (vectors if dot else vectors.swapaxes(0, 1))[first : first + panels * width]
    packed = by_column.reshape(panels, width, -1, lanes).swapaxes(1, 2)
    return storage.constant(name, packed, layout=(layout, dot, first, width)), (packed[0].size, width * lanes, lanes)


def _bursts(isa: InstructionSet, dot: bool, width: int) -> bool:
    return isa.lanes == 1 and not dot and width == rules.BURST


@cache
def _best_tile(isa: InstructionSet, dot: bool, rows: int, columns: int, powers: int) -> tuple[int, int]:
    def registers(height: int, width: int) -> int:
        sums, operand = powers * height * width, 0 if isa.scalar_operands and not dot else 1
        streams = height == 1 and isa.lanes > 1  # On scalar cores, compilers fetch a whole step's weights at once.
        return sums + (1 + powers * operand if streams else width + operand)

    def step_cost(height: int, width: int) -> float:
        arithmetic, loads = width * (powers * height + powers - 1), powers * height
        loads += 1 if _bursts(isa, dot, width) else width
        if isa.microcontroller:
            return arithmetic + loads + LOOP_INSTRUCTIONS
        # Two of each issue per cycle. The small term prefers fewer instructions in all.
        return max(arithmetic / 2, loads / 2, _FMA_LATENCY) + (arithmetic + loads + LOOP_INSTRUCTIONS) / 8

    return best_tile(rows, columns, lambda height, width: registers(height, width) <= isa.registers, step_cost)
