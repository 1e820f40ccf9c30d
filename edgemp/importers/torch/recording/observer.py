"""Run a PyTorch model so that it repeats, and note what was random in it and what its layers gave."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from edgemp.errors import EdgempError
from edgemp.importers.building.wiring import Value
from edgemp.importers.torch.internals import (
    Arguments,
    TorchDispatchMode,
    by_name,
    call,
    is_in_place,
    name_of,
    tree_leaves,
)
from edgemp.importers.torch.recording.places import Places

HALF_TYPES = (torch.float16, torch.bfloat16)
_DENSE = ("linear", "addmm", "conv1d", "conv2d", "conv3d", "convolution", "_convolution")


class Observer(TorchDispatchMode):
    """Dropout is off, BatchNorm uses its running statistics, and every call gets the same draws."""

    def __init__(self, places: Places | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.places = places
        """If these are given, the layers' results are kept."""
        self.rates: list[float] = []
        self.normal_draws: list[str] = []
        self.generator_states: list[bytes] = []
        """For each other draw, which may be for a mask, this holds the state of the model's own generator."""
        self._without_normal_noise = False
        self._results: dict[str, list[Value]] = defaultdict(list)
        self._returning: str | None = None
        self._depth = 0

    @property
    def site_count(self) -> int:
        """Count the operations that may be dropout."""
        return len(self.rates) + len(self.generator_states)

    @property
    def layers(self) -> dict[str, Value]:
        """Return what each part and operation gave. One that ran twice gives `name#1` and `name#2`."""
        return {
            f"{name}#{number}" if len(values) > 1 else name: value
            for name, values in self._results.items()
            for number, value in enumerate(values, 1)
        }

    @contextmanager
    def watching(self, without_normal_noise: bool) -> Iterator[None]:
        self._without_normal_noise = without_normal_noise
        with self.places.followed(self._keep_result) if self.places else nullcontext(), self:
            yield

    def value_of(self, tensor: Tensor) -> Value:
        return Value.of(tensor.detach().to(torch.float64, copy=True).numpy())

    def result_of(self, tensor: Tensor) -> Value:
        return self.value_of(tensor)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if path := self._returning:
            self._returning = None
            self._results[path].append(self.result_of(args[0]))
            return args[0].clone()
        self._depth += 1
        try:
            result = self.run(operation, by_name(operation, args, kwargs or {}))
        finally:
            self._depth -= 1
        is_step = not self._depth and not operation.is_view and isinstance(result, Tensor)
        if self.places and is_step and result.is_floating_point() and not self.places.is_in_a_layer:
            name = name_of(operation)
            name = self.places.name(name.lstrip("_"), tensors_in(args) if name in _DENSE else [])
            self._results[name].append(self.result_of(result))
        return result

    def run(self, operation: Any, arguments: Arguments) -> Any:
        name = name_of(operation)
        if not operation.is_view and any(tensor.is_meta for tensor in tensors_in(arguments)):
            raise EdgempError("The model is on the meta device and has no weights. Build it on the CPU.")
        if "dropout" in name:
            self.rates += [arguments["p"]] if arguments["p"] else []
            result = call(operation, arguments | {"train": False})
            # With dropout off PyTorch hands back the argument itself, but the two are different random variables.
            return result.clone() if isinstance(result, Tensor) and not is_in_place(operation) else result
        if "dropout" in arguments and "input" in arguments and "hx" in arguments:
            _check_recurrent_shapes(arguments)
            arguments = arguments | {"train": False}  # A trace or a program keeps the mode that it was made in.
        if name == "batch_norm" and arguments["running_mean"] is not None:
            arguments = arguments | {"training": False}
        if name == "instance_norm" and arguments["running_mean"] is not None:
            arguments = arguments | {"use_input_stats": False}
        if arguments.get("dtype") in HALF_TYPES:
            arguments = arguments | {"dtype": torch.float32}
        if arguments.get("device") is not None:  # One example is x.to(self.device).
            arguments = arguments | {"device": torch.device("cpu")}
        return self._drawn(operation, arguments) if is_random(operation) else call(operation, arguments)

    def is_silenced(self, name: str) -> bool:
        return self._without_normal_noise and _is_normal(name)

    def _drawn(self, operation: Any, arguments: Arguments) -> Any:
        name, generator = name_of(operation), arguments.get("generator") or torch.default_generator
        if _is_normal(name):
            self.normal_draws.append(name)
        else:
            self.generator_states.append(generator.get_state().numpy().tobytes())
            torch.rand(1, generator=generator)  # The generator moves on, as if it had made this draw.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(len(self.generator_states))
            result = call(operation, arguments | {"generator": None})
        if self.is_silenced(name):
            result[...] = arguments.get("mean", 0)
        return result

    def _keep_result(self, path: str, result: Tensor) -> None:
        """A hook runs with this mode on, so it hands the tensor over as the argument of an operation."""
        self._returning = path
        result.clone()


def is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags or "dropout" in name_of(operation)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _check_recurrent_shapes(arguments: Arguments) -> None:
    """A trace has lost the layer's own checks, and the bare operation gives results even for wrong shapes."""
    x, (h, *others), (input_weight, hidden_weight, *_) = (
        tensors_in(arguments[key]) for key in ("input", "hx", "params")
    )
    batch = x[0].shape[0 if arguments["batch_first"] else 1]
    needed = (
        (input_weight.shape[1],),
        (batch, hidden_weight.shape[1]),
        *[(batch, len(hidden_weight) // 4)] * len(others),
    )
    if (x[0].shape[2:], *(state.shape[1:] for state in (h, *others))) != needed:
        raise ValueError("its recurrent layer gets an input or a state of the wrong shape")


def _is_normal(name: str) -> bool:
    return "normal" in name or "randn" in name
