"""What the user asks of `deploy`."""

from dataclasses import dataclass

import numpy as np

from edgemp.bundle import Bundle
from edgemp.deployment.budget import Budget, Cost
from edgemp.graph.layers import Input
from edgemp.graph.network import Network
from edgemp.harness.benchmark import measure
from edgemp.harness.visiting import processor_for
from edgemp.methods import Method


@dataclass(frozen=True)
class Request:
    """A `method` or a `precision` of None leaves that choice to the search."""

    target: str
    budget: Budget
    linearize: bool = False
    method: str | None = None
    precision: str | None = None

    def check(self) -> None:
        """Refuse a target that cannot be built for, or a budget that it cannot measure, before any model is read."""
        processor_for(self.target)
        if self.budget != Budget():
            row = np.ones((1, 1), np.float32)
            identity = Bundle("identity", Network(Input(size=1)), row, row)
            Cost(measure(identity, self.target, Method("plain"), self.budget.deadline), self.budget)
