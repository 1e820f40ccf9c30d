"""Choose the hidden layer that a new guard watches. A saved guard holds its own choice."""

from edgemp.graph import structure
from edgemp.graph.channels import channels_of
from edgemp.graph.layers import Convolution, Dense, Dropout, Gather, Node, Pool, Recurrence, Scale
from edgemp.graph.network import Network

_WIDEST_MAP = 2_048  # A wider feature map is summed over its positions, which keeps the guard's tables small.


def chosen(trunk: Network) -> tuple[int, int]:
    """Return the layer's place among `structure.readable_layers`, and how many positions are summed."""
    node = _features(trunk) or _last_wide_layer(trunk)
    positions = node.width // channels_of(node) if node.width > _WIDEST_MAP else 1
    return structure.readable_layers(trunk).index(node), positions


def _last_wide_layer(trunk: Network) -> Node:
    """Take what the last dense layer reads, unless that is no wider than the output."""
    candidates = [trunk.input, *map(_read_by, trunk.every(Dense))]
    wide = [node for node in candidates if node is not trunk.input and node.width > trunk.output.width]
    return (wide or candidates)[-1]


def _features(trunk: Network) -> Node | None:
    """Take what a window or an image has become when it enters the head, which discards much that is strange."""
    maps = [node for node in trunk.nodes if isinstance(node, Convolution | Pool | Recurrence)]
    if not maps:
        return None
    later = structure.downstream(trunk, maps[-1:])
    in_head = [_read_by(dense) for dense in trunk.every(Dense) if dense in later]
    if in_head:
        return next((node for node in in_head if _carries_everything(trunk, node)), in_head[-1])
    in_maps = [node for node in map(_read_by, trunk.every(Convolution)) if node is not trunk.input]
    return (in_maps or maps)[-1]


def _read_by(layer: Node) -> Node:
    node = layer.source
    while isinstance(node, Dense | Scale | Dropout | Gather):
        node = node.source
    return node


def _carries_everything(trunk: Network, layer: Node) -> bool:
    """Say whether no input reaches the output by a way around `layer`."""
    around = {trunk.input}
    for node in trunk.nodes:
        if node is not layer and around.intersection(node.sources):
            around.add(node)
    return trunk.output not in around
