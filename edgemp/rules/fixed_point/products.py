"""Multiply int8 weights by a narrow row, one term at a time."""

from dataclasses import dataclass

from edgemp.rules.fixed_point.arithmetic import EXPONENT, HEAD, SUM
from edgemp.rules.language import Const, Int8In, Int32In, Int32Out, apart, inline, unrolled

WEIGHT_ZERO = 128
"""Weights are stored with this added, since the Cortex-M0 loads unsigned bytes in fewer instructions."""

BLOCK = 8
"""They lie in square blocks of this size, which serve the product both ways."""


@dataclass(frozen=True)
class Tiling:
    """A product is cut into `panels`, each of `columns` totals that stay in registers."""

    first: int
    columns: int
    panels: int
    inputs: int
    squared: bool
    column_stride: int
    input_stride: int
    block_stride: int
    panel_stride: int
    label: str


@apart
def multiply_fixed(tiling: Const[Tiling], weights: Int8In, x: Int32In, y: Int32Out) -> None:
    y[EXPONENT] = x[EXPONENT]
    start = 0 if tiling.squared else -WEIGHT_ZERO * x[SUM]
    for panel in range(tiling.panels):
        totals = y + (HEAD + tiling.first + panel * BLOCK)
        multiply_panel(tiling, weights + panel * tiling.panel_stride, x + HEAD, totals, start)


def multiply_panel(tiling: Const[Tiling], weights: Int8In, x: Int32In, y: Int32Out, start: int) -> None:
    totals = [start for _ in unrolled(tiling.columns)]
    blocks = tiling.inputs // BLOCK
    for block in range(blocks):
        add_terms(tiling, weights + block * tiling.block_stride, x + block * BLOCK, BLOCK, totals)
    add_terms(tiling, weights + blocks * tiling.block_stride, x + blocks * BLOCK, tiling.inputs % BLOCK, totals)
    for j in unrolled(tiling.columns):
        y[j] = totals[j]


@inline
def add_terms(tiling: Tiling, w: Int8In, x: Int32In, count: int, totals: list[int]) -> None:
    """Were the outer loop unrolled too, GCC would load all the weights first, and spill them."""
    for i in range(count):
        for j in unrolled(tiling.columns):
            totals[j] += factor(tiling.squared, w[i * tiling.input_stride + j * tiling.column_stride] & 255) * x[i]


@inline
def factor(squared: bool, stored: int) -> int:
    return (stored - WEIGHT_ZERO) * (stored - WEIGHT_ZERO) if squared else stored
