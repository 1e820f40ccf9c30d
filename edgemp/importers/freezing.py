"""`freeze`, step by step."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgemp.bundle import Bundle
from edgemp.errors import EdgempError
from edgemp.graph.network import Network
from edgemp.importers import checks, ensembles, sites
from edgemp.importers.capture import Examples, Source
from edgemp.importers.outputs import LAYER, UnknownLayer
from edgemp.importers.scalers import Scaler, in_physical_units, warn_of_unused_normaliser
from edgemp.importers.sources import default_name, open_model
from edgemp.importers.variances import check_variances
from edgemp.support.arrays import Float64, as_float32, as_rows, as_variances
from edgemp.support.files import PathLike
from edgemp.tables import read_table, row_shape
from edgemp.tables.columns import by_name, labels_of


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
) -> Bundle:
    """Capture a trained model with its dropout, and check the result against it. The model is left as it was.

    Args:
        model: An `nn.Module`, or one of its methods; a stable-baselines3 algorithm; the path of an ONNX, `.pt2`,
            TorchScript or pickled model; or a factory, written `module:callable` or `file.py:callable`.
            A factory, TorchScript and `.pt2` are run.
            A list of any of these is an ensemble, and the other arguments then apply to each member.
        inputs: Typical rows (n, d), a tuple or dict of them for a model with several inputs, or a table's path.
            Where the model gives the width they may be left out, and the test inputs are then normal draws.
        name: Names the bundle and its C functions. The default is the file's name, or "model".
        output: The outputs to keep, by name, key or position, concatenated in order. The default is all.
            `layer:NAME` takes an inner layer or ONNX tensor.
        dropout: Site to rate. Changes a site, switches it off with 0, or declares `before:LAYER` or `after:LAYER`.
        allow_deterministic: Accept a model without dropout, for use with sensor noise.
        input_variance: Sensor noise (d,), for every call that gives none.
        input_scaler: `(mean, scale)`, a fitted scikit-learn scaler or a `VecNormalize`. `inputs` are then physical.
        output_scaler: The same for the outputs.
        input_names: One for each input value. Columns are matched against them. The default is a data frame's own.
        output_names: One for each output value.
        weights: A state_dict, a safetensors file or a training checkpoint, to load into a copy of the model.
            `FILE:PREFIX` chooses among several networks in it. A list has one for each member of an ensemble.
        trust_pickle: Read a checkpoint that holds more than tensors and standard layers. This runs code from it.
        ensemble: The model's outputs have a leading axis of members.
    """
    input_names, output_names = _as_names(input_names, "input_names"), _as_names(output_names, "output_names")
    inputs = by_name(inputs, input_names, "inputs")
    input_names = input_names or _column_names(inputs)
    models = ensembles.listed(model, weights)
    members: list[Network] = []
    results: list[Float64] = []
    for each, its_weights in models:
        warn_of_unused_normaliser(each, input_scaler)
        with ensembles.naming(len(members), len(models)), open_model(each, output, its_weights, trust_pickle) as source:
            if isinstance(inputs, str | os.PathLike):
                rows = read_table(inputs, len(input_names) if input_names else source.width, input_names)
                inputs = rows.reshape(len(rows), *row_shape(inputs))
            examples = None if inputs is None else _examples(inputs, source)
            capture = source.capture(examples and _normalised(examples, input_scaler))
            whole, width = sites.with_dropout(capture.network, dropout), capture.network.input.width
            parts = ensembles.taken_apart(whole, capture.shapes if ensemble and len(models) == 1 else None)
            if members:
                ensembles.check_alike(members[0], whole)
            into = Scaler.of(input_scaler, width, "input_scaler")
            out_of = Scaler.of(output_scaler, parts[0][0].output.width, "output_scaler")
            if examples:
                into.warn_if_far(examples.rows)

            draws = np.random.default_rng(0).normal(size=(checks.TEST_ROWS, width))
            rows = checks.rows_to_check(as_float32(examples.rows if examples else into.physical(draws), "inputs"))
            outputs = capture.run(into.normalised(rows))
        members += [in_physical_units(network, into, out_of) for network, _ in parts]
        results += [out_of.physical(outputs[:, positions]) for _, positions in parts]

    rows, expected = checks.finite_part(rows, np.hstack(results), len(examples.rows) if examples else 1)
    results = np.hsplit(expected, len(members))
    for member, own in zip(members, results, strict=True):
        checks.check_agreement(member, rows, own)
    bundle = Bundle(
        name=default_name(models[0][0]) if name is None else name,
        network=ensembles.joined(members),
        test_inputs=rows[: checks.TEST_ROWS],
        test_outputs=np.mean(results, axis=0)[: checks.TEST_ROWS].astype(np.float32),
        input_names=input_names,
        output_names=output_names,
        input_variance=None if input_variance is None else as_variances(input_variance, "input_variance", (width,)),
    )
    check_variances(bundle, allow_deterministic)
    return bundle


def inner_layers(model: Any, inputs: Any, weights: Any, trust_pickle: bool) -> list[str]:
    """The names that `layer:NAME` takes. Asking for none of them ends the import as soon as they are known."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            freeze(model, inputs, output=LAYER, weights=weights, trust_pickle=trust_pickle)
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


def _column_names(inputs: Any) -> tuple[str, ...] | None:
    labels = tuple(labels_of(inputs)) if hasattr(inputs, "columns") else ()
    are_names = all(isinstance(label, str) and label for label in labels) and len(set(labels)) == len(labels)
    return labels if labels and are_names else None


def _examples(inputs: Any, source: Source) -> Examples:
    if in_tensordict := hasattr(inputs, "flatten_keys"):
        inputs = dict(inputs.items(include_nested=True, leaves_only=True))
    keys = tuple(inputs) if isinstance(inputs, Mapping) else None
    parts = list(inputs.values()) if keys else inputs
    is_several = bool(keys) or (isinstance(parts, tuple | list) and any(getattr(p, "ndim", 0) > 1 for p in parts))
    arrays = [as_float32(part, "inputs") for part in (parts if is_several else [inputs])]
    if not is_several and arrays[0].ndim == 1:
        arrays = [arrays[0][:, None] if source.width == 1 else arrays[0][None]]
    if any(not array.ndim or not array.size or len(array) != len(arrays[0]) for array in arrays):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise EdgempError(f"inputs has shape {shapes}. Give one or more rows, and equally many for each input.")
    rows = np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
    is_divided = is_several or arrays[0].ndim > 2
    return Examples(
        as_rows(rows, rows.shape[1], "inputs").astype(np.float64),
        tuple(array.shape[1:] for array in arrays) if is_divided else None,
        keys,
        in_tensordict,
    )


def _normalised(examples: Examples, input_scaler: Any) -> Examples:
    scaler = Scaler.of(input_scaler, examples.rows.shape[1], "input_scaler")
    return replace(examples, rows=scaler.normalised(examples.rows))
