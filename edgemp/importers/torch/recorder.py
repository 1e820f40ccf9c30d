"""Watch one call of a PyTorch model, operation by operation.

Modules, TorchScript and exported programs all pass through PyTorch's dispatcher. In inference mode it shows whole
operations such as `dropout`, with their rates, whatever their training flag says.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgemp.errors import EdgempError
from edgemp.importers import refusals
from edgemp.importers.builder import NetworkBuilder
from edgemp.importers.refusals import Unsupported
from edgemp.importers.torch.internals import (
    Arguments,
    TorchDispatchMode,
    by_name,
    call,
    is_in_place,
    name_of,
    storage_of,
    tree_leaves,
    tree_map_only,
)
from edgemp.importers.torch.operations import CONVERTERS, MOVES, SHAPE_ONLY
from edgemp.importers.wiring import CONSTANT, Units, Value

HALF_TYPES = (torch.float16, torch.bfloat16)
_FINITENESS_TESTS = ("isnan", "isinf", "isfinite")


class DropoutOff(TorchDispatchMode):
    """Run a model with all dropout off and BatchNorm on its running statistics, and list what was random in it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dropouts: list[tuple[str, float]] = []
        self.draws: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(operation, by_name(operation, args, kwargs or {}))

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name = name_of(operation)
        if "dropout" in name:
            self.dropouts += [(name, arguments["p"])] if arguments["p"] else []
            result = call(operation, arguments | {"train": False})
            # With dropout off PyTorch hands back the argument itself, but the two are different random variables.
            return result.clone() if isinstance(result, Tensor) and not is_in_place(operation) else result
        if _is_random(operation):
            self.draws.append(name)
        if name == "batch_norm" and arguments["running_mean"] is not None:
            arguments = arguments | {"training": False}
        if arguments.get("dtype") in HALF_TYPES:
            arguments = arguments | {"dtype": torch.float32}
        if arguments.get("device") is not None:  # as in x.to(self.device)
            arguments = arguments | {"device": torch.device("cpu")}
        return call(operation, arguments)


class Recorder(DropoutOff):  # type: ignore[no-untyped-call]
    """Reports a call to the builder. Shadows are kept by storage, so that views and in-place writes just work."""

    def __init__(self, builder: NetworkBuilder, model: nn.Module) -> None:
        super().__init__()
        self.branches: list[EdgempError] = []
        """Refusals for the caller to raise, because TorchScript would swallow them here."""
        self._builder = builder
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._layers = {
            storage_of(weight): path.removesuffix(".weight")
            for path, weight in model.named_parameters()
            if weight.ndim > 1
        }
        self._modules = [model]
        self._decomposing: list[str] = []
        self._shadows: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []  # a freed storage's address could be reused
        self._finiteness = builder.wiring.refused(EdgempError("The output holds a test for NaN. Move that out."))

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        """Know which module is running, for names and messages."""

        def enter(module: nn.Module, *_: Any) -> None:
            if id(module) in self._paths:
                self._modules.append(module)

        def leave(module: nn.Module, *_: Any) -> None:
            if id(module) in self._paths:
                self._modules.pop()

        hooks = nn.modules.module
        with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave, always_call=True):
            yield

    def value_of(self, tensor: Tensor) -> Value:
        numbers = tensor.detach().to(torch.float64, copy=True).numpy()
        return Value(numbers, self._shadow(tensor).numpy().copy()) if self._is_shadowed(tensor) else Value.of(numbers)

    def mark(self, tensor: Tensor, units: Units | int) -> None:
        if not self._is_shadowed(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._shadows[storage_of(tensor)] = torch.full((count,), CONSTANT, dtype=torch.int64)
            self._alive.append(tensor)
        self._shadow(tensor).numpy()[...] = units

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name = name_of(operation)
        tensors = _tensors_in(arguments)
        is_traced = any(map(self._is_traced, tensors)) and name not in SHAPE_ONLY
        if not is_traced and not _is_random(operation):
            return super().run(operation, arguments)
        if name not in CONVERTERS and name not in MOVES and not self._reason_against(operation):
            if (result := self._decomposed(operation, arguments)) is not NotImplemented:
                return result
            if operation.is_view or torch.Tag.inplace_view in operation.tags:
                return super().run(operation, arguments)

        self._locate(name, tensors)
        units: Units | int
        try:
            units = self._units(operation, arguments)
        except Exception as problem:  # odd shapes and arguments surface as NumPy's errors
            units = self._builder.refused(problem)
        is_check = self._is_finiteness_check(name, tensors)
        result = super().run(operation, arguments)
        if name in ("_local_scalar_dense", "equal") and not is_check:
            self.branches.append(refusals.refusal(self._builder.place, refusals.BRANCH))
        for position, tensor in enumerate(_tensors_in(result)):
            if position == 1 and isinstance(units, np.ndarray):  # by-products, such as dropout's mask
                units = self._builder.refused(Unsupported(refusals.UNSUPPORTED))
            self.mark(tensor, self._finiteness if is_check else units)
        return result

    def _units(self, operation: Any, arguments: Arguments) -> Units:
        name = name_of(operation)
        if name in MOVES:
            return self._moved(operation, arguments)
        values = tree_map_only(Tensor, self.value_of, [value for key, value in arguments.items() if key != "out"])
        for value in tree_leaves(values):
            if isinstance(value, Value):
                self._builder.wiring.check_usable(value.units)
        if name in CONVERTERS:
            return CONVERTERS[name](self._builder, *values).units
        if name == "_to_copy" and (arguments["dtype"] or torch.float32).is_floating_point:
            return self.value_of(arguments["self"]).units
        if "dropout" in name and not arguments["p"]:
            return self.value_of(arguments["input" if "input" in arguments else "self"]).units
        raise Unsupported(self._reason_against(operation) or refusals.UNSUPPORTED)

    def _moved(self, operation: Any, arguments: Arguments) -> Units:
        data = {key: arguments[key] for key in MOVES[name_of(operation)]}
        indices = {key: value for key, value in arguments.items() if key not in data and key != "out"}
        if any(map(self._is_traced, _tensors_in(indices))) or arguments.get("accumulate"):
            raise Unsupported(refusals.NOT_A_MOVE)
        shadows = tree_map_only(Tensor, lambda tensor: torch.tensor(self.value_of(tensor).units), data)
        if "out" in arguments:
            shadows["out"] = torch.empty(0, dtype=torch.int64)
        units: Units = call(operation, arguments | shadows).numpy()
        return units

    def _decomposed(self, operation: Any, arguments: Arguments) -> Any:
        """Record the simpler operations that PyTorch defines this one by, if it does."""
        self._decomposing.append(name_of(operation))
        try:
            with self:
                return call(operation, arguments, operation.decompose)
        finally:
            self._decomposing.pop()

    def _reason_against(self, operation: Any) -> str | None:
        if operation.namespace.startswith("quantized"):
            return refusals.QUANTISED
        return refusals.known_reason(name_of(operation)) or (refusals.RANDOM if _is_random(operation) else None)

    def _is_finiteness_check(self, name: str, tensors: list[Tensor]) -> bool:
        """`assert not x.isnan().any()` is no branch of the model, so it may read the input's values."""
        if name in _FINITENESS_TESTS or set(self._decomposing).intersection(_FINITENESS_TESTS):
            return True
        return bool(tensors) and all((self.value_of(tensor).units == self._finiteness).all() for tensor in tensors)

    def _locate(self, name: str, tensors: list[Tensor]) -> None:
        operation = (self._decomposing[0] if self._decomposing else name).lstrip("_")
        module = self._modules[-1]
        path = self._paths.get(id(module), "")
        is_layer = bool(path) and not set(dict(module.named_children())) - {"parametrizations"}
        weights = [self._layers[key] for key in map(storage_of, tensors) if key in self._layers]
        own_name = path if is_layer else f"{path}.{operation}".lstrip(".")
        self._builder.name = weights[0] if weights else own_name
        kind = getattr(module, "original_name", type(module).__name__)
        where = f"layer {path!r} ({kind})" if path else f"the model's forward ({kind})"
        self._builder.place = f"{operation} in {where}" + (f", at {weights[0]!r}" if weights and not path else "")

    def _is_shadowed(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._shadows

    def _is_traced(self, tensor: Tensor) -> bool:
        return self._is_shadowed(tensor) and bool((self._shadow(tensor) != CONSTANT).any())

    def _shadow(self, tensor: Tensor) -> Tensor:
        return self._shadows[storage_of(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags or "dropout" in name_of(operation)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
