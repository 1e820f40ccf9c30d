"""The commands `edgemp STEP B.emp --inputs X -o B2.emp`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from edgemp.bundle import Bundle, load
from edgemp.bundle.calibration import DEFAULT_COVERAGE
from edgemp.cli.console import messages, progress_bar, results
from edgemp.cli.flags import (
    NUMBERS,
    TRUTH,
    BundlePath,
    InputColumns,
    Inputs,
    LogFlags,
    OptionalInputs,
    RunColumn,
    TruthColumns,
    check_not_overwritten,
    rows_from,
)

if TYPE_CHECKING:
    from edgemp.fitting.steps import Step
    from edgemp.trust.screening import ScreenedLog

Out = Annotated[Path, typer.Option("--out", "-o", help="The new bundle to write.")]
KeepAll = Annotated[bool, typer.Option("--keep-all", help="Set aside no glitches, falls or idle rows.")]


def quantize(
    bundle_path: BundlePath,
    out: Out,
    inputs: OptionalInputs = None,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
    to: Annotated[str, typer.Option(help="int8 or float16.")] = "int8",
) -> None:
    """Round the weights to 8 or 16 bits, so that they fit in less flash and run in integers."""
    from edgemp.fitting.quantizing import QuantizeStep
    from edgemp.report.quantizing import quantizing_report

    bundle, log = _read_and_screen(bundle_path, LogFlags(inputs or [], columns, run_column), out, keep_all)
    run_and_save(QuantizeStep(to), bundle, log, lambda new: quantizing_report(bundle, new, log), out)


def refine(
    bundle_path: BundlePath,
    inputs: Inputs,
    out: Out,
    seed: Annotated[int, typer.Option(help="For the made-up rows and their masks.")] = 0,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
) -> None:
    """Write a bundle whose single shots are closer to Monte Carlo. It needs no true values."""
    from edgemp.fitting.refining import RefineStep
    from edgemp.report.refinement import refinement_summary

    bundle, log = _read_and_screen(bundle_path, LogFlags(inputs, columns, run_column), out, keep_all)
    run_and_save(RefineStep(seed), bundle, log, refinement_summary, out)


def guard(
    bundle_path: BundlePath,
    inputs: Inputs,
    out: Out,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
) -> None:
    """Write a bundle whose status warns of inputs unlike these. It needs no true values and no dropout."""
    from edgemp.fitting.guarding import GuardStep
    from edgemp.report.warnings import guard_summary

    bundle, log = _read_and_screen(bundle_path, LogFlags(inputs, columns, run_column), out, keep_all)
    run_and_save(GuardStep(), bundle, log, guard_summary, out)


def calibrate(
    bundle_path: BundlePath,
    inputs: Inputs,
    truth: Annotated[list[Path], TRUTH],
    out: Out,
    coverage: Annotated[float, typer.Option(help="What the conformal interval is to cover.")] = DEFAULT_COVERAGE,
    noise_variance: Annotated[str | None, typer.Option(help=f"1/tau: {NUMBERS}.", show_default="fitted")] = None,
    variance_output: Annotated[
        list[str] | None, typer.Option(help="Names or positions of the variance heads, one for each other output.")
    ] = None,
    columns: InputColumns = None,
    truth_columns: TruthColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
) -> None:
    """Write a bundle whose variance is predictive, from rows that the model was not trained on."""
    from edgemp.fitting.calibrating import CalibrateStep
    from edgemp.report.calibration import calibration_summary
    from edgemp.trust.outputs import Outputs
    from edgemp.trust.screening import screen_for

    logs = LogFlags(inputs, columns, run_column, truth, truth_columns)
    check_not_overwritten(out, *logs.files, noise_variance)
    bundle = load(bundle_path)
    names = bundle.output_names or ()
    heads = [head for flag in variance_output or () for head in ([flag] if flag in names else flag.split(","))]
    outputs = Outputs.with_heads(bundle, heads or None)
    noise = None if noise_variance is None else rows_from(noise_variance, "--noise-variance", outputs.names).ravel()
    log, true_values = logs.read(bundle, outputs.truth_columns)
    screened = screen_for(bundle, log, true_values, keep_all, heads or None)
    run_and_save(CalibrateStep(coverage, noise, heads or None), bundle, screened, calibration_summary, out)


def _read_and_screen(bundle_path: Path, logs: LogFlags, out: Path, keep_all: bool) -> tuple[Bundle, "ScreenedLog"]:
    """Read the bundle and screen its inputs. Without any, its test rows serve."""
    from edgemp.fitting.quantizing import own_rows
    from edgemp.trust.screening import screen_for

    check_not_overwritten(out, *logs.files)
    bundle = load(bundle_path)
    inputs = logs.read_inputs(bundle) if logs.inputs else own_rows(bundle)
    return bundle, screen_for(bundle, inputs, keep_all=keep_all)


def run_and_save(
    step: "Step", bundle: Bundle, log: "ScreenedLog", summary: Callable[[Bundle], RenderableType], out: Path
) -> None:
    """Fit under a progress bar, save the new bundle, and say what was set aside and what changed."""
    from edgemp.fitting.steps import run_step

    with progress_bar() as progress:
        fitted = run_step(step, bundle, log, progress)
    fitted.bundle.save(out)
    for sentence in fitted.log.sentences():
        messages.print(Text(sentence))
    results.print(summary(fitted.bundle))
    results.print(f"Wrote {out}")
