"""NumPy's notation for unit-wise functions, so that a front end can state an operation as its plain formula."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from edgemp.graph import activations
from edgemp.importers.building.arithmetic import Arithmetic
from edgemp.importers.building.wiring import Value


@dataclass(frozen=True, eq=False)
class Symbol(NDArrayOperatorsMixin):
    """A symbol is a value that adds nodes when NumPy's operators and functions are applied to it."""

    builder: Arithmetic
    value: Value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        return apply(ufunc.__name__, *operands)


def formula(function: Callable[..., Any]) -> Callable[..., Value]:
    """Turn a `function` of symbols into a function of a builder and values."""

    def convert(builder: Arithmetic, /, *operands: Any, **named: Any) -> Value:
        def symbol(operand: Any) -> Any:
            return Symbol(builder, operand) if isinstance(operand, Value) else operand

        result: Symbol = function(*map(symbol, operands), **{name: symbol(each) for name, each in named.items()})
        return result.value

    return convert


def apply(kind: str, *operands: Any) -> Any:
    """Apply a function by NumPy's name for it, or by the graph's."""
    if kind in _DERIVED:
        return _DERIVED[kind](*operands)
    builder = next(each.builder for each in operands if isinstance(each, Symbol))
    values = [each.value if isinstance(each, Symbol) else each for each in operands]
    kind = _SYNONYMS.get(kind, kind)
    if kind in _BUILT_IN:
        return Symbol(builder, getattr(builder, kind)(*values))
    return Symbol(builder, (builder.activation if kind in activations.FUNCTIONS else builder.operation)(kind, *values))


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return apply("where", condition, chosen, otherwise)


def elu(x: Any, alpha: float, scale: float = 1, input_scale: float = 1) -> Any:
    """This covers SELU and CELU too. `input_scale` acts on the negative side only."""
    return apply("elu", x * input_scale, alpha * input_scale) * (scale / input_scale)


def hard_sigmoid(x: Any, slope: float = 1 / 6, offset: float = 0.5) -> Any:
    return apply("clip", x * slope + offset, 0, 1)


_BUILT_IN = {"add", "subtract", "multiply", "divide", "power", "log", "arctan", "clip", "maximum", "minimum", "where"}
_SYNONYMS = {"absolute": "abs", "arctan2": "atan2", "rint": "round", "logical_and": "multiply", "logical_or": "maximum"}
_DERIVED: dict[str, Callable[..., Any]] = {
    "negative": lambda x: x * -1,
    "ceil": lambda x: -np.floor(-x),
    "trunc": lambda x: np.sign(x) * np.floor(abs(x)),
    "fmod": lambda a, b: np.sign(a) * (abs(a) % abs(b)),
    "floor_divide": lambda a, b: np.floor(a / b),
    "hypot": lambda a, b: np.sqrt(a * a + b * b),
    "exp2": lambda x: 2**x,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "logaddexp": lambda a, b: a + apply("softplus", b - a),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arcsin": lambda x: np.arctan2(x, np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: np.arctan2(np.sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.expm1(x) + np.expm1(-x)) / 2 + 1,
    "arcsinh": lambda x: where(x < 0, -1, 1) * np.log1p(abs(x) + x * x / (1 + np.sqrt(1 + x * x))),
    "arccosh": lambda x: np.log(x + np.sqrt((x - 1) * (x + 1))),
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    # Truth values are 0 and 1.
    "less": lambda a, b: np.greater(b, a),
    "less_equal": lambda a, b: 1 - np.greater(a, b),
    "greater_equal": lambda a, b: 1 - np.greater(b, a),
    "not_equal": lambda a, b: 1 - np.equal(a, b),
    "logical_not": lambda x: 1 - x,
    "logical_xor": np.not_equal,
}

# PyTorch and ONNX both have these, which are listed by their names in lower case.
COMMON: dict[str, Callable[..., Value]] = {
    **{
        name: formula(getattr(np, name))
        for name in ("abs", "sign", "floor", "ceil", "sqrt", "reciprocal", "exp", "log", "sin", "cos", "tan", "tanh")
    },
    **{f"a{name}": formula(getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "sinh": formula(np.sinh),
    "cosh": formula(np.cosh),
    "neg": formula(np.negative),
    "round": formula(np.rint),
    "relu": formula(lambda x: apply("relu", x)),
    "sigmoid": formula(lambda x: apply("sigmoid", x)),
    "mish": formula(lambda x: apply("mish", x)),
    "hardswish": formula(lambda x: x * hard_sigmoid(x)),
    "erf": Arithmetic.erf,
    "mul": Arithmetic.multiply,
    "pow": Arithmetic.power,
    "where": Arithmetic.where,
}
