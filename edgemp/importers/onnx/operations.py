"""ONNX's operations, in the builder's terms. A converter takes the builder, the node's attributes, then its inputs.

Later opsets turned several attributes into inputs, so a converter looks in both places.
"""

import string
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto, defs

from edgemp.importers import refusals
from edgemp.importers.building import feature_maps
from edgemp.importers.building.arithmetic import constant
from edgemp.importers.building.builder import NetworkBuilder, Reduction
from edgemp.importers.building.functions import COMMON, apply, elu, formula, hard_sigmoid, where
from edgemp.importers.building.wiring import Value
from edgemp.importers.onnx import recurrent
from edgemp.importers.refusals import Unsupported

Attributes = dict[str, Any]
Converter = Callable[..., Value | tuple[Value, ...]]

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)

# These only move numbers about or add constants. Each lists the inputs that hold those numbers, or None for all.
MOVES: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"), (0,)),
    **dict.fromkeys(("Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"), (0,)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("ArrayFeatureExtractor", "DepthToSpace", "SpaceToDepth", "Resize"), (0,)),
    "Concat": None,
}

# These take only the shape of their input.
SHAPE_ONLY = {"Shape", "Size"}

# A mask may be made of these draws. Each takes a uniform draw, the attributes and the inputs.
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
    margins, steps = _windows(a, x, weight.shape[2:])
    return b.convolution(x, weight, bias, a.get("group", 1), margins, **steps)


def _pool(kind: str, b: NetworkBuilder, a: Attributes, x: Value) -> Value:
    margins, steps = _windows(a, x, a["kernel_shape"])
    axes = zip(x.shape[2:], a["kernel_shape"], steps["stride"], steps["dilation"], strict=False)
    # With a dilation, or windows that stop over one place short of the end, ONNX Runtime departs from the standard.
    is_disputed = any(gap > 1 or (length - 1) % stride > size for length, size, stride, gap in axes)
    if is_disputed and a.get("auto_pad", b"").startswith(b"SAME"):
        raise Unsupported("runtimes disagree on its auto_pad with such strides or dilations. Export it with pads.")
    ends = {"ceil_mode": bool(a.get("ceil_mode")), "count_padding": bool(a.get("count_include_pad"))}
    return feature_maps.pooled(b, x, kind, a["kernel_shape"], margins, **steps, **ends)


def _windows(a: Attributes, x: Value, kernel: Sequence[int]) -> tuple[feature_maps.Margins, dict[str, Any]]:
    """Return the padding, and the stride and the dilation, that a convolution or a pool states."""
    rank, automatic = len(kernel), a.get("auto_pad", b"")
    steps = {"stride": a.get("strides", [1] * rank), "dilation": a.get("dilations", [1] * rank)}
    if automatic.startswith(b"SAME"):
        margins = feature_maps.same_margins(x.shape[2:], kernel, **steps)
        return [pair[::-1] for pair in margins] if automatic == b"SAME_LOWER" else margins, steps
    pads = a.get("pads", [0] * 2 * rank)
    return list(zip(pads[:rank], pads[rank:], strict=True)), steps


def _einsum(b: NetworkBuilder, a: Attributes, *operands: Value) -> Value:
    given, arrow, result = a["equation"].decode().replace(" ", "").partition("->")
    terms = given.split(",")
    # Each axis that an ellipsis stands for gets a digit as its index, and the axes align at the right.
    counts = [len(x.shape) - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    digits = string.digits[: max(counts)]
    terms = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, counts, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(index for index in given if index.isalpha() and given.count(index) == 1))
    result = result.replace("...", digits)
    sizes: dict[str, int] = {}
    for x, term in zip(operands, terms, strict=True):
        sizes |= {index: max(size, sizes.get(index, 1)) for index, size in zip(term, x.shape, strict=True)}
    values = [x.broadcast(tuple(map(sizes.__getitem__, term))) for x, term in zip(operands, terms, strict=True)]

    product, indices = _summed(b, values[0], terms[0], "".join(terms[1:]) + result)
    for at in range(1, len(terms)):
        later = "".join(terms[at + 1 :]) + result
        factor, own = _summed(b, values[at], terms[at], indices + later)
        kept = "".join(index for index in dict.fromkeys(indices + own) if index in later)
        product, indices = _contracted(b, product, indices, factor, own, kept), kept
    return product.moved(np.transpose, list(map(indices.index, result)))


def _summed(b: NetworkBuilder, x: Value, indices: str, needed: str) -> tuple[Value, str]:
    """Take the diagonal of a repeated index, and sum over the indices that nothing else needs."""
    distinct = "".join(dict.fromkeys(indices))
    x = x.moved(lambda array: np.einsum(array, list(map(distinct.index, indices)), list(range(len(distinct)))))
    axes = [axis for axis, index in enumerate(distinct) if index not in needed]
    total = b.reduced(x, axes, False, NetworkBuilder.sums) if axes else x
    return total, "".join(index for index in distinct if index in needed)


def _contracted(b: NetworkBuilder, left: Value, first: str, right: Value, second: str, result: str) -> Value:
    """Multiply two operands as a stack of matrices. Every index is in two of the three places, or in all."""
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
    return b.dropout(x, float(str(np.float32(rate))))  # This gives 0.2 as it was typed, not 0.20000000298.


def _reduced(reduction: Reduction, b: NetworkBuilder, a: Attributes, x: Value, axes: Value | None = None) -> Value:
    over = a.get("axes") if axes is None else constant(axes).astype(int).tolist()
    if not over and a.get("noop_with_empty_axes"):
        return reduction(b, x.reshaped(-1, 1))
    return b.reduced(x, over, bool(a.get("keepdims", 1)), reduction)


def _normalised(b: NetworkBuilder, a: Attributes, x: Value) -> Value:
    lengths = b.reduced(x, [a.get("axis", -1)], True, partial(NetworkBuilder.lengths, order=a.get("p", 2)))
    return b.divide(x, b.maximum(lengths, 1e-12))  # Zeros stay zeros.


def _row_normalised(b: NetworkBuilder, a: Attributes, x: Value) -> Value:
    return _normalised(b, {"p": {b"MAX": np.inf, b"L1": 1, b"L2": 2}[a.get("norm", b"MAX")]}, x)


def _group_norm(b: NetworkBuilder, a: Attributes, x: Value, gain: Value, shift: Value) -> Value:
    """Before opset 21 the gain and the shift have a value for each group, and since then for each channel."""
    gain, shift = (each.moved(np.repeat, x.shape[1] // each.shape[0]) for each in (gain, shift))
    return b.group_norm(x, a["num_groups"], gain, shift, a.get("epsilon", 1e-5))


def _imputed(a: Attributes, x: Any) -> Any:
    """A NaN or an infinity is never replaced: the bundle's status reports it."""
    missing = a.get("replaced_value_float", 0)
    return x if not np.isfinite(missing) else where(x == missing, np.array(a["imputed_value_floats"]), x)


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
    "Imputer": _imputed,
    "Binarizer": lambda a, x: x > a.get("threshold", 0),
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
    **recurrent.CONVERTERS,
    "Gemm": _gemm,
    "MatMul": _plain(NetworkBuilder.matmul),
    "Einsum": _einsum,
    "Conv": _convolution,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "mean"),
    "GlobalMaxPool": lambda b, _, x: b.reduced(x, range(2, len(x.shape)), True, NetworkBuilder.maxima),
    "GlobalAveragePool": lambda b, _, x: b.reduced(x, range(2, len(x.shape)), True, NetworkBuilder.means),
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
    "GroupNormalization": _group_norm,
    "Normalizer": _row_normalised,
    "LpNormalization": _normalised,
    "Softmax": lambda b, a, x: b.softmax(x, a.get("axis", -1), log=False),
    "LogSoftmax": lambda b, a, x: b.softmax(x, a.get("axis", -1), log=True),
}
