"""The matrix product in integers: round each row of the operand to a unit of its own, multiply, and scale back."""

from dataclasses import dataclass
from itertools import product
from operator import itemgetter

from edgemp.rules.language import (
    Bytes,
    Const,
    In,
    Lanes,
    Out,
    Totals,
    absolute,
    apart,
    as_bits,
    dot_quads,
    dot_shorts,
    first_lane,
    fma,
    from_totals,
    inline,
    lane_count,
    lane_indices,
    larger_bits,
    largest_lane,
    load,
    load_operand,
    load_quads,
    load_shorts,
    load_squares,
    no_totals,
    select,
    splat,
    splat_bits,
    store,
    store_quads,
    store_shorts,
    to_lanes,
    total,
    unrolled,
    vectors,
)

QUAD_ZERO = 64
"""Operands of one byte run from 1 to 127, which signed and unsigned instructions read alike."""

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits, and is defined for a NaN too
_UNDER_A_HALF = 0.5 - 2**-25
_SMALLEST_UNIT = 1e-37


@dataclass(frozen=True)
class Packing:
    """A row's unit is per_peak * max |x| + per_mass * sum |x|, which is not finite if any x is not."""

    rows: int
    width: int
    x_stride: int
    stride: int
    """A packed row's last float is its unit, times `gain`."""
    per_peak: float
    per_mass: float = 0.0
    upwards: bool = False
    """Whether to round up, so that no variance is lost beside a far larger one."""
    quads: bool = False
    gain: float = 1.0


def pack(packing: Const[Packing], x: In, packed: Out) -> None:
    """Round each row to whole multiples of its unit."""
    for row in range(packing.rows):
        source = x + row * packing.x_stride
        target = packed + row * packing.stride
        unit = unit_of(packing, source)
        target[packing.stride - 1] = unit * packing.gain if packing.gain != 1 else unit
        scale = 1.0 / unit
        for i in vectors(packing.width):
            if packing.quads:
                store_quads(target, i, as_bits(fma(live(packing, source, i), scale, _ROUNDER + QUAD_ZERO)))
            elif packing.upwards:
                store_shorts(target, i, as_bits(fma(live(packing, source, i), scale, _UNDER_A_HALF) + _ROUNDER))
            else:
                store_shorts(target, i, as_bits(fma(live(packing, source, i), scale, _ROUNDER)))


def unit_of(packing: Const[Packing], x: In) -> float:
    if packing.per_peak:
        peak = splat_bits(0)
    if packing.per_mass:
        mass = splat(0.0)
    for i in vectors(packing.width):
        value = live(packing, x, i)
        if packing.per_peak:
            peak = larger_bits(peak, as_bits(value) & 0x7FFFFFFF)
        if packing.per_mass:
            mass += absolute(value)
    unit = _SMALLEST_UNIT
    if packing.per_peak:
        unit += largest_lane(peak) * packing.per_peak
    if packing.per_mass:
        unit += total(mass) * packing.per_mass
    return unit


@inline
def live(packing: Packing, x: In, i: int) -> Lanes:
    """Zeros stand for the padding, which could be larger than every real value."""
    return (
        select(to_lanes(lane_indices() + i) < packing.width, load(x, i), 0.0)
        if packing.width % lane_count()
        else load(x, i)
    )


@dataclass(frozen=True)
class Tiling:
    """A product cut into `groups` x `panels` tiles, each of `rows` x `len(columns)` totals that stay in registers."""

    rows: int
    columns: tuple[int, ...]
    """Where each column's weights start, within a step."""
    groups: int
    panels: int
    turns: int
    unroll: int
    """Steps in each turn of the loop."""
    gap: int
    step_stride: int
    panel_stride: int
    x_step: int
    x_stride: int
    y_stride: int
    side_by_side: bool
    """Whether each of the totals holds a vector of outputs, rather than one."""
    quads: bool
    label: str

    def terms(self) -> list[tuple[int, int, int, int]]:
        """Each one's row and column, and where its operand and its weights are. The shorter side stays in registers."""
        cells = sorted(
            product(range(self.rows), range(len(self.columns))), key=itemgetter(self.rows < len(self.columns))
        )
        return [
            (i, j, i * self.x_stride + step * self.x_step, step * self.step_stride + self.columns[j])
            for step in range(self.unroll)
            for i, j in cells
        ]


@apart
def multiply_integers(
    tiling: Const[Tiling],
    weights: Bytes,
    offsets: In | None,
    x: In | None,
    y: Out | None,
    x2: In | None,
    y2: Out | None,
) -> None:
    """y = W x + offsets and y2 = (W * W) x2, for packed rows. Either may be left out."""
    width = len(tiling.columns)
    for panel in range(tiling.panels):
        for group in range(tiling.groups):
            row = group * tiling.rows
            totals = [[no_totals() for _ in tiling.columns] for _ in unrolled(0 if x is None else tiling.rows)]
            totals2 = [[no_totals() for _ in tiling.columns] for _ in unrolled(0 if x2 is None else tiling.rows)]
            w = weights + panel * tiling.panel_stride
            for turn in range(tiling.turns):
                at = row * tiling.x_stride + turn * (tiling.unroll * tiling.x_step)
                for i, j, x_index, w_index in tiling.terms():  # compilers merge the repeated loads
                    if x is not None and tiling.quads:
                        totals[i][j] = dot_quads(totals[i][j], load_quads(w, w_index), load_operand(x + at, x_index))
                    elif x is not None:
                        totals[i][j] = dot_shorts(
                            totals[i][j], load_shorts(w, w_index, tiling.gap), load_operand(x + at, x_index)
                        )
                    if x2 is not None:
                        totals2[i][j] = dot_shorts(
                            totals2[i][j], load_squares(w, w_index, tiling.gap), load_operand(x2 + at, x_index)
                        )
                w += tiling.unroll * tiling.step_stride
            for i in unrolled(tiling.rows):
                if x is not None and y is not None:
                    unit = x[(row + i) * tiling.x_stride + (tiling.x_stride - 1)]
                    for j in unrolled(width):
                        write_total(tiling, y, row + i, panel * width + j, offsets, totals[i][j], unit)
                if x2 is not None and y2 is not None:
                    unit = x2[(row + i) * tiling.x_stride + (tiling.x_stride - 1)]
                    for j in unrolled(width):
                        write_total(tiling, y2, row + i, panel * width + j, None, totals2[i][j], unit)


@inline
def write_total(tiling: Tiling, y: Out, row: int, column: int, offsets: In | None, sums: Totals, unit: float) -> None:
    if not tiling.side_by_side:
        y[row * tiling.y_stride + column] = first_lane(from_totals(sums)) * unit
    elif offsets is None:
        store(y, row * tiling.y_stride + column * lane_count(), from_totals(sums) * unit)
    else:
        store(
            y,
            row * tiling.y_stride + column * lane_count(),
            (from_totals(sums) + load(offsets, column * lane_count())) * unit,
        )
