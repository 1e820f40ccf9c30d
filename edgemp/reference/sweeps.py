"""The forward and backward sweeps, for many rows at once.

Each layer's function takes means and variances (n, width). It returns those of its result, and a way back: a function
from the outputs' slopes A and curvatures B (n, k, width) after the layer, to those before it and the covariance that
the layer adds. docs/methods.md has the formulas, with the same letters.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import numpy as np
from typing_extensions import assert_never

from edgemp.graph import layers, structure
from edgemp.graph.coupling import coupling
from edgemp.graph.layers import LayerNorm, Node, as_layer
from edgemp.graph.network import Network
from edgemp.graph.pooling import Pooling
from edgemp.graph.stages import swept_cell
from edgemp.graph.structure import DroqBlock
from edgemp.methods import Traits
from edgemp.reference import feature_maps
from edgemp.reference.sampling import apply, by_leaf, kept_steps, next_states, time_steps
from edgemp.reference.unitwise import curve_moments, formula_slopes, pair_moments
from edgemp.support.arrays import Float64

Back = Callable[[Float64, Float64], tuple[Float64, Float64, Float64 | float]]
Step = tuple[Float64, Float64, Back]


class Moments(NamedTuple):
    mean: Float64
    covariance: Float64
    jacobian: Float64


class Sweep:
    """It runs the forward sweep, and keeps what the backward sweep needs.

    `masks` fixes some dropouts' factors, row by row. `points` has a tail's values (n, points, width) by node.
    `x` and `v` hold the network's leaves side by side. No curvature reaches the `flat` nodes.
    """

    def __init__(
        self,
        network: Network,
        traits: Traits,
        x: Float64,
        v: Float64,
        masks: dict[Node, Float64],
        points: dict[Node, Float64] | None = None,
        flat: Container[Node] = (),
    ) -> None:
        self._flat = flat
        self._network, self._traits, self._points = network, traits, points or {}
        self._pooling = partial(Pooling.of, network, known=masks)
        self.means, self.variances = by_leaf(network, x), by_leaf(network, v)
        self.shares: dict[Node, Float64] = {}
        """After `moments`, this holds what each layer's own noise adds to the outputs' variances."""
        self._steps: dict[Node, tuple[tuple[Node, ...], Back]] = {}
        blocks = structure.droq_blocks(network, next(iter(masks), None)) if traits.correlated else {}
        for node in network.nodes[len(network.leaves) :]:
            if node in blocks and node is not blocks[node].activation:
                continue
            sources = blocks[node].dropout.sources if node in blocks else node.sources
            if isinstance(node, layers.Pool):
                sources = (self._pooling(node).source,)
            m, v = (np.hstack([known[source] for source in sources]) for known in (self.means, self.variances))
            if node in blocks:
                step = _droq(blocks[node], m, v)
            else:
                step = _scale(masks[node], m, v) if node in masks else self._step(node, m, v)
            self.means[node], self.variances[node], back = step
            self._steps[node] = sources, back

    def moments(self) -> Moments:
        """The covariance leaves out the inputs' own share, except for `diagonal`."""
        output = self._network.output
        identity = np.eye(output.width)
        covariance, jacobian = self.pulled_back([(output, identity)])
        if not self._traits.correlated:
            covariance = self.variances[output][:, None] * identity
        return Moments(self.means[output], covariance, jacobian)

    def pulled_back(self, seeds: list[tuple[Node, Float64]]) -> tuple[Float64, Float64]:
        """From slopes at some nodes, return the covariance that the layers add, and the slopes in the leaves."""
        network = self._network
        rows, k = len(self.means[network.input]), seeds[0][1].shape[-2]
        pending = {node: np.zeros((2, rows, k, node.width)) for node in network.nodes}
        for node, slopes in seeds:
            pending[node][0] += slopes
        covariance = np.zeros((rows, k, k))
        for node, (sources, back) in reversed(self._steps.items()):
            slopes, curvatures = pending.pop(node)
            *before, added = back(slopes, curvatures)
            covariance += added
            self.shares[node] = np.diagonal(np.broadcast_to(added, covariance.shape), axis1=1, axis2=2)
            start = 0
            for source in sources:
                pending[source][0] += before[0][..., start : start + source.width]
                if self._traits.skewed and source not in self._flat:
                    pending[source][1] += before[1][..., start : start + source.width]
                start += source.width
        return covariance, np.concatenate([pending[leaf][0] for leaf in network.leaves], -1)

    def _step(self, node: Node, m: Float64, v: Float64) -> Step:
        """Several sources come side by side."""
        n = node.width
        match layer := as_layer(node):
            case layers.Dense():
                w = layer.weight.astype(np.float64)
                return m @ w.T + layer.bias, v @ layer.variance_weight.T, lambda a, b: (a @ w, b @ w**2, 0)
            case layers.Scale():
                mean, variance, back = _scale(layer.scale.astype(np.float64), m, v)
                return mean + layer.shift, variance, back
            case layers.Convolution():
                return _convolution(layer, m, v)
            case layers.Pool():
                return _pool(self._pooling(layer), m, v)
            case layers.Gather():
                index = layer.index()
                before = partial(feature_maps.taken_back, index=index, width=layer.source.width)
                return apply(layer, m), feature_maps.taken(v, index), lambda a, b: (before(a), before(b), 0)
            case layers.Dropout(drops_channels=True):
                return _channel_dropout(layer, m, v)
            case layers.Dropout():
                return _dropout(layer.rate, m, v)
            case layers.Activation() | layers.Formula(is_curve=True):
                e, g, h, r = curve_moments(layer, m, v)
                return _expansion(e, [g], h, r, v)
            case layers.Formula():
                sources, none = np.hsplit(m, len(layer.sources)), np.zeros((len(m), n))
                return _expansion(apply(layer, *sources), formula_slopes(layer, *sources), none, none, v)
            case layers.Operation():
                c = self._covariance(layer)
                e, slopes, h, r = pair_moments(layer.kind, m[:, :n], m[:, n:], v[:, :n], v[:, n:], c)
                return _expansion(e, slopes, h, r, v, 2 * slopes[0] * slopes[1] * c)
            case layers.LayerNorm():
                return _layer_norm(layer, m, v)
            case layers.Add():
                return m[:, :n] + m[:, n:], v[:, :n] + v[:, n:], lambda a, b: (np.tile(a, 2), np.tile(b, 2), 0)
            case layers.Recurrence():
                return _recurrence(layer, m, v)
            case layers.Input() | layers.State() | layers.Concat():
                return m, v, lambda a, b: (a, b, 0)
            case layers.Slice():
                part, margins = slice(layer.start, layer.stop), ((0, 0), (0, 0), (layer.start, m.shape[1] - layer.stop))
                return m[:, part], v[:, part], lambda a, b: (np.pad(a, margins), np.pad(b, margins), 0)
            case layers.Softmax():
                return self._softmax(layer, m, v)
            case layers.Ensemble():
                raise TypeError("A sweep takes one member at a time.")
            case _:
                assert_never(layer)

    def _covariance(self, pair: Node) -> Float64:
        found, c = coupling(self._network, pair), _row(np.zeros_like(self.means[pair.source]))
        for origin, weights in found.weights.items():
            c += _row(self.variances[origin] @ weights.T)
        for gate in found.gates:
            c = self._steps[gate][1](c, np.zeros_like(c))[0]
        return c[:, 0]

    def _softmax(self, layer: layers.Softmax, m: Float64, v: Float64) -> Step:
        """A softmax is always in a tail, whose points give the moments. Its slopes are averaged over them."""
        shares = apply(layer, self._points.get(layer.source, _row(m)))
        if layer.log:
            slopes = np.eye(layer.width) - np.exp(shares).mean(1, keepdims=True)
        else:
            slopes = np.eye(layer.width) * _row(shares.mean(1)) - shares.swapaxes(1, 2) @ shares / shares.shape[1]
        return apply(layer, m), v, lambda a, b: (a @ slopes, b, 0)


def _row(values: Float64) -> Float64:
    return values[:, None]


def _outer(slopes: Float64, noise: Float64) -> Float64:
    return (slopes * _row(noise)) @ slopes.swapaxes(1, 2)


def _scatter(slopes: Float64) -> Float64:
    return slopes @ slopes.swapaxes(1, 2)


def _mean(values: Float64) -> Float64:
    return np.asarray(values.mean(-1, keepdims=True))


def _scale(factors: Float64, m: Float64, v: Float64) -> Step:
    by_row = factors[..., None, :]
    return m * factors, v * factors**2, lambda a, b: (a * by_row, b * by_row**2, 0)


def _dropout(p: float, m: Float64, v: Float64) -> Step:
    power = m**2 + v
    q = p / (1 - p) * power
    c = -(1 - 2 * p) / (2 * (1 - p)) * m * (m**2 + 3 * v) / np.where(power > 0, power, 1)
    return m, v + q, lambda a, b: (a, b / (1 - p), _outer(a + _row(c) * b, q))


def _channel_dropout(layer: layers.Dropout, m: Float64, v: Float64) -> Step:
    """One mask moves many units, so the curvature in each of them says little, and is left out."""
    odds = layer.rate / (1 - layer.rate)

    def back(a: Float64, _: Float64) -> tuple[Float64, Float64, Float64]:
        d = (a * _row(m)).reshape(*a.shape[:2], -1, layer.masks).sum(2)
        return a, np.zeros_like(a), odds * (_scatter(d) + _outer(a, v))

    return m, v + odds * (m**2 + v), back


def _convolution(layer: layers.Convolution, m: Float64, v: Float64) -> Step:
    w, before = layer.weight.astype(np.float64), partial(feature_maps.convolved_back, layer)
    return apply(layer, m), feature_maps.convolved(layer, w**2, v), lambda a, b: (before(w, a), before(w**2, b), 0)


def _pool(pooling: Pooling, m: Float64, v: Float64) -> Step:
    mean, variance, slopes, noise_slopes, curvatures = feature_maps.pool_moments(pooling, m, v)
    return mean, variance, lambda a, b: (slopes(a), curvatures(a, b), _scatter(noise_slopes(a)))


def _recurrence(layer: layers.Recurrence, m: Float64, v: Float64) -> Step:
    cell, sweeps = swept_cell(layer.cell), []
    state_ends = np.cumsum([state.width for state in cell.states])
    state_mean, state_variance = np.zeros((2, len(m), state_ends[-1]))
    for mean, variance in zip(time_steps(layer, m), time_steps(layer, v), strict=True):
        sweeps.append(Sweep(cell, Traits(), np.hstack([mean, state_mean]), np.hstack([variance, state_variance]), {}))
        state_mean, state_variance = next_states(cell, sweeps[-1].means), next_states(cell, sweeps[-1].variances)

    def back(a: Float64, _: Float64) -> tuple[Float64, Float64, Float64]:
        by_time = time_steps(layer, a) if layer.every_step else [0 * a] * (layer.length - 1) + [a]
        later, covariance = np.zeros((*a.shape[:2], state_ends[-1])), np.zeros((*a.shape[:2], a.shape[1]))
        before: list[Float64] = []
        for sweep, own in zip(sweeps[::-1], by_time[::-1], strict=True):
            seeds = zip(cell.updates.values(), np.split(later, state_ends[:-1], -1), strict=True)
            added, slopes = sweep.pulled_back([(cell.output, own), *seeds])
            by_input, later = np.split(slopes, [cell.input.width], -1)
            before.append(by_input)
            covariance += added
        slopes = np.concatenate(before if layer.reverse else before[::-1], -1)
        return slopes, np.zeros_like(slopes), covariance

    means, variances = [each.means[cell.output] for each in sweeps], [each.variances[cell.output] for each in sweeps]
    return kept_steps(layer, means), kept_steps(layer, variances), back


def _expansion(
    e: Float64, slopes: list[Float64], h: Float64, r: Float64, v: Float64, shared: Float64 | float = 0
) -> Step:
    """Sweep a unit-wise layer with a slope in each source. `shared` is what their covariance adds to the variance."""
    count, g = len(slopes), np.hstack(slopes)

    def back(a: Float64, b: Float64) -> tuple[Float64, Float64, Float64]:
        return np.tile(a, count) * _row(g), np.tile(a * _row(h), count) + np.tile(b, count) * _row(g**2), _outer(a, r)

    return e, np.maximum(sum(np.hsplit(g**2 * v, count)) + shared, 0) + r, back


def norm_statistics(norm: LayerNorm, m: Float64, v: Float64) -> tuple[Float64, Float64, Float64]:
    """Return the centre, the expected divisor R, and the Q² with which R grows by the fraction d(spread²) / 2Q²."""
    mu = norm.centred * _mean(m)
    spread = np.sqrt(_mean((m - mu) ** 2) + _mean(v) * (1 - norm.centred / norm.width) + norm.epsilon)
    divisor = np.maximum(spread + norm.margin, norm.floor)
    return mu, divisor, np.where((spread > 0) & (divisor > norm.floor), spread * divisor, np.inf)


def _layer_norm(norm: LayerNorm, m: Float64, v: Float64) -> Step:
    n, centred, (mu, divisor, q2) = norm.width, norm.centred, norm_statistics(norm, m, v)
    u, k = (m - mu) / np.sqrt(q2), norm.gain / divisor
    through_statistics = (centred * (_mean(v) + 2 * u * _mean(u * v)) + u**2 * _mean(u**2 * v)) / n
    variance = k**2 * np.maximum(v * (1 - 2 * (centred + u**2) / n) + through_statistics, 0)

    def back(a: Float64, b: Float64) -> tuple[Float64, Float64, float]:
        a = a * _row(k)
        return a - centred * _mean(a) - _row(u) * _mean(a * _row(u)), b * _row(k**2), 0

    return k * (m - mu) + norm.shift, variance, back


def _droq(block: DroqBlock, m: Float64, v: Float64) -> Step:
    p, norm = block.dropout.rate, block.norm
    mu, divisor, q2 = norm_statistics(norm, *_dropout(p, m, v)[:2])
    k, mk, vk = norm.gain / divisor, m / (1 - p), v / (1 - p) ** 2
    e1, g1, h1, r1 = curve_moments(block.activation, k * (mk - mu) + norm.shift, k**2 * vk)
    e0, g0, _, _ = curve_moments(block.activation, norm.shift - k * mu, np.zeros_like(v))
    jump, linear = e1 - e0, g1**2 * k**2 * vk

    def back(a: Float64, b: Float64) -> tuple[Float64, Float64, Float64]:
        by_centre = -norm.centred * _mean(a * _row(k * ((1 - p) * g1 + p * g0)))
        by_spread = -_mean(a * _row(k * ((1 - p) * g1 * (mk - mu) - p * g0 * mu) / (2 * q2)))
        j = a * _row(jump) - b * _row(jump**2) * (1 - 2 * p) / 2
        j += by_centre * _row(mk) + by_spread * _row(mk**2 + vk - 2 * mu * mk)
        added = _outer(j, np.full_like(m, p * (1 - p))) + _outer(a, (1 - p) * (r1 + p * linear))
        return a * _row(k * g1) + by_centre + 2 * by_spread * _row(mk - mu), a * _row(k**2 * h1 / (1 - p)), added

    return (1 - p) * e1 + p * e0, (1 - p) * (linear + r1 + p * jump**2), back
