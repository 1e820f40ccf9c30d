"""Estimate how the noise at one position of a feature map correlates with the noise at others.

A sweep carries no covariances, but a pool needs them. They are estimated here once, for all inputs and channels alike.
"""

import numpy as np

from edgemp.graph.layers import Convolution, Dense, Dropout, Node, Operation, Pool
from edgemp.graph.network import Network
from edgemp.graph.structure import downstream, upstream
from edgemp.support.arrays import Float64

_DISTANCES = np.arange(64)
"""Positions that are further apart have the correlation of the last."""
_INDEPENDENT = np.array([_DISTANCES == 0] * 2, np.float64)


def noisy_layers_up_to(network: Network, last: Node) -> list[Node]:
    """List the layers that carry dropout's noise to `last`, or the sensors' noise if no dropout comes ahead."""
    ahead = upstream([last])
    noisy = ahead & downstream(network, network.every(Dropout)) or ahead
    return [node for node in network.nodes if node in noisy]


def moves_whole_maps(node: Node) -> bool:
    return isinstance(node, Dense) or (isinstance(node, Dropout) and node.drops_channels)


def correlations(layers: list[Node]) -> Float64:
    """Return the correlation at each distance after the last of the `layers`, in a row for each axis."""
    found: dict[Node, Float64] = {}
    for node in layers:
        sources = [found[source] for source in node.sources if source in found] or [_INDEPENDENT]
        # A gate that is pooled from a whole map has little noise beside that of the map which it multiplies.
        before = np.min(sources, axis=0) if isinstance(node, Operation) else np.mean(sources, axis=0)
        if isinstance(node, Dense):
            found[node] = np.ones_like(before)
        elif moves_whole_maps(node):  # The mask moves both a channel's mean and what varies about that mean.
            found[node] = (1 + _INDEPENDENT) / 2
        elif isinstance(node, Dropout):  # Its own noise is taken to equal that which it is given.
            found[node] = (before + _INDEPENDENT) / 2
        elif isinstance(node, Convolution):
            sizes = np.linalg.norm(node.weight.astype(np.float64), axis=1, keepdims=True)
            kernels = (node.weight / np.where(sizes > 0, sizes, 1)).reshape(node.channels, *node.kernel, -1)
            found[node] = _filtered(before, kernels, node.stride, node.dilation)
        elif isinstance(node, Pool):
            stride = node.size[0] // node.output_size[0], node.size[1] // node.output_size[1]
            found[node] = _filtered(before, np.ones((1, *node.window_size, 1)), stride, node.dilation)
        else:
            found[node] = before
    return found[layers[-1]]


def variance_of_sum(by_distance: Float64, count: int) -> float:
    """Return the variance of the sum of `count` neighbours, as a multiple of the sum of their variances."""
    distances = np.arange(1, count)
    return max(0.0, 1 + 2 * float((1 - distances / count) @ by_distance.take(distances, mode="clip")))


def _filtered(before: Float64, kernels: Float64, stride: tuple[int, int], dilation: tuple[int, int]) -> Float64:
    """`kernels` has the shape (outputs, height, width, inputs)."""
    after = []
    for axis, by_distance in enumerate(before):
        taps = kernels.shape[1 + axis]
        power = np.abs(np.fft.rfft(kernels, 2 * taps, axis=1 + axis)) ** 2
        shifts = np.arange(1 - taps, taps)
        overlaps = np.fft.irfft(np.moveaxis(power, 1 + axis, 0).sum((1, 2, 3)))[shifts]
        apart = np.abs(_DISTANCES[:, None] * stride[axis] + shifts * dilation[axis])
        covariances = by_distance.take(apart, mode="clip") @ overlaps
        is_silenced = covariances[0] <= 1e-6 * overlaps.max()
        after.append(by_distance if is_silenced else np.clip(covariances / covariances[0], -1, 1))
    return np.array(after)
