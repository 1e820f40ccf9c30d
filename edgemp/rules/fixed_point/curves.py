"""Smooth activations on rows of whole numbers, from tables. A ramp ends as ReLU does, and a step levels off."""

from edgemp.rules.fixed_point.arithmetic import (
    EXPONENT,
    HEAD,
    NOT_FINITE,
    bit_length,
    high_product,
    larger,
    shift_count,
    smaller,
)
from edgemp.rules.fixed_point.relu import FIRST_ROOT
from edgemp.rules.language import Const, Int16In, Int32In, Int32Out, apart, inline, unrolled

PIECES_PER_UNIT, REACH = 4, 16
"""A curve's value is a cubic in each piece, from -REACH to REACH."""
CURVE_BITS = 24

MOMENT_REACH, MOMENT_BITS = 14, 14
COLUMNS, LINES = 97, 7
"""The moments have two grids, with four numbers at each node.

Where the std is under 1, the columns are for the mean and the lines for the std. Elsewhere the columns are for
mean / std, and the lines for 1 / std. Columns are 1/16 apart up to 1, 1/4 apart up to 4, and then 1/2 apart.
Lines are 1/16 apart up to 1/8, 1/8 apart up to 3/8, and then 5/16 apart.
"""

_INPUT_BITS = 17  # Two of these choose among the pieces of one unit.
_FARTHEST_INPUT = REACH << _INPUT_BITS
_MIDDLE_COLUMN = COLUMNS // 2 << 12
_LOWER_DEGREES = (2, 1, 0)


@apart
def fixed_curve(width: int, is_ramp: Const[bool], exponent: int, cubics: Int32In, x: Int32In, y: Int32Out) -> None:
    """The table holds a curve that levels off, in units of 2**`exponent`. A ramp is that curve plus ReLU."""
    down = shift_count(-_INPUT_BITS - x[EXPONENT])
    up = smaller(shift_count(_INPUT_BITS + x[EXPONENT]), 22)
    limit = _FARTHEST_INPUT >> up
    common = larger(x[EXPONENT], exponent) + 1 if is_ramp or x[EXPONENT] > NOT_FINITE // 4 else exponent
    curve_shift = shift_count(common - exponent)
    if is_ramp:
        ramp_shift = shift_count(common - x[EXPONENT])
    y[EXPONENT] = common
    for i in range(HEAD, HEAD + width):
        scaled = x[i] >> down
        place = 2 * _FARTHEST_INPUT if scaled > limit else 0 if scaled < -limit else (scaled << up) + _FARTHEST_INPUT
        piece = cubics + ((place >> 15) << 2)
        fraction = place & 0x7FFF
        value = piece[3]
        for degree in _LOWER_DEGREES:
            value = high_product(value, fraction) + piece[degree]
        y[i] = (value >> curve_shift) + (larger(x[i], 0) >> ramp_shift) if is_ramp else value >> curve_shift


@apart
def fixed_curve_moments(
    width: int,
    is_ramp: Const[bool],
    sharpness: Const[int],
    roots: Int16In,
    grids: Int16In,
    m: Int32In,
    v: Int32In,
    values: Int32In,
    mean: Int32Out,
    slope: Int32Out,
    curvature: Int32Out | None,
    residual: Int32Out,
) -> None:
    """`values` are the curve's at `m`. The grids are for a curve that is 2**`sharpness` times as wide.

    `tables.moment_grids` says what each node's four numbers are.
    """
    odd = v[EXPONENT] & 1
    std_exponent = ((v[EXPONENT] + 2 - odd) >> 1) + sharpness
    if curvature is not None or not is_ramp:
        fading = larger(std_exponent, 0)  # As the row's stds grow, a curvature falls, and so does a step's slope.
    common = larger(values[EXPONENT], std_exponent - 13) + 1 if is_ramp else values[EXPONENT]
    mean[EXPONENT] = common
    slope[EXPONENT] = sharpness - 28 - (0 if is_ramp else fading)
    residual[EXPONENT] = v[EXPONENT] if is_ramp or v[EXPONENT] > NOT_FINITE // 4 else smaller(v[EXPONENT], -29)
    if curvature is not None:
        curvature[EXPONENT] = slope[EXPONENT] + sharpness - fading
    for i in range(HEAD, HEAD + width):
        variance = larger(v[i] >> (2 - odd), 1)
        doublings = (30 - bit_length(variance)) >> 1
        variance = variance << (2 * doublings)
        per_std = roots[(variance >> 21) - FIRST_ROOT]
        std = ((variance >> 15) * per_std) >> 14
        size = std_exponent - doublings + 15  # The true std is `std` * 2**(size - 15), from 2**(size - 1) to 2**size.
        is_wide = size > 0
        column = 0
        line = 0
        base = 0
        if is_wide:
            column = column_of(high_product(m[i], per_std), m[EXPONENT] + sharpness + 16 - size)
            line = per_std >> shift_count(size - 1)
            if is_ramp:
                base = larger(m[i], 0) >> shift_count(common - m[EXPONENT])
        else:
            column = column_of(m[i], m[EXPONENT] + sharpness + 14)
            line = std >> shift_count(-size)
            base = values[i] >> shift_count(common - values[EXPONENT])
        line = smaller(smaller(4 * line, 2 * line + 2**13), ((smaller(line, 0x7FFF) * 819) >> 10) + 22940)
        patch = grids + (((LINES if is_wide else 0) + 2 * (line >> 14)) * (4 * COLUMNS) + 8 * (column >> 13))
        across = column & 0x1FFF
        down = (line & 0x3FFF) >> 1
        y_slope = on_patch(patch + 1, across, down)
        if curvature is not None:
            y_curvature = on_patch(patch + 2, across, down)
            if is_wide:
                y_curvature = shifted(high_product(y_curvature, per_std), 2 - size + fading)
                if not is_ramp:
                    y_curvature = shifted(high_product(y_curvature, per_std), 2 - size + fading)
            curvature[i] = y_curvature
        if not is_ramp:
            y_slope = larger(y_slope, 2**13)  # Even a saturated unit passes some variance on.
            if is_wide:
                y_slope = shifted(high_product(y_slope, per_std), 2 - size + fading)
                std = 2**15
                size = 0
        slope[i] = y_slope | 1
        mean[i] = base + shifted(high_product(on_patch(patch, across, down), std), size - 27 - common)
        root = high_product(on_patch(patch + 3, across, down), std) >> 12
        residual[i] = shifted(root * root, 2 * size - 30 - residual[EXPONENT]) if v[i] > 0 else 0


def shifted(x: int, count: int) -> int:
    """Return x * 2**count, which must fit."""
    return x << shift_count(count) if count > 0 else x >> shift_count(-count)


def column_of(x: int, exponent: int) -> int:
    """Find the column for x * 2**exponent, in units of 2**-12, and keep it on the grid."""
    up = shift_count(exponent)
    size = (-x if x < 0 else x) >> shift_count(-exponent)
    size = MOMENT_REACH << 14 if size > (MOMENT_REACH << 14) >> up else size << up
    steps = smaller(smaller(4 * size, size + (3 << 14)), smaller((size >> 1) + (5 << 14), _MIDDLE_COLUMN - 1))
    return _MIDDLE_COLUMN - steps if x < 0 else _MIDDLE_COLUMN + steps


@apart
def on_patch(nodes: Int16In, across: int, down: int) -> int:
    """Interpolate among three by three nodes. The fractions are in units of 2**-13, and the result gains 14 bits."""
    middle = middle_weight(across)
    last = last_weight(across)
    lines = [on_line(nodes + line * 4 * COLUMNS, middle, last) for line in unrolled(3)]
    return parabola(lines[0], lines[1], lines[2], middle_weight(down), last_weight(down))


@inline
def on_line(nodes: Int16In, middle: int, last: int) -> int:
    return (parabola(nodes[0], nodes[4], nodes[8], middle, last) + 2**13) >> 14


@inline
def parabola(first_node: int, middle_node: int, last_node: int, middle: int, last: int) -> int:
    return (first_node << 14) + (middle_node - first_node) * middle + (last_node - first_node) * last


@inline
def middle_weight(fraction: int) -> int:
    return (fraction * (2**13 - fraction)) >> 10


@inline
def last_weight(fraction: int) -> int:
    return (fraction * (fraction - 2**12)) >> 11
