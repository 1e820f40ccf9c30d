"""Fold BatchNorm and constant scalings into the layers ahead of them. What is folded follows from shapes alone.

A scaling is never folded into the dense layer after it: its shift may cancel a large offset, such as air pressure in
pascals, which must be subtracted first or float32 loses the signal.
"""

import numpy as np

from edgemp.graph.layers import Dense, Node, Scale
from edgemp.graph.network import Network


def fold_scalings(network: Network) -> Network:
    shared: set[Node] = set()

    def fold(old: Node, node: Node) -> Node:
        if isinstance(node, Scale) and isinstance(dense := node.source, Dense) and dense not in shared:
            node = dense.scaled(node.scale.astype(np.float64), node.shift)
        if len(network.consumers[old]) > 1:
            shared.add(node)
        return node

    return network.rewritten(fold)
