"""The small typed language that rules are translated into, and that both printers read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from edgemp.support.arrays import Table


class Type(Enum):
    BOOL = auto()
    INT = auto()
    FLOAT = auto()
    MASK = auto()
    BITS = auto()
    LANES = auto()
    PACKED = auto()
    TOTALS = auto()
    IN = auto()
    OUT = auto()
    HALVES = auto()
    INT8_IN = auto()
    INT8_OUT = auto()
    INT16_IN = auto()
    INT16_OUT = auto()
    INT32_IN = auto()
    INT32_OUT = auto()
    VOID = auto()


READERS = {
    "float32": Type.IN,
    "float16": Type.HALVES,
    "int8": Type.INT8_IN,
    "int16": Type.INT16_IN,
    "int32": Type.INT32_IN,
}
WRITERS = {"float32": Type.OUT, "int8": Type.INT8_OUT, "int16": Type.INT16_OUT, "int32": Type.INT32_OUT}
POINTERS = {kind: element for table in (READERS, WRITERS) for element, kind in table.items()}
"""Each type of pointer has the NumPy name of the numbers that it points to."""
WIDENED = {Type.HALVES: Type.IN, Type.INT8_IN: Type.IN, Type.INT16_IN: Type.INT32_IN}
"""Constants of each small type may stand for the wider one, since they are widened as they are read."""
VECTORS = (Type.MASK, Type.BITS, Type.LANES, Type.PACKED, Type.TOTALS)


def serves_as(kind: Type, wanted: Type) -> bool:
    return kind is wanted or (kind in POINTERS and READERS[POINTERS[kind]] is wanted)


@dataclass(frozen=True, eq=False)
class Expression:
    type: Type


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    value: float
    """A `Status` keeps its type, so that C can name it."""


@dataclass(frozen=True, eq=False)
class Variable(Expression):
    name: str


@dataclass(frozen=True, eq=False)
class Memory(Expression):
    """This is a pointer to the start of `size` numbers."""

    name: str
    size: int
    role: str
    """This is the name without its layer's."""

    @property
    def element(self) -> str:
        return POINTERS[self.type]


class Buffer(Memory):
    """It lies in the workspace."""

    @property
    def floats(self) -> int:
        """It takes the room of this many floats."""
        return -(-self.size * np.dtype(self.element).itemsize // 4)


@dataclass(frozen=True, eq=False)
class Constant(Memory):
    """It lies in the weights."""

    values: Table


class Parameter(Memory, Variable):
    """This is one of the caller's arrays."""


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    """It applies an operator, spelled as in C, or a primitive of `rules.language`."""

    operation: str
    arguments: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Call(Expression):
    """A function with several results has the type VOID, and writes them to `results`."""

    function: "Function"
    arguments: tuple[Expression, ...]
    results: tuple[Variable, ...] = ()


@dataclass(frozen=True)
class Declare:
    variable: Variable
    value: Expression | None


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Expression


@dataclass(frozen=True)
class Do:
    effect: Expression


@dataclass(frozen=True)
class For:
    counter: Variable
    start: Expression
    stop: Expression
    step: int
    body: list["Statement"]


@dataclass(frozen=True)
class If:
    condition: Expression
    body: list["Statement"]
    otherwise: list["Statement"]


Statement = Declare | Assign | Do | For | If


class Origin(NamedTuple):
    """This names the rule that a function comes from, with its known arguments and variables for the rest."""

    rule: str
    arguments: dict[str, object]


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    comment: str
    parameters: list[Variable]
    body: list[Statement]
    results: list[Expression]
    offsets: dict[Buffer, int] = field(default_factory=dict)
    """An entry point's buffers start at these offsets in the workspace."""
    inlined: bool = False
    """If this is true, a compiler must inline it, so that results which nobody reads cost nothing."""
    apart: bool = False
    origin: Origin | None = None

    @property
    def type(self) -> Type:
        return self.results[0].type if len(self.results) == 1 else Type.VOID

    def expressions(self) -> Iterator[Expression]:
        for part in (*self.body, *self.results):
            yield from walk(part)


class Names:
    """It makes names unique, by numbering each from its second use on."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self.unique(f"{name}_{self._uses[name]}")


def walk(part: Statement | Expression | None) -> Iterator[Expression]:
    """Yield every expression that is evaluated inside `part`."""
    pending = [part]
    while pending:
        part = pending.pop()
        if isinstance(part, Expression):
            yield part
        match part:
            case Apply() | Call():
                pending += reversed(part.arguments)
            case Declare() | Assign():
                pending.append(part.value)
            case Do():
                pending.append(part.effect)
            case For():
                pending += reversed((part.start, part.stop, *part.body))
            case If():
                pending += reversed((part.condition, *part.body, *part.otherwise))


def with_callees(entries: list[Function]) -> list[Function]:
    """List the entry points and all that they call, callees first."""
    ordered: dict[Function, None] = {}

    def visit(function: Function) -> None:
        if function not in ordered:
            for expression in function.expressions():
                if isinstance(expression, Call):
                    visit(expression.function)
            ordered[function] = None

    for entry in entries:
        visit(entry)
    return list(ordered)


def constants(functions: list[Function]) -> list[Constant]:
    found = (part for function in functions for part in function.expressions() if isinstance(part, Constant))
    return list(dict.fromkeys(found))
