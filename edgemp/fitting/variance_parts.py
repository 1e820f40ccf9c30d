"""Read the parts of a method's variance that a calibration weighs, from the plan that will run."""

from dataclasses import dataclass

import numpy as np

from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.fitted.calibration import apart_from_sensors
from edgemp.compiler.plan.methods.members import Member, mixed
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise
from edgemp.compiler.plan.state.stepper import Stepper
from edgemp.compiler.plan.steps import Place
from edgemp.fitting.misfits import require_finite
from edgemp.methods import Method
from edgemp.support.arrays import Float64
from edgemp.trust.outputs import Outputs
from edgemp.trust.probing import LogProbe
from edgemp.trust.screening import RowNumbers, ScreenedLog


@dataclass(frozen=True, eq=False)
class VarianceParts:
    """Each array has a value for every row and output."""

    mean: Float64
    dropout: Float64
    sensors: Float64
    """The bundle's frozen sensor noise adds this."""
    heads: Float64
    """Each output's variance head gives this. An output without one has zero."""

    @classmethod
    def read(
        cls, outputs: Outputs, method: str, log: ScreenedLog, rows: RowNumbers, restart_every: int | None = None
    ) -> "VarianceParts":
        bundle = outputs.bundle
        methods = Method(method).shared_among(len(bundle.network.members))

        def plan(builder: PlanBuilder, x: Place, stepper: Stepper | None = None) -> list[Place]:
            # Both estimates need the same members, which keep their corrections' factors.
            members = [] if stepper else [Member(builder, bundle, index, own) for index, own in enumerate(methods)]

            def estimate(request: Request) -> Estimate:
                return mixed(builder, methods, request, (member.estimate(request) for member in members))

            request = Request(x, SensorNoise.frozen(builder, bundle.input_variance))
            # A state mixes the sensors' noise with dropout's, so the two are scaled together.
            parts = (stepper.estimate(request), None) if stepper else apart_from_sensors(builder, estimate, request)
            result, sensors = parts
            return [result.mean, result.spread.values, sensors or builder.zeros("sensors", bundle.outputs)]

        values = LogProbe(bundle, Method(method), plan).at(log, rows, restart_every).astype(np.float64)
        require_finite(values, log, rows)
        mean, dropout, sensors = np.hsplit(values, 3)
        heads = np.zeros_like(mean)
        for output, head in outputs.variance_heads:
            heads[:, output] = np.maximum(mean[:, head], 0)
        return cls(mean, dropout, sensors, heads)

    def __getitem__(self, rows: RowNumbers) -> "VarianceParts":
        return VarianceParts(self.mean[rows], self.dropout[rows], self.sensors[rows], self.heads[rows])
