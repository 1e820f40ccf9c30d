"""Call a PyTorch model on one row, and pick its outputs."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.jit import optimized_execution  # type: ignore[attr-defined]
from torch.utils._pytree import MappingKey, tree_leaves_with_path, tree_unflatten

from edgemp.errors import EdgempError
from edgemp.importers.capture import Feed
from edgemp.importers.outputs import chosen_outputs
from edgemp.importers.torch.recorder import DropoutOff
from edgemp.support.arrays import Float64


@dataclass(frozen=True)
class Caller:
    module: nn.Module
    output: str | Sequence[str] | None
    program: ExportedProgram | None = None
    """What `module` came from, if it was exported."""
    keys: tuple[str, ...] | None = None
    """The names of the arguments, or the keys of the one argument."""

    def set_training(self, training: bool) -> None:
        if hasattr(self.module, "training"):  # torch.jit.freeze removes it
            with suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
                self.module.train(training)

    def required_arguments(self) -> list[str]:
        forward = self.module.forward
        if hasattr(forward, "schema"):
            return [argument.name for argument in forward.schema.arguments[1:] if not argument.has_default_value()]
        parameters = inspect.signature(forward).parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def arguments(self, feed: Feed, row: Float64) -> list[Tensor]:
        types = (weight.dtype for weight in self.module.parameters() if weight.is_floating_point())
        dtype = next(types, torch.float32)
        return [torch.tensor(part, dtype=dtype) for part in feed.arguments(row)]

    def call(self, arguments: list[Tensor], mode: DropoutOff) -> dict[str, Tensor]:
        with torch.inference_mode(), optimized_execution(False), mode:
            result = self._forward(arguments)
        outputs = dict(_named_tensors(result, ""))
        if not outputs:
            raise EdgempError(f"The model returns {type(result).__name__}. Return tensors, such as the mean action.")
        return {name: outputs[name] for name in chosen_outputs(list(outputs), self.output)}

    def outputs(self, feed: Feed, row: Float64) -> Float64:
        """With dropout off, concatenated."""
        outputs = self.call(self.arguments(feed, row), DropoutOff()).values()
        return np.concatenate([feed.first_row(output.detach().double().numpy()) for output in outputs])

    def _forward(self, arguments: list[Tensor]) -> Any:
        if self.program is not None:
            remaining = iter(arguments)
            leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in example_inputs(self.program)]
            args, kwargs = tree_unflatten(leaves, self.program.call_spec.in_spec)
            return self.module(*args, **kwargs)
        if self.keys is None:
            return self.module(*arguments)
        named = dict(zip(self.keys, arguments, strict=True))
        return self.module(**named) if set(self.required_arguments()) <= set(named) else self.module(named)


def example_inputs(program: ExportedProgram) -> list[Any]:
    """The flattened arguments that a program was exported with: tensors without values, and fixed settings."""
    nodes = {node.name: node for node in program.graph.nodes}
    return [nodes[name].meta["val"] if name in nodes else name for name in program.graph_signature.user_inputs]


def input_names(program: ExportedProgram) -> list[str]:
    """For each tensor that a program takes, its key in a dict, or else its argument's name."""
    leaves = example_inputs(program)
    paths = [path for path, _ in tree_leaves_with_path(tree_unflatten(range(len(leaves)), program.call_spec.in_spec))]
    return [
        str(path[-1].key if isinstance(path[-1], MappingKey) else name)
        for path, name, leaf in zip(paths, program.graph_signature.user_inputs, leaves, strict=True)
        if isinstance(leaf, Tensor)
    ]


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Outputs are named by key, field or position, as in `0` or `heads.mean`."""
    if isinstance(result, Tensor):
        yield name or "0", result
        return
    if isinstance(result, torch.distributions.Distribution) and not name:
        raise EdgempError(f"The model returns a {type(result).__name__} distribution. Return its mean, as a tensor.")
    if is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    elif isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", count()), result, strict=False))
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _named_tensors(part, f"{name}.{key}" if name else str(key))
