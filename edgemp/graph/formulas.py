"""Gather unit-wise layers into formulas, and decide how noise goes through each.

The factors of x * tanh(softplus(x)) are not independent, so it has to be one function of x.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph import operations
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, Formula, Node, Operation, Scale, Slice
from edgemp.graph.network import Network
from edgemp.graph.operations import JUMPING, LIMITED, Term
from edgemp.graph.structure import downstream
from edgemp.support.arrays import Float64

PAIRS = ("multiply", "maximum", "minimum")
"""The operations that have a rule for two noisy values. Every other one ends up in a formula."""

_MAX_LAYERS = 64
# A chain of the other activations stays a chain, so that bundles of format version 1 keep their predictions.
_FUSING_ACTIVATIONS = ("sin", "cos", "abs", "square", "mish")

_POSITIVE = np.concatenate([np.geomspace(1e-6, 0.1, 12), np.linspace(0.2, 30, 100), np.geomspace(35, 1e6, 40)])
_EVERYWHERE = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE])
_NEAR = 30  # beyond it, underflow passes for the end of a domain


def fused(network: Network) -> Network:
    """The same function, in which no operation is left but `PAIRS`. Refuses what dropout cannot be taken through."""
    variables: dict[Node, Node] = {}
    new: dict[Node, Node] = {}

    def fuse(old: Node, node: Node) -> Node:
        own = {variables[source] for source in old.sources}
        steps = _steps(old, own) if _is_unitwise(old) and len(own) == 1 else []
        variables[old] = own.pop() if 0 < len(steps) <= _MAX_LAYERS else old
        steps = _without_leading_scales(steps) if variables[old] is not old else _guarded(old)
        new[old] = _formula(steps, new) if _needs_formula(steps) else node
        return new[old]

    result = network.rewritten(fuse)
    _check_noise(result)
    return result


def _is_unitwise(node: Node) -> bool:
    return isinstance(node, Scale | Add | Activation | Operation)


def _steps(last: Node, given: set[Node]) -> list[Node]:
    """The nodes that lead from `given` to `last`, sources first."""
    steps: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in given and node not in steps:
            for source in node.sources:
                visit(source)
            steps[node] = None

    visit(last)
    return list(steps)


def _without_leading_scales(steps: list[Node]) -> list[Node]:
    """A scaler is better left outside, where it can be folded, and where it takes a large offset away first."""
    while isinstance(first := steps[0], Scale) and sum(first.source in step.sources for step in steps) == 1:
        if len(steps) == 1:
            break
        steps = steps[1:]
    return steps


def _guarded(node: Node) -> list[Node]:
    """`node`; and ahead of a `where`, each step that may leave its domain on the side that is not chosen."""
    if not isinstance(node, Operation) or node.kind != "where":
        return [node]
    nearby: list[Node] = [node]
    for step in nearby:
        if len(nearby) < _MAX_LAYERS:
            nearby += [
                source for source in dict.fromkeys(step.sources) if _is_unitwise(source) and source not in nearby
            ]
    steps: list[Node] = []
    for step in _steps(node, {source for each in nearby for source in each.sources} - set(nearby)):
        if step is node or (isinstance(step, Operation) and step.kind in LIMITED) or set(steps) & set(step.sources):
            steps.append(step)
    return steps


def _needs_formula(steps: list[Node]) -> bool:
    last = steps[-1]
    if len(steps) == 1:
        return isinstance(last, Operation) and not (last.kind in PAIRS and len(set(last.sources)) == 2)
    return not isinstance(last, Scale) and any(
        isinstance(step, Operation) or (isinstance(step, Activation) and step.kind in _FUSING_ACTIVATIONS)
        for step in steps
    )


def _formula(steps: list[Node], new: dict[Node, Node]) -> Formula:
    given = list(dict.fromkeys(source for step in steps for source in step.sources if source not in steps))
    constants = [row for step in steps for array in step.arrays.values() for row in np.atleast_2d(array)]
    positions = {source: position for position, source in enumerate(given)}
    unused = iter(range(len(given), len(given) + len(constants)))
    terms: list[Term] = []

    def add(term: Term) -> int:
        terms.append(term)
        return len(given) + len(constants) + len(terms) - 1

    for step in steps:
        inputs = tuple(positions[source] for source in step.sources)
        if isinstance(step, Scale):
            term = Term("add", (add(Term("multiply", (*inputs, next(unused)))), next(unused)))
        elif isinstance(step, Operation):
            term = Term(step.kind, step.operands(inputs, [next(unused) for _ in step.constant_at]))
        else:
            term = Term(step.kind, inputs, step.parameters) if isinstance(step, Activation) else Term("add", inputs)
        positions[step] = add(term)
    last, sources = steps[-1], tuple(new[source] for source in given)
    table = np.array(constants, np.float32).reshape(-1, last.width)
    formula = Formula(name=last.name, sources=sources, terms=tuple(terms), constants=table)
    return replace(formula, is_curve=len(sources) == 1 and _is_unbroken(formula, positive_only=False))


def _is_unbroken(formula: Formula, positive_only: bool) -> bool:
    """Whether a formula of one variable has neither a jump, a pole nor an end to its domain."""
    if not any(term.kind in JUMPING | LIMITED for term in formula.terms):
        return True
    units = np.unique(formula.constants, axis=1).T
    return _passes_probes(formula.terms, tuple(map(tuple, units)), positive_only)


@lru_cache(maxsize=256)
def _passes_probes(terms: tuple[Term, ...], units: tuple[tuple[float, ...], ...], positive_only: bool) -> bool:
    """It goes by values, since the jumps of the parts may cancel, as they do in sign(x) * log1p(abs(x))."""

    def function(x: Float64) -> Float64:
        return operations.evaluated(terms, x, *np.array(units, np.float64).T)[-1]

    probes = np.tile((_POSITIVE if positive_only else _EVERYWHERE)[:, None], len(units))
    values = function(probes)
    if not np.isfinite(values[np.abs(probes) <= _NEAR]).all():
        return False
    # Close in on the largest change within each gap. Only a jump or a pole survives that.
    low, high, at_low, at_high = probes[:-1], probes[1:], values[:-1], values[1:]
    with np.errstate(all="ignore"):
        room = 1e-3 * np.maximum(np.abs(at_low), np.abs(at_high)) + 1e-6
        for _ in range(40):
            middle = (low + high) / 2
            at_middle = function(middle)
            left = np.abs(at_middle - at_low) > np.abs(at_high - at_middle)
            low, at_low = np.where(left, low, middle), np.where(left, at_low, at_middle)
            high, at_high = np.where(left, middle, high), np.where(left, at_middle, at_high)
        return not (np.abs(at_high - at_low) > room).any()


def _check_noise(network: Network) -> None:
    """A formula that is no curve passes noise on to first order. That suits a sensor's, which is slight."""
    noisy, never_negative = downstream(network, network.every(Dropout)), set[Node]()
    for node in network.nodes:
        if _is_never_negative(node, never_negative):
            never_negative.add(node)
        if not isinstance(node, Formula) or node not in noisy or node.is_curve or _only_chooses(node, noisy):
            continue
        if len(node.sources) == 1 and node.source in never_negative and _is_unbroken(node, positive_only=True):
            continue  # such as the root of a sum of squares
        kinds = ", ".join(dict.fromkeys(term.kind for term in node.terms if term.kind in JUMPING | LIMITED))
        raise EdgempError(
            f"Dropout's noise reaches {node!r}, which has a jump, a pole or an end to its domain ({kinds})."
            " Its variance then comes from the few masks that cross it, which no single shot can follow."
            " End the model ahead of it, and apply it to the mean yourself."
        )


def _only_chooses(formula: Formula, noisy: set[Node]) -> bool:
    """Whether the noise meets nothing but `where`, and never decides one."""
    reached = [source in noisy for source in formula.sources] + [False] * len(formula.constants)
    for term in formula.terms:
        reached.append(any(reached[position] for position in term.operands))
        if reached[-1] and (term.kind != "where" or reached[term.operands[0]]):
            return False
    return True


def _is_never_negative(node: Node, known: set[Node]) -> bool:
    if isinstance(node, Activation) or (isinstance(node, Formula) and len(node.sources) == 1):
        with np.errstate(all="ignore"):
            return not (node((_POSITIVE if node.source in known else _EVERYWHERE)[:, None]) < 0).any()
    is_sum_or_product = isinstance(node, Dense | Scale | Add | Concat | Slice | Operation)
    return is_sum_or_product and known.issuperset(node.sources) and all((a >= 0).all() for a in node.arrays.values())
