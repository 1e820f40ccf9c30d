"""The command `demo`."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import edgemp
from edgemp.bundle import Bundle
from edgemp.cli.console import CHECK_FAILED, messages, progress_bar, results
from edgemp.demo import SHIPPED_MODEL, pendulum
from edgemp.logs import write_table
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, METHODS, Method
from edgemp.status import Status
from edgemp.support.arrays import Float64, as_float32

_LOGGED_ROWS, _AUDITED_ROWS = 2_000, 200
_MASKS = 10_000
_EXAMPLES = 6_000  # That is plenty for three inputs.
_LIFTED_ANGLES = (0.5, 1.5, 2.3, 3.1, 3.9, 4.7)

Folder = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write into.")]


def demo(folder: Folder = Path("edgemp-demo")) -> None:
    """Train a small model of a pendulum, and take it through every step."""
    from edgemp.report.network import bundle_summary

    inputs, _ = pendulum.log(_LOGGED_ROWS, seed=1)
    inputs_path, bundle_path = folder / "inputs.csv", folder / "pendulum.emp"
    write_table(inputs_path, pendulum.INPUT_NAMES, [as_float32(inputs, "inputs")])

    results.print("1. Train a dropout model of a simulated pendulum", style="bold")
    model = _model()

    _step("2. Freeze it into a bundle")
    frozen = edgemp.freeze(
        model, inputs, name="pendulum", input_names=pendulum.INPUT_NAMES, output_names=pendulum.OUTPUT_NAMES
    )
    results.print(bundle_summary(frozen))

    _step("3. Fit it to a log: refine its std towards Monte Carlo's, and add a guard")
    refined, guarded = _fit(frozen, inputs)
    results.print(f"Fitted to the {len(inputs):,} rows in {inputs_path}")
    guarded.save(bundle_path)
    results.print(f"Wrote {bundle_path}")

    _step("4. Time each method, and compare it with Monte Carlo")
    _compare(frozen, refined)
    _plot(refined, folder / "uncertainty.png")

    _step("5. Emit one C header, and verify it against the float64 reference")
    results.print(f"Wrote {edgemp.emit_c(guarded, folder)}")
    _verify(guarded)
    results.print("Afterwards, you can try:")
    results.print(shlex.join(["edgemp", "predict", str(bundle_path), str(inputs_path)]))
    results.print(shlex.join(["edgemp", "bench", str(bundle_path), "--target", "cortex-m4f"]))

    _step("6. Lift the pendulum over the top, where the model has never been")
    _lift(guarded)


def _step(title: str) -> None:
    results.print(f"\n{title}", style="bold")


def _model() -> object:
    if find_spec("torch") is None:
        results.print("PyTorch is not installed, so the demo starts from a shipped ONNX export of its model.")
        return SHIPPED_MODEL
    with messages.status("Training"):
        from edgemp.demo.training import train

        model = train()
    results.print("Trained with PyTorch, to predict its acceleration from angle, speed and torque.")
    return model


def _fit(frozen: Bundle, inputs: Float64) -> tuple[Bundle, Bundle]:
    """Return the refined bundle, and the same with a guard."""
    from edgemp.fitting.guarding import GuardStep
    from edgemp.fitting.refining import RefineStep
    from edgemp.fitting.steps import run_step
    from edgemp.trust.screening import screen_for

    log = screen_for(frozen, inputs)
    with progress_bar() as progress:
        refined = run_step(RefineStep(most_examples=_EXAMPLES), frozen, log, progress).bundle
        return refined, run_step(GuardStep(), refined, log, progress).bundle


def _lift(bundle: Bundle) -> None:
    from edgemp.report.demo import lift_summary

    rows = pendulum.held_still(np.array(_LIFTED_ANGLES))
    with messages.status("Compiling"):
        predictor = edgemp.compile(bundle)
    statuses = [Status(int(predictor.status(row))) for row in rows]
    results.print(lift_summary(rows[:, 0], pendulum.acceleration(rows)[:, 0], predictor(rows), statuses))


def _verify(bundle: Bundle) -> None:
    from edgemp import harness
    from edgemp.emit.targets import find_target
    from edgemp.harness.building import is_ready
    from edgemp.report.devices import verification_report

    host = find_target("host")
    for target, code in {"numba": "the Numba predictor", "host": "the C header"}.items():
        if target == "host" and not is_ready(host):
            results.print(f"Skipped {code}, because there is no C compiler. {host.remedy}")
            continue
        with messages.status(f"Verifying {code}"):
            result = harness.verify(bundle, target, [DEFAULT_METHOD])
        if not result.passed:
            results.print(verification_report(result))
            raise typer.Exit(CHECK_FAILED)
        results.print(f"PASSED: {code} (--target {target}), on {result.rows} rows", style="green")


def _compare(frozen: Bundle, refined: Bundle) -> None:
    from edgemp.harness.benchmark import measure
    from edgemp.report.demo import Result, summary
    from edgemp.trust.auditing import Auditor, screened

    assert refined.refinement
    corrected = [name for name in (DEFAULT_METHOD, "diagonal") if name in refined.refinement.corrections]
    found = []
    with messages.status("Compiling every method, and sampling"):
        new_rows, _ = pendulum.log(_AUDITED_ROWS, seed=2)
        baseline = Auditor(frozen, screened(frozen, new_rows), masks=_MASKS).baseline()
        for bundle, methods in ((frozen, METHODS), (refined, corrected)):
            for method in methods:
                error = baseline.score(bundle, Method(method))[1].median_error
                timing = measure(bundle, "numba", Method(method)).timing
                found.append(Result(method, bundle is refined, timing, error))
    results.print(summary(found, _MASKS))


def _plot(bundle: Bundle, path: Path) -> None:
    from edgemp.report.demo import Curves, save_plot

    rows = pendulum.held_still(np.linspace(-np.pi, np.pi, 200))
    with messages.status("Plotting"):
        curves = Curves(
            angles=rows[:, 0],
            truth=pendulum.acceleration(rows),
            trained_up_to=pendulum.LOGGED_LIMITS[0],
            single_shot=edgemp.compile(bundle)(rows),
            sampled={count: edgemp.compile(bundle, "mc", samples=count)(rows) for count in (DEFAULT_SAMPLES, _MASKS)},
        )
        save_plot(curves, path)
    results.print(f"Wrote {path}: the single shot's band beside Monte Carlo's")
