"""Add an audit's figures and findings against true values or class labels.

The predictions have an entry for each usable row of the log. `judged` marks, among all its rows, those that count.
"""

from dataclasses import replace

import numpy as np

from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.methods import Method
from edgemp.support.arrays import rms
from edgemp.trust import accuracy
from edgemp.trust.classes import class_labels, class_scores
from edgemp.trust.coverage import Residuals
from edgemp.trust.glitches import Mask
from edgemp.trust.moments import Predictions
from edgemp.trust.results import AuditReport, Evidence


def against_values(
    report: AuditReport, evidence: Evidence, judged: Mask, moments: Predictions, is_flagged: Mask, method: Method
) -> tuple[AuditReport, Evidence]:
    outputs, log, labels = evidence.outputs, evidence.log, evidence.outputs.labels
    assert log.truth is not None
    if not method.traits.uncertain:
        moments = replace(moments, variance=np.zeros_like(moments.mean))
    moments, truth = moments.columns(outputs.predicted), log.truth[log.usable].astype(np.float64)
    kept, judged = log.kept[log.usable], judged[log.usable]
    everywhere, residuals = Residuals(moments, truth), Residuals(moments.take(judged), truth[judged])

    coverage, factor = DEFAULT_COVERAGE, None
    if (calibration := outputs.bundle.calibration) and method.name in calibration.fits:
        coverage, factor = calibration.coverage, calibration.fits[method.name].conformal_factor[outputs.predicted]
    figures = residuals.accuracy(coverage, factor)
    constant_rmse = rms(truth[judged] - truth[kept].mean(0)).tolist()

    # No step fits a mean to the truth, so every kept row can speak to these.
    rows, runs = np.flatnonzero(log.kept), log.source.run_of_row[log.kept]
    shifted = () if log.keep_all else accuracy.out_of_step(moments.mean[kept], truth[kept], rows, runs)
    found = [*shifted, *accuracy.worse_than_a_constant(labels, moments.mean[kept], truth[kept]), *report.findings]
    if method.traits.uncertain:
        is_covered = everywhere.z_scores <= [each.factor for each in figures]
        by_output = dict(zip(labels, is_covered[judged].T, strict=True))
        found += accuracy.miscoverage(by_output, coverage, calibrated=factor is not None)
        is_silent_incident = ~log.without("incident")[log.usable] & ~is_flagged
        missed = np.sum(~is_covered[is_silent_incident], axis=0) / np.sum(kept | is_silent_incident)
        found += accuracy.unflagged_incidents(dict(zip(labels, missed.tolist(), strict=True)))
        if factor is not None:
            is_idle = ~log.without("idle")[log.usable] & ~is_flagged
            at_rest = dict(zip(labels, everywhere.z_scores[is_idle].T, strict=True))
            found += accuracy.misses_at_rest(at_rest, factor.tolist())
    report = replace(
        report,
        findings=found,
        is_calibrated=factor is not None,
        nominal_coverage=coverage if method.traits.uncertain else None,
        accuracy=dict(zip(labels, figures, strict=True)),
        constant_rmse=dict(zip(labels, constant_rmse, strict=True)),
    )
    return report, replace(evidence, residuals=residuals, log_residuals=everywhere)


def against_labels(report: AuditReport, evidence: Evidence, judged: Mask, moments: Predictions) -> AuditReport:
    bundle, log = evidence.outputs.bundle, evidence.log
    probabilities = evidence.outputs.probabilities(moments.mean)
    labels = class_labels(log, np.flatnonzero(log.usable), bundle.outputs)
    kept, judged = log.kept[log.usable], judged[log.usable]
    scores, is_calibrated = class_scores(probabilities[judged], labels[judged]), bundle.calibration is not None
    is_right = (probabilities.argmax(1) == labels)[judged]
    found = [
        *accuracy.no_better_than_the_commonest_class(probabilities[kept], labels[kept]),
        *report.findings,
        *accuracy.overconfidence(scores, is_right, calibrated=is_calibrated),
    ]
    return replace(report, findings=found, is_calibrated=is_calibrated, classes=scores)
