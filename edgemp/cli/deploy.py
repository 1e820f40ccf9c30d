"""The command `deploy`."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from edgemp.bundle import Bundle, load
from edgemp.cli.console import CHECK_FAILED, messages, print_json, progress_bar, results
from edgemp.cli.flags import (
    AsJson,
    InputColumns,
    Inputs,
    LogFlags,
    RunColumn,
    Truth,
    TruthColumns,
    check_not_overwritten,
)
from edgemp.cli.models import MODELS, files_named, frozen, with_freeze_flags
from edgemp.cli.steps import KeepAll
from edgemp.errors import EdgempError
from edgemp.support.files import write_atomically


@with_freeze_flags
def deploy(
    model: Annotated[list[str], typer.Argument(help=f"A bundle, or a model. {MODELS} Several make an ensemble.")],
    inputs: Inputs,
    target: Annotated[str, typer.Option(help="A name from `edgemp targets`, a target's folder, or ssh://USER@HOST.")],
    folder: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write into.")],
    truth: Truth = None,
    columns: InputColumns = None,
    truth_columns: TruthColumns = None,
    run_column: RunColumn = None,
    keep_all: KeepAll = False,
    deadline: Annotated[
        str | None, typer.Option(help="For the worst row: 250us, 1.5ms, or a number in the target's unit.")
    ] = None,
    flash: Annotated[int | None, typer.Option(min=1, metavar="BYTES", help="For code, weights and self-test.")] = None,
    ram: Annotated[int | None, typer.Option(min=1, metavar="BYTES", help="For workspace, state and stack.")] = None,
    linearize: Annotated[bool, typer.Option("--linearize", help="Build linearize too, and budget for it.")] = False,
    method: Annotated[str | None, typer.Option(help="Try only this method.", show_default="the best")] = None,
    precision: Annotated[
        str | None, typer.Option(help="Try only float32, float16 or int8.", show_default="the best")
    ] = None,
    as_json: AsJson = False,
    name: Annotated[
        str | None, typer.Option(help="Names the files and C functions.", show_default="the model's")
    ] = None,
    **flags: Any,
) -> None:
    """Take a model to the most accurate checked build that fits a budget."""
    from edgemp.compiler.c.header import c_name
    from edgemp.deployment import Budget, Request, Search
    from edgemp.harness.timing import Deadline
    from edgemp.report.deployment import deployment_json, deployment_summary
    from edgemp.report.html import deployment_page
    from edgemp.report.provenance import file_hashes
    from edgemp.trust.auditing import screened
    from edgemp.trust.outputs import Outputs

    budget = Budget(None if deadline is None else Deadline.parse(deadline), flash, ram)
    request = Request(target, budget, linearize, method, precision)
    request.check()
    logs = LogFlags(inputs, columns, run_column, truth, truth_columns)
    is_bundle = Path(model[0]).suffix.lower() == ".emp"
    if is_bundle and (model[1:] or any(flags.values())):
        raise EdgempError("A bundle is frozen already. Give it alone, or give freeze's options with its model.")
    bundle = load(model[0]) if is_bundle else _frozen(model, logs, name, flags)

    prefix = c_name(name or bundle.name)
    bundle_path, header_path, page_path = (folder / file for file in (f"{prefix}.emp", f"{prefix}.h", "report.html"))
    read = [*_model_files(model, flags), *logs.files]
    for path in (bundle_path, header_path, page_path):
        check_not_overwritten(path, *read)
    rows, true_rows = logs.read(bundle, Outputs.of(bundle).truth_columns)
    names = true_rows.names if true_rows is not None and truth_columns and not is_bundle else None
    if names and not bundle.output_names and len(names) == bundle.outputs:
        bundle = replace(bundle, output_names=tuple(names))
    log = screened(bundle, rows, true_rows, keep_all)
    hashes = file_hashes(read)
    with progress_bar(logged=True) as progress:
        search = Search(bundle, log, request, progress)
        folder.mkdir(parents=True, exist_ok=True)  # A folder that cannot be made should not cost minutes.
        result = search.run()

    commands = []
    if (best := result.best) and result.passed:
        # Naming the choice spares the search, and keeps a real clock's noise from changing it.
        choice = _words(target=target, linearize=linearize, method=best.method, precision=best.precision, out=folder)
        on_target = [str(bundle_path), *_words(target=target, method=best.method)]
        commands = [
            ["deploy", *model, *_words(**logs.flags, keep_all=keep_all, name=name, **flags), *choice],
            ["verify", *on_target],
            ["bench", *on_target, *_words(deadline=deadline)],
            ["emit", *on_target, *_words(name=prefix, predict_only=not linearize, out=folder)],
        ]
    page = deployment_page(result, hashes, [shlex.join(["edgemp", *words]) for words in commands])
    if best and result.passed:
        header = result.header(prefix)
        best.bundle.save(bundle_path)
        messages.print(f"Wrote {bundle_path} and {write_atomically(header_path, header)}")
    elif header_path.exists():
        messages.print(f"warning: {header_path} is from an earlier run, and was left as it is.", style="yellow")
    messages.print(f"Wrote {write_atomically(page_path, page)}")
    if as_json:
        print_json(deployment_json(result, hashes))
    else:
        results.print(deployment_summary(result))
    if not result.passed:
        raise typer.Exit(CHECK_FAILED)


def _frozen(model: list[str], logs: LogFlags, name: str | None, flags: dict[str, Any]) -> Bundle:
    from edgemp.importers.finishing.weak_cases import VarianceTooRough

    freezing: dict[str, Any] = flags | {"allow_deterministic": True}
    try:
        return frozen(model, logs, name, **freezing)
    except VarianceTooRough as refusal:
        return refusal.bundle  # Refining may mend it, and the search measures each method itself.


def _model_files(model: list[str], flags: dict[str, Any]) -> Iterator[Path]:
    for path in filter(Path.is_file, files_named(model, *flags.values())):
        yield path
        if path.suffix.lower() == ".onnx":
            from edgemp.importers.onnx.files import sidecars

            yield from sidecars(path)


def _words(**flags: object) -> list[str]:
    """Spell the flags as they would be typed."""
    words = []
    for name, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
