"""The command `demo`."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import edgemp
from edgemp.bundle import Bundle
from edgemp.cli.console import CHECK_FAILED, messages, results
from edgemp.demo import SHIPPED_MODEL, pendulum
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES
from edgemp.support.arrays import Float64, as_float32
from edgemp.tables import write_table

_ROWS = 200
_MASKS = 10_000

Folder = Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write into.")]


def demo(folder: Folder = Path("edgemp-demo")) -> None:
    """Train a small model of a pendulum, and take it through every step."""
    from edgemp.report.network import bundle_details

    inputs, _ = pendulum.log(_ROWS, seed=1)
    inputs_path, bundle_path = folder / "inputs.csv", folder / "pendulum.emp"
    write_table(inputs_path, pendulum.INPUT_NAMES, [as_float32(inputs, "inputs")])

    results.print("1. Train a dropout model of a simulated pendulum", style="bold")
    model = _model()

    _step("2. Freeze it into a bundle")
    frozen = edgemp.freeze(
        model, inputs, name="pendulum", input_names=pendulum.INPUT_NAMES, output_names=pendulum.OUTPUT_NAMES
    )
    frozen.save(bundle_path)
    bundle = edgemp.load(bundle_path)
    results.print(bundle_details(bundle, is_saved=False))
    results.print(f"Wrote {bundle_path}")

    _step("3. Predict, with uncertainty, in one pass")
    _predict(bundle)

    _step("4. Emit it as one C header")
    results.print(f"Wrote {edgemp.emit_c(bundle, folder)}")

    _step(f"5. Verify the default method, {DEFAULT_METHOD}, against the float64 reference")
    _verify(bundle)

    _step("6. Time each method, and compare it with Monte Carlo")
    _compare(bundle, inputs)
    _plot(bundle, folder / "uncertainty.png")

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


def _compare(bundle: Bundle, inputs: Float64) -> None:
    from edgemp import harness
    from edgemp.report.demo import summary

    with messages.status("Compiling every method, and sampling"):
        audit = edgemp.audit(bundle, inputs, masks=_MASKS)
    std_errors = {method: agreement.median_error for method, agreement in audit.methods.items()}
    results.print(summary(harness.bench(bundle), std_errors, _MASKS))


def _plot(bundle: Bundle, path: Path) -> None:
    from edgemp.report.demo import Sweep, save_plot

    rows = pendulum.angle_sweep()
    with messages.status("Plotting"):
        sweep = Sweep(
            angles=rows[:, 0],
            truth=pendulum.acceleration(rows),
            trained_up_to=pendulum.LOGGED_LIMITS[0],
            single_shot=edgemp.compile(bundle)(rows),
            sampled={count: edgemp.compile(bundle, "mc", samples=count)(rows) for count in (DEFAULT_SAMPLES, _MASKS)},
        )
        save_plot(sweep, path)
    results.print(f"Wrote {path}: the single shot's band beside Monte Carlo's")
