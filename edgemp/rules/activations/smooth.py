"""Smooth activations and their slopes. `above` / `below` is exp(x), or for tanh exp(2x)."""

import math

from edgemp.rules.activations.piecewise import relu
from edgemp.rules.basic.elementary import decay, decay_parts, log_one_plus, mills_ratio, normal_density
from edgemp.rules.language import Lanes, absolute, fma, reciprocal, select

_GELU_SCALE, _GELU_CUBE = math.sqrt(8 / math.pi), 0.044715


def tanh(x: Lanes) -> Lanes:
    power, rest = decay_parts(2.0 * absolute(x))
    less_one = fma(power, rest, power - 1.0)
    below = less_one * reciprocal(2.0 + less_one)
    return select(x > 0.0, -below, below)


def tanh_slope(x: Lanes, above: Lanes, below: Lanes) -> Lanes:
    return 4.0 * sigmoid_slope(x, above, below)


def sigmoid(x: Lanes) -> Lanes:
    fall = decay(absolute(x))
    return select(x > 0.0, 1.0, fall) * reciprocal(1.0 + fall)


def sigmoid_slope(x: Lanes, above: Lanes, below: Lanes) -> Lanes:
    return above * below * reciprocal((above + below) * (above + below))


def softsign(x: Lanes) -> Lanes:
    return x * reciprocal(1.0 + absolute(x))


def softsign_slope(x: Lanes) -> Lanes:
    share = reciprocal(1.0 + absolute(x))
    return share * share


def silu(x: Lanes) -> Lanes:
    return x * sigmoid(x)


def silu_slope(x: Lanes, above: Lanes, below: Lanes) -> Lanes:
    share = reciprocal(above + below)
    gate = above * share
    return fma(x * gate, below * share, gate)


def softplus(x: Lanes) -> Lanes:
    return relu(x) + log_one_plus(decay(absolute(x)))


def softplus_slope(x: Lanes, above: Lanes, below: Lanes) -> Lanes:
    return above * reciprocal(above + below)


def mish(x: Lanes) -> Lanes:
    fall = decay(absolute(x))
    rise = select(x > 0.0, fma(2.0, fall, 1.0), fall * (fall + 2.0))
    return x * rise * reciprocal(fma(2.0, select(x > 0.0, fall * fall, 1.0), rise))


def mish_slope(x: Lanes, above: Lanes, below: Lanes) -> Lanes:
    rise = above * fma(2.0, below, above)
    share = reciprocal(fma(2.0 * below, below, rise))
    return share * fma(4.0 * below * below * share * x, above * (above + below), rise)


def gelu(x: Lanes) -> Lanes:
    tail = normal_density(x) * mills_ratio(absolute(x))
    return x * select(x > 0.0, 1.0 - tail, tail)


def gelu_slope(x: Lanes) -> Lanes:
    density = normal_density(x)
    tail = density * mills_ratio(absolute(x))
    return fma(x, density, select(x > 0.0, 1.0 - tail, tail))


def gelu_tanh(x: Lanes) -> Lanes:
    return x * sigmoid(x * fma(_GELU_SCALE * _GELU_CUBE * x, x, _GELU_SCALE))


def gelu_tanh_slope(x: Lanes) -> Lanes:
    bend = _GELU_SCALE * _GELU_CUBE * x * x
    fall = decay(absolute(x) * (bend + _GELU_SCALE))
    share = reciprocal(1.0 + fall)
    return share * fma(fall * share * x, fma(3.0, bend, _GELU_SCALE), select(x > 0.0, 1.0, fall))
