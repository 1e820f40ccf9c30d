"""PyTorch's operations, in the builder's terms. A converter takes the builder, then the schema's arguments.

An operation that PyTorch defines in terms of others, such as `relu6` or `flatten`, needs no entry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from edgemp.importers import refusals
from edgemp.importers.building import feature_maps
from edgemp.importers.building.builder import NetworkBuilder, Reduction
from edgemp.importers.building.functions import COMMON, apply, elu, formula, hard_sigmoid, where
from edgemp.importers.building.wiring import Value
from edgemp.importers.refusals import Unsupported
from edgemp.importers.torch.recording import recurrent

Converter = Callable[..., Value | tuple[Value, ...]]

# These only move numbers about or add constants. Each lists the arguments that hold those numbers.
MOVES = {
    **dict.fromkeys(("cat", "stack"), ("tensors",)),
    **dict.fromkeys(("clone", "_unsafe_view", "repeat", "flip", "roll", "index", "index_select", "gather"), ("self",)),
    **dict.fromkeys(("tril", "triu", "diag_embed", "constant_pad_nd", "index_fill"), ("self",)),
    **{f"{kind}_pad{rank}d": ("self",) for kind in ("reflection", "replication") for rank in (1, 2)},
    **{
        f"{kind}{rank}d": ("self", "input")
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2)
    },
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col"), ("self",)),
    **dict.fromkeys(("copy", "slice_scatter", "select_scatter", "scatter"), ("self", "src")),
    "index_copy": ("self", "source"),
    "index_put": ("self", "values"),
}

# These take only the shape of their argument.
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}

# A mask may be made of these draws. Each takes a uniform draw, and the arguments by name.
DRAWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda u, **_: u),
    **dict.fromkeys(("randint", "randint_like"), lambda u, high, low=0, **_: np.floor(low + (high - low) * u)),
    "uniform": lambda u, to, **rest: rest["from"] + (to - rest["from"]) * u,
    "bernoulli": lambda u, **rest: u < rest.get("p", rest["self"]),
    "binomial": lambda u, count, prob, **_: where(count == 1, u < prob, u),
}


def converted(b: NetworkBuilder, x: Value, old: torch.dtype, new: torch.dtype | None) -> Value:
    if new in (None, old) or old == torch.bool or (new and new.is_floating_point):
        return x
    if new == torch.bool:
        return formula(np.not_equal)(b, x, 0)
    raise Unsupported(refusals.WHOLE_NUMBERS)


def _divide(left: Any, right: Any, rounding: str | None = None) -> Any:
    return left / right if rounding is None else apply(rounding, left / right)


def _softplus(x: Any, beta: float, threshold: float) -> Any:
    if threshold < 10:
        raise Unsupported(f"its threshold of {threshold} puts a step in it. Use the default of 20.")
    return apply("softplus", x * beta) / beta


def _logit(x: Any, epsilon: float | None) -> Any:
    x = x if epsilon is None else apply("clip", x, epsilon, 1 - epsilon)
    return np.log(x) - np.log1p(-x)


def _glu(b: NetworkBuilder, x: Value, axis: int) -> Value:
    values, gates = (x.moved(np.take, half, axis) for half in np.split(np.arange(x.shape[axis]), 2))
    return b.multiply(values, b.activation("sigmoid", gates))


def _cross(b: NetworkBuilder, x: Value, y: Value, axis: int) -> Value:
    (x1, y1), (x2, y2) = ([each.moved(np.roll, -turn, axis) for each in (x, y)] for turn in (1, 2))
    return b.subtract(b.multiply(x1, y2), b.multiply(x2, y1))


def _scaled_product(b: NetworkBuilder, c: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    return b.add(b.multiply(b.matmul(x, y), alpha), b.multiply(c, beta))


def _bilinear(b: NetworkBuilder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    matrices = b.dense(x, weight.transposed().reshaped(-1, x.shape[-1])).reshaped(*x.shape[:-1], -1, y.shape[-1])
    return b.add(b.matmul(matrices, y[..., None])[..., 0], bias or 0)


def _convolution(b: NetworkBuilder, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    stride, padding, dilation, is_transposed, _, groups = settings[:6]
    if is_transposed:
        raise Unsupported(refusals.TRANSPOSED)
    margins = _margins(padding, len(x.shape) - 2)
    return b.convolution(x, weight, bias, groups, margins, stride=stride, dilation=dilation)


def _max_pool(rank: int, b: NetworkBuilder, x: Value, *settings: Any) -> Value:
    kernel, stride, padding, dilation, ceil_mode = settings
    steps = {"stride": stride or kernel, "dilation": dilation, "ceil_mode": ceil_mode}
    return feature_maps.pooled(b, x, "max", _per_axis(kernel, rank), _margins(padding, rank), **steps)


def _average_pool(rank: int, b: NetworkBuilder, x: Value, *settings: Any) -> Value:
    kernel, stride, padding, ceil_mode, count_padding, *divisor = settings
    if any(divisor):
        raise Unsupported("divisor_override is not supported. Multiply the plain average by a constant.")
    steps = {"stride": stride or kernel, "ceil_mode": ceil_mode, "count_padding": count_padding}
    return feature_maps.pooled(b, x, "mean", _per_axis(kernel, rank), _margins(padding, rank), **steps)


def _adaptive_pool(kind: str, rank: int, b: NetworkBuilder, x: Value, target: list[int]) -> Value:
    return feature_maps.adaptively_pooled(b, x, kind, _per_axis(target, rank))


def _per_axis(values: int | list[int], rank: int) -> list[int]:
    return list(map(int, np.broadcast_to(values, rank)))


def _margins(padding: int | list[int], rank: int) -> list[tuple[int, int]]:
    return [(each, each) for each in _per_axis(padding, rank)]


def _instance_norm(b: NetworkBuilder, x: Value, gain: Value, shift: Value, *settings: Any) -> Value:
    mean, variance, _, _, epsilon, _ = settings
    if mean is None:
        return b.group_norm(x, x.shape[1], gain, shift, epsilon)
    return b.batch_norm(x, mean, variance, gain, shift, epsilon)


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


def _rms_norm(b: NetworkBuilder, x: Value, shape: list[int], gain: Value | None, epsilon: float | None) -> Value:
    epsilon = float(np.finfo(np.float32).eps) if epsilon is None else epsilon
    return b.layer_norm(x, -len(shape), gain, None, epsilon, centred=False)


def _reduced(reduction: Reduction, b: NetworkBuilder, x: Value, axes: Any = None, keep: bool = False, *_: Any) -> Value:
    return b.reduced(x, [axes] if isinstance(axes, int) else axes if isinstance(axes, list) else None, keep, reduction)


def _extreme(of_two: Converter, of_a_row: Reduction) -> Converter:
    return lambda b, x, *rest: (of_two if Value in map(type, rest) else partial(_reduced, of_a_row))(b, x, *rest)


def _length(b: NetworkBuilder, x: Value, order: float | None = 2, *rest: Any) -> Value:
    return _reduced(partial(NetworkBuilder.lengths, order=2 if order is None else order), b, x, *rest)


def _spread(b: NetworkBuilder, x: Value, axes: Any, correction: float | None, keep: bool, power: float) -> Value:
    variances = partial(NetworkBuilder.variances, correction=1 if correction is None else correction)
    return b.power(_reduced(variances, b, x, axes, keep), power)


def _spread_and_mean(b: NetworkBuilder, x: Value, axes: Any, correction: Any, keep: bool, power: float) -> Any:
    return _spread(b, x, axes, correction, keep, power), _reduced(NetworkBuilder.means, b, x, axes, keep)


_AS_IN_NUMPY = ("expm1", "exp2", "log1p", "log2", "log10", "logaddexp", "hypot", "trunc", "remainder", "fmod")
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_AS_IN_NUMPY, "floor_divide", "deg2rad", "rad2deg", "maximum", "minimum")},
    **{
        f"{kind}_{name}": getattr(np, f"logical_{name}")
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    **{"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal},
    **{"eq": np.equal, "ne": np.not_equal, "atan2": np.arctan2, "sgn": np.sign},
    "add": lambda x, y, alpha: x + y * alpha,
    "sub": lambda x, y, alpha: x - y * alpha,
    "rsub": lambda x, y, alpha: y - x * alpha,
    "div": _divide,
    "addcmul": lambda c, x, y, factor: c + x * y * factor,
    "addcdiv": lambda c, x, y, factor: c + x / y * factor,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "round": lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals,
    "heaviside": lambda x, at_zero: (x > 0) + (x == 0) * at_zero,
    "rsqrt": lambda x: x**-0.5,
    "logit": _logit,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "nan_to_num": lambda x, *_: x,  # Where it would act, the bundle's status says so.
    **dict.fromkeys(("clamp", "hardtanh"), partial(apply, "clip")),
    **{"clamp_min": np.maximum, "clamp_max": np.minimum},
    **dict.fromkeys(("leaky_relu", "_prelu_kernel"), partial(apply, "leaky_relu")),
    "silu": partial(apply, "silu"),
    "gelu": lambda x, approximate: apply("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "elu": elu,
    "celu": lambda x, alpha: elu(x, alpha, input_scale=1 / alpha),
    "softplus": _softplus,
    "log_sigmoid": lambda x: _softplus(x, -1, 20),
    "hardsigmoid": hard_sigmoid,
    "threshold": lambda x, threshold, value: where(x > threshold, x, value),
    "softshrink": lambda x, limit: np.maximum(x - limit, 0) + where(x < -limit, x + limit, 0),
    "hardshrink": lambda x, limit: where(abs(x) > limit, x, 0),
}

CONVERTERS: dict[str, Converter] = {
    **COMMON,
    **recurrent.CONVERTERS,
    **{name: formula(function) for name, function in _FORMULAS.items()},
    "fill": lambda b, x, value: Value.of(value).broadcast(x.shape),
    "zero": lambda b, x: Value.of(0).broadcast(x.shape),
    "glu": _glu,
    "linalg_cross": _cross,
    "linear": NetworkBuilder.dense,
    **dict.fromkeys(("matmul", "mm", "mv", "dot", "bmm"), NetworkBuilder.matmul),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _scaled_product),
    "bilinear": _bilinear,
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "sum": partial(_reduced, NetworkBuilder.sums),
    "mean": partial(_reduced, NetworkBuilder.means),
    "prod": partial(_reduced, NetworkBuilder.products),
    "amax": partial(_reduced, NetworkBuilder.maxima),
    "amin": partial(_reduced, NetworkBuilder.minima),
    "any": partial(_reduced, lambda b, rows: b.maxima(formula(np.not_equal)(b, rows, 0))),
    "all": partial(_reduced, lambda b, rows: b.minima(formula(np.not_equal)(b, rows, 0))),
    "logsumexp": partial(_reduced, NetworkBuilder.log_sum_exps),
    "max": _extreme(NetworkBuilder.maximum, NetworkBuilder.maxima),
    "min": _extreme(NetworkBuilder.minimum, NetworkBuilder.minima),
    "cumsum": lambda b, x, axis, _: b.running_sums(x, axis),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _length),
    "cdist": lambda b, x, y, order, _: _length(b, b.subtract(x[..., None, :], y[..., None, :, :]), order, -1),
    "var": partial(_spread, power=1),
    "std": partial(_spread, power=0.5),
    "var_mean": partial(_spread_and_mean, power=1),
    "std_mean": partial(_spread_and_mean, power=0.5),
    **dict.fromkeys(("dropout", "native_dropout"), lambda b, x, rate, _: b.dropout(x, rate)),
    "feature_dropout": lambda b, x, rate, _: feature_maps.channel_dropout(b, x, rate),
    **{f"max_pool{rank}d{end}": partial(_max_pool, rank) for rank in (1, 2) for end in ("", "_with_indices")},
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (1, 2)},
    **{f"adaptive_max_pool{rank}d": partial(_adaptive_pool, "max", rank) for rank in (1, 2)},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, "mean", rank) for rank in (1, 2)},
    "_adaptive_avg_pool2d": partial(_adaptive_pool, "mean", 2),
    "instance_norm": _instance_norm,
    **dict.fromkeys(("batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(("layer_norm", "native_layer_norm"), _layer_norm),
    "rms_norm": _rms_norm,
    "group_norm": lambda b, x, groups, gain, shift, epsilon, _: b.group_norm(x, groups, gain, shift, epsilon),
    "_softmax": lambda b, x, axis, _: b.softmax(x, axis, log=False),
    "_log_softmax": lambda b, x, axis, _: b.softmax(x, axis, log=True),
}
