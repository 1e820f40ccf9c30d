"""Collect the calls, buffers and constants of a program."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from numpy.typing import ArrayLike

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.ir import Expression, Type
from edgemp.compiler.language.translate import Rule, Translator
from edgemp.compiler.plan import memory
from edgemp.graph.layers import Activation, Node
from edgemp.rules import language, vectors

STATUS = ir.Variable(Type.INT, "status")


class Builder:
    """Entry points are built one after another, and share their rules and constants."""

    def __init__(self, instruction_set: InstructionSet) -> None:
        self.instruction_set = instruction_set
        self._translator = Translator(instruction_set.lanes)
        self._statements: list[ir.Statement] = []
        self._constants: dict[str, list[ir.Constant]] = {}
        self._buffer_names = ir.Names()
        self._labels: dict[Node, str] = {}
        self._label_counts: Counter[str] = Counter()

    def stride(self, node: Node) -> int:
        return self.instruction_set.padded(node.width)

    def label(self, node: Node) -> str:
        """A name such as dense2, which owes nothing to the user's text."""
        if node not in self._labels:
            kind = node.kind if isinstance(node, Activation) else type(node).__name__.lower()
            self._label_counts[kind] += 1
            self._labels[node] = f"{kind}{self._label_counts[kind]}"
        return self._labels[node]

    def buffer(self, name: str, size: int, *, cleared: bool = False) -> ir.Buffer:
        buffer = ir.Buffer(Type.OUT, self._buffer_names.unique(name), self.instruction_set.padded(size))
        if cleared:
            self.call(vectors.clear, buffer.size, buffer)
        return buffer

    def rows(self, node: Node, what: str, rows: int = 1, *, cleared: bool = False) -> ir.Buffer:
        """A buffer of padded rows, each as wide as `node`."""
        return self.buffer(f"{self.label(node)}_{what}", rows * self.stride(node), cleared=cleared)

    def constant(self, name: str, values: ArrayLike, *, pad: bool = True) -> ir.Constant:
        """Values with their last axis padded. The same name and values give the same constant."""
        array = np.asarray(values, np.float32)
        if pad:
            array = self.padded(array)
        namesakes = self._constants.setdefault(name, [])
        for other in namesakes:
            if np.array_equal(other.values, array.ravel()):
                return other
        namesakes.append(ir.Constant(Type.IN, f"{name}_{len(namesakes) + 1}" if namesakes else name, array.ravel()))
        return namesakes[-1]

    def padded(self, array: np.ndarray) -> np.ndarray:
        width = array.shape[-1]
        padded = np.zeros((*array.shape[:-1], self.instruction_set.padded(width)), np.float32)
        padded[..., :width] = array
        return padded

    def call(self, rule: Rule, *arguments: object) -> None:
        self._statements.append(ir.Do(self._translator.call(rule, *arguments)))

    def check(self, rule: Rule, *arguments: object) -> None:
        """Call a rule that takes the status first, and returns it."""
        self._statements.append(ir.Assign(STATUS, self._translator.call(rule, STATUS, *arguments)))

    @contextmanager
    def repeat(self, name: str, stop: int, step: int = 1) -> Iterator[Expression]:
        if stop <= step:
            yield ir.Literal(Type.INT, 0)
            return
        counter = ir.Variable(Type.INT, name)
        loop = ir.For(counter, ir.Literal(Type.INT, 0), ir.Literal(Type.INT, stop), step, [])
        with self._inside(loop, loop.body):
            yield counter

    def when(self, rule: Rule, *arguments: object) -> AbstractContextManager[None]:
        return self._branch(self._translator.call(rule, *arguments))

    def when_given(self, pointer: Expression | None) -> AbstractContextManager[None]:
        """The block runs unless the caller passed NULL for `pointer`. Without a pointer it always runs."""
        return self._branch(ir.Apply(Type.BOOL, "given", (pointer,))) if pointer else nullcontext()

    def otherwise(self) -> AbstractContextManager[None]:
        branch = self._statements.pop()
        assert isinstance(branch, ir.If)
        return self._inside(branch, branch.otherwise)

    def entry_point(self, name: str, parameters: list[ir.Variable]) -> ir.Function:
        """Everything since the last entry point, as a function that returns the status."""
        body = [ir.Declare(STATUS, ir.Literal(Type.INT, 0)), *self._statements]
        if self.instruction_set.x86:
            mode = ir.Variable(Type.INT, "float_mode")
            body.insert(0, ir.Declare(mode, self._translator.call(language.flush_denormals)))
            body.append(ir.Do(self._translator.call(language.restore_denormals, mode)))
        self._statements, self._buffer_names = [], ir.Names()
        return ir.Function(name, "", parameters, body, [STATUS], memory.allocate(body))

    def _branch(self, condition: Expression) -> AbstractContextManager[None]:
        branch = ir.If(condition, [], [])
        return self._inside(branch, branch.body)

    @contextmanager
    def _inside(self, statement: ir.Statement, body: list[ir.Statement]) -> Iterator[None]:
        outer, self._statements = self._statements, body
        yield
        self._statements = outer
        outer.append(statement)


def row(pointer: Expression, index: object, stride: int) -> Expression:
    return operators.offset(pointer, operators.binary("*", index, stride))
