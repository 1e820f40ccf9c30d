"""A small immutable graph of vector operations."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import MAX_NODES, Concat, Dense, Dropout, Ensemble, Input, Node, RoundedDense, Slice, Softmax

MAX_OUTPUTS = 1_024
MAX_PARAMETERS = 25_000_000
# Layers without weights take almost no room in a file, but they still cost memory and time to compile and run.
MAX_CONNECTIONS = 4_000
MAX_UNITS = 1_000_000
MAX_SLOPES = 100_000_000
"""The backward sweep carries one slope for each unit and each output."""

NodeType = TypeVar("NodeType", bound=Node)


class Network:
    """Everything that `output` depends on, with `nodes` in an order that can be evaluated."""

    def __init__(self, output: Node) -> None:
        self.output = output
        self.nodes = _sources_first(output)
        self.consumers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.sources:
                self.consumers[source].append(node)
        self._check()
        self._members = list(map(Network, output.sources)) if isinstance(output, Ensemble) else []

    @property
    def input(self) -> Node:
        return self.nodes[0]

    @property
    def members(self) -> list["Network"]:
        """An ensemble's, or else the network itself. Methods work on one member at a time."""
        return self._members or [self]

    @property
    def is_random(self) -> bool:
        """Whether its output has a spread without any sensor noise."""
        return bool(self._members or self.every(Dropout))

    @property
    def heads(self) -> list[tuple[Node, int]]:
        """The parts of the output, and where each starts. An ensemble's are its first member's."""
        output = self.members[0].output
        return list(output.parts()) if isinstance(output, Concat) else [(output, 0)]

    @property
    def parameter_count(self) -> int:
        return sum(array.size for node in self.nodes for array in node.arrays.values())

    @property
    def multiply_adds(self) -> int:
        return sum(dense.weight.size for dense in self.every(Dense))

    @property
    def precision(self) -> str:
        """Of the smallest weights: float32, float16 or int8."""
        kinds = (dense.levels.dtype for dense in self.every(RoundedDense))
        return min(kinds, key=lambda kind: kind.itemsize, default=np.dtype("float32")).name

    def every(self, kind: type[NodeType]) -> list[NodeType]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def rewritten(self, change: Callable[[Node, Node], Node]) -> "Network":
        """Rebuild the graph. `change` gets each old node and its copy on the new sources, and returns the new node."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            sources = tuple(new[source] for source in node.sources)
            new[node] = change(node, node if sources == node.sources else replace(node, sources=sources))
        return Network(new[self.output])

    def _check(self) -> None:
        if len(self.every(Input)) != 1:
            raise EdgempError("A network needs exactly one input vector.")
        units = sum(node.width for node in self.nodes)
        for count, limit, what in (
            (len(self.nodes), MAX_NODES, "layers"),
            (self.output.width, MAX_OUTPUTS, "outputs"),
            (self.parameter_count, MAX_PARAMETERS, "parameters"),
            (sum(len(node.sources) for node in self.nodes), MAX_CONNECTIONS, "connections between layers"),
            (units, MAX_UNITS, "units in all its layers"),
            (units * self.output.width, MAX_SLOPES, "units times outputs"),
        ):
            if count > limit:
                raise EdgempError(f"The network has {count:,} {what}, and the limit is {limit:,}. Use a smaller model.")
        if set(self.every(Ensemble)) - {self.output}:
            raise EdgempError("An ensemble must come last.")
        for softmax in [] if isinstance(self.output, Ensemble) else self.every(Softmax):  # each member checks its own
            slices = [user for user in self.consumers[softmax] if isinstance(user, Slice)]
            users = {user for part in (softmax, *slices) for user in self.consumers[part]} - set(slices)
            if users - {self.output} or (users and not isinstance(self.output, Concat)):
                raise EdgempError(f"{softmax!r} feeds other layers, but it must come last. End the model there.")


def _sources_first(output: Node) -> tuple[Node, ...]:
    ordered: dict[Node, None] = {}
    pending = [(output, iter(output.sources))]
    while pending:
        node, sources = pending[-1]
        source = next((source for source in sources if source not in ordered), None)
        if source is None:
            ordered[node] = None
            pending.pop()
        else:
            pending.append((source, iter(source.sources)))
    return tuple(ordered)
