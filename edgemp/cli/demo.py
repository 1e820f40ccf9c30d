"""The command `demo`."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

import edgemp
from edgemp.bundle import Bundle
from edgemp.cli.console import CHECK_FAILED, messages, results
from edgemp.cli.steps import run_step
from edgemp.demo import SHIPPED_MODEL, pendulum
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, METHODS, Method
from edgemp.support.arrays import as_float32
from edgemp.tables import write_table

if TYPE_CHECKING:
    from edgemp.report.demo import Result

_ROWS = 200
_MASKS = 10_000
_EXAMPLES = 6_000  # plenty for three inputs

Folder = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write into.")]


def demo(folder: Folder = Path("edgemp-demo")) -> None:
    """Train a small model of a pendulum, and take it through every step."""
    from edgemp.fitting.refining import Refiner
    from edgemp.report.network import bundle_details
    from edgemp.report.refinement import refinement_summary

    inputs, _ = pendulum.log(_ROWS, seed=1)
    inputs_path, bundle_path = folder / "inputs.csv", folder / "pendulum.emp"
    write_table(inputs_path, pendulum.INPUT_NAMES, [as_float32(inputs, "inputs")])

    results.print("1. Train a dropout model of a simulated pendulum", style="bold")
    model = _model()

    _step("2. Freeze it into a bundle")
    frozen = edgemp.freeze(
        model, inputs, name="pendulum", input_names=pendulum.INPUT_NAMES, output_names=pendulum.OUTPUT_NAMES
    )
    results.print(bundle_details(frozen, is_saved=False))

    _step("3. Refine it, which brings each single shot closer to Monte Carlo")
    run_step(Refiner(frozen, inputs, seed=0, most_examples=_EXAMPLES).run, refinement_summary, bundle_path)
    bundle = edgemp.load(bundle_path)

    _step("4. Predict, with uncertainty, in one pass")
    _predict(bundle)

    _step("5. Emit it as one C header")
    results.print(f"Wrote {edgemp.emit_c(bundle, folder)}")

    _step(f"6. Verify the default method, {DEFAULT_METHOD}, against the float64 reference")
    _verify(bundle)

    _step("7. Time each method, and compare it with Monte Carlo")
    _plot(bundle, _compare(frozen, bundle), folder / "uncertainty.png")

    _step("Try next")
    results.print(shlex.join(["edgemp", "predict", str(bundle_path), str(inputs_path)]))
    results.print(shlex.join(["edgemp", "bench", str(bundle_path), "--target", "cortex-m4f"]))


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


def _predict(bundle: Bundle) -> None:
    angle, speed, torque = row = 0.8, -1.0, 0.5
    with messages.status("Compiling"):
        (mean,), (variance,) = edgemp.compile(bundle)(row)
    truth = pendulum.acceleration(np.array([row])).item()
    results.print(f"At {angle:g} rad, {speed:g} rad/s and {torque:g} N m:")
    results.print(f"acceleration {mean:.2f} rad/s^2, std {variance**0.5:.2f} (the true value is {truth:.2f})")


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


def _compare(frozen: Bundle, refined: Bundle) -> list["Result"]:
    from edgemp.harness.benchmark import measure
    from edgemp.report.demo import Result, summary
    from edgemp.trust.auditing import Auditor

    assert refined.refinement
    found, corrected = [], [name for name in (DEFAULT_METHOD, "diagonal") if name in refined.refinement.corrections]
    with messages.status("Compiling every method, and sampling"):
        yardstick = Auditor(frozen, pendulum.log(_ROWS, seed=2)[0], None, None, _MASKS, seed=0).yardstick()
        for bundle, methods in ((frozen, METHODS), (refined, corrected)):
            for method in methods:
                error = yardstick.score(bundle, Method(method))[1].median_error
                timing = measure(bundle, "numba", Method(method)).timing
                found.append(Result(method, bundle is refined, timing, error))
    results.print(summary(found, _MASKS))
    return found


def _plot(bundle: Bundle, compared: list["Result"], path: Path) -> None:
    from edgemp.report.demo import Curves, save_plot

    rows = pendulum.angle_sweep()
    with messages.status("Plotting"):
        curves = Curves(
            angles=rows[:, 0],
            truth=pendulum.acceleration(rows),
            trained_up_to=pendulum.LOGGED_LIMITS[0],
            single_shot=edgemp.compile(bundle)(rows),
            sampled={count: edgemp.compile(bundle, "mc", samples=count)(rows) for count in (DEFAULT_SAMPLES, _MASKS)},
        )
        save_plot(curves, compared, path)
    results.print(f"Wrote {path}: the single shot's band beside Monte Carlo's, and error against latency")
