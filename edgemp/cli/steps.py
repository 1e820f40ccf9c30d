"""What the commands `edgemp STEP B.emp --inputs X -o B2.emp` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import rich.progress
import typer
from rich.console import RenderableType
from rich.markup import escape

from edgemp.bundle import Bundle, load
from edgemp.cli.console import messages, results
from edgemp.cli.flags import check_not_overwritten
from edgemp.support.arrays import Float32
from edgemp.support.progress import Progress
from edgemp.tables import Pairing, read_table

Inputs = Annotated[Path, typer.Option(help="Input rows, as CSV or .npy.")]
Out = Annotated[Path, typer.Option("--out", "-o", help="The new bundle to write.")]


def read_step(
    bundle_path: Path, inputs: Path | None, out: Path, *also_read: Path | str | None, pairing: Pairing | None = None
) -> tuple[Bundle, Float32]:
    """The bundle and its input rows. Without `inputs`, its test rows serve."""
    check_not_overwritten(out, inputs, *also_read)
    bundle = load(bundle_path)
    return bundle, bundle.test_inputs if inputs is None else read_table(
        inputs, bundle.inputs, bundle.input_names, pairing
    )


def run_step(fit: Callable[[Progress], Bundle], summary: Callable[[Bundle], RenderableType], out: Path) -> None:
    """Fit under a progress bar, save the new bundle, and say what changed."""
    with progress_bar() as progress:
        bundle = fit(progress)
    bundle.save(out)
    results.print(summary(bundle))
    results.print(f"Wrote {out}")


@contextmanager
def progress_bar(*, logged: bool = False) -> Iterator[Progress]:
    """With `logged`, each stage gets a line where there is no terminal to draw a bar on."""
    with rich.progress.Progress(console=messages, transient=True, disable=not messages.is_terminal) as bar:
        task = bar.add_task("", total=1)

        def show(step: str, done: float) -> None:
            if logged and bar.disable and escape(step) != bar.tasks[0].description:
                messages.print(step)
            bar.update(task, description=escape(step), completed=done)

        yield show
