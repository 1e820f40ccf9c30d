"""The one matrix product behind dense layers, forward and backward, on every instruction set."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgemp.rules.language import (
    Const,
    In,
    Lanes,
    Out,
    apart,
    fma,
    inline,
    lane_count,
    load,
    prefetch,
    splat,
    store,
    total,
    unrolled,
)

BURST = 8

Sums = list[list[Lanes]]


@dataclass(frozen=True)
class Tiling:
    """This cuts a product into `groups` x `panels` tiles, each of `rows` x `columns` sums that stay in registers."""

    rows: int
    columns: int
    groups: int
    panels: int
    runs: int
    """A row of x is this many runs of `steps`, which start `run_stride` apart."""
    run_stride: int
    steps: int
    dot: bool
    """If this is true, lanes run along the inputs and are summed at the end. Otherwise they run along the outputs."""
    panel_stride: int
    step_stride: int
    column_stride: int
    x_stride: int
    y_stride: int
    burst: bool
    """If this is true, each step's weights are `BURST` neighbouring floats."""
    odds: float | None
    """If this is set, x2 is known to be odds * x * x, as after the first dropout."""
    prefetches: tuple[int, ...]
    """More weights are fetched at these distances ahead of each step's."""
    label: str
    """This sets the function's name apart from other products'."""


@apart
def multiply(tiling: Const[Tiling], weights: In, bias: In | None, x: In, y: Out, x2: In | None, y2: Out | None) -> None:
    """y = W x + bias and, where there is a y2, y2 = (W * W) x2. Weights are squared in registers, and read once."""
    for panel in range(tiling.panels):
        for group in range(tiling.groups):
            row = group * tiling.rows
            column = panel * tiling.columns
            sums = [[splat(0.0) for _ in unrolled(tiling.columns)] for _ in unrolled(tiling.rows)]
            sums2 = [[splat(0.0) for _ in unrolled(tiling.columns)] for _ in unrolled(0 if y2 is None else tiling.rows)]
            w = weights + panel * tiling.panel_stride
            for run in range(tiling.runs):
                for step in range(tiling.steps):
                    add_step(tiling, w, x, x2, row, run * tiling.run_stride + step, sums, sums2)
                    for ahead in tiling.prefetches:
                        prefetch(w, ahead)
                    w += tiling.step_stride
            for i in unrolled(tiling.rows):
                for j in unrolled(tiling.columns):
                    write_sum(tiling, y, row + i, column + j, bias, sums[i][j])
                    if y2 is not None and tiling.odds is not None:
                        write_sum(tiling, y2, row + i, column + j, None, sums2[i][j] * tiling.odds)
                    elif y2 is not None:
                        write_sum(tiling, y2, row + i, column + j, None, sums2[i][j])


@inline
def add_step(tiling: Tiling, w: In, x: In, x2: In | None, row: int, step: int, sums: Sums, sums2: Sums) -> None:
    if tiling.odds is not None:
        share_products(tiling, w, x, row, step, sums, sums2)
    elif tiling.rows == 1 and not tiling.burst:
        stream_weights(tiling, w, x, x2, row, step, sums, sums2)
    else:
        hold_weights(tiling, w, x, x2, row, step, sums, sums2)


@inline
def stream_weights(tiling: Tiling, w: In, x: In, x2: In | None, row: int, step: int, sums: Sums, sums2: Sums) -> None:
    """A single row's inputs stay in registers while the weights stream past."""
    value = operand(tiling, x, row, step)
    if x2 is not None:
        value2 = operand(tiling, x2, row, step)
    for j in unrolled(tiling.columns):
        weight = load(w, j * tiling.column_stride)
        sums[0][j] = fma(weight, value, sums[0][j])
        if x2 is not None:
            sums2[0][j] = fma(weight * weight, value2, sums2[0][j])


@inline
def share_products(tiling: Tiling, w: In, x: In, row: int, step: int, sums: Sums, sums2: Sums) -> None:
    """Stream the weights where one product serves both sums, which turns a multiply-add into an add."""
    value = operand(tiling, x, row, step)
    if tiling.burst:
        held = load_burst(w)
    for j in unrolled(tiling.columns):
        product = (held[j] if tiling.burst else load(w, j * tiling.column_stride)) * value
        sums[0][j] += product
        sums2[0][j] = fma(product, product, sums2[0][j])


@inline
def hold_weights(tiling: Tiling, w: In, x: In, x2: In | None, row: int, step: int, sums: Sums, sums2: Sums) -> None:
    """The weights stay in registers for all of the tile's rows."""
    if tiling.burst:
        held: Sequence[Lanes] = load_burst(w)
    else:
        held = [load(w, j * tiling.column_stride) for j in unrolled(tiling.columns)]
    for i in unrolled(tiling.rows):
        value = operand(tiling, x, row + i, step)
        sums[i] = [fma(held[j], value, sums[i][j]) for j in unrolled(tiling.columns)]
    if x2 is not None:
        held = [weight * weight for weight in held]
        for i in unrolled(tiling.rows):
            value = operand(tiling, x2, row + i, step)
            sums2[i] = [fma(held[j], value, sums2[i][j]) for j in unrolled(tiling.columns)]


@inline
def operand(tiling: Tiling, x: In, row: int, step: int) -> Lanes | float:
    return load(x, row * tiling.x_stride + step * lane_count()) if tiling.dot else x[row * tiling.x_stride + step]


@inline
def write_sum(tiling: Tiling, y: Out, row: int, column: int, bias: In | None, value: Lanes) -> None:
    if tiling.dot:
        y[row * tiling.y_stride + column] = total(value) if bias is None else total(value) + bias[column]
    elif bias is None:
        store(y, row * tiling.y_stride + column * lane_count(), value)
    else:
        store(y, row * tiling.y_stride + column * lane_count(), value + load(bias, column * lane_count()))


def load_burst(w: In) -> tuple[Lanes, ...]:
    """C has its own version, which is a single instruction on Cortex-M."""
    return load(w, 0), load(w, 1), load(w, 2), load(w, 3), load(w, 4), load(w, 5), load(w, 6), load(w, 7)
