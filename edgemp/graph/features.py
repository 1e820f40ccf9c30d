"""The layers that a correction reads. The bundle, the compiler and the reference must agree on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.channels import channels_of
from edgemp.graph.layers import Activation, Dropout, Node, Pool, is_curve
from edgemp.graph.network import Network
from edgemp.graph.pooling import Pooling
from edgemp.methods import Traits

_UNBOUNDED_SLOPES = ("exp", "square")

# These are instructions of a scalar core, as counted on an emulated Cortex-M4F.
_PER_MULTIPLY_ADD, _PER_ACTIVATION, _PER_CORRECTION = 2.7, 85, 250
_PER_FEATURE = {1: 7, 2: 9, 3: 11, 8: 13, 16: 26, 24: 39}
"""The key is the rank. Eight weights load at once, so the ranks from 4 to 7 would cost more than 8 does."""
_AFFORDABLE_SHARE = 0.2


@dataclass(frozen=True)
class Reads:
    """A correction saves what it reads, as positions among `noise_sites`, so that a later choice cannot change it."""

    units: tuple[int, ...]
    shares: tuple[int, ...]
    backward: bool
    """If this is true, the correction reads the method's own two sweeps, and otherwise a forward sweep alone."""
    forward_variance: bool = True
    """If this is true, it also reads the forward sweep's variance, where the method has a better one."""

    def __post_init__(self) -> None:
        for name in ("units", "shares"):
            object.__setattr__(self, name, tuple(getattr(self, name)))


def noise_sites(trunk: Network, sensor_noise: bool) -> list[Node]:
    """List the dropouts, and the activations that noise reaches. Saved positions rely on this order."""
    noisy = structure.noisy_nodes(trunk, sensor_noise)
    return [node for node in trunk.nodes if node in noisy and (is_curve(node) or isinstance(node, Dropout))]


@dataclass(frozen=True)
class Sources:
    reads: Reads
    traits: Traits
    """These describe the sweep that is read. A method that mixes several sweeps gets a forward one besides."""
    units: Sequence[Node]
    """Each unit gives a feature: an activation's slope, or the mean that goes into a dropout."""
    shares: Sequence[Node]
    """Each gives a share of each output's variance, as the backward sweep finds it."""
    parts: int
    """This counts those shares, and the forward sweep's variance where the method has a better one."""
    rank: int
    """The method can afford this many sums of the features."""

    @classmethod
    def of(cls, trunk: Network, traits: Traits, sensor_noise: bool, reads: Reads | None = None) -> "Sources":
        """Find the layers that a saved correction `reads`, or choose them for a new one.

        `trunk` is the network as it is swept. `sensor_noise` is that of the bundle, never that of a call.
        """
        sites = noise_sites(trunk, sensor_noise)
        reads = reads or _chosen(trunk, traits, sites)
        if not all(type(at) is int and 0 <= at < len(sites) for at in reads.units + reads.shares):
            raise EdgempError("The correction reads a layer that the network lacks. Refine the bundle again.")
        units, shares = [sites[at] for at in reads.units], [sites[at] for at in reads.shares]
        rank = _affordable_rank(trunk, traits, sites, units)
        parts = len(shares) + (traits.correlated and reads.forward_variance)
        return cls(reads, traits if reads.backward else Traits(), units, shares, parts, rank)

    @property
    def widths(self) -> list[int]:
        """A feature map gives one feature for each channel, which is the sum over its positions."""
        return list(map(channels_of, self.units))

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def dropouts(self) -> int:
        return sum(isinstance(node, Dropout) for node in self.units)


def _chosen(trunk: Network, traits: Traits, sites: list[Node]) -> Reads:
    backward = traits.correlated and not (traits.skewed and structure.input_cases(trunk))
    blocks = structure.droq_blocks(trunk, None) if backward else {}
    units = [at for at, node in enumerate(sites) if node not in blocks and _is_bounded(node)]
    pooled = {node for pool in trunk.every(Pool) for node in Pooling.of(trunk, pool).taken_in}
    seen = structure.upstream([trunk.output]) - pooled
    shares = [at for at, node in enumerate(sites) if node in seen and (node not in blocks or is_curve(node))]
    has_shares = backward and any(map(is_curve, sites))
    if _is_lean(trunk, traits):
        return Reads(tuple(units), (), backward, forward_variance=False)
    return Reads(tuple(units), tuple(shares) if has_shares else (), backward)


def _is_lean(trunk: Network, traits: Traits) -> bool:
    """In int8, `adjoint` is the quick accurate method. It leaves little to correct, so its correction is kept cheap."""
    return trunk.precision == "int8" and traits.correlated and not traits.skewed


def _is_bounded(site: Node) -> bool:
    """A feature that can grow without bound would make the correction wild on a new input."""
    return isinstance(site, Dropout) or (isinstance(site, Activation) and site.kind not in _UNBOUNDED_SLOPES)


def _affordable_rank(trunk: Network, traits: Traits, sites: list[Node], units: list[Node]) -> int:
    outputs = trunk.output.width
    sweeps = 1 + traits.correlated * outputs / 2
    activations = sum(node.width for node in sites if is_curve(node))
    cost = sweeps * _PER_MULTIPLY_ADD * trunk.multiply_adds + _PER_ACTIVATION * activations
    room = _AFFORDABLE_SHARE * cost - _PER_CORRECTION
    features = sum(map(channels_of, units)) + 2 * outputs
    useful = [rank for rank in _PER_FEATURE if rank < outputs + 16]
    rank = max((rank for rank in useful if features * _PER_FEATURE[rank] <= room), default=1)
    if _is_lean(trunk, traits):
        return min(rank, outputs + -outputs % 4)
    return rank
