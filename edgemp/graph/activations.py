"""What each activation function is, in float64."""

import math
from collections.abc import Callable

import numpy as np

from edgemp.support.arrays import Float64

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Float64) -> Float64:
    return np.exp(-np.logaddexp(0, -x))


# Arguments after x are the activation's parameters.
FUNCTIONS: dict[str, Callable[..., Float64]] = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
    "clip": lambda x, low, high: np.clip(x, low, high),
    "exp": lambda x: np.exp(x),
    "tanh": lambda x: np.tanh(x),
    "sigmoid": _sigmoid,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "sin": lambda x: np.sin(x),
    "cos": lambda x: np.cos(x),
    "abs": lambda x: np.abs(x),
    "square": lambda x: x * x,
}


def parameter_count(kind: str) -> int:
    return FUNCTIONS[kind].__code__.co_argcount - 1
