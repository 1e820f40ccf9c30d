"""Plan a calibration: tell dropout's part of the spread from the sensors', and make the whole predictive."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from edgemp.bundle import Calibration, MethodFit
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.request import Estimate, Request, Spread
from edgemp.compiler.plan.steps import Place
from edgemp.rules.basic import boundary, vectors
from edgemp.rules.fitted import calibration as rules
from edgemp.rules.fitted.guard import guard_variances


def apart_from_sensors(
    builder: PlanBuilder, estimate: Callable[[Request], Estimate], request: Request
) -> tuple[Estimate, Place | None]:
    """Return an estimate whose spread is dropout's alone, and the spread that sensor noise adds to it.

    Only dropout's part is scaled, so a second estimate, without the noise, tells the two apart.
    """
    if (noise := request.noise) is None:
        return estimate(request), None
    noisy = estimate(replace(request, jacobian=True, jacobian_if=None))
    outputs, full = noisy.spread.outputs, request.full
    sensors = Spread.zeros(builder, outputs, full)
    with builder.when(boundary.any_noise, request.x.width, noise.variance):
        quiet = estimate(Request(request.x, full=full)).spread
        assert noisy.jacobian is not None
        noise.add_to(builder, noisy.jacobian, sensors)
        builder.call(rules.separate_sensors, outputs, full, quiet.values, noisy.spread.values, sensors.values)
    return noisy, sensors.values


@dataclass(frozen=True)
class CalibrationPlan:
    builder: PlanBuilder
    calibration: Calibration
    fit: MethodFit

    def apply(
        self,
        request: Request,
        estimate: Estimate,
        distance: Place | None,
        sensors: Place | None = None,
        frozen_noise: Place | None = None,
    ) -> None:
        """Make the estimate's spread predictive, in place. `sensors` comes from `apart_from_sensors`."""
        builder, spread, noise = self.builder, estimate.spread, request.noise
        self._add_own_terms(estimate, distance)
        if noise is None or noise.covariance is None:
            self._add_sensors(spread, sensors)
            self._finish(spread)
            return
        # The limit and the correlations were fitted with the frozen noise, and know nothing of a call's own.
        with builder.when(vectors.differs, request.x.width, noise.variance, frozen_noise):
            self._finish(spread)
            self._add_sensors(spread, sensors)
        with builder.otherwise():
            self._add_sensors(spread, sensors)
            self._finish(spread)

    def add_startup(self, age: Place, spread: Spread) -> None:
        """Call this after `apply`, since a fresh state is no reason for a warning."""
        if (table := self.fit.startup_variance) is not None:
            values = self.builder.constant("startup_variance", table.ravel())
            self.builder.call(rules.add_startup, len(table), spread.outputs, values, age, spread.step, spread.values)

    def _add_own_terms(self, estimate: Estimate, distance: Place | None) -> None:
        builder, fit, spread = self.builder, self.fit, estimate.spread
        scales = builder.constant("std_scale", np.sqrt(fit.variance_scale))
        noise = builder.constant("noise_variance", fit.noise_variance)
        builder.call(rules.calibrate, spread.outputs, spread.full, scales, noise, spread.values)
        if distance and fit.distance_scale is not None:
            growth = builder.constant("distance_scale", fit.distance_scale)
            builder.call(rules.add_distance, spread.outputs, growth, distance, spread.step, spread.values)
        for output, head in self.calibration.variance_heads:
            scale = builder.constant("head_scale", fit.head_scales) + output
            builder.call(rules.add_variance_head, scale, estimate.mean + head, spread.values + output * spread.step)

    def _add_sensors(self, spread: Spread, sensors: Place | None) -> None:
        if sensors:
            self.builder.call(rules.add_sensors, spread.values.width, sensors, spread.values)

    def _finish(self, spread: Spread) -> None:
        """Check the variances against their limits, and give a covariance the correlations of the real errors."""
        builder, correlation = self.builder, self.calibration.correlation
        limits = builder.constant("variance_limit", self.fit.variance_limit)
        builder.check(guard_variances, spread.outputs, limits, spread.step, spread.values)
        if spread.full and correlation is not None and spread.outputs > 1:
            correlate(builder, builder.constant("error_correlation", correlation.ravel()), spread)


def correlate(builder: PlanBuilder, matrix: Place, spread: Spread) -> None:
    """Replace a covariance by D M D, where D holds its stds and M is `matrix`, whose rows are not padded."""
    stds = builder.map("stds", rules.std_of, spread.variances(builder))
    builder.call(rules.correlate, spread.outputs, matrix, stds, spread.values)
