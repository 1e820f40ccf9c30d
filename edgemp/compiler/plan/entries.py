"""Plan a program's entry points: read the inputs, estimate, calibrate, and deliver with a status."""

from dataclasses import replace

import numpy as np

from edgemp.bundle import Bundle
from edgemp.compiler.instruction_sets import InstructionSet
from edgemp.compiler.language import ir
from edgemp.compiler.language.ir import Expression, Type
from edgemp.compiler.language.operators import offset
from edgemp.compiler.plan import moments, monte_carlo
from edgemp.compiler.plan.builder import STATUS, Builder, row
from edgemp.compiler.plan.forward import Forward, Signal
from edgemp.compiler.plan.request import Estimate, Request, SensorNoise, new_spread
from edgemp.graph import structure
from edgemp.graph.fold import fold_scalings
from edgemp.graph.layers import Dropout
from edgemp.methods import Method
from edgemp.rules import boundary, calibration

X = ir.Variable(Type.IN, "x")
INPUT_VARIANCE = ir.Variable(Type.IN, "input_variance")
INPUT_COVARIANCE = ir.Variable(Type.IN, "input_covariance")
MEAN = ir.Variable(Type.OUT, "mean")
VARIANCE = ir.Variable(Type.OUT, "variance")
COVARIANCE = ir.Variable(Type.OUT, "covariance")
JACOBIAN = ir.Variable(Type.OUT, "jacobian")


class Planner:
    def __init__(self, bundle: Bundle, method: Method, instruction_set: InstructionSet) -> None:
        self._bundle, self._method, self._builder = bundle, method, Builder(instruction_set)
        self._plain = method.name == "plain"
        self._calibration = None if self._plain else bundle.calibration
        self._frozen_noise = None if self._plain else bundle.input_variance
        network, self._heads = structure.split_softmax(bundle.network)
        if self._plain:
            network = structure.without_dropout(network)
        self._network = fold_scalings(structure.dropout_after_activations(network))
        self._has_dropout = bool(network.every(Dropout))
        for node in self._network.nodes:
            self._builder.label(node)

    def predict(self) -> ir.Function:
        x = self._read_inputs()
        variance = None if self._frozen_noise is None else self._builder.constant("sensor_variance", self._frozen_noise)
        self._respond(Request(x, SensorNoise(variance) if variance else None), VARIANCE)
        return self._builder.entry_point("predict", [X, MEAN, VARIANCE])

    def linearize(self, *, takes_variance: bool = False) -> ir.Function:
        """`takes_variance` adds a parameter for independent noise, which is cheaper than a matrix."""
        x = self._read_inputs()
        noise = None if self._plain else self._read_noise(takes_variance)
        self._respond(Request(x, noise, full=True, jacobian=True, jacobian_if=JACOBIAN), COVARIANCE)
        inputs = [X, INPUT_VARIANCE, INPUT_COVARIANCE] if takes_variance else [X, INPUT_COVARIANCE]
        return self._builder.entry_point("linearize", [*inputs, MEAN, COVARIANCE, JACOBIAN])

    def predict_block(self) -> ir.Function | None:
        """`predict` for `batch_rows` rows that share weight loads, if the forward sweep is all it takes.

        Its results count only if the status, which covers all the rows, is 0.
        """
        builder, network, name = self._builder, self._network, self._method.name
        forward_only = name in ("plain", "diagonal") or (name != "mc" and moments.diagonal_is_exact(network, False))
        if not forward_only or self._heads or self._frozen_noise is not None or not (self._plain or self._has_dropout):
            return None
        rows, outputs, stride = builder.instruction_set.batch_rows, network.output.width, builder.stride(network.output)
        forward = Forward(builder, {network.input: Signal(self._read_inputs(rows))}, rows)
        forward.run(network.nodes)
        result = forward.signals[network.output]
        variances = result.variance or builder.rows(network.output, "variance", rows, cleared=True)
        with builder.repeat("row", rows) as index:
            estimate = Estimate(row(result.mean, index, stride), row(variances, index, stride))
            self._calibrate(estimate, full=False)
            targets = row(MEAN, index, outputs), row(VARIANCE, index, outputs)
            builder.check(boundary.deliver, outputs, False, estimate.mean, estimate.spread, *targets)
        return builder.entry_point("predict_block", [X, MEAN, VARIANCE])

    def _read_inputs(self, rows: int = 1) -> Expression:
        builder, node = self._builder, self._network.input
        inputs, stride = builder.rows(node, "mean", rows), builder.stride(node)
        with builder.repeat("row", rows) as index:
            x = row(X, index, node.width)
            builder.check(boundary.read_inputs, node.width, stride, x, row(inputs, index, stride))
            if self._calibration:
                low = builder.constant("input_low", self._calibration.input_low)
                high = builder.constant("input_high", self._calibration.input_high)
                builder.check(calibration.guard_inputs, node.width, low, high, x)
        return inputs

    def _read_noise(self, takes_variance: bool) -> SensorNoise:
        builder, node = self._builder, self._network.input
        variance = builder.rows(node, "variance", cleared=True)
        if self._frozen_noise is not None:
            frozen = builder.constant("sensor_variance", self._frozen_noise)
            builder.check(boundary.read_noise, node.width, frozen, 1, variance)
        if takes_variance:
            with builder.when_given(INPUT_VARIANCE):
                builder.check(boundary.read_noise, node.width, INPUT_VARIANCE, 1, variance)
        with builder.when_given(INPUT_COVARIANCE):
            builder.check(boundary.check_finite, node.width**2, INPUT_COVARIANCE)
            builder.check(boundary.read_noise, node.width, INPUT_COVARIANCE, node.width + 1, variance)
        return SensorNoise(variance, INPUT_COVARIANCE)

    def _respond(self, request: Request, spread: Expression) -> None:
        builder, inputs, outputs = self._builder, self._network.input, self._network.output.width
        if not (self._plain or self._has_dropout or self._calibration):
            builder.check(boundary.require_noise, inputs.width, request.noise.variance if request.noise else None)
        if self._calibration and request.noise:
            estimate = self._calibrated_with_noise(request, request.noise)
        else:
            estimate = self._estimate(request)
            self._calibrate(estimate, request.full)
        builder.check(boundary.deliver, outputs, request.full, estimate.mean, estimate.spread, MEAN, spread)
        if spread is COVARIANCE:
            with builder.when_given(JACOBIAN):
                sizes = outputs, inputs.width, builder.stride(inputs)
                builder.call(boundary.deliver_jacobian, STATUS, *sizes, estimate.jacobian, JACOBIAN)

    def _estimate(self, request: Request) -> Estimate:
        builder, network, heads, name = self._builder, self._network, self._heads, self._method.name
        if name != "mc" or not (self._has_dropout or request.noise):
            return moments.estimate(builder, network, heads, name, request)
        estimate = monte_carlo.sample(builder, network, heads, self._method, request)
        if not request.jacobian:
            return estimate
        with builder.when_given(request.jacobian_if):
            swept = moments.estimate(builder, network, heads, "diagonal", replace(request, jacobian_if=None))
        return replace(estimate, jacobian=swept.jacobian)

    def _calibrated_with_noise(self, request: Request, noise: SensorNoise) -> Estimate:
        """Only dropout's share is scaled, so a second estimate, without the noise, tells the two apart."""
        builder, network, outputs, full = self._builder, self._network, self._network.output.width, request.full
        estimate = self._estimate(replace(request, jacobian=True, jacobian_if=None))
        sensors = new_spread(builder, network, full)
        with builder.when(boundary.any_noise, network.input.width, noise.variance):
            quiet = self._estimate(Request(request.x, full=full))
            assert estimate.jacobian is not None
            noise.add_to(builder, network, estimate.jacobian, full, sensors)
            builder.call(calibration.separate_sensors, outputs, full, quiet.spread, estimate.spread, sensors)
        self._calibrate(estimate, full, sensors)
        return estimate

    def _calibrate(self, estimate: Estimate, full: bool, sensors: Expression | None = None) -> None:
        if self._calibration is None:
            return
        builder, fit, outputs = self._builder, self._calibration.fits[self._method.name], self._network.output.width
        scales = builder.constant("std_scale", np.sqrt(fit.variance_scale))
        noise = builder.constant("noise_variance", fit.noise_variance)
        step = outputs + 1 if full else 1
        builder.call(calibration.calibrate, outputs, full, scales, noise, sensors, estimate.spread)
        for output, head in self._calibration.variance_heads:
            ends = offset(estimate.mean, head), offset(estimate.spread, output * step)
            builder.call(calibration.add_variance_head, *ends)
        limits = builder.constant("variance_limit", fit.variance_limit)
        builder.check(calibration.guard_variances, outputs, limits, step, estimate.spread)
