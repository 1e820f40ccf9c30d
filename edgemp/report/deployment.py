"""What `deploy` found, in words, for the terminal, the web page and JSON."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from edgemp.deployment import Deployment
from edgemp.deployment.budget import Cost, Resource
from edgemp.deployment.candidates import Candidate
from edgemp.fitting.order import STEPS, steps_left
from edgemp.harness.device import INSTRUCTIONS, NANOSECONDS
from edgemp.methods import DEFAULT_METHOD
from edgemp.report.devices import verification_json
from edgemp.report.tables import Cells, as_table, duration
from edgemp.trust.findings import NO_UNCERTAINTY, Finding

_TITLES: dict[Resource, str] = {"deadline": "Time", "flash": "Flash", "ram": "RAM"}
_INTERRUPTED_AT = 5  # times the 99th percentile: no slow branch costs so much


class Line(NamedTuple):
    subject: str
    passed: bool | None
    """None where nothing was required."""
    text: str


def verdict(result: Deployment) -> str:
    best, target = result.best, result.processor.name
    if best is None:
        return f"No. Even the smallest build is too large for {target}."
    if not best.fits:
        return f"No. Nothing fits the budget. The nearest is {best}."
    if not best.errors.within_tolerance:
        return f"No. The best that fits, {best}, is outside the audit's tolerance."
    if not result.passed:
        return f"No. With {best}, {target} does not compute what the reference does."
    return f"Yes{', but see the findings' if findings(result) else ''}: {best}, checked on {target}."


def checklist(result: Deployment) -> Iterator[Line]:
    if (best := result.best) is None:
        return
    errors = f"off by {best.errors.median:.1%} (median) and {best.errors.p95:.1%} (95th percentile)"
    source = f"the {result.source.network.precision} model"
    if best.errors.mean is None:
        text = f"Against {source}, the outputs are {errors} of their spread."
    else:
        text = f"Against Monte Carlo of {source}, the std is {errors}, and the mean by {best.errors.mean:.2f} std."
    yield Line("Accuracy", best.errors.within_tolerance, text)
    for resource, limit in best.cost.budget.limits.items():
        allowed = "No limit was set." if limit is None else f"The budget is {_amount(best.cost, resource, limit)}."
        used = f"{_amount(best.cost, resource, best.cost.used[resource])} {_unit(best.cost, resource)}"
        yield Line(_TITLES[resource], None if limit is None else resource not in best.cost.excess, f"{used}. {allowed}")
    if accuracy := result.audit[0].accuracy:
        rmse, least = max(each.rmse for each in accuracy.values()), min(each.coverage for each in accuracy.values())
        yield Line(
            "Truth", None, f"Of the outputs, the largest RMSE is {rmse:.3g}, and the least coverage {least:.0%}."
        )
    if guard := best.bundle.guard:
        yield Line("Guard", None, f"The status warns of inputs unlike the {guard.rows:,} rows that it was fitted on.")
    if checked := result.verification:
        checks, where = checked.methods[best.method].checks, checked.target + " (emulated)" * checked.emulated
        failures = " ".join(f"{check.name}: {check.failure}." for check in checks if not check.passed)
        agrees = f"{where} agrees with the float64 reference in {len(checks)} checks, on {checked.rows:,} rows."
        yield Line("Verification", checked.passed, failures or agrees)


def notes(result: Deployment) -> Iterator[str]:
    """What a user should know even of a build that passed."""
    if (best := result.best) is None:
        return
    if best.method == "plain":
        yield (
            "The model has no dropout, members or sensor noise, and no truth was given. So it runs as plain, with no"
            " variance: act on the guard's status, which warns of unfamiliar inputs. If it was trained with dropout,"
            " an export in eval mode has removed that: export it in training mode, or give --dropout."
        )
    elif best.bundle.calibration is None:
        yield "The variance is the model's own. Give --truth to calibrate it to real errors."
    if result.passed and best.method != DEFAULT_METHOD:
        yield (
            f"A bundle does not record the method. For the header's results, give method={best.method!r} to compile,"
            f" and --method {best.method} to predict and emit."
        )
    if best.cost.predict_only and result.passed:
        yield "To fit the RAM, the header defines PREDICT_ONLY, so it has no linearize. With emit, define it yourself."
    if result.source.calibration and best.bundle.calibration is not result.source.calibration:
        yield "The bundle was calibrated again, and its earlier steps stay as they are."
    elif (left := steps_left(result.source)) != STEPS:
        last = STEPS[-1 - len(left)]
        yield f"The bundle has been through {last}, so that and the steps before it stay as they are."
    if result.audit[0].accuracy:
        yield "Coverage was measured on the rows that it was calibrated on. Audit it on another run too."
    if "refine" in result.skipped and not best.bundle.refinement:
        yield f"It was not refined. {result.skipped['refine']}"


def findings(result: Deployment) -> list[Finding]:
    """The audit's, less those that deploy answers itself: whether there is a variance, and whether it agrees."""
    return [each for each in result.audit[0].findings if each.kind not in (NO_UNCERTAINTY.kind, "disagrees_with_mc")]


def remedies(result: Deployment) -> Iterator[str]:
    report, _ = result.audit
    accurate = [each for each in result.candidates if each.is_final and each.errors.within_tolerance]
    if result.passed:
        return
    if result.verification:
        yield "Check the target's compiler and flags. `edgemp verify` shows each check's error."
    elif accurate:
        each = min(accurate, key=lambda each: max(each.cost.excess.values()))
        units = {"deadline": "ns"} if each.cost.measured.unit == NANOSECONDS else {}
        flags = " ".join(f"--{over} {each.cost.used[over]}{units.get(over, '')}" for over in each.cost.excess)
        yield f"{each} is accurate enough, and would fit with {flags}."
    elif report.recommended and not report.methods[DEFAULT_METHOD].within_tolerance:
        yield f"Sample instead: the audit recommends {report.recommended}, which `edgemp emit --method mc` writes."
        yield "A lower dropout rate, less sensor noise or wider layers bring the single shot closer."
    if result.best and _was_interrupted(result.best.cost):
        usual = _amount(result.best.cost, "deadline", result.best.cost.measured.timing.p99)
        yield (
            f"99 calls in 100 took at most {usual}, so the worst was probably interrupted by the operating system."
            " Run it on a quiet core, or at real-time priority."
        )
    elif result.best is None or not result.best.fits:
        yield "A smaller network or a larger target would help" + (
            "." if "quantize" in steps_left(result.source) else ", or the model itself, which deploy can quantise."
        )
    elif not result.verification and not all(each.fits and each.is_final for each in result.candidates):
        yield "A larger budget would leave room for finer weights or a more thorough method."


def candidate_cells(result: Deployment) -> Cells:
    def outcome(each: Candidate) -> str:
        if each is result.best and result.passed:
            return "kept"
        over = sorted({"slow" if resource == "deadline" else "big" for resource in each.cost.excess})
        return ", ".join(over) or ("fits" if each.errors.within_tolerance else "inaccurate")

    rows = [
        [
            f"{each}{'' if each.is_final else '*'}",
            *(f"{error:.1%}" for error in (each.errors.median, each.errors.p95)),
            *(_amount(each.cost, resource, used) for resource, used in each.cost.used.items()),
            outcome(each),
        ]
        for each in result.candidates
    ]
    return Cells(["Candidate", "Error", "p95", *_TITLES.values(), ""], rows)


def candidate_notes(result: Deployment) -> Iterator[str]:
    if not all(each.is_final for each in result.candidates):
        yield "* Over the budget before the later steps, so its figures are without them."
    skipped = {name: reason for name, reason in result.skipped.items() if name != "refine"}
    for reason in dict.fromkeys(skipped.values()):
        yield f"Skipped {', '.join(name for name in skipped if skipped[name] == reason)}. {reason}"


def deployment_summary(result: Deployment) -> RenderableType:
    table = [as_table(candidate_cells(result))] if result.candidates else []
    return Group(
        *table,
        *(Text(note, "dim") for note in candidate_notes(result)),
        *(Text(f"{line.subject}: {line.text}", "red" if line.passed is False else "") for line in checklist(result)),
        *(Text(f"{finding.kind}: {finding.message}", "yellow") for finding in findings(result)),
        *map(Text, (*notes(result), *remedies(result))),
        Text(f"Can it ship? {verdict(result)}", "bold green" if result.passed else "bold red"),
    )


def deployment_json(result: Deployment) -> dict[str, object]:
    best, kept = result.best, result.best if result.passed else None
    return {
        "passed": result.passed,
        "method": kept and kept.method,
        "precision": kept and kept.precision,
        "sha256": kept and kept.bundle.sha256,
        "target": result.processor.name,
        "unit": best and best.cost.measured.unit,
        "verdict": verdict(result),
        "notes": list(notes(result)),
        "remedies": list(remedies(result)),
        "nearest": _candidate_json(best) if best and not kept else None,
        "candidates": list(map(_candidate_json, result.candidates)),
        "skipped": result.skipped,
        "audit": result.audit[0].to_dict(),
        "verification": result.verification and verification_json(result.verification),
    }


def _candidate_json(each: Candidate) -> dict[str, object]:
    return {
        "method": each.method,
        "precision": each.precision,
        "median_error": each.errors.median,
        "p95_error": each.errors.p95,
        "within_tolerance": each.errors.within_tolerance,
        "max": each.cost.used["deadline"],
        "flash_bytes": each.cost.used["flash"],
        "ram_bytes": each.cost.used["ram"],
        "fits": each.fits,
        "final": each.is_final,
    }


def _was_interrupted(cost: Cost) -> bool:
    timing = cost.measured.timing
    is_late = cost.measured.unit == NANOSECONDS and "deadline" in cost.excess
    return is_late and timing.max > _INTERRUPTED_AT * timing.p99


def _amount(cost: Cost, resource: Resource, amount: float | None) -> str:
    return "-" if amount is None else duration(amount, cost.measured.unit if resource == "deadline" else "bytes")


def _unit(cost: Cost, resource: Resource) -> str:
    unit = cost.measured.unit if resource == "deadline" else "bytes"
    return {NANOSECONDS: "at worst", INSTRUCTIONS: "emulated instructions (not cycles) at worst"}.get(unit, unit)
