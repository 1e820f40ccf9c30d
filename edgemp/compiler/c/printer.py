"""Spell IR functions in C99. The primitives that they call come from the tables in codegen/primitives/."""

import math
import textwrap
from enum import IntEnum
from functools import partial, reduce

import numpy as np

from edgemp.compiler.c.primitives import c_operators, c_primitives, c_rule_body
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.language.operators import COMPARISONS
from edgemp.compiler.language.translate import TYPES, signature
from edgemp.rules import language
from edgemp.status import Status

LINE_LENGTH = 120

_CHAINS = ({"*", "/", "%"}, {"+", "-"})
"""Only these go without brackets, from left to right. MISRA asks for them wherever precedence would decide."""
_BINARY = (*_CHAINS[0], *_CHAINS[1], *COMPARISONS, "&", "|", "^", "<<", ">>", "&&", "||")
_TYPES = {Type.IN: "const float *", Type.OUT: "float *", Type.HALVES: "const uint16_t *"}
_TYPES |= {ir.READERS[f"int{bits}"]: f"const int{bits}_t *" for bits in (8, 16, 32)}
_TYPES |= {ir.WRITERS[f"int{bits}"]: f"int{bits}_t *" for bits in (8, 16, 32)}
_TYPES |= {Type.FLOAT: "float ", Type.INT: "int ", Type.BOOL: "int ", Type.VOID: "void "}
_TYPES |= {Type.LANES: "float ", Type.BITS: "uint32_t ", Type.MASK: "int "}  # A scalar core has one lane.
_PREFIXES = {"negate": "-", "not": "!", "int": "(int)", "float": "(float)"}


class _Form(IntEnum):
    """This ranks how tightly a printed expression holds together."""

    LOOSE = 0
    PREFIXED = 1
    WHOLE = 2


def float_literal(value: float) -> str:
    """Return the shortest literal that gives the same float32."""
    return f"{np.float32(value)!s}f"


def comment(text: str) -> str:
    return "/* " + "\n * ".join(textwrap.wrap(" ".join(text.split()), LINE_LENGTH - 6)) + " */"


class CPrinter:
    def __init__(self, prefix: str, instruction_set: InstructionSet) -> None:
        self._prefix, self._scalar = prefix, instruction_set.lanes == 1
        self._isa, self._operators = instruction_set, c_operators(instruction_set)
        self._used: set[str] = set()

    def primitives(self, *, external_weights: bool) -> str:
        """Define the types and primitives that the functions printed so far need."""
        return c_primitives(self._isa, self._prefix, self._used, self._head, external_weights=external_weights)

    def _head(self, primitive: str) -> str:
        parameters, result = signature(getattr(language, primitive))
        declared = ", ".join(self._type(kind, "$") + name for name, kind in parameters.items() if kind)
        return f"$INLINED {self._type(TYPES[result], '$')}${primitive}({declared or 'void'})"

    def rule(self, function: ir.Function) -> str:
        parameters = [self._declaration(parameter) for parameter in function.parameters]
        ending = [f"return {self._expression(result)};" for result in function.results]
        if len(function.results) > 1:
            names = ir.Names()
            outs = {f"*{names.unique(getattr(each, 'name', 'result'))}_out": each for each in function.results}
            parameters += [self._type(result.type) + out for out, result in outs.items()]
            ending = [f"{out} = {self._expression(result)};" for out, result in outs.items()]
        kind = f"{self._prefix.upper()}_{'INLINED' if function.inlined else 'APART' if function.apart else 'FUNCTION'}"
        head = f"{kind} {self._type(function.type)}{self._prefix}_{function.name}"
        body = _wrapped(_indented([*self._block(function.body), *ending]))
        if function.origin:
            body = c_rule_body(self._isa, self._prefix, function.origin, body)
        lines = [*_wrapped([f"{head}({', '.join(parameters)})"]), "{", *body, "}"]
        return "\n".join(([comment(function.comment)] if function.comment else []) + lines)

    def entry(self, function: ir.Function) -> str:
        """Print an entry point, which takes the workspace after its own parameters."""
        prefix, read = self._prefix, set(function.expressions())
        parameters = [*map(self._declaration, function.parameters), f"{prefix}_workspace *work"]
        offsets = [f"{buffer.name} = {offset}" for buffer, offset in function.offsets.items()]
        places = [
            "enum { /* where each vector starts in the workspace */",
            *_indented([f"{offset}," for offset in offsets[:-1]] + offsets[-1:]),
            "};",
            f"float *const w = {prefix}_scratch(work);",
        ]
        lines = [
            *(places if offsets else ["(void)work;"]),
            *(f"(void){parameter.name};" for parameter in function.parameters if parameter not in read),
            *self._block(function.body),
            f"return {self._expression(function.results[0])};",
        ]
        head = f"{prefix.upper()}_FUNCTION int {prefix}_run_{function.name}({', '.join(parameters)})"
        return "\n".join(_wrapped([head, "{", *_indented(lines), "}"]))

    def _type(self, kind: Type, prefix: str | None = None) -> str:
        if kind in ir.VECTORS and not (self._scalar and kind in _TYPES):
            self._used.add(kind.name.lower())
            return f"{prefix or f'{self._prefix}_'}{kind.name.lower()} "
        return _TYPES[kind]

    def _declaration(self, variable: ir.Variable) -> str:
        return self._type(variable.type) + variable.name

    def _block(self, statements: list[ir.Statement]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: ir.Statement) -> list[str]:
        spell = self._expression
        match statement:
            case ir.Declare(variable, ir.Apply(_, operator) as value) if self._scalar and operator in COMPARISONS:
                return [f"{self._declaration(variable)} = ({spell(value)}) ? 1 : 0;"]
            case ir.Declare(variable, value):
                return [f"{self._declaration(variable)}{f' = {spell(value)}' if value else ''};"]
            case ir.Assign(variable, ir.Apply(kind, "+" | "*" | "|" as operator, (left, right))) if (
                left is variable and kind not in ir.POINTERS and not self._called_for(operator, left)
            ):
                return [f"{variable.name} {operator}= {spell(right)};"]
            case ir.Assign(variable, value):
                return [f"{variable.name} = {spell(value)};"]
            case ir.Do(effect):
                return [f"{spell(effect)};"]
            case ir.For(ir.Variable(name=i), start, stop, step, body):
                advance = f"++{i}" if step == 1 else f"{i} += {step}"
                head = f"for (int {i} = {spell(start)}; {i} < {spell(stop, _Form.PREFIXED)}; {advance}) {{"
                return [head, *_indented(self._block(body)), "}"]
            case ir.If(condition, body, otherwise):
                rest = ["} else {", *_indented(self._block(otherwise))] if otherwise else []
                return [f"if ({self._test(condition)}) {{", *_indented(self._block(body)), *rest, "}"]

    def _expression(self, expression: ir.Expression, needs: _Form = _Form.LOOSE) -> str:
        text, form = self._spelling(expression)
        return f"({text})" if form < needs else text

    def _test(self, condition: ir.Expression) -> str:
        """C keeps a truth value in an int, which MISRA wants compared."""
        if isinstance(condition, ir.Variable | ir.Call):
            return f"{self._expression(condition)} != 0"
        if isinstance(condition, ir.Apply) and condition.operation == "any_lane" and self._scalar:
            return self._test(condition.arguments[0])
        return self._expression(condition)

    def _spelling(self, expression: ir.Expression) -> tuple[str, _Form]:
        match expression:
            case ir.Literal(Type.FLOAT, value) if not math.isfinite(value):
                name = "NAN" if math.isnan(value) else "INFINITY"  # The macros of math.h do not survive -ffast-math.
                return f"{'-' * (value < 0)}{self._prefix.upper()}_{name}", _Form.PREFIXED
            case ir.Literal(Type.FLOAT, value):
                return float_literal(value), _Form.PREFIXED
            case ir.Literal(Type.BITS, value):
                text = f"{int(value)}u" if value < 256 else f"0x{int(value):08X}u"
                return text if self._scalar else self._primitive("splat_bits", [text]), _Form.WHOLE
            case ir.Literal(_, Status() as bits):
                names = [f"{self._prefix.upper()}_{bit.name}" for bit in Status if bit in bits]
                return " | ".join(names), _Form.WHOLE if len(names) == 1 else _Form.LOOSE
            case ir.Literal(_, value):
                return str(int(value)), _Form.PREFIXED
            case ir.Variable(_, name):
                return name, _Form.WHOLE
            case ir.Constant(_, name):
                return f"{self._prefix}_{name}", _Form.WHOLE
            case ir.Buffer(kind, name) if kind is not Type.OUT:
                return f"({_TYPES[kind]})(void *)&w[{name}]", _Form.PREFIXED
            case ir.Buffer() | ir.Apply(_, "+") if expression.type in ir.POINTERS:
                return f"&{self._element(expression)}", _Form.PREFIXED
            case ir.Call(_, function, arguments, results):
                self._used.add(function.name)  # A table may have its own version of a rule.
                passed = [*map(self._expression, arguments), *(f"&{result.name}" for result in results)]
                return f"{self._prefix}_{function.name}({', '.join(passed)})", _Form.WHOLE
            case ir.Apply(_, operation, arguments):
                return self._operation(operation, arguments)
        raise NotImplementedError(expression)

    def _element(self, pointer: ir.Expression, *offsets: ir.Expression) -> str:
        """Print an array and one index, so that no arithmetic is done on pointers."""
        match pointer:
            case ir.Apply(_, "+", (base, offset)):
                return self._element(base, offset, *offsets)
            case ir.Buffer(Type.OUT, name):
                return self._element(ir.Variable(Type.OUT, "w"), ir.Variable(Type.INT, name), *offsets)
        index = reduce(lambda left, right: ir.Apply(Type.INT, "+", (left, right)), offsets)
        return f"{self._expression(pointer, _Form.WHOLE)}[{self._expression(index)}]"

    def _operation(self, operation: str, arguments: tuple[ir.Expression, ...]) -> tuple[str, _Form]:
        spell, operand = self._expression, partial(self._expression, needs=_Form.PREFIXED)
        if self._scalar:
            if operation in ("splat", "total", "first_lane", "any_lane"):
                return self._spelling(arguments[0])
            if operation == "splat_bits":
                return f"(uint32_t){spell(arguments[0], _Form.WHOLE)}", _Form.PREFIXED
            operation = {"load": "read", "store": "write", "select": "?"}.get(operation, operation)
        match operation, arguments:
            case "read", (pointer, index):
                return self._element(pointer, index), _Form.WHOLE
            case "write", (pointer, index, value):
                return f"{self._element(pointer, index)} = {spell(value)}", _Form.LOOSE
            case "given", (pointer,):
                return f"{operand(pointer)} != NULL", _Form.LOOSE
            case "fma", (a, ir.Apply(_, "splat", (ir.Variable() as b,)), c) if self._isa.scalar_operands:
                return self._primitive("fma_scalar", [spell(a), spell(b), spell(c)]), _Form.WHOLE
            case "<", (a, b) if self._called_for(">", a):
                return self._operation(">", (b, a))
            case _, (a, b) if called := self._called_for(operation, a):
                return self._primitive(called, [spell(a), spell(b)]), _Form.WHOLE
            case "?", (condition, a, b):
                return f"({self._test(condition)}) ? {operand(a)} : {operand(b)}", _Form.LOOSE
            case _, (only,) if operation in _PREFIXES:
                return _PREFIXES[operation] + spell(only, _Form.WHOLE), _Form.PREFIXED
            case _, (left, right) if operation in _BINARY:
                chained = isinstance(left, ir.Apply) and any({operation, left.operation} <= chain for chain in _CHAINS)
                return f"{(spell if chained else operand)(left)} {operation} {operand(right)}", _Form.LOOSE
        return self._primitive(operation, [spell(argument) for argument in arguments]), _Form.WHOLE

    def _called_for(self, operator: str, operand: ir.Expression) -> str | None:
        return self._operators.get(f"{operand.type.name.lower()} {operator}")

    def _primitive(self, name: str, arguments: list[str]) -> str:
        self._used.add(name)
        return f"{self._prefix}_{name}({', '.join(arguments)})"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _wrapped(lines: list[str]) -> list[str]:
    """Break long lines after their commas."""
    result = []
    for line in lines:
        indent = " " * (len(line) - len(line.lstrip()) + 8)
        current, *parts = line.split(", ")
        for part in parts:
            if len(current) + len(part) + 3 > LINE_LENGTH:
                result.append(f"{current},")
                current = indent + part
            else:
                current += f", {part}"
        result.append(current)
    return result
