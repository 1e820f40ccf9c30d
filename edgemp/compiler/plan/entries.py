"""Plan a program's entry points: read the inputs, estimate, calibrate, and deliver with a status."""

from dataclasses import replace
from typing import cast

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Type
from edgemp.compiler.plan.builder import PlanBuilder, callers_array
from edgemp.compiler.plan.fitted import guard
from edgemp.compiler.plan.fitted.calibration import CalibrationPlan, apart_from_sensors
from edgemp.compiler.plan.methods.members import Member, mixed
from edgemp.compiler.plan.methods.sweeps import Sweep
from edgemp.compiler.plan.passes.lower import STATUS
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, frozen_noise
from edgemp.compiler.plan.state.stepper import Stepper
from edgemp.compiler.plan.steps import Place
from edgemp.errors import EdgempError
from edgemp.graph.input_channels import InputChannels
from edgemp.graph.network import MAX_CORRELATED_INPUTS
from edgemp.methods import Method
from edgemp.rules.basic import boundary


class Planner:
    def __init__(
        self, bundle: Bundle, method: Method, instruction_set: InstructionSet, *, fixed_layout: bool = False
    ) -> None:
        if refusal := bundle.refusal(method.name):
            raise EdgempError(refusal)
        self.builder = PlanBuilder(instruction_set, fixed_layout=fixed_layout)
        self._method, self._inputs, self._outputs = method, bundle.inputs, bundle.outputs
        self._uncertain, self._refuses_call_noise = method.traits.uncertain, bundle.refuses_call_noise(method.name)
        calibration, fit = bundle.calibration, bundle.variance_fit(method.name)
        self._calibration = CalibrationPlan(self.builder, calibration, fit) if calibration and fit else None
        self._frozen_noise = bundle.input_variance if self._uncertain else None
        self._guard, self._input_range = bundle.guard, bundle.input_range
        if self._guard and guard.magnifies_small_units(self._guard.hidden_for(method.traits)):
            self.builder.allows_fixed_point = False
        self._channels = InputChannels.of(bundle.network)
        self._is_random, self._methods = bundle.network.is_random, method.shared_among(len(bundle.network.members))
        self._stepper = Stepper(self.builder, bundle, method) if bundle.network.has_state else None
        stateless = [] if self._stepper else self._methods
        self._members = [Member(self.builder, bundle, index, own) for index, own in enumerate(stateless)]

    def predict(self) -> ir.Function:
        x, mean, variance = self._vectors()
        noise = SensorNoise.frozen(self.builder, self._frozen_noise)
        self._respond(Request(self._read_inputs(x), noise), mean, variance)
        # With sensor noise, one slope may decide a whole variance, so its rounding error would not average out.
        return self.builder.entry_point("predict", [x, mean, variance], rough_slopes=noise is None)

    def linearize(self, *, takes_variance: bool = False) -> ir.Function:
        """`takes_variance` adds a parameter for independent noise, which is cheaper than a matrix."""
        builder, d, k = self.builder, self._inputs, self._outputs
        x, mean, _ = self._vectors()
        variance_in = callers_array("input_variance", Type.IN, d) if takes_variance else None
        covariance_in = callers_array("input_covariance", Type.IN, d, d)
        covariance, jacobian = callers_array("covariance", Type.OUT, k, k), callers_array("jacobian", Type.OUT, d, k)
        inputs = self._read_inputs(x)
        noise = self._read_noise(variance_in, covariance_in) if self._uncertain else None
        if self._refuses_call_noise:
            for given in filter(None, [variance_in, covariance_in]):
                with builder.when_given(given):
                    builder.check(boundary.require_noise, d, None)  # This always sets NO_UNCERTAINTY.
        request = Request(inputs, noise, full=True, jacobian=True, jacobian_if=jacobian)
        slopes = self._respond(request, mean, covariance).jacobian
        assert slopes
        with builder.when_given(jacobian):
            builder.call(boundary.deliver_jacobian, cast(int, STATUS), k, d, slopes.stride, slopes, jacobian)
        return builder.entry_point(
            "linearize", [*filter(None, [x, variance_in, covariance_in]), mean, covariance, jacobian]
        )

    def step(self) -> ir.Function:
        return self._step("step", *self._vectors(), full=False)

    def step_covariance(self) -> ir.Function:
        x, mean, _ = self._vectors()
        covariance = callers_array("covariance", Type.OUT, self._outputs, self._outputs)
        return self._step("step_covariance", x, mean, covariance, full=True)

    def _step(self, name: str, x: Place, mean: Place, spread: Place, *, full: bool) -> ir.Function:
        """A state mixes the sensors' noise with dropout's, so a calibration scales the two together."""
        builder, stepper, inputs = self.builder, self._stepper, self._read_inputs(x)
        assert stepper
        state, distance = stepper.begin(inputs), None
        request = Request(inputs, SensorNoise.frozen(builder, self._frozen_noise), full=full)
        self._require_noise(request)
        estimate = stepper.estimate(request)
        if self._guard:
            table = self._guard.hidden
            if self._guard.inputs:
                guard.check_distance(builder, "inputs", self._guard.inputs, inputs)
            settled = stepper.settled(self._guard.settling, table.shift.size)
            distance = guard.check_distance(builder, "hidden", table, stepper.watched(), settled)
        if self._calibration:
            self._calibration.apply(request, estimate, distance)
            self._calibration.add_startup(stepper.slots.read("clock"), estimate.spread)
        self._deliver(estimate, mean, spread)
        stepper.slots.commit()
        return builder.entry_point(name, [x, mean, spread, state])

    def predict_block(self) -> ir.Function | None:
        """Plan `predict` for `batch_rows` rows that share weight loads, if the forward sweep is all that it takes.

        Its results count only if the status, which covers all the rows, is 0.
        """
        builder, has_variance = self.builder, self._is_random or self._calibration or not self._uncertain
        is_forward_only = not self._stepper and all(member.is_forward_only for member in self._members)
        if not (has_variance and self._frozen_noise is None and is_forward_only):
            return None
        x, mean, variance = self._vectors(builder.instruction_set.batch_rows)
        request = Request(self._read_inputs(x))
        whole = mixed(builder, self._methods, request, (member.estimate_rows(request.x) for member in self._members))
        distance = self._distance(request, whole.hidden)
        with builder.repeat("row", x.rows) as row:
            estimate = Estimate(whole.mean.row(row), replace(whole.spread, values=whole.spread.values.row(row)))
            if self._calibration:
                self._calibration.apply(request, estimate, distance and distance.row(row))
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
                guard.check_range(builder, self._channels, self._input_range, x.row(row))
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
            if d > MAX_CORRELATED_INPUTS:
                builder.check(boundary.refuse)
            else:
                builder.check(boundary.check_finite, d**2, given_covariance)
                builder.check(boundary.read_noise, d, given_covariance, d + 1, variance)
        return SensorNoise(variance, given_covariance)

    def _require_noise(self, request: Request) -> None:
        if self._uncertain and not (self._is_random or self._calibration):
            self.builder.check(boundary.require_noise, self._inputs, request.noise.variance if request.noise else None)

    def _respond(self, request: Request, mean: Place, spread: Place) -> Estimate:
        self._require_noise(request)
        if self._calibration:
            estimate, sensors = apart_from_sensors(self.builder, self._estimate, request)
            distance = self._distance(request, estimate.hidden)
            self._calibration.apply(request, estimate, distance, sensors, self._sensor_variance())
        else:
            estimate = self._estimate(request)
            self._distance(request, estimate.hidden)
        self._deliver(estimate, mean, spread)
        return estimate

    def _deliver(self, estimate: Estimate, mean: Place, spread: Place) -> None:
        found = estimate.spread
        self.builder.check(boundary.deliver, found.outputs, found.full, estimate.mean, found.values, mean, spread)
        if not self._uncertain:
            self.builder.call(boundary.no_variance, found.outputs, found.step, spread)

    def _estimate(self, request: Request) -> Estimate:
        return mixed(self.builder, self._methods, request, (member.estimate(request) for member in self._members))

    def _distance(self, request: Request, sweep: Sweep | None) -> Place | None:
        """Check both of the guard's distances, and return the hidden one."""
        if self._guard is None:
            return None
        table, trunk = self._guard.hidden_for(self._method.traits), self._members[0].trunk
        hidden = guard.hidden_vector(self.builder, trunk, table.layer, request, self._sensor_variance(), sweep)
        if self._guard.inputs:
            guard.check_distance(self.builder, "inputs", self._guard.inputs, request.x)
        return guard.check_distance(self.builder, "hidden", table, hidden)
