"""Translate rules from Python source to the IR, specialising each on what the compiler already knows.

A value here is an `ir.Expression`, a list of values, or any other Python object, which is known at compile time.
"""

import ast
import builtins
import inspect
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.ir import Expression, Type
from edgemp.compiler.language.operators import convert
from edgemp.compiler.language.python_operators import is_unknown, operate
from edgemp.rules import language

Rule = Callable[..., object]

TYPES: dict[object, Type] = {
    language.Lanes: Type.LANES,
    language.Bits: Type.BITS,
    language.Mask: Type.MASK,
    language.Packed: Type.PACKED,
    language.Totals: Type.TOTALS,
    language.Halves: Type.HALVES,
    language.Int8In: Type.INT8_IN,
    language.Int8Out: Type.INT8_OUT,
    language.Int16In: Type.INT16_IN,
    language.Int16Out: Type.INT16_OUT,
    language.Int32In: Type.INT32_IN,
    language.Int32Out: Type.INT32_OUT,
    language.In: Type.IN,
    language.Out: Type.OUT,
    float: Type.FLOAT,
    int: Type.INT,
    bool: Type.BOOL,
    None: Type.VOID,
}

_LOADS: dict[str, Rule] = {
    "float32": language.load,
    "float16": language.load_halves,
    "int8": language.load_int8,
    "int32": language.load_int32,
}
_READS: dict[str, Rule] = {"int8": language.read_int8, "int16": language.read_int16, "int32": language.read_int32}


class RuleError(SyntaxError):
    """A rule has left the subset that `rules.language` describes."""


class Signature(NamedTuple):
    parameters: dict[str, Type | None]
    """None stands for a `Const`."""
    result: object


class Translator:
    """It holds one program's specialised rules."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.names = ir.Names()
        self._functions: dict[object, tuple[ir.Function, list[str]]] = {}

    def call(self, rule: Rule, *arguments: object, inlined: bool = False) -> Expression:
        if rule is language.load:
            rule = _LOADS[ir.POINTERS[operators.type_of(arguments[0])]]
        (parameters, result), is_primitive = signature(rule), rule.__module__ == language.__name__
        known, passed = {}, {}
        for (name, kind), value in zip(parameters.items(), arguments, strict=True):
            if kind is None or value is None:
                known[name] = value
            elif ir.WIDENED.get(operators.type_of(value)) is kind and not is_primitive:
                passed[name] = operators.expression(value)
            else:
                passed[name] = convert(value, kind)
        if any(isinstance(value, Expression) for value in known.values()):
            raise TypeError(f"{rule.__name__} needs its Const arguments at compile time")
        if is_primitive:
            return ir.Apply(TYPES[result], rule.__name__, tuple(passed.values()))
        kinds = {name: each.type if each.type in ir.WIDENED else parameters[name] for name, each in passed.items()}
        key = (rule, inlined, *known.items(), *kinds.values())
        if key not in self._functions:
            variables = {name: ir.Variable(kind, name) for name, kind in kinds.items() if kind}
            self._functions[key] = self._specialise(rule, known, variables, inlined)
        function, used = self._functions[key]
        return ir.Call(function.type, function, tuple(passed[name] for name in used))

    def _specialise(
        self, rule: Rule, known: dict[str, object], variables: dict[str, ir.Variable], inlined: bool
    ) -> tuple[ir.Function, list[str]]:
        body = _Body(self, rule, known | variables)
        statements = body.block(_syntax(rule).body)
        name = "_".join([rule.__name__, *(value.label for value in known.values() if hasattr(value, "label"))])
        function = ir.Function(self.names.unique(name), inspect.getdoc(rule) or "", [], statements, body.results)
        read = set(function.expressions())
        used = [variable for variable in variables.values() if variable in read]
        inlined |= len(body.results) > 1
        origin = ir.Origin(rule.__name__, known | variables)
        function = replace(function, parameters=used, inlined=inlined, apart=rule in language.APART, origin=origin)
        return function, [variable.name for variable in used]


@cache
def _syntax(rule: Rule) -> ast.FunctionDef:
    definition = ast.parse(inspect.getsource(rule)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


@cache
def _assignments(rule: Rule) -> Counter[str]:
    names = (node for node in ast.walk(_syntax(rule)) if isinstance(node, ast.Name))
    return Counter(name.id for name in names if isinstance(name.ctx, ast.Store))


@cache
def signature(rule: Rule) -> Signature:
    annotations = dict(rule.__annotations__)
    result = annotations.pop("return")
    kinds = {
        name: None if get_origin(hint) is Annotated else TYPES[(get_args(hint) or [hint])[0]]
        for name, hint in annotations.items()
    }
    return Signature(kinds, result)


class _Body:
    """It translates one specialisation of a rule."""

    def __init__(self, translator: Translator, rule: Rule, arguments: dict[str, object]) -> None:
        self._translator = translator
        self._rule = rule
        self._scope: dict[str, Any] = arguments
        self._statements: list[ir.Statement] = []
        self.results: list[Expression] = []

    def block(self, nodes: list[ast.stmt], **names: object) -> list[ir.Statement]:
        """As in C, a variable ends with the block that first assigns it."""
        outer = self._scope, self._statements
        self._scope, self._statements = self._scope | names, []
        self._run(nodes)
        statements = self._statements
        self._scope, self._statements = outer
        return statements

    def _run(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            try:
                self._statement(node)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise self._refusal(node, error) from error

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()):
                pass  # This is the docstring.
            case ast.Expr(ast.Call() as value):
                if effect := self._value(value):
                    self._statements.append(ir.Do(convert(effect, Type.VOID)))
            case ast.Assign([ast.Tuple(targets)], value) if all(isinstance(target, ast.Name) for target in targets):
                self._unpack([ast.unparse(target) for target in targets], self._value(value))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, operate(op, self._value(target), self._value(value)))
            case ast.If(test, body, otherwise):
                self._branch(self._value(test), body, otherwise)
            case ast.For(target, iterable, body, []):
                self._loop(target, iterable, body)
            case ast.Return(ast.expr() as value) if node is _syntax(self._rule).body[-1]:
                results = value.elts if isinstance(value, ast.Tuple) else [value]
                kind = TYPES.get(self._rule.__annotations__["return"])
                self.results = [convert(each, kind or operators.type_of(each)) for each in map(self._value, results)]
            case _:
                raise self._refusal(node)

    def _unpack(self, names: list[str], call: ir.Call) -> list[ir.Variable]:
        variables = []
        for name, result in zip(names, call.function.results, strict=True):
            if name not in self._scope:
                self._scope[name] = ir.Variable(result.type, "unused" if name == "_" else name)
                self._statements.append(ir.Declare(self._scope[name], None))
            variables.append(self._scope[name])
        self._statements.append(ir.Do(replace(call, results=tuple(variables))))
        return variables

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name) and target.id not in self._scope:
            fixed = isinstance(value, int) and _assignments(self._rule)[target.id] == 1
            self._scope[target.id] = value if fixed else self._declare(target.id, value)
        elif isinstance(target, ast.Subscript) and isinstance(pointer := self._value(target.value), Expression):
            self._statements.append(ir.Do(self._write(pointer, self._value(target.slice), value)))
        else:
            self._overwrite(self._value(target), value)

    def _write(self, pointer: Expression, index: Any, value: Any) -> Expression:
        if pointer.type is Type.INT32_OUT:
            return self._translator.call(language.write_int32, pointer, index, value)
        arguments = convert(pointer, Type.OUT), convert(index, Type.INT), convert(value, Type.FLOAT)
        return ir.Apply(Type.VOID, "write", arguments)

    def _declare(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._declare(f"{name}_{index}", element) for index, element in enumerate(value)]
        if isinstance(value, ir.Call) and value.type is Type.VOID:
            return self._unpack([f"{name}_{index}" for index in range(len(value.function.results))], value)
        variable = ir.Variable(operators.type_of(value), name)
        self._statements.append(ir.Declare(variable, operators.expression(value)))
        return variable

    def _overwrite(self, variable: Any, value: Any) -> None:
        if isinstance(variable, list):
            for index, (element, new) in enumerate(zip(variable, value, strict=True)):
                if any(part is earlier for part in ir.walk(new) for earlier in variable[:index]):
                    raise ValueError("a list's new element reads one that has just been overwritten")
                self._overwrite(element, new)
        elif not isinstance(variable, ir.Variable):
            raise TypeError("it assigns to a value that the compiler has fixed")
        else:
            self._statements.append(ir.Assign(variable, convert(value, variable.type)))

    def _branch(self, condition: Any, body: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        if isinstance(condition, Expression):
            self._statements.append(ir.If(convert(condition, Type.BOOL), self.block(body), self.block(otherwise)))
        else:
            self._run(body if condition else otherwise)

    def _loop(self, target: ast.expr, iterable: ast.expr, body: list[ast.stmt]) -> None:
        counted = isinstance(iterable, ast.Call) and self._value(iterable.func) in (range, language.vectors)
        if not isinstance(iterable, ast.Call) or not counted:
            for _ in self._each(target, self._value(iterable)):
                self._run(body)
            return
        limits, is_range = list(map(self._value, iterable.args)), self._value(iterable.func) is range
        if iterable.keywords or len(limits) > (2 if is_range else 1) or not isinstance(target, ast.Name):
            raise ValueError("a loop is over range(stop), range(start, stop) or vectors(stop)")
        start, stop = [0, *limits][-2:]
        step = 1 if is_range else self._translator.lanes
        if (start, stop) == (0, 1):
            for _ in self._each(target, [0]):
                self._run(body)
            return
        if target.id in self._scope:
            raise ValueError("a loop's counter hides another variable")
        counter = ir.Variable(Type.INT, target.id)
        statements = self.block(body, **{counter.name: counter})
        self._statements.append(ir.For(counter, convert(start, Type.INT), convert(stop, Type.INT), step, statements))

    def _each(self, target: ast.expr, elements: Iterable[Any]) -> Iterable[None]:
        """Bind a loop's target to each element in turn."""
        several = isinstance(target, ast.Tuple)
        names = [ast.unparse(name) for name in (target.elts if isinstance(target, ast.Tuple) else [target])]
        hidden = {name: self._scope[name] for name in names if name in self._scope}
        for element in elements:
            self._scope.update(zip(names, element if several else [element], strict=True))
            yield
        for name in names:
            self._scope.pop(name, None)
        self._scope.update(hidden)

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._scope or name not in _assignments(self._rule):
                return ChainMap(self._scope, self._rule.__globals__, vars(builtins))[name]
            case ast.Attribute(owner, name) if not isinstance(known := self._value(owner), Expression):
                return getattr(known, name)
            case ast.Slice(start, stop, None):
                return slice(self._value(start), self._value(stop))
            case ast.Subscript(owner, index):
                values, at = self._value(owner), self._value(index)
                if isinstance(values, Expression) and (read := _READS.get(ir.POINTERS.get(values.type, ""))):
                    return self._translator.call(read, values, at)
                if isinstance(values, Expression):
                    return ir.Apply(Type.FLOAT, "read", (convert(values, Type.IN), convert(at, Type.INT)))
                return values[at]
            case ast.UnaryOp(ast.USub(), operand):
                number = self._value(operand)
                return operators.unary("negate", number) if isinstance(number, Expression) else -number
            case ast.UnaryOp(ast.Not(), operand):
                truth = self._value(operand)
                return operators.unary("not", truth) if isinstance(truth, Expression) else not truth
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return operate(op, self._value(left), self._value(right))
            case ast.BoolOp(connective, [first, *others]):
                truth = self._value(first)
                for other in others:
                    if isinstance(truth, Expression):
                        truth = operate(connective, truth, self._perhaps(other))
                    elif bool(truth) is isinstance(connective, ast.And):
                        truth = self._value(other)
                return truth
            case ast.IfExp(test, body, otherwise):
                if isinstance(condition := self._value(test), Expression):
                    return operators.choose(condition, self._perhaps(body), self._perhaps(otherwise))
                return self._value(body if condition else otherwise)
            case ast.ListComp(element, [ast.comprehension(target, iterable, [])]):
                return [self._value(element) for _ in self._each(target, self._value(iterable))]
            case ast.Call(function, arguments, []):
                return self._call(self._value(function), self._arguments(arguments))
        raise self._refusal(node)

    def _perhaps(self, node: ast.expr) -> Any:
        """Translate a value that the running code may skip, so that no statement may come ahead of it."""
        count, value = len(self._statements), self._value(node)
        if len(self._statements) > count:
            raise ValueError("an inlined rule is called on a condition")
        return value

    def _arguments(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            values += self._value(node.value) if isinstance(node, ast.Starred) else [self._value(node)]
        return values

    def _call(self, function: Any, arguments: list[Any]) -> Any:
        if function is language.lane_count:
            return self._translator.lanes
        if function is language.unrolled:
            return range(*arguments)
        if function in language.INLINED:
            names = (parameter.arg for parameter in _syntax(function).args.args)
            body = _Body(self._translator, function, dict(zip(names, arguments, strict=True)))
            self._statements += body.block(_syntax(function).body)
            return body.results[0] if body.results else None
        if inspect.isfunction(function):
            return self._translator.call(function, *arguments)
        if function in (int, float) and isinstance(arguments[0], Expression):
            return operators.unary(function.__name__, *arguments)
        if any(map(is_unknown, arguments)):
            raise TypeError(f"{function.__name__} is neither a rule nor a primitive")
        return function(*arguments)

    def _refusal(self, node: ast.AST, cause: Exception | None = None) -> RuleError:
        line, why = ast.unparse(node).partition("\n")[0], f" ({cause})" if cause else ""
        return RuleError(f"The rule {self._rule.__name__} leaves the rule language at: {line}{why}")
