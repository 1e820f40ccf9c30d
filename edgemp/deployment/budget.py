"""What a build may use, and what it does use."""

from dataclasses import dataclass
from typing import Literal

from edgemp.errors import EdgempError
from edgemp.harness.benchmark import Measurement
from edgemp.harness.device import INSTRUCTIONS
from edgemp.harness.timing import Deadline

Resource = Literal["deadline", "flash", "ram"]
"""Named as its flag is."""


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
    measured: Measurement
    budget: Budget

    def __post_init__(self) -> None:
        if self.budget.flash is not None and self.measured.memory.flash is None:
            raise EdgempError("This target's flash cannot be measured. Leave out --flash.")

    @property
    def predict_only(self) -> bool:
        """Whether `linearize` must be left out, to save RAM."""
        memory = self.measured.memory
        return self.budget.ram is not None and memory.workspace + (memory.stack or 0) > self.budget.ram

    @property
    def used(self) -> dict[Resource, int | None]:
        memory = self.measured.memory
        workspace = (self.predict_only and memory.predict_workspace) or memory.workspace
        return {"deadline": self.measured.timing.max, "flash": memory.flash, "ram": workspace + (memory.stack or 0)}

    @property
    def excess(self) -> dict[Resource, float]:
        """What is over the budget, as a multiple of it."""
        shares = {name: (self.used[name] or 0) / limit for name, limit in self.budget.limits.items() if limit}
        return {name: share for name, share in shares.items() if share > 1}

    @property
    def time(self) -> int:
        """What builds are ranked by. On a real clock the worst case is too noisy for that."""
        return self.measured.timing.max if self.measured.unit == INSTRUCTIONS else self.measured.timing.median
