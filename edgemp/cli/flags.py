"""The flags that several commands share, and how their values are read and checked."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from edgemp.bundle import Bundle
from edgemp.cli.console import progress_bar
from edgemp.errors import EdgempError
from edgemp.logs import Columns, Log, as_log, paired
from edgemp.logs.columns import Faults, Request
from edgemp.logs.pairing import check_aligned
from edgemp.logs.reading import Source
from edgemp.support.arrays import Float32
from edgemp.support.files import checked_path

INPUTS = typer.Option(help="A log of typical rows. Repeat it for several runs.")
NUMBERS = "one number, numbers with commas between, or a CSV or .npy file"
TRUTH = typer.Option(help="A log of the true outputs for those rows. Repeat it as --inputs is repeated.")

BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="An .emp file.")]
Inputs = Annotated[list[Path], INPUTS]
OptionalInputs = Annotated[list[Path] | None, INPUTS]
Truth = Annotated[list[Path] | None, TRUTH]
InputColumns = Annotated[
    str | None,
    typer.Option(metavar="A,B*", help="The columns to take, by name or pattern.", show_default="the bundle's names"),
]
TruthColumns = Annotated[
    str | None, typer.Option(metavar="A,B*", help="The truth's columns.", show_default="the outputs' names")
]
RunColumn = Annotated[str | None, typer.Option(metavar="NAME", help="A column whose value changes with each run.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def table_from(text: str, flag: str, names: Sequence[str] | None = None) -> Log:
    """Read rows that were typed as `1,2:3,4`, or else a table that misses no value."""
    try:
        typed = [[float(cell) for cell in row.split(",")] for row in text.split(":")]
    except ValueError:
        typed = None
    try:
        if typed is not None:
            return Log([typed])
        source = Source((checked_path(text),))
        return Log.of(source, source.read(Request(names=names or (), faults=Faults.REFUSE)))
    except EdgempError as error:
        raise EdgempError(f"{flag} takes numbers between commas, or a table's path. {error}") from None


def rows_from(text: str, flag: str, names: Sequence[str] | None = None) -> Float32:
    return table_from(text, flag, names).rows


def variance_from(text: str | None, names: Sequence[str] | None = None, inputs: Log | None = None) -> Float32 | None:
    """Read one number, a vector typed as a row or saved as a column, or a row for each row of `inputs`."""
    if text is None:
        return None
    table = table_from(text, "--input-variance", names)
    if inputs is not None and len(table.rows) == len(inputs.rows):
        check_aligned(inputs, table, "--input-variance")
    return np.squeeze(table.rows)


def check_not_overwritten(out: Path, *sources: Path | str | None) -> None:
    """Refuse to write over a file that the command reads. `sources` are all the flags that may name one."""
    for source in filter(None, sources):
        with suppress(OSError, ValueError):  # `out` may be new, or the flag may hold numbers.
            if out.samefile(source):
                raise EdgempError(f"{out} is also read by this command. Choose another path.")


@dataclass(frozen=True)
class LogFlags:
    """These are the logs that a command was given, and the columns to take from them."""

    inputs: list[Path]
    columns: str | None = None
    run_column: str | None = None
    truth: list[Path] | None = None
    truth_columns: str | None = None

    def __post_init__(self) -> None:
        if not self.inputs and (self.columns or self.run_column):
            raise EdgempError("--columns and --run-column choose from a log. Give one with --inputs.")
        if not self.truth and self.truth_columns:
            raise EdgempError(
                "--truth-columns chooses from a log. Give one with --truth, which may be that of --inputs."
            )

    @property
    def files(self) -> list[Path]:
        return [*self.inputs, *(self.truth or ())]

    @property
    def flags(self) -> dict[str, object]:
        """Return the flags that give another command the same inputs and truth."""
        return asdict(self)

    @property
    def input_source(self) -> Source:
        return Source(tuple(self.inputs), _patterns(self.columns), self.run_column, progress_bar=progress_bar)

    @cached_property
    def unread_inputs(self) -> Log:
        """Return the inputs for a caller that has no bundle yet. They are read once their columns are known."""
        return Log.of(self.input_source)

    @property
    def unread_truth(self) -> Log | None:
        if not self.truth:
            return None
        paths, patterns = tuple(self.truth), _patterns(self.truth_columns)
        return Log.of(Source(paths, patterns, self.run_column, needs_run_column=False, progress_bar=progress_bar))

    def read_inputs(self, bundle: Bundle) -> Log:
        return as_log(self.unread_inputs, bundle.input_names, bundle.inputs, "inputs")

    def read(self, bundle: Bundle, truth_columns: Sequence[Columns]) -> tuple[Log, Log | None]:
        """Read the inputs and their truth, row for row. `truth_columns` are the forms that the truth may take."""
        inputs, truth = self.read_inputs(bundle), self.unread_truth
        return (inputs, None) if truth is None else paired(inputs, truth, truth_columns)


def _patterns(flag: str | None) -> tuple[str, ...]:
    return () if flag is None else tuple(name.strip() for name in flag.split(","))
