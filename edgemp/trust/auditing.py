"""Say whether a bundle's uncertainty can be trusted on the user's rows."""

import math
from collections.abc import Collection
from dataclasses import replace
from numbers import Integral

from numpy.typing import ArrayLike

from edgemp.bundle import Bundle, require_bundle
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_METHOD, MAX_SAMPLES, METHODS, Method
from edgemp.predictor import Predictor
from edgemp.support.arrays import as_variances
from edgemp.support.progress import Progress, no_progress
from edgemp.trust import findings
from edgemp.trust.agreement import MethodScore, Tolerance, recommend
from edgemp.trust.coverage import Residuals
from edgemp.trust.moments import Predictions, Rows, input_rows
from edgemp.trust.monte_carlo import MonteCarlo, affordable_rows
from edgemp.trust.outputs import Outputs
from edgemp.trust.results import AuditReport, Evidence
from edgemp.trust.yardstick import DEFAULT_MASKS, Yardstick

_FEWEST_MASKS = 100


def audit(
    bundle: Bundle,
    inputs: ArrayLike,
    truth: ArrayLike | None = None,
    *,
    input_variance: ArrayLike | None = None,
    masks: int = DEFAULT_MASKS,
    seed: int = 0,
) -> AuditReport:
    """Compare every method with Monte Carlo on `inputs` (n, d), and look for the known faults of dropout.

    With `truth` (n, k), also check that the intervals cover it. `input_variance` is sensor noise, (d,) or (n, d),
    in place of any that was frozen. Monte Carlo draws `masks` masks on as many rows as take a few seconds.
    """
    report, _ = Auditor(bundle, inputs, truth, input_variance, masks, seed).run()
    return report


class Auditor:
    """An audit's checked arguments. The command line runs it with a progress bar, and draws its evidence."""

    def __init__(
        self,
        bundle: Bundle,
        inputs: ArrayLike,
        truth: ArrayLike | None,
        input_variance: ArrayLike | None,
        masks: int,
        seed: int,
        shipped: str = DEFAULT_METHOD,
    ) -> None:
        """`shipped` is the method whose intervals are held to the truth."""
        require_bundle(bundle)
        rows = input_rows(bundle, inputs)
        noise = None if input_variance is None else as_variances(input_variance, "input_variance", rows.shape)
        self.rows = Rows(rows, noise)
        self.bundle, self._shipped = bundle, shipped
        self.raw = replace(bundle, calibration=None)
        self.outputs = Outputs.of(bundle)
        self.truth = None if truth is None else self.outputs.select(truth, len(rows))
        self.masks = _checked_masks(masks)
        self.seed = int(Method(seed=seed).seed)

    @property
    def has_uncertainty(self) -> bool:
        noise = self.bundle.input_variance if self.rows.input_variance is None else self.rows.input_variance
        return bool(self.bundle.network.is_random or (noise is not None and noise.any()))

    def run(self, progress: Progress = no_progress, methods: Collection[str] = METHODS) -> tuple[AuditReport, Evidence]:
        """`methods` must include the default. Without `plain`, which is their unit, the costs are NaN."""
        if self.has_uncertainty:
            report, evidence = self._against_monte_carlo(methods, progress)
        else:
            passed = self.bundle.calibration is not None
            report = AuditReport(passed, len(self.rows), [findings.NO_UNCERTAINTY])
            evidence = Evidence(self.outputs)
        return self._against_truth(report, replace(evidence, inputs=self.rows.inputs))

    def yardstick(self, progress: Progress = no_progress) -> Yardstick:
        rows = self.rows.sample(affordable_rows(self.raw, self.masks), self.seed)
        return Yardstick(self.raw, rows, self.masks, self.seed, progress)

    def _against_monte_carlo(self, methods: Collection[str], progress: Progress) -> tuple[AuditReport, Evidence]:
        yardstick = self.yardstick(progress)
        sampled, truth, own_truth = yardstick.rows, yardstick.truth, yardstick.own_truth
        report = AuditReport(False, len(self.rows), [findings.NOTHING_TO_JUDGE], len(sampled), truth.masks)
        moments: dict[str, Predictions] = {}
        if truth.judged.any():
            scores = {}
            for done, method in enumerate(methods):
                progress(f"Running {method}", done / len(methods))
                moments[method], scores[method] = yardstick.score(self.raw, Method(method, seed=self.seed))
            report = self._verdict(report, scores, truth)

        # The single shot can afford every row, but where it is off, only MC shows how the model behaves.
        default = Predictor(self.raw, Method(DEFAULT_METHOD))
        if report.passed:
            raw = self.rows.through(default)
        else:
            raw = Predictions(sampled.through(default).mean, own_truth.moments.variance)
        found = [
            *report.findings,
            *findings.collapse(self.outputs, raw, self.truth),
            *findings.following_size(self.outputs, raw),
            *findings.saturation(self.outputs, sampled, default),
        ]
        return replace(report, findings=found), Evidence(self.outputs, raw, truth.moments, moments)

    def _verdict(self, report: AuditReport, scores: dict[str, MethodScore], truth: MonteCarlo) -> AuditReport:
        plain_seconds = scores["plain"].cost if "plain" in scores else math.nan
        scores = {name: replace(each, cost=each.cost / plain_seconds) for name, each in scores.items()}
        default, tolerance, recommended = scores[DEFAULT_METHOD], Tolerance.against(truth), recommend(scores, truth)
        return replace(
            report,
            passed=default.within_tolerance,
            findings=list(findings.disagreement(DEFAULT_METHOD, default, tolerance, recommended)),
            methods=scores,
            tolerance=tolerance,
            recommended=recommended,
            apart_share=float(1 - truth.judged.mean()),
        )

    def _against_truth(self, report: AuditReport, evidence: Evidence) -> tuple[AuditReport, Evidence]:
        if self.truth is None:
            return report, evidence
        calibration, predicted = self.bundle.calibration, self.outputs.predicted
        coverage, factor = DEFAULT_COVERAGE, None
        if calibration:
            coverage, factor = calibration.coverage, calibration.fit_for(self._shipped).conformal_factor[predicted]
        method = self._shipped if calibration or self.has_uncertainty else "plain"
        moments = self.rows.through(Predictor(self.bundle, Method(method)))
        residuals = Residuals(moments.columns(predicted), self.truth)
        accuracy = dict(zip(self.outputs.labels, residuals.accuracy(coverage, factor), strict=True))
        found = [*report.findings, *findings.miscoverage(accuracy, coverage, len(self.rows), bool(calibration))]
        if calibration:
            found += findings.uselessness(self.outputs.labels, residuals)
        report = replace(report, findings=found, nominal_coverage=coverage, accuracy=accuracy)
        return report, replace(evidence, residuals=residuals, monitor_limit=self.bundle.monitor_limit(method))


def _checked_masks(masks: object) -> int:
    if not isinstance(masks, Integral) or not _FEWEST_MASKS <= int(masks) <= MAX_SAMPLES:
        raise EdgempError(f"masks must be a whole number from {_FEWEST_MASKS} to {MAX_SAMPLES:,}, not {masks!r}.")
    return int(masks)
