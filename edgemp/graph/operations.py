"""What each operation is, in float64: the unit-wise functions that take several values, jump, or have a domain."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from edgemp.graph import activations
from edgemp.support.arrays import Float64


def _only(inside: ArrayLike, x: ArrayLike) -> Float64:
    return np.where(inside, x, np.nan)


# A result is NaN outside the domain, poles included. A NaN comes through, unless `where` leaves it aside.
FUNCTIONS: dict[str, Callable[..., Float64]] = {
    "multiply": lambda a, b: a * b,
    "maximum": lambda a, b: np.maximum(a, b),
    "minimum": lambda a, b: np.minimum(a, b),
    "expm1": lambda x: np.expm1(x),
    "reciprocal": lambda x: 1 / _only(x != 0, x),
    "sqrt": lambda x: np.sqrt(_only(x >= 0, x)),
    "log": lambda x: np.log(_only(x > 0, x)),
    "log1p": lambda x: np.log1p(_only(x > -1, x)),
    "power": lambda a, b: _only(((a > 0) & ~np.isnan(b)) | ((a == 0) & (b >= 0)), np.abs(a) ** b),
    "sign": lambda x: np.sign(x),
    "floor": lambda x: np.floor(x),
    "round": lambda x: np.rint(x),
    "remainder": lambda a, b: np.remainder(a, _only(b != 0, b)),
    "atan2": lambda y, x: np.arctan2(y + 0.0, x + 0.0),  # The sums turn -0 into 0.
    "greater": lambda a, b: np.heaviside(a - b, 0),
    "equal": lambda a, b: 1 - np.sign(np.abs(a - b)),
    "where": lambda condition, a, b: _only(~np.isnan(condition), np.where(condition != 0, a, b)),
}

LIMITED = frozenset({"reciprocal", "sqrt", "log", "log1p", "power", "remainder"})
"""These are undefined for some values."""
JUMPING = frozenset({"sign", "floor", "round", "remainder", "atan2", "greater", "equal", "where"})

STEEPEST_AT = 1e-24
"""A root's slope at 0 is taken here instead, so that the length of a vector at rest has a Jacobian."""
NUDGE = 1e-18
"""A curve's slope at exactly 0 is taken this far below, where a `sign` or an `abs` in it has a definite slope."""
RESOLUTION = 2e-4
"""Below this fraction of a curve's size, a difference of its float32 values says too little about its slope."""


def operand_count(kind: str) -> int:
    return FUNCTIONS[kind].__code__.co_argcount


@dataclass(frozen=True)
class Term:
    """A term applies an operation, an activation or "add". Its `operands` are positions among earlier values."""

    kind: str
    operands: tuple[int, ...]
    parameters: tuple[float, ...] = ()

    def __call__(self, *operands: Float64) -> Float64:
        return _TERMS[self.kind](*operands, *self.parameters)


_TERMS: dict[str, Callable[..., Float64]] = {"add": np.add} | FUNCTIONS | activations.FUNCTIONS


def evaluated(terms: tuple[Term, ...], *given: Float64) -> list[Float64]:
    """Return the given values, and then each term's."""
    values = list(given)
    with np.errstate(all="ignore"):
        for term in terms:
            values.append(term(*(values[position] for position in term.operands)))
    return values
