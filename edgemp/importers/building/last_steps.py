"""Most models read one step of a window's results. The loop then keeps only that one, and stops there."""

from dataclasses import replace

from edgemp.graph.layers import Activation, Concat, Node, Recurrence, Slice
from edgemp.graph.network import Network
from edgemp.importers.building.sites import Site
from edgemp.importers.building.states import part

Span = tuple[int, int]


def without_unread_steps(network: Network) -> Network:
    if not network.every(Recurrence):
        return network
    spans = _spans_needed(network)
    new: dict[Node, Node] = {}

    def taken(node: Node, start: int, stop: int) -> Node:
        return part(new[node], start - spans[node][0], stop - spans[node][0])

    for node in filter(spans.__contains__, network.nodes):
        sources = tuple(taken(source, *span) for source, span in _reads(node, *spans[node]))
        if isinstance(node, Slice | Concat) and len(sources) == 1:
            new[node] = sources[0]
        elif isinstance(node, Recurrence) and _is_one_step(node, *spans[node]):
            new[node] = replace(node, sources=sources, every_step=False)
        else:
            new[node] = replace(node, sources=sources) if sources else node
    updates = {state: new[update] for state, update in network.updates.items()}
    return Network(new[network.output], updates=updates)


def _spans_needed(network: Network) -> dict[Node, Span]:
    """Find the stretch of each node that must be computed."""
    spans: dict[Node, Span] = {node: (0, node.width) for node in (network.output, *network.updates.values())}
    for node in filter(spans.__contains__, reversed(network.nodes)):
        spans[node] = _computable(node, *spans[node])
        for source, (start, stop) in _reads(node, *spans[node]):
            low, high = spans.get(source, (start, stop))
            spans[source] = min(low, start), max(high, stop)
    return spans


def _computable(node: Node, start: int, stop: int) -> Span:
    """Widen a stretch to one that the node can give."""
    is_plain_site = isinstance(node, Site) and node.drawn is None and node.channels is None
    if is_plain_site or isinstance(node, Slice | Concat | Activation):
        return start, stop
    if isinstance(node, Recurrence) and _is_one_step(node, start, stop):
        first = start - start % node.cell.output.width
        return first, first + node.cell.output.width
    return 0, node.width


def _reads(node: Node, start: int, stop: int) -> list[tuple[Node, Span]]:
    """List what a stretch of a node needs from its sources."""
    if isinstance(node, Slice):
        return [(node.source, (node.start + start, node.start + stop))]
    if isinstance(node, Concat):
        spans = [(source, max(start - at, 0), min(stop - at, source.width)) for source, at in node.parts()]
        return [(source, (low, high)) for source, low, high in spans if low < high]
    if isinstance(node, Site | Activation):
        return [(node.source, (start, stop))]
    if isinstance(node, Recurrence) and _is_one_step(node, start, stop):
        step, features = start // node.cell.output.width, node.cell.input.width
        return [(node.source, (step * features, node.source.width) if node.reverse else (0, (step + 1) * features))]
    return [(source, (0, source.width)) for source in node.sources]


def _is_one_step(loop: Recurrence, start: int, stop: int) -> bool:
    return loop.every_step and start // loop.cell.output.width == (stop - 1) // loop.cell.output.width
