"""The layers that a correction reads. The bundle, the compiler and the reference must agree on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgemp.graph import structure
from edgemp.graph.layers import Activation, Dropout, Node, is_curve
from edgemp.graph.network import Network
from edgemp.methods import Traits

_UNBOUNDED_SLOPES = ("exp", "square")

# Instructions of a scalar core, as counted on an emulated Cortex-M4F.
_PER_MULTIPLY_ADD, _PER_ACTIVATION, _PER_CORRECTION = 2.7, 85, 250
_PER_FEATURE = {1: 7, 2: 9, 3: 11, 8: 13, 16: 26, 24: 39}
"""By rank. Eight weights load at once, so the ranks from 4 to 7 would cost more than 8 does."""
_AFFORDABLE_SHARE = 0.2


@dataclass(frozen=True)
class Sources:
    traits: Traits
    """Of the sweep that is read. A method that mixes several sweeps gets a forward one besides."""
    units: Sequence[Node]
    """Each unit gives a feature: an activation's slope, or the mean that goes into a dropout."""
    shares: Sequence[Node]
    """Each gives a share of each output's variance, as the backward sweep finds it."""
    parts: int
    """Those shares, and the forward sweep's variance where the method has a better one."""
    rank: int
    """How many sums of the features the method can afford."""

    @classmethod
    def of(cls, trunk: Network, traits: Traits, sensor_noise: bool) -> "Sources":
        """`trunk` is the network as it is swept. `sensor_noise` is that of the bundle, never that of a call."""
        noisy = structure.downstream(trunk, [trunk.input] if sensor_noise else trunk.every(Dropout))
        sites = [node for node in trunk.nodes if node in noisy and (is_curve(node) or isinstance(node, Dropout))]
        curves = list(filter(is_curve, sites))
        swept = traits.correlated and not (traits.skewed and structure.input_cases(trunk))
        blocks = structure.droq_blocks(trunk, None) if swept else {}
        unbounded = [node for node in curves if not isinstance(node, Activation) or node.kind in _UNBOUNDED_SLOPES]
        units = [node for node in sites if node not in blocks and node not in unbounded]
        shares = [node for node in sites if swept and curves and (node not in blocks or node in curves)]

        sweeps = 1 + traits.correlated * trunk.output.width / 2
        cost = sweeps * _PER_MULTIPLY_ADD * trunk.multiply_adds + _PER_ACTIVATION * sum(node.width for node in curves)
        reads = sum(node.width for node in units) + 2 * trunk.output.width
        useful = [rank for rank in _PER_FEATURE if rank < trunk.output.width + 16]
        room = _AFFORDABLE_SHARE * cost - _PER_CORRECTION
        rank = max((rank for rank in useful if reads * _PER_FEATURE[rank] <= room), default=1)
        return cls(traits if swept else Traits(), units, shares, len(shares) + traits.correlated, rank)

    @property
    def width(self) -> int:
        return sum(node.width for node in self.units)

    @property
    def dropouts(self) -> int:
        return sum(isinstance(node, Dropout) for node in self.units)
