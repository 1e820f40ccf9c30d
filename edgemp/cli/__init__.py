"""The `edgemp` command."""

import signal
import sys
import warnings

import typer

from edgemp.cli import audit, demo, deploy, devices, models, predict, steps
from edgemp.cli.console import BAD_INPUT, messages
from edgemp.errors import EdgempError

app = typer.Typer(
    help="Single-shot MC dropout uncertainty for trained MLPs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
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
app.command()(steps.quantize)
app.command()(steps.refine)
app.command()(steps.guard)
app.command()(steps.calibrate)


def main() -> None:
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
    """Here, because Python would do it on its way out, and answer a full disk with a traceback."""
    try:
        print(end="", flush=True)
    except OSError as error:
        sys.stdout = None
        raise EdgempError(f"Cannot write to standard output: {error.strerror}.") from error
