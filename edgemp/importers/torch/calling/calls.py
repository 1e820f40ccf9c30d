"""Call a PyTorch model on one row, and pick its outputs."""

import inspect
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, is_dataclass
from itertools import count
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical

from edgemp.errors import EdgempError
from edgemp.importers.building.outputs import LAYER, chosen_outputs, keys_of
from edgemp.importers.building.wiring import Value
from edgemp.importers.capture import Feed
from edgemp.importers.torch.calling.kept_masks import Reset, masks_forgotten
from edgemp.importers.torch.internals import optimized_execution
from edgemp.importers.torch.loading.signatures import Signature
from edgemp.importers.torch.recording.observer import Observer
from edgemp.importers.torch.recording.places import Places
from edgemp.importers.torch.recording.recorder import Recorder
from edgemp.support.arrays import Float64


@dataclass(frozen=True)
class Caller:
    module: nn.Module
    output: str | Sequence[str] | None
    signature: Signature | None = None
    method: Callable[..., Any] | None = None
    """This is called in place of `forward`, with the module as its first argument."""
    keys: tuple[Any, ...] | None = None
    """These are the names of the arguments, or the keys of the one argument."""
    in_tensordict: bool = False
    training: tuple[str, ...] = ()
    """The modules at these paths are put in train mode for each call."""
    without_normal_noise: bool = False
    resets: tuple[Reset, ...] = ()
    spared: Container[object] | None = ()
    """These attributes are never taken for masks. None stands for all of them."""

    def set_training(self, training: bool) -> None:
        if hasattr(self.module, "training"):  # torch.jit.freeze removes it.
            with suppress(NotImplementedError):  # An exported program keeps the mode that it was exported in.
                self.module.train(training)

    def required_arguments(self) -> list[str]:
        forward = self.function
        if hasattr(forward, "schema"):
            return [argument.name for argument in forward.schema.arguments[1:] if not argument.has_default_value()]
        parameters = inspect.signature(forward).parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]

    def arguments(self, feed: Feed, row: Float64) -> list[Tensor]:
        types = (weight.dtype for weight in self.module.parameters() if weight.is_floating_point())
        dtype = next(types, torch.float32)
        return [torch.tensor(part, dtype=dtype) for part in feed.arguments(row)]

    def call(self, arguments: list[Tensor], observer: Observer | None = None) -> dict[str, Value]:
        observer, keys = observer or Observer(), keys_of(self.output)
        wants_layers = any(key.startswith(LAYER) for key in keys)
        if wants_layers and not observer.places:
            observer.places = Places(self.module)
        with torch.inference_mode(), optimized_execution(False), self._partly_training():
            with masks_forgotten(self.module, observer, self.spared), observer.watching(self.without_normal_noise):
                for reset in self.resets:
                    reset(self.module, len(arguments[0]))
                result = self._forward(arguments)
                tensors = dict(_named_tensors(result, "", keys))
            outputs = {name: observer.result_of(tensor) for name, tensor in tensors.items()}
        if not outputs and not wants_layers:
            raise EdgempError(f"The model returns {type(result).__name__}. Return tensors, such as the mean action.")
        layers = observer.layers
        every = {LAYER + name: value for name, value in layers.items()} | outputs
        return {name: every[name] for name in chosen_outputs(list(outputs), self.output, layers)}

    def outputs(self, feed: Feed, row: Float64, observer: Observer | None = None) -> Float64:
        """Return the outputs with dropout off, concatenated."""
        outputs = self.call(self.arguments(feed, row), observer).values()
        return np.concatenate([feed.first_row(output.numbers) for output in outputs])

    def run(self, feed: Feed, rows: Float64) -> Float64:
        return np.array([self.outputs(feed, row) for row in rows])

    def recorded(self, feed: Feed, row: Float64) -> tuple[Recorder, dict[str, Value]]:
        recorder = Recorder(feed.width, self.module)
        with torch.inference_mode():
            arguments = self.arguments(feed, row)
            for tensor, units in zip(arguments, feed.units(recorder.builder.wiring.input_units), strict=True):
                recorder.mark(tensor, units)
        return recorder, self.call(arguments, recorder)

    @property
    def function(self) -> Any:
        return MethodType(self.method, self.module) if self.method else self.module.forward

    def _takes_one_argument(self) -> bool:
        if hasattr(self.function, "schema"):
            return len(self.function.schema.arguments) == 2
        kinds = [parameter.kind for parameter in inspect.signature(self.function).parameters.values()]
        return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]

    @contextmanager
    def _partly_training(self) -> Iterator[None]:
        modules = [module for path, module in self.module.named_modules() if path in self.training]
        modes = [module.training for module in modules]
        try:
            for module in modules:
                module.training = True
            yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

    def _forward(self, arguments: list[Tensor]) -> Any:
        if self.signature is not None:
            return self.signature.call(self.module, arguments)
        function = self.function if self.method else self.module
        if self.keys is None:
            return function(tuple(arguments)) if arguments[1:] and self._takes_one_argument() else function(*arguments)
        named = dict(zip(self.keys, arguments, strict=True))
        if set(self.required_arguments()) <= set(named):
            return function(**named)
        if not (self.in_tensordict or hasattr(self.module, "in_keys")):
            return function(named)
        given = sys.modules["tensordict"].TensorDict(named, batch_size=arguments[0].shape[:1])
        result = function(given)
        # TensorDict modules add their outputs to their input.
        return result.exclude(*named) if result is given else result


def _named_tensors(result: Any, name: str, wanted: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Outputs are named by key, field or position, as in `0` or `heads.mean`."""
    if isinstance(result, Tensor):
        yield name or "0", result
        return
    if isinstance(result, Distribution):
        result = _parts_of(result, name, wanted)
    if is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    elif isinstance(result, tuple | list):
        result = dict(zip(getattr(result, "_fields", count()), result, strict=False))
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _named_tensors(part, f"{name}.{key}" if name else str(key), wanted)


def _parts_of(distribution: Distribution, name: str, wanted: list[str]) -> dict[str, Tensor]:
    """Return the parts that are asked for. A model's whole result gives its probabilities or its mean unasked."""
    is_discrete = isinstance(distribution, Bernoulli | Categorical | OneHotCategorical)
    offered = ("probs", "logits") if is_discrete else ("mean", "stddev", "variance")
    parts = [part for part in offered if f"{name}.{part}".lstrip(".") in wanted or (not name and part == offered[0])]
    try:
        return {part: getattr(distribution, part) for part in parts}
    except NotImplementedError:
        if not name and all(key.startswith(LAYER) for key in wanted or [""]):
            return {}
        lack = f"a {type(distribution).__name__}, which has no {parts[-1]}"
        raise EdgempError(f"The model returns {lack}. Return the action itself, as a tensor.") from None
