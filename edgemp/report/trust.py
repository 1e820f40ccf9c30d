"""Audits and calibrations, for the terminal."""

from collections.abc import Callable, Iterable

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.bundle import Bundle
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, METHODS
from edgemp.report.tables import Cells, as_table
from edgemp.report.warnings import calibration_sentence
from edgemp.trust import AuditReport
from edgemp.trust.agreement import MEDIAN_TOLERANCE, MethodScore
from edgemp.trust.coverage import Accuracy
from edgemp.trust.outputs import Outputs

_ACCURACY = ("RMSE", "NLL", "Interval", "Coverage", "Gaussian coverage")
_COARSE_TOLERANCE = 1.5 * MEDIAN_TOLERANCE


def method_cells(report: AuditReport) -> Cells:
    columns: dict[str, Callable[[MethodScore], str]] = {
        "Std error, median": lambda score: f"{score.median_error:.1%}",
        "Std error, p95": lambda score: f"{score.p95_error:.1%}",
    }
    if report.apart_share:
        columns["Std error, apart"] = lambda score: f"{score.apart_error:.1%}"
    columns["Mean error, stds"] = lambda score: f"{score.mean_error:.3f}"
    if _is_classifier(report):
        columns["Probability error"] = lambda score: f"{score.probability_error:.3f}"
    columns |= {
        "Worth, MC samples": lambda score: (
            f"{score.equivalent_samples:,}{'+' if score.equivalent_samples >= report.masks else ''}"
        ),
        "Cost, plain = 1": lambda score: f"{score.cost:.1f}",
        "Agrees": lambda score: "yes" if score.within_tolerance else "no",
    }
    rows = [
        [f"{name} ({DEFAULT_SAMPLES})" if METHODS[name].sampled else name, *(cell(score) for cell in columns.values())]
        for name, score in report.methods.items()
    ]
    return Cells(["Method", *columns], rows)


def method_notes(report: AuditReport) -> Iterable[str]:
    if report.apart_share:
        yield (
            f"On {report.apart_share:.1%} of the entries MC's std is about 0, where a ratio means nothing."
            " They are judged apart, against their output's usual std."
        )
    if _is_classifier(report):
        yield (
            "A softmax is judged by its logits' std and by its mean probabilities."
            " Do not rely on the std of a probability near 0 or 1."
        )


def accuracy_cells(report: AuditReport) -> Cells:
    return Cells(["Output", *_ACCURACY], [[name, *_accuracy(figures)] for name, figures in report.accuracy.items()])


def sampling_sentence(report: AuditReport) -> str:
    rows = f"{report.sampled_rows:,} of the {report.rows:,}" if report.sampled_rows < report.rows else report.rows
    return f"Against Monte Carlo with {report.masks:,} masks, on {rows} row{'s' if report.rows > 1 else ''}"


def truth_sentence(report: AuditReport) -> str:
    return f"Against the true values, with {_percent(report.nominal_coverage or 0)} intervals"


def verdict(report: AuditReport) -> str:
    if report.tolerance is None and report.masks:
        return "Monte Carlo found no spread, so there is nothing to judge."
    if report.tolerance is None:
        return "The calibration gives the only variance." if report.passed else "This bundle gives no uncertainty."
    limits = f"limits: {report.tolerance.median_error:.1%} median, {report.tolerance.p95_error:.1%} p95"
    agrees = "agrees" if report.passed else "does not agree"
    caveat = ", but see the findings" if report.passed and report.findings else ""
    outcome = f"The default, {DEFAULT_METHOD}, {agrees} with Monte Carlo ({limits}){caveat}."
    is_coarse = report.tolerance.median_error > _COARSE_TOLERANCE
    doubt = " So few masks cannot tell the methods apart: audit with more." if is_coarse else ""
    return f"{outcome} Recommended: {report.recommended}.{doubt}"


def verdict_colour(report: AuditReport) -> str:
    if not report.passed:
        return "red"
    return "yellow" if report.findings else "green"


def audit_summary(report: AuditReport) -> RenderableType:
    parts: list[RenderableType] = []
    if report.methods:
        parts += [
            Text(f"{sampling_sentence(report)}:"),
            as_table(method_cells(report)),
            *map(Text, method_notes(report)),
        ]
    if report.accuracy:
        parts += [Text(f"{truth_sentence(report)}:"), as_table(accuracy_cells(report))]
    parts += _findings(report)
    return Group(*parts, Text(verdict(report), style=verdict_colour(report)))


def short_audit(report: AuditReport) -> RenderableType:
    lines = []
    if score := report.methods.get(DEFAULT_METHOD):
        lines.append(
            Text(
                f"{sampling_sentence(report)}, the std of {DEFAULT_METHOD} is off by {score.median_error:.1%} (median)"
                f" and {score.p95_error:.1%} (95th percentile). `edgemp audit` compares every method."
            )
        )
    return Group(*lines, *map(Text, method_notes(report)), *_findings(report))


def calibration_summary(bundle: Bundle) -> RenderableType:
    """For a bundle that `calibrate` has just returned."""
    calibration, outputs = bundle.calibration, Outputs.of(bundle)
    assert calibration is not None and calibration.held_out is not None
    fit, held_out = calibration.fits[DEFAULT_METHOD], calibration.held_out
    columns = {
        "Variance scale": fit.variance_scale,
        "Noise variance": fit.noise_variance,
        "Distance scale": fit.distance_scale,
        "Conformal factor": fit.conformal_factor,
        "Variance limit": fit.variance_limit,
    }
    per_output = {title: values for title, values in columns.items() if values is not None}
    fitted = [
        [outputs.label(output), *(f"{values[output]:.3g}" for values in per_output.values())]
        for output in outputs.predicted
    ]
    scored = [
        [label, stage, *_accuracy(Accuracy(**held_out[stage][position]))]
        for position, label in enumerate(outputs.labels)
        for stage in ("before", "after")
    ]
    return Group(
        Text(f"Fitted for {DEFAULT_METHOD} (each method has its own fit):"),
        as_table(Cells(["Output", *per_output], fitted)),
        Text(f"{calibration_sentence(calibration)}."),
        Text(f"On {held_out['rows']:,} held-out rows, with {_percent(calibration.coverage)} intervals:"),
        as_table(Cells(["Output", "", *_ACCURACY], scored)),
    )


def _is_classifier(report: AuditReport) -> bool:
    return any(score.probability_error is not None for score in report.methods.values())


def _accuracy(figures: Accuracy) -> list[str]:
    coverages = [f"{share:.1%}" for share in (figures.coverage, figures.gaussian_coverage)]
    return [f"{figures.rmse:.4g}", f"{figures.nll:.4g}", f"+-{figures.factor:.3g} std", *coverages]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _findings(report: AuditReport) -> Iterable[Text]:
    for finding in report.findings:
        yield Text.assemble((f"{finding.kind}: ", "yellow"), finding.evidence, "\n  ", finding.remedy)
