"""Run ONNX nodes with the `onnx` package's own evaluator, which shares nothing with the builder."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper
from onnx.reference import ReferenceEvaluator

Array = NDArray[Any]

# Before this opset the evaluator takes a BatchNormalization with a momentum to be in training mode.
_EVAL_MODE_OPSET = 15


class Step:
    """One node in eval mode."""

    def __init__(self, node: NodeProto, model: ModelProto) -> None:
        self.node = node
        self._opsets = {
            "" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import
        }
        self._evaluator: ReferenceEvaluator | None = None

    def __call__(self, inputs: Sequence[Array | None]) -> list[Array]:
        feeds = {f"input{position}": array for position, array in enumerate(inputs) if array is not None}
        if self.node.op_type == "Dropout":
            return [feeds["input0"], np.ones(feeds["input0"].shape, bool)]
        if self._evaluator is None:
            self._evaluator = self._evaluator_for(feeds, len(inputs))
        with np.errstate(all="ignore"):
            return cast(list[Array], self._evaluator.run(None, feeds))

    def _evaluator_for(self, feeds: dict[str, Array], count: int) -> ReferenceEvaluator:
        node, opsets = self.node, self._opsets
        names = [f"input{position}" if f"input{position}" in feeds else "" for position in range(count)]
        results = [f"output{position}" for position in range(len(node.output))]
        attributes = [attribute for attribute in node.attribute if attribute.name != "consumed_inputs"]
        if node.op_type == "BatchNormalization":
            attributes = [attribute for attribute in attributes if attribute.name == "epsilon"]
            results, opsets = results[:1], {"": _EVAL_MODE_OPSET}
        single = helper.make_node(node.op_type, names, results, domain=node.domain)
        single.attribute.extend(attributes)
        # Operations that ONNX defines by others, such as Gelu, need to know their inputs' types.
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype), None)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in results]
        return ReferenceEvaluator(helper.make_graph([single], "step", inputs, outputs), opsets=opsets)
