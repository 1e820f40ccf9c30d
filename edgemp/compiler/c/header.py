"""Write a bundle and a method as C: one self-contained header, or a header and a source file."""

import hashlib
import re
import textwrap
from dataclasses import replace
from functools import cached_property

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.c.body import Body
from edgemp.compiler.c.printer import LINE_LENGTH, float_literal
from edgemp.compiler.c.selftest import TEST_ROWS, selftest_tables
from edgemp.compiler.c.weights import Block, CArray
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS, InstructionSet
from edgemp.graph.description import description
from edgemp.graph.layers import Activation, Node
from edgemp.methods import Method
from edgemp.reference import monitor
from edgemp.status import Status
from edgemp.support import templates

GENERIC = "generic"
"""For no processor in particular. The header has a body for each vector width, and the compiler picks one."""

_LONGEST_PREFIX = 64
# A header with one of these names would hide a system header from the whole project.
_SYSTEM_HEADERS = (
    "alloca arduino assert atomic complex ctype endian errno features fenv float inttypes limits locale malloc math"
    " memory sched signal stdarg stdbool stddef stdint stdio stdlib string strings time unistd wchar"
)


class Header:
    """With `external_weights` the C holds no weights, and is the same for every bundle of one architecture."""

    def __init__(
        self,
        bundle: Bundle,
        method: Method,
        instruction_set: str,
        name: str | None = None,
        *,
        external_weights: bool = False,
    ) -> None:
        self.bundle, self.method, self.prefix = bundle, method, c_name(name or bundle.name)
        sets = _instruction_sets(instruction_set, external_weights)
        self._bodies = [Body(bundle, method, isa, self.prefix, external_weights) for isa in sets]
        self._test_tables = selftest_tables(bundle, method)
        fit = bundle.calibration and bundle.calibration.fits.get(method.name)
        self._conformal_factors = fit.conformal_factor if fit else None
        self._block = self._external_block() if external_weights else None

        portable, pointer = self._bodies[-1], 4 if external_weights else 0  # as on a microcontroller
        self.workspace_bytes = 4 * portable.floats + pointer
        self.predict_workspace_bytes = 4 * portable.predict_floats + pointer
        self.weight_bytes = sum(len(table.content) for table in portable.predict_tables)
        """The constants that `predict` needs."""

    @cached_property
    def text(self) -> str:
        return self._render("header.h", library=False)

    def library(self) -> tuple[str, str]:
        """A header of declarations, and its source file."""
        return self._render("header.h", library=True), self._render("library.c", library=True)

    def weights(self) -> bytes | None:
        """The block for `bind`, if the weights are external."""
        return self._block.packed(int(self._layout, 16)) if self._block else None

    def _external_block(self) -> Block:
        (body,) = self._bodies
        bundle_hash = CArray.of("bundle_hash", np.frombuffer(f"{self.bundle.sha256}\0".encode(), np.uint8))
        factors = [] if self._conformal_factors is None else [CArray.of("conformal_table", self._conformal_factors)]
        return Block([bundle_hash, *factors, *body.tables, *self._test_tables], alignment=4 * body.isa.lanes)

    @cached_property
    def _layout(self) -> str:
        """A hash of all that weights must agree with: the code, which has rates and bounds in it, and the tables."""
        body = self._bodies[-1]
        sizes = [(table.name, table.type, len(table.content)) for table in body.tables + self._test_tables]
        return _hash(body.printed("model")[0], sizes, [(each.isa.name, each.floats) for each in self._bodies])

    def _render(self, template: str, *, library: bool) -> str:
        bundle, factors = self.bundle, self._conformal_factors
        lanes_by_table: dict[CArray, list[int]] = {}
        for body in self._bodies:
            for table in body.tables + self._test_tables:
                lanes_by_table.setdefault(table, []).append(body.isa.lanes)
        identity = _hash(self._layout, self.method, self.prefix, library, None if self._block else bundle.sha256)
        return templates.render(
            f"header/{template}.j2",
            p=self.prefix,
            P=self.prefix.upper(),
            guard=f"{self.prefix.upper()}_EDGEMP_{identity}",
            layout=self._layout,
            library=library,
            external=self._block,
            bundle=bundle,
            method=self.method,
            bodies=self._bodies,
            tables=lanes_by_table,
            layers=_layers(bundle),
            names={"Inputs": _listed(bundle.input_names), "Outputs": _listed(bundle.output_names)},
            statuses=list(Status),
            conformal_factors=None if factors is None else ", ".join(map(float_literal, factors.tolist())),
            test_rows=TEST_ROWS,
            monitored=bundle.monitor_limit(self.method.name) is not None,
            trial=monitor,
        )


def c_name(name: str) -> str:
    """The prefix of every name in a model's header, and the header's own name."""
    word = re.sub("[^A-Za-z0-9]+", "_", name)[:_LONGEST_PREFIX].strip("_")
    usable = word[:1].isalpha() and word.lower() not in _SYSTEM_HEADERS.split()
    return word if usable else f"model_{word}".rstrip("_")


def _instruction_sets(name: str, external_weights: bool) -> list[InstructionSet]:
    """The last is the fallback. codegen/header/compilers.h.j2 chooses among them."""
    if name != GENERIC:
        return [INSTRUCTION_SETS[name]]
    vectors = [] if external_weights else ["avx512", "avx2", "vector128"]  # one block must fit every build
    return [*(replace(INSTRUCTION_SETS[each], packs_weights=False) for each in vectors), INSTRUCTION_SETS["scalar"]]


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16].upper()


def _layers(bundle: Bundle) -> list[str]:
    numbers = {node: number for number, node in enumerate(bundle.network.nodes)}

    def describe(node: Node) -> str:
        # A slope may be trained, and the code for external weights must not depend on it.
        kind = node.kind if isinstance(node, Activation) else description(node)
        sources = [numbers[source] for source in node.sources]
        origin = f" of {', '.join(map(str, sources))}" if sources and sources != [numbers[node] - 1] else ""
        return f"{numbers[node]:3}  {kind + origin:24} {node.width:5}"

    return [describe(node) for node in bundle.network.nodes]


def _listed(names: tuple[str, ...] | None) -> list[str]:
    """Users' names, cut down to characters that cannot end a comment."""
    plain = (re.sub(r"[^A-Za-z0-9_.:()\[\] -]", "_", name) for name in names or ())
    return textwrap.wrap(", ".join(plain), LINE_LENGTH - 6)
