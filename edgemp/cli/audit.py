"""The commands `audit`, `guard` and `calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgemp.bundle import Bundle, load
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.cli.console import CHECK_FAILED, messages, print_json, results
from edgemp.cli.devices import AsJson, BundlePath
from edgemp.cli.flags import check_not_overwritten, rows_from, variance_from
from edgemp.cli.steps import Inputs, Out, progress_bar, read_step, run_step
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_METHOD
from edgemp.support.arrays import Float32
from edgemp.support.files import write_atomically
from edgemp.tables import Pairing, read_table

if TYPE_CHECKING:
    from edgemp.trust.outputs import Outputs

_SHORT_AUDIT_MASKS = 2_000
_NUMBERS = "one number, numbers with commas between, or a CSV or .npy file"

_TRUTH = typer.Option(help="The true outputs for those rows, as CSV or .npy.")


def audit(
    bundle_path: BundlePath,
    inputs: Inputs,
    truth: Annotated[Path | None, _TRUTH] = None,
    input_variance: Annotated[str | None, typer.Option(help=f"Sensor noise: {_NUMBERS}.")] = None,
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


def refine(
    bundle_path: BundlePath,
    inputs: Inputs,
    out: Out,
    seed: Annotated[int, typer.Option(help="For the made-up rows and their masks.")] = 0,
) -> None:
    """Write a bundle whose single shots are closer to Monte Carlo. It needs no true values."""
    from edgemp.fitting.refining import Refiner
    from edgemp.report.refinement import refinement_summary

    run_step(Refiner(*read_step(bundle_path, inputs, out), seed).run, refinement_summary, out)


def guard(bundle_path: BundlePath, inputs: Inputs, out: Out) -> None:
    """Write a bundle whose status warns of inputs unlike these. It needs no true values and no dropout."""
    from edgemp.fitting.guarding import fit_guard
    from edgemp.report.warnings import guard_summary

    bundle, rows = read_step(bundle_path, inputs, out)
    run_step(lambda progress: fit_guard(bundle, rows, progress), guard_summary, out)


def calibrate(
    bundle_path: BundlePath,
    inputs: Inputs,
    truth: Annotated[Path, _TRUTH],
    out: Out,
    coverage: Annotated[float, typer.Option(help="What the conformal interval is to cover.")] = DEFAULT_COVERAGE,
    noise_variance: Annotated[str | None, typer.Option(help=f"1/tau: {_NUMBERS}.", show_default="fitted")] = None,
    variance_output: Annotated[
        list[str] | None, typer.Option(help="Names or positions of the variance heads, one for each other output.")
    ] = None,
) -> None:
    """Write a bundle whose variance is predictive, from rows that the model was not trained on."""
    from edgemp.fitting.calibrating import Calibrator
    from edgemp.report.trust import calibration_summary
    from edgemp.trust.outputs import Outputs

    pairing = Pairing()
    bundle, rows = read_step(bundle_path, inputs, out, truth, noise_variance, pairing=pairing)
    names = bundle.output_names or ()
    heads = [head for flag in variance_output or () for head in ([flag] if flag in names else flag.split(","))]
    outputs = Outputs.with_heads(bundle, heads or None)
    noise = None if noise_variance is None else rows_from(noise_variance, "--noise-variance", outputs.names).ravel()
    calibrator = Calibrator(bundle, rows, read_truth(truth, outputs, pairing), coverage, noise, heads or None)
    run_step(calibrator.run, calibration_summary, out)


def print_short_audit(bundle: Bundle, inputs: Float32) -> None:
    """The default method alone against a smaller Monte Carlo run, for `freeze --inputs`."""
    from edgemp.report.trust import short_audit
    from edgemp.trust.auditing import Auditor

    auditor = Auditor(bundle, inputs, truth=None, input_variance=None, masks=_SHORT_AUDIT_MASKS, seed=0)
    with progress_bar() as progress:
        report, _ = auditor.run(progress, methods=[DEFAULT_METHOD])
    results.print(short_audit(report))


def read_truth(path: Path, outputs: "Outputs", pairing: Pairing) -> Float32:
    """The columns of variance heads may be there or not."""
    try:
        return read_table(path, len(outputs.predicted), outputs.names, pairing)
    except EdgempError:
        if not outputs.variance_heads:
            raise
        return read_table(path, outputs.bundle.outputs, outputs.bundle.output_names, pairing)
