"""Build typed expressions from a mixture of expressions and Python numbers."""

from numbers import Integral, Real
from typing import cast

from edgemp.compiler.language.ir import POINTERS, VECTORS, Apply, Expression, Literal, Type

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_WIDEST_FIRST = (Type.LANES, Type.BITS, Type.FLOAT, Type.INT, Type.BOOL)


def type_of(value: object) -> Type:
    if isinstance(value, Expression):
        return value.type
    if isinstance(value, bool):
        return Type.BOOL
    return Type.INT if isinstance(value, Integral) else Type.FLOAT


def convert(value: object, wanted: Type) -> Expression:
    """Python numbers take any numeric type, and scalars are spread over the lanes. Nothing else converts silently."""
    if isinstance(value, Real):
        if wanted is Type.LANES:
            return convert(convert(value, Type.FLOAT), wanted)
        return Literal(wanted, float(value) if wanted is Type.FLOAT else cast(int, value))
    if isinstance(value, Expression):
        if value.type is wanted or (value.type, wanted) == (Type.OUT, Type.IN):
            return value
        if (value.type, wanted) == (Type.FLOAT, Type.LANES):
            return Apply(wanted, "splat", (value,))
        if (value.type, wanted) == (Type.INT, Type.BITS):
            return Apply(wanted, "splat_bits", (value,))
    raise TypeError(f"A rule needs {wanted.name} where it has {value}.")


def expression(value: object) -> Expression:
    return convert(value, type_of(value))


def binary(operator: str, left: object, right: object) -> Expression:
    if operator == "+" and type_of(left) in POINTERS:
        return offset(expression(left), right)
    a, b = _alike(left, right)
    if operator in COMPARISONS:
        return Apply(Type.MASK if a.type in VECTORS else Type.BOOL, operator, (a, b))
    if a.type is Type.INT and operator in ("+", "*"):  # keeps printed indices tidy
        neutral = 0 if operator == "+" else 1
        for this, other in ((a, b), (b, a)):
            if isinstance(this, Literal) and this.value in (0, neutral):
                return other if this.value == neutral else this
    return Apply(a.type, operator, (a, b))


def offset(pointer: Expression, distance: object) -> Expression:
    steps = convert(distance, Type.INT)
    return pointer if isinstance(steps, Literal) and steps.value == 0 else Apply(pointer.type, "+", (pointer, steps))


def choose(condition: Expression, if_true: object, if_false: object) -> Expression:
    a, b = _alike(if_true, if_false)
    return Apply(a.type, "?", (convert(condition, Type.BOOL), a, b))


def _alike(left: object, right: object) -> tuple[Expression, Expression]:
    types = (type_of(left), type_of(right))
    common = next((candidate for candidate in _WIDEST_FIRST if candidate in types), Type.IN)
    return convert(left, common), convert(right, common)
