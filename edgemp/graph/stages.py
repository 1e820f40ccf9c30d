"""Split a network into the trunk that moments are swept through, and a tail that is run on fixed points.

A softmax, or a norm of a few units, is too far from linear for a sweep. At the output it can have the whole covariance.
"""

from dataclasses import replace
from typing import NamedTuple

from edgemp.graph import formulas, structure
from edgemp.graph.draws import FEW_POINTS_UP_TO
from edgemp.graph.layers import Dense, Input, LayerNorm, Node, Scale, Slice, Softmax, side_by_side
from edgemp.graph.network import Network
from edgemp.graph.pooling import activations_into_pools, pools_first

SMALL_NORM = 16
"""Up to this width, so few units share a norm's divisor that a rule of first order in it is rough."""


class Stages(NamedTuple):
    trunk: Network
    tail: Network | None
    """Its input is the trunk's output."""


def staged(network: Network) -> Stages:
    """Return the same random function, in the form that the compiler and the reference both sweep."""
    trunk, tail = _split(formulas.fused(network))
    # Moving a dropout may bring it next to a pool, and moving a pool may bring a dropout next to an activation.
    trunk = pools_first(activations_into_pools(trunk))
    return Stages(pools_first(structure.dropout_after_activations(trunk)), tail)


def swept_cell(cell: Network) -> Network:
    """A recurrence's cell holds no dropout and no tail, so fusing its formulas is all that it needs."""
    return formulas.fused(cell)


def _split(network: Network) -> Stages:
    parts = [part for part, _ in network.heads]
    chains = {part: _chain(part, network.output.width) for part in parts}
    if not any(chains.values()):
        return Stages(network, None)
    cuts = {chain[0] if chain else part: chain[0].source if chain else part for part, chain in chains.items()}
    trunk = side_by_side(list(cuts.values()))
    x, start = Input(size=trunk.width), 0
    new: dict[Node, Node] = {}
    for first, cut in cuts.items():
        piece = x if cut is trunk else Slice(sources=(x,), start=start, stop=start + cut.width)
        new[first] = piece if first is cut else replace(first, sources=(piece,))
        start += cut.width
    for chain in chains.values():
        for node in chain[1:]:
            new.setdefault(node, replace(node, sources=(new[node.source],)))
    return Stages(Network(trunk, network.updates), Network(side_by_side([new[part] for part in parts])))


def _chain(part: Node, outputs: int) -> list[Node]:
    """List the layers of the tail that lead to a part of the output, sources first."""
    chain = [part]
    while isinstance(chain[0], Slice | Scale):
        chain.insert(0, chain[0].source)
    head = chain[0]
    if isinstance(head, LayerNorm):
        return chain if not head.own_rule and head.width <= SMALL_NORM and outputs <= FEW_POINTS_UP_TO else []
    if not isinstance(head, Softmax):
        return []
    # The points cost the cube of their width, so for many classes they are placed ahead of the layer that widens.
    ahead = [head.source]
    while isinstance(ahead[0], Scale):
        ahead.insert(0, ahead[0].source)
    widens = isinstance(ahead[0], Dense) and head.width > max(ahead[0].source.width, FEW_POINTS_UP_TO)
    return ahead + chain if widens else chain
