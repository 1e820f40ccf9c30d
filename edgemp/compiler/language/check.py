"""Check an entry point before it is printed: that its types fit, and that it stays inside its arrays."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.ir import Expression, Type
from edgemp.compiler.language.translate import TYPES, signature
from edgemp.rules import language

_OTHER_OPERATIONS = {
    "read": ((Type.IN, Type.INT), Type.FLOAT),
    "write": ((Type.OUT, Type.INT, Type.FLOAT), Type.VOID),
    "given": ((Type.IN,), Type.BOOL),
}
_REACH = {
    **dict.fromkeys(("read", "write", "int16_operand", "int8_operand", "store_totals"), 0),
    **dict.fromkeys(("read_int8", "read_int16", "read_int32", "write_int32"), 0),
    **dict.fromkeys(("load", "load_halves", "load_int8", "load_int32", "store", "store_int16", "store_int8"), 1),
    **dict.fromkeys(("int16_weights", "squared_weights"), 2),
    "int8_weights": 4,
}
"""Each access touches at least this many vectors. 0 stands for one number."""


class IllFormedError(Exception):
    """This is raised for a mistake in a rule or in a plan, never for one in what a user gave."""


def check(entry: ir.Function, lanes: int) -> None:
    for function in ir.with_callees([entry]):
        _Types(function).block(function.body, set(function.parameters), function.results)
    _Bounds(entry, lanes, {}).block(entry.body)


class _Types:
    def __init__(self, function: ir.Function) -> None:
        self._name = function.name

    def block(self, statements: list[ir.Statement], outer: set[ir.Variable], results: list[Expression]) -> None:
        scope = set(outer)
        for statement in statements:
            match statement:
                case ir.Declare(variable, value):
                    self._fit([value] if value else [], [variable.type] if value else [], scope)
                    scope.add(variable)
                case ir.Assign(variable, value):
                    self._fit([variable, value], [variable.type] * 2, scope)
                case ir.Do(effect):
                    self._fit([effect], [Type.VOID], scope)
                case ir.For(counter, start, stop, _, body):
                    self._fit([start, stop], [Type.INT] * 2, scope)
                    self._require(_assigned(body).isdisjoint([counter, *ir.walk(stop)]), "a loop moves its own limits")
                    self.block(body, scope | {counter}, [])
                case ir.If(condition, body, otherwise):
                    self._fit([condition], [Type.BOOL], scope)
                    self.block(body, scope, [])
                    self.block(otherwise, scope, [])
        self._fit(results, [result.type for result in results], scope)

    def _fit(self, values: Sequence[Expression], kinds: list[Type], scope: set[ir.Variable]) -> None:
        self._require(len(values) == len(kinds), "the number of arguments or results is wrong")
        for value, kind in zip(values, kinds, strict=True):
            if not ir.serves_as(value.type, kind):
                self._require(False, f"{value.type.name} is used as {kind.name}")
            if isinstance(value, ir.Variable) and value not in scope:
                self._require(False, f"{value.name} is used outside its block")
            elif isinstance(value, ir.Call):
                function = value.function
                self._fit(value.arguments, [parameter.type for parameter in function.parameters], scope)
                self._fit(value.results, [each.type for each in function.results if function.type is Type.VOID], scope)
            elif isinstance(value, ir.Apply):
                wanted, result = _signature(value)
                self._require(result is value.type, "an operation has the wrong type")
                self._fit(value.arguments, wanted, scope)

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise IllFormedError(f"In {self._name}, {problem}.")


def _signature(applied: ir.Apply) -> tuple[list[Type], Type]:
    operation = applied.operation
    if operation in _OTHER_OPERATIONS:
        return list(_OTHER_OPERATIONS[operation][0]), _OTHER_OPERATIONS[operation][1]
    if hasattr(language, operation):
        parameters, result = signature(getattr(language, operation))
        return [kind for kind in parameters.values() if kind], TYPES[result]
    if operation == "?":
        return [Type.BOOL, applied.type, applied.type], applied.type
    operand = applied.arguments[0].type
    if operand in ir.POINTERS and operation == "+":
        return [operand, Type.INT], operand
    return [operand] * len(applied.arguments), operators.result_type(operation, operand)


def _assigned(statements: list[ir.Statement]) -> set[ir.Variable]:
    found: set[ir.Variable] = set()
    for statement in statements:
        match statement:
            case ir.Assign(variable):
                found.add(variable)
            case ir.Do(ir.Call(results=results)):
                found.update(results)
            case ir.For(body=body):
                found |= _assigned(body)
            case ir.If(_, body, otherwise):
                found |= _assigned(body + otherwise)
    return found


class _Span(NamedTuple):
    """A span holds the values that a whole number can take, or the offsets into `memory` that a pointer can."""

    low: int
    high: int
    memory: ir.Memory | None = None


class _Bounds:
    """It follows one call with a span for each value. What depends on the data has none, and is not checked."""

    def __init__(self, function: ir.Function, lanes: int, spans: dict[ir.Variable, _Span | None]) -> None:
        self._name, self._lanes, self._spans = function.name, lanes, spans

    def block(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Declare(variable, value):
                    self._spans[variable] = self._span(value) if value else None
                case ir.Assign(variable, value):
                    self._spans[variable] = self._span(value)
                case ir.Do(effect):
                    self._span(effect)
                case ir.For():
                    self._loop(statement)
                case ir.If(condition, body, otherwise):
                    self._span(condition)
                    for branch in (body, otherwise):
                        self.block(branch)
                        self._spans |= dict.fromkeys(_assigned(branch))

    def _loop(self, loop: ir.For) -> None:
        start, stop, changed = self._span(loop.start), self._span(loop.stop), _assigned(loop.body)
        before = {variable: self._spans.get(variable) for variable in changed}
        self._spans |= dict.fromkeys([*changed, loop.counter])
        if start and stop:
            if stop.high <= start.low:
                return
            last = (stop.high - 1 - start.low) // loop.step
            self._spans[loop.counter] = _Span(start.low, start.low + last * loop.step)
            for statement in loop.body:  # A pointer may advance with the counter.
                match statement:
                    case ir.Assign(pointer, ir.Apply(_, "+", (same, ir.Literal(_, step)))):
                        if same is pointer and (first := before[pointer]):
                            self._spans[pointer] = first._replace(high=first.high + last * int(step))
        self.block(loop.body)
        self._spans |= dict.fromkeys(changed)

    def _span(self, value: Expression) -> _Span | None:
        match value:
            case ir.Memory():
                return _Span(0, 0, value)
            case ir.Variable():
                return self._spans.get(value)
            case ir.Literal(Type.INT, number):
                return _Span(int(number), int(number))
            case ir.Call(_, function, arguments):
                spans = list(map(self._span, arguments))
                if any(span and span.memory for span in spans):
                    callee = _Bounds(function, self._lanes, dict(zip(function.parameters, spans, strict=True)))
                    callee.block([*function.body, *map(ir.Do, function.results)])
            case ir.Apply(_, operation, arguments):
                a, b, *_ = *map(self._span, arguments), None, None
                if a and b:
                    return self._combined(operation, a, b)
        return None

    def _combined(self, operation: str, a: _Span, b: _Span) -> _Span | None:
        if operation == "+":
            return _Span(a.low + b.low, a.high + b.high, a.memory)
        if operation == "-":
            return _Span(a.low - b.high, a.high - b.low)
        if operation == "*":
            corners = [left * right for left, right in product((a.low, a.high), (b.low, b.high))]
            return _Span(min(corners), max(corners))
        if a.memory and (reach := _REACH.get(operation)) is not None:
            first, last = a.low + b.low, a.high + b.high + max(reach * self._lanes - 1, 0)
            if first < 0 or last >= a.memory.size:
                raise IllFormedError(f"{self._name} reaches {first} to {last}, outside {a.memory.name}.")
        return None
