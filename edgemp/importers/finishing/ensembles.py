"""Take a model's members apart, and put several networks together as one ensemble."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.graph.feature_maps import Convolution, Gather, Pool
from edgemp.graph.layers import Concat, Dense, Dropout, Ensemble, Input, LayerNorm, Node, Recurrence, Slice, Softmax
from edgemp.graph.network import Network
from edgemp.importers.building.selection import SELECTION, picked
from edgemp.importers.capture import AS_BUILT, Shape, Weights
from edgemp.support.arrays import Float64

Positions = NDArray[np.int64]

_STACK = "Return torch.stack(outputs) from forward, or give the members as a list."


def listed(model: Any, weights: Any) -> list[tuple[Any, Weights]]:
    """Pair each model with its weights. One model with several files of weights stands for as many members."""
    is_list = isinstance(model, list | tuple) or type(model).__name__ == "ModuleList"  # A ModuleList cannot be called.
    models = list(model) if is_list else [model]
    if not models:
        raise EdgempError("The list of models is empty. Give one, or an ensemble's members.")
    if weights is None or weights is AS_BUILT:
        return [(each, weights) for each in models]
    files = [weights] if isinstance(weights, str | os.PathLike) else list(weights)
    if not files or len(models) not in (1, len(files)):
        raise EdgempError(f"There are {len(models)} models and {len(files)} files of weights. Give one for each.")
    return list(zip(models * len(files), files, strict=False))


def joined(members: list[Network]) -> Network:
    if len(members) == 1:
        return members[0]
    x = members[0].input
    shared = (member.rewritten(lambda _, node: x if isinstance(node, Input) else node) for member in members)
    return Network(Ensemble(sources=tuple(member.output for member in shared)))


@contextmanager
def naming(number: int, count: int) -> Iterator[None]:
    """Say which of several models an error is about."""
    try:
        yield
    except EdgempError as error:
        if count > 1:
            error.args = (f"Member {number} of the ensemble: {error}",)
        raise


def check_alike(first: Network, other: Network) -> None:
    ours, theirs = ((network.input.width, network.output.width) for network in (first, other))
    if ours != theirs:
        raise EdgempError(
            f"It has {theirs[0]} inputs and {theirs[1]} outputs, but member 0 has {ours[0]} and {ours[1]}."
            " All the members need the same inputs and outputs."
        )


def check_distinct(members: list[Network], outputs: list[Float64]) -> None:
    """A member that is there twice agrees with itself, which makes the ensemble look surer than it is."""
    for (first, ours), (second, theirs) in combinations(enumerate(outputs), 2):
        room = 0.1 if _are_rounded_copies(members[first], members[second]) else 1e-5
        if ours.std(0).any() and np.allclose(ours, theirs, rtol=0, atol=room * ours.std(0) + 1e-30):
            raise EdgempError(
                f"Members {first} and {second} of the ensemble give the same outputs, so their spread would say"
                " nothing. Give each member once, and check that each has its own weights."
            )


def _are_rounded_copies(*pair: Network) -> bool:
    """Tell whether the weights differ by no more than saving them in half precision would make them."""
    ours, theirs = ([array for node in each.nodes for array in node.arrays.values()] for each in pair)
    is_alike = [array.shape for array in ours] == [array.shape for array in theirs]
    return bool(ours) and is_alike and all(map(partial(np.allclose, rtol=2**-8, atol=1e-7), ours, theirs))


def taken_apart(network: Network, shapes: list[Shape] | None) -> list[tuple[Network, Positions]]:
    """Return each member, and its positions in the output. `shapes` is given if the outputs' first axis is members."""
    if shapes is None:
        return [(network, np.arange(network.output.width))]
    return [(_part_of(network, positions), positions) for positions in _member_outputs(network, shapes)]


def _member_outputs(network: Network, shapes: list[Shape]) -> Positions:
    """Return a row for each member, of its positions in the network's output. `shapes` lack the batch axis."""
    starts = np.cumsum([0, *map(math.prod, shapes)])
    parts = [np.arange(*ends).reshape(shape or 1) for ends, shape in zip(pairwise(starts), shapes, strict=True)]
    leading = _along(parts, 0)
    if leading is None:
        raise EdgempError(
            "With ensemble=True, each output needs a leading axis of two or more members, but without the batch axis"
            f" their shapes are {shapes}. {_STACK}"
        )
    others = {"lie along the last axis": _along(parts, -1), "be the separate outputs": None}
    if len(parts) > 1 and len(set(shapes)) == 1:
        others["be the separate outputs"] = starts[:-1, None] + np.arange(parts[0].size)
    for where, positions in others.items():
        if positions is not None and _share_no_weights(network, positions) and not _share_no_weights(network, leading):
            raise EdgempError(f"The members seem to {where}, but they need a leading axis. {_STACK}")
    return leading


def _part_of(network: Network, outputs: Positions) -> Network:
    """Return the network that gives these outputs alone, with only the units that they need."""
    needed: dict[Node, list[Positions]] = defaultdict(list, {network.output: [outputs]})
    kept: dict[Node, Positions] = {}
    for node in reversed(network.nodes):
        if node in needed:
            kept[node] = np.arange(node.width) if _stays_whole(node) else np.unique(np.concatenate(needed[node]))
            for source, units in _reads(node, kept[node]):
                needed[source].append(units)

    new: dict[Node, Node] = {}

    def taken(node: Node, units: Positions) -> Node:
        return _joined_flat(picked(new[node], np.searchsorted(kept[node], units)))

    for node, units in reversed(kept.items()):
        sources = [taken(*read) for read in _reads(node, units)]
        new[node] = _joined_flat(sources) if _only_moves(node) else _restricted(node, units, tuple(sources))
    return Network(taken(network.output, outputs))


def _along(parts: list[Positions], axis: int) -> Positions | None:
    if len({part.shape[axis] for part in parts}) > 1 or (count := parts[0].shape[axis]) < 2:
        return None
    return np.hstack([np.moveaxis(part, axis, 0).reshape(count, -1) for part in parts])


def _share_no_weights(network: Network, outputs: Positions) -> bool:
    return sum(_part_of(network, positions).multiply_adds for positions in outputs) <= network.multiply_adds


def _stays_whole(node: Node) -> bool:
    """Tell whether a node cannot be cut down to some of its units."""
    is_of_a_map = isinstance(node, Convolution | Pool) or (isinstance(node, Dropout) and node.drops_channels)
    return is_of_a_map or isinstance(node, Input | LayerNorm | Softmax | Gather | Recurrence)


def _only_moves(node: Node) -> bool:
    if isinstance(node, Dense) and node.name.partition("#")[0] == SELECTION:  # A user's layer may have that name too.
        return np.array_equal(node.weight, node.weight.argmax(1)[:, None] == np.arange(node.source.width))
    return isinstance(node, Concat | Slice)


def _reads(node: Node, units: Positions) -> list[tuple[Node, Positions]]:
    """List the sources' units that these units of a node are made from. `units` is sorted."""
    if isinstance(node, Concat):
        inside = (
            (part, units[(units >= start) & (units < start + part.width)] - start) for part, start in node.parts()
        )
        return [(part, own) for part, own in inside if own.size]
    if isinstance(node, Slice):
        return [(node.source, units + node.start)]
    if _stays_whole(node):
        return [(source, np.arange(source.width)) for source in node.sources]
    if isinstance(node, Dense):
        return [(node.source, node.weight[units].argmax(1) if _only_moves(node) else np.arange(node.source.width))]
    return [(source, units) for source in node.sources]


def _restricted(node: Node, units: Positions, sources: tuple[Node, ...]) -> Node:
    if _stays_whole(node):
        return replace(node, sources=sources) if sources else node
    by_unit: dict[str, Any] = {
        name: array[units] if isinstance(node, Dense) else array[..., units] for name, array in node.arrays.items()
    }
    return replace(node, sources=sources, **by_unit)


def _joined_flat(nodes: list[Node]) -> Node:
    """Join without nesting, because a softmax must stay a direct part of the output."""
    parts = tuple(part for node in nodes for part in (node.sources if isinstance(node, Concat) else [node]))
    return nodes[0] if len(nodes) == 1 else Concat(sources=parts)
