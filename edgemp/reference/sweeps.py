"""The forward and backward sweeps, for many rows at once.

Each layer's function takes means and variances (n, width). It returns those of its result, and a way back: a function
from the outputs' slopes A and curvatures B (n, k, width) after the layer, to those before it and the covariance that
the layer adds. docs/methods.md has the formulas, with the same letters.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edgemp.graph import structure
from edgemp.graph.layers import Activation, Add, Concat, Dense, Dropout, LayerNorm, Node, Scale, Slice
from edgemp.graph.network import Network
from edgemp.graph.structure import DroqBlock
from edgemp.methods import Traits
from edgemp.reference.quadrature import activation_moments
from edgemp.support.arrays import Float64

Back = Callable[[Float64, Float64], tuple[Float64, Float64, Float64 | float]]
Step = tuple[Float64, Float64, Back]


class Moments(NamedTuple):
    mean: Float64
    covariance: Float64
    jacobian: Float64


class Sweep:
    """The forward sweep, with what the backward sweep needs. `masks` fixes some dropouts' factors."""

    def __init__(self, network: Network, traits: Traits, x: Float64, v: Float64, masks: dict[Node, Float64]) -> None:
        self._network, self._traits = network, traits
        self.means, self.variances = {network.input: x}, {network.input: v}
        self.shares: dict[Node, Float64] = {}
        """After `moments`: what each layer's own noise adds to the outputs' variances."""
        self._steps: list[tuple[Node, tuple[Node, ...], Back]] = []
        blocks = structure.droq_blocks(network, next(iter(masks), None)) if traits.correlated else {}
        for node in network.nodes[1:]:
            if node in blocks and node is not blocks[node].activation:
                continue
            sources = blocks[node].dropout.sources if node in blocks else node.sources
            m, v = (np.hstack([known[source] for source in sources]) for known in (self.means, self.variances))
            if node in blocks:
                step = _droq(blocks[node], m, v)
            else:
                step = _scale(masks[node], m, v) if node in masks else _step(node, m, v)
            self.means[node], self.variances[node], back = step
            self._steps.append((node, sources, back))

    def moments(self) -> Moments:
        """The covariance leaves out the inputs' own share, except for `diagonal`."""
        network, output = self._network, self._network.output
        rows, k = self.means[output].shape
        pending = {node: np.zeros((2, rows, k, node.width)) for node in network.nodes}
        pending[output][0] = np.eye(k)
        covariance = np.zeros((rows, k, k))
        for node, sources, back in reversed(self._steps):
            slopes, curvatures = pending.pop(node)
            *before, added = back(slopes, curvatures)
            covariance += added
            self.shares[node] = np.diagonal(np.broadcast_to(added, covariance.shape), axis1=1, axis2=2)
            start = 0
            for source in sources:
                pending[source][0] += before[0][..., start : start + source.width]
                if self._traits.skewed:
                    pending[source][1] += before[1][..., start : start + source.width]
                start += source.width
        if not self._traits.correlated:
            covariance = self.variances[output][:, None] * np.eye(k)
        return Moments(self.means[output], covariance, pending[network.input][0])


def _step(node: Node, m: Float64, v: Float64) -> Step:
    """Several sources come side by side."""
    match node:
        case Dense():
            w = node.weight.astype(np.float64)
            return m @ w.T + node.bias, v @ (w**2).T, lambda a, b: (a @ w, b @ w**2, 0)
        case Scale():
            mean, variance, back = _scale(node.scale.astype(np.float64), m, v)
            return mean + node.shift, variance, back
        case Dropout():
            return _dropout(node.rate, m, v)
        case Activation():
            e, g, h, r = activation_moments(node, m, v)
            return e, g**2 * v + r, lambda a, b: (a * _row(g), a * _row(h) + b * _row(g**2), _outer(a, r))
        case LayerNorm():
            return _layer_norm(node, m, v)
        case Add():
            n = node.width
            return m[:, :n] + m[:, n:], v[:, :n] + v[:, n:], lambda a, b: (np.tile(a, 2), np.tile(b, 2), 0)
        case Concat():
            return m, v, lambda a, b: (a, b, 0)
        case Slice():
            part, margins = slice(node.start, node.stop), ((0, 0), (0, 0), (node.start, m.shape[1] - node.stop))
            return m[:, part], v[:, part], lambda a, b: (np.pad(a, margins), np.pad(b, margins), 0)
    raise NotImplementedError(node)


def _row(values: Float64) -> Float64:
    return values[:, None]


def _outer(slopes: Float64, noise: Float64) -> Float64:
    return (slopes * _row(noise)) @ slopes.swapaxes(1, 2)


def _mean(values: Float64) -> Float64:
    return np.asarray(values.mean(-1, keepdims=True))


def _scale(factors: Float64, m: Float64, v: Float64) -> Step:
    return m * factors, v * factors**2, lambda a, b: (a * factors, b * factors**2, 0)


def _dropout(p: float, m: Float64, v: Float64) -> Step:
    power = m**2 + v
    q = p / (1 - p) * power
    c = -(1 - 2 * p) / (2 * (1 - p)) * m * (m**2 + 3 * v) / np.where(power > 0, power, 1)
    return m, v + q, lambda a, b: (a, b / (1 - p), _outer(a + _row(c) * b, q))


def _expected_spread(norm: LayerNorm, m: Float64, v: Float64) -> Float64:
    return _mean((m - _mean(m)) ** 2) + _mean(v) * (1 - 1 / norm.width) + norm.epsilon


def _layer_norm(norm: LayerNorm, m: Float64, v: Float64) -> Step:
    n, spread = norm.width, np.sqrt(_expected_spread(norm, m, v))
    u, k = (m - _mean(m)) / spread, norm.gain / spread
    through_statistics = (_mean(v) + 2 * u * _mean(u * v) + u**2 * _mean(u**2 * v)) / n
    variance = k**2 * np.maximum(v * (1 - 2 * (1 + u**2) / n) + through_statistics, 0)

    def back(a: Float64, b: Float64) -> tuple[Float64, Float64, float]:
        a = a * _row(k)
        return a - _mean(a) - _row(u) * _mean(a * _row(u)), b * _row(k**2), 0

    return norm.gain * u + norm.shift, variance, back


def _droq(block: DroqBlock, m: Float64, v: Float64) -> Step:
    p, norm = block.dropout.rate, block.norm
    mu, r2 = _mean(m), _expected_spread(norm, *_dropout(p, m, v)[:2])
    k, mk, vk = norm.gain / np.sqrt(r2), m / (1 - p), v / (1 - p) ** 2
    e1, g1, h1, r1 = activation_moments(block.activation, k * (mk - mu) + norm.shift, k**2 * vk)
    e0, g0, _, _ = activation_moments(block.activation, norm.shift - k * mu, np.zeros_like(v))
    jump, linear = e1 - e0, g1**2 * k**2 * vk

    def back(a: Float64, b: Float64) -> tuple[Float64, Float64, Float64]:
        by_centre = -_mean(a * _row(k * ((1 - p) * g1 + p * g0)))
        by_spread = -_mean(a * _row(k * ((1 - p) * g1 * (mk - mu) - p * g0 * mu) / (2 * r2)))
        j = a * _row(jump) - b * _row(jump**2) * (1 - 2 * p) / 2
        j += by_centre * _row(mk) + by_spread * _row(mk**2 + vk - 2 * mu * mk)
        added = _outer(j, np.full_like(m, p * (1 - p))) + _outer(a, (1 - p) * (r1 + p * linear))
        return a * _row(k * g1) + by_centre + 2 * by_spread * _row(mk - mu), a * _row(k**2 * h1 / (1 - p)), added

    return (1 - p) * e1 + p * e0, (1 - p) * (linear + r1 + p * jump**2), back
