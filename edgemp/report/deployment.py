"""What `deploy` found, in words, for the terminal, the web page and JSON."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.deployment import Deployment
from edgemp.deployment.budget import Cost
from edgemp.deployment.candidates import Candidate
from edgemp.deployment.faults import FAILED_TRIAL, SUBJECTS
from edgemp.fitting.misfits import MISFIT
from edgemp.fitting.steps import STEPS, steps_left
from edgemp.harness.device import NANOSECONDS
from edgemp.report.checklist import RESOURCE_TITLES, amount, checklist
from edgemp.report.devices import verification_json
from edgemp.report.tables import Cells, as_table
from edgemp.report.trust import FAILURES, plain_text
from edgemp.trust.findings import DIFFERS_FROM_SOURCE, DISAGREES_WITH_MC, NO_UNCERTAINTY, Finding
from edgemp.version import VERSION

_INTERRUPTED_AT = 5  # No slow branch costs this many times the 99th percentile.
_FAILURES = FAILURES | {
    MISFIT: "The model does not fit some of this log.",
    FAILED_TRIAL: "The guard fails its trial on this log.",
}


def verdict(result: Deployment) -> str:
    best, target = result.best, result.processor.name
    if result.faults:
        return f"No. {_FAILURES[result.faults[0].kind]}"
    if best is None:
        return f"No. Nothing could be built for {target}."
    if not best.fits:
        return f"No. Nothing fits the budget. The nearest is {best}."
    if not best.agreement.within_tolerance:
        return f"No. The best that fits, {best}, is too far from the source model."
    if not result.passed:
        return f"No. With {best}, {target} does not compute what the reference does."
    return f"Yes{', but see the findings' if findings(result) else ''}: {best}, checked on {target}."


def notes(result: Deployment) -> Iterator[str]:
    """Yield what a user should know even of a build that passed."""
    if (best := result.best) is None:
        return
    has_truth = result.evidence.log.truth is not None
    if best.method == "plain" and not result.faults:
        yield (
            "The model has no dropout, members or sensor noise, so it runs as plain and its variances are infinite."
            " Act on the status, which warns of unfamiliar inputs. If it was trained with dropout, an export in eval"
            " mode has removed that: export it in training mode, or give --dropout."
        )
    if not has_truth:
        is_raw = not best.bundle.calibration and best.method != "plain"
        consequence = ", and the variance is not calibrated to them" if is_raw else ""
        yield f"No --truth was given, so the errors against real data were not checked{consequence}."
    if best.is_final and not best.bundle.guard:
        yield "The bundle was calibrated without a guard, so its status watches only the inputs' range."
    if result.source.calibration and has_truth:
        yield "The bundle was calibrated again, and its earlier steps stay as they are."
    elif done := list(STEPS)[: len(STEPS) - len(steps_left(result.source))]:
        yield f"The bundle has been through {done[-1]}, so that and the steps before it stay as they are."


def findings(result: Deployment) -> list[Finding]:
    """Return the audit's findings, less those that the verdict and the checklist answer."""
    answered = (*SUBJECTS, NO_UNCERTAINTY.kind, DISAGREES_WITH_MC, DIFFERS_FROM_SOURCE)
    return [each for each in result.audit.findings if each.kind not in answered]


def remedies(result: Deployment) -> Iterator[str]:
    yield from (each.message for each in result.faults)
    best = result.best
    if result.verification and not result.passed:
        yield "Check the target's compiler and flags. The report lists each check's error."
    if best and best.fits and best.agreement.within_tolerance:
        return
    if accurate := [each for each in result.candidates if each.is_final and each.agreement.within_tolerance]:
        nearest = min(accurate, key=lambda each: max(each.cost.excess.values()))
        yield f"{nearest} is accurate enough, and would fit with {_flags_for(nearest.cost)}."
    elif best and not best.agreement.outputs.within_tolerance:
        yield _finer_precision(result)
    elif best and not best.agreement.within_tolerance:
        yield f"Sample instead. It takes {result.audit.recommended}, which `edgemp emit --method mc` writes."
        yield "A lower dropout rate, less sensor noise or wider layers bring the single shot closer."
    if best and _was_interrupted(best.cost):
        usual = amount(best.cost, "deadline", best.cost.measured.timing.p99)
        yield (
            f"99 calls in 100 took at most {usual}, so the worst was probably interrupted by the operating system."
            " Run it on a quiet core, or at real-time priority."
        )
    elif best is None or not best.fits:
        can_quantize = "quantize" in steps_left(result.source)
        yield f"A smaller network or a larger target would help{'' if can_quantize else ', or the unfitted model'}."
    elif not all(each.fits for each in result.candidates):
        yield "A larger budget would leave room for finer weights or a more thorough method."


def candidate_cells(result: Deployment) -> Cells:
    def outcome(each: Candidate) -> str:
        if each is result.best and result.passed:
            return "kept"
        over = sorted({"slow" if resource == "deadline" else "big" for resource in each.cost.excess})
        return ", ".join(over) or ("fits" if each.agreement.within_tolerance else "inaccurate")

    rows = [
        [
            f"{each}{'' if each.is_final else '*'}",
            *(f"{error:.1%}" for error in (each.agreement.median, each.agreement.p95)),
            *(amount(each.cost, resource, used) for resource, used in each.cost.used.items()),
            outcome(each),
        ]
        for each in result.candidates
    ]
    return Cells(["Candidate", compared_quantity(result), "p95", *RESOURCE_TITLES.values(), ""], rows)


def compared_quantity(result: Deployment) -> str:
    return "Std off by" if result.audit.methods else "Output off by"


def candidate_notes(result: Deployment) -> Iterator[str]:
    if not all(each.is_final for each in result.candidates):
        yield "* It was over the budget before the later steps, so its figures are without them."
    for reason in dict.fromkeys(result.skipped.values()):
        yield f"Passed over {', '.join(name for name in result.skipped if result.skipped[name] == reason)}. {reason}"


def deployment_summary(result: Deployment) -> RenderableType:
    table = [as_table(candidate_cells(result))] if len(result.candidates) > 1 else []
    return Group(
        *table,
        *(plain_text(note, "dim") for note in (*candidate_notes(result), *result.audit.set_aside)),
        *(plain_text(f"{line.subject}: {line.text}", "red" * (line.passed is False)) for line in checklist(result)),
        *(plain_text(f"{finding.kind}: {finding.message}", "yellow") for finding in findings(result)),
        *map(plain_text, (*notes(result), *remedies(result))),
        Text(f"Can it ship? {verdict(result)}", "bold green" if result.passed else "bold red"),
    )


def deployment_json(result: Deployment, input_hashes: dict[str, str]) -> dict[str, object]:
    best, kept = result.best, result.best if result.passed else None
    return {
        "passed": result.passed,
        "method": kept and kept.method,
        "precision": kept and kept.precision,
        "sha256": kept and kept.bundle.sha256,
        "version": VERSION,
        "files": input_hashes,
        "target": result.processor.name,
        "unit": best and best.cost.measured.unit,
        "verdict": verdict(result),
        "notes": list(notes(result)),
        "remedies": list(remedies(result)),
        "set_aside": result.audit.set_aside,
        "guard": result.guard_trial,
        "nearest": _candidate_json(best) if best and not kept else None,
        "candidates": list(map(_candidate_json, result.candidates)),
        "skipped": result.skipped,
        "audit": result.audit.to_dict(),
        "verification": result.verification and verification_json(result.verification),
    }


def _candidate_json(each: Candidate) -> dict[str, object]:
    return {
        "method": each.method,
        "precision": each.precision,
        "median_error": each.agreement.median,
        "p95_error": each.agreement.p95,
        "output_error": each.agreement.outputs.rms,
        "within_tolerance": each.agreement.within_tolerance,
        "max": each.cost.used["deadline"],
        "flash_bytes": each.cost.used["flash"],
        "ram_bytes": each.cost.used["ram"],
        "fits": each.fits,
        "final": each.is_final,
    }


def _finer_precision(result: Deployment) -> str:
    if result.source.network.precision != "float32":
        return "The bundle was quantised too coarsely for these rows. Deploy the model itself."
    if result.best and result.best.precision == "float32":
        return "Float32 cannot resolve that output's spread. Check the inputs' units, or centre and scale them."
    return "The model needs a finer precision."


def _flags_for(cost: Cost) -> str:
    units = {"deadline": "ns"} if cost.measured.unit == NANOSECONDS else {}
    return " ".join(f"--{over} {cost.used[over]}{units.get(over, '')}" for over in cost.excess)


def _was_interrupted(cost: Cost) -> bool:
    timing = cost.measured.timing
    is_late = cost.measured.unit == NANOSECONDS and "deadline" in cost.excess
    return is_late and timing.max > _INTERRUPTED_AT * timing.p99
