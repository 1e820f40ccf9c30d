"""The matrix product in integers: round each row of the operand to a scale of its own, multiply, and scale back."""

from dataclasses import dataclass
from itertools import product
from operator import itemgetter

from edgemp.rules.language import (
    Const,
    In,
    Int8In,
    Int8Out,
    Int16In,
    Int16Out,
    Int32Out,
    Lanes,
    Out,
    Totals,
    absolute,
    apart,
    as_bits,
    dot_int8,
    dot_int16,
    fma,
    inline,
    int8_operand,
    int8_weights,
    int16_operand,
    int16_weights,
    lane_count,
    lane_indices,
    larger_bits,
    largest_lane,
    load,
    no_totals,
    select,
    splat,
    splat_bits,
    squared_weights,
    store_int8,
    store_int16,
    store_totals,
    to_lanes,
    total,
    unrolled,
    vectors,
)

Sums = list[list[Totals]]

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest whole number in the low bits, and is defined for a NaN too.
_SMALLEST_SCALE = 1e-37


@dataclass(frozen=True)
class Packing:
    """A row's scale is per_peak * max |x| + per_mass * sum |x|, which is not finite if any x is not."""

    rows: int
    width: int
    x_stride: int
    stride: int
    turns: int
    unroll: int
    per_peak: float
    per_mass: float = 0.0
    keeps_positive: bool = False
    """If this is true, a positive value becomes at least 1, so that no variance is lost beside a larger one."""
    zero_point: int = 0


def pack(packing: Const[Packing], x: In, int16: Int16Out | None, int8: Int8Out | None, scales: Out) -> None:
    """Round each row to whole multiples of its scale, in one of the two types."""
    for row in range(packing.rows):
        source = x + row * packing.x_stride
        scale = _SMALLEST_SCALE
        if packing.per_peak:
            scale += peak_of(packing, source) * packing.per_peak
        if packing.per_mass:
            scale += mass_of(packing, source) * packing.per_mass
        scales[row] = scale
        start = row * packing.stride
        round_row(
            packing,
            source,
            1.0 / scale,
            None if int16 is None else int16 + start,
            None if int8 is None else int8 + start,
        )


def round_row(packing: Const[Packing], x: In, factor: float, int16: Int16Out | None, int8: Int8Out | None) -> None:
    for turn in range(packing.turns):
        at = turn * (packing.unroll * lane_count())
        for k in unrolled(packing.unroll):
            value = live(packing, x, at + k * lane_count())
            rounded = as_bits(fma(value, factor, _ROUNDER + packing.zero_point))
            if packing.keeps_positive:
                rounded |= (as_bits(value) + 0x7FFFFFFF) >> 31
            if int16 is not None:
                store_int16(int16, at + k * lane_count(), rounded)
            if int8 is not None:
                store_int8(int8, at + k * lane_count(), rounded)


def peak_of(packing: Const[Packing], x: In) -> float:
    """Sizes are compared by their bits, so that a NaN is the largest."""
    peak = splat_bits(0)
    for turn in range(packing.turns):
        for k in unrolled(packing.unroll):
            value = live(packing, x, turn * (packing.unroll * lane_count()) + k * lane_count())
            peak = larger_bits(peak, as_bits(value) << 1)
    return largest_lane(peak >> 1)


def mass_of(packing: Const[Packing], x: In) -> float:
    mass = splat(0.0)
    for i in vectors(packing.width):
        mass += absolute(live(packing, x, i))
    return total(mass)


@inline
def live(packing: Packing, x: In, i: int) -> Lanes:
    """Zeros stand for the padding, which could be larger than every real value."""
    return (
        select(to_lanes(lane_indices() + i) < packing.width, load(x, i), 0.0)
        if packing.width < packing.x_stride
        else load(x, i)
    )


@dataclass(frozen=True)
class Tiling:
    """A product is cut into `groups` x `panels` tiles. Each keeps `rows` x `len(columns)` totals in registers."""

    rows: int
    columns: tuple[int, ...]
    """These say where each column's weights start, within a step."""
    groups: int
    panels: int
    turns: int
    unroll: int
    """Each turn of the loop takes this many steps."""
    gap: int
    step_stride: int
    panel_stride: int
    nested: int
    nested_stride: int
    """Panels come in runs of 2**`nested`, which lie `nested_stride` apart within a run, and `panel_stride` between."""
    x_step: int
    x_stride: int
    y_stride: int
    outputs: int
    """Each of the totals holds this many outputs."""
    label: str

    def cells(self) -> list[tuple[int, int]]:
        """List each total's row and column, in an order that keeps the shorter side in registers."""
        cells = product(range(self.rows), range(len(self.columns)))
        return sorted(cells, key=itemgetter(self.rows < len(self.columns)))


@apart
def multiply_integers(
    tiling: Const[Tiling],
    weights: Int8In,
    int8_x: Int8In | None,
    x: Int16In | None,
    y: Int32Out | None,
    x2: Int16In | None,
    y2: Int32Out | None,
) -> None:
    """y = W x and y2 = (W * W) x2, for packed rows. Either may be left out, and x may be in int8."""
    for panel in range(tiling.panels):
        w = weights + (panel >> tiling.nested if tiling.nested else panel) * tiling.panel_stride
        if tiling.nested:
            w += (panel & (2**tiling.nested - 1)) * tiling.nested_stride
        for group in range(tiling.groups):
            source = group * (tiling.rows * tiling.x_stride)
            target = group * (tiling.rows * tiling.y_stride) + panel * (len(tiling.columns) * tiling.outputs)
            multiply_tile(
                tiling,
                w,
                None if int8_x is None else int8_x + source,
                None if x is None else x + source,
                None if y is None else y + target,
                None if x2 is None else x2 + source,
                None if y2 is None else y2 + target,
            )


def multiply_tile(
    tiling: Const[Tiling],
    weights: Int8In,
    int8_x: Int8In | None,
    x: Int16In | None,
    y: Int32Out | None,
    x2: Int16In | None,
    y2: Int32Out | None,
) -> None:
    totals = [[no_totals() for _ in tiling.columns] for _ in unrolled(0 if y is None else tiling.rows)]
    totals2 = [[no_totals() for _ in tiling.columns] for _ in unrolled(0 if y2 is None else tiling.rows)]
    for turn in range(tiling.turns):
        at = turn * (tiling.unroll * tiling.x_step)
        for step in unrolled(tiling.unroll):
            add_terms(
                tiling, weights + step * tiling.step_stride, at + step * tiling.x_step, int8_x, x, x2, totals, totals2
            )
        weights += tiling.unroll * tiling.step_stride
    for i in unrolled(tiling.rows):
        for j in unrolled(len(tiling.columns)):
            if y is not None:
                store_totals(y, i * tiling.y_stride + j * tiling.outputs, totals[i][j])
            if y2 is not None:
                store_totals(y2, i * tiling.y_stride + j * tiling.outputs, totals2[i][j])


@inline
def add_terms(
    tiling: Tiling, w: Int8In, at: int, int8_x: Int8In | None, x: Int16In | None, x2: Int16In | None, y: Sums, y2: Sums
) -> None:
    """Compilers merge the repeated loads."""
    for i, j in tiling.cells():
        if int8_x is not None:
            y[i][j] = dot_int8(
                y[i][j], int8_weights(w, tiling.columns[j], tiling.gap), int8_operand(int8_x + at, i * tiling.x_stride)
            )
        if x is not None:
            y[i][j] = dot_int16(
                y[i][j], int16_weights(w, tiling.columns[j], tiling.gap), int16_operand(x + at, i * tiling.x_stride)
            )
        if x2 is not None:
            y2[i][j] = dot_int16(
                y2[i][j], squared_weights(w, tiling.columns[j], tiling.gap), int16_operand(x2 + at, i * tiling.x_stride)
            )


def dequantize(totals: Lanes, offsets: Lanes | None, scale: Lanes, gain: Const[int]) -> Lanes:
    return (totals if offsets is None else totals + offsets) * (scale if gain == 1 else scale * gain)
