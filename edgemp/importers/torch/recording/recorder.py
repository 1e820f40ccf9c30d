"""Watch one call of a PyTorch model, operation by operation.

Modules, TorchScript and exported programs all pass through PyTorch's dispatcher. In inference mode it shows whole
operations such as `dropout`, with their rates, whatever their training flag says.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edgemp.importers import refusals
from edgemp.importers.building.builder import NetworkBuilder
from edgemp.importers.building.functions import formula
from edgemp.importers.building.wiring import CONSTANT, Units, Value
from edgemp.importers.refusals import Unsupported
from edgemp.importers.torch.internals import (
    Arguments,
    call,
    name_of,
    no_dispatch,
    storage_of,
    tree_leaves,
    tree_map_only,
)
from edgemp.importers.torch.recording.observer import Observer, is_random, tensors_in
from edgemp.importers.torch.recording.operations import CONVERTERS, DRAWS, MOVES, SHAPE_ONLY, converted
from edgemp.importers.torch.recording.places import Places

# Where these would tell, the bundle's status does. So their results count as constants.
_FINITENESS_TESTS = ("isnan", "isinf", "isfinite")
# These hand a tensor's numbers to other code without passing the dispatcher.
_EXITS = ("numpy", "__array__", "tolist", "__dlpack__")
# These do the same to the tensors in a list.
_CONSTRUCTORS = ("tensor", "as_tensor", "new_tensor", "asarray")


class _Exits(TorchFunctionMode):
    def __init__(self, on_exit: Callable[[str, Tensor], None]) -> None:
        self._on_exit = on_exit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _EXITS:
            self._on_exit(name, args[0])
        if name in _CONSTRUCTORS:
            for tensor in tensors_in([each for each in args if isinstance(each, list | tuple)]):
                self._on_exit(name, tensor)
        return function(*args, **(kwargs or {}))


class Recorder(Observer):  # type: ignore[no-untyped-call]
    """It reports a call to the builder. Shadows are kept by storage, so views and in-place writes need no care."""

    def __init__(self, width: int, model: nn.Module) -> None:
        super().__init__(Places(model))
        self.builder = NetworkBuilder(width)
        self._decomposing: list[str] = []
        self._shadows: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []  # A freed storage's address could be reused.
        self._branch: int | None = None

    @property
    def site_count(self) -> int:
        """A mask counts once more when it is applied, since one mode may draw it and leave it unused."""
        return super().site_count + self.builder.mask_count

    @contextmanager
    def watching(self, without_normal_noise: bool) -> Iterator[None]:
        with super().watching(without_normal_noise), _Exits(self._note_exit):
            yield

    def value_of(self, tensor: Tensor) -> Value:
        value = super().value_of(tensor)
        return Value(value.numbers, self._shadow(tensor).numpy().copy()) if self._is_shadowed(tensor) else value

    def result_of(self, tensor: Tensor) -> Value:
        """Whatever comes after a branch on the input is refused. Raised there, TorchScript would swallow that."""
        value = self.value_of(tensor)
        return value if self._branch is None else Value(value.numbers, np.full(value.shape, self._branch))

    def mark(self, tensor: Tensor, units: Units | int) -> None:
        if not self._is_shadowed(tensor):
            count = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._shadows[storage_of(tensor)] = torch.full((count,), CONSTANT, dtype=torch.int64)
            self._alive.append(tensor)
        self._shadow(tensor).numpy()[...] = units

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name = name_of(operation)
        tensors = tensors_in(arguments)
        is_traced = any(map(self.is_traced, tensors)) and name not in (*SHAPE_ONLY, *_FINITENESS_TESTS)
        if not (is_traced or is_random(operation)) or self._is_plain_noise(name, arguments):
            return super().run(operation, arguments)
        if name not in CONVERTERS and name not in MOVES and not self._reason_against(operation):
            if (result := self._decomposed(operation, arguments)) is not NotImplemented:
                return result
            if operation.is_view or torch.Tag.inplace_view in operation.tags or name.startswith("unsafe_split"):
                return super().run(operation, arguments)

        assert self.places
        called = (self._decomposing[0] if self._decomposing else name).lstrip("_")
        self.builder.name = self.places.name(called, tensors)
        self.builder.place = self.places.description(called, tensors)
        units: list[Units] = []
        try:
            units = self._units(operation, arguments)
            # This serves for by-products, such as indices.
            unusable = self.builder.refused(Unsupported(refusals.UNSUPPORTED))
        except Exception as problem:  # Odd shapes and arguments surface as NumPy's errors.
            unusable = self.builder.refused(problem)
        result = super().run(operation, arguments)
        if self._branch is None and (reason := self._what_python_learns(operation, arguments)):
            self._branch = self.builder.refused(Unsupported(reason))
        for position, tensor in enumerate(tensors_in(result)):
            self.mark(tensor, units[position] if position < len(units) else unusable)
        return result

    def _note_exit(self, name: str, tensor: Tensor) -> None:
        if not self.places or self._branch is not None or self._depth or not self._is_shadowed(tensor):
            return
        with no_dispatch():
            is_traced = self.is_traced(tensor)
        if is_traced:
            place = self.places.description(name.strip("_"), [])
            self._branch = self.builder.refused(refusals.refusal(place, refusals.LEAVES_PYTORCH))

    def _what_python_learns(self, operation: Any, arguments: Arguments) -> str | None:
        """The size of a selection tells as much as a value does, and an empty one has no units to refuse."""
        if torch.Tag.data_dependent_output in operation.tags:
            return refusals.BRANCH
        if name_of(operation) == "index":
            selects = any(
                each.dtype == torch.bool and self.is_traced(each) for each in tensors_in(arguments["indices"])
            )
        else:
            selects = torch.Tag.dynamic_output_shape in operation.tags
        return refusals.VARYING_SIZE if selects else None

    def _is_plain_noise(self, name: str, arguments: Arguments) -> bool:
        """Say whether this is noise that is left out, and so leaves a constant."""
        return self.is_silenced(name) and not any(map(self.is_traced, tensors_in(arguments.get("mean"))))

    def _units(self, operation: Any, arguments: Arguments) -> list[Units]:
        name, builder = name_of(operation), self.builder
        if self.places and self.places.is_in_attention:
            raise Unsupported(refusals.ATTENTION)
        if name == "index_put" and self._is_masked_fill(arguments):
            name, arguments = "masked_fill", dict(zip(("self", "mask", "value"), tensors_in(arguments), strict=True))
        if name == "copy" and not arguments["self"].is_floating_point():
            target, source = arguments["self"], arguments["src"]
            return [converted(builder, self.value_of(source), source.dtype, target.dtype).broadcast(target.shape).units]
        if name in MOVES:
            return [self._moved(operation, arguments)]
        if name == "add" and all(torch.as_tensor(arguments[key]).dtype == torch.bool for key in ("self", "other")):
            name, arguments = "logical_or", {key: arguments[key] for key in ("self", "other")}
        if name.startswith("bitwise") and any(each.dtype != torch.bool for each in tensors_in(arguments)):
            raise Unsupported(refusals.WHOLE_NUMBERS)
        named = tree_map_only(Tensor, self.value_of, {key: value for key, value in arguments.items() if key != "out"})
        if name in DRAWS:
            draws = builder.uniform(tuple(arguments["size"] if "size" in named else tensors_in(arguments)[0].shape))
            return [formula(DRAWS[name])(builder, draws, **named).units]
        for value in tree_leaves(named):
            if isinstance(value, Value):
                builder.wiring.check_usable(value.units, noise_too=name in CONVERTERS or name == "_to_copy")
        if name in CONVERTERS:
            return [value.units for value in tree_leaves(CONVERTERS[name](builder, *named.values()))]
        if name == "_to_copy":
            return [converted(builder, named["self"], arguments["self"].dtype, arguments["dtype"]).units]
        if "dropout" in name and not arguments["p"]:
            return [named["input" if "input" in named else "self"].units]
        raise Unsupported(self._reason_against(operation) or refusals.UNSUPPORTED)

    def _is_masked_fill(self, arguments: Arguments) -> bool:
        """Say whether this is an assignment such as x[x < 0] = 0."""
        x, (mask, *others), values = arguments["self"], arguments["indices"], arguments["values"]
        is_masked = not others and mask.dtype == torch.bool and mask.shape == x.shape and self.is_traced(mask)
        return is_masked and not values.ndim and not arguments["accumulate"]

    def _moved(self, operation: Any, arguments: Arguments) -> Units:
        """The shadows are shifted, so that the zeros which an operation pads with mark constants."""
        data = {key: arguments[key] for key in MOVES[name_of(operation)] if key in arguments}
        indices = {key: value for key, value in arguments.items() if key not in data and key != "out"}
        if any(map(self.is_traced, tensors_in(indices))) or arguments.get("accumulate") or arguments.get("reduce"):
            raise Unsupported(refusals.NOT_A_MOVE)
        # Some moves take floats alone, and float64 holds every unit exactly.
        shadows = tree_map_only(Tensor, lambda each: torch.tensor(self.value_of(each).units - CONSTANT).double(), data)
        moved = call(operation, arguments | shadows | {"out": torch.zeros(0).double(), "value": 0})
        return np.asarray(moved.long().numpy() + CONSTANT)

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
        return refusals.known_reason(name_of(operation)) or (refusals.RANDOM if is_random(operation) else None)

    def _is_shadowed(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._shadows

    def is_traced(self, tensor: Tensor) -> bool:
        return self._is_shadowed(tensor) and bool((self._shadow(tensor) != CONSTANT).any())

    def _shadow(self, tensor: Tensor) -> Tensor:
        return self._shadows[storage_of(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
