"""Small bundles whose behaviour is known by construction. They share two shapes, so that little is compiled."""

import numpy as np

from edgemp import Bundle, reference
from edgemp.graph.layers import Activation, Dense, Dropout, Input, Scale
from edgemp.graph.network import Network

INPUTS, HIDDEN, OUTPUTS = 3, 48, 2
RATE = 0.2
QUICK_MASKS = 300
"""Ten batches of 30, which share their compiled code with the default `mc`."""


def rows(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, INPUTS)).astype(np.float32)


def bundle_of(output, **fields):
    network = Network(output)
    inputs = np.zeros((1, network.input.width))
    return Bundle("model", network, inputs, reference.plain(network, inputs), **fields)


def with_dropout(first_weight, first_bias, last_weight, last_bias, **fields):
    hidden = Dense(sources=(Input(size=INPUTS),), weight=first_weight, bias=first_bias)
    kept = Dropout(sources=(Activation(sources=(hidden,), kind="relu"),), rate=RATE)
    return bundle_of(Dense(sources=(kept,), weight=last_weight, bias=last_bias), **fields)


def healthy(last_scale=1.0, last_bias=(0, 0), **fields):
    random = np.random.default_rng(1)
    first = random.normal(size=(HIDDEN, INPUTS)), 0.5 * random.normal(size=HIDDEN)
    last = random.normal(size=(OUTPUTS, HIDDEN)) / np.sqrt(HIDDEN)
    last -= last.mean(axis=1, keepdims=True)
    return with_dropout(*first, np.reshape(last_scale, (-1, 1)) * last, last_bias, **fields)


def proportional(gain=1, **fields):
    """Every hidden unit is max(x0, 0), so the std is a fixed share of the mean, and zero where x0 < 0."""
    first = np.tile([1.0, 0, 0], (HIDDEN, 1))
    return with_dropout(first, np.zeros(HIDDEN), np.full((OUTPUTS, HIDDEN), gain / HIDDEN), np.zeros(OUTPUTS), **fields)


def with_variance_head():
    """The second output is positive, and varies with the input in another way than the first one's dropout does."""
    first, last = healthy().network.every(Dense)
    last_weight = np.stack([last.weight[0], np.eye(HIDDEN)[0]])
    return with_dropout(first.weight, first.bias, last_weight, [0, 0.05], output_names=("value", "spread"))


def two_saturating_layers(**fields):
    """No dropout. It is linear under slight sensor noise, and far from linear under heavy noise."""
    random = np.random.default_rng(2)
    node = Input(size=INPUTS)
    for width in (16, OUTPUTS):
        weight = random.normal(size=(width, node.width)) / np.sqrt(node.width)
        node = Activation(sources=(Dense(sources=(node,), weight=weight, bias=np.zeros(width)),), kind="tanh")
    return bundle_of(node, **fields)


def rescaled(bundle, scale, shift):
    output = Scale(sources=(bundle.network.output,), scale=np.full(OUTPUTS, scale), shift=np.full(OUTPUTS, shift))
    return bundle_of(output)


def exact_moments(bundle, inputs):
    """For `with_dropout` networks, whose outputs are linear in the mask."""
    first, last = bundle.network.every(Dense)
    hidden = np.maximum(inputs.astype(np.float64) @ first.weight.T + first.bias, 0)
    return hidden @ last.weight.T + last.bias, RATE / (1 - RATE) * hidden**2 @ last.weight.T**2


def observed(bundle, inputs, scale, noise, seed=0):
    """True values whose variance is scale * dropout's + noise."""
    mean, variance = exact_moments(bundle, inputs)
    return np.random.default_rng(seed).normal(mean, np.sqrt(scale * variance + noise))
