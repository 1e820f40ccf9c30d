"""`freeze`, step by step."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.graph.fold import fold_into_convolutions
from edgemp.graph.network import Network
from edgemp.importers.building import sites
from edgemp.importers.building.outputs import LAYER, UnknownLayer
from edgemp.importers.capture import AS_BUILT, Examples
from edgemp.importers.finishing import checks, ensembles
from edgemp.importers.finishing.scalers import Scaler, check_given, in_physical_units, names_with
from edgemp.importers.finishing.variances import check_variances
from edgemp.importers.finishing.weak_cases import VarianceTooRough
from edgemp.importers.sources import default_name, open_model
from edgemp.importers.typical import examples_for
from edgemp.support.arrays import Float64, as_float32, as_variances
from edgemp.support.files import PathLike


def freeze(
    model: Any,
    inputs: Any = None,
    *,
    name: str | None = None,
    output: str | Sequence[str] | None = None,
    dropout: Mapping[str, float] | None = None,
    allow_deterministic: bool = False,
    input_variance: Any = None,
    input_scaler: Any = None,
    output_scaler: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    weights: PathLike | Sequence[PathLike] | None = None,
    trust_pickle: bool = False,
    ensemble: bool = False,
    state: Mapping[str, str] | None = None,
) -> Bundle:
    """Capture a trained model with its dropout, and check the result against it. The model is left as it was.

    Args:
        model: An `nn.Module`, or one of its methods; a Keras model; a stable-baselines3 algorithm; the path of an
            ONNX, `.pt2`, TorchScript, Keras or pickled model; or a factory, as in `module:callable` or
            `file.py:callable`. A factory, TorchScript and `.pt2` are run.
            A list of any of these is an ensemble, and the other arguments then apply to each member.
        inputs: Typical rows or windows, a tuple or dict of them for several inputs, a `Log`, or a log's path.
            Where the model gives the width they may be left out, and the test inputs are then normal draws.
        name: Names the bundle and its C functions. The default is the file's name, or "model".
        output: The outputs to keep, by name, key or position, concatenated in order. The default is all.
            `layer:NAME` takes an inner layer or ONNX tensor.
        dropout: Site to rate. Changes a site, switches it off with 0, or declares `before:LAYER` or `after:LAYER`.
        allow_deterministic: Accept a model without dropout, for use with sensor noise.
        input_variance: Sensor noise (d,), for every call that gives none.
        input_scaler: `(mean, scale)`, a fitted scikit-learn scaler or a `VecNormalize`. `inputs` are then physical.
        output_scaler: The same for the outputs.
        input_names: One for each input value. Columns are matched against them. The default is those of
            the scaler or of `inputs`.
        output_names: One for each output value.
        weights: A state_dict, a safetensors file or a training checkpoint, to load into a copy of the model.
            `FILE:PREFIX` chooses among several networks in it. A list has one for each member of an ensemble.
        trust_pickle: Read a checkpoint that holds more than tensors and standard layers. This runs code from it.
        ensemble: The model's outputs have a leading axis of members.
        state: Input to output, for a state that is passed in and returned but is not that of a recurrent layer.
    """
    input_names, output_names = _as_names(input_names, "input_names"), _as_names(output_names, "output_names")
    input_names = names_with(input_scaler, input_names, "input_scaler")
    output_names = names_with(output_scaler, output_names, "output_scaler")
    pairs = _as_pairs(state)
    examples = None
    models = ensembles.listed(model, weights)
    members: list[Network] = []
    results: list[Float64] = []
    for each, its_weights in models:
        opened = open_model(each, output, pairs, its_weights, trust_pickle)
        with ensembles.naming(len(members), len(models)), opened as source:
            if inputs is not None and examples is None:
                examples = examples_for(source, inputs, input_names)
                input_names = input_names or examples.names
            capture = source.capture(examples and _normalised(examples, input_scaler))
            check_given(capture.missing_scalers, input_scaler=input_scaler, output_scaler=output_scaler)
            whole = sites.with_dropout(capture.network, dropout, capture.aliases)
            width, has_state = whole.input.width, whole.has_state
            if has_state and (ensemble or len(models) > 1):
                raise EdgempError("An ensemble's members cannot have a state. Freeze one member, with its dropout.")
            parts = ensembles.taken_apart(whole, capture.shapes if ensemble and len(models) == 1 else None)
            if members:
                ensembles.check_alike(members[0], whole)
            into = Scaler.of(input_scaler, width, "input_scaler")
            out_of = Scaler.of(output_scaler, parts[0][0].output.width, "output_scaler")
            if examples:
                into.check_near(examples.rows)

            draws = np.random.default_rng(0).normal(size=(checks.TEST_ROWS, width))
            typical = examples or Examples(into.physical(draws))
            rows, count = checks.rows_to_check(as_float32(typical.rows, "inputs"), typical.run if has_state else None)
            outputs = capture.run(into.normalised(rows))
        members += [in_physical_units(fold_into_convolutions(network), into, out_of) for network, _ in parts]
        results += [out_of.physical(outputs[:, positions]) for _, positions in parts]

    rows, expected = checks.finite_part(rows, np.hstack(results), count if examples else 1, has_state)
    kept = checks.TEST_STEPS if has_state else checks.TEST_ROWS
    results = np.hsplit(expected, len(members))
    for member, own in zip(members, results, strict=True):
        checks.check_agreement(member, rows, own)
    ensembles.check_distinct(members, results)
    bundle = Bundle(
        name=default_name(models[0][0]) if name is None else name,
        network=ensembles.joined(members),
        test_inputs=rows[:kept],
        test_outputs=np.mean(results, axis=0)[:kept].astype(np.float32),
        input_names=input_names,
        output_names=output_names,
        made_up_rows=examples is None,
        input_variance=None if input_variance is None else as_variances(input_variance, "input_variance", (width,)),
    )
    check_variances(bundle, allow_deterministic)
    return bundle


def inspected(model: Any, inputs: Any, weights: Any, **options: Any) -> Bundle:
    """Freeze a model only to show its layers. It may then be untrained, or lack its dropout or its scalers."""
    as_is: dict[str, Any] = {"input_scaler": (0, 1), "output_scaler": (0, 1), "weights": weights or AS_BUILT}
    try:
        return freeze(model, inputs, allow_deterministic=True, **as_is, **options)
    except VarianceTooRough as refusal:
        return refusal.bundle


def inner_layers(model: Any, inputs: Any, weights: Any, **options: Any) -> list[str]:
    """List the names that `layer:NAME` takes. Asking for none of them ends the import as soon as they are known."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            inspected(model, inputs, weights, output=LAYER, **options)
    except UnknownLayer as refusal:
        return refusal.layers
    return []


def _as_names(names: Any, what: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, str) and np.iterable(names) and all(isinstance(name, str) for name in names):
        return tuple(names)
    if isinstance(names, str):
        return (names,)
    raise EdgempError(f"{what} must be a list of names, not {names!r}.")


def _as_pairs(state: Any) -> dict[str, str]:
    if not isinstance(state, Mapping | None):
        raise EdgempError(f"state must map inputs to outputs, as in {{'h_in': 'h_out'}}, not be {state!r}.")
    return {str(given): str(returned) for given, returned in (state or {}).items()}


def _normalised(examples: Examples, input_scaler: Any) -> Examples:
    scaler = Scaler.of(input_scaler, examples.rows.shape[1], "input_scaler")
    return replace(examples, rows=scaler.normalised(examples.rows))
