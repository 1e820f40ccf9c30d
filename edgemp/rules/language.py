"""The types and primitives that rules are written in.

A rule is an annotated function made of assignments, `for`, `if`, one final `return`, arithmetic and calls to primitives
and other rules. Whole numbers have 32 bits and no division, `%` is for those from 0 up, and a shift is by 0 to 31.
Anything else is refused.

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
    """It holds one truth value per lane."""


class Lanes(Protocol):
    """This is one vector register of float32, or a single float where there is no vector unit."""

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
    """It holds one uint32 per lane. Arithmetic wraps."""

    def __add__(self, other: "Bits | int") -> "Bits": ...
    def __mul__(self, other: "Bits | int") -> "Bits": ...
    def __and__(self, other: "Bits | int") -> "Bits": ...
    def __or__(self, other: "Bits | int") -> "Bits": ...
    def __xor__(self, other: "Bits | int") -> "Bits": ...
    def __lshift__(self, other: int) -> "Bits": ...
    def __rshift__(self, other: int) -> "Bits": ...


class In:
    """It points to floats that are only read."""

    def __getitem__(self, index: int) -> float: ...
    def __add__(self, offset: int) -> "In": ...


class Out(In):
    """It points to floats that may be written."""

    def __setitem__(self, index: int, value: float) -> None: ...
    def __add__(self, offset: int) -> "Out": ...


class Halves:
    """It points to float16 weights. It may be passed for an `In` that is read only with `load`, as may `Int8In`."""

    def __add__(self, offset: int) -> "Halves": ...


class Int8In:
    def __getitem__(self, index: int) -> int: ...
    def __add__(self, offset: int) -> "Int8In": ...


class Int8Out(Int8In):
    def __add__(self, offset: int) -> "Int8Out": ...


class Int16In:
    """A table of these may be passed for an `Int32In` that is only indexed."""

    def __getitem__(self, index: int) -> int: ...
    def __add__(self, offset: int) -> "Int16In": ...


class Int16Out(Int16In):
    def __add__(self, offset: int) -> "Int16Out": ...


class Int32In:
    def __getitem__(self, index: int) -> int: ...
    def __add__(self, offset: int) -> "Int32In": ...


class Int32Out(Int32In):
    def __setitem__(self, index: int, value: int) -> None: ...
    def __add__(self, offset: int) -> "Int32Out": ...


class Packed(Protocol):
    """This is a register of int16 values, or of int8 ones. `InstructionSet.integers` says how they are arranged."""


class Totals(Protocol):
    """These are the int32 sums of an integer product. They wrap."""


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
    """Give range(count), for a loop that the compiler unrolls."""


def vectors(count: int) -> Iterable[int]:
    """Give range(0, count, lane_count())."""


def load(source: In, index: int) -> Lanes: ...
def load_halves(source: Halves, index: int) -> Lanes: ...
def load_int8(source: Int8In, index: int) -> Lanes: ...
def load_int32(source: Int32In, index: int) -> Lanes: ...
def store(target: Out, index: int, value: Lanes) -> None: ...
def splat(value: float) -> Lanes: ...
def total(x: Lanes) -> float: ...
def first_lane(x: Lanes) -> float: ...
def select(mask: Mask, if_true: Lanes | float, if_false: Lanes | float) -> Lanes: ...
def absolute(x: Lanes) -> Lanes: ...
def reciprocal(x: Lanes) -> Lanes: ...
def rsqrt(x: Lanes) -> Lanes:
    """x must be finite, and 1e-37 or more."""


def fma(a: Lanes | float, b: Lanes | float, c: Lanes | float) -> Lanes:
    """Return a * b + c, in one instruction where there is one."""


def maximum(a: Lanes | float, b: Lanes | float) -> Lanes:
    """Return a if a > b else b. A NaN in b comes through, and a NaN in a does not."""


def minimum(a: Lanes | float, b: Lanes | float) -> Lanes:
    """Return a if a < b else b."""


def any_lane(mask: Mask) -> bool: ...
def as_bits(x: Lanes) -> Bits: ...
def from_bits(bits: Bits) -> Lanes: ...
def splat_bits(value: int) -> Bits: ...
def lane_indices() -> Bits: ...


def truncate(x: Lanes) -> Bits:
    """Return the whole part, for 0 <= x < 2**31."""


def to_lanes(bits: Bits) -> Lanes:
    """Return the value as a float, for bits < 2**31."""


def is_finite(x: float) -> bool:
    """It reads the exponent's bits, so that it survives -ffast-math."""


def prefetch(source: In, index: int) -> None:
    """Start to bring a cache line in. It may lie beyond the array."""


def flush_denormals() -> int:
    """Make an x86 core flush denormals to zero, since they can cost a hundred cycles each. Return the former mode."""


def restore_denormals(mode: int) -> None: ...


def read_int8(source: Int8In, index: int) -> int: ...
def read_int16(source: Int16In, index: int) -> int: ...
def read_int32(source: Int32In, index: int) -> int: ...
def write_int32(target: Int32Out, index: int, value: int) -> None: ...
def float_bits(x: float) -> int: ...
def float_from_bits(bits: int) -> float: ...
def wrapped_product(a: int, b: int) -> int: ...
def larger_bits(a: Bits, b: Bits) -> Bits: ...
def largest_lane(bits: Bits) -> float:
    """Return the float whose bits are the largest."""


def store_int16(target: Int16Out, index: int, bits: Bits) -> None:
    """Store each lane's low 16 bits."""


def store_int8(target: Int8Out, index: int, bits: Bits) -> None: ...
def int16_operand(source: Int16In, index: int) -> Packed:
    """Load the values that one step of a product multiplies, for each of the totals."""


def int8_operand(source: Int8In, index: int) -> Packed: ...
def int16_weights(weights: Int8In, index: int, gap: int) -> Packed:
    """Load weights that lie `gap` apart, as int16. On a scalar core both are in one aligned word, as `weights` is."""


def int8_weights(weights: Int8In, index: int, gap: int) -> Packed: ...
def squared_weights(weights: Int8In, index: int, gap: int) -> Packed: ...
def no_totals() -> Totals: ...
def dot_int16(totals: Totals, weights: Packed, operand: Packed) -> Totals: ...
def dot_int8(totals: Totals, weights: Packed, operand: Packed) -> Totals:
    """Where each lane is a total, the operand must lie from 0 to 127, since x86 takes it to be unsigned."""


def store_totals(target: Int32Out, index: int, totals: Totals) -> None: ...
