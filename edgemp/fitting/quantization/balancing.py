"""Prepare a network for rounding: the same function, with weights of like size in every column of a dense layer."""

from collections import Counter
from dataclasses import replace

import numpy as np

from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Activation, Convolution, Dense, Dropout, LayerNorm, Node, Operation, Recurrence, Scale
from edgemp.graph.network import Network
from edgemp.graph.operations import LIMITED
from edgemp.graph.structure import downstream
from edgemp.support.arrays import Float64, as_float32


def balanced(network: Network, centres: dict[Node, Float64]) -> Network:
    """Move each column's size into the layer's input, and centre raw inputs. `centres` has each layer's mean input.

    An input's size then says how much it adds to the results, so the inputs that matter get the operand's bits.
    """
    raw: set[Node] = {network.input}
    fixed: set[Node] = set()  # These have several readers, or share their weights, so they cannot be scaled.
    uses = Counter(layer.weights_key for layer in network.every(Weighted))

    def balance(old: Node, node: Node) -> Node:
        shares_weights = isinstance(old, Weighted) and uses[old.weights_key] > 1
        if isinstance(node, Dense) and not shares_weights and not is_delicate(network, old):
            node = _balanced_layer(node, centres[old] if old.source in raw else None, fixed)
        elif not isinstance(node, LayerNorm | Recurrence | Convolution) and raw.intersection(old.sources):
            raw.add(old)
        if shares_weights or len(network.consumers[old]) > 1:
            fixed.add(node)
        return node

    return network.rewritten(balance)


def is_delicate(network: Network, layer: Node) -> bool:
    """Tell whether a layer only picks or sums, as of angles, or must stay positive for a root. Int8 would spoil it."""
    weight, bias = layer.arrays["weight"], layer.arrays["bias"]
    if ((weight == 0) | (np.abs(weight) == np.abs(weight).max(1, keepdims=True))).all():
        return True
    later = (node.kind for node in downstream(network, [layer]) if isinstance(node, Operation))
    return bool(weight.min() >= 0 and bias.min() >= 0 and not LIMITED.isdisjoint(later))


def _balanced_layer(layer: Dense, centre: Float64 | None, fixed: set[Node]) -> Dense:
    """Raw inputs, which have a `centre`, get a scaling of their own. Other sources must take the sizes for free."""
    weight = layer.weight.astype(np.float64)
    sizes = _column_sizes(weight)
    factors = sizes * weight.any(0)  # An input that the layer ignores, such as a clock, becomes 0.
    if centre is None:
        source, bias = _times(layer.source, factors, fixed), layer.bias
    else:
        source = _scale(layer.source, factors, -factors * centre)
        bias = as_float32(layer.bias + weight @ centre, "bias")
    if source is None:
        return layer
    return replace(layer, sources=(source,), weight=as_float32(weight / sizes, "weight"), bias=bias)


def _times(node: Node, factors: Float64, fixed: set[Node]) -> Node | None:
    """Return a node that gives this one's result times `factors`, if the layers ahead can take them at no cost."""
    if node in fixed:
        return None
    if isinstance(node, Dense):
        return node.scaled(factors)
    if isinstance(node, Scale):
        return _scale(node.source, factors * node.scale, factors * node.shift, node.name)
    if isinstance(node, Dropout) or (isinstance(node, Activation) and node.kind in ("relu", "leaky_relu")):
        source = _times(node.source, factors, fixed)
        return source and replace(node, sources=(source,))
    return None


def _scale(source: Node, scale: Float64, shift: Float64, name: str = "") -> Scale:
    return Scale(name=name, sources=(source,), scale=as_float32(scale, "scale"), shift=as_float32(shift, "shift"))


def _column_sizes(weight: Float64) -> Float64:
    """Divided by these, every column fills the range of int8, whatever its input's units. Their median is 1."""
    sizes = _largest(weight, 0)
    sizes = _largest(weight / _largest(weight / sizes, 1)[:, None], 0)
    return np.asarray(sizes / np.median(sizes))


def _largest(weight: Float64, axis: int) -> Float64:
    """Where all the weights are 0 any size serves, so a typical one stands in."""
    sizes = np.abs(weight).max(axis)
    return np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)
