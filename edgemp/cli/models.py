"""The commands `freeze` and `inspect`."""

from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from edgemp.bundle import Bundle, load
from edgemp.cli.console import progress_bar, results
from edgemp.cli.flags import (
    InputColumns,
    LogFlags,
    OptionalInputs,
    RunColumn,
    check_not_overwritten,
    table_from,
    variance_from,
)
from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32

MODELS = "An ONNX, .pt2, TorchScript, Keras or pickled model, or a factory: module:callable or file.py:callable."
_SCALER = "Means and scales, typed as M1,M2:S1,S2 or in a table of two rows."

Weights = Annotated[
    list[Path] | None,
    typer.Option(help="A state_dict, safetensors file or checkpoint for the factory. Repeat it for an ensemble."),
]
IsEnsemble = Annotated[bool, typer.Option("--ensemble", help="The model's outputs have a leading axis of members.")]
Outputs = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="An output to keep, or layer:NAME. Repeat for several.")
]
Sites = Annotated[
    list[str] | None,
    typer.Option(metavar="SITE=P", help="Change a site's rate, or declare before:LAYER or after:LAYER. Repeatable."),
]
States = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT=OUTPUT", help="An input whose next value is this output. Repeat for several."),
]
TrustPickle = Annotated[
    bool, typer.Option("--trust-pickle", help="Read a checkpoint that holds more than layers. This runs its code.")
]


def frozen(
    model: str | list[str],
    logs: LogFlags,
    name: str | None,
    *,
    weights: Weights = None,
    dropout: Sites = None,
    output: Outputs = None,
    allow_deterministic: Annotated[
        bool, typer.Option("--allow-deterministic", help="Accept a model without dropout.")
    ] = False,
    input_variance: Annotated[
        str | None, typer.Option(help="Fixed sensor noise: one variance, one for each input, or a table.")
    ] = None,
    input_scaler: Annotated[str | None, typer.Option(help=_SCALER)] = None,
    output_scaler: Annotated[str | None, typer.Option(help=_SCALER)] = None,
    input_names: Annotated[str | None, typer.Option(metavar="A,B", help="A name for each input value.")] = None,
    output_names: Annotated[str | None, typer.Option(metavar="A,B", help="A name for each output value.")] = None,
    trust_pickle: TrustPickle = False,
    ensemble: IsEnsemble = False,
    state: States = None,
) -> Bundle:
    """Freeze a model. The keywords of this function become the flags of every command that does so."""
    from edgemp import importers

    columns_in, columns_out = _names(input_names), _names(output_names)
    return importers.freeze(
        model,
        logs.unread_inputs if logs.inputs else None,
        name=name,
        output=output,
        dropout=_rates(dropout),
        allow_deterministic=allow_deterministic,
        input_variance=variance_from(input_variance, columns_in),
        input_scaler=_scaler(input_scaler, "--input-scaler", columns_in),
        output_scaler=_scaler(output_scaler, "--output-scaler", columns_out),
        input_names=columns_in,
        output_names=columns_out,
        weights=weights or None,
        trust_pickle=trust_pickle,
        ensemble=ensemble,
        state=_pairs(state),
    )


def with_freeze_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads the signature, so this gives the command the keywords of `frozen` as its `**flags`."""
    own = [each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    shared = [each for each in signature(frozen).parameters.values() if each.kind == each.KEYWORD_ONLY]
    command.__signature__ = Signature(own + shared)  # type: ignore[attr-defined]
    return command


def files_named(*arguments: object) -> list[Path]:
    """List every file that these arguments may name, so that a command can avoid writing over one."""
    from edgemp.importers.paths import split_part

    values: list[object] = []
    for argument in arguments:
        values += argument if isinstance(argument, list) else [argument]
    return [split_part(value)[0] for value in values if isinstance(value, str | Path)]


@with_freeze_flags
def freeze(
    model: Annotated[list[str], typer.Argument(help=f"{MODELS} Several make an ensemble.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The bundle to write.")],
    inputs: OptionalInputs = None,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    name: Annotated[str | None, typer.Option(help="Names the C functions. The default is -o's stem.")] = None,
    **flags: Any,
) -> None:
    """Capture a trained model and its dropout in a bundle."""
    from edgemp.cli.audit import print_short_audit
    from edgemp.report.network import bundle_summary

    check_not_overwritten(out, *files_named(model, inputs, *flags.values()))
    logs = LogFlags(inputs or [], columns, run_column)
    bundle = frozen(model, logs, out.stem if name is None else name, **flags)
    bundle.save(out)
    results.print(bundle_summary(bundle))
    results.print(f"Wrote {out}")
    if inputs and (bundle.network.is_random or bundle.input_variance is not None):
        print_short_audit(bundle, logs.read_inputs(bundle))


def inspect(
    model: Annotated[str, typer.Argument(help=f"A log, a bundle, or a model. {MODELS}")],
    inputs: OptionalInputs = None,
    columns: InputColumns = None,
    run_column: RunColumn = None,
    weights: Weights = None,
    dropout: Sites = None,
    output: Outputs = None,
    trust_pickle: TrustPickle = False,
    ensemble: IsEnsemble = False,
    state: States = None,
) -> None:
    """Show the layers, shapes, dropout sites and cost of a model or a bundle, or a log's columns, rows and rates."""
    from edgemp.logs.describing import described, is_log

    if is_log(Path(model)):
        from edgemp.report.logs import log_contents

        if inputs or columns or run_column or weights or dropout or output or ensemble or state:
            raise EdgempError(f"{model} is a log, and `inspect` lists all that it holds. These options are for models.")
        with progress_bar() as progress:
            groups = described(Path(model), progress)
        results.print(log_contents(groups))
        return

    from edgemp.importers.freezing import inner_layers, inspected
    from edgemp.report.network import bundle_details, layer_choices

    is_bundle = Path(model).suffix.lower() == ".emp"
    if is_bundle and (inputs or weights or dropout or output or ensemble or state):
        raise EdgempError("A bundle cannot be changed. Give these options with the model that it was made from.")
    if is_bundle:
        bundle = load(model)
    else:
        typical = LogFlags(inputs, columns, run_column).unread_inputs if inputs else None
        # The layers are listed first, because choosing one is the way round an output that is refused.
        layers = inner_layers(model, typical, weights or None, trust_pickle=trust_pickle, state=_pairs(state))
        results.print(layer_choices(layers), soft_wrap=True)
        bundle = inspected(
            model,
            typical,
            weights,
            output=output,
            dropout=_rates(dropout),
            trust_pickle=trust_pickle,
            ensemble=ensemble,
            state=_pairs(state),
        )
    results.print(bundle_details(bundle, is_saved=is_bundle))


def _rates(flags: list[str] | None) -> dict[str, float]:
    rates: dict[str, float] = {}
    for flag in flags or []:
        try:
            site, rate = flag.rsplit("=", 1)
            if site in rates:
                raise EdgempError(f"--dropout names {site!r} twice. Give each site once.")
            rates[site] = float(rate)
        except ValueError:
            raise EdgempError(f"--dropout takes SITE=P, as in before:fc2=0.2, not {flag!r}.") from None
    return rates


def _pairs(flags: list[str] | None) -> dict[str, str]:
    pairs = dict(flag.split("=") for flag in flags or [] if flag.count("=") == 1)
    if len(pairs) < len(flags or []):
        raise EdgempError(f"--state takes INPUT=OUTPUT, as in h_in=h_out, once for each input, not {flags}.")
    return pairs


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _scaler(text: str | None, flag: str, names: list[str] | None) -> Float32 | SimpleNamespace | None:
    """Read a row of means and a row of scales. With a header, they are passed on as a scikit-learn scaler has them."""
    if text is None:
        return None
    if text.endswith((".pkl", ".pickle", ".joblib")):
        raise EdgempError(f"{flag} reads no pickles. Give a fitted scaler to edgemp.freeze in Python. {_SCALER}")
    table = table_from(text, flag, names)
    if len(table.rows) != 2:
        raise EdgempError(f"{flag} needs two rows, not {len(table.rows)}. {_SCALER}")
    if names or not table.names:
        return table.rows
    return SimpleNamespace(mean_=table.rows[0], scale_=table.rows[1], feature_names_in_=table.names)
