"""The `edgemp` command."""

import gc
import signal
import sys
import warnings
from typing import Annotated

import typer

from edgemp.cli import audit, compare, demo, deploy, devices, models, predict, steps
from edgemp.cli.console import BAD_INPUT, messages, results
from edgemp.errors import EdgempError
from edgemp.version import VERSION

app = typer.Typer(
    help="Fast uncertainty estimates for trained networks, in Python and in C.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        results.print(f"edgemp {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


app.command()(demo.demo)
app.command()(deploy.deploy)
app.command()(models.freeze)
app.command()(models.inspect)
app.command()(predict.predict)
app.command()(devices.emit)
app.command()(devices.verify)
app.command()(devices.bench)
app.command()(devices.targets)
app.command()(audit.audit)
app.command()(compare.compare)
app.command()(steps.quantize)
app.command()(steps.refine)
app.command()(steps.guard)
app.command()(steps.calibrate)


def main() -> None:
    gc.set_threshold(50_000)  # The compiler makes many small objects, and collecting them often is slow.
    # Leaving through SystemExit lets scratch files and child processes be cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.showwarning = lambda message, *_, **__: messages.print(f"warning: {message}", style="yellow")
    try:
        try:
            app(prog_name="edgemp")
        finally:
            _flush_results()
    except (EdgempError, OSError) as error:
        messages.print(f"error: {error}", style="red")
        sys.exit(BAD_INPUT)


def _flush_results() -> None:
    """Python would flush on its way out, but would answer a full disk with a traceback."""
    try:
        print(end="", flush=True)
    except OSError as error:
        sys.stdout = None
        raise EdgempError(f"Cannot write to standard output: {error.strerror}.") from error
