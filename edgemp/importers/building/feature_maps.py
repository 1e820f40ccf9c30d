"""Turn convolutions, pooling and channel dropout into nodes.

Tensors have their channels first, and nodes have them last. Only the units in a tensor's shadow are reordered, so
nothing is transposed at run time unless the model's own order is really needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.graph import windows
from edgemp.graph.feature_maps import Convolution, Pool
from edgemp.graph.layers import Node
from edgemp.importers import refusals
from edgemp.importers.building.arithmetic import Arithmetic, constant, finite
from edgemp.importers.building.sites import Site
from edgemp.importers.building.wiring import CONSTANT, OTHER_ROW, Units, Value
from edgemp.importers.refusals import Unsupported

Margins = Sequence[Sequence[int]]
"""For each axis, this says how much padding goes before it and after it."""


def convolved(b: Arithmetic, x: Value, weight: Value, bias: Value | None, **settings: Any) -> Value:
    """`x` is (batch, channels, *size), and `settings` are those of `windows.convolved`."""
    size = _checked(x.shape[2:])
    filters, shift = finite(constant(weight)), None if bias is None else finite(constant(bias))
    is_ours = _are_ours(x)
    if not is_ours.any():
        raise Unsupported(refusals.MIXES_ROWS)
    nodes = []
    for at in np.flatnonzero(is_ours):
        source = b.wiring.vector(x[at].moved(np.moveaxis, 0, -1))
        nodes.append(windows.convolved(source, size, filters, shift, name=b.name, **settings))
    results = np.array([_channels_first(b, node, len(size)) for node in nodes])
    return _among_other_rows(results, is_ours)


def pooled(b: Arithmetic, x: Value, kind: str, kernel: Sequence[int], margins: Margins, **settings: Any) -> Value:
    """Pool over as many of the last axes as `kernel` has. `settings` are those of `windows.pooled`."""
    rank = len(_checked(kernel))
    if kind == "max" and not settings.get("ceil_mode"):
        x, margins = _without_lowest_margins(x, margins)

    def make(source: Node) -> Pool:
        return windows.pooled(source, x.shape[-rank:], kind, kernel, padding=margins, name=b.name, **settings)

    return _by_plane(b, x, rank, make)


def adaptively_pooled(b: Arithmetic, x: Value, kind: str, target: Sequence[int]) -> Value:
    rank = len(_checked(target))
    return _by_plane(b, x, rank, lambda node: windows.adaptively_pooled(node, x.shape[-rank:], kind, target, b.name))


def channel_dropout(b: Arithmetic, x: Value, rate: float) -> Value:
    """Each place along the first two axes keeps or loses all of its values together."""
    if not rate or math.prod(x.shape[2:]) == 1:
        return b.dropout(x, rate)
    if x.is_constant:
        return b.multiply(x, b.dropout(Value.of(np.ones(x.shape[:2] + (1,) * len(x.shape[2:]))), rate))
    planes = x.reshaped(-1, *x.shape[2:])
    is_ours = _are_ours(planes)
    if (planes.units[is_ours] == CONSTANT).reshape(is_ours.sum(), -1).all(1).any():
        raise Unsupported(refusals.WEIGHT_DROPOUT)
    channels_last = planes[is_ours].moved(np.moveaxis, 0, -1)
    site = Site(name=b.name, sources=(b.wiring.vector(channels_last),), rate=rate, channels=int(is_ours.sum()))
    units = np.moveaxis(b.wiring.units_of(site).reshape(channels_last.shape), -1, 0)
    return _among_other_rows(units, is_ours).reshaped(*x.shape)


def same_margins(size: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Margins:
    """Return the padding that leaves ceil(length / stride) positions. An odd one goes at the end."""
    margins = []
    for length, taps, step, gap in zip(size, kernel, stride, dilation, strict=True):
        total = max(0, (math.ceil(length / step) - 1) * step + (taps - 1) * gap + 1 - length)
        margins.append((total // 2, total - total // 2))
    return margins


def _by_plane(b: Arithmetic, x: Value, rank: int, make: Callable[[Node], Pool]) -> Value:
    """A pool treats each plane alone, so all the leading axes can count as channels."""
    planes = x.reshaped(-1, *x.shape[-rank:])
    is_ours = _are_ours(planes)
    node = make(b.wiring.vector(planes[is_ours].moved(np.moveaxis, 0, -1)))
    result = _among_other_rows(_channels_first(b, node, rank), is_ours)
    return result.reshaped(*x.shape[:-rank], *result.shape[1:])


def _are_ours(planes: Value) -> NDArray[np.bool_]:
    """Mark the planes that belong to the row being followed. Those of other rows may have constant padding."""
    units = planes.units.reshape(planes.shape[0], -1)
    return np.asarray((units >= 0).any(1) | (units == CONSTANT).all(1))


def _without_lowest_margins(x: Value, margins: Margins) -> tuple[Value, Margins]:
    """Padding with minus infinity, ahead of a maximum, is the padding that the pool itself does."""
    widened = []
    for axis, (before, after) in enumerate(margins, -len(margins)):
        is_lowest = np.moveaxis((x.units == CONSTANT) & np.isneginf(x.numbers), axis, 0)
        inside = np.flatnonzero(~is_lowest.reshape(len(is_lowest), -1).all(1))
        widened.append((before + int(inside[0]), after + len(is_lowest) - 1 - int(inside[-1])))
        x = x.moved(np.take, np.arange(inside[0], inside[-1] + 1), axis)
    return x, widened


def _channels_first(b: Arithmetic, node: Convolution | Pool, rank: int) -> Units:
    return np.moveaxis(b.wiring.units_of(node).reshape(*node.output_size[-rank:], -1), -1, 0)


def _among_other_rows(results: Units, is_ours: NDArray[np.bool_]) -> Value:
    units = np.full((len(is_ours), *results.shape[1:]), OTHER_ROW)
    units[is_ours] = results
    return Value(np.zeros(units.shape), units)


def _checked(size: Sequence[int]) -> Sequence[int]:
    if len(size) > 2:
        raise Unsupported(refusals.THREE_DIMENSIONS)
    return size
