"""The part of a header that depends on the instruction set: its plan, printed."""

from edgemp.bundle import Bundle
from edgemp.compiler.c.printer import CPrinter
from edgemp.compiler.c.weights import CArray
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.plan import memory
from edgemp.compiler.plan.entries import Planner
from edgemp.compiler.plan.monitor import monitor
from edgemp.methods import Method
from edgemp.rules import dense


class Body:
    def __init__(self, bundle: Bundle, method: Method, isa: InstructionSet, prefix: str, fixed_layout: bool) -> None:
        planner = Planner(bundle, method, isa, fixed_layout=fixed_layout)
        predict, linearize, block = planner.predict(), planner.linearize(), planner.predict_block()
        watch = monitor(planner.builder, bundle, method.name)
        self._entries = [predict, linearize, *filter(None, [block, watch])]
        self.isa, self.block_rows = isa, isa.batch_rows if block else 0
        self.predict_tables, self.tables = _tables([predict, *filter(None, [watch])]), _tables(self._entries)
        self.functions, self.used = self.printed(prefix)

        # Beyond the plan's buffers: room to align them, and for the self-test's row or a block's results.
        slack, test_row = isa.lanes - 1, bundle.inputs + 2 * bundle.outputs
        self.predict_floats = memory.workspace_size([predict]) + slack + test_row
        """The size of a workspace for `predict` alone."""
        block_floats = memory.workspace_size([block]) + 2 * self.block_rows * bundle.outputs if block else 0
        self.floats = max(self.predict_floats, memory.workspace_size([linearize]) + slack, block_floats + slack)

    def printed(self, prefix: str) -> tuple[list[str], set[str]]:
        """Each function, callees first, and the names of the primitives and rules that they call."""
        printer = CPrinter(prefix, self.isa)
        called = [function for function in ir.with_callees(self._entries) if function not in self._entries]
        rules = [printer.rule(function) for function in called if function.name != dense.load_burst.__name__]
        return [*rules, *map(printer.entry, self._entries)], printer.primitives | {each.name for each in called}


def _tables(entries: list[ir.Function]) -> list[CArray]:
    return [CArray.of(constant.name, constant.values) for constant in ir.constants(entries)]
