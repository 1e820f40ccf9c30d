"""Load an ONNX model, and ready it to be walked and evaluated."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from edgemp.errors import EdgempError
from edgemp.importers.refusals import summary

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def load_model(given: Path | ModelProto) -> ModelProto:
    """A copy with its sidecar weights in, its functions inlined and half precision widened."""
    try:
        model = _read(given) if isinstance(given, Path) else ModelProto.FromString(given.SerializeToString())
        _check_intact(model.graph)
        if model.functions:
            model = inliner.inline_local_functions(model)
        _widen(model.graph)
    except EdgempError:
        raise
    except Exception as error:  # protobuf and onnx raise many types on damaged bytes
        what = given if isinstance(given, Path) else "The model"
        raise EdgempError(f"{what} is damaged or is not ONNX ({summary(error)}). Copy or export it again.") from error
    return model


def nodes_behind(graph: GraphProto, outputs: Collection[str]) -> list[NodeProto]:
    """The nodes that these outputs need, in order."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted.intersection(filter(None, node.output)):
            nodes.append(node)
            wanted.update(node.input)
    return nodes[::-1]


def _read(path: Path) -> ModelProto:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for tensor in filter(uses_external_data, model.graph.initializer):
        sidecar = path.parent / ExternalDataInfo(tensor).location
        if not sidecar.is_file():
            raise EdgempError(f"{path} keeps its weights in {sidecar}, which is missing. Copy that file beside it.")
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def _check_intact(graph: GraphProto) -> None:
    """Lighter than `onnx.checker`, which rejects files that runtimes accept."""
    if not graph.output:
        raise ValueError("it has no outputs")
    names = [value.name for value in (*graph.input, *graph.output)] + [tensor.name for tensor in graph.initializer]
    names += [name for node in graph.node for name in (node.name, node.op_type, *node.input, *node.output)]
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise ValueError("a name in it is not printable text")
    for tensor in graph.initializer:
        numpy_helper.to_array(tensor)


def _widen(graph: GraphProto) -> None:
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    for tensor in tensors:
        if tensor.data_type in _HALF_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _HALF_TYPES:
                attribute.CopyFrom(helper.make_attribute("to", TensorProto.FLOAT))
    for value in graph.input:
        if value.type.tensor_type.elem_type in _HALF_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
