"""Load an ONNX model, and ready it to be walked and evaluated."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, helper, inliner, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from edgemp.bundle.archive import MAX_UNPACKED_BYTES
from edgemp.errors import EdgempError
from edgemp.importers.file_kinds import starts_like_onnx
from edgemp.importers.refusals import summary

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class _Damaged(Exception):
    """The file parses, but no exporter can have written it like this."""


@contextmanager
def reading(given: Path | ModelProto) -> Iterator[None]:
    what = given if isinstance(given, Path) else "The model"
    try:
        yield
    except EdgempError:
        raise
    except (DecodeError, _Damaged) as error:
        if isinstance(given, Path) and given.stat().st_size and not starts_like_onnx(given):
            raise EdgempError(f"{given} is not an ONNX file. Give it the suffix of its format.") from error
        cause = error if isinstance(error, _Damaged) else "it is cut short or garbled"
        raise EdgempError(f"{what} is damaged: {cause}. Copy or export it again.") from error
    except Exception as error:  # The onnx package raises many types.
        raise EdgempError(f"{what} cannot be read as ONNX ({summary(error)}). Export it again.") from error


def load_model(given: Path | ModelProto) -> ModelProto:
    """Return a copy with its sidecar weights in, sparse weights filled in, half precision widened and draws seeded."""
    model = _read(given) if isinstance(given, Path) else deepcopy(given)
    _check_intact(model.graph)
    _fill_in(model)
    _widen(model)
    _seed(model)
    _drop_labels(model)
    return model


def inlined(model: ModelProto) -> ModelProto:
    """The package's inliner drops the attributes that a call leaves at their defaults, so calls state them first."""
    if not model.functions:
        return model
    model = deepcopy(model)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for node in _all_nodes(model):
        stated = {attribute.name for attribute in node.attribute}
        node.attribute.extend(
            a for a in defaults.get((node.domain, node.op_type, node.overload), ()) if a.name not in stated
        )
    return inliner.inline_local_functions(model)


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def nodes_behind(nodes: Sequence[NodeProto], outputs: Collection[str]) -> list[NodeProto]:
    """List the nodes that these outputs need, in order."""
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            needed.append(node)
            wanted.update(node.input)
    return needed[::-1]


def is_consistent(model: ModelProto) -> bool:
    """Say whether its nodes accept inputs of the stated shapes."""
    model = deepcopy(model)
    model.graph.ClearField("output")
    model.graph.ClearField("value_info")
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def sidecars(path: Path) -> list[Path]:
    """List the other files in which a model keeps its weights."""
    tensors = filter(uses_external_data, _all_tensors(onnx.load(path, format="protobuf", load_external_data=False)))
    return sorted({path.parent / ExternalDataInfo(tensor).location for tensor in tensors})


def _read(path: Path) -> ModelProto:
    for sidecar in sidecars(path):
        if sidecar.is_symlink() or (sidecar.is_file() and sidecar.stat().st_nlink > 1):
            raise EdgempError(
                f"{path} keeps its weights in {sidecar}, which is a link, and ONNX follows none."
                " Copy both files to another folder, as with cp -L."
            )
        if not sidecar.is_file():
            raise EdgempError(f"{path} keeps its weights in {sidecar}, which is missing. Copy that file beside it.")
    return onnx.load(path, format="protobuf")


def _check_intact(graph: GraphProto) -> None:
    """This is more lenient than `onnx.checker`, which rejects files that runtimes accept."""
    if not graph.output:
        raise _Damaged("it has no outputs")
    names = [value.name for value in (*graph.input, *graph.output)] + [tensor.name for tensor in graph.initializer]
    names += [name for node in graph.node for name in (node.name, node.op_type, *node.input, *node.output)]
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise _Damaged("a name in it is not printable text")
    for tensor in graph.initializer:
        try:
            numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise _Damaged(f"the weights {tensor.name!r} do not fit their stated shape and type") from error


def _all_nodes(model: ModelProto) -> list[NodeProto]:
    return [*model.graph.node, *(node for function in model.functions for node in function.node)]


def _all_tensors(model: ModelProto) -> list[TensorProto]:
    return [*model.graph.initializer, *(attribute.t for node in _all_nodes(model) for attribute in node.attribute)]


def _fill_in(model: ModelProto) -> None:
    model.graph.initializer.extend(map(_dense, model.graph.sparse_initializer))
    model.graph.ClearField("sparse_initializer")
    for node in _all_nodes(model):
        for attribute in node.attribute:
            if attribute.name == "sparse_value":
                attribute.CopyFrom(helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: SparseTensorProto) -> TensorProto:
    values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    if math.prod(sparse.dims) * values.itemsize > MAX_UNPACKED_BYTES:
        raise EdgempError(f"The sparse weights {sparse.values.name!r} are larger than a bundle can hold.")
    dense = np.zeros(sparse.dims, values.dtype)
    dense[np.unravel_index(places, dense.shape) if places.ndim == 1 else tuple(places.T)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def _widen(model: ModelProto) -> None:
    for tensor in _all_tensors(model):
        if tensor.data_type in _HALF_TYPES:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in _all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in ("to", "output_dtype") and attribute.i in _HALF_TYPES:
                attribute.i = TensorProto.FLOAT
    for value in model.graph.input:
        if value.type.tensor_type.elem_type in _HALF_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _drop_labels(model: ModelProto) -> None:
    """A ZipMap only attaches the classes' names to their probabilities, so the probabilities can stand for it."""
    for node in _all_nodes(model):
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))


def _seed(model: ModelProto) -> None:
    """Seed each draw, so that every evaluation has the same masks."""
    for position, node in enumerate(_all_nodes(model)):
        is_seeded = any(attribute.name == "seed" for attribute in node.attribute)
        if node.op_type.startswith(("RandomUniform", "Bernoulli")) and not is_seeded:
            node.attribute.append(helper.make_attribute("seed", float(position)))
