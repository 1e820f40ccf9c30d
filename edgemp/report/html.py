"""An audit or a deployment as one self-contained web page."""

from collections.abc import Mapping, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from edgemp.deployment import Deployment
from edgemp.report import charts, deployment, trust
from edgemp.report.checklist import checklist
from edgemp.trust.results import AuditReport, Evidence
from edgemp.version import VERSION

_PAGES = Environment(
    loader=PackageLoader("edgemp.report", "pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def audit_page(report: AuditReport, evidence: Evidence, input_hashes: Mapping[str, str]) -> str:
    return _PAGES.get_template("audit.html.j2").render(
        _audit_values(report, evidence, input_hashes),
        verdict=trust.verdict(report),
        colour=trust.verdict_colour(report),
        findings=report.findings,
    )


def deployment_page(result: Deployment, input_hashes: Mapping[str, str], commands: Sequence[str]) -> str:
    findings = deployment.findings(result)
    return _PAGES.get_template("deploy.html.j2").render(
        _audit_values(result.audit, result.evidence, input_hashes),
        verdict=deployment.verdict(result),
        colour="red" if not result.passed else "yellow" if findings else "green",
        findings=findings,
        result=result,
        checklist=list(checklist(result)),
        notes=list(deployment.notes(result)),
        remedies=list(deployment.remedies(result)),
        candidates=deployment.candidate_cells(result),
        candidate_notes=list(deployment.candidate_notes(result)),
        plot=charts.error_against_cost(result.candidates, result.best, deployment.compared_quantity(result)),
        commands=commands,
    )


def _audit_values(report: AuditReport, evidence: Evidence, input_hashes: Mapping[str, str]) -> dict[str, object]:
    return {
        "bundle": evidence.outputs.bundle,
        "output_count": len(evidence.outputs.predicted),
        "report": report,
        "version": VERSION,
        "input_hashes": input_hashes,
        "truth": trust.truth_sentence(report),
        "truth_cells": trust.truth_cells(report),
        "calibration_charts": charts.calibration_curves(report, evidence),
        "sampling": trust.sampling_sentence(report),
        "methods": trust.method_cells(report),
        "method_notes": list(trust.method_notes(report)),
        "rounding": report.rounding and trust.rounding_sentence(report.rounding, evidence.outputs),
        "agreement_charts": charts.against_monte_carlo(evidence),
        "size_charts": charts.std_against_size(report, evidence),
        "log_charts": charts.along_the_log(report, evidence),
    }
