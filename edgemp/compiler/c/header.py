"""Write a bundle and a method as C: one self-contained header, or a header and a source file."""

import hashlib
import re
import textwrap
from dataclasses import replace
from functools import cached_property

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.c.body import Body
from edgemp.compiler.c.calls import CFunction
from edgemp.compiler.c.printer import LINE_LENGTH, CPrinter, float_literal
from edgemp.compiler.c.selftest import selftest_rows, selftest_tables
from edgemp.compiler.c.weights import Block, CArray
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS, InstructionSet
from edgemp.compiler.signatures import c_signatures
from edgemp.graph.layers import Activation, Node, traits_of
from edgemp.methods import Method
from edgemp.reference import monitor
from edgemp.status import Status
from edgemp.support import templates
from edgemp.version import VERSION

GENERIC = "generic"
"""A header for no particular processor has a body for each vector width, and the compiler picks one."""

_LONGEST_PREFIX = 64
# A header with one of these names would hide a system header from the whole project.
_SYSTEM_HEADERS = (
    "alloca arduino assert atomic complex ctype endian errno features fenv float inttypes limits locale malloc math"
    " memory sched signal stdarg stdbool stddef stdint stdio stdlib string strings time unistd wchar"
)


class Header:
    """With `external_weights` the C holds no weights, and is the same for every bundle of one architecture.

    With `predict_only` it holds only the control loop's call, the monitor and the self-test. `target` is any text that
    identifies the target, and only goes into the hash of the build.
    """

    def __init__(
        self,
        bundle: Bundle,
        method: Method,
        instruction_set: str,
        name: str | None = None,
        *,
        external_weights: bool = False,
        predict_only: bool = False,
        target: str = "",
    ) -> None:
        self.bundle, self.method, self.predict_only, self._target = bundle, method, predict_only, target
        self.prefix = c_name(name or bundle.name)
        self.signatures = c_signatures(bundle, predict_only=predict_only)
        self._bodies = [
            Body(bundle, method, isa, self.prefix, fixed_layout=external_weights, predict_only=predict_only)
            for isa in _instruction_sets(instruction_set, external_weights)
        ]
        self._test_tables = selftest_tables(bundle, method)
        fit = bundle.calibration and bundle.calibration.fits.get(method.name)
        self._conformal_factors = fit.conformal_factor if fit else None
        self._block = self._external_block() if external_weights else None

        # These sizes are those on a 32-bit microcontroller, which runs the last body.
        portable, pointer_bytes = self._bodies[-1], 4 if external_weights else 0
        self.workspace_bytes = 4 * portable.floats + pointer_bytes
        self.predict_workspace_bytes = 4 * portable.predict_floats + pointer_bytes
        self.state_bytes = 4 * portable.state_floats
        self.weight_bytes = sum(len(table.content) for table in portable.predict_tables)
        """This is the size of the constants that `predict` reads."""

    @cached_property
    def text(self) -> str:
        return self._render("header.h", library=False)

    def library(self) -> tuple[str, str]:
        """Return a header of declarations, and its source file."""
        return self._render("header.h", library=True), self._render("library.c", library=True)

    def weights(self) -> bytes | None:
        """Return the block for `bind`, if the weights are external."""
        return self._block.packed(int(self._layout, 16)) if self._block else None

    def _external_block(self) -> Block:
        (body,) = self._bodies
        bundle_hash = CArray.of("bundle_hash", np.frombuffer(f"{self.bundle.sha256}\0".encode(), np.uint8))
        factors = [] if self._conformal_factors is None else [CArray.of("conformal_table", self._conformal_factors)]
        return Block([bundle_hash, *factors, *body.tables, *self._test_tables], alignment=4 * body.isa.lanes)

    @cached_property
    def _layout(self) -> str:
        """Hash all that a block of weights must agree with.

        That is the code, which has rates and bounds in it, the tables' sizes, and the names of the inputs and outputs
        in their order, since the firmware around the header fills and reads its arrays by position.
        """
        body = self._bodies[-1]
        sizes = [(table.name, table.type, len(table.content)) for table in body.tables + self._test_tables]
        workspaces = [(each.isa.name, each.floats) for each in self._bodies]
        code = body.printed(CPrinter("model", body.isa))
        return _hash(code, sizes, workspaces, self.bundle.input_names, self.bundle.output_names)

    @cached_property
    def build(self) -> str:
        """Return the string POLICY_BUILD. External weights can be replaced, so their bundle has no part in it."""
        weights = "external" if self._block else self.bundle.sha256
        options = _hash(weights, self._layout, self.method, self.predict_only, self._target)
        return f"edgemp-{VERSION} {weights[:12]} {self.method.name} {options.lower()}"

    def _render(self, template: str, *, library: bool) -> str:
        bundle, factors = self.bundle, self._conformal_factors
        lanes_by_table: dict[CArray, list[int]] = {}
        for body in self._bodies:
            for table in body.tables + self._test_tables:
                lanes_by_table.setdefault(table, []).append(body.isa.lanes)
        identity = _hash(self.build, self.prefix, library)
        return templates.render(
            f"header/{template}.j2",
            p=self.prefix,
            P=self.prefix.upper(),
            guard=f"{self.prefix.upper()}_EDGEMP_{identity}",
            layout=self._layout,
            build=self.build,
            version=VERSION,
            library=library,
            has_state=bundle.network.has_state,
            predict_only=self.predict_only,
            calls=[CFunction(signature, self.prefix) for signature in self.signatures],
            external=self._block,
            bundle=bundle,
            method=self.method,
            bodies=self._bodies,
            tables=lanes_by_table,
            layers=_layers(bundle),
            names={"Inputs": _listed(bundle.input_names), "Outputs": _listed(bundle.output_names)},
            statuses=list(Status),
            conformal_factors=None if factors is None else ", ".join(map(float_literal, factors.tolist())),
            test_rows=selftest_rows(bundle),
            monitored=bundle.monitor_limit(self.method.name) is not None,
            trial=monitor,
        )


def c_name(name: str) -> str:
    """Make a model's name fit to be its header's name, and the prefix of every name in it."""
    word = re.sub("[^A-Za-z0-9]+", "_", name)[:_LONGEST_PREFIX].strip("_")
    usable = word[:1].isalpha() and word.lower() not in _SYSTEM_HEADERS.split()
    return word if usable else f"model_{word}".rstrip("_")


def _instruction_sets(name: str, external_weights: bool) -> list[InstructionSet]:
    """List a header's instruction sets. codegen/header/compilers.h.j2 chooses one, and falls back on the last."""
    if name != GENERIC:
        return [INSTRUCTION_SETS[name]]
    vectors = [] if external_weights else ["avx512", "avx2", "vector128"]  # One block must fit every build.
    return [*(replace(INSTRUCTION_SETS[each], packs_weights=False) for each in vectors), INSTRUCTION_SETS["scalar"]]


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16].upper()


def _layers(bundle: Bundle) -> list[str]:
    numbers = {node: number for number, node in enumerate(bundle.network.nodes)}

    def describe(node: Node) -> str:
        # A slope may be trained, and the code for external weights must not depend on it.
        kind = node.kind if isinstance(node, Activation) else traits_of(node).description
        sources = [numbers[source] for source in node.sources]
        origin = f" of {', '.join(map(str, sources))}" if sources and sources != [numbers[node] - 1] else ""
        return f"{numbers[node]:3}  {kind + origin:24} {node.width:5}"

    return [describe(node) for node in bundle.network.nodes]


def _listed(names: tuple[str, ...] | None) -> list[str]:
    """Wrap the user's names into lines, with only characters that cannot end a comment."""
    plain = (re.sub(r"[^A-Za-z0-9_.:()\[\] -]", "_", name) for name in names or ())
    return textwrap.wrap(", ".join(plain), LINE_LENGTH - 6)
