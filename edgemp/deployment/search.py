"""Take a bundle through the steps, in coarser precisions only as the budget demands, and check the build that wins."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from edgemp import harness
from edgemp.bundle import Bundle
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.deployment.budget import Cost
from edgemp.deployment.candidates import Candidate, agreement_of, best_of, label
from edgemp.deployment.faults import Fault, faults_of, guard_trial
from edgemp.deployment.request import Request
from edgemp.deployment.result import Deployment
from edgemp.emit.headers import header_for
from edgemp.errors import EdgempError
from edgemp.fitting.calibrating import CalibrateStep
from edgemp.fitting.guarding import GuardStep
from edgemp.fitting.misfits import MisfitError
from edgemp.fitting.quantizing import QuantizeStep
from edgemp.fitting.refining import RefineStep
from edgemp.fitting.steps import Fitted, Step, run_step, steps_left
from edgemp.graph.structure import noisy_states
from edgemp.harness.benchmark import measure
from edgemp.harness.building import DoesNotFitError
from edgemp.harness.visiting import processor_for
from edgemp.methods import SINGLE_SHOTS, Method
from edgemp.support.arrays import Float32
from edgemp.support.progress import Progress, no_progress
from edgemp.trust.auditing import Auditor
from edgemp.trust.outputs import Outputs
from edgemp.trust.screening import ScreenedLog

PRECISIONS = ("float32", "float16", "int8")

_FEWEST_ROWS = 100  # A fifth are held out, and fewer than that could show no fault beyond chance.
_TIMED_MULTIPLY_ADDS = 3e7  # An emulator runs this many in a few seconds.
_TIMED_VALUES = 3_000  # An emulator takes this many through its serial port in a second.
_FEWEST_TIMED_ROWS, _MOST_TIMED_ROWS = 4, 128


class Search:
    def __init__(self, bundle: Bundle, log: ScreenedLog, request: Request, progress: Progress = no_progress) -> None:
        self._source, self._log, self._request, self._progress = bundle, log, request, progress
        self._processor, self._steps = processor_for(request.target), steps_left(bundle)
        self._auditor = Auditor(bundle, log, held_out_only=True)
        self._candidates: dict[str, Candidate] = {}
        self._skipped: dict[str, str] = {}
        self._misfit: Fault | None = None
        if (count := log.kept.sum()) < _FEWEST_ROWS or not log.held_out.any():
            raise EdgempError(f"deploy needs {_FEWEST_ROWS} rows to judge a build, and has {count}. Give thousands.")
        if request.linearize and bundle.network.has_state:
            raise EdgempError("A model with a state has no linearize. Leave out --linearize.")
        if log.truth is not None:
            self._calibration().check(log)
        self._precisions = _chosen("precision", request.precision, self._open_precisions())
        self._methods = _chosen("method", request.method, self._open_methods())

    def run(self) -> Deployment:
        for precision in self._precisions:
            if self._is_settled():
                break
            if bundle := self._quantized(precision):
                self._try(bundle)
        while unfinished := self._worth_finishing():
            self._finish(unfinished.bundle)

        best = self._best
        build, log = (best.bundle, best.log) if best else (replace(self._source, method="plain"), self._log)
        audit, evidence = self._auditor.run_on_build(build, log, self._during("Auditing"))
        trial = guard_trial(self._source, build, log, audit.flagged)
        faults = faults_of(self._source, audit, trial, self._misfit)
        verification = None
        if best and best.fits and best.agreement.within_tolerance and not faults:
            target = self._request.target
            self._progress(f"Verifying {best} on {target}", 0)
            verification = harness.verify(build, target, [best.method], predict_only=not self._request.linearize)
        return Deployment(
            source=self._source,
            request=self._request,
            processor=self._processor,
            candidates=list(self._candidates.values()),
            skipped={name: reason for name, reason in self._skipped.items() if name not in self._candidates},
            best=best,
            audit=audit,
            evidence=evidence,
            guard_trial=trial,
            faults=faults,
            verification=verification,
        )

    def _open_precisions(self) -> tuple[str, ...]:
        return PRECISIONS if "quantize" in self._steps else (self._source.network.precision,)

    def _open_methods(self) -> tuple[str, ...]:
        """List them cheapest first. At the cost of a single shot, `mc` is never within tolerance."""
        if self._auditor.has_uncertainty:
            return SINGLE_SHOTS[::-1]
        truth, calibration = self._log.truth, self._source.calibration
        if truth is None:
            gets_a_variance = bool(calibration and calibration.fits)
        else:
            gets_a_variance = not Outputs.of(self._source).takes_labels(truth)
        return SINGLE_SHOTS[-1:] if gets_a_variance else ("plain",)

    @property
    def _best(self) -> Candidate | None:
        return best_of(list(self._candidates.values())) if self._candidates else None

    def _is_settled(self) -> bool:
        """Rounding makes nothing more accurate. So stop once a build that fits ties with the most thorough method."""
        best = self._best
        if best is None or not best.fits:
            return False
        if self._misfit:
            return True
        thorough = [each for each in self._candidates.values() if each.method == self._methods[-1] and each.is_final]
        if any(each.fits for each in thorough):
            return True
        return best.agreement.within_tolerance and any(best.agreement.ties(each.agreement) for each in thorough)

    def _worth_finishing(self) -> Candidate | None:
        """Even a failure should name the budget that a finished build needs, in a precision that is fine enough."""
        precise = [each for each in self._candidates.values() if each.agreement.outputs.within_tolerance]
        wanted = [self._best, best_of(precise) if precise else None]
        return next((each for each in wanted if each and not each.is_final), None)

    def _quantized(self, precision: str) -> Bundle | None:
        if precision == self._source.network.precision:
            return self._source
        try:
            start = Fitted(self._source, self._log)
            return self._fit(QuantizeStep(precision), start, f"Quantising to {precision}").bundle
        except EdgempError as refusal:
            self._skipped[precision] = str(refusal)
            return None

    def _try(self, bundle: Bundle) -> None:
        """The later steps are slow and only add to a build's cost, so it is first measured without them."""
        if "refine" in self._steps and noisy_states(bundle.network, bundle.input_variance is not None):
            self._finish(bundle)  # Here refining lowers the cost, by carrying the state's covariance in a basis.
            return
        fit_already = {each.method for each in self._candidates.values() if each.fits}
        over_budget = []
        for method in (each for each in self._methods if each not in fit_already):
            build = replace(bundle, method=method)
            is_refused = self._refusal(build)  # Refining may lift a refusal, so it cannot be ruled out yet.
            cost = None if is_refused else self._cost(build, None)
            if is_refused or (cost and not cost.excess):
                self._finish(bundle)
                return
            if cost:
                over_budget.append((build, cost))
        for build, cost in over_budget:
            self._add(build, self._log, cost, is_final=False)

    def _finish(self, bundle: Bundle) -> None:
        precision, fitted = bundle.network.precision, Fitted(bundle, self._log)
        if "refine" in self._steps and self._auditor.has_uncertainty:
            try:
                fitted = self._fit(RefineStep(seed=0), fitted, f"Refining in {precision}")
            except EdgempError as refusal:
                self._skipped["refine"] = str(refusal)
        if "guard" in self._steps:
            fitted = self._fit(GuardStep(), fitted, f"Guarding in {precision}")
        methods = self._methods
        if self._log.truth is not None:
            try:
                fitted = self._fit(self._calibration(), fitted, f"Calibrating in {precision}")
            except MisfitError as misfit:
                self._misfit = Fault(misfit.kind, str(misfit))
                methods = methods if self._auditor.has_uncertainty else ("plain",)
        for method in self._methods:
            self._candidates.pop(label(replace(bundle, method=method)), None)
        for method in methods:
            build = replace(fitted.bundle, method=method)
            if refusal_text := self._refusal(build):
                self._skipped[label(build)] = refusal_text
            elif cost := self._cost(build, self._timed_rows):
                self._add(build, fitted.log, cost, is_final=True)

    def _fit(self, step: Step, start: Fitted, stage: str) -> Fitted:
        """Each step gets the log as it was screened, as its own command would. Their incidents are gathered."""
        self._progress(stage, 0)
        bundle, log = run_step(step, start.bundle, self._log, self._during(stage))
        incidents = [each for each in log.set_aside if each not in self._log.set_aside]
        return Fitted(bundle, replace(start.log, set_aside=(*start.log.set_aside, *incidents)))

    def _calibration(self) -> CalibrateStep:
        """A calibration that is replaced hands on its coverage and its variance heads."""
        old = self._source.calibration
        coverage, heads = (old.coverage, [head for _, head in old.variance_heads]) if old else (DEFAULT_COVERAGE, [])
        return CalibrateStep(coverage, None, heads or None)

    def _refusal(self, build: Bundle) -> str | None:
        """Say why the bundle cannot be compiled with the method that it records, if it cannot."""
        try:
            header_for(build, Method(build.method), self._processor, predict_only=True)
        except EdgempError as refusal:
            return str(refusal)
        return None

    def _cost(self, build: Bundle, rows: Float32 | None) -> Cost | None:
        request = self._request
        self._progress(f"Measuring {label(build)} on {request.target}", 0)
        try:
            measured = measure(
                build, request.target, Method(build.method), predict_only=not request.linearize, rows=rows
            )
        except DoesNotFitError as error:
            self._skipped[label(build)] = str(error)
            return None
        return Cost(measured, request.budget)

    @cached_property
    def _timed_rows(self) -> Float32:
        """Choose as many rows as can be timed quickly: half from all over the log, and half its most extreme."""
        rows = self._log.inputs[self._log.usable]
        multiply_adds = max(self._source.network.multiply_adds, 1)
        affordable = min(_TIMED_MULTIPLY_ADDS // multiply_adds, _TIMED_VALUES // self._source.inputs)
        half = int(np.clip(affordable, _FEWEST_TIMED_ROWS, _MOST_TIMED_ROWS)) // 2
        distances = (np.abs(rows - rows.mean(0)) / np.where(rows.std(0) > 0, rows.std(0), 1)).max(1)
        spread_out = np.linspace(0, len(rows) - 1, half).astype(int)
        return rows[np.union1d(spread_out, np.argsort(distances)[-half:])]

    def _add(self, build: Bundle, log: ScreenedLog, cost: Cost, *, is_final: bool) -> None:
        self._progress(f"Scoring {label(build)}", 0)
        agreement = agreement_of(build, self._auditor, self._during("Sampling Monte Carlo"))
        self._candidates[label(build)] = Candidate(build, log, agreement, cost, is_final)

    def _during(self, stage: str) -> Progress:
        return lambda _, done: self._progress(stage, done)


def _chosen(what: str, given: str | None, choices: tuple[str, ...]) -> tuple[str, ...]:
    if given not in (None, *choices):
        raise EdgempError(f"deploy cannot give this model the {what} {given!r}. Choose from {', '.join(choices)}.")
    return choices if given is None else (given,)
