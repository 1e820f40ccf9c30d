"""Take a bundle through the steps in each precision that could win, and check the one that does."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgemp import harness
from edgemp.bundle import Bundle
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.compiler.c.header import GENERIC, Header
from edgemp.deployment.budget import Budget, Cost
from edgemp.deployment.candidates import Candidate, Errors, Judge, best_of, judge_for, label
from edgemp.emit.headers import instruction_set_of
from edgemp.emit.targets import Target, find_target
from edgemp.errors import EdgempError
from edgemp.fitting.calibrating import Calibrator
from edgemp.fitting.guarding import fit_guard
from edgemp.fitting.order import steps_left
from edgemp.fitting.quantizing import quantized
from edgemp.fitting.refining import Refiner
from edgemp.harness import remote, serial_port
from edgemp.harness.benchmark import measure
from edgemp.harness.building import DoesNotFitError
from edgemp.harness.desktop import NUMBA
from edgemp.methods import DEFAULT_METHOD, SINGLE_SHOTS, Method
from edgemp.support.arrays import Float32
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.auditing import Auditor
from edgemp.trust.results import AuditReport, Evidence
from edgemp.trust.yardstick import DEFAULT_MASKS


@dataclass(frozen=True, eq=False)
class Deployment:
    source: Bundle
    processor: Target
    candidates: list[Candidate]
    skipped: dict[str, str]
    """What was not tried, and why."""
    best: Candidate | None
    """What is kept, or else what came nearest. None if the target itself is too small for all."""
    audit: tuple[AuditReport, Evidence]
    verification: harness.Verification | None
    """Only of a build that fits and is accurate."""

    @property
    def passed(self) -> bool:
        return self.verification is not None and self.verification.passed

    def header(self, name: str) -> str:
        assert self.best is not None
        header = Header(self.best.bundle, Method(self.best.method), instruction_set_of(self.processor), name)
        macro = f"{header.prefix.upper()}_PREDICT_ONLY"
        small = f"#ifndef {macro}\n#define {macro} /* to stay within the RAM budget */\n#endif\n"
        return small * self.best.cost.predict_only + header.text


class Search:
    def __init__(
        self,
        bundle: Bundle,
        inputs: Float32,
        truth: Float32 | None,
        target: str,
        budget: Budget,
        progress: Progress = no_progress,
    ) -> None:
        self._source, self._inputs, self._truth = bundle, inputs, truth
        self._target, self._budget, self._progress = target, budget, progress
        self._processor, self._steps = buildable(target), steps_left(bundle)
        self._auditor = Auditor(bundle, inputs, None, None, DEFAULT_MASKS, seed=0)
        self._candidates: dict[str, Candidate] = {}
        self._skipped: dict[str, str] = {}
        if truth is not None:
            self._calibrator(bundle)  # so that a truth that does not suit is refused before the long work

    def run(self) -> Deployment:
        roundings = ("float16", "int8") if "quantize" in self._steps else ()
        self._try(self._source)
        for precision in roundings:
            self._try(quantized(self._source, self._inputs, precision, self._during(f"Quantising to {precision}")))
        # Even a failure should name the budget that a finished build needs.
        while (best := self._best) and not best.is_final:
            self._finish(best.bundle)

        verification = None
        if best and best.fits and best.errors.within_tolerance:
            self._progress(f"Verifying {best} on {self._target}", 0)
            verification = harness.verify(best.bundle, self._target, [best.method])
        final, method = (best.bundle, best.method) if best else (self._source, DEFAULT_METHOD)
        audit = Auditor(final, self._inputs, self._truth, None, DEFAULT_MASKS, 0, method).run(self._during("Auditing"))
        skipped = {name: reason for name, reason in self._skipped.items() if name not in self._candidates}
        return Deployment(
            self._source, self._processor, [*self._candidates.values()], skipped, best, audit, verification
        )

    @cached_property
    def _methods(self) -> tuple[str, ...]:
        """Cheapest first. At the cost of a single shot, `mc` is never within tolerance."""
        if self._auditor.has_uncertainty:
            return SINGLE_SHOTS[::-1]
        is_calibrated = self._truth is not None or self._source.calibration is not None
        return SINGLE_SHOTS[-1:] if is_calibrated else ("plain",)

    @cached_property
    def _judge(self) -> Judge:
        return judge_for(self._auditor, self._during("Sampling Monte Carlo"))

    @property
    def _best(self) -> Candidate | None:
        return best_of([*self._candidates.values()]) if self._candidates else None

    def _try(self, bundle: Bundle) -> None:
        """The later steps are slow and only add to a build's cost, so it is first measured without them."""
        costs = {}
        for method in self._methods:
            if cost := self._cost(bundle, method):
                if self._could_win(bundle, method, cost):
                    return self._finish(bundle)
                costs[method] = cost
        for method, cost in costs.items():
            if cost.excess:
                self._add(Candidate(bundle, method, self._errors(bundle, method), cost, is_final=False))
            else:
                self._skipped[label(bundle, method)] = (
                    f"That would be less accurate than {self._best}, or tie and be slower."
                )
        return None

    def _could_win(self, bundle: Bundle, method: str, cost: Cost) -> bool:
        """At best, it is all but as accurate as the same method with finer weights."""
        finer = (each.errors for each in self._candidates.values() if each.method == method and each.is_final)
        errors = next(finer, Errors())
        hope = Candidate(bundle, method, replace(errors, median=np.nextafter(errors.median, 1).item()), cost)
        return hope.fits and best_of([*self._candidates.values(), hope]) is hope

    def _finish(self, bundle: Bundle) -> None:
        precision = bundle.network.precision
        if "refine" in self._steps and self._auditor.has_uncertainty:
            try:
                bundle = Refiner(bundle, self._inputs, seed=0).run(self._during(f"Refining in {precision}"))
            except EdgempError as refusal:
                self._skipped["refine"] = str(refusal)
        final = bundle
        if "guard" in self._steps:
            final = fit_guard(final, self._inputs, self._during(f"Guarding in {precision}"))
        if self._truth is not None:
            final = self._calibrator(final).run(self._during(f"Calibrating in {precision}"))
        for method in self._methods:
            self._candidates.pop(label(bundle, method), None)
            if cost := self._cost(final, method):
                self._add(Candidate(final, method, self._errors(bundle, method), cost))

    def _add(self, candidate: Candidate) -> None:
        self._candidates[str(candidate)] = candidate

    def _cost(self, bundle: Bundle, method: str) -> Cost | None:
        self._progress(f"Measuring {label(bundle, method)} on {self._target}", 0)
        try:
            return Cost(measure(bundle, self._target, Method(method), self._budget.deadline), self._budget)
        except DoesNotFitError as error:
            self._skipped[label(bundle, method)] = str(error)
            return None

    def _errors(self, bundle: Bundle, method: str) -> Errors:
        judge = self._judge
        self._progress(f"Scoring {label(bundle, method)}", 0)
        return judge(replace(bundle, calibration=None), method)

    def _calibrator(self, bundle: Bundle) -> Calibrator:
        """A calibration that is replaced hands on its coverage and its variance heads."""
        old = self._source.calibration
        coverage, heads = (old.coverage, [head for _, head in old.variance_heads]) if old else (DEFAULT_COVERAGE, [])
        assert self._truth is not None
        return Calibrator(bundle, self._inputs, self._truth, coverage, None, heads or None)

    def _during(self, stage: str) -> Progress:
        return lambda _, done: self._progress(stage, done)


def buildable(target: str) -> Target:
    if target in (NUMBA, GENERIC) or target.startswith(serial_port.SCHEME):
        raise EdgempError(
            f"deploy builds and runs several images, which it cannot do on {target}. Give host, the board's core as"
            " `edgemp targets` names it, a target's folder, or ssh://USER@HOST."
        )
    if target.startswith(remote.SCHEME):
        return remote.Board(target).target
    processor = find_target(target, others=["ssh://HOST"])
    processor.require_programs()
    return processor
