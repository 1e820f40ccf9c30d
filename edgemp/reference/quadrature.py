"""An activation's moments under a normal input, by integrating the function itself."""

from typing import NamedTuple

import numpy as np

from edgemp.graph.layers import Activation
from edgemp.support.arrays import Float64

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)
_REACH = 8
_UNITS_AT_ONCE = 2**13
_BENDS = np.array([0, *(sign * 3.0**power for sign in (1, -1) for power in range(6))])


class ActivationMoments(NamedTuple):
    mean: Float64
    slope: Float64
    curvature: Float64
    residual: Float64
    """This is the variance that the slope does not explain."""


def activation_moments(activation: Activation, m: Float64, v: Float64) -> ActivationMoments:
    if activation.kind == "exp":  # Its mass moves out of the panels' reach.
        mean = np.exp(m + v / 2)
        return ActivationMoments(mean, mean, mean, mean**2 * (np.expm1(v) - v))
    if activation.kind in ("sin", "cos"):  # A wide input puts too many waves in a panel.
        phase = np.exp(1j * m) * (1j if activation.kind == "cos" else 1)
        mean, slope = np.exp(-v / 2) * phase.imag, np.exp(-v / 2) * phase.real
        variance = -np.expm1(-v) * (-np.expm1(-v) / 2 + slope**2)
        return ActivationMoments(mean, slope, -mean, np.maximum(variance - slope**2 * v, 0))
    if m.size > _UNITS_AT_ONCE:
        return _in_pieces(activation, m, np.broadcast_to(v, m.shape))
    # Slopes come from differences, which need some width. The nudge makes a unit at exactly 0 count as below it.
    value = activation(m)
    std = np.maximum(np.sqrt(v), 1e-6 * np.maximum(np.abs(m), np.abs(value)) + 1e-100)
    if not v.any():  # Ahead of the first noise there is nothing to integrate, and no use for the curvature.
        slope = (activation(m - 1e-90 + std) - activation(m - 1e-90 - std)) / (2 * std)
        return ActivationMoments(value, slope, np.zeros_like(m), np.zeros_like(m))
    centre, s = (m - 1e-90).reshape(-1, 1), std.reshape(-1, 1)

    # Gauss-Legendre panels in z, with edges wherever the function has a corner or bends sharply.
    bends = np.array(activation.parameters) if activation.kind == "clip" else _BENDS
    grid = np.tile(np.arange(-_REACH, _REACH + 1, 2.0), (m.size, 1))
    edges = np.sort(np.hstack([grid, np.clip((bends - centre) / s, -_REACH, _REACH)]))
    unit, panel = np.nonzero(np.diff(edges) != 0)
    start, half = edges[unit, panel, None], np.diff(edges)[unit, panel, None] / 2
    z = start + half * (_NODES + 1)
    weights = half * _WEIGHTS * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    change = activation(centre[unit] + s[unit] * z) - value.reshape(-1, 1)[unit]

    def expect(values: Float64) -> Float64:
        return np.bincount(unit, (weights * values).sum(1), m.size).reshape(m.shape).astype(np.float64)

    lift, first = expect(change), expect(z * change)
    residual = expect((change - lift.reshape(-1, 1)[unit] - first.reshape(-1, 1)[unit] * z) ** 2)
    share = v / std**2
    return ActivationMoments(value + lift * share, first / std, expect((z**2 - 1) * change) / std**2, residual * share)


def _in_pieces(activation: Activation, m: Float64, v: Float64) -> ActivationMoments:
    """Each unit takes about a hundred points, which is too much memory for a whole feature map."""
    cuts = range(_UNITS_AT_ONCE, m.size, _UNITS_AT_ONCE)
    pieces = zip(np.split(m.ravel(), cuts), np.split(v.ravel(), cuts), strict=True)
    results = [activation_moments(activation, *piece) for piece in pieces]
    return ActivationMoments(*(np.concatenate(parts).reshape(m.shape) for parts in zip(*results, strict=True)))
