"""Give Python's binary operators their meaning in a rule."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from edgemp.compiler.language import operators
from edgemp.compiler.language.ir import Expression

_OPERATORS: dict[type[ast.AST], tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.Mod: ("%", operator.mod),
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.BitXor: ("^", operator.xor),
    ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.And: ("&&", lambda a, b: a and b),
    ast.Or: ("||", lambda a, b: a or b),
}


_COMPILE_TIME_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}


def is_unknown(value: object) -> bool:
    return isinstance(value, Expression) or (isinstance(value, list) and any(map(is_unknown, value)))


def operate(op: ast.AST, left: Any, right: Any) -> Any:
    """Evaluate the operator if the compiler knows both operands, and otherwise build its expression."""
    if isinstance(op, ast.Is | ast.IsNot) and left is not None and right is not None:
        raise TypeError("`is` compares only with None")
    if type(op) in _COMPILE_TIME_OPERATORS:
        return _COMPILE_TIME_OPERATORS[type(op)](left, right)
    spelling, evaluate = _OPERATORS[type(op)]
    if is_unknown(left) or is_unknown(right):
        return operators.binary(spelling, left, right)
    return evaluate(left, right)
