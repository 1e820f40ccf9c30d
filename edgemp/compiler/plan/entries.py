"""Plan a program's entry points: read the inputs, estimate, calibrate, and deliver with a status."""

from dataclasses import replace
from typing import cast

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.plan import guard
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.compiler.plan.lower import STATUS
from edgemp.compiler.plan.members import Member, mixed
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, Spread, frozen_noise
from edgemp.compiler.plan.steps import Place
from edgemp.methods import Method
from edgemp.rules import boundary, calibration
from edgemp.rules.guard import guard_inputs, guard_variances


class Planner:
    def __init__(
        self, bundle: Bundle, method: Method, instruction_set: InstructionSet, *, fixed_layout: bool = False
    ) -> None:
        self.builder = PlanBuilder(instruction_set, fixed_layout=fixed_layout)
        self._method, self._inputs, self._outputs = method, bundle.inputs, bundle.outputs
        self._uncertain = method.traits.uncertain
        self._calibration = bundle.calibration if self._uncertain else None
        self._frozen_noise = bundle.input_variance if self._uncertain else None
        self._guard, self._input_range = bundle.guard, bundle.input_range if bundle.guard or self._calibration else None
        self._is_random, self._methods = bundle.network.is_random, method.shared_among(len(bundle.network.members))
        self._members = [Member(self.builder, bundle, index, own) for index, own in enumerate(self._methods)]

    def predict(self) -> ir.Function:
        x, mean, variance = self._vectors()
        noise = self._sensor_variance()
        self._respond(Request(self._read_inputs(x), SensorNoise(noise) if noise else None), mean, variance)
        return self.builder.entry_point("predict", [x, mean, variance])

    def linearize(self, *, takes_variance: bool = False) -> ir.Function:
        """`takes_variance` adds a parameter for independent noise, which is cheaper than a matrix."""
        builder, d, k = self.builder, self._inputs, self._outputs
        x, mean, _ = self._vectors()
        variance_in = callers_array("input_variance", Type.IN, d) if takes_variance else None
        covariance_in = callers_array("input_covariance", Type.IN, d, d)
        covariance, jacobian = callers_array("covariance", Type.OUT, k, k), callers_array("jacobian", Type.OUT, d, k)
        inputs = self._read_inputs(x)
        noise = self._read_noise(variance_in, covariance_in) if self._uncertain else None
        request = Request(inputs, noise, full=True, jacobian=True, jacobian_if=jacobian)
        slopes = self._respond(request, mean, covariance).jacobian
        assert slopes
        with builder.when_given(jacobian):
            builder.call(boundary.deliver_jacobian, cast(int, STATUS), k, d, slopes.stride, slopes, jacobian)
        return builder.entry_point(
            "linearize", [*filter(None, [x, variance_in, covariance_in]), mean, covariance, jacobian]
        )

    def predict_block(self) -> ir.Function | None:
        """`predict` for `batch_rows` rows that share weight loads, if the forward sweep is all it takes.

        Its results count only if the status, which covers all the rows, is 0.
        """
        builder, has_variance = self.builder, self._is_random or self._calibration or not self._uncertain
        if not (has_variance and self._frozen_noise is None and all(each.is_forward_only for each in self._members)):
            return None
        x, mean, variance = self._vectors(builder.instruction_set.batch_rows)
        request = Request(self._read_inputs(x))
        whole = mixed(builder, self._methods, request, (member.estimate_rows(request.x) for member in self._members))
        distance = self._distance(request, whole.hidden)
        with builder.repeat("row", x.rows) as row:
            estimate = Estimate(whole.mean.row(row), replace(whole.spread, values=whole.spread.values.row(row)))
            self._calibrate(estimate, distance and distance.row(row))
            self._deliver(estimate, mean.row(row), variance.row(row))
        return builder.entry_point("predict_block", [x, mean, variance])

    def _vectors(self, rows: int = 1) -> tuple[Place, Place, Place]:
        mean, variance = (callers_array(name, Type.OUT, self._outputs, rows) for name in ("mean", "variance"))
        return callers_array("x", Type.IN, self._inputs, rows), mean, variance

    def _read_inputs(self, x: Place) -> Place:
        builder, inputs = self.builder, self.builder.buffer("inputs", x.width, x.rows)
        with builder.repeat("row", x.rows) as row:
            builder.check(boundary.read_inputs, x.width, inputs.stride, x.row(row), inputs.row(row))
            if self._input_range:
                low, high = map(builder.constant, ("input_low", "input_high"), self._input_range)
                builder.check(guard_inputs, x.width, low, high, x.row(row))
        return inputs

    def _sensor_variance(self) -> Place | None:
        return frozen_noise(self.builder, self._frozen_noise)

    def _read_noise(self, given_variance: Place | None, given_covariance: Place) -> SensorNoise:
        builder, d = self.builder, self._inputs
        variance = builder.zeros("noise", d)
        if frozen := self._sensor_variance():
            builder.check(boundary.read_noise, d, frozen, 1, variance)
        if given_variance:
            with builder.when_given(given_variance):
                builder.check(boundary.read_noise, d, given_variance, 1, variance)
        with builder.when_given(given_covariance):
            builder.check(boundary.check_finite, d**2, given_covariance)
            builder.check(boundary.read_noise, d, given_covariance, d + 1, variance)
        return SensorNoise(variance, given_covariance)

    def _respond(self, request: Request, mean: Place, spread: Place) -> Estimate:
        if self._uncertain and not (self._is_random or self._calibration):
            self.builder.check(boundary.require_noise, self._inputs, request.noise.variance if request.noise else None)
        if self._calibration and request.noise:
            estimate, sensors = self._apart_from_sensors(request, request.noise)
        else:
            estimate, sensors = self._estimate(request), None
        self._calibrate(estimate, self._distance(request, estimate.hidden), sensors)
        self._deliver(estimate, mean, spread)
        return estimate

    def _deliver(self, estimate: Estimate, mean: Place, spread: Place) -> None:
        found = estimate.spread
        self.builder.check(boundary.deliver, found.outputs, found.full, estimate.mean, found.values, mean, spread)

    def _estimate(self, request: Request) -> Estimate:
        return mixed(self.builder, self._methods, request, (member.estimate(request) for member in self._members))

    def _apart_from_sensors(self, request: Request, noise: SensorNoise) -> tuple[Estimate, Place]:
        """Only dropout's share is scaled, so a second estimate, without the noise, tells the two apart."""
        builder, outputs, full = self.builder, self._outputs, request.full
        estimate = self._estimate(replace(request, jacobian=True, jacobian_if=None))
        sensors = Spread.zeros(builder, outputs, full)
        with builder.when(boundary.any_noise, self._inputs, noise.variance):
            quiet = self._estimate(Request(request.x, full=full)).spread
            assert estimate.jacobian is not None
            noise.add_to(builder, estimate.jacobian, sensors)
            builder.call(
                calibration.separate_sensors, outputs, full, quiet.values, estimate.spread.values, sensors.values
            )
        return estimate, sensors.values

    def _distance(self, request: Request, swept: Place | None) -> Place | None:
        """Check both of the guard's distances, and return the hidden one."""
        if self._guard is None:
            return None
        hidden = guard.hidden_vector(self.builder, self._members[0].trunk, request, self._sensor_variance(), swept)
        guard.check_distance(self.builder, "inputs", self._guard.inputs, request.x)
        return guard.check_distance(self.builder, "hidden", self._guard.hidden_for(self._method.traits), hidden)

    def _calibrate(self, estimate: Estimate, distance: Place | None, sensors: Place | None = None) -> None:
        if self._calibration is None:
            return
        builder, fit, spread = self.builder, self._calibration.fit_for(self._method.name), estimate.spread
        scales = builder.constant("std_scale", np.sqrt(fit.variance_scale))
        noise = builder.constant("noise_variance", fit.noise_variance)
        builder.call(calibration.calibrate, spread.outputs, spread.full, scales, noise, sensors, spread.values)
        if distance and fit.distance_scale is not None:
            growth = builder.constant("distance_scale", fit.distance_scale)
            builder.call(calibration.add_distance, spread.outputs, growth, distance, spread.step, spread.values)
        for output, head in self._calibration.variance_heads:
            builder.call(calibration.add_variance_head, estimate.mean + head, spread.values + output * spread.step)
        limits = builder.constant("variance_limit", fit.variance_limit)
        builder.check(guard_variances, spread.outputs, limits, spread.step, spread.values)
