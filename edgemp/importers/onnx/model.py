"""The ONNX front end. It needs no PyTorch."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from edgemp.errors import EdgempError
from edgemp.importers import refusals
from edgemp.importers.building.builder import NetworkBuilder
from edgemp.importers.building.functions import formula
from edgemp.importers.building.outputs import LAYER, chosen_outputs, network_of, shapes_of
from edgemp.importers.building.wiring import CONSTANT, Units, Value
from edgemp.importers.capture import Capture, Examples, Feed, Shape
from edgemp.importers.finishing import checks
from edgemp.importers.onnx import files
from edgemp.importers.onnx.evaluation import Array, Runner
from edgemp.importers.onnx.operations import CONVERTERS, DRAWS, FLOAT_TYPES, MOVES, SHAPE_ONLY
from edgemp.importers.onnx.original import Original
from edgemp.importers.refusals import Unsupported, refusal
from edgemp.support.arrays import Float64

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_NEVER_CONSTANT = re.compile("Dropout|Random|Bernoulli|Multinomial|If|Loop|Scan")
OPEN = 0  # This is the size of an axis that the file leaves open.


class OnnxSource:
    """This is the part of a model that the chosen outputs need. Inputs that they do not need are left out."""

    def __init__(self, given: Path | ModelProto, output: str | Sequence[str] | None) -> None:
        with files.reading(given):
            self._as_written = files.load_model(given)
            self._model = model = files.inlined(self._as_written)
        graph = model.graph
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._weight_names = _weight_names(model)
        stated, layers = [value.name for value in graph.output], self._inner_tensors()
        chosen = chosen_outputs(stated, output, layers)
        names = [name if name in stated else layers[name.removeprefix(LAYER)] for name in chosen]
        self._answers = _without_pass_throughs(model, names) if output is None else names
        self._keep(self._answers)

    def _keep(self, outputs: list[str]) -> None:
        """Keep only the nodes and the inputs that these outputs need."""
        model, graph, self._outputs = self._model, self._model.graph, outputs
        self._original: Original | None = None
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
        self._whole_shapes = tuple(shapes)
        is_batched = _have_a_batch_axis(shapes)
        self._shapes = tuple(shape[is_batched:] for shape in shapes)
        self._batch = (next(filter(None, shapes))[0] or 1) if is_batched else None

    @property
    def width(self) -> int | None:
        return self._stated_width

    @property
    def column_names(self) -> tuple[str, ...]:
        are_columns = self._inputs[1:] and self.width == self._stated_width == len(self._inputs)
        return tuple(value.name for value in self._inputs) if are_columns else ()

    @property
    def _stated_width(self) -> int | None:
        sizes = [math.prod(shape) for shape in self._shapes]
        return None if OPEN in sizes else sum(sizes)

    def capture(self, examples: Examples | None) -> Capture:
        feed = self._feed(examples)
        builder = NetworkBuilder(feed.width)
        arrays = self._evaluated(feed, examples.rows[0] if examples else np.zeros(feed.width))
        outputs = self._followed(builder, arrays, self._by_name(feed.units(builder.wiring.input_units)))
        network, shapes = network_of(builder.wiring, outputs, feed), shapes_of(outputs, feed)

        def run(rows: Float64) -> Float64:
            answers = [np.concatenate(list(map(feed.first_row, self._results(feed, row).values()))) for row in rows]
            return checks.with_dropout_off(network, rows, np.array(answers, np.float64))

        return Capture(network, run, shapes, aliases=self._aliases())

    def _followed(
        self, builder: NetworkBuilder, arrays: dict[str, Array], shadows: dict[str, Units]
    ) -> dict[str, Value]:
        """Report each node to the builder, starting from the inputs' `shadows`, and return the outputs."""

        def value_of(name: str) -> Value:
            is_text = np.asarray(arrays[name]).dtype.kind in "OSU"  # A classifier's labels are refused by their units.
            numbers = np.zeros(np.shape(arrays[name])) if is_text else np.asarray(arrays[name], np.float64)
            return Value(numbers, shadows[name]) if name in shadows else Value.of(numbers)

        for runner in self._runners:
            node = runner.node
            is_traced = node.op_type not in SHAPE_ONLY and any(name in shadows for name in node.input)
            if not is_traced and not _NEVER_CONSTANT.match(node.op_type):
                continue
            if node.op_type in ("IsNaN", "IsInf"):  # Where these would tell, the bundle's status does.
                arrays[node.output[0]] = np.zeros_like(arrays[node.output[0]])
                continue
            if refusals.known_reason(node.op_type) == refusals.VARYING_SIZE:  # Its Shape would pass for a constant.
                raise refusal(_place(node), refusals.VARYING_SIZE)
            builder.name, builder.place = self._layer_name(node), _place(node)
            try:
                results = _units(builder, runner, [value_of(name) if name else None for name in node.input], arrays)
                # This serves for by-products, such as a mask.
                unusable = builder.refused(Unsupported(refusals.UNSUPPORTED))
            except Exception as problem:  # Odd shapes and attributes surface as NumPy's errors.
                results, unusable = [], builder.refused(problem)
            shadows |= {name: np.full(np.shape(arrays[name]), unusable) for name in node.output if name in arrays}
            shadows |= {name: units for name, units in zip(node.output, results, strict=False) if name}
        return {name: value_of(name) for name in self._outputs}

    def _aliases(self) -> dict[str, str]:
        """A viewer shows a node's own name. That cannot stand for a layer whose weights other nodes share."""
        names = {runner.node.name: self._layer_name(runner.node) for runner in self._runners}
        uses = Counter(names.values())
        return {own: name for own, name in names.items() if uses[name] == 1 and own not in uses}

    def _inner_tensors(self) -> dict[str, str]:
        """Find the tensors that depend on an input, by name. A dense layer's result also goes by the layer's name."""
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
        if self._stated_width is not None:
            stated = Feed(self._shapes, self._batch)
            whole = Feed(self._whole_shapes, None)
            if examples and examples.rows.shape[1] == whole.width != stated.width:  # The first axis is no batch.
                stated = whole
            if examples:
                examples.check_fit(stated)
            return stated
        if not examples:
            raise EdgempError("The model leaves its inputs' sizes open. Give typical rows: inputs, or --inputs.")
        shapes = examples.shapes or self._shapes_for(examples.rows.shape[1])
        if len(shapes) != len(self._inputs):
            stated_shapes = ", ".join(str([size or "any" for size in shape]) for shape in self._whole_shapes)
            raise EdgempError(
                f"The model's inputs have the shapes {stated_shapes}, and the rows that were given do not settle them."
                " Give an array of shape (rows, ...) for each input, or export the model with fixed sizes."
            )
        return Feed(shapes, self._batch)

    def _shapes_for(self, width: int) -> tuple[Shape, ...]:
        """The width of flat rows settles one open axis, but no more."""
        if sum(shape.count(OPEN) for shape in self._shapes) == 1:
            for size in range(1, width + 1):
                shapes = tuple(tuple(each or size for each in shape) for shape in self._shapes)
                if Feed(shapes, None).width == width:
                    return shapes
        return ()

    def _by_name(self, arguments: list[Array]) -> dict[str, Array]:
        """A scalar input has no batch axis, even beside others that do."""
        named = zip((value.name for value in self._inputs), arguments, strict=True)
        return {name: np.asarray(array.flat[0]) if name in self._scalars else array for name, array in named}

    def _arguments(self, feed: Feed, row: Float64) -> dict[str, Array]:
        types = [helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in self._inputs]
        return self._by_name([array.astype(kind) for array, kind in zip(feed.arguments(row), types, strict=True)])

    def _results(self, feed: Feed, row: Float64) -> dict[str, Array]:
        """Run the model as its file states it."""
        try:
            self._original = self._original or Original(self._as_written, self._inputs, self._outputs)
            results = self._original(self._arguments(feed, row))
        except Exception as error:  # The evaluator lets NumPy's errors through.
            failure = "the onnx package cannot evaluate it as written, so its import cannot be checked."
            raise refusal("the model", f"{failure} Export it again, with a recent opset.") from error
        return dict(zip(self._outputs, results, strict=True))

    def _evaluated(self, feed: Feed, row: Float64) -> dict[str, Array]:
        arrays = self._weights | self._arguments(feed, row)
        for runner in self._runners:
            node = runner.node
            try:
                results = runner([arrays[name] if name else None for name in node.input])
            except Exception as error:  # The evaluator lets NumPy's errors through.
                is_known = node.domain in _DOMAINS and node.op_type in {*CONVERTERS, *MOVES}
                shapes = ", ".join(str(np.shape(arrays[name])) for name in node.input if name in arrays)
                failure = f"it cannot be evaluated on inputs of shapes {shapes}. Check the inputs, or export again."
                raise refusal(_place(node), failure if is_known else _reason_against(node)) from error
            arrays.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
        if missing := [name for name in self._outputs if name not in arrays]:
            raise EdgempError(f"No node of the model computes its output {missing[0]!r}. Export it again.")
        return arrays

    def _layer_name(self, node: NodeProto) -> str:
        """Return PyTorch's name for the layer where its weight still carries it, as `fc2.weight` does."""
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
        is_nearest = attributes.get("mode", b"nearest") == b"nearest" and not attributes.get("extrapolation_value")
        if node.op_type == "Resize" and not is_nearest:
            raise Unsupported(refusals.INTERPOLATION)
        accumulates = attributes.get("reduction", b"none") != b"none" or attributes.get("value")
        if accumulates or not all(value.is_constant for position, value in given.items() if position not in data):
            raise Unsupported(refusals.NOT_A_MOVE)
        # The units are shifted, so that the zeros which an operation pads with mark constants.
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
    if isinstance(result, tuple):
        return [each.units for each in result]
    return [result.units.reshape(np.shape(arrays[node.output[0]]))]


def _reason_against(node: NodeProto) -> str:
    reason = refusals.known_reason(node.op_type)
    if node.domain not in _DOMAINS and reason != refusals.QUANTISED:
        return f"it is an extension from {node.domain!r}. Give the model as exported, before any runtime optimised it."
    return reason or refusals.UNSUPPORTED


def _place(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(filter(None, node.output), '')!r}"


def _stated_shape(value: ValueInfoProto, model: ModelProto) -> Shape:
    """Old exporters state no shape, or a scalar's that the nodes cannot take, and then a batch of rows is meant."""
    tensor = value.type.tensor_type
    is_stated = tensor.shape.dim or (tensor.HasField("shape") and files.is_consistent(model))
    return tuple(max(axis.dim_value, OPEN) for axis in tensor.shape.dim) if is_stated else (OPEN, OPEN)


def _have_a_batch_axis(shapes: list[Shape]) -> bool:
    """First axes of different fixed sizes cannot be one batch."""
    first_axes = {shape[0] for shape in shapes if shape}
    if len(first_axes) > 1 and OPEN not in first_axes:
        return False
    return any(len(shape) > 1 or shape == (OPEN,) for shape in shapes)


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
