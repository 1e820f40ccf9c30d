"""Spell IR functions in LLVM's assembly language, which Numba links into its functions."""

import re
import struct
from functools import cache
from itertools import count

import numpy as np

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.language.operators import ZERO
from edgemp.compiler.primitives import llvm_primitives

_FLOAT_OPERATORS = {"+": "fadd contract", "-": "fsub contract", "*": "fmul contract", "/": "fdiv"}
_FLOAT_OPERATORS |= {"<": "fcmp olt", "<=": "fcmp ole", ">": "fcmp ogt", ">=": "fcmp oge", "==": "fcmp oeq"}
_FLOAT_OPERATORS |= {"!=": "fcmp une"}  # It is true for a NaN, as in C.
_BIT_OPERATORS = {"+": "add", "*": "mul", "&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "lshr"}
_INT_OPERATORS = _BIT_OPERATORS | {"+": "add nsw", "-": "sub nsw", "*": "mul nsw", "%": "srem", ">>": "ashr"}
_INT_OPERATORS |= {
    "<": "icmp slt",
    "<=": "icmp sle",
    ">": "icmp sgt",
    ">=": "icmp sge",
    "==": "icmp eq",
    "!=": "icmp ne",
}

_ELEMENTS = {"float32": "float", "float16": "i16", "int8": "i8", "int16": "i16", "int32": "i32"}
_SHAPED_LOOP = """
!0 = distinct !{!0, !1, !2}
!1 = !{!"llvm.loop.unroll.disable"}
!2 = !{!"llvm.loop.vectorize.enable", i1 false}
"""

_MOST_INLINED_CALLS = 48  # Beyond this, inlining makes compile time grow faster than the network.

SYMBOL = "ENTRY_POINT"
"""This stands for the entry point's name, which is chosen later from the text's hash."""


def module_text(entry: ir.Function, isa: InstructionSet, positions: dict[ir.Constant, int]) -> str:
    """Write a module whose one public function takes the weights, the workspace and the entry point's parameters."""
    is_long = sum(isinstance(part, ir.Call) for part in entry.expressions()) > _MOST_INLINED_CALLS

    def attributes(function: ir.Function) -> str:
        if all(parameter.type not in ir.POINTERS for parameter in function.parameters):
            return "alwaysinline"  # It works on registers alone.
        return "noinline" if function is entry or is_long else ""

    # Numba's own list of features may lack Arm's dot product.
    extensions = ' "target-features"="+neon,+dotprod"' * ("+dotprod" in isa.features)

    functions = [
        _Function(each, isa, positions).text(each is entry, attributes(each) + extensions)
        for each in ir.with_callees([entry])
    ]
    return "\n".join([*functions, *_declarations(functions), _SHAPED_LOOP])


def _declarations(functions: list[str]) -> list[str]:
    """Declare the intrinsics that the functions call."""
    calls = re.findall(r"call (?:reassoc )?(.+ @llvm\.[\w.]+)\((.*)\)", "\n".join(functions))
    kinds = {callee: re.findall(r"(?:^|, )(<.*?>|\w+)", arguments) for callee, arguments in calls}
    return [f"declare {callee}({', '.join(parameters)})" for callee, parameters in kinds.items()]


class _Function:
    """Variables live on the stack, and LLVM moves them to registers."""

    def __init__(self, function: ir.Function, isa: InstructionSet, positions: dict[ir.Constant, int]) -> None:
        self._function, self._primitives, self._positions = function, _primitives(isa), positions
        self._vectors = vectors = _vector_types(isa.lanes)
        self._types = {Type.LANES: vectors["L"], Type.BITS: vectors["B"], Type.MASK: vectors["M"], Type.VOID: "void"}
        self._types |= {Type.BOOL: "i1", Type.INT: "i32", Type.FLOAT: "float"} | dict.fromkeys(ir.POINTERS, "ptr")
        self._types |= dict.fromkeys((Type.PACKED, Type.TOTALS), vectors["B"])
        self._slots: dict[ir.Variable, str] = {}
        self._lines: list[str] = []
        self._numbers = count()

    def text(self, is_entry: bool, attributes: str) -> str:
        function = self._function
        parameters = ["ptr %weights.base", "ptr %workspace.base"] if is_entry else []
        for variable in function.parameters:
            parameters.append(f"{self._types[variable.type]} %{variable.name}.in")
            self._lines.append(f"store {parameters[-1]}, ptr {self._slot(variable)}")
        self._block(function.body)
        results = [self._typed(result) for result in function.results]
        if len(results) > 1:
            parameters += [f"ptr %result.{i}" for i in range(len(results))]
            self._lines += [f"store {result}, ptr %result.{i}" for i, result in enumerate(results)]
        self._lines.append(f"ret {results[0] if len(results) == 1 else 'void'}")
        slots = [f"{slot} = alloca {self._types[variable.type]}" for variable, slot in self._slots.items()]
        head = f"weak_odr i32 @{SYMBOL}" if is_entry else f"internal {self._types[function.type]} @rule.{function.name}"
        body = "\n  ".join(["%mode = alloca i32", *slots, *self._lines])
        return f"define {head}({', '.join(parameters)}) nounwind {attributes} {{\n  {body}\n}}"

    def _fresh(self, stem: str = "v") -> str:
        return f"{stem}.{next(self._numbers)}"

    def _slot(self, variable: ir.Variable) -> str:
        if variable not in self._slots:
            self._slots[variable] = f"%{self._fresh(variable.name)}"
        return self._slots[variable]

    def _block(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Declare(variable, value) | ir.Assign(variable, value) if value:
                    self._lines.append(f"store {self._typed(value)}, ptr {self._slot(variable)}")
                case ir.Do(effect):
                    self._value(effect)
                case ir.For():
                    self._loop(statement)
                case ir.If():
                    self._branch(statement)

    def _loop(self, loop: ir.For) -> None:
        test, body, end = self._fresh("test"), self._fresh("body"), self._fresh("end")
        self._block([ir.Assign(loop.counter, loop.start)])
        self._lines += [f"br label %{test}", f"{test}:"]
        more = self._typed(ir.Apply(Type.BOOL, "<", (loop.counter, loop.stop)))
        self._lines += [f"br {more}, label %{body}, label %{end}", f"{body}:"]
        advance = ir.Assign(loop.counter, ir.Apply(Type.INT, "+", (loop.counter, ir.Literal(Type.INT, loop.step))))
        self._block([*loop.body, advance])
        # Vector loops are already shaped by the rules, and reshaping them only costs compile time.
        shaped = any(part.type in ir.VECTORS for part in ir.walk(loop))
        self._lines += [f"br label %{test}{', !llvm.loop !0' if shaped else ''}", f"{end}:"]

    def _branch(self, branch: ir.If) -> None:
        then, otherwise, end = self._fresh("then"), self._fresh("else"), self._fresh("end")
        self._lines.append(f"br {self._typed(branch.condition)}, label %{then}, label %{otherwise}")
        for label, statements in ((then, branch.body), (otherwise, branch.otherwise)):
            self._lines.append(f"{label}:")
            self._block(statements)
            self._lines.append(f"br label %{end}")
        self._lines.append(f"{end}:")

    def _typed(self, expression: ir.Expression) -> str:
        return f"{self._types[expression.type]} {self._value(expression)}"

    def _value(self, expression: ir.Expression) -> str:
        kind = self._types[expression.type]
        match expression:
            case ir.Literal(Type.FLOAT, value):
                return "0x" + struct.pack(">d", np.float32(value)).hex().upper()
            case ir.Literal(Type.BITS, value):
                return f"splat (i32 {int(value)})"
            case ir.Literal(_, value):
                return str(int(value))
            case ir.Variable():
                return self._emit(f"{{r}} = load {kind}, ptr {self._slot(expression)}")
            case ir.Buffer():
                return self._emit(
                    self._primitives["offset"], "%workspace.base", str(self._function.offsets[expression]), E="float"
                )
            case ir.Constant():
                return self._emit(
                    self._primitives["offset"], "%weights.base", str(self._positions[expression]), E="float"
                )
            case ir.Call(_, function, arguments, results):
                passed = [*map(self._typed, arguments), *(f"ptr {self._slot(result)}" for result in results)]
                call = f"call {kind} @rule.{function.name}({', '.join(passed)})"
                return self._emit(call if expression.type is Type.VOID else f"{{r}} = {call}")
            case ir.Apply(_, "?", (condition, if_true, if_false)):
                return self._choice(condition, if_true, if_false)
            case ir.Apply(_, "&&", (left, right)):
                return self._choice(left, right, ir.Literal(Type.BOOL, False))
            case ir.Apply(_, "||", (left, right)):
                return self._choice(left, ir.Literal(Type.BOOL, True), right)
            case ir.Apply(Type.INT, "negate", (number,)):
                return self._value(ir.Apply(Type.INT, "-", (ZERO, number)))
            case ir.Apply(_, operation, arguments):
                element = _ELEMENTS[ir.POINTERS.get(arguments[0].type, "float32")] if arguments else ""
                values = map(self._value, arguments)
                return self._emit(self._instructions(operation, expression), *values, T=kind, E=element)
        raise NotImplementedError(expression)

    def _choice(self, condition: ir.Expression, if_true: ir.Expression, if_false: ir.Expression) -> str:
        """As in Python and C, the other side is not evaluated."""
        chosen = ir.Variable(if_true.type, "chosen")
        self._branch(ir.If(condition, [ir.Assign(chosen, if_true)], [ir.Assign(chosen, if_false)]))
        return self._value(chosen)

    def _instructions(self, operation: str, expression: ir.Apply) -> str:
        if operation in self._primitives:
            return self._primitives[operation]
        operand = expression.arguments[0].type
        if operand in ir.POINTERS:
            return self._primitives["offset"]
        floating = operand in (Type.FLOAT, Type.LANES)
        spellings = _FLOAT_OPERATORS if floating else _BIT_OPERATORS if operand is Type.BITS else _INT_OPERATORS
        return f"{{r}} = {spellings[operation]} {self._types[operand]} {{0}}, {{1}}"

    def _emit(self, instructions: str, *arguments: str, **extra: str) -> str:
        result = f"%{self._fresh()}"
        if "{at}" in instructions:
            instructions = "{at} = getelementptr inbounds {E}, ptr {0}, i32 {1}; " + instructions
        names = {"r": result, "t": f"{result}.t", "at": f"{result}.at", **self._vectors, **extra}
        self._lines += re.split("; |\n", instructions.format(*arguments, **names))
        return result


@cache
def _primitives(isa: InstructionSet) -> dict[str, str]:
    return {"dot_int16": _portable_dot(isa, 2), "dot_int8": _portable_dot(isa, 4)} | llvm_primitives(isa)


def _vector_types(lanes: int) -> dict[str, str]:
    kinds = {"L": (1, "float"), "B": (1, "i32"), "M": (1, "i1"), "S": (2, "i16"), "Q": (4, "i8")}
    types = {name: f"<{count * lanes} x {kind}>" for name, (count, kind) in kinds.items()}
    return types | {"n": str(lanes), "n2": str(2 * lanes), "indices": _listed(range(lanes))}


def _portable_dot(isa: InstructionSet, depth: int) -> str:
    """Add `depth` products to each lane, term by term."""
    lanes, kind, part = isa.lanes, "{S}" if depth == 2 else "{Q}", f"<{{n}} x i{32 // depth}>"
    lines = [f"{{t}}w = bitcast {{B}} {{1}} to {kind}", f"{{t}}x = bitcast {{B}} {{2}} to {kind}"]
    lines.append("{t}sum0 = bitcast {B} {0} to {B}")
    for k in range(depth):
        own = range(k, depth * lanes, depth)
        weights = range(k * lanes, (k + 1) * lanes) if isa.integers.planar and depth == 2 else own
        for name, places in (("w", weights), ("x", own)):
            lines.append(f"{{t}}{name}{k} = shufflevector {kind} {{t}}{name}, {kind} poison, {{B}} <{_listed(places)}>")
            lines.append(f"{{t}}{name}{k}.wide = sext {part} {{t}}{name}{k} to {{B}}")
        lines.append(f"{{t}}term{k} = mul {{B}} {{t}}w{k}.wide, {{t}}x{k}.wide")
        lines.append(f"{{t}}sum{k + 1} = add {{B}} {{t}}sum{k}, {{t}}term{k}")
    return "; ".join([*lines, f"{{r}} = bitcast {{B}} {{t}}sum{depth} to {{B}}"])


def _listed(numbers: range) -> str:
    return ", ".join(f"i32 {number}" for number in numbers)
