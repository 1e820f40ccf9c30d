"""Layers that work on feature maps.

A feature map is a flat vector: line after line, position after position, with each position's channels side by side.
A sequence is a map of one line.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgemp.graph.dense import Quantized, Weighted
from edgemp.graph.node import MAX_WIDTH, LayerTraits, Node
from edgemp.support.arrays import Float32

MAX_GROUPS = 256
MAX_TAPS = 4_096
"""Each group, and each few taps of a depthwise kernel, is code of its own."""
MAX_POOLED_UNITS = 8 * MAX_WIDTH
"""A maximum keeps a slope for each unit of each window."""

Pair = tuple[int, int]
"""A pair has a number for the height, and one for the width."""
Offsets = tuple[tuple[int, ...], ...]


def summed_offsets(tables: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    """List every sum of one offset from each table, with the last table varying fastest. A -1 makes the sum -1."""
    sums = np.zeros(1, np.int64)
    for table in map(np.array, tables):
        sums = np.where((sums[:, None] < 0) | (table < 0), -1, sums[:, None] + table).ravel()
    return sums


def _are_whole(values: Any, lowest: int, count: int | None = None) -> bool:
    """Say whether `values` is a list, of `count` entries if that is given, of whole numbers that could index a map."""
    if not isinstance(values, list | tuple) or not values or count not in (None, len(values)):
        return False
    return all(type(value) is int and lowest <= value <= MAX_WIDTH for value in values)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Gather(Node):
    """It takes its source's units in any order, which serves for padding, transposing, repeating and selecting."""

    offsets: Offsets
    """Each axis of the result has a table. A unit comes from the sum of its offsets, or is `fill` if any is -1."""
    fill: float = 0.0

    @cached_property
    def width(self) -> int:
        return math.prod(map(len, self.offsets))

    @cached_property
    def traits(self) -> LayerTraits:
        repeats = np.bincount(self.index() + 1)[1:].max(initial=0) > 1
        return LayerTraits("gather", is_linear=True, mixes_units=bool(repeats), multiply_adds=0)

    def index(self) -> NDArray[np.int64]:
        return summed_offsets(self.offsets)

    def _check(self) -> None:
        are_tables = 1 <= len(self.offsets) <= 32 and all(_are_whole(table, -1) for table in self.offsets)
        self._require(are_tables, "its offsets are not tables of whole numbers")
        object.__setattr__(self, "offsets", tuple(map(tuple, self.offsets)))
        furthest = sum(max(0, *table) for table in self.offsets)
        self._require(furthest < self.source.width, f"it reads beyond a width of {self.source.width}")
        self._require(abs(self.fill) <= float(np.finfo(np.float32).max), f"it pads with {self.fill}")
        object.__setattr__(self, "fill", float(np.float32(self.fill)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Convolution(Weighted):
    """It has no padding. Each row of `weight` is one channel's kernel, laid out as a map of its group's inputs."""

    size: Pair
    """This is the height and width of its source."""
    kernel: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def channels(self) -> int:
        return len(self.weight)

    @property
    def input_channels(self) -> int:
        return self.source.width // math.prod(self.size)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.input_channels > 1

    @property
    def output_size(self) -> Pair:
        axes = zip(self.size, self.kernel, self.stride, self.dilation, strict=True)
        height, width = ((length - (taps - 1) * gap - 1) // step + 1 for length, taps, step, gap in axes)
        return height, width

    @cached_property
    def width(self) -> int:
        return math.prod(self.output_size) * self.channels

    @property
    def traits(self) -> LayerTraits:
        kernel = "x".join(map(str, self.kernel[self.size[0] == 1 :]))
        description = self._described(f"{'depthwise' if self.is_depthwise else 'convolution'} {kernel}")
        multiply_adds = math.prod(self.output_size) * self.weight.size
        return LayerTraits(description, is_linear=True, mixes_units=True, multiply_adds=multiply_adds)

    def _check(self) -> None:
        for name in ("size", "kernel", "stride", "dilation"):
            self._require(_are_whole(getattr(self, name), 1, 2), f"its {name} is not two whole numbers above 0")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        self._require(self.source.width % math.prod(self.size) == 0, f"its source is no map of the size {self.size}")
        self._require(min(self.output_size) >= 1, "its kernel is larger than its input")
        divides = _are_whole([self.groups], 1) and self.input_channels % self.groups == self.channels % self.groups == 0
        self._require(divides, f"its channels do not make {self.groups} groups")
        self._require(self.is_depthwise or self.groups <= MAX_GROUPS, f"it has more than {MAX_GROUPS} groups")
        self._require(math.prod(self.kernel) <= MAX_TAPS, f"its kernel has more than {MAX_TAPS:,} taps")
        self._freeze("weight", self.channels, math.prod(self.kernel) * self.input_channels // self.groups)
        self._freeze("bias", self.channels)
        # Along an axis that has one position or one tap, a step means nothing, and a large one could overflow.
        for name, counts in (("stride", self.output_size), ("dilation", self.kernel)):
            steps = zip(getattr(self, name), counts, self.size, strict=True)
            object.__setattr__(self, name, tuple(step if count > 1 else min(step, size) for step, count, size in steps))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedConvolution(Quantized, Convolution):
    weight: Float32 = field(init=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pool(Node):
    """It gives each channel's "max" or "mean" over each window."""

    kind: str
    size: Pair
    """This is the height and width of its source."""
    windows: tuple[tuple[tuple[int, int, int], ...], ...]
    """Each window along each axis has a start, a number of positions, and a divisor for its mean."""
    dilation: Pair = (1, 1)

    @property
    def channels(self) -> int:
        return self.source.width // math.prod(self.size)

    @property
    def output_size(self) -> Pair:
        return len(self.windows[0]), len(self.windows[1])

    @property
    def window_size(self) -> Pair:
        """Return the height and width of the largest window."""
        height, width = (max(count for _, count, _ in axis) for axis in self.windows)
        return height, width

    @cached_property
    def width(self) -> int:
        return math.prod(self.output_size) * self.channels

    @property
    def traits(self) -> LayerTraits:
        window = "x".join(map(str, self.window_size[self.size[0] == 1 :]))
        return LayerTraits(
            f"{self.kind} pool {window}", is_linear=self.kind == "mean", mixes_units=True, multiply_adds=0
        )

    def _check(self) -> None:
        self._require(self.kind in ("max", "mean"), f"there is no pooling by {self.kind!r}")
        for name in ("size", "dilation"):
            self._require(_are_whole(getattr(self, name), 1, 2), f"its {name} is not two whole numbers above 0")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        self._require(self.source.width % math.prod(self.size) == 0, f"its source is no map of the size {self.size}")
        self._require(len(self.windows) == 2 and all(self.windows), "its window is larger than its input")
        for axis, length, gap in zip(self.windows, self.size, self.dilation, strict=True):
            self._require(all(_are_whole(window, 0, 3) for window in axis), "a window is not three whole numbers")
            inside = all(
                min(count, divisor) > 0 and start + (count - 1) * gap < length for start, count, divisor in axis
            )
            self._require(inside, "a window lies outside its input")
        object.__setattr__(self, "windows", tuple(tuple(map(tuple, axis)) for axis in self.windows))
        object.__setattr__(self, "dilation", tuple(map(min, self.dilation, self.size)))
        pooled = self.width * math.prod(self.window_size)
        self._require(pooled <= MAX_POOLED_UNITS, f"its windows hold {pooled:,} units, over {MAX_POOLED_UNITS:,}")
