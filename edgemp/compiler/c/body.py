"""The part of a header that depends on the instruction set: its plan, printed."""

from edgemp.bundle import Bundle
from edgemp.compiler.c.printer import CPrinter
from edgemp.compiler.c.weights import CArray
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.plan.entries import Planner
from edgemp.compiler.plan.fitted.monitor import monitor
from edgemp.compiler.plan.passes import memory
from edgemp.compiler.signatures import c_signatures
from edgemp.methods import Method
from edgemp.rules.layers import dense


class Body:
    def __init__(
        self,
        bundle: Bundle,
        method: Method,
        isa: InstructionSet,
        prefix: str,
        *,
        fixed_layout: bool = False,
        predict_only: bool = False,
    ) -> None:
        planner = Planner(bundle, method, isa, fixed_layout=fixed_layout)
        main, *others = (signature.plan(planner) for signature in c_signatures(bundle, predict_only=predict_only))
        block = None if predict_only or bundle.network.has_state else planner.predict_block()
        watch = monitor(planner.builder, bundle, method.name)
        self._entries = [main, *others, *filter(None, [block, watch])]
        self.isa = isa
        self.block_rows = isa.batch_rows if block else 0
        self.predict_tables = _tables([main, *filter(None, [watch])])
        self.tables = _tables(self._entries)
        sizes = {each.name: each.size for each in main.parameters if isinstance(each, ir.Parameter)}
        self.state_floats = sizes.get("state", 0)
        printer = CPrinter(prefix, isa)
        self.functions = self.printed(printer)
        self.primitives = printer.primitives(external_weights=fixed_layout)

        # A workspace has room to align the buffers, and at its end for the self-test's arrays or a block's results.
        slack, test_arrays = isa.lanes - 1, sum(sizes.values())
        self.predict_floats = memory.workspace_size([main]) + slack + test_arrays
        """This is the size of the workspace under PREDICT_ONLY."""
        needs = [self.predict_floats, *(memory.workspace_size([entry]) + slack for entry in others)]
        if block:
            needs.append(memory.workspace_size([block]) + slack + 2 * self.block_rows * bundle.outputs)
        self.floats = max(needs)

    def printed(self, printer: CPrinter) -> list[str]:
        """Return each function's text, callees first."""
        called = [function for function in ir.with_callees(self._entries) if function not in self._entries]
        rules = [printer.rule(function) for function in called if function.name != dense.load_burst.__name__]
        return [*rules, *map(printer.entry, self._entries)]


def _tables(entries: list[ir.Function]) -> list[CArray]:
    return [CArray.of(constant.name, constant.values) for constant in ir.constants(entries)]
