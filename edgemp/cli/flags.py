"""The flags that several commands share, and how their values are read and checked."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32, as_float32
from edgemp.tables import Pairing, read_table

if TYPE_CHECKING:
    from edgemp.trust.outputs import Outputs

NUMBERS = "one number, numbers with commas between, or a CSV or .npy file"
TRUTH = typer.Option(help="The true outputs for those rows, as CSV or .npy.")

BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="An .emp file.")]
Inputs = Annotated[Path, typer.Option(help="Input rows, as CSV or .npy.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def rows_from(text: str, flag: str, names: Sequence[str] | None = None, pairing: Pairing | None = None) -> Float32:
    """Rows typed as `1,2:3,4`, or read from a table."""
    try:
        return as_float32([[float(cell) for cell in row.split(",")] for row in text.split(":")], flag)
    except ValueError:
        pass
    try:
        return read_table(text, None, names, pairing)
    except EdgempError as error:
        raise EdgempError(f"{flag} takes numbers between commas, or a table's path. {error}") from None


def variance_from(
    text: str | None, names: Sequence[str] | None = None, pairing: Pairing | None = None
) -> Float32 | None:
    """One number, a vector typed as a row or saved as a column, or several rows."""
    return None if text is None else np.squeeze(rows_from(text, "--input-variance", names, pairing))


def check_not_overwritten(out: Path, *sources: Path | str | None) -> None:
    """`sources` are all the flags that may name a file."""
    for source in filter(None, sources):
        with suppress(OSError, ValueError):  # `out` is new, or the flag holds numbers
            if out.samefile(source):
                raise EdgempError(f"{out} is also read by this command. Choose another path.")


def read_truth(path: Path, outputs: "Outputs", pairing: Pairing) -> Float32:
    """The columns of variance heads may be there or not."""
    try:
        return read_table(path, len(outputs.predicted), outputs.names, pairing)
    except EdgempError:
        if not outputs.variance_heads:
            raise
        return read_table(path, outputs.bundle.outputs, outputs.bundle.output_names, pairing)
