"""Gather unit-wise layers into formulas, and decide how noise goes through each.

The factors of x * tanh(softplus(x)) are not independent, so it has to be one function of x.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph import operations
from edgemp.graph.layers import (
    Activation,
    Add,
    Concat,
    Convolution,
    Dense,
    Dropout,
    Formula,
    Node,
    Operation,
    Pool,
    Scale,
    Slice,
)
from edgemp.graph.network import Network
from edgemp.graph.operations import JUMPING, LIMITED, Term
from edgemp.graph.structure import downstream, is_nonlinear
from edgemp.support.arrays import Float64

PAIRS = ("multiply", "maximum", "minimum")
"""These operations have a rule for two noisy values. Every other one ends up in a formula."""

_MAX_LAYERS = 64

_POSITIVE = np.concatenate([np.geomspace(1e-6, 0.1, 12), np.linspace(0.2, 30, 100), np.geomspace(35, 1e6, 40)])
_EVERYWHERE = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE])
_NEAR = 30  # Beyond this, an underflow would pass for the end of a domain.


def fused(network: Network) -> Network:
    """Return the same function with no operation left but `PAIRS`. Refuse what dropout cannot be taken through."""
    chain_of = chains(network)
    new: dict[Node, Node] = {}

    def fuse(old: Node, node: Node) -> Node:
        new[old] = _formula(chain_of[old], new) if _needs_formula(chain_of[old]) else node
        return new[old]

    result = network.rewritten(fuse)
    _check_noise(result)
    return result


def chains(network: Network) -> dict[Node, list[Node]]:
    """For each node, list the unit-wise layers that lead to it from a single variable, itself included."""
    variables: dict[Node, Node] = {}
    found: dict[Node, list[Node]] = {}
    for node in network.nodes:
        own = {variables[source] for source in node.sources}
        chain = _chain(node, own) if _is_unitwise(node) and len(own) == 1 else []
        if 0 < len(chain) <= _MAX_LAYERS:
            variables[node], found[node] = own.pop(), _without_leading_scales(chain)
        else:
            variables[node], found[node] = node, _guarded(node)
    return found


def _is_unitwise(node: Node) -> bool:
    return isinstance(node, Scale | Add | Activation | Operation)


def _chain(last: Node, given: set[Node]) -> list[Node]:
    """List the nodes that lead from `given` to `last`, sources first."""
    chain: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in given and node not in chain:
            for source in node.sources:
                visit(source)
            chain[node] = None

    visit(last)
    return list(chain)


def _without_leading_scales(chain: list[Node]) -> list[Node]:
    """A scaler is better left outside, where it can be folded, and where it takes a large offset away first."""
    while isinstance(first := chain[0], Scale) and sum(first.source in link.sources for link in chain) == 1:
        if len(chain) == 1:
            break
        chain = chain[1:]
    return chain


def _guarded(node: Node) -> list[Node]:
    """List `node`. A `where` also takes in each layer that may leave its domain on the side that is not chosen."""
    if not isinstance(node, Operation) or node.kind != "where":
        return [node]
    nearby: list[Node] = [node]
    for link in nearby:
        if len(nearby) < _MAX_LAYERS:
            nearby += [
                source for source in dict.fromkeys(link.sources) if _is_unitwise(source) and source not in nearby
            ]
    chain: list[Node] = []
    for link in _chain(node, {source for each in nearby for source in each.sources} - set(nearby)):
        if link is node or (isinstance(link, Operation) and link.kind in LIMITED) or set(chain) & set(link.sources):
            chain.append(link)
    return chain


def _needs_formula(chain: list[Node]) -> bool:
    last = chain[-1]
    if len(chain) == 1:
        return isinstance(last, Operation) and not (last.kind in PAIRS and len(set(last.sources)) == 2)
    if isinstance(last, Scale) or (isinstance(last, Activation | Add) and last.own_rule):
        return False
    return any(map(is_nonlinear, chain))


def _formula(chain: list[Node], new: dict[Node, Node]) -> Formula:
    given = list(dict.fromkeys(source for link in chain for source in link.sources if source not in chain))
    constants = [row for link in chain for array in link.arrays.values() for row in np.atleast_2d(array)]
    positions = {source: position for position, source in enumerate(given)}
    unused = iter(range(len(given), len(given) + len(constants)))
    terms: list[Term] = []

    def add(term: Term) -> int:
        terms.append(term)
        return len(given) + len(constants) + len(terms) - 1

    for link in chain:
        inputs = tuple(positions[source] for source in link.sources)
        if isinstance(link, Scale):
            term = Term("add", (add(Term("multiply", (*inputs, next(unused)))), next(unused)))
        elif isinstance(link, Operation):
            term = Term(link.kind, link.operands(inputs, [next(unused) for _ in link.constant_at]))
        else:
            term = Term(link.kind, inputs, link.parameters) if isinstance(link, Activation) else Term("add", inputs)
        positions[link] = add(term)
    last, sources = chain[-1], tuple(new[source] for source in given)
    table = np.array(constants, np.float32).reshape(-1, last.width)
    formula = Formula(name=last.name, sources=sources, terms=tuple(terms), constants=table)
    return replace(formula, is_curve=len(sources) == 1 and _is_unbroken(formula, positive_only=False))


def _is_unbroken(formula: Formula, positive_only: bool) -> bool:
    """Say whether a formula of one variable has neither a jump, a pole nor an end to its domain."""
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
            continue  # The root of a sum of squares is such a formula.
        kinds = ", ".join(dict.fromkeys(term.kind for term in node.terms if term.kind in JUMPING | LIMITED))
        raise EdgempError(
            f"Dropout's noise reaches {node!r}, which has a jump, a pole or an end to its domain ({kinds})."
            " Its variance then comes from the few masks that cross it, which no single shot can follow."
            " End the model ahead of it, and apply it to the mean yourself."
        )


def _only_chooses(formula: Formula, noisy: set[Node]) -> bool:
    """Say whether the noise meets nothing but `where`, and never decides one."""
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
    is_sum_or_product = isinstance(node, Dense | Scale | Add | Concat | Slice | Operation | Convolution | Pool)
    return is_sum_or_product and known.issuperset(node.sources) and all((a >= 0).all() for a in node.arrays.values())
