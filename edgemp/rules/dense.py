"""The one matrix product behind dense layers, forward and backward, on every instruction set."""

from dataclasses import dataclass

from edgemp.rules.language import Const, In, Lanes, Out, fma, lane_count, load, splat, store, total, unrolled


@dataclass(frozen=True)
class Tiling:
    """A product cut into `groups` x `panels` tiles, each of `rows` x `columns` sums that stay in registers."""

    rows: int
    columns: int
    groups: int
    panels: int
    steps: int
    dot: bool
    """Whether lanes run along the inputs, and are summed at the end. Otherwise they run along the outputs."""
    weight_strides: tuple[int, int, int]
    """From one panel, one step and one column to the next."""
    x_stride: int
    y_stride: int


def operand(x: In, step: int, dot: Const[bool]) -> Lanes:
    return load(x, step * lane_count()) if dot else splat(x[step])


def write_sum(y: Out, column: int, bias: In | None, value: Lanes, dot: Const[bool]) -> None:
    if dot:
        y[column] = total(value) if bias is None else total(value) + bias[column]
    else:
        index = column * lane_count()
        store(y, index, value if bias is None else value + load(bias, index))


def multiply(tiling: Const[Tiling], weights: In, bias: In | None, x: In, y: Out, x2: In | None, y2: Out | None) -> None:
    """y = W x + bias and, where there is an x2, y2 = (W * W) x2. Weights are squared in registers, and read once."""
    for panel in range(tiling.panels):
        for group in range(tiling.groups):
            first_row = group * tiling.rows
            sums = [[splat(0.0) for _ in unrolled(tiling.columns)] for _ in unrolled(tiling.rows)]
            if x2 is not None:
                sums2 = [[splat(0.0) for _ in unrolled(tiling.columns)] for _ in unrolled(tiling.rows)]
            w = weights + panel * tiling.weight_strides[0]
            for step in range(tiling.steps):
                if tiling.rows == 1:  # the inputs stay in registers while the weights stream past
                    value = operand(x + first_row * tiling.x_stride, step, tiling.dot)
                    if x2 is not None:
                        value2 = operand(x2 + first_row * tiling.x_stride, step, tiling.dot)
                    for j in unrolled(tiling.columns):
                        weight = load(w, j * tiling.weight_strides[2])
                        sums[0][j] = fma(weight, value, sums[0][j])
                        if x2 is not None:
                            sums2[0][j] = fma(weight * weight, value2, sums2[0][j])
                else:
                    held = [load(w, j * tiling.weight_strides[2]) for j in unrolled(tiling.columns)]
                    for i in unrolled(tiling.rows):
                        value = operand(x + (first_row + i) * tiling.x_stride, step, tiling.dot)
                        sums[i] = [fma(held[j], value, sums[i][j]) for j in unrolled(tiling.columns)]
                    if x2 is not None:
                        held = [weight * weight for weight in held]
                        for i in unrolled(tiling.rows):
                            value = operand(x2 + (first_row + i) * tiling.x_stride, step, tiling.dot)
                            sums2[i] = [fma(held[j], value, sums2[i][j]) for j in unrolled(tiling.columns)]
                w += tiling.weight_strides[1]
            first_column = panel * tiling.columns
            for i in unrolled(tiling.rows):
                for j in unrolled(tiling.columns):
                    write_sum(y + (first_row + i) * tiling.y_stride, first_column + j, bias, sums[i][j], tiling.dot)
                    if y2 is not None:
                        write_sum(
                            y2 + (first_row + i) * tiling.y_stride, first_column + j, None, sums2[i][j], tiling.dot
                        )
