"""What `refine` adds to a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

import numpy as np

from edgemp.errors import EdgempError
from edgemp.graph.features import Sources
from edgemp.graph.network import Network
from edgemp.graph.stages import staged
from edgemp.methods import METHODS, SINGLE_SHOTS
from edgemp.support.arrays import Table, frozen_array, frozen_table

LARGEST_EXPONENT = 40


@dataclass(frozen=True, eq=False)
class Correction:
    """A factor on each output's variance. docs/methods.md has the formula, with the same names."""

    floors: Table
    levels: Table
    """In the precision of the network's weights. Times a step for each row, they are the formula's H."""
    steps: Table
    bias: Table
    straight: Table
    bent: Table
    by_share: Table
    offset: Table
    lowest: Table
    highest: Table

    def __post_init__(self) -> None:
        for field in fields(self):
            frozen = frozen_table if field.name == "levels" else frozen_array
            object.__setattr__(self, field.name, frozen(getattr(self, field.name), f"The correction's {field.name}"))
        in_order = self.lowest.min() >= -LARGEST_EXPONENT and self.highest.max() <= LARGEST_EXPONENT
        if (self.floors <= 0).any() or (self.lowest > self.highest).any() or not in_order:
            raise EdgempError("The correction's floors or limits are out of range.")

    @classmethod
    def neutral(cls, sources: Sources, outputs: int, precision: str) -> "Correction":
        """Every factor is 1."""
        tables = {name: np.zeros(shape, np.float32) for name, shape in _shapes(sources, sources.rank, outputs).items()}
        return cls(**tables | {"floors": tables["floors"] + 1, "levels": tables["levels"].astype(precision)})


@dataclass(frozen=True, eq=False)
class Refinement:
    corrections: Mapping[str, Correction]
    """By `key`. A method that no correction helped is left out."""
    held_out: Mapping[str, Any]
    """A record, in JSON values, of each method's `before` and `after` on `rows` rows that were not fitted."""

    @staticmethod
    def key(method: str, member: int) -> str:
        return f"{method} {member}" if member else method

    @property
    def methods(self) -> list[str]:
        """Those that have a correction, in any member."""
        return [method for method in SINGLE_SHOTS if method in {key.split()[0] for key in self.corrections}]

    def check_sizes(self, network: Network, sensor_noise: bool) -> None:
        owners = {self.key(*each): each for each in product(SINGLE_SHOTS, range(len(network.members)))}
        if not self.corrections.keys() <= owners.keys():
            raise EdgempError("The refinement corrects a method or a member that there is not.")
        for key, correction in self.corrections.items():
            method, trunk = owners[key][0], staged(network.members[owners[key][1]]).trunk
            sources = Sources.of(trunk, METHODS[method], sensor_noise)
            shapes = _shapes(sources, max(correction.bias.size, 1), trunk.output.width)
            if any(getattr(correction, name).shape != shape for name, shape in shapes.items()):
                raise EdgempError(f"The correction of {method} does not fit the network. Refine the bundle again.")


def _shapes(sources: Sources, rank: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {
        "floors": (sources.dropouts,),
        "levels": (rank, sources.width),
        "steps": (rank,),
        "bias": (rank,),
        "straight": (outputs, rank),
        "bent": (outputs, rank),
        "by_share": (2 * sources.parts, outputs),
        **dict.fromkeys(("offset", "lowest", "highest"), (outputs,)),
    }
