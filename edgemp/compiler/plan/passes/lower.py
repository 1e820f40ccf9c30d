"""Turn a plan's steps into statements of the IR."""

from dataclasses import replace

from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.ir import Expression, Type
from edgemp.compiler.language.translate import Translator, signature
from edgemp.compiler.plan.passes.fuse import extent
from edgemp.compiler.plan.steps import Branch, Call, Fused, Map, Place, Product, Repeat, Step, Sum
from edgemp.rules import language

STATUS = ir.Variable(Type.INT, "status")


class Lowering:
    """It holds one program's functions, which its entry points share."""

    def __init__(self, lanes: int) -> None:
        self.translator = Translator(lanes)
        self._loops: dict[object, ir.Function] = {}

    def statements(self, steps: list[Step]) -> list[ir.Statement]:
        return list(map(self._statement, steps))

    def _statement(self, step: Step) -> ir.Statement:
        match step:
            case Call():
                return ir.Assign(STATUS, self._call(step)) if step.sets_status else ir.Do(self._call(step))
            case Fused():
                return ir.Do(self._loop(step))
            case Repeat():
                stop = operators.expression(step.stop)
                return ir.For(step.counter, operators.ZERO, stop, step.step, self.statements(step.body))
            case Branch(condition, body, otherwise):
                given = isinstance(condition, Place) and ir.Apply(Type.BOOL, "given", (condition.pointer,))
                test = self._call(condition) if isinstance(condition, Call) else operators.expression(given)
                return ir.If(test, self.statements(body), self.statements(otherwise))
            case Map() | Sum() | Product():
                raise TypeError(f"A pass should have replaced {step}.")

    def _call(self, call: Call) -> Expression:
        arguments = (call.arguments[name] for name in signature(call.rule).parameters)
        return self.translator.call(
            call.rule, *(each.pointer if isinstance(each, Place) else each for each in arguments)
        )

    def _loop(self, fused: Fused) -> Expression:
        """Loops that differ only in their sizes and addresses share a function."""
        arrays, shape = list(dict.fromkeys(fused.reads + fused.writes)), extent(fused.parts[0])
        numbers: dict[Place, int] = {}

        def outline(value: object) -> object:
            if not isinstance(value, Place):
                return value
            return numbers.setdefault(value, len(numbers)), value in fused.writes, _reach(value, shape), _kind(value)

        key = tuple((part.rule, *map(outline, [*part.operands, *part.reads, *part.writes])) for part in fused.parts)
        if key not in self._loops:
            self._loops[key] = _LoopWriter(self.translator, fused, arrays).function()
        sizes = [shape.rows, shape.stride] if shape.rows > 1 else [shape.stride]
        arguments = *map(operators.expression, sizes), *(place.pointer for place in arrays)
        return ir.Call(Type.VOID, self._loops[key], arguments)


def _kind(place: Place) -> Type:
    """Return the type of a pointer that only reads the place."""
    return ir.READERS[place.memory.element]


def _reach(place: Place, shape: Place) -> tuple[bool, bool]:
    """Say whether the place has a value for each of a loop's rows, and for each of its units."""
    if place.is_column and not shape.is_column:
        return place.width > 1, False
    return place.rows > 1, True


class _LoopWriter:
    def __init__(self, translator: Translator, fused: Fused, arrays: list[Place]) -> None:
        self._translator, self._fused, self._shape, self._names = translator, fused, extent(fused.parts[0]), ir.Names()
        self._rows, self._stride, self._row, self._unit = (
            self._variable(Type.INT, name) for name in ("rows", "stride", "row", "i")
        )
        self._pointers = {
            place: self._variable(Type.OUT, f"{place.memory.role}_out")
            if place in fused.writes
            else self._variable(_kind(place), f"{place.memory.role}_in")
            for place in arrays
        }
        self._values: dict[Place, ir.Variable] = {}
        self._sums: dict[object, ir.Variable] = {}
        self._before: list[ir.Statement] = []
        self._body: list[ir.Statement] = []
        self._after: list[ir.Statement] = []

    def function(self) -> ir.Function:
        parts, several_rows = self._fused.parts, self._shape.rows > 1
        for part in parts:
            self._map(part) if isinstance(part, Map) else self._sum(part)
        for place in self._fused.writes:  # Stores come last, so that no load has to wait for one.
            if _reach(place, self._shape)[1]:
                store = self._translator.call(language.store, *self._address(place), self._values[place])
                self._body.append(ir.Do(store))
        units = ir.For(self._unit, operators.ZERO, self._stride, self._translator.lanes, self._body)
        body: list[ir.Statement] = [*self._before, units, *self._after]
        if several_rows:
            body = [ir.For(self._row, operators.ZERO, self._rows, 1, body)]
        parameters = [self._rows] * several_rows + [self._stride, *self._pointers.values()]
        name = self._translator.names.unique(f"each_{parts[0].rule.__name__}")
        return ir.Function(name, "", parameters, body, [])

    def _map(self, part: Map) -> None:
        call = self._translator.call(part.rule, *map(self._operand, part.operands), inlined=True)
        results = [self._variable(Type.LANES, place.memory.role) for place in part.writes]
        if isinstance(call, ir.Call) and len(results) > 1:
            self._body += [ir.Declare(result, None) for result in results]
            self._body.append(ir.Do(replace(call, results=tuple(results))))
        else:
            self._body.append(ir.Declare(results[0], call))
        self._values |= zip(part.writes, results, strict=True)

    def _sum(self, part: Sum) -> None:
        """Terms for one column share their running sums, and a term for several columns is summed only once."""
        term = part.rule, part.operands
        columns = {
            other.column
            for other in self._fused.parts
            if isinstance(other, Sum) and (other.rule, other.operands) == term
        }
        key = term if len(columns) > 1 else part.column
        is_new = key not in self._sums
        if is_new:
            self._sums[key] = self._variable(Type.LANES, "sums")
            self._before.append(ir.Declare(self._sums[key], operators.convert(0.0, Type.LANES)))
        sums = self._sums[key]
        if is_new or len(columns) > 1:
            total, address = self._translator.call(language.total, sums), self._address(part.column)
            if part.adds:
                total = operators.binary("+", ir.Apply(Type.FLOAT, "read", address), total)
            self._after.append(ir.Do(ir.Apply(Type.VOID, "write", (*address, total))))
        if is_new or len(columns) == 1:
            operands = list(map(self._operand, part.operands))
            self._body.append(ir.Assign(sums, self._translator.call(part.rule, sums, *operands, inlined=True)))

    def _operand(self, value: object) -> object:
        if not isinstance(value, Place):
            return value
        if value not in self._values:
            variable = self._values[value] = self._variable(Type.LANES, value.memory.role)
            if _reach(value, self._shape)[1]:
                self._body.append(ir.Declare(variable, self._translator.call(language.load, *self._address(value))))
            else:
                number = ir.Apply(Type.FLOAT, "read", self._address(value))
                self._before.append(ir.Declare(variable, operators.convert(number, Type.LANES)))
        return self._values[value]

    def _address(self, place: Place) -> tuple[Expression, Expression]:
        by_row, by_unit = _reach(place, self._shape)
        row = self._row if by_row else operators.ZERO
        index = operators.binary("+", operators.binary("*", row, self._stride), self._unit) if by_unit else row
        return self._pointers[place], index

    def _variable(self, kind: Type, name: str) -> ir.Variable:
        return ir.Variable(kind, self._names.unique(name))
