"""The lines with which a deployment's report begins: each thing that was checked, and how it came out."""

from collections.abc import Iterator
from typing import NamedTuple

from edgemp.deployment import Deployment
from edgemp.deployment.budget import Cost, Resource
from edgemp.deployment.candidates import Candidate
from edgemp.deployment.faults import CALIBRATION, ERROR, GUARD, SUBJECTS
from edgemp.fitting.guard_trial import LEAST_FOUND, MOVED_STDS
from edgemp.harness.device import INSTRUCTIONS, NANOSECONDS
from edgemp.logs.columns import listed
from edgemp.report.tables import duration
from edgemp.report.trust import percent, rounding_sentence, std_name
from edgemp.trust import AuditReport

RESOURCE_TITLES: dict[Resource, str] = {"deadline": "Time", "flash": "Flash", "ram": "RAM"}


class Line(NamedTuple):
    subject: str
    passed: bool | None
    """This is None where nothing was required."""
    text: str


def checklist(result: Deployment) -> Iterator[Line]:
    failed = {SUBJECTS[each.kind] for each in result.faults}
    # The errors are judged on every kept row, so the held-out rows' figures may not show why they fail.
    evidence = " ".join(each.evidence for each in result.audit.findings if SUBJECTS.get(each.kind) == ERROR)
    for subject, held_out_text in _against_truth(result.audit):
        text = evidence if subject == ERROR and evidence else held_out_text
        yield Line(subject, subject not in failed, text)
    if (best := result.best) is None:
        return
    yield Line("Agreement with the source model", best.agreement.within_tolerance, _agreement(result, best))
    if result.guard_trial:
        yield Line(GUARD, GUARD not in failed, _guard_rates(result))
    for resource, limit in best.cost.budget.limits.items():
        if best.cost.used[resource] is not None:
            within = None if limit is None else resource not in best.cost.excess
            allowed = "" if limit is None else f" The budget is {amount(best.cost, resource, limit)}."
            yield Line(RESOURCE_TITLES[resource], within, f"{_use(result, best.cost, resource)}.{allowed}")
    if checked := result.verification:
        checks, where = checked.methods[best.method].checks, checked.target + " (emulated)" * checked.emulated
        failures = " ".join(f"{check.name}: {check.failure}." for check in checks if not check.passed)
        agrees = f"{where} agrees with the float64 reference in {len(checks)} checks, on {checked.rows:,} rows."
        yield Line("Verification", checked.passed, failures or agrees)


def amount(cost: Cost, resource: Resource, value: float | None) -> str:
    return "-" if value is None else duration(value, cost.measured.unit if resource == "deadline" else "bytes")


def _against_truth(audit: AuditReport) -> Iterator[tuple[str, str]]:
    held_out = f"On {audit.rows:,} held-out rows"
    if scores := audit.classes:
        commonest = f"The commonest class would give {scores.commonest_share:.1%}."
        yield ERROR, f"{held_out}, the accuracy is {scores.accuracy:.1%}. {commonest}"
        gap = f"The calibration error is {scores.calibration_error:.1%}."
        yield CALIBRATION, f"The classifier is {scores.confidence:.1%} sure on average. {gap}"
    if not audit.accuracy:
        return
    # The outputs have different units, so each is compared with its own constant. One that never varies comes last.
    worst = max(
        audit.accuracy, key=lambda name: audit.accuracy[name].rmse / (audit.constant_rmse[name] or float("inf"))
    )
    which = f"the worst output, {worst}, has" if len(audit.accuracy) > 1 else "the output has"
    rmse, constant = audit.accuracy[worst].rmse, audit.constant_rmse[worst]
    text = f"{held_out}, {which} an RMSE of {rmse:.3g} against the truth. A constant would have {constant:.3g}."
    if fixed := [name for name, error in audit.constant_rmse.items() if not error]:
        text += f" The truth of {listed(fixed)} never changes, so it judges nothing."
    yield ERROR, text
    if audit.nominal_coverage:
        coverages = sorted(each.coverage for each in audit.accuracy.values())
        span = " to ".join(dict.fromkeys(f"{each:.1%}" for each in (coverages[0], coverages[-1])))
        yield CALIBRATION, f"The {percent(audit.nominal_coverage)} intervals cover {span} of those rows."


def _agreement(result: Deployment, best: Candidate) -> str:
    outputs, sentences = result.evidence.outputs, []
    if score := best.agreement.moments:
        sentences.append(
            f"Against its Monte Carlo, the {std_name(result.audit)} is off by {score.median_error:.1%} (median) and"
            f" {score.p95_error:.1%} (95th percentile), and the mean by {score.mean_error:.2f} std."
        )
        if len(score.outputs) > 1:
            sentences.append(
                f"For the worst output, {outputs.label(score.worst.output)}, those are {score.worst.median_error:.1%},"
                f" {score.worst.p95_error:.1%} and {score.worst.mean_error:.2f}."
            )
    if not score or best.precision != "float32" or not best.agreement.outputs.within_tolerance:
        sentences.append(rounding_sentence(best.agreement.outputs, outputs))
    return " ".join(sentences)


def _guard_rates(result: Deployment) -> str:
    assert result.guard_trial is not None
    found = result.guard_trial["found"]
    worst = found.index(min(found))
    which = "any one input" if found[worst] == 1 else f"{result.evidence.log.channel_label(worst)}, its worst,"
    is_excused = found[worst] < LEAST_FOUND and not result.guard_trial["faults"]
    excuse = " The log has spikes about that large in it, so they count as familiar." * is_excused
    return (
        f"It flags {result.guard_trial['false_alarms']:.1%} of the held-out rows, and {found[worst]:.0%} of the rows"
        f" once {which} is moved {MOVED_STDS} robust stds out.{excuse}"
    )


def _use(result: Deployment, cost: Cost, resource: Resource) -> str:
    used, memory = amount(cost, resource, cost.used[resource]), cost.measured.memory
    has_state = result.source.network.has_state
    calls = "step" if has_state else "predict and linearize" if result.request.linearize else "predict"
    if resource == "flash":
        return f"{used} bytes for {calls}, the weights and the self-test, without the C library"
    if resource == "ram":
        stack = f"{'at least ' * memory.stack_is_lower_bound}{memory.stack or 0:,}"
        return f"{used} bytes for {calls}{' and one state' * has_state}, of which {stack} are stack"
    units = {NANOSECONDS: "", INSTRUCTIONS: " emulated instructions (not cycles)"}
    return f"{used}{units.get(cost.measured.unit, f' {cost.measured.unit}')} for the worst row"
