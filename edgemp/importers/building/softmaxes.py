"""A softmax at the output has a rule of its own. One that feeds other layers, as a gate does, is spelled out."""

from dataclasses import dataclass

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, Node, Operation, Scale, Slice, Softmax
from edgemp.graph.network import Network
from edgemp.graph.structure import downstream
from edgemp.importers.refusals import LEAVE_IT_OUT
from edgemp.reference.sampling import apply
from edgemp.support.arrays import Float64

MASKED = -1e9
"""This stands for the minus infinity that masks an action. A softmax makes it 0, and its square stays finite."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpenSoftmax(Node):
    """This is a softmax whose place in the network is not known yet."""

    log: bool

    def __call__(self, x: Float64) -> Float64:
        return apply(Softmax(sources=self.sources, log=self.log), x)


def with_softmaxes(network: Network) -> Network:
    network = _with_logs_of_masks(network)
    noisy = downstream(network, network.every(Dropout))
    ends = {network.output} if isinstance(network.output, Concat) else set()

    def is_last(node: Node) -> bool:
        return all(user in ends or (isinstance(user, Slice) and is_last(user)) for user in network.consumers[node])

    def place(old: Node, node: Node) -> Node:
        if not isinstance(node, OpenSoftmax):
            return node
        if is_last(old):
            return Softmax(name=node.name, sources=node.sources, log=node.log)
        if old in noisy:
            raise EdgempError(
                f"Softmax {node.name!r} feeds other layers, as in attention. Behind dropout it must come last,"
                f" because it ties its classes' noise together more than a single shot can follow. {LEAVE_IT_OUT}"
            )
        ones = np.ones((node.width, 1), np.float32)
        lowered = Dense(sources=(_log_sum_exp(node.source),), weight=-ones, bias=0 * ones[:, 0])
        logarithm = Add(sources=(node.source, lowered))
        return logarithm if node.log else Activation(name=node.name, sources=(logarithm,), kind="exp")

    return network.rewritten(place)


def _with_logs_of_masks(network: Network) -> Network:
    """Actions are often masked by adding log(allowed) to the logits. There, the logarithm of 0 is no fault."""
    noisy = downstream(network, network.every(Dropout))

    def only_feeds_softmaxes(node: Node) -> bool:
        users = network.consumers[node]
        return bool(users) and all(
            isinstance(user, OpenSoftmax) or (passes_on(user) and only_feeds_softmaxes(user)) for user in users
        )

    def passes_on(node: Node) -> bool:
        return isinstance(node, Add | Scale) or (isinstance(node, Activation) and node.kind == "clip")

    def change(old: Node, node: Node) -> Node:
        if isinstance(old, Operation) and old.kind == "log" and old not in noisy and only_feeds_softmaxes(old):
            return Operation.of("where", Operation.of("equal", node.source, 0), MASKED, node)
        return node

    return network.rewritten(change)


def _log_sum_exp(x: Node) -> Node:
    """Combine the units pair by pair, as a + softplus(b - a), which cannot overflow."""
    while half := x.width // 2:
        a, b = (Slice(sources=(x,), start=start, stop=start + half) for start in (0, half))
        negated = Scale(sources=(a,), scale=np.full(half, -1, np.float32), shift=np.zeros(half, np.float32))
        pairs = Add(sources=(a, Activation(sources=(Add(sources=(b, negated)),), kind="softplus")))
        x = Concat(sources=(pairs, Slice(sources=(x,), start=2 * half, stop=x.width))) if x.width % 2 else pairs
    return x
