"""Read and check the values of flags that several commands share."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32, as_float32
from edgemp.tables import Pairing, read_table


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
