"""The ONNX front end. It needs no PyTorch."""

import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from edgemp.errors import EdgempError
from edgemp.importers import checks, refusals
from edgemp.importers.builder import NetworkBuilder
from edgemp.importers.capture import Capture, Examples, Feed, Shape
from edgemp.importers.functions import formula
from edgemp.importers.onnx import files
from edgemp.importers.onnx.evaluation import Array, Runner
from edgemp.importers.onnx.operations import CONVERTERS, DRAWS, FLOAT_TYPES, MOVES, SHAPE_ONLY
from edgemp.importers.onnx.original import Original
from edgemp.importers.outputs import LAYER, chosen_outputs, network_of, shapes_of
from edgemp.importers.refusals import Unsupported, refusal
from edgemp.importers.wiring import CONSTANT, Units, Value
from edgemp.support.arrays import Float64

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_NEVER_CONSTANT = re.compile("Dropout|Random|Bernoulli|Multinomial|If|Loop|Scan")
_OPEN = 0  # the size of an axis that the file leaves open


class OnnxSource:
    """The part of a model that the chosen outputs need. Inputs that they do not need are left out."""

    def __init__(self, given: Path | ModelProto, output: str | Sequence[str] | None) -> None:
        with files.reading(given):
            self._as_written = files.load_model(given)
            model = files.inlined(self._as_written)
        graph = model.graph
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._weight_names = _weight_names(model)
        stated, layers = [value.name for value in graph.output], self._inner_tensors()
        chosen = chosen_outputs(stated, output, layers)
        self._outputs = [name if name in stated else layers[name.removeprefix(LAYER)] for name in chosen]
        if output is None:
            self._outputs = _without_pass_throughs(model, self._outputs)
        self._runners = [Runner(node, files.opsets_of(model)) for node in files.nodes_behind(graph.node, self._outputs)]
        needed = {*self._outputs, *(name for runner in self._runners for name in runner.node.input)}
        self._inputs = [value for value in graph.input if value.name in needed and value.name not in self._weights]
        if not self._inputs:
            raise EdgempError(f"The outputs {self._outputs} do not depend on any input. Choose others with --output.")
        for value in self._inputs:
            if value.type.tensor_type.elem_type not in FLOAT_TYPES:
                raise refusal(f"the input {value.name!r}", "it is not a floating-point tensor. Export it as float32.")
        shapes = [_stated_shape(value, model) for value in self._inputs]
        self._scalars = {value.name for value, shape in zip(self._inputs, shapes, strict=True) if not shape}
        is_batched = any(len(shape) > 1 or shape == (_OPEN,) for shape in shapes)
        self._shapes = tuple(shape[is_batched:] for shape in shapes)
        self._batch = (next(filter(None, shapes))[0] or 1) if is_batched else None

    @property
    def width(self) -> int | None:
        sizes = [math.prod(shape) for shape in self._shapes]
        return None if _OPEN in sizes else sum(sizes)

    def capture(self, examples: Examples | None) -> Capture:
        feed = self._feed(examples)
        builder = NetworkBuilder(feed.width)
        arrays = self._evaluated(feed, examples.rows[0] if examples else np.zeros(feed.width))
        shadows = self._by_name(feed.units(builder.wiring.input_units))

        def value_of(name: str) -> Value:
            numbers = np.asarray(arrays[name], np.float64)
            return Value(numbers, shadows[name]) if name in shadows else Value.of(numbers)

        for runner in self._runners:
            node = runner.node
            is_traced = node.op_type not in SHAPE_ONLY and any(name in shadows for name in node.input)
            if not is_traced and not _NEVER_CONSTANT.match(node.op_type):
                continue
            if node.op_type in ("IsNaN", "IsInf"):  # where these would tell, the bundle's status does
                arrays[node.output[0]] = np.zeros_like(arrays[node.output[0]])
                continue
            if refusals.known_reason(node.op_type) == refusals.VARYING_SIZE:  # its Shape would pass for a constant
                raise refusal(_place(node), refusals.VARYING_SIZE)
            builder.name, builder.place = self._layer_name(node), _place(node)
            try:
                results = _units(builder, runner, [value_of(name) if name else None for name in node.input], arrays)
                unusable = builder.refused(Unsupported(refusals.UNSUPPORTED))  # for by-products, such as a mask
            except Exception as problem:  # odd shapes and attributes surface as NumPy's errors
                results, unusable = [], builder.refused(problem)
            shadows |= {name: np.full(np.shape(arrays[name]), unusable) for name in node.output if name in arrays}
            shadows |= zip(node.output, results, strict=False)

        outputs = {name: value_of(name) for name in self._outputs}
        network, shapes = network_of(builder.wiring, outputs, feed), shapes_of(outputs, feed)
        return Capture(network, lambda rows: checks.with_dropout_off(network, rows, self._run(feed, rows)), shapes)

    def _inner_tensors(self) -> dict[str, str]:
        """Those that depend on an input, by name. A dense layer's result also goes by the layer's name."""
        graph = self._as_written.graph
        reached = {value.name for value in graph.input} - set(self._weights)
        tensors: dict[str, str] = {}
        for node in graph.node:
            if node.op_type not in SHAPE_ONLY and reached.intersection(node.input):
                reached.update(filter(None, node.output))
                if node.op_type in ("Gemm", "Conv") and self._weight_names.keys() & set(node.input):
                    tensors.setdefault(self._layer_name(node), node.output[0])
                tensors |= {name: name for name in node.output if name}
        return tensors

    def _feed(self, examples: Examples | None) -> Feed:
        if examples:
            examples.check_keys([value.name for value in self._inputs])
        if self.width is not None:
            stated = Feed(self._shapes, self._batch)
            if examples:
                examples.check_fit(stated)
            return stated
        shapes = examples and (examples.shapes or (examples.rows.shape[1:],))
        if not shapes or len(shapes) != len(self._inputs):
            raise EdgempError("The model leaves its inputs' widths open. Give typical rows for each input: --inputs.")
        return Feed(shapes, self._batch)

    def _by_name(self, arguments: list[Array]) -> dict[str, Array]:
        """A scalar input has no batch axis, even beside others that do."""
        named = zip((value.name for value in self._inputs), arguments, strict=True)
        return {name: np.asarray(array.flat[0]) if name in self._scalars else array for name, array in named}

    def _arguments(self, feed: Feed, row: Float64) -> dict[str, Array]:
        types = [helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in self._inputs]
        return self._by_name([array.astype(kind) for array, kind in zip(feed.arguments(row), types, strict=True)])

    def _run(self, feed: Feed, rows: Float64) -> Float64:
        try:
            original = Original(self._as_written, self._inputs, self._outputs)
            results = [original(self._arguments(feed, row)) for row in rows]
        except Exception as error:  # the evaluator lets NumPy's errors through
            failure = f"it cannot be evaluated as written ({refusals.summary(error)}), so its import cannot be checked."
            raise refusal("the model", f"{failure} Export it again.") from error
        return np.array([np.concatenate([feed.first_row(out) for out in outputs]) for outputs in results], np.float64)

    def _evaluated(self, feed: Feed, row: Float64) -> dict[str, Array]:
        arrays = self._weights | self._arguments(feed, row)
        for runner in self._runners:
            node = runner.node
            try:
                results = runner([arrays[name] if name else None for name in node.input])
            except Exception as error:  # the evaluator lets NumPy's errors through
                is_known = node.domain in _DOMAINS and node.op_type in {*CONVERTERS, *MOVES}
                failure = f"it cannot be evaluated ({refusals.summary(error)}). Check the inputs, or export again."
                raise refusal(_place(node), failure if is_known else _reason_against(node)) from error
            arrays.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
        if missing := [name for name in self._outputs if name not in arrays]:
            raise EdgempError(f"No node of the model computes its output {missing[0]!r}. Export it again.")
        return arrays

    def _layer_name(self, node: NodeProto) -> str:
        """PyTorch's name for the layer where its weight still carries it, as `fc2.weight` does."""
        names = (self._weight_names[name] for name in node.input if name in self._weight_names)
        return next(names, node.name or node.output[0])


def _units(
    builder: NetworkBuilder, runner: Runner, values: list[Value | None], arrays: dict[str, Array]
) -> list[Units]:
    node = runner.node
    given = {position: value for position, value in enumerate(values) if value is not None}
    attributes = runner.attributes
    if node.op_type in MOVES:
        data = MOVES[node.op_type] or given
        accumulates = attributes.get("reduction", b"none") != b"none" or attributes.get("value")
        if accumulates or not all(value.is_constant for position, value in given.items() if position not in data):
            raise Unsupported(refusals.NOT_A_MOVE)
        # Shifted, so that the zeros which an operation pads with mark constants.
        shifted = {at: given[at].units - CONSTANT for at in given if at in data}
        return [each + CONSTANT for each in runner([shifted.get(at, arrays.get(n)) for at, n in enumerate(node.input)])]
    if node.op_type in DRAWS:
        draws = builder.uniform(np.shape(arrays[node.output[0]]))
        return [formula(DRAWS[node.op_type])(builder, draws, attributes, *values).units]
    for value in given.values():
        builder.wiring.check_usable(value.units, noise_too=node.op_type in CONVERTERS)
    if node.op_type not in CONVERTERS or node.domain not in _DOMAINS:
        raise Unsupported(_reason_against(node))
    shapes = runner.operand_shapes([value.shape for value in given.values()])
    operands = {at: value.reshaped(*shape) for (at, value), shape in zip(given.items(), shapes, strict=True)}
    result = CONVERTERS[node.op_type](builder, attributes, *map(operands.get, range(len(values))))
    return [result.units.reshape(np.shape(arrays[node.output[0]]))]


def _reason_against(node: NodeProto) -> str:
    reason = refusals.known_reason(node.op_type)
    if node.domain not in _DOMAINS and reason != refusals.QUANTISED:
        return f"it is an extension from {node.domain!r}. Give the model as exported, before any runtime optimised it."
    return reason or refusals.UNSUPPORTED


def _place(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or node.output[0]!r}"


def _stated_shape(value: ValueInfoProto, model: ModelProto) -> Shape:
    """Old exporters state no shape, or a scalar's that the nodes cannot take, and then a batch of rows is meant."""
    tensor = value.type.tensor_type
    is_stated = tensor.shape.dim or (tensor.HasField("shape") and files.is_consistent(model))
    return tuple(max(axis.dim_value, _OPEN) for axis in tensor.shape.dim) if is_stated else (_OPEN, _OPEN)


def _weight_names(model: ModelProto) -> dict[str, str]:
    names = [tensor.name for tensor in model.graph.initializer]
    return {name: name.removesuffix(".weight") for name in names if name.endswith(".weight")}


def _without_pass_throughs(model: ModelProto, outputs: list[str]) -> list[str]:
    """Some exporters add a state that goes from an input straight to an output, and predicts nothing."""
    nodes = model.graph.node
    computed = [
        name for name in outputs if any(node.op_type != "Identity" for node in files.nodes_behind(nodes, [name]))
    ]
    if computed and computed != outputs:
        passed = [name for name in outputs if name not in computed]
        warnings.warn(f"The outputs {passed} compute nothing, and are left out.", stacklevel=2)
    return computed or outputs
