"""An audit in words and tables, for the terminal and the web page."""

from collections.abc import Callable, Iterable

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.methods import DEFAULT_SAMPLES, METHODS
from edgemp.report.tables import Cells, as_table
from edgemp.support.text import printable
from edgemp.trust import AuditReport
from edgemp.trust.accuracy import OVERCONFIDENT, POOR_COVERAGE, TRUTH_IS_LATE, WORSE_THAN_A_CONSTANT
from edgemp.trust.agreement import MEDIAN_TOLERANCE, MethodScore
from edgemp.trust.coverage import Accuracy
from edgemp.trust.findings import DIFFERS_FROM_SOURCE, NOTHING_TO_JUDGE
from edgemp.trust.outputs import Outputs
from edgemp.trust.rounding import RMS_TOLERANCE, RoundingError

ACCURACY_TITLES = ("RMSE", "NLL", "Interval", "Coverage", "Gaussian coverage")
FAILURES = {
    TRUTH_IS_LATE: "The truth is out of step with the inputs.",
    WORSE_THAN_A_CONSTANT: "The model does no better than a constant answer.",
    DIFFERS_FROM_SOURCE: "Quantising has moved the outputs too far from the source model's.",
    POOR_COVERAGE: "The intervals do not cover the real errors.",
    OVERCONFIDENT: "The classifier is surer than it is right.",
    NOTHING_TO_JUDGE.kind: "No noise reaches the outputs, so every variance would be zero.",
}
"""For each kind of finding that can decide a verdict, this is the sentence that gives it."""

_COARSE_TOLERANCE = 1.5 * MEDIAN_TOLERANCE


def method_cells(report: AuditReport) -> Cells:
    columns: dict[str, Callable[[MethodScore], str]] = {
        "Std error, median": lambda score: f"{score.median_error:.1%}",
        "Std error, p95": lambda score: f"{score.p95_error:.1%}",
    }
    if any(len(score.outputs) > 1 for score in report.methods.values()):
        columns["Worst output, median"] = lambda score: f"{score.worst.median_error:.1%}"
    if report.apart_share:
        columns["Std error, apart"] = lambda score: f"{score.apart_error:.1%}"
    columns["Mean error, stds"] = lambda score: f"{score.mean_error:.3f}"
    if _is_classifier(report):
        columns["Probability error"] = lambda score: f"{score.probability_error:.3f}"
    columns["Worth, MC samples"] = lambda score: (
        f"{score.equivalent_samples:,}{'+' if score.equivalent_samples >= report.masks else ''}"
    )
    if "plain" in report.methods:
        columns["Cost, plain = 1"] = lambda score: f"{score.cost:.1f}"
    columns["Agrees"] = lambda score: "yes" if score.within_tolerance else "no"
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
            "The std figures are of the logits, and the softmax is judged by its mean probabilities."
            " Do not rely on the std of a probability near 0 or 1."
        )


def truth_cells(report: AuditReport) -> Cells | None:
    if scores := report.classes:
        shares = (scores.accuracy, scores.commonest_share, scores.confidence, scores.calibration_error)
        header = ["Accuracy", "Commonest class", "Mean confidence", "Calibration error", "NLL"]
        return Cells(header, [[*(f"{share:.1%}" for share in shares), f"{scores.nll:.4g}"]])
    if not report.accuracy:
        return None
    shown = len(ACCURACY_TITLES) if report.nominal_coverage else 1
    rows = [
        [name, f"{report.constant_rmse[name]:.4g}", *accuracy_figures(figures)[:shown]]
        for name, figures in report.accuracy.items()
    ]
    return Cells(["Output", "A constant's RMSE", *ACCURACY_TITLES[:shown]], rows)


def accuracy_figures(figures: Accuracy) -> list[str]:
    coverages = [f"{share:.1%}" for share in (figures.coverage, figures.gaussian_coverage)]
    return [f"{figures.rmse:.4g}", f"{figures.nll:.4g}", f"+-{figures.factor:.3g} std", *coverages]


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def std_name(report: AuditReport) -> str:
    return "logits' std" if _is_classifier(report) else "std"


def sampling_sentence(report: AuditReport) -> str:
    rows = f"{report.sampled_rows:,} of the {report.rows:,}" if report.sampled_rows < report.rows else report.rows
    return f"Against Monte Carlo with {report.masks:,} masks, on {rows} row{'s' if report.rows > 1 else ''}"


def truth_sentence(report: AuditReport) -> str:
    intervals = f", with {percent(report.nominal_coverage)} intervals" if report.nominal_coverage else ""
    return f"Against the {'class labels' if report.classes else 'true values'} on {report.rows:,} rows{intervals}"


def rounding_sentence(error: RoundingError, outputs: Outputs) -> str:
    which = f"The worst output, {outputs.label(error.output)}," if outputs.bundle.outputs > 1 else "The output"
    return (
        f"{which} is {error.rms:.2%} of its spread from the source model's (RMS, as compiled, with dropout off)."
        f" The limit is {RMS_TOLERANCE:.0%}."
    )


def verdict(report: AuditReport) -> str:
    if report.failures:
        return FAILURES[report.failures[0]]
    if report.tolerance is None and report.masks:
        return "Monte Carlo found no spread, so there is nothing to judge."
    if report.tolerance is None:
        return "The calibration gives the only variance." if report.passed else "This bundle gives no uncertainty."
    limits = f"limits: {report.tolerance.median_error:.1%} median, {report.tolerance.p95_error:.1%} p95"
    agrees = "agrees" if report.passed else "does not agree"
    caveat = ", but see the findings" if report.passed and report.findings else ""
    outcome = f"The method {report.method} {agrees} with Monte Carlo ({limits}){caveat}."
    is_coarse = report.tolerance.median_error > _COARSE_TOLERANCE
    doubt = " So few masks cannot tell the methods apart: audit with more." if is_coarse else ""
    return f"{outcome} Recommended: {report.recommended}.{doubt}"


def verdict_colour(report: AuditReport) -> str:
    if not report.passed:
        return "red"
    return "yellow" if report.findings else "green"


def audit_summary(report: AuditReport, outputs: Outputs) -> RenderableType:
    parts: list[RenderableType] = [plain_text(sentence, "dim") for sentence in report.set_aside]
    if against_truth := truth_cells(report):
        parts += [Text(f"{truth_sentence(report)}:"), as_table(against_truth)]
    if report.methods:
        parts += [Text(f"{sampling_sentence(report)}:"), as_table(method_cells(report))]
        parts += map(Text, method_notes(report))
    if report.rounding:
        parts.append(plain_text(rounding_sentence(report.rounding, outputs)))
    if report.flagged is not None:
        parts.append(Text(f"The status flags {report.flagged:.1%} of the rows."))
    return Group(*parts, *_findings(report), Text(verdict(report), style=verdict_colour(report)))


def short_audit(report: AuditReport) -> RenderableType:
    lines = []
    if score := report.methods.get(report.method):
        lines.append(
            f"{sampling_sentence(report)}, the {std_name(report)} of {report.method} is off by"
            f" {score.median_error:.1%} (median) and {score.p95_error:.1%} (95th percentile)."
            " `edgemp audit` compares every method."
        )
    return Group(*map(Text, [*lines, *method_notes(report)]), *_findings(report))


def plain_text(sentence: str, style: str = "") -> Text:
    """Names come from files, so their control characters must not reach the terminal."""
    return Text(printable(sentence), style)


def _is_classifier(report: AuditReport) -> bool:
    return any(score.probability_error is not None for score in report.methods.values())


def _findings(report: AuditReport) -> Iterable[Text]:
    for finding in report.findings:
        yield Text.assemble((f"{finding.kind}: ", "yellow"), printable(finding.evidence), "\n  ", finding.remedy)
