"""Where a call of a model has got to: the names of its layers, for nodes, for messages and for `layer:NAME`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from edgemp.importers.torch.internals import storage_of


class Places:
    def __init__(self, model: nn.Module) -> None:
        self._paths: dict[int, str] = {id(module): path for path, module in model.named_modules()}
        self._layers = {
            storage_of(weight): path.removesuffix(".weight")
            for path, weight in model.named_parameters()
            if weight.ndim > 1
        }
        self._running = [model]

    @contextmanager
    def followed(self, on_result: Callable[[str, Tensor], None]) -> Iterator[None]:
        """`on_result` gets the path of each part that returns a tensor. TorchScript's parts are not seen."""

        def enter(module: nn.Module, *_: Any) -> None:
            if id(module) in self._paths:
                self._running.append(module)

        def leave(module: nn.Module, _: Any, result: Any) -> None:
            if id(module) in self._paths:
                self._running.pop()
                if isinstance(result, Tensor) and (path := self._paths[id(module)]):
                    on_result(path, result)

        hooks = nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
            yield

    @property
    def is_in_a_layer(self) -> bool:
        """Say whether the running module is a part with no parts of its own."""
        return bool(self._path) and not set(dict(self._running[-1].named_children())) - {"parametrizations"}

    @property
    def is_in_attention(self) -> bool:
        return any(isinstance(module, nn.MultiheadAttention) for module in self._running)

    def name(self, operation: str, tensors: list[Tensor]) -> str:
        return self._owner(tensors) or (self._path if self.is_in_a_layer else f"{self._path}.{operation}".lstrip("."))

    def description(self, operation: str, tensors: list[Tensor]) -> str:
        module, owner = self._running[-1], self._owner(tensors)
        kind = getattr(module, "original_name", type(module).__name__)
        if self._path:
            return f"{operation} in layer {self._path!r} ({kind})"
        return f"{operation} in the model's forward ({kind})" + (f", at {owner!r}" if owner else "")

    @property
    def _path(self) -> str:
        return self._paths[id(self._running[-1])]

    def _owner(self, tensors: list[Tensor]) -> str | None:
        return next((self._layers[key] for key in map(storage_of, tensors) if key in self._layers), None)
