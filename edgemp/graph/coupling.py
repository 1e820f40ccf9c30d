"""Find where the two operands of a product, a maximum or a minimum come from one layer, and so covary."""

from dataclasses import dataclass

import numpy as np

from edgemp.graph.channels import has_feature_maps
from edgemp.graph.layers import Concat, Dense, Dropout, Node, Scale, Slice, is_curve
from edgemp.graph.network import Network
from edgemp.support.arrays import Float64

# The search takes memory that grows with the square of the width, so wider operands count as independent.
_WIDEST, _WIDEST_AMONG_MAPS = 16_384, 1_024


@dataclass(frozen=True)
class Coupling:
    """The covariance is the sum of `weights[origin]` @ that origin's variances, times the slope of each gate."""

    weights: dict[Node, Float64]
    gates: list[Node]


def coupling(network: Network, pair: Node) -> Coupling:
    if pair.width > (_WIDEST_AMONG_MAPS if has_feature_maps(network) else _WIDEST):
        return Coupling({}, [])
    gates: list[Node] = []
    bases = []
    for node in pair.sources:
        while (is_curve(node) or isinstance(node, Scale | Dropout)) and len(network.consumers[node]) == 1:
            gates.append(node)
            node = node.source
        bases.append(node)
    left, right = (_slopes_in_origins(network, base) for base in bases)
    weights = {origin: left[origin] * right[origin] for origin in left if origin in right}
    return Coupling({origin: matrix for origin, matrix in weights.items() if matrix.any()}, gates)


def _slopes_in_origins(network: Network, base: Node) -> dict[Node, Float64]:
    """Write `base` as a linear function of the nearest nodes whose units are taken to be independent."""
    slopes: dict[Node, Float64] = {base: np.eye(base.width)}
    for node in reversed(network.nodes):
        if node not in slopes or not isinstance(node, Dense | Scale | Slice | Concat):
            continue
        after = slopes.pop(node)
        match node:
            case Dense():
                before = [node.weight.astype(np.float64) if node is base else after @ node.weight]
            case Scale():
                before = [after * node.scale]
            case Slice():
                before = [np.pad(after, ((0, 0), (node.start, node.source.width - node.stop)))]
            case Concat():
                before = [after[:, start : start + part.width] for part, start in node.parts()]
        for source, part in zip(node.sources, before, strict=True):
            slopes[source] = part + slopes.get(source, 0)
    return slopes
