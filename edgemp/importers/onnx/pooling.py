"""ONNX's pooling on arrays, written from the specification for `original`, and apart from the importer's own.

The `onnx` package visits each output in Python, which takes minutes on an image.
"""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper
from onnx.reference.op_run import OpRun

Array = NDArray[Any]


class MaxPool(OpRun):
    def _run(self, x: Array, **_: Any) -> tuple[Array, ...]:
        largest = _taps(self, x, -np.inf, -np.inf).max(0)
        return (largest, np.zeros(largest.shape, np.int64))[: len(self.output)]  # The importer refuses the indices.


class AveragePool(OpRun):
    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        counted = _taps(self, np.ones_like(x), _attributes(self).get("count_include_pad", 0), 0)
        return (_taps(self, x, 0, 0).sum(0) / counted.sum(0),)


class GlobalMaxPool(OpRun):
    def _run(self, x: Array) -> tuple[Array]:
        return (x.max(tuple(range(2, x.ndim)), keepdims=True),)


POOLS: list[type[OpRun]] = [MaxPool, AveragePool, GlobalMaxPool]


def _attributes(pool: OpRun) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in pool.onnx_node.attribute}


def _taps(pool: OpRun, x: Array, padding: float, overhang: float) -> Array:
    """Stack what each place of the kernel sees. In ceil mode a last window may hang over the end of the padding."""
    stated, rank = _attributes(pool), x.ndim - 2
    kernel, lengths = np.array(stated["kernel_shape"]), np.array(x.shape[2:])
    strides, gaps = (np.array(stated.get(name, [1] * rank)) for name in ("strides", "dilations"))
    spans = (kernel - 1) * gaps + 1
    before, after = np.reshape(stated.get("pads", [0] * 2 * rank), (2, rank))
    if (automatic := stated.get("auto_pad", b"")).startswith(b"SAME"):
        total = np.maximum((-(-lengths // strides) - 1) * strides + spans - lengths, 0)
        before = total // 2 if automatic == b"SAME_UPPER" else total - total // 2
        after = total - before
    room = lengths + before + after - spans
    counts = (-(-room // strides) if stated.get("ceil_mode") else room // strides) + 1
    if stated.get("ceil_mode"):
        counts -= (counts - 1) * strides >= lengths + before
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=padding)
    padded = np.pad(padded, [(0, 0), (0, 0), *((0, stride) for stride in strides)], constant_values=overhang)
    reaches = (counts - 1) * strides + 1
    firsts = (np.array(place) * gaps for place in product(*map(range, kernel)))
    views = ((slice(None), slice(None), *map(slice, first, first + reaches, strides)) for first in firsts)
    return np.stack([padded[view] for view in views])
