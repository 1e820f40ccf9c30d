"""Run a model as its file states it, to check the import against.

The `onnx` package's evaluator does the work. What it lacks (old opsets, most uses of functions, eval mode) is written
here from the specification, and on purpose apart from the importer: a mistake that both shared would go unseen.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, ModelProto, NodeProto, ValueInfoProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from edgemp.importers.onnx.files import nodes_behind, opsets_of
from edgemp.importers.onnx.original_recurrent import RECURRENT
from edgemp.importers.onnx.pooling import POOLS

Array = NDArray[Any]


class Original:
    def __init__(self, model: ModelProto, inputs: Sequence[ValueInfoProto], outputs: list[str]) -> None:
        opsets = opsets_of(model)
        nodes = nodes_behind(list(_expanded(model, model.graph.node, "", {}, {})), outputs)
        if opsets.get("", 7) < 7:
            nodes = list(_with_explicit_alignment(nodes))
        graph = helper.make_graph(nodes, "original", inputs, [], model.graph.initializer)
        operations: list[type[OpRun]] = [Dropout, BatchNormalization, AlignSecond, *POOLS, *RECURRENT]
        operations += [Softmax, LogSoftmax] if opsets.get("", 13) < 13 else []
        operations += [DequantizeLinear] if opsets.get("", 19) < 19 else []
        self._evaluator = ReferenceEvaluator(graph, opsets=opsets, new_ops=operations)
        self._outputs = outputs

    def __call__(self, feeds: dict[str, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return cast(list[Array], self._evaluator.run(self._outputs, feeds))


def _expanded(
    model: ModelProto,
    nodes: Iterable[NodeProto],
    scope: str,
    arguments: Mapping[str, str],
    settings: Mapping[str, AttributeProto],
) -> Iterator[NodeProto]:
    """Copy `nodes`, with each call replaced by its function's body. `arguments` and `settings` are the call's."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    for position, node in enumerate(nodes):
        inputs, outputs = ([n and arguments.get(n, scope + n) for n in names] for names in (node.input, node.output))
        given = {a.name: settings.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        attributes = {name: value for name, value in given.items() if value and name != "consumed_inputs"}
        if function := functions.get((node.domain, node.op_type, node.overload)):
            bound = dict(zip_longest(function.input, inputs, fillvalue=""))
            bound |= {inner: outer for inner, outer in zip(function.output, outputs, strict=False) if outer}
            defaults = {default.name: default for default in function.attribute_proto}
            yield from _expanded(model, function.node, f"{scope}{position}\n", bound, defaults | attributes)
        else:
            copy = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
            copy.attribute.extend(attributes.values())
            for attribute, name in zip(copy.attribute, attributes, strict=True):
                attribute.name = name
            yield copy


def _with_explicit_alignment(nodes: list[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "PRelu" or (numbers.get("broadcast") and "axis" in numbers):
            aligned = f"{node.output[0]}\naligned"
            yield helper.make_node("AlignSecond", node.input, [aligned], start=numbers.get("axis"))
            node.input[1] = aligned
        yield node


class AlignSecond(OpRun):
    """Before opset 7 a second operand's axes begin at `start`, and PRelu's slopes lie along the channels."""

    def _run(self, first: Array, second: Array, start: int | None = None) -> tuple[Array]:
        if start is None and second.shape != first.shape[1:2]:
            return (second,)
        axes = np.arange(first.ndim)[1 if start is None else start :][: second.ndim]
        return (np.expand_dims(second, [axis for axis in range(first.ndim) if axis not in axes]),)


class Dropout(OpRun):
    def _run(self, x: Array, *_: Array, **__: Any) -> tuple[Array, ...]:
        return (x, np.ones(x.shape, bool))[: len(self.output)]


class BatchNormalization(OpRun):
    """It uses the running statistics in either mode."""

    def _run(self, x: Array, *parameters: Array, epsilon: float, **_: Any) -> tuple[Array, ...]:
        gain, shift, mean, variance = (_along_axis(values, min(1, x.ndim - 1), x) for values in parameters)
        y = (x - mean) / np.sqrt(variance + epsilon) * gain + shift
        return (y.astype(x.dtype), *parameters[2:], *parameters[2:])[: len(self.output)]


class LogSoftmax(OpRun):
    """Before opset 13 it spans every axis from `axis` on, which is 1 unless stated."""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        first = next((attribute.i for attribute in self.onnx_node.attribute), min(1, x.ndim - 1))
        axes = tuple(range(x.ndim)[first:])
        shifted = x - x.max(axes, keepdims=True)
        return (shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)),)


class Softmax(LogSoftmax):
    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        return (np.exp(super()._run(x)[0]),)


class DequantizeLinear(OpRun):
    def _run(self, x: Array, scale: Array, zero: Array | None = None, *, axis: int, **_: Any) -> tuple[Array]:
        steps = x.astype(np.float32) - (0 if zero is None else _along_axis(zero.astype(np.float32), axis, x))
        return (steps * _along_axis(scale, axis, x),)


def _along_axis(values: Array, axis: int, like: Array) -> Array:
    return values.reshape([-1 if axis in (other, other - like.ndim) else 1 for other in range(like.ndim)])
