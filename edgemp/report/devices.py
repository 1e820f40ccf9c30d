"""What `verify`, `bench`, `emit` and `targets` print, and their JSON."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from edgemp.harness import Benchmark, Verification
from edgemp.harness.comparison import Check, stated_tolerances
from edgemp.harness.desktop import NUMBA
from edgemp.harness.device import INSTRUCTIONS, NANOSECONDS, Memory, Toolchain
from edgemp.report.tables import duration, figures_table
from edgemp.version import VERSION

_CHECK_COLUMNS = {
    "mean": ("mean", "source model"),
    "std": ("std",),
    "covariance": ("covariance",),
    "Jacobian": ("Jacobian",),
    "status": ("status", "NaN input"),
    "self-test": ("self-test",),
}


def verification_report(result: Verification) -> RenderableType:
    table = figures_table("method", *_CHECK_COLUMNS)
    notes = []
    for method, verdict in result.methods.items():
        groups = ([c for c in verdict.checks if c.name.endswith(endings)] for endings in _CHECK_COLUMNS.values())
        table.add_row(method, *map(_check_cell, groups))
        notes += [Text(f"{method}, {c.name}: {c.failure}.", "red") for c in verdict.checks if not c.passed]
        if verdict.unchecked:
            notes.append(Text(f"{method}: too large to check here: {', '.join(verdict.unchecked)}.", "yellow"))
    where = f"{result.target} (emulated)" if result.emulated else result.target
    if result.passed:
        conclusion = Text(f"PASSED: {where} agrees with the reference on {result.rows:,} rows.", "bold green")
    elif all(verdict.passed for verdict in result.methods.values()):
        conclusion = Text(f"FAILED: not every method fits {where}. Choose one that does with --method.", "bold red")
    else:
        conclusion = Text(f"FAILED: {where} does not compute what the reference does.", "bold red")
    legend = Text(
        f"Figures are the worst error, as a share of its tolerance. {stated_tolerances(result.bundle)}", "dim"
    )
    if distance := result.source_distance:
        notes.append(
            Text(
                f"The reference has the bundle's {result.bundle.network.precision} weights. Its outputs are"
                f" {distance.median:.2%} of their spread from the source model's, and at most {distance.max:.2%}."
            )
        )
    return Group(*_toolchain(result.toolchain), table, legend, *notes, *_missing_methods(result), conclusion)


def verification_json(result: Verification) -> dict[str, object]:
    methods = {
        method: {
            "passed": verdict.passed,
            "checks": {check.name: _check_json(check) for check in verdict.checks},
            "unchecked": verdict.unchecked,
        }
        for method, verdict in result.methods.items()
    }
    return _common_json(result) | {
        "rows": result.rows,
        "tolerances": stated_tolerances(result.bundle),
        "source_distance": result.source_distance and result.source_distance._asdict(),
        "methods": methods,
    }


def benchmark_report(result: Benchmark) -> RenderableType:
    unit = result.unit
    columns = ["method", "median", "p99", "max", "speed-up"]
    with_desktop = result.target != NUMBA
    table = figures_table(*columns, *["desktop"] * with_desktop, *["deadline"] * (result.deadline is not None))
    for method, measurement in result.methods.items():
        timing, speed_up = measurement.timing, result.speed_up(method)
        cells: list[str | Text] = [method]
        cells += [duration(value, unit) for value in (timing.median, timing.p99, timing.max)]
        cells.append("-" if speed_up is None else f"{speed_up:.1f}x")
        if with_desktop:
            cells.append(duration(result.desktop[method].median, NANOSECONDS))
        if result.deadline is not None:
            cells.append(Text("met", "green") if result.in_time(method) else Text("missed", "red"))
        table.add_row(*cells)

    counted = {NANOSECONDS: "time", INSTRUCTIONS: "emulated instructions (not cycles)"}.get(unit, unit)
    title = Text(f"One prediction on {result.target}: {counted}", "bold")
    parts: list[RenderableType] = [title, *_toolchain(result.toolchain), table]
    calls = min(measurement.timing.calls for measurement in result.methods.values())
    legend = (
        f"From {calls:,} or more calls each; the maximum includes rows far from the data. "
        f"The speed-up is over mc with {result.samples:,} samples, by medians."
    )
    parts.append(Text(legend, "dim"))
    if with_desktop:
        parts.append(Text("Desktop is the median of the Numba predictor on this machine.", "dim"))
        parts.append(memory_table({method: measurement.memory for method, measurement in result.methods.items()}))
    return Group(*parts, *_missing_methods(result), *_deadline_verdict(result))


def benchmark_json(result: Benchmark) -> dict[str, object]:
    methods = {
        method: asdict(measurement.timing)
        | {
            "speed_up_over_mc": result.speed_up(method),
            "flash_bytes": measurement.memory.flash,
            "workspace_bytes": measurement.memory.workspace,
            "predict_only_workspace_bytes": measurement.memory.predict_workspace,
            "state_bytes": measurement.memory.state,
            "stack_bytes": measurement.memory.stack,
        }
        for method, measurement in result.methods.items()
    }
    return _common_json(result) | {
        "unit": result.unit,
        "samples": result.samples,
        "deadline": result.deadline,
        "methods": methods,
        "desktop": {method: asdict(timing) for method, timing in result.desktop.items()},
    }


def memory_table(memories: Mapping[str, Memory], weights: Mapping[str, int] | None = None) -> Table:
    has_state = any(memory.state for memory in memories.values())
    columns = ["flash", "workspace", "state" if has_state else "with PREDICT_ONLY", "stack"]
    table = figures_table("bytes", *(["weights", *columns] if weights else columns))
    for method, memory in memories.items():
        sizes = [memory.flash, memory.workspace, memory.state if has_state else memory.predict_workspace, memory.stack]
        if weights:
            sizes.insert(0, weights[method])
        cells = ["-" if size is None else f"{size:,}" for size in sizes]
        if memory.stack_is_lower_bound:
            cells[-1] = f"at least {cells[-1]}"
        table.add_row(method, *cells)
    return table


def targets_report(targets: Iterable[tuple[str, str, str | None]]) -> RenderableType:
    """Each target comes as its name, its description, and any command that it takes to make it ready."""
    table = Table("target", "ready", "what it is", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].no_wrap = True
    lacking: dict[str, list[str]] = {}
    for name, description, remedy in targets:
        table.add_row(Text(name), Text("no", "red") if remedy else Text("yes", "green"), Text(description))
        if remedy:
            lacking.setdefault(remedy, []).append(name)
    lines = [f"For {', '.join(names)}:\n    {remedy}" for remedy, names in lacking.items()]
    # The commands are not wrapped, so that each can be pasted.
    return Group(table, *(Text(line, no_wrap=True, overflow="ignore") for line in lines))


def _check_cell(checks: list[Check]) -> Text:
    if not checks:
        return Text("-")
    if not all(check.passed for check in checks):
        return Text("FAILED", "red")
    errors = [check.error for check in checks if check.error is not None]
    return Text(f"{max(errors):.1%}" if errors else "ok")


def _check_json(check: Check) -> dict[str, object]:
    error = check.error if check.error is not None and math.isfinite(check.error) else None
    return {"passed": check.passed, "error": error, "failure": check.failure}


def _common_json(result: Verification | Benchmark) -> dict[str, object]:
    toolchain = result.toolchain
    return {
        "version": VERSION,
        "target": result.target,
        "passed": result.passed,
        "sha256": result.bundle.sha256,
        "emulated": result.emulated,
        "compiler": toolchain and toolchain.compiler,
        "flags": toolchain and toolchain.flags,
        "instruction_set": toolchain and toolchain.instruction_set,
        "too_large": result.too_large,
        "refused": result.refused,
    }


def _toolchain(toolchain: Toolchain | None) -> list[Text]:
    if toolchain is None:
        return []
    return [Text(", ".join(filter(None, [toolchain.compiler, toolchain.flags, toolchain.instruction_set])), "dim")]


def _missing_methods(result: Verification | Benchmark) -> list[Text]:
    too_large = [Text(f"{method}: {reason}", "red") for method, reason in result.too_large.items()]
    return too_large + [Text(f"{method} is left out. {reason}") for method, reason in result.refused.items()]


def _deadline_verdict(result: Benchmark) -> list[Text]:
    if result.deadline is None or result.judged not in result.methods:
        return []
    worst = result.methods[result.judged].timing.max
    suffix = "" if result.unit == NANOSECONDS else f" {result.unit}"
    figures = (
        f"the worst case of {result.judged} is {duration(worst, result.unit)}, "
        f"against a deadline of {duration(result.deadline, result.unit)}{suffix}."
    )
    return [Text(f"PASSED: {figures}", "bold green") if result.passed else Text(f"FAILED: {figures}", "bold red")]
