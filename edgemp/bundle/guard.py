"""What `guard` adds to a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import Traits
from edgemp.support.arrays import Float32, Table, frozen_array, frozen_table

FARTHEST = 1e12
"""A distance stops here, so that it overflows no variance."""
LONGEST_SETTLING = 100_000


@dataclass(frozen=True, eq=False)
class Distance:
    """It measures how far a vector z lies from the nearest of some clusters. A familiar one scores about 1.

    It is the least, over the clusters, of |scales * (projection @ ((z - centre) * scale)) + shift|².
    """

    centre: Float32
    scale: Float32
    projection: Table
    """Its shape is (clusters, rank, the width of z), and it has the precision of the network's weights."""
    shift: Float32
    """Its shape is (clusters, rank)."""
    limit: float
    """A distance above this sets `Status.UNFAMILIAR`."""
    scales: Float32 | None = None
    """A quantised projection has a scale for each cluster and rank."""
    layer: int = 0
    """z is the mean of this one of the trunk's `structure.readable_layers`. The first is the input."""
    positions: int = 1
    """Where this is above 1, that layer is a feature map, and z holds each channel's sum over these positions."""

    def __post_init__(self) -> None:
        clusters, rank, width = self.projection.shape
        shapes = {"centre": (width,), "scale": (width,), "shift": (clusters, rank)}
        if self.scales is not None or self.projection.dtype.itemsize < 4:
            shapes["scales"] = clusters, rank
        for name, shape in shapes.items():
            object.__setattr__(self, name, frozen_array(getattr(self, name), f"The guard's {name}", shape))
        object.__setattr__(self, "projection", frozen_table(self.projection, "The guard's projection"))
        if type(self.positions) is not int or self.positions < 1:
            raise EdgempError("The guard's count of positions is not a whole number above 0.")
        if not self.projection.size or not 0 < self.limit < FARTHEST:
            raise EdgempError(f"The guard has {clusters} clusters of rank {rank}, and a limit of {self.limit}.")
        object.__setattr__(self, "limit", float(self.limit))


@dataclass(frozen=True, eq=False)
class Guard:
    rows: int
    """The guard was fitted on this many rows."""
    inputs: Distance | None
    """A long window or an image has none, since its features are watched instead."""
    hidden: Distance
    """This is taken in the forward sweep, with any frozen sensor noise and no other."""
    plain_hidden: Distance | None
    """This is taken with all noise off. It is None where there is no noise, so that `hidden` serves."""
    held_out: Mapping[str, Any] | None = None
    """This records the guard's trial of itself in JSON values: `rows`, `false_alarms`, `found` and `faults`."""
    settling: int = 0
    """With a state, `hidden` watches the next state with all noise off, but not for a fresh state's first steps."""

    def __post_init__(self) -> None:
        if type(self.rows) is not int:
            raise EdgempError("The guard's count of rows is not a whole number.")
        if type(self.settling) is not int or not 0 <= self.settling <= LONGEST_SETTLING:
            raise EdgempError(f"The guard's settling time is not a whole number from 0 to {LONGEST_SETTLING:,}.")

    @property
    def faults(self) -> list[str]:
        """Return a sentence for each way in which the guard failed its trial. Older guards were not tried."""
        return list(self.held_out["faults"]) if self.held_out else []

    def hidden_for(self, traits: Traits) -> Distance:
        return self.hidden if traits.uncertain else self.plain_hidden or self.hidden

    def check_sizes(self, network: Network) -> None:
        member = network.members[0]
        if self.inputs and len(self.inputs.centre) != network.input.width:
            raise EdgempError("The guard does not fit the width of the input.")
        if network.has_state:
            sizes = sum(state.width for state in network.states), 1, None
            if (len(self.hidden.centre), self.hidden.positions, self.plain_hidden) != sizes:
                raise EdgempError("The guard does not fit the width of the state.")
            return
        for distance, swept in ((self.hidden, member), (self.plain_hidden, None)):
            layers = structure.readable_layers(staged(swept or structure.without_dropout(member)).trunk)
            widths = {position: node.width for position, node in enumerate(layers)}
            if distance and widths.get(distance.layer) != distance.positions * len(distance.centre):
                raise EdgempError("The guard does not fit the widths of the network.")
