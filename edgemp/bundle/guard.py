"""What `guard` adds to a bundle."""

from dataclasses import dataclass

from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import Traits
from edgemp.support.arrays import Float32, Table, frozen_array, frozen_table

FARTHEST = 1e12
"""A distance stops here, so that it overflows no variance."""


@dataclass(frozen=True, eq=False)
class Distance:
    """How far a vector z lies from the nearest of some clusters. For a familiar one that is about 1.

    It is the least, over the clusters, of |steps * (projection @ ((z - centre) * scale)) + shift|².
    """

    centre: Float32
    scale: Float32
    projection: Table
    """(clusters, rank, the width of z), in the precision of the network's weights."""
    shift: Float32
    """(clusters, rank)"""
    limit: float
    """A distance above this sets `Status.UNFAMILIAR`."""
    steps: Float32 | None = None
    """(clusters, rank), for a rounded projection."""

    def __post_init__(self) -> None:
        clusters, rank, width = self.projection.shape
        shapes = {"centre": (width,), "scale": (width,), "shift": (clusters, rank)}
        if self.steps is not None or self.projection.dtype.itemsize < 4:
            shapes["steps"] = clusters, rank
        for name, shape in shapes.items():
            object.__setattr__(self, name, frozen_array(getattr(self, name), f"The guard's {name}", shape))
        object.__setattr__(self, "projection", frozen_table(self.projection, "The guard's projection"))
        if not self.projection.size or not 0 < self.limit < FARTHEST:
            raise EdgempError(f"The guard has {clusters} clusters of rank {rank}, and a limit of {self.limit}.")
        object.__setattr__(self, "limit", float(self.limit))


@dataclass(frozen=True, eq=False)
class Guard:
    rows: int
    """How many it was given."""
    input_low: Float32
    input_high: Float32
    """An input outside these bounds sets `Status.INPUT_OUT_OF_RANGE`."""
    inputs: Distance
    hidden: Distance
    """Of the forward sweep's mean at `structure.hidden_layer`, with any frozen sensor noise and no other."""
    plain_hidden: Distance | None
    """Of that layer with all noise off. None where there is no noise, so that `hidden` serves."""

    def __post_init__(self) -> None:
        for name in ("input_low", "input_high"):
            values = frozen_array(getattr(self, name), f"The guard's {name}", self.inputs.centre.shape)
            object.__setattr__(self, name, values)
        if type(self.rows) is not int:
            raise EdgempError("The guard's count of rows is not a whole number.")

    def hidden_for(self, traits: Traits) -> Distance:
        return self.hidden if traits.uncertain else self.plain_hidden or self.hidden

    def check_sizes(self, network: Network) -> None:
        widths = {len(distance.centre) for distance in (self.hidden, self.plain_hidden) if distance}
        hidden = structure.hidden_layer(staged(network.members[0]).trunk)
        if len(self.input_low) != network.input.width or widths != {hidden.width}:
            raise EdgempError("The guard does not fit the widths of the network.")
