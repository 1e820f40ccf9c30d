"""Turn a product with int8 weights into calls of its rules: pack the operands, tile, and lay out the weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import cast

import numpy as np

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.plan.steps import Call, Place, Product
from edgemp.compiler.plan.storage import Storage
from edgemp.compiler.plan.tiles import LOOP_INSTRUCTIONS, best_tile, runs
from edgemp.rules import integers as rules
from edgemp.rules.language import Bytes
from edgemp.support.arrays import Table

_LARGEST_WEIGHT = 127
_LARGEST_SHORT = 2**15 - 2  # leaves room to round up
_LARGEST_TOTAL = 0.999 * 2**31  # leaves room for the rounding of a unit
_FEW_VARIANCES = 128  # so few share an int16's range between them finely enough
_ROUGH_FROM = 2**14  # weights; in smaller layers, rough slopes save little and their errors don't average out
_LATENCY = 5


@dataclass(frozen=True)
class _Weights:
    name: str
    levels: Table
    """(outputs, inputs), as stored."""
    backward: bool
    quads: bool

    @property
    def applied(self) -> Table:
        return self.levels.T if self.backward else self.levels


def calls(product: Product, storage: Storage, rough_slopes: bool) -> Iterator[Call]:
    matrix, (x, y), x2, y2 = product.matrix, (product.x, product.y), product.x2, product.y2
    quads = rough_slopes and product.backward and storage.instruction_set.integers.quads
    weights = _Weights(matrix.name, matrix.weight, product.backward, quads and matrix.weight.size >= _ROUGH_FROM)
    packed = _packed_like(storage, x, weights.quads)
    yield Call.of(rules.pack, _packing(x, packed, _LARGEST_WEIGHT, weights.quads), x, packed)
    if not x2 or not y2:
        yield from _multiply(storage, weights, packed, y)
        return
    packed2 = _packed_like(storage, x2, weights.quads)
    packing = _packing(x2, packed2, _LARGEST_WEIGHT**2, weights.quads)
    yield Call.of(rules.pack, packing if product.backward else _for_variances(packing), x2, packed2)
    if weights.quads:  # the squares need a table of their own
        squares = np.rint(np.square(matrix.weight, dtype=np.int32) / _LARGEST_WEIGHT).astype(np.int8)
        yield from _multiply(storage, weights, packed, y)
        yield from _multiply(storage, replace(weights, name=f"{matrix.name}_squared", levels=squares), packed2, y2)
    elif x.rows > 1:
        yield from _multiply(storage, weights, packed, y)
        yield from _multiply(storage, weights, None, None, packed2, y2)
    else:
        yield from _multiply(storage, weights, packed, y, packed2, y2)


def _depth(isa: InstructionSet, quads: bool) -> int:
    """How many inputs one step adds to each output."""
    return 4 if quads else 2 * isa.lanes if isa.microcontroller else 2


def _packed_like(storage: Storage, x: Place, quads: bool) -> Place:
    """Values beyond a row's end are never written. They meet weights of 0."""
    depth = _depth(storage.instruction_set, quads)
    return storage.buffer("packed", _rounded_up(x.stride, depth) // (4 if quads else 2) + 1, x.rows)


def _packing(x: Place, packed: Place, largest_weight: int, quads: bool) -> rules.Packing:
    """No total overflows, even if every value is the peak and every weight the largest."""
    levels = rules.QUAD_ZERO - 1 if quads else min(_LARGEST_SHORT, _LARGEST_TOTAL // (largest_weight * x.width))
    gain = largest_weight / _LARGEST_WEIGHT if quads else 1
    return rules.Packing(x.rows, x.width, x.stride, packed.stride, 1 / levels, quads=quads, gain=gain)


def _for_variances(packing: rules.Packing) -> rules.Packing:
    """A few variances are often far above the rest, so it is their sum that is kept from overflowing."""
    if packing.width <= _FEW_VARIANCES:
        return replace(packing, per_peak=0, per_mass=1 / _LARGEST_SHORT, upwards=True)
    mass = _LARGEST_TOTAL / _LARGEST_WEIGHT**2 - packing.width
    return replace(packing, per_peak=1 / _LARGEST_SHORT, per_mass=1 / mass, upwards=True)


def _multiply(
    storage: Storage,
    weights: _Weights,
    x: Place | None,
    y: Place | None,
    x2: Place | None = None,
    y2: Place | None = None,
) -> Iterator[Call]:
    isa, operand, result = storage.instruction_set, cast(Place, x or x2), cast(Place, y or y2)
    depth, outputs = _depth(isa, weights.quads), 1 if isa.microcontroller else isa.lanes
    steps, paired = -(-weights.applied.shape[1] // depth), isa.lanes == 1
    tile = _best_tile(isa, result.rows, result.stride // outputs, bool(x) + bool(x2), bool(x2), paired)
    sums = -rules.QUAD_ZERO * weights.applied.sum(1, dtype=np.int64)
    offsets = storage.constant(f"{weights.name}_offsets", sums) if weights.quads else None
    unroll = math.gcd(steps, isa.integers.unroll)
    for first, width, panels in runs(result.stride // outputs, tile[1]):
        lay_out = _shared_layout if isa.microcontroller else _own_layout
        start, columns, gap, step_stride, panel_stride = lay_out(storage, weights, first, width, panels)
        for row, height, groups in runs(result.rows, tile[0]):
            tiling = rules.Tiling(
                rows=height,
                columns=columns,
                groups=groups,
                panels=panels,
                turns=steps // unroll,
                unroll=unroll,
                gap=gap,
                step_stride=step_stride,
                panel_stride=panel_stride,
                x_step=isa.lanes if isa.microcontroller else 1,
                x_stride=operand.stride,
                y_stride=result.stride,
                side_by_side=outputs > 1,
                quads=weights.quads,
                label=f"{weights.applied.shape[1]}_to_{result.width}",
            )
            yield Call.of(
                rules.multiply_integers,
                tiling,
                cast(Bytes, start),
                offsets and offsets + first * outputs,
                x=x and x.row(row),
                y=y and y.row(row) + first * outputs,
                x2=x2 and x2.row(row),
                y2=y2 and y2.row(row) + first * outputs,
            )


_Layout = tuple[Place, tuple[int, ...], int, int, int]
"""Where a run of panels starts, where its columns do, the gap within a load, and the strides of steps and panels."""


def _shared_layout(storage: Storage, weights: _Weights, first: int, width: int, _: int) -> _Layout:
    """One copy serves both ways. On scalar cores two rows take turns, so that one word unpacks into a pair of each."""
    isa = storage.instruction_set
    depth, turns = _depth(isa, False), 2 if isa.lanes == 1 else 1
    padded = _padded(weights.levels, depth, depth)
    stored = padded.reshape(-1, turns, padded.shape[1]).swapaxes(1, 2)
    whole = storage.constant(f"{weights.name}_weights", stored.ravel(), layout="integers")

    def at(column: int, term: int) -> int:
        row, place = (term, column) if weights.backward else (column, term)
        return (row - row % turns) * len(padded.T) + place * turns + row % turns

    return whole + at(first, 0), tuple(at(column, 0) for column in range(width)), at(0, 1), at(0, depth), at(width, 0)


def _own_layout(storage: Storage, weights: _Weights, first: int, width: int, panels: int) -> _Layout:
    """With a cache, each panel is laid out in the order in which it is read."""
    isa = storage.instruction_set
    depth = _depth(isa, weights.quads)
    outputs = _padded(weights.applied, isa.lanes, depth)[first * isa.lanes : (first + panels * width) * isa.lanes]
    stored = outputs.reshape(panels, width, isa.lanes, -1, depth).transpose(0, 3, 1, 2, 4)
    if isa.integers.planar and not weights.quads:
        stored = stored.swapaxes(3, 4)
    layout = weights.backward, weights.quads, first, width
    start, load = storage.constant(f"{weights.name}_weights", stored.ravel(), layout=layout), isa.lanes * depth
    return start, tuple(range(0, width * load, load)), 1, width * load, stored[0].size


def _padded(levels: Table, rows: int, columns: int) -> Table:
    """With zeros, to whole multiples."""
    return np.pad(levels, [(0, -size % multiple) for size, multiple in zip(levels.shape, (rows, columns), strict=True)])


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@cache
def _best_tile(
    isa: InstructionSet, rows: int, columns: int, powers: int, squares: bool, paired: bool
) -> tuple[int, int]:
    def fits(height: int, width: int) -> bool:
        if paired and width % 2 and width < columns:
            return False
        operands = 2 * powers if isa.lanes == 1 else 0 if isa.microcontroller else powers * min(height, width)
        return powers * height * width + operands <= isa.integers.registers

    def step_cost(height: int, width: int) -> float:
        instructions = powers * height * (width + 1) + width * (2 + squares) + LOOP_INSTRUCTIONS
        return instructions if isa.microcontroller else max(powers * height * width / 2, _LATENCY) + instructions / 4

    return best_tile(rows, columns, fits, step_cost)
