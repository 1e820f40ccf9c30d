"""Fold BatchNorm and constant scalings into the layers ahead of them.

A scaling is never folded into the dense layer after it: its shift may cancel a large offset, such as air pressure in
pascals, which must be subtracted first or float32 loses the signal.
"""

import numpy as np

from edgemp.graph.channels import by_channel
from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Convolution, Node, Scale
from edgemp.graph.network import Network


def fold_into_convolutions(network: Network) -> Network:
    """A saved scaling has a value for each unit, so a feature map's is best folded before it is saved."""
    return fold_scalings(network, Convolution)


def fold_scalings(network: Network, into: type[Weighted] = Weighted) -> Network:
    shared: set[Node] = set()

    def fold(old: Node, node: Node) -> Node:
        if isinstance(node, Scale) and isinstance(layer := node.source, into) and layer not in shared:
            by_row = by_channel(np.stack([node.scale, node.shift]), len(layer.weight))
            if by_row is not None:
                node = layer.scaled(by_row[0].astype(np.float64), by_row[1])
        if len(network.consumers[old]) > 1:
            shared.add(node)
        return node

    return network.rewritten(fold)
