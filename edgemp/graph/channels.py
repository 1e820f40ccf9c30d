"""Find which units of a layer belong to one channel of a feature map."""

import numpy as np

from edgemp.graph.layers import Activation, Add, Convolution, Dropout, Formula, Gather, Node, Operation, Pool, Scale
from edgemp.graph.network import Network
from edgemp.support.arrays import Table


def has_feature_maps(network: Network) -> bool:
    return any(isinstance(node, Convolution | Pool) for node in network.nodes)


def channels_of(node: Node) -> int:
    """Unit u belongs to channel u % channels. In a layer that is no feature map, each unit is a channel."""
    while isinstance(node, Scale | Activation | Operation | Formula | Add | Dropout):
        node = node.source
    if isinstance(node, Convolution | Pool):
        return node.channels
    return len(node.offsets[-1]) if isinstance(node, Gather) and len(node.offsets) > 1 else node.width


def by_channel(values: Table, channels: int) -> Table | None:
    """Return each channel's value along the last axis, or None if the values differ from position to position."""
    first = values[..., :channels]
    return first if np.array_equal(values, np.tile(first, values.shape[-1] // channels)) else None
