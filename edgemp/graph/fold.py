"""Fold BatchNorm and constant scalings into neighbouring dense layers."""

from dataclasses import replace

import numpy as np

from edgemp.graph.layers import Dense, Node, Scale
from edgemp.graph.network import Network

# A shift that a dense layer magnifies beyond this is cancelling a large offset in the data, such as air pressure in
# pascals. It must be subtracted first, or float32 loses the signal.
_LARGEST_FOLDED_SHIFT = 16
# Folded weights get squared, so they must stay well inside float32's range.
_LARGEST_FOLDED_WEIGHT = 1e15


def fold_scalings(network: Network) -> Network:
    shared: set[Node] = set()

    def fold(old: Node, node: Node) -> Node:
        if isinstance(node, Scale):
            node = _into_source(node, node.source in shared)
        while isinstance(node, Dense) and (folded := _over_source(node)) is not None:
            node = folded
        if len(network.consumers[old]) > 1:
            shared.add(node)
        return node

    return network.rewritten(fold)


def _into_source(scale: Scale, source_is_shared: bool) -> Node:
    source = scale.source
    if source_is_shared:
        return scale
    if isinstance(source, Scale) and not source.shift.any() and (scale.scale == 1).all():
        return replace(source, shift=scale.shift)
    if not isinstance(source, Dense):
        return scale
    factors = scale.scale.astype(np.float64)
    return _with(source, factors[:, None] * source.weight, factors * source.bias + scale.shift) or scale


def _over_source(dense: Dense) -> Dense | None:
    scale = dense.source
    if not isinstance(scale, Scale):
        return None
    weight = dense.weight.astype(np.float64)
    if np.linalg.norm(weight * scale.shift, axis=1).max() > _LARGEST_FOLDED_SHIFT:
        return None
    return _with(replace(dense, sources=scale.sources), weight * scale.scale, weight @ scale.shift + dense.bias)


def _with(dense: Dense, weight: np.ndarray, bias: np.ndarray) -> Dense | None:
    if max(np.abs(weight).max(), np.abs(bias).max()) > _LARGEST_FOLDED_WEIGHT:
        return None
    return replace(dense, weight=weight, bias=bias)
