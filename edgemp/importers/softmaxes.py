"""A softmax at the output has a rule of its own. One that feeds other layers, as a gate does, is spelled out."""

from dataclasses import dataclass

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, Node, Scale, Slice, Softmax
from edgemp.graph.network import Network
from edgemp.graph.structure import downstream
from edgemp.importers.refusals import LEAVE_IT_OUT
from edgemp.reference.sampling import apply
from edgemp.support.arrays import Float64


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpenSoftmax(Node):
    """A softmax whose place in the network is not known yet."""

    log: bool

    def __call__(self, x: Float64) -> Float64:
        return apply(Softmax(sources=self.sources, log=self.log), x)


def with_softmaxes(network: Network) -> Network:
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
                f"Softmax {node.name!r} feeds other layers. Behind dropout it must come last, because it ties its"
                f" classes' noise together more than a single shot can follow. {LEAVE_IT_OUT}"
            )
        ones = np.ones((node.width, 1), np.float32)
        lowered = Dense(sources=(_log_sum_exp(node.source),), weight=-ones, bias=0 * ones[:, 0])
        logarithm = Add(sources=(node.source, lowered))
        return logarithm if node.log else Activation(name=node.name, sources=(logarithm,), kind="exp")

    return network.rewritten(place)


def _log_sum_exp(x: Node) -> Node:
    """Pair by pair, as a + softplus(b - a), which cannot overflow."""
    while half := x.width // 2:
        a, b = (Slice(sources=(x,), start=start, stop=start + half) for start in (0, half))
        negated = Scale(sources=(a,), scale=np.full(half, -1, np.float32), shift=np.zeros(half, np.float32))
        pairs = Add(sources=(a, Activation(sources=(Add(sources=(b, negated)),), kind="softplus")))
        x = Concat(sources=(pairs, Slice(sources=(x,), start=2 * half, stop=x.width))) if x.width % 2 else pairs
    return x
