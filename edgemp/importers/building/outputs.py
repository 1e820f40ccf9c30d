"""Choose a model's outputs, and gather the network behind them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from edgemp.errors import EdgempError
from edgemp.graph.feature_maps import Gather
from edgemp.graph.layers import Node, State
from edgemp.graph.network import Network
from edgemp.importers.building.last_steps import without_unread_steps
from edgemp.importers.building.spellings import Erf
from edgemp.importers.building.states import network_behind, with_states_divided
from edgemp.importers.building.wiring import Value, Wiring
from edgemp.importers.capture import Feed, Shape
from edgemp.importers.refusals import Unsupported, refusal

LAYER = "layer:"


class UnknownLayer(EdgempError):
    def __init__(self, wanted: str, layers: list[str]) -> None:
        super().__init__(f"output is {wanted!r}, but the model has no such layer. It has: {', '.join(layers)}.")
        self.layers = layers


def keys_of(wanted: str | Sequence[str] | None) -> list[str]:
    return [str(key) for key in wanted] if isinstance(wanted, list | tuple) else [] if wanted is None else [str(wanted)]


def chosen_outputs(available: Sequence[str], wanted: str | Sequence[str] | None, layers: Collection[str]) -> list[str]:
    """Choose some of `available`, or of `layers` with `LAYER` ahead of their names."""
    if wanted is None:
        return list(available)
    known = {LAYER + name: LAYER + name for name in layers}
    known |= {str(position): name for position, name in enumerate(available)} | {name: name for name in available}
    keys = keys_of(wanted)
    for key in keys:
        if key.startswith(LAYER) and key not in known:
            raise UnknownLayer(key, list(layers))
    if not keys or not set(keys) <= set(known):
        raise EdgempError(f"output is {wanted!r}, but the model's outputs are {list(available)}. Choose among them.")
    names = [known[key] for key in keys]
    if len(set(names)) < len(names):
        raise EdgempError(f"output is {wanted!r}. Name each of {list(available)} at most once.")
    return names


def network_of(wiring: Wiring, outputs: Mapping[str, Value], feed: Feed) -> Network:
    """Join the outputs into a network. If some cannot be frozen, the refusal names those that can."""
    rows = {name: Value(feed.first_row(out.numbers), feed.first_row(out.units)) for name, out in outputs.items()}
    try:
        return _joined(wiring, list(rows.values()))
    except EdgempError as error:
        usable = []
        for name, row in rows.items():
            with suppress(EdgempError):
                _joined(wiring, [row])
                usable.append(name)
        if not usable:
            raise
        raise EdgempError(f"{error} Of the outputs {list(rows)}, {usable} can be frozen.") from None


def shapes_of(outputs: Mapping[str, Value], feed: Feed) -> list[Shape]:
    return [feed.without_batch(output.units).shape for output in outputs.values()]


def _joined(wiring: Wiring, rows: list[Value]) -> Network:
    joined = Value.joined(rows)
    if joined.is_constant:
        raise EdgempError("The model's output does not depend on its input. Keep forward() in tensor operations.")
    try:
        network = network_behind(wiring, wiring.vector(joined))
    except Unsupported as problem:
        raise refusal("the model's output", problem) from None
    if strays := network.every(Erf):
        raise strays[0].refusal
    return without_unread_steps(with_states_divided(_with_distinct_names(network, wiring.nodes)))


def _with_distinct_names(network: Network, call_order: list[Node]) -> Network:
    """A module that is called twice gives `drop#1` and `drop#2`."""
    ranks = {node: rank for rank, node in enumerate(dict.fromkeys(call_order))}
    for node in reversed(network.nodes):
        if node not in ranks:  # It is an inner step of the layer that uses it.
            ranks[node] = min((ranks[user] for user in network.consumers[node] if user in ranks), default=0)
    namesakes = defaultdict(list)
    for node in sorted(network.nodes, key=ranks.__getitem__):
        if not isinstance(node, Gather | State):
            namesakes[node.name].append(node)

    def number(old: Node, node: Node) -> Node:
        if isinstance(old, Gather) and old.name:  # Padding is a part of the convolution that follows it.
            old = network.consumers[old][0]
        calls = namesakes[old.name]
        if old.name and len(calls) > 1 and old in calls:
            return replace(node, name=f"{old.name}#{calls.index(old) + 1}")
        return node

    return network.rewritten(number)
