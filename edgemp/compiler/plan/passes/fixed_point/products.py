"""Plan a product with int8 weights, whose operands and results are in fixed point."""

from typing import Any

import numpy as np

from edgemp.compiler.language import operators
from edgemp.compiler.plan.passes.fixed_point import rows as forms
from edgemp.compiler.plan.passes.fixed_point.rows import Fixed, each_row, narrowed, new_rows
from edgemp.compiler.plan.passes.rewriting import Rewriter
from edgemp.compiler.plan.passes.tiles import ROUGH_FROM, padded_to, runs
from edgemp.compiler.plan.steps import Matrix, Place, Product
from edgemp.rules.fixed_point import paired, products
from edgemp.rules.fixed_point.arithmetic import NARROW_BITS
from edgemp.rules.fixed_point.products import BLOCK, WEIGHT_ZERO

_OPERAND_SUM_BITS = 23  # The sizes of a product's operands may add up to this, and no total overflows.
_SQUARED_SUM_BITS = 17
_ROWS_AT_ONCE = 4


def expand_product(plan: Rewriter, step: Product, rough_slopes: bool) -> None:
    """`rough_slopes` allows slopes of 8 bits on the way back."""
    bits = min(NARROW_BITS, _OPERAND_SUM_BITS - (step.x.width - 1).bit_length())
    if rough_slopes and step.backward and step.x.rows > 1 and step.matrix.weight.size >= ROUGH_FROM:
        _multiply_in_pairs(plan, step)
    else:
        rounding: forms.Rounding = "upwards" if step.matrix.takes_variances and not step.backward else "nearest"
        _multiply(plan, step, narrowed(plan, step.x, rounding, bits), step.y, False)
    if step.x2 and step.y2:
        x2 = narrowed(plan, step.x2, "nearest" if step.backward else "upwards", _SQUARED_SUM_BITS, by_mass=True)
        _multiply(plan, step, x2, step.y2, True)


def _weights(plan: Rewriter, matrix: Matrix) -> tuple[Place, int]:
    """Store the weights in blocks, and return them with the distance from one band of outputs to the next."""
    padded = padded_to(matrix.weight, BLOCK, BLOCK)
    stored = (padded.astype(np.int16) + WEIGHT_ZERO).astype(np.uint8).view(np.int8)
    stored = stored.reshape(-1, BLOCK, padded.shape[1]).swapaxes(1, 2)
    return plan.storage.constant(f"{matrix.name}_weights", stored.ravel(), layout="blocks"), stored[0].size


def _multiply_in_pairs(plan: Rewriter, step: Product) -> None:
    (weights, band), x, y = _weights(plan, step.matrix), step.x, step.y
    slopes, totals, blocks = narrowed(plan, x), new_rows(plan, y), -(-x.width // BLOCK)
    for first, height, groups in runs(x.rows, min(_ROWS_AT_ONCE, x.rows)):
        pairing = paired.Pairing(height, x.width, y.width, blocks, band, totals.stride, f"{x.width}_to_{y.width}")
        pairs: Any = plan.storage.buffer("pairs", height * blocks * BLOCK // 2, element="int32")
        with plan.repeat("first_row", groups) as group:
            start: Any = operators.binary("*", group, height)
            own_slopes, own_totals = slopes.row(first).row(start), totals.row(first).row(start)
            for row in range(height):
                plan.call(paired.pair_up, pairing, own_slopes.row(row), pairs + 2 * row, own_totals.row(row))
            plan.call(paired.multiply_pairs, pairing, weights, pairs, own_totals)
    forms.give_floats(plan, y, Fixed(totals))


def _multiply(plan: Rewriter, step: Product, x: Place, y: Place, squared: bool) -> None:
    weights, band = _weights(plan, step.matrix)
    by_output, by_input = (1, band), (BLOCK, BLOCK**2)
    (column, panel), (term, block) = (by_input, by_output) if step.backward else (by_output, by_input)
    totals, label = new_rows(plan, y), f"{step.x.width}_to_{y.width}"
    for first, width, panels in runs(y.width, min(BLOCK, y.width)):
        tiling = products.Tiling(first, width, panels, step.x.width, squared, column, term, block, panel, label)
        each_row(plan, y.rows, products.multiply_fixed, tiling, weights + first // BLOCK * panel, x, totals)
    forms.give_floats(plan, y, Fixed(totals))
