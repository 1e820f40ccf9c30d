"""A small immutable graph of vector operations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.dense import Quantized, Weighted
from edgemp.graph.layers import (
    MAX_NODES,
    Concat,
    Dropout,
    Ensemble,
    Input,
    Node,
    Recurrence,
    Slice,
    Softmax,
    State,
    traits_of,
)

MAX_OUTPUTS = 1_024
MAX_CORRELATED_INPUTS = 16_384
"""With more inputs, a covariance matrix of theirs would take over a gigabyte, and a call takes none."""
MAX_PARAMETERS = 25_000_000
# Layers without weights take almost no room in a file, but they still cost memory and time to compile and run.
MAX_CONNECTIONS = 4_000
MAX_UNITS = 20_000_000
MAX_MULTIPLY_ADDS = 2_000_000_000
MAX_SLOPES = 100_000_000
"""The backward sweep carries one slope for each unit and each output."""

NodeType = TypeVar("NodeType", bound=Node)


class Network:
    """A network is everything that `output` depends on, with `nodes` in an order that can be evaluated.

    `updates` gives each state's next value. A state that never reaches the output is left out.
    """

    def __init__(self, output: Node, updates: Mapping[Node, Node] | None = None) -> None:
        self.output = output
        reached = _sources_first(output, updates or {})
        self.updates = {state: update for state, update in (updates or {}).items() if state in reached}
        leaves = [*(node for node in reached if isinstance(node, Input)), *self.updates]
        self.nodes = tuple(dict.fromkeys([*leaves, *reached]))
        self.consumers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.sources:
                self.consumers[source].append(node)
        for state, update in self.updates.items():
            self.consumers[update].append(state)
        if self.consumers[output]:  # The output is then shared, so no rewrite may merge it into its one reader.
            self.consumers[output].append(output)
        self._check()
        self._members = list(map(Network, output.sources)) if isinstance(output, Ensemble) else []

    @property
    def input(self) -> Node:
        return self.nodes[0]

    @property
    def has_state(self) -> bool:
        return bool(self.updates)

    @property
    def states(self) -> list[Node]:
        return list(self.updates)

    @property
    def leaves(self) -> list[Node]:
        """These are what one call reads: the input, and then the states."""
        return [self.input, *self.updates]

    @property
    def members(self) -> list["Network"]:
        """Return an ensemble's members, or else the network itself. Methods work on one member at a time."""
        return self._members or [self]

    @property
    def is_random(self) -> bool:
        """Say whether its output varies without any sensor noise."""
        return bool(self._members or self.every(Dropout))

    @property
    def heads(self) -> list[tuple[Node, int]]:
        """List the parts of the output, and where each starts. An ensemble gives those of its first member."""
        output = self.members[0].output
        return list(output.parts()) if isinstance(output, Concat) else [(output, 0)]

    @property
    def parameter_count(self) -> int:
        """Weights that several layers share count once."""
        distinct = {node.weights_key if isinstance(node, Weighted) else node: node for node in self.nodes}
        return sum(node.parameter_count for node in distinct.values())

    @property
    def multiply_adds(self) -> int:
        return sum(traits_of(node).multiply_adds for node in self.nodes)

    @property
    def precision(self) -> str:
        """The type of the smallest weights is float32, float16 or int8."""
        kinds = [layer.values.dtype for layer in self.every(Quantized)]
        kinds += [np.dtype(layer.cell.precision) for layer in self.every(Recurrence)]
        return min(kinds, key=lambda kind: kind.itemsize, default=np.dtype("float32")).name

    def every(self, kind: type[NodeType]) -> list[NodeType]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def rewritten(self, change: Callable[[Node, Node], Node]) -> "Network":
        """Rebuild the graph. `change` gets each old node and its copy on the new sources, and returns the new node."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            sources = tuple(new[source] for source in node.sources)
            new[node] = change(node, node if sources == node.sources else replace(node, sources=sources))
        return Network(new[self.output], {state: new[update] for state, update in self.updates.items()})

    def _weighted_multiply_adds(self) -> int:
        """An importer's own nodes have no traits, so only the layers with weights are asked."""
        return sum(traits_of(node).multiply_adds for node in (*self.every(Weighted), *self.every(Recurrence)))

    def _check(self) -> None:
        if len(self.every(Input)) != 1:
            raise EdgempError("A network needs exactly one input vector.")
        units = sum(node.width for node in self.nodes)
        for count, limit, what in (
            (len(self.nodes), MAX_NODES, "layers"),
            (self.output.width, MAX_OUTPUTS, "outputs"),
            (self.parameter_count, MAX_PARAMETERS, "parameters"),
            (sum(len(node.sources) for node in self.nodes), MAX_CONNECTIONS, "connections between layers"),
            (self._weighted_multiply_adds(), MAX_MULTIPLY_ADDS, "multiply-adds"),
            (units, MAX_UNITS, "units in all its layers"),
            (units * self.output.width, MAX_SLOPES, "units times outputs"),
        ):
            if count > limit:
                loops = " A cell in a Python loop counts at each step, unlike nn.GRU or nn.LSTM." * (what == "layers")
                raise EdgempError(
                    f"The network has {count:,} {what}, and the limit is {limit:,}. Use a smaller model.{loops}"
                )
        if any(state.width != update.width for state, update in self.updates.items()):
            raise EdgempError("A state and its next value differ in width.")
        if self.has_state and self.every(Ensemble):
            raise EdgempError("An ensemble's members cannot have a state. Freeze one member, with its dropout.")
        if set(self.every(Ensemble)) - {self.output}:
            raise EdgempError("An ensemble must come last.")
        for softmax in [] if isinstance(self.output, Ensemble) else self.every(Softmax):  # Each member checks its own.
            slices = [user for user in self.consumers[softmax] if isinstance(user, Slice)]
            users = {user for part in (softmax, *slices) for user in self.consumers[part]} - set(slices)
            if users - {self.output} or (users and not isinstance(self.output, Concat)):
                raise EdgempError(f"{softmax!r} feeds other layers, but it must come last. End the model there.")


def _sources_first(output: Node, updates: Mapping[Node, Node]) -> dict[Node, None]:
    ordered: dict[Node, None] = {}
    roots = [output]
    for root in roots:
        pending = [] if root in ordered else [(root, iter(root.sources))]
        while pending:
            node, sources = pending[-1]
            source = next((source for source in sources if source not in ordered), None)
            if source is not None:
                pending.append((source, iter(source.sources)))
                continue
            ordered[node] = None
            pending.pop()
            if isinstance(node, State):
                if node not in updates:
                    raise EdgempError(f"{node!r} has no next value.")
                roots.append(updates[node])
    return ordered
