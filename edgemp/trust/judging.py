"""The form in which a bundle is compared with Monte Carlo."""

from dataclasses import replace

import numpy as np

from edgemp.bundle import Bundle
from edgemp.graph import structure
from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Add, Concat, Dropout, Ensemble, Node, Scale, Slice
from edgemp.graph.network import Network


def as_judged(bundle: Bundle, sensor_noise: bool) -> Bundle:
    """Return a bundle with the same variances, before any calibration or softmax, and no offsets on its outputs.

    A confident class's probability varies only under rare masks, which no affordable run sees. An offset changes no
    variance, but it rounds float32 samples: at 1e6 they are 0.06 apart.
    """
    logits, _ = structure.split_softmax(bundle.network)
    noisy = structure.downstream(logits, [logits.input] if sensor_noise else logits.every(Dropout))
    return replace(bundle, network=_without_offsets(logits, noisy), guard=None, calibration=None)


def _without_offsets(network: Network, noisy: set[Node]) -> Network:
    tail: set[Node] = set()
    for node in reversed(network.nodes):
        if all(user in tail and isinstance(user, Scale | Add | Concat | Slice) for user in network.consumers[node]):
            tail.add(node)

    def centred(old: Node, node: Node) -> Node:
        if old not in tail:
            return node
        if isinstance(node, Ensemble):  # Only what the members have in common is an offset.
            ends = [end for end in node.sources if isinstance(end, Scale)]
            lowered = tuple(replace(end, shift=end.shift - ends[0].shift) for end in ends)
            return replace(node, sources=lowered) if len(ends) == len(node.sources) else node
        if isinstance(node, Scale):
            return replace(node, shift=np.zeros_like(node.shift))
        if isinstance(node, Weighted):
            return replace(node, bias=np.zeros_like(node.bias))
        varying = [new for new, source in zip(node.sources, old.sources, strict=True) if source in noisy]
        is_offset = isinstance(node, Add) and len(varying) == 1  # One example is a state plus its change.
        return structure.passed_on(varying[0]) if is_offset else node

    return network.rewritten(centred)
