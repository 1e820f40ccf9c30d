"""A plan is a list of these steps. Each names what it reads and writes, which is all that the passes need to know."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ParamSpec

from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.translate import Rule, signature
from edgemp.rules.language import Out
from edgemp.support.arrays import Float32, Table

P = ParamSpec("P")

WIDEST_INTEGER_PRODUCT = 2_048
"""Longer int32 sums would leave too few bits for each term, so wider layers turn their weights into floats."""


@dataclass(frozen=True)
class Place(Out):
    """This names rows of numbers in the workspace, in the weights, or in one of the caller's arrays."""

    memory: ir.Memory
    width: int
    stride: int
    rows: int = 1
    start: ir.Expression = operators.ZERO
    is_column: bool = False
    """Its `width` values are one for each row of other places, such as those rows' sums."""

    def __add__(self, offset: int) -> "Place":
        return replace(self, start=operators.binary("+", self.start, offset))

    def row(self, index: int) -> "Place":
        if self.rows == 1 and index == 0:  # The passes know a place by its equality.
            return self
        return replace(self, rows=1, start=operators.binary("+", self.start, operators.binary("*", index, self.stride)))

    @property
    def step(self) -> int:
        """Return the distance from row to row. It is 0 for a single row, which stands for any number of them."""
        return self.stride if self.rows > 1 else 0

    @property
    def size(self) -> int:
        return self.rows * self.stride

    @property
    def pointer(self) -> ir.Expression:
        return operators.offset(self.memory, self.start)


def places(values: Iterable[object]) -> list[Place]:
    return [value for value in values if isinstance(value, Place)]


@dataclass(frozen=True, eq=False)
class Call:
    """This calls a rule that has its own loops. What the rule writes it may also read."""

    rule: Rule
    arguments: Mapping[str, object]
    sets_status: bool = False

    @classmethod
    def of(cls, rule: Callable[P, object], *arguments: P.args, **keywords: P.kwargs) -> "Call":
        return cls(rule, inspect.signature(rule).bind(*arguments, **keywords).arguments)

    @property
    def reads(self) -> list[Place]:
        return places(self.arguments.values())

    @property
    def writes(self) -> list[Place]:
        kinds = signature(self.rule).parameters
        return places(value for name, value in self.arguments.items() if kinds[name] in ir.WRITERS.values())


@dataclass(frozen=True, eq=False)
class Map:
    """This applies a rule on `Lanes` to each unit. A single row, or a column, is spread over the other operands."""

    rule: Rule
    operands: tuple[object, ...]
    writes: list[Place]

    @property
    def reads(self) -> list[Place]:
        return places(self.operands)


@dataclass(frozen=True, eq=False)
class Sum:
    """Along each row, sums = rule(sums, *operands). The totals go into a column, or are added to it."""

    rule: Rule
    operands: tuple[object, ...]
    column: Place
    adds: bool

    @property
    def reads(self) -> list[Place]:
        return places(self.operands) + [self.column] * self.adds

    @property
    def writes(self) -> list[Place]:
        return [self.column]


@dataclass(frozen=True, eq=False)
class Fused:
    """This runs maps and sums in one loop. Results that are not in `writes` never leave the registers."""

    parts: list[Map | Sum]
    reads: list[Place]
    writes: list[Place]


@dataclass(frozen=True, eq=False)
class Matrix:
    name: str
    weight: Table
    """Its shape is (outputs, inputs)."""
    bias: Float32 | None = None
    scales: Float32 | None = None
    """Quantised weights have a factor for each output, which comes ahead of the bias."""
    takes_variances: bool = False
    """If this is set, its operands are variances, none of which may be rounded to 0."""

    @property
    def is_integer(self) -> bool:
        return self.weight.dtype == "int8" and max(self.weight.shape) <= WIDEST_INTEGER_PRODUCT


@dataclass(frozen=True, eq=False)
class Product:
    """Forward, y = x @ W.T + bias. Backward, y = x @ W. If there is an x2, y2 is the same with W * W, and no bias."""

    matrix: Matrix
    backward: bool
    x: Place
    y: Place
    x2: Place | None = None
    y2: Place | None = None
    odds: float | None = None
    """This is set if x2 is known to be odds * x * x, as after the first dropout. Then x2 itself is not read."""
    runs: tuple[int, int] | None = None
    """If the rows of x lie unpadded in a feature map, this gives the runs in a row and how far apart they start."""

    @property
    def reads(self) -> list[Place]:
        return places([self.x, self.x2 if self.odds is None else None])

    @property
    def writes(self) -> list[Place]:
        return places([self.y, self.y2])


@dataclass(frozen=True, eq=False)
class Repeat:
    counter: ir.Variable
    stop: int
    step: int
    body: list["Step"]


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Call | Place
    """This is a rule that gives a truth value, or one of the caller's arrays, which may be NULL."""
    body: list["Step"]
    otherwise: list["Step"]


Action = Call | Map | Sum | Fused | Product
Step = Action | Repeat | Branch


def actions(steps: list[Step]) -> Iterator[Action]:
    """Yield the actions in order, including those inside loops and branches."""
    for step in steps:
        if isinstance(step, Repeat):
            yield from actions(step.body)
        elif isinstance(step, Branch):
            yield from [step.condition] if isinstance(step.condition, Call) else []
            yield from actions(step.body + step.otherwise)
        else:
            yield step


def inside(step: Step, change: Callable[[list[Step]], list[Step]]) -> Step:
    """Return the step with `change` applied to any lists of steps in it."""
    if isinstance(step, Repeat):
        return replace(step, body=change(step.body))
    if isinstance(step, Branch):
        return replace(step, body=change(step.body), otherwise=change(step.otherwise))
    return step
