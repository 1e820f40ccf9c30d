"""Write a bundle and a method as one self-contained C header."""

import re
import textwrap
from dataclasses import dataclass

import numpy as np

from edgemp import reference
from edgemp.bundle import Bundle
from edgemp.compiler.c.printer import LINE_LENGTH, CPrinter, float_literal
from edgemp.compiler.instruction_sets import INSTRUCTION_SETS
from edgemp.compiler.language import ir
from edgemp.compiler.plan import memory
from edgemp.compiler.plan.entries import Planner
from edgemp.graph.layers import Activation, Dropout, Node
from edgemp.methods import Method
from edgemp.rules import dense
from edgemp.status import Status
from edgemp.support import templates

_SELFTEST_ROWS = 4
_LONGEST_PREFIX = 64
# A header with one of these names would hide a system header from the whole project.
_SYSTEM_HEADERS = (
    "alloca arduino assert atomic complex ctype endian errno features fenv float inttypes limits locale malloc math"
    " memory sched signal stdarg stdbool stddef stdint stdio stdlib string strings time unistd wchar"
)


@dataclass(frozen=True)
class Header:
    text: str
    prefix: str
    workspace_bytes: int
    weight_bytes: int
    """The constants that `predict` needs."""


def c_name(name: str) -> str:
    """The prefix of every name in a model's header, and the header's own name."""
    word = re.sub("[^A-Za-z0-9]+", "_", name)[:_LONGEST_PREFIX].strip("_")
    usable = word[:1].isalpha() and word.lower() not in _SYSTEM_HEADERS.split()
    return word if usable else f"model_{word}".rstrip("_")


def render_header(bundle: Bundle, method: Method, instruction_set: str, prefix: str | None = None) -> Header:
    isa, prefix = INSTRUCTION_SETS[instruction_set], c_name(prefix or bundle.name)
    planner, printer = Planner(bundle, method, isa), CPrinter(prefix, isa)
    predict, linearize = entries = [planner.predict(), planner.linearize()]
    called = [function for function in ir.with_callees(entries) if function not in entries]
    rules = [printer.rule(function) for function in called if function.name != dense.load_burst.__name__]
    bodies = {"predict": printer.entry_body(predict), "linearize": printer.entry_body(linearize)}
    floats = memory.workspace_size(entries)
    text = templates.render(
        "header.h.j2",
        p=prefix,
        P=prefix.upper(),
        bundle=bundle,
        method=method,
        isa=isa,
        layers=_layers(bundle),
        names={"Inputs": _listed(bundle.input_names), "Outputs": _listed(bundle.output_names)},
        statuses=list(Status),
        workspace_floats=floats,
        constants=[(each.name, each.values.size, _initialiser(each.values)) for each in ir.constants(entries)],
        conformal_factors=_conformal_factors(bundle, method),
        rules=rules,
        bodies=bodies,
        used=printer.primitives | {function.name for function in called},
        **_selftest(bundle, method),
    )
    workspace_bytes = 4 * isa.padded(floats + 2 * bundle.outputs)
    return Header(text, prefix, workspace_bytes, 4 * sum(each.values.size for each in ir.constants([predict])))


def _initialiser(values: np.ndarray) -> str:
    literals = [f"{float_literal(value)}," for value in values.ravel().tolist()]
    return "\n".join("    " + " ".join(literals[start : start + 7]) for start in range(0, len(literals), 7))


def _layers(bundle: Bundle) -> list[str]:
    numbers = {node: number for number, node in enumerate(bundle.network.nodes)}

    def describe(node: Node) -> str:
        kind = node.kind if isinstance(node, Activation) else type(node).__name__.lower()
        rate = f" {node.rate:g}" if isinstance(node, Dropout) else ""
        sources = [numbers[source] for source in node.sources]
        origin = f" of {', '.join(map(str, sources))}" if sources and sources != [numbers[node] - 1] else ""
        return f"{numbers[node]:3}  {kind + rate + origin:24} {node.width:5}"

    return [describe(node) for node in bundle.network.nodes]


def _listed(names: tuple[str, ...] | None) -> list[str]:
    """Users' names, cut down to characters that cannot end a comment."""
    plain = (re.sub(r"[^A-Za-z0-9_.:()\[\] -]", "_", name) for name in names or ())
    return textwrap.wrap(", ".join(plain), LINE_LENGTH - 6)


def _conformal_factors(bundle: Bundle, method: Method) -> str | None:
    fit = bundle.calibration and bundle.calibration.fits.get(method.name)
    return ", ".join(map(float_literal, fit.conformal_factor.tolist())) if fit else None


def _selftest(bundle: Bundle, method: Method) -> dict[str, object]:
    rows = bundle.test_inputs[:_SELFTEST_ROWS]
    expected = reference.expected(bundle, rows, method)
    std = np.sqrt(expected.variance)
    bounds = [
        expected.mean - expected.mean_tolerance,
        expected.mean + expected.mean_tolerance,
        np.maximum(std - expected.std_tolerance, 0) ** 2,
        (std + expected.std_tolerance) ** 2,
    ]
    largest = np.finfo(np.float32).max
    return {
        "test_rows": len(rows),
        "test_inputs": _initialiser(rows),
        "test_bounds": _initialiser(np.clip(np.nan_to_num(np.stack(bounds, -1)), -largest, largest)),
        "test_statuses": ", ".join(map(str, expected.status & (Status.NOT_FINITE | Status.NO_UNCERTAINTY))),
    }
