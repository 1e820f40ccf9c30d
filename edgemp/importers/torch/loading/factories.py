"""Run the code that builds a model, and note which parameters it leaves at their random starting values."""

import importlib
import runpy
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from edgemp.errors import EdgempError
from edgemp.importers.refusals import summary
from edgemp.importers.torch.internals import TorchDispatchMode, name_of
from edgemp.importers.torch.recording.observer import tensors_in
from edgemp.importers.torch.recording.operations import SHAPE_ONLY

_OVERWRITING = ("copy", "fill", "zero")


class RandomTensors(TorchDispatchMode):
    """It follows random draws into every tensor that is computed from them.

    Building the model twice would not do, because a training script that seeds itself gives the same draws each time.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: WeakSet[Any] = WeakSet()
        self._has_trained = False

    def note_training(self, *_: Any) -> None:
        self._has_trained = True

    def parameters_of(self, model: nn.Module) -> list[str]:
        """Name the parameters that were drawn at random, and neither loaded nor trained afterwards."""
        if self._has_trained or any(parameter.grad is not None for parameter in model.parameters()):
            return []
        return [name for name, parameter in model.named_parameters() if self._is_random(parameter)]

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = name_of(operation)
        if operation.is_view or name in SHAPE_ONLY:
            return result
        read = tensors_in(args[1:] if name in _OVERWRITING else args)
        is_random = torch.Tag.nondeterministic_seeded in operation.tags or any(map(self._is_random, read))
        for tensor in filter(_has_storage, tensors_in(result)):
            if is_random:
                self._storages.add(tensor.untyped_storage())
            else:
                self._storages.discard(tensor.untyped_storage())
        return result

    def _is_random(self, tensor: Tensor) -> bool:
        return _has_storage(tensor) and tensor.untyped_storage() in self._storages


def build(factory: str, is_model: Callable[[Any], bool]) -> tuple[Any, RandomTensors]:
    """Call `module:callable` or `file.py:callable`. The name may also stand for a model that is already built."""
    home, _, attribute = factory.rpartition(":")
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise EdgempError(f"Cannot build the model {factory}: there is no file {home}. Check the path.")
    folder = str(Path(home).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)  # `python file.py` and `python -m module` do the same.
    draws = RandomTensors()
    try:
        with torch.random.fork_rng(devices=[]), register_optimizer_step_post_hook(draws.note_training), draws:
            torch.default_generator.manual_seed(0)  # The bundle then repeats, whatever the factory leaves random.
            scope = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
            first, *rest = attribute.split(".")
            if first not in scope:
                raise AttributeError(f"{home} has no {first!r}")
            found = reduce(getattr, rest, scope[first])
            model = found if is_model(found) else found()
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        raise EdgempError(
            f"Cannot build the model {factory} ({summary(error)}). Name a callable that needs no arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not is_model(model):
        raise EdgempError(f"{factory} returned {type(model).__name__}. It must return an nn.Module.")
    return model, draws


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
