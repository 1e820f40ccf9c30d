"""Split a network into the trunk that moments are swept through, and a tail that is run on fixed points.

A softmax, or a norm of a few units, bends too much for a sweep. At the output it can have the whole covariance.
"""

from dataclasses import replace
from typing import NamedTuple

from edgemp.graph import formulas, structure
from edgemp.graph.draws import FEW_POINTS_UP_TO
from edgemp.graph.layers import Concat, Dense, Input, LayerNorm, Node, Scale, Slice, Softmax
from edgemp.graph.network import Network

_WIDEST_NORM = 16


class Stages(NamedTuple):
    trunk: Network
    tail: Network | None
    """Its input is the trunk's output."""


def staged(network: Network) -> Stages:
    """The same random function, in the form that the compiler and the reference both sweep."""
    trunk, tail = _split(formulas.fused(network))
    return Stages(structure.dropout_after_activations(trunk), tail)


def _split(network: Network) -> Stages:
    parts = [part for part, _ in network.heads]
    chains = {part: _chain(part, network.output.width) for part in parts}
    if not any(chains.values()):
        return Stages(network, None)
    cuts = {chain[0] if chain else part: chain[0].source if chain else part for part, chain in chains.items()}
    trunk = _joined(list(cuts.values()))
    x, start = Input(size=trunk.width), 0
    new: dict[Node, Node] = {}
    for first, cut in cuts.items():
        piece = x if cut is trunk else Slice(sources=(x,), start=start, stop=start + cut.width)
        new[first] = piece if first is cut else replace(first, sources=(piece,))
        start += cut.width
    for chain in chains.values():
        for node in chain[1:]:
            new.setdefault(node, replace(node, sources=(new[node.source],)))
    return Stages(Network(trunk), Network(_joined([new[part] for part in parts])))


def _chain(part: Node, outputs: int) -> list[Node]:
    """The layers of the tail that lead to a part of the output, sources first."""
    head = part.source if isinstance(part, Slice) else part
    chain = list(dict.fromkeys([head, part]))
    if isinstance(head, LayerNorm):
        return chain if not head.is_standard and head.width <= _WIDEST_NORM and outputs <= FEW_POINTS_UP_TO else []
    if not isinstance(head, Softmax):
        return []
    # The points cost the cube of their width, so for many classes they are placed ahead of the layer that widens.
    ahead = [head.source]
    while isinstance(ahead[0], Scale):
        ahead.insert(0, ahead[0].source)
    widens = isinstance(ahead[0], Dense) and head.width > max(ahead[0].source.width, FEW_POINTS_UP_TO)
    return ahead + chain if widens else chain


def _joined(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Concat(sources=tuple(parts))
