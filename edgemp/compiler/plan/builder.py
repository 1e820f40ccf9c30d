"""Collect the steps of a plan, and run the passes that make an entry point of them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Concatenate, ParamSpec, cast

from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir, operators
from edgemp.compiler.language.check import check
from edgemp.compiler.language.ir import Type
from edgemp.compiler.language.translate import Rule
from edgemp.compiler.plan.passes.fuse import extent, fuse
from edgemp.compiler.plan.passes.lower import STATUS, Lowering
from edgemp.compiler.plan.passes.memory import allocate
from edgemp.compiler.plan.passes.products import tile
from edgemp.compiler.plan.passes.prune import prune
from edgemp.compiler.plan.steps import Branch, Call, Map, Matrix, Place, Product, Repeat, Step, Sum
from edgemp.compiler.plan.storage import Storage
from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Activation, Node
from edgemp.rules import language
from edgemp.rules.basic import units, vectors

P = ParamSpec("P")

_FEW_WEIGHTS = 512  # So few take little room as floats, and then need no widening.


class PlanBuilder(Storage):
    """Entry points are built one after another, and share their rules and constants."""

    def __init__(self, instruction_set: InstructionSet, *, fixed_layout: bool = False) -> None:
        super().__init__(instruction_set)
        self.fixed_layout = fixed_layout
        """The weights will be swapped for another training's, so plan even the parts that this one's fits left out."""
        self.allows_fixed_point = instruction_set.soft_float
        self.plans: dict[str, list[Step]] = {}
        """This holds each finished entry point's steps, after the passes."""
        self._steps: list[Step] = []
        self._lowering = Lowering(instruction_set.lanes)
        self._labels: dict[Hashable, str] = {}
        self._label_counts: Counter[str] = Counter()

    def label(self, node: Node) -> str:
        """Return a name such as dense2, which owes nothing to the user's text.

        Layers with equal weights share a name, and so their constants, unless the layout must follow from shapes alone.
        """
        key = node.weights_key if isinstance(node, Weighted) and not self.fixed_layout else node
        if key not in self._labels:
            kind = node.kind if isinstance(node, Activation) else type(node).__name__.lower().removeprefix("quantized")
            self._label_counts[kind] += 1
            self._labels[key] = f"{kind}{self._label_counts[kind]}"
        return self._labels[key]

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Name new buffers after `node`."""
        outer, self.owner = self.owner, self.label(node)
        yield
        self.owner = outer

    def parameter(self, node: Node, name: str) -> Place:
        return self.constant(f"{self.label(node)}_{name}", node.arrays[name])

    def zeros(self, role: str, width: int, rows: int = 1) -> Place:
        buffer = self.buffer(role, width, rows)
        self.call(vectors.clear, buffer.size, buffer)
        return buffer

    def add(self, product: Product) -> None:
        """Add a product whose results go into places that the caller has chosen."""
        self._steps.append(product)

    def call(self, rule: Callable[P, None], *arguments: P.args, **keywords: P.kwargs) -> None:
        self._steps.append(Call.of(rule, *arguments, **keywords))

    def check(self, rule: Callable[Concatenate[int, P], int], *arguments: P.args, **keywords: P.kwargs) -> None:
        """Call a rule that takes the status first, and returns it."""
        self._steps.append(replace(Call.of(rule, cast(int, STATUS), *arguments, **keywords), sets_status=True))

    def map(self, role: str, rule: Rule, *operands: object) -> Place:
        """Apply a rule on `Lanes` to each unit. Operands are places, numbers, None and the rule's `Const` arguments."""
        return self.map_several([role], rule, *operands)[0]

    def map_several(self, roles: list[str], rule: Rule, *operands: object) -> list[Place]:
        step = Map(rule, operands, [])
        shape = extent(step)
        results = [replace(self.buffer(role, shape.width, shape.rows), is_column=shape.is_column) for role in roles]
        self._steps.append(replace(step, writes=results))
        return results

    def sum(self, role: str, rule: Rule, *operands: object) -> Place:
        """Return a column of each row's total of sums = rule(sums, *operands). The rule must add 0 for the padding."""
        column = replace(self.buffer(role, extent(Map(rule, operands, [])).rows), is_column=True)
        self._steps.append(Sum(rule, operands, column, adds=False))
        return column

    def add_sum(self, totals: Place, rule: Rule, *operands: object) -> None:
        """Do what `sum` does, but add the totals to a vector that has a value for each row."""
        self._steps.append(Sum(rule, operands, replace(totals, is_column=True), adds=True))

    def product(self, role: str, matrix: Matrix, x: Place, *, backward: bool = False) -> Place:
        return self.products((role, role), matrix, x, None, backward=backward)[0]

    def products(
        self,
        roles: tuple[str, str],
        matrix: Matrix,
        x: Place,
        x2: Place | None,
        *,
        backward: bool = False,
        odds: float | None = None,
    ) -> tuple[Place, Place | None]:
        """Multiply `x` by the weights, and `x2` by their squares."""
        scales = None if matrix.scales is None else self.constant(f"{matrix.name}_scales", matrix.scales)
        if scales and backward:
            x = self.map("scaled", units.times, x, scales)
            x2 = x2 and self.map("scaled", units.times_square, x2, scales)
        width = matrix.weight.shape[backward]
        y, y2 = self.buffer(roles[0], width, x.rows), x2 and self.buffer(roles[1], width, x.rows)
        # Several rows do better to share the squared weights than to share their products, and so do integers.
        odds = odds if x.rows == 1 and not matrix.is_integer else None
        self._steps.append(Product(replace(matrix, bias=None) if scales else matrix, backward, x, y, x2, y2, odds))
        if scales and not backward:
            bias = 0.0 if matrix.bias is None else self.constant(f"{matrix.name}_bias", matrix.bias)
            y = self.map(roles[0], units.times_plus, y, scales, bias)
            y2 = y2 and self.map(roles[1], units.times_square, y2, scales)
        return y, y2

    def weight_rows(self, matrix: Matrix) -> Place:
        """Return one padded row of floats for each of the matrix's outputs."""
        is_few = matrix.weight.size <= _FEW_WEIGHTS and not self.instruction_set.soft_float
        if matrix.scales is not None and is_few:
            return self.constant(f"{matrix.name}_rows", matrix.scales[:, None] * matrix.weight)
        rows = self.constant(f"{matrix.name}_weights", matrix.weight, layout="rows")
        if matrix.scales is None:
            return rows
        scales = replace(self.constant(f"{matrix.name}_scales", matrix.scales), is_column=True)
        return self.map("weights", units.times, rows, scales)

    @contextmanager
    def repeat(self, name: str, stop: int, step: int = 1) -> Iterator[int]:
        """Yield the loop's counter, which rules and places take wherever they take a whole number."""
        if stop <= step:
            yield 0
            return
        loop = Repeat(ir.Variable(Type.INT, name), stop, step, [])
        with self._inside(loop, loop.body):
            yield cast(int, loop.counter)

    def when(self, rule: Callable[P, bool], *arguments: P.args, **keywords: P.kwargs) -> AbstractContextManager[None]:
        return self._branch(Call.of(rule, *arguments, **keywords))

    def when_given(self, array: Place | None) -> AbstractContextManager[None]:
        """The block runs unless the caller passed NULL for `array`. Without an array it always runs."""
        return self._branch(array) if array else nullcontext()

    def otherwise(self) -> AbstractContextManager[None]:
        branch = self._steps.pop()
        assert isinstance(branch, Branch)
        return self._inside(branch, branch.otherwise)

    def entry_point(self, name: str, arrays: list[Place], *, rough_slopes: bool = False) -> ir.Function:
        """Turn the steps since the last entry point into a function of the caller's `arrays` that returns a status.

        `rough_slopes` lets an int8 product round the backward sweep's slopes to 8 bits.
        """
        steps = self.plans[name] = fuse(tile(prune(self._steps), self, rough_slopes, self.allows_fixed_point))
        self._steps, self._buffer_names = [], ir.Names()
        body = [ir.Declare(STATUS, operators.ZERO), *self._lowering.statements(steps)]
        if self.instruction_set.x86:
            mode, translator = ir.Variable(Type.INT, "float_mode"), self._lowering.translator
            body.insert(0, ir.Declare(mode, translator.call(language.flush_denormals)))
            body.append(ir.Do(translator.call(language.restore_denormals, mode)))
        parameters = [cast(ir.Variable, array.memory) for array in arrays]
        entry = ir.Function(name, "", parameters, body, [STATUS], allocate(steps))
        check(entry, self.instruction_set.lanes)
        return entry

    def _branch(self, condition: Call | Place) -> AbstractContextManager[None]:
        branch = Branch(condition, [], [])
        return self._inside(branch, branch.body)

    @contextmanager
    def _inside(self, step: Step, body: list[Step]) -> Iterator[None]:
        outer, self._steps = self._steps, body
        yield
        self._steps = outer
        outer.append(step)


def callers_array(name: str, kind: Type, width: int, rows: int = 1) -> Place:
    """Return a parameter of an entry point. Its rows are not padded."""
    return Place(ir.Parameter(kind, name, rows * width, name), width, width, rows)
