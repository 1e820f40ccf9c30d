"""The state that a model carries from one call to the next."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import Add, Concat, Node, Operation, Scale, Slice, State, side_by_side
from edgemp.graph.network import Network
from edgemp.importers.building.sites import Site
from edgemp.importers.building.wiring import CONSTANT, Units, Value, Wiring
from edgemp.importers.refusals import Unsupported
from edgemp.support.arrays import Float32, Float64, as_float32

_MAX_PARTS = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WholeState(State):
    """One tensor of state as the model has it. It may start anywhere, and may serve several layers."""

    initial: Float32


def new_state(wiring: Wiring, name: str, initial: Float64) -> tuple[Node, Units]:
    """Return a state and its units. The front end later puts its next value into `wiring.updates`."""
    values = as_float32(initial, f"The state {name!r}").ravel()
    if not np.isfinite(values).all():
        raise EdgempError(f"The model's state {name!r} is not finite. Reset it before freezing.")
    state = WholeState(name=name, size=len(values), initial=values)
    units = wiring.units_of(state).reshape(initial.shape)
    wiring.state_units[state] = units
    return state, units


def network_behind(wiring: Wiring, output: Node) -> Network:
    """A state that the output never reads may hold anything, such as a copy of a value for logging."""
    updates: dict[Node, Node] = {}
    seen, pending = {output}, [output]
    while pending:
        node = pending.pop()
        needs = list(node.sources)  # A set's order would vary from run to run, and the bundle's hash with it.
        if isinstance(node, State):
            updates[node] = wiring.vector(wiring.updates[node].reshaped(-1))
            needs.append(updates[node])
        pending += [each for each in dict.fromkeys(needs) if each not in seen]
        seen.update(needs)
    return Network(output, updates)


def with_states_divided(network: Network) -> Network:
    """Give each layer's part of a tensor its own state, so that only those which noise reaches need a covariance."""
    if not network.has_state:
        return network
    new: dict[Node, Node] = {}
    parts: list[tuple[Node, WholeState, int, int]] = []
    for node in network.nodes:
        if isinstance(node, WholeState):
            spans = list(pairwise(_edges(network, node)))
            own = [(State(name=node.name, size=stop - start), node, start, stop) for start, stop in spans]
            new[node] = side_by_side([shifted(state, node.initial[start:stop]) for state, _, start, stop in own])
            parts += own
        elif isinstance(node, Slice):
            new[node] = part(new[node.source], node.start, node.stop)
        else:
            new[node] = replace(node, sources=tuple(map(new.__getitem__, node.sources)))
    updates = {
        state: shifted(part(new[network.updates[whole]], start, stop), -whole.initial[start:stop])
        for state, whole, start, stop in parts
    }
    return Network(new[network.output], updates)


def shifted(node: Node, shift: Float32) -> Node:
    """A fresh state is all zeros, so one that starts elsewhere is stored less its initial value."""
    return Scale(sources=(node,), scale=np.ones_like(shift), shift=shift) if shift.any() else node


def part(node: Node, start: int, stop: int) -> Node:
    """Return a stretch of a node, taken straight from the nodes that it was joined from."""
    if (start, stop) == (0, node.width):
        return node
    if isinstance(node, Slice):
        return part(node.source, node.start + start, node.start + stop)
    if not isinstance(node, Concat):
        return Slice(sources=(node,), start=start, stop=stop)
    spans = [(source, max(start - at, 0), min(stop - at, source.width)) for source, at in node.parts()]
    return side_by_side([part(source, low, high) for source, low, high in spans if low < high])


def layer_ends(wiring: Wiring, outputs: Mapping[str, Value]) -> list[str | None]:
    """For each state that recurrent layers start from, name the output that holds where they end, if there is one."""
    successors: dict[int, int] = {}
    for first, last in wiring.layer_states:
        with suppress(EdgempError, Unsupported):  # Such a start is no state.
            successors |= zip(_carried(wiring, wiring.vector(first)).tolist(), last.units.tolist(), strict=True)

    def end_of(state: Units) -> str | None:
        expected = list(map(successors.get, state.ravel().tolist()))
        matches = [name for name, output in outputs.items() if output.units.ravel().tolist() == expected]
        # A layer's result at its one time step equals its last state, and by custom the state is returned after it.
        return min(reversed(matches), key=lambda name: outputs[name].shape != state.shape, default=None)

    return list(map(end_of, wiring.state_units.values()))


def without_states(outputs: Collection[str], states: Collection[str]) -> list[str]:
    """Choose the default outputs. A bare cell returns nothing but its state, whose first part is then its answer."""
    return [name for name in outputs if name not in states] or list(outputs)[:1]


def _carried(wiring: Wiring, node: Node) -> Units:
    """Trace each unit back to that of a state, also through a flag that resets it, as in h * (1 - done)."""
    if isinstance(node, State):
        return wiring.state_units[node].ravel()
    if not isinstance(node, Slice | Concat | Site | Scale | Add | Operation):
        return np.full(node.width, CONSTANT)
    sources = [_carried(wiring, source) for source in node.sources]
    if isinstance(node, Slice):
        return sources[0][node.start : node.stop]
    return np.concatenate(sources) if isinstance(node, Concat) else max(sources, key=lambda units: len(set(units)))


def _edges(network: Network, state: State) -> list[int]:
    """List the places at which the model cuts a state when it reads it, or joins it when it writes it."""
    update = network.updates[state]
    joins = [start for _, start in update.parts()] if isinstance(update, Concat) else []
    cuts = [edge for user in network.consumers[state] if isinstance(user, Slice) for edge in (user.start, user.stop)]
    edges = sorted({0, state.width, *joins, *cuts})
    return edges if len(edges) <= _MAX_PARTS + 1 else [0, state.width]
