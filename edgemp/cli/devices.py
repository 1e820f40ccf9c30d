"""The commands `emit`, `verify`, `bench` and `targets`."""

import shutil
import warnings
from pathlib import Path
from typing import Annotated

import typer

from edgemp.bundle import load
from edgemp.cli.console import CHECK_FAILED, messages, print_json, results
from edgemp.cli.flags import AsJson, BundlePath, InputColumns, LogFlags, RunColumn
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_SAMPLES, METHODS

_METHODS = ", ".join(METHODS)
_GENERIC_NOTE = (
    "These figures are for a microcontroller. --target gives the fastest code for one processor, such as host or "
    "cortex-m55, and measures its flash and stack; `edgemp targets` lists them."
)
_EXTERNAL_GENERIC_NOTE = (
    "With external weights, generic uses no vector instructions. Where the processor has them, --target is many times "
    "faster; `edgemp targets` lists them."
)

RunTarget = Annotated[
    str, typer.Option(help="A name from `edgemp targets`, a target's folder, serial:PORT or ssh://USER@HOST.")
]
Samples = Annotated[int, typer.Option(help="How many samples mc draws.")]


def emit(
    bundle_path: BundlePath,
    folder: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write into.")],
    method: Annotated[str | None, typer.Option(help=f"One of {_METHODS}.", show_default="the bundle's")] = None,
    target: Annotated[
        str, typer.Option(help="generic, a name from `edgemp targets`, a folder or ssh://HOST.")
    ] = "generic",
    project: Annotated[str | None, typer.Option(help="library (a header and a source file), cmake or arduino.")] = None,
    harness: Annotated[bool, typer.Option("--harness", help="Also write firmware for --target serial:PORT.")] = False,
    name: Annotated[
        str | None, typer.Option(help="The files' name and the C prefix.", show_default="the bundle's")
    ] = None,
    samples: Samples = DEFAULT_SAMPLES,
    external_weights: Annotated[
        bool, typer.Option("--external-weights", help="Put the weights in NAME.weights, for NAME_bind.")
    ] = False,
    predict_only: Annotated[
        bool, typer.Option("--predict-only", help="Leave out linearize, and the RAM that it needs.")
    ] = False,
) -> None:
    """Write the model as C, and report the memory that it needs."""
    from edgemp.emit.projects import emission
    from edgemp.emit.targets import Kind, Target, parse_target
    from edgemp.harness.building import measure_memory, planned_memory
    from edgemp.harness.remote import Board
    from edgemp.report.devices import memory_table

    bundle, parsed = load(bundle_path), parse_target(target, [Kind.GENERIC, Kind.SSH])
    processor = parsed if isinstance(parsed, Target) else None
    if parsed == Kind.SSH:
        processor = Board(target).target
    emitted = emission(
        bundle,
        method,
        processor,
        project,
        harness,
        name=name,
        samples=samples,
        external_weights=external_weights,
        predict_only=predict_only,
    )
    for path in emitted.write(folder):
        results.print(str(path))

    headers = {header.method.name: header for header in emitted.headers}
    memories = {each: planned_memory(header) for each, header in headers.items()}
    if isinstance(parsed, Target) and not external_weights:  # The harness cannot bind weights.
        try:
            for each, header in headers.items():
                memories[each] = measure_memory(header, parsed)
        except EdgempError as error:
            warnings.warn(f"The files are written, but flash and stack were not measured. {error}", stacklevel=1)
    results.print(memory_table(memories, {each: header.weight_bytes for each, header in headers.items()}))
    if processor is None:
        messages.print(_EXTERNAL_GENERIC_NOTE if external_weights else _GENERIC_NOTE)


def verify(
    bundle_path: BundlePath,
    target: RunTarget = "numba",
    method: Annotated[str | None, typer.Option(help=f"One of {_METHODS}.", show_default="all")] = None,
    inputs: Annotated[
        list[Path] | None, typer.Option(help="A log of rows to check.", show_default="the bundle's test inputs")
    ] = None,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    as_json: AsJson = False,
) -> None:
    """Check that a target computes what the desktop reference computes."""
    from edgemp import harness
    from edgemp.report.devices import verification_json, verification_report

    bundle = load(bundle_path)
    log = LogFlags(inputs, columns, run_column).read_inputs(bundle) if inputs else None
    with messages.status("Verifying"):
        result = harness.verify(bundle, target, None if method is None else [method], log)
    if as_json:
        print_json(verification_json(result))
    else:
        results.print(verification_report(result))
    if not result.passed:
        raise typer.Exit(CHECK_FAILED)


def bench(
    bundle_path: BundlePath,
    target: RunTarget = "numba",
    method: Annotated[
        str | None, typer.Option(help="Time only this one, beside mc and plain.", show_default="all")
    ] = None,
    samples: Samples = DEFAULT_SAMPLES,
    deadline: Annotated[
        str | None,
        typer.Option(
            help="Fail if the worst case of --method, or of the bundle's method, is over this: "
            "250us, 1.5ms, or a number in the target's unit."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time each method on a target, beside Monte Carlo and the plain model."""
    from edgemp import harness
    from edgemp.report.devices import benchmark_json, benchmark_report

    bundle = load(bundle_path)
    messages.print(f"Timing on {target}...")  # A spinner's thread would disturb the timing.
    result = harness.bench(bundle, target, method, samples, deadline)
    if as_json:
        print_json(benchmark_json(result))
    else:
        results.print(benchmark_report(result))
    if not result.passed:
        raise typer.Exit(CHECK_FAILED)


def targets() -> None:
    """List the targets, and what to install for those that cannot run here."""
    from edgemp.emit.targets import find_target, shipped_names
    from edgemp.harness.building import is_ready
    from edgemp.report.devices import targets_report

    rows: list[tuple[str, str, str | None]] = [("numba", "The Numba predictor on this machine", None)]
    for target in map(find_target, shipped_names()):
        rows.append((target.name, target.description, None if is_ready(target) else target.install_line))
    rows.append(("serial:PORT", "A board that runs the firmware from `emit --harness`", None))
    needs_ssh = None if shutil.which("ssh") else "sudo apt-get install openssh-client"
    rows.append(("ssh://USER@HOST", "A Jetson, or any Linux board with a C compiler", needs_ssh))
    results.print(targets_report(rows))
