"""What `refine` adds to a bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph import structure
from edgemp.graph.features import Reads, Sources
from edgemp.graph.layers import Node
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import METHODS, SINGLE_SHOTS
from edgemp.support.arrays import Float32, Table, frozen_array, frozen_table

LARGEST_EXPONENT = 40


@dataclass(frozen=True, eq=False)
class Correction:
    """It gives a factor on each output's variance. docs/methods.md has the formula, with the same names."""

    floors: Table
    values: Table
    """These have the precision of the network's weights, and `scales` has a factor for each row."""
    scales: Table
    bias: Table
    linear: Table
    nonlinear: Table
    by_share: Table
    offset: Table
    lowest: Table
    highest: Table
    reads: Reads

    def __post_init__(self) -> None:
        for field in fields(self)[:-1]:
            frozen = frozen_table if field.name == "values" else frozen_array
            object.__setattr__(self, field.name, frozen(getattr(self, field.name), f"The correction's {field.name}"))
        in_order = self.lowest.min() >= -LARGEST_EXPONENT and self.highest.max() <= LARGEST_EXPONENT
        if (self.floors <= 0).any() or (self.lowest > self.highest).any() or not in_order:
            raise EdgempError("The correction's floors or limits are out of range.")

    @classmethod
    def neutral(cls, sources: Sources, outputs: int, precision: str) -> "Correction":
        """Every factor is 1."""
        tables = {name: np.zeros(shape, np.float32) for name, shape in _shapes(sources, sources.rank, outputs).items()}
        tables |= {"floors": tables["floors"] + 1, "values": tables["values"].astype(precision)}
        return cls(**tables, reads=sources.reads)


@dataclass(frozen=True, eq=False)
class Basis:
    """A state's covariance is carried in these directions. Both arrays have a row for each direction."""

    directions: Float32
    readouts: Float32
    """Each row gives a change of the state its coordinate along one direction."""

    def __post_init__(self) -> None:
        rank, width = np.shape(self.directions)
        for name in ("directions", "readouts"):
            object.__setattr__(self, name, frozen_array(getattr(self, name), f"The basis' {name}", (rank, width)))

    @staticmethod
    def of(refinement: "Refinement | None", states: Sequence[Node]) -> "Basis":
        """Return the fitted basis, or else one that has every unit of the noisy `states` as a direction."""
        if refinement and refinement.basis:
            return refinement.basis
        identity = np.eye(sum(state.width for state in states), dtype=np.float32)
        return Basis(identity, identity)

    @property
    def rank(self) -> int:
        return len(self.directions)

    def by_state(self, states: Sequence[Node]) -> tuple[dict[Node, Float32], dict[Node, Float32]]:
        """Split the columns of the directions, and of the readouts, among the noisy `states`."""
        ends = np.cumsum([state.width for state in states], dtype=int)
        directions, readouts = np.hsplit(self.directions, ends), np.hsplit(self.readouts, ends)
        return dict(zip(states, directions, strict=False)), dict(zip(states, readouts, strict=False))


@dataclass(frozen=True, eq=False)
class Refinement:
    corrections: Mapping[str, Correction]
    """They are stored under `key`. A method that no correction helped is left out."""
    held_out: Mapping[str, Any]
    """This records, in JSON values, each method's error `before` and `after` on `rows` rows that were not fitted."""
    basis: Basis | None = None

    @staticmethod
    def key(method: str, member: int) -> str:
        return f"{method} {member}" if member else method

    @property
    def methods(self) -> list[str]:
        """List the methods that have a correction, in any member."""
        return [method for method in SINGLE_SHOTS if method in {key.split()[0] for key in self.corrections}]

    def check_sizes(self, network: Network, sensor_noise: bool) -> None:
        noisy_width = sum(state.width for state in structure.noisy_states(network, sensor_noise))
        if self.basis and not 0 < self.basis.rank <= self.basis.directions.shape[1] == noisy_width:
            raise EdgempError("The basis does not fit the state. Refine the bundle again.")
        owners = {self.key(*each): each for each in product(SINGLE_SHOTS, range(len(network.members)))}
        if not self.corrections.keys() <= owners.keys():
            raise EdgempError("The refinement corrects a method or a member that there is not.")
        for key, correction in self.corrections.items():
            method, trunk = owners[key][0], staged(network.members[owners[key][1]]).trunk
            sources = Sources.of(trunk, METHODS[method], sensor_noise, correction.reads)
            shapes = _shapes(sources, max(correction.bias.size, 1), trunk.output.width)
            if any(getattr(correction, name).shape != shape for name, shape in shapes.items()):
                raise EdgempError(f"The correction of {method} does not fit the network. Refine the bundle again.")


def _shapes(sources: Sources, rank: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {
        "floors": (sources.dropouts,),
        "values": (rank, sources.width),
        "scales": (rank,),
        "bias": (rank,),
        "linear": (outputs, rank),
        "nonlinear": (outputs, rank),
        "by_share": (2 * sources.parts, outputs),
        **dict.fromkeys(("offset", "lowest", "highest"), (outputs,)),
    }
