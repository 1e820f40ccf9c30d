"""The types and primitives that rules are written in.

A rule is an annotated function made of assignments, `for`, `if`, one final `return`, arithmetic and calls to primitives
and other rules. Whole numbers have 32 bits and no division, and `%` is for those from 0 up. Anything else is refused.

A rule is specialised on its `Const` arguments and on those that are None: whatever depends only on them is
evaluated by the compiler, a loop over such values is unrolled, and a list becomes one variable per element.

Every vector in memory is padded with finite values to its `stride`, a whole number of `Lanes`.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable, Sequence
from typing import Annotated, Protocol, TypeVar

_T = TypeVar("_T")
Const = Annotated[_T, "known to the compiler"]


class Mask(Protocol):
    """One truth value per lane."""


class Lanes(Protocol):
    """One vector register of float32: a single float where there is no vector unit."""

    def __add__(self, other: "Lanes | float") -> "Lanes": ...
    def __radd__(self, other: float) -> "Lanes": ...
    def __sub__(self, other: "Lanes | float") -> "Lanes": ...
    def __rsub__(self, other: float) -> "Lanes": ...
    def __mul__(self, other: "Lanes | float") -> "Lanes": ...
    def __rmul__(self, other: float) -> "Lanes": ...
    def __neg__(self) -> "Lanes": ...
    def __lt__(self, other: "Lanes | float") -> Mask: ...
    def __gt__(self, other: "Lanes | float") -> Mask: ...


class Bits(Protocol):
    """One uint32 per lane. Arithmetic wraps."""

    def __add__(self, other: "Bits | int") -> "Bits": ...
    def __mul__(self, other: "Bits | int") -> "Bits": ...
    def __and__(self, other: "Bits | int") -> "Bits": ...
    def __or__(self, other: "Bits | int") -> "Bits": ...
    def __xor__(self, other: "Bits | int") -> "Bits": ...
    def __lshift__(self, other: int) -> "Bits": ...
    def __rshift__(self, other: int) -> "Bits": ...


class In:
    """A pointer to floats that are only read."""

    def __getitem__(self, index: int) -> float: ...
    def __add__(self, offset: int) -> "In": ...


class Out(In):
    """A pointer to floats that may be written."""

    def __setitem__(self, index: int, value: float) -> None: ...
    def __add__(self, offset: int) -> "Out": ...


class Halves:
    """A pointer to float16 weights. It may be passed for an `In` that is read only with `load`, and so may `Bytes`."""

    def __add__(self, offset: int) -> "Halves": ...


class Bytes:
    """A pointer to int8 weights."""

    def __add__(self, offset: int) -> "Bytes": ...


class Packed(Protocol):
    """A register of int16 values, or of int8 ones. `InstructionSet.integers` says how they are arranged."""


class Totals(Protocol):
    """The int32 sums of an integer product. They wrap."""


INLINED: set[object] = set()
APART: set[object] = set()


def inline(rule: _T) -> _T:
    """Write a rule's body into its callers, with its arguments substituted. It may assign to a list's elements."""
    INLINED.add(rule)
    return rule


def apart(rule: _T) -> _T:
    """Keep a microcontroller's compiler from inlining a rule that needs every register."""
    APART.add(rule)
    return rule


def lane_count() -> int: ...


def unrolled(count: int) -> Sequence[int]:
    """range(count), counted by the compiler."""


def vectors(count: int) -> Iterable[int]:
    """range(0, count, lane_count())"""


def load(source: In, index: int) -> Lanes: ...
def load_halves(source: Halves, index: int) -> Lanes: ...
def load_bytes(source: Bytes, index: int) -> Lanes: ...
def store(target: Out, index: int, value: Lanes) -> None: ...
def splat(value: float) -> Lanes: ...
def total(x: Lanes) -> float: ...
def first_lane(x: Lanes) -> float: ...
def select(mask: Mask, if_true: Lanes | float, if_false: Lanes | float) -> Lanes: ...
def absolute(x: Lanes) -> Lanes: ...
def reciprocal(x: Lanes) -> Lanes: ...
def rsqrt(x: Lanes) -> Lanes:
    """For finite x from 1e-37 up."""


def fma(a: Lanes | float, b: Lanes | float, c: Lanes | float) -> Lanes:
    """a * b + c, in one instruction where there is one."""


def maximum(a: Lanes | float, b: Lanes | float) -> Lanes:
    """a if a > b else b: a NaN in b comes through, and a NaN in a does not."""


def minimum(a: Lanes | float, b: Lanes | float) -> Lanes:
    """a if a < b else b"""


def any_lane(mask: Mask) -> bool: ...
def as_bits(x: Lanes) -> Bits: ...
def from_bits(bits: Bits) -> Lanes: ...
def splat_bits(value: int) -> Bits: ...
def lane_indices() -> Bits: ...


def truncate(x: Lanes) -> Bits:
    """The whole part, for 0 <= x < 2**31."""


def to_lanes(bits: Bits) -> Lanes:
    """The value as a float, for bits < 2**31."""


def is_finite(x: float) -> bool:
    """Reads the exponent's bits, so that it survives -ffast-math."""


def prefetch(source: In, index: int) -> None:
    """Start to bring a cache line in. It may lie beyond the array."""


def flush_denormals() -> int:
    """Make an x86 core treat denormals as zero, since they can cost a hundred cycles each. Returns the former mode."""


def restore_denormals(mode: int) -> None: ...


def larger_bits(a: Bits, b: Bits) -> Bits: ...
def largest_lane(bits: Bits) -> float:
    """The float whose bits are the largest."""


def store_shorts(target: Out, index: int, bits: Bits) -> None:
    """Each lane's low 16 bits. `index` counts values of that size."""


def store_quads(target: Out, index: int, bits: Bits) -> None:
    """The same for the low 8 bits, of values from 0 to 127."""


def load_operand(source: In, index: int) -> Packed:
    """One step's stored values, for each of the totals. `index` counts floats."""


def load_shorts(weights: Bytes, index: int, gap: int) -> Packed:
    """Weights `gap` apart, widened to int16. On a scalar core both lie in one aligned word, and so does `weights`."""


def load_quads(weights: Bytes, index: int) -> Packed: ...
def load_squares(weights: Bytes, index: int, gap: int) -> Packed: ...
def no_totals() -> Totals: ...
def dot_shorts(totals: Totals, weights: Packed, operand: Packed) -> Totals: ...
def dot_quads(totals: Totals, weights: Packed, operand: Packed) -> Totals:
    """Four int8 products for each total."""


def from_totals(totals: Totals) -> Lanes: ...
