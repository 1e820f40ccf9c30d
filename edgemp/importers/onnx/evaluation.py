"""One node in today's terms, whatever the file's opset, and how to run it for its shapes and constants."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from edgemp.importers.capture import Shape
from edgemp.importers.onnx.original_recurrent import RECURRENT
from edgemp.importers.onnx.pooling import POOLS

Array = NDArray[Any]

# The `onnx` package lacks the earlier DequantizeLinear, and takes an earlier BatchNormalization to be training.
_OLDEST_OPSETS = {"BatchNormalization": 15, "DequantizeLinear": 19}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


class Runner:
    """It runs one node in eval mode. Its `attributes` have today's meaning once its operands have `operand_shapes`."""

    def __init__(self, node: NodeProto, opsets: dict[str, int]) -> None:
        self.node = node
        self._opsets = opsets
        self._evaluator: ReferenceEvaluator | None = None
        stated = {attribute.name: attribute for attribute in node.attribute if attribute.name != "consumed_inputs"}
        self._opset = opsets.get("", 0)
        self._flattens = self._opset < 13 and node.op_type in _SOFTMAXES
        self._aligns = "broadcast" in stated and bool(stated["broadcast"].i) and "axis" in stated
        self._old_axis = stated.pop("axis").i if "axis" in stated and (self._flattens or self._aligns) else 1
        if node.op_type == "BatchNormalization":
            stated = {name: attribute for name, attribute in stated.items() if name == "epsilon"}
        self._stated = list(stated.values())

    @property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self._stated}

    def operand_shapes(self, shapes: list[Shape]) -> list[Shape]:
        """Old opsets flatten a softmax's last axes, and align a second operand at an axis rather than at the right."""
        if self._flattens:
            axis = min(self._old_axis, len(shapes[0]) - 1)
            return [(*shapes[0][:axis], math.prod(shapes[0][axis:]))]
        if self._aligns or (self._opset < 7 and self.node.op_type == "PRelu" and shapes[1] == shapes[0][1:2]):
            first, second = shapes
            return [first, second + (1,) * (len(first[self._old_axis :]) - len(second))]
        return shapes

    def __call__(self, inputs: Sequence[Array | None]) -> list[Array]:
        feeds = {f"input{position}": array for position, array in enumerate(inputs) if array is not None}
        if self.node.op_type == "Dropout":
            return [feeds["input0"], np.ones(feeds["input0"].shape, bool)]
        shapes = [getattr(array, "shape", ()) for array in feeds.values()]
        if (wanted := self.operand_shapes(shapes)) != shapes:
            feeds = {name: array.reshape(shape) for (name, array), shape in zip(feeds.items(), wanted, strict=True)}
        if self._evaluator is None:
            self._evaluator = self._evaluator_for(feeds, len(inputs))
        with np.errstate(all="ignore"):
            results = cast(list[Array], self._evaluator.run(None, feeds))
        return results if wanted == shapes else [results[0].reshape(shapes[0])]

    def _evaluator_for(self, feeds: dict[str, Array], count: int) -> ReferenceEvaluator:
        node = self.node
        names = [f"input{position}" if f"input{position}" in feeds else "" for position in range(count)]
        results = [f"output{at}" for at in range(1 if node.op_type == "BatchNormalization" else len(node.output))]
        single = helper.make_node(node.op_type, names, results, domain=node.domain)
        single.attribute.extend(self._stated)
        # Operations that ONNX defines by others, such as Gelu, need to know their inputs' types.
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype), None)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        opset = max(self._opset, 13 if self._flattens else _OLDEST_OPSETS.get(node.op_type, 0))
        graph = helper.make_graph([single], "step", inputs, outputs)
        return ReferenceEvaluator(graph, self._opsets | {"": opset}, new_ops=[*POOLS, *RECURRENT])
