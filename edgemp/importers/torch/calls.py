"""Call a PyTorch model on one row, and pick its outputs."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgemp.errors import EdgempError
from edgemp.importers.capture import Feed
from edgemp.importers.outputs import chosen_outputs
from edgemp.importers.torch.internals import optimized_execution
from edgemp.importers.torch.recorder import DropoutOff
from edgemp.importers.torch.signatures import Signature
from edgemp.support.arrays import Float64


@dataclass(frozen=True)
class Caller:
    module: nn.Module
    output: str | Sequence[str] | None
    signature: Signature | None = None
    keys: tuple[Any, ...] | None = None
    """The names of the arguments, or the keys of the one argument."""
    in_tensordict: bool = False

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
        if self.signature is not None:
            return self.signature.call(self.module, arguments)
        if self.keys is None:
            return self.module(*arguments)
        named = dict(zip(self.keys, arguments, strict=True))
        if set(self.required_arguments()) <= set(named):
            return self.module(**named)
        if not (self.in_tensordict or hasattr(self.module, "in_keys")):
            return self.module(named)
        given = sys.modules["tensordict"].TensorDict(named, batch_size=arguments[0].shape[:1])
        result = self.module(given)
        return result.exclude(*named) if result is given else result  # its modules add their outputs to their input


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
