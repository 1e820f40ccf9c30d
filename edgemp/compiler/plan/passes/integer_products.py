"""Turn a product with int8 weights into steps: pack the operands, multiply tile by tile, and scale the totals back."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.passes.tiles import LOOP_INSTRUCTIONS, ROUGH_FROM, best_tile, padded_to, runs
from edgemp.compiler.plan.steps import Map, Place, Product
from edgemp.rules.layers import integers as rules
from edgemp.support.arrays import LARGEST_INT8, Table

_LARGEST_INT16 = 2**15 - 2  # This leaves room to round up.
_LARGEST_TOTAL = 0.999 * 2**31  # This leaves room for the rounding of a scale.
_UNSIGNED_ZERO = 64  # An int8 operand then runs from 1 to 127, which signed and unsigned instructions read alike.
_FEW_VARIANCES = 128  # So few can share the range of an int16 between them finely enough.
_PACKED_AT_ONCE = 8
_LATENCY = 5


@dataclass(frozen=True)
class _Weights:
    name: str
    values: Table
    """The shape is (outputs, inputs), whichever way they are applied."""
    backward: bool
    int8_operands: bool

    @property
    def applied(self) -> Table:
        return self.values.T if self.backward else self.values


class _Operand(NamedTuple):
    values: Place
    scales: Place
    """This column has a scale for each row."""
    zero_point: int


class _Layout(NamedTuple):
    """It says where the weights of a run of panels lie. `rules.Tiling` explains the fields."""

    start: Place
    columns: tuple[int, ...]
    gap: int
    step_stride: int
    panel_stride: int
    nested: int = 0
    nested_stride: int = 0


def expand(plan: Rewriter, product: Product, rough_slopes: bool) -> None:
    """`rough_slopes` allows int8 operands on the way back."""
    isa, matrix, x2, y2 = plan.storage.instruction_set, product.matrix, product.x2, product.y2
    is_rough = rough_slopes and product.backward and isa.integers.int8_operands
    is_rough &= matrix.weight.size >= (ROUGH_FROM if isa.microcontroller else 4 * ROUGH_FROM)
    weights = _Weights(matrix.name, matrix.weight, product.backward, is_rough)
    x = _packed(plan, product.x, weights, LARGEST_INT8, matrix.takes_variances and not product.backward)
    totals = _totals_like(plan, product.y)
    last = [_dequantized(plan, weights, x, totals, product.y)]
    if not x2 or not y2:
        _multiply(plan, weights, x.values, totals)
    elif is_rough and not isa.microcontroller:  # With room to spare, the squares get an int8 table of their own.
        values = np.rint(np.square(matrix.weight, dtype=np.int32) / LARGEST_INT8).astype(np.int8)
        squares = replace(weights, name=f"{matrix.name}_squared", values=values)
        second, totals2 = _packed(plan, x2, squares, LARGEST_INT8), _totals_like(plan, y2)
        _multiply(plan, weights, x.values, totals)
        _multiply(plan, squares, second.values, totals2)
        last.append(_dequantized(plan, squares, second, totals2, y2, LARGEST_INT8))
    else:
        exact = replace(weights, int8_operands=False)
        second, totals2 = _packed(plan, x2, exact, LARGEST_INT8**2, not product.backward), _totals_like(plan, y2)
        if totals.rows > 1 or is_rough or (isa.microcontroller and isa.lanes > 1):
            _multiply(plan, weights, x.values, totals)
            _multiply(plan, exact, None, None, second.values, totals2)
        else:
            _multiply(plan, weights, x.values, totals, second.values, totals2)
        last.append(_dequantized(plan, exact, second, totals2, y2))
    plan.steps += last


def _totals_like(plan: Rewriter, y: Place) -> Place:
    return plan.storage.buffer("totals", y.width, y.rows, "int32")


def _dequantized(plan: Rewriter, weights: _Weights, x: _Operand, totals: Place, y: Place, gain: int = 1) -> Map:
    sums = -x.zero_point * weights.applied.sum(1, dtype=np.int64)
    offsets = plan.storage.constant(f"{weights.name}_offsets", sums) if x.zero_point else None
    return Map(rules.dequantize, (totals, offsets, x.scales, gain), [y])


def _depth(isa: InstructionSet, int8_operands: bool) -> int:
    """One step adds this many inputs to each output."""
    return (4 if int8_operands else 2) * (isa.lanes if isa.microcontroller else 1)


def _packed(plan: Rewriter, x: Place, weights: _Weights, largest_weight: int, variances: bool = False) -> _Operand:
    """Values beyond a row's end are never written, since they meet weights of 0."""
    isa, is_int8 = plan.storage.instruction_set, weights.int8_operands
    stride = x.stride + -x.stride % (4 * isa.lanes if is_int8 else 2 * isa.lanes)
    zero_point = _UNSIGNED_ZERO if is_int8 and not isa.microcontroller else 0
    # No total overflows, even if every value is the peak and every weight the largest.
    largest_int16 = min(_LARGEST_INT16, _LARGEST_TOTAL // (largest_weight * x.width))
    largest = LARGEST_INT8 - zero_point if is_int8 else largest_int16
    unroll = math.gcd(x.stride // isa.lanes, _PACKED_AT_ONCE) if isa.microcontroller else 1
    turns = x.stride // (isa.lanes * unroll)
    packing = rules.Packing(x.rows, x.width, x.stride, stride, turns, unroll, 1 / largest, zero_point=zero_point)
    if variances:
        packing = _for_variances(packing, largest_weight)

    def pack() -> _Operand:
        values: Any = plan.storage.buffer("packed", stride, x.rows, "int8" if is_int8 else "int16")
        scales = replace(plan.storage.buffer("scales", x.rows), is_column=True)
        plan.call(rules.pack, packing, x, None if is_int8 else values, values if is_int8 else None, scales)
        return _Operand(values, scales, zero_point)

    return plan.derived(x, packing, pack)


def _for_variances(packing: rules.Packing, largest_weight: int) -> rules.Packing:
    """A few variances are often far above the rest, so it is their sum that is kept from overflowing."""
    packing = replace(packing, keeps_positive=True)
    if largest_weight == LARGEST_INT8:
        return replace(packing, per_peak=1 / (1 / packing.per_peak - 1))
    if packing.width <= _FEW_VARIANCES:
        return replace(packing, per_peak=0, per_mass=1 / _LARGEST_INT16)
    mass = _LARGEST_TOTAL / largest_weight - 1.5 * packing.width
    return replace(packing, per_peak=1 / _LARGEST_INT16, per_mass=1 / mass)


def _multiply(plan: Rewriter, weights: _Weights, x: Any, y: Any, x2: Any = None, y2: Any = None) -> None:
    isa, operand, result = plan.storage.instruction_set, x or x2, y or y2
    depth, outputs = _depth(isa, weights.int8_operands), 1 if isa.microcontroller else isa.lanes
    steps = -(-weights.applied.shape[1] // depth)
    tile = _best_tile(isa, result.rows, result.stride // outputs, bool(x) + bool(x2), bool(x2), weights.backward)
    unroll = math.gcd(steps, isa.integers.unroll)
    for first, width, panels in runs(result.stride // outputs, tile[1]):
        lay_out = _shared_layout if isa.microcontroller else _own_layout
        layout = lay_out(plan, weights, first, width, panels)
        for row, height, groups in runs(result.rows, tile[0]):
            tiling = rules.Tiling(
                rows=height,
                columns=layout.columns,
                groups=groups,
                panels=panels,
                turns=steps // unroll,
                unroll=unroll,
                gap=layout.gap,
                step_stride=layout.step_stride,
                panel_stride=layout.panel_stride,
                nested=layout.nested,
                nested_stride=layout.nested_stride,
                x_step=depth,
                x_stride=operand.stride,
                y_stride=result.stride,
                outputs=outputs,
                label=f"{weights.applied.shape[1]}_to_{result.width}",
            )
            rows = x and x.row(row)
            plan.call(
                rules.multiply_integers,
                tiling,
                layout.start,
                int8_x=rows if weights.int8_operands else None,
                x=None if weights.int8_operands else rows,
                y=y and y.row(row) + first * outputs,
                x2=x2 and x2.row(row),
                y2=y2 and y2.row(row) + first * outputs,
            )


def _shared_layout(plan: Rewriter, weights: _Weights, first: int, width: int, _: int) -> _Layout:
    """One copy serves both ways.

    A register's worth of every row comes first, so that one pointer reaches a whole tile. On a scalar core two rows
    take turns, so that one word unpacks into a pair of each.
    """
    isa = plan.storage.instruction_set
    block, turns = _depth(isa, False), 2 if isa.lanes == 1 else 1
    may_be_rough = isa.integers.int8_operands and weights.values.size >= ROUGH_FROM
    padded = padded_to(weights.values, _depth(isa, may_be_rough), block)
    rows = len(padded)
    stored = padded.reshape(rows // turns, turns, -1, block).transpose(2, 0, 3, 1)
    whole = plan.storage.constant(f"{weights.name}_weights", stored.ravel(), layout="integers")

    def at(column: int, term: int) -> int:
        row, place = (term, column) if weights.backward else (column, term)
        return (place - place % block) * rows + (row - row % turns) * block + place % block * turns + row % turns

    columns, depth = tuple(at(column, 0) for column in range(width)), _depth(isa, weights.int8_operands)
    layout = _Layout(whole + at(first, 0), columns, at(0, 1), at(0, depth), at(width, 0))
    if weights.backward and width < block and isa.lanes > 1:
        return layout._replace(panel_stride=at(block, 0), nested=(block // width).bit_length() - 1, nested_stride=width)
    return layout


def _own_layout(plan: Rewriter, weights: _Weights, first: int, width: int, panels: int) -> _Layout:
    """With a cache, each panel is laid out in the order in which it is read."""
    isa = plan.storage.instruction_set
    depth = _depth(isa, weights.int8_operands)
    outputs = padded_to(weights.applied, isa.lanes, depth)[first * isa.lanes : (first + panels * width) * isa.lanes]
    stored = outputs.reshape(panels, width, isa.lanes, -1, depth).transpose(0, 3, 1, 2, 4)
    if isa.integers.planar and not weights.int8_operands:
        stored = stored.swapaxes(3, 4)
    layout = weights.backward, weights.int8_operands, first, width
    start, load = plan.storage.constant(f"{weights.name}_weights", stored.ravel(), layout=layout), isa.lanes * depth
    return _Layout(start, tuple(range(0, width * load, load)), 1, width * load, stored[0].size)


@cache
def _best_tile(
    isa: InstructionSet, rows: int, columns: int, powers: int, squares: bool, backward: bool
) -> tuple[int, int]:
    def fits(height: int, width: int) -> bool:
        if isa.lanes == 1 and width % 2 and width < columns:  # A word holds the weights of two columns.
            return False
        if isa.microcontroller and isa.lanes > 1 and backward and (2 * isa.lanes) % width:
            return False
        operands = 2 * powers if isa.lanes == 1 else 0 if isa.microcontroller else powers * min(height, width)
        return powers * height * width + operands <= isa.integers.registers

    def step_cost(height: int, width: int) -> float:
        instructions = powers * height * (width + 1) + width * (2 + squares) + LOOP_INSTRUCTIONS
        return instructions if isa.microcontroller else max(powers * height * width / 2, _LATENCY) + instructions / 4

    return best_tile(rows, columns, fits, step_cost)
