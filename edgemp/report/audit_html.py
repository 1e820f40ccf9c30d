"""An audit as one self-contained web page."""

from edgemp.report import audit_charts, trust
from edgemp.support.templates import render
from edgemp.trust.results import AuditReport, Evidence


def audit_page(report: AuditReport, evidence: Evidence, template: str = "audit.html.j2", **more: object) -> str:
    """Another `template` extends the audit's, and is given `more`."""
    return render(
        template,
        bundle=evidence.outputs.bundle,
        report=report,
        verdict=trust.verdict(report),
        colour=trust.verdict_colour(report),
        sampling=trust.sampling_sentence(report),
        methods=trust.method_cells(report),
        method_notes=list(trust.method_notes(report)),
        truth=trust.truth_sentence(report),
        accuracy=trust.accuracy_cells(report),
        agreement_charts=audit_charts.against_monte_carlo(evidence),
        calibration_charts=audit_charts.calibration_curves(evidence),
        size_charts=audit_charts.std_against_size(evidence),
        warning_charts=audit_charts.distances_along_the_rows(evidence) + audit_charts.monitor_along_the_rows(evidence),
        output_count=len(evidence.outputs.predicted),
        **more,
    )
