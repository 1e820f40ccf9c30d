"""The commands `freeze` and `inspect`."""

from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from edgemp.bundle import Bundle, load
from edgemp.cli.console import messages, results
from edgemp.cli.flags import check_not_overwritten, rows_from, variance_from
from edgemp.errors import EdgempError
from edgemp.support.arrays import Float32
from edgemp.tables import read_table

MODELS = "An ONNX, .pt2, TorchScript or pickled model, or a factory: module:callable or file.py:callable."
_SCALER = "Means and scales, typed as M1,M2:S1,S2 or in a table of two rows."

Inputs = Annotated[Path | None, typer.Option(help="Typical rows, as CSV or .npy.")]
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
TrustPickle = Annotated[
    bool, typer.Option("--trust-pickle", help="Read a checkpoint that holds more than layers. This runs its code.")
]


def frozen(
    model: str | list[str],
    inputs: Path | None,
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
) -> Bundle:
    """Its keywords are the flags of every command that freezes a model."""
    from edgemp import importers
    from edgemp.importers.paths import is_factory

    columns_in, columns_out = _names(input_names), _names(output_names)
    bundle = importers.freeze(
        model,
        inputs,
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
    )
    if not weights and any(map(is_factory, [model] if isinstance(model, str) else model)):
        messages.print("No --weights were given, so the bundle holds those that the factory set.")
    if inputs is not None and inputs.suffix.lower() != ".npy" and input_names is None:
        messages.print(
            "No --input-names were given, so tables' columns are taken in order, whatever their headers say."
        )
    return bundle


def with_freeze_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads the signature, so this gives the command the keywords of `frozen` as its `**flags`."""
    own = [each for each in signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    shared = [each for each in signature(frozen).parameters.values() if each.kind == each.KEYWORD_ONLY]
    command.__signature__ = Signature(own + shared)  # type: ignore[attr-defined]
    return command


def files_named(*arguments: object) -> list[Path]:
    from edgemp.importers.paths import split_part

    named = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
    return [split_part(each)[0] for each in named if isinstance(each, str | Path)]


@with_freeze_flags
def freeze(
    model: Annotated[list[str], typer.Argument(help=f"{MODELS} Several make an ensemble.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The bundle to write.")],
    inputs: Inputs = None,
    name: Annotated[str | None, typer.Option(help="Names the C functions. The default is -o's stem.")] = None,
    **flags: Any,
) -> None:
    """Capture a trained model and its dropout in a bundle."""
    from edgemp.cli.audit import print_short_audit
    from edgemp.report.network import bundle_summary

    check_not_overwritten(out, *files_named(model, inputs, *flags.values()))
    bundle = frozen(model, inputs, out.stem if name is None else name, **flags)
    bundle.save(out)
    results.print(bundle_summary(bundle))
    results.print(f"Wrote {out}")
    if inputs is not None and (bundle.network.is_random or bundle.input_variance is not None):
        print_short_audit(bundle, read_table(inputs, bundle.inputs, bundle.input_names))


def inspect(
    model: Annotated[str, typer.Argument(help=f"A bundle, or a model. {MODELS}")],
    inputs: Inputs = None,
    weights: Weights = None,
    dropout: Sites = None,
    output: Outputs = None,
    trust_pickle: TrustPickle = False,
    ensemble: IsEnsemble = False,
) -> None:
    """Show the layers, shapes, dropout sites and cost of a model or a bundle."""
    from edgemp import importers
    from edgemp.importers.freezing import inner_layers
    from edgemp.report.network import bundle_details, layer_choices

    is_bundle = Path(model).suffix.lower() == ".emp"
    if is_bundle and (inputs or weights or dropout or output or ensemble):
        raise EdgempError("A bundle cannot be changed. Give these options with the model that it was made from.")
    if is_bundle:
        bundle = load(model)
    else:
        # First, since they are the way round an output that is refused.
        results.print(layer_choices(inner_layers(model, inputs, weights or None, trust_pickle)), soft_wrap=True)
        bundle = importers.freeze(
            model,
            inputs,
            output=output,
            dropout=_rates(dropout),
            allow_deterministic=True,
            weights=weights or None,
            trust_pickle=trust_pickle,
            ensemble=ensemble,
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


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _scaler(text: str | None, flag: str, names: list[str] | None) -> Float32 | None:
    if text is None:
        return None
    if text.endswith((".pkl", ".pickle", ".joblib")):
        raise EdgempError(f"{flag} reads no pickles. Give a fitted scaler to edgemp.freeze in Python. {_SCALER}")
    rows = rows_from(text, flag, names)
    if len(rows) != 2:
        raise EdgempError(f"{flag} needs two rows, not {len(rows)}. {_SCALER}")
    return rows
