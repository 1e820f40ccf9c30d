"""Make the nodes that pick and reorder units, and tell which nodes are feature maps."""

import math
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from edgemp.graph.feature_maps import Convolution, Pool
from edgemp.graph.layers import Dense, Node, Slice
from edgemp.graph.windows import gathered

Positions = NDArray[np.int64]

SELECTION = "select"
"""This is the name of a dense layer that only picks units."""

_MAX_SLICES = 8
_MAX_DENSE_SELECTION = 256


class FeatureMaps:
    """A node is a feature map from a convolution or a pool with several positions, up to the next dense layer."""

    def __init__(self) -> None:
        self.holds = cache(self._holds)

    def _holds(self, node: Node) -> bool:
        if isinstance(node, Convolution | Pool):
            return math.prod(node.output_size) > 1
        return not isinstance(node, Dense) and any(map(self.holds, node.sources))


def picked(owner: Node, positions: Positions) -> list[Node]:
    """Return nodes that hold these units of `owner`, side by side."""
    breaks = np.diff(positions) != 1
    if breaks.sum() < _MAX_SLICES and len(np.unique(positions)) == len(positions):
        spans = [(int(positions[run.start]), int(positions[run.stop - 1]) + 1) for run in runs(breaks)]
        if spans == [(0, owner.width)]:
            return [owner]
        return [Slice(sources=(owner,), start=start, stop=stop) for start, stop in spans]
    if max(len(positions), owner.width) > _MAX_DENSE_SELECTION:
        return [gathered(owner, with_axes(positions))]
    picks = (positions[:, None] == np.arange(owner.width)).astype(np.float32)
    return [Dense(name=SELECTION, sources=(owner,), weight=picks, bias=np.zeros(len(picks), np.float32))]


def with_axes(index: Positions) -> Positions:
    """Fold a flat index into rows that differ only by an offset, if it has such rows, so that its tables are short."""
    count = index.size
    if index.ndim == 1 and index.min() >= 0:
        short = [length for length in range(math.isqrt(count), 1, -1) if count % length == 0]
        for length in (each for side in short for each in (count // side, side)):
            rows = index.reshape(-1, length)
            if (rows - rows[:, :1] == rows[0] - rows[0, 0]).all():
                return rows
    return index


def runs(breaks: NDArray[np.bool_]) -> list[slice]:
    """Split a sequence wherever `breaks` says that an element differs from the one before it."""
    edges = [0, *(np.flatnonzero(breaks) + 1), len(breaks) + 1]
    return [slice(start, stop) for start, stop in pairwise(edges)]
