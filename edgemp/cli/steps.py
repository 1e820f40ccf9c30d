"""The commands `edgemp STEP B.emp --inputs X -o B2.emp`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from edgemp.bundle import Bundle, load
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.cli.console import progress_bar, results
from edgemp.cli.flags import NUMBERS, TRUTH, BundlePath, Inputs, check_not_overwritten, read_truth, rows_from
from edgemp.support.arrays import Float32
from edgemp.support.progress import Progress
from edgemp.tables import Pairing, read_table

Out = Annotated[Path, typer.Option("--out", "-o", help="The new bundle to write.")]


def quantize(
    bundle_path: BundlePath,
    out: Out,
    inputs: Annotated[
        Path | None, typer.Option(help="Typical rows. Without them, the bundle's test rows serve.")
    ] = None,
    to: Annotated[str, typer.Option(help="int8 or float16.")] = "int8",
) -> None:
    """Round the weights to 8 or 16 bits, so that they fit in less flash and run in integers."""
    from edgemp.fitting.quantizing import quantized
    from edgemp.report.quantizing import quantizing_report

    bundle, rows = _read_step(bundle_path, inputs, out)
    run_step(
        lambda progress: quantized(bundle, rows, to, progress), lambda new: quantizing_report(bundle, new, rows), out
    )


def refine(
    bundle_path: BundlePath,
    inputs: Inputs,
    out: Out,
    seed: Annotated[int, typer.Option(help="For the made-up rows and their masks.")] = 0,
) -> None:
    """Write a bundle whose single shots are closer to Monte Carlo. It needs no true values."""
    from edgemp.fitting.refining import Refiner
    from edgemp.report.refinement import refinement_summary

    run_step(Refiner(*_read_step(bundle_path, inputs, out), seed).run, refinement_summary, out)


def guard(bundle_path: BundlePath, inputs: Inputs, out: Out) -> None:
    """Write a bundle whose status warns of inputs unlike these. It needs no true values and no dropout."""
    from edgemp.fitting.guarding import fit_guard
    from edgemp.report.warnings import guard_summary

    bundle, rows = _read_step(bundle_path, inputs, out)
    run_step(lambda progress: fit_guard(bundle, rows, progress), guard_summary, out)


def calibrate(
    bundle_path: BundlePath,
    inputs: Inputs,
    truth: Annotated[Path, TRUTH],
    out: Out,
    coverage: Annotated[float, typer.Option(help="What the conformal interval is to cover.")] = DEFAULT_COVERAGE,
    noise_variance: Annotated[str | None, typer.Option(help=f"1/tau: {NUMBERS}.", show_default="fitted")] = None,
    variance_output: Annotated[
        list[str] | None, typer.Option(help="Names or positions of the variance heads, one for each other output.")
    ] = None,
) -> None:
    """Write a bundle whose variance is predictive, from rows that the model was not trained on."""
    from edgemp.fitting.calibrating import Calibrator
    from edgemp.report.trust import calibration_summary
    from edgemp.trust.outputs import Outputs

    pairing = Pairing()
    bundle, rows = _read_step(bundle_path, inputs, out, truth, noise_variance, pairing=pairing)
    names = bundle.output_names or ()
    heads = [head for flag in variance_output or () for head in ([flag] if flag in names else flag.split(","))]
    outputs = Outputs.with_heads(bundle, heads or None)
    noise = None if noise_variance is None else rows_from(noise_variance, "--noise-variance", outputs.names).ravel()
    calibrator = Calibrator(bundle, rows, read_truth(truth, outputs, pairing), coverage, noise, heads or None)
    run_step(calibrator.run, calibration_summary, out)


def _read_step(
    bundle_path: Path, inputs: Path | None, out: Path, *also_read: Path | str | None, pairing: Pairing | None = None
) -> tuple[Bundle, Float32]:
    """The bundle and its input rows. Without `inputs`, its test rows serve."""
    check_not_overwritten(out, inputs, *also_read)
    bundle = load(bundle_path)
    rows = bundle.test_inputs if inputs is None else read_table(inputs, bundle.inputs, bundle.input_names, pairing)
    return bundle, rows


def run_step(fit: Callable[[Progress], Bundle], summary: Callable[[Bundle], RenderableType], out: Path) -> None:
    """Fit under a progress bar, save the new bundle, and say what changed."""
    with progress_bar() as progress:
        bundle = fit(progress)
    bundle.save(out)
    results.print(summary(bundle))
    results.print(f"Wrote {out}")
