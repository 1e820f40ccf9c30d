"""The command `compare`."""

from pathlib import Path
from typing import Annotated

import typer

from edgemp.bundle import load
from edgemp.cli.console import CHECK_FAILED, print_json, progress_bar, results
from edgemp.cli.flags import AsJson, InputColumns, Inputs, LogFlags, RunColumn, Truth, TruthColumns
from edgemp.cli.steps import KeepAll


def compare(
    old_path: Annotated[Path, typer.Argument(metavar="OLD", help="The bundle that is in use.")],
    new_path: Annotated[Path, typer.Argument(metavar="NEW", help="The bundle that may replace it.")],
    inputs: Inputs,
    truth: Truth = None,
    columns: InputColumns = None,
    truth_columns: TruthColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
    as_json: AsJson = False,
) -> None:
    """Show how far a new bundle's results moved from an old one's. With a truth, fail if it is clearly worse."""
    from edgemp.report.comparison import comparison_summary
    from edgemp.trust import comparing

    logs = LogFlags(inputs, columns, run_column, truth, truth_columns)
    old, new = load(old_path), load(new_path)
    log = comparing.screened_for_both(old, new, logs.unread_inputs, logs.unread_truth, keep_all)
    with progress_bar() as progress:
        comparison = comparing.compare(old, new, log, progress)
    if as_json:
        print_json(comparison.to_dict())
    else:
        results.print(comparison_summary(comparison))
    if not comparison.passed:
        raise typer.Exit(CHECK_FAILED)
