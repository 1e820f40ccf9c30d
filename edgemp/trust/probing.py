"""Read what a compiled bundle computes on the rows of a log, whether or not it has a state."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.numba.probe import Probe
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.state.stepper import Stepper
from edgemp.compiler.plan.steps import Place
from edgemp.methods import Method
from edgemp.support.arrays import Float32
from edgemp.trust.screening import RowNumbers, ScreenedLog


class LogProbe(Probe):
    def __init__(self, bundle: Bundle, method: Method, plan: Callable[..., Sequence[Place]]) -> None:
        """`plan` takes a builder and the input. For a bundle with a state, it also gets the keyword `stepper`."""

        def new_stepper(builder: PlanBuilder) -> Stepper:
            return Stepper(builder, replace(bundle, guard=None, calibration=None), method)

        super().__init__([bundle.inputs], plan, new_stepper if bundle.network.has_state else None)

    def at(self, log: ScreenedLog, rows: RowNumbers, restart_every: int | None = None) -> Float32:
        """Return the plan's vectors at these rising `rows`. A state steps through the rows between them too."""
        if not self.has_state:
            return self(log.inputs[rows])
        stepped = log.stepped[log.stepped <= rows[-1]]
        starts = np.flatnonzero(log.ages(stepped, restart_every) == 0)
        return self(log.inputs[stepped], starts=starts, wanted=np.searchsorted(stepped, rows))
