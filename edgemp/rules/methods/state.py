"""Carry a state, and its covariance, from one call to the next."""

from edgemp.rules.language import Const, In, Out, fma, load, maximum, splat, store, total, vectors
from edgemp.rules.methods.covariance import add_symmetric
from edgemp.status import Status


def read_rows(rows: int, width: int, stride: int, kept: In, padded: Out) -> None:
    for row in range(rows):
        for i in range(width):
            padded[row * stride + i] = kept[row * width + i]
        for i in range(width, stride):
            padded[row * stride + i] = 0.0


def keep_rows(status: int, rows: int, width: int, stride: int, padded: In, kept: Out) -> None:
    """A call that is not finite leaves the state as it was."""
    if status & Status.NOT_FINITE == 0:
        for row in range(rows):
            for i in range(width):
                kept[row * width + i] = padded[row * stride + i]


def count_step(limit: Const[float], clock: In, later: Out) -> None:
    """The clock holds an age that stops at `limit`, and a whole number below 2**16 that varies the masks."""
    later[0] = clock[0] + 1.0 if clock[0] < limit else limit
    salt = clock[1] + 40503.0  # This is 2**16 over the golden ratio, so nearby steps get salts that are far apart.
    later[1] = salt - 65536.0 if salt >= 65536.0 else salt


def has_settled(clock: In, settling: In, stride: int, settled: Out) -> None:
    for i in range(stride):
        settled[i] = 1.0 if clock[0] >= settling[0] else 0.0


def column_products(rows: int, stride: int, left: In, right: In, variance: Out) -> None:
    """Sum left * right down each column. The sums are variances, so rounding may not make them negative."""
    for i in vectors(stride):
        sums = splat(0.0)
        for row in range(rows):
            sums = fma(load(left, row * stride + i), load(right, row * stride + i), sums)
        store(variance, i, maximum(0.0, sums))


def add_row_products(rows: int, stride: int, left: In, right: In, full: Const[bool], spread: Out) -> None:
    """Add left @ right.T, which is known to be a covariance, or only its diagonal."""
    for row in range(rows):
        for column in range(0 if full else row, row + 1):
            sums = splat(0.0)
            for i in vectors(stride):
                sums = fma(load(left, row * stride + i), load(right, column * stride + i), sums)
            product = total(sums)
            if column == row and product < 0.0:
                product = 0.0
            if full:
                add_symmetric(rows, row, column, product, spread)
            else:
                spread[row] += product
