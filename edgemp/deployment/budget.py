"""What a build may use, and what it does use."""

from dataclasses import dataclass
from typing import Literal

from edgemp.errors import EdgempError
from edgemp.harness.benchmark import Measurement
from edgemp.harness.device import INSTRUCTIONS
from edgemp.harness.timing import Deadline

Resource = Literal["deadline", "flash", "ram"]
"""Each resource has the name of its flag."""


@dataclass(frozen=True)
class Budget:
    deadline: Deadline | None = None
    flash: int | None = None
    ram: int | None = None

    @property
    def limits(self) -> dict[Resource, float | None]:
        return {"deadline": self.deadline.amount if self.deadline else None, "flash": self.flash, "ram": self.ram}


@dataclass(frozen=True)
class Cost:
    """This sets a header's measured time and memory beside the budget."""

    measured: Measurement
    budget: Budget

    def __post_init__(self) -> None:
        memory = self.measured.memory
        if self.budget.flash is not None and memory.flash is None:
            raise EdgempError("This target's flash cannot be measured. Leave out --flash.")
        if self.budget.ram is not None and memory.stack_is_lower_bound and "ram" not in self.excess:
            raise EdgempError("The stack is deeper than this target's harness can measure. Leave out --ram.")

    @property
    def used(self) -> dict[Resource, int | None]:
        memory = self.measured.memory
        return {"deadline": self.measured.timing.max, "flash": memory.flash, "ram": memory.ram}

    @property
    def excess(self) -> dict[Resource, float]:
        """For each resource that is over its limit, this gives its use as a multiple of that limit."""
        multiples = {name: (self.used[name] or 0) / limit for name, limit in self.budget.limits.items() if limit}
        return {name: multiple for name, multiple in multiples.items() if multiple > 1}

    @property
    def time(self) -> int:
        """Builds are ranked by this. On a real clock the worst case is too noisy for that, so it is the median."""
        return self.measured.timing.max if self.measured.unit == INSTRUCTIONS else self.measured.timing.median
