"""The command `predict`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer
from rich.progress import Progress

from edgemp.bundle import Bundle, load
from edgemp.cli.console import messages
from edgemp.cli.flags import BundlePath, check_not_overwritten, rows_from, variance_from
from edgemp.errors import EdgempError
from edgemp.methods import DEFAULT_METHOD, DEFAULT_SAMPLES, METHODS
from edgemp.status import UNUSABLE, Status
from edgemp.support.arrays import Float32
from edgemp.support.text import printable
from edgemp.tables import Pairing, stream_table, write_table

if TYPE_CHECKING:
    from edgemp.predictor.calls import Statuses


def predict(
    bundle_path: BundlePath,
    inputs: Annotated[Path, typer.Argument(help="Rows, as CSV or .npy.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="CSV or .npy. The default is standard output.")
    ] = None,
    method: Annotated[str, typer.Option(help=", ".join(METHODS))] = DEFAULT_METHOD,
    input_variance: Annotated[
        str | None, typer.Option(help="Sensor noise: one variance, one for each input, or a table with a row for each.")
    ] = None,
    input_covariance: Annotated[str | None, typer.Option(help="Sensor noise as a table of d rows.")] = None,
    samples: Annotated[int, typer.Option(help="How many masks mc draws.")] = DEFAULT_SAMPLES,
    seed: Annotated[int, typer.Option(help="The seed of mc.")] = 0,
    threads: Annotated[int, typer.Option(help="How many threads share the rows.")] = 1,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Give a bad row its status, instead of stopping there.")
    ] = False,
) -> None:
    """Write each row's means, then its variances, and for a guarded or calibrated bundle its status."""
    from edgemp.predictor import compile
    from edgemp.report.statuses import StatusTally

    bundle = load(bundle_path)
    if out is not None:
        check_not_overwritten(out, bundle_path, inputs, input_variance, input_covariance)
    pairing, tally = Pairing(), StatusTally(bundle)
    noise = _Noise.parse(input_variance, input_covariance, bundle, pairing)
    predictor = compile(bundle, method, samples=samples, seed=seed, threads=threads)
    with_status = keep_going or bundle.input_range is not None
    # On one terminal, the bar and the rows would overwrite each other.
    is_quiet = not messages.is_terminal or (out is None and sys.stdout.isatty())
    with Progress(console=messages, transient=True, redirect_stdout=False, disable=is_quiet) as progress:
        task = progress.add_task("Predicting", total=1)

        def blocks() -> Iterator[Float32]:
            for rows, share in stream_table(inputs, bundle.inputs, bundle.input_names, pairing, keep_going):
                variances = noise.variances(tally.rows, tally.rows + len(rows))
                mean, variance, statuses = predictor.unchecked(rows, variances, noise.covariance)
                if not keep_going:
                    _require_usable(statuses, tally.rows)
                yield np.column_stack([mean, variance, statuses.astype(np.float32)][: 3 if with_status else 2])
                tally.add(rows, statuses)
                progress.update(task, completed=share, description=f"{tally.rows:,} rows")
            noise.check_all_used(tally.rows)

        write_table(out, _column_names(bundle) + ["status"] * with_status, blocks())
    if with_status:
        messages.print(tally.summary())


@dataclass(frozen=True)
class _Noise:
    variance: Float32 | None
    """One vector, or a row for each row of the inputs."""
    covariance: Float32 | None

    @staticmethod
    def parse(variance_flag: str | None, covariance_flag: str | None, bundle: Bundle, pairing: Pairing) -> "_Noise":
        variance = variance_from(variance_flag, bundle.input_names, pairing)
        if variance is not None and variance.ndim == 1 and bundle.inputs == 1:
            variance = variance.reshape(len(variance), -1)
        # Matching names would reorder the columns but not the rows.
        return _Noise(variance, None if covariance_flag is None else rows_from(covariance_flag, "--input-covariance"))

    def variances(self, start: int, stop: int) -> Float32 | None:
        if self.variance is None or self.variance.ndim < 2:
            return self.variance
        if stop > len(self.variance):
            raise self._wrong_count(self.variance)
        return self.variance[start:stop]

    def check_all_used(self, rows: int) -> None:
        if self.variance is not None and self.variance.ndim == 2 and len(self.variance) != rows:
            raise self._wrong_count(self.variance)

    @staticmethod
    def _wrong_count(variance: Float32) -> EdgempError:
        return EdgempError(f"--input-variance has {len(variance):,} rows. Give one, or one for each row of inputs.")


def _require_usable(statuses: "Statuses", rows_before: int) -> None:
    """The predictor would count rows within a block, and name keywords where these messages name flags."""
    for row in np.flatnonzero(statuses & UNUSABLE)[:1]:
        if statuses[row] & Status.NO_UNCERTAINTY:
            raise EdgempError(
                f"Data row {rows_before + row + 1} has no uncertainty: the model has no dropout, and there is no sensor"
                " noise. Give --input-variance, declare --dropout when you freeze, or use --method plain."
            )
        raise EdgempError(
            f"Data row {rows_before + row + 1} overflowed float32, or left a function's domain."
            " Check its values and units, or use --keep-going."
        )


def _column_names(bundle: Bundle) -> list[str]:
    """The prefix also keeps a spreadsheet from reading a name as a formula."""
    outputs = [printable(name) for name in bundle.output_names or map(str, range(bundle.outputs))]
    return [f"{moment}_{output}" for moment in ("mean", "variance") for output in outputs]
