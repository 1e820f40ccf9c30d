"""Build typed expressions from a mixture of expressions and Python numbers."""

from numbers import Integral, Real
from typing import cast

from edgemp.compiler.language.ir import POINTERS, VECTORS, Apply, Expression, Literal, Type, serves_as

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
ZERO = Literal(Type.INT, 0)
OPERATORS = {
    Type.BOOL: ("&&", "||", "not"),
    Type.INT: ("+", "-", "*", "%", "&", "|", "^", "<<", ">>", "negate", "float", *COMPARISONS),
    Type.FLOAT: ("+", "-", "*", "/", "negate", "int", *COMPARISONS),
    Type.LANES: ("+", "-", "*", "negate", "<", ">"),
    Type.BITS: ("+", "*", "&", "|", "^", "<<", ">>"),
}
"""These operators mean the same in Python, C and LLVM."""

_WIDEST_FIRST = (Type.LANES, Type.BITS, Type.FLOAT, Type.INT, Type.BOOL)
_RESULTS = {"float": Type.FLOAT, "int": Type.INT}


def type_of(value: object) -> Type:
    if isinstance(value, Expression):
        return value.type
    if isinstance(value, bool):
        return Type.BOOL
    return Type.INT if isinstance(value, Integral) else Type.FLOAT


def convert(value: object, wanted: Type) -> Expression:
    """Python numbers take any type that holds them, and scalars are spread over the lanes. Nothing else converts."""
    if isinstance(value, Real):
        if wanted is Type.LANES:
            return convert(convert(value, Type.FLOAT), wanted)
        if _holds(wanted, value):
            return Literal(wanted, float(value) if wanted is Type.FLOAT else cast(int, value))
    if isinstance(value, Expression):
        if serves_as(value.type, wanted):
            return value
        if (value.type, wanted) == (Type.FLOAT, Type.LANES):
            return Apply(wanted, "splat", (value,))
        if (value.type, wanted) == (Type.INT, Type.BITS):
            return Apply(wanted, "splat_bits", (value,))
    found = value.type.name if isinstance(value, Expression) else repr(value)
    raise TypeError(f"it needs {wanted.name} where it has {found}")


def expression(value: object) -> Expression:
    return convert(value, type_of(value))


def binary(operator: str, left: object, right: object) -> Expression:
    is_variable_shift = type_of(left) is Type.INT and isinstance(right, Expression)
    if operator in ("<<", ">>") and not (is_variable_shift or (isinstance(right, int) and 0 <= right < 32)):
        raise TypeError("a shift must be a constant from 0 to 31")
    if operator == "+" and type_of(left) in POINTERS:
        return offset(expression(left), right)
    a, b = _alike(left, right)
    if a.type is Type.INT and operator in ("+", "*"):  # This keeps printed indices tidy.
        neutral = 0 if operator == "+" else 1
        for this, other in ((a, b), (b, a)):
            if isinstance(this, Literal) and this.value in (0, neutral):
                return other if this.value == neutral else this
    return Apply(result_type(operator, a.type), operator, (a, b))


def unary(operator: str, operand: Expression) -> Expression:
    return Apply(result_type(operator, operand.type), operator, (operand,))


def result_type(operator: str, operand: Type) -> Type:
    if operator not in OPERATORS.get(operand, ()):
        raise TypeError(f"{operand.name} has no operator {operator}")
    if operator in COMPARISONS:
        return Type.MASK if operand in VECTORS else Type.BOOL
    return _RESULTS.get(operator, operand)


def offset(pointer: Expression, distance: object) -> Expression:
    steps = convert(distance, Type.INT)
    return pointer if isinstance(steps, Literal) and steps.value == 0 else Apply(pointer.type, "+", (pointer, steps))


def choose(condition: Expression, if_true: object, if_false: object) -> Expression:
    a, b = _alike(if_true, if_false)
    return Apply(a.type, "?", (convert(condition, Type.BOOL), a, b))


def _holds(kind: Type, value: Real) -> bool:
    if isinstance(value, bool) or kind is Type.BOOL:
        return isinstance(value, bool) and kind is Type.BOOL
    lowest, highest = (0, 2**32) if kind is Type.BITS else (-(2**31), 2**31)
    is_whole = isinstance(value, Integral) and lowest <= int(value) < highest
    return kind is Type.FLOAT or (kind in (Type.INT, Type.BITS) and is_whole)


def _alike(left: object, right: object) -> tuple[Expression, Expression]:
    types = (type_of(left), type_of(right))
    common = next((candidate for candidate in _WIDEST_FIRST if candidate in types), Type.IN)
    return convert(left, common), convert(right, common)
