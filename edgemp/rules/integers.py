"""The matrix product in integers: round each row of the operand to a unit of its own, multiply, and scale back."""

from dataclasses import dataclass

from edgemp.rules.language import (
    Bytes,
    Const,
    In,
    Lanes,
    Out,
    Packed,
    Totals,
    absolute,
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
    no_totals,
    select,
    splat,
    splat_bits,
    square_shorts,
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
                store_shorts(target, i, as_bits(fma(live(packing, source, i), scale, 0.5) + _ROUNDER))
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
    rows = 0 if x is None else tiling.rows
    rows2 = 0 if x2 is None else tiling.rows
    for panel in range(tiling.panels):
        for group in range(tiling.groups):
            row = group * tiling.rows
            totals = [[no_totals() for _ in tiling.columns] for _ in unrolled(rows)]
            totals2 = [[no_totals() for _ in tiling.columns] for _ in unrolled(rows2)]
            w = weights + panel * tiling.panel_stride
            for turn in range(tiling.turns):
                at = row * tiling.x_stride + turn * (tiling.unroll * tiling.x_step)
                for k in unrolled(tiling.unroll):
                    values = [] if x is None else [operand(tiling, x + at, i, k) for i in unrolled(rows)]
                    values2 = [] if x2 is None else [operand(tiling, x2 + at, i, k) for i in unrolled(rows2)]
                    for j in unrolled(width):
                        weight = weight_at(tiling, w, k * tiling.step_stride + tiling.columns[j])
                        for i in unrolled(rows):
                            totals[i][j] = (dot_quads if tiling.quads else dot_shorts)(totals[i][j], weight, values[i])
                        if rows2:
                            weight = square_shorts(weight)
                        for i in unrolled(rows2):
                            totals2[i][j] = dot_shorts(totals2[i][j], weight, values2[i])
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
def weight_at(tiling: Tiling, w: Bytes, index: int) -> Packed:
    return load_quads(w, index) if tiling.quads else load_shorts(w, index, tiling.gap)


@inline
def operand(tiling: Tiling, x: In, row: int, step: int) -> Packed:
    return load_operand(x, row * tiling.x_stride + step * tiling.x_step)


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
