"""Replace a hidden layer's squared weights by two thin factors, so that variances cost far less than means.

A unit's variance is a sum of many positive terms, which a few patterns describe well.
"""

import numpy as np

from edgemp.graph.dense import Weighted
from edgemp.graph.layers import Activation, Dense, Dropout, Node
from edgemp.graph.network import Network
from edgemp.graph.structure import downstream
from edgemp.support.arrays import LARGEST_INT8, Float64, Table, values_and_scales

_RANK = 8
_LEAST_SAVING = 4
_UPDATES = 300
_ROWS = 512
_FLOOR = 0.05  # Even a quiet input is taken to carry this share of the average variance, and a flat output to matter.
_NUDGE = 0.2  # An activation's slope is averaged over this fraction of its input's spread.


def worth_factorising(network: Network) -> dict[Node, Activation]:
    """Find the layers, each with its activation.

    Dropout must spread noise over all of a layer's inputs, and a later layer must average its errors.
    """
    found: dict[Node, Activation] = {}
    for layer in [] if network.has_state else network.every(Dense):
        users = network.consumers[layer]
        while len(users) == 1 and isinstance(users[0], Dropout):
            users = network.consumers[users[0]]
        is_hidden = any(isinstance(later, Dense) for later in downstream(network, users))
        is_large = layer.weight.size >= _LEAST_SAVING * _RANK * sum(layer.weight.shape)
        is_wanted = isinstance(layer.source, Dropout) and is_hidden and is_large
        if is_wanted and len(users) == 1 and isinstance(users[0], Activation):
            found[layer] = users[0]
    return found


def factors(layer: Weighted, values: Table, activation: Activation, x: Float64) -> dict[str, Table]:
    """Fit non-negative factors by multiplicative updates, where the activation lets variance through.

    Dropout's noise follows the squares of the inputs `x`. Rows with shuffled columns keep the fit general.
    """
    random, x = np.random.default_rng(0), x[:_ROWS]
    x = np.vstack([x, random.permuted(np.resize(x, (_ROWS // 4, x.shape[1])), axis=0)])
    z = x @ layer.weight.T + layer.bias
    nudge = _NUDGE * z.std(0) + 1e-6 * np.abs(z).max() + 1e-30
    slopes = np.square((activation(z + nudge) - activation(z - nudge)) / nudge)
    variances = _relative(np.square(x), axis=1) + _FLOOR
    wanted = variances @ np.square(values, dtype=np.float64).T
    sizes = wanted.mean(0) + 1e-30  # Each output's relative error counts alike.
    first, second = _fitted(variances, wanted / sizes, _relative(slopes, axis=None) + _FLOOR, random)

    # No value that stands for a weight is rounded to 0, so no variance is lost.
    peaks = first.max(1)
    squares_in = np.maximum(np.rint(first / peaks[:, None] * LARGEST_INT8), values.any(0)).astype(np.int8)
    squares_out, scales = values_and_scales(second * peaks / LARGEST_INT8 * sizes[:, None], "int8")
    return {"squares_in": squares_in, "squares_out": squares_out, "square_scales": np.asarray(scales)}


def _relative(values: Float64, axis: int | None) -> Float64:
    return np.asarray(values / (values.mean(axis, keepdims=True) + 1e-300))


def _fitted(inputs: Table, wanted: Table, weights: Table, random: np.random.Generator) -> tuple[Table, Table]:
    """Bring inputs @ first.T @ second.T near to `wanted`, by weighted least squares."""
    inputs, weighted, weights = (each.astype(np.float32) for each in (inputs, weights * wanted, weights))
    first, second = (random.random(shape, np.float32) for shape in ((_RANK, inputs.shape[1]), (wanted.shape[1], _RANK)))
    for _ in range(_UPDATES):
        patterns = inputs @ first.T
        second *= weighted.T @ patterns / ((weights * (patterns @ second.T)).T @ patterns + 1e-30)
        found = weights * (patterns @ second.T)
        first *= (weighted @ second).T @ inputs / ((found @ second).T @ inputs + 1e-30)
        first, second = (np.maximum(each, max(1e-6 * each.max(), 1e-15)) for each in (first, second))
    return first, second
