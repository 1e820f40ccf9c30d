"""ONNX's operations, in the builder's terms. A converter takes the builder, the node's attributes, then its inputs.

Later opsets turned several attributes into inputs, so a converter looks in both places.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from edgemp.importers.builder import NetworkBuilder, constant
from edgemp.importers.formulas import erf
from edgemp.importers.refusals import Unsupported
from edgemp.importers.wiring import Value

Attributes = dict[str, Any]
Converter = Callable[..., Value]

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)

# Operations that only move numbers about, and which of their inputs hold those numbers. None means all.
MOVES: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), (0,)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), (0, 2)),
    "Concat": None,
}

# Operations that take only the shape of their input.
SHAPE_ONLY = {"Shape", "Size"}


def _plain(operation: Converter) -> Converter:
    return lambda b, _, *inputs: operation(b, *inputs)


def _folded(operation: Converter) -> Converter:
    return lambda b, _, *inputs: reduce(partial(operation, b), inputs)


def _activation(kind: str, **defaults: float) -> Converter:
    return lambda b, a, *inputs: b.activation(kind, *inputs, *(a.get(*default) for default in defaults.items()))


def _formula(function: Callable[..., Any]) -> Converter:
    return lambda b, _, *inputs: b.formula(function, *inputs)


def _gemm(b: NetworkBuilder, a: Attributes, x: Value, y: Value, bias: Value | None = None) -> Value:
    product = b.matmul(x.transposed() if a.get("transA") else x, y.transposed() if a.get("transB") else y)
    scaled = b.multiply(product, a.get("alpha", 1))
    return scaled if bias is None else b.add(scaled, b.multiply(bias, a.get("beta", 1)))


def _dropout(b: NetworkBuilder, a: Attributes, x: Value, ratio: Value | None = None, _: Value | None = None) -> Value:
    """The training flag is ignored: a node that is switched off still tells the site and the rate."""
    rate = a.get("ratio", 0.5) if ratio is None else constant(ratio).item()
    return b.dropout(x, float(str(np.float32(rate))))  # 0.2 as it was typed, not 0.20000000298


def _total(b: NetworkBuilder, a: Attributes, x: Value, axes: Value | None = None, *, mean: bool) -> Value:
    summed = a.get("axes") if axes is None else constant(axes).astype(int).tolist()
    if not summed and a.get("noop_with_empty_axes"):
        return x
    return b.total(x, summed, bool(a.get("keepdims", 1)), mean)


def _cast(_: NetworkBuilder, a: Attributes, x: Value) -> Value:
    if a["to"] not in FLOAT_TYPES:
        raise Unsupported("it rounds to whole numbers. Keep the model in floating point.")
    return x


CONVERTERS: dict[str, Converter] = {
    "Gemm": _gemm,
    "MatMul": _plain(NetworkBuilder.matmul),
    "Add": _plain(NetworkBuilder.add),
    "Sub": _plain(NetworkBuilder.subtract),
    "Mul": _plain(NetworkBuilder.multiply),
    "Div": _plain(NetworkBuilder.divide),
    "Sum": _folded(NetworkBuilder.add),
    "Neg": lambda b, a, x: b.multiply(x, -1),
    "ReduceSum": partial(_total, mean=False),
    "ReduceMean": partial(_total, mean=True),
    "Scaler": lambda b, a, x: b.multiply(b.subtract(x, a.get("offset", 0)), a.get("scale", 1)),
    "Cast": _cast,
    "CastLike": lambda b, a, x, _: x,
    "Relu": _activation("relu"),
    "LeakyRelu": _activation("leaky_relu", alpha=0.01),
    "PRelu": _activation("leaky_relu"),
    "Elu": _activation("elu", alpha=1),
    "Tanh": _activation("tanh"),
    "Sigmoid": _activation("sigmoid"),
    "Softplus": _activation("softplus"),
    "Softsign": _activation("softsign"),
    "Exp": _activation("exp"),
    "Gelu": lambda b, a, x: b.activation("gelu_tanh" if a.get("approximate") == b"tanh" else "gelu", x),
    "Swish": lambda b, a, x: b.multiply(x, b.activation("sigmoid", b.multiply(x, a.get("alpha", 1)))),
    "Selu": lambda b, a, x: b.elu(x, a.get("alpha", 1.6732632), a.get("gamma", 1.050701)),
    "Celu": lambda b, a, x: b.elu(x, a.get("alpha", 1), input_scale=1 / a.get("alpha", 1)),
    "HardSigmoid": lambda b, a, x: b.hard_sigmoid(x, a.get("alpha", 0.2), a.get("beta", 0.5)),
    "Clip": lambda b, a, x, low=None, high=None: b.clip(x, low or a.get("min"), high or a.get("max")),
    "Max": _folded(NetworkBuilder.maximum),
    "Min": _folded(NetworkBuilder.minimum),
    "Where": _plain(NetworkBuilder.where),
    "Dropout": _dropout,
    "BatchNormalization": lambda b, a, x, gain, shift, mean, variance: b.batch_norm(
        x, mean, variance, gain, shift, a.get("epsilon", 1e-5)
    ),
    "LayerNormalization": lambda b, a, x, gain, shift=None: b.layer_norm(
        x, a.get("axis", -1), gain, shift, a.get("epsilon", 1e-5)
    ),
    "Softmax": lambda b, a, x: b.softmax(x, a.get("axis", -1), log=False),
    "LogSoftmax": lambda b, a, x: b.softmax(x, a.get("axis", -1), log=True),
    # Steps of layers that are spelled out.
    "Abs": _formula(np.abs),
    "Erf": _formula(erf),
    "Log": _plain(NetworkBuilder.log),
    "Pow": _formula(np.power),
    "Sqrt": _formula(np.sqrt),
    "Reciprocal": _formula(np.reciprocal),
    "Greater": _formula(np.greater),
}
