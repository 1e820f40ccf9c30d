"""Fit the one temperature that makes a classifier as sure as it is right."""

import math
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.bundle.calibration import HIGHEST_TEMPERATURE, LOWEST_TEMPERATURE
from edgemp.compiler.plan.builder import PlanBuilder
from edgemp.compiler.plan.methods.members import Member, swept_network
from edgemp.compiler.plan.methods.tail import fixed_points
from edgemp.compiler.plan.request import Request, SensorNoise
from edgemp.compiler.plan.state.stepper import Stepper
from edgemp.compiler.plan.steps import Place
from edgemp.errors import EdgempError
from edgemp.fitting.misfits import check_labels, require_finite
from edgemp.graph.draws import normal_points
from edgemp.graph.layers import Softmax
from edgemp.methods import Method
from edgemp.reference.sampling import every_value
from edgemp.support.arrays import Float64
from edgemp.trust.accuracy import no_better_than_the_commonest_class
from edgemp.trust.classes import class_labels, class_scores
from edgemp.trust.glitches import Mask
from edgemp.trust.probing import LogProbe
from edgemp.trust.screening import RowNumbers, ScreenedLog

_MOST_NUMBERS = 2**23
_NARROWINGS, _TRIES = 5, 9


def fit_temperature(bundle: Bundle, log: ScreenedLog) -> tuple[float, dict[str, Any]]:
    """Return the temperature for the default method's mean probabilities, and its figures on the held-out rows."""
    classifier = _Classifier(bundle, log)
    rows = classifier.affordable(log.fitted)
    logits, labels = classifier.logits(rows), classifier.labels(rows)
    check_labels(_probabilities(logits, 1).argmax(1), labels, log)

    def loss(temperature: float) -> float:
        # One more row is counted as wrong. Without it, a log with no mistakes would make the model certain.
        chances = np.log(np.maximum(_probabilities(logits, temperature), math.ulp(0)))
        return float(-chances[np.arange(len(rows)), labels].sum() - chances.mean())

    # A mixture's loss need not be convex, so the search narrows a grid.
    low, high = LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE
    for _ in range(_NARROWINGS):
        grid = np.geomspace(low, high, _TRIES)
        best = int(np.argmin([loss(each) for each in grid]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, _TRIES - 1)]
    temperature = float(grid[best])
    faults = [each.message for each in no_better_than_the_commonest_class(_probabilities(logits, temperature), labels)]

    tried = classifier.affordable(log.held_out)
    logits, labels = classifier.logits(tried), classifier.labels(tried)
    before, after = (_figures(_probabilities(logits, each), labels) for each in (1, temperature))
    return temperature, {"rows": len(tried), "before": before, "after": after, "faults": faults}


def _figures(probabilities: Float64, labels: RowNumbers) -> dict[str, float]:
    scores = class_scores(probabilities, labels)
    return {name: figure for name, figure in vars(scores).items() if isinstance(figure, float)}


def _probabilities(logits: Float64, temperature: float) -> Float64:
    """Average the softmax over each row's points. `logits` has the shape (rows, points, classes)."""
    weights = np.exp((logits - logits.max(-1, keepdims=True)) / temperature)
    return np.asarray((weights / weights.sum(-1, keepdims=True)).mean(1))


class _Classifier:
    """It reads the logits at the fixed points over which the default method averages its probabilities."""

    def __init__(self, bundle: Bundle, log: ScreenedLog) -> None:
        if refusal := bundle.refusal(Method().name):
            raise EdgempError(refusal)
        self._bundle, self._log = bundle, log
        self._stages = [swept_network(member, uncertain=True) for member in bundle.network.members]
        self._probes = [self._probe(index) for index in range(len(self._stages))]

    def affordable(self, mask: Mask) -> RowNumbers:
        points = sum(len(normal_points(trunk.output.width)) for trunk, _ in self._stages)
        most = max(_MOST_NUMBERS // (points * self._bundle.outputs), 200)
        return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(mask))[:most])

    def labels(self, rows: RowNumbers) -> RowNumbers:
        return class_labels(self._log, rows, self._bundle.outputs)

    def logits(self, rows: RowNumbers) -> Float64:
        """Return the logits as (rows, points, classes). Each member of an ensemble has as many points as the others."""
        members = []
        for probe, (trunk, tail) in zip(self._probes, self._stages, strict=True):
            assert tail is not None
            points = probe.at(self._log, rows)
            require_finite(points, self._log, rows)
            values = every_value(tail, points.reshape(len(rows), -1, trunk.output.width).astype(np.float64))
            members.append(values[tail.every(Softmax)[0].source])
        count = max(each.shape[1] for each in members)
        return np.hstack([each[:, np.arange(count) % each.shape[1]] for each in members])

    def _probe(self, member: int) -> LogProbe:
        bundle, method = self._bundle, Method()

        def plan(builder: PlanBuilder, x: Place, stepper: Stepper | None = None) -> list[Place]:
            noise = SensorNoise.frozen(builder, bundle.input_variance)
            is_noisy = noise is not None or self._stages[member].trunk.is_random
            request = Request(x, noise, full=is_noisy, trunk_only=True)
            estimate = (stepper or Member(builder, bundle, member, method)).estimate(request)
            points = fixed_points(builder, estimate) if is_noisy else estimate.mean
            return [points.row(index) for index in range(points.rows)]

        return LogProbe(bundle, method, plan)
