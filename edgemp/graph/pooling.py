"""How noise is taken through pooling. The compiler and the reference must agree on it."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np

from edgemp.graph import neighbours
from edgemp.graph.channels import by_channel
from edgemp.graph.layers import Activation, Convolution, Dropout, Node, Pool, Scale
from edgemp.graph.network import Network
from edgemp.support.arrays import Table

_NEGLIGIBLE_CHANCE = 1e-4
_RISING = ("relu", "clip", "exp", "tanh", "sigmoid", "softsign", "softplus")
_RISING_IF_POSITIVE = ("leaky_relu", "elu")


@dataclass(frozen=True)
class Pooling:
    """This is a pool, with the layers directly ahead of it that its rule takes in."""

    pool: Pool
    source: Node
    dropout: Dropout | None
    rectified: bool
    """This is true if a ReLU comes ahead of that dropout."""
    noisy_layers: list[Node]
    """These carry noise to the `source`."""

    @classmethod
    def of(cls, network: Network, pool: Pool, known: Container[Node] = ()) -> "Pooling":
        """A dropout whose mask is `known` is no noise, and is not taken in."""
        source, rectified = pool.source, False
        dropout: Dropout | None = None
        if _drops_units(source) and source not in known and _has_one_user(network, source):
            dropout = source
            source = dropout.source
            is_relu = isinstance(source, Activation) and source.kind == "relu"
            if is_relu and pool.kind == "max" and _has_one_user(network, source):
                source, rectified = source.source, True
        return cls(pool, source, dropout, rectified, neighbours.noisy_layers_up_to(network, source))

    @property
    def taken_in(self) -> list[Node]:
        """The backward sweep passes over these layers."""
        return [self.dropout, self.dropout.source][: 1 + self.rectified] if self.dropout else []

    @property
    def shares_masks(self) -> bool:
        """Say whether windows overlap, so that one dropped unit moves several results together."""
        axes = zip(self.pool.windows, self.pool.dilation, strict=True)
        listed = [[start + tap * gap for start, count, _ in axis for tap in range(count)] for axis, gap in axes]
        return self.dropout is not None and any(len(set(positions)) < len(positions) for positions in listed)

    @property
    def correlation(self) -> float:
        """A maximum takes this much of each unit's variance to be common to its whole window.

        Neighbours read the same noises, and the more so if whole channels are dropped. The figures are from trials.
        """
        if any(map(neighbours.moves_whole_maps, self.noisy_layers)):
            return 0.6
        return 0.3 if any(map(_mixes_positions, self.noisy_layers)) else 0.0

    @property
    def residual_weight(self) -> float:
        """The backward sweep takes a maximum's own noise to be independent, and counts it this many times.

        Where neighbours are correlated, so are the maxima of other windows and channels. The figure is from trials.
        """
        return 2.0 if self.correlation and not self.dropout else 1.0

    @property
    def ranks(self) -> int:
        """Count a window's largest units that have a real chance of being the first that dropout keeps."""
        return 1 + math.ceil(math.log(_NEGLIGIBLE_CHANCE) / math.log(self.dropout.rate)) if self.dropout else 1

    @property
    def variance_factors(self) -> list[list[float]]:
        """For each axis and window of a mean, give the factor on the sum of its units' variances."""
        axes = zip(self.pool.windows, neighbours.correlations(self.noisy_layers), strict=True)
        return [
            [neighbours.variance_of_sum(by_distance, count) / divisor**2 for _, count, divisor in windows]
            for windows, by_distance in axes
        ]


def _mixes_positions(node: Node) -> bool:
    return isinstance(node, Pool) or (isinstance(node, Convolution) and node.kernel != (1, 1))


def _drops_units(node: Node) -> TypeGuard[Dropout]:
    return isinstance(node, Dropout) and not node.drops_channels


def _has_one_user(network: Network, node: Node) -> bool:
    return len(network.consumers[node]) == 1


def pools_first(network: Network) -> Network:
    """Return the same random function, with each pool moved ahead of the layers that it commutes with.

    A maximum then meets values that are nearly normal, and the layers that were moved have fewer units to work on.
    """
    shared: set[Node] = set()

    def move(old: Node, node: Node) -> Node:
        node = _moved_ahead(node, shared) if isinstance(node, Pool) else node
        if len(network.consumers[old]) > 1:
            shared.add(node)
        return node

    return network.rewritten(move)


def _moved_ahead(pool: Pool, shared: set[Node]) -> Node:
    layer = pool.source
    if layer in shared or not layer.sources:
        return pool
    ahead, is_maximum = layer.source, pool.kind == "max"
    if isinstance(layer, Dropout) and layer.masks == pool.channels:
        return replace(layer, sources=(_moved_ahead(replace(pool, sources=(ahead,)), shared),), channels=pool.channels)
    if is_maximum and _rises(layer) and not _follows_dropout(layer):
        return replace(layer, sources=(_moved_ahead(replace(pool, sources=(ahead,)), shared),))
    if is_maximum and isinstance(layer, Scale) and ahead not in shared:
        return _moved_ahead_of_scale(pool, layer, shared)
    return pool


def _moved_ahead_of_scale(pool: Pool, layer: Scale, shared: set[Node]) -> Node:
    """A scaling of whole channels, such as BatchNorm, must not keep a maximum from a dropout or an activation."""
    ahead, constants = layer.source, by_channel(np.stack([layer.scale, layer.shift]), pool.channels)
    if constants is None:
        return pool
    factors, shift = constants

    def scaled(source: Node, by: Table, plus: Table | float = 0.0) -> Scale:
        return replace(layer, sources=(source,), scale=np.resize(by, source.width), shift=np.resize(plus, source.width))

    def pooled(source: Node) -> Node:
        return _moved_ahead(replace(pool, sources=(source,)), shared)

    if isinstance(ahead, Dropout):  # Only the shift goes behind, so that a dropped unit is still a zero.
        return scaled(pooled(replace(ahead, sources=(scaled(ahead.source, factors),))), np.ones_like(factors), shift)
    if _rises(ahead) and not _follows_dropout(ahead):  # A negative factor makes the smallest input win.
        signs = np.where(factors < 0, -1, 1)
        winners = scaled(replace(pool, sources=(scaled(ahead.source, signs),)), signs)
        return scaled(replace(ahead, sources=(winners,)), factors, shift)
    return pool


def activations_into_pools(network: Network) -> Network:
    """Return the same random function, with a rising activation moved ahead of a maximum of dropped units.

    Such a maximum is often a zero, which no normal distribution describes. Ahead of it, the activation can be moved
    ahead of the dropout too.
    """

    def move(old: Node, node: Node) -> Node:
        if not _rises(node) or not isinstance(pool := node.source, Pool) or pool.kind != "max":
            return node
        if not _drops_units(pool.source) or not _has_one_user(network, old.source):
            return node
        return replace(pool, sources=(replace(node, sources=pool.sources),))

    return network.rewritten(move)


def _rises(node: Node) -> bool:
    if not isinstance(node, Activation):
        return False
    return node.kind in _RISING or (node.kind in _RISING_IF_POSITIVE and node.parameters[0] >= 0)


def _follows_dropout(node: Node) -> bool:
    while isinstance(node.source, Scale):
        node = node.source
    return _drops_units(node.source)
