"""The command `predict`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from edgemp.bundle import Bundle, load
from edgemp.cli.console import messages
from edgemp.cli.flags import BundlePath, InputColumns, LogFlags, RunColumn, check_not_overwritten, rows_from, table_from
from edgemp.errors import EdgempError
from edgemp.graph.input_channels import InputChannels
from edgemp.logs import Columns, Log, as_log, write_table
from edgemp.logs.columns import Faults, Request
from edgemp.logs.converting import streamed
from edgemp.logs.pairing import check_aligned
from edgemp.logs.reading import Source
from edgemp.methods import DEFAULT_SAMPLES, METHODS
from edgemp.status import UNUSABLE, Status
from edgemp.support.arrays import Float32
from edgemp.support.progress import no_progress_bar
from edgemp.support.text import printable

if TYPE_CHECKING:
    from edgemp.predictor.batches import Statuses


def predict(
    bundle_path: BundlePath,
    inputs: Annotated[list[Path], typer.Argument(help="A log, or several.")],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="CSV or .npy. The default is standard output.")
    ] = None,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    method: Annotated[str | None, typer.Option(help=", ".join(METHODS), show_default="the bundle's")] = None,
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
    if bundle.network.has_state and (input_variance is not None or input_covariance is not None):
        raise EdgempError("A model with a state takes its sensor noise when it is frozen. Give it to `edgemp freeze`.")
    if out is not None:
        check_not_overwritten(out, bundle_path, *inputs, input_variance, input_covariance)
    source = LogFlags(inputs, columns, run_column).input_source
    if out is None and sys.stdout.isatty():  # The bar and the rows would overwrite each other.
        source = replace(source, progress_bar=no_progress_bar)
    noise = None if input_variance is None else table_from(input_variance, "--input-variance", bundle.input_names)
    # The covariance is taken in order, since matching names would reorder its columns but not its rows.
    covariance = None if input_covariance is None else rows_from(input_covariance, "--input-covariance")
    predictor = compile(
        bundle, bundle.method if method is None else method, samples=samples, seed=seed, threads=threads
    )
    with_status = keep_going or bundle.input_range is not None
    tally, channels = StatusTally(bundle), InputChannels.of(bundle.network)

    def results() -> Iterator[Float32]:
        for log, sensor_variance in _batches(bundle, source, Faults.KEEP_ALL if keep_going else Faults.REFUSE, noise):
            channels.check_axes(log.row_shape)
            mean, variance, statuses = predictor.unchecked(log.rows, sensor_variance, covariance, list(log.starts))
            if not keep_going:
                _require_usable(statuses, log)
            yield np.column_stack([mean, variance, statuses.astype(np.float32)] if with_status else [mean, variance])
            tally.add(log.rows, statuses)

    write_table(out, _column_names(bundle) + (["status"] if with_status else []), results())
    if with_status:
        messages.print(tally.summary())


def _batches(bundle: Bundle, source: Source, faults: Faults, noise: Log | None) -> Iterator[tuple[Log, Float32 | None]]:
    """Yield the rows to predict together, each time with their sensor variance."""
    if noise is not None and bundle.inputs == 1 and len(noise.rows) == 1:
        noise = Log([noise.rows.T])  # With one input, a vector has a variance for each row.
    if bundle.network.has_state:
        log = _whole_log(bundle, source, faults)
        if len(log.rows) == len(log.starts):
            raise EdgempError(
                "This model has a state, and a lone row would start afresh at every call."
                " Give a whole run in each file, or call step_into in Python."
            )
        yield log, None
    elif noise is None or len(noise.rows) == 1 or (noise.rows.shape[1] == 1 and bundle.inputs > 1):
        variance = None if noise is None else noise.rows.ravel()
        for log in streamed(source, Columns(bundle.input_names, bundle.inputs), faults, bundle.test_inputs):
            yield log, variance
    else:
        log = _whole_log(bundle, source, faults)
        check_aligned(log, noise, "--input-variance")
        yield log, noise.rows


def _whole_log(bundle: Bundle, source: Source, faults: Faults) -> Log:
    table = source.read(Request(names=bundle.input_names or (), width=bundle.inputs, faults=faults))
    return as_log(Log.of(source, table), bundle.input_names, bundle.inputs, "inputs")


def _require_usable(statuses: "Statuses", log: Log) -> None:
    """Refuse the first unusable row. Unlike the predictor's, these messages name the file's row and the flags."""
    for row in np.flatnonzero(statuses & UNUSABLE)[:1].tolist():
        if statuses[row] & Status.NO_UNCERTAINTY:
            raise EdgempError(
                f"{log.origin(row)} has no uncertainty: the model has no dropout, and there is no sensor noise."
                " Give --input-variance, declare --dropout when you freeze, or use --method plain."
            )
        raise EdgempError(
            f"{log.origin(row)} overflowed float32, or left a function's domain."
            " Check its values and units, or use --keep-going."
        )


def _column_names(bundle: Bundle) -> list[str]:
    """Name the results' columns. The prefix also keeps a spreadsheet from reading a name as a formula."""
    outputs = [printable(name) for name in bundle.output_names or map(str, range(bundle.outputs))]
    return [f"{moment}_{output}" for moment in ("mean", "variance") for output in outputs]
