"""Run the network itself: with dropout off, or under given masks."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import assert_never

from edgemp.graph import layers
from edgemp.graph.layers import Dropout, Node, as_layer
from edgemp.graph.network import Network
from edgemp.reference import feature_maps
from edgemp.support.arrays import Float64, Table

_VALUES_AT_ONCE = 2**24


def rows_at_once(network: Network, most: int, copies: int = 1) -> int:
    """Return how many rows, up to `most`, keep `copies` of every layer's values in a modest amount of memory."""
    values = sum(node.width for node in network.nodes)
    values += sum(each.length * node.width for each in network.every(layers.Recurrence) for node in each.cell.nodes)
    return max(1, min(most, _VALUES_AT_ONCE // (copies * values)))


Drop = Callable[[Dropout, Float64], Float64]


def _keep_all(_: Dropout, values: Float64) -> Float64:
    return values


def plain(network: Network, rows: ArrayLike, starts: Iterable[int] = ()) -> Float64:
    """Return the outputs (n, k) for inputs (n, d), with dropout off. `starts` is as for `with_states`."""
    leaves = with_states(network, np.asarray(rows), starts)
    if leaves.ndim != 2 or len(leaves) <= (step := rows_at_once(network, len(leaves))):
        return one_call(network, leaves)[network.output]
    parts = (leaves[at : at + step] for at in range(0, len(leaves), step))
    return np.concatenate([one_call(network, part)[network.output] for part in parts])


def run(network: Network, rows: ArrayLike, drop: Drop) -> Float64:
    return every_value(network, rows, drop)[network.output]


def every_value(
    network: Network, rows: ArrayLike, drop: Drop = _keep_all, starts: Iterable[int] = ()
) -> dict[Node, Float64]:
    return one_call(network, with_states(network, np.asarray(rows), starts), drop)


def with_states(network: Network, rows: Table, starts: Iterable[int] = ()) -> Table:
    """Follow each row by the states that it meets with dropout off. They are fresh at the first row and at `starts`."""
    if not network.has_state:
        return rows
    states, fresh = np.zeros((len(rows) + 1, sum(state.width for state in network.states))), set(starts)
    for at, x in enumerate(rows):
        if at in fresh:
            states[at] = 0
        values = one_call(network, np.r_[x, states[at]])
        following = next_states(network, values)
        states[at + 1] = following if is_finite(x, values[network.output], following) else states[at]
    return np.hstack([rows, states[:-1]])


def one_call(network: Network, leaves: ArrayLike, drop: Drop = _keep_all) -> dict[Node, Float64]:
    """Return every node's values, from the network's leaves side by side."""
    values = by_leaf(network, np.asarray(leaves, np.float64))
    for node in network.nodes[len(values) :]:
        sources = [values[source] for source in node.sources]
        values[node] = drop(node, sources[0]) if isinstance(node, Dropout) else apply(node, *sources)
    return values


def by_leaf(network: Network, leaves: Float64) -> dict[Node, Float64]:
    ends = np.cumsum([leaf.width for leaf in network.leaves])[:-1]
    return dict(zip(network.leaves, np.split(leaves, ends, -1), strict=True))


def next_states(network: Network, values: dict[Node, Float64]) -> Float64:
    return np.concatenate([values[update] for update in network.updates.values()], -1)


def is_finite(*arrays: Table) -> bool:
    with np.errstate(over="ignore"):
        return all(np.isfinite(array.astype(np.float32)).all() for array in arrays)


def time_steps(layer: layers.Recurrence, x: Float64) -> list[Float64]:
    """Split a sequence into its time steps, in the order in which `layer` takes them."""
    return np.split(x, layer.length, -1)[:: -1 if layer.reverse else 1]


def kept_steps(layer: layers.Recurrence, results: list[Float64]) -> Float64:
    """Join the results that `layer` keeps, from a list in the order in which they were computed."""
    return np.concatenate(results[:: -1 if layer.reverse else 1], -1) if layer.every_step else results[-1]


def cell_leaves(layer: layers.Recurrence, x: Float64) -> Float64:
    """Return what the cell reads, with a first axis of time steps in the order in which they are computed."""
    cell, leaves = layer.cell, []
    states = np.zeros((*x.shape[:-1], sum(state.width for state in cell.states)))
    for step in time_steps(layer, x):
        leaves.append(np.concatenate([step, states], -1))
        states = next_states(cell, one_call(cell, leaves[-1]))
    return np.array(leaves)


def apply(node: Node, x: Float64, *others: Float64) -> Float64:
    """Return what a node gives with dropout off, along the last axis."""
    match layer := as_layer(node):
        case layers.Input() | layers.State() | layers.Dropout():
            return x
        case layers.Recurrence():
            return kept_steps(layer, [one_call(layer.cell, each)[layer.cell.output] for each in cell_leaves(layer, x)])
        case layers.Dense():
            return x @ layer.weight.T + layer.bias
        case layers.Convolution():
            return feature_maps.convolved(layer, layer.weight, x) + np.resize(layer.bias, layer.width)
        case layers.Pool():
            return feature_maps.pooled(layer, x)
        case layers.Gather():
            return feature_maps.taken(x, layer.index(), layer.fill)
        case layers.Scale():
            return np.asarray(x * layer.scale + layer.shift)
        case layers.Activation():
            return layer(x)
        case layers.Operation():
            return layer(x, *others)
        case layers.Formula():  # One unit outside its domain fails the row, whether or not an output reads it.
            values = layer(x, *others)
            return np.where(np.isnan(values).any(-1, keepdims=True), np.nan, values)
        case layers.LayerNorm():
            deviations = x - layer.centred * x.mean(-1, keepdims=True)
            spread = np.sqrt((deviations**2).mean(-1, keepdims=True) + layer.epsilon)
            return np.asarray(deviations / np.maximum(spread + layer.margin, layer.floor) * layer.gain + layer.shift)
        case layers.Add():
            return x + others[0]
        case layers.Ensemble():
            return np.asarray(np.mean([x, *others], 0))
        case layers.Concat():
            return np.concatenate([x, *others], -1)
        case layers.Slice():
            return x[..., layer.start : layer.stop]
        case layers.Softmax():
            logarithm: Float64 = x - np.logaddexp.reduce(x, -1, keepdims=True)
            return logarithm if layer.log else np.exp(logarithm)
        case _:
            assert_never(layer)
