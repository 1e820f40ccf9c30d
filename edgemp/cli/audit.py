"""The command `audit`, and the short one that ends `freeze`."""

from pathlib import Path
from typing import Annotated

import typer

from edgemp.bundle import Bundle, load
from edgemp.cli.console import CHECK_FAILED, messages, print_json, progress_bar, results
from edgemp.cli.flags import (
    NUMBERS,
    TRUTH,
    AsJson,
    BundlePath,
    Inputs,
    check_not_overwritten,
    read_truth,
    variance_from,
)
from edgemp.methods import DEFAULT_METHOD
from edgemp.support.arrays import Float32
from edgemp.support.files import write_atomically
from edgemp.tables import Pairing, read_table

_SHORT_AUDIT_MASKS = 2_000


def audit(
    bundle_path: BundlePath,
    inputs: Inputs,
    truth: Annotated[Path | None, TRUTH] = None,
    input_variance: Annotated[str | None, typer.Option(help=f"Sensor noise: {NUMBERS}.")] = None,
    masks: Annotated[int, typer.Option(help="Monte Carlo samples for each row.")] = 10_000,
    seed: Annotated[int, typer.Option(help="For the masks and the choice of rows.")] = 0,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report with figures.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare every method with Monte Carlo, and the intervals with true values."""
    from edgemp.report.trust import audit_summary
    from edgemp.trust.auditing import Auditor
    from edgemp.trust.outputs import Outputs

    if html is not None:
        check_not_overwritten(html, bundle_path, inputs, truth, input_variance)
    bundle, pairing = load(bundle_path), Pairing()
    rows = read_table(inputs, bundle.inputs, bundle.input_names, pairing)
    true_values = None if truth is None else read_truth(truth, Outputs.of(bundle), pairing)
    noise = variance_from(input_variance, bundle.input_names, pairing)
    auditor = Auditor(bundle, rows, true_values, noise, masks, seed)
    with progress_bar() as progress:
        report, evidence = auditor.run(progress)
    if html is not None:
        from edgemp.report.audit_html import audit_page

        messages.print(f"Wrote {write_atomically(html, audit_page(report, evidence))}")
    if as_json:
        print_json(report.to_dict())
    else:
        results.print(audit_summary(report))
    if not report.passed:
        raise typer.Exit(CHECK_FAILED)


def print_short_audit(bundle: Bundle, inputs: Float32) -> None:
    """The default method alone against a smaller Monte Carlo run, for `freeze --inputs`."""
    from edgemp.report.trust import short_audit
    from edgemp.trust.auditing import Auditor

    auditor = Auditor(bundle, inputs, truth=None, input_variance=None, masks=_SHORT_AUDIT_MASKS, seed=0)
    with progress_bar() as progress:
        report, _ = auditor.run(progress, methods=[DEFAULT_METHOD])
    results.print(short_audit(report))
