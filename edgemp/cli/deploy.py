"""The command `deploy`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from edgemp.bundle import load
from edgemp.cli.console import CHECK_FAILED, messages, print_json, progress_bar, results
from edgemp.cli.flags import AsJson, check_not_overwritten, read_truth
from edgemp.cli.models import MODELS, files_named, frozen, with_freeze_flags
from edgemp.errors import EdgempError
from edgemp.support.files import write_atomically
from edgemp.tables import Pairing, read_table

if TYPE_CHECKING:
    from edgemp.deployment import Deployment


@with_freeze_flags
def deploy(
    model: Annotated[list[str], typer.Argument(help=f"A bundle, or a model. {MODELS} Several make an ensemble.")],
    inputs: Annotated[Path, typer.Option(help="Typical rows, as CSV or .npy: thousands, if you have them.")],
    target: Annotated[str, typer.Option(help="A name from `edgemp targets`, a target's folder, or ssh://USER@HOST.")],
    folder: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write into.")],
    truth: Annotated[Path | None, typer.Option(help="The true outputs for those rows, to calibrate with.")] = None,
    deadline: Annotated[
        str | None, typer.Option(help="For the worst row: 250us, 1.5ms, or a number in the target's unit.")
    ] = None,
    flash: Annotated[int | None, typer.Option(min=1, metavar="BYTES", help="For code and weights.")] = None,
    ram: Annotated[int | None, typer.Option(min=1, metavar="BYTES", help="For the workspace and the stack.")] = None,
    as_json: AsJson = False,
    name: Annotated[
        str | None, typer.Option(help="Names the files and C functions.", show_default="the model's")
    ] = None,
    **flags: Any,
) -> None:
    """Take a model to the most accurate checked build that fits a budget."""
    from edgemp.compiler.c.header import c_name
    from edgemp.deployment import Budget, Search
    from edgemp.harness.timing import Deadline
    from edgemp.report.deployment import deployment_json, deployment_summary
    from edgemp.report.deployment_html import deployment_page
    from edgemp.trust.outputs import Outputs

    budget = Budget(None if deadline is None else Deadline.parse(deadline), flash, ram)
    is_bundle = Path(model[0]).suffix.lower() == ".emp"
    if is_bundle and (model[1:] or any(flags.values())):
        raise EdgempError("A bundle is frozen already. Give it alone, or give freeze's options with its model.")
    flags["allow_deterministic"] = True
    bundle = load(model[0]) if is_bundle else frozen(model, inputs, name, **flags)
    prefix = c_name(name or bundle.name)
    bundle_path, header_path, page_path = (folder / file for file in (f"{prefix}.emp", f"{prefix}.h", "report.html"))
    for path in (bundle_path, header_path, page_path):
        check_not_overwritten(path, *files_named(model, inputs, truth, *flags.values()))
    pairing = Pairing()
    rows = read_table(inputs, bundle.inputs, bundle.input_names, pairing)
    true_values = None if truth is None else read_truth(truth, Outputs.of(bundle), pairing)
    with progress_bar(logged=True) as progress:
        search = Search(bundle, rows, true_values, target, budget, progress)
        folder.mkdir(parents=True, exist_ok=True)  # a folder that cannot be made should not cost minutes
        result = search.run()

    freezing = None if is_bundle else _words(inputs=inputs, name=bundle.name, **flags)
    commands = _commands(result, model, freezing, inputs, truth, target, deadline, bundle_path)
    page = deployment_page(result, [shlex.join(["edgemp", *words]) for words in commands])
    if result.best and result.passed:
        result.best.bundle.save(bundle_path)
        messages.print(f"Wrote {bundle_path} and {write_atomically(header_path, result.header(prefix))}")
    elif header_path.exists():
        messages.print(f"warning: {header_path} is from an earlier run, and was left as it is.", style="yellow")
    messages.print(f"Wrote {write_atomically(page_path, page)}")
    if as_json:
        print_json(deployment_json(result))
    else:
        results.print(deployment_summary(result))
    if not result.passed:
        raise typer.Exit(CHECK_FAILED)


def _commands(
    result: "Deployment",
    model: list[str],
    freezing: list[str] | None,
    inputs: Path,
    truth: Path | None,
    target: str,
    deadline: str | None,
    out: Path,
) -> Iterator[list[str]]:
    """Those that make the same bundle and header, and check them."""
    if (best := result.best) is None:
        return
    final, source, calibration = best.bundle, result.source, best.bundle.calibration
    steps = {"freeze": freezing}
    if final.network.precision != source.network.precision:
        steps["quantize"] = _words(inputs=inputs, to=best.precision)
    if final.refinement and not source.refinement:
        steps["refine"] = _words(inputs=inputs)
    if final.guard and not source.guard:
        steps["guard"] = _words(inputs=inputs)
    if calibration and truth:
        heads = [head for _, head in calibration.variance_heads]
        steps["calibrate"] = _words(inputs=inputs, truth=truth, coverage=calibration.coverage, variance_output=heads)
    for step, words in steps.items():
        if words is not None:
            yield [step, *model, *words, *_words(out=out)]
            model = [str(out)]
    if result.audit[0].passed or result.audit[0].methods:  # otherwise it has no variance to judge
        yield ["audit", *model, *_words(inputs=inputs, truth=truth)]
    yield ["verify", *model, *_words(target=target, method=best.method)]
    yield ["bench", *model, *_words(target=target, method=best.method, deadline=deadline)]
    if not target.startswith("ssh://"):  # emit cannot ask a board for its instruction set
        yield ["emit", *model, *_words(target=target, method=best.method, name=out.stem, out=out.parent)]


def _words(**flags: object) -> list[str]:
    """The flags as they would be typed."""
    words = []
    for name, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
