"""Work out the tables that the activations in fixed point read."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from edgemp.graph.activations import FUNCTIONS
from edgemp.rules.fixed_point.curves import (
    COLUMNS,
    CURVE_BITS,
    LINES,
    MOMENT_BITS,
    MOMENT_REACH,
    PIECES_PER_UNIT,
    REACH,
)
from edgemp.rules.fixed_point.relu import FARTHEST_TAIL, FIRST_ROOT, TAILS_PER_STD
from edgemp.support.arrays import Table


class Shape(NamedTuple):
    is_ramp: bool
    """Far from 0, a ramp is ReLU, and a step is level."""
    sharpness: int = 0
    """A curve that bends sharply is made 2**`sharpness` times as wide, before its moments are tabulated."""


SHAPES = {
    "tanh": Shape(False, 1),
    "sigmoid": Shape(False),
    "elu": Shape(True),
    "silu": Shape(True),
    "softplus": Shape(True),
    "mish": Shape(True),
    "gelu": Shape(True, 1),
    "gelu_tanh": Shape(True, 1),
}
"""These are the curves that have tables."""

_NEARLY_ZERO = 1e-4


def cubics(kind: str, parameters: tuple[float, ...]) -> tuple[int, Table]:
    """Return an exponent and each piece's coefficients, which double with each degree since a product halves them."""
    points = np.linspace(0, 1, 4)
    x = -REACH + (np.arange(2 * REACH * PIECES_PER_UNIT + 1)[:, None] + points) / PIECES_PER_UNIT
    values = FUNCTIONS[kind](x, *parameters) - SHAPES[kind].is_ramp * np.maximum(x, 0)
    exponent = math.frexp(np.abs(values).max())[1] - CURVE_BITS
    coefficients = np.linalg.solve(np.vander(points / 2, increasing=True), values.T).T
    return exponent, np.rint(np.ldexp(coefficients, -exponent)).ravel()


@cache
def moment_grids(kind: str, parameters: tuple[float, ...]) -> Table:
    """Tabulate the moments in forms that change slowly, and that stay in range for any std.

    A node holds the mean, the slope, the curvature and the residual's root. The mean and the root are over the std,
    and the mean is measured from the curve's value or, under a wide input, from ReLU's. But a step under a wide input
    has both as they are, and its slope times the std. The curvature is in the slope's units, times a wide input's std.
    """
    (is_ramp, sharpness), z = SHAPES[kind], np.arange(-7, 7, 1 / 32) + 1 / 64
    weights = np.exp(-z * z / 2) / np.exp(-z * z / 2).sum()
    steps = np.arange(COLUMNS) - COLUMNS // 2
    columns = np.sign(steps) * np.interp(np.abs(steps), [0, 16, 28, 48], [0, 1, 4, MOMENT_REACH])
    lines = np.interp(range(LINES), [0, 2, 4, 6], [_NEARLY_ZERO, 1 / 8, 3 / 8, 1])

    def curve(x: Table) -> Table:
        return FUNCTIONS[kind](x / 2**sharpness, *parameters)

    def nodes(m: Table, std: float, base: Table, unit: float, reach: float) -> Table:
        moves = (curve(m[:, None] + std * z) - base[:, None]) / unit
        mean, first, second = (moves @ (weights * term) for term in (1, z, z * z - 1))
        root = np.sqrt(np.square(moves - mean[:, None] - first[:, None] * z) @ weights)
        return np.stack([mean, first, second * reach / std, root], 1)

    narrow = [nodes(columns, std, curve(columns), std, 1) for std in lines]
    ramp = is_ramp * np.maximum(columns, 0) / 2**sharpness
    wide = [nodes(columns * std, std, ramp * std, std if is_ramp else 1, std) for std in 1 / lines]
    return np.ravel(np.rint(np.ldexp(narrow + wide, MOMENT_BITS)))


def reciprocal_roots() -> Table:
    return np.rint(2.0**29 / np.sqrt((np.arange(FIRST_ROOT, 4 * FIRST_ROOT) + 0.5) * 2**21))


def normal_tails() -> Table:
    t = (np.arange(FARTHEST_TAIL * TAILS_PER_STD) + 0.5) / TAILS_PER_STD
    tail = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in t])
    density = np.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    excess = density - t * tail
    residual = tail - t * excess - excess**2 - tail**2
    return np.ravel(np.rint(2**16 * np.stack([tail, excess, density, np.sqrt(residual)], 1)))
