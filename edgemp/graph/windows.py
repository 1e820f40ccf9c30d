"""Build the layers of feature maps from the arguments that PyTorch and ONNX give them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgemp.errors import EdgempError
from edgemp.graph.layers import MAX_WIDTH, Convolution, Gather, Node, Pool, Slice

PerAxis = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]]
"""Padding is one number for all sides, or for each axis one number or a pair of what goes before and after."""


def gathered(source: Node, index: ArrayLike, fill: float = 0.0, name: str = "") -> Node:
    """Return the simplest layer that gives the units of `source` that `index` lists. An index of -1 gives `fill`."""
    units = np.atleast_1d(np.asarray(index, np.int64))
    first = int(units.flat[0]) if units.size else -1
    if first >= 0 and np.array_equal(units.ravel(), first + np.arange(units.size)):
        is_whole = first == 0 and units.size == source.width
        return source if is_whole else Slice(name=name, sources=(source,), start=first, stop=first + units.size)
    if tables := _offsets_by_axis(units):
        by_axis = Gather(name=name, sources=(source,), offsets=tables, fill=fill)
        if np.array_equal(by_axis.index(), units.ravel()):
            return by_axis
    return Gather(name=name, sources=(source,), offsets=(tuple(units.ravel().tolist()),), fill=fill)


def _offsets_by_axis(units: NDArray[np.int64]) -> tuple[tuple[int, ...], ...]:
    """Read along each axis through the lowest unit. That finds the tables of an index that is a sum of such tables."""
    if not (units >= 0).any():
        return ()
    origin = np.unravel_index(np.where(units < 0, MAX_WIDTH, units).argmin(), units.shape)
    tables = []
    for axis in range(units.ndim):
        line = np.moveaxis(units, axis, -1)[origin[:axis] + origin[axis + 1 :]]
        counted_already = units[origin] if axis else 0
        tables.append(tuple(np.where(line < 0, -1, line - counted_already).tolist()))
    furthest = sum(map(max, tables))
    return tuple(tables) if furthest == units.max() else ()


def convolved(
    source: Node,
    size: Sequence[int],
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    mode: Any = "constant",
    name: str = "",
) -> Convolution:
    """`weight` is (outputs, inputs / groups, *kernel). `mode` says how to pad, in the words of `numpy.pad`."""
    filters, margins = np.asarray(weight), _margins(padding, size)
    plane = _pair(size, size)
    padded_size = plane[0] + sum(margins[0]), plane[1] + sum(margins[1])
    channels = source.width // math.prod(plane)
    if math.prod(padded_size) * channels > MAX_WIDTH:
        raise EdgempError(f"With its padding, the input of {name!r} has more than the limit of {MAX_WIDTH:,} units.")
    outside: dict[str, Any] = {"constant_values": -1} if mode == "constant" else {}
    index = np.pad(np.arange(source.width).reshape(*plane, channels), [*margins, (0, 0)], mode, **outside)
    return Convolution(
        name=name,
        sources=(gathered(source, index, name=name),),
        weight=np.moveaxis(filters, 1, -1).reshape(len(filters), -1),
        bias=np.zeros(len(filters), np.float32) if bias is None else np.asarray(bias),
        size=padded_size,
        kernel=_pair(filters.shape[2:], size),
        stride=_pair(stride, size),
        dilation=_pair(dilation, size),
        groups=int(groups),
    )


def pooled(
    source: Node,
    size: Sequence[int],
    kind: str,
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    name: str = "",
) -> Pool:
    """A maximum ignores the padding. A mean takes it as zeros, or leaves it out unless it is to `count_padding`."""
    windows, gaps = [], _pair(dilation, size)
    axes = zip(_pair(size, size), _pair(kernel, size), _pair(stride, size), gaps, _margins(padding, size), strict=True)
    for length, taps, step, gap, (before, after) in axes:
        span = (taps - 1) * gap + 1
        last_start = length + after - span
        if ceil_mode:  # A last window may hang over the end, but must not start in the padding.
            last_start = min(last_start + step - 1, length - 1)
        along_axis = []
        for start in range(-before, last_start + 1, step):
            inside = range(start if start >= 0 else start % gap, min(start + span, length), gap)
            with_padding = range(start, min(start + span, length + after), gap)
            along_axis.append((inside.start, len(inside), len(with_padding if count_padding else inside)))
        windows.append(tuple(along_axis))
    return Pool(name=name, sources=(source,), kind=kind, size=_pair(size, size), windows=tuple(windows), dilation=gaps)


def adaptively_pooled(source: Node, size: Sequence[int], kind: str, target: PerAxis, name: str = "") -> Pool:
    """Cut each axis into `target` windows of nearly equal length, as PyTorch does. A target of 1 pools globally."""
    windows = []
    for length, count in zip(_pair(size, size), _pair(target, size), strict=True):
        bounds = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        windows.append(tuple((start, stop - start, stop - start) for start, stop in bounds))
    plane = _pair(size, size)
    return Pool(name=name, sources=(source,), kind=kind, size=plane, windows=tuple(windows), dilation=(1, 1))


def _pair(values: PerAxis, size: Sequence[int]) -> tuple[int, int]:
    """Return a value for the height and one for the width. A sequence is a map whose height is 1."""
    if len(size) not in (1, 2):
        raise EdgempError(f"Convolutions and pooling work along one or two axes, not along {len(size)}.")
    height, width = [1, *np.broadcast_to(values, len(size)).tolist()][-2:]
    return height, width


def _margins(padding: Padding, size: Sequence[int]) -> list[tuple[int, int]]:
    by_axis = padding if isinstance(padding, Sequence) else [padding] * len(size)
    pairs = [np.broadcast_to(each, 2).tolist() for each in [0, *by_axis][-2:]]
    return [(before, after) for before, after in pairs]
