"""PyTorch's operations, in the builder's terms. A converter takes the builder, then the schema's arguments.

An operation that PyTorch defines in terms of others, such as `relu6` or `flatten`, needs no entry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from edgemp.importers import refusals
from edgemp.importers.builder import NetworkBuilder
from edgemp.importers.formulas import erf
from edgemp.importers.refusals import Unsupported
from edgemp.importers.wiring import Value

Converter = Callable[..., Value]

# Operations that only move numbers about, and which of their arguments hold those numbers.
MOVES = {
    **dict.fromkeys(("cat", "stack"), ("tensors",)),
    **dict.fromkeys(("clone", "_unsafe_view", "repeat", "flip", "roll", "index", "index_select", "gather"), ("self",)),
    **dict.fromkeys(("copy", "slice_scatter", "select_scatter"), ("self", "src")),
    "index_put": ("self", "values"),
}

# Operations that take only the shape of their argument.
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}


def _activation(kind: str) -> Converter:
    return lambda b, x, *parameters: b.activation(kind, x, *parameters)


def _formula(function: Callable[..., Any]) -> Converter:
    return lambda b, *operands: b.formula(function, *operands)


def _divide(b: NetworkBuilder, left: Value, right: Value, rounding: str | None = None) -> Value:
    if rounding is not None:
        raise Unsupported(refusals.UNSUPPORTED)
    return b.divide(left, right)


def _softplus(b: NetworkBuilder, x: Value, beta: float, threshold: float) -> Value:
    if threshold < 10:
        raise Unsupported(f"its threshold of {threshold} puts a step in it. Use the default of 20.")
    return b.divide(b.activation("softplus", b.multiply(x, beta)), beta)


def _batch_norm(
    b: NetworkBuilder, x: Value, gain: Value, shift: Value, mean: Value | None, variance: Value, *rest: Any
) -> Value:
    if mean is None:
        raise Unsupported("without running statistics it mixes the rows of a batch. Set track_running_stats=True.")
    epsilon = [setting for setting in rest if isinstance(setting, float)][-1]
    return b.batch_norm(x, mean, variance, gain, shift, epsilon)


def _layer_norm(
    b: NetworkBuilder, x: Value, shape: list[int], gain: Value, shift: Value, epsilon: float, *_: Any
) -> Value:
    return b.layer_norm(x, -len(shape), gain, shift, epsilon)


def _total(
    b: NetworkBuilder, x: Value, axes: list[int] | None = None, keep_axes: bool = False, *_: Any, mean: bool
) -> Value:
    return b.total(x, axes if isinstance(axes, list) else None, keep_axes, mean)


def _variance(b: NetworkBuilder, x: Value, axes: list[int] | None, correction: float | None, keep_axes: bool) -> Value:
    centred = b.subtract(x, b.total(x, axes, keep_axes=True, mean=True))
    mean_square = b.total(b.formula(np.square, centred), axes, keep_axes, mean=True)
    count = x.units.size / mean_square.units.size
    return b.multiply(mean_square, count / (count - (1 if correction is None else correction)))


CONVERTERS: dict[str, Converter] = {
    "linear": NetworkBuilder.dense,
    "matmul": NetworkBuilder.matmul,
    "mm": NetworkBuilder.matmul,
    "mv": NetworkBuilder.matmul,
    "dot": NetworkBuilder.matmul,
    "bmm": NetworkBuilder.matmul,
    "addmm": lambda b, c, x, y, beta, alpha: b.add(b.multiply(b.matmul(x, y), alpha), b.multiply(c, beta)),
    "add": lambda b, x, y, alpha: b.add(x, b.multiply(y, alpha)),
    "sub": lambda b, x, y, alpha: b.subtract(x, b.multiply(y, alpha)),
    "rsub": lambda b, x, y, alpha: b.subtract(y, b.multiply(x, alpha)),
    "mul": NetworkBuilder.multiply,
    "div": _divide,
    "neg": lambda b, x: b.multiply(x, -1),
    "addcmul": lambda b, c, x, y, factor: b.add(c, b.multiply(b.multiply(x, y), factor)),
    "sum": partial(_total, mean=False),
    "mean": partial(_total, mean=True),
    "fill": lambda b, x, value: Value.of(value).broadcast(x.shape),
    "zero": lambda b, x: Value.of(0).broadcast(x.shape),
    "relu": _activation("relu"),
    "leaky_relu": _activation("leaky_relu"),
    "_prelu_kernel": _activation("leaky_relu"),
    "tanh": _activation("tanh"),
    "sigmoid": _activation("sigmoid"),
    "silu": _activation("silu"),
    "exp": _activation("exp"),
    "gelu": lambda b, x, approximate: b.activation("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "elu": NetworkBuilder.elu,
    "celu": lambda b, x, alpha: b.elu(x, alpha, input_scale=1 / alpha),
    "softplus": _softplus,
    "log_sigmoid": lambda b, x: _softplus(b, x, -1, 20),
    "hardsigmoid": lambda b, x: b.hard_sigmoid(x, 1 / 6, 0.5),
    "hardtanh": NetworkBuilder.clip,
    "clamp": NetworkBuilder.clip,
    "clamp_min": lambda b, x, low: b.clip(x, low, None),
    "clamp_max": lambda b, x, high: b.clip(x, None, high),
    "maximum": NetworkBuilder.maximum,
    "minimum": NetworkBuilder.minimum,
    "where": NetworkBuilder.where,
    "masked_fill": lambda b, x, mask, value: b.where(mask, value, x),
    "dropout": lambda b, x, rate, _: b.dropout(x, rate),
    "native_dropout": lambda b, x, rate, _: b.dropout(x, rate),
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "layer_norm": _layer_norm,
    "native_layer_norm": _layer_norm,
    "_softmax": lambda b, x, axis, _: b.softmax(x, axis, log=False),
    "_log_softmax": lambda b, x, axis, _: b.softmax(x, axis, log=True),
    # Steps of layers that are spelled out.
    "abs": _formula(np.abs),
    "erf": _formula(erf),
    "log": NetworkBuilder.log,
    "log1p": _formula(np.log1p),
    "pow": _formula(np.power),
    "sqrt": _formula(np.sqrt),
    "rsqrt": _formula(lambda x: x**-0.5),
    "reciprocal": _formula(np.reciprocal),
    "gt": _formula(np.greater),
    "var": _variance,
}
