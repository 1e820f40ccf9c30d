"""The backward sweep's product for slopes of 8 bits, two of which share each multiplication.

The product of w0 + w1 * 2**16 and x1 + x0 * 2**16 has w0 * x0 + w1 * x1 in its upper half.
"""

from dataclasses import dataclass

from edgemp.rules.fixed_point.arithmetic import EXPONENT, HEAD, bit_length, larger, rounded_shift
from edgemp.rules.fixed_point.products import BLOCK, WEIGHT_ZERO
from edgemp.rules.language import Const, Int8In, Int32In, Int32Out, apart, inline, unrolled, wrapped_product

_SLOPE_BITS = 7  # The sign comes on top.


@dataclass(frozen=True)
class Pairing:
    """A few rows of slopes share each load of the weights. Their pairs take turns, four slopes at a time."""

    rows: int
    inputs: int
    outputs: int
    blocks: int
    block_stride: int
    y_stride: int
    label: str


@apart
def pair_up(pairing: Const[Pairing], row: Int32In, pairs: Int32Out, y: Int32Out) -> None:
    """Round one row of slopes into pairs, and give its results their exponent."""
    size = 0
    for i in range(HEAD, HEAD + pairing.inputs):
        size |= row[i] ^ (row[i] >> 31)
    shift = larger(bit_length(size) - _SLOPE_BITS, 1)
    y[EXPONENT] = row[EXPONENT] + shift
    for four in range(2 * pairing.blocks):
        for j in unrolled(2):
            first = rounded_shift(slope_at(pairing, row, 4 * four + j), shift)
            second = rounded_shift(slope_at(pairing, row, 4 * four + j + 2), shift)
            pairs[four * (2 * pairing.rows) + j] = (first << 16) + second


@inline
def slope_at(pairing: Pairing, row: Int32In, i: int) -> int:
    """Beyond the row's end the weights are 0, so any of its slopes serves."""
    return row[HEAD + (i if i < pairing.inputs else 0)] if pairing.inputs % BLOCK else row[HEAD + i]


@apart
def multiply_pairs(pairing: Const[Pairing], weights: Int8In, pairs: Int32In, y: Int32Out) -> None:
    for column in range(pairing.outputs):
        multiply_column(pairing, weights + column * BLOCK, pairs, y + (HEAD + column))


def multiply_column(pairing: Const[Pairing], weights: Int8In, pairs: Int32In, y: Int32Out) -> None:
    totals = [0 for _ in unrolled(pairing.rows)]
    for block in range(pairing.blocks):
        w = weights + block * pairing.block_stride
        x = pairs + block * (4 * pairing.rows)
        for half in unrolled(2):
            for j in unrolled(2):
                both = (w[4 * half + j] & 255) + ((w[4 * half + j + 2] & 255) << 16) - WEIGHT_ZERO * 0x10001
                for i in unrolled(pairing.rows):
                    totals[i] += wrapped_product(both, x[2 * (half * pairing.rows + i) + j]) >> 16
    for i in unrolled(pairing.rows):
        y[i * pairing.y_stride] = totals[i]
