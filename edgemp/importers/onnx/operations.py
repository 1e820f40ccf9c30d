"""ONNX's operations, in the builder's terms. A converter takes the builder, the node's attributes, then its inputs.

Later opsets turned several attributes into inputs, so a converter looks in both places.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, defs

from edgemp.importers import refusals
from edgemp.importers.arithmetic import constant
from edgemp.importers.builder import NetworkBuilder, Reduction
from edgemp.importers.functions import COMMON, apply, elu, formula, hard_sigmoid, where
from edgemp.importers.refusals import Unsupported
from edgemp.importers.wiring import Value

Attributes = dict[str, Any]
Converter = Callable[..., Value]

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)

# Operations that only move numbers about or add constants, and which inputs hold those numbers. None means all.
MOVES: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"), (0,)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    "Concat": None,
}

# Operations that take only the shape of their input.
SHAPE_ONLY = {"Shape", "Size"}

# Draws that a mask may be made of, from a uniform draw, the attributes and the inputs.
DRAWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("RandomUniform", "RandomUniformLike"),
        lambda u, a, *_: a.get("low", 0) + (a.get("high", 1) - a.get("low", 0)) * u,
    ),
    "Bernoulli": lambda u, a, chance: u < chance,
}


def _plain(operation: Converter) -> Converter:
    return lambda b, _, *inputs: operation(b, *inputs)


def _gemm(b: NetworkBuilder, a: Attributes, x: Value, y: Value, bias: Value | None = None) -> Value:
    product = b.matmul(x.transposed() if a.get("transA") else x, y.transposed() if a.get("transB") else y)
    scaled = b.multiply(product, a.get("alpha", 1))
    return scaled if bias is None else b.add(scaled, b.multiply(bias, a.get("beta", 1)))


def _convolution(b: NetworkBuilder, a: Attributes, x: Value, weight: Value, bias: Value | None = None) -> Value:
    is_padded = any(a.get("pads", ())) or (a.get("auto_pad", b"").startswith(b"SAME") and max(weight.shape[2:]) > 1)
    return b.convolution(x, weight, bias, a.get("group", 1), a.get("strides", [1]), is_padded)


def _einsum(b: NetworkBuilder, a: Attributes, left: Value, right: Value) -> Value:
    """As a stack of matrix products, where every index is in two of the three places or in all."""
    given, result = a["equation"].decode().replace(" ", "").split("->")
    first, second = given.split(",")
    spare = "".join(map(str, range(max(len(left.shape) - len(first), len(right.shape) - len(second)) + 3)))
    first, second, result = (indices.replace("...", spare) for indices in (first, second, result))
    sizes = dict(zip(first + second, left.shape + right.shape, strict=True))
    stack = [index for index in result if index in first and index in second]
    rows, columns = ([index for index in result if index not in other] for other in (second, first))
    inner = [index for index in first if index not in result]

    def arranged(x: Value, indices: str, *groups: list[str]) -> Value:
        order = [indices.index(index) for group in groups for index in group]
        return x.moved(np.transpose, order).reshaped(*(int(np.prod([sizes[i] for i in group])) for group in groups))

    product = b.matmul(arranged(left, first, stack, rows, inner), arranged(right, second, stack, inner, columns))
    order = stack + rows + columns
    return product.reshaped(*map(sizes.__getitem__, order)).moved(np.transpose, list(map(order.index, result)))


def _dropout(b: NetworkBuilder, a: Attributes, x: Value, ratio: Value | None = None, _: Value | None = None) -> Value:
    """The training flag is ignored: a node that is switched off still tells the site and the rate."""
    rate = a.get("ratio", 0.5) if ratio is None else constant(ratio).item()
    return b.dropout(x, float(str(np.float32(rate))))  # 0.2 as it was typed, not 0.20000000298


def _reduced(reduction: Reduction, b: NetworkBuilder, a: Attributes, x: Value, axes: Value | None = None) -> Value:
    over = a.get("axes") if axes is None else constant(axes).astype(int).tolist()
    if not over and a.get("noop_with_empty_axes"):
        return reduction(b, x.reshaped(-1, 1))
    return b.reduced(x, over, bool(a.get("keepdims", 1)), reduction)


def _normalised(b: NetworkBuilder, a: Attributes, x: Value) -> Value:
    lengths = b.reduced(x, [a.get("axis", -1)], True, partial(NetworkBuilder.lengths, order=a.get("p", 2)))
    return b.divide(x, b.maximum(lengths, 1e-12))  # zeros stay zeros


def _running_sums(b: NetworkBuilder, a: Attributes, x: Value, axis: Value) -> Value:
    along = int(constant(axis).item())
    turned = (along,) if a.get("reverse") else ()
    sums = b.running_sums(x.moved(np.flip, turned), along).moved(np.flip, turned)
    return b.subtract(sums, x) if a.get("exclusive") else sums


def _cast(a: Attributes, x: Any) -> Any:
    if a["to"] not in (*FLOAT_TYPES, TensorProto.BOOL):
        raise Unsupported(refusals.WHOLE_NUMBERS)
    return x != 0 if a["to"] == TensorProto.BOOL else x


def _shrink(a: Attributes, x: Any) -> Any:
    limit, bias = a.get("lambd", 0.5), a.get("bias", 0)
    return where(x < -limit, x + bias, where(x > limit, x - bias, 0))


_AS_IN_NUMPY = {
    **{"Add": np.add, "Sub": np.subtract, "Div": np.divide, "Equal": np.equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal},
    **{"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not},
}
_FORMULAS: dict[str, Any] = {
    "Sum": lambda a, *inputs: reduce(np.add, inputs),
    "Mean": lambda a, *inputs: reduce(np.add, inputs) / len(inputs),
    "Max": lambda a, *inputs: reduce(np.maximum, inputs),
    "Min": lambda a, *inputs: reduce(np.minimum, inputs),
    "Mod": lambda a, x, y: np.fmod(x, y) if a.get("fmod") else x % y,
    "Scaler": lambda a, x: (x - np.array(a.get("offset", 0))) * np.array(a.get("scale", 1)),
    "Cast": _cast,
    "CastLike": lambda a, x, _: x,
    "LeakyRelu": lambda a, x: apply("leaky_relu", x, a.get("alpha", 0.01)),
    "PRelu": lambda a, x, slope: apply("leaky_relu", x, slope),
    "ThresholdedRelu": lambda a, x: where(x > a.get("alpha", 1), x, 0),
    "Shrink": _shrink,
    "Elu": lambda a, x: elu(x, a.get("alpha", 1)),
    "Selu": lambda a, x: elu(x, a.get("alpha", 1.6732632), a.get("gamma", 1.050701)),
    "Celu": lambda a, x: elu(x, a.get("alpha", 1), input_scale=1 / a.get("alpha", 1)),
    "Softplus": lambda a, x: apply("softplus", x),
    "Softsign": lambda a, x: apply("softsign", x),
    "Gelu": lambda a, x: apply("gelu_tanh" if a.get("approximate") == b"tanh" else "gelu", x),
    "Swish": lambda a, x: x * apply("sigmoid", x * a.get("alpha", 1)),
    "HardSigmoid": lambda a, x: hard_sigmoid(x, a.get("alpha", 0.2), a.get("beta", 0.5)),
    "Clip": lambda a, x, low=None, high=None: apply("clip", x, low or a.get("min"), high or a.get("max")),
}
_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": NetworkBuilder.sums,
    "ReduceMean": NetworkBuilder.means,
    "ReduceProd": NetworkBuilder.products,
    "ReduceMax": NetworkBuilder.maxima,
    "ReduceMin": NetworkBuilder.minima,
    "ReduceL1": partial(NetworkBuilder.lengths, order=1),
    "ReduceL2": NetworkBuilder.lengths,
    "ReduceSumSquare": lambda b, rows: b.sums(b.power(rows, 2)),
    "ReduceLogSum": lambda b, rows: b.log(b.sums(rows)),
    "ReduceLogSumExp": NetworkBuilder.log_sum_exps,
}

CONVERTERS: dict[str, Converter] = {
    **{each.name: _plain(COMMON[each.name.lower()]) for each in defs.get_all_schemas() if each.name.lower() in COMMON},
    **{name: _plain(formula(function)) for name, function in _AS_IN_NUMPY.items()},
    **{name: formula(function) for name, function in _FORMULAS.items()},
    **{name: partial(_reduced, reduction) for name, reduction in _REDUCTIONS.items()},
    "Gemm": _gemm,
    "MatMul": _plain(NetworkBuilder.matmul),
    "Einsum": _einsum,
    "Conv": _convolution,
    "CumSum": _running_sums,
    "Dropout": _dropout,
    "BatchNormalization": lambda b, a, x, gain, shift, mean, variance: b.batch_norm(
        x, mean, variance, gain, shift, a.get("epsilon", 1e-5)
    ),
    "InstanceNormalization": lambda b, a, x, gain, shift: b.group_norm(
        x, x.shape[1], gain, shift, a.get("epsilon", 1e-5)
    ),
    "LayerNormalization": lambda b, a, x, gain, shift=None: b.layer_norm(
        x, a.get("axis", -1), gain, shift, a.get("epsilon", 1e-5)
    ),
    "RMSNormalization": lambda b, a, x, gain: b.layer_norm(
        x, a.get("axis", -1), gain, None, a.get("epsilon", 1e-5), centred=False
    ),
    "LpNormalization": _normalised,
    "Softmax": lambda b, a, x: b.softmax(x, a.get("axis", -1), log=False),
    "LogSoftmax": lambda b, a, x: b.softmax(x, a.get("axis", -1), log=True),
}
