"""Spell IR functions in C99. The primitives that they call are defined in codegen/primitives/."""

import math
import textwrap

import numpy as np

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.language.operators import COMPARISONS
from edgemp.status import Status

LINE_LENGTH = 120

# Each operator's precedence, and the least that its left and right operands need to go without brackets. Prefixes
# have 4, and names and calls 5. Operands of bitwise and logical operators get the brackets that warnings ask for.
_PRECEDENCE = {
    **dict.fromkeys(("*", "/", "%"), (3, 3, 4)),
    **dict.fromkeys(("+", "-"), (2, 2, 3)),
    **dict.fromkeys(COMPARISONS, (1, 2, 2)),
    **dict.fromkeys(("&", "|", "^", "<<", ">>", "&&", "||"), (1, 3, 3)),
}
_TYPES = {Type.IN: "const float *", Type.OUT: "float *", Type.HALVES: "const uint16_t *", Type.BYTES: "const int8_t *"}
_TYPES |= {Type.FLOAT: "float ", Type.INT: "int ", Type.BOOL: "int ", Type.VOID: "void "}
_TYPES |= {Type.LANES: "float ", Type.BITS: "uint32_t ", Type.MASK: "int "}  # on a scalar core
_PREFIXES = {"negate": "-", "not": "!", "int": "(int)", "float": "(float)"}


def float_literal(value: float) -> str:
    """The shortest spelling that gives the same float32."""
    return f"{np.float32(value)!s}f"


def comment(text: str) -> str:
    return "/* " + "\n * ".join(textwrap.wrap(" ".join(text.split()), LINE_LENGTH - 6)) + " */"


class CPrinter:
    def __init__(self, prefix: str, instruction_set: InstructionSet) -> None:
        self._prefix, self._scalar = prefix, instruction_set.lanes == 1
        self._scalar_operands = instruction_set.scalar_operands
        self.primitives: set[str] = set()
        """Those that the printed code calls."""

    def rule(self, function: ir.Function) -> str:
        parameters = [self._declaration(parameter) for parameter in function.parameters]
        ending = [f"return {self._expression(result)};" for result in function.results]
        if len(function.results) > 1:
            names = ir.Names()
            outs = {f"*{names.unique(getattr(each, 'name', 'result'))}_out": each for each in function.results}
            parameters += [self._type(result.type) + out for out, result in outs.items()]
            ending = [f"{out} = {self._expression(result)};" for out, result in outs.items()]
        kind = f"{self._prefix.upper()}_{'INLINED' if function.inlined else 'FUNCTION'}"
        head = f"{kind} {self._type(function.type)}{self._prefix}_{function.name}"
        lines = [f"{head}({', '.join(parameters)})", "{", *_indented([*self._block(function.body), *ending]), "}"]
        return "\n".join(([comment(function.comment)] if function.comment else []) + _wrapped(lines))

    def entry(self, function: ir.Function) -> str:
        """An entry point, which takes the workspace after its own parameters."""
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

    def _type(self, kind: Type) -> str:
        if kind in ir.VECTORS and not (self._scalar and kind in _TYPES):
            return f"{self._prefix}_{kind.name.lower()} "
        return _TYPES[kind]

    def _declaration(self, variable: ir.Variable) -> str:
        return self._type(variable.type) + variable.name

    def _block(self, statements: list[ir.Statement]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: ir.Statement) -> list[str]:
        spell = self._expression
        match statement:
            case ir.Declare(variable, value):
                return [f"{self._declaration(variable)}{f' = {spell(value)}' if value else ''};"]
            case ir.Assign(variable, ir.Apply(_, "+" | "*" | "|" as operator, (left, right))) if left is variable:
                return [f"{variable.name} {operator}= {spell(right)};"]
            case ir.Assign(variable, value):
                return [f"{variable.name} = {spell(value)};"]
            case ir.Do(effect):
                return [f"{spell(effect)};"]
            case ir.For(ir.Variable(name=i), start, stop, step, body):
                advance = f"++{i}" if step == 1 else f"{i} += {step}"
                head = f"for (int {i} = {spell(start)}; {i} < {spell(stop)}; {advance}) {{"
                return [head, *_indented(self._block(body)), "}"]
            case ir.If(condition, body, otherwise):
                rest = ["} else {", *_indented(self._block(otherwise))] if otherwise else []
                return [f"if ({spell(condition)}) {{", *_indented(self._block(body)), *rest, "}"]

    def _expression(self, expression: ir.Expression, context: int = 0) -> str:
        """`context` is the precedence below which the expression needs brackets."""
        text, precedence = self._spelling(expression)
        return f"({text})" if precedence < context else text

    def _spelling(self, expression: ir.Expression) -> tuple[str, int]:
        match expression:
            case ir.Literal(Type.FLOAT, value) if not math.isfinite(value):
                name = "NAN" if math.isnan(value) else "INFINITY"  # those of math.h do not survive -ffast-math
                return f"{'-' * (value < 0)}{self._prefix.upper()}_{name}", 4
            case ir.Literal(Type.FLOAT, value):
                return float_literal(value), 4
            case ir.Literal(Type.BITS, value):
                text = f"{int(value)}u" if value < 256 else f"0x{int(value):08X}u"
                return text if self._scalar else self._primitive("splat_bits", [text]), 5
            case ir.Literal(_, Status() as bits):
                names = [f"{self._prefix.upper()}_{bit.name}" for bit in Status if bit in bits]
                return " | ".join(names), 5 if len(names) == 1 else 1
            case ir.Literal(_, value):
                return str(int(value)), 4
            case ir.Variable(_, name):
                return name, 5
            case ir.Buffer(_, name):
                return f"w + {name}", 2
            case ir.Constant(_, name):
                return f"{self._prefix}_{name}", 5
            case ir.Call(_, function, arguments, results):
                passed = [*map(self._expression, arguments), *(f"&{result.name}" for result in results)]
                return f"{self._prefix}_{function.name}({', '.join(passed)})", 5
            case ir.Apply(_, operation, arguments):
                return self._operation(operation, arguments)
        raise NotImplementedError(expression)

    def _operation(self, operation: str, arguments: tuple[ir.Expression, ...]) -> tuple[str, int]:
        spell = self._expression
        if self._scalar:
            if operation in ("splat", "total", "first_lane", "any_lane"):
                return self._spelling(arguments[0])
            if operation == "splat_bits":
                return f"(uint32_t){spell(arguments[0], 5)}", 4
            operation = {"load": "read", "store": "write", "select": "?"}.get(operation, operation)
        match operation, arguments:
            case "read", (pointer, index):
                return f"{spell(pointer, 5)}[{spell(index)}]", 5
            case "write", (pointer, index, value):
                return f"{spell(pointer, 5)}[{spell(index)}] = {spell(value)}", 0
            case "given", (pointer,):
                return self._spelling(pointer)
            case "fma", (a, ir.Apply(_, "splat", (ir.Variable() as b,)), c) if self._scalar_operands:
                return self._primitive("fma_scalar", [spell(a), spell(b), spell(c)]), 5
            case "<" | ">", (a, b) if a.type is Type.LANES and not self._scalar:
                larger, smaller = (a, b) if operation == ">" else (b, a)
                return self._primitive("greater", [spell(larger), spell(smaller)]), 5
            case "?", (condition, a, b):
                return f"{spell(condition, 1)} ? {spell(a, 2)} : {spell(b, 2)}", 0
            case _, (operand,) if operation in _PREFIXES:
                return _PREFIXES[operation] + spell(operand, 5), 4
            case _, (left, right) if operation in _PRECEDENCE:
                level, left_needs, right_needs = _PRECEDENCE[operation]
                return f"{spell(left, left_needs)} {operation} {spell(right, right_needs)}", level
        return self._primitive(operation, [spell(argument) for argument in arguments]), 5

    def _primitive(self, name: str, arguments: list[str]) -> str:
        self.primitives.add(name)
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
