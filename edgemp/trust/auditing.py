"""Say whether a bundle's uncertainty can be trusted on the user's rows."""

import math
from collections.abc import Collection
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.methods import MAX_SAMPLES, METHODS, Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import Float32, as_variances
from edgemp.support.progress import Progress, no_progress
from edgemp.trust import findings
from edgemp.trust.against_truth import against_labels, against_values
from edgemp.trust.agreement import Tolerance, recommend
from edgemp.trust.baseline import MonteCarloBaseline
from edgemp.trust.glitches import Mask
from edgemp.trust.moments import Predictions, Rows
from edgemp.trust.monte_carlo import affordable
from edgemp.trust.outputs import Outputs
from edgemp.trust.results import AuditReport, Evidence
from edgemp.trust.rounding import RoundingError, rounding_error
from edgemp.trust.screening import ScreenedLog, screen_for

_FEWEST_MASKS = 100
_ROUNDING_MULTIPLY_ADDS = 4e9  # The float64 reference runs this many in a few seconds.
_FEWEST_ROUNDING_ROWS, _MOST_ROUNDING_ROWS = 128, 2_048

Audit = tuple[AuditReport, Evidence]


def audit(
    bundle: Bundle,
    inputs: Any,
    truth: Any = None,
    *,
    method: str | None = None,
    input_variance: ArrayLike | None = None,
    masks: int | None = None,
    seed: int = 0,
    keep_all: bool = False,
) -> AuditReport:
    """Compare every method with Monte Carlo on `inputs`, (n, d) or a `Log`, and look for the known faults of dropout.

    With `truth`, (n, k) or class labels, also measure the errors and the coverage. The verdict is for `method`, which
    defaults to the bundle's. `input_variance` is sensor noise, (d,) or (n, d), in place of any that was frozen.
    Monte Carlo draws `masks` masks on as many rows as take a few seconds. The default is 10,000, or as few as 2,000 for
    a large model. `keep_all` judges glitches and idle rows too.
    """
    log = screened(bundle, inputs, truth, keep_all)
    report, _ = Auditor(bundle, log, method=method, input_variance=input_variance, masks=masks, seed=seed).run()
    return report


def screened(bundle: Bundle, inputs: Any, truth: Any = None, keep_all: bool = False) -> ScreenedLog:
    """Screen a log for a bundle whose calibration, if it has one, names its variance heads."""
    calibration = getattr(bundle, "calibration", None)
    heads = [head for _, head in calibration.variance_heads] if calibration else []
    return screen_for(bundle, inputs, truth, keep_all, heads or None)


class Auditor:
    """This holds an audit's checked arguments. The command line runs it with a progress bar, and draws its evidence."""

    def __init__(
        self,
        bundle: Bundle,
        log: ScreenedLog,
        *,
        method: str | None = None,
        input_variance: ArrayLike | None = None,
        masks: int | None = None,
        seed: int = 0,
        held_out_only: bool = False,
    ) -> None:
        self._bundle, self._log, self._held_out_only = bundle, log, held_out_only
        self._method = Method(bundle.method if method is None else method, seed=seed)
        self._masks, self._seed = None if masks is None else _checked_masks(masks), int(seed)
        self._noise: Float32 | None = None
        if input_variance is not None:
            if bundle.network.has_state:
                raise EdgempError("A model with a state takes no noise with a call. Give input_variance to freeze.")
            self._noise = as_variances(input_variance, "input_variance", log.inputs.shape)
        self._baseline: MonteCarloBaseline | None = None

    @property
    def has_uncertainty(self) -> bool:
        return self._bundle.network.is_random or self._has_sensor_noise

    @property
    def _has_sensor_noise(self) -> bool:
        noise = self._bundle.input_variance if self._noise is None else self._noise
        return noise is not None and bool(noise.any())

    def baseline(self, progress: Progress = no_progress) -> MonteCarloBaseline:
        """Sample Monte Carlo, the first time that it is asked for."""
        if self._baseline is None:
            rows, masks = affordable(self._bundle, self._masks, sensor_noise=self._has_sensor_noise)
            self._baseline = MonteCarloBaseline(self._bundle, self._sample(rows), masks, self._seed, progress)
        return self._baseline

    def rounding_error(self, build: Bundle) -> RoundingError:
        rows = _ROUNDING_MULTIPLY_ADDS // max(self._bundle.network.multiply_adds, 1)
        sample = self._sample(int(np.clip(rows, _FEWEST_ROUNDING_ROWS, _MOST_ROUNDING_ROWS)))
        return rounding_error(build, self._bundle, sample)

    def run(self, progress: Progress = no_progress, methods: Collection[str] = METHODS) -> Audit:
        """Score `methods`, which must include the audited one. Without `plain`, their unit, the costs are 0."""
        if refusal := self._bundle.refusal(self._method.name):
            raise EdgempError(refusal)
        runnable = [name for name in methods if not self._bundle.refusal(name)]
        return self._audit(self._bundle, self._method, self._log, runnable, progress)

    def run_on_build(self, build: Bundle, log: ScreenedLog, progress: Progress) -> Audit:
        """Compare a build with the bundle that it was made from. `log` also marks the incidents that were found."""
        return self._audit(build, Method(build.method), log, [build.method], progress)

    def _judged(self, log: ScreenedLog) -> Mask:
        return log.held_out if self._held_out_only else log.kept

    def _rows(self, chosen: Mask) -> Rows:
        every_row = Rows(self._log.inputs, self._noise, (self._log.source, np.arange(len(chosen))))
        return every_row.take(np.flatnonzero(chosen))

    def _sample(self, count: int) -> Rows:
        rows = self._rows(self._judged(self._log))
        return rows.stretches(count) if self._bundle.network.has_state else rows.sample(count, self._seed)

    def _audit(
        self, bundle: Bundle, method: Method, log: ScreenedLog, methods: Collection[str], progress: Progress
    ) -> Audit:
        report = AuditReport(int(self._judged(log).sum()), method.name, set_aside=log.sentences())
        evidence = Evidence(Outputs.of(bundle), log)
        if self.has_uncertainty:
            report, evidence = self._against_monte_carlo(report, evidence, methods, progress)
            report, evidence = self._with_faults_of_dropout(report, evidence, method)
        elif _has_calibrated_variance(bundle):
            report = replace(report, has_sound_variance=method.traits.uncertain)
        else:
            report, method = replace(report, findings=[findings.NO_UNCERTAINTY]), Method("plain")
        if bundle.network.precision != "float32":
            rounding = self.rounding_error(bundle)
            found = findings.differing_from_source(rounding, evidence.outputs)
            report = replace(report, rounding=rounding, findings=[*report.findings, *found])
        if log.truth is None and bundle.input_range is None:
            return report, evidence
        stepped = log.without_truth().usable  # A state meets every sound input, even where the truth is unsound.
        moments, statuses = self._rows(stepped).with_statuses(Predictor(bundle, method))
        moments, is_flagged = moments.take(log.usable[stepped]), statuses[log.usable[stepped]] != 0
        if bundle.input_range is not None:
            report = replace(report, flagged=float(is_flagged[log.kept[log.usable]].mean()))
        if log.truth is None:
            return report, evidence
        if evidence.outputs.takes_labels(log.truth):
            return against_labels(report, evidence, self._judged(log), moments), evidence
        return against_values(report, evidence, self._judged(log), moments, is_flagged, method)

    def _against_monte_carlo(
        self, report: AuditReport, evidence: Evidence, methods: Collection[str], progress: Progress
    ) -> Audit:
        baseline, outputs = self.baseline(progress), evidence.outputs
        monte_carlo = baseline.monte_carlo
        report = replace(report, sampled_rows=len(baseline.rows), masks=monte_carlo.masks)
        if not monte_carlo.judged.any():
            return replace(report, findings=[findings.NOTHING_TO_JUDGE]), evidence
        moments, scores = {}, {}
        for done, name in enumerate(methods):
            progress(f"Running {name}", done / len(methods))
            moments[name], scores[name] = baseline.score(outputs.bundle, Method(name, seed=self._seed))
        plain_seconds = scores["plain"].cost if "plain" in scores else math.inf
        scores = {name: replace(each, cost=each.cost / plain_seconds) for name, each in scores.items()}
        own, tolerance = scores[report.method], Tolerance.against(monte_carlo)
        recommended = recommend(scores, monte_carlo)
        report = replace(
            report,
            has_sound_variance=own.within_tolerance,
            findings=list(findings.disagreement(report.method, own, tolerance, recommended, outputs)),
            methods=scores,
            tolerance=tolerance,
            recommended=recommended,
            apart_share=float(1 - monte_carlo.judged.mean()),
        )
        return report, replace(evidence, monte_carlo=monte_carlo.moments, methods=moments)

    def _with_faults_of_dropout(self, report: AuditReport, evidence: Evidence, method: Method) -> Audit:
        """Look only for the faults whose remedy, a calibration or a guard, the bundle does not have yet."""
        outputs, log, baseline = evidence.outputs, evidence.log, self.baseline()
        if not method.traits.uncertain or (_has_calibrated_variance(outputs.bundle) and outputs.bundle.guard):
            return report, evidence
        predictor, found = Predictor(replace(outputs.bundle, calibration=None), method), [*report.findings]
        if not _has_calibrated_variance(outputs.bundle):
            # The method can afford every row, but where it is off, only Monte Carlo shows how the model behaves.
            if report.has_sound_variance:
                raw = self._rows(self._judged(log)).through(predictor)
            else:
                raw = Predictions(baseline.rows.through(predictor).mean, baseline.output_moments.variance)
            truth = None if log.truth is None else log.truth[log.kept].astype(np.float64)
            found += [*findings.collapse(outputs, raw, truth), *findings.following_size(outputs, raw)]
            evidence = replace(evidence, raw=raw)
        if not outputs.bundle.guard:
            found += findings.saturation(outputs, baseline.rows, predictor)
        return replace(report, findings=found), evidence


def _checked_masks(masks: object) -> int:
    if not isinstance(masks, Integral) or not _FEWEST_MASKS <= int(masks) <= MAX_SAMPLES:
        raise EdgempError(f"masks must be a whole number from {_FEWEST_MASKS} to {MAX_SAMPLES:,}, not {masks!r}.")
    return int(masks)


def _has_calibrated_variance(bundle: Bundle) -> bool:
    """A classifier's calibration has only a temperature, and leaves the variance as it was."""
    return bool(bundle.calibration and bundle.calibration.fits)
