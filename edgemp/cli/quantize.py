"""`edgemp quantize`"""

from pathlib import Path
from typing import Annotated

import typer

from edgemp.cli.devices import BundlePath
from edgemp.cli.steps import Out, read_step, run_step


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

    bundle, rows = read_step(bundle_path, inputs, out)
    run_step(
        lambda progress: quantized(bundle, rows, to, progress), lambda new: quantizing_report(bundle, new, rows), out
    )
