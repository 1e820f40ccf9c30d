"""The command `audit`, and the short one that ends `freeze`."""

from pathlib import Path
from typing import Annotated

import typer

from edgemp.bundle import Bundle, load
from edgemp.cli.console import CHECK_FAILED, messages, print_json, progress_bar, results
from edgemp.cli.flags import (
    NUMBERS,
    AsJson,
    BundlePath,
    InputColumns,
    Inputs,
    LogFlags,
    RunColumn,
    Truth,
    TruthColumns,
    check_not_overwritten,
    variance_from,
)
from edgemp.cli.steps import KeepAll
from edgemp.support.files import write_atomically

_SHORT_AUDIT_MASKS = 2_000


def audit(
    bundle_path: BundlePath,
    inputs: Inputs,
    truth: Truth = None,
    columns: InputColumns = None,
    truth_columns: TruthColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
    method: Annotated[str | None, typer.Option(help="The method to judge.", show_default="the bundle's")] = None,
    input_variance: Annotated[str | None, typer.Option(help=f"Sensor noise: {NUMBERS}.")] = None,
    masks: Annotated[
        int | None, typer.Option(help="Monte Carlo samples for each row.", show_default="up to 10,000")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the masks and the choice of rows.")] = 0,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report with figures.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare every method with Monte Carlo, and the predictions with true values."""
    from edgemp.report.trust import audit_summary
    from edgemp.trust.auditing import Auditor, screened
    from edgemp.trust.outputs import Outputs

    logs = LogFlags(inputs, columns, run_column, truth, truth_columns)
    if html is not None:
        check_not_overwritten(html, bundle_path, *logs.files, input_variance)
    bundle = load(bundle_path)
    log = screened(bundle, *logs.read(bundle, Outputs.of(bundle).truth_columns), keep_all)
    noise = variance_from(input_variance, bundle.input_names, log.source)
    auditor = Auditor(bundle, log, method=method, input_variance=noise, masks=masks, seed=seed)
    with progress_bar() as progress:
        report, evidence = auditor.run(progress)
    if html is not None:
        from edgemp.report.html import audit_page
        from edgemp.report.provenance import file_hashes

        page = audit_page(report, evidence, file_hashes([bundle_path, *logs.files]))
        messages.print(f"Wrote {write_atomically(html, page)}")
    if as_json:
        print_json(report.to_dict())
    else:
        results.print(audit_summary(report, evidence.outputs))
    if not report.passed:
        raise typer.Exit(CHECK_FAILED)


def print_short_audit(bundle: Bundle, inputs: object) -> None:
    """Compare the bundle's method alone with a smaller Monte Carlo run, for `freeze --inputs`."""
    from edgemp.report.trust import short_audit
    from edgemp.trust.auditing import Auditor, screened

    auditor = Auditor(bundle, screened(bundle, inputs), masks=_SHORT_AUDIT_MASKS)
    with progress_bar() as progress:
        report, _ = auditor.run(progress, methods=[bundle.method])
    results.print(short_audit(report))
